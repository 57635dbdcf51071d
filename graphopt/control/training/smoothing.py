"""What a controller pays for being provable.

A smoother network is far easier to prove. So retraining raises the weight penalty until an estimate of the
proof's size fits the budget. The linear bypass is charged less and keeps the gain meanwhile, which makes
that cheap.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..model.lifetime import free_states, idle_states, is_batch
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..verification.prover import Estimate
from ..verification.verifier import LARGEST_ESTIMATE, PROOF_WORK
from .counterexamples import longest_run
from .scoring import RolloutScore
from .training_graph import Training

#: The penalty is raised by whole powers of this, so that a count is all that a checkpoint needs to keep.
STEERED_FACTOR = 3.0
# A proof that is estimated at up to so many times the budget is near, and needs only a gentle step.
_NEAR = 30.0
# After a gentle step, the penalty on the present weights is this share of the cost. The price is at most
# that, and usually a quarter of it or less.
_GENTLE_SHARE = 0.005
_FIRM_SHARE = 0.05  # the same after a firm step, whose usual price is then about all that is allowed
# The long-run cost is the mean over so many starts. Controllers share them, so their ratio is accurate.
_PRICED_STARTS = 128
_FEW_PRICED_STARTS = 4  # for a large plant, whose long runs are slow


class Smoothing(NamedTuple):
    """What a controller pays for being provable.

    Each price is a share of the long-run cost of the first controller that looked safe.
    """

    #: What this controller pays.
    price: float = 0.0
    #: If a proof would cost more than is allowed by default: about how much, and at which weight penalty.
    price_of_proof: float | None = None
    weight_penalty: float | None = None

    def describe(self) -> str:
        """Return a sentence about the price, or an empty string if there is none."""
        if self.price_of_proof is not None:
            return (
                f"A proof for all time would add about {self.price_of_proof:.1%} to the cost. "
                f"To pay that, train with weight_penalty={self.weight_penalty:.2g}."
            )
        return f"Making the controller provable added {self.price:.2%} to its cost." if self.price > 0 else ""


def could_help(problem: ControlProblem) -> bool:
    """Return False where even the smoothest loop has no equilibrium for a proof to close on."""
    return bool(np.array_equal(free_states(problem), idle_states(problem)))


def is_out_of_reach(problem: ControlProblem, estimate: Estimate) -> bool:
    """Return whether more smoothing would be in vain."""
    # Nothing draws a batch's runs together, so where its proof is vast, it is the plant that makes it so.
    return not estimate.could_settle or (is_batch(problem) and estimate.whole >= LARGEST_ESTIMATE)


def raises_needed(training: Training, score: RolloutScore, penalty: float, estimate: Estimate) -> int:
    """Return by how many powers of `STEERED_FACTOR` to raise the penalty. Each try costs a round."""
    is_near = estimate.whole <= _NEAR * PROOF_WORK
    charge = penalty * float(training.network.roughness(score.weights))
    wanted = (_GENTLE_SHARE if is_near else _FIRM_SHARE) * abs(score.objective)
    powers = round(math.log(wanted / charge, STEERED_FACTOR)) if wanted and charge else 0
    return max(powers, 1 if is_near else 2)


@lru_cache(maxsize=4)
def long_run_cost(problem: ControlProblem, controller: Controller) -> float:
    """Return the user's own cost over the long run, for which training's objective only stands in."""
    starts = problem.sample(_FEW_PRICED_STARTS if problem.is_large else _PRICED_STARTS)
    return plant_of(problem).run(controller, starts, longest_run(problem)).cost
