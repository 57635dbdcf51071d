"""Equivalence classes of variables that links make equal, with each class's bounds and initial value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints, distinct
from ...solvers.comm import Communicator
from ..reading.model_arrays import ModelArrays
from ..reading.nodes import Nodes
from ..reading.template import Group
from .aliases import Aliases


class MergedBounds(NamedTuple):
    """Each class's tightest bounds, and its initial value."""

    lower: Floats
    upper: Floats
    initial_values: Floats

    @property
    def frozen(self) -> Floats:
        """The value of a class that the solver does not get."""
        return np.clip(
            np.where(np.isnan(self.initial_values), 0.0, self.initial_values), self.lower, self.upper
        )


class MergedVariables:
    """Each of the nodes' variables is in one class, which the scenarios' linked variables join."""

    def __init__(self, nodes: Nodes, groups: Sequence[Group], comm: Communicator) -> None:
        structure = nodes.source.arrays.structure
        self.aliases = Aliases(nodes)
        #: The class of each of the nodes' variables, and the first variable of each class.
        self.of: Ints = self.aliases.class_of
        self.firsts: Ints = np.unique(self.of, return_index=True)[1]
        self.count = len(self.firsts)
        with comm.together():
            #: For each group, the nodes' variables that its linked variables equal, as by `targets_of`.
            self.targets = [targets_of(group, nodes) for group in groups]
        #: For each group, the nodes' rows that its last rows add to. And those of all the ranks.
        self.sums = [sum_rows_of(group, nodes) for group in groups]
        self.sum_rows = comm.union(distinct(np.empty(0, int), *self.sums))
        #: Which of the nodes' variables some scenario is linked to or adds to, and which are on the hub.
        self.in_scenarios: Bools = np.zeros(structure.n_variables, bool)
        self.in_scenarios[comm.union(distinct(np.empty(0, int), *self.targets))] = True
        # The stand-ins of a tree come after the variables of the index, and make no hub.
        self.in_hub: Bools = nodes.node_of == _hub(
            nodes, self.in_scenarios & (np.arange(structure.n_variables) < len(nodes.index))
        )
        for item in structure.terms if len(self.sum_rows) else ():
            leaves = item.leaves[:, np.isin(item.rows[0], self.sum_rows)]
            self.in_scenarios[leaves[leaves < structure.n_variables]] = True

        is_alias = np.zeros(structure.n_rows, bool)
        is_alias[self.aliases.rows] = True
        #: All but those of the aliases.
        self.terms = []
        for item in structure.terms:
            if (kept := ~is_alias[item.rows[0]]).any():
                self.terms.append(item if kept.all() else item.take(kept.nonzero()[0]))
        used, linked = np.zeros((2, structure.n_variables + structure.n_constants), bool)
        for item in self.terms:
            used[item.leaves] = True
            linked[item.leaves[:, item.rows[0] >= nodes.first_link]] = True
        #: Which variables those terms read in a link, and which classes anything reads.
        self.in_links: Bools = linked[: structure.n_variables]
        self.is_used = self.any_member(used[: structure.n_variables] | self.in_scenarios)

    def any_member(self, flags: Bools) -> Bools:
        return np.bincount(self.of, flags, self.count) > 0

    def merged_bounds(self, arrays: ModelArrays, groups: Sequence[Group], comm: Communicator) -> MergedBounds:
        copy_lower, copy_upper, of_copies = self._scenario_copies(groups, comm)
        lower, upper, initial_values = np.repeat([[-np.inf], [np.inf], [np.nan]], self.count, 1)
        np.maximum.at(lower, self.of, np.fmax(arrays.lower[:, 0], copy_lower))
        np.minimum.at(upper, self.of, np.fmin(arrays.upper[:, 0], copy_upper))
        # The hub's value, or else the first node's, or else a scenario's. The last assignment stands.
        for values in (
            of_copies,
            arrays.initial_values[:, 0],
            np.where(self.in_hub, arrays.initial_values[:, 0], np.nan),
        ):
            members = np.flatnonzero(~np.isnan(values))[::-1]
            initial_values[self.of[members]] = values[members]
        return MergedBounds(lower, upper, initial_values)

    def _scenario_copies(self, groups: Sequence[Group], comm: Communicator) -> tuple[Floats, Floats, Floats]:
        """The tightest bounds and an initial value among each variable's copies on all ranks, or NaN."""
        lower, upper, initial_values = seen = np.full((3, len(self.of)), np.nan)
        for group, targets in zip(groups, self.targets, strict=True):
            arrays = group.source.arrays
            onto_targets(np.fmax, lower, targets, arrays.lower[group.linked])
            onto_targets(np.fmin, upper, targets, arrays.upper[group.linked])
            onto_targets(np.fmax, initial_values, targets, arrays.initial_values[group.linked])
        lower, upper, initial_values = np.stack(comm.gather(seen), axis=1)
        return np.fmax.reduce(lower), np.fmin.reduce(upper), np.fmax.reduce(initial_values)


def onto_targets(operation: np.ufunc, of_nodes: Floats, targets: Ints, of_copies: Floats) -> None:
    """Combine a number for each linked variable and lane into those of the nodes' variables they equal."""
    if targets.shape[1] == 1:
        of_copies = operation.reduce(of_copies, axis=1)
    operation.at(of_nodes, targets.ravel(), of_copies.ravel())


def sum_rows_of(group: Group, nodes: Nodes) -> Ints:
    """The places of a group's `sums` among the nodes' rows."""
    places = {id(row): place for place, row in enumerate(nodes.source.rows)} if group.sums else {}
    return np.array([places[id(row)] for row in group.sums], int)


def targets_of(group: Group, nodes: Nodes) -> Ints:
    """The nodes' variable that each linked variable equals in each lane. Outside a tree, one lane serves."""
    for target in group.targets:
        if id(target) not in nodes.index:
            raise ModelError(
                f"{group.owner.name} is linked to {target.name}, which is on no active node of this graph"
            )
    places = np.array([nodes.index[id(target)] for target in group.targets], int)
    return np.vstack([places[:, None].repeat(group.stand_ins.shape[1], axis=1), group.stand_ins])


def _hub(nodes: Nodes, in_scenarios: Bools) -> int:
    """The node that has more neighbours than any other, or -1. Its scenarios count as two neighbours."""
    structure = nodes.source.arrays.structure
    if nodes.first_link == structure.n_rows and not in_scenarios.any():
        return -1
    n_nodes = int(nodes.node_of.max(initial=0)) + 1
    node_of = np.append(nodes.node_of, np.full(structure.n_constants, -1))
    keys = [np.empty(0, int)]
    for item in nodes.link_terms:
        rows, touched = item.rows[0], node_of[item.leaves]
        keys.append((rows * n_nodes + touched)[touched >= 0])
    links, ends = np.divmod(distinct(*keys), n_nodes)
    pairs = ends[np.bincount(links)[links] == 2].reshape(-1, 2)
    edges = distinct(pairs[:, 0] * n_nodes + pairs[:, 1])
    degrees = np.bincount(np.append(*np.divmod(edges, n_nodes)), minlength=n_nodes)
    degrees[np.unique(nodes.node_of[in_scenarios])] += 2
    second, first = np.sort(np.append(degrees, int(in_scenarios.any())))[-2:]
    # In a mesh, some node has the most by chance.
    margin = 2 if len(edges) > np.count_nonzero(degrees) and not in_scenarios.any() else 1
    return int(degrees.argmax()) if first > margin * second else -1
