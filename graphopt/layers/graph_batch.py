"""Solves a bound graph for each entry of a batch, and differentiates them all together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph.binding.bound_graph import BoundGraph
from ..graph.binding.pullback import SolveUnits
from ..graph.model_graph import ModelGraph
from ..solvers import Status
from ..solvers.arrays import Floats
from ..solvers.interface import SOLVED


class BatchSolver:
    """Inputs and outputs come as matrices, with a row for each entry and a column for each scalar."""

    def __init__(
        self, graph: ModelGraph, inputs: Sequence[Any], outputs: Sequence[Any], tol: float, max_iter: int
    ) -> None:
        """It takes the graph as it stands now."""
        self._bound = graph.bind(inputs, outputs, tol=tol, max_iter=max_iter)
        self.input_shapes, self.output_shapes = self._bound._input_shapes, self._bound._output_shapes
        self._states: Floats | None = None

    def solve(self, inputs: Floats, warm_start: bool) -> BatchSolution:
        """A warm start is from the last batch, if that had the same size."""
        is_warm = warm_start and self._states is not None and len(self._states) == len(inputs)
        solution = BatchSolution(self._bound, inputs, self._states if is_warm else None)
        self._states = solution.states
        return solution


class BatchSolution:
    """The outputs of a batch, and what their gradient needs."""

    def __init__(self, bound: BoundGraph, inputs: Floats, states: Floats | None) -> None:
        """Each entry starts from its row of the `states` of an earlier batch, if those are given."""
        self._pullback, numbers, n_inputs = bound._pullback, bound._table.numbers, inputs.shape[1]
        self._numbers, self.outputs = (
            np.empty((len(inputs), len(numbers))),
            np.empty((len(inputs), len(bound.outputs))),
        )
        self.states = self._numbers[:, n_inputs:]
        #: By entry: its status, and why.
        self.failures: dict[int, tuple[Status, str]] = {}
        self._solved: dict[SolveUnits | None, list[int]] = defaultdict(list)
        for entry, has_nan in enumerate(np.isnan(inputs).any(axis=1).tolist()):
            bound.inputs[:] = inputs[entry]
            if states is not None:
                bound.state[:] = states[entry]
            status = Status.EVALUATION_ERROR if has_nan else bound.solve(states is not None)
            self._numbers[entry], self.outputs[entry] = numbers, bound.outputs
            if status is not Status.OPTIMAL:
                self.failures[entry] = status, "its data has NaN" if has_nan else bound.message
            if status in SOLVED:
                self._solved[bound._units].append(entry)
            else:
                self.outputs[entry] = 0.0
        for entry in np.flatnonzero(~np.isfinite(self.outputs).all(axis=1)).tolist():
            self.failures[entry] = Status.EVALUATION_ERROR, "an output has no value at the optimum"

    def gradient(self, of_outputs: Floats) -> Floats:
        """By the inputs, for these weights on the outputs."""
        found = np.zeros((len(of_outputs), self._numbers.shape[1] - self.states.shape[1]))
        for units, entries in self._solved.items():
            found[entries] = self._pullback.gradient(self._numbers[entries], units, of_outputs[entries])
        return found
