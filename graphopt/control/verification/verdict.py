"""What is known of a controller's safety, in figures and in words."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ..model.fingerprint import record_of
from ..model.integrators import integrator_named
from ..model.lqr import derived
from ..model.plant import Trajectories
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..policy.records import ProblemRecord, VerdictRecord
from .offsets import SetPoint
from .undefined import explain_undefined

#: Of a statistical bound. It is a customary level.
CONFIDENCE = 0.99
#: With no failure among a full set of samples, at most this share of the starts fails.
_FAILING_SHARE = 1e-3


class Witness(NamedTuple):
    """A start, with the limit that it comes nearest to breaking or breaks most.

    If the model becomes undefined, the excess is infinite, and `limit` names the expression at fault.
    """

    start: Floats
    limit: str
    step: int
    excess: float
    #: A series for each noise, for `simulate`'s `signals`. None if the start alone gives this run.
    noise: dict[str, Floats] | None = None

    @classmethod
    def worst_of(
        cls, problem: ControlProblem, starts: Floats, run: Trajectories, has_own_noise: bool = False
    ) -> Witness | None:
        """By the excess in each limit's scale. None if there is no finite excess."""
        excesses = np.where(run.excesses < np.inf, run.excesses, -np.inf)
        if not np.isfinite(excesses).any():
            return None
        step, start, limit = np.unravel_index((excesses / problem.limits.scales).argmax(), excesses.shape)
        excess, noise = float(excesses[step, start, limit]), _noise(problem, run, start, has_own_noise)
        return cls(starts[start], problem.limits.names[limit], int(step) + 1, excess, noise)

    @classmethod
    def undefined_in(
        cls, problem: ControlProblem, starts: Floats, run: Trajectories, has_own_noise: bool = False
    ) -> Witness | None:
        """The first start from which the model overflows or leaves its domain, if there is one."""
        if run.defined.all():
            return None
        lane = int(run.defined.argmin())
        step, cause = explain_undefined(problem, run, lane)
        return cls(starts[lane], cause, step, math.inf, _noise(problem, run, lane, has_own_noise))

    def describe(self, problem: ControlProblem) -> str:
        origin = problem.start_box.describe(self.start)
        if self.noise is not None:
            origin += ", under the worst sequence of noise that was found"
        if self.excess == math.inf:
            return f"makes the model undefined at step {self.step}, starting from {origin}: {self.limit}"
        amount = f"breaks {self.limit} by" if self.excess > 0 else f"keeps {self.limit} by only"
        return f"{amount} {abs(self.excess):.3g} at step {self.step}, starting from {origin}"


def _noise(problem: ControlProblem, run: Trajectories, lane: Any, is_own: bool) -> dict[str, Floats] | None:
    series = dict(zip(problem.ranges, run.signals[:, lane].T, strict=True))
    return {name: series[name].copy() for name in problem.noise} if is_own else None


class Statistics(NamedTuple):
    """No violation was seen from so many independent starts, uniform in the initial box."""

    samples: int
    #: The chance that this test passes though its bound is false. Those of a run add up to 1 − `CONFIDENCE`.
    risk: float = 1 - CONFIDENCE

    @property
    def probability(self) -> float:
        """At `CONFIDENCE`, at most this share of the starts breaks a limit within the horizon."""
        return -math.expm1(math.log(self.risk) / self.samples)

    def describe(self) -> str:
        # Rounded up, since it is a bound.
        return (
            f"Statistical bound, not a proof: none of {self.samples:,} independent, uniform starts "
            f"broke a limit within the horizon, so at {CONFIDENCE:.0%} confidence at most "
            f"{math.ceil(1e5 * self.probability) / 1e3:g}% of the initial box does."
        )


def samples_needed(risk: float) -> int:
    """Return how many samples a full statistical test takes."""
    return math.ceil(math.log(risk) / math.log1p(-_FAILING_SHARE))


def risk_of_test(number: int) -> float:
    """Return the risk of one in a series of tests, counted from 1.

    Whoever tests until a controller passes has many chances to be misled. These risks add up to less than
    1 − `CONFIDENCE`, however long the series is.
    """
    return (1 - CONFIDENCE) / (number * (number + 1))


@dataclass(frozen=True, eq=False)
class Verdict:
    """What `verify` or `train` has shown of a controller's limits, and of where its runs end.

    It is about the problem's model, and says nothing of the real plant or of soft limits.
    """

    #: "proved" holds for every start in the initial box. "violated" has a `witness` to simulate.
    status: Literal["proved", "violated", "unknown"]
    #: What was shown, of which model and under which assumptions, in words.
    statement: str
    #: Bounds on the largest excess over any limit, from any start and within the horizon, in the limits'
    #: own units. Below zero there is room to spare. After a later violation, they reach to its step.
    lower: float = -math.inf
    upper: float = math.inf
    #: For how long the limits are proved to hold.
    scope: Literal["all time", "horizon"] | None = None
    #: Whether it is proved that runs merge, given the same signals and noise, and so end within `offsets`.
    converges: bool = False
    #: For each state, a proved bound on its distance from `set_point` in the end, under any noise.
    #: It is infinite for a state that runs free. None if nothing is proved of where runs end.
    offsets: Floats | None = None
    #: From the constants' values, by name, to the states from which the offsets are measured.
    set_point: SetPoint | None = field(default=None, repr=False)
    #: The coarsest exported C whose rounding a proof covers.
    precision: Literal["single", "double"] | None = None
    #: Whether it is about the differential equations themselves, between the sampling instants too.
    between_samples: bool = False
    #: The worst start that was found.
    witness: Witness | None = None
    #: If nothing was decided, what random starts have shown. It is no proof.
    statistics: Statistics | None = None
    #: The number of boxes that were enclosed.
    boxes: int = 0
    seconds: float = 0.0
    #: What a controller's file keeps of it, which says of which network and problem it is.
    record: VerdictRecord | None = field(default=None, repr=False)

    def about(self, problem: ProblemRecord, controller: Controller) -> Verdict:
        """Return this verdict, tied to its subject."""
        record = VerdictRecord(
            status=self.status,
            scope=self.scope,
            statement=self.statement,
            network=controller.fingerprint,
            problem=problem,
            precision=self.precision,
            converges=self.converges,
            between_samples=self.between_samples,
        )
        return replace(self, record=record)

    def is_about(self, problem: ControlProblem, controller: Controller) -> bool:
        """Return whether it was reached for this very controller, on a problem that states the same."""
        if self.record is None or self.record.network != controller.fingerprint:
            return False
        return not changes_since(self.record, problem)


def changes_since(verdict: VerdictRecord, problem: ControlProblem) -> list[str]:
    """Return the parts of a problem, such as "dynamics", that differ from the one that a verdict is about."""
    return verdict.problem.differences(record_of(derived(problem)))


def model_in_words(problem: ControlProblem, between_samples: bool = False) -> str:
    if between_samples:
        return (
            f"the differential equations themselves, between samples too, with inputs held for {problem.dt:g}"
        )
    integrator = integrator_named(problem.integrator)
    steps = f" with steps of {problem.dt:g}" if integrator.continuous else ""
    return f"the {integrator.label} model{steps}"
