"""What a graph holds. It checks nothing: `editing` does."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import pyomo.environ as pyo

from ...compile.expressions.link_sums import sums_of
from ...compile.reading.contents import Holder
from ...compile.reading.read import kind_of, relation_of
from .components import attach
from .scenarios import Scenarios

if TYPE_CHECKING:
    from .origins import Origin

# A message quotes this many characters of a link, which is about one line.
_LONGEST_RELATION = 120


class Place(NamedTuple):
    """A node, by the graph that it is local to and its name there."""

    graph_data: GraphData
    name: str

    @property
    def node(self) -> Any:
        return self.graph_data.nodes[self.name]


class GraphData:
    """The nodes, links, scenario sets and subgraphs of one graph.

    The nodes are blocks of one private model, the `root`, which gives their components qualified names. A
    graph with an `origin` shares that one's nodes and links, and they keep their places in its model.
    """

    def __init__(self, origin: Origin | None = None) -> None:
        self.root = pyo.ConcreteModel("graph")
        self.unnamed_links = attach(self.root, "links", pyo.ConstraintList(starting_index=0))
        self.nodes: dict[str, Any] = {}
        self.scenarios: dict[str, Scenarios] = {}
        self.subgraphs: dict[str, GraphData] = {}
        #: The keys are the links. A dictionary serves as a set that keeps its order.
        self.links: dict[Any, None] = {}
        #: Indexed nodes and named links, each with its members.
        self.components: dict[str, tuple[Any, list[Any]]] = {}
        self.objective: Any = None
        self.origin = origin
        #: The links that a split model has gained, as this graph last took them in. An ordered set.
        self.late_links: dict[Any, None] = dict.fromkeys(origin.first_late_links if origin else ())
        #: The origin's graphs whose own objectives still replace those of their nodes.
        self.inherited: list[GraphData] = []
        #: For a subgraph: its place, and the `ModelGraph` that users know it as.
        self.parent: GraphData | None = None
        self.name = ""
        self.handle: Any = None
        #: The number of edits so far, at any depth.
        self.version = 0

    @cached_property
    def owners(self) -> dict[int, Place]:
        """The place of each node at any depth, and of what a `Holder` among them holds, by `id`."""
        return {
            key: Place(graph_data, name)
            for _, graph_data in self.walk()
            for name, node in graph_data.nodes.items()
            for key in held_ids(node)
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "owners"}

    @property
    def top(self) -> GraphData:
        """The graph that holds this one and has no parent. It may be this one itself."""
        return list(self.lineage())[-1]

    def lineage(self) -> Iterator[GraphData]:
        """Yield this graph, and then those above it."""
        graph_data: GraphData | None = self
        while graph_data is not None:
            yield graph_data
            graph_data = graph_data.parent

    def walk(self) -> Iterator[tuple[str, GraphData]]:
        """Yield this graph and all those below it, each after the prefix that qualifies its names."""
        pending = [("", self)]
        while pending:
            prefix, graph_data = pending.pop()
            yield prefix, graph_data
            pending += [(f"{prefix}{name}.", child) for name, child in reversed(graph_data.subgraphs.items())]

    def all_nodes(self) -> dict[str, Any]:
        return self._named(lambda graph_data: graph_data.nodes)

    def all_scenarios(self) -> dict[str, Scenarios]:
        return self._named(lambda graph_data: graph_data.scenarios)

    def _named(self, items: Any) -> dict[str, Any]:
        """Merge the dictionaries that `items` gives for each graph at any depth, under qualified names."""
        if not self.subgraphs:
            return dict(items(self))
        return {
            prefix + name: item
            for prefix, graph_data in self.walk()
            for name, item in items(graph_data).items()
        }

    def all_links(self) -> list[Any]:
        return [link for _, graph_data in self.walk() for link in graph_data.links]

    def overriding(self) -> list[GraphData]:
        """Return the graphs whose objectives count in place of those of their nodes."""
        found, pending = [], [self]
        while pending:
            if (graph_data := pending.pop()).objective is not None:
                found.append(graph_data)
            else:
                found += graph_data.inherited
                pending += reversed(graph_data.subgraphs.values())
        return found

    def has(self, name: str) -> bool:
        return (
            name in self.nodes or name in self.scenarios or name in self.subgraphs or name in self.components
        )

    def find(self, name: str) -> Any:
        """Return what has this name, which may be qualified by subgraphs, or else None."""
        if name in self.components:
            return self.components[name][0]
        for named in self.nodes, self.scenarios, self.subgraphs:
            if name in named:
                return named[name]
        for end in (place for place, letter in enumerate(name) if letter == "."):
            if name[:end] in self.subgraphs:
                return self.subgraphs[name[:end]].find(name[end + 1 :])
        return None

    def edited(self) -> None:
        """Count an edit, here and above, so that the graphs that were made from these can notice it."""
        for graph_data in self.lineage():
            graph_data.version += 1

    def add_node(self, name: str, block: Any) -> None:
        self.nodes[name] = block
        self._own(dict.fromkeys(held_ids(block), Place(self, name)))

    def add_subgraph(self, name: str, child: GraphData) -> None:
        if child.root.parent_block() is None:
            attach(self.root, name, child.root)
        self.subgraphs[name], child.parent, child.name = child, self, name
        self._own(child.owners)

    def _own(self, owners: dict[int, Place]) -> None:
        for graph_data in self.lineage():
            graph_data.owners |= owners
            graph_data.version += 1

    def disown(self, ids: Iterable[int]) -> None:
        for key in list(ids):
            for graph_data in self.lineage():
                graph_data.owners.pop(key, None)

    def set_objective(self, expr: Any, sense: Any) -> None:
        new = None if expr is None else pyo.Objective(expr=expr, sense=sense)
        if self.objective is not None:
            self.root.del_component(self.objective)
        self.objective = None if new is None else attach(self.root, "objective", new)
        self.edited()

    def place_of(self, item: Any) -> Place | None:
        """Return the place of the node that a component is, or is on. It is None if there is no such node."""
        owners = self.owners
        while item is not None and id(item) not in owners:
            item = item.parent_block() if hasattr(item, "parent_block") else None
        return owners.get(id(item))

    def set_of(self, variable: Any) -> Scenarios | None:
        """Return the set of scenarios that a variable is a total of, or None."""
        sets = (item for _, graph_data in self.walk() for item in graph_data.scenarios.values())
        return next((item for item in sets if item.totals.find(variable)), None)

    def name_of(self, place: Place) -> str:
        """Return a node's name, qualified by the subgraphs on the way from this graph."""
        names, graph_data = [place.name], place.graph_data
        while graph_data is not self and graph_data.parent is not None:
            names.append(graph_data.name)
            graph_data = graph_data.parent
        return ".".join(reversed(names))

    def describe(self, item: Any) -> str:
        """Return words for a message, such as "constraint plant.balance of node plant"."""
        if (place := self.place_of(item)) is not None:
            return f"{kind_of(item)} {item.name} of node {self.name_of(place)}"
        if item.ctype is pyo.Var:
            return f"variable {item.name}"
        if item.ctype is pyo.Objective:
            return "objective of the graph" if item is self.objective else f"objective {item.name}"
        if sums_of(item):
            return f"link {item.name}"
        shown = str(relation_of(item))
        if len(shown) > _LONGEST_RELATION:
            shown = shown[: _LONGEST_RELATION - 3] + "..."
        return f"{'constraint' if self._is_on_a_node(item) else 'link'} {item.name} ({shown})"

    def _is_on_a_node(self, constraint: Any) -> bool:
        return self.origin is not None and all(
            constraint not in graph_data.links for _, graph_data in self.walk()
        )


def members_of(node: Any) -> list[Any]:
    """Return the nodes that an aggregate was made of. Any other node has none."""
    return list(node.nodes.values()) if isinstance(node, Holder) and hasattr(node, "nodes") else []


def inner_links(node: Any) -> Iterator[Any]:
    """Yield the links that have become an aggregate's constraints."""
    if members := members_of(node):
        yield from node.links.values()
        for member in members:
            yield from inner_links(member)


def held_ids(node: Any) -> list[int]:
    """Return the `id` of a node and, if it is a `Holder`, of the variables and nodes that it refers to."""
    ids = [id(node)]
    if isinstance(node, Holder):
        ids += map(id, node.variables.values() if hasattr(node, "variables") else ())
        ids += [key for member in members_of(node) for key in held_ids(member)]
    return ids
