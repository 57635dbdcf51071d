"""One step of a plant, as Pyomo constraints."""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from .integrators import integrator_named
from .problem import ControlProblem
from .user_functions import objects


class Stepper:
    """Adds steps to a block, as its `dynamics`, with any inner `stages` and algebraic `roots`."""

    def __init__(self, problem: ControlProblem, block: Any, substeps: int = 1) -> None:
        """With substeps, each is a share of dt, and is taken by the integrator's `finer` one."""
        self._problem, self._substeps = problem, substeps
        self._integrator = integrator_named(problem.integrator)
        if substeps > 1 and self._integrator.finer is not None:
            self._integrator = integrator_named(self._integrator.finer)
        block.stages, block.roots, block.dynamics = pyo.VarList(), pyo.VarList(), pyo.ConstraintList()
        self._block = block
        #: The scaled states inside the steps at which the dynamics are evaluated.
        self.inner_points: list[Any] = []

    def add(self, x: Any, u: Any, p: Any, following: Any) -> Any:
        """Constrain `following` to be the scaled state that the input u, in physical units, leads x to.

        Return it in physical units, with the unknowns of the algebraic equations at its end.
        """
        problem, block, states = self._problem, self._block, self._problem.scales.states

        def completed(at: Any) -> Any:
            return with_roots(problem, block.roots, block.dynamics, states.physical(at), u, p)

        reached = completed(following)

        def change(at: Any) -> Any:
            # The last stage of an implicit method is the end of the step.
            is_end = at[0] is following[0]
            if at is not x and not is_end:
                self.inner_points.append(at)
            rates = problem.rates(reached if is_end else completed(at), u, p)
            if not self._integrator.continuous:
                return states.scaled(rates)
            return rates * (np.float64(problem.dt) / self._substeps / states.scale)

        inner = objects(block.stages.add() for _ in range(self._integrator.n_inner_stages * len(x)))
        unknowns = np.concatenate([inner, following])
        for variable, value in zip(unknowns, self._integrator.equations(change, x, unknowns), strict=True):
            block.dynamics.add(variable == value)
        return reached


def with_roots(problem: ControlProblem, variables: Any, constraints: Any, x: Any, u: Any, p: Any) -> Any:
    """Return the states x with any algebraic unknowns at their end, which are added to these Pyomo lists."""
    return problem.roots.add_to(variables, constraints, x, u, p) if problem.algebraic_system.unknowns else x
