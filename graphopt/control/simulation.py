"""Closed-loop simulation of a control problem's own discrete model."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike

from ..compile.nodes import read_nodes
from ..compile.read import Contents
from ..errors import ModelError
from ..solvers.arrays import Floats
from ..solvers.nlp import excess
from ..solvers.reduced.simulation import Simulation
from .controller import Controller
from .integrators import Stepper
from .problem import ControlProblem, objects


@dataclass(frozen=True, eq=False)
class Trajectories:
    #: (steps + 1, starts, states) and (steps, starts, inputs), in physical units.
    states: Floats
    inputs: Floats
    #: For each start; infinite where the plant's model became undefined.
    costs: Floats
    #: Each state's largest excess over its bounds after step 0; infinite likewise.
    violations: Floats

    @property
    def violation(self) -> float:
        return float(self.violations.max())

    @property
    def cost(self) -> float:
        """The mean over the starts."""
        return float(self.costs.mean())


class Plant:
    """One step of a problem, compiled for batches of states."""

    def __init__(self, problem: ControlProblem) -> None:
        self.problem, states = problem, problem.scales.states
        m = pyo.ConcreteModel()
        m.following = pyo.Var(range(len(states)))
        stepper = Stepper(problem, m)
        m.x, m.u = pyo.Var(range(len(states))), pyo.Var(range(len(problem.inputs)))
        x, u, following = (objects(variable.values()) for variable in (m.x, m.u, m.following))
        stepper.add(x, u, following)
        m.stage_cost = pyo.Objective(expr=problem.cost(states.physical(following), u))
        m.terminal_cost = pyo.Objective(expr=problem.final_cost(states.physical(following)))
        source = read_nodes([Contents.of(m)], [], None, str).source
        # The step's unknowns come first, and the two costs are the rows after its equations.
        self._n_unknowns = len(m.dynamics)
        simulation = Simulation.find(
            source.table.model(self._n_unknowns, self._n_unknowns), np.ones(self._n_unknowns, bool)
        )
        if simulation is None:
            raise ModelError("The radau integrator takes at most 200 coupled states")
        self._simulation, self._targets = simulation, source.table.row_lower[: self._n_unknowns]

    def run(self, controller: Callable[[Floats], ArrayLike], starts: Floats, steps: int) -> Trajectories:
        signals, n, lanes = self.problem.scales.states, self._n_unknowns, len(starts)
        nx, nu = len(signals), len(self.problem.inputs)
        x, u, costs = np.empty((steps + 1, lanes, nx)), np.empty((steps, lanes, nu)), np.zeros(lanes)
        x[0] = starts
        columns, targets = np.zeros((n + nx + nu, lanes)), np.repeat(self._targets, lanes, 1)
        with np.errstate(all="ignore"):
            columns[:nx] = signals.scaled(starts).T
            pivots = self._simulation.pivots(columns)
            for step in range(steps):
                u[step] = controller(x[step])
                # The present state is also the first guess at each implicit stage.
                columns[nx : n + nx].reshape(-1, nx, lanes)[:] = columns[:nx]
                columns[n + nx :] = u[step].T
                rows = self._simulation.run(columns, targets, pivots)
                x[step + 1] = signals.physical(columns[:nx].T)
                costs += rows[n]
            costs += rows[n + 1]
            violations = np.abs(excess(x[1:], signals.lower, signals.upper)).max(axis=0).max(axis=0)
        return Trajectories(
            x, u, *(np.where(np.isfinite(values), values, np.inf) for values in (costs, violations))
        )


def simulate(
    problem: ControlProblem,
    controller: Callable[[Floats], ArrayLike],
    starts: ArrayLike | None = None,
    steps: int | None = None,
) -> Trajectories:
    """Run a controller, or any function of a batch of states, from the test starts or from given ones.

    Inputs saturate at their bounds.
    """
    if isinstance(controller, Controller):
        ours, theirs = (
            (tuple(problem.states), tuple(problem.inputs)),
            (controller.states.names, controller.inputs.names),
        )
        if ours != theirs:
            raise ModelError(
                f"The controller is for the states and inputs {theirs}, and the problem has {ours}"
            )
    elif not callable(controller):
        raise ModelError(f"controller must be a Controller or a function, not {type(controller).__name__}")
    if steps is not None and not (isinstance(steps, Integral) and steps >= 1):
        raise ModelError(f"steps must be a whole number, at least 1, not {steps!r}")
    chosen = problem.test_starts() if starts is None else problem.check_starts(starts)
    lower, upper = problem.scales.inputs.lower, problem.scales.inputs.upper

    def saturated(x: Floats) -> Floats:
        u: Floats = np.clip(np.reshape(controller(x), (len(x), -1)), lower, upper)
        return u

    return Plant(problem).run(saturated, chosen, steps or problem.horizon)
