"""Blocks whose equalities determine their variables from the border.

Ordered in block-triangular form, such equalities are solved one stage after another, as a simulation is.
"""

from collections.abc import Callable
from functools import partial
from graphlib import TopologicalSorter

import numpy as np
import scipy

from ..arrays import Bools, Floats, Ints, groups, positions
from ..blocks import BlockModel, Function, SimulationStage
from .loops import Loops

# Each loop is inverted as a dense matrix, so a block with a larger one is not simulated.
_LARGEST_LOOP = 400
# A lane that has not converged after so many steps fails, and the descent then takes a shorter step.
_NEWTON_ITERATIONS = 30
# It also fails if so many halvings of a step do not lower its residual.
_NEWTON_HALVINGS = 20
# Convergence is quadratic, so after a step of this relative size only rounding is left.
_NEWTON_TOLERANCE = 1e-8


class Simulation:
    """The order in which a block's equalities yield its variables."""

    def __init__(self, model: BlockModel, row_of: Ints, loop_of: Ints, levels: Ints) -> None:
        """For each variable: the row that determines it, its loop, and the stage at which it is found."""
        self.model = model
        self.row_of, self.loop_of, self.levels = row_of, loop_of, levels
        #: The rows that determine no variable.
        self.outputs = np.setdiff1d(np.arange(model.n_rows), row_of)
        self._reported = np.append(self.outputs, model.n_rows)
        self._report = model.subsystems([self._reported], [row_of[:0]])[0][0]
        rows, columns = model.jacobian_sparsity
        #: For each entry of the Jacobian, the variable that its row determines, or -1.
        self.determined = positions(row_of, model.n_rows)[rows]
        own = np.flatnonzero((self.determined >= 0) & (columns < model.n_variables))
        self.inside = own[loop_of[self.determined[own]] == loop_of[columns[own]]]
        self._sizes = np.bincount(loop_of)[loop_of]
        nonlinear = np.zeros(model.n_variables, bool)
        nonlinear[columns[self.inside[~model.constant_entries[self.inside]]]] = True
        explicit = (self._sizes == 1) & ~nonlinear
        self._pivot_entries = self.inside[explicit[columns[self.inside]]]

        # Runs of explicit stages become one substitution; Newton's method solves each set of loops.
        order: list[list[SimulationStage] | Loops] = []
        for _, variables in groups(levels):
            if len(direct := variables[explicit[variables]]):
                if not order or isinstance(order[-1], Loops):
                    order.append([])
                assert isinstance(order[-1], list)
                order[-1].append(SimulationStage(row_of[direct], direct))
            if len(direct) < len(variables):
                order += self.loops(variables[~explicit[variables]])
        loops = [item for item in order if isinstance(item, Loops)]
        self.has_loops = bool(loops)
        functions = iter(
            model.subsystems([item.rows.ravel() for item in loops], [item.entries for item in loops])
        )
        self._steps: list[Callable[[Floats, Floats, Floats], None]] = [
            partial(_newton, item, *next(functions)) if isinstance(item, Loops) else model.substitution(item)
            for item in order
        ]

    @classmethod
    def find(cls, model: BlockModel, equalities: Bools) -> Simulation | None:
        """None unless the block's own equalities are square and structurally regular."""
        n = model.n_variables
        chosen = np.flatnonzero(equalities)
        if len(chosen) != n or model.has_calls:
            return None
        if n == 0:
            return cls(model, chosen, chosen, chosen)
        rows, columns = model.jacobian_sparsity
        rows = positions(chosen, model.n_rows)[rows]
        own = (rows >= 0) & (columns < n)
        graph = scipy.sparse.coo_array(
            (np.ones(own.sum()), (rows[own].astype(np.int32), columns[own].astype(np.int32))), (n, n)
        ).tocsr()
        row_of = scipy.sparse.csgraph.maximum_bipartite_matching(graph, "row")
        if (row_of < 0).any():
            return None
        needs = graph[row_of].tocoo()
        loop_of = scipy.sparse.csgraph.connected_components(needs, connection="strong")[1]
        if np.bincount(loop_of).max() > _LARGEST_LOOP:
            return None
        return cls(model, chosen[row_of], loop_of, _levels(loop_of[needs.col], loop_of[needs.row])[loop_of])

    def loops(self, variables: Ints) -> list[Loops]:
        """The loops that these variables make up, by size."""
        found = []
        columns = self.model.jacobian_sparsity.columns
        for size, members in groups(self._sizes[variables]):
            chosen = variables[members][np.argsort(self.loop_of[variables[members]], kind="stable")]
            place = positions(chosen, self.model.n_variables)
            entries = self.inside[place[columns[self.inside]] >= 0]
            places = place[self.determined[entries]] * size + place[columns[entries]] % size
            found.append(
                Loops(self.row_of[chosen].reshape(-1, size), chosen.reshape(-1, size), entries, places)
            )
        return found

    def pivots(self, inputs: Floats) -> Floats:
        """The constant slope of each explicit row in its variable."""
        pivots = np.ones((self.model.n_constraints, inputs.shape[1]))
        pivots[self.model.jacobian_sparsity.rows[self._pivot_entries]] = self.model.jacobian(inputs)[
            self._pivot_entries
        ]
        return pivots

    def run(self, inputs: Floats, targets: Floats, pivots: Floats) -> Floats:
        """Set the own variables so that the equality rows reach their targets. Failures leave NaN.

        Returns what `model.values` would.
        """
        for step in self._steps:
            step(inputs, targets, pivots)
        values = np.empty((self.model.n_rows + 1, inputs.shape[1]))
        values[: len(targets)] = targets
        values[self._reported] = self._report(inputs)
        return values


def _levels(before: Ints, after: Ints) -> Ints:
    """The length of the longest path to each vertex of an acyclic graph with self-loops."""
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for earlier, later in zip(before.tolist(), after.tolist(), strict=True):
        sorter.add(later, *([earlier] if earlier != later else []))
    sorter.prepare()
    levels, level = np.zeros(after.max(initial=-1) + 1, int), 0
    while ready := sorter.get_ready():
        levels[list(ready)], level = level, level + 1
        sorter.done(*ready)
    return levels


def _newton(
    loops: Loops, rows: Function, jacobian: Function, inputs: Floats, targets: Floats, _: Floats
) -> None:
    variables, target = loops.variables.ravel(), targets[loops.rows.ravel()]
    residual = rows(inputs) - target
    for _iteration in range(_NEWTON_ITERATIONS):
        step = loops.solve(jacobian(inputs), residual)
        start = inputs[variables]
        scales = np.abs(start) + 1e-3 * np.abs(start).max(axis=0) + 1e-6
        unsettled = (np.abs(step) > _NEWTON_TOLERANCE * scales).any(axis=0)
        inputs[variables] = start - step
        if not unsettled.any():
            return
        size = np.square(residual).sum(axis=0)
        for _halving in range(_NEWTON_HALVINGS):
            residual = rows(inputs) - target
            worse = unsettled & ~(np.square(residual).sum(axis=0) <= size)
            if not worse.any():
                break
            step[:, worse] /= 2
            inputs[variables] = start - step
        else:
            # A lane that fails must not take the others with it.
            inputs[np.ix_(variables, worse)] = np.nan
            residual[:, worse] = np.nan
    inputs[np.ix_(variables, unsettled)] = np.nan
