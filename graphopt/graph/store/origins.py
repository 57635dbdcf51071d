"""What a graph was made from, when it shares that one's variables and constraints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...compile.expressions.edit_detector import identical
from ...errors import ModelError
from .graph_data import GraphData

if TYPE_CHECKING:
    from .active_model import ActiveModel


class Origin(ABC):
    """A regrouped graph shares components with its origin, and so must follow the edits made there."""

    @abstractmethod
    def models(self) -> Iterator[Any]:
        """The Pyomo models that hold the shared components, the oldest first."""

    @abstractmethod
    def earlier(self) -> list[Origin]:
        """The origins that this one has in turn."""

    @abstractmethod
    def update(self) -> None:
        """Take in the edits made there since, or raise an error if that cannot be done."""

    def amend(self, active_model: ActiveModel) -> None:  # noqa: B027
        """After `update`: add what is on no node."""

    def spanning_objectives(self, graph_data: GraphData) -> list[Any]:
        """Those that count in a graph, though they are on none of its nodes."""
        return []

    @abstractmethod
    def copied(self, twin: Callable[[Any], Any]) -> Origin:
        """`twin` gives the copy of a component, a `GraphData` or an origin."""


class Derived(Origin):
    """The graph that was partitioned, aggregated or cut down."""

    def __init__(self, source: GraphData, version: int | None = None) -> None:
        self._source, self._version = source, source.version if version is None else version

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


def own_origins(graph_data: GraphData) -> list[Origin]:
    return list(dict.fromkeys(each.origin for _, each in graph_data.walk() if each.origin is not None))


def all_origins(graph_data: GraphData) -> list[Origin]:
    found = own_origins(graph_data)
    for origin in found:
        found += [each for each in origin.earlier() if each not in found]
    return found


def check_members(graph_data: GraphData) -> None:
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
