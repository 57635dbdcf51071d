"""Classes of variables that links make equal, with the bounds and the start that each class ends up with."""

from collections.abc import Sequence

import networkx as nx
import numpy as np

from ..errors import ModelError
from ..solvers.arrays import Bools, Floats, Ints, distinct
from ..solvers.comm import Communicator
from .aliases import Aliases
from .nodes import Nodes
from .template import Group


class Classes:
    """Each of the nodes' variables is in one class, which the scenarios' linked variables join."""

    def __init__(self, nodes: Nodes, groups: Sequence[Group], comm: Communicator) -> None:
        table = nodes.source.table
        self.aliases = Aliases(table, nodes.first_link)
        #: The class of each of the nodes' variables.
        self.of: Ints = self.aliases.classes
        self.count = int(self.of.max(initial=-1)) + 1
        with comm.together():
            #: For each group, the nodes' variables that its linked variables equal.
            self.targets = [_targets(group, nodes) for group in groups]
        copy_lower, copy_upper, copy_start = self._scenario_copies(groups, comm)
        #: Which of the nodes' variables some scenario is linked to, and which are on the hub.
        self.in_scenarios: Bools = ~np.isnan(copy_lower)
        self.in_hub: Bools = nodes.node_of == _hub(nodes, self.in_scenarios)

        self.lower, self.upper = np.full(self.count, -np.inf), np.full(self.count, np.inf)
        np.maximum.at(self.lower, self.of, np.fmax(table.lower[:, 0], copy_lower))
        np.minimum.at(self.upper, self.of, np.fmin(table.upper[:, 0], copy_upper))
        # The hub's value, or else the first node's, or else a scenario's.
        self.start = np.full(self.count, np.nan)
        for values in copy_start, table.start[:, 0], np.where(self.in_hub, table.start[:, 0], np.nan):
            members = np.flatnonzero(~np.isnan(values))
            found, first = np.unique(self.of[members], return_index=True)
            self.start[found] = values[members[first]]

    def any_member(self, flags: Bools) -> Bools:
        return np.bincount(self.of, flags, self.count) > 0

    def _scenario_copies(self, groups: Sequence[Group], comm: Communicator) -> tuple[Floats, Floats, Floats]:
        """The tightest bounds and a start among each variable's copies on all ranks; NaN if it has none."""
        lower, upper, start = seen = np.full((3, len(self.of)), np.nan)
        for group, targets in zip(groups, self.targets, strict=True):
            table = group.source.table
            np.fmax.at(lower, targets, table.lower[group.linked].max(axis=1))
            np.fmin.at(upper, targets, table.upper[group.linked].min(axis=1))
            np.fmax.at(start, targets, np.fmax.reduce(table.start[group.linked], axis=1))
        lower, upper, start = np.stack(comm.gather(seen), axis=1)
        return np.fmax.reduce(lower), np.fmin.reduce(upper), np.fmax.reduce(start)


def _targets(group: Group, nodes: Nodes) -> Ints:
    for target in group.targets:
        if id(target) not in nodes.index:
            raise ModelError(
                f"{group.owner.name} is linked to {target.name}, which is on no node of this graph"
            )
    return np.array([nodes.index[id(target)] for target in group.targets], int)


def _hub(nodes: Nodes, in_scenarios: Bools) -> int:
    """The node that has more neighbours than any other, or -1. Its scenarios count as two neighbours."""
    table = nodes.source.table
    n_nodes = int(nodes.node_of.max(initial=0)) + 1
    node_of = np.append(nodes.node_of, np.full(len(table.shared), -1))
    keys = [np.empty(0, int)]
    for item in table.terms:
        rows, touched = item.rows[0], node_of[item.leaves]
        keys.append((rows * n_nodes + touched)[(rows >= nodes.first_link) & (touched >= 0)])
    links, ends = np.divmod(distinct(*keys), n_nodes)
    graph: nx.Graph[int] = nx.Graph()
    graph.add_edges_from(np.unique(ends[np.bincount(links)[links] == 2].reshape(-1, 2), axis=0).tolist())
    for node in np.unique(nodes.node_of[in_scenarios]).tolist():
        graph.add_edges_from([(node, n_nodes + 2 * node), (node, n_nodes + 2 * node + 1)])
    ranked = sorted(graph.degree, key=lambda entry: -entry[1])
    return ranked[0][0] if len(ranked) > 1 and ranked[0][1] > ranked[1][1] else -1
