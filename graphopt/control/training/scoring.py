"""Scores a network's weights by a plain simulation from the training starts."""

from dataclasses import dataclass

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.limits import FEASIBILITY
from ..model.plant import CompiledPlant, Trajectories
from ..policy.controller import Controller
from .network import Network


@dataclass(frozen=True, eq=False)
class RolloutScore:
    weights: Floats
    controller: Controller
    cost: float
    violation: float
    relative_violation: float

    @property
    def feasible(self) -> bool:
        return self.relative_violation <= FEASIBILITY and self.cost < np.inf

    def rank(self, tolerance: float = FEASIBILITY) -> tuple[float, float]:
        """Lower is better: by cost among those within the tolerance, and by violation among the rest."""
        return max(tolerance, self.relative_violation), self.cost


class RolloutScorer:
    """The starts are shared among the ranks, so every method is collective."""

    def __init__(self, plant: CompiledPlant, network: Network, starts: Floats, comm: Communicator) -> None:
        self._plant, self._network, self._starts, self._comm = plant, network, starts, comm
        self._share = starts[comm.share(len(starts))]

    def score(self, weights: Floats) -> RolloutScore:
        controller, comm, problem = self._network.controller(weights), self._comm, self._plant.problem
        total = violation = relative = 0.0
        if len(self._share):
            run = self._plant.run(controller.law, self._share, problem.horizon)
            total, violation = float(run.costs.sum()), run.violation
            relative = float(run.violations(problem.limits.scales).max())
        return RolloutScore(
            weights, controller, comm.sum(total) / len(self._starts), comm.max(violation), comm.max(relative)
        )

    def run(self, score: RolloutScore) -> Trajectories:
        """From all the starts, on this rank alone."""
        return self._plant.run(score.controller.law, self._starts, self._plant.problem.horizon)
