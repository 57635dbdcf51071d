"""One step of a plant under a controller, on sets.

A set's *entries* are the loop's state (the plant's states, any previous inputs and the controller's memory)
and then its *constants* (references, disturbances and parameters). Noise is drawn anew within each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from ...compile.expressions.code import Objects
from ...solvers.arrays import Bools, Floats, Ints
from ..model.feedback import Feedback
from ..model.integrators import integrator_named
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from ..policy.controller import Controller
from ..policy.forward import LIMITER_CURVE, Algebra
from . import plant_steps
from .budget import Budget
from .enclosure import Builder, Enclosure, Value, Zonotopes
from .enclosure.rounding import PRECISIONS
from .flow import Flow
from .uniqueness import Uniqueness

# The exported C limits a move in the plant's units, and leaves room for its own rounding. The input that
# results is off by no more than if its formula had so many more operations.
_LIMITER_ROUNDINGS = 40


class EnclosedStep(NamedTuple):
    following: Zonotopes
    inputs: Zonotopes
    #: Upper bounds, as (sets, limits). The last column is NaN if the step may be undefined, and else −∞.
    excesses: Floats


class Outputs(NamedTuple):
    """Where each part lies among the outputs of a step's enclosure."""

    following: slice
    inputs: slice
    #: At each instant that is checked: the states, the path constraints and the terminal set.
    checked: slice
    #: For an implicit step: its start, the signals and inputs that it holds, and its stages.
    start: slice
    held: slice
    stages: slice
    unknowns: slice


class ClosedLoop:
    """The controller's arithmetic may be exact, or rounded as by its exported C in this `precision`."""

    def __init__(
        self,
        problem: ControlProblem,
        controller: Controller,
        precision: Literal["single", "double"] = "single",
        step: Flow | None = None,
    ) -> None:
        """`step` takes the place of the problem's integrator."""
        self.problem, self.precision, self._policy = problem, precision, controller.policy
        box, memory_size = problem.start_box, controller.policy.memory_size
        #: Whether its step is that of the problem's integrator.
        self.is_the_model = step is None
        self.n_moving = box.signals.start + memory_size
        #: The columns of the start box that are constants, and all those that are not noise.
        self.constants: Ints = np.arange(box.signals.start, box.signals.stop - len(problem.noise))
        self.columns: Ints = np.append(np.arange(box.signals.start), self.constants)
        #: A usual size of each entry.
        self.scales = np.ones(self.n_moving + len(self.constants))
        self.scales[: box.signals.start] = problem.ports.observed.scale[: box.signals.start]
        self.scales[self.n_moving :] = np.inf

        builder = Builder()
        state, constants = builder.inputs(self.n_moving), builder.inputs(len(self.constants))
        p, x = self._with_noise(builder, constants), state[: box.n_states]
        with self._feedback(builder, x, p) as feedback:
            u, memory = feedback.decide(state, p)
        between: Any
        if step is None:
            stages, between = plant_steps.integrated(builder, problem, x, u, p), []
        else:
            stages, between = step(builder, problem, x, u, p)
        reached = objects(map(builder.stored, stages[-len(x) :]))
        checked = [
            value
            for at in (reached, *between)
            for value in (*at, *plant_steps.limit_values(builder, problem, at, u, p))
        ]
        is_implicit = step is None and integrator_named(problem.integrator).implicit
        self._uniqueness = Uniqueness(problem) if is_implicit else None
        parts: list[Any] = [[*reached, *u[: len(problem.ports.previous)], *memory, *constants], u, checked]
        parts += [x, [*p, *u], stages] if is_implicit else [(), (), ()]
        parts.append(builder.unknown_values())
        self.outputs = Outputs(*(slice(*ends) for ends in pairwise(np.cumsum([0, *map(len, parts)]))))
        self.enclosure = Enclosure(builder, [value for part in parts for value in part])
        self._first = self._first_state() if memory_size else None

    def start(self, lower: Floats, upper: Floats, symbols: Any = ()) -> Zonotopes:
        """Return the sets at which runs begin, for boxes of starts. These columns get the first symbols."""
        sets = Zonotopes.box(lower, upper, symbols).entries(self.columns)
        return sets if self._first is None else self._first(sets)

    def step(self, now: Zonotopes, budget: Budget | None = None) -> EnclosedStep:
        """Enclose one step. The budget pays for what `work` cannot foresee: an implicit step's uniqueness."""
        found = self.enclosure(now)
        excesses = self.excesses(found)
        excesses[~self.is_the_simulated_root(found, budget or Budget()), -1] = np.nan
        return EnclosedStep(
            found.entries(self.outputs.following), found.entries(self.outputs.inputs), excesses
        )

    def excesses(self, found: Zonotopes) -> Floats:
        """Return `EnclosedStep.excesses` for the outputs of the enclosure, whichever root they hold."""
        limits, n, count = self.problem.limits, len(self.problem.states), len(found.center)
        shape = count, -1, n + len(limits.names) - limits.n_bounds
        lower, upper = (side[:, self.outputs.checked].reshape(shape) for side in (found.lower, found.upper))
        at_instants = limits.excesses(lower[:, :, :n], upper[:, :, :n], upper[:, :, n:])
        at_instants[:, 1:, limits.n_path :] = -np.inf
        # A step must be defined even if nothing in it is limited.
        needed = found.upper[:, : self.outputs.inputs.stop].sum(axis=1) + upper[:, :, :n].sum(axis=(1, 2))
        return np.column_stack([at_instants.max(axis=1), 0 * needed - np.inf])

    def is_the_simulated_root(self, found: Zonotopes, budget: Budget) -> Bools:
        """For each set of outputs, return whether a simulation of an implicit step reaches no other."""
        if self._uniqueness is None:
            return np.ones(len(found.center), bool)
        x, held, stages = map(found.entries, (self.outputs.start, self.outputs.held, self.outputs.stages))
        return self._uniqueness.holds(x, held, stages, budget)

    def work(self, n_symbols: int) -> float:
        """Estimate the work of a step, for one set that comes with so many symbols."""
        return self.enclosure.work(n_symbols)

    def _first_state(self) -> Enclosure:
        builder, box = Builder(), self.problem.start_box
        start, constants = builder.inputs(box.signals.start), builder.inputs(len(self.constants))
        p = self._with_noise(builder, constants)
        with self._feedback(builder, start[: box.n_states], p) as feedback:
            state = feedback.first_state(start, p)
        return Enclosure(builder, [*state, *constants])

    def _with_noise(self, builder: Builder, constants: Objects) -> Objects:
        ranges = self.problem.ranges
        return objects([*constants, *(builder.noise(*ranges[name][::2]) for name in self.problem.noise)])

    @contextmanager
    def _feedback(self, builder: Builder, x: Objects, p: Objects) -> Iterator[Feedback]:
        """The sensors belong to the plant, so they are recorded before the chip's rounding begins."""
        problem = self.problem
        measured = x if problem.measurements is None else plant_steps.measurements(builder, problem, x, p)
        measured = objects(map(builder.stored, measured))
        with builder.on_chip(self.precision):
            yield Feedback(problem, self._policy, _algebra(builder), lambda *_: measured)


def _algebra(builder: Builder) -> Algebra:
    def limiter(move: Value) -> Value:
        return builder.rounded(builder.curve(LIMITER_CURVE, move), _LIMITER_ROUNDINGS)

    return Algebra(
        activate=lambda activation, sums: objects(builder.curve(activation.curve, total) for total in sums),
        limiter=lambda moves: objects(map(limiter, moves)),
        concatenate=np.concatenate,
        dense=builder.layer,
        clip=lambda values, lower, upper: objects(map(builder.clipped, values, lower, upper, strict=True)),
        store=lambda values: objects(map(builder.stored, values)),
    )


def fits_single_precision(controller: Controller) -> bool:
    """Return whether the controller's constants are far from the ends of that format's range."""
    largest, signals = PRECISIONS["single"].largest, (controller.ports.observed, controller.inputs)
    scales = np.concatenate([*(part.unit for part in signals), controller.ports.rate_limits])
    return bool(((scales > 1 / largest) & ((scales < largest) | np.isinf(scales))).all())
