"""The nearest point of a box that meets some dense rows, for a batch, and its derivatives.

    min ½|d − aim|²   s.t.   rows d ≤ limits,  lower ≤ d ≤ upper

It is an active-set method on the dual, like Lawson and Hanson's. A variable at a bound leaves the problem,
so the only matrix to factor is that of the working rows' products. All that is violated joins at once.
Those products square the condition number, and nothing checks the answer. So it serves to propose steps.
"""

import math
from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..jit.kernels import kernel, kernel_part
from .codes import INFEASIBLE, NOT_FINITE, SOLVED, UNSOLVED
from .factors import cholesky, divide_by_lower, divide_by_upper, rotate, row_times, subtract_rows

#: A row gives way by this share of its multiplier, so that dependent rows still have factors.
_SOFTNESS = 1e-12
#: The rows conflict if one gives way by this share of the first violation.
_CONFLICT = 1e-4
#: Rounding explains a violation of this share of the numbers' size.
_NOISE = 1e-11
#: Ten rounds are usual. Only rounding could make the method cycle.
_MOST_ROUNDS = 100

# Infinite bounds and the checks for NaN rule out the rest of fast maths.
_FAST = {"contract", "reassoc", "nsz", "arcp"}
_part = kernel_part(error_model="numpy", fastmath=_FAST)
#: For one that allocates nothing, and so need not count the references to its arrays.
_lean_part = kernel_part(error_model="numpy", fastmath=_FAST, _nrt=False)
_ROWS = "f8[:, ::1]"


class BoxedProblem(NamedTuple):
    """The data of the problem above. The kernels take one problem, and the other functions a batch."""

    aim: Floats
    rows: Floats
    limits: Floats
    lower: Floats
    upper: Floats


class BoxedOptimum(NamedTuple):
    """The nearest point d, with what holds it there."""

    d: Floats
    #: One for each row.
    multipliers: Floats
    #: By variable: -1 at its lower bound, 1 at its upper, and else 0.
    sides: Ints


def project(batch: BoxedProblem) -> tuple[Ints, BoxedOptimum]:
    """Return each problem's code and its optimum, which is all zeros unless the code is `SOLVED`."""
    codes = np.empty(len(batch.aim), np.int64)
    found = BoxedOptimum(
        np.zeros(batch.aim.shape), np.zeros(batch.limits.shape), np.zeros(batch.aim.shape, np.int64)
    )
    project_each(*(np.require(array, float, ["C", "W"]) for array in batch), *found, codes)
    for array in found:
        array[codes != SOLVED] = 0
    return codes, found


def gradients(rows: Floats, found: BoxedOptimum, of_d: Floats) -> BoxedProblem:
    """Return a loss's gradient by each member of the problems, given its gradient `of_d` by the solution."""
    d, multipliers, sides = found
    is_working = multipliers > 0
    working = np.where(is_working[..., None], rows, 0.0)
    on_free = working * (sides == 0)[:, None]
    shifts = np.where(is_working, _SOFTNESS * np.vecdot(working, working), 1.0)
    products = on_free @ on_free.mT + shifts[..., None] * np.eye(rows.shape[1])
    of_limits = np.linalg.solve(products, on_free @ of_d[..., None])[..., 0]
    rest = of_d - np.vecmat(of_limits, working)
    of_aim = rest * (sides == 0)
    of_rows = -of_limits[..., None] * d[:, None] - multipliers[..., None] * of_aim[:, None]
    return BoxedProblem(of_aim, of_rows, of_limits, rest * (sides < 0), rest * (sides > 0))


@kernel(
    f"void({_ROWS}, f8[:, :, ::1], {_ROWS}, {_ROWS}, {_ROWS}, {_ROWS}, {_ROWS}, i8[:, ::1], i8[::1])",
    error_model="numpy",
    nogil=True,
)
def project_each(
    aim: Floats,
    rows: Floats,
    limits: Floats,
    lower: Floats,
    upper: Floats,
    d: Floats,
    multipliers: Floats,
    sides: Ints,
    codes: Ints,
) -> None:
    """It takes seconds to compile, so a few small problems run as Python until it is in the cache."""
    for at in range(len(codes)):
        codes[at] = _project(
            BoxedProblem(aim[at], rows[at], limits[at], lower[at], upper[at]),
            BoxedOptimum(d[at], multipliers[at], sides[at]),
        )


@_part
def _project(problem: BoxedProblem, found: BoxedOptimum) -> int:
    """Solve one problem into `found`, and return its code."""
    (aim, rows, limits, lower, upper), (d, multipliers, sides) = problem, found
    n_rows, n = rows.shape
    bound_multipliers, lengths, is_working = np.empty(n), np.empty(n_rows), np.empty(n_rows, np.bool_)
    # This becomes the largest violation at the start, as a distance.
    size = 0.0
    for j in range(n):
        d[j] = min(max(aim[j], lower[j]), upper[j])
        bound_multipliers[j], sides[j] = abs(aim[j] - d[j]), int(aim[j] > d[j]) - int(aim[j] < d[j])
        size = max(size, bound_multipliers[j])
    for i in range(n_rows):
        lengths[i], is_working[i] = math.sqrt(row_times(rows, i, rows[i], 0, n)), False
        excess = row_times(rows, i, d, 0, n) - limits[i]
        if not excess < np.inf:
            return NOT_FINITE
        if excess > 0 and lengths[i] == 0:
            return INFEASIBLE
        size = max(size, excess / lengths[i]) if excess > 0 else size
    for _ in range(_MOST_ROUNDS):
        if not _add_violated(problem, found, lengths, is_working, _NOISE * size):
            return SOLVED
        _descend(problem, found, lengths, is_working, bound_multipliers)
        for i in range(n_rows):
            if not _SOFTNESS * multipliers[i] * lengths[i] <= _CONFLICT * size:
                return INFEASIBLE
    return UNSOLVED


@_lean_part
def _add_violated(
    problem: BoxedProblem, found: BoxedOptimum, lengths: Floats, is_working: Bools, noise: float
) -> bool:
    """Add every violated row and bound to the working set, and return whether there was any."""
    (_, rows, limits, lower, upper), (d, _, sides) = problem, found
    has_added = False
    for i in range(len(rows)):
        if not is_working[i] and row_times(rows, i, d, 0, len(d)) - limits[i] > noise * lengths[i]:
            is_working[i] = has_added = True
    for j in range(len(d)):
        if d[j] > upper[j] + noise or d[j] < lower[j] - noise:
            sides[j], has_added = 1 if d[j] > upper[j] else -1, True
    return has_added


@_part
def _descend(
    problem: BoxedProblem, found: BoxedOptimum, lengths: Floats, is_working: Bools, bound_multipliers: Floats
) -> None:
    """Move the multipliers to their best for the working set. What reaches zero on the way leaves it."""
    (aim, _, limits, lower, upper), (d, multipliers, sides) = problem, found
    members, n = np.nonzero(is_working)[0], len(aim)
    count, n_free = len(members), 0
    for j in range(n):
        d[j] = aim[j] if sides[j] == 0 else upper[j] if sides[j] > 0 else lower[j]
        n_free += sides[j] == 0
    rows, on_free = np.empty((count, n)), np.empty((count, n_free))
    excesses, targets, spare, moved = np.empty(count), np.empty(count), np.empty(count), np.empty(n)
    for k in range(count):
        _gather(problem.rows[members[k]], sides, rows[k], on_free[k])
        excesses[k] = row_times(rows, k, d, 0, n) - limits[members[k]]
    factor = np.dot(on_free, on_free.T)
    for k in range(count):
        spare[k] = _SOFTNESS * lengths[members[k]] ** 2
        factor[k, k] += spare[k]
    cholesky(factor, spare, False)

    step = 0.0
    while step < 1:
        # `targets` are the best multipliers for the working set, and `moved` is the point that they give.
        for k in range(count):
            targets[k] = excesses[k]
        divide_by_lower(factor, targets)
        divide_by_upper(factor, targets)
        for j in range(n):
            moved[j] = aim[j]
        subtract_rows(moved, targets, rows, count, 0, n)
        # The step ends where the first multiplier of a row or of a bound reaches zero.
        step = 1.0
        for k in range(count):
            step = min(step, _reach(multipliers[members[k]], targets[k]))
        for j in range(n):
            step = min(step, _reach(bound_multipliers[j], sides[j] * (moved[j] - d[j])))
        for k in range(count):
            now = multipliers[members[k]]
            multipliers[members[k]] = now + step * (targets[k] - now)
            if _reach(now, targets[k]) <= step:
                multipliers[members[k]], excesses[k], is_working[members[k]] = 0.0, 0.0, False
                _remove(factor, k, spare)
        for j in range(n):
            now, target = bound_multipliers[j], sides[j] * (moved[j] - d[j])
            bound_multipliers[j] = now + step * (target - now)
            if _reach(now, target) <= step:
                for k in range(count):
                    spare[k] = rows[k, j] * is_working[members[k]]
                    excesses[k] += spare[k] * (aim[j] - d[j])
                bound_multipliers[j], sides[j], d[j] = 0.0, 0, aim[j]
                _add_square(factor, spare)
    for j in range(n):
        d[j] = moved[j] if sides[j] == 0 else d[j]


@_lean_part
def _reach(multiplier: float, target: float) -> float:
    """Return the share of the way to its target at which a multiplier is zero."""
    return multiplier / (multiplier - target) if target < 0 else np.inf


@_lean_part
def _gather(row: Floats, sides: Ints, whole: Floats, on_free: Floats) -> None:
    """Copy a row to `whole`, and its entries for the variables that are at no bound to `on_free`."""
    place = 0
    for j in range(len(row)):
        whole[j] = row[j]
        if sides[j] == 0:
            on_free[place] = row[j]
            place += 1


@_lean_part
def _add_square(upper: Floats, vector: Floats) -> None:
    """Make U the factor of UᵀU + vvᵀ, by rotations. It overwrites the vector."""
    n = len(upper)
    for i in range(n):
        if vector[i] != 0:
            rotate(upper[i], vector, upper[i, i], vector[i], i, n)


@_lean_part
def _remove(upper: Floats, place: int, spare: Floats) -> None:
    """Update U for a row and a column of UᵀU that become those of the identity."""
    for k in range(len(upper)):
        spare[k] = upper[place, k] if k > place else 0.0
        upper[place, k] = upper[k, place] = 0.0
    upper[place, place] = 1.0
    _add_square(upper, spare)
