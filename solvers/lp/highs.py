"""HiGHS on the whole problem."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from highspy import Highs, HighsBasis, HighsModelStatus

from ..interface import BaseSolver, Result, Status
from .attempt import Attempt
from .binding import KEEP_COEFFICIENTS, in_highs, relay_interrupt, stop_workers
from .checked import solve_linear
from .program import NO_MULTIPLIERS, LinearProgram

_STATUSES = {
    HighsModelStatus.kOptimal: Status.OPTIMAL,
    HighsModelStatus.kModelEmpty: Status.OPTIMAL,
    HighsModelStatus.kInfeasible: Status.INFEASIBLE,
    HighsModelStatus.kUnbounded: Status.UNBOUNDED,
    HighsModelStatus.kTimeLimit: Status.TIME_LIMIT,
    HighsModelStatus.kIterationLimit: Status.ITERATION_LIMIT,
    HighsModelStatus.kSolutionLimit: Status.ITERATION_LIMIT,
    HighsModelStatus.kInterrupt: Status.INTERRUPTED,
}
# HiGHS's own gap of 1e-4 is too wide to be called optimal.
_DEFAULTS = {"mip_rel_gap": 1e-7}
# For a repair. HiGHS takes tolerances down to 1e-10, but rounding then often stops it.
_STRICT = {
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-9,
    "mip_feasibility_tolerance": 1e-9,
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
}
# A repair does without the first-order methods, and without presolve, which has tolerances of its own.
_EXACT_VERTEX = {"solver": "simplex", "presolve": "off"}
# Where coefficients span many orders of magnitude, the simplex method can miss a solution that this finds.
_SECOND_OPINION = {"solver": "ipm", "run_crossover": "on", "ipm_iteration_limit": 200}
# After these, a repair asks for that second opinion.
_DOUBTED = Status.FAILED, Status.UNBOUNDED, Status.INFEASIBLE
# The options that are in the objective's units.
_COSTS = "mip_abs_gap", "objective_bound", "objective_target"


class HighsSolver(BaseSolver):
    """HiGHS, for linear graphs with or without integer variables. Under MPI, every rank solves the whole.

    Args:
        options: HiGHS's options. They may also be given as keywords: `HighsSolver(mip_rel_gap=0.01)`.
        time_limit: The most seconds.

    Example:
        >>> from graphopt.models import farmer
        >>> round(farmer.graph().solve(HighsSolver()).objective)
        -108390
    """

    def __init__(
        self, options: Mapping[str, Any] | None = None, *, time_limit: float | None = None, **keywords: Any
    ) -> None:
        super().__init__(np.inf, time_limit)
        self.options = {**(options or {}), **keywords}

    def solve(self, program: LinearProgram, basis: object, verbose: bool) -> Result:
        """Solve a linear program, and check the answer. `ModelGraph.solve` calls this.

        Args:
            program: The program.
            basis: The `analysis` of an earlier result to start from, or None.
            verbose: Whether to print HiGHS's log.

        Raises:
            ValueError: If HiGHS refuses an option, or if `solve_relaxation` is set.
        """
        if program.has_integers and str(self.options.get("solve_relaxation")).lower() in ("true", "on", "1"):
            raise ValueError(
                "solve_relaxation would give fractions for integers. Change their domains instead."
            )
        deadline = time.perf_counter() + float(self.options.get("time_limit", self.time_limit))
        # HiGHS refuses to run with another number of threads than it has started.
        if self.options.get("threads"):
            stop_workers()
        return solve_linear(program, partial(self.run, basis=basis, verbose=verbose, deadline=deadline))

    def run(self, attempt: Attempt, basis: object, verbose: bool, deadline: float) -> Result:
        """Run HiGHS once, and return its answer unchecked. The deadline is by `time.perf_counter`."""
        program, chosen = attempt.program, self.options
        options = {"output_flag": verbose} | tolerances(attempt.is_strict) | chosen
        options |= {name: float(chosen[name]) / attempt.units.objective for name in _COSTS if name in chosen}
        options["time_limit"] = max(0.0, deadline - time.perf_counter())
        if attempt.is_strict and not program.has_integers:
            options |= _EXACT_VERTEX
        highs = in_highs(program, options)
        shape = (len(basis.row_status), len(basis.col_status)) if isinstance(basis, HighsBasis) else None
        if shape == program.matrix.shape and not attempt.is_strict:
            highs.setBasis(basis)
        status = _run(highs)
        if attempt.is_strict and not program.has_integers and status in _DOUBTED:
            second = in_highs(program, options | _SECOND_OPINION)
            if _run(second) is Status.OPTIMAL:
                highs, status = second, Status.OPTIMAL
        if highs.getModelStatus() == HighsModelStatus.kUnboundedOrInfeasible:
            status = _run(in_highs(replace(program, cost=0 * program.cost), options))
            return program.unsolved(Status.UNBOUNDED if status is Status.OPTIMAL else status)
        if status is Status.INFEASIBLE and program.has_integers and "objective_bound" in chosen:
            return program.unsolved(Status.FAILED, "no point is within the objective_bound")
        solution, info = highs.getSolution(), highs.getInfo()
        detail = highs.modelStatusToString(highs.getModelStatus()) if status is Status.FAILED else ""
        if not solution.value_valid:
            return program.unsolved(status, detail)
        x = np.array(solution.col_value)
        if program.has_integers:
            if status is Status.OPTIMAL and chosen.keys() & {"mip_rel_gap", "mip_abs_gap"}:
                status = Status.ACCEPTABLE
            return Result(status, x, NO_MULTIPLIERS, info.mip_node_count, detail, info.mip_dual_bound)
        iterations = info.simplex_iteration_count + info.ipm_iteration_count
        if status is not Status.OPTIMAL:
            return Result(status, x, NO_MULTIPLIERS, iterations, detail)
        basis = highs.getBasis()
        y, bound = -np.array(solution.row_dual), info.objective_function_value
        return Result(status, x, y, iterations, bound=bound, analysis=basis if basis.valid else None)


def tolerances(is_strict: bool) -> dict[str, Any]:
    """Return the options under which HiGHS's answers can pass the check."""
    return KEEP_COEFFICIENTS | (_STRICT if is_strict else _DEFAULTS)


def _run(highs: Highs) -> Status:
    # Python handles Ctrl-C only when some of its own code runs.
    for callback in highs.cbSimplexInterrupt, highs.cbIpmInterrupt, highs.cbMipInterrupt:
        callback.subscribe(relay_interrupt)
    highs.run()
    return _STATUSES.get(highs.getModelStatus(), Status.FAILED)
