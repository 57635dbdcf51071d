"""Sparse LU in 2×2 blocks, one for each pair of buses. Outages leave the pattern as it is.

L has a unit diagonal, and U has the pivots. Both have one pattern, so a slot holds an entry of a row of U and
its mirror image in a column of L. The blocks of L are stored transposed, so every product is from the left.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from scipy.sparse import coo_array, diags_array, tril
from scipy.sparse.linalg import splu

from ...solvers.arrays import Bools, Floats, Ints
from .kernels import inner, kernel

#: By rows.
Block = tuple[float, float, float, float]


class Pattern(NamedTuple):
    """A bus's rank is its turn to be eliminated. Unsigned indices spare Numba its test for negative ones."""

    order: Ints
    ranks: Ints
    #: By rank: the first slot, and the next rank on the way to the root of the elimination tree.
    starts: Ints
    parents: Ints
    #: By slot: the later bus, and the end of the earlier one's slots.
    later: Ints
    stops: Ints
    #: By rank, the slots in which a bus is the later one.
    mention_starts: Ints
    mentions: Ints
    #: By branch.
    slots: Ints


class Factors(NamedTuple):
    """They hold the matrix itself until `factor` is called."""

    #: By bus. The factors have their inverses.
    pivots: Floats
    #: By slot.
    upper: Floats
    lower: Floats
    #: By bus: a row and a transposed column to work in, which are zero between calls.
    row: Floats
    column: Floats
    #: By rank: what has changed since `restore`.
    changed: Bools


def pattern_of(ends: Ints, count: int) -> Pattern:
    """SuperLU finds an order and its fill, from a matrix of the network's shape in which nothing cancels."""
    joined = coo_array((np.ones(ends.size), (ends.ravel(), ends[::-1].ravel())), (count, count))
    matrix = (diags_array(joined.sum(axis=1) + 1e-3) - joined).tocsc()
    found = splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    filled = tril(found.L, -1, "csc").sorted_indices()
    lengths, heights = np.diff(filled.indptr), [0] * count
    children = np.flatnonzero(lengths)
    for child, parent in zip(
        children.tolist(), filled.indices[filled.indptr[children]].tolist(), strict=True
    ):
        heights[parent] = max(heights[parent], heights[child] + 1)
    # Children may come in any order before their parent. Loops of equal length in a row are predicted well.
    renumbered = np.argsort(np.lexsort(np.array([lengths, heights])))
    ranks, entries = renumbered[found.perm_c], filled.tocoo()
    keys = np.sort(renumbered[entries.col] * count + renumbered[entries.row])
    (earlier, later), order, every = np.divmod(keys, count), np.argsort(ranks), np.arange(count + 1)
    starts, mentions = np.searchsorted(earlier, every), np.argsort(later, kind="stable")
    arrays = (
        order,
        ranks,
        starts,
        np.where(np.diff(starts) > 0, np.append(later, count)[starts[:-1]], count),
        order[later],
        starts[earlier + 1],
        np.searchsorted(later[mentions], every),
        mentions,
        np.searchsorted(keys, ranks[ends].min(axis=0) * count + ranks[ends].max(axis=0)),
    )
    return Pattern(*(array.astype(np.uint32) for array in arrays))


def empty_factors(pattern: Pattern) -> Factors:
    n_buses, n_slots = len(pattern.order), len(pattern.later)
    pivots, upper, lower, row, column = (
        np.zeros((n, 4)) for n in (n_buses, n_slots, n_slots, n_buses, n_buses)
    )
    return Factors(pivots, upper, lower, row, column, np.ones(n_buses, bool))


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


@inner
def _block(blocks: Floats, place: Any) -> Block:
    return blocks[place, 0], blocks[place, 1], blocks[place, 2], blocks[place, 3]


@inner
def _put(blocks: Floats, place: Any, block: Block) -> None:
    blocks[place, 0], blocks[place, 1], blocks[place, 2], blocks[place, 3] = block


@inner
def _taken(blocks: Floats, place: Any) -> Block:
    """Return a block, and leave zeros in its place."""
    block = _block(blocks, place)
    _put(blocks, place, (0.0, 0.0, 0.0, 0.0))
    return block


@inner
def add(blocks: Floats, place: Any, block: Block) -> None:
    for entry in range(4):
        blocks[place, entry] += block[entry]


@inner
def _product(left: Block, right: Block) -> Block:
    (a, b, c, d), (e, f, g, h) = left, right
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


@inner
def transposed(block: Block) -> Block:
    return block[0], block[2], block[1], block[3]


@inner
def _negated(block: Block) -> Block:
    return -block[0], -block[1], -block[2], -block[3]


@inner
def _inverse(block: Block) -> Block:
    a, b, c, d = block
    scale = 1 / (a * d - b * c)
    return scale * d, -scale * b, -scale * c, scale * a


@inner
def factor(pattern: Pattern, factors: Factors) -> None:
    """Replace the matrix by its factors."""
    pivots, upper, lower, row, column, changed = factors
    starts, later, mentions = pattern.starts, pattern.later, pattern.mentions
    for rank, bus in enumerate(pattern.order):
        for place in range(pattern.mention_starts[rank], pattern.mention_starts[rank + 1]):
            own = mentions[place]
            of_L, of_U = transposed(_block(lower, own)), transposed(_block(upper, own))
            _subtract_product(pivots, bus, of_L, upper, own)
            for slot in range(own + np.uint32(1), pattern.stops[own]):
                _subtract_product(row, later[slot], of_L, upper, slot)
                _subtract_product(column, later[slot], of_U, lower, slot)
        inverse = _inverse(_block(pivots, bus))
        _put(pivots, bus, inverse)
        for slot in range(starts[rank], starts[rank + 1]):
            add(upper, slot, _taken(row, later[slot]))
            add(lower, slot, _taken(column, later[slot]))
            _put(lower, slot, _product(transposed(inverse), _block(lower, slot)))
        changed[rank] = True


@inner
def update(pattern: Pattern, factors: Factors, bus: Any, own: Block, neighbour: Any, other: Block) -> None:
    """Add two blocks to a bus's row of the factored matrix: on the diagonal, and at a neighbour.

    This is Bennett's algorithm, which changes only the way from the two buses to the root.
    """
    pivots, upper, lower, row, column, changed = factors
    starts, later = pattern.starts, pattern.later
    # What is left to add to the later rows is `column` times `row`.
    add(column, bus, (1.0, 0.0, 0.0, 1.0))
    add(row, bus, own)
    add(row, neighbour, other)
    rank = min(pattern.ranks[bus], pattern.ranks[neighbour])
    while rank < len(changed):
        here = pattern.order[rank]
        left_transposed, right = _taken(column, here), _taken(row, here)
        left = transposed(left_transposed)
        _put(pivots, here, _inverse(_block(pivots, here)))
        add(pivots, here, _product(left, right))
        _put(pivots, here, _inverse(_block(pivots, here)))
        gain = _product(right, _block(pivots, here))
        into_U, into_L = _negated(left), _negated(transposed(gain))
        for slot in range(starts[rank], starts[rank + 1]):
            there = later[slot]
            _subtract_product(upper, slot, into_U, row, there)
            _subtract_product(column, there, left_transposed, lower, slot)
            _subtract_product(lower, slot, into_L, column, there)
            _subtract_product(row, there, gain, upper, slot)
        changed[rank], rank = True, pattern.parents[rank]


@inner
def restore(pattern: Pattern, factors: Factors, original: Factors) -> None:
    """Make the factors those of the original again."""
    for rank, bus in enumerate(pattern.order):
        if factors.changed[rank]:
            factors.changed[rank] = False
            _put(factors.pivots, bus, _block(original.pivots, bus))
            for slot in range(pattern.starts[rank], pattern.starts[rank + 1]):
                _put(factors.upper, slot, _block(original.upper, slot))
                _put(factors.lower, slot, _block(original.lower, slot))


@inner
def _carry(blocks: Floats, later: Ints, first: Any, stop: Any, x: float, y: float, sides: Floats) -> None:
    """Take what one bus's pair of numbers gives from the later buses."""
    for slot in range(first, stop):
        a, b, c, d = _block(blocks, slot)
        sides[later[slot], 0] -= a * x + c * y
        sides[later[slot], 1] -= b * x + d * y


@inner
def solve(pattern: Pattern, factors: Factors, sides: Floats, is_transposed: Any, negligible: float) -> None:
    """Solve in place, for a pair of numbers at each bus. A negligible pair counts as zero."""
    order, starts, later, pivots = pattern.order, pattern.starts, pattern.later, factors.pivots
    forward, backward = (factors.upper, factors.lower) if is_transposed else (factors.lower, factors.upper)
    for rank, bus in enumerate(order):
        x, y = sides[bus, 0], sides[bus, 1]
        if abs(x) + abs(y) <= negligible:
            sides[bus, 0] = sides[bus, 1] = 0.0
            continue
        if is_transposed:
            a, b, c, d = _block(pivots, bus)
            sides[bus, 0], sides[bus, 1] = x, y = a * x + c * y, b * x + d * y
        _carry(forward, later, starts[rank], starts[rank + 1], x, y, sides)
    for rank in range(len(order) - 1, -1, -1):
        bus = order[rank]
        # Four sums do not wait for each other.
        x, y, rest_x, rest_y = sides[bus, 0], sides[bus, 1], 0.0, 0.0
        for slot in range(starts[rank], starts[rank + 1]):
            (a, b, c, d), u, v = _block(backward, slot), sides[later[slot], 0], sides[later[slot], 1]
            x, y, rest_x, rest_y = x - a * u, y - c * u, rest_x - b * v, rest_y - d * v
        x, y = x + rest_x, y + rest_y
        if not is_transposed:
            a, b, c, d = _block(pivots, bus)
            x, y = a * x + b * y, c * x + d * y
        sides[bus, 0], sides[bus, 1] = x, y


@kernel
def transfer_angles(pattern: Pattern, factors: Factors, ends: Ints, angles: Floats) -> None:
    """For each branch, find the angle across it that a unit of P makes which is sent between its ends.

    Both halves of such a solve stay on the way from the branch to the root.
    """
    pivots, upper, lower, row, column, changed = factors
    starts, later = pattern.starts, pattern.later
    for branch in range(len(angles)):
        one, other = ends[0, branch], ends[1, branch]
        row[one, 0], column[one, 0], row[other, 0], column[other, 0] = 1.0, 1.0, -1.0, -1.0
        rank, angles[branch] = min(pattern.ranks[one], pattern.ranks[other]), 0.0
        while rank < len(changed):
            bus = pattern.order[rank]
            (x, y, _, _), (u, v, _, _) = _taken(column, bus), _taken(row, bus)
            a, b, c, d = _block(pivots, bus)
            u, v = a * u + c * v, b * u + d * v
            angles[branch] += u * x + v * y
            _carry(lower, later, starts[rank], starts[rank + 1], x, y, column)
            _carry(upper, later, starts[rank], starts[rank + 1], u, v, row)
            rank = pattern.parents[rank]
