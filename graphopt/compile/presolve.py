"""Merges equal variables, freezes fixed ones, and decides which are shared between blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ..solvers.arrays import Bools, Floats, Ints, equal_columns, others, positions
from ..solvers.comm import Communicator
from .blocking import BORDER, Cut, Family
from .classes import Classes
from .conflicts import crossed_bounds, crossed_classes, lift_constant_rows
from .grouping import grouped
from .nodes import Nodes
from .template import Group

# A hub with no more private variables than this goes into the border whole.
_SMALL_HUB = 100


class Presolve:
    def __init__(self, nodes: Nodes, groups: Sequence[Group], comm: Communicator) -> None:
        source, table = nodes.source, nodes.source.table
        self._groups = groups
        self.classes = classes = Classes(nodes, groups, comm)
        #: Why no point can be feasible, as far as this rank sees.
        self.conflicts = [
            *(conflict for group in groups for conflict in crossed_bounds(group.source)),
            *crossed_bounds(source),
            *crossed_classes(classes, source),
        ]

        terms = [
            item.take(np.flatnonzero(~np.isin(item.rows[0], classes.aliases.rows))) for item in table.terms
        ]
        terms = [item for item in terms if item.rows.size]
        used, linked = np.zeros((2, table.n_variables + len(table.shared)), bool)
        for item in terms:
            used[item.leaves] = True
            linked[item.leaves[:, item.rows[0] >= nodes.first_link]] = True
        used, linked = used[: table.n_variables], linked[: table.n_variables]

        # A variable that nothing uses stays at its start.
        self.is_free = free = (classes.lower < classes.upper) & classes.any_member(
            used | classes.in_scenarios
        )
        self._free = np.flatnonzero(free)
        #: The value of each class that is not free.
        self.frozen: Floats = np.clip(np.nan_to_num(classes.start), classes.lower, classes.upper)
        #: The rows of the nodes' table that remain constraints.
        self.rows = others(np.append(np.flatnonzero(source.is_objective), classes.aliases.rows), table.n_rows)
        firsts = np.unique(classes.of, return_index=True)[1]
        merged = replace(
            table,
            terms=terms,
            start=classes.start[classes.of, None],
            lower=np.where(free, classes.lower, self.frozen)[classes.of, None],
            upper=classes.upper[classes.of, None],
        )
        columns = positions(self._free, classes.count)[classes.of]
        merged = merged.select(firsts[free], columns, self.rows, positions(self.rows, table.n_rows))
        self.table, conflicts = lift_constant_rows(merged, source, self.rows, np.zeros(1, int))
        self.conflicts += conflicts

        # The border takes what scenarios share, the hub's linked variables, and classes that span blocks.
        pinned = classes.any_member(classes.in_scenarios | (classes.in_hub & linked))
        inside = ~classes.any_member(nodes.node_of != nodes.node_of[firsts][classes.of])
        if (private := free & classes.any_member(classes.in_hub) & inside & ~pinned).sum() <= _SMALL_HUB:
            pinned |= private

        def cut_at(labels: Ints) -> Cut:
            of_variables = labels[nodes.node_of]
            blocks = of_variables[firsts]
            shared = pinned | classes.any_member(of_variables != blocks[classes.of])
            return Cut(self.table, np.where(shared, BORDER, blocks)[free])

        incidence, sizes = _node_graph(nodes, classes.of, (free & ~pinned)[classes.of])
        self._cut = grouped(cut_at, incidence, sizes, int((pinned & free).sum()), comm.size)
        self.variable_blocks, self.row_blocks = self._cut.variable_blocks, self._cut.row_blocks
        #: Each class's place in the border, or -1.
        self.border_places = positions(self._free[self.variable_blocks == BORDER], classes.count)

    def node_families(self) -> list[Family]:
        """Their variables are given as classes, and their rows as rows of the nodes' table."""
        return [
            replace(family, variables=self._free[family.variables], rows=self.rows[family.rows])
            for family in self._cut.families()
        ]

    def scenario_families(self) -> Iterator[tuple[int, Family]]:
        """Each with its group's number. Its variables and rows index that group's flattened matrices."""
        for index, (group, targets) in enumerate(zip(self._groups, self.classes.targets, strict=True)):
            table, classes = group.source.table, self.classes.of[targets]
            places = self.border_places[classes]
            if (places < 0).any():
                table = replace(table, lower=table.lower.copy())
                table.lower[group.linked] = self.frozen[classes, None]
            shared = group.linked[places >= 0]
            border, first, border_columns = np.unique(
                places[places >= 0], return_index=True, return_inverse=True
            )
            unlinked = others(group.linked, table.n_variables)
            rows = np.flatnonzero(~group.source.is_objective)
            fixed = (table.lower >= table.upper)[unlinked]
            for lanes in equal_columns(fixed):
                own = unlinked[~fixed[:, lanes[0]]]
                columns = positions(own, table.n_variables)
                columns[shared] = len(own) + border_columns
                part = table.take(lanes).select(
                    np.append(own, shared[first]), columns, rows, positions(rows, table.n_rows)
                )
                part, conflicts = lift_constant_rows(part, group.source, rows, lanes)
                self.conflicts += conflicts
                variables_at, rows_at = (items[:, None] * table.lanes + lanes for items in (own, rows))
                yield index, Family(part, variables_at, rows_at, border[:, None], np.empty((0, 1), int))


def _node_graph(nodes: Nodes, classes: Ints, movable: Bools) -> tuple[csr_array, Floats]:
    """Nodes by the classes and rows that their movable variables are in, and each node's size."""
    table = nodes.source.table
    movable = np.append(movable, np.zeros(len(table.shared), bool))
    variables, joins = [np.flatnonzero(movable)], [classes[movable[: len(classes)]]]
    for item in table.terms:
        chosen = (
            movable[item.leaves] & (item.rows[0] >= nodes.first_link) & (item.rows[0] < nodes.end_of_links)
        )
        variables.append(item.leaves[chosen])
        joins.append(len(classes) + np.broadcast_to(item.rows[0], chosen.shape)[chosen])
    ends = nodes.node_of[np.concatenate(variables)], np.concatenate(joins)
    incidence = csr_array(
        (np.ones(len(ends[0]), bool), ends), (len(nodes.sizes), len(classes) + table.n_rows)
    )
    return incidence.astype(np.int32), nodes.sizes
