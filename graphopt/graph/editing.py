"""Adds to a graph and removes from it. An edit that is refused leaves the graph as it was."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.expr import EqualityExpression, InequalityExpression, RangedExpression
from pyomo.core.expr.numeric_expr import NumericValue

from ..compile.read import relation_of
from ..errors import ModelError
from .components import attach, members, variables_in
from .parts import Parts, Place, held_ids
from .scenarios import Scenarios

_RELATIONS = (EqualityExpression, InequalityExpression, RangedExpression)


def check_name(parts: Parts, name: str) -> None:
    if not isinstance(name, str) or not name:
        raise ModelError(f"A name must be a string that is not empty, not {name!r}")
    if parts.has(name):
        link = name in parts.components and parts.components[name][0].ctype is pyo.Constraint
        kind = "link" if link else "subgraph" if name in parts.subgraphs else "node"
        raise ModelError(f"The graph already has a {kind} named {name}")
    if "." in name and name.partition(".")[0] in parts.subgraphs:
        raise ModelError(f"The name {name} would seem to be in the subgraph {name.partition('.')[0]}")


def check_variables(parts: Parts, variables: Iterable[Any], user: str) -> None:
    for variable in variables:
        if parts.place_of(variable) is None:
            above = next((graph for graph in parts.lineage() if graph.place_of(variable)), None)
            advice = "" if above is None else ". Add it to a graph above, which holds all of its nodes"
            raise ModelError(
                f"{user} uses {variable}, which is not a variable on a node of this graph{advice}"
            )


def add_node(parts: Parts, name: str, model: Any) -> Any:
    check_name(parts, name)
    if model is None:
        model = pyo.Block(concrete=True)
    elif not isinstance(model, BlockData) or not model.is_constructed():
        raise ModelError(f"Node {name} needs a ConcreteModel, not {type(model).__name__}")
    elif model.parent_block() is not None:
        raise ModelError(
            f"The model given for node {name} is already in use as {model.name}. Add a clone() of it."
        )
    parts.add_node(name, attach(parts.root, name, model))
    return model


def add_nodes(parts: Parts, name: str, index_sets: tuple[Any, ...], rule: Callable[..., Any] | None) -> Any:
    check_name(parts, name)
    if not index_sets or not all(
        isinstance(each, Iterable) and not isinstance(each, str) for each in index_sets
    ):
        raise ModelError(f"The nodes {name} need index sets, such as range(10), and not {index_sets!r}")
    block = pyo.Block(*index_sets, rule=rule)
    try:
        attach(parts.root, name, block)
        nodes = {name + node.local_name.removeprefix(block.local_name): node for node in block.values()}
        for each in nodes:
            check_name(parts, each)
    except BaseException:
        parts.root.del_component(block)
        raise
    parts.components[name] = block, len(block)
    for each, node in nodes.items():
        parts.add_node(each, node)
    return block


def add_subgraph(parts: Parts, name: str, child: Parts, handle: Any) -> None:
    check_name(parts, name)
    *_, top = lineage = list(parts.lineage())
    if child in lineage:
        raise ModelError(f"The subgraph {name} would contain itself, which makes a cycle of subgraphs")
    if child.parent is not None:
        raise ModelError(
            f"The graph given for {name} is already a subgraph, as {child.name}. Add a copy() of it."
        )
    for key in child.owners.keys() & top.owners.keys():
        raise ModelError(
            f"The subgraph {name} shares the node {top.name_of(top.owners[key])} with this graph"
        )
    for taken in (each for each in (*parts.nodes, *parts.scenarios) if each.startswith(f"{name}.")):
        raise ModelError(f"The node {taken} would seem to be in a subgraph named {name}")
    parts.add_subgraph(name, child)
    child.handle = handle


def link(parts: Parts, relations: Any, name: str | None) -> Any:
    single = not isinstance(relations, Iterable)
    keys = list(relations) if isinstance(relations, Mapping) else None
    listed = [relations] if single else list(relations if keys is None else relations.values())
    for relation in listed:
        if not isinstance(relation, _RELATIONS):
            raise ModelError(
                f"A link needs a relation, and got {relation}. Pyomo turns == between indexed variables "
                "into a boolean: use graph.link_equal(a, b) for those."
                if isinstance(relation, bool | np.bool_)
                else f"A link needs a relation (==, <=, >= or pyo.inequality), not {type(relation).__name__}"
            )
        if getattr(relation, "strict", False) not in (False, (False, False)):
            raise ModelError(f"A link needs <= or >=, not the strict inequality {relation}")
        check_variables(parts, variables_in(relation), "A link")
    if name is None:
        links = list(map(parts.unnamed_links.add, listed))
    else:
        check_name(parts, name)
        if single:
            links = [component := attach(parts.root, name, pyo.Constraint(expr=relations))]
        else:
            component = attach(parts.root, name, pyo.Constraint(pyo.Any))
            links = list(map(component.add, keys or range(len(listed)), listed))
        parts.components[name] = component, len(component)
    parts.links.update(dict.fromkeys(links))
    parts.edited()
    return links[0] if single else links if keys is None else dict(zip(keys, links, strict=True))


def set_objective(parts: Parts, expr: Any, sense: Any) -> None:
    if sense not in (pyo.minimize, pyo.maximize):
        raise ModelError(f"The sense must be pyo.minimize or pyo.maximize, not {sense!r}")
    if expr is not None:
        if not isinstance(expr, Real | NumericValue):
            raise ModelError(f"The objective must be a scalar expression, not {type(expr).__name__}")
        check_variables(parts, variables_in(expr), "The objective")
    parts.set_objective(expr, sense)


class Removal:
    """Nodes, links, scenario sets and subgraphs at any depth, with the links that need them."""

    def __init__(self, parts: Parts, items: list[Any]) -> None:
        self._parts, self._tree = parts, [each for _, each in parts.walk()]
        self._nodes: set[Place] = set()
        self._links: dict[Any, Parts] = {}
        self._sets: dict[Scenarios, Parts] = {}
        self._subgraphs: list[Parts] = []
        self._whole = [item for item in items if hasattr(item, "ctype")]
        for item in items:
            for each in members(item) if hasattr(item, "ctype") else [item]:
                self._choose(each, alone=each is item)
        #: The links that go because their nodes do.
        self.followers: list[Any] = []
        if self._nodes or self._subgraphs:
            self._follow()

    def _choose(self, item: Any, alone: bool) -> None:
        parts, place = self._parts, self._parts.owners.get(id(item))
        if place is not None and place.node is item:
            self._nodes.add(place)
        elif isinstance(item, Parts) and item is not parts and item in self._tree:
            self._subgraphs.append(item)
        elif isinstance(item, Scenarios) and (
            homes := [p for p in self._tree if item in p.scenarios.values()]
        ):
            self._sets[item] = homes[0]
        elif getattr(item, "ctype", None) is pyo.Constraint and (
            homes := [p for p in self._tree if item in p.links]
        ):
            self._links[item] = homes[0]
        elif alone:
            shown = "The graph" if isinstance(item, Parts) else getattr(item, "name", repr(item))
            raise ModelError(f"{shown} is not a node, a link, a scenario set or a subgraph of this graph")

    def _follow(self) -> None:
        *_, top = self._parts.lineage()
        inner = {each for child in self._subgraphs for _, each in child.walk()}
        going = self._nodes.union(*(child.owners.values() for child in self._subgraphs))
        # Only a graph above a node can use it.
        above = {each for home in {place.parts for place in going} for each in home.lineage()} - inner
        for _, parts in top.walk():
            if parts not in above:
                continue
            users = [
                (f"The scenarios {item.name} are", item.targets)
                for item in parts.scenarios.values()
                if item not in self._sets
            ]
            for graph in [parts, *parts.inherited]:
                if graph.objective is not None:
                    users.append(("The graph's objective is", list(variables_in(graph.objective.expr))))
            for user, variables in users:
                for place in going.intersection(map(top.place_of, variables)):
                    raise ModelError(f"{user} tied to the node {top.name_of(place)}, so it cannot be removed")
            for each in parts.links:
                ends = set(map(top.place_of, variables_in(relation_of(each))))
                if each not in self._links and not going.isdisjoint(ends):
                    if len(ends - going) > 1:
                        raise ModelError(
                            f"The {top.describe(each)} joins a node that is to go to several that stay. "
                            "Remove it with the node, or restate it first with its set_value."
                        )
                    self._links[each] = parts
                    self.followers.append(each)

    def apply(self) -> None:
        for each, parts in self._links.items():
            del parts.links[each]
            if each.parent_component() is parts.unnamed_links:
                del parts.unnamed_links[each.index()]
            _forget(parts, each)
        for place in self._nodes:
            place.parts.disown(held_ids(node := place.node))
            del place.parts.nodes[place.name]
            _forget(place.parts, node)
        for scenarios, parts in self._sets.items():
            del parts.scenarios[next(name for name, item in parts.scenarios.items() if item is scenarios)]
            parts.edited()
        for child in self._subgraphs:
            if (parent := child.parent) is not None:
                parent.disown(child.owners)
                del parent.subgraphs[child.name]
                _forget(parent, child.root)
                child.parent, child.handle = None, None
        for component in self._whole:
            for parts in self._tree:
                if component.is_indexed() and component.parent_block() is parts.root:
                    _forget(parts, component)


def _forget(parts: Parts, item: Any) -> None:
    """Free a component's name. A member of an indexed one keeps its place there."""
    if item.parent_component() is item and item.parent_block() is parts.root:
        parts.components = {name: entry for name, entry in parts.components.items() if entry[0] is not item}
        parts.root.del_component(item)
    parts.edited()
