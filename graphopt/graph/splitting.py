"""A plain Pyomo model as a graph whose nodes refer to its variables and constraints."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from itertools import chain
from numbers import Integral, Number
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.common.numeric_types import native_types
from pyomo.core.base.block import BlockData
from pyomo.core.expr import DivisionExpression, NegationExpression, ProductExpression, SumExpression
from scipy.sparse import csr_array

from ..compile.contents import Contents, Holder
from ..compile.read import relation_of
from ..compile.watch import Watch, identical
from ..errors import ModelError
from .components import attach, variables_in
from .editing import check_name
from .origins import Origin
from .partitioning import balanced_labels
from .parts import Parts
from .regrouping import part_name
from .scope import Scope


def split(model: Any, parts: Any, depth: int, imbalance: float) -> Parts:
    if not isinstance(model, BlockData) or not model.is_constructed():
        raise ModelError(f"from_model needs a ConcreteModel, not {type(model).__name__}")
    contents = Contents(model)
    if not contents.variables:
        raise ModelError("The model has no variables")
    names = list(map(part_name, _labels(model, contents, parts, depth, imbalance)))
    name_of = dict(zip(map(id, contents.variables), names, strict=True))

    def names_in(expression: Any) -> set[str]:
        variables = list(variables_in(expression))
        for variable in (variable for variable in variables if id(variable) not in name_of):
            raise ModelError(f"The model uses the variable {variable.name}, which is not on it")
        return {
            name_of[id(item)] for item in [item for item in variables if not item.fixed] or variables[:1]
        } or {names[0]}

    variables: dict[str, list[Any]] = defaultdict(list)
    constraints: dict[str, list[Any]] = defaultdict(list)
    terms: dict[str, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    cut = _Cut(contents.variables, contents.constraints, contents.objectives, [], [], [], [])
    borrowed: dict[tuple[str, int], Any] = {}
    links, whole, any_fixed = [], False, any(variable.fixed for variable in contents.variables)

    def home(expression: Any, found: set[str]) -> str:
        (name,) = found
        for variable in variables_in(expression) if any_fixed else ():
            if name_of[id(variable)] != name:
                borrowed[name, id(variable)] = variable
        return name

    for name, variable in zip(names, contents.variables, strict=True):
        variables[name].append(variable)
    for row in contents.constraints:
        if len(found := names_in(relation := relation_of(row))) > 1:
            links.append(row)
        else:
            constraints[home(relation, found)].append(row)
    for objective in contents.objectives:
        for term, found in _terms(objective.expr, names_in, cut.opened):
            whole |= len(found) > 1
            if len(found) == 1:
                terms[home(term, found)][objective.sense].append(term)

    graph = Parts()
    for name, own in variables.items():
        check_name(graph, name)
        node = attach(graph.root, name, Holder(concrete=True))
        node.variables = pyo.Reference(own, ctype=pyo.Var)
        node.constraints = pyo.Reference(constraints[name], ctype=pyo.Constraint)
        for sense, listed in terms[name].items():
            attach(node, "objective", pyo.Objective(expr=pyo.quicksum(listed), sense=sense))
        graph.add_node(name, node)
    graph.links = dict.fromkeys(links)
    cut.nodes.extend(graph.nodes.values())
    cut.borrowers.extend(graph.nodes[name] for name, _ in borrowed)
    cut.borrowed.extend(borrowed.values())
    graph.origin = _Split(model, cut, whole)
    return graph


def _labels(model: Any, contents: Contents, parts: Any, depth: int, imbalance: float) -> list[Hashable]:
    if callable(parts):
        return list(map(parts, contents.variables))
    if isinstance(parts, Number):
        index = {
            id(variable): place for place, variable in enumerate(contents.variables) if not variable.fixed
        }

        def places(expression: Any) -> set[int]:
            return {index[id(variable)] for variable in variables_in(expression) if id(variable) in index}

        edges = [sorted(places(relation_of(row))) for row in contents.constraints]
        edges += [sorted(found) for item in contents.objectives for _, found in _terms(item.expr, places, [])]
        columns, size = list(chain.from_iterable(edges)), len(contents.variables)
        incidence = csr_array(
            (np.ones(len(columns)), columns, np.cumsum([0, *map(len, edges)])), (len(edges), size)
        )
        return list(balanced_labels(incidence, np.ones(size), parts, imbalance).tolist())  # type: ignore[arg-type]
    if parts is not None:
        raise ModelError(f"parts must be a number, or a function from a variable to its label, not {parts!r}")
    if not isinstance(depth, Integral) or depth < 1:
        raise ModelError(f"The depth must be a whole number, at least 1, not {depth!r}")
    main = "main"
    while hasattr(model, main):
        main += "_"

    @cache
    def label(block: Any) -> str:
        above = [block]
        while above[-1] is not model and above[-1] is not None:
            above.append(above[-1].parent_block())
        chosen = above[max(0, len(above) - 1 - depth)]
        return main if chosen is model else str(chosen.getname(True, relative_to=model))

    return [label(variable.parent_block()) for variable in contents.variables]


def _terms(
    expression: Any, places: Callable[[Any], set[Any]], opened: list[Any]
) -> Iterator[tuple[Any, set[Any]]]:
    """Additive terms, each with its places, as few as can be. `opened` gains the named ones cut up."""
    pending = [(expression, 1)]
    while pending:
        term, factor = pending.pop()
        if len(found := places(term)) > 1:
            if term.is_named_expression_type():
                opened.append(term)
                pending.append((term.expr, factor))
                continue
            if isinstance(term, SumExpression | NegationExpression):
                sign = -1 if isinstance(term, NegationExpression) else 1
                pending += [(argument, sign * factor) for argument in reversed(term.args)]
                continue
            if isinstance(term, ProductExpression | DivisionExpression):
                left, right = term.args
                if _is_constant(right):
                    pending.append(
                        (left, factor / right if isinstance(term, DivisionExpression) else factor * right)
                    )
                    continue
                if _is_constant(left) and isinstance(term, ProductExpression):
                    pending.append((right, factor * left))
                    continue
        yield factor * term, found


def _is_constant(term: Any) -> bool:
    return term.__class__ in native_types or not term.is_potentially_variable()


class _Cut(NamedTuple):
    """The model's components when it was split."""

    variables: list[Any]
    constraints: list[Any]
    objectives: list[Any]
    nodes: list[Any]
    #: The named expressions whose terms went to different nodes.
    opened: list[Any]
    #: Side by side: a node, and a fixed variable of another that it reads as a constant.
    borrowers: list[Any]
    borrowed: list[Any]


class _Split(Origin):
    def __init__(self, model: Any, cut: _Cut, whole: bool, changed: bool = False) -> None:
        """With `whole`, the nodes' objectives lack a term that spans them."""
        self._model, self._cut, self._whole, self._changed = model, cut, whole, changed
        self._watch = Watch(cut.objectives + cut.opened, cut.objectives)

    def models(self) -> Iterator[Any]:
        yield self._model

    def earlier(self) -> list[Origin]:
        return []

    def amend(self, scope: Scope) -> None:
        now, cut, owners = Contents(self._model), self._cut, scope.parts.owners
        if not identical(now.variables, cut.variables):
            raise ModelError(
                "The model has gained or lost variables since it was split. Call from_model again."
            )
        for variable in (variable for variable in cut.borrowed if not variable.fixed):
            raise ModelError(f"{variable.name} was fixed when the model was split. Call from_model again.")
        pairs = zip(cut.borrowers, cut.borrowed, strict=True)
        if absent := {
            id(item): item for node, item in pairs if id(node) in owners and id(item) not in owners
        }:
            scope.contents[0].variables += absent.values()
        scope.parameters += now.parameters
        scope.suffixes += now.suffixes
        scope.others += now.others
        if not identical(now.constraints, cut.constraints):
            before, active = set(map(id, cut.constraints)), set(map(id, now.constraints))
            scope.leave_out(row for row in cut.constraints if id(row) not in active)
            added = (row for row in now.constraints if id(row) not in before)
            scope.links += [
                row for row in added if all(id(item) in owners for item in variables_in(relation_of(row)))
            ]
        if not any(id(cut.nodes[0]) in graph.owners for graph in scope.overriding):
            self._amend_objective(scope, now)

    def _amend_objective(self, scope: Scope, now: Contents) -> None:
        """The model's own objective stands in where the nodes' do not add up to it, or lack its scaling."""
        changed, nodes = self._has_another_objective(now), self._cut.nodes
        if (
            changed
            or self._whole
            or any(item in suffix for suffix in now.suffixes for item in now.objectives)
        ):
            if all(id(node) in scope.parts.owners for node in nodes):
                scope.leave_out(
                    node.component(name) for node in nodes for name in ("objective", "objective_")
                )
                scope.objectives += now.objectives
            elif changed:
                raise ModelError(
                    "The model's objective has changed since it was split. Call from_model again."
                )

    def _has_another_objective(self, now: Contents) -> bool:
        return self._changed or not (identical(now.objectives, self._cut.objectives) and self._watch.holds())

    def copied(self, twin: Callable[[Any], Any]) -> Origin:
        cut = _Cut(*(list(map(twin, items)) for items in self._cut))
        return _Split(twin(self._model), cut, self._whole, self._has_another_objective(Contents(self._model)))
