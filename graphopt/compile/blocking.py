"""Cuts the table of nodes and links into a border and families of alike blocks."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..solvers.arrays import Ints, distinct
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


def _separate(table: Table, blocks: Ints) -> tuple[Ints, Ints]:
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
        used = distinct([-1], *keys)[1:]
        self._items: Ints = used % size
        self.counts = np.bincount(used // size, minlength=n_blocks * n_kinds).reshape(n_blocks, n_kinds)
        self._starts = (np.cumsum(self.counts) - self.counts.ravel()).reshape(n_blocks, n_kinds)
        self.local = [
            np.where(found < 0, OBJECTIVE, np.searchsorted(used, found) - self._starts[blocks, 0])
            for found, (blocks, _) in zip(keys, uses, strict=True)
        ]

    def items(self, blocks: Ints, kind: int) -> Ints:
        """(items, blocks), for blocks that have equally many."""
        places: Ints = self._starts[blocks, kind] + np.arange(self.counts[blocks[0], kind])[:, None]
        return self._items[places]


class Cut:
    """A table, given a block for each variable."""

    def __init__(self, table: Table, blocks: Ints) -> None:
        self._table = table
        self.variable_blocks, self.row_blocks = _separate(table, blocks)
        self.border_size = int((self.variable_blocks == BORDER).sum() + (self.row_blocks == BORDER).sum())

    @cached_property
    def _numbered(self) -> tuple[list[Ints], _Numbering, _Numbering]:
        """The block of each instance of each shape, and the leaves and rows as the blocks number them."""
        table = self._table
        of_leaves = np.append(self.variable_blocks, np.full(len(table.shared), BORDER))
        of_rows = np.append(self.row_blocks, BORDER)
        # Terms that touch only the border make a last block.
        last = int(self.variable_blocks.max(initial=BORDER)) + 1
        owners = []
        for item in table.terms:
            block = np.maximum(of_leaves[item.leaves].max(axis=0), of_rows[item.rows].max(axis=0))
            owners.append(np.where(block == BORDER, last, block))
        leaf_kinds = np.append(self.variable_blocks == BORDER, np.full(len(table.shared), 2))
        pairs = list(zip(owners, table.terms, strict=True))
        leaves = _Numbering([(blocks, item.leaves) for blocks, item in pairs], leaf_kinds, 3, last + 1)
        row_kinds = (of_rows == BORDER).astype(int)
        return (
            owners,
            leaves,
            _Numbering([(blocks, item.rows) for blocks, item in pairs], row_kinds, 2, last + 1),
        )

    @cached_property
    def alike(self) -> list[Ints]:
        """The blocks, in sets of equal structure."""
        owners, leaves, rows = self._numbered
        # Each shape in turn refines the blocks' labels.
        labels: dict[int, int] = {}
        known: dict[tuple[int, int, bytes], int] = {}
        for index, blocks in enumerate(owners):
            order = np.argsort(blocks, kind="stable")
            records = np.vstack([leaves.local[index], rows.local[index]]).T[order]
            present, starts = np.unique(blocks[order], return_index=True)
            text, ends = records.tobytes(), (np.append(starts, len(order)) * records[0].nbytes).tolist()
            for block, start, end in zip(present.tolist(), ends, ends[1:], strict=False):
                labels[block] = known.setdefault((labels.get(block, -1), index, text[start:end]), len(known))
        counts = np.hstack([leaves.counts, rows.counts]).tolist()
        members = defaultdict(list)
        for block in sorted(labels):
            members[labels[block], *counts[block]].append(block)
        return [np.array(blocks) for blocks in members.values()]

    def families(self) -> list[Family]:
        table, (owners, leaves, rows) = self._table, self._numbered

        def in_border(items: Ints, blocks: Ints) -> Ints:
            places: Ints = np.searchsorted(np.flatnonzero(blocks == BORDER), items)
            return places[:, :1] if (places == places[:, :1]).all() else places

        found = []
        for members in self.alike:
            own, shared, constants = (leaves.items(members, kind) for kind in range(3))
            own_rows, shared_rows = (rows.items(members, kind) for kind in range(2))
            columns, all_rows = np.vstack([own, shared]), np.vstack([own_rows, shared_rows])
            part = Table(
                [
                    Terms(
                        table.terms[index].shape, leaves.local[index][:, first], rows.local[index][:, first]
                    )
                    for index, blocks in enumerate(owners)
                    if len(first := np.flatnonzero(blocks == members[0]))
                ],
                table.start[columns, 0],
                table.lower[columns, 0],
                table.upper[columns, 0],
                table.row_lower[all_rows, 0],
                table.row_upper[all_rows, 0],
                table.shared[constants - table.n_variables],
                np.empty(0),
            )
            borders = in_border(shared, self.variable_blocks), in_border(shared_rows, self.row_blocks)
            found.append(Family(part.compact(), own, own_rows, *borders))
        return found
