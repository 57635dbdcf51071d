"""Restores what a big M has rounded away.

As a matrix row, x ≤ 3.7 + M·(1 − b) has the bound 3.7 + M, in which the 3.7 loses its digits. With b fixed,
the row is evaluated as the user wrote it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...solvers import Result, Status
from ...solvers.arrays import Floats
from ...solvers.check.optimality import TOLERANCE
from ...solvers.interface import SOLVED
from ...solvers.lp.program import LinearPoint, LinearProgram
from .linear_program import LinearGraph

# A bound that is off by less than this share of its row's other terms does no harm.
_HARMLESS = 1e-8
# If the objective moves by more than this share of its terms, other integers may well be better.
_LARGEST_SHIFT = 1e-4
_DETAIL = "a big M is so large that it rounds away the other constants in its row, so use a smaller one"


def solve_exactly(linear: LinearGraph, solve: Callable[[LinearProgram], Result]) -> Result:
    """Solve, and solve again with the integers fixed if their rows had lost digits. It is collective."""
    program, result = linear.program, solve(linear.program)
    if result.status not in SOLVED or not program.has_integers:
        return result
    x, bounds = result.x, _finite_bounds(program)
    others = program.magnitudes @ np.where(program.whole, 0.0, np.abs(x))
    is_mixed = (program.magnitudes @ program.whole > 0) & (program.magnitudes @ ~program.whole > 0)
    may_be_off = is_mixed & (np.spacing(np.abs(bounds)) > _HARMLESS * others) & (bounds != 0)
    if not program.comm.any(bool(may_be_off.any())):
        return result
    fixed = linear.with_integers_at(x).program
    exact = _finite_bounds(fixed)
    lost = np.abs(bounds - program.matrix @ np.where(program.whole, x, 0.0) - exact)
    is_off = is_mixed & (exact != 0) & (lost > _HARMLESS * (others + np.abs(exact)))
    if not program.comm.any(bool(is_off.any())):
        return result

    refined = solve(fixed)
    if refined.status not in (*SOLVED, Status.INFEASIBLE):
        return replace(result, status=refined.status, detail=refined.detail)
    shift = abs(LinearPoint(program, refined.x).objective - LinearPoint(program, x).objective)
    terms = program.total(np.abs(program.cost * refined.x))
    if refined.status is Status.INFEASIBLE or shift > _LARGEST_SHIFT * terms:
        return replace(result, status=Status.FAILED, detail=_DETAIL, bound=None)
    is_sure = refined.status is Status.OPTIMAL and shift <= TOLERANCE * terms
    bound = None if result.bound is None else result.bound - shift
    return replace(result, status=result.status if is_sure else Status.ACCEPTABLE, x=refined.x, bound=bound)


def _finite_bounds(program: LinearProgram) -> Floats:
    """Return the rows' lower bounds above their upper ones, with zero where there is none."""
    bounds = np.array([program.row_lower, program.row_upper])
    return np.where(np.isfinite(bounds), bounds, 0.0)
