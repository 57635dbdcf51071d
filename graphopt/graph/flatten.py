"""A graph as one Pyomo model."""

from typing import Any

import pyomo.environ as pyo
from pyomo.core.base.component import ActiveComponent

from ..errors import ModelError
from .components import attach
from .parts import Parts


def flatten(parts: Parts, copy: bool) -> Any:
    """A block for each node and scenario, the links, and one objective."""
    nodes, links, objective = parts.nodes, parts.links, parts.objective
    if copy:
        flat = parts.root.clone()
        nodes = {name: flat.component(node.local_name) for name, node in nodes.items()}
        objective = None if objective is None else flat.component(objective.local_name)
    else:
        flat = pyo.ConcreteModel("graph")
        # Components only hold weak references to their blocks, so the view must keep those alive.
        flat.source = lambda root=parts.root: root
        attach(flat, "links", _reference(links))
        for node in nodes.values():
            _mirror(node, attach(flat, node.local_name, pyo.Block(concrete=True)))

    terms = [(name, item, 1.0) for name, node in nodes.items() for item in _objectives(node)]
    n_of_nodes = len(terms)
    for name, scenarios in parts.scenarios.items():
        block = attach(flat, name, pyo.Block(concrete=True))
        for index, (model, weight) in enumerate(scenarios.models()):
            block.add_component(f"scenario{index}", model)
            terms += [(name, item, weight) for item in _objectives(model)]
            ties = attach(model, "links", pyo.ConstraintList(starting_index=0))
            for own, target in scenarios.linked_pairs(model):
                ties.add(own - (flat.find_component(target) if copy else target) == 0)

    senses = [(name, item.sense) for name, item, _ in terms]
    maximise = parts.maximises(senses[:n_of_nodes], senses[n_of_nodes:])
    total = (
        pyo.quicksum(weight * item.expr for _, item, weight in terms) if objective is None else objective.expr
    )
    for _, item, _ in terms[0 if copy else n_of_nodes :]:
        item.deactivate()
    if copy and objective is not None:
        flat.del_component(objective)
    attach(flat, "objective", pyo.Objective(expr=total, sense=pyo.maximize if maximise else pyo.minimize))
    return flat


def _objectives(block: Any) -> list[Any]:
    return list(block.component_data_objects(pyo.Objective, active=True))


def _reference(component: Any) -> Any:
    members = dict(component.items())
    return (
        pyo.Reference(members, ctype=component.ctype) if component.is_indexed() else pyo.Reference(component)
    )


def _mirror(block: Any, view: Any) -> None:
    """Give `view` a reference to each variable and each constraint-like component of `block`."""
    for component in block.component_objects(descend_into=False):
        if component.ctype is pyo.Block:
            for child in component.values():
                _mirror(child, attach(view, child.local_name, pyo.Block(concrete=True)))
        elif component.ctype in (pyo.Var, pyo.Constraint, pyo.SOSConstraint):
            attach(view, component.local_name, _reference(component))
        elif (
            component.ctype not in (pyo.Objective, pyo.Suffix)
            and isinstance(component, ActiveComponent)
            and component.active
        ):
            raise ModelError(
                f"A view cannot hold {component.name}, a {component.ctype.__name__}. Use flatten(copy=True)."
            )
    if not block.active:
        view.deactivate()
