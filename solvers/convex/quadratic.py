"""Dense convex QPs by Goldfarb and Idnani's dual active-set method, and their adjoint systems.

    min ½zᵀQz + qᵀz   s.t.   Az = b,  Gz ≤ h

Each array has a first axis that is as long as the batch, or 1 if all share it. A singular Q is handled by
proximal steps. Every answer is refined against the true data. Its code is only this method's opinion.
"""

import math
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from .codes import INFEASIBLE, NOT_CONVEX, NOT_FINITE, SOLVED, UNSOLVED
from .factors import (
    Factors,
    allocate,
    append,
    divide_by_lower,
    divide_by_triangle,
    divide_by_upper,
    drop,
    factor,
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
# Rounding explains an excess of this share of a row's terms.
_NOISE = 1e-13
_FREE, _WORKING, _REDUNDANT = 0, 1, 2


class Quadratic(NamedTuple):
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
        arrays = (array if len(array) == 1 else array[entries] for array in self[:6])
        return Quadratic._make([*arrays, self.is_rounded, self.blur])


class Optimum(NamedTuple):
    codes: Ints
    #: For an infeasible problem, where its rows were found to conflict.
    z: Floats
    #: Of the equalities, then of the inequalities.
    y: Floats
    #: The independent active rows, padded with -1.
    working: Ints


class _Search(NamedTuple):
    """In terms of u = Uz + U⁻ᵀq, the problem is the least |u| with Mu ≤ `limits`."""

    u: Floats
    limits: Floats
    #: Of M's rows, inverted; and the excess that rounding explains in each.
    weights: Floats
    noise: Floats
    states: Ints
    y: Floats


@lean_kernel
def _factor_convex(f: Factors, matrix: Floats, linear: Floats, least_share: float, is_rounded: bool) -> bool:
    """False if the matrix is not positive semidefinite. The shifts are shares of its diagonal."""
    f.shifts[:] = 0.0
    if factor(f, matrix):
        return True
    diagonal, slope = f.spare[1, : len(matrix)], largest(linear, len(linear))
    for i in range(len(matrix)):
        diagonal[i] = matrix[i, i]
    size = smallest = largest(diagonal, len(diagonal))
    for entry in diagonal:
        smallest = min(smallest, max(entry, 1e-6 * size)) if entry > 0 else smallest
    for share in least_share, 1e-7, 1e-5 if is_rounded else 1e-7:
        for i in range(len(diagonal)):
            f.shifts[i] = (
                share * max(diagonal[i], smallest) if size > 0 else 1e-4 * slope if slope > 0 else 1.0
            )
        if factor(f, matrix):
            return True
    return False


@lean_kernel
def _excess(f: Factors, s: _Search, row: int) -> float:
    total = 0.0
    for i in range(len(s.u)):
        total += f.transformed[i, row] * s.u[i]
    return total - float(s.limits[row])


@lean_kernel
def _enforce(f: Factors, s: _Search, working: Ints, size: int, row: int, n_equal: int, blur: float) -> int:
    """Step until a row holds, dropping those whose multipliers reach zero. The new size, or -1."""
    n, inside, outside, rates, multiplier = len(s.u), f.spare[1], f.spare[2], f.spare[3], 0.0
    while True:
        square, excess = orthogonalise(f, size, row, inside, outside, blur), _excess(f, s, row)
        for k in range(size):
            rates[k] = inside[k]
        divide_by_triangle(f.triangle, size, rates)
        if square == 0 and multiplier == 0:
            noise = s.noise[row]
            for k in range(size if blur else 0):
                noise += abs(rates[k]) * s.noise[working[k]]
            if abs(excess) <= (1e3 + blur / _NOISE) * noise:
                s.states[row] = _REDUNDANT
                return size
        step, blocking = excess / square if square > 0 else np.inf, -1
        for k in range(size if row >= n_equal else 0):
            significant = rates[k] * s.weights[row] > 1e-12 * s.weights[working[k]]
            if working[k] >= n_equal and significant and s.y[k] < step * rates[k]:
                step, blocking = s.y[k] / rates[k], k
        if step == np.inf:
            return -1
        for i in range(n if square > 0 else 0):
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
    """The size of the optimal working set; -1 if there is no feasible point, and -2 if the search cycles."""
    # Not a literal zero, for which Numba would compile everything below once more.
    n, n_rows, slack, size = len(s.u), len(s.limits), f.spare[4], 0 * n_equal
    s.u[:] = 0.0
    s.states[:] = _FREE
    for turn in range(n_equal + len(hints) + 20 * (n + n_rows)):
        if turn < n_equal:
            chosen = turn
        elif turn < n_equal + len(hints):
            chosen = hints[turn - n_equal]
            if chosen < n_equal or s.states[chosen] != _FREE or _excess(f, s, chosen) <= s.noise[chosen]:
                continue
        else:
            for row in range(n_rows):
                slack[row] = s.limits[row]
            subtract_rows(slack, s.u, f.transformed, n, n_equal, n_rows)
            worst, chosen = 0.0, -1
            for row in range(n_equal, n_rows):
                if (
                    slack[row] * s.weights[row] < worst
                    and s.states[row] == _FREE
                    and -slack[row] > s.noise[row]
                ):
                    worst, chosen = slack[row] * s.weights[row], row
            if chosen < 0:
                return size
        size = _enforce(f, s, working, size, chosen, n_equal, blur)
        if size < 0:
            return -1
    return -2


@lean_kernel
def _gather(A: Floats, G: Floats, working: Ints, size: int, rows: Floats) -> None:
    for k in range(size):
        for i in range(rows.shape[1]):
            rows[k, i] = A[working[k], i] if working[k] < len(A) else G[working[k] - len(A), i]


@lean_kernel
def _is_feasible(rows: Floats, bounds: Floats, z: Floats, both_sides: bool, blur: float) -> bool:
    n = len(z)
    for row in range(len(rows)):
        excess = row_times(rows, row, z, 0, n) - bounds[row]
        excess = abs(excess) if both_sides else excess
        if not excess <= 0:
            terms = abs(bounds[row])
            for i in range(n):
                terms += abs(rows[row, i] * z[i])
            if not excess <= (1e-9 + blur) * terms + (1e-11 + blur) * largest(rows[row], n) * largest(z, n):
                return False
    return True


@lean_kernel
def _land_on_bounds(rows: Floats, targets: Floats, size: int, z: Floats) -> None:
    """A working row with one variable sets it exactly, so that rounding leaves no −1e-17 for a 0."""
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
    total = 0.0
    for value in values.ravel():
        total += float(value)
    return math.isfinite(total)


@kernel
def solve(p: Quadratic, batch: int, hints: Ints) -> Optimum:
    """`hints` has each problem's likely working set, and may have no columns."""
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
        factored = factored and len(p.Q) == 1 and f.shifts[0] == 0
        transformed = transformed and factored and len(p.G) == 1 and len(p.A) == 1
        finite = _is_finite(q) and _is_finite(b) and (factored or _is_finite(Q))
        lowest = 0.0
        for bound in h:
            finite, lowest = finite and not math.isnan(bound), min(lowest, bound)
        if not (finite and (transformed or (_is_finite(G) and _is_finite(A)))):
            found.codes[entry] = NOT_FINITE
            continue
        if lowest == -np.inf or not (factored or _factor_convex(f, Q, q, 1e-7, p.is_rounded)):
            found.codes[entry] = INFEASIBLE if lowest == -np.inf else NOT_CONVEX
            continue
        is_shifted = f.shifts[0] > 0
        if not transformed:
            transform(f, A, G, every_row, n_rows)
            s.weights[:] = 1e-300
            for i in range(n):
                for row in range(n_rows):
                    s.weights[row] += f.transformed[i, row] ** 2
            for row in range(n_rows):
                s.weights[row] = 1 / math.sqrt(s.weights[row])
        factored = transformed = True

        code, z, likely = UNSOLVED, found.z[entry], hints[entry]
        center[:] = 0.0
        for _ in range(_MOST_PROXIMAL_STEPS if is_shifted else 1):
            length = 0.0
            for i in range(n):
                offset[i] = f.shifts[i] * center[i] - q[i]
            divide_by_lower(f.upper, offset)
            for i in range(n):
                length += offset[i] ** 2
            for row in range(n_rows):
                s.limits[row] = bound = b[row] if row < n_equal else h[row - n_equal]
                s.noise[row] = _NOISE * (abs(bound) + math.sqrt(length) / s.weights[row])
            subtract_rows(s.limits, offset, f.transformed, n, 0, n_rows)
            size = _active_set(f, s, working, likely, n_equal, p.blur)
            for i in range(n):
                z[i] = s.u[i] + offset[i]
            divide_by_upper(f.upper, z)
            if size < 0:
                # A shift blurs the test, so such a problem gets a second opinion.
                code = INFEASIBLE if size == -1 and not is_shifted else UNSOLVED
                break
            for i in range(n):
                center[i] = z[i]
            _gather(A, G, working, size, rows)
            for k in range(size):
                targets[k] = b[working[k]] if working[k] < n_equal else h[working[k] - n_equal]
            optimal, largest_y = refine(f, Q, rows, size, q, targets, z, s.y), 0.0
            for k in range(size):
                largest_y = max(largest_y, abs(s.y[k]) / s.weights[working[k]])
            for k in range(size):
                floor = -1e-9 * (largest_y + math.sqrt(length)) * s.weights[working[k]]
                optimal = optimal and (working[k] < n_equal or s.y[k] >= floor)
            # Refinement takes a proximal step to the least point of its face, which may be outside the set.
            if not is_shifted or (
                optimal and _is_feasible(A, b, z, True, p.blur) and _is_feasible(G, h, z, False, p.blur)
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
    """Solves Q dz + Nᵀdy = −of_z and N dz = −of_y on each working set. Unsolved problems get zeros.

    The factors are computed anew, which costs less than the memory to keep them in.
    """
    batch, n = found.z.shape
    dz, dy, f = np.zeros((batch, n)), np.zeros(found.y.shape), allocate(n, n)
    rows, targets, y, inside, outside = np.empty((n, n)), np.empty(n), np.empty(n), np.empty(n), np.empty(n)
    factored = False
    for entry in range(batch):
        if found.codes[entry] != SOLVED:
            continue
        Q, G, A, working = (
            p.Q[entry % len(p.Q)],
            p.G[entry % len(p.G)],
            p.A[entry % len(p.A)],
            found.working[entry],
        )
        size = 0
        while size < n and working[size] >= 0:
            targets[size] = -of_y[entry, working[size]]
            size += 1
        _gather(A, G, working, size, rows)
        # Smaller shifts cost digits, but reach the directions of little curvature.
        for share in 1e-7, 1e-10:
            if not factored:
                _factor_convex(f, Q, p.q[entry % len(p.q)], share, p.is_rounded)
                factored = f.shifts[0] == 0 and len(p.Q) == 1
            transform(f, A, G, working, size)
            for k in range(size):
                append(f, k, inside, outside, orthogonalise(f, k, k, inside, outside, 0.0))
            dz[entry], y[:] = 0.0, 0.0
            if refine(f, Q, rows, size, of_z[entry], targets, dz[entry], y) or f.shifts[0] == 0:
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
            for j in range(b.shape[1] if first != 0 or second != 0 else 0):
                matrix[i, j] += first * b[entry, j] + second * d[entry, j]
