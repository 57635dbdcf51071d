"""Solves the training graph from a few draws of random weights, and takes the best one to convergence.

A network's NLP has poor local minima, which already show when the solver's cheap first phase ends.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...graph import ModelGraph, Solution
from ...graph.store.components import load
from ...solvers.arrays import Floats
from .progress import SolveRunner
from .scoring import RolloutScore
from .state import TrainedController, TrainingState

#: Trials are compared by cost within this relative violation.
NEARLY_FEASIBLE = 1e-2


class MultistartPlan(NamedTuple):
    """The trials end once so many are feasible, or the best two agree within this share of the cost."""

    feasible: int
    agreement: float
    most_trials: int = 6


USUAL = MultistartPlan(feasible=3, agreement=1.5e-3)
#: Retraining adds to a controller's cost, so it needs a better controller to begin with.
THOROUGH = MultistartPlan(feasible=4, agreement=3e-4)
#: Weights that imitate a good controller seldom end in a poor minimum, so safety gets the budget instead.
GUIDED = MultistartPlan(feasible=1, agreement=0.0, most_trials=3)


@dataclass(frozen=True, eq=False, kw_only=True)
class Multistart:
    """The first stage of training, and the one writer of `state.multistart`."""

    state: TrainingState
    runner: SolveRunner
    plan: MultistartPlan
    cost_scale: float
    draw_weights: Callable[[], Floats]
    #: Whether the winner should go on to the solver's second phase.
    worth_finishing: Callable[[RolloutScore], bool]
    #: Whether a first trial that failed shows that every other would fail too.
    is_hopeless: Callable[[RolloutScore], bool]

    def run(self, graph: ModelGraph) -> TrainedController:
        """Run the trials, the first from the weights that the graph holds, and return where they end."""
        own, solver = self.state.multistart, self.state.solver
        while True:
            solution, set_aside = self._solve(graph)
            if not set_aside or self._should_give_up():
                return TrainedController(solver.latest, solver.status, graph, solution)
            if own.comparing:
                weights = self.draw_weights()
                own.trial += 1
            else:
                winner = self._winner()
                weights = winner.weights
                own.trial = own.finalists.index(winner) + 1
                if not self.worth_finishing(winner):
                    return TrainedController(winner, solver.status, graph, solution)
            # The solution holds a whole compiled model, which must be freed before the next is built.
            del solution
            load(graph.nodes["master"].pi.values(), weights)

    def _solve(self, graph: ModelGraph) -> tuple[Solution, bool]:
        """Return the solution, and whether the solve was set aside when its first phase ended."""
        own, set_aside = self.state.multistart, False

        def should_stop(score: RolloutScore) -> bool:
            nonlocal set_aside
            if own.comparing:
                own.finalists.append(score)
                own.comparing = not self._seen_enough()
                has_won = not own.comparing and self._winner() is score
                set_aside = not (has_won and _nearly_feasible(score) and self.worth_finishing(score))
            return set_aside

        solution = self.runner.solve(graph, should_stop)
        return solution, set_aside

    def _should_give_up(self) -> bool:
        """Return whether nothing has come near to feasibility, and further trials cannot help."""
        own, winner = self.state.multistart, self._winner()
        if _nearly_feasible(winner) or self.state.solver.best.feasible:
            return False
        return not own.comparing or (len(own.finalists) == 1 and self.is_hopeless(winner))

    def _winner(self) -> RolloutScore:
        return min(self.state.multistart.finalists, key=lambda score: score.rank(NEARLY_FEASIBLE))

    def _seen_enough(self) -> bool:
        finalists = self.state.multistart.finalists
        costs = sorted(score.objective for score in finalists if _nearly_feasible(score))
        wanted = 1 if self.runner.first_phase_only else self.plan.feasible
        if len(costs) >= wanted or len(finalists) >= self.plan.most_trials:
            return True
        if len(costs) < 2:
            return False
        # The cost's scale gives the tolerance a floor, for costs near zero.
        return costs[1] - costs[0] <= self.plan.agreement * (abs(costs[0]) + self.cost_scale / 100)


def _nearly_feasible(score: RolloutScore) -> bool:
    return score.relative_violation <= NEARLY_FEASIBLE
