"""Alternates verifying and training, until the controller is proved or the budget is spent."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from ..graph import ModelGraph, Solution
from ..solvers import Status
from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from .alone import on_first_rank
from .attempts import NEARLY_FEASIBLE
from .judge import FEASIBILITY, Score
from .solves import Solves
from .training_graph import Training
from .verification import Verdict
from .verification.claims import Claim, starts_anywhere
from .verification.search import Findings, search
from .verification.verifier import DEFAULT_TIME_LIMIT, ROUNDING

# In each limit's scale. A margin that cannot be kept gives way to the next.
_MARGINS = (2e-3, 2e-4, 0.0)
_MOST_ROUNDS, _MOST_MISSES = 30, 3
# If a quick proof fails, the weight penalty is raised, as long as the cost rises by less than this share.
_QUICK_PROOF, _SMOOTHINGS, _SMOOTHING, _SMOOTHING_COST = (10.0, 3.0), 2, 10.0, 3e-3
# For one-step guards, which are cheap, and for whole ones: how many a round adds, and how near to a limit.
_NEW_GUARDS, _NEAR = (400, 16), (0.01, 0.0)
_CELLS = 16


@dataclass(frozen=True, eq=False)
class Outcome:
    """A controller, and the solve that led to it."""

    score: Score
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
        decide: Callable[[Score, float], Verdict],
        deadline: float,
    ) -> None:
        self._training, self._solves, self._generator, self._comm = training, solves, generator, comm
        self._decide, self._deadline, problem = decide, deadline, training.problem
        self._one_step = starts_anywhere(problem) and not problem.limits.n_terminal
        self._steps = 1 if self._one_step else problem.horizon
        self._margins, self._misses = list(_MARGINS), 0
        self.guards = training.starts[:0]
        self._findings = lru_cache(maxsize=2)(self._search)
        #: The outcome with the least excess so far, and that excess.
        self.safest: tuple[Outcome, float] | None = None

    def _search(self, score: Score) -> Findings:
        problem = self._training.problem
        claim = Claim(problem, score.controller, problem.start_box, self._steps, False)
        with np.errstate(all="ignore"):
            return on_first_rank(self._comm, partial(search, claim, self._generator))

    def _excess(self, score: Score) -> float:
        findings = self._findings(score)
        return np.inf if len(findings.undefined) else findings.worst

    def looks_safe(self, score: Score) -> bool:
        """Whether a search leaves enough room for a proof."""
        exact = (self._training.problem.limits.lower == self._training.problem.limits.upper).any()
        return self._excess(score) <= (ROUNDING if exact else ROUNDING - self._margins[0] / 4)

    def run(self, outcome: Outcome, may_smooth: bool) -> tuple[Outcome, Verdict]:
        smoothings, unproved, ceiling = _SMOOTHINGS * may_smooth, None, np.inf
        while outcome.score.cost <= ceiling:
            score, excess = outcome.score, self._excess(outcome.score)
            added = self._new_guards(self._findings(score))
            if self.looks_safe(score) and outcome.status is not Status.STOPPED:
                hurried = smoothings > 0 and excess < -ROUNDING
                verdict = self._decide(
                    score, _QUICK_PROOF[not self._one_step] if hurried else DEFAULT_TIME_LIMIT
                )
                if verdict.status == "proved" or (verdict.status == "unknown" and not hurried):
                    return outcome, verdict
                if verdict.status == "unknown":
                    smoothings, unproved = smoothings - 1, outcome
                    ceiling = min(ceiling, score.cost + _SMOOTHING_COST * abs(score.cost))
                    self._training = replace(self._training, penalty=_SMOOTHING * self._training.penalty)
                elif verdict.witness:
                    added, excess = np.vstack([verdict.witness.start, added]), 2 * ROUNDING
            if self.safest is None or excess < self.safest[1]:
                self.safest = outcome, excess
            self.guards = np.vstack([self.guards, added])
            if (found := self._retrained(score)) is None:
                break
            outcome = found
        ending = self._solves.ending
        assert self.safest is not None
        if unproved is not None and ending is not Status.STOPPED:
            outcome = (
                replace(unproved, status=Status.INTERRUPTED) if ending is Status.INTERRUPTED else unproved
            )
            if (verdict := self._decide(outcome.score, DEFAULT_TIME_LIMIT)).status != "violated":
                return outcome, verdict
        else:
            outcome, verdict = self.safest[0], self._decide(self.safest[0].score, DEFAULT_TIME_LIMIT)
        return replace(outcome, status=ending or Status.INFEASIBLE), verdict

    def _retrained(self, score: Score) -> Outcome | None:
        """None if the budget is spent, or the limits cannot be kept from all the starts and guards."""
        solves = self._solves
        while self._margins:
            if solves.round >= _MOST_ROUNDS:
                solves.ending = solves.ending or Status.ITERATION_LIMIT
            if self._comm.any(time.perf_counter() >= self._deadline):
                solves.ending = solves.ending or Status.TIME_LIMIT
            if solves.ending:
                break
            if outcome := self._round(score):
                return outcome
            self._misses = 0
            del self._margins[0]
        return None

    def _round(self, score: Score) -> Outcome | None:
        """None if the present margin cannot be kept."""
        solves, margin = self._solves, self._margins[0]
        solves.round += 1
        guards = {self._steps: self.guards} if len(self.guards) else {}
        graph, handed_over = self._training.graph(score.weights, margin, guards), score

        def should_stop(now: Score) -> bool:
            nonlocal handed_over
            handed_over = now
            return not self.looks_safe(now)

        solution = solves.solve(graph, should_stop)
        if solves.ending is Status.STOPPED:
            self.safest = Outcome(solves.latest, Status.STOPPED, graph, solution), -np.inf
        if solves.ending or solves.status in (Status.OPTIMAL, Status.ACCEPTABLE, Status.STALLED):
            return Outcome(solves.latest, solves.status, graph, solution)
        # The first phase often ends a little outside its limits, but not time after time.
        self._misses = self._misses + 1 if solves.residual > margin / 2 + FEASIBILITY else 0
        if solves.residual > NEARLY_FEASIBLE or self._misses >= _MOST_MISSES:
            return None
        return Outcome(handed_over, solves.status, graph, solution)

    def _new_guards(self, findings: Findings) -> Floats:
        """The worst start in each cell of a grid, among those that are too near a limit."""
        kind, box = int(not self._one_step), self._training.problem.start_box
        near = findings.excesses > -self._margins[0] / 2 - _NEAR[kind]
        starts = np.vstack([findings.starts[near], findings.undefined[: _NEW_GUARDS[kind] // 4]])
        cells = np.round(
            _CELLS * (starts - box.lower) / np.where(box.upper > box.lower, box.upper - box.lower, 1)
        )
        return starts[np.sort(np.unique(cells, axis=0, return_index=True)[1])[: _NEW_GUARDS[kind]]]
