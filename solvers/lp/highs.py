"""HiGHS on the whole problem."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from highspy import Highs, HighsBasis, HighsModelStatus

from ..interface import BaseSolver, Result, Status
from .program import NO_MULTIPLIERS, LinearProgram, relay_interrupt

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


class HighsSolver(BaseSolver):
    """HiGHS, for linear graphs with or without integer variables. Under MPI, every rank solves the whole.

    Args:
        options: HiGHS's options. They may also be given as keywords: `HighsSolver(mip_rel_gap=0.01)`.
        time_limit: The most seconds.
    """

    def __init__(
        self, options: Mapping[str, Any] | None = None, *, time_limit: float | None = None, **keywords: Any
    ) -> None:
        super().__init__(np.inf, time_limit)
        self.options = {**(options or {}), **keywords}

    def solve(self, program: LinearProgram, basis: object, verbose: bool) -> Result:
        """`basis` may be the `analysis` of an earlier result."""
        options = _DEFAULTS | {"time_limit": float(self.time_limit), "output_flag": verbose} | self.options
        highs, has_integers = program.in_highs(options), bool(program.integer.any())
        if (
            isinstance(basis, HighsBasis)
            and (len(basis.row_status), len(basis.col_status)) == program.matrix.shape
        ):
            highs.setBasis(basis)
        status = _run(highs)
        if highs.getModelStatus() == HighsModelStatus.kUnboundedOrInfeasible:
            status = _run(replace(program, cost=0 * program.cost).in_highs(options))
            return program.unsolved(Status.UNBOUNDED if status is Status.OPTIMAL else status)
        solution, info = highs.getSolution(), highs.getInfo()
        detail = highs.modelStatusToString(highs.getModelStatus()) if status is Status.FAILED else ""
        if not solution.value_valid:
            return program.unsolved(status, detail)
        x = np.clip(solution.col_value, program.lower, program.upper)
        x[program.integer] = x[program.integer].round()
        if has_integers:
            return Result(status, x, NO_MULTIPLIERS, info.mip_node_count, detail, info.mip_dual_bound)
        iterations = info.simplex_iteration_count + info.ipm_iteration_count
        if status is not Status.OPTIMAL:
            return Result(status, x, NO_MULTIPLIERS, iterations, detail)
        basis = highs.getBasis()
        y, bound = -np.array(solution.row_dual), info.objective_function_value
        return Result(status, x, y, iterations, bound=bound, analysis=basis if basis.valid else None)


def _run(highs: Highs) -> Status:
    # Python handles Ctrl-C only when some of its own code runs.
    for callback in highs.cbSimplexInterrupt, highs.cbIpmInterrupt, highs.cbMipInterrupt:
        callback.subscribe(relay_interrupt)
    highs.run()
    return _STATUSES.get(highs.getModelStatus(), Status.FAILED)
