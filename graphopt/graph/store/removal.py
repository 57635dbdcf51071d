"""Removes from a graph. A removal that is refused leaves the graph as it was."""

from collections.abc import Iterable
from typing import Any

import pyomo.environ as pyo

from ...errors import ModelError
from .components import members, variables_in, variables_of
from .graph_data import GraphData, Place, held_ids
from .origins import all_origins, follow_origins
from .scenarios import Scenarios


class Removal:
    """A checked plan to remove some nodes, links, scenario sets and subgraphs, and the links that need them.

    Making it changes nothing, and raises `ModelError` if the removal is not allowed. `apply` carries it out.
    """

    def __init__(self, graph_data: GraphData, items: list[Any]) -> None:
        follow_origins(graph_data.top)
        self._graph_data, self._tree = graph_data, [each for _, each in graph_data.walk()]
        self._nodes: set[Place] = set()
        self._links: dict[Any, GraphData] = {}
        self._sets: dict[Scenarios, GraphData] = {}
        self._subgraphs: list[GraphData] = []
        #: The Pyomo components to take off the graphs' private models.
        self._components_to_delete = [item for item in items if hasattr(item, "ctype") and item.is_indexed()]
        homes = {
            id(item): each
            for each in self._tree
            for item in (*each.links, *each.scenarios.values(), *each.subgraphs.values())
        }
        for item in items:
            for each in members(item) if hasattr(item, "ctype") else [item]:
                if (place := graph_data.owners.get(id(each))) is not None and place.node is each:
                    self._nodes.add(place)
                elif id(each) in homes and isinstance(each, GraphData):
                    self._subgraphs.append(each)
                elif id(each) in homes:
                    chosen = self._sets if isinstance(each, Scenarios) else self._links
                    chosen[each] = homes[id(each)]
                elif each is item:
                    shown = "The graph" if isinstance(item, GraphData) else getattr(item, "name", repr(item))
                    raise ModelError(
                        f"{shown} is not a node, a link, a scenario set or a subgraph of this graph"
                    )
        #: The links that go because their nodes do.
        self.followers: list[Any] = []
        if self._nodes or self._subgraphs or self._sets:
            self._find_followers()

    def _find_followers(self) -> None:
        """Add the links that tie what goes to at most one other node. Refuse if anything else needs it."""
        top = self._graph_data.top
        inner = {each for child in self._subgraphs for _, each in child.walk()}
        going: set[Any] = self._nodes.union(*(child.owners.values() for child in self._subgraphs))
        going |= {*self._sets, *(item for each in inner for item in each.scenarios.values())}
        # Only a graph above a node or a set can use it.
        homes = {*(place.graph_data for place in self._nodes), *self._sets.values(), *self._subgraphs}
        above = {each for home in homes for each in home.lineage()} - inner
        for _, graph_data in top.walk():
            if graph_data not in above:
                continue
            self._check_unneeded(going, graph_data, top)
            for link in graph_data.links:
                ends = _holders(top, variables_of(link))
                if link not in self._links and not going.isdisjoint(ends):
                    if len(ends - going) > 1:
                        raise ModelError(
                            f"The {top.describe(link)} joins a node that is to go to several that stay. "
                            "Remove it with the node, or restate it first with its set_value."
                        )
                    self._links[link] = graph_data
                    self.followers.append(link)

    def _check_unneeded(self, going: set[Any], graph_data: GraphData, top: GraphData) -> None:
        """Raise `ModelError` if a graph's scenarios or objectives need a node or a set that is to go."""
        for item in graph_data.scenarios.values():
            if item.parent is not None and item.parent in going and item not in going:
                raise ModelError(
                    f"The scenarios {item.name} descend from {item.parent.name}, which must stay too"
                )
        staying = [item for item in graph_data.scenarios.values() if item not in self._sets]
        users = [(f"The scenarios {item.name} are", item.targets) for item in staying]
        graphs = [graph_data, *graph_data.inherited]
        objectives = [graph.objective for graph in graphs if graph.objective is not None]
        for origin in all_origins(graph_data):
            objectives += origin.spanning_objectives(graph_data)
        users += [("The graph's objective is", list(variables_in(item.expr))) for item in objectives]
        for user, variables in users:
            if tied := going & _holders(top, variables):
                holder = tied.pop()
                name = holder.name if isinstance(holder, Scenarios) else top.name_of(holder)
                raise ModelError(f"{user} tied to the node {name}, so it cannot be removed")

    def apply(self) -> None:
        """Carry out the removal."""
        components_to_delete = self._components_to_delete
        touched = {*self._links.values(), *self._sets.values(), *(place.graph_data for place in self._nodes)}
        for link, graph_data in self._links.items():
            del graph_data.links[link]
            if (component := link.parent_component()) is link and link.parent_block() is graph_data.root:
                components_to_delete.append(link)
            elif link.parent_block() is graph_data.root:
                del component[link.index()]
        for place in self._nodes:
            place.graph_data.disown(held_ids(node := place.node))
            del place.graph_data.nodes[place.name]
            # A member of indexed nodes keeps its place, since Pyomo would make it again on the next look.
            is_scalar_block = node.parent_component() is node
            if is_scalar_block and node.parent_block() is place.graph_data.root:
                components_to_delete.append(node)
        for scenarios, graph_data in self._sets.items():
            name = next(name for name, item in graph_data.scenarios.items() if item is scenarios)
            del graph_data.scenarios[name]
        for child in self._subgraphs:
            if (parent := child.parent) is not None:
                parent.disown(child.owners)
                del parent.subgraphs[child.name]
                components_to_delete.append(child.root)
                touched.add(parent)
                child.parent, child.handle = None, None
        roots = {id(graph_data.root): graph_data for graph_data in self._tree}
        for component in (item for item in components_to_delete if id(item.parent_block()) in roots):
            graph_data = roots[id(component.parent_block())]
            graph_data.root.del_component(component)
            touched.add(graph_data)
        for graph_data in touched:
            _forget_removed_components(graph_data)
            graph_data.edited()


def _holders(top: GraphData, variables: Iterable[Any]) -> set[Any]:
    """Return the places of the variables' nodes. A total has its set of scenarios instead."""
    return {top.place_of(variable) or top.set_of(variable) for variable in variables}


def _forget_removed_components(graph_data: GraphData) -> None:
    """Bring a graph's record of its indexed nodes and named links up to date."""
    for name, (component, held) in list(graph_data.components.items()):
        if component.parent_block() is None:
            del graph_data.components[name]
        elif component.ctype is not pyo.Block:
            graph_data.components[name] = component, [link for link in held if link in graph_data.links]
