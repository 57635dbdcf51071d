"""Adds to a graph. An edit that is refused leaves the graph as it was."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.expr import EqualityExpression, InequalityExpression, RangedExpression, inequality
from pyomo.core.expr.numeric_expr import NumericValue

from ...errors import ModelError
from .components import attach, variables_in
from .graph_data import GraphData
from .scenarios import Scenarios

_RELATIONS = (EqualityExpression, InequalityExpression, RangedExpression)


def check_name(graph_data: GraphData, name: str) -> None:
    """Raise `ModelError` unless a new node, link, scenario set or subgraph may have this name."""
    if not isinstance(name, str) or not name:
        raise ModelError(f"A name must be a string that is not empty, not {name!r}")
    if graph_data.has(name):
        link = name in graph_data.components and graph_data.components[name][0].ctype is pyo.Constraint
        kind = "link" if link else "subgraph" if name in graph_data.subgraphs else "node"
        raise ModelError(f"The graph already has a {kind} named {name}")
    if "." in name and name.partition(".")[0] in graph_data.subgraphs:
        raise ModelError(f"The name {name} would seem to be in the subgraph {name.partition('.')[0]}")


def check_variables(graph_data: GraphData, variables: Iterable[Any], user: str) -> None:
    """Raise `ModelError` unless the graph has all these variables. The message begins with `user`."""
    for variable in variables:
        if not _holds(graph_data, variable):
            is_above = any(_holds(graph, variable) for graph in graph_data.lineage())
            advice = ". Add it to a graph above, which holds all of its nodes" if is_above else ""
            raise ModelError(
                f"{user} uses {variable}, which is not a variable on a node of this graph{advice}"
            )


def _holds(graph_data: GraphData, variable: Any) -> bool:
    return graph_data.place_of(variable) is not None or graph_data.set_of(variable) is not None


def add_scenarios(graph_data: GraphData, scenarios: Scenarios) -> None:
    check_variables(graph_data, scenarios.targets, f"A link of {scenarios.name}")
    if scenarios.parent is not None and scenarios.parent not in graph_data.all_scenarios().values():
        raise ModelError(
            f"{scenarios.name} descends from {scenarios.parent.name}, which is not in this graph"
        )
    graph_data.scenarios[scenarios.name] = scenarios
    graph_data.edited()


def add_node(graph_data: GraphData, name: str, model: Any) -> Any:
    check_name(graph_data, name)
    if model is None:
        model = pyo.Block(concrete=True)
    elif not isinstance(model, BlockData) or not model.is_constructed():
        raise ModelError(f"Node {name} needs a ConcreteModel, not {type(model).__name__}")
    elif model.parent_block() is not None:
        raise ModelError(
            f"The model given for node {name} is already in use as {model.name}. Add a clone() of it."
        )
    graph_data.add_node(name, attach(graph_data.root, name, model))
    return model


def add_nodes(
    graph_data: GraphData, name: str, index_sets: tuple[Any, ...], rule: Callable[..., Any] | None
) -> Any:
    check_name(graph_data, name)
    if not index_sets or not all(
        isinstance(each, Iterable) and not isinstance(each, str) for each in index_sets
    ):
        raise ModelError(f"The nodes {name} need index sets, such as range(10), and not {index_sets!r}")
    block = pyo.Block(*index_sets, rule=rule)
    try:
        attach(graph_data.root, name, block)
        nodes = {name + node.local_name.removeprefix(block.local_name): node for node in block.values()}
        for each in nodes:
            check_name(graph_data, each)
    except BaseException:
        graph_data.root.del_component(block)
        raise
    graph_data.components[name] = block, list(block.values())
    for each, node in nodes.items():
        graph_data.add_node(each, node)
    return block


def add_subgraph(graph_data: GraphData, name: str, child: GraphData, handle: Any) -> None:
    """Put a graph below another. `handle` is the `ModelGraph` that users know the child as."""
    check_name(graph_data, name)
    top = graph_data.top
    if child in graph_data.lineage():
        raise ModelError(f"The subgraph {name} would contain itself, which makes a cycle of subgraphs")
    if child.parent is not None:
        raise ModelError(
            f"The graph given for {name} is already a subgraph, as {child.name}. Add a copy() of it."
        )
    if shared := child.owners.keys() & top.owners.keys():
        raise ModelError(
            f"The subgraph {name} shares the node {top.name_of(top.owners[shared.pop()])} with this graph"
        )
    for taken in (*graph_data.nodes, *graph_data.scenarios):
        if taken.startswith(f"{name}."):
            raise ModelError(f"The node {taken} would seem to be in a subgraph named {name}")
    graph_data.add_subgraph(name, child)
    child.handle = handle


def link(graph_data: GraphData, relations: Any, name: str | None) -> Any:
    """Add links, and return them in the form that the relations came in: one, a dictionary or a list."""
    is_single = not isinstance(relations, Iterable) or _is_range(relations)
    keys: list[Any]
    if is_single:
        keys, listed = [None], [_as_relation(relations)]
    else:
        given = relations if isinstance(relations, Mapping) else dict(enumerate(relations))
        keys = [key for key, relation in given.items() if relation is not pyo.Constraint.Skip]
        listed = [_as_relation(given[key]) for key in keys]
    check_variables(graph_data, variables_in(*listed), "A link")
    if name is None:
        links = list(map(graph_data.unnamed_links.add, listed))
    else:
        check_name(graph_data, name)
        if is_single:
            component = attach(graph_data.root, name, pyo.Constraint(expr=listed[0]))
            links = [component]
        else:
            component = attach(graph_data.root, name, pyo.Constraint(pyo.Any))
            links = list(map(component.add, keys, listed, strict=True))
        graph_data.components[name] = component, list(links)
    graph_data.links.update(dict.fromkeys(links))
    graph_data.edited()
    if is_single:
        return links[0]
    return dict(zip(keys, links, strict=True)) if isinstance(relations, Mapping) else links


def _as_relation(given: Any) -> Any:
    """Return a Pyomo relation that a link can hold, or raise `ModelError`."""
    relation = inequality(*given) if _is_range(given) else given
    if isinstance(relation, bool | np.bool_):
        raise ModelError(
            f"A link needs a relation, and got {relation}. Pyomo turns == between indexed variables "
            "into a boolean: use graph.link_equal(a, b) for those."
        )
    if not isinstance(relation, _RELATIONS):
        raise ModelError(
            f"A link needs a relation (==, <=, >= or pyo.inequality), not {type(relation).__name__}"
        )
    if getattr(relation, "strict", False) not in (False, (False, False)):
        raise ModelError(f"A link needs <= or >=, not the strict inequality {relation}")
    return relation


def _is_range(relation: Any) -> bool:
    """Return whether this is a tuple (lower, body, upper), which Pyomo takes for a constraint."""
    return isinstance(relation, tuple) and len(relation) == 3 and isinstance(relation[1], NumericValue)


def set_objective(graph_data: GraphData, expr: Any, sense: Any) -> None:
    if sense not in (pyo.minimize, pyo.maximize):
        raise ModelError(f"The sense must be pyo.minimize or pyo.maximize, not {sense!r}")
    if expr is not None:
        if not isinstance(expr, Real | NumericValue):
            raise ModelError(f"The objective must be a scalar expression, not {type(expr).__name__}")
        check_variables(graph_data, variables_in(expr), "The objective")
    graph_data.set_objective(expr, sense)
