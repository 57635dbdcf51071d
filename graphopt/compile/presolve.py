"""Merges equal variables, freezes fixed ones, and decides which are shared between blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import networkx as nx
import numpy as np

from ..errors import ModelError
from ..solvers.arrays import Bools, Floats, Ints, equal_columns, positions
from ..solvers.comm import Communicator
from ..solvers.nlp import excess
from .aliases import Aliases
from .blocking import BORDER, Family, families, separate
from .nodes import Nodes
from .read import Source
from .table import Table
from .template import Group

_TOLERANCE = 1e-8
# A hub with no more private variables than this goes into the border whole.
_SMALL_HUB = 100


class Presolve:
    """The nodes' variables fall into *classes* of equal ones, which scenarios' linked variables join."""

    def __init__(self, nodes: Nodes, groups: Sequence[Group], comm: Communicator) -> None:
        self.nodes, self.groups = nodes, groups
        table = nodes.source.table
        #: Why no point can be feasible, as far as this rank sees.
        self.conflicts: list[str] = []
        self.aliases = Aliases(table, nodes.first_link)
        classes = self.aliases.classes
        n_classes = int(classes.max(initial=-1)) + 1
        with comm.together():
            self.targets = [_positions_of(group, nodes) for group in groups]

        # Each variable's bounds and start as the scenarios that link to it see them; NaN if none does.
        seen = np.full((3, table.n_variables), np.nan)
        for group, targets in zip(groups, self.targets, strict=True):
            own = group.source.table
            np.fmax.at(seen[0], targets, own.lower[group.linked].max(axis=1))
            np.fmin.at(seen[1], targets, own.upper[group.linked].min(axis=1))
            np.fmax.at(seen[2], targets, np.fmax.reduce(own.start[group.linked], axis=1))
        everywhere = np.array(comm.gather(seen))
        copy_lower, copy_upper = np.fmax.reduce(everywhere[:, 0]), np.fmin.reduce(everywhere[:, 1])
        in_scenarios = ~np.isnan(copy_lower)

        self.lower, self.upper = np.full(n_classes, -np.inf), np.full(n_classes, np.inf)
        np.maximum.at(self.lower, classes, np.fmax(table.lower[:, 0], copy_lower))
        np.minimum.at(self.upper, classes, np.fmin(table.upper[:, 0], copy_upper))
        self._check_bounds(nodes.source)
        for crossed in np.flatnonzero(_crossed(self.lower, self.upper))[:1]:
            members = [nodes.source.variables[member] for member in np.flatnonzero(classes == crossed)[:2]]
            self.conflicts.append(
                f"Links make the {' and the '.join(nodes.source.describe(member, 0) for member in members)} equal to "
                f"variables that must be at least {self.lower[crossed]:g} and at most {self.upper[crossed]:g}"
            )
        self.upper = np.maximum(self.lower, self.upper)

        in_hub = nodes.node_of == _hub(nodes, in_scenarios)
        self.start = np.full(n_classes, np.nan)
        # Later assignments win: the hub's value, or else the first node's, or else a scenario's.
        for values, chosen in (np.fmax.reduce(everywhere[:, 2]), True), (table.start[:, 0], True), (table.start[:, 0], in_hub):
            members = np.flatnonzero(chosen & ~np.isnan(values))
            found, first = np.unique(classes[members], return_index=True)
            self.start[found] = values[members[first]]

        terms = [item.take(np.flatnonzero(~np.isin(item.rows[0], self.aliases.rows))) for item in table.terms]
        terms = [item for item in terms if item.rows.size]
        used, linked = np.zeros((2, table.n_variables + len(table.shared)), bool)
        for item in terms:
            used[item.leaves] = True
            linked[item.leaves[:, item.rows[0] >= nodes.first_link]] = True

        def any_member(flags: Bools) -> Bools:
            return np.bincount(classes, flags[: len(classes)], n_classes) > 0

        # A variable that nothing uses stays at its start.
        free = (self.lower < self.upper) & (any_member(used) | any_member(in_scenarios))
        #: The value of each class that is not free.
        self.frozen = np.clip(np.nan_to_num(self.start), self.lower, self.upper)
        self.is_free, self.free = free, np.flatnonzero(free)
        firsts = np.unique(classes, return_index=True)[1]
        blocks = nodes.node_of[firsts]
        shared = any_member(in_scenarios | (nodes.node_of != blocks[classes]) | (in_hub & linked[: len(classes)]))
        if (private := free & any_member(in_hub) & ~shared).sum() <= _SMALL_HUB:
            shared |= private

        self.rows = np.setdiff1d(np.flatnonzero(~nodes.source.is_objective), self.aliases.rows)
        merged = replace(
            table,
            terms=terms,
            start=self.start[classes, None],
            lower=np.where(free, self.lower, self.frozen)[classes, None],
            upper=self.upper[classes, None],
        ).select(firsts[free], positions(self.free, n_classes)[classes], self.rows, positions(self.rows, table.n_rows))
        self.table = self._without_constant_rows(merged, nodes.source, self.rows, np.zeros(1, int))
        self.variable_blocks, self.row_blocks = separate(self.table, np.where(shared, BORDER, blocks)[free])
        #: Each class's place in the border, or -1.
        self.border_places = positions(self.free[self.variable_blocks == BORDER], n_classes)

    def node_families(self) -> list[Family]:
        """Their variables are given as classes, and their rows as rows of the nodes' table."""
        return [
            replace(family, variables=self.free[family.variables], rows=self.rows[family.rows])
            for family in families(self.table, self.variable_blocks, self.row_blocks)
        ]

    def scenario_families(self, index: int) -> Iterator[Family]:
        """Their variables and rows are given as indices into the group's flattened matrices."""
        group, classes = self.groups[index], self.aliases.classes[self.targets[index]]
        self._check_bounds(group.source)
        table, places = group.source.table, self.border_places[classes]
        if (places < 0).any():
            table = replace(table, lower=table.lower.copy())
            table.lower[group.linked] = self.frozen[classes, None]
        border, first, columns_of_linked = np.unique(places[places >= 0], return_index=True, return_inverse=True)
        unlinked = np.setdiff1d(np.arange(table.n_variables), group.linked)
        rows = np.flatnonzero(~group.source.is_objective)
        fixed = (table.lower >= table.upper)[unlinked]
        for lanes in equal_columns(fixed):
            own = unlinked[~fixed[:, lanes[0]]]
            columns = positions(own, table.n_variables)
            columns[group.linked[places >= 0]] = len(own) + columns_of_linked
            kept = np.append(own, group.linked[places >= 0][first])
            part = table.take(lanes).select(kept, columns, rows, positions(rows, table.n_rows))
            yield Family(
                self._without_constant_rows(part, group.source, rows, lanes),
                own[:, None] * table.lanes + lanes,
                rows[:, None] * table.lanes + lanes,
                border[:, None],
                np.empty((0, 1), int),
            )

    def _check_bounds(self, source: Source) -> None:
        table = source.table
        for items, lower, upper in (source.variables, table.lower, table.upper), (source.rows, table.row_lower, table.row_upper):
            for index, lane in np.argwhere(_crossed(lower, upper))[:1]:
                problem = "is fixed outside its bounds" if getattr(items[index], "fixed", False) else "has crossed bounds"
                self.conflicts.append(
                    f"The {source.describe(items[index], lane)} {problem}: "
                    f"it must be at least {lower[index, lane]:g} and at most {upper[index, lane]:g}"
                )

    def _without_constant_rows(self, table: Table, source: Source, rows: Ints, lanes: Ints) -> Table:
        """Check the rows that have no free variable, and lift their bounds."""
        varies = np.zeros(table.n_rows + 1, bool)
        for item in table.terms:
            varies[item.rows[:, (item.leaves < table.n_variables).any(axis=0)]] = True
        constant = np.flatnonzero(~varies[:-1])
        if not len(constant):
            return table
        values = table.model().values(np.ascontiguousarray(np.vstack([table.start, table.data])))[constant]
        errors = np.abs(excess(values, table.row_lower[constant], table.row_upper[constant]))
        for index, lane in np.argwhere(errors > _TOLERANCE * np.maximum(1.0, np.abs(values)))[:1]:
            row = source.describe(source.rows[rows[constant[index]]], lanes[lane])
            self.conflicts.append(f"The {row} has no free variable, and is violated by {errors[index, lane]:.3g}")
        lower, upper = table.row_lower.copy(), table.row_upper.copy()
        lower[constant], upper[constant] = -np.inf, np.inf
        return replace(table, row_lower=lower, row_upper=upper)


def _crossed(lower: Floats, upper: Floats) -> Bools:
    slack = _TOLERANCE * np.maximum(1.0, np.minimum(np.abs(lower), np.abs(upper)))
    return (lower == np.inf) | (upper == -np.inf) | (lower > upper + slack)


def _positions_of(group: Group, nodes: Nodes) -> Ints:
    for target in group.targets:
        if id(target) not in nodes.index:
            raise ModelError(f"The scenarios {group.owner.name} are linked to {target.name}, which is on no node of this graph")
    return np.array([nodes.index[id(target)] for target in group.targets], int)


def _hub(nodes: Nodes, in_scenarios: Bools) -> int:
    """The node that has more neighbours than any other, or -1. A set of scenarios counts as two."""
    table = nodes.source.table
    n_nodes = int(nodes.node_of.max(initial=0)) + 1
    node_of = np.append(nodes.node_of, np.full(len(table.shared), -1))
    keys = [
        (item.rows[0] * n_nodes + node_of[item.leaves])[(item.rows[0] >= nodes.first_link) & (node_of[item.leaves] >= 0)]
        for item in table.terms
    ]
    links, ends = np.divmod(np.unique(np.concatenate([np.empty(0, int), *keys])), n_nodes)
    graph = nx.Graph(np.unique(ends[np.bincount(links)[links] == 2].reshape(-1, 2), axis=0).tolist())
    graph.add_edges_from((node, (node, side)) for node in np.unique(nodes.node_of[in_scenarios]).tolist() for side in "ab")
    ranked = sorted(graph.degree, key=lambda entry: -entry[1])
    return int(ranked[0][0]) if len(ranked) > 1 and ranked[0][1] > ranked[1][1] else -1
