"""Dense convex QPs by Goldfarb and Idnani's dual active-set method, and their adjoint systems.

    min ½zᵀQz + qᵀz   s.t.   Az = b,  Gz ≤ h

The search begins at the unconstrained minimum. It then enforces the most violated row again and again, and
drops any working row whose multiplier reaches zero on the way. `factors` defines U, M and the working set.

A singular Q is handled by proximal steps: its diagonal is shifted, which draws each solve towards the answer
of the last. Every answer is refined against the true data. Its code is only this method's opinion, which
`judging` checks.
"""

import math
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from .codes import INFEASIBLE, NOT_CONVEX, NOT_FINITE, SOLVED, UNSOLVED
from .factors import (
    TINY,
    Factors,
    allocate,
    append,
    divide_by_lower,
    divide_by_triangle,
    divide_by_upper,
    drop,
    factor,
    inlined_kernel,
    kernel,
    largest,
    lean_kernel,
    orthogonalise,
    refine,
    row_times,
    subtract_rows,
    transform,
)

# A singular QP that needs more proximal steps than this is left to another solver.
_MOST_PROXIMAL_STEPS = 40
# If the optimum is not unique, rounding can keep those steps moving along it for ever. So the last one is
# accepted if its relative residual is no more than this, which is rounding too.
_EXACT_RESIDUAL = 1e-15
# Rounding explains an excess of this share of a row's terms.
_NOISE = 1e-13
# A row that depends on the working set is redundant if its excess is within so many times that.
_REDUNDANT_NOISES = 1e3
# A working row cannot block a step if its multiplier falls at less than this share of the new one's rate.
_LEAST_RATE = 1e-12
# A singular Q is shifted by this share of its diagonal, which is well above the least pivot of `factor`.
_SHIFT = 1e-7
# If it was rounded to float32, it may be indefinite by more than that.
_SHIFT_IF_ROUNDED = 1e-5
# The adjoint system gets this one next. It costs digits, but reaches the directions of little curvature.
_FINE_SHIFT = 1e-10
# For its shift, a diagonal entry counts as the least positive one, and at least as this share of the largest.
_LEAST_DIAGONAL = 1e-6
# A linear program has no diagonal, so its shift is this share of its largest cost.
_LINEAR_SHIFT = 1e-4
# Proximal steps end once no row is violated, and no multiplier negative, by more than this share of its size.
_TOLERANCE = 1e-9
# A row may also be off by this share of its largest entry times the largest variable.
_SPILL = 1e-11
# Only rounding could make the search take more than so many turns for each variable and row.
_MOST_TURNS_EACH = 20

# The states of a row in the search.
_FREE, _WORKING, _REDUNDANT = 0, 1, 2
# What the search returns in place of the size of a working set.
_NO_POINT, _CYCLES = -1, -2


class Quadratic(NamedTuple):
    """A batch of QPs. Each array has a first axis that is as long as the batch, or 1 if all share it."""

    Q: Floats
    q: Floats
    G: Floats
    h: Floats
    A: Floats
    b: Floats
    #: Whether Q was rounded to float32, and the relative error that such rounding leaves in the constraints.
    is_rounded: bool
    blur: float

    def take(self, entries: Ints | slice) -> Quadratic:
        """Return these problems of the batch."""
        arrays = (array if len(array) == 1 else array[entries] for array in self[:6])
        return Quadratic._make([*arrays, self.is_rounded, self.blur])


class Optimum(NamedTuple):
    """The answers to a batch. Each member has an entry for each problem."""

    codes: Ints
    #: The solution, or for an infeasible problem where its rows were found to conflict.
    z: Floats
    #: The multipliers of the equalities, and then of the inequalities.
    y: Floats
    #: The independent active rows, padded with -1.
    working: Ints


class _Search(NamedTuple):
    """In terms of u = Uz + U⁻ᵀq, the problem is the least |u| with Mu ≤ `limits`."""

    u: Floats
    limits: Floats
    #: For each row of M: 1 over its length, the excess that rounding explains, and its state.
    weights: Floats
    noise: Floats
    states: Ints
    #: The multipliers of the working rows, in their order.
    y: Floats


@lean_kernel
def _factor_convex(f: Factors, matrix: Floats, linear: Floats, least_share: float, is_rounded: bool) -> bool:
    """Factor Q, with shifts if it is singular. Return False if it is not positive semidefinite.

    The first shifts that are tried are `least_share` of its diagonal.
    """
    f.shifts[:] = 0.0
    if factor(f, matrix):
        return True
    diagonal, slope = f.spare[1, : len(matrix)], largest(linear, len(linear))
    for i in range(len(matrix)):
        diagonal[i] = matrix[i, i]
    size = smallest = largest(diagonal, len(diagonal))
    for entry in diagonal:
        smallest = min(smallest, max(entry, _LEAST_DIAGONAL * size)) if entry > 0 else smallest
    for share in least_share, _SHIFT, _SHIFT_IF_ROUNDED if is_rounded else _SHIFT:
        for i in range(len(diagonal)):
            if size > 0:
                f.shifts[i] = share * max(diagonal[i], smallest)
            else:
                f.shifts[i] = _LINEAR_SHIFT * slope if slope > 0 else 1.0
        if factor(f, matrix):
            return True
    return False


@lean_kernel
def _excess(f: Factors, s: _Search, row: int) -> float:
    """Return by how much u violates this row."""
    total = 0.0
    for i in range(len(s.u)):
        total += f.transformed[i, row] * s.u[i]
    return total - float(s.limits[row])


@lean_kernel
def _enforce(f: Factors, s: _Search, working: Ints, size: int, row: int, n_equal: int, blur: float) -> int:
    """Step until a row holds, and drop those whose multipliers reach zero on the way.

    Return the working set's new size, or `_NO_POINT` if the row conflicts with it.
    """
    # `rates` say how fast each working multiplier falls as the new row's `multiplier` grows.
    n, inside, outside, rates = len(s.u), f.spare[1], f.spare[2], f.spare[3]
    multiplier = 0.0
    while True:
        square, excess = orthogonalise(f, size, row, inside, outside, blur), _excess(f, s, row)
        for k in range(size):
            rates[k] = inside[k]
        divide_by_triangle(f.triangle, size, rates)
        if square == 0 and multiplier == 0:
            noise = s.noise[row]
            if blur:
                for k in range(size):
                    noise += abs(rates[k]) * s.noise[working[k]]
            if abs(excess) <= (_REDUNDANT_NOISES + blur / _NOISE) * noise:
                s.states[row] = _REDUNDANT
                return size
        step, blocking = excess / square if square > 0 else np.inf, -1
        # The equalities are enforced first, so no inequality is there to block one.
        if row >= n_equal:
            for k in range(size):
                significant = rates[k] * s.weights[row] > _LEAST_RATE * s.weights[working[k]]
                if working[k] >= n_equal and significant and s.y[k] < step * rates[k]:
                    step, blocking = s.y[k] / rates[k], k
        if step == np.inf:
            return _NO_POINT
        if square > 0:
            for i in range(n):
                s.u[i] -= step * outside[i]
        for k in range(size):
            s.y[k] -= step * rates[k]
        multiplier += step
        if blocking < 0:
            append(f, size, inside, outside, square)
            working[size], s.y[size], s.states[row] = row, multiplier, _WORKING
            return size + 1
        drop(f, size, blocking)
        s.states[working[blocking]], size = _FREE, size - 1
        for k in range(blocking, size):
            working[k], s.y[k] = working[k + 1], s.y[k + 1]


@lean_kernel
def _active_set(f: Factors, s: _Search, working: Ints, hints: Ints, n_equal: int, blur: float) -> int:
    """Enforce the equalities, the hints, and then any other row that is violated.

    Return the size of the optimal working set, or else `_NO_POINT` or `_CYCLES`.
    """
    # This is not a literal zero, for which Numba would compile everything below once more.
    size = 0 * n_equal
    s.u[:] = 0.0
    s.states[:] = _FREE
    for turn in range(n_equal + len(hints) + _MOST_TURNS_EACH * (len(s.u) + len(s.limits))):
        if turn < n_equal:
            chosen = turn
        elif turn < n_equal + len(hints):
            chosen = hints[turn - n_equal]
            if chosen < n_equal or s.states[chosen] != _FREE or _excess(f, s, chosen) <= s.noise[chosen]:
                continue
        else:
            chosen = _most_violated(f, s, n_equal)
            if chosen < 0:
                return size
        size = _enforce(f, s, working, size, chosen, n_equal, blur)
        if size == _NO_POINT:
            return _NO_POINT
    return _CYCLES


@inlined_kernel
def _most_violated(f: Factors, s: _Search, n_equal: int) -> int:
    """Return the free inequality that u is farthest from meeting, or -1 if it meets them all."""
    n_rows, slack = len(s.limits), f.spare[4]
    for row in range(n_rows):
        slack[row] = s.limits[row]
    subtract_rows(slack, s.u, f.transformed, len(s.u), n_equal, n_rows)
    worst, chosen = 0.0, -1
    for row in range(n_equal, n_rows):
        if slack[row] * s.weights[row] < worst and s.states[row] == _FREE and -slack[row] > s.noise[row]:
            worst, chosen = slack[row] * s.weights[row], row
    return chosen


@inlined_kernel
def _weigh_rows(f: Factors, s: _Search) -> None:
    """Set each row's weight to 1 over its length."""
    s.weights[:] = TINY
    for i in range(len(s.u)):
        for row in range(len(s.weights)):
            s.weights[row] += f.transformed[i, row] ** 2
    for row in range(len(s.weights)):
        s.weights[row] = 1 / math.sqrt(s.weights[row])


@inlined_kernel
def _set_limits(f: Factors, s: _Search, b: Floats, h: Floats, offset: Floats) -> float:
    """State the rows' limits for u = Uz − offset, and return the length of that offset."""
    square = 0.0
    for i in range(len(offset)):
        square += offset[i] ** 2
    length = math.sqrt(square)
    for row in range(len(s.limits)):
        s.limits[row] = bound = b[row] if row < len(b) else h[row - len(b)]
        s.noise[row] = _NOISE * (abs(bound) + length / s.weights[row])
    subtract_rows(s.limits, offset, f.transformed, len(offset), 0, len(s.limits))
    return length


@inlined_kernel
def _are_signs_right(s: _Search, working: Ints, size: int, n_equal: int, length: float) -> bool:
    """Return whether no working inequality has a clearly negative multiplier. `length` is the offset's."""
    largest_y = 0.0
    for k in range(size):
        largest_y = max(largest_y, abs(s.y[k]) / s.weights[working[k]])
    for k in range(size):
        floor = -_TOLERANCE * (largest_y + length) * s.weights[working[k]]
        if not (working[k] < n_equal or s.y[k] >= floor):
            return False
    return True


@lean_kernel
def _gather(A: Floats, G: Floats, working: Ints, size: int, rows: Floats) -> None:
    """Copy the working rows of A and G to `rows`."""
    for k in range(size):
        for i in range(rows.shape[1]):
            rows[k, i] = A[working[k], i] if working[k] < len(A) else G[working[k] - len(A), i]


@lean_kernel
def _is_feasible(rows: Floats, bounds: Floats, z: Floats, both_sides: bool, blur: float) -> bool:
    """Return whether z keeps these rows within the tolerance. With `both_sides` they are equalities."""
    n = len(z)
    for row in range(len(rows)):
        excess = row_times(rows, row, z, 0, n) - bounds[row]
        excess = abs(excess) if both_sides else excess
        if not excess <= 0:
            terms = abs(bounds[row])
            for i in range(n):
                terms += abs(rows[row, i] * z[i])
            spill = (_SPILL + blur) * largest(rows[row], n) * largest(z, n)
            if not excess <= (_TOLERANCE + blur) * terms + spill:
                return False
    return True


@lean_kernel
def _land_on_bounds(rows: Floats, targets: Floats, size: int, z: Floats) -> None:
    """Let each working row with one variable set it exactly, so that rounding leaves no −1e-17 for a 0."""
    for k in range(size):
        count, column = 0, 0
        for i in range(len(z)):
            if rows[k, i] != 0:
                count, column = count + 1, i
                if count > 1:
                    break
        if count == 1:
            z[column] = targets[k] / rows[k, column]


@kernel
def _is_finite(values: Floats) -> bool:
    """Return whether all the values are, by one test of their sum."""
    total = 0.0
    for value in values.ravel():
        total += float(value)
    return math.isfinite(total)


@kernel
def solve(p: Quadratic, batch: int, hints: Ints) -> Optimum:
    """Solve so many QPs. `hints` has a row with each one's likely working set, and may have no columns."""
    n, n_equal = p.q.shape[1], p.b.shape[1]
    n_rows = n_equal + p.h.shape[1]
    found = Optimum(
        np.empty(batch, np.int64), np.zeros((batch, n)), np.zeros((batch, n_rows)), np.full((batch, n), -1)
    )
    f, every_row, states = allocate(n, n_rows), np.arange(n_rows), np.zeros(n_rows, np.int64)
    s = _Search(np.empty(n), np.empty(n_rows), np.empty(n_rows), np.empty(n_rows), states, np.empty(n))
    rows, targets, center, offset = np.empty((n, n)), np.empty(n), np.empty(n), np.empty(n)
    working, factored, transformed = np.empty(n, np.int64), False, False
    for entry in range(batch):
        Q, q, G = p.Q[entry % len(p.Q)], p.q[entry % len(p.q)], p.G[entry % len(p.G)]
        h, A, b = p.h[entry % len(p.h)], p.A[entry % len(p.A)], p.b[entry % len(p.b)]
        # What the whole batch shares is factored and transformed only once.
        factored = factored and len(p.Q) == 1 and f.shifts[0] == 0
        transformed = transformed and factored and len(p.G) == 1 and len(p.A) == 1
        finite = _is_finite(q) and _is_finite(b) and (factored or _is_finite(Q))
        lowest = 0.0
        for bound in h:
            finite, lowest = finite and not math.isnan(bound), min(lowest, bound)
        if not (finite and (transformed or (_is_finite(G) and _is_finite(A)))):
            found.codes[entry] = NOT_FINITE
            continue
        if lowest == -np.inf or not (factored or _factor_convex(f, Q, q, _SHIFT, p.is_rounded)):
            found.codes[entry] = INFEASIBLE if lowest == -np.inf else NOT_CONVEX
            continue
        is_shifted = f.shifts[0] > 0
        if not transformed:
            transform(f, A, G, every_row, n_rows)
            _weigh_rows(f, s)
        factored = transformed = True

        code, z, likely = UNSOLVED, found.z[entry], hints[entry]
        center[:] = 0.0
        for step in range(_MOST_PROXIMAL_STEPS if is_shifted else 1):
            for i in range(n):
                offset[i] = f.shifts[i] * center[i] - q[i]
            divide_by_lower(f.upper, offset)
            length = _set_limits(f, s, b, h, offset)
            size = _active_set(f, s, working, likely, n_equal, p.blur)
            for i in range(n):
                z[i] = s.u[i] + offset[i]
            divide_by_upper(f.upper, z)
            if size < 0:
                # A shift blurs the test, so such a problem gets a second opinion.
                code = INFEASIBLE if size == _NO_POINT and not is_shifted else UNSOLVED
                break
            for i in range(n):
                center[i] = z[i]
            _gather(A, G, working, size, rows)
            for k in range(size):
                targets[k] = b[working[k]] if working[k] < n_equal else h[working[k] - n_equal]
            exact = _EXACT_RESIDUAL if step == _MOST_PROXIMAL_STEPS - 1 else 0.0
            is_refined = refine(f, Q, rows, size, q, targets, z, s.y, exact)
            # Refinement takes a proximal step to the least point of its face, which may be outside the set.
            if not is_shifted or (
                is_refined
                and _are_signs_right(s, working, size, n_equal, length)
                and _is_feasible(A, b, z, True, p.blur)
                and _is_feasible(G, h, z, False, p.blur)
            ):
                _land_on_bounds(rows, targets, size, z)
                for k in range(size):
                    found.working[entry, k] = working[k]
                    found.y[entry, working[k]] = s.y[k] if working[k] < n_equal else max(s.y[k], 0.0)
                code = SOLVED
                break
            likely = working[:size].copy()
        found.codes[entry] = code
    return found


@kernel
def adjoint(p: Quadratic, found: Optimum, of_z: Floats, of_y: Floats) -> tuple[Floats, Floats]:
    """Solve Q dz + Nᵀdy = −of_z and N dz = −of_y on each working set. Unsolved problems get zeros.

    The factors are computed anew, which costs less than the memory to keep them in.
    """
    batch, n = found.z.shape
    dz, dy, f = np.zeros((batch, n)), np.zeros(found.y.shape), allocate(n, n)
    rows, targets, y, inside, outside = np.empty((n, n)), np.empty(n), np.empty(n), np.empty(n), np.empty(n)
    factored = False
    for entry in range(batch):
        if found.codes[entry] != SOLVED:
            continue
        Q, G, A = p.Q[entry % len(p.Q)], p.G[entry % len(p.G)], p.A[entry % len(p.A)]
        working = found.working[entry]
        size = 0
        while size < n and working[size] >= 0:
            targets[size] = -of_y[entry, working[size]]
            size += 1
        _gather(A, G, working, size, rows)
        for share in _SHIFT, _FINE_SHIFT:
            if not factored:
                _factor_convex(f, Q, p.q[entry % len(p.q)], share, p.is_rounded)
                factored = f.shifts[0] == 0 and len(p.Q) == 1
            transform(f, A, G, working, size)
            for k in range(size):
                append(f, k, inside, outside, orthogonalise(f, k, k, inside, outside, 0.0))
            dz[entry], y[:] = 0.0, 0.0
            if refine(f, Q, rows, size, of_z[entry], targets, dz[entry], y, 0.0) or f.shifts[0] == 0:
                break
        for k in range(size):
            dy[entry, working[k]] = y[k]
    return dz, dy


@kernel
def add_outer_products(a: Floats, b: Floats, c: Floats, d: Floats, out: Floats) -> None:
    """Add each problem's a bᵀ + c dᵀ to its own matrix in `out`, or to the only one."""
    for entry in range(len(a)):
        matrix = out[entry % len(out)]
        for i in range(a.shape[1]):
            first, second = a[entry, i], c[entry, i]
            if first != 0 or second != 0:
                for j in range(b.shape[1]):
                    matrix[i, j] += first * b[entry, j] + second * d[entry, j]
