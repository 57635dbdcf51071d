"""Sparse LDLᵀ of many matrices of one pattern, with one fixed sequence of 1×1 and 2×2 pivots.

Fixed pivots can be unstable, so the caller must check residuals and keep a pivoting solver in reserve.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..arrays import Floats, Ints, ranges
from .pivots import eliminate
from .sweep import Sweep, run_steps

#: Stands in for a pivot that is zero. Iterative refinement removes the error.
PERTURBATION = 1e-8
_MOST_STEPS = 4_000_000


class TooMuchFill(Exception):
    """The factor is dense enough for a supernodal solver to do better."""


class EliminationPlan:
    """The symbolic factorisation of a pattern, given by one triangle with its whole diagonal.

    `leaders[i]` is the first index of the pivot that holds i. Indices from `n_primal` on are
    constraints. The work array holds, one above the other: the eliminated columns U, the pivots
    (replaced by −D⁻¹), and the multipliers −L = −U D⁻¹. The last two are the factor.
    """

    def __init__(self, rows: Ints, columns: Ints, leaders: Ints, n_primal: int) -> None:
        size = len(leaders)
        pivot_of: Ints = np.unique(leaders, return_inverse=True)[1]
        places, pattern = eliminate(pivot_of.max() + 1, pivot_of[rows], pivot_of[columns])
        pivot_of = places[pivot_of]
        # Renumber the indices in elimination order.
        original = np.argsort(pivot_of, kind="stable")
        renumbered, pivot_of = np.argsort(original), pivot_of[original]
        widths = np.bincount(pivot_of)
        firsts = np.cumsum(widths) - widths

        # The indices below each pivot, then each pair of those, which that pivot updates.
        pivots = np.repeat(np.arange(len(widths)), np.diff(pattern.indptr))
        later, pivots = pattern.indices[pattern.indices > pivots], pivots[pattern.indices > pivots]
        below, pivots = ranges(firsts[later], widths[later]), np.repeat(pivots, widths[later])
        counts = np.bincount(pivots, minlength=len(widths))
        if (counts * (counts + 1) // 2 * widths).sum() > _MOST_STEPS:
            raise TooMuchFill
        starts = (np.cumsum(counts) - counts)[pivots]
        reach = np.arange(len(below)) - starts + 1
        pair_i, pair_j = np.repeat(below, reach), below[ranges(starts, reach)]
        pair_pivots = np.repeat(pivots, reach)

        def by_column(pivots: Ints, *others: Ints) -> list[Ints]:
            """Repeat items once for each column of their pivot, and put that column first."""
            repeats = widths[pivots]
            return [ranges(firsts[pivots], repeats), *(np.repeat(other, repeats) for other in others)]

        entry_j, entry_i = by_column(pivots, below)
        inner_j, inner_i = by_column(pivot_of, np.arange(size))
        keys = np.concatenate([entry_i * size + entry_j, (inner_i * size + inner_j)[inner_i >= inner_j]])
        order = np.argsort(keys)

        def at(i: Ints, j: Ints) -> Ints:
            found: Ints = np.searchsorted(keys, np.maximum(i, j) * size + np.minimum(i, j), sorter=order)
            return order[found]

        n_columns, multipliers = len(entry_i), len(keys)
        k, i, j = by_column(pivot_of[entry_j], entry_i, entry_j)
        scaling = multipliers + at(i, j), at(i, k), at(k, j), pivot_of[k]
        k, i, j = by_column(pair_pivots, pair_i, pair_j)
        updates = at(i, j), multipliers + at(i, k), at(j, k), pivot_of[k]
        *steps, step_pivots = np.concatenate([scaling, updates], axis=1)
        in_turn = np.argsort(step_pivots, kind="stable")
        self._steps = Sweep(*(part[in_turn] for part in steps)).steps
        lasts = firsts + widths - 1
        self._pivots = np.column_stack(
            [
                at(firsts, firsts),
                at(lasts, firsts),
                at(lasts, lasts),
                np.where(original[firsts] < n_primal, 1, -1),
                np.cumsum(np.bincount(step_pivots, minlength=len(widths))),
            ]
        ).astype(np.int64)
        self._entries = at(renumbered[rows], renumbered[columns])
        self._factor_start, self._work_size = n_columns, multipliers + n_columns
        self.forward = Sweep(
            original[entry_i], multipliers - n_columns + np.arange(n_columns), original[entry_j]
        )
        self.diagonal = Sweep(original[inner_i], at(inner_i, inner_j) - n_columns, original[inner_j])

    def factor(self, values: Floats) -> tuple[Floats, int]:
        """The factors of each lane, and their total number of negative eigenvalues."""
        work = np.zeros((self._work_size, values.shape[1]))
        work[self._entries] = values
        negative = _eliminate(self._pivots, self._steps, work, work[None])
        return work[self._factor_start :].copy(), negative


@njit("i8(i8[:, ::1], u4[:, ::1], f8[:, ::1], f8[:, :, ::1])", cache=True, error_model="numpy")
def _eliminate(pivots: Ints, steps: NDArray[np.uint32], work: Floats, one_side: Floats) -> int:
    negative = 0
    done = 0
    for pivot in range(pivots.shape[0]):
        first, between, last = pivots[pivot, 0], pivots[pivot, 1], pivots[pivot, 2]
        for lane in range(work.shape[1]):
            a, b, c = work[first, lane], work[between, lane], work[last, lane]
            if first == last:
                if abs(a) < 1e-100:
                    a = pivots[pivot, 3] * PERTURBATION
                negative += a < 0
                work[first, lane] = -1 / a
            else:
                if abs(a * c - b * b) < 1e-100:
                    a, c = a + PERTURBATION, c - PERTURBATION
                determinant = a * c - b * b
                negative += 1 if determinant < 0 else 2 * (a < 0)
                inverse = 1 / determinant
                work[first, lane], work[between, lane], work[last, lane] = (
                    -c * inverse,
                    b * inverse,
                    -a * inverse,
                )
        run_steps(steps[done : pivots[pivot, 4]], work, one_side, one_side)
        done = pivots[pivot, 4]
    return negative
