"""Sparse LDLᵀ of many matrices of one pattern, with one fixed sequence of 1×1 and 2×2 pivots.

Fixed pivots can be unstable, so the caller must check residuals and keep a pivoting solver in reserve.
L has a unit diagonal, and D has the pivots along its own. Each matrix is one *lane*, a column of the arrays.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints, aligned, ranges
from ..jit.kernels import kernel, kernel_part
from .lanes import add_product
from .ordering import Elimination, eliminate
from .sweep import Sweep

#: Stands in for a pivot that is zero. Iterative refinement removes the error.
PERTURBATION = 1e-8
#: A smaller pivot or determinant counts as zero.
SMALLEST_PIVOT = 1e-100

Indices = NDArray[np.uint32]


class EliminationPlan:
    """The symbolic factorisation of a pattern, given by one triangle with its whole diagonal.

    `leaders[i]` is the first index of the pivot that holds i. Indices from `n_primal` on are constraints.
    The factor holds the multipliers −L, row by row below each pivot, and then each pivot's −D⁻¹.
    """

    def __init__(
        self,
        rows: Ints,
        columns: Ints,
        leaders: Ints,
        n_primal: int,
        most_products: float = np.inf,
        order: Elimination | None = None,
    ) -> None:
        """An `order` has the pivots' places, and the places of single indices as its rows."""
        size = len(leaders)
        pivot_of: Ints = np.unique(leaders, return_inverse=True)[1]
        places, pivots, later = order or eliminate(
            np.bincount(pivot_of), pivot_of[rows], pivot_of[columns], most_products
        )
        original = np.argsort(places[pivot_of], kind="stable")
        #: Each index's place in the elimination order, and the pivot of each such place.
        self.places, self.pivot_of = np.argsort(original), places[pivot_of][original]
        widths = np.bincount(self.pivot_of)
        firsts = np.cumsum(widths) - widths

        below = later
        if order is None:
            below, pivots = ranges(firsts[later], widths[later]), np.repeat(pivots, widths[later])
        counts = np.bincount(pivots, minlength=len(widths))
        #: The multiplications in one lane's factorisation.
        self.products = int((counts * (counts + 1) // 2 * widths).sum())
        stops, entry_stops = np.cumsum(counts), np.cumsum(counts * widths)
        #: The elimination tree; -1 at a root.
        self.parents: Ints = np.append(self.pivot_of, -1)[
            np.where(counts > 0, np.append(below, size)[stops - counts], size)
        ]

        entry_i, entry_j = np.repeat(below, widths[pivots]), ranges(firsts[pivots], widths[pivots])
        inner_i = np.repeat(np.arange(size), widths[self.pivot_of])
        inner_j = ranges(firsts[self.pivot_of], widths[self.pivot_of])
        keys = np.append(entry_i * size + entry_j, (inner_i * size + inner_j)[inner_i >= inner_j])
        sorted_keys = keys[by_key := np.argsort(keys)]

        def at(i: Ints, j: Ints) -> Ints:
            found: Ints = np.searchsorted(sorted_keys, np.maximum(i, j) * size + np.minimum(i, j))
            return by_key[found]

        #: For each pivot: its first index, its width, the range in `below` of the indices under it,
        #: its first multiplier, its own first entry, and whether it is a constraint's.
        self.pivots = _indices(
            *(firsts, widths, stops - counts, stops, entry_stops - counts * widths),
            *(at(firsts, firsts), original[firsts] >= n_primal),
        )
        self.below: Indices = below.astype(np.uint32)
        # For each index, the earlier pivots that update its column.
        by_row = np.argsort(below, kind="stable")
        self._updates = _indices(by_row, pivots[by_row])
        self._update_starts = np.searchsorted(below[by_row], np.arange(size + 1)).astype(np.uint32)
        #: Where each entry of the pattern goes in the factor.
        self.entries = at(self.places[rows], self.places[columns])
        self.n_entries = len(keys)
        self.forward = Sweep(original[entry_i], np.arange(len(entry_i)), original[entry_j])
        self.diagonal = Sweep(original[inner_i], at(inner_i, inner_j), original[inner_j])

    def factor(self, values: Floats) -> tuple[Floats, int]:
        """The factors of each lane, and their total number of negative eigenvalues."""
        shape = self.n_entries, values.shape[1]
        work, factors = aligned(shape, np.zeros), aligned(shape, np.empty)
        work[self.entries] = values
        return factors, _eliminate(*self.kernel_arguments(), work, factors)

    def kernel_arguments(self) -> tuple[Indices, Indices, Indices, Indices, Indices]:
        """The first arguments of the kernel that factors. The last is its workspace."""
        targets = np.empty(len(self.places) + 1, np.uint32)
        return self.pivots, self.below, self._updates, self._update_starts, targets


def kernel_address() -> int:
    """Of the kernel that factors, for `call_kernel`."""
    return _eliminate.address


def _indices(*columns: NDArray[np.generic]) -> Indices:
    return np.column_stack(columns).astype(np.uint32)


@kernel_part(error_model="numpy", fastmath={"contract"}, forceinline=True)
def _eliminate_lanes(
    pivots: Indices,
    below: Indices,
    updates: Indices,
    update_starts: Indices,
    targets: Indices,
    work: Floats,
    factors: Floats,
    lanes: Any,
) -> int:
    """Left-looking. `work` holds the matrix, and ends as the eliminated columns L D."""
    u = np.uint64
    negative = 0
    for pivot in range(pivots.shape[0]):
        first, width, start, stop = pivots[pivot, 0], pivots[pivot, 1], pivots[pivot, 2], pivots[pivot, 3]
        entry, own = pivots[pivot, 4], pivots[pivot, 5]
        for side in range(width):
            column = first + side
            targets[column], targets[column + 1] = own + 2 * side, own + 1
            for item in range(start, stop):
                targets[below[item]] = entry + (item - start) * width + side
            for update in range(update_starts[column], update_starts[column + 1]):
                top, earlier = updates[update, 0], updates[update, 1]
                stride = pivots[earlier, 1]
                e = pivots[earlier, 4] + (top - pivots[earlier, 2]) * stride
                if lanes == 1:
                    # Equalities leave many zeros in the factors, and one lane can afford to look for them.
                    a, b = work[u(e), 0], work[u(e + 1), 0] if stride == 2 else 0.0
                    for item in range(pivots[earlier, 3] - top if a != 0 or b != 0 else 0):
                        t, m = targets[below[u(top + item)]], u(e + item * stride)
                        work[t, 0] += factors[m, 0] * a + factors[u(e + (item + 1) * stride - 1), 0] * b
                    continue
                for item in range(pivots[earlier, 3] - top):
                    t, m = targets[below[u(top + item)]], u(e + item * stride)
                    add_product(work, t, factors, m, work, e, lanes)
                    if stride == 2:
                        add_product(work, t, factors, m + u(1), work, e + u(1), lanes)

        between, last = own + u(1), own + u(2)
        if width == 1:
            spare = -PERTURBATION if pivots[pivot, 6] else PERTURBATION
            for i in range(lanes):
                a = spare if abs(work[own, i]) < SMALLEST_PIVOT else work[own, i]
                negative += a < 0
                factors[own, i] = -1 / a
            for e in range(entry, entry + stop - start):
                for i in range(lanes):
                    factors[e, i] = work[e, i] * factors[own, i]
            continue
        for i in range(lanes):
            a, b, c = work[own, i], work[between, i], work[last, i]
            shift = PERTURBATION if abs(a * c - b * b) < SMALLEST_PIVOT else 0.0
            a, c = a + shift, c - shift
            determinant = a * c - b * b
            negative += 1 if determinant < 0 else 2 * (a < 0)
            inverse = 1 / determinant
            factors[own, i], factors[between, i], factors[last, i] = -c * inverse, b * inverse, -a * inverse
        for item in range(2 * (stop - start)):
            pair, target, row = u(entry + item - item % 2), u(entry + item), u(own + item % 2)
            for i in range(lanes):
                factors[target, i] = (
                    work[pair, i] * factors[row, i] + work[pair + u(1), i] * factors[row + u(1), i]
                )
    return negative


@kernel(
    "i8(u4[:, ::1], u4[::1], u4[:, ::1], u4[::1], u4[::1], f8[:, ::1], f8[:, ::1])",
    is_callee=True,
    error_model="numpy",
    fastmath={"contract"},
    nogil=True,
)
def _eliminate(
    pivots: Indices,
    below: Indices,
    updates: Indices,
    update_starts: Indices,
    targets: Indices,
    work: Floats,
    factors: Floats,
) -> int:
    # Given as a constant, one lane compiles to no loop.
    lanes = work.shape[1]
    if lanes == 1:
        return _eliminate_lanes(pivots, below, updates, update_starts, targets, work, factors, np.int64(1))
    return _eliminate_lanes(pivots, below, updates, update_starts, targets, work, factors, lanes)
