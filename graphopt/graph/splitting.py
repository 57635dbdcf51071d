"""A plain Pyomo model as a graph whose nodes refer to its variables and constraints."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from itertools import chain
from numbers import Integral, Number
from typing import Any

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
        return {name_of[id(variable)] for variable in variables} or {names[0]}

    variables: dict[str, list[Any]] = defaultdict(list)
    constraints: dict[str, list[Any]] = defaultdict(list)
    links: list[Any] = []
    for name, variable in zip(names, contents.variables, strict=True):
        variables[name].append(variable)
    for row in contents.constraints:
        (links if len(found := names_in(relation_of(row))) > 1 else constraints[found.pop()]).append(row)
    terms: dict[str, dict[Any, list[Any]]] = defaultdict(lambda: defaultdict(list))
    opened: list[Any] = []
    whole = False
    for objective in contents.objectives:
        for term, found in _terms(objective.expr, names_in, opened):
            whole |= len(found) > 1
            if len(found) == 1:
                terms[found.pop()][objective.sense].append(term)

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
    known = contents.variables, contents.constraints, contents.objectives
    graph.origin = _Split(model, *known, list(graph.nodes.values()), opened, whole)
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


class _Split(Origin):
    """The model as it was cut. With `whole`, the nodes' objectives lack a term that spans them."""

    def __init__(
        self,
        model: Any,
        variables: list[Any],
        constraints: list[Any],
        objectives: list[Any],
        nodes: list[Any],
        opened: list[Any],
        whole: bool,
        changed: bool = False,
    ) -> None:
        self._model, self._variables, self._constraints = model, variables, constraints
        self._objectives, self._nodes, self._opened, self._whole = objectives, nodes, opened, whole
        self._watch, self._changed = Watch([*objectives, *opened], objectives), changed

    def models(self) -> Iterator[Any]:
        yield self._model

    def earlier(self) -> list[Origin]:
        return []

    def _has_another_objective(self, now: Contents) -> bool:
        return self._changed or not (identical(now.objectives, self._objectives) and self._watch.holds())

    def amend(self, scope: Scope) -> None:
        now, owners = Contents(self._model), scope.parts.owners
        if not identical(now.variables, self._variables):
            raise ModelError(
                "The model has gained or lost variables since it was split. Call from_model again."
            )
        scope.parameters += now.parameters
        scope.suffixes += now.suffixes
        scope.others += now.others
        if not identical(now.constraints, self._constraints):
            before, active = set(map(id, self._constraints)), set(map(id, now.constraints))
            scope.leave_out(row for row in self._constraints if id(row) not in active)
            added = (row for row in now.constraints if id(row) not in before)
            scope.links += [
                row for row in added if all(id(item) in owners for item in variables_in(relation_of(row)))
            ]
        changed = self._has_another_objective(now)
        # The nodes' objectives do not have its scaling factor.
        scaled = any(item in suffix for suffix in now.suffixes for item in now.objectives)
        if any(id(self._nodes[0]) in graph.owners for graph in scope.overriding) or not (
            changed or scaled or self._whole
        ):
            return
        if all(id(node) in owners for node in self._nodes):
            scope.leave_out(
                node.component(name) for node in self._nodes for name in ("objective", "objective_")
            )
            scope.objectives += now.objectives
        elif changed:
            raise ModelError("The model's objective has changed since it was split. Call from_model again.")

    def copied(self, twin: Callable[[Any], Any]) -> Origin:
        listed = self._variables, self._constraints, self._objectives, self._nodes, self._opened
        a, b, c, d, e = (list(map(twin, items)) for items in listed)
        return _Split(
            twin(self._model), a, b, c, d, e, self._whole, self._has_another_objective(Contents(self._model))
        )
