"""`verify`: a search for a violation, then a proof that there is none."""

import math
import time
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from ...solvers.native import one_blas_thread
from ..model.declarations import check_seed, check_time_limit
from ..model.fingerprint import check_unchanged, record_of
from ..model.lifetime import free_states, is_batch, runs_for_ever, searched_steps
from ..model.limits import FEASIBILITY
from ..model.lqr import derived
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from .between_samples import combined, flow_for, is_confirmed
from .budget import Budget
from .claims import Claim, starts_anywhere
from .flow import Flow
from .long_run import arrival_at_bound
from .prover import Estimate, Proof, Prover
from .search import corners, sample, search, worst_noise
from .statements import about_no_limits, proved, why_unknown
from .verdict import CONFIDENCE, Statistics, Verdict, Witness, samples_needed

#: The work that a proof gets by default, in the units of `Budget`.
PROOF_WORK = 30.0
#: A smaller excess, in its limit's scale, could be the simulation's rounding.
ROUNDING = 1e-12
_SAMPLES_AT_ONCE = 512  # of a statistical test, between looks at its budget
# The work for a proof that can hardly succeed.
_BRIEF_WORK = 1.0
# That for an upper bound on a violation, which only adds detail to a verdict.
_BOUND_WORK = 0.25
_BOUND_SLACK = 1.05  # a bound within this multiple of the witness's excess is not improved
# Under a time limit, the proofs leave some of it for a statistical bound.
_PROOF_TIME_SHARE = 0.85
# A proof between samples leaves some of it for one on the sampled model.
_CONTINUOUS_TIME_SHARE = 0.8
# So many of the search's worst starts are looked at more closely.
_CLOSEST_STARTS = 64
# A free state is watched from so many starts, since its final speed hardly depends on the start.
_FOLLOWED_STARTS = 16
# One run is then followed for this multiple of the steps that should take it to its bound.
_PAST_ARRIVAL = 1.02
_MOST_FOLLOWED_STEPS = 50_000  # a longer run would take many seconds
# The first search has this share of the usual effort. The rest waits until a proof has failed.
_GLANCE = 1 / 32
#: An estimate of a proof's work may itself take this much. Most of that serves the proof too.
ESTIMATE_WORK = 12.0
#: It stops at a figure that no user would wait for.
LARGEST_ESTIMATE = 1e5
# Under a time limit, each attempt at a proof gets this many times the work of the last,
_WORK_GROWTH = 8
# unless that one used less than this share of its work, and so did not stop for want of it.
_IDLE_SHARE = 0.01


def verify(
    problem: ControlProblem,
    controller: Controller,
    *,
    time_limit: float | None = None,
    seed: int | None = 0,
    between_samples: bool = False,
) -> Verdict:
    """Decide whether the controller keeps every hard limit from every start in the initial box.

    Args:
        problem: The plant, its limits and its box of starts.
        controller: It must read and set what the problem declares.
        time_limit: The most seconds, once the problem is compiled. By default a fixed amount of work is
            allowed instead, so that the verdict does not depend on the clock.
        seed: Of the search's samples. No proof depends on it.
        between_samples: Try to decide for the differential equations themselves, at all times. If that
            fails, the verdict is about the integrator's model, and its `between_samples` is False.

    Returns:
        The verdict. `controller.with_verdict` records it.

    Raises:
        ModelError: If the controller does not suit the problem, or an option is invalid.

    Example:
        >>> from graphopt.control import Controller, ControlProblem
        >>> lag = ControlProblem(
        ...     {"x": (-1, 1)}, {"u": (-1, 1)}, lambda x, u: {"x": u.u - x.x}, lambda x, u: x.x**2,
        ...     dt=0.5, horizon=5,
        ... )
        >>> verdict = verify(lag, Controller(lag.ports, [([[-0.5]], [0])]))
        >>> verdict.status, verdict.scope, verdict.converges
        ('proved', 'all time', True)
    """
    if not isinstance(controller, Controller):
        raise ModelError(f"Only a Controller can be verified, not {type(controller).__name__}")
    if time_limit is not None:
        check_time_limit(time_limit)
    check_seed(seed)
    problem = derived(problem)
    _check_suits(problem, controller)
    verifier = Verifier(problem, controller, np.random.default_rng(seed), problem.test_starts())
    work, clock = (PROOF_WORK, Budget()) if time_limit is None else (math.inf, Budget(seconds=time_limit))
    if not between_samples:
        return verifier.decide(work, clock.seconds_left)
    continuous = verifier.decide_between_samples(work, _CONTINUOUS_TIME_SHARE * clock.seconds_left)
    # Only the sampled model can be proved to converge.
    if continuous.status == "violated" or continuous.scope == "horizon":
        return continuous
    return verifier.joined(verifier.decide(work, max(0.0, clock.seconds_left)), continuous)


def refutation(problem: ControlProblem, controller: Controller, starts: Floats) -> Verdict | None:
    """Return "violated" if a simulation from these starts is not feasible, and otherwise None."""
    run = plant_of(problem).run(controller, starts, searched_steps(problem))
    if run.violations(problem.limits.scales).max() <= FEASIBILITY:
        return None
    worst = Witness.worst_of(problem, starts, run)
    broken = worst if worst is not None and worst.excess > 0 else None
    verdict = _violated(problem, broken, Witness.undefined_in(problem, starts, run))
    return replace(verdict, lower=run.violation).about(record_of(problem), controller)


def _violated(problem: ControlProblem, broken: Witness | None, undefined: Witness | None) -> Verdict:
    failures = [witness for witness in (broken, undefined) if witness is not None]
    words = ". It also ".join(witness.describe(problem) for witness in failures)
    if runs_for_ever(problem) and free_states(problem).any() and failures[0].step > searched_steps(problem):
        words += ". Nothing holds back a state that runs free, so remove its bound or give it a set point"
    return Verdict("violated", f"Violated: the controller {words}.", witness=failures[0])


def _check_suits(problem: ControlProblem, controller: Controller) -> None:
    ours, theirs = controller.ports, problem.sensed_ports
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
        step: Flow | None = None,
    ) -> None:
        """Prepare to verify a controller.

        Args:
            suspects: Initial states to try besides the search's.
            risk: That of the statistical test.
            step: What proofs enclose in place of the problem's integrator.
        """
        self._risk, self._problem_record, self._step = risk, record_of(problem), step
        self._problem, self._controller, self._generator = problem, controller, generator
        self._horizon = Claim.over_the_horizon(problem, controller, step.simulated_substeps if step else 1)
        self._witness: Witness | None = None
        self._undefined: Witness | None = None
        #: The largest excess that was seen, in its limit's scale and in its units.
        self._worst = self._lower = -np.inf
        self._deadline = math.inf
        #: It has no limit, and adds up the work of all the stages.
        self.total = Budget()
        if suspects is not None:
            self._consider(suspects)

    def decide(self, work: float, seconds: float = math.inf) -> Verdict:
        """The proofs get so much work, and a statistical bound as much again. The seconds are for all."""
        began = time.perf_counter()
        self._deadline = began + seconds
        with one_blas_thread, np.errstate(all="ignore"):
            self._follow_free_states()
            verdict = self._decide(work, Budget(seconds=seconds, parent=self.total))
        check_unchanged(self._problem_record, record_of(self._problem))
        statement, trained_for = verdict.statement, self._controller.dt
        if trained_for is not None and self._problem.sampling_time not in (None, trained_for):
            statement += f" The controller was made for another sampling time, {trained_for:g}."
        return replace(
            verdict,
            statement=statement,
            lower=max(self._lower, verdict.witness.excess if verdict.witness else -np.inf),
            witness=verdict.witness or self._witness,
            boxes=self._prover.boxes,
            seconds=time.perf_counter() - began,
        ).about(self._problem_record, self._controller)

    def decide_between_samples(self, work: float, seconds: float = math.inf) -> Verdict:
        """The same for the differential equations themselves. Only a verdict that decides has a record."""
        problem, controller, clock = self._problem, self._controller, Budget(seconds=seconds)
        with one_blas_thread, np.errstate(all="ignore"):
            flow = (
                flow_for(problem, controller, self._generator)
                if problem.limits.names
                else "there is no limit"
            )
            if isinstance(flow, str):
                return Verdict("unknown", f"Unknown: nothing is proved, since {flow}.")
            closest = self._closest
        verifier = Verifier(problem, controller, self._generator, closest, step=flow)
        # The sampled model's search is far quicker, and a proof tries the middle of each box that fails.
        verifier._closest = closest
        verdict = verifier.decide(work, max(0.0, clock.seconds_left))
        self.total.spend(verifier.total.work_spent)
        if verdict.status == "proved":
            return verdict
        if (
            verdict.status == "violated"
            and verdict.witness
            and is_confirmed(problem, controller, flow, verdict.witness)
        ):
            statement = (
                f"{verdict.statement} That is on the differential equations themselves, within that step."
            )
            return replace(verdict, statement=statement, between_samples=True).about(
                self._problem_record, controller
            )
        statement = "Unknown: no violation was found, and no proof within the budget."
        return Verdict("unknown", statement, boxes=verdict.boxes, seconds=verdict.seconds)

    def joined(self, sampled: Verdict, continuous: Verdict) -> Verdict:
        """Return one verdict from those of `decide` and of `decide_between_samples`."""
        return combined(sampled, continuous).about(self._problem_record, self._controller)

    def estimate(self, work: float = ESTIMATE_WORK, seconds: float = math.inf) -> Estimate:
        """Estimate, to within a factor of about ten, the work that `decide` will then need.

        The strongest proof is that runs settle safely, or for an episode that over the horizon. A figure is
        infinite if the estimate itself would take more than this work or time.
        """
        with one_blas_thread, np.errstate(all="ignore"):
            prover, budget = self._prover, Budget(work, seconds, self.total)
            if self._refuted:
                return Estimate(math.inf, math.inf)
            has_profiles = bool(len(self._problem.start_box.profiled))
            is_lasting = not (has_profiles or is_batch(self._problem) or self._problem.terminal == "none")
            return prover.estimate(budget, PROOF_WORK, LARGEST_ESTIMATE, is_lasting)

    @cached_property
    def _closest(self) -> Floats:
        """The starts that a search of the horizon finds to be nearest to a limit."""
        return self._search(_GLANCE)

    def _search(self, effort: float) -> Floats:
        findings = search(self._horizon, self._generator, self._deadline, effort)
        self.total.spend(findings.work)
        self._consider(np.vstack([findings.initial_states[:_CLOSEST_STARTS], findings.undefined[:1]]))
        return findings.initial_states[:_CLOSEST_STARTS]

    @cached_property
    def _prover(self) -> Prover:
        def refutes(starts: Floats, steps: int) -> bool:
            self._consider(starts, max(steps, self._horizon.steps) if runs_for_ever(self._problem) else None)
            return self._refuted

        return Prover(self._problem, self._controller, self._closest, self._generator, refutes, self._step)

    def _decide(self, work: float, clock: Budget) -> Verdict:
        def budget(amount: float, share_of_time: float = _PROOF_TIME_SHARE) -> Budget:
            return Budget(amount, share_of_time * clock.seconds_left, self.total)

        prover, brief = self._prover, min(_BRIEF_WORK, work)
        ambiguous = None if self._refuted or not work else prover.ambiguous_start()
        proof, statistics = Proof(math.inf), None
        if not self._refuted:
            # Outward rounding leaves no proof of a limit that is touched, unless the arithmetic is exact.
            # Branch and bound may still find a failure that the search has missed.
            is_hopeless = ambiguous is not None or self._worst > -ROUNDING or not self._problem.limits.names
            allowed = budget(brief if is_hopeless else work)
            proof = self._prove(allowed) if is_hopeless or work < math.inf else self._prove_by_stages(allowed)
        if not self._refuted and not self._problem.limits.names:
            return about_no_limits(self._problem, proof)
        if not self._refuted and proof.upper <= 0:
            return proved(
                self._problem, proof, prover.loop.precision, self._steps_sought, self._step is not None
            )
        if not self._refuted and self._step is None:
            statistics = self._statistics(budget(work, 1.0))
        if self._undefined is not None:
            return _violated(
                self._problem, self._witness if self._worst > ROUNDING else None, self._undefined
            )
        if self._refuted:
            assert self._witness is not None
            steps = max(self._witness.step, self._horizon.steps)
            # Recording a flow would take far longer than finding the violation did.
            is_cheap = work and self._step is None
            upper = (
                prover.bound(steps, budget(min(_BOUND_WORK, work)), _BOUND_SLACK * self._lower)
                if is_cheap
                else math.inf
            )
            return replace(_violated(self._problem, self._witness, None), upper=upper)
        touched = self._witness if self._worst > -ROUNDING else None
        statement = why_unknown(self._problem, self._steps_sought, touched, ambiguous, statistics)
        return Verdict("unknown", statement, upper=proof.upper, statistics=statistics)

    def _prove_by_stages(self, clock: Budget) -> Proof:
        """Try with ever more work, lest an argument that cannot succeed take all of a long time limit."""
        work, best = PROOF_WORK, Proof(math.inf)
        while True:
            proof = self._prove(budget := Budget(work, clock.seconds_left, clock))
            best = proof if proof.is_for_all_time or proof.upper < best.upper else best
            wants_more = budget.work_spent > _IDLE_SHARE * work and not clock.exhausted
            if self._refuted or proof.is_for_all_time or not wants_more:
                return best
            work *= _WORK_GROWTH

    def _prove(self, budget: Budget) -> Proof:
        """A proof for all time spares the long search. Without one, the horizon may still be proved."""
        proof = Proof(math.inf) if budget.exhausted else self._prover.for_all_time(budget)
        if not proof.is_for_all_time and not self._refuted:
            self._search_further()
        if proof.upper == math.inf and not self._refuted and not budget.exhausted:
            proof = Proof(self._prover.bound(self._horizon.steps, budget))
        if proof.upper > 0 and not self._refuted and self._step is None:
            self._search(1.0)
        return proof

    @property
    def _refuted(self) -> bool:
        return self._worst > ROUNDING or self._undefined is not None

    @property
    def _steps_sought(self) -> int:
        return searched_steps(self._problem)

    def _follow_free_states(self) -> None:
        """Follow a run for as long as it takes a free state to pass its bound, if one is on its way."""
        problem, box = self._problem, self._problem.start_box
        if runs_for_ever(problem) and free_states(problem).any() and not self._refuted:
            starts = np.vstack([box.nominal, problem.sample(_FOLLOWED_STARTS)])
            arrival = arrival_at_bound(problem, self._horizon.lasting(self._steps_sought).run(starts))
            if arrival is not None and arrival.step <= _MOST_FOLLOWED_STEPS:
                self._consider(starts[[arrival.lane]], math.ceil(_PAST_ARRIVAL * arrival.step) + 1)

    def _search_further(self) -> None:
        """Search past the horizon if the controller is to run for ever, and under the worst noise."""
        claim = self._horizon.lasting(self._steps_sought)
        if claim.steps > self._horizon.steps and not starts_anywhere(self._problem):
            starts = claim.at(
                np.vstack(
                    [sample(claim, self._generator, deadline=self._deadline), corners(claim, self._generator)]
                )
            )
            self.total.spend(claim.simulation_work(len(starts)))
            self._consider(np.vstack([self._closest, starts]), claim.steps)
            if not self._refuted and self._witness and self._witness.step > self._horizon.steps:
                late = claim.lasting(min(claim.steps, self._witness.step + self._horizon.steps))
                self._consider(search(late, self._generator, self._deadline).initial_states[:1], late.steps)
        if self._problem.noise and self._witness and not self._refuted:
            start = self._witness.start
            for steps in sorted({self._witness.step, claim.steps}):
                noise = worst_noise(claim.lasting(steps), start)
                count = len(next(iter(noise.values())))
                self._consider(np.tile(start, (count, 1)), steps, noise)

    def _consider(
        self, initial_states: Floats, steps: int | None = None, noise: dict[str, Floats] | None = None
    ) -> bool:
        """Simulate from these initial states, keep the worst, and say whether they all kept the limits."""
        run = self._horizon.lasting(steps or self._horizon.steps).run(initial_states, noise)
        problem, has_own_noise = self._problem, noise is not None
        self._undefined = self._undefined or Witness.undefined_in(problem, initial_states, run, has_own_noise)
        finite = np.where(run.excesses < np.inf, run.excesses, -np.inf)
        worst = float((finite / problem.limits.scales).max(initial=-np.inf))
        if worst > ROUNDING or len(finite) <= self._horizon.steps:
            self._lower = max(self._lower, float(finite.max(initial=-np.inf)))
        if worst > self._worst:
            self._worst, self._witness = worst, Witness.worst_of(problem, initial_states, run, has_own_noise)
        return worst <= ROUNDING and bool(run.defined.all())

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
