"""graphopt behind the solver interface of `pyomo.contrib.solver`."""

import io
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from pyomo.common.collections import ComponentMap
from pyomo.common.config import ConfigDict
from pyomo.contrib.solver.common.base import Availability, SolverBase
from pyomo.contrib.solver.common.config import SolverConfig
from pyomo.contrib.solver.common.results import Results, SolutionStatus, TerminationCondition
from pyomo.contrib.solver.common.solution_loader import SolutionLoader
from pyomo.contrib.solver.common.util import (
    NoDualsError,
    NoOptimalSolutionError,
    NoReducedCostsError,
    NoSolutionError,
)

from ..solvers import Status
from ..solvers.interface import SOLVED
from .answer import Answer
from .engine import VERSION, Engine
from .graphopt_pyomo_hook import NAME
from .options import Options

_CONDITIONS = {
    Status.OPTIMAL: (TerminationCondition.convergenceCriteriaSatisfied, SolutionStatus.optimal),
    Status.ACCEPTABLE: (TerminationCondition.convergenceCriteriaSatisfied, SolutionStatus.feasible),
    Status.STALLED: (TerminationCondition.minStepLength, SolutionStatus.feasible),
    Status.ITERATION_LIMIT: (TerminationCondition.iterationLimit, SolutionStatus.unknown),
    Status.TIME_LIMIT: (TerminationCondition.maxTimeLimit, SolutionStatus.unknown),
    Status.INFEASIBLE: (TerminationCondition.locallyInfeasible, SolutionStatus.infeasible),
    Status.UNBOUNDED: (TerminationCondition.unbounded, SolutionStatus.unknown),
}


class GraphoptSolver(SolverBase):  # type: ignore[misc]
    """graphopt's solver for plain models, as `pyomo.contrib.solver.common.factory.SolverFactory` gives it.

    It keeps the compiled form of its last few models, so keep it to solve a model again.

    Args:
        keywords: Pyomo's settings for every solve, such as `solver_options`, `time_limit` and `tee`.
    """

    name = NAME
    CONFIG = SolverConfig()
    CONFIG.declare("writer_config", ConfigDict(implicit=True, description="Unused: no file is written."))

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._engine = Engine()

    def available(self) -> Any:
        """Return that the solver is available, as it always is."""
        return Availability.FullLicense

    def version(self) -> tuple[int, ...]:
        """Return graphopt's version as a tuple of numbers."""
        return VERSION

    def solve(self, model: Any, **keywords: Any) -> Any:
        """Solve a model or a block, and return Pyomo's `Results`.

        Args:
            model: A concrete model, or one block of it.
            keywords: Settings for this solve, in place of those in `config`.

        Raises:
            ModelError: If the model has a part that graphopt cannot solve.
            NoOptimalSolutionError: If the solve fails, and `raise_exception_on_nonoptimal_result` is set.
        """
        results, began = Results(), time.perf_counter()
        results.timing_info.start_timestamp = datetime.now(UTC)
        config = results.solver_config = self.config(value=keywords, preserve_implicit=True)
        # Options that are given here add to the solver's own, and do not replace them all.
        options = Options.read(self.config.solver_options.value() | config.solver_options.value())
        log = io.StringIO()
        answer = self._engine.solve(
            model, options, config.time_limit, [*config.tee, log], explains=bool(config.tee)
        )

        condition, status = _CONDITIONS.get(answer.status, (TerminationCondition.error, None))
        if answer.is_plainly_infeasible:
            condition = TerminationCondition.provenInfeasible
        results.termination_condition = condition
        results.solution_status = status if answer.has_point else SolutionStatus.noSolution
        results.incumbent_objective = answer.objective if answer.status in SOLVED else None
        results.objective_bound = answer.bound
        results.solver_name, results.solver_version, results.solver_log = self.name, VERSION, log.getvalue()
        results.extra_info.iteration_count, results.extra_info.message = answer.iterations, answer.message
        results.solution_loader = _Loader(model, answer)
        if config.raise_exception_on_nonoptimal_result:
            require_optimum(answer)
        if config.load_solutions:
            results.solution_loader.load_solution()
        results.timing_info.wall_time = time.perf_counter() - began
        return results


def require_optimum(answer: Answer) -> None:
    """Raise Pyomo's `NoOptimalSolutionError`, with the cause as a note, unless the model is solved."""
    if answer.status not in SOLVED:
        error = NoOptimalSolutionError()
        error.add_note(answer.message)
        raise error


class _Loader(SolutionLoader):  # type: ignore[misc]
    def __init__(self, model: Any, answer: Answer) -> None:
        self._pyomo_model, self._answer = model, answer

    def get_number_of_solutions(self) -> int:
        return int(self._answer.has_point)

    def get_vars(self, vars_to_load: Sequence[Any] | None = None) -> Any:
        return _chosen(self._with_point().values(), vars_to_load)

    def load_vars(self, vars_to_load: Sequence[Any] | None = None) -> None:
        if vars_to_load is None:
            self._with_point().load_values()
        else:
            super().load_vars(vars_to_load)

    def get_duals(self, cons_to_load: Sequence[Any] | None = None) -> dict[Any, float]:
        if not self._with_point().has_duals:
            raise NoDualsError
        return dict(_chosen(self._answer.suffix("dual"), cons_to_load))

    def get_reduced_costs(self, vars_to_load: Sequence[Any] | None = None) -> Any:
        if not self._with_point().has_duals:
            raise NoReducedCostsError
        return _chosen(self._answer.suffix("rc"), vars_to_load)

    def load_import_suffixes(self) -> None:
        self._answer.load_suffixes(self._pyomo_model)

    def _with_point(self) -> Answer:
        if not self._answer.has_point:
            raise NoSolutionError(self._answer.message)
        return self._answer


def _chosen(pairs: Iterable[tuple[Any, float]], wanted: Sequence[Any] | None) -> Any:
    """The numbers of some components, or of all. One that the solve did not have is left out."""
    found = ComponentMap(pairs)
    return found if wanted is None else ComponentMap((item, found[item]) for item in wanted if item in found)
