"""Scores a network's weights by a plain simulation from the initial states of training."""

from dataclasses import dataclass

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.limits import FEASIBILITY
from ..model.plant import Trajectories, plant_of
from ..policy.controller import Controller
from .training_graph import Training


@dataclass(frozen=True, eq=False)
class RolloutScore:
    """Weights, and how their controller does."""

    weights: Floats
    controller: Controller
    #: The user's own cost: the mean over the training starts, for the stated horizon.
    cost: float
    #: What training minimises, without the weight penalty. For an episode it is that cost.
    objective: float
    #: The largest excess over a limit in any run of training, in its units and in its limit's scale.
    violation: float
    relative_violation: float

    @property
    def feasible(self) -> bool:
        return self.relative_violation <= FEASIBILITY and max(self.cost, self.objective) < np.inf

    def rank(self, tolerance: float = FEASIBILITY) -> tuple[float, float]:
        """Lower is better: by objective among those within the tolerance, and by violation among the rest."""
        return max(tolerance, self.relative_violation), self.objective


class RolloutScorer:
    """The runs are shared among the ranks, so every method is collective."""

    def __init__(self, training: Training, comm: Communicator) -> None:
        self._training, self._comm = training, comm
        share = comm.share(len(training.lookahead.starts))
        self._rows = slice(share.start, share.stop)

    def score(self, weights: Floats) -> RolloutScore:
        training, comm, rows = self._training, self._comm, self._rows
        problem, lookahead = training.problem, training.lookahead
        controller, count = training.network.controller(weights), len(training.initial_states)
        total = objective = violation = relative = 0.0
        if len(starts := lookahead.starts[rows]):
            run = plant_of(problem).run(controller, starts, max(problem.horizon, lookahead.steps))
            with np.errstate(all="ignore"):
                costs = run.stage_costs[: problem.horizon].sum(axis=0)
                costs += self._terminal_costs(run, starts, problem.horizon)
            total = float(np.where(np.isfinite(costs), costs, np.inf)[: max(0, count - rows.start)].sum())
            objective = lookahead.objective(run, rows, self._terminal_costs(run, starts, lookahead.steps))
            violation, relative = run.violation, float(run.violations(problem.limits.scales).max())
        cost = comm.sum(total) / count
        return RolloutScore(
            weights, controller, cost, comm.sum(objective), comm.max(violation), comm.max(relative)
        )

    def _terminal_costs(self, run: Trajectories, starts: Floats, steps: int) -> Floats:
        """Return the problem's terminal cost after so many of the run's steps, by taking the last again."""
        problem = self._training.problem
        previous = run.inputs[steps - 2] if steps > 1 else starts[:, len(problem.states) :]
        parts = run.states[steps - 1], previous[:, : len(problem.ports.previous)], run.signals[steps - 1]
        with np.errstate(all="ignore"):
            return plant_of(problem).step(np.hstack(parts), run.inputs[steps - 1]).terminal_cost
