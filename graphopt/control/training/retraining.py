"""Alternates verifying and training, until the controller is proved or the budget is spent."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...graph import ModelGraph, Solution
from ...solvers import Status
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.limits import FEASIBILITY
from ..verification import Verdict
from ..verification.verifier import PROOF_WORK, ROUNDING
from .checkpoint import Rounds
from .counterexamples import Counterexamples
from .multistart import NEARLY_FEASIBLE
from .progress import CONVERGED, Solves
from .scoring import RolloutScore
from .training_graph import Training

# In each limit's scale. The margin widens if rounds drag on, and narrows if it cannot be kept.
_MARGINS, _WIDE_MARGIN, _PATIENCE = (2e-3, 2e-4, 0.0), 8e-3, 6
_MOST_ROUNDS, _MOST_MISSES, _RESTARTS = 40, 3, 3
# Converging fits the guards closely, and can open gaps between them. After so many such tries it is left out.
_MOST_SPOILT = 2
# With no time limit, no round begins after this much work on proofs and rounds.
_RETRAINING_WORK = 300.0
# If a quick proof fails, the weight penalty is raised, as long as the cost rises by less than this share.
_QUICK_PROOF, _QUICK_ONE_STEP_PROOF = 3.0, 10.0
_SMOOTHINGS, _SMOOTHING, _SMOOTHING_COST = 3, 10.0, 3e-3


@dataclass(frozen=True, eq=False)
class TrainedController:
    """A controller, and the solve that led to it."""

    score: RolloutScore
    status: Status
    graph: ModelGraph
    solution: Solution | None


class Retraining:
    def __init__(
        self,
        training: Training,
        solves: Solves,
        generator: np.random.Generator,
        comm: Communicator,
        decide: Callable[[RolloutScore, float], Verdict],
        draw: Callable[[], Floats],
    ) -> None:
        """`decide` verifies a controller within so much work, and `draw` gives random weights."""
        self._draw, self._restarts = draw, _RESTARTS
        self._training, self._solves, self._comm, self._decide = training, solves, comm, decide
        self.counterexamples = Counterexamples(training.problem, generator, comm)
        self._margins, self._misses, self._spoilt = list(_MARGINS), 0, 0
        #: The outcome with the least excess so far, and that excess.
        self.safest: tuple[TrainedController, float] | None = None
        #: How often the penalty was raised, the outcome that last led to that, and the most that it may cost.
        self._smoothed, self._ceiling = 0, np.inf
        self._unproved: TrainedController | None = None
        self._resumed: TrainedController | None = None

    def snapshot(self) -> Rounds:
        return Rounds.model_construct(
            guards=dict(self.counterexamples.guards),
            margins=list(self._margins),
            smoothed=self._smoothed,
            safest=self.safest[0].score.weights if self.safest else None,
            unproved=self._unproved.score.weights if self._unproved else None,
        )

    def resume(self, rounds: Rounds, graph: ModelGraph) -> TrainedController:
        """The outcome from which `run` takes up the round that was cut short."""
        solves = self._solves

        def outcome(weights: Floats) -> TrainedController:
            return TrainedController(solves.judge.score(weights), Status.STALLED, graph, None)

        self.counterexamples.guards, self._margins = dict(rounds.guards), list(rounds.margins)
        if rounds.safest is not None:
            self._keep(safest := outcome(rounds.safest), self.counterexamples.excess(safest.score.controller))
        if rounds.unproved is not None:
            self._smooth(outcome(rounds.unproved), rounds.smoothed)
        solves.round -= 1
        self._resumed = TrainedController(solves.latest, Status.STOPPED, graph, None)
        return self._resumed

    def _smooth(self, unproved: TrainedController, times: int = 1) -> None:
        self._smoothed, self._unproved, cost = self._smoothed + times, unproved, unproved.score.cost
        self._ceiling = min(self._ceiling, cost + _SMOOTHING_COST * abs(cost))
        self._training = replace(self._training, penalty=_SMOOTHING**times * self._training.penalty)

    def looks_safe(self, score: RolloutScore) -> bool:
        """Whether a search leaves enough room for a proof."""
        limits = self._training.problem.limits
        room = 0.0 if (limits.lower == limits.upper).any() else min(_MARGINS[0], self._margins[0]) / 4
        return self.counterexamples.excess(score.controller) <= ROUNDING - room

    def run(
        self, outcome: TrainedController, may_smooth: bool, deadline: float
    ) -> tuple[TrainedController, Verdict]:
        examples = self.counterexamples
        quick = _QUICK_ONE_STEP_PROOF if examples.one_step else _QUICK_PROOF
        while outcome.score.cost <= self._ceiling or outcome is self._resumed:
            score, excess = outcome.score, examples.excess(outcome.score.controller)
            if self.looks_safe(score) and outcome.status is not Status.STOPPED:
                hurried = may_smooth and self._smoothed < _SMOOTHINGS and excess < -ROUNDING
                verdict = self._decide(score, quick if hurried else PROOF_WORK)
                if verdict.status == "proved" or (verdict.status == "unknown" and not hurried):
                    return outcome, verdict
                if verdict.status == "unknown":
                    self._smooth(outcome)
                elif verdict.witness:
                    examples.add(verdict.witness.start[None])
                    excess = 2 * ROUNDING
            self._keep(outcome, excess)
            if outcome is not self._resumed:
                examples.add_found(score.controller, self._margins[0])
            if (found := self._retrained(score, deadline)) is None:
                break
            outcome = found
        return self._best_left(self._unproved)

    def _keep(self, outcome: TrainedController, excess: float) -> None:
        if self.safest is None or excess < self.safest[1]:
            self.safest = outcome, excess

    def _best_left(self, unproved: TrainedController | None) -> tuple[TrainedController, Verdict]:
        """A controller that a quick proof left undecided, or else the safest."""
        assert self.safest is not None
        ending = self._solves.ending
        fallback = unproved is not None and ending not in (Status.STOPPED, Status.INTERRUPTED)
        outcome = unproved if unproved and fallback else self.safest[0]
        verdict = self._decide(outcome.score, PROOF_WORK)
        if fallback and verdict.status != "violated":
            return outcome, verdict
        without_limit = Status.INFEASIBLE if verdict.status == "violated" else Status.STALLED
        return replace(outcome, status=ending or without_limit), verdict

    def _retrained(self, score: RolloutScore, deadline: float) -> TrainedController | None:
        """None if the budget is spent, or the limits cannot be kept from all the starts and guards."""
        solves = self._solves
        if solves.round == _PATIENCE and self._margins[0] == _MARGINS[0]:
            self._margins.insert(0, _WIDE_MARGIN)
        while self._margins:
            if solves.round >= _MOST_ROUNDS or (deadline == np.inf and solves.work >= _RETRAINING_WORK):
                solves.ending = solves.ending or Status.ITERATION_LIMIT
            if self._comm.any(time.perf_counter() >= deadline):
                solves.ending = solves.ending or Status.TIME_LIMIT
            if solves.ending:
                break
            if outcome := self._round(score):
                return outcome
            self._misses = 0
            if solves.residual > NEARLY_FEASIBLE and self._restarts:
                # So far from feasible, the fault is less likely the margin's than a poor local minimum's.
                score, self._restarts = solves.judge.score(self._draw()), self._restarts - 1
            else:
                del self._margins[0]
        return None

    def _round(self, score: RolloutScore) -> TrainedController | None:
        """None if the present margin cannot be kept."""
        solves, margin = self._solves, self._margins[0]
        solves.round += 1
        graph, handed_over = self._training.graph(score.weights, margin, self.counterexamples.guards), score

        def should_stop(now: RolloutScore) -> bool:
            nonlocal handed_over
            handed_over = now
            futile = self._spoilt >= _MOST_SPOILT or solves.residual > _MARGINS[0]
            return futile or not self.looks_safe(now)

        before = solves.iteration
        solution = solves.solve(graph, should_stop)
        solves.work += (solves.iteration - before) * self._training.iteration_work(
            self.counterexamples.guards
        )
        last = TrainedController(solves.latest, solves.status, graph, solution)
        if solves.ending is Status.STOPPED:
            self.safest = last, -np.inf
            return last
        if handed_over is not score and self.looks_safe(handed_over):
            if solves.status in CONVERGED and self.looks_safe(last.score):
                return last
            self._spoilt += 1
            status = Status.FAILED if solves.status is Status.FAILED else solves.ending or Status.STALLED
            unconverged = TrainedController(handed_over, status, graph, solution)
            if solves.status not in CONVERGED or self._spoilt >= _MOST_SPOILT:
                return unconverged
            self._keep(unconverged, self.counterexamples.excess(handed_over.controller))
        if solves.ending or solves.status in CONVERGED:
            return last
        # The first phase often ends a little outside its limits, but not time after time.
        self._misses = self._misses + 1 if solves.residual > margin / 2 + FEASIBILITY else 0
        if solves.residual > NEARLY_FEASIBLE or self._misses >= _MOST_MISSES:
            return None
        return replace(last, score=handed_over)
