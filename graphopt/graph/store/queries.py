"""The regular queries: `local_x`, `all_x`, `num_local_x` and `num_x`."""

from collections.abc import Callable, Collection
from typing import Any, Self

from ...compile.reading.contents import Contents
from .graph_data import GraphData
from .origins import follow_origins

_Local = Callable[["Queries", GraphData], Collection[Any]]


class _Query[T](property):
    """This property tells type checkers what it returns."""

    def __get__(self, instance: Any, owner: type | None = None) -> T:  # type: ignore[override]
        found: T = super().__get__(instance, owner)
        return found


def _queries(
    what: str, local: _Local, unlisted: Callable[[GraphData], int] = lambda _: 0, *, of_rows: bool = False
) -> tuple[_Query[list[Any]], _Query[list[Any]], _Query[int], _Query[int]]:
    """Make the properties `local_x`, `all_x`, `num_local_x` and `num_x` for one kind of thing x.

    Args:
        what: The things in words, for the properties' docstrings.
        local: Lists those of one graph, without its subgraphs.
        unlisted: Counts those that have no Python object, and so are in no list.
        of_rows: Whether a query must first take in the constraints that a split model has gained.
    """

    def covered(graph: Queries, deep: bool) -> list[GraphData]:
        if of_rows:
            follow_origins(graph._graph_data)
        return [each for _, each in graph._graph_data.walk()] if deep else [graph._graph_data]

    def listed(graph: Queries, deep: bool) -> list[Any]:
        return [item for each in covered(graph, deep) for item in local(graph, each)]

    def counted(graph: Queries, deep: bool) -> int:
        return sum(len(local(graph, each)) + unlisted(each) for each in covered(graph, deep))

    return (
        _Query(lambda graph: listed(graph, deep=False), doc=f"The {what} of this graph itself, as a list."),
        _Query(
            lambda graph: listed(graph, deep=True), doc=f"The {what} of this graph and all its subgraphs."
        ),
        _Query(lambda graph: counted(graph, deep=False), doc=f"The number of {what} of this graph itself."),
        _Query(
            lambda graph: counted(graph, deep=True), doc=f"The number of {what}, with those of subgraphs."
        ),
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
        """Return the graph that shows this data to users. A subgraph is the same object each time."""
        graph: Self = graph_data.handle or cls()
        graph._graph_data = graph_data
        # A graph at the top is not kept alive by its `GraphData`, so what it has compiled is freed with it.
        graph_data.handle = None if graph_data.parent is None else graph
        return graph

    local_nodes, all_nodes, num_local_nodes, num_nodes = _queries(
        "nodes",
        lambda _, graph_data: graph_data.nodes.values(),
        lambda graph_data: sum(map(len, graph_data.scenarios.values())),
    )
    local_links, all_links, num_local_links, num_links = _queries(
        "links", lambda _, graph_data: graph_data.links, of_rows=True
    )
    local_subgraphs, all_subgraphs, num_local_subgraphs, num_subgraphs = _queries(
        "subgraphs", lambda graph, graph_data: list(map(graph._of, graph_data.subgraphs.values()))
    )
    local_scenario_sets, all_scenario_sets, num_local_scenario_sets, num_scenario_sets = _queries(
        "sets of scenarios", lambda _, graph_data: graph_data.scenarios.values()
    )
    local_variables, all_variables, num_local_variables, num_variables = _queries(
        "variables", _on_nodes("variables")
    )
    local_constraints, all_constraints, num_local_constraints, num_constraints = _queries(
        "constraints", _on_nodes("constraints"), of_rows=True
    )
