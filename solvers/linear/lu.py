"""Sparse LU of many square matrices of one pattern, with the pivots that suit a sample of them.

Fixed pivots can be unstable, so the caller must check residuals.
"""

from bisect import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from scipy.sparse import coo_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.sparse.linalg import splu

from ..arrays import Floats, Ints
from ..kernel_cache import cached_njit
from .lanes import add_product
from .ldl import Indices
from .ordering import eliminate

_kernel = cached_njit(error_model="numpy", fastmath={"contract"}, nogil=True)
#: So many matrices lie side by side, and share each instruction.
_LANES = 8
#: So many rows are divided side by side. With more, those of a large matrix would leave the cache.
_ROWS = 16


class SparseRows(NamedTuple):
    """The pattern of many matrices, by rows. `items` are the places of its entries among the values."""

    starts: Indices
    columns: Indices
    items: Indices

    @classmethod
    def of(cls, rows: Ints, columns: Ints, count: int) -> SparseRows:
        items = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[items], np.arange(count + 1))
        return cls(*(indices.astype(np.uint32) for indices in (starts, columns[items], items)))

    def times(self, values: Floats, entries: Ints, vectors: Floats) -> Floats:
        """The matrices of these `entries`, each times its vector."""
        found = np.empty((len(entries), len(self.starts) - 1))
        _multiply(self, values, entries, vectors, found)
        return found


class FixedPivotLU:
    """Entries that repeat are summed. A sample that is singular raises `LinAlgError`."""

    def __init__(self, rows: Ints, columns: Ints, sample: Floats, size: int) -> None:
        row_places, column_places = _pivots(coo_array((sample, (rows, columns)), (size, size)))
        rows, columns = row_places[rows], column_places[columns]
        (below, of_column), (of_row, right) = _filled(rows, columns, size)
        pivots = np.arange(size)
        # The slots hold the pivots, the entries of L and of U, and the multipliers of those of L.
        keys = np.concatenate([pivots * (size + 1), below * size + of_column, of_row * size + right])
        in_L, in_U = np.split(np.arange(size, len(keys)), [len(below)])
        multipliers, order = len(keys) + np.arange(len(below)), np.argsort(keys)

        def slots(i: Ints, j: Ints) -> Ints:
            return order[np.searchsorted(keys, i * size + j, sorter=order)]

        # Each entry of a pivot's column meets each of its row.
        starts = np.searchsorted(of_row, np.arange(size + 1))
        counts = np.diff(starts)[of_column]
        first = np.repeat(np.arange(len(below)), counts)
        second = np.arange(len(first)) + (starts[of_column] + counts - np.cumsum(counts))[first]
        products = _by_pivot(
            (pivots, [pivots, pivots, pivots]),
            (of_column, [multipliers, in_L, of_column]),
            (of_column[first], [slots(below[first], right[second]), multipliers[first], in_U[second]]),
        )
        # Each step adds a factor times a source to a target. The solution grows after the right side.
        forward = _by_pivot((of_column, [below, multipliers, of_column]))
        backward = _by_pivot(
            (pivots, [size + pivots, pivots, pivots]), (of_row, [of_row, in_U, size + right])
        )
        steps = np.vstack([forward, backward[::-1]])
        kept, steps[:, 1] = np.unique(steps[:, 1], return_inverse=True)
        self._slots, self._n_slots = slots(rows, columns).astype(np.uint32), len(keys) + len(below)
        self._products, self._kept = products, kept
        row_places, column_places = row_places.astype(np.uint32), size + column_places.astype(np.uint32)
        # The transpose of a sequence of elementary steps is the reverse sequence of their transposes.
        self._sweeps = {
            False: (steps, row_places, column_places),
            True: (steps[::-1, ::-1].copy(), column_places, row_places),
        }

    def allocate(self, count: int) -> Floats:
        """Room for the factors of so many matrices."""
        return np.zeros((-(-count // _LANES), len(self._kept), _LANES))

    def factor(self, factors: Floats, entries: Ints, values: Floats, fixed: Floats) -> None:
        """Into these `entries`, from a row of `values` for each, and then the `fixed` ones of all."""
        work, values = np.empty((self._n_slots, _LANES)), np.ascontiguousarray(values)
        _factor(self._slots, self._products, self._kept, work, values, fixed, entries, factors)

    def solve(self, factors: Floats, entries: Ints, sides: Floats, transposed: bool = False) -> Floats:
        """With the factors of these `entries`, for a vector for each."""
        found = np.empty(sides.shape)
        _solve(*self._sweeps[transposed], factors, entries, np.ascontiguousarray(sides), found)
        return found

    def divide_rows(
        self, factors: Floats, entries: Ints, matrix: SparseRows, values: Floats, chosen: Ints, wanted: Ints
    ) -> Floats:
        """Of `matrix` A⁻¹ for these `entries`: the `chosen` rows, padded with -1, and `wanted` columns."""
        steps, into, out_of = self._sweeps[True]
        found = np.zeros((*chosen.shape, len(wanted)))
        _divide_rows(steps, into, out_of[wanted], factors, entries, matrix, values, chosen, found)
        return found


def _filled(rows: Ints, columns: Ints, size: int) -> tuple[Ints, Ints]:
    """Return the rows and the columns of L's entries in the order of the columns, and of U's by rows."""
    below: list[set[int]] = [set() for _ in range(size)]
    right: list[set[int]] = [set() for _ in range(size)]
    for i, j in zip(rows.tolist(), columns.tolist(), strict=True):
        if i != j:
            (below[j] if i > j else right[i]).add(max(i, j))
    in_L, in_U = [], []
    for k in range(size):
        column, row = sorted(below[k]), sorted(right[k])
        for i in column:
            right[i].update(row[bisect(row, i) :])
            in_L.append((i, k))
        for j in row:
            below[j].update(column[bisect(column, j) :])
            in_U.append((k, j))
    return np.array(in_L, int).reshape(-1, 2).T, np.array(in_U, int).reshape(-1, 2).T


def _by_pivot(*stages: tuple[Ints, list[Ints]]) -> Indices:
    """Merge stages of instructions, each with their pivots, into the order of the pivots."""
    pivots, operands = zip(*stages, strict=True)
    return np.hstack(operands).T[np.argsort(np.concatenate(pivots), kind="stable")].astype(np.uint32, "C")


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
        order = np.lexsort(
            (eliminate(np.ones(len(rows), int), *np.array([i, j], int)[:, kept]).places, ~alone)
        )
        factors = splu(pattern.tocsc()[order][:, order], "NATURAL", 1e-3, options={"SymmetricMode": True})
    except ValueError, RuntimeError:
        raise np.linalg.LinAlgError("The sample is singular") from None
    return factors.perm_r[np.argsort(rows[order])], factors.perm_c[np.argsort(order)]


@_kernel
def _factor(
    slots: Indices,
    products: Indices,
    kept: Indices,
    work: Floats,
    values: Floats,
    fixed: Floats,
    entries: Ints,
    factors: Floats,
) -> None:
    """It leaves −L, −U and the inverses of the pivots, so that every step of a solve adds."""
    size = values.shape[1]
    for first in range(0, len(entries), _LANES):
        count = min(_LANES, len(entries) - first)
        work.reshape(-1)[:] = 0.0
        for lane in range(np.uint64(count)):
            own = values[first + np.int64(lane)]
            for item in range(size):
                work[slots[item], lane] -= own[item]
            for item in range(len(fixed)):
                work[slots[size + item], lane] -= fixed[item]
        for item in range(len(products)):
            target, left, right = products[item, 0], products[item, 1], products[item, 2]
            if left != right:
                add_product(work, target, work, left, work, right, _LANES)
            else:
                for each in range(_LANES):
                    work[target, each] = -1 / work[target, each]
        for each in range(count):
            tile, place = factors[entries[first + each] // _LANES], np.uint64(entries[first + each] % _LANES)
            for slot in range(len(kept)):
                tile[slot, place] = work[kept[slot], each]


@_kernel
def _solve(
    steps: Indices,
    into: Indices,
    out_of: Indices,
    factors: Floats,
    entries: Ints,
    sides: Floats,
    found: Floats,
) -> None:
    work, first = np.empty((2 * len(into), _LANES)), 0
    while first < len(entries):
        tile, last = entries[first] // _LANES, first
        work.reshape(-1)[:] = 0.0
        while last < len(entries) and entries[last] // _LANES == tile:
            lane = np.uint64(entries[last] % _LANES)
            for i in range(len(into)):
                work[into[i], lane] = sides[last, i]
            last += 1
        f = factors[tile]
        for item in range(len(steps)):
            add_product(work, steps[item, 0], f, steps[item, 1], work, steps[item, 2], _LANES)
        for place in range(first, last):
            lane = np.uint64(entries[place] % _LANES)
            for i in range(len(into)):
                found[place, i] = work[out_of[i], lane]
        first = last


@_kernel
def _multiply(matrix: SparseRows, values: Floats, entries: Ints, vectors: Floats, found: Floats) -> None:
    starts, columns, items = matrix
    for place in range(len(entries)):
        own, vector = values[entries[place]], vectors[place]
        for row in range(found.shape[1]):
            total = 0.0
            for item in range(starts[row], starts[row + 1]):
                total += own[items[item]] * vector[columns[item]]
            found[place, row] = total


def _row_update(_: Any, work: Any, target: Any, factor: Any, source: Any) -> Any:
    """`work[target] += factor * work[source]` in vector instructions, with no check for an overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, index = ir.VectorType(ir.DoubleType(), _ROWS), ir.IntType(32)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        places = [builder.gep(builder.bitcast(data, vector.as_pointer()), [arguments[at]]) for at in (1, 3)]
        total, right = (builder.load(place, align=8, typ=vector) for place in places)
        left = builder.insert_element(vector(ir.Undefined), arguments[2], index(0))
        left = builder.shuffle_vector(left, left, ir.VectorType(index, _ROWS)([0] * _ROWS))
        product = builder.fmul(left, right, flags=["contract"])
        builder.store(builder.fadd(total, product, flags=["contract"]), places[0], align=8)

    return types.void(work, types.intp, types.float64, types.intp), generate


_add_multiple: Callable[..., None] = intrinsic(_row_update)


@_kernel
def _divide_rows(
    steps: Indices,
    into: Indices,
    wanted: Indices,
    factors: Floats,
    entries: Ints,
    matrix: SparseRows,
    values: Floats,
    chosen: Ints,
    found: Floats,
) -> None:
    """Here the lanes are rows."""
    starts, columns, items = matrix
    work, reached = np.zeros((2 * len(into), _ROWS)), np.zeros(2 * len(into), np.bool_)
    ordered = np.empty(len(steps))
    for place in range(len(entries)):
        entry, count = entries[place], 0
        for row in chosen[place]:
            count += row >= 0
        for item in range(len(steps) if count else 0):
            ordered[item] = factors[entry // _LANES, steps[item, 1], entry % _LANES]
        for first in range(0, count, _ROWS):
            for lane in range(min(_ROWS, count - first)):
                row = chosen[place, first + lane]
                for item in range(starts[row], starts[row + 1]):
                    work[into[columns[item]], lane] += values[entry, items[item]]
                    reached[into[columns[item]]] = True
            for item in range(len(steps)):
                if reached[steps[item, 2]]:
                    reached[steps[item, 0]] = True
                    _add_multiple(work, steps[item, 0], ordered[item], steps[item, 2])
            for lane in range(min(_ROWS, count - first)):
                for column in range(len(wanted)):
                    found[place, first + lane, column] = work[wanted[column], lane]
            for row in range(len(work)):
                if reached[row]:
                    reached[row] = False
                    for lane in range(_ROWS):
                        work[row, lane] = 0.0
