"""What is known of a controller's safety, in figures and in words."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ..model.integrators import integrator_named
from ..model.plant import Trajectories
from ..model.problem import ControlProblem

CONFIDENCE = 0.99


class Witness(NamedTuple):
    """A start, with the limit that it comes nearest to breaking or breaks most."""

    start: Floats
    limit: str
    step: int
    excess: float

    @classmethod
    def worst_of(cls, problem: ControlProblem, starts: Floats, run: Trajectories) -> Witness | None:
        """By the excess in each limit's scale. None if there is no finite excess."""
        excesses = np.where(run.excesses < np.inf, run.excesses, -np.inf)
        if not np.isfinite(excesses).any():
            return None
        step, start, limit = np.unravel_index((excesses / problem.limits.scales).argmax(), excesses.shape)
        return cls(
            starts[start], problem.limits.names[limit], int(step) + 1, float(excesses[step, start, limit])
        )

    def describe(self, problem: ControlProblem) -> str:
        amount = f"breaks {self.limit} by" if self.excess > 0 else f"keeps {self.limit} by only"
        origin = problem.start_box.describe(self.start)
        return f"{amount} {abs(self.excess):.3g} at step {self.step}, starting from {origin}"


class Statistics(NamedTuple):
    """No violation was seen from so many independent starts, uniform in the initial box."""

    samples: int

    @property
    def probability(self) -> float:
        """At `CONFIDENCE`, at most this share of the starts breaks a limit within the horizon."""
        return -math.expm1(math.log(1 - CONFIDENCE) / self.samples)

    def describe(self) -> str:
        # Rounded up, since it is a bound.
        return (
            f"Statistical bound, not a proof: none of {self.samples:,} independent, uniform starts "
            f"broke a limit within the horizon, so at {CONFIDENCE:.0%} confidence at most "
            f"{math.ceil(1e5 * self.probability) / 1e3:g}% of the initial box does."
        )


@dataclass(frozen=True, eq=False)
class Verdict:
    status: Literal["proved", "violated", "unknown"]
    statement: str
    #: Bounds on the largest excess over any limit, from any start and within the horizon, in the limits'
    #: own units. Below zero there is room to spare.
    lower: float = -math.inf
    upper: float = math.inf
    #: For how long the limits are proved to hold.
    scope: Literal["all time", "horizon"] | None = None
    #: The worst start that was found.
    witness: Witness | None = None
    statistics: Statistics | None = None
    #: The number of boxes that were enclosed.
    boxes: int = 0
    seconds: float = 0.0


def model_in_words(problem: ControlProblem) -> str:
    integrator = integrator_named(problem.integrator)
    steps = f" with steps of {problem.dt:g}" if integrator.continuous else ""
    return f"the {integrator.label} model{steps}"


def signals_in_words(problem: ControlProblem, any_change: bool) -> str:
    if not problem.ranges:
        return ""
    if any_change:
        return f" This holds however the signals ({', '.join(problem.ranges)}) vary in their ranges."
    constant = [name for name in problem.ranges if name not in problem.profiles]
    parts = []
    if constant:
        parts.append(f"any constant values in the declared ranges ({', '.join(constant)})")
    if problem.profiles:
        parts.append(f"the given profiles of {', '.join(problem.profiles)}")
    return f" This holds for {', and '.join(parts)}."
