"""One step of a plant, as Pyomo expressions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyomo.environ as pyo

from .problem import ControlProblem
from .user_functions import objects

# Radau IIA with two stages, of which the second is the step's end.
_RADAU = ((5 / 12, -1 / 12), (3 / 4, 1 / 4))


def step_equations(integrator: str, change: Callable[[Any], Any], x: Any, stages: Any) -> Any:
    """What the next states equal, after the inner stages of an implicit method.

    `change` gives dt times the derivatives at a state, or the next state of a discrete model.
    """
    if integrator == "discrete":
        return change(x)
    if integrator == "euler":
        return x + change(x)
    if integrator == "rk4":
        k1 = change(x)
        k2 = change(x + 0.5 * k1)
        k3 = change(x + 0.5 * k2)
        return x + (k1 + 2 * (k2 + k3) + change(x + k3)) / 6
    first, second = map(change, np.split(stages, 2))
    return np.concatenate([x + a * first + b * second for a, b in _RADAU])


class Stepper:
    """Adds steps to a block, as its `dynamics` and, for an implicit method, its `stages`."""

    def __init__(self, problem: ControlProblem, block: Any, substeps: int = 1) -> None:
        """With substeps, each is a share of dt, and RK4 takes the place of Euler's method."""
        self._problem, self._substeps = problem, substeps
        self._integrator = "rk4" if substeps > 1 and problem.integrator == "euler" else problem.integrator
        block.stages, block.dynamics = pyo.VarList(), pyo.ConstraintList()
        self._block = block

    def add(self, x: Any, u: Any, p: Any, following: Any) -> None:
        """Constrain `following` to be the scaled state that the input u, in physical units, leads x to."""
        problem, states = self._problem, self._problem.scales.states

        def change(at: Any) -> Any:
            rates = problem.rates(states.physical(at), u, p)
            if self._integrator == "discrete":
                return states.scaled(rates)
            return rates * (np.float64(problem.dt) / self._substeps / states.scale)

        if self._integrator == "radau":
            following = np.concatenate([objects(self._block.stages.add() for _ in x), following])
        for variable, value in zip(
            following, step_equations(self._integrator, change, x, following), strict=True
        ):
            self._block.dynamics.add(variable == value)
