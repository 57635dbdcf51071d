"""One step of a plant, as Pyomo constraints."""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from .integrators import integrator_named
from .problem import ControlProblem
from .user_functions import objects


class Stepper:
    """Adds steps to a block, as its `dynamics` and, for an implicit method, its `stages`."""

    def __init__(self, problem: ControlProblem, block: Any, substeps: int = 1) -> None:
        """With substeps, each is a share of dt, and is taken by the integrator's `finer` one."""
        self._problem, self._substeps = problem, substeps
        self._integrator = integrator_named(problem.integrator)
        if substeps > 1 and self._integrator.finer is not None:
            self._integrator = integrator_named(self._integrator.finer)
        block.stages, block.dynamics = pyo.VarList(), pyo.ConstraintList()
        self._block = block

    def add(self, x: Any, u: Any, p: Any, following: Any) -> None:
        """Constrain `following` to be the scaled state that the input u, in physical units, leads x to."""
        problem, states = self._problem, self._problem.scales.states

        def change(at: Any) -> Any:
            rates = problem.rates(states.physical(at), u, p)
            if not self._integrator.continuous:
                return states.scaled(rates)
            return rates * (np.float64(problem.dt) / self._substeps / states.scale)

        inner = objects(self._block.stages.add() for _ in range(self._integrator.n_inner_stages * len(x)))
        unknowns = np.concatenate([inner, following])
        for variable, value in zip(unknowns, self._integrator.equations(change, x, unknowns), strict=True):
            self._block.dynamics.add(variable == value)
