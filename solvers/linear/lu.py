"""Sparse LU of many square matrices of one pattern, with the pivots that suit a sample of them.

Fixed pivots can be unstable, so the caller must check residuals.
"""

import numpy as np
from numba import njit
from scipy.sparse import coo_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.sparse.linalg import splu

from ..arrays import Floats, Ints
from .ldl import Indices
from .pivots import eliminate

_kernel = njit(cache=True, error_model="numpy", fastmath={"contract"})


class FixedPivotLU:
    """Entries that repeat are summed. A sample that is singular raises `LinAlgError`."""

    def __init__(self, rows: Ints, columns: Ints, sample: Floats, size: int) -> None:
        row_places, column_places = _pivots(coo_array((sample, (rows, columns)), (size, size)))
        entries = list(zip(row_places[rows].tolist(), column_places[columns].tolist(), strict=True))
        slots = {(k, k): k for k in range(size)}
        below: list[set[int]] = [set() for _ in range(size)]
        right: list[set[int]] = [set() for _ in range(size)]

        def slot(i: int, j: int) -> int:
            if i != j:
                (below[j] if i > j else right[i]).add(max(i, j))
            return slots.setdefault((i, j), len(slots))

        self._slots = np.array([slot(*entry) for entry in entries], np.uint32)
        products, lower, upper = [], [], []
        for k in range(size):
            for i in sorted(below[k]):
                products.append((slot(i, k), k, k))
                products += [(slot(i, j), slot(i, k), slot(k, j)) for j in sorted(right[k])]
                lower.append((i, slot(i, k), k))
            upper += [(k, slot(k, j), j) for j in sorted(right[k])] + [(k, k, k)]
        self._products, self._n_slots = np.array(products, np.uint32).reshape(-1, 3), len(slots)
        upper.sort(key=lambda step: -step[0])
        steps = np.array(lower + upper, np.uint32)
        # The transpose of a sequence of elementary steps is the reverse sequence of their transposes.
        self._sweeps = {
            False: (steps, row_places, column_places),
            True: (steps[::-1, ::-1].copy(), column_places, row_places),
        }

    def factor(self, values: Floats) -> Floats:
        """For a row of values for each matrix."""
        factors = np.zeros((len(values), self._n_slots))
        _factor(self._slots, self._products, np.ascontiguousarray(values), factors)
        return factors

    def solve(self, factors: Floats, entries: Ints, sides: Floats, transposed: bool = False) -> Floats:
        """With the factors of these `entries`, for a vector for each."""
        found = np.empty(sides.shape)
        _solve(*self._sweeps[transposed], factors, entries, np.ascontiguousarray(sides), found)
        return found

    def divide_rows(
        self, factors: Floats, entries: Ints, matrix: tuple[Ints, Ints, Floats], chosen: Ints, wanted: Ints
    ) -> Floats:
        """Of M A⁻¹ for each of these `entries`: its `chosen` rows, padded with -1, and the `wanted` columns.

        M is given by the starts of its rows, its columns, and a row of values for each set of factors.
        """
        steps, into, out_of = self._sweeps[True]
        starts, columns, values = matrix
        found = np.zeros((*chosen.shape, len(wanted)))
        _divide_rows(
            steps, len(into), factors, entries, starts, into[columns], values, chosen, out_of[wanted], found
        )
        return found


def _pivots(sample: coo_array) -> tuple[Ints, Ints]:
    """The place of each row and of each column."""
    matrix = sample.tocsr()
    weights = abs(matrix)
    weights.eliminate_zeros()
    weights.data = 1 + np.log(weights.data.max(initial=1.0) / weights.data)
    try:
        rows = np.argsort(min_weight_full_bipartite_matching(weights)[1])
        # A pivot that is alone in its row or its column makes no fill if it comes first.
        i, j = (pattern := matrix[rows].tocoo()).coords
        alone = (np.bincount(i) == 1) | (np.bincount(j) == 1)
        kept = ~(alone[i] | alone[j])
        order = np.lexsort((eliminate(len(rows), i[kept], j[kept])[0], ~alone))
        factors = splu(pattern.tocsc()[order][:, order], "NATURAL", 1e-3, options={"SymmetricMode": True})
    except (ValueError, RuntimeError):
        raise np.linalg.LinAlgError("The sample is singular") from None
    return factors.perm_r[np.argsort(rows[order])], factors.perm_c[np.argsort(order)]


@_kernel
def _factor(slots: Indices, products: Indices, values: Floats, factors: Floats) -> None:
    for entry in range(len(values)):
        f = factors[entry]
        for item in range(len(slots)):
            f[slots[item]] += values[entry, item]
        for item in range(len(products)):
            target, left, right = products[item, 0], products[item, 1], products[item, 2]
            f[target] = f[target] / f[left] if left == right else f[target] - f[left] * f[right]


@_kernel
def _solve(
    steps: Indices, into: Ints, out_of: Ints, factors: Floats, entries: Ints, sides: Floats, found: Floats
) -> None:
    work = np.empty(len(into))
    for place, entry in enumerate(entries):
        f = factors[entry]
        for i in range(len(into)):
            work[into[i]] = sides[place, i]
        for item in range(len(steps)):
            target, factor, source = steps[item, 0], f[steps[item, 1]], steps[item, 2]
            work[target] = work[target] / factor if target == source else work[target] - factor * work[source]
        for i in range(len(into)):
            found[place, i] = work[out_of[i]]


@_kernel
def _divide_rows(
    steps: Indices,
    size: int,
    factors: Floats,
    entries: Ints,
    starts: Ints,
    columns: Ints,
    values: Floats,
    chosen: Ints,
    wanted: Ints,
    found: Floats,
) -> None:
    for place, entry in enumerate(entries):
        count = (chosen[place] >= 0).sum()
        # Whole vector registers are quicker than a remainder.
        f, lanes = factors[entry], -(-count // 8) * 8
        work = np.zeros((size, lanes))
        for lane in range(count):
            for item in range(starts[chosen[place, lane]], starts[chosen[place, lane] + 1]):
                work[columns[item], lane] += values[entry, item]
        for item in range(len(steps)):
            target, factor, source = steps[item, 0], f[steps[item, 1]], steps[item, 2]
            if target == source:
                inverse = 1 / factor
                for lane in range(lanes):
                    work[target, lane] *= inverse
            else:
                for lane in range(lanes):
                    work[target, lane] -= factor * work[source, lane]
        for lane in range(count):
            for column in range(len(wanted)):
                found[place, lane, column] = work[wanted[column], lane]
