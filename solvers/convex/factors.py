"""The factors of a dense QP's KKT matrix, for a working set of rows N that grows and shrinks.

With Q + shifts = UᵀU, the rows become M = N U⁻¹, and Mᵀ = Bᵀ R for orthonormal B and triangular R.
The loops run along rows of arrays that are allocated once, so that they vectorise at any size.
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
if not TYPE_CHECKING:  # Numba's stubs lack this option.
    lean_kernel = cached_njit(error_model="numpy", fastmath=_FAST, _nrt=False)
_MOST_REFINEMENTS = 12


class Factors(NamedTuple):
    upper: Floats
    #: Mᵀ for the rows that `transform` was given.
    transformed: Floats
    basis: Floats
    #: Rᵀ.
    triangle: Floats
    #: Spare vectors, as long as a row or a column of `transformed`.
    spare: Floats
    #: What was added to Q's diagonal.
    shifts: Floats


@kernel
def allocate(n: int, n_rows: int) -> Factors:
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
    """out −= weights[:count] @ rows[:count], between two columns."""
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
    total = 0.0
    for j in range(np.uint64(start), np.uint64(end)):
        total += rows[row, j] * vector[j]
    return total


@lean_kernel
def largest(vector: Floats, count: int) -> float:
    found = 0.0
    for j in range(count):
        found = max(found, abs(vector[j]))
    return found


@lean_kernel
def factor(f: Factors, matrix: Floats) -> bool:
    """Of the symmetric part plus the shifts. False unless that is safely positive definite."""
    n, upper, row = len(matrix), f.upper, f.spare[0]
    for i in range(n):
        for j in range(i, n):
            row[j] = 0.5 * (matrix[i, j] + matrix[j, i])
        row[i] += f.shifts[i]
        diagonal = row[i]
        subtract_rows(row, upper[:, i], upper, i, i, n)
        if not row[i] > 1e-11 * diagonal > 0:
            return False
        scale = 1 / math.sqrt(row[i])
        for j in range(np.uint64(i), np.uint64(n)):
            upper[i, j] = scale * row[j]
    return True


@lean_kernel
def transform(f: Factors, equalities: Floats, inequalities: Floats, chosen: Ints, count: int) -> None:
    """The rows are numbered from the equalities on."""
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
    n = len(upper)
    for i in range(n):
        vector[i] = value = vector[i] / upper[i, i]
        for j in range(np.uint64(i + 1), np.uint64(n)):
            vector[j] -= value * upper[i, j]


@lean_kernel
def divide_by_upper(upper: Floats, vector: Floats) -> None:
    n = len(upper)
    for i in range(n - 1, -1, -1):
        vector[i] = (vector[i] - row_times(upper, i, vector, i + 1, n)) / upper[i, i]


@lean_kernel
def divide_by_triangle(triangle: Floats, size: int, vector: Floats) -> None:
    for j in range(size - 1, -1, -1):
        vector[j] = value = vector[j] / triangle[j, j]
        for i in range(j):
            vector[i] -= value * triangle[j, i]


@lean_kernel
def orthogonalise(f: Factors, size: int, column: int, inside: Floats, outside: Floats, blur: float) -> float:
    """Split a column of `transformed` into coordinates in the basis and a rest. Returns its square."""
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
        # Otherwise cancellation has cost too many digits, which a second pass restores.
        if after > 1e-3 * before:
            break
    return after if size < n and after > (1e-11 + blur) ** 2 * before else 0.0


@lean_kernel
def append(f: Factors, size: int, inside: Floats, outside: Floats, square: float) -> None:
    length = math.sqrt(square)
    for k in range(size):
        f.triangle[size, k] = inside[k]
    f.triangle[size, size] = length
    for i in range(len(f.upper)):
        f.basis[size, i] = outside[i] / length


@lean_kernel
def drop(f: Factors, size: int, place: int) -> None:
    """Close the gap, and rotate the triangle back into shape."""
    triangle, basis = f.triangle, f.basis
    for j in range(place, size - 1):
        for i in range(j + 2):
            triangle[j, i] = triangle[j + 1, i]
    for i in range(place, size - 1):
        length = math.hypot(triangle[i, i], triangle[i, i + 1])
        c, s = triangle[i, i] / length, triangle[i, i + 1] / length
        for j in range(i, size - 1):
            a, b = triangle[j, i], triangle[j, i + 1]
            triangle[j, i], triangle[j, i + 1] = c * a + s * b, c * b - s * a
        for j in range(basis.shape[1]):
            a, b = basis[i, j], basis[i + 1, j]
            basis[i, j], basis[i + 1, j] = c * a + s * b, c * b - s * a


@lean_kernel
def refine(
    f: Factors, matrix: Floats, rows: Floats, size: int, linear: Floats, targets: Floats, z: Floats, y: Floats
) -> bool:
    """Improve z and y until Qz + linear + Nᵀy = 0 and Nz = targets, for the true Q. False if that stalls."""
    n, first, second, part, last = len(z), f.spare[1], f.spare[2], f.spare[3], np.inf
    # With shifts, a direction of little curvature may still be far off at a small residual.
    is_shifted, move = f.shifts[0] > 0, np.inf
    for _ in range(_MOST_REFINEMENTS):
        rounding = 0.0
        for i in range(n):
            first[i], part[i] = -0.5 * row_times(matrix, i, z, 0, n), 0.5 * z[i]
            rounding += abs(matrix[i, i] * z[i])
        subtract_rows(first, part, matrix, n, 0, n)
        scale = largest(first, n) + largest(linear, n) + 1e-3 * rounding
        for i in range(n):
            first[i] -= linear[i]
        subtract_rows(first, y, rows, size, 0, n)
        extent, gap = largest(z, n), 0.0
        for k in range(size):
            second[k], length = targets[k] - row_times(rows, k, z, 0, n), largest(rows[k], n)
            gap = max(gap, abs(second[k]) / (abs(targets[k]) + length * extent + 1e-300))
            scale = max(scale, length * abs(y[k]))
        error = max(largest(first, n) / (scale + 1e-300), gap)
        settled = not is_shifted or error == 0 or move <= 1e-8 * extent
        if (settled and error <= 1e-12) or not (error < 0.5 * last or error <= 1e-12):
            return settled and error <= 1e-9
        last = error if extent > 0 else np.inf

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
    return last <= 1e-9 and settled
