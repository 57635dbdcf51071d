"""Cuts the arrays of nodes and links into a border and families of alike blocks."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ...solvers.arrays import Floats, Ints, distinct
from ..expressions.shapes import OBJECTIVE, Terms
from ..reading.model_arrays import ModelArrays, ModelStructure

#: The block of a variable or row that is in the border.
BORDER = -1


@dataclass(frozen=True, eq=False)
class Family:
    """Alike blocks, a lane each. The structure has their own variables and rows first, then the border's."""

    structure: ModelStructure
    #: Picks their numbers from the arrays that they came from.
    numbers: Callable[[ModelArrays], ModelArrays]
    #: Where the own variables and rows came from.
    variables: Ints
    rows: Ints
    #: Places in the border, in one lane if all the blocks agree.
    border_variables: Ints
    border_rows: Ints

    @property
    def lanes(self) -> int:
        return int(self.variables.shape[1])


def _separate(structure: ModelStructure, blocks: Ints) -> tuple[Ints, Ints]:
    """Move variables to the border until no term joins two blocks. Returns the variables' and rows' blocks.

    A row that sums over several blocks stays whole, with its multiplier in the border.
    """
    of_leaves = np.append(blocks, np.full(structure.n_constants, BORDER))
    for item in structure.terms:
        touched = of_leaves[item.leaves]
        of_leaves[item.leaves[touched < touched.max(axis=0)]] = BORDER
    first, last = np.full(structure.n_rows + 1, np.iinfo(int).max), np.full(structure.n_rows + 1, BORDER)
    for item in structure.terms:
        block = of_leaves[item.leaves].max(axis=0)
        rows = item.rows[:, block != BORDER]
        owners = np.broadcast_to(block[block != BORDER], rows.shape)
        np.minimum.at(first, rows, owners)
        np.maximum.at(last, rows, owners)
    return of_leaves[: structure.n_variables], np.where(first == last, last, BORDER)[:-1]


class _Numbering:
    """Numbers the items that each block uses: by kind, then in their original order."""

    def __init__(self, uses: list[tuple[Ints, Ints]], kinds: Ints, n_kinds: int, n_blocks: int) -> None:
        size = max(1, len(kinds))
        # Most items belong to one block, and a table then spares sorting and searching for all their uses.
        # Its last place is that of `OBJECTIVE`.
        block_of = np.full(len(kinds) + 1, -1)
        for blocks, items in uses:
            block_of[items] = blocks
        block_of[OBJECTIVE] = -1
        elsewhere = [((block_of[items] != blocks) & (items != OBJECTIVE)).nonzero() for blocks, items in uses]

        def key(blocks: Ints, items: Ints) -> Ints:
            return (blocks * n_kinds + kinds[items]) * size + items

        present = np.flatnonzero(block_of >= 0)
        first_keys = key(block_of[present], present)
        other_keys = [
            key(blocks[at[1]], items[at]) for (blocks, items), at in zip(uses, elsewhere, strict=True)
        ]
        used = distinct(first_keys, *other_keys)
        self._items: Ints = used % size
        self.counts = np.bincount(used // size, minlength=n_blocks * n_kinds).reshape(n_blocks, n_kinds)
        self._starts = (np.cumsum(self.counts) - self.counts.ravel()).reshape(n_blocks, n_kinds)
        numbers = np.full(len(block_of), OBJECTIVE)
        numbers[present] = used.searchsorted(first_keys) - self._starts[block_of[present], 0]
        self.local = [numbers[items] for _, items in uses]
        for local, (blocks, _), at, keys in zip(self.local, uses, elsewhere, other_keys, strict=True):
            local[at] = used.searchsorted(keys) - self._starts[blocks[at[1]], 0]

    def items(self, blocks: Ints, kind: int) -> Ints:
        """(items, blocks), for blocks that have equally many."""
        places: Ints = self._starts[blocks, kind] + np.arange(self.counts[blocks[0], kind])[:, None]
        return self._items[places]


class BlockPartition:
    """A structure, given a block for each variable."""

    def __init__(self, structure: ModelStructure, blocks: Ints) -> None:
        self._structure = structure
        self.variable_blocks, self.row_blocks = _separate(structure, blocks)
        self.border_size = int((self.variable_blocks == BORDER).sum() + (self.row_blocks == BORDER).sum())

    @cached_property
    def _numbered(self) -> tuple[list[Ints], _Numbering, _Numbering]:
        """The block of each instance of each shape, and the leaves and rows as the blocks number them."""
        structure = self._structure
        of_leaves = np.append(self.variable_blocks, np.full(structure.n_constants, BORDER))
        of_rows = np.append(self.row_blocks, BORDER)
        # Terms that touch only the border make a last block.
        last = int(self.variable_blocks.max(initial=BORDER)) + 1
        owners = []
        for item in structure.terms:
            block = np.maximum(of_leaves[item.leaves].max(axis=0), of_rows[item.rows].max(axis=0))
            owners.append(np.where(block == BORDER, last, block))
        leaf_kinds = np.append(
            self.variable_blocks == BORDER, np.repeat([2, 3], [structure.n_data, len(structure.literals)])
        )
        pairs = list(zip(owners, structure.terms, strict=True))
        leaves = _Numbering([(blocks, item.leaves) for blocks, item in pairs], leaf_kinds, 4, last + 1)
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
        blocks = self.variable_blocks
        if len(blocks) and not self.border_size and (blocks == blocks[0]).all():
            # One block holds everything, so nothing needs another number.
            variables, constraints = (np.arange(len(items))[:, None] for items in (blocks, self.row_blocks))
            return [
                Family(
                    self._structure, lambda arrays: arrays, variables, constraints, *np.empty((2, 0, 1), int)
                )
            ]
        structure, (owners, leaves, rows) = self._structure, self._numbered

        def in_border(items: Ints, blocks: Ints) -> Ints:
            places: Ints = np.searchsorted(np.flatnonzero(blocks == BORDER), items)
            return places[:, :1] if (places == places[:, :1]).all() else places

        found = []
        for members in self.alike:
            own, shared, data, literals = (leaves.items(members, kind) for kind in range(4))
            own_rows, shared_rows = (rows.items(members, kind) for kind in range(2))
            columns, all_rows = np.vstack([own, shared]), np.vstack([own_rows, shared_rows])
            terms = [
                Terms(
                    structure.terms[index].shape, leaves.local[index][:, first], rows.local[index][:, first]
                )
                for index, blocks in enumerate(owners)
                if len(first := np.flatnonzero(blocks == members[0]))
            ]
            part, differing = ModelStructure(
                terms, len(columns), len(data), len(all_rows), np.empty(0)
            ).with_lanes(structure.literals[literals - structure.n_variables - structure.n_data])
            numbers = partial(_picked, part, columns, all_rows, data - structure.n_variables, differing)
            borders = in_border(shared, self.variable_blocks), in_border(shared_rows, self.row_blocks)
            found.append(Family(part, numbers, own, own_rows, *borders))
        return found


def _picked(
    structure: ModelStructure, columns: Ints, rows: Ints, data: Ints, literals: Floats, arrays: ModelArrays
) -> ModelArrays:
    return ModelArrays(
        structure,
        arrays.initial_values[columns, 0],
        arrays.lower[columns, 0],
        arrays.upper[columns, 0],
        arrays.row_lower[rows, 0],
        arrays.row_upper[rows, 0],
        np.concatenate([arrays.data[data, 0], literals]),
    )
