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
    """The runs that `simulate` returns. Every array is in the plant's units and the order of declaration."""

    #: The states at each sampling instant, the start included, as (steps + 1, starts, states).
    states: Floats
    #: The inputs that were applied, as (steps, starts, inputs).
    inputs: Floats
    #: The references, disturbances, parameters and noise, as (steps, starts, signals).
    signals: Floats
    #: Each start's cost, with any terminal cost. It is infinite if the plant's model became undefined.
    costs: Floats
    #: By how much each of `problem.limits` is broken after each step, as (steps, starts, limits). Below zero
    #: there is room to spare.
    excesses: Floats
    #: Each step's cost, without the terminal cost, as (steps, starts).
    stage_costs: Floats
    #: The controller's memory after each step, as (steps, starts, entries). `controller.observer` names them.
    memory: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))

    @cached_property
    def defined(self) -> Bools:
        """For each start, whether the states and the constraints stayed finite."""
        # A sum is finite only if all its terms are.
        has_finite_states = np.isfinite(self.states.sum(axis=0).sum(axis=1))
        return np.asarray(has_finite_states & (self._peaks < np.inf).all(axis=1))

    @cached_property
    def _peaks(self) -> Floats:
        return np.asarray(self.excesses.max(axis=0))

    def violations(self, scales: Floats | float = 1.0) -> Floats:
        """Return each start's largest excess over a limit, or 0, or infinity if the model became undefined.

        Args:
            scales: What each limit's excess is divided by, such as `problem.limits.scales`.
        """
        return np.where(self.defined, (self._peaks / scales).max(axis=1, initial=0.0), np.inf)

    def at_samples(self) -> Trajectories:
        """Return a run with substeps as one without. Each step keeps the largest excesses within it.

        :meta private:
        """
        steps, substeps = len(self.inputs), len(self.excesses) // len(self.inputs)
        if substeps == 1:
            return self
        excesses = self.excesses.reshape(steps, substeps, *self.excesses.shape[1:]).max(axis=1)
        return replace(self, states=self.states[::substeps], excesses=excesses)

    @property
    def violation(self) -> float:
        """The largest of the `violations`, which is 0 if every run keeps every limit."""
        return float(self.violations().max())

    @property
    def cost(self) -> float:
        """The mean of the `costs` over the starts."""
        return float(self.costs.mean())


class PlantStep(NamedTuple):
    """The outcome of one step, in the plant's units. Each member has a row for each *lane*, or start."""

    states: Floats
    cost: Floats
    terminal_cost: Floats
    #: The functions of the path constraints and of the terminal set.
    constraints: Floats


class CompiledPlant:
    """Simulates the very equations that training constrains, for many starts at once."""

    def __init__(self, problem: ControlProblem, substeps: int = 1) -> None:
        """With `substeps`, a run takes that many steps of a finer integrator for each input."""
        self.problem, self._substeps = problem, substeps
        states = problem.scales.states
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
        """Return the step's scaled states and stages, and then its costs and constraints, with lanes last."""
        unknowns, rows = self._solved_from(0.0, now, u)
        if self.problem.algebraic_system.unknowns:
            # Newton's method may have missed the solution that lies within the bounds.
            roots = self.problem.roots
            n_points = len(unknowns[self._roots]) // len(roots.center)
            for guess in np.tile((roots.spare_guesses - roots.center) / roots.scale, n_points):
                lanes = np.flatnonzero(~self._are_within_bounds(unknowns) & np.isfinite(now).all(axis=1))
                if not len(lanes):
                    break
                again, rows_again = self._solved_from(guess[:, None], now[lanes], u[lanes])
                kept = self._are_within_bounds(again)
                unknowns[:, lanes[kept]], rows[:, lanes[kept]] = again[:, kept], rows_again[:, kept]
        return unknowns[: self._roots.start], rows

    def _are_within_bounds(self, unknowns: Floats) -> Bools:
        """Return for each lane whether the algebraic unknowns keep their bounds all through the step."""
        roots = self.problem.roots
        scaled = unknowns[self._roots].T.reshape(unknowns.shape[1], -1, len(roots.center))
        return np.asarray(roots.within_bounds(roots.center + roots.scale * scaled).all(axis=1))

    def _solved_from(self, roots: Floats | float, now: Floats, u: Floats) -> tuple[Floats, Floats]:
        """Return all the scaled unknowns, and the costs and constraints, from a guess at the `roots`."""
        states, n = self.problem.scales.states, self._n_unknowns
        nx, end = len(states), n + now.shape[1]
        # The model's variables are the unknowns, then the entries of `now`, and then the inputs.
        columns = np.empty((end + u.shape[1], len(now)))
        # The present state is also the first guess at each stage.
        columns[n : n + nx] = states.scaled(now[:, :nx]).T
        columns[: self._roots.start].reshape(-1, nx, len(now))[:] = columns[n : n + nx]
        columns[self._roots] = roots
        columns[n + nx : end], columns[end:] = now[:, nx:].T, u.T
        # Each explicit unknown stands alone on one side of its equation, but Pyomo may swap the sides.
        pivots, targets = (np.repeat(column, len(now), 1) for column in (self._pivots, self._targets))
        rows = self._simulation.run(columns, targets, pivots)
        return columns[:n], rows[n:-1]

    @cached_property
    def _pivots(self) -> Floats:
        return self._simulation.pivots(np.zeros((self._simulation.model.n_columns, 1)))

    def step(self, now: Floats, u: Floats) -> PlantStep:
        """Take a step from each row of `now`: the states, any previous inputs and the signals."""
        states = self.problem.scales.states
        unknowns, rows = self._solved(now, u)
        return PlantStep(states.physical(unknowns[: len(states)].T), rows[0], rows[1], rows[2:].T)

    def stages(self, now: Floats, u: Floats) -> Floats:
        """Return the inner stages of an implicit step, and then its end, in the plant's units."""
        states = self.problem.scales.states
        end, *inner = self._solved(now, u)[0].reshape(-1, len(states), len(now))
        return np.hstack([states.physical(stage.T) for stage in (*inner, end)])

    def run(
        self, law: Controller | SensedLaw | Law, starts: Floats, steps: int, signals: Floats | None = None
    ) -> Trajectories:
        """Run the closed loop from whole, checked starts. The law's inputs are applied as they are.

        Args:
            signals: As (steps, starts, signals). They take the place of the starts' own schedule.
        """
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
        # The terminal set counts only at the end of the stated horizon.
        excesses[np.arange(1, len(x)) != problem.horizon * repeats, :, limits.n_path :] = -np.inf
        costs = np.where(np.isfinite(costs), costs, np.inf)
        return Trajectories(x, u, signals, costs, excesses, stage_costs, np.array(memories))


#: Returns the `CompiledPlant` of a derived problem. The last few are kept, since compiling is slow.
plant_of = lru_cache(maxsize=8)(CompiledPlant)
