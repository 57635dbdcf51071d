"""Scores a network's weights by a plain simulation from the initial states of training."""

from dataclasses import dataclass

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.limits import FEASIBILITY
from ..model.plant import CompiledPlant
from ..policy.controller import Controller
from .network import Network


@dataclass(frozen=True, eq=False)
class RolloutScore:
    """Weights, with their mean cost and their largest violation, in its units and in its limit's scale."""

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
    """The initial states are shared among the ranks, so every method is collective."""

    def __init__(
        self, plant: CompiledPlant, network: Network, initial_states: Floats, comm: Communicator
    ) -> None:
        self._plant, self._network, self._initial_states, self._comm = plant, network, initial_states, comm
        self._share = initial_states[comm.share(len(initial_states))]

    def score(self, weights: Floats) -> RolloutScore:
        controller, comm, problem = self._network.controller(weights), self._comm, self._plant.problem
        total = violation = relative = 0.0
        if len(self._share):
            run = self._plant.run(controller.law, self._share, problem.horizon)
            total, violation = float(run.costs.sum()), run.violation
            relative = float(run.violations(problem.limits.scales).max())
        return RolloutScore(
            weights,
            controller,
            comm.sum(total) / len(self._initial_states),
            comm.max(violation),
            comm.max(relative),
        )
