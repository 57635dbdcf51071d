"""What a graph was made from, when it shares that one's variables and constraints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ...compile.expressions.edit_detector import identical
from ...errors import ModelError
from .components import variables_of
from .graph_data import GraphData, inner_links

if TYPE_CHECKING:
    from .active_model import ActiveModel


class Origin(ABC):
    """A regrouped graph shares components with its origin, and so must follow the edits made there."""

    #: The `late_links` that a graph has from the moment that it is made.
    first_late_links: Sequence[Any] = ()

    @abstractmethod
    def late_links(self) -> list[Any]:
        """Look at the origin afresh, and return the links that a model has gained since it was split."""

    @abstractmethod
    def models(self) -> Iterator[Any]:
        """Yield the Pyomo models that hold the shared components, the oldest first."""

    @abstractmethod
    def earlier(self) -> list[Origin]:
        """Return the origins that this one has in turn."""

    @abstractmethod
    def update(self) -> None:
        """Take in the other edits, after `late_links`, or raise `ModelError` if that cannot be done."""

    def amend(self, active_model: ActiveModel) -> None:  # noqa: B027
        """Add to a solve what is on no node. This follows `update`."""

    def spanning_objectives(self, graph_data: GraphData) -> list[Any]:
        """Return the objectives that count in a graph, though they are on none of its nodes."""
        return []

    @abstractmethod
    def copied(self, twin: Callable[[Any], Any]) -> Origin:
        """Return the origin of a copied graph. `twin` gives the copy of anything that this one refers to."""


class Derived(Origin):
    """The origin of a graph that was made by partitioning, aggregating or cutting down another."""

    def __init__(self, source: GraphData, version: int | None = None) -> None:
        self._source, self._version = source, source.version if version is None else version
        if version is None:
            self.first_late_links = self.late_links()

    def late_links(self) -> list[Any]:
        follow_origins(self._source)
        late = {link for each in _regrouped(self._source) for link in each.late_links}
        return [link for link in self._source.all_links() if link in late] if late else []

    def models(self) -> Iterator[Any]:
        for origin in self.earlier():
            yield from origin.models()
        yield self._source.root

    def earlier(self) -> list[Origin]:
        return own_origins(self._source)

    def update(self) -> None:
        if self._source.version != self._version:
            raise ModelError(
                "The graph that this one was made from has since had nodes, links or its objective added or "
                "removed. Make this one again."
            )
        for _, graph_data in self._source.walk():
            check_members(graph_data)

    def copied(self, twin: Callable[[Any], Any]) -> Origin:
        return Derived(twin(self._source), self._version)


def _regrouped(graph_data: GraphData) -> list[GraphData]:
    """Return the graphs that were made from an origin, and that this one is, holds or is a part of."""
    found = []
    for _, each in graph_data.walk():
        if each.origin is not None:
            found.append([above for above in each.lineage() if above.origin is each.origin][-1])
    return list(dict.fromkeys(found))


def follow_origins(graph_data: GraphData) -> None:
    """Give a graph the constraints that its split models have gained, and drop those that they lost again."""
    for graph in _regrouped(graph_data):
        late = dict.fromkeys(graph.origin.late_links() if graph.origin else ())
        if late.keys() == graph.late_links.keys():
            continue
        for _, each in graph.walk():
            for link in graph.late_links.keys() - late.keys():
                each.links.pop(link, None)
        inner = {link for node in graph.all_nodes().values() for link in inner_links(node)}
        for link in late:
            if link not in graph.late_links and link not in inner and is_within(link, graph):
                _lowest_with(link, graph).links[link] = None
        graph.late_links = late


def is_within(row: Any, graph_data: GraphData) -> bool:
    """Return whether a graph has all the free variables of a constraint or an objective."""
    return all(variable.fixed or graph_data.place_of(variable) for variable in variables_of(row))


def _lowest_with(link: Any, graph_data: GraphData) -> GraphData:
    """Return the deepest subgraph that has all the variables of a link, or else the graph itself."""
    holders = (child for child in graph_data.subgraphs.values() if is_within(link, child))
    return _lowest_with(link, child) if (child := next(holders, None)) else graph_data


def own_origins(graph_data: GraphData) -> list[Origin]:
    """Return the origins of a graph and of its subgraphs."""
    return list(dict.fromkeys(each.origin for _, each in graph_data.walk() if each.origin is not None))


def all_origins(graph_data: GraphData) -> list[Origin]:
    """Return the origins of a graph and of its subgraphs, their origins in turn, and so on."""
    found = own_origins(graph_data)
    for origin in found:
        found += [each for each in origin.earlier() if each not in found]
    return found


def check_members(graph_data: GraphData) -> None:
    """Raise `ModelError` if indexed nodes or links have gained or lost members through Pyomo's own calls."""
    edited = [
        name
        for name, (component, held) in graph_data.components.items()
        if not identical(list(component.values()), held)
    ]
    if not graph_data.links.keys() >= set(graph_data.unnamed_links.values()) or any(
        link.parent_component() is None for link in graph_data.links
    ):
        edited.append("The list of links")
    if edited:
        raise ModelError(
            f"{edited[0]} has gained or lost members behind the graph's back. "
            "Use graph.add_nodes, graph.link and graph.remove."
        )
