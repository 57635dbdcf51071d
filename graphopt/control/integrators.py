"""One step of a plant, as Pyomo constraints on scaled states."""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from .problem import ControlProblem, objects

# Radau IIA with two stages, of which the second is the step's end.
_RADAU = ((5 / 12, -1 / 12), (3 / 4, 1 / 4))


class Stepper:
    """Adds steps to a block, as its `dynamics` and, for an implicit method, its `stages`."""

    def __init__(self, problem: ControlProblem, block: Any) -> None:
        self._problem = problem
        block.stages, block.dynamics = pyo.VarList(), pyo.ConstraintList()
        self._block = block

    def add(self, x: Any, u: Any, following: Any) -> None:
        """Constrain `following` to be the scaled state that the input u, in physical units, leads x to."""
        problem, states = self._problem, self._problem.scales.states

        def change(at: Any) -> Any:
            return problem.rates(states.physical(at), u) * (np.float64(problem.dt) / states.scale)

        if problem.integrator == "discrete":
            self._equate(following, states.scaled(problem.rates(states.physical(x), u)))
        elif problem.integrator == "euler":
            self._equate(following, x + change(x))
        elif problem.integrator == "rk4":
            k1 = change(x)
            k2 = change(x + 0.5 * k1)
            k3 = change(x + 0.5 * k2)
            self._equate(following, x + (k1 + 2 * (k2 + k3) + change(x + k3)) / 6)
        else:
            stages = objects(self._block.stages.add() for _ in x), following
            first, second = map(change, stages)
            for stage, (a, b) in zip(stages, _RADAU, strict=True):
                self._equate(stage, x + a * first + b * second)

    def _equate(self, variables: Any, expressions: Any) -> None:
        for variable, expression in zip(variables, expressions, strict=True):
            self._block.dynamics.add(variable == expression)
