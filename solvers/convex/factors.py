"""The factors of a dense QP's KKT matrix, for a working set of rows N that grows and shrinks.

With Q + shifts = UᵀU, the rows become M = N U⁻¹, and Mᵀ = Bᵀ R for orthonormal B and triangular R.
The rows of B are the *basis*, and their number is the *size* of the working set. A row joins by
Gram-Schmidt orthogonalisation, and leaves by Givens rotations.

The loops run along rows of arrays that are allocated once, so that they vectorise at any size. Their
indices are unsigned, since Numba's test for a negative index would prevent that.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from ..kernel_cache import cached_njit

# Infinite bounds and the checks for NaN rule out the rest of fast maths.
_FAST = {"contract", "reassoc", "nsz", "arcp"}
kernel = cached_njit(error_model="numpy", fastmath=_FAST, nogil=True)
#: For one that allocates nothing. Counting references to its arrays would cost as much as a small solve.
lean_kernel = kernel
#: The same for one step of a loop, where passing the arrays to a call would cost too much.
inlined_kernel = kernel
if not TYPE_CHECKING:  # Numba's stubs lack this option.
    lean_kernel = cached_njit(error_model="numpy", fastmath=_FAST, _nrt=False)
    inlined_kernel = cached_njit(error_model="numpy", fastmath=_FAST, _nrt=False, forceinline=True)

# A pivot below this share of its diagonal entry is mostly rounding, so the matrix counts as singular.
_LEAST_PIVOT = 1e-11
# A row depends on the working set if what lies outside the basis is below this share of its length.
_DEPENDENT = 1e-11
# If less than this share of a row's square is left outside the basis, cancellation has cost too many digits.
_CANCELLED = 1e-3
# Refinement aims at this relative residual, and stops after so many steps or at one that does not halve it.
_REFINED = 1e-12
_MOST_REFINEMENTS = 12
# It has still succeeded if the residual is then below this.
_ACCEPTED = 1e-9
# With shifts, its last move must also be below this share of the solution.
_SETTLED = 1e-8
# The terms of Qz may cancel, so this share of its diagonal ones counts in the residual's scale too.
_TERMS_SHARE = 1e-3
#: Added to a divisor that may be zero.
TINY = 1e-300


class Factors(NamedTuple):
    """The arrays of one QP, which the next of a batch reuses."""

    #: U.
    upper: Floats
    #: Mᵀ for the rows that `transform` was given.
    transformed: Floats
    #: B.
    basis: Floats
    #: Rᵀ.
    triangle: Floats
    #: Spare vectors, as long as a row or a column of `transformed`. This module overwrites the first four.
    spare: Floats
    #: What was added to Q's diagonal.
    shifts: Floats


@kernel
def allocate(n: int, n_rows: int) -> Factors:
    """Return room for the factors of a QP with n variables and so many rows."""
    return Factors(
        np.zeros((n, n)),
        np.zeros((n, n_rows)),
        np.zeros((n, n)),
        np.zeros((n, n)),
        np.zeros((6, max(n, n_rows))),
        np.zeros(n),
    )


@lean_kernel
def subtract_rows(out: Floats, weights: Floats, rows: Floats, count: int, start: int, end: int) -> None:
    """Subtract `weights[:count] @ rows[:count]` from `out`, between two columns.

    It takes four rows at a time, so that `out` is read and written a quarter as often.
    """
    first, last, whole = np.uint64(start), np.uint64(end), count - count % 4
    for k in range(0, whole, 4):
        a, b, c, d = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for j in range(first, last):
            out[j] -= a * rows[k, j] + b * rows[k + 1, j] + c * rows[k + 2, j] + d * rows[k + 3, j]
    for k in range(whole, count):
        a = weights[k]
        for j in range(first, last):
            out[j] -= a * rows[k, j]


@lean_kernel
def row_times(rows: Floats, row: int, vector: Floats, start: int, end: int) -> float:
    """Return the product of one row and a vector, between two columns."""
    total = 0.0
    for j in range(np.uint64(start), np.uint64(end)):
        total += rows[row, j] * vector[j]
    return total


@lean_kernel
def largest(vector: Floats, count: int) -> float:
    """Return the largest size among the first so many entries."""
    found = 0.0
    for j in range(count):
        found = max(found, abs(vector[j]))
    return found


@inlined_kernel
def cholesky(matrix: Floats, least_pivots: Floats, is_strict: bool) -> bool:
    """Replace the upper triangle of a symmetric matrix by the U for which UᵀU is that matrix.

    A pivot that is not above its least value is raised to it. If `is_strict`, the work ends there instead,
    and the result is False.
    """
    n = len(matrix)
    for i in range(n):
        subtract_rows(matrix[i], matrix[:, i], matrix, i, i, n)
        if not matrix[i, i] > least_pivots[i]:
            if is_strict:
                return False
            matrix[i, i] = least_pivots[i]
        scale = 1 / math.sqrt(matrix[i, i])
        for j in range(np.uint64(i), np.uint64(n)):
            matrix[i, j] *= scale
    return True


@inlined_kernel
def rotate(first: Floats, second: Floats, a: float, b: float, start: int, end: int) -> None:
    """Mix two vectors, between two places, by the Givens rotation that turns (a, b) into (length, 0)."""
    length = math.sqrt(a * a + b * b)
    cos, sin = a / length, b / length
    for j in range(np.uint64(start), np.uint64(end)):
        first[j], second[j] = cos * first[j] + sin * second[j], cos * second[j] - sin * first[j]


@lean_kernel
def factor(f: Factors, matrix: Floats) -> bool:
    """Find U for the symmetric part plus the shifts. Return whether that is safely positive definite."""
    n, upper, least_pivots = len(matrix), f.upper, f.spare[0]
    for i in range(n):
        for j in range(i, n):
            upper[i, j] = 0.5 * (matrix[i, j] + matrix[j, i])
        upper[i, i] += f.shifts[i]
        least_pivots[i] = _LEAST_PIVOT * abs(upper[i, i])
    return cholesky(upper, least_pivots, True)


@lean_kernel
def transform(f: Factors, equalities: Floats, inequalities: Floats, chosen: Ints, count: int) -> None:
    """Put Mᵀ for the first `count` chosen rows in `transformed`. The equalities are numbered first."""
    n, n_equal, out, row = len(f.upper), len(equalities), f.transformed, f.spare[0]
    for i in range(n):
        for j in range(count):
            row[j] = equalities[chosen[j], i] if chosen[j] < n_equal else inequalities[chosen[j] - n_equal, i]
        subtract_rows(row, f.upper[:, i], out, i, 0, count)
        scale = 1 / f.upper[i, i]
        for j in range(count):
            out[i, j] = scale * row[j]


@lean_kernel
def divide_by_lower(upper: Floats, vector: Floats) -> None:
    """Replace the vector v by U⁻ᵀv."""
    n = len(upper)
    for i in range(n):
        vector[i] = value = vector[i] / upper[i, i]
        for j in range(np.uint64(i + 1), np.uint64(n)):
            vector[j] -= value * upper[i, j]


@lean_kernel
def divide_by_upper(upper: Floats, vector: Floats) -> None:
    """Replace the vector v by U⁻¹v."""
    n = len(upper)
    for i in range(n - 1, -1, -1):
        vector[i] = (vector[i] - row_times(upper, i, vector, i + 1, n)) / upper[i, i]


@lean_kernel
def divide_by_triangle(triangle: Floats, size: int, vector: Floats) -> None:
    """Replace the first `size` entries v of the vector by R⁻¹v."""
    for j in range(size - 1, -1, -1):
        vector[j] = value = vector[j] / triangle[j, j]
        for i in range(j):
            vector[i] -= value * triangle[j, i]


@lean_kernel
def orthogonalise(f: Factors, size: int, column: int, inside: Floats, outside: Floats, blur: float) -> float:
    """Split a column of `transformed` into its coordinates in the basis, `inside`, and the rest, `outside`.

    Return the squared length of that rest, or zero if the column depends on the basis. `blur` is the relative
    error of the data, as `Quadratic` has it.
    """
    n, part, before = len(f.upper), f.spare[0], 0.0
    for i in range(n):
        outside[i] = f.transformed[i, column]
        before += outside[i] ** 2
    for k in range(size):
        inside[k] = 0.0
    for _ in range(2):
        for k in range(size):
            part[k] = row_times(f.basis, k, outside, 0, n)
            inside[k] += part[k]
        subtract_rows(outside, part, f.basis, size, 0, n)
        after = 0.0
        for i in range(n):
            after += outside[i] ** 2
        # Otherwise a second pass restores the digits.
        if after > _CANCELLED * before:
            break
    return after if size < n and after > (_DEPENDENT + blur) ** 2 * before else 0.0


@lean_kernel
def append(f: Factors, size: int, inside: Floats, outside: Floats, square: float) -> None:
    """Add to the working set the row that `orthogonalise` has split."""
    length = math.sqrt(square)
    for k in range(size):
        f.triangle[size, k] = inside[k]
    f.triangle[size, size] = length
    for i in range(len(f.upper)):
        f.basis[size, i] = outside[i] / length


@lean_kernel
def drop(f: Factors, size: int, place: int) -> None:
    """Take the row at this place out of the working set, and rotate the triangle back into shape."""
    triangle, basis = f.triangle, f.basis
    for j in range(place, size - 1):
        for i in range(j + 2):
            triangle[j, i] = triangle[j + 1, i]
    for i in range(place, size - 1):
        a, b = triangle[i, i], triangle[i, i + 1]
        rotate(triangle[:, i], triangle[:, i + 1], a, b, i, size - 1)
        rotate(basis[i], basis[i + 1], a, b, 0, basis.shape[1])


@lean_kernel
def refine(
    f: Factors,
    matrix: Floats,
    rows: Floats,
    size: int,
    linear: Floats,
    targets: Floats,
    z: Floats,
    y: Floats,
    exact: float,
) -> bool:
    """Improve z and y until Qz + linear + Nᵀy = 0 and Nz = targets, and return whether that succeeded.

    Q is the symmetric part of `matrix`, with no shifts, and N is the first `size` of the `rows`. A relative
    residual of at most `exact` is accepted even if z has not stopped moving.
    """
    # `first` and `second` hold the residuals of those two equations.
    n, first, second, part = len(z), f.spare[1], f.spare[2], f.spare[3]
    last_error = np.inf
    # With shifts, a direction of little curvature may still be far off at a small residual.
    is_shifted, move = f.shifts[0] > 0, np.inf
    for _ in range(_MOST_REFINEMENTS):
        rounding = 0.0
        for i in range(n):
            first[i], part[i] = -0.5 * row_times(matrix, i, z, 0, n), 0.5 * z[i]
            rounding += abs(matrix[i, i] * z[i])
        subtract_rows(first, part, matrix, n, 0, n)
        scale = largest(first, n) + largest(linear, n) + _TERMS_SHARE * rounding
        for i in range(n):
            first[i] -= linear[i]
        subtract_rows(first, y, rows, size, 0, n)
        extent, gap = largest(z, n), 0.0
        for k in range(size):
            second[k], length = targets[k] - row_times(rows, k, z, 0, n), largest(rows[k], n)
            gap = max(gap, abs(second[k]) / (abs(targets[k]) + length * extent + TINY))
            scale = max(scale, length * abs(y[k]))
        error = max(largest(first, n) / (scale + TINY), gap)
        settled = not is_shifted or error <= exact or move <= _SETTLED * extent
        if (settled and error <= _REFINED) or not (error < 0.5 * last_error or error <= _REFINED):
            return settled and error <= _ACCEPTED
        last_error = error if extent > 0 else np.inf

        # The factors turn the residuals into steps: `first` for z, and `part` for y.
        divide_by_lower(f.upper, first)
        for k in range(size):
            second[k] = (second[k] - row_times(f.triangle, k, second, 0, k)) / f.triangle[k, k]
            part[k] = row_times(f.basis, k, first, 0, n) - second[k]
        subtract_rows(first, part, f.basis, size, 0, n)
        divide_by_upper(f.upper, first)
        divide_by_triangle(f.triangle, size, part)
        move = largest(first, n)
        for i in range(n):
            z[i] += first[i]
        for k in range(size):
            y[k] += part[k]
    return last_error <= _ACCEPTED and settled
