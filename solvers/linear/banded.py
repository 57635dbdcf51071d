"""Gaussian elimination on one band matrix for each lane, with all the lanes in each vector loop."""

import numpy as np
from numba import njit

from ..arrays import Floats, Ints
from ..kernel_cache import cached_njit
from .lanes import add_product

# So many lanes are worked on at once, which keeps the active rows in the processor's cache.
_LANES_AT_ONCE = 64
# A row is swapped only if another's entry is this many times as large, since lanes swap one at a time.
_PIVOT_RATIO = 4.0


@cached_njit(error_model="numpy")
def solve_banded(order: Ints, rows: Ints, columns: Ints, values: Floats, sides: Floats) -> Floats:
    """Solve for `sides`, which is (unknowns, right-hand sides, lanes). A singular lane gets NaN.

    The matrix is banded once its rows and columns are put in this `order`. It then has `values[k]` at
    `rows[k]` and `columns[k]`.
    """
    n, count, lanes = sides.shape
    width = 0
    for entry in range(len(rows)):
        width = max(width, abs(rows[entry] - columns[entry]))
    solution = np.empty(sides.shape)
    for first in range(0, lanes, _LANES_AT_ONCE):
        size = min(_LANES_AT_ONCE, lanes - first)
        # Entry (i, j) is in row i × stride + j. Swaps fill in as many diagonals again above the band.
        stride = min(n, 3 * width)
        band, right = np.zeros(((n - 1) * stride + n, size)), np.empty((n * count, size))
        for entry in range(len(rows)):
            for lane in range(size):
                band[rows[entry] * stride + columns[entry], lane] = values[entry, first + lane]
        for row in range(n * count):
            for lane in range(size):
                right[row, lane] = sides[order[row // count], row % count, first + lane]
        _eliminate(band, right, n, stride, width)
        for row in range(n * count):
            for lane in range(size):
                solution[order[row // count], row % count, first + lane] = right[row, lane]
    return solution


@njit(error_model="numpy")
def _eliminate(band: Floats, right: Floats, n: int, stride: int, width: int) -> None:
    """Overwrite `right` with the solution."""
    count, lanes = len(right) // n, right.shape[1]
    factor, failures = np.empty((1, lanes)), np.zeros(lanes)
    for k in range(n):
        below, beside = min(n, k + width + 1), min(n, k + 2 * width + 1)
        _swap_in_pivots(band, right, k, below, beside, stride, count)
        pivot = band[k * stride + k]
        for lane in range(lanes):
            # From here on the diagonal holds the negated reciprocals. Zero times infinity marks a failure.
            failures[lane] += 0 * pivot[lane] + 0 / pivot[lane]
            pivot[lane] = -1 / pivot[lane]
        for i in range(k + 1, below):
            if _set_factor(factor[0], band[i * stride + k], pivot):
                for j in range(k + 1, beside):
                    add_product(band, i * stride + j, factor, 0, band, k * stride + j, lanes)
                for side in range(count):
                    add_product(right, i * count + side, factor, 0, right, k * count + side, lanes)
    # The negated solution is found first, since it lets every update be a sum.
    for k in range(n - 1, -1, -1):
        for j in range(k + 1, min(n, k + 2 * width + 1)):
            if band[k * stride + j].any():
                for side in range(count):
                    add_product(right, k * count + side, band, k * stride + j, right, j * count + side, lanes)
        for side in range(count):
            for lane in range(lanes):
                right[k * count + side, lane] *= band[k * stride + k, lane]
    for row in range(len(right)):
        for lane in range(lanes):
            right[row, lane] = failures[lane] - right[row, lane]


@njit(error_model="numpy")
def _swap_in_pivots(
    band: Floats, right: Floats, k: int, below: int, beside: int, stride: int, count: int
) -> None:
    for lane in range(band.shape[1]):
        best, largest = k, _PIVOT_RATIO * abs(band[k * stride + k, lane])
        for i in range(k + 1, below):
            if abs(band[i * stride + k, lane]) > largest:
                best, largest = i, abs(band[i * stride + k, lane])
        if best != k:
            for j in range(k, beside):
                one, other = k * stride + j, best * stride + j
                band[one, lane], band[other, lane] = band[other, lane], band[one, lane]
            for side in range(count):
                one, other = k * count + side, best * count + side
                right[one, lane], right[other, lane] = right[other, lane], right[one, lane]


@njit(error_model="numpy")
def _set_factor(factor: Floats, entry: Floats, reciprocal: Floats) -> bool:
    """Return whether it is other than zero in any lane."""
    is_needed = False
    for lane in range(len(factor)):
        factor[lane] = entry[lane] * reciprocal[lane]
        is_needed |= factor[lane] != 0
    return is_needed
