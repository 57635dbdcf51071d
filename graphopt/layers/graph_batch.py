"""Solves one graph for many values of its inputs at once, as the scenarios of a template."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.constraint import ConstraintData
from pyomo.core.base.param import ParamData
from pyomo.core.expr.numeric_expr import NumericValue

from ..compile.reading.output_expressions import Formulas
from ..errors import ModelError
from ..graph.model_graph import ModelGraph
from ..graph.results.solution import Solution
from ..graph.store.components import attach, members, shape_of
from ..graph.store.flatten import FlatCopy
from ..graph.store.scenarios import ScenarioComponent, Scenarios
from ..solvers import Status
from ..solvers.arrays import Bools, Floats, Ints
from ..solvers.comm import Communicator
from ..solvers.interface import SOLVED
from ..solvers.schur import SerialSchurSolver
from .graph_triage import triage

# A batch that needs more steps than this has an entry in trouble, which is quicker found by dividing it.
_PATIENCE = 150
_MOST_GRAPHS = 8


class _SolverOfMany(SerialSchurSolver):
    """Its answers go to `triage`."""

    _is_checked_by_caller = True


@dataclass(frozen=True, eq=False)
class _SolvedEntries:
    """Some entries that were solved together, of which those that are `kept` were solved well."""

    entries: Ints
    kept: Bools
    graph: ModelGraph
    solution: Solution


class _InputsAndOutputs(NamedTuple):
    """This maps the columns of a layer's inputs and outputs to the components of its graph."""

    #: By the name of a reference: the columns of its scalars among the inputs.
    inputs: dict[tuple[str, Any], Ints]
    #: Likewise among what is read from a solution: the `direct` outputs, then the formulas' variables.
    read: dict[tuple[str, Any], Ints]
    direct: Bools
    formulas: Formulas


class BatchSolver:
    """Inputs and outputs come as matrices, with a row for each entry and a column for each scalar."""

    def __init__(
        self, graph: ModelGraph, inputs: Sequence[Any], outputs: Sequence[Any], tol: float, max_iter: int
    ) -> None:
        """It takes the graph as it stands now."""
        self._solvers = (
            SerialSchurSolver(tol=tol, max_iter=max_iter),
            _SolverOfMany(tol=tol, max_iter=min(max_iter, _PATIENCE)),
        )
        self._lenient = SerialSchurSolver(tol=max(tol, SerialSchurSolver.tol), max_iter=max_iter)
        for part in members([item for item in outputs if not isinstance(item, ScenarioComponent)]):
            if not isinstance(part, NumericValue | ConstraintData):
                raise ModelError(
                    "An output must be a variable, an expression, an objective, a constraint or a link, "
                    f"not {type(part).__name__}"
                )
        flat = FlatCopy(graph._graph_data)
        self.input_shapes, self.output_shapes = (list(map(_shape, items)) for items in (inputs, outputs))
        given, read = ([part for item in items for part in flat.twins(item)] for items in (inputs, outputs))
        _check(flat.model, given)
        model = attach(flat.model, "layer", pyo.Block(concrete=True))
        # Expressions are evaluated after the solve, so that their scales and domains cannot disturb it.
        direct = np.array([getattr(item, "ctype", None) in (pyo.Var, pyo.Constraint) for item in read], bool)
        formulas = Formulas(list(compress(read, ~direct)), given)
        solved = [*compress(read, direct), *formulas.variables]
        self._layout = _InputsAndOutputs(
            _references(model, "input", given), _references(model, "output", solved), direct, formulas
        )
        self._scenarios = Scenarios("entry", flat.model, {}, {}, None, 1)
        self._graphs: dict[int, ModelGraph] = {}

    def _graph(self, size: int) -> ModelGraph:
        if (graph := self._graphs.pop(size, None)) is None:
            graph, last = ModelGraph(), next(reversed(self._graphs.values()), None)
            graph._graph_data.scenarios["entry"] = (last["entry"] if last else self._scenarios).resized(size)
        if len(self._graphs) == _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return self._graphs.setdefault(size, graph)

    def solve(self, inputs: Floats, warm_start: bool) -> BatchSolution:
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
                {name: inputs[entries][:, columns] for (name, _), columns in self._layout.inputs.items()}
            )
            if not warm_start or len(entries) < len(inputs):
                graph["entry"].remember([], Communicator())
            solution = graph.solve(solver, check=False)
            if len(entries) > 1:
                kept, parts = triage(solution, solver.tol)
                pending += [entries[part] for part in parts]
            else:
                solution = self._second_try(graph, solution)
                kept = np.array([solution.status in SOLVED])
                if solution.status is not Status.OPTIMAL:
                    message = solution.message.replace(" of node entry[0]", "")
                    failures[int(entries[0])] = solution.status, message
            if kept.any():
                pieces.append(_SolvedEntries(entries, kept, graph, solution))
        return BatchSolution(self._layout, inputs, pieces, failures)

    def _second_try(self, graph: ModelGraph, first: Solution) -> Solution:
        """A set with no interior may stall a solve just short of a tight tolerance."""
        if first.status not in (Status.FAILED, Status.ACCEPTABLE):
            return first
        graph["entry"].remember([], Communicator())
        again = graph.solve(self._lenient, check=False)
        return again if again.status is Status.OPTIMAL else first


def _check(model: Any, inputs: list[Any]) -> None:
    for part in inputs:
        if not (isinstance(part, ParamData) and not part.is_constant()) and not getattr(part, "fixed", False):
            raise ModelError(f"The input {getattr(part, 'name', part)} is not a mutable Param or a fixed Var")
    if len(set(map(id, inputs))) < len(inputs):
        raise ModelError("An input is listed twice")
    for variable in model.component_data_objects(pyo.Var, active=True):
        if not (variable.is_continuous() or variable.fixed):
            raise ModelError(
                f"The variable {variable.name} is not continuous, so it has no gradient. Fix or relax it."
            )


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


class BatchSolution:
    """This gathers the outputs of a batch from the solves that it took, and differentiates them."""

    def __init__(
        self,
        layout: _InputsAndOutputs,
        inputs: Floats,
        pieces: list[_SolvedEntries],
        failures: dict[int, tuple[Status, str]],
    ) -> None:
        self._layout, self._pieces, self._n_direct = layout, pieces, int(layout.direct.sum())
        found = np.zeros((len(inputs), self._n_direct + len(layout.formulas.variables)))
        for piece in pieces:
            for (name, ctype), columns in layout.read.items():
                read = piece.solution.value if ctype is pyo.Var else piece.solution.dual
                found[np.ix_(piece.entries[piece.kept], columns)] = read(piece.graph["entry"][name])[
                    piece.kept
                ]
        self._arguments = np.hstack([found[:, self._n_direct :], inputs]).T
        self.outputs = np.empty((len(inputs), len(layout.direct)))
        self.outputs[:, layout.direct], self.outputs[:, ~layout.direct] = (
            found[:, : self._n_direct],
            layout.formulas.values(self._arguments).T,
        )
        undefined = np.flatnonzero(~np.isfinite(self.outputs[:, ~layout.direct]).all(axis=1)).tolist()
        #: By entry: its status, and why.
        self.failures = dict(failures)
        for entry in undefined:
            if entry not in failures or failures[entry][0] in SOLVED:
                self.failures[entry] = Status.EVALUATION_ERROR, "an output has no value at the optimum"

    def gradient(self, of_outputs: Floats) -> Floats:
        """By the inputs, for these weights on the outputs."""
        layout = self._layout
        of_arguments = layout.formulas.gradient(self._arguments, of_outputs[:, ~layout.direct].T).T
        of_variables, found = np.split(of_arguments, [len(layout.formulas.variables)], axis=1)
        of_read = np.hstack([of_outputs[:, layout.direct], of_variables])
        for piece in self._pieces:
            scenarios, weights = piece.graph["entry"], of_read[piece.entries] * piece.kept[:, None]
            values, duals = (
                [
                    (scenarios[name], weights[:, columns])
                    for (name, ctype), columns in layout.read.items()
                    if ctype is wanted
                ]
                for wanted in (pyo.Var, pyo.Constraint)
            )
            inputs = [scenarios[name] for name, _ in layout.inputs]
            gradients = piece.solution.gradient(inputs, values=values, duals=duals, objective=0.0)
            for columns, gradient in zip(layout.inputs.values(), gradients, strict=True):
                found[np.ix_(piece.entries[piece.kept], columns)] += gradient[piece.kept]
        return np.ascontiguousarray(found)
