"""Solves the training graph from a few random starts, and takes the most promising one to convergence.

A network's NLP has poor local minima, which already show when the solver's cheap first phase ends.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import InfeasibleError, LimitError, SolveError
from ..graph import ModelGraph, Progress, Solution
from ..graph.components import load
from ..solvers import Solver
from ..solvers.arrays import Floats
from .controller import Controller
from .judge import Judge, Score

_MOST_FEASIBLE_ATTEMPTS, _MOST_ATTEMPTS = 3, 6
# Attempts are compared by cost within this relative violation, and agree within this share of the cost.
_NEARLY_FEASIBLE, _AGREEMENT = 1e-2, 1.5e-3
_BLOWN_UP = 1e4


@dataclass(frozen=True, eq=False)
class TrainingProgress:
    """One iterate's controller, with the results of simulating it from the training starts."""

    controller: Controller
    cost: float
    violation: float
    feasible: bool
    #: Counted over all attempts, from 0.
    iteration: int
    #: The random start that this iterate comes from, from 1.
    attempt: int
    phase: str
    seconds: float


class Attempts:
    def __init__(
        self,
        graph: ModelGraph,
        judge: Judge,
        first: Score,
        cost_scale: float,
        solver: Solver,
        callback: Callable[[TrainingProgress], bool | None] | None,
        began: float,
    ) -> None:
        """The solver's limits hold for all attempts together, and its time runs from `began`."""
        self._graph, self._pi = graph, graph.nodes["master"].pi
        self._judge, self._cost_scale = judge, cost_scale
        self._solver, self._callback, self._began = solver, callback, began
        self.best = self.latest = first
        self.iteration = -1
        self._attempt = 1
        #: Where each attempt stood when the solver's first phase ended.
        self._finalists: list[Score] = []
        self._comparing, self._set_aside = True, False

    def run(self, draw: Callable[[], Floats]) -> Solution:
        while True:
            self._set_aside = False
            solution = self._solve()
            if not self._set_aside:
                return solution
            winner = self._winner()
            if self._comparing:
                start, self._attempt = draw(), self._attempt + 1
            elif _nearly_feasible(winner) or self.best.feasible:
                start, self._attempt = winner.weights, self._finalists.index(winner) + 1
            else:
                raise self._no_controller(solution)
            # It holds a whole compiled model.
            del solution
            load(self._pi.values(), start)

    def _solve(self) -> Solution:
        solver = copy.copy(self._solver)
        solver.max_iter = max(0, solver.max_iter - self.iteration - 1)
        solver.time_limit -= time.perf_counter() - self._began
        self._offset = self.iteration + 1
        try:
            return self._graph.solve(solver, callback=self._observe)
        except SolveError as error:
            if error.solution is None or not (self.best.feasible or isinstance(error, LimitError)):
                raise self._no_controller(error.solution) from error
            return error.solution

    def _no_controller(self, solution: Solution | None) -> InfeasibleError:
        advice = "Shrink the initial box, widen the bounds, or try a larger network."
        if self.best.relative_violation > _BLOWN_UP:
            advice = "If the plant is stiff, use a smaller dt or the radau integrator."
        return InfeasibleError(
            "No controller was found that keeps the state bounds from every training start. "
            f"The best one {self._judge.worst_violation(self.best)}. {advice}",
            solution,
        )

    def _observe(self, progress: Progress) -> bool:
        score = self.latest = self._judge.score(progress.value(self._pi))
        self.best = min(self.best, score, key=Score.rank)
        self.iteration = self._offset + progress.iteration
        seconds = time.perf_counter() - self._began
        report = TrainingProgress(
            score.controller,
            score.cost,
            score.violation,
            score.feasible,
            self.iteration,
            self._attempt,
            progress.phase,
            seconds,
        )
        if self._callback is not None and self._callback(report):
            return True
        if self._comparing and progress.phase != "reduced":
            self._finalists.append(score)
            self._comparing = not self._seen_enough()
            self._set_aside = self._comparing or self._winner() is not score or not _nearly_feasible(score)
        return self._set_aside

    def _winner(self) -> Score:
        return min(self._finalists, key=lambda score: score.rank(_NEARLY_FEASIBLE))

    def _seen_enough(self) -> bool:
        costs = sorted(score.cost for score in self._finalists if _nearly_feasible(score))
        if len(costs) >= _MOST_FEASIBLE_ATTEMPTS or len(self._finalists) >= _MOST_ATTEMPTS:
            return True
        return len(costs) > 1 and costs[1] - costs[0] <= _AGREEMENT * (abs(costs[0]) + self._cost_scale / 100)


def _nearly_feasible(score: Score) -> bool:
    return score.relative_violation <= _NEARLY_FEASIBLE
