"""Scores a network's weights by a plain simulation from the training starts."""

from dataclasses import dataclass

import numpy as np

from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from ..solvers.nlp import excess
from .controller import Controller
from .network import Network
from .simulation import Plant

#: The excess over a state's bound, relative to the state's scale, up to which a controller is feasible.
FEASIBILITY = 1e-6


@dataclass(frozen=True, eq=False)
class Score:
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


class Judge:
    """The starts are shared among the ranks, so every method is collective."""

    def __init__(self, plant: Plant, network: Network, starts: Floats, comm: Communicator) -> None:
        self._plant, self._network, self._starts, self._comm = plant, network, starts, comm
        self._share = starts[comm.share(len(starts))]

    def score(self, weights: Floats) -> Score:
        controller, comm = self._network.controller(weights), self._comm
        total = violation = relative = 0.0
        if len(self._share):
            run = self._plant.run(controller, self._share, self._plant.problem.horizon)
            total, violation = float(run.costs.sum()), run.violation
            relative = float((run.violations / self._network.states.scale).max())
        return Score(
            weights, controller, comm.sum(total) / len(self._starts), comm.max(violation), comm.max(relative)
        )

    def worst_violation(self, score: Score) -> str:
        """In words, for a message."""
        states = self._network.states
        x = self._plant.run(score.controller, self._starts, self._plant.problem.horizon).states[1:]
        errors = np.abs(excess(x, states.lower, states.upper))
        step, start, state = np.unravel_index((errors / states.scale).argmax(), errors.shape)
        origin = ", ".join(
            f"{name} = {value:g}" for name, value in zip(states.names, self._starts[start], strict=True)
        )
        amount = f"by {errors[step, start, state]:.3g} at step {step + 1}"
        return f"breaks a bound of {states.names[state]} {amount}, starting from {origin}"
