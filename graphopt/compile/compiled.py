"""A graph as an NLP, with the way back from the solver's vectors to the model's variables and rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..solvers.arrays import Floats, Ints
from ..solvers.blocks import BlockModel
from ..solvers.comm import Communicator
from ..solvers.nlp import excess
from .assemble import NODES, assemble
from .blocking import BORDER
from .nodes import Nodes
from .presolve import Presolve
from .read import Source
from .table import Table
from .template import Group

_LANES_AT_ONCE = 256


class CompiledGraph:
    """Values and multipliers come as a matrix for each source: the groups' on this rank, then the nodes'."""

    def __init__(self, nodes: Nodes, groups: Sequence[Group], comm: Communicator) -> None:
        self.nodes, self.groups, self.comm = nodes, groups, comm
        self.sources = [*(group.source for group in groups), nodes.source]
        with comm.together():
            for source in self.sources:
                source.check_numbers()
        self.presolve = Presolve(nodes, groups, comm)
        self.nlp, self._placed = assemble(self.presolve, comm)
        #: Why the model is infeasible, if that is plain without a solve.
        self.conflict = next((found[0] for found in comm.gather(self.presolve.conflicts) if found), None)

    def node_values(self, x: Floats, variables: Ints) -> Floats:
        """Collective, unless the variables are all shared or fixed."""
        presolve = self.presolve
        classes = presolve.aliases.classes[variables]
        places = presolve.border_places[classes]
        values = presolve.frozen[classes]
        values[places >= 0] = x[places[places >= 0]]
        in_blocks = (places < 0) & presolve.is_free[classes]
        if in_blocks.any():
            of_classes = np.zeros(len(presolve.frozen))
            for placed in self._placed:
                if placed.origin == NODES:
                    of_classes[placed.variables] = placed.batch.own_variables(x)
            values[in_blocks] = self.comm.add_up(of_classes)[classes[in_blocks]]
        return values

    def values(self, x: Floats) -> list[Floats]:
        of_nodes = self.node_values(x, np.arange(len(self.nodes.node_of)))
        values = [group.source.table.lower.copy() for group in self.groups]
        for placed in self._placed:
            if placed.origin != NODES:
                values[placed.origin].flat[placed.variables] = placed.batch.own_variables(x)
        for matrix, group, targets in zip(values, self.groups, self.presolve.targets, strict=True):
            matrix[group.linked] = of_nodes[targets, None]
        return [*values, of_nodes[:, None]]

    def multipliers(self, y: Floats) -> list[Floats]:
        """Zero for the links that made variables one, and 1 for objectives."""
        multipliers = [np.zeros(source.table.row_lower.shape) for source in self.sources]
        for placed in self._placed:
            multipliers[placed.origin].flat[placed.rows] = placed.batch.own_constraints(y)
        border = self.presolve.rows[self.presolve.row_blocks == BORDER]
        self.comm.add_up(multipliers[NODES])[border, 0] = y[: len(border)]
        for matrix, source in zip(multipliers, self.sources, strict=True):
            matrix[source.is_objective] = 1.0
        return multipliers

    def link_multipliers(self, values: list[Floats], multipliers: list[Floats]) -> list[Floats]:
        """The multipliers of each group's links, then of the nodes' links that made variables one."""
        presolve, table = self.presolve, self.nodes.source.table
        classes, n_classes = presolve.aliases.classes, len(presolve.frozen)
        *gradients, of_nodes = (
            _lagrangian_gradient(source.table, matrix, weights)
            for source, matrix, weights in zip(self.sources, values, multipliers, strict=True)
        )
        gradients = [gradient[group.linked] for gradient, group in zip(gradients, self.groups, strict=True)]

        def at_nodes(matrices: Sequence[Floats]) -> Floats:
            sums = np.zeros(len(classes))
            for matrix, targets in zip(matrices, presolve.targets, strict=True):
                np.add.at(sums, targets, matrix.sum(axis=1))
            return self.comm.add_up(sums)

        # What is left of a class's gradient is the multiplier of its tightest bound, on a node if it can be.
        pressure = np.bincount(classes, of_nodes[:, 0] + at_nodes(gradients), n_classes)

        def holds_bound(table: Table, variables: Ints, classes: Ints) -> Floats:
            at_lower = table.lower[variables] == presolve.lower[classes, None]
            at_upper = table.upper[variables] <= presolve.upper[classes, None]
            return np.where(pressure[classes, None] > 0, at_lower, at_upper).astype(float)

        on_node = holds_bound(table, np.arange(len(classes)), classes)[:, 0]
        roots = np.lexsort((-on_node, classes))
        roots = roots[np.unique(classes[roots], return_index=True)[1]]
        on_copies = [
            holds_bound(group.source.table, group.linked, classes[targets]) * (1 - on_node[roots])[classes[targets], None]
            for group, targets in zip(self.groups, presolve.targets, strict=True)
        ]
        share = pressure / np.maximum(1.0, np.bincount(classes, at_nodes(on_copies), n_classes))
        of_links = [
            holds * share[classes[targets], None] - gradient
            for holds, targets, gradient in zip(on_copies, presolve.targets, gradients, strict=True)
        ]
        return [*of_links, presolve.aliases.multipliers(of_nodes[:, 0] - at_nodes(of_links), roots)]

    def worst_row(self, values: list[Floats]) -> str | None:
        """A sentence on the row that is undefined or most violated, if there is one. Collective."""
        found = [item for source, matrix in zip(self.sources, values, strict=True) for item in _faults(source, matrix)]
        return max(self.comm.gather(max(found, default=(0.0, ""))))[1] or None


def _in_chunks(table: Table, values: Floats) -> Iterator[tuple[BlockModel, slice, Floats]]:
    model = table.model()
    for start in range(0, table.lanes, _LANES_AT_ONCE):
        lanes = slice(start, start + _LANES_AT_ONCE)
        yield model, lanes, np.ascontiguousarray(np.vstack([values[:, lanes], table.data[:, lanes]]))


def _lagrangian_gradient(table: Table, values: Floats, multipliers: Floats) -> Floats:
    parts = []
    for model, lanes, inputs in _in_chunks(table, values):
        weights = np.ascontiguousarray(multipliers[:, lanes])
        jacobian = model.jacobian(inputs)
        # A row that does not bind must not pass on an infinite slope at a fixed variable.
        jacobian[weights[model.jacobian_sparsity.rows] == 0] = 0.0
        parts.append(model.jacobian_product.transposed.times(jacobian, weights, table.n_variables))
    return np.hstack(parts)


def _faults(source: Source, values: Floats) -> Iterator[tuple[float, str]]:
    table = source.table
    for model, lanes, inputs in _in_chunks(table, values):

        def name(row: int, lane: int, first: int = lanes.start) -> str:
            return source.describe(source.rows[row], first + lane)

        rows = model.values(inputs)[:-1]
        for row, lane in np.argwhere(~np.isfinite(rows))[:1]:
            yield np.inf, f"The {name(row, lane)} evaluates to {'NaN' if np.isnan(rows[row, lane]) else 'infinity'}."
            return
        entry_rows, columns = model.jacobian_sparsity
        free = (table.lower[:, lanes] < table.upper[:, lanes])[columns]
        for entry, lane in np.argwhere(~np.isfinite(model.jacobian(inputs)) & free)[:1]:
            yield np.finfo(float).max, f"The {name(entry_rows[entry], lane)} has a derivative that is NaN or infinite."
        errors = np.abs(excess(rows, table.row_lower[:, lanes], table.row_upper[:, lanes]))
        if errors.max(initial=0.0) > 0:
            row, lane = np.unravel_index(errors.argmax(), errors.shape)
            yield errors.max(), f"The largest violation is {errors.max():.3g}, in the {name(int(row), int(lane))}."
