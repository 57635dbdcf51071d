"""A graph as one Pyomo model."""

from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData

from ...compile.reading.contents import Contents, Holder, refuse
from ...compile.reading.read import SCALING_SUFFIX
from ...solvers.process import paused_collection
from .active_model import ActiveModel
from .components import attach, members
from .copying import Copier
from .graph_data import GraphData
from .origins import own_origins
from .scenario_tree import ancestors
from .scenarios import ScenarioComponent, Scenarios


class FlatScenario(NamedTuple):
    """One scenario is written out as a Pyomo model of its own, with links to the nodes."""

    owner: Scenarios
    number: int
    model: Any
    #: What the model held before it got its links.
    contents: Contents
    #: Its linked variables, and their links.
    copies: list[Any]
    links: list[Any]


class Completion(NamedTuple):
    """What a flattened graph has in place of its sets of scenarios."""

    scenarios: list[FlatScenario]
    #: By the `id` of each total's row, the constraint that spells out its sum.
    sums: dict[int, Any]


def view(graph_data: GraphData) -> Any:
    """Return the graph as a model that shares its components.

    Solvers see references to the variables and constraints. Users see the nodes, as plain attributes.
    """
    with paused_collection:
        flat, roots = pyo.ConcreteModel("graph"), [*_shared_models(graph_data), graph_data.root]
        # Assigning a component would move it to this block, so these names bypass `Block.__setattr__`.
        for root in roots:
            vars(flat).update(root.component_map((pyo.Block, pyo.Constraint)).items())
        # Components hold only weak references to their blocks, so the view also keeps those alive.
        flat._roots = [root.model() for root in roots]
        fill_view(flat, ActiveModel(graph_data))
    return flat


def fill_view(flat: Any, active_model: ActiveModel) -> Completion:
    """Give an empty model references to all that counts in a solve, and a model for each scenario."""
    refuse(active_model.others, allowed=(pyo.SOSConstraint,))
    variables = [variable for node in active_model.contents for variable in node.variables]
    sos_constraints = [row for each in active_model.others for row in each.values() if row.active]
    for name, ctype, items in (
        ("variables", pyo.Var, variables),
        ("constraints", pyo.Constraint, _stated_rows(active_model)),
        ("sos_constraints", pyo.SOSConstraint, sos_constraints),
    ):
        if items:
            attach(flat, name, pyo.Reference(items, ctype=ctype))
    if parameters := [item for each in active_model.parameters for item in each.sparse_values()]:
        # Persistent solvers look for them on the model, and a plain reference would not count as mutable.
        attach(flat, "parameters", pyo.Reference(parameters, ctype=_mutable_parameter))
    # A writer looks for suffixes on the model that it is given.
    for suffix in active_model.suffixes:
        if suffix.export_enabled() or suffix.local_name == SCALING_SUFFIX:
            if (merged := flat.component(suffix.local_name)) is None:
                merged = attach(
                    flat, suffix.local_name, pyo.Suffix(direction=suffix.direction, datatype=suffix.datatype)
                )
            merged.update(
                (key, value)
                for key, value in suffix.items()
                if getattr(key, "ctype", pyo.Objective) is not pyo.Objective
            )
    return _complete(flat, active_model)


def _mutable_parameter(index: Any, ctype: Any) -> Any:
    return pyo.Param(index, mutable=True, within=pyo.Any)


class FlatCopy:
    """A graph as an independent `model`. The nodes stay blocks, so that transformations can work on them."""

    def __init__(self, graph_data: GraphData) -> None:
        self._copier = Copier()
        graph_data = self._copier(graph_data)
        active_model, self.model = ActiveModel(graph_data), graph_data.root
        for model in _shared_models(graph_data):
            if model.parent_block() is None:
                attach(self.model, "source", model)
        kept = set(map(id, _stated_rows(active_model)))
        for node in [block for block in self.model.component_objects(pyo.Block) if isinstance(block, Holder)]:
            # What these refer to is in the model too.
            for reference in [
                item for item in node.component_objects(descend_into=False) if item.is_reference()
            ]:
                node.del_component(reference)
        everything = Contents(self.model)
        self._scenarios = _complete(self.model, active_model).scenarios
        for row in everything.constraints + everything.objectives:
            if id(row) not in kept:
                row.deactivate()

    def twins(self, item: Any) -> list[Any]:
        """Return the scalars that stand here for components, a scenario set's component, or expressions."""
        if not isinstance(item, ScenarioComponent):
            return list(map(self._copier.translated, members(item)))
        owner, found = self._copier.find(item.scenarios), []
        for each in (each for each in self._scenarios if each.owner is owner):
            scalars = members(owner.component(each.model, item.name))
            links = dict(zip(map(id, each.copies), each.links, strict=True))
            found += [links[id(part)] for part in scalars] if item.is_link else scalars
        return found


def _shared_models(graph_data: GraphData) -> list[BlockData]:
    """Return the models whose components a regrouped or split graph refers to."""
    return list(dict.fromkeys(model for origin in own_origins(graph_data) for model in origin.models()))


def _stated_rows(active_model: ActiveModel) -> list[Any]:
    """Return the constraints and the links, without the rows of totals."""
    n_nodes = len(active_model.nodes) - len(active_model.node_of_set)
    return [row for node in active_model.contents[:n_nodes] for row in node.constraints] + active_model.links


def _complete(flat: Any, active_model: ActiveModel) -> Completion:
    """Add a model for each scenario, the sums over those, and the one objective."""
    terms = [item.expr for node in active_model.contents for item in node.objectives]
    terms += [item.expr for item in active_model.objectives]
    senses, found, sums = [], [], {}
    weighted = {scenarios: list(scenarios.models()) for scenarios in active_model.sets.values()}
    for name, scenarios in active_model.sets.items():
        block, use = attach(flat, name, pyo.Block(concrete=True)), active_model.uses[name]
        for total in use.totals:
            shares = (weight * scenarios.summed(model, total.name) for model, weight in weighted[scenarios])
            definition = pyo.Constraint(expr=pyo.quicksum(shares) - total.variable == 0)
            sums[id(total.row)] = attach(block, f"total_{total.name}", definition)
        for index, (model, weight) in enumerate(weighted[scenarios]):
            block.add_component(f"scenario{index}", model)
            contents, pairs = Contents(model), scenarios.linked_pairs(model)
            for variable, earlier in scenarios.tree_pairs(model):
                (number,) = ancestors(scenarios, np.array([index]), earlier.owner)
                pairs.append((variable, earlier.on(weighted[earlier.owner][number][0])))
            for item in contents.objectives:
                if use.keeps_objectives:
                    terms.append(weight * item.expr)
                    senses.append((name, item.sense))
                item.deactivate()
            ties = attach(model, "links", pyo.ConstraintList(starting_index=0))
            links = [ties.add(variable - target == 0) for variable, target in pairs]
            found.append(
                FlatScenario(scenarios, index, model, contents, [variable for variable, _ in pairs], links)
            )
    sense = pyo.maximize if active_model.maximises(senses) else pyo.minimize
    if (own := active_model.graph_data.objective) is not None and own.parent_block() is flat:
        flat.del_component(own)
    attach(flat, "objective", pyo.Objective(expr=pyo.quicksum(terms), sense=sense))
    return Completion(found, sums)
