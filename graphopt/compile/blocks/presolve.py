"""Merges equal variables, freezes fixed ones, and decides which are shared between blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from ...solvers.arrays import Bools, Floats, Ints, equal_columns, others, positions
from ..reading.model_arrays import Cutout, ModelArrays
from ..reading.nodes import Nodes
from ..reading.template import Group
from .blocking import BORDER, BlockPartition, Family
from .grouping import grouped, is_one_block
from .merged_variables import MergedBounds, MergedVariables

# A hub with no more private variables than this goes into the border whole.
_SMALL_HUB = 100


class Fixings(NamedTuple):
    """All that the data decides about the blocks."""

    #: By class. One that nothing uses stays at its initial value.
    free: Bools
    #: For each group, by variable and lane.
    fixed: list[Bools]

    @classmethod
    def of(
        cls, merged_variables: MergedVariables, merged_bounds: MergedBounds, groups: Sequence[Group]
    ) -> Fixings:
        fixed = [group.source.arrays.lower >= group.source.arrays.upper for group in groups]
        return cls((merged_bounds.lower < merged_bounds.upper) & merged_variables.is_used, fixed)

    def equal(self, other: Fixings) -> bool:
        return all(map(np.array_equal, [self.free, *self.fixed], [other.free, *other.fixed], strict=True))


class Presolve:
    """Presolve merges and freezes variables, and then divides the rest between the blocks and the border."""

    def __init__(
        self, nodes: Nodes, merged_variables: MergedVariables, fixings: Fixings, n_ranks: int
    ) -> None:
        structure, free, firsts = nodes.source.arrays.structure, fixings.free, merged_variables.firsts
        self.merged_variables, self.fixings, self._free = merged_variables, fixings, np.flatnonzero(free)
        #: The rows of the nodes' arrays that remain constraints.
        self.rows = others(
            np.append(np.flatnonzero(nodes.source.is_objective), merged_variables.aliases.rows),
            structure.n_rows,
        )
        self._merger = Cutout(
            replace(structure, terms=merged_variables.terms),
            firsts[free],
            positions(self._free, merged_variables.count)[merged_variables.of],
            self.rows,
            positions(self.rows, structure.n_rows),
        )

        # The border takes what scenarios share, the hub's linked variables, and classes that span blocks.
        pinned = merged_variables.any_member(
            merged_variables.in_scenarios | (merged_variables.in_hub & merged_variables.in_links)
        )
        inside = ~merged_variables.any_member(nodes.node_of != nodes.node_of[firsts][merged_variables.of])
        if (
            private := free & merged_variables.any_member(merged_variables.in_hub) & inside & ~pinned
        ).sum() <= _SMALL_HUB:
            pinned |= private

        def cut_at(labels: Ints) -> BlockPartition:
            of_variables = labels[nodes.node_of]
            blocks = of_variables[firsts]
            shared = pinned | merged_variables.any_member(of_variables != blocks[merged_variables.of])
            return BlockPartition(self._merger.structure, np.where(shared, BORDER, blocks)[free])

        has_hub = bool(merged_variables.in_hub.any())
        if is_one_block(nodes.sizes, has_hub, n_ranks):
            cut = cut_at(np.zeros(len(nodes.sizes), int))
        else:
            incidence, sizes = _node_graph(nodes, merged_variables.of, (free & ~pinned)[merged_variables.of])
            cut = grouped(cut_at, incidence, sizes, int((pinned & free).sum()), has_hub, n_ranks)
        #: Among the variables and rows of the `merged` arrays.
        self.border_variables = np.flatnonzero(cut.variable_blocks == BORDER)
        self.border_rows = np.flatnonzero(cut.row_blocks == BORDER)
        #: The place in the border of each of the nodes' rows, or -1.
        self.row_places = positions(self.rows[self.border_rows], structure.n_rows)
        #: Each class's place in the border, or -1.
        self.border_places = positions(self._free[self.border_variables], merged_variables.count)
        #: Their variables are given as classes, and their rows as rows of the nodes' arrays.
        self.node_families = [
            replace(family, variables=self._free[family.variables], rows=self.rows[family.rows])
            for family in cut.families()
        ]

    def merged(self, arrays: ModelArrays, merged_bounds: MergedBounds) -> ModelArrays:
        """The nodes' arrays with a variable for each free class."""
        initial_values, lower, upper = (
            values[self.merged_variables.of, None]
            for values in (
                merged_bounds.initial_values,
                np.where(self.fixings.free, merged_bounds.lower, merged_bounds.frozen),
                merged_bounds.upper,
            )
        )
        return self._merger.of(replace(arrays, initial_values=initial_values, lower=lower, upper=upper))

    def tied(self, index: int, group: Group, merged_bounds: MergedBounds) -> ModelArrays:
        """A group's arrays, with the values of the frozen classes that it is linked to."""
        arrays, class_of = group.source.arrays, self.merged_variables.of[self.merged_variables.targets[index]]
        if (self.border_places[class_of] < 0).any():
            arrays = replace(arrays, lower=arrays.lower.copy())
            arrays.lower[group.linked] = merged_bounds.frozen[class_of]
        return arrays

    def scenario_families(self, groups: Sequence[Group]) -> Iterator[tuple[int, Ints, Family]]:
        """Each with its group's number and its lanes. Its variables and rows index flattened matrices."""
        for index, (group, targets) in enumerate(zip(groups, self.merged_variables.targets, strict=True)):
            structure, n_lanes = group.source.arrays.structure, len(group.scenarios)
            all_places = self.border_places[self.merged_variables.of[targets]]
            is_frozen = np.broadcast_to(all_places < 0, (len(targets), n_lanes))
            sums = self.row_places[self.merged_variables.sums[index], None]
            unlinked = others(group.linked, structure.n_variables)
            rows = np.flatnonzero(~group.source.is_objective)
            fixed = self.fixings.fixed[index][unlinked]
            for lanes in equal_columns(np.vstack([fixed, is_frozen])):
                is_shared = ~is_frozen[:, lanes[0]]
                shared, places = group.linked[is_shared], all_places[is_shared]
                places = places[:, lanes] if places.shape[1] > 1 else places
                # Copies of one variable share a column. If they do so in one lane, they do in all.
                _, first, border_columns = np.unique(places[:, 0], return_index=True, return_inverse=True)
                own = unlinked[~fixed[:, lanes[0]]]
                columns = positions(own, structure.n_variables)
                columns[shared] = len(own) + border_columns
                cutout = Cutout(
                    structure, np.append(own, shared[first]), columns, rows, positions(rows, structure.n_rows)
                )
                numbers = cutout.of if len(lanes) == n_lanes else partial(_in_lanes, cutout, lanes)
                variables_at, rows_at = (
                    items[:, None] * n_lanes + lanes for items in (own, rows[: len(rows) - len(sums)])
                )
                border = places[first] if len(first) else np.empty((0, 1), int)
                yield index, lanes, Family(cutout.structure, numbers, variables_at, rows_at, border, sums)


def _in_lanes(cutout: Cutout, lanes: Ints, arrays: ModelArrays) -> ModelArrays:
    return cutout.of(arrays.take(lanes))


def _node_graph(nodes: Nodes, class_of: Ints, movable: Bools) -> tuple[scipy.sparse.csr_array, Floats]:
    """Nodes by the classes and rows that their movable variables are in, and each node's size."""
    structure = nodes.source.arrays.structure
    movable = np.append(movable, np.zeros(structure.n_constants, bool))
    variables, joins = [np.flatnonzero(movable)], [class_of[movable[: len(class_of)]]]
    for item in nodes.link_terms:
        chosen = movable[item.leaves] & (item.rows[0] < nodes.end_of_links)
        variables.append(item.leaves[chosen])
        joins.append(len(class_of) + np.broadcast_to(item.rows[0], chosen.shape)[chosen])
    ends = nodes.node_of[np.concatenate(variables)], np.concatenate(joins)
    incidence = scipy.sparse.csr_array(
        (np.ones(len(ends[0]), bool), ends), (len(nodes.sizes), len(class_of) + structure.n_rows)
    )
    return incidence.astype(np.int32), nodes.sizes
