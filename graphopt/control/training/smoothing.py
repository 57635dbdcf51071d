"""What a controller pays for being provable.

A smoother network is far easier to prove. So retraining raises the weight penalty until an estimate of the
proof's size fits the budget. The linear bypass keeps its gain meanwhile, which makes that cheap.
"""

from typing import NamedTuple

import numpy as np

from ..model.lifetime import free_states, idle_states
from ..model.problem import ControlProblem


class Smoothing(NamedTuple):
    """Each price is a share of the long-run cost of the first controller that looked safe."""

    #: What this controller pays.
    price: float = 0.0
    #: If a proof would cost more than is allowed by default: about how much, and at which weight penalty.
    price_of_proof: float | None = None
    weight_penalty: float | None = None

    def describe(self) -> str:
        if self.price_of_proof is not None:
            return (
                f"A proof for all time would add about {self.price_of_proof:.1%} to the cost. "
                f"To pay that, train with weight_penalty={self.weight_penalty:.2g}."
            )
        return f"Making the controller provable added {self.price:.2%} to its cost." if self.price > 0 else ""


def could_help(problem: ControlProblem) -> bool:
    """Return False where even the smoothest loop has no equilibrium for a proof to close on."""
    return bool(np.array_equal(free_states(problem), idle_states(problem)))
