"""Recovers the multipliers of the links that made variables one.

They are what it takes to make the Lagrangian stationary in each copy of a variable.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from ..reading.model_arrays import ModelArrays
from .compiled import CompiledGraph


class Multipliers(NamedTuple):
    """Those of the Lagrangian f + yᵀc, where f is minimised."""

    #: For each source, by row and lane.
    rows: list[Floats]
    #: For each group, by linked variable and lane.
    links: list[Floats]


def with_links(compiled: CompiledGraph, values: list[Floats], multipliers: list[Floats]) -> Multipliers:
    """Collective."""
    if not len(compiled.merged_variables.aliases.rows) and not compiled.merged_variables.in_scenarios.any():
        return Multipliers(multipliers, [np.empty((0, len(group.scenarios))) for group in compiled.groups])
    gradients = list(
        map(
            lagrangian_gradient,
            (source.arrays for source in compiled.sources),
            values,
            multipliers,
            strict=True,
        )
    )
    return Ties(compiled, gradients).balanced(gradients, multipliers)


class Ties:
    """The links within each class of equal variables, and the members whose bound holds the class.

    That bound is taken to be a node's if it can be, and is otherwise shared by the scenarios that have it.
    Arrays come as a matrix for each source, by variable and lane. Every method is collective.
    """

    def __init__(self, compiled: CompiledGraph, gradients: list[Floats]) -> None:
        """`gradients` are the Lagrangian's, without those links."""
        self._compiled = compiled
        merged_variables = compiled.merged_variables
        merged_bounds = compiled.merged_bounds
        self._copy_classes = [merged_variables.of[targets] for targets in merged_variables.targets]
        pressure = compiled.by_class(gradients)

        def holds_bound(arrays: ModelArrays, variables: Ints | slice, of: Ints) -> Floats:
            at_lower = arrays.lower[variables] == merged_bounds.lower[of]
            at_upper = arrays.upper[variables] == merged_bounds.upper[of]
            holds: Floats = np.where(pressure[of] > 0, at_lower, at_upper).astype(float)
            return holds

        on_node = holds_bound(compiled.nodes.source.arrays, slice(None), merged_variables.of[:, None])[:, 0]
        roots = np.lexsort((-on_node, merged_variables.of))
        self._roots = roots[np.unique(merged_variables.of[roots], return_index=True)[1]]
        self._root_shares = on_node[self._roots]
        on_copies = [
            holds_bound(group.source.arrays, group.linked, of) * (1 - self._root_shares)[of]
            for group, of in zip(compiled.groups, self._copy_classes, strict=True)
        ]
        counts = np.maximum(
            1.0, np.bincount(merged_variables.of, compiled.at_nodes(on_copies), merged_variables.count)
        )
        self._copy_shares = [
            holds / counts[of] for holds, of in zip(on_copies, self._copy_classes, strict=True)
        ]

    def _of_copies(self, matrices: Sequence[Floats]) -> list[Floats]:
        return [matrix[group.linked] for matrix, group in zip(matrices, self._compiled.groups, strict=False)]

    def on_bounds(self, gradients: list[Floats]) -> list[Floats]:
        """What the links leave of some gradients, which the bounds must take up."""
        pressure, left = self._compiled.by_class(gradients), [matrix.copy() for matrix in gradients]
        for matrix, group, shares, of in zip(
            left, self._compiled.groups, self._copy_shares, self._copy_classes, strict=False
        ):
            matrix[group.linked] = shares * pressure[of]
        left[-1][:] = 0.0
        left[-1][self._roots, 0] = self._root_shares * pressure
        return left

    def balanced(self, gradients: list[Floats], multipliers: list[Floats]) -> Multipliers:
        """The multipliers, with those of the links that balance these gradients."""
        aliases, left = self._compiled.merged_variables.aliases, self.on_bounds(gradients)
        of_links: list[Floats] = list(
            map(np.subtract, self._of_copies(left), self._of_copies(gradients), strict=True)
        )
        rows = multipliers[-1].copy()
        imbalance = gradients[-1][:, 0] - self._compiled.at_nodes(of_links)
        rows[aliases.rows, 0] = aliases.multipliers(imbalance, self._roots)
        return Multipliers([*multipliers[:-1], rows], of_links)

    def displaced(self, offsets: Multipliers, of_bounds: list[Floats]) -> list[Floats]:
        """A move that opens each link by its offset, and that follows the move of each variable's bound."""
        compiled = self._compiled
        merged_variables = self._compiled.merged_variables
        moved = [matrix.copy() for matrix in of_bounds]
        opened = merged_variables.aliases.opened(
            offsets.rows[-1][merged_variables.aliases.rows, 0], self._roots
        )
        copies = [
            offset + opened[targets]
            for offset, targets in zip(offsets.links, merged_variables.targets, strict=True)
        ]
        lags = [
            shares * (bound - copy)
            for shares, bound, copy in zip(self._copy_shares, self._of_copies(of_bounds), copies, strict=True)
        ]
        shifts = (
            np.bincount(merged_variables.of, compiled.at_nodes(lags), merged_variables.count)
            + self._root_shares * of_bounds[-1][self._roots, 0]
        )
        for matrix, group, copy, of in zip(moved, compiled.groups, copies, self._copy_classes, strict=False):
            matrix[group.linked] = copy + shifts[of]
        moved[-1][:, 0] = opened + shifts[merged_variables.of]
        return moved


def lagrangian_gradient(arrays: ModelArrays, values: Floats, multipliers: Floats) -> Floats:
    """Return Jᵀy for the model as it was written, whose objectives are rows too."""
    parts, model = [], arrays.structure.model
    for lanes, inputs in arrays.in_chunks(values):
        weights, jacobian = np.ascontiguousarray(multipliers[:, lanes]), model.jacobian(inputs)
        # A row that does not bind must not pass on an infinite slope at a fixed variable.
        jacobian[weights[model.jacobian_sparsity.rows] == 0] = 0.0
        parts.append(model.jacobian_product.transposed.times(jacobian, weights, model.n_columns))
    return np.hstack(parts)
