"""What a graph holds."""

from collections.abc import Iterable
from typing import Any

import pyomo.environ as pyo

from ..compile.read import kind_of
from ..errors import ModelError
from .components import attach
from .restart import Restart
from .scenarios import Scenarios


class Parts:
    """The nodes are blocks of one private model, which gives their components qualified names."""

    def __init__(self) -> None:
        self.root = pyo.ConcreteModel("graph")
        self.links = attach(self.root, "links", pyo.ConstraintList(starting_index=0))
        self.nodes: dict[str, Any] = {}
        self.scenarios: dict[str, Scenarios] = {}
        self.objective: Any = None
        self.restart: Restart | None = None
        self._names: dict[int, str] = {}

    def add_node(self, name: str, block: Any) -> None:
        self.nodes[name] = attach(self.root, name, block)
        self._names[id(block)] = name

    def set_objective(self, expr: Any, sense: Any) -> None:
        new = None if expr is None else pyo.Objective(expr=expr, sense=sense)
        if self.objective is not None:
            self.root.del_component(self.objective)
        self.objective = None if new is None else attach(self.root, "objective", new)

    def node_of(self, item: Any) -> str | None:
        """The name of the node that a component is on."""
        block = item.parent_block() if hasattr(item, "parent_block") else None
        while block is not None and id(block) not in self._names:
            block = block.parent_block()
        return None if block is None else self._names[id(block)]

    def describe(self, item: Any) -> str:
        if (node := self.node_of(item)) is not None:
            return f"{kind_of(item)} {item.name} of node {node}"
        if item is self.objective:
            return "objective of the graph"
        relation = str(item.expr)
        return f"link {item.name} ({relation if len(relation) <= 120 else relation[:117] + '...'})"

    def maximises(self, of_nodes: Iterable[tuple[str, Any]], of_scenarios: Iterable[tuple[str, Any]]) -> bool:
        """The graph's sense, given each objective's beside the name of its node."""
        if self.objective is not None:
            for name, _ in of_scenarios:
                raise ModelError(
                    f"set_objective would discard the objective of the scenarios {name}. "
                    "Use the nodes' objectives and the scenarios' weights, or deactivate the template's."
                )
            return bool(self.objective.sense == pyo.maximize)
        nodes = {sense == pyo.maximize: name for name, sense in [*of_nodes, *of_scenarios]}
        if len(nodes) > 1:
            raise ModelError(
                f"Node {nodes[True]} maximises and node {nodes[False]} minimises. "
                "Give them one sense, or state the graph's objective with graph.set_objective."
            )
        return True in nodes
