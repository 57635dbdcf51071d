"""Runs the solves of one training run under their shared limits, and reports each iterate."""

import copy
import logging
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
from .state import TrainingState

#: It is told, at the level INFO, of the long stretches that have no iterates for a callback.
LOGGER = logging.getLogger("graphopt.train")
CONVERGED = (Status.OPTIMAL, Status.ACCEPTABLE, Status.STALLED)
_CUT_SHORT = (Status.INTERRUPTED, Status.TIME_LIMIT, Status.ITERATION_LIMIT)
# The cost has stalled if so many feasible iterates in a row hardly differ. One step may be short by chance.
_STALL_ITERATES = 6
_STALL_SHARE = 2e-4  # of the cost: a hundredth of the 2% that a controller may lose beside an NMPC
# From good first weights little is left to gain, so the share then grows with those iterates' work.
_STALL_SHARE_PER_WORK = 1.5e-3
_MOST_STALL_SHARE = 1e-3  # so that stopping early stays a small part of that 2%
# A solve is stuck if so many iterates have hardly reduced a large violation.
_STUCK_ITERATES = 20
_STUCK_SHARE = 0.9  # of the violation is left. At that rate, no budget would remove it
_LARGE_VIOLATION = 1e-2  # in the limits' scales. A smaller one is left to retraining


def _is_stuck(violations: list[float]) -> bool:
    earlier, recent = violations[-2 * _STUCK_ITERATES : -_STUCK_ITERATES], violations[-_STUCK_ITERATES:]
    return len(earlier) == _STUCK_ITERATES and min(recent) > max(
        _STUCK_SHARE * min(earlier), _LARGE_VIOLATION
    )


@dataclass(frozen=True, eq=False)
class TrainingProgress:
    """One iterate's controller, with the results of simulating it from the training starts."""

    controller: Controller
    cost: float
    violation: float
    feasible: bool
    #: Counted over all attempts and rounds, from 0.
    iteration: int
    #: Which draw of random weights this iterate comes from, counted from 1.
    attempt: int
    phase: str
    seconds: float
    #: The number of times that counterexamples were added.
    round: int


class EarlyProgress:
    """Passes on the reports of iterates, and before the first of them tells the callback of slow planning."""

    def __init__(
        self, callback: Callable[[TrainingProgress], bool | None], idle: Controller, began: float
    ) -> None:
        """`idle` stands for the controller until there is one."""
        self._callback, self._idle, self._began = callback, idle, began
        self._has_iterates = self._was_stopped = False

    def announce(self) -> None:
        if not self._has_iterates and not self._was_stopped:
            seconds = time.perf_counter() - self._began
            report = TrainingProgress(self._idle, math.inf, math.inf, False, 0, 1, "planning", seconds, 0)
            self._was_stopped = bool(self._callback(report))

    def __call__(self, report: TrainingProgress) -> bool:
        """A request to stop that came during planning takes effect at the first iterate."""
        self._has_iterates = True
        return bool(self._callback(report)) or self._was_stopped


@dataclass(frozen=True, eq=False, kw_only=True)
class SolveRunner:
    """Solves training graphs, and is the one writer of `state.solver`.

    A solve has a cheap first phase along a feasible path, and then the interior-point phase.
    """

    state: TrainingState
    scorer: RolloutScorer
    #: Its limits hold for all the solves together, and its time runs from `began`.
    solver: Solver
    began: float
    #: Whether a solve ends when its first phase stalls, because the second would cost too much.
    first_phase_only: bool
    #: The work of one iteration without guards, in the units of `Budget`.
    iteration_work: float
    #: Such a solve also ends after so many iterations, once it keeps its limits.
    ample_iterations: float
    #: If the second phase takes more iterations than this, the first phase's result stands.
    max_second_phase_iterations: float
    #: Whether solves begin near a solution. They then end once they are stuck far from the limits, or once
    #: the second phase has lost its way.
    is_guided: bool
    #: Called with each iterate's phase, once the state includes that iterate.
    on_iterate: Callable[[str], None]
    callback: Callable[[TrainingProgress], bool | None] | None

    def solve(
        self,
        graph: ModelGraph,
        should_stop: Callable[[RolloutScore], bool],
        is_costly: bool = False,
        margin: float = 0.0,
    ) -> Solution:
        """Solve the graph. `should_stop` sees the iterate at which the first phase ends.

        A graph that `is_costly` gets the first phase alone, even if others get both. If its limits are
        drawn in by a `margin`, a guided solve may end with half of that.
        """
        first_phase_only = self.first_phase_only or is_costly
        state, solver = self.state.solver, copy.copy(self.solver)
        earlier_iterations = state.iteration + 1
        solver.max_iter = max(0, solver.max_iter - earlier_iterations)
        solver.time_limit -= time.perf_counter() - self.began

        recent_costs = deque([math.inf], _STALL_ITERATES)
        worthwhile = _STALL_SHARE_PER_WORK * _STALL_ITERATES * self.iteration_work * self.is_guided
        stall_share = min(max(_STALL_SHARE, worthwhile), _MOST_STALL_SHARE)
        tolerance = max(FEASIBILITY, self.is_guided * margin / 2)
        violations: list[float] = []
        first_phase_result: RolloutScore | None = None
        last_allowed_iteration = math.inf
        stalled = False

        def observe(progress: Progress) -> bool:
            """Record an iterate, and return whether the solve is to stop."""
            nonlocal first_phase_result, last_allowed_iteration, stalled
            score = self.scorer.score(progress.value(graph.nodes["master"].pi))
            state.latest = score
            state.best = min(state.best, score, key=RolloutScore.rank)
            state.iteration = earlier_iterations + progress.iteration
            self.on_iterate(progress.phase)
            if self._callback_stops(progress.phase):
                state.ending = Status.STOPPED
                return True
            if first_phase_result is not None:
                gave_up = self.is_guided and progress.phase == "reduced"
                if progress.iteration <= last_allowed_iteration and not gave_up:
                    return False
                state.latest, stalled = first_phase_result, True
                return True
            if progress.phase == "reduced":
                state.first_phase_violation = progress.violation
                recent_costs.append(score.objective if progress.violation <= tolerance else math.inf)
                cost_stalled = max(recent_costs) - min(recent_costs) < stall_share * abs(score.objective)
                is_spent = progress.iteration >= self.ample_iterations and progress.violation <= tolerance
                violations.append(progress.violation)
                is_stuck = self.is_guided and _is_stuck(violations)
                if not (is_stuck or (first_phase_only and (cost_stalled or is_spent))):
                    return False
            first_phase_result = score
            last_allowed_iteration = progress.iteration + self.max_second_phase_iterations
            if should_stop(score):
                return True
            stalled = first_phase_only or progress.phase == "reduced"
            return stalled

        solution = graph.solve(solver, check=False, callback=observe)
        if solver.reduced_only and solution.status in (Status.STALLED, Status.FAILED):
            # No iterate of a second phase has shown that the first was over.
            should_stop(state.latest)
            stalled = True
        if solution.status is Status.FAILED and first_phase_result and first_phase_result.feasible:
            # At a kink no KKT point can be confirmed, but the first phase has come to rest there.
            state.latest, stalled = first_phase_result, True
        if solution.status in _CUT_SHORT:
            state.ending = solution.status
        self.gives_up_for_time()
        state.status = state.ending or (Status.STALLED if stalled else solution.status)
        return solution

    def gives_up_for_time(self) -> bool:
        """End the run if the time for solves is over on any rank, and return whether it is."""
        is_over = self.solver.communicator().any(time.perf_counter() - self.began >= self.solver.time_limit)
        if is_over:
            self.state.solver.ending = self.state.solver.ending or Status.TIME_LIMIT
        return is_over

    def _callback_stops(self, phase: str) -> bool:
        """Show the latest iterate to the user's callback, and return whether it asks any rank to stop."""
        score = self.state.solver.latest
        report = TrainingProgress(
            controller=score.controller,
            cost=score.cost,
            violation=score.violation,
            feasible=score.feasible,
            iteration=self.state.solver.iteration,
            attempt=self.state.multistart.trial,
            phase=phase,
            seconds=time.perf_counter() - self.began,
            round=self.state.retraining.round,
        )
        return self.solver.communicator().any(self.callback is not None and bool(self.callback(report)))
