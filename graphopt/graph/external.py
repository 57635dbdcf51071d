"""Hands the flattened graph to Pyomo: to one of its solvers, or to one of its file writers."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.errors import PyomoException

from ..compile.link_duals import Multipliers
from ..compile.nodes import listed
from ..errors import ModelError
from ..files import write_atomically
from ..solvers import Status
from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from ..solvers.interface import SOLVED
from .components import load
from .flatten import fill_view
from .outcome import Catalogue, Outcome, Sheet
from .scope import Scope

_STATUSES = {
    "optimal": Status.OPTIMAL,
    "globallyOptimal": Status.OPTIMAL,
    "locallyOptimal": Status.OPTIMAL,
    "infeasible": Status.INFEASIBLE,
    "unbounded": Status.UNBOUNDED,
    "maxIterations": Status.ITERATION_LIMIT,
    "maxEvaluations": Status.ITERATION_LIMIT,
    "maxTimeLimit": Status.TIME_LIMIT,
}
_FORMATS = ("nl", "lp", "mps")
_FRACTION = 1e-4


def solve_externally(scope: Scope, solver: Any, verbose: bool) -> tuple[Catalogue, Outcome]:
    began, (solver, name) = time.perf_counter(), _available(solver)
    scenarios = fill_view(flat := pyo.ConcreteModel("graph"), scope)
    variables, rows, _ = listed(scope.contents, scope.links, [])
    sheets = []
    for owner, number, model, contents, copies, _ in scenarios:
        places = {id(variable): place for place, variable in enumerate(contents.variables)}
        linked = np.array([places[id(copy)] for copy in copies], int)
        sheets.append(
            Sheet(owner, np.array([number]), model, contents.variables, contents.constraints, linked)
        )
    by_sheet = [*(sheet.variables for sheet in sheets), variables]
    everything = [variable for part in by_sheet for variable in part]
    integers = [variable for variable in everything if not (variable.fixed or variable.is_continuous())]
    if integers and ("ipopt" in name.lower() or not getattr(solver, "has_capability", bool)("integer")):
        raise _relaxation_error(name, integers[0])

    # Solvers agree on the signs of a minimisation's duals, but not on a maximisation's.
    objective = flat.component("objective")
    if maximise := objective.sense == pyo.maximize:
        objective.expr, objective.sense = -objective.expr, pyo.minimize
    flat.del_component("dual")
    flat.dual = pyo.Suffix(direction=pyo.Suffix.LOCAL if integers or scope.others else pyo.Suffix.IMPORT)
    with _fixed_as_continuous(everything):
        results = solver.solve(flat, load_solutions=False, tee=verbose)
    condition = results.solver.termination_condition.name
    status = _STATUSES.get(condition, Status.FAILED)
    outcome = Outcome(status, np.nan, np.nan, [np.full((len(part), 1), np.nan) for part in by_sheet], None)
    outcome.detail = f"{name} ended with {condition}"
    if status not in (Status.INFEASIBLE, Status.UNBOUNDED, Status.FAILED) and len(results.solution):
        before = [variable.value for variable in everything]
        try:
            flat.solutions.load_from(results)
            for variable in integers:
                if not variable.stale and abs(variable.value - round(variable.value)) > _FRACTION:
                    raise _relaxation_error(name, variable)
            outcome.values = [_values(part) for part in by_sheet]
            outcome.objective, outcome.violation = pyo.value(objective), _violation(flat)
        finally:
            for variable, value in zip(everything, before, strict=True):
                variable.set_value(value, skip_validation=True)
        if len(flat.dual) and status in SOLVED:

            def column(rows: Sequence[Any]) -> Floats:
                return np.array([-flat.dual.get(row, 0.0) for row in rows]).reshape(-1, 1)

            of_rows = [*(column(sheet.rows) for sheet in sheets), column(rows)]
            outcome.multipliers = partial(Multipliers, of_rows, [column(item.links) for item in scenarios])
    outcome.timings = {"solving": time.perf_counter() - began}
    return Catalogue(scope, Communicator(), maximise, sheets, variables, rows), outcome


@contextmanager
def _fixed_as_continuous(variables: Sequence[Any]) -> Iterator[None]:
    """A solver that sees an integer variable gives no duals, even if it is fixed."""
    domains = [
        (item, item.domain)
        for item in variables
        if item.fixed and not item.is_continuous() and item.value in item.domain
    ]
    try:
        for variable, _ in domains:
            variable.domain = pyo.Reals
        yield
    finally:
        for variable, domain in domains:
            variable.domain = domain


def _available(solver: Any) -> tuple[Any, str]:
    name = solver if isinstance(solver, str) else str(getattr(solver, "name", type(solver).__name__))
    if isinstance(solver, str):
        solver = pyo.SolverFactory(solver)
    elif isinstance(solver, type) or not (hasattr(solver, "solve") and hasattr(solver, "options")):
        raise TypeError(
            "solver must be one of graphopt's, such as SchurSolver() or IpoptSolver(), a solver from "
            f"pyo.SolverFactory, or the name of one, not {solver!r}"
        )
    if not solver.available(exception_flag=False):
        raise ModelError(f"Pyomo cannot find a solver named {name} on this machine")
    return solver, name


def _relaxation_error(name: str, variable: Any) -> ModelError:
    return ModelError(
        f"The variable {variable.name} is not continuous, and {name} would relax it. "
        "Fix it, or use a solver for integers."
    )


def _values(variables: Sequence[Any]) -> Floats:
    """A variable that the solver never saw keeps its value, or zero, within its bounds."""
    unseen = [variable for variable in variables if variable.stale or variable.value is None]
    bounded = [
        np.clip(variable.value or 0.0, *variable.bounds)
        if any(bound is not None for bound in variable.bounds)
        else variable.value or 0.0
        for variable in unseen
    ]
    load(unseen, np.array(bounded, float))
    return np.array([variable.value for variable in variables], float).reshape(-1, 1)


def _violation(flat: Any) -> float:
    return max(
        [0.0, *(-float(row.slack()) for row in flat.component_data_objects(pyo.Constraint, active=True))]
    )


def write(flat: Any, path: Path) -> None:
    """With readable names, which for an NL file go in a .row and a .col file beside it."""
    if (kind := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        raise ModelError(f"The file's name must end in .nl, .lp or .mps, and {path.name} does not")
    with tempfile.TemporaryDirectory() as folder:
        try:
            flat.write(str(Path(folder, f"model.{kind}")), io_options={"symbolic_solver_labels": True})
        except (ValueError, RuntimeError, PyomoException) as error:
            raise ModelError(f"The graph cannot be written as {kind.upper()}: {error}") from None
        for file in Path(folder).iterdir():
            write_atomically(
                path if file.suffix == f".{kind}" else path.with_suffix(file.suffix), file.read_bytes()
            )
