"""The best sequence of inputs from each of many starts, with no network in the way.

A *plan* solves the NLP of one start, in its scaled inputs v and states x, and its largest scaled excess e:

    min cost(x, v) + price × e    s.t.  the model's equations,  each limit's excess ≤ e − margin,  e ≥ 0

So a plan exists even where the limits cannot be kept.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from ...graph import ModelGraph
from ...graph.binding.bound_graph import BoundGraph
from ...solvers import Status
from ...solvers.arrays import Bools, Floats
from ...solvers.schur import SerialSchurSolver
from .horizon import Horizon
from .integrators import integrator_named
from .problem import ControlProblem
from .user_functions import objects

# The price of the largest scaled excess, beside a cost of about 1. Being linear and high, it leaves the
# limits exact wherever they can be kept.
_PRICE = 1e3
# If only the limits matter, the scaled inputs are charged this little, which makes the optimum unique.
_INPUT_CHARGE = 1e-3
# Rough plans are solved in batches of at most so many, since one failure spoils its whole batch.
_MOST_AT_ONCE = 512
# By default, `solve` gives up after so many failed solves.
_RETRIES = 16
_EXACT_SOLVE: dict[str, Any] = {"tol": 1e-9, "max_iter": 300}
_ROUGH_SOLVE: dict[str, Any] = {"tol": 1e-6, "max_iter": 100}
# Where the cost is flat, the solver wanders near the optimum. So a rough plan may miss the model's equations
# by this share of a state's scale.
_ROUGH_DEFECT = 0.01
# If it misses by more, it is steadied: its scaled moves are charged, its excess is cheaper, and it may miss
# by more still.
_STEADYING = 2e-3
_STEADIED_PRICE = 50.0
_STEADIED_DEFECT = 0.1


class OpenLoopPlans(NamedTuple):
    """Plans, or guesses at them. Each member has an entry for each start."""

    #: (starts, steps, inputs) and (starts, steps, states), both scaled.
    inputs: Floats
    states: Floats
    #: The largest excess of each plan, in its limit's scale.
    excesses: Floats
    #: Whether the solver converged. If not, the other members hold only a guess.
    solved: Bools
    #: How fast each plan's cost would rise if all its limits were drawn in, in their scales.
    prices: Floats

    @classmethod
    def unsolved(cls, problem: ControlProblem, count: int) -> OpenLoopPlans:
        """Return so many plans of zeros, marked as not solved."""
        inputs, states = (
            np.zeros((count, problem.horizon, len(names))) for names in (problem.inputs, problem.states)
        )
        return cls(inputs, states, np.full(count, np.inf), np.zeros(count, bool), np.zeros(count))

    def take(self, rows: Any) -> OpenLoopPlans:
        """Return the plans at these rows."""
        return OpenLoopPlans(*(part[rows] for part in self))


def guess_at(problem: ControlProblem, states: Floats) -> dict[str, Floats]:
    """Return values for the variables of a `Horizon`, from scaled states as (starts, steps, states)."""
    if n_inner := integrator_named(problem.integrator).n_inner_stages:
        return {"x": states, "stages": np.tile(states, n_inner).reshape(len(states), -1)}
    return {"x": states}


class OpenLoop:
    """Finds plans for one problem, each from its own guess."""

    def __init__(
        self,
        problem: ControlProblem,
        foresight: bool,
        seed: int = 0,
        costed: bool = True,
        *,
        margin: float = 0.0,
        overshoot: float = math.inf,
        rough: bool = False,
        steadied: bool = False,
        deadline: float = math.inf,
    ) -> None:
        """Build the model of one plan over the problem's horizon.

        Args:
            foresight: Whether signals follow their profiles. Otherwise they keep their values in the start.
            seed: Of the random guesses.
            costed: Whether the problem's cost counts. Otherwise only the limits matter.
            margin: By how much of its scale each limit is drawn in. The plans' excesses count from there.
            overshoot: By how much of its scale a state may pass its bounds, in any iterate. A small value
                keeps the solver from poles and roots beyond them, but fails where a bound cannot nearly be
                kept.
            rough: Whether plans are found together, in few iterations and to a loose tolerance.
            steadied: Whether a rough plan's moves are charged, which keeps the solver from wandering.
            deadline: By `time.perf_counter`. Plans that are not found by then are returned as unsolved.
        """
        self._rough, self._deadline = rough, deadline
        self._defect = _STEADIED_DEFECT if steadied or not costed else _ROUGH_DEFECT
        self._problem, self._generator = problem, np.random.default_rng(seed)
        #: Kept for the next batch of the same size, which then compiles nothing.
        self._graph: ModelGraph | None = None
        self._horizon = Horizon(problem, problem.horizon, foresight and bool(problem.profiles))
        self._add_steps()
        if overshoot < math.inf:
            self._confine_states(overshoot)
        constraint_rows, lower_rows, upper_rows = self._add_limits(margin)
        self._state_limits = lower_rows + upper_rows
        m = self._horizon.model
        #: Lists of variables or constraints that each go through the steps in order.
        self._sequences = [
            list(part.values()) for part in (m.v, m.x, m.stages, m.roots, m.dynamics, m.rate_limits)
        ]
        self._sequences += [constraint_rows, lower_rows, upper_rows]
        self._add_objective(costed, steadied)

    def _add_steps(self) -> None:
        """Add the scaled inputs `v`, with their bounds and rate limits, and the steps that they drive."""
        problem, m = self._problem, self._horizon.model
        inputs = problem.ports.inputs
        sides = self._input_bounds.T.tolist()
        m.v = pyo.Var(range(problem.horizon), range(len(inputs)), bounds=lambda _, k, i: tuple(sides[i]))
        m.excess, m.rate_limits = pyo.Var(bounds=(0, None), initialize=0.0), pyo.ConstraintList()

        def choose(step: int, _: Any, previous: Any) -> Any:
            u = inputs.center + inputs.unit * objects(m.v[step, index] for index in range(len(inputs)))
            for index, rate in enumerate(problem.ports.rate_limits.tolist()):
                if rate < np.inf:
                    m.rate_limits.add((-1, (u[index] - previous[index]) / rate, 1))
            return u

        self._horizon.unroll(choose)

    @property
    def _input_bounds(self) -> Floats:
        """The scaled lower bounds of the inputs, and their upper ones."""
        inputs = self._problem.ports.inputs
        return np.asarray((np.array([inputs.lower, inputs.upper]) - inputs.center) / inputs.unit)

    @property
    def _state_bounds(self) -> list[list[float]]:
        """The scaled hard bounds of each state, as [lower, upper]."""
        limits = self._problem.limits
        return list(self._problem.ports.states.scaled(np.array([limits.lower, limits.upper])).T.tolist())

    def _confine_states(self, overshoot: float) -> None:
        m, bounds = self._horizon.model, self._state_bounds
        for variable, (lower, upper) in zip([*m.x.values(), *m.stages.values()], cycle(bounds)):
            variable.bounds = lower - overshoot, upper + overshoot

    def _add_limits(self, margin: float) -> list[list[Any]]:
        """Add and return the rows of the constraints, those of the lower bounds, and those of the upper."""
        m, bounds = self._horizon.model, self._state_bounds
        groups = [list(self._horizon.excesses)]
        for side, sign in enumerate((-1, 1)):
            pairs = ((x, bounds[index][side]) for (_, index), x in m.x.items())
            groups.append([sign * (x - bound) for x, bound in pairs if math.isfinite(bound)])
        m.margins = pyo.ConstraintList()
        return [[m.margins.add(row - m.excess <= -margin) for row in rows] for rows in groups]

    def _add_objective(self, costed: bool, steadied: bool) -> None:
        problem, m = self._problem, self._horizon.model
        if costed:
            cost = self._horizon.cost / problem.scales.cost
        else:
            cost = _INPUT_CHARGE * sum(v**2 for v in m.v.values())
        if steadied:
            moves = np.diff(objects(m.v.values()).reshape(problem.horizon, -1), axis=0)
            cost += _STEADYING * sum(moves.ravel() ** 2)
        m.cost = pyo.Objective(expr=cost + (_STEADIED_PRICE if steadied else _PRICE) * m.excess)

    def guess(self, starts: Floats, spread: float = 0.1) -> OpenLoopPlans:
        """Return guesses with constant states and inputs.

        The inputs are up to `spread` of their scales off their middle, which may be a stationary point.
        """
        problem, count = self._problem, len(starts)
        inputs, states = problem.ports.inputs, problem.ports.states
        offsets = spread * self._generator.uniform(-1, 1, (count, len(inputs)))
        v = np.clip(inputs.middle + offsets, *self._input_bounds)
        plans = OpenLoopPlans.unsolved(problem, count)
        plans.inputs[:], plans.states[:] = v[:, None], states.scaled(starts[:, None, : len(states)])
        return plans

    def solve(self, starts: Floats, guess: OpenLoopPlans, retries: int = _RETRIES) -> OpenLoopPlans:
        """Return locally optimal plans. Where a limit cannot be kept, they break it as little as they can.

        Rough plans are found in batches. A failed batch is halved, and a single start gets a new guess.
        """
        plans = guess.take(np.arange(len(starts)))
        plans.solved[:] = False
        n_batches = math.ceil(len(starts) / _MOST_AT_ONCE) if self._rough else len(starts)
        batches = np.array_split(np.arange(len(starts)), n_batches)
        solve = self._solve_together if self._rough else self._solve_alone
        while batches and retries >= 0 and time.perf_counter() < self._deadline:
            rows = batches.pop()
            found = solve(starts[rows], plans.take(rows))
            if not found.solved.all():
                retries -= 1
                batches += np.array_split(rows, min(2, len(rows)))
                found = self.guess(starts[rows], 1.0) if len(rows) == 1 else plans.take(rows)
            for part, values in zip(plans, found, strict=True):
                part[rows] = values
        return plans

    def bind(self, outputs: Callable[[Any], list[Any]], strict: bool = False) -> BoundGraph:
        """Bind the problem for one start, with some `outputs` of its model. A warm start is one step later.

        A `strict` one allows no excess, and holds the states by bounds. It is much smaller, but may be
        infeasible.
        """
        m, steps = self._horizon.model, self._problem.horizon
        # Binding copies the model, so these edits are undone at once.
        with ExitStack() as edits:
            if strict:
                sides = self._state_bounds
                m.excess.fix(0.0)
                edits.callback(m.excess.unfix)
                for (_, index), variable in m.x.items():
                    edits.callback(setattr, variable, "bounds", variable.bounds)
                    variable.bounds = sides[index]
                for row in self._state_limits:
                    row.deactivate()
                    edits.callback(row.activate)
            shift = [
                (parts, len(parts) // steps)
                for parts in self._sequences
                if len(parts) >= steps and getattr(parts[0], "active", True)
            ]
            inputs, guesses = [m.x0, m.previous, m.p], [m.v, m.x, m.stages]
            return self._graph_of_one.bind(inputs, outputs(m), guesses=guesses, shift=shift, **_EXACT_SOLVE)

    def pose(self, bound: BoundGraph, start: Floats, guess: OpenLoopPlans) -> None:
        """Give what `bind` returned a start, and the guess of one plan."""
        bound.inputs[:] = np.concatenate(list(self._horizon.data(start[None]).values()), axis=None)
        bound.guesses[:] = np.concatenate(
            [guess.inputs, *guess_at(self._problem, guess.states).values()], axis=None
        )

    @cached_property
    def _graph_of_one(self) -> ModelGraph:
        graph = ModelGraph()
        graph.add_node("plan", self._horizon.model)
        return graph

    @cached_property
    def _bound(self) -> BoundGraph:
        return self.bind(lambda m: [m.v, m.x, m.excess, m.margins])

    def _solve_alone(self, starts: Floats, guess: OpenLoopPlans) -> OpenLoopPlans:
        """Solve exactly for a single start, by the bound graph."""
        self.pose(self._bound, starts[0], guess)
        is_solved = self._bound.solve(warm_start=False) in (Status.OPTIMAL, Status.ACCEPTABLE)
        ends = np.cumsum([guess.inputs.size, guess.states.size, 1])
        inputs, states, excesses, duals = np.split(self._bound.outputs, ends)
        return OpenLoopPlans(
            inputs.reshape(guess.inputs.shape),
            states.reshape(guess.states.shape),
            excesses,
            np.array([is_solved]),
            np.abs(duals).sum(keepdims=True) * self._problem.scales.cost,
        )

    def _solve_together(self, starts: Floats, guess: OpenLoopPlans) -> OpenLoopPlans:
        """Solve roughly for all the starts, as the scenarios of one graph."""
        data = self._horizon.data(starts) | {"v": guess.inputs} | guess_at(self._problem, guess.states)
        if self._graph is None or self._graph.num_nodes != len(starts):
            self._graph = ModelGraph()
            self._graph.add_scenarios("plan", self._horizon.model, count=len(starts))
        plans = self._graph.scenarios["plan"]
        plans.set_data(data)
        solver = SerialSchurSolver(**_ROUGH_SOLVE)
        solver.time_limit = self._deadline - time.perf_counter()
        solution = self._graph.solve(solver, check=False)
        if solution.status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        is_near = bool(solution.log) and solution.log[-1].violation <= self._defect
        solved = np.full(len(starts), is_near or solution.status in (Status.OPTIMAL, Status.ACCEPTABLE))
        inputs, states, excesses = (solution.value(plans[name]) for name in ("v", "x", "excess"))
        prices = np.zeros(len(starts))
        if len(self._horizon.model.margins) and solved.all():
            prices = np.abs(solution.dual(plans["margins"])).sum(axis=1) * self._problem.scales.cost
        return OpenLoopPlans(inputs, states, excesses, solved, prices)
