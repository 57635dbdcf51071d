"""The regular queries: `local_x`, `all_x`, `num_local_x` and `num_x`."""

from collections.abc import Callable, Collection
from typing import Any, Self

from ...compile.reading.contents import Contents
from .graph_data import GraphData

_Local = Callable[["Queries", GraphData], Collection[Any]]


class _Query[T](property):
    """This property tells type checkers what it returns."""

    def __get__(self, instance: Any, owner: type | None = None) -> T:  # type: ignore[override]
        found: T = super().__get__(instance, owner)
        return found


def _queries(
    local: _Local, unlisted: Callable[[GraphData], int] = lambda _: 0
) -> tuple[_Query[list[Any]], _Query[list[Any]], _Query[int], _Query[int]]:
    def count(graph: Queries, graph_data: GraphData) -> int:
        return len(local(graph, graph_data)) + unlisted(graph_data)

    return (
        _Query(lambda graph: list(local(graph, graph._graph_data))),
        _Query(
            lambda graph: [
                item for _, graph_data in graph._graph_data.walk() for item in local(graph, graph_data)
            ]
        ),
        _Query(lambda graph: count(graph, graph._graph_data)),
        _Query(lambda graph: sum(count(graph, graph_data) for _, graph_data in graph._graph_data.walk())),
    )


def _on_nodes(kind: str) -> _Local:
    return lambda _, graph_data: [
        item for node in graph_data.nodes.values() for item in getattr(Contents(node), kind)
    ]


class Queries:
    """`local_` covers the graph itself, and `all_` its subgraphs at any depth too.

    A scenario has no Python object, so it is in no list, but the counts of nodes include each one.
    The variables and the active constraints are those of plain nodes.
    """

    _graph_data: GraphData

    @classmethod
    def _of(cls, graph_data: GraphData) -> Self:
        graph: Self = graph_data.handle or cls()
        # A graph at the top is not kept alive by its `GraphData`, so what it has compiled is freed with it.
        graph._graph_data, graph_data.handle = graph_data, graph_data.parent and graph
        return graph

    local_nodes, all_nodes, num_local_nodes, num_nodes = _queries(
        lambda _, graph_data: graph_data.nodes.values(),
        lambda graph_data: sum(map(len, graph_data.scenarios.values())),
    )
    local_links, all_links, num_local_links, num_links = _queries(lambda _, graph_data: graph_data.links)
    local_subgraphs, all_subgraphs, num_local_subgraphs, num_subgraphs = _queries(
        lambda graph, graph_data: list(map(graph._of, graph_data.subgraphs.values()))
    )
    local_scenario_sets, all_scenario_sets, num_local_scenario_sets, num_scenario_sets = _queries(
        lambda _, graph_data: graph_data.scenarios.values()
    )
    local_variables, all_variables, num_local_variables, num_variables = _queries(_on_nodes("variables"))
    local_constraints, all_constraints, num_local_constraints, num_constraints = _queries(
        _on_nodes("constraints")
    )
