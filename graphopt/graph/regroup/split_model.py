"""Keeps a graph in step with the Pyomo model that it was split from."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import pyomo.environ as pyo
from pyomo.common.numeric_types import native_types
from pyomo.core.expr import DivisionExpression, NegationExpression, ProductExpression, SumExpression

from ...compile.expressions.edit_detector import EditDetector, identical
from ...compile.reading.contents import Contents
from ...compile.reading.read import SCALING_SUFFIX, relation_of
from ...errors import ModelError
from ..store.active_model import ActiveModel
from ..store.components import attach, variables_in, variables_of
from ..store.graph_data import GraphData
from ..store.origins import Origin, is_within

_AGAIN = "Call from_model again."


class Homes:
    """This finds the nodes that an expression needs. A fixed variable is a constant, wherever it lives."""

    def __init__(self, nodes: list[Any]) -> None:
        self.nodes = nodes
        self._node_of = {id(variable): node for node in nodes for variable in node.variables.values()}
        self._any_fixed = any(variable.fixed for node in nodes for variable in node.variables.values())
        self._borrowed: dict[tuple[Any, int], Any] = {}

    def of(self, expression: Any) -> set[Any]:
        """Return the nodes of an expression's free variables. With none, any one node will do."""
        variables = list(variables_in(expression))
        free = [variable for variable in variables if not variable.fixed]
        for variable in free:
            if id(variable) not in self._node_of:
                raise ModelError(f"The model uses the variable {variable.name}, which is not on it")
        self._any_fixed |= len(free) < len(variables)
        homes = {self._node_of.get(id(item), self.nodes[0]) for item in free or variables[:1]}
        return homes or {self.nodes[0]}

    def settle(self, expression: Any, found: set[Any]) -> Any:
        """Return the one node that was `found` for an expression, and note what it borrows from others."""
        (node,) = found
        for variable in variables_in(expression) if self._any_fixed else ():
            if self._node_of.get(id(variable)) is not node:
                self._borrowed[node, id(variable)] = variable
        return node

    def borrowed(self) -> list[list[Any]]:
        """Return pairs of a node and a fixed variable that it reads from elsewhere."""
        return [[node, variable] for (node, _), variable in self._borrowed.items()]


def additive_terms(
    expression: Any, places: Callable[[Any], set[Any]], opened: list[Any]
) -> Iterator[tuple[Any, set[Any]]]:
    """Split an expression into additive terms, only as far as is needed to separate its nodes.

    Args:
        expression: An objective's expression.
        places: Gives the nodes, or other places, that a term reads.
        opened: This list gains the named expressions that had to be split.

    Yields:
        Each term, with its places.
    """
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


@dataclass(eq=False)
class SplitModel(Origin):
    """The origin of a graph that `from_model` made. It passes later edits of the model on to the graph."""

    model: Any
    #: A block of the graph, for the objective's terms that span nodes.
    costs: Any
    nodes: list[Any]
    #: The variables and the constraints that the model had when it was split.
    variables: list[Any]
    constraints: list[Any]
    #: Pairs of a node and a fixed variable of another, which its constraints read as a constant.
    borrowed: list[list[Any]]
    #: The model's objectives when their terms were last dealt out, and the named expressions cut up.
    objectives: list[Any] = field(default_factory=list)
    opened: list[Any] = field(default_factory=list)
    #: The objectives that those terms went to, and what they borrow.
    dealt: list[Any] = field(default_factory=list)
    borrowed_for_costs: list[list[Any]] = field(default_factory=list)

    #: The constraints that the model has gained since, each with its node, or with None if it is a link.
    late: list[list[Any]] = field(default_factory=list)
    #: All that it has ever gained. An aggregate keeps referring to those that the model loses again.
    ever_late: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._detect_objective_edits()

    def _detect_objective_edits(self) -> None:
        self._model_edits = EditDetector(self.objectives + self.opened, self.objectives)
        self._own_edits = EditDetector(self.dealt, self.dealt)

    def models(self) -> Iterator[Any]:
        yield self.model

    def earlier(self) -> list[Origin]:
        return []

    def late_links(self) -> list[Any]:
        self._now = Contents(self.model)
        #: Late constraints with a free variable that is on no node. A solve reports them.
        self._strays: list[Any] = []
        if self.late or not identical(self._now.constraints, self.constraints):
            self._place_late_constraints()
        return [row for row, node in self.late if node is None]

    def _place_late_constraints(self) -> None:
        """Put each constraint that the model has gained on the one node that it needs, or among the links."""
        homes, original, late = Homes(self.nodes), set(self.constraints), []
        for row in (row for row in self._now.constraints if row not in original):
            try:
                node, *others = homes.of(relation_of(row))
            except ModelError:
                self._strays.append(row)
            else:
                late.append([row, None if others else node])
        before, after = ({(row, node) for row, node in pairs} for pairs in (self.late, late))
        for node in {node for _, node in before ^ after if node is not None}:
            rows = [row for row in node.constraints.values() if (row, node) not in before]
            node.del_component("constraints")
            node.constraints = pyo.Reference(
                rows + [row for row, own in late if own is node], ctype=pyo.Constraint
            )
        self.late = late
        self.ever_late = list(dict.fromkeys(self.ever_late + [row for row, _ in late]))

    def update(self) -> None:
        now = self._now
        if not identical(now.variables, self.variables):
            raise ModelError(f"The model has gained or lost variables since it was split. {_AGAIN}")
        for _, variable in self.borrowed + self.borrowed_for_costs:
            if not variable.fixed:
                raise ModelError(f"{variable.name} was fixed when the model was split. {_AGAIN}")
        if not (identical(now.objectives, self.objectives) and self._model_edits.unchanged()):
            if not (
                self._own_edits.unchanged()
                and all(item.active and item.parent_block() is not None for item in self.dealt)
            ):
                raise ModelError(f"Both the model's objective and a node's have been edited. {_AGAIN}")
            self._deal(now.objectives)
        # The graph's objectives take the scaling factor of the model's.
        root = self.costs.parent_block()
        root.del_component(SCALING_SUFFIX)
        scaling = (suffix for suffix in now.suffixes if suffix.local_name == SCALING_SUFFIX)
        if factors := [suffix[item] for suffix in scaling for item in now.objectives if item in suffix]:
            attach(root, SCALING_SUFFIX, pyo.Suffix()).update((item, min(factors)) for item in self.dealt)

    def _deal(self, objectives: list[Any]) -> None:
        """Split the model's objectives into terms, and give each node an objective of its own terms."""
        if len(senses := {item.sense for item in objectives}) > 1:
            raise ModelError("The model has active objectives of both senses")
        homes, opened = Homes(self.nodes), list[Any]()
        terms: dict[frozenset[Any], list[Any]] = defaultdict(list)
        for objective in objectives:
            for term, found in additive_terms(objective.expr, homes.of, opened):
                terms[frozenset(found)].append(term)
                if len(found) == 1:
                    homes.settle(term, found)
        for item in (item for item in self.dealt if item.parent_block() is not self.costs):
            item.parent_block().del_component(item)
        self.costs.del_component("spanning")
        self.costs.spanning, self.dealt = pyo.ObjectiveList(), []
        for (node, *others), listed in terms.items():
            (sense,), total = senses, pyo.quicksum(listed)
            if others:
                self.dealt.append(self.costs.spanning.add(total, sense))
            else:
                self.dealt.append(attach(node, "objective", pyo.Objective(expr=total, sense=sense)))
        self.objectives, self.opened, self.borrowed_for_costs = objectives, opened, homes.borrowed()
        self._detect_objective_edits()

    def spanning_objectives(self, graph_data: GraphData) -> list[Any]:
        if any(id(self.nodes[0]) in graph.owners for graph in graph_data.overriding()):
            return []
        return [
            item
            for item in self.dealt
            if item.active and item.parent_block() is self.costs and is_within(item, graph_data)
        ]

    def amend(self, active_model: ActiveModel) -> None:
        now, owners = self._now, active_model.graph_data.owners
        active_model.parameters += now.parameters
        active_model.suffixes += now.suffixes
        active_model.others += now.others
        extra = self.spanning_objectives(active_model.graph_data)
        active_model.objectives += extra
        if self.ever_late or not identical(now.constraints, self.constraints):
            active = set(now.constraints)
            active_model.leave_out(row for row in self.constraints + self.ever_late if row not in active)
            if all(id(node) in owners for node in self.nodes):
                active_model.links += self._strays
            extra = extra + [row for row, _ in self.late if is_within(row, active_model.graph_data)]
        # A graph of some nodes may lack the fixed variables that they read. Its first node takes those.
        needed = [
            variable for node, variable in self.borrowed + self.borrowed_for_costs if id(node) in owners
        ]
        needed += [variable for row in extra for variable in variables_of(row) if variable.fixed]
        if absent := {id(item): item for item in needed if active_model.graph_data.place_of(item) is None}:
            active_model.contents[0].variables += absent.values()

    def copied(self, twin: Callable[[Any], Any]) -> Origin:
        def twins(item: Any) -> Any:
            return list(map(twins, item)) if isinstance(item, list) else twin(item)

        return SplitModel(*(twins(getattr(self, each.name)) for each in fields(self)))
