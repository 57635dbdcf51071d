"""Any `ModelGraph` as a layer."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import ModelError
from ..graph import ModelGraph
from ..graph.store.components import in_index_order, reusable
from ..graph.store.scenarios import ScenarioComponent, in_order_of
from ..io.labels import Labelled, has_labels
from ..solvers.arrays import Floats
from ..solvers.process import process_lock
from .arguments import BatchedArguments
from .core import Failure, ImplicitLayer, OnFailure, Solved
from .graph_batch import BatchSolver
from .graph_snapshot import GraphSnapshot
from .precision import without_autocast
from .transforms import uncompiled

# Both passes overwrite a solver's compiled graphs, so threads take turns.
_solving = process_lock()


class GraphLayer(ImplicitLayer):
    """Maps values of a graph's inputs to its outputs at a local optimum. The graph is taken as it stands now.

    A call after the graph has been edited is an error. A copy of the layer is independent of the graph.

    A batch's entries are shared among the cores, and no result depends on how many those are.

    Args:
        graph: The problem.
        inputs: Mutable parameters, fixed variables or scenarios' data, or lists of them. Each takes a tensor.
        outputs: Variables, expressions and objectives give values. Constraints and links give duals.
        on_failure: As for every layer: "raise" or "mask".
        warm_start: Start from the last call's solutions, if the batch has the same size.
        tol: As for `SchurSolver`.
        max_iter: The most iterations for one entry.

    Raises:
        ModelError: If an input or an output is not of those kinds, or is not part of the graph.
    """

    def __init__(
        self,
        graph: ModelGraph,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        on_failure: OnFailure = "raise",
        *,
        warm_start: bool = False,
        tol: float = 1e-9,
        max_iter: int = 1000,
    ) -> None:
        super().__init__(on_failure)
        if not isinstance(graph, ModelGraph):
            raise ModelError(
                f"GraphLayer needs a ModelGraph, as from ModelGraph.from_model, not {type(graph).__name__}"
            )
        if not all(isinstance(items, list | tuple) and items for items in (inputs, outputs)):
            raise ModelError("The inputs and the outputs must each be a list of components that is not empty")
        self._inputs, outputs = list(map(reusable, inputs)), list(map(reusable, outputs))
        self._solver, self.warm_start = BatchSolver(graph, self._inputs, outputs, tol, max_iter), warm_start
        self._snapshot: GraphSnapshot | None = GraphSnapshot(graph._graph_data, self._inputs, outputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None}

    @uncompiled
    @without_autocast
    def forward(self, *inputs: Any) -> tuple[Tensor, ...]:
        """Solve the graph for these values of its inputs, and return a tensor for each output.

        Each tensor has its component's shape, after a first axis for the batch unless all entries share it.

        Raises:
            ModelError: If the graph has been edited, or the inputs have other shapes.
            SolveError: If an entry has no optimum, and `on_failure` is "raise".
        """
        if self._snapshot is not None and (change := self._snapshot.change()):
            raise ModelError(
                f"The graph has changed since this layer was made, in {change}. Make a new layer for the "
                "new problem, or use copy.deepcopy(layer) to keep the old one."
            )
        shapes = self._solver.input_shapes
        if len(inputs) != len(shapes):
            raise ModelError(f"The layer has {len(shapes)} inputs, and {len(inputs)} were given")
        inputs = tuple(map(_in_order, self._inputs, inputs, strict=True))
        batch = BatchedArguments(
            {f"Input {place}": pair for place, pair in enumerate(zip(inputs, shapes, strict=True))}
        )
        return tuple(self._run(partial(solve_batch, self._solver, self.warm_start), batch))


def _in_order(item: Any, data: Any) -> Any:
    """Labelled data follows its component's indices, and keeps any labels that its entries have."""
    if not has_labels(data):
        return data
    given = Labelled.of(data, "An input")
    if not isinstance(item, ScenarioComponent):
        return in_index_order(given, item, "An input")
    values = in_order_of(item, data, "An input")
    return Labelled(values, (given.axes[0], *[None] * (values.ndim - 1)))


def solve_batch(solver: BatchSolver, warm_start: bool, arrays: list[Floats], size: int) -> Solved:
    """Solve for each of `size` entries. Each array is one input, for every entry or for all alike."""
    with _solving:
        solution = solver.solve(_joined(arrays, size), warm_start)

    def pullback(of_outputs: list[Floats], _: Sequence[bool]) -> list[Floats]:
        with _solving:
            return _parted(solution.gradient(_joined(of_outputs, size)), solver.input_shapes)

    failures = {entry: Failure(*failure) for entry, failure in solution.failures.items()}
    return Solved(_parted(solution.outputs, solver.output_shapes), failures, pullback)


def _joined(arrays: list[Floats], size: int) -> Floats:
    rows = (array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays)
    return np.hstack([np.broadcast_to(matrix, (size, matrix.shape[1])) for matrix in rows])


def _parted(matrix: Floats, shapes: list[tuple[int, ...]]) -> list[Floats]:
    parts = np.split(matrix, np.cumsum(list(map(math.prod, shapes)))[:-1], axis=1)
    return [part.reshape(len(matrix), *shape) for part, shape in zip(parts, shapes, strict=True)]
