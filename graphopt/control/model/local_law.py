"""The linear-quadratic regulator about a steady state, with its terminal cost and set."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...solvers.arrays import Floats
from ..policy.frozen import FrozenFields


@dataclass(frozen=True, eq=False)
class LocalLaw(FrozenFields):
    """A linear law with a quadratic cost to go, in the plant's units.

    δ is the deviation of the states, and of any previous inputs, from the steady state.
    """

    #: The steady state and its inputs, for the nominal signals.
    state: Floats
    input: Floats
    signals: Floats
    #: How the steady state moves with each signal.
    shift: Floats
    #: u = input + gain δ
    gain: Floats
    #: The cost to go is |root δ|² + slope · δ.
    root: Floats
    slope: Floats
    #: Within |root δ|² ≤ level, samples show that the law keeps every limit and stays there.
    level: float
    #: Whether a horizon must end in that set.
    imposed: bool
    #: Rows of observations, with the inputs that a network is to give for them.
    anchors: Floats
    anchor_inputs: Floats
    #: How the steady input moves with each signal.
    input_shift: Floats

    def deviation(self, state: Any, signals: Any) -> Any:
        """Return δ for one point, which may hold expressions. Signals that move nothing stay out of it."""
        moved = np.flatnonzero(self.shift.any(axis=0))
        return state - self.state - self.shift[:, moved] @ (signals - self.signals)[moved]

    def steady_states(self, signals: Floats) -> Floats:
        """Return the steady state for each row of signals, to first order."""
        return np.asarray(self.state + (signals - self.signals) @ self.shift.T)

    def inputs(self, states: Floats, signals: Floats) -> Floats:
        """Return the law's inputs for rows of states and signals, with no regard for their bounds."""
        steady = self.input + (signals - self.signals) @ self.input_shift.T
        return np.asarray(steady + (states - self.steady_states(signals)) @ self.gain.T)

    def costs(self, states: Floats, signals: Floats) -> Any:
        """Return the cost to go for rows of states and signals."""
        return self.costs_beside(states - self.steady_states(signals))

    def costs_beside(self, deviations: Any) -> Any:
        """Return the cost to go for a deviation from a steady state, or for rows of them."""
        return ((deviations @ self.root.T) ** 2).sum(axis=-1) + deviations @ self.slope

    def distance(self, state: Any, signals: Any) -> Any:
        """Return |root δ|² for one point. The terminal set holds it to `level`."""
        return ((self.root @ self.deviation(state, signals)) ** 2).sum()

    def cost(self, state: Any, signals: Any) -> Any:
        """Return the cost to go from one point."""
        return self.distance(state, signals) + self.slope @ self.deviation(state, signals)
