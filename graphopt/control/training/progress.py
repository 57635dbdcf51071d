"""The solves of one training run, with the limits, the callback and the best controller that they share."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ...graph import ModelGraph, Progress, Solution
from ...solvers import Solver, Status
from ..model.limits import FEASIBILITY
from ..policy.controller import Controller
from .scoring import RolloutScore, RolloutScorer

CONVERGED = (Status.OPTIMAL, Status.ACCEPTABLE, Status.STALLED)
_CUT_SHORT = (Status.INTERRUPTED, Status.TIME_LIMIT, Status.ITERATION_LIMIT)
# The cost has stalled if so many feasible iterates differ by this share of it.
_RECENT, _STALL = 6, 2e-4


@dataclass(frozen=True, eq=False)
class TrainingProgress:
    """One iterate's controller, with the results of simulating it from the training starts."""

    controller: Controller
    cost: float
    violation: float
    feasible: bool
    #: Counted over all attempts and rounds, from 0.
    iteration: int
    #: The random start that this iterate comes from, from 1.
    attempt: int
    phase: str
    seconds: float
    #: The number of times that counterexamples were added.
    round: int


class Solves:
    def __init__(
        self,
        judge: RolloutScorer,
        first: RolloutScore,
        solver: Solver,
        callback: Callable[[TrainingProgress], bool | None] | None,
        began: float,
        costly: bool,
    ) -> None:
        """The solver's time runs from `began`. A `costly` solve ends when its first phase stalls."""
        self.costly = costly
        #: The most iterations after the first phase. Past them, its result stands.
        self.patience = math.inf
        self.judge, self._solver, self._callback, self._began = judge, solver, callback, began
        self.best = self.latest = first
        self.iteration, self.attempt, self.round = -1, 1, 0
        #: Why the whole run must end, once it must.
        self.ending: Status | None = None
        #: How the last solve ended.
        self.status = Status.FAILED
        #: The largest excess over a row or a bound of the graph, when the first phase last ended.
        self.residual = 0.0
        #: The work of the proofs and of the rounds of retraining, in the units of `Budget`.
        self.work = 0.0
        #: Called with each iterate, once the counts and `best` include it.
        self.on_iterate: Callable[[RolloutScore, str], None] = lambda *_: None

    def solve(self, graph: ModelGraph, should_stop: Callable[[RolloutScore], bool]) -> Solution:
        """`should_stop` sees the iterate at which the cheap first phase ends."""
        solver, offset = copy.copy(self._solver), self.iteration + 1
        handed_over: tuple[RolloutScore, int] | None = None
        solver.max_iter = max(0, solver.max_iter - offset)
        solver.time_limit -= time.perf_counter() - self._began

        costs, stalled = deque([math.inf], _RECENT), False

        def observe(progress: Progress) -> bool:
            nonlocal handed_over, stalled
            score = self.latest = self.judge.score(progress.value(graph.nodes["master"].pi))
            self.best, self.iteration = (
                min(self.best, score, key=RolloutScore.rank),
                offset + progress.iteration,
            )
            self.on_iterate(score, progress.phase)
            figures = score.controller, score.cost, score.violation, score.feasible
            seconds = time.perf_counter() - self._began
            report = TrainingProgress(
                *figures, self.iteration, self.attempt, progress.phase, seconds, self.round
            )
            if solver.communicator().any(self._callback is not None and bool(self._callback(report))):
                self.ending = Status.STOPPED
                return True
            if handed_over and progress.iteration > handed_over[1] + self.patience:
                self.latest, stalled = handed_over[0], True
                return True
            if progress.phase == "reduced" and not handed_over:
                self.residual = progress.violation
                costs.append(score.cost if progress.violation <= FEASIBILITY else math.inf)
                if not (self.costly and max(costs) - min(costs) < _STALL * abs(score.cost)):
                    return False
            if handed_over:
                return False
            handed_over, unwanted = (score, progress.iteration), should_stop(score)
            stalled = self.costly and not unwanted
            return unwanted or stalled

        solution = graph.solve(solver, check=False, callback=observe)
        if solution.status in _CUT_SHORT:
            self.ending = solution.status
        self.status = self.ending or (Status.STALLED if stalled else solution.status)
        return solution
