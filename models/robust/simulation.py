"""The plant in closed loop, with each action held for one step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor

from graphopt import ModelError

from .disturbances import Disturbance
from .system import System
from .tensors import Controller, quadratic


class Rollout(NamedTuple):
    """A rollout records the states and the costs of a batch of simulated runs."""

    states: Tensor  # by time, from the start to the end, and by run
    costs: Tensor  # by run


class Simulator:
    """Runs of `horizon` seconds in steps of `step`, differentiable in the controller."""

    def __init__(self, system: System, disturbance: Disturbance, step: float = 0.01, horizon: float = 2.0):
        if not 0 < step <= horizon < math.inf:
            raise ModelError(f"The step must be positive and within the horizon, not {step:g} in {horizon:g}")
        self.system, self.step = system, step
        self.disturbance: Callable[[Tensor, Tensor], Tensor] = disturbance
        self.steps = round(horizon / step)
        self._A, self._B, self._G, self._Q, self._R = map(
            torch.tensor, (system.A, system.B, system.G, system.Q, system.R)
        )
        rates = np.hstack([system.A, system.B, system.G])
        flow = expm(step * np.pad(rates, ((0, system.actions + system.disturbances), (0, 0))))
        self._transition = torch.tensor(flow[: system.states].T)

    def starts(self, count: int, rng: np.random.Generator) -> Tensor:
        return torch.tensor(rng.random((count, self.system.states)))

    def cost(self, x: Tensor, u: Tensor) -> Tensor:
        return self.step * (quadratic(x, self._Q) + quadratic(u, self._R))

    def advance(self, x: Tensor, u: Tensor) -> Tensor:
        """One RK4 step, in which the disturbance follows the state."""
        driven = u @ self._B.T

        def velocity(x: Tensor) -> Tensor:
            return driven + x @ self._A.T + self.disturbance(x, u) @ self._G.T

        first = velocity(x)
        second = velocity(x + self.step / 2 * first)
        third = velocity(x + self.step / 2 * second)
        return x + self.step / 6 * (first + 2 * (second + third) + velocity(x + self.step * third))

    def advance_held(self, x: Tensor, u: Tensor) -> Tensor:
        """One exact step with the disturbance held too. It is a quarter of the work, for training."""
        return torch.cat([x, u, self.disturbance(x, u)], dim=1) @ self._transition

    def run(
        self, controller: Controller, starts: Tensor, steps: int | None = None, held: bool = False
    ) -> Rollout:
        advance = self.advance_held if held else self.advance
        states, actions = [starts], []
        for _ in range(steps or self.steps):
            actions.append(controller(states[-1]))
            states.append(advance(states[-1], actions[-1]))
        path = torch.stack(states)
        return Rollout(path, self.cost(path[:-1], torch.stack(actions)).sum(0))
