"""Joins the stages of scenario trees through the nodes' arrays.

For each variable of a scenario that its descendants are linked to, the nodes gain a *stand-in*. The scenario
and its descendants are then all linked to that, as any scenario is to a node. So each stage is a group like
any other, whose lanes may be on any rank, and the stand-ins go in the border.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ...compile.reading.model_arrays import ModelStructure
from ...compile.reading.nodes import Nodes
from ...compile.reading.read import ScalingFactors
from ...compile.reading.template import Group
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..results.outcome import StandIn, find
from ..store.active_model import ActiveModel
from ..store.scenario_tree import TreeVariable, ancestors, leaf_counts

# A solve reuses the last one's layout only if it has the very same structure.
_widened: WeakKeyDictionary[ModelStructure, ModelStructure] = WeakKeyDictionary()


def with_stand_ins(
    nodes: Nodes, groups: list[Group], active_model: ActiveModel, comm: Communicator
) -> tuple[Nodes, list[Group]]:
    """The nodes with the stand-ins as their last variables, and the groups linked to those. Collective."""
    shared = list(dict.fromkeys(item for each in active_model.sets.values() for item in each.tree_variables))
    if not shared:
        return nodes, groups
    source, arrays = nodes.source, nodes.source.arrays
    counts = [len(item.owner) for item in shared]
    firsts = dict(zip(shared, (len(source.variables) + np.cumsum([0, *counts[:-1]])).tolist(), strict=True))
    with comm.together():
        groups = [_linked(group, firsts) for group in groups]
    leaves = leaf_counts(active_model.sets.values())
    groups = [replace(group, n_leaves=leaves[group.owner][group.scenarios]) for group in groups]

    def extended(own: Floats, of_groups: list[Floats]) -> Floats:
        """A column of the nodes, and below it the numbers of the variables that the stand-ins stand for."""
        column = np.vstack([own, np.zeros((sum(counts), 1))])
        for group, matrix in zip(groups, of_groups, strict=True):
            group.pass_to_stand_ins(matrix, column)
        comm.add_up(column[len(own) :])
        return column

    scales = source.scales
    if comm.any(scales is not None or any(group.source.scales for group in groups)):
        scales = scales or ScalingFactors(np.ones(arrays.lower.shape), np.ones(arrays.row_lower.shape))
        factors = [
            each.scales.variables if each.scales else np.ones((len(each.variables), 1))
            for each in (group.source for group in groups)
        ]
        scales = scales._replace(variables=extended(scales.variables, factors))
    unbounded = np.full((sum(counts), 1), np.inf)
    arrays = replace(
        arrays,
        structure=_with_more_variables(arrays.structure, sum(counts)),
        initial_values=extended(arrays.initial_values, [g.source.arrays.initial_values for g in groups]),
        lower=np.vstack([arrays.lower, -unbounded]),
        upper=np.vstack([arrays.upper, unbounded]),
    )
    variables = list(source.variables)
    for item, count in zip(shared, counts, strict=True):
        variables += [StandIn(f"{item.owner.name}[:].{item.name}")] * count
    homes = np.repeat([active_model.node_of_set[item.owner] for item in shared], counts)
    source = replace(source, arrays=arrays, variables=variables, scales=scales)
    return replace(nodes, source=source, node_of=np.append(nodes.node_of, homes)), groups


def _linked(group: Group, firsts: dict[TreeVariable, int]) -> Group:
    """`firsts` has the place of each variable's stand-in for scenario 0."""
    own = [(item.on(group.model), item) for item in firsts if item.owner is group.owner]
    if not (pairs := group.owner.tree_pairs(group.model) + own):
        return group
    places = find(group.source.variables, [variable for variable, _ in pairs], "variable")
    stand_ins = [firsts[item] + ancestors(group.owner, group.scenarios, item.owner) for _, item in pairs]
    return replace(
        group, linked=np.append(group.linked, places), stand_ins=np.array(stand_ins), n_passed_on=len(own)
    )


def _with_more_variables(structure: ModelStructure, count: int) -> ModelStructure:
    n = structure.n_variables
    if structure not in _widened or _widened[structure].n_variables != n + count:
        terms = [replace(item, leaves=item.leaves + count * (item.leaves >= n)) for item in structure.terms]
        _widened[structure] = replace(structure, terms=terms, n_variables=n + count)
    return _widened[structure]
