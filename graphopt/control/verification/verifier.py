"""`verify`: a search for a violation, then a proof that there is none."""

import math
import time
from dataclasses import replace

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from ...solvers.native import one_blas_thread
from ..model.declarations import check_seed, check_time_limit
from ..model.fingerprint import check_unchanged, record_of
from ..model.integrators import integrator_named
from ..model.limits import FEASIBILITY
from ..model.lqr import derived
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from .affine import Affine
from .branching import Branching
from .budget import Budget
from .claims import Claim, starts_anywhere
from .closed_loop import ClosedLoop
from .search import sample, search
from .verdict import (
    CONFIDENCE,
    Statistics,
    Verdict,
    Witness,
    model_in_words,
    samples_needed,
    signals_in_words,
)

#: The work that a proof gets by default, in the units of `Budget`.
PROOF_WORK = 30.0
#: A smaller excess, in its limit's scale, could be the simulation's rounding.
ROUNDING = 1e-12
_SAMPLES_AT_ONCE = 512
# A proof for all time may wait so many horizons for the state to come back into the initial box.
_LONGEST_RETURN = 4
# The work for an upper bound that can prove nothing.
_BRIEF_WORK = 1.0
# So many of the search's worst starts are looked at more closely.
_CLOSEST_STARTS = 64
_COSTLY_STARTS = 8  # of them are enclosed, if the plant is large
_NOTHING_TO_PROVE = (
    "Unknown: the problem has no hard limit, so there is nothing to prove. "
    "Bound a state, or add a constraint that is not soft."
)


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
    problem = derived(problem)
    _check_suits(problem, controller)
    verifier = Verifier(problem, controller, np.random.default_rng(seed), problem.test_starts())
    return verifier.decide(PROOF_WORK) if time_limit is None else verifier.decide(math.inf, time_limit)


def refutation(problem: ControlProblem, controller: Controller, starts: Floats) -> Verdict | None:
    """Return "violated" if a simulation from these starts is not feasible, and otherwise None."""
    run = plant_of(problem).run(controller, starts, problem.horizon)
    if run.violations(problem.limits.scales).max() <= FEASIBILITY:
        return None
    worst = Witness.worst_of(problem, starts, run)
    broken = worst if worst is not None and worst.excess > 0 else None
    verdict = _violated(problem, broken, Witness.undefined_in(problem, starts, run))
    return replace(verdict, lower=run.violation).about(record_of(problem), controller)


def _violated(problem: ControlProblem, broken: Witness | None, undefined: Witness | None) -> Verdict:
    failures = [witness for witness in (broken, undefined) if witness is not None]
    words = ". It also ".join(witness.describe(problem) for witness in failures)
    return Verdict("violated", f"Violated: the controller {words}.", witness=failures[0])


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
        risk: float = 1 - CONFIDENCE,
    ) -> None:
        """The `suspects` are initial states to try besides the search's. `risk` is the statistical test's."""
        self._risk, self._problem_record = risk, record_of(problem)
        self._problem, self._controller, self._generator = problem, controller, generator
        self._horizon = Claim.over_the_horizon(problem, controller)
        self._witness: Witness | None = None
        self._undefined: Witness | None = None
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
        with one_blas_thread, np.errstate(all="ignore"):
            verdict = self._decide(work, seconds)
        check_unchanged(self._problem_record, record_of(self._problem))
        statement, trained_for = verdict.statement, self._controller.dt
        if trained_for is not None and self._problem.sampling_time not in (None, trained_for):
            statement += f" The controller was made for another sampling time, {trained_for:g}."
        witness = verdict.witness or self._witness
        return replace(
            verdict,
            statement=statement,
            lower=max(self._lower, witness.excess if witness else -np.inf),
            witness=witness,
            boxes=self._boxes,
            seconds=time.perf_counter() - began,
        ).about(self._problem_record, self._controller)

    def _decide(self, work: float, seconds: float) -> Verdict:
        brief = min(_BRIEF_WORK, work)
        findings = search(self._horizon, self._generator)
        closest_starts = findings.initial_states[:_CLOSEST_STARTS]
        self._consider(np.vstack([closest_starts, findings.undefined[:1]]))
        upper, statistics, has_limits = np.inf, None, bool(self._problem.limits.names)
        ambiguous = None if self._refuted else self._ambiguous_start(self._horizon, closest_starts)
        if not self._refuted and (ambiguous is not None or not has_limits):
            # There can be no proof, but branch and bound may find a failure that the search has missed.
            self._bound(self._horizon, Budget(brief, seconds, self.total))
            if not self._refuted and not has_limits:
                return Verdict("unknown", _NOTHING_TO_PROVE)
        elif not self._refuted:
            # Outward rounding leaves no proof of a limit that is touched, unless the arithmetic is exact.
            touches = self._worst > -ROUNDING
            upper, lasting = self._prove(Budget(brief if touches else work, seconds, self.total))
            if upper <= 0 and not self._refuted:
                return self._proved(upper, lasting)
        if not self._refuted:
            statistics = self._statistics(Budget(work, seconds, self.total))
        if self._undefined is not None:
            return _violated(
                self._problem, self._witness if self._worst > ROUNDING else None, self._undefined
            )
        if self._refuted:
            closest = self._bound(self._horizon, Budget(brief, seconds, self.total), 1.05 * self._lower)
            return replace(_violated(self._problem, self._witness, None), upper=min(upper, closest))
        sought = (
            f"on {model_in_words(self._problem)}, no violation was found up to step {self._horizon.steps}"
        )
        reason = f"{sought}, and no proof within the budget."
        if self._witness is not None and self._worst > -ROUNDING:
            reason = f"{sought}, but the controller touches {self._witness.limit}."
        elif ambiguous is not None:
            reason = (
                f"{sought}, but the implicit step from {self._problem.start_box.describe(ambiguous)} could "
                "not be shown to have only one solution. A smaller dt makes that easier."
            )
        statement = f"Unknown: {reason}"
        if statistics:
            statement += f" {statistics.describe()}"
        return Verdict("unknown", statement, upper=upper, statistics=statistics)

    @property
    def _refuted(self) -> bool:
        return self._worst > ROUNDING or self._undefined is not None

    def _ambiguous_start(self, claim: Claim, initial_states: Floats) -> Floats | None:
        """Return one of these starts whose first step is implicit, and has no enclosure even as a point."""
        if not integrator_named(self._problem.integrator).implicit:
            return None
        box = claim.box
        initial_states = initial_states[: _COSTLY_STARTS if self._problem.is_large else _CLOSEST_STARTS]
        first_signals = box.schedule(initial_states, 1)[0]
        points = np.hstack([initial_states[:, : box.signals.start], first_signals]).T
        following, _, _ = ClosedLoop(self._problem, self._controller).step(Affine.box(points, points))
        return next(iter(initial_states[np.isnan(following.upper).any(axis=0)]), None)

    def _consider(self, initial_states: Floats) -> bool:
        """Simulate from these initial states, keep the worst, and say whether they all kept the limits."""
        run, limits = self._horizon.run(initial_states), self._problem.limits
        self._undefined = self._undefined or Witness.undefined_in(self._problem, initial_states, run)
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
            initial_states = claim.box.at(sample(claim, self._generator))
            needed = claim.steps_needed(claim.run(initial_states)).max()
            if needed < np.inf and self._ambiguous_start(claim, initial_states) is None:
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
        box, count, needed = self._problem.start_box, 0, samples_needed(self._risk)
        # A controller that was retrained on a failed test must not meet the same samples again.
        entropy = [int(self._generator.integers(2**63)), int(self._controller.fingerprint, 16)]
        generator = np.random.default_rng(entropy)
        while count < needed and not budget.exhausted:
            size = min(_SAMPLES_AT_ONCE, needed - count)
            budget.spend(self._horizon.simulation_work(size))
            if not self._consider(box.at(generator.random((size, len(box.names))))):
                return None
            count += size
        return Statistics(count, self._risk) if count else None
