"""Recovers the multipliers of the links that made variables one.

They are what it takes to make the Lagrangian stationary in each copy of a variable.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..solvers.arrays import Floats, Ints
from .compiled import CompiledGraph
from .table import Table


class Multipliers(NamedTuple):
    """Those of the Lagrangian f + yᵀc, where f is minimised."""

    #: For each source, by row and lane.
    rows: list[Floats]
    #: For each group, by linked variable and lane.
    links: list[Floats]


def with_links(compiled: CompiledGraph, values: list[Floats], multipliers: list[Floats]) -> Multipliers:
    """Collective."""
    classes, groups, limits = compiled.classes, compiled.groups, compiled.limits
    if not len(classes.aliases.rows) and not classes.in_scenarios.any():
        return Multipliers(multipliers, [np.empty((0, len(group.scenarios))) for group in groups])
    *gradients, of_nodes = map(
        lagrangian_gradient, (source.table for source in compiled.sources), values, multipliers
    )
    gradients = [gradient[group.linked] for gradient, group in zip(gradients, groups, strict=True)]
    copy_classes = [classes.of[targets] for targets in classes.targets]

    def at_nodes(of_copies: Sequence[Floats]) -> Floats:
        sums = np.zeros(len(classes.of))
        for matrix, targets in zip(of_copies, classes.targets, strict=True):
            np.add.at(sums, targets, matrix.sum(axis=1))
        return compiled.comm.add_up(sums)

    # What is left of a class's gradient is the multiplier of its tightest bound.
    pressure = np.bincount(classes.of, of_nodes[:, 0] + at_nodes(gradients), classes.count)

    def holds_bound(table: Table, variables: Ints, of: Ints) -> Floats:
        at_lower = table.lower[variables] == limits.lower[of, None]
        at_upper = table.upper[variables] == limits.upper[of, None]
        holds: Floats = np.where(pressure[of, None] > 0, at_lower, at_upper).astype(float)
        return holds

    # That bound is taken to be a node's if it can be, and is otherwise shared by the scenarios that have it.
    on_node = holds_bound(compiled.nodes.source.table, np.arange(len(classes.of)), classes.of)[:, 0]
    roots = np.lexsort((-on_node, classes.of))
    roots = roots[np.unique(classes.of[roots], return_index=True)[1]]
    on_copies = [
        holds_bound(group.source.table, group.linked, of) * (1 - on_node[roots])[of, None]
        for group, of in zip(groups, copy_classes, strict=True)
    ]
    share = pressure / np.maximum(1.0, np.bincount(classes.of, at_nodes(on_copies), classes.count))
    of_links: list[Floats] = [
        holds * share[of, None] - gradient
        for holds, of, gradient in zip(on_copies, copy_classes, gradients, strict=True)
    ]
    rows = multipliers[-1].copy()
    rows[classes.aliases.rows, 0] = classes.aliases.multipliers(of_nodes[:, 0] - at_nodes(of_links), roots)
    return Multipliers([*multipliers[:-1], rows], of_links)


def lagrangian_gradient(table: Table, values: Floats, multipliers: Floats) -> Floats:
    parts, model = [], table.form.model
    for lanes, inputs in table.in_chunks(values):
        weights, jacobian = np.ascontiguousarray(multipliers[:, lanes]), model.jacobian(inputs)
        # A row that does not bind must not pass on an infinite slope at a fixed variable.
        jacobian[weights[model.jacobian_sparsity.rows] == 0] = 0.0
        parts.append(model.jacobian_product.transposed.times(jacobian, weights, model.n_columns))
    return np.hstack(parts)
