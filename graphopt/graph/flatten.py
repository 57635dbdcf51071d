"""A graph as one Pyomo model."""

from typing import Any

import pyomo.environ as pyo

from ..compile.read import Contents
from .components import attach
from .parts import Parts


def flatten(parts: Parts, copy: bool) -> Any:
    """Each node and scenario, the links, and one objective."""
    flat = parts.root.clone() if copy else _view(parts)

    def own(component: Any) -> Any:
        return flat.find_component(component) if copy else component

    terms = [(name, item, 1.0) for name, node in parts.nodes.items() for item in _objectives(own(node))]
    n_of_nodes = len(terms)
    for name, scenarios in parts.scenarios.items():
        block = attach(flat, name, pyo.Block(concrete=True))
        for index, (model, weight) in enumerate(scenarios.models()):
            block.add_component(f"scenario{index}", model)
            terms += [(name, item, weight) for item in _objectives(model)]
            ties = attach(model, "links", pyo.ConstraintList(starting_index=0))
            for variable, target in scenarios.linked_pairs(model):
                ties.add(variable - own(target) == 0)

    senses = [(name, item.sense) for name, item, _ in terms]
    sense = pyo.maximize if parts.maximises(senses[:n_of_nodes], senses[n_of_nodes:]) else pyo.minimize
    if parts.objective is None:
        total = pyo.quicksum(weight * item.expr for _, item, weight in terms)
    else:
        total = own(parts.objective).expr
        if copy:
            flat.del_component(own(parts.objective))
    for _, item, _ in terms[0 if copy else n_of_nodes :]:
        item.deactivate()
    attach(flat, "objective", pyo.Objective(expr=total, sense=sense))
    return flat


def _objectives(block: Any) -> list[Any]:
    return list(block.component_data_objects(pyo.Objective, active=True))


def _view(parts: Parts) -> Any:
    """Solvers see references to the variables and constraints. Users see the nodes, as plain attributes."""
    flat, root = pyo.ConcreteModel("graph"), parts.root
    # Components hold only weak references to their blocks, so the view also keeps the root alive.
    vars(flat).update({item.local_name: item for item in (parts.links, *parts.nodes.values())}, _root=root)
    contents = Contents.of(root, allowed=(pyo.SOSConstraint,))
    special = list(root.component_data_objects(pyo.SOSConstraint, active=True))
    for name, ctype, items in (
        ("variables", pyo.Var, contents.variables),
        ("constraints", pyo.Constraint, contents.constraints),
        ("sos_constraints", pyo.SOSConstraint, special),
    ):
        if items:
            attach(flat, name, pyo.Reference(items, ctype=ctype))
    return flat
