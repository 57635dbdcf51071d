"""Solves one graph for many values of its inputs at once, as the scenarios of a template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.param import ParamData

from ..compile.optimality import lane_errors
from ..errors import ModelError
from ..solvers import Status
from ..solvers.arrays import Bools, Floats, Ints
from ..solvers.comm import Communicator
from ..solvers.interface import SOLVED
from ..solvers.schur import AloneSolver
from .components import attach, reusable, shape_of
from .flatten import FlatCopy
from .model_graph import ModelGraph
from .scenarios import ScenarioComponent, Scenarios
from .solution import Solution

# A batch that needs more steps than this has an entry in trouble, which is quicker found by dividing it.
_PATIENCE = 150
_MOST_GRAPHS = 8


@dataclass(frozen=True, eq=False)
class _Piece:
    """Some entries that were solved together, of which those that are `kept` were solved well."""

    entries: Ints
    kept: Bools
    graph: ModelGraph
    solution: Solution


class BatchSolver:
    """Inputs and outputs come as matrices, with a row for each entry and a column for each scalar."""

    def __init__(
        self, graph: ModelGraph, inputs: Sequence[Any], outputs: Sequence[Any], tol: float, max_iter: int
    ) -> None:
        """It takes the graph as it stands now."""
        self._solvers = (
            AloneSolver(tol=tol, max_iter=max_iter),
            AloneSolver(tol=tol, max_iter=min(max_iter, _PATIENCE)),
        )
        flat, inputs, outputs = (
            FlatCopy(graph._parts),
            list(map(reusable, inputs)),
            list(map(reusable, outputs)),
        )
        self.input_shapes, self.output_shapes = (list(map(_shape, items)) for items in (inputs, outputs))
        given, read = ([part for item in items for part in flat.twins(item)] for items in (inputs, outputs))
        for part in given:
            if not (isinstance(part, ParamData) and not part.is_constant()) and not getattr(
                part, "fixed", False
            ):
                raise ModelError(
                    f"The input {getattr(part, 'name', part)} is not a mutable Param or a fixed Var"
                )
        if len(set(map(id, given))) < len(given):
            raise ModelError("An input is listed twice")
        model = attach(flat.model, "layer", pyo.Block(concrete=True))
        model.results, model.definitions = pyo.VarList(), pyo.ConstraintList()

        def as_variable(item: Any) -> Any:
            if getattr(item, "ctype", None) in (pyo.Var, pyo.Constraint):
                return item
            result, expression = model.results.add(), getattr(item, "expr", item)
            model.definitions.add(result - expression == 0)
            return result

        #: By the name of a reference: the columns of its scalars among the inputs, or among the outputs.
        self._inputs, self._outputs = (
            _references(model, "input", given),
            _references(model, "output", list(map(as_variable, read))),
        )
        self.n_outputs, self._scenarios = len(read), Scenarios("entry", flat.model, {}, {}, None, 1)
        self._graphs: dict[int, ModelGraph] = {}

    def _graph(self, size: int) -> ModelGraph:
        if (graph := self._graphs.pop(size, None)) is None:
            graph, last = ModelGraph(), next(reversed(self._graphs.values()), None)
            graph._parts.scenarios["entry"] = (last["entry"] if last else self._scenarios).resized(size)
        if len(self._graphs) == _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return self._graphs.setdefault(size, graph)

    def solve(self, inputs: Floats, warm_start: bool) -> "BatchSolution":
        """Entries that fail, or are less accurate than alone, are solved again in smaller batches."""
        undefined, pieces = np.isnan(inputs).any(axis=1), []
        failures = dict.fromkeys(
            np.flatnonzero(undefined).tolist(), (Status.EVALUATION_ERROR, "its data has NaN")
        )
        pending = [np.flatnonzero(~undefined)]
        while pending:
            if not len(entries := pending.pop()):
                continue
            graph, solver = self._graph(len(entries)), self._solvers[len(entries) > 1]
            graph["entry"].set_data(
                {name: inputs[entries][:, columns] for (name, _), columns in self._inputs.items()}
            )
            if not warm_start or len(entries) < len(inputs):
                graph["entry"].remember([], Communicator())
            solution = graph.solve(solver, check=False)
            solved = solution.status in SOLVED
            if len(entries) == 1 and not solved:
                failures[int(entries[0])] = solution.status, solution.message.replace(" of node entry[0]", "")
                continue
            kept, suspects = (
                _judged(solution, solver.tol) if len(entries) > 1 else np.array([[True], [False]])
            )
            if solved and kept.any():
                pieces.append(_Piece(entries, kept, graph, solution))
                pending.append(entries[~kept])
            elif suspects.any():
                pending += [entries[~suspects], *entries[suspects, None]]
            else:
                pending += np.array_split(entries, 2)
        return BatchSolution(self._inputs, self._outputs, inputs.shape, self.n_outputs, pieces, failures)


def _judged(solution: Solution, tol: float) -> tuple[Bools, Bools]:
    """The entries that are as accurate as alone, and those that seem to have made the solve fail.

    The objective's scale is the one thing that a solve shares between the lanes' tolerances.
    """
    assert solution._compiled is not None
    source = solution._compiled()[0].sources[0]
    with np.errstate(all="ignore"):
        errors = lane_errors(source, solution._values[0], solution._multipliers.rows[0])
    suspects = (source.table.lower > source.table.upper).any(axis=0) | ~np.isfinite(errors.dual)
    if solution.status is Status.INFEASIBLE and solution.iterations:
        suspects |= errors.violation > 1e-3 * errors.violation.max()
    return errors.dual <= 100 * tol, np.asarray(suspects)


def _references(model: Any, prefix: str, items: list[Any]) -> dict[tuple[str, Any], Ints]:
    found = {}
    for ctype in pyo.Param, pyo.Var, pyo.Constraint:
        if columns := [column for column, item in enumerate(items) if item.ctype is ctype]:
            reference = attach(
                model,
                f"{prefix}_{ctype.__name__}",
                pyo.Reference([items[at] for at in columns], ctype=ctype),
            )
            found[reference.name, ctype] = np.array(columns)
    return found


def _shape(item: Any) -> tuple[int, ...]:
    if isinstance(item, ScenarioComponent):
        return len(item.scenarios), *shape_of(item.scenarios.component(item.scenarios.model(0), item.name))
    return shape_of(item)


@dataclass(frozen=True, eq=False)
class BatchSolution:
    _inputs: dict[tuple[str, Any], Ints]
    _outputs: dict[tuple[str, Any], Ints]
    _shape: tuple[int, ...]
    _n_outputs: int
    _pieces: list[_Piece]
    #: By entry: its status, and why.
    failures: dict[int, tuple[Status, str]]

    def outputs(self) -> Floats:
        found = np.zeros((self._shape[0], self._n_outputs))
        for piece in self._pieces:
            for (name, ctype), columns in self._outputs.items():
                read = piece.solution.value if ctype is pyo.Var else piece.solution.dual
                found[np.ix_(piece.entries[piece.kept], columns)] = read(piece.graph["entry"][name])[
                    piece.kept
                ]
        return found

    def gradient(self, of_outputs: Floats) -> Floats:
        """By the inputs, for these weights on the outputs."""
        found = np.zeros(self._shape)
        for piece in self._pieces:
            scenarios, weights = piece.graph["entry"], of_outputs[piece.entries] * piece.kept[:, None]
            values, duals = (
                [
                    (scenarios[name], weights[:, columns])
                    for (name, ctype), columns in self._outputs.items()
                    if ctype is wanted
                ]
                for wanted in (pyo.Var, pyo.Constraint)
            )
            inputs = [scenarios[name] for name, _ in self._inputs]
            gradients = piece.solution.gradient(inputs, values=values, duals=duals, objective=0.0)
            for columns, gradient in zip(self._inputs.values(), gradients, strict=True):
                found[np.ix_(piece.entries[piece.kept], columns)] = gradient[piece.kept]
        return found
