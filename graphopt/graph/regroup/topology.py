"""Which links touch which nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, combinations
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pyomo.environ as pyo
import scipy

from ...errors import ModelError
from ..store.components import variables_of
from ..store.graph_data import GraphData
from ..store.origins import Derived
from ..store.queries import Queries

if TYPE_CHECKING:
    import networkx as nx

# NetworkX takes some hundreds of bytes for each edge, so this is a few gigabytes.
_MOST_CLIQUE_EDGES = 5_000_000


class Topology[Graph = Any]:
    """A record of which links touch which nodes, as `ModelGraph.topology` returns it.

    It includes inactive nodes and links, and later edits do not show in it. A scenario set counts as one
    node, which is joined to the nodes that it is linked to, to its parent, and to the links that read its
    totals.

    Where a method takes `nodes`, it takes a node, its name, indexed nodes, a scenario set, a subgraph, or a
    list of any of those. Anything that is not part of the graph raises `ModelError`.

    Example:
        >>> from graphopt import ModelGraph
        >>> graph = ModelGraph()
        >>> tanks = graph.add_nodes("tank", range(4))
        >>> for tank in tanks.values():
        ...     tank.level = pyo.Var()
        >>> links = graph.link(tanks[i].level <= tanks[i + 1].level for i in range(3))
        >>> [node.name for node in graph.topology().neighbors(tanks[1])]
        ['tank[0]', 'tank[2]']
    """

    def __init__(self, graph_data: GraphData, graph_of: Callable[[GraphData], Graph]) -> None:
        self._graph_data, self._origin, self._graph_of = graph_data, Derived(graph_data), graph_of
        nodes, sets = graph_data.all_nodes(), graph_data.all_scenarios()
        #: The nodes and then the scenario sets, with their qualified names.
        self.nodes: list[Any] = [*nodes.values(), *sets.values()]
        self.names: list[str] = [*nodes, *sets]
        #: The links, at any depth.
        self.links: list[Any] = graph_data.all_links()
        #: The number of nodes that are not scenario sets.
        self.n_plain = len(nodes)
        self._numbers = {id(node): number for number, node in enumerate(self.nodes)}
        #: The numbers of the nodes of each link, and then those of each set with its nodes.
        self.ends = [self._nodes_with(variables_of(link), link) for link in self.links]
        for number, item in enumerate(sets.values(), len(nodes)):
            parent = [] if item.parent is None else self.numbers(item.parent)
            self.ends.append((*self._nodes_with(item.targets, item), *parent, number))

    def _nodes_with(self, variables: Iterable[Any], user: Any) -> tuple[int, ...]:
        """Return the numbers of the nodes that have these variables. An error names their `user`."""
        found = set()
        for item in variables:
            place = self._graph_data.place_of(item)
            if (node := place.node if place else self._graph_data.set_of(item)) is not None:
                found.add(self._numbers[id(node)])
            elif not item.fixed:  # A fixed variable of another model is a constant.
                raise ModelError(f"{user.name} uses a variable that is on no node of this graph")
        return tuple(sorted(found))

    @cached_property
    def incidence(self) -> scipy.sparse.csr_array:
        """A sparse matrix with a column for each of `nodes`, and a row for each link and then each set."""
        starts = np.cumsum([0, *map(len, self.ends)])
        columns = np.fromiter(chain.from_iterable(self.ends), int, starts[-1])
        return scipy.sparse.csr_array(
            (np.ones(len(columns)), columns, starts), (len(self.ends), len(self.nodes))
        )

    @cached_property
    def _touching(self) -> list[list[int]]:
        """For each node, the places in `ends` of the edges that touch it."""
        found: list[list[int]] = [[] for _ in self.nodes]
        for edge, ends in enumerate(self.ends):
            for number in ends:
                found[number].append(edge)
        return found

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def _by_link(self) -> dict[int, tuple[int, ...]]:
        return dict(zip(map(id, self.links), self.ends, strict=False))

    def numbers(self, nodes: Any) -> Iterator[int]:
        """Yield the place of each of some nodes in the list `nodes`."""
        if id(nodes) in self._numbers:
            yield self._numbers[id(nodes)]
        elif isinstance(nodes, str) and nodes in self._by_name:
            yield self._by_name[nodes]
        elif isinstance(nodes, Queries):
            yield from self.numbers(nodes.all_nodes + nodes.all_scenario_sets)
        elif getattr(nodes, "ctype", None) is pyo.Block and nodes.is_indexed():
            yield from self.numbers(
                [node for node in nodes.values() if id(node) in self._numbers] or nodes.name
            )
        elif isinstance(nodes, Iterable) and not isinstance(nodes, str) and not hasattr(nodes, "name"):
            for each in nodes:
                yield from self.numbers(each)
        else:
            raise ModelError(f"{getattr(nodes, 'name', nodes)} is not a node of this graph")

    def _edges(self, chosen: set[int], inside: bool) -> list[int]:
        """Return the numbers of the links that stay `inside` the chosen nodes, or else that leave them."""
        touched = {edge for number in chosen for edge in self._touching[number] if edge < len(self.links)}
        return sorted(edge for edge in touched if chosen.issuperset(self.ends[edge]) == inside)

    def nodes_of(self, link: Any) -> list[Any]:
        """Return the nodes whose variables a link reads."""
        if id(link) not in self._by_link:
            raise ModelError(f"{getattr(link, 'name', link)} is not a link of this graph")
        return [self.nodes[number] for number in self._by_link[id(link)]]

    def neighborhood(self, nodes: Any, distance: int = 1) -> list[Any]:
        """Return these nodes, and all that are at most `distance` links away from them."""
        if not isinstance(distance, Integral) or distance < 0:
            raise ModelError(f"The distance must be a whole number, zero or more, not {distance!r}")
        reached = set(self.numbers(nodes))
        frontier, used = set(reached), set[int]()
        for _ in range(distance):
            edges = {edge for number in frontier for edge in self._touching[number]} - used
            frontier = {number for edge in edges for number in self.ends[edge]} - reached
            used |= edges
            reached |= frontier
            if not frontier:
                break
        return [self.nodes[number] for number in sorted(reached)]

    def neighbors(self, nodes: Any) -> list[Any]:
        """Return the other nodes that share a link with any of these."""
        own = [self.nodes[number] for number in self.numbers(nodes)]
        ids = set(map(id, own))
        return [node for node in self.neighborhood(own) if id(node) not in ids]

    def induced_links(self, nodes: Any) -> list[Any]:
        """Return the links that touch these nodes and no others."""
        return [self.links[edge] for edge in self._edges(set(self.numbers(nodes)), inside=True)]

    def incident_links(self, nodes: Any) -> list[Any]:
        """Return the links that join these nodes to others."""
        return [self.links[edge] for edge in self._edges(set(self.numbers(nodes)), inside=False)]

    def induced(self, nodes: Any) -> Graph:
        """Return a graph that shares these nodes and the links among them."""
        chosen, new = set(self.numbers(nodes)), GraphData(self._origin)
        for number in sorted(chosen):
            self.place(number, new)
            if number < self.n_plain:
                continue
            for end in self.ends[len(self.links) + number - self.n_plain]:
                if end not in chosen:
                    raise ModelError(
                        f"The scenarios {self.names[number]} need the node {self.names[end]} too"
                    )
        new.links = {self.links[edge]: None for edge in self._edges(chosen, inside=True)}
        # An objective from `set_objective` carries over if all the nodes below it were chosen.
        pending = [self._graph_data]
        while pending:
            graph = pending.pop()
            if graph.objective is not None and graph.owners.keys() <= new.owners.keys():
                new.inherited.append(graph)
            else:
                new.inherited += [each for each in graph.inherited if each.owners.keys() <= new.owners.keys()]
                pending += graph.subgraphs.values()
        return self._graph_of(new)

    def expand(self, nodes: Any, distance: int = 1) -> Graph:
        """Return the graph that their `neighborhood` induces. The parts of a partition then overlap."""
        return self.induced(self.neighborhood(nodes, distance))

    def place(self, number: int, graph_data: GraphData) -> None:
        """Share a node or a scenario set with another graph."""
        if number < self.n_plain:
            graph_data.add_node(self.names[number], self.nodes[number])
        else:
            graph_data.scenarios[self.names[number]] = self.nodes[number]

    @cached_property
    def hyperedges(self) -> dict[frozenset[str], list[Any]]:
        """The links, by the names of the nodes that they touch. A scenario set stands for its own links."""
        found = defaultdict(list)
        for ends, item in zip(self.ends, self.links + self.nodes[self.n_plain :], strict=True):
            found[frozenset(self.names[number] for number in ends)].append(item)
        return dict(found)

    def _vertices(self) -> nx.Graph[Any]:
        import networkx as nx  # It is slow to import, and few solves need it.

        graph: nx.Graph[Any] = nx.Graph()
        graph.add_nodes_from(
            (name, {"kind": "node" if number < self.n_plain else "scenarios", "item": node})
            for number, (name, node) in enumerate(zip(self.names, self.nodes, strict=True))
        )
        return graph

    def bipartite(self) -> nx.Graph[Any]:
        """Return a NetworkX graph in which each link is a vertex, joined to the names of its nodes.

        A scenario set is joined directly to the nodes that it is linked to.
        """
        graph, names = self._vertices(), self.names
        graph.add_nodes_from((link, {"kind": "link", "item": link}) for link in self.links)
        for edge, ends in zip(self.links + names[self.n_plain :], self.ends, strict=True):
            graph.add_edges_from((edge, names[number]) for number in ends if names[number] is not edge)
        return graph

    def hypergraph(self) -> nx.Graph[Any]:
        """Return a NetworkX graph in which each of the `hyperedges` is a vertex, joined to its names.

        Such a vertex has its links as the attribute `links`.
        """
        graph = self._vertices()
        for names, links in self.hyperedges.items():
            graph.add_node(names, kind="hyperedge", links=links)
            graph.add_edges_from((names, name) for name in sorted(names))
        return graph

    def clique(self) -> nx.Graph[Any]:
        """Return a NetworkX graph with an edge between each two nodes that share links.

        An edge has those as its attribute `links`, and their number as its `weight`.

        Raises:
            ModelError: If there would be more than five million edges.
        """
        count = sum(len(names) * (len(names) - 1) // 2 for names in self.hyperedges)
        if count > _MOST_CLIQUE_EDGES:
            raise ModelError(
                f"The clique view would have {count:,} edges, and takes at most {_MOST_CLIQUE_EDGES:,}. "
                "Use the hypergraph view."
            )
        shared: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for names, links in self.hyperedges.items():
            for pair in combinations(sorted(names), 2):
                shared[pair] += links
        graph = self._vertices()
        graph.add_edges_from(
            (*pair, {"links": links, "weight": len(links)}) for pair, links in shared.items()
        )
        return graph
