"""A control problem's discrete model, compiled for batches of starts."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyomo.environ as pyo

from ...compile.reading.contents import Contents
from ...compile.reading.nodes import NodeReader
from ...errors import ModelError
from ...solvers.arrays import Bools, Floats
from ...solvers.reduced.simulation import Simulation
from ..policy.controller import Controller
from .feedback import Law, SensedLaw, decide
from .problem import ControlProblem
from .stepper import Stepper
from .user_functions import objects


@dataclass(frozen=True, eq=False)
class Trajectories:
    #: (steps + 1, starts, states), (steps, starts, inputs) and (steps, starts, signals), in physical units.
    states: Floats
    inputs: Floats
    signals: Floats
    #: For each start; infinite where the plant's model became undefined.
    costs: Floats
    #: By how much each of `problem.limits` is broken after each step, as (steps, starts, limits).
    excesses: Floats
    #: Each step's cost, without the terminal cost, as (steps, starts).
    stage_costs: Floats
    #: The controller's memory after each step, as (steps, starts, entries). `controller.observer` names them.
    memory: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))

    @cached_property
    def defined(self) -> Bools:
        """For each start, whether the states and the constraints stayed finite."""
        return np.asarray(
            np.isfinite(self.states.sum(axis=0).sum(axis=1)) & (self._peaks < np.inf).all(axis=1)
        )

    @cached_property
    def _peaks(self) -> Floats:
        return np.asarray(self.excesses.max(axis=0))

    def violations(self, scales: Floats | float = 1.0) -> Floats:
        """Each start's largest excess over a limit, or 0; infinite where the model became undefined."""
        return np.where(self.defined, (self._peaks / scales).max(axis=1, initial=0.0), np.inf)

    def at_samples(self) -> Trajectories:
        """A run with substeps as one without. Each step keeps the largest excesses within it."""
        steps, substeps = len(self.inputs), len(self.excesses) // len(self.inputs)
        if substeps == 1:
            return self
        excesses = self.excesses.reshape(steps, substeps, *self.excesses.shape[1:]).max(axis=1)
        return replace(self, states=self.states[::substeps], excesses=excesses)

    @property
    def violation(self) -> float:
        return float(self.violations().max())

    @property
    def cost(self) -> float:
        """The mean over the starts."""
        return float(self.costs.mean())


class PlantStep(NamedTuple):
    """Each has a row for each lane, in physical units."""

    states: Floats
    cost: Floats
    terminal_cost: Floats
    #: The functions of the path constraints and of the terminal set.
    constraints: Floats


class CompiledPlant:
    def __init__(self, problem: ControlProblem, substeps: int = 1) -> None:
        """With `substeps`, a run takes that many steps of a finer integrator for each input."""
        self.problem, self._substeps, states = problem, substeps, problem.scales.states
        m = pyo.ConcreteModel()
        m.following = pyo.Var(range(len(states)))
        stepper = Stepper(problem, m, substeps)
        m.x, m.previous = pyo.Var(range(len(states))), pyo.Var(range(len(problem.ports.previous)))
        m.p, m.u = pyo.Var(range(len(problem.ranges))), pyo.Var(range(len(problem.inputs)))
        following, x, previous, p, u = (
            objects(variable.values()) for variable in (m.following, m.x, m.previous, m.p, m.u)
        )
        reached = stepper.add(x, u, p, following)
        stage, end = problem.stage(reached, u, previous, p), problem.end(reached, u, p)
        rows = [stage.cost, end.cost, *(excess for _, excess in stage.excesses + end.excesses)]
        m.rows = pyo.Objective(range(len(rows)), rule=lambda _, index: rows[index])
        source = NodeReader([Contents(m)]).read().source
        # The step's unknowns come first, and the costs and constraints are the rows after its equations.
        n = self._n_unknowns = len(m.dynamics)
        self._roots = slice(n - len(m.roots), n)
        simulation = Simulation.find(source.arrays.settled().bordered(n, n), np.ones(n, bool))
        if simulation is None:
            raise ModelError(f"The {problem.integrator} integrator takes at most 200 coupled states")
        self._simulation, self._targets = simulation, source.arrays.row_lower[:n]

    def _solved(self, now: Floats, u: Floats) -> tuple[Floats, Floats]:
        """The step's scaled states and stages, and its rows."""
        unknowns, rows = self._solved_from(0.0, now, u)
        if self.problem.algebraic_system.unknowns:
            # Newton's method may have missed the solution that lies within the bounds.
            roots, points = self.problem.roots, len(unknowns[self._roots]) // len(self.problem.roots.center)

            def missed(found: Floats) -> Bools:
                z = roots.center + roots.scale * found[self._roots].T.reshape(found.shape[1], points, -1)
                return np.asarray(~roots.within_bounds(z).all(axis=1))

            for guess in np.tile((roots.spare_guesses - roots.center) / roots.scale, points):
                if len(lanes := np.flatnonzero(missed(unknowns) & np.isfinite(now).all(axis=1))):
                    again, rows_again = self._solved_from(guess[:, None], now[lanes], u[lanes])
                    kept = ~missed(again)
                    unknowns[:, lanes[kept]], rows[:, lanes[kept]] = again[:, kept], rows_again[:, kept]
        return unknowns[: self._roots.start], rows

    def _solved_from(self, roots: Floats | float, now: Floats, u: Floats) -> tuple[Floats, Floats]:
        """All the scaled unknowns, and the rows, from a guess at the algebraic unknowns."""
        states, n = self.problem.scales.states, self._n_unknowns
        nx, end = len(states), n + now.shape[1]
        columns = np.empty((end + u.shape[1], len(now)))
        # The present state is also the first guess at each stage.
        columns[n : n + nx] = states.scaled(now[:, :nx]).T
        columns[: self._roots.start].reshape(-1, nx, len(now))[:] = columns[n : n + nx]
        columns[self._roots], columns[n + nx : end], columns[end:] = roots, now[:, nx:].T, u.T
        # Each explicit unknown stands alone on one side of its equation, but Pyomo may swap the sides.
        pivots, targets = (np.repeat(column, len(now), 1) for column in (self._pivots, self._targets))
        rows = self._simulation.run(columns, targets, pivots)
        return columns[:n], rows[n:-1]

    @cached_property
    def _pivots(self) -> Floats:
        return self._simulation.pivots(np.zeros((self._simulation.model.n_columns, 1)))

    def step(self, now: Floats, u: Floats) -> PlantStep:
        """`now` has rows of the states, any previous inputs and the signals."""
        states = self.problem.scales.states
        unknowns, rows = self._solved(now, u)
        return PlantStep(states.physical(unknowns[: len(states)].T), rows[0], rows[1], rows[2:].T)

    def stages(self, now: Floats, u: Floats) -> Floats:
        """The inner stages of an implicit step, and then its end, in physical units."""
        states = self.problem.scales.states
        end, *inner = self._solved(now, u)[0].reshape(-1, len(states), len(now))
        return np.hstack([states.physical(stage.T) for stage in (*inner, end)])

    def run(
        self, law: Controller | SensedLaw | Law, starts: Floats, steps: int, signals: Floats | None = None
    ) -> Trajectories:
        """`signals` take the place of the starts' own schedule."""
        problem, box, lanes, repeats = self.problem, self.problem.start_box, len(starts), self._substeps
        limits, nx = problem.limits, box.n_states
        memories: list[Floats] = []
        signals = box.schedule(starts, steps) if signals is None else signals
        x = np.empty((steps * repeats + 1, lanes, nx))
        u, stage_costs = np.empty((steps, lanes, len(problem.inputs))), np.empty((steps, lanes))
        constraints = np.empty((steps * repeats, lanes, len(limits.names) - limits.n_bounds))
        now = starts[:, : box.signals.stop].copy()
        x[0] = now[:, :nx]
        with np.errstate(all="ignore"):
            for step in range(steps):
                now[:, box.signals] = signals[step]
                u[step], memory = decide(problem, law, now, memories[-1] if step else None)
                memories.append(memory)
                for substep in range(step * repeats, (step + 1) * repeats):
                    taken = self.step(now, u[step])
                    x[substep + 1] = now[:, :nx] = taken.states
                    constraints[substep] = taken.constraints
                stage_costs[step] = taken.cost
                if problem.remembers:
                    now[:, nx : box.signals.start] = u[step]
            costs = stage_costs.sum(axis=0) + taken.terminal_cost
            excesses = limits.excesses(x[1:], x[1:], constraints)
        excesses[np.arange(1, len(x)) != problem.horizon * repeats, :, limits.n_path :] = -np.inf
        costs = np.where(np.isfinite(costs), costs, np.inf)
        return Trajectories(x, u, signals, costs, excesses, stage_costs, np.array(memories))


plant_of = lru_cache(maxsize=8)(CompiledPlant)
