"""graphopt behind the solver interface of `pyomo.environ.SolverFactory`."""

import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from os import PathLike
from typing import Any

import pyomo.environ as pyo
from pyomo.contrib.solver.common.config import TextIO_or_Logger
from pyomo.core.base.PyomoModel import ModelSolution
from pyomo.opt import OptSolver, Solution, SolutionStatus, SolverResults, SolverStatus, TerminationCondition

from ..errors import SolveError
from ..solvers import Status
from ..solvers.interface import SOLVED
from ..solvers.process import paused_collection
from .answer import SUFFIXES, Answer, suffixes_of
from .engine import VERSION, Engine
from .graphopt_pyomo_hook import NAME
from .interface import GraphoptSolver, require_optimum
from .options import Options, logger

# The solver's statuses are those that Pyomo reads from the ipopt program's answers.
_CONDITIONS = {
    Status.OPTIMAL: (TerminationCondition.optimal, SolverStatus.ok, SolutionStatus.optimal),
    Status.ACCEPTABLE: (TerminationCondition.optimal, SolverStatus.ok, SolutionStatus.feasible),
    Status.STALLED: (TerminationCondition.feasible, SolverStatus.warning, SolutionStatus.feasible),
    Status.ITERATION_LIMIT: (
        TerminationCondition.maxIterations,
        SolverStatus.warning,
        SolutionStatus.stoppedByLimit,
    ),
    Status.TIME_LIMIT: (
        TerminationCondition.maxTimeLimit,
        SolverStatus.warning,
        SolutionStatus.stoppedByLimit,
    ),
    Status.INFEASIBLE: (TerminationCondition.infeasible, SolverStatus.warning, SolutionStatus.infeasible),
    Status.UNBOUNDED: (TerminationCondition.unbounded, SolverStatus.warning, SolutionStatus.unbounded),
}
_FAILURE = TerminationCondition.internalSolverError, SolverStatus.error, SolutionStatus.error

# Scripts pass these for a solver's program and the files that it reads. graphopt has neither.
_ABOUT_FILES = {
    "executable",
    "validate",
    "solver_io",
    "keepfiles",
    "solnfile",
    "symbolic_solver_labels",
    "file_determinism",
    "export_nonlinear_variables",
    "export_defined_variables",
    "skip_trivial_constraints",
    "writer_config",
    "report_timing",
}


class FailedSolveError(SolveError, ValueError):
    """There is no point to load. Pyomo raises a `ValueError` for that, which scripts catch."""


class LegacyGraphoptSolver(OptSolver):  # type: ignore[misc]
    """graphopt's solver for plain models, as `pyo.SolverFactory("graphopt")` gives it.

    Args:
        options: IPOPT's options by their names, which hold for every solve.
        solver_options: More of them, as "ipopt_v2" takes them.
        keywords: Those about a solver's program and its files, such as `executable`. They are ignored.

    Raises:
        ValueError: For any other keyword.

    Example:
        >>> import pyomo.environ as pyo
        >>> model = pyo.ConcreteModel()
        >>> model.x = pyo.Var()
        >>> model.cost = pyo.Objective(expr=(model.x - 3) ** 2)
        >>> results = pyo.SolverFactory("graphopt").solve(model)
        >>> round(model.x.value, 6)
        3.0
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        solver_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        _check_keywords(keywords)
        super().__init__(type=NAME, options={**(options or {}), **(solver_options or {})})
        for ability in "linear", "integer", "quadratic_objective", "quadratic_constraint":
            self._capabilities[ability] = True
        self._engine = Engine()

    @cached_property
    def config(self) -> Any:
        """The settings as "ipopt_v2" has them. Only `solver_options`, `time_limit` and `tee` count."""
        return GraphoptSolver.CONFIG()

    def version(self) -> tuple[int, ...]:
        """Return graphopt's version as a tuple of numbers."""
        return VERSION

    def warm_start_capable(self) -> bool:
        """Return True, since a nonlinear solve always starts from the variables' values."""
        return True

    def solve(
        self,
        model: Any,
        *,
        tee: Any = False,
        logfile: str | PathLike[str] | None = None,
        timelimit: float | None = None,
        load_solutions: bool = True,
        options: Mapping[str, Any] | None = None,
        solver_options: Mapping[str, Any] | None = None,
        options_string: str = "",
        suffixes: Iterable[str] | None = None,
        warmstart: bool = False,
        raise_exception_on_nonoptimal_result: bool = False,
        **keywords: Any,
    ) -> Any:
        """Solve a model or a block, and return Pyomo's `SolverResults`.

        Args:
            model: A concrete model, or one block of it.
            tee: Print the log. It may also be a stream, a logger or a list of them.
            logfile: A file for the log.
            timelimit: The most seconds, with reading the model.
            load_solutions: If False, the model is left alone until `model.solutions.load_from(results)`.
            options: Further options for this solve, as are `solver_options` and `options_string`.
            suffixes: Those to put in the solution, beside the model's own.
            warmstart: It changes nothing, since the values are always the start.
            raise_exception_on_nonoptimal_result: As "ipopt_v2" takes it.

        Raises:
            ModelError: If the model has a part that graphopt cannot solve.
            SolveError: If solutions are to be loaded and the solve left none. It is a `ValueError` too.
        """
        # Few scripts use `config`, and it is slow to make.
        began, config = time.perf_counter(), vars(self).get("config", GraphoptSolver.CONFIG)
        _check_keywords(keywords)
        given = {**config.solver_options.value(), **self.options, **(options or {}), **(solver_options or {})}
        given |= self._options_string_to_dict(options_string)
        answer = self._engine.solve(
            model,
            Options.read(given),
            config.time_limit if timelimit is None else timelimit,
            TextIO_or_Logger(tee) or config.tee,
            logfile,
        )
        if raise_exception_on_nonoptimal_result:
            require_optimum(answer)
        results = _results(answer)
        imported = (name for name, suffix in suffixes_of(model).items() if suffix.import_enabled())
        wanted = {*imported, *(suffixes or ())}.intersection(SUFFIXES)
        with paused_collection:
            if load_solutions:
                _load(model, answer, wanted)
            elif answer.has_point:
                _add_solution(results, answer, wanted)
        results.solver.time = time.perf_counter() - began
        return results


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    if unknown := sorted(keywords.keys() - _ABOUT_FILES):
        raise ValueError(f"graphopt takes no keyword {unknown[0]}. Give a solver's options in `options`.")


def _results(answer: Answer) -> Any:
    results = SolverResults()
    results._smap = results._smap_id = None
    solver, problem = results.solver, results.problem
    solver.termination_condition, solver.status, _ = _CONDITIONS.get(answer.status, _FAILURE)
    solver.name, solver.message, solver.iterations = NAME, answer.message, answer.iterations
    problem.number_of_variables, problem.number_of_constraints = answer.n_variables, answer.n_constraints
    problem.number_of_objectives = int(answer.objective is not None)
    problem.sense = pyo.maximize if answer.maximises else pyo.minimize
    if answer.objective is not None:
        reached = (
            answer.objective if answer.status in SOLVED else float("-inf" if answer.maximises else "inf")
        )
        bounds = (reached, answer.bound) if answer.maximises else (answer.bound, reached)
        problem.lower_bound, problem.upper_bound = bounds
    return results


def _load(model: Any, answer: Answer, suffixes: set[str]) -> None:
    """As `model.solutions.load_from` would, without its labels."""
    if answer.status not in _CONDITIONS:
        raise FailedSolveError(f"{answer.message} Pass load_solutions=False to get the results instead.")
    if answer.status is not Status.OPTIMAL:
        logger.warning('The solve of "%s" ended as %s. %s', model.name, answer.status, answer.message)
    if answer.has_point:
        answer.load_values()
    answer.load_suffixes(model)
    if (solutions := getattr(model, "solutions", None)) is not None and answer.has_point:
        # This is for `solutions.store_to`, which takes the values from the model if it finds no entries.
        solutions.clear(clear_symbol_maps=False)
        solutions.solutions.append(solution := ModelSolution())
        solution._metadata["status"], solutions.index = _CONDITIONS[answer.status][2], 0
        solution._entry.update(_entries(answer, suffixes) if suffixes else {})


def _add_solution(results: Any, answer: Answer, suffixes: set[str]) -> None:
    """In the form that `model.solutions.load_from` reads."""
    solution, symbols = Solution(), pyo.SymbolMap(pyo.NumericLabeler("x"))
    solution.status, solution.message = _CONDITIONS[answer.status][2], answer.message
    for kind, entries in _entries(answer, suffixes).items():
        getattr(solution, kind).update((symbols.getSymbol(item), entry) for item, entry in entries.values())
    results.solution.insert(solution)
    results._smap = symbols


def _entries(answer: Answer, suffixes: set[str]) -> dict[str, dict[int, tuple[Any, dict[str, float]]]]:
    """As Pyomo keeps a solution: by kind and `id`, each component with its numbers by name."""
    variables = {id(variable): (variable, {"Value": value}) for variable, value in answer.values()}
    for name in suffixes - {"dual"}:
        for variable, number in answer.suffix(name):
            variables[id(variable)][1]["Rc" if name == "rc" else name] = number
    duals = answer.suffix("dual") if "dual" in suffixes else ()
    return {"variable": variables, "constraint": {id(row): (row, {"Dual": dual}) for row, dual in duals}}
