"""Hands the flattened graph to Pyomo: to one of its solvers, or to one of its file writers."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.errors import InfeasibleConstraintException, PyomoException
from pyomo.core.base.label import ShortNameLabeler, TextLabeler

from ...compile.blocks.link_duals import Multipliers
from ...compile.reading.nodes import listed
from ...errors import ModelError
from ...io.atomic import write_all
from ...solvers import Status
from ...solvers.arrays import Floats
from ...solvers.check.optimality import TOLERANCE, Judgement
from ...solvers.comm import Communicator
from ...solvers.interface import SOLVED
from ...solvers.monitor import numerical_setting
from ..results.outcome import ComponentIndex, ScenarioColumns, SolveOutcome
from ..store.active_model import ActiveModel
from ..store.components import load
from ..store.flatten import fill_view
from .pyomo_point import PyomoPoint, PyomoProgram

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
#: A solver's value is taken to be a whole number, or on its bound, if it is this near.
FRACTION = 1e-4
#: The user's own numbers may miss a bound by this much, which allows for rounding.
_SLACK = 1e-8


class PyomoSolver:
    """A solver from `pyo.SolverFactory`, or the name of one."""

    def __init__(self, solver: Any) -> None:
        self.solver, self.name = _available(solver)

    def require_integers(self, variable: Any) -> None:
        if "ipopt" in self.name.lower() or not getattr(self.solver, "has_capability", bool)("integer"):
            raise self.relaxation_error(variable)

    def relaxation_error(self, variable: Any) -> ModelError:
        return ModelError(
            f"The variable {variable.name} is not continuous, and {self.name} would relax it. "
            "Fix it, or use a solver for integers."
        )

    def solve(self, model: Any, verbose: bool) -> tuple[Status, str, Any]:
        """The status that the solver claims, a detail, and Pyomo's results if they had a point to load."""
        try:
            results = self.solver.solve(model, load_solutions=False, tee=verbose)
        except InfeasibleConstraintException as error:
            return Status.INFEASIBLE, str(error), None
        condition = results.solver.termination_condition.name
        status, detail = _STATUSES.get(condition, Status.FAILED), f"{self.name} ended with {condition}"
        if status in (Status.INFEASIBLE, Status.UNBOUNDED, Status.FAILED) or not len(results.solution):
            return Status.FAILED if status in SOLVED else status, detail, None
        model.solutions.load_from(results)
        return status, detail, results


def solve_flattened(
    active_model: ActiveModel,
    external: PyomoSolver,
    verbose: bool,
    compiles: bool,
    objective_unit: float = 1.0,
) -> tuple[ComponentIndex, SolveOutcome]:
    """A success is checked for feasibility, unless it has duals and the graph `compiles` for a full check."""
    scenarios, sums = fill_view(flat := pyo.ConcreteModel("graph"), active_model)
    variables, rows, _ = listed(active_model.contents, active_model.links, [])
    scenario_columns = []
    for owner, number, model, contents, copies, _ in scenarios:
        places = {id(variable): place for place, variable in enumerate(contents.variables)}
        linked = np.array([places[id(copy)] for copy in copies], int)
        scenario_columns.append(
            ScenarioColumns(
                owner, np.array([number]), model, contents.variables, contents.constraints, linked
            )
        )
    by_group = [*(columns.variables for columns in scenario_columns), variables]
    everything = [variable for part in by_group for variable in part]
    integers = [variable for variable in everything if not (variable.fixed or variable.is_continuous())]
    if integers:
        external.require_integers(integers[0])

    # Solvers agree on the signs of a minimisation's duals, but not on a maximisation's.
    objective = flat.component("objective")
    if maximise := objective.sense == pyo.maximize:
        objective.expr, objective.sense = -objective.expr, pyo.minimize
    if objective_unit != 1:
        objective.expr = objective.expr / objective_unit
    flat.del_component("dual")
    flat.dual = pyo.Suffix(
        direction=pyo.Suffix.LOCAL if integers or active_model.others else pyo.Suffix.IMPORT
    )
    outcome = SolveOutcome(
        Status.INFEASIBLE, np.nan, np.nan, [np.full((len(part), 1), np.nan) for part in by_group], None
    )
    before = [variable.value for variable in everything]
    try:
        if _run(external, flat, everything, outcome, verbose):
            for variable in integers:
                if not variable.stale and abs(variable.value - round(variable.value)) > FRACTION:
                    raise external.relaxation_error(variable)
            outcome.values = [_values(part) for part in by_group]
            load(everything, x := np.concatenate(outcome.values, axis=None))
            outcome.objective, outcome.violation = objective_unit * pyo.value(objective), _violation(flat)
            if flat.dual.import_enabled() and outcome.status in SOLVED:
                of_rows = [_multipliers(flat, columns.rows) for columns in scenario_columns]
                of_rows.append(_multipliers(flat, [sums.get(id(row), row) for row in rows]))
                of_links = [_multipliers(flat, item.links) for item in scenarios]
                if not any(np.isnan(column).any() for column in of_rows + of_links):
                    scaled = ([objective_unit * column for column in part] for part in (of_rows, of_links))
                    outcome.multipliers = partial(Multipliers, *scaled)
            if outcome.status in SOLVED and not (compiles and outcome.multipliers):
                _judge(PyomoPoint(PyomoProgram(flat, everything), x), outcome)
    finally:
        for variable, value in zip(everything, before, strict=True):
            variable.set_value(value, skip_validation=True)
    return ComponentIndex(active_model, Communicator(), maximise, scenario_columns, variables, rows), outcome


def _judge(point: PyomoPoint, outcome: SolveOutcome) -> None:
    with numerical_setting():
        errors = Judgement(point, None).errors()
    if not errors.are_acceptable()[0]:
        outcome.status, outcome.detail = Status.FAILED, errors.describe()
    elif errors.worst[0] > 1:
        outcome.status = Status.ACCEPTABLE


def _run(
    external: PyomoSolver, flat: Any, variables: list[Any], outcome: SolveOutcome, verbose: bool
) -> bool:
    """Set the outcome's status, and return whether the variables hold a point."""
    # A solver is told nothing of the bounds of a variable that is fixed, or that no row uses.
    for variable in variables:
        lower, upper = _range(variable)
        if lower > upper or (variable.fixed and not lower - _SLACK <= variable.value <= upper + _SLACK):
            outcome.detail = f"the bounds of {variable.name} leave it no value"
            return False
    if all(variable.fixed for variable in variables):
        outcome.status = Status.OPTIMAL if _violation(flat) <= _SLACK else Status.INFEASIBLE
        return outcome.status is Status.OPTIMAL
    with _fixed_as_continuous(variables):
        outcome.status, outcome.detail, results = external.solve(flat, verbose)
    if results is not None and outcome.status is Status.OPTIMAL:
        lower, upper = results.problem.lower_bound, results.problem.upper_bound
        if None not in (lower, upper) and np.inf > upper - lower > TOLERANCE * max(abs(lower), abs(upper)):
            # The solver stopped at a gap that its options allow.
            outcome.status = Status.ACCEPTABLE
    return results is not None


def _range(variable: Any) -> tuple[float, float]:
    lower, upper = (
        default if bound is None else bound
        for bound, default in zip(variable.bounds, (-np.inf, np.inf), strict=True)
    )
    return (np.ceil(lower - _SLACK), np.floor(upper + _SLACK)) if variable.is_integer() else (lower, upper)


def _multipliers(flat: Any, rows: Sequence[Any]) -> Floats:
    """NaN for a row that may bind, if the solver left it out, as a presolve does."""

    def missing(row: Any) -> float:
        idle = row.ctype is pyo.Objective or row.slack() > FRACTION or pyo.is_fixed(row.body)
        return 0.0 if idle else np.nan

    return np.array([-flat.dual[row] if row in flat.dual else missing(row) for row in rows]).reshape(-1, 1)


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
        if solver not in pyo.SolverFactory and not shutil.which(solver) and ":" not in solver:
            raise ModelError(f"Pyomo cannot find a solver named {name}")
        solver = pyo.SolverFactory(solver)
        # Not getattr: the stand-in for a solver that Pyomo cannot load raises RuntimeError from it.
        if "writer_config" in vars(solver).get("config", ()):
            # The rows that it removes would get no duals.
            solver.config.writer_config.linear_presolve = False
    elif isinstance(solver, type) or not (hasattr(solver, "solve") and hasattr(solver, "options")):
        raise TypeError(
            "solver must be one of graphopt's, such as SchurSolver() or IpoptSolver(), a solver from "
            f"pyo.SolverFactory, or the name of one, not {solver!r}"
        )
    if not solver.available(exception_flag=False):
        raise ModelError(f"Pyomo cannot find a solver named {name} on this machine")
    return solver, name


def _values(variables: Sequence[Any]) -> Floats:
    """Within the bounds, and whole for integers. One that the solver never saw keeps its value, or zero."""
    values = np.empty((len(variables), 1))
    for place, item in enumerate(variables):
        value = round(item.value or 0.0) if item.is_integer() else item.value or 0.0
        lower, upper = _range(item)
        values[place] = item.value if item.fixed else min(max(value, lower), upper)
    return values


def _violation(flat: Any) -> float:
    return max(
        [0.0, *(-float(row.slack()) for row in flat.component_data_objects(pyo.Constraint, active=True))]
    )


def write(flat: Any, path: Path) -> None:
    """With readable names, which for an NL file go in a .row and a .col file beside it."""
    if (kind := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        raise ModelError(f"The file's name must end in .nl, .lp or .mps, and {path.name} does not")
    # Two names may differ only in characters that these formats lack.
    names = ShortNameLabeler(240, "_", labeler=TextLabeler(), caseInsensitive=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            flat.write(
                str(Path(folder, f"model.{kind}")),
                io_options={"symbolic_solver_labels": True} if kind == "nl" else {"labeler": names},
            )
        except (ValueError, RuntimeError, PyomoException) as error:
            raise ModelError(f"The graph cannot be written as {kind.upper()}: {error}") from None
        written = {file.suffix: file.read_bytes() for file in Path(folder).iterdir()}
    main = {path: written.pop(f".{kind}")}
    write_all(main | {path.with_suffix(suffix): content for suffix, content in written.items()})
