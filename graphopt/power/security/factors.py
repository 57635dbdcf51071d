"""Sparse LU in 2×2 blocks, one for each pair of buses. Outages leave the pattern as it is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from scipy.sparse import coo_array, diags_array
from scipy.sparse.linalg import splu

from ...solvers import cached_njit
from ...solvers.arrays import Bools, Floats, Ints

kernel = cached_njit(error_model="numpy", fastmath={"contract"})


class Pattern(NamedTuple):
    """Of L and U together, by rows. Unsigned indices spare Numba its test for negative ones."""

    #: The buses in the order of their elimination.
    order: Ints
    starts: Ints
    diagonals: Ints
    stops: Ints
    columns: Ints
    #: Where each branch adds to the matrix off the diagonal, by end.
    slots: Ints


def pattern_of(ends: Ints, count: int) -> Pattern:
    """SuperLU finds an order and its fill, from a matrix of the network's shape in which nothing cancels."""
    joined = coo_array((np.ones(ends.size), (ends.ravel(), ends[::-1].ravel())), (count, count))
    matrix = (diags_array(joined.sum(axis=1) + 1e-3) - joined).tocsc()
    factors = splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    order, filled = np.argsort(factors.perm_c), (abs(factors.L) + abs(factors.L.T)).tocoo()
    # Rows and columns keep their buses' numbers, but are stored in that order.
    keys = np.sort(filled.row.astype(np.int64) * count + filled.col)
    rank = factors.perm_c.astype(np.int64)
    arrays = (
        order,
        np.searchsorted(keys, rank * count),
        np.searchsorted(keys, rank * count + rank),
        np.searchsorted(keys, (rank + 1) * count),
        order[keys % count],
        np.searchsorted(keys, rank[ends] * count + rank[ends[::-1]]),
    )
    return Pattern(*(array.astype(np.uint32) for array in arrays))


@kernel
def cleared(pattern: Pattern, factors: Floats, stale: Bools) -> Ints:
    """Set the stale rows to zero, and those that depend on them. Returns them all, in order."""
    order, starts, diagonals, stops, columns, _ = pattern
    for bus in order:
        if stale[bus]:
            factors[starts[bus] : stops[bus]] = 0.0
            if diagonals[bus] + 1 < stops[bus]:
                stale[columns[diagonals[bus] + 1]] = True
    rows = order[stale[order]]
    stale[:] = False
    return rows


def _block_update(_: Any, target: Any, place: Any, left: Any, blocks: Any, slot: Any) -> Any:
    """`target[place] -= left @ blocks[slot]` in vector instructions, which Numba does not find by itself."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, index = ir.VectorType(ir.DoubleType(), 4), ir.IntType(32)

        def address(array: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, arguments[array]).data
            number = context.cast(builder, arguments[array + 1], signature.args[array + 1], types.intp)
            return builder.gep(builder.bitcast(data, vector.as_pointer()), [number])

        def picked(values: Any, entries: list[int]) -> Any:
            return builder.shuffle_vector(values, values, ir.VectorType(index, 4)(entries))

        factor = vector(ir.Undefined)
        for entry in range(4):
            factor = builder.insert_element(factor, builder.extract_value(arguments[2], entry), index(entry))
        total, right = (builder.load(address(array), align=8, typ=vector) for array in (0, 3))
        for of_left, of_right in ([0, 0, 3, 3], [0, 1, 2, 3]), ([1, 1, 2, 2], [2, 3, 0, 1]):
            term = builder.fmul(picked(factor, of_left), picked(right, of_right), flags=["contract"])
            total = builder.fsub(total, term, flags=["contract"])
        builder.store(total, address(0), align=8)

    return types.void(target, place, left, blocks, slot), generate


_subtract_product: Callable[..., None] = intrinsic(_block_update)


@kernel
def refactor(pattern: Pattern, factors: Floats, rows: Ints) -> None:
    """Replace these rows of the matrix by those of its factors. Pivots are stored inverted."""
    order, starts, diagonals, stops, columns, _ = pattern
    row = np.empty((len(order), 4))
    for bus in rows:
        for slot in range(starts[bus], stops[bus]):
            for entry in range(4):
                row[columns[slot], entry] = factors[slot, entry]
        for slot in range(starts[bus], diagonals[bus]):
            earlier = columns[slot]
            a, b, c, d = _product(_block(row, earlier), _block(factors, diagonals[earlier]))
            row[earlier, 0], row[earlier, 1], row[earlier, 2], row[earlier, 3] = a, b, c, d
            for upper in range(diagonals[earlier] + np.uint32(1), stops[earlier]):
                _subtract_product(row, columns[upper], (a, b, c, d), factors, upper)
        a, b, c, d = _block(row, bus)
        scale = 1 / (a * d - b * c)
        row[bus, 0], row[bus, 1], row[bus, 2], row[bus, 3] = scale * d, -scale * b, -scale * c, scale * a
        for slot in range(starts[bus], stops[bus]):
            for entry in range(4):
                factors[slot, entry] = row[columns[slot], entry]


Block = tuple[float, float, float, float]


@kernel
def _block(blocks: Floats, place: int) -> Block:
    return blocks[place, 0], blocks[place, 1], blocks[place, 2], blocks[place, 3]


@kernel
def _product(left: Block, right: Block) -> Block:
    (a, b, c, d), (e, f, g, h) = left, right
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


@kernel
def solve(pattern: Pattern, factors: Floats, sides: Floats) -> None:
    """In place, for a pair of numbers at each bus."""
    order, starts, diagonals, stops, columns, _ = pattern
    for bus in order:
        x, y = sides[bus, 0], sides[bus, 1]
        for slot in range(starts[bus], diagonals[bus]):
            (a, b, c, d), u, v = _block(factors, slot), sides[columns[slot], 0], sides[columns[slot], 1]
            x, y = x - (a * u + b * v), y - (c * u + d * v)
        sides[bus, 0], sides[bus, 1] = x, y
    for bus in order[::-1]:
        x, y = sides[bus, 0], sides[bus, 1]
        for slot in range(diagonals[bus] + np.uint32(1), stops[bus]):
            (a, b, c, d), u, v = _block(factors, slot), sides[columns[slot], 0], sides[columns[slot], 1]
            x, y = x - (a * u + b * v), y - (c * u + d * v)
        a, b, c, d = _block(factors, diagonals[bus])
        sides[bus, 0], sides[bus, 1] = a * x + b * y, c * x + d * y


@kernel
def solve_transposed(pattern: Pattern, factors: Floats, sides: Floats) -> None:
    order, starts, diagonals, stops, columns, _ = pattern
    for bus in order:
        if sides[bus, 0] == 0 and sides[bus, 1] == 0:
            continue
        a, b, c, d = _block(factors, diagonals[bus])
        x, y = a * sides[bus, 0] + c * sides[bus, 1], b * sides[bus, 0] + d * sides[bus, 1]
        sides[bus, 0], sides[bus, 1] = x, y
        for slot in range(diagonals[bus] + np.uint32(1), stops[bus]):
            a, b, c, d = _block(factors, slot)
            sides[columns[slot], 0] -= a * x + c * y
            sides[columns[slot], 1] -= b * x + d * y
    for bus in order[::-1]:
        x, y = sides[bus, 0], sides[bus, 1]
        for slot in range(starts[bus], diagonals[bus]):
            a, b, c, d = _block(factors, slot)
            sides[columns[slot], 0] -= a * x + c * y
            sides[columns[slot], 1] -= b * x + d * y
