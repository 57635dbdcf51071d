"""Merges equal variables, freezes fixed ones, and decides which are shared between blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ...solvers.arrays import Bools, Floats, Ints, equal_columns, others, positions
from ..reading.model_arrays import Cutout, ModelArrays
from ..reading.nodes import Nodes
from ..reading.template import Group
from .blocking import BORDER, BlockPartition, Family
from .grouping import grouped
from .merged_variables import MergedBounds, MergedVariables

# A hub with no more private variables than this goes into the border whole.
_SMALL_HUB = 100


class Fixings(NamedTuple):
    """All that the data decides about the blocks."""

    #: By class. One that nothing uses stays at its start.
    free: Bools
    #: For each group, by variable and lane.
    fixed: list[Bools]

    @classmethod
    def of(cls, classes: MergedVariables, limits: MergedBounds, groups: Sequence[Group]) -> Fixings:
        fixed = [group.source.table.lower >= group.source.table.upper for group in groups]
        return cls((limits.lower < limits.upper) & classes.is_used, fixed)

    def equal(self, other: Fixings) -> bool:
        return all(map(np.array_equal, [self.free, *self.fixed], [other.free, *other.fixed], strict=True))


class Presolve:
    def __init__(self, nodes: Nodes, classes: MergedVariables, fixings: Fixings, n_ranks: int) -> None:
        form, free, firsts = nodes.source.table.form, fixings.free, classes.firsts
        self.classes, self.fixings, self._free = classes, fixings, np.flatnonzero(free)
        #: The rows of the nodes' table that remain constraints.
        self.rows = others(
            np.append(np.flatnonzero(nodes.source.is_objective), classes.aliases.rows), form.n_rows
        )
        self._merger = Cutout(
            replace(form, terms=classes.terms),
            firsts[free],
            positions(self._free, classes.count)[classes.of],
            self.rows,
            positions(self.rows, form.n_rows),
        )

        # The border takes what scenarios share, the hub's linked variables, and classes that span blocks.
        pinned = classes.any_member(classes.in_scenarios | (classes.in_hub & classes.in_links))
        inside = ~classes.any_member(nodes.node_of != nodes.node_of[firsts][classes.of])
        if (private := free & classes.any_member(classes.in_hub) & inside & ~pinned).sum() <= _SMALL_HUB:
            pinned |= private

        def cut_at(labels: Ints) -> BlockPartition:
            of_variables = labels[nodes.node_of]
            blocks = of_variables[firsts]
            shared = pinned | classes.any_member(of_variables != blocks[classes.of])
            return BlockPartition(self._merger.form, np.where(shared, BORDER, blocks)[free])

        incidence, sizes = _node_graph(nodes, classes.of, (free & ~pinned)[classes.of])
        cut = grouped(
            cut_at, incidence, sizes, int((pinned & free).sum()), bool(classes.in_hub.any()), n_ranks
        )
        #: Among the variables and rows of the `merged` table.
        self.border_variables = np.flatnonzero(cut.variable_blocks == BORDER)
        self.border_rows = np.flatnonzero(cut.row_blocks == BORDER)
        #: Each class's place in the border, or -1.
        self.border_places = positions(self._free[self.border_variables], classes.count)
        #: Their variables are given as classes, and their rows as rows of the nodes' table.
        self.node_families = [
            replace(family, variables=self._free[family.variables], rows=self.rows[family.rows])
            for family in cut.families()
        ]

    def merged(self, table: ModelArrays, limits: MergedBounds) -> ModelArrays:
        """The nodes' table with a variable for each free class."""
        start, lower, upper = (
            values[self.classes.of, None]
            for values in (
                limits.start,
                np.where(self.fixings.free, limits.lower, limits.frozen),
                limits.upper,
            )
        )
        return self._merger.of(replace(table, start=start, lower=lower, upper=upper))

    def tied(self, index: int, group: Group, limits: MergedBounds) -> ModelArrays:
        """A group's table, with the values of the frozen classes that it is linked to."""
        table, classes = group.source.table, self.classes.of[self.classes.targets[index]]
        if (self.border_places[classes] < 0).any():
            table = replace(table, lower=table.lower.copy())
            table.lower[group.linked] = limits.frozen[classes, None]
        return table

    def scenario_families(self, groups: Sequence[Group]) -> Iterator[tuple[int, Ints, Family]]:
        """Each with its group's number and its lanes. Its variables and rows index flattened matrices."""
        for index, (group, targets) in enumerate(zip(groups, self.classes.targets, strict=True)):
            form, n_lanes = group.source.table.form, len(group.scenarios)
            places = self.border_places[self.classes.of[targets]]
            shared = group.linked[places >= 0]
            border, first, border_columns = np.unique(
                places[places >= 0], return_index=True, return_inverse=True
            )
            unlinked = others(group.linked, form.n_variables)
            rows = np.flatnonzero(~group.source.is_objective)
            fixed = self.fixings.fixed[index][unlinked]
            for lanes in equal_columns(fixed):
                own = unlinked[~fixed[:, lanes[0]]]
                columns = positions(own, form.n_variables)
                columns[shared] = len(own) + border_columns
                cutout = Cutout(
                    form, np.append(own, shared[first]), columns, rows, positions(rows, form.n_rows)
                )
                numbers = cutout.of if len(lanes) == n_lanes else partial(_in_lanes, cutout, lanes)
                variables_at, rows_at = (items[:, None] * n_lanes + lanes for items in (own, rows))
                family = Family(
                    cutout.form, numbers, variables_at, rows_at, border[:, None], np.empty((0, 1), int)
                )
                yield index, lanes, family


def _in_lanes(cutout: Cutout, lanes: Ints, table: ModelArrays) -> ModelArrays:
    return cutout.of(table.take(lanes))


def _node_graph(nodes: Nodes, classes: Ints, movable: Bools) -> tuple[csr_array, Floats]:
    """Nodes by the classes and rows that their movable variables are in, and each node's size."""
    form = nodes.source.table.form
    movable = np.append(movable, np.zeros(form.n_constants, bool))
    variables, joins = [np.flatnonzero(movable)], [classes[movable[: len(classes)]]]
    for item in form.terms:
        chosen = (
            movable[item.leaves] & (item.rows[0] >= nodes.first_link) & (item.rows[0] < nodes.end_of_links)
        )
        variables.append(item.leaves[chosen])
        joins.append(len(classes) + np.broadcast_to(item.rows[0], chosen.shape)[chosen])
    ends = nodes.node_of[np.concatenate(variables)], np.concatenate(joins)
    incidence = csr_array((np.ones(len(ends[0]), bool), ends), (len(nodes.sizes), len(classes) + form.n_rows))
    return incidence.astype(np.int32), nodes.sizes
