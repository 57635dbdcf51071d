"""Solves the training graph from a few random starts, and takes the most promising one to convergence.

A network's NLP has poor local minima, which already show when the solver's cheap first phase ends.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...graph import ModelGraph, Solution
from ...graph.store.components import load
from ...solvers.arrays import Floats
from .progress import Solves
from .scoring import RolloutScore

_MOST_ATTEMPTS = 6
#: Attempts are compared by cost within this relative violation.
NEARLY_FEASIBLE = 1e-2


class MultistartPlan(NamedTuple):
    """Attempts end once so many are feasible, or the best two agree within this share of the cost."""

    feasible: int
    agreement: float


#: Retraining adds to a controller's cost, so it needs a better start.
USUAL, THOROUGH = MultistartPlan(3, 1.5e-3), MultistartPlan(4, 3e-4)


class Multistart:
    def __init__(
        self,
        solves: Solves,
        cost_scale: float,
        effort: MultistartPlan,
        worth_finishing: Callable[[RolloutScore], bool],
        hopeless: Callable[[RolloutScore], bool],
    ) -> None:
        """`worth_finishing` sees the winner before the second phase, and `hopeless` a first failure."""
        self._solves, self._cost_scale, self._effort = solves, cost_scale, effort
        self._worth_finishing, self._hopeless = worth_finishing, hopeless
        #: Where each attempt stood when the solver's first phase ended.
        self.finalists: list[RolloutScore] = []
        self.comparing, self._set_aside = True, False

    def run(self, graph: ModelGraph, draw: Callable[[], Floats]) -> Solution:
        solves = self._solves
        while True:
            self._set_aside = False
            solution = solves.solve(graph, self._should_stop)
            if not self._set_aside:
                return solution
            winner = self._winner()
            promising = _nearly_feasible(winner) or solves.best.feasible
            if not promising and (
                not self.comparing or (len(self.finalists) == 1 and self._hopeless(winner))
            ):
                return solution
            if self.comparing:
                start, solves.attempt = draw(), solves.attempt + 1
            else:
                start, solves.attempt = winner.weights, self.finalists.index(winner) + 1
                if not self._worth_finishing(winner):
                    solves.latest = winner
                    return solution
            # It holds a whole compiled model.
            del solution
            load(graph.nodes["master"].pi.values(), start)

    def _should_stop(self, score: RolloutScore) -> bool:
        if self.comparing:
            self.finalists.append(score)
            self.comparing = not self._seen_enough()
            self._set_aside = (
                self.comparing
                or self._winner() is not score
                or not (_nearly_feasible(score) and self._worth_finishing(score))
            )
        return self._set_aside

    def _winner(self) -> RolloutScore:
        return min(self.finalists, key=lambda score: score.rank(NEARLY_FEASIBLE))

    def _seen_enough(self) -> bool:
        costs = sorted(score.cost for score in self.finalists if _nearly_feasible(score))
        if (
            len(costs) >= (1 if self._solves.costly else self._effort.feasible)
            or len(self.finalists) >= _MOST_ATTEMPTS
        ):
            return True
        return len(costs) > 1 and costs[1] - costs[0] <= self._effort.agreement * (
            abs(costs[0]) + self._cost_scale / 100
        )


def _nearly_feasible(score: RolloutScore) -> bool:
    return score.relative_violation <= NEARLY_FEASIBLE
