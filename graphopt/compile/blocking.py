"""Cuts the table of nodes and links into a border and families of alike blocks."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..solvers.arrays import Ints, groups
from .shapes import OBJECTIVE, Terms
from .table import Table

#: The block of a variable or row that is in the border.
BORDER = -1


@dataclass(frozen=True, eq=False)
class Family:
    """Alike blocks, a lane each. The table has their own variables and rows first, then the border's."""

    table: Table
    #: Where the own variables and rows came from.
    variables: Ints
    rows: Ints
    #: Places in the border, in one lane if all the blocks agree.
    border_variables: Ints
    border_rows: Ints


def separate(table: Table, blocks: Ints) -> tuple[Ints, Ints]:
    """Move variables to the border until no term joins two blocks. Returns the variables' and rows' blocks.

    A row that sums over several blocks stays whole, with its multiplier in the border.
    """
    of_leaves = np.append(blocks, np.full(len(table.shared), BORDER))
    for item in table.terms:
        touched = of_leaves[item.leaves]
        of_leaves[item.leaves[touched < touched.max(axis=0)]] = BORDER
    first, last = np.full(table.n_rows + 1, np.iinfo(int).max), np.full(table.n_rows + 1, BORDER)
    for item in table.terms:
        block = of_leaves[item.leaves].max(axis=0)
        rows = item.rows[:, block != BORDER]
        owners = np.broadcast_to(block[block != BORDER], rows.shape)
        np.minimum.at(first, rows, owners)
        np.maximum.at(last, rows, owners)
    return of_leaves[: table.n_variables], np.where(first == last, last, BORDER)[:-1]


class _Numbering:
    """Numbers the items that each block uses: by kind, then in their original order."""

    def __init__(self, uses: list[tuple[Ints, Ints]], kinds: Ints, n_kinds: int, n_blocks: int) -> None:
        size = max(1, len(kinds))

        def key(blocks: Ints, items: Ints) -> Ints:
            return (blocks * n_kinds + kinds[items]) * size + items

        keys = [np.where(items == OBJECTIVE, -1, key(blocks, np.maximum(items, 0))) for blocks, items in uses]
        distinct = np.unique(np.concatenate([[-1], *keys], axis=None))[1:]
        self._items: Ints = distinct % size
        self.counts = np.bincount(distinct // size, minlength=n_blocks * n_kinds).reshape(n_blocks, n_kinds)
        self._starts = (np.cumsum(self.counts) - self.counts.ravel()).reshape(n_blocks, n_kinds)
        self.local = [
            np.where(found < 0, OBJECTIVE, np.searchsorted(distinct, found) - self._starts[blocks, 0])
            for found, (blocks, _) in zip(keys, uses, strict=True)
        ]

    def items(self, blocks: Ints, kind: int) -> Ints:
        """(items, blocks), for blocks that have equally many."""
        places: Ints = self._starts[blocks, kind] + np.arange(self.counts[blocks[0], kind])[:, None]
        return self._items[places]


def families(table: Table, variable_blocks: Ints, row_blocks: Ints) -> list[Family]:
    of_leaves = np.append(variable_blocks, np.full(len(table.shared), BORDER))
    of_rows = np.append(row_blocks, BORDER)
    # Terms that touch only the border make a last block.
    last = int(variable_blocks.max(initial=BORDER)) + 1
    owners = []
    for item in table.terms:
        block = np.maximum(of_leaves[item.leaves].max(axis=0), of_rows[item.rows].max(axis=0))
        owners.append(np.where(block == BORDER, last, block))
    leaf_kinds = np.append(variable_blocks == BORDER, np.full(len(table.shared), 2))
    pairs = list(zip(owners, table.terms, strict=True))
    leaves = _Numbering([(blocks, item.leaves) for blocks, item in pairs], leaf_kinds, 3, last + 1)
    rows = _Numbering(
        [(blocks, item.rows) for blocks, item in pairs], (of_rows == BORDER).astype(int), 2, last + 1
    )

    terms_of: dict[int, list[tuple[int, Ints, Ints]]] = defaultdict(list)
    for index, blocks in enumerate(owners):
        for block, instances in groups(blocks):
            terms_of[block].append(
                (index, leaves.local[index][:, instances], rows.local[index][:, instances])
            )
    alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for block, terms in sorted(terms_of.items()):
        structure = [(index, inputs.tobytes(), outputs.tobytes()) for index, inputs, outputs in terms]
        alike[leaves.counts[block].tobytes(), rows.counts[block].tobytes(), *structure].append(block)

    def in_border(items: Ints, border: Ints) -> Ints:
        places: Ints = np.searchsorted(border, items)
        return places[:, :1] if (places == places[:, :1]).all() else places

    border, border_rows = np.flatnonzero(variable_blocks == BORDER), np.flatnonzero(row_blocks == BORDER)
    found = []
    for members in map(np.array, alike.values()):
        own, shared, constants = (leaves.items(members, kind) for kind in range(3))
        own_rows, shared_rows = (rows.items(members, kind) for kind in range(2))
        columns, all_rows = np.vstack([own, shared]), np.vstack([own_rows, shared_rows])
        part = Table(
            [
                Terms(table.terms[index].shape, inputs, outputs)
                for index, inputs, outputs in terms_of[members[0]]
            ],
            table.start[columns, 0],
            table.lower[columns, 0],
            table.upper[columns, 0],
            table.row_lower[all_rows, 0],
            table.row_upper[all_rows, 0],
            table.shared[constants - table.n_variables],
            np.empty(0),
        )
        found.append(
            Family(
                part.compact(), own, own_rows, in_border(shared, border), in_border(shared_rows, border_rows)
            )
        )
    return found
