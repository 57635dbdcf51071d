"""The linear-quadratic regulator about a steady state, with its terminal cost and set."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...solvers.arrays import Floats
from ..policy.frozen import FrozenFields


@dataclass(frozen=True, eq=False)
class LocalLaw(FrozenFields):
    """In physical units. δ is the deviation of the states, and any previous inputs, from the steady state."""

    #: The steady state for the nominal signals, and how it moves with each signal.
    state: Floats
    input: Floats
    signals: Floats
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

    def deviation(self, state: Any, signals: Any) -> Any:
        moved = np.flatnonzero(self.shift.any(axis=0))
        return state - self.state - self.shift[:, moved] @ (signals - self.signals)[moved]

    def distance(self, state: Any, signals: Any) -> Any:
        return ((self.root @ self.deviation(state, signals)) ** 2).sum()

    def cost(self, state: Any, signals: Any) -> Any:
        return self.distance(state, signals) + self.slope @ self.deviation(state, signals)
