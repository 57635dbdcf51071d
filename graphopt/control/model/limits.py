"""The hard limits of a problem, each as an *excess* that must not be positive."""

from dataclasses import dataclass

import numpy as np

from ...solvers.arrays import Floats
from ..policy.frozen import FrozenFields
from ..policy.signals import Signals

#: The excess over a limit, relative to its scale, up to which a controller is feasible.
FEASIBILITY = 1e-6


@dataclass(frozen=True, eq=False)
class HardLimits(FrozenFields):
    """The states' lower bounds, their upper bounds, the path constraints, and then the terminal set."""

    #: The hard bounds, which are infinite for a soft state.
    lower: Floats
    upper: Floats
    #: What messages call each limit, and the size by which its excess is measured.
    names: tuple[str, ...]
    scales: Floats
    #: How many of the limits, at the beginning, are bounds, and how many, at the end, are the terminal set.
    n_bounds: int
    n_terminal: int

    @classmethod
    def of(
        cls, states: Signals, soft: list[bool], path: list[str], terminal: list[str], scales: Floats
    ) -> HardLimits:
        """List the bounds of the states that are not `soft`, and the named rows, which have these scales."""
        lower, upper = np.where(soft, -np.inf, states.lower), np.where(soft, np.inf, states.upper)
        below, above = np.flatnonzero(np.isfinite(lower)), np.flatnonzero(np.isfinite(upper))
        names = [f"the lower bound of {states.names[index]}" for index in below]
        names += [f"the upper bound of {states.names[index]}" for index in above]
        others = [f"the constraint {name}" for name in path]
        others += [
            f"the terminal set {name}" if len(terminal) > 1 else "the terminal set" for name in terminal
        ]
        scales = np.concatenate([states.scale[below], states.scale[above], scales])
        return cls(lower, upper, (*names, *others), scales, len(names), len(terminal))

    @property
    def n_path(self) -> int:
        """The number of limits that hold at every step, bounds included."""
        return len(self.names) - self.n_terminal

    def excesses(self, least: Floats, greatest: Floats, others: Floats) -> Floats:
        """Return the excess over each limit, along the last axis.

        Args:
            least, greatest: A range of the states. For a single point the two are the same.
            others: The values of the functions of the constraints and the terminal set.
        """
        below, above = np.isfinite(self.lower), np.isfinite(self.upper)
        parts = self.lower[below] - least[..., below], greatest[..., above] - self.upper[above], others
        return np.concatenate(parts, axis=-1)
