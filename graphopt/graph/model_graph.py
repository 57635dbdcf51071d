"""The graph of nodes and links."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any

import networkx as nx
import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.core.base.block import BlockData
from pyomo.core.expr import EqualityExpression, InequalityExpression, RangedExpression
from pyomo.core.expr.numeric_expr import NumericValue

from ..errors import ModelError
from ..solvers import Solver
from ..solvers.comm import Communicator
from ..solvers.pynumero import FlatNLP
from ..solvers.start import starting_point
from .components import paired, variables_in
from .flatten import flatten
from .parts import Parts
from .scenarios import Scenarios
from .solution import Progress, Solution
from .solve import compile_graph, solve, solver_or_default

_RELATIONS = (EqualityExpression, InequalityExpression, RangedExpression)


class ModelGraph:
    """Nodes, each a Pyomo block with its own variables, constraints and objective, and links between them."""

    def __init__(self) -> None:
        self._parts = Parts()

    def __repr__(self) -> str:
        return f"ModelGraph({self.num_nodes} nodes, {len(self.links)} links)"

    @property
    def nodes(self) -> Mapping[str, Any]:
        """The nodes that `add_node` made, by name."""
        return MappingProxyType(self._parts.nodes)

    @property
    def scenarios(self) -> Mapping[str, Scenarios]:
        return MappingProxyType(self._parts.scenarios)

    @property
    def links(self) -> list[Any]:
        """The links that `link` made, as Pyomo constraints."""
        return list(self._parts.links.values())

    @property
    def num_nodes(self) -> int:
        """The number of nodes, with each scenario counted as one."""
        return len(self.nodes) + sum(map(len, self.scenarios.values()))

    def add_node(self, name: str, model: Any = None) -> Any:
        """Add an empty Pyomo block, or adopt a `ConcreteModel`, and return it."""
        self._check_name(name)
        if model is None:
            model = pyo.Block(concrete=True)
        elif not isinstance(model, BlockData) or not model.is_constructed():
            raise ModelError(f"Node {name} needs a ConcreteModel, not {type(model).__name__}")
        elif model.parent_block() is not None:
            raise ModelError(
                f"The model given for node {name} is already in use as {model.name}. Add a clone() of it."
            )
        self._parts.add_node(name, model)
        return model

    def add_scenarios(
        self,
        name: str,
        template: Any,
        data: Mapping[str, ArrayLike] | None = None,
        links: Mapping[str, Any] | None = None,
        weights: ArrayLike | None = None,
        count: int | None = None,
    ) -> Scenarios:
        """Add many alike nodes that cost no Python object each.

        Args:
            template: A Pyomo model, taken as it stands now, or a function that builds scenario number i.
            data: By component name, a row for each scenario: the values of a mutable `Param` or a fixed
                `Var`, or the start of a free `Var`.
            links: By name, variables of the template, each with the node's variable that it equals.
            weights: The factor on each scenario's objective; 1 by default.
            count: The number of scenarios, if neither data nor weights show it.
        """
        self._check_name(name)
        scenarios = Scenarios(
            name, template, {} if data is None else data, {} if links is None else links, weights, count
        )
        self._check_variables(scenarios.targets, f"A link of {name}")
        self._parts.scenarios[name] = scenarios
        return scenarios

    def link(self, relations: Any) -> Any:
        """Add a relation over the nodes' variables and return its link, or an iterable and return a list."""
        single = not isinstance(relations, Iterable)
        listed = [relations] if single else list(relations)
        for relation in listed:
            if isinstance(relation, bool | np.bool_):
                raise ModelError(
                    f"A link needs a relation, and got {relation}. Pyomo turns == between indexed variables "
                    "into a boolean: use graph.link_equal(a, b) for those."
                )
            if not isinstance(relation, _RELATIONS):
                raise ModelError(
                    f"A link needs a relation (==, <=, >= or pyo.inequality), not {type(relation).__name__}"
                )
            if np.any(getattr(relation, "strict", False)):
                raise ModelError(f"A link needs <= or >=, not the strict inequality {relation}")
            self._check_variables(variables_in(relation), "A link")
        links = [self._parts.links.add(relation) for relation in listed]
        return links[0] if single else links

    def link_equal(self, first: Any, second: Any) -> list[Any]:
        """Link two variables, indexed or not, member by member. Each link's body is first − second."""
        return list(self.link(left - right == 0 for left, right in paired(first, second, "link_equal")))

    def set_objective(self, expr: Any, sense: Any = pyo.minimize) -> None:
        """Replace the sum of the nodes' objectives. An `expr` of None brings that sum back."""
        if sense not in (pyo.minimize, pyo.maximize):
            raise ModelError(f"The sense must be pyo.minimize or pyo.maximize, not {sense!r}")
        if expr is not None:
            if not isinstance(expr, Real | NumericValue):
                raise ModelError(f"The objective must be a scalar expression, not {type(expr).__name__}")
            self._check_variables(variables_in(expr), "The objective")
        self._parts.set_objective(expr, sense)

    def to_networkx(self) -> "nx.Graph[Any]":
        """The names of nodes and scenario sets, joined to the links that touch them.

        Each vertex has a `kind`: "node", "scenarios" or "link". A set is joined directly to its nodes.
        """
        graph: nx.Graph[Any] = nx.Graph()
        graph.add_nodes_from(self.nodes, kind="node")
        graph.add_nodes_from(self.scenarios, kind="scenarios")
        graph.add_nodes_from(self.links, kind="link")
        node_of = self._parts.node_of
        graph.add_edges_from(
            (link, node_of(variable)) for link in self.links for variable in variables_in(link.expr)
        )
        graph.add_edges_from(
            (name, node_of(target)) for name, item in self.scenarios.items() for target in item.targets
        )
        return graph

    def flatten(self, copy: bool = False) -> Any:
        """One `ConcreteModel` for any Pyomo solver: a view that shares the nodes' variables, or a copy."""
        return flatten(self._parts, copy)

    def to_nlp(self) -> FlatNLP:
        """The graph as a PyNumero `NLP` to minimise, with equal variables merged and fixed ones gone."""
        nlp = compile_graph(self._parts, Communicator())[0].nlp
        with np.errstate(all="ignore"):
            return FlatNLP(nlp, starting_point(nlp))

    def solve(
        self,
        solver: Solver | None = None,
        *,
        check: bool = True,
        callback: Callable[[Progress], bool | None] | None = None,
        verbose: bool = False,
        warm_start: bool = True,
    ) -> Solution:
        """Solve, and load the values into the nodes' variables.

        Args:
            solver: `SchurSolver()` by default.
            check: Raise a `SolveError` if the solve fails. Otherwise the solution's status says so.
            callback: Called with each iterate. If it returns True, the solve stops there.
            verbose: Print a line for each iterate, and where the time went.
            warm_start: Start from the last solution's duals too, if the variables still have its values.
        """
        return solve(self._parts, solver_or_default(solver), check, callback, verbose, warm_start)

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"A node's name must be a string that is not empty, not {name!r}")
        if name in self._parts.nodes or name in self._parts.scenarios:
            raise ModelError(f"The graph already has a node named {name}")

    def _check_variables(self, variables: Iterable[Any], user: str) -> None:
        for variable in variables:
            if self._parts.node_of(variable) is None:
                raise ModelError(f"{user} uses {variable}, which is not a variable on a node of this graph")
