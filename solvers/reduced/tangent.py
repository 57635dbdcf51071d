"""The linearised simulation: how a block's variables and rows respond to the border.

With the loops' inverses multiplied in, each variable is a linear function of earlier ones. One
triangular sweep then gives responses, and its transpose gives gradients. A sweep's *states* are the
block's own variables, then its *outputs* (the rows that determine no variable), then its border.
"""

import numpy as np

from ..arrays import Floats, Ints, positions, ranges
from ..linear.sweep import Sweep
from .simulation import Simulation


class Tangent:
    """The sweeps for one kind of block. They hold patterns only, and `linearise` gives their values."""

    def __init__(self, simulation: Simulation) -> None:
        model = simulation.model
        n = model.n_variables
        rows, columns = model.jacobian_sparsity
        self.outputs = simulation.outputs
        self.n_inner = n + len(self.outputs)
        self.n_states = self.n_inner + model.n_columns - n
        self._loops = simulation.loops(np.arange(n))

        # The entries of the inverses, as (variable, row); an output passes through a last entry of 1.
        variables, inverted = [np.empty(0, int)], [np.empty(0, int)]
        for loops in self._loops:
            size = loops.rows.shape[1]
            variables.append(np.repeat(loops.variables.ravel(), size))
            inverted.append(np.tile(loops.rows, size).ravel())
        targets, through = np.concatenate(variables), np.concatenate(inverted)
        weights = np.arange(len(targets))
        #: Turns the adjoint of the variables into the multipliers of the rows that determine them.
        self.multipliers = Sweep(through, weights, targets)
        weights = np.append(weights, np.full(len(self.outputs), len(weights)))
        targets, through = np.append(targets, np.arange(n, self.n_inner)), np.append(through, self.outputs)

        outside = np.setdiff1d(np.arange(len(rows)), simulation.inside)
        counts = np.bincount(rows[outside], minlength=model.n_rows)
        entries = outside[ranges((np.cumsum(counts) - counts)[through], counts[through])]
        targets, weights = np.repeat(targets, counts[through]), np.repeat(weights, counts[through])
        sources = np.where(columns[entries] < n, 0, len(self.outputs)) + columns[entries]
        keys, slots = np.unique(targets * self.n_states + sources, return_inverse=True)
        self._combine = Sweep(slots, weights, entries)
        self._n_slopes = len(keys)

        targets, sources = np.divmod(keys, max(1, self.n_states))
        levels = np.append(simulation.levels, np.full(len(self.outputs), n))
        order = np.argsort(levels[targets], kind="stable")
        self.sweep = Sweep(targets[order], order, sources[order])
        inner = order[sources[order] < self.n_inner]
        self._inner_sweep = Sweep(targets[inner], inner, sources[inner])
        self._seeds = np.flatnonzero(sources >= self.n_inner)
        self._seed_places = sources[self._seeds] - self.n_inner, targets[self._seeds]

    def forcing(self, rows: Ints) -> Sweep:
        """Given the inverses, it turns what is added to some equality rows into seeds for `sweep`."""
        through, weights, targets = self.multipliers.steps.T
        places = positions(rows, int(self.multipliers.steps[:, 0].max()) + 1)[through]
        return Sweep(targets[places >= 0], weights[places >= 0], places[places >= 0])

    def linearise(self, jacobian: Floats) -> tuple[Floats, Floats]:
        """The loops' negated inverses, and the slopes that `sweep` takes. NaN where a loop is singular."""
        lanes = jacobian.shape[1]
        parts = [-loops.inverses(jacobian[loops.entries]).reshape(-1, lanes) for loops in self._loops]
        inverses = np.ascontiguousarray(np.concatenate([*parts, np.ones((1, lanes))]))
        return inverses, self._combine.times(inverses, jacobian, self._n_slopes)

    def responses(self, slopes: Floats) -> Floats:
        """(border, variables and outputs, lanes): the derivative of each by each border variable."""
        responses = np.zeros((self.n_states - self.n_inner, self.n_inner, slopes.shape[1]))
        responses[self._seed_places] = slopes[self._seeds]
        self._inner_sweep.add(slopes, responses, responses)
        return responses
