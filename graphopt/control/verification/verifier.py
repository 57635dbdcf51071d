"""`verify`: a search for a violation, then a proof that there is none."""

import math
import time
from dataclasses import replace

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from ...solvers.native import blas_libraries
from ..model.declarations import check_seed, check_time_limit
from ..model.lqr import derived
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from .branching import Branching
from .budget import Budget
from .claims import Claim, starts_anywhere
from .search import sample, search
from .verdict import Statistics, Verdict, Witness, model_in_words, signals_in_words

#: The work that a proof gets by default, in the units of `Budget`.
PROOF_WORK = 30.0
#: A smaller excess, in its limit's scale, could be the simulation's rounding.
ROUNDING = 1e-12
# With no failure among them, at most 0.1% of the starts fail.
_SAMPLES = 4603
_SAMPLES_AT_ONCE = 512
# A proof for all time may wait so many horizons for the state to come back into the initial box.
_LONGEST_RETURN = 4
# The work for an upper bound that can prove nothing.
_BRIEF_WORK = 1.0


def verify(
    problem: ControlProblem,
    controller: Controller,
    *,
    time_limit: float | None = None,
    seed: int | None = 0,
) -> Verdict:
    """Decide whether the controller keeps every hard limit from every start in the initial box.

    Args:
        time_limit: The most seconds for proofs. A statistical bound may take as long again. By default a
            fixed amount of work is allowed instead, so that the verdict does not depend on the clock.
        seed: Of the search's samples. No proof depends on it.
    """
    if not isinstance(controller, Controller):
        raise ModelError(f"Only a Controller can be verified, not {type(controller).__name__}")
    if time_limit is not None:
        check_time_limit(time_limit)
    check_seed(seed)
    _check_suits(problem, controller)
    verifier = Verifier(derived(problem), controller, np.random.default_rng(seed))
    return verifier.decide(PROOF_WORK) if time_limit is None else verifier.decide(math.inf, time_limit)


def _check_suits(problem: ControlProblem, controller: Controller) -> None:
    ours, theirs = controller.ports, problem.ports
    ours.check_suits(theirs)
    wider = (ours.inputs.lower < theirs.inputs.lower) | (ours.inputs.upper > theirs.inputs.upper)
    if (too_free := wider | (ours.rate_limits > theirs.rate_limits)).any():
        index = int(too_free.argmax())
        raise ModelError(
            f"The controller may set {ours.inputs.names[index]} beyond the "
            f"{'bounds' if wider[index] else 'rate limit'} that the problem allows. "
            "It was trained for another plant."
        )
    narrower = (ours.inputs.lower > theirs.inputs.lower) | (ours.inputs.upper < theirs.inputs.upper)
    if (too_narrow := narrower & np.isfinite(theirs.rate_limits)).any():
        index = int(too_narrow.argmax())
        raise ModelError(
            f"The controller's narrower bounds on {ours.inputs.names[index]} could break the rate limit. "
            "It was trained for another plant."
        )


class Verifier:
    """One verification of one controller. It keeps the worst run that any of its stages has seen."""

    def __init__(
        self,
        problem: ControlProblem,
        controller: Controller,
        generator: np.random.Generator,
        suspects: Floats | None = None,
    ) -> None:
        """The `suspects` are initial states to try besides those that the search finds."""
        self._problem, self._controller, self._generator = problem, controller, generator
        self._horizon = Claim.over_the_horizon(problem, controller)
        self._witness: Witness | None = None
        self._undefined: Floats | None = None
        #: The largest excess that was seen, in its limit's scale and in its units.
        self._worst = self._lower = -np.inf
        self._boxes = 0
        #: It has no limit, and adds up the work of all the stages.
        self.total = Budget()
        if suspects is not None:
            self._consider(suspects)

    def decide(self, work: float, seconds: float = math.inf) -> Verdict:
        """The proofs get so much work and so many seconds, and a statistical bound as much again."""
        began = time.perf_counter()
        with blas_libraries().limit(limits=1), np.errstate(all="ignore"):
            verdict = self._decide(work, seconds)
        elapsed = time.perf_counter() - began
        return replace(verdict, lower=self._lower, witness=self._witness, boxes=self._boxes, seconds=elapsed)

    def _decide(self, work: float, seconds: float) -> Verdict:
        brief = min(_BRIEF_WORK, work)
        findings = search(self._horizon, self._generator)
        self._consider(np.vstack([findings.initial_states[:64], findings.undefined[:1]]))
        upper, statistics = np.inf, None
        if not self._refuted:
            # Outward rounding leaves no proof of a limit that is touched, unless the arithmetic is exact.
            touches = self._worst > -ROUNDING
            upper, lasting = self._prove(Budget(brief if touches else work, seconds, self.total))
            if upper <= 0:
                return self._proved(upper, lasting)
        if not self._refuted:
            statistics = self._statistics(Budget(work, seconds, self.total))
        if self._worst > ROUNDING:
            assert self._witness is not None
            closest = self._bound(self._horizon, Budget(brief, seconds, self.total), 1.05 * self._lower)
            statement = f"Violated: the controller {self._witness.describe(self._problem)}."
            return Verdict("violated", statement, upper=min(upper, closest))
        if self._undefined is not None:
            origin = self._problem.start_box.describe(self._undefined)
            return Verdict(
                "unknown", f"Unknown: the model overflows or leaves its domain, starting from {origin}."
            )
        sought = (
            f"on {model_in_words(self._problem)}, no violation was found up to step {self._horizon.steps}"
        )
        reason = f"{sought}, and no proof within the budget."
        if self._witness is not None and self._worst > -ROUNDING:
            reason = f"{sought}, but the controller touches {self._witness.limit}."
        statement = f"Unknown: {reason}"
        if statistics:
            statement += f" {statistics.describe()}"
        return Verdict("unknown", statement, upper=upper, statistics=statistics)

    @property
    def _refuted(self) -> bool:
        return self._worst > ROUNDING or self._undefined is not None

    def _consider(self, initial_states: Floats) -> bool:
        """Simulate from these initial states, keep the worst, and say whether they all kept the limits."""
        run, limits = self._horizon.run(initial_states), self._problem.limits
        if not run.defined.all() and self._undefined is None:
            self._undefined = initial_states[~run.defined][0]
        finite = np.where(run.excesses < np.inf, run.excesses, -np.inf)
        worst = float((finite / limits.scales).max(initial=-np.inf))
        self._lower = max(self._lower, float(finite.max(initial=-np.inf)))
        if worst > self._worst:
            self._worst, self._witness = worst, Witness.worst_of(self._problem, initial_states, run)
        return worst <= ROUNDING and bool(run.defined.all())

    def _bound(self, claim: Claim, budget: Budget, enough: float = 0.0) -> float:
        """Return an upper bound on the claim's excess, and consider any counterexamples that turn up."""
        found = Branching(claim, budget, enough).run()
        self._boxes += found.boxes
        box, initial_states = self._problem.start_box, found.counterexamples
        if initial_states.shape[1] == len(box.names):
            initial_states = initial_states[
                ((initial_states >= box.lower) & (initial_states <= box.upper)).all(axis=1)
            ]
            if len(initial_states):
                self._consider(initial_states)
        return found.upper

    def _prove(self, budget: Budget) -> tuple[float, Claim | None]:
        """Return an upper bound over the horizon, and any proved claim that extends it to all time."""
        terminal = self._problem.limits.n_terminal > 0
        upper = self._bound(self._horizon, budget) if terminal else -np.inf
        # Part of the budget is kept for the horizon only where that is the easier claim.
        share = 0.95 if terminal or starts_anywhere(self._problem) else 0.5
        claims = self._lasting_claims() if upper <= 0 else []
        for claim in claims:
            if (lasting := self._bound(claim, budget.part(share))) <= 0:
                return max(upper, lasting), claim
            if self._refuted:
                return np.inf, None
        return upper if terminal else self._bound(self._horizon, budget), None

    def _lasting_claims(self) -> list[Claim]:
        """Return the claims for all time that samples bear out."""
        problem, box = self._problem, self._problem.start_box
        claims = [Claim.of_invariance(problem, self._controller)]
        if not len(box.profiled):
            claims.append(replace(self._horizon, steps=_LONGEST_RETURN * problem.horizon, returns=True))
        plausible: list[Claim] = []
        for claim in filter(None, claims):
            if plausible and np.array_equal(
                [box.lower, box.upper], [plausible[0].box.lower, plausible[0].box.upper]
            ):
                continue
            run = claim.run(claim.box.at(sample(claim, self._generator)))
            if (needed := claim.steps_needed(run).max()) < np.inf:
                plausible.append(replace(claim, steps=min(claim.steps, 2 * int(needed) + 8)))
        return plausible

    def _proved(self, upper: float, lasting: Claim | None) -> Verdict:
        problem = self._problem
        invariant = lasting is not None and lasting.box is not problem.start_box
        if lasting is None:
            span = f"up to step {problem.horizon}. Nothing is proved of later steps."
        elif invariant:
            span = "for all time, since one step maps the box of all allowed states into itself."
        else:
            span = f"for all time, since each start is back in that box within {lasting.steps} steps."
        ending = (
            f" It is in the terminal set after step {problem.horizon}." if problem.limits.n_terminal else ""
        )
        statement = (
            f"Proved: on {model_in_words(problem)}, the controller keeps every hard limit from every "
            f"start in the initial box {span}{signals_in_words(problem, invariant and not ending)}{ending}"
        )
        return Verdict("proved", statement, upper=upper, scope="horizon" if lasting is None else "all time")

    def _statistics(self, budget: Budget) -> Statistics | None:
        """Simulate uniform samples. Return None if one breaks a limit, or if the budget allows none."""
        box, count = self._problem.start_box, 0
        while count < _SAMPLES and not budget.exhausted:
            size = min(_SAMPLES_AT_ONCE, _SAMPLES - count)
            budget.spend(self._horizon.simulation_work(size))
            if not self._consider(box.at(self._generator.random((size, len(box.names))))):
                return None
            count += size
        return Statistics(count) if count else None
