"""A graph as an NLP, with the way back from the solver's vectors to the model's variables and rows."""

from collections.abc import Sequence

import numpy as np

from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from .assemble import NODES, assemble
from .blocking import BORDER
from .nodes import Nodes
from .presolve import Presolve
from .template import Group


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

    def node_values(self, x: Floats) -> Floats:
        """Collective."""
        presolve = self.presolve
        values, shared = presolve.frozen.copy(), presolve.border_places >= 0
        values[shared] = x[presolve.border_places[shared]]
        if (in_blocks := presolve.is_free & ~shared).any():
            held = np.zeros(len(values))
            for placed in self._placed:
                if placed.origin == NODES:
                    held[placed.variables] = placed.batch.own_variables(x)
            values[in_blocks] = self.comm.add_up(held)[in_blocks]
        return values[presolve.classes.of]

    def values(self, x: Floats) -> list[Floats]:
        of_nodes = self.node_values(x)
        values = [group.source.table.lower.copy() for group in self.groups]
        for placed in self._placed:
            if placed.origin != NODES:
                values[placed.origin].flat[placed.variables] = placed.batch.own_variables(x)
        for matrix, group, targets in zip(values, self.groups, self.presolve.classes.targets, strict=True):
            matrix[group.linked] = of_nodes[targets, None]
        return [*values, of_nodes[:, None]]

    def multipliers(self, y: Floats) -> list[Floats]:
        """Zero for the links that made variables one, and 1 for objectives."""
        multipliers: list[Floats] = [np.zeros(source.table.row_lower.shape) for source in self.sources]
        for placed in self._placed:
            multipliers[placed.origin].flat[placed.rows] = placed.batch.own_constraints(y)
        border = self.presolve.rows[self.presolve.row_blocks == BORDER]
        self.comm.add_up(multipliers[NODES])[border, 0] = y[: len(border)]
        for matrix, source in zip(multipliers, self.sources, strict=True):
            matrix[source.is_objective] = 1.0
        return multipliers

    def solver_multipliers(self, multipliers: list[Floats]) -> Floats:
        """The inverse of `multipliers`."""
        y = np.empty(len(self.nlp.row_lower))
        border = self.presolve.rows[self.presolve.row_blocks == BORDER]
        y[: len(border)] = multipliers[NODES][border, 0]
        for placed in self._placed:
            placed.batch.own_constraints(y)[:] = multipliers[placed.origin].flat[placed.rows]
        return y
