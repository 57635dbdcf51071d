"""Nonlinear model predictive control: the baseline that optimises online."""

import math
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError, SolveError
from ...graph.binding.bound_graph import BoundGraph
from ...solvers.arrays import Floats
from ...solvers.interface import SOLVED
from ..model.lqr import derived
from ..model.open_loop import OpenLoop
from ..model.problem import ControlProblem
from ..model.user_functions import objects

# How far each guess's inputs may lie from their middle. The first is for a plan that keeps the limits. The
# others may break them, and each is tried only after a failure.
_GUESS_SPREADS = (0.1, 0.1, *[1.0] * 16)
_NO_EXCESS = 1e-8  # in the limits' scales


class NMPC:
    """Solves the problem from each state that it is given, and returns the first move.

    It is called like a `Controller`. It assumes the nominal parameters, and that references and disturbances
    stay as they are. Where no inputs can keep the limits, it breaks them as little as it can.

    Args:
        problem: The plant, its limits, its cost and its horizon.
        seed: Of the random inputs from which a first plan starts.
    """

    #: It is an ideal baseline, which a simulation gives the true states whatever the sensors are.
    reads_states = True

    def __init__(self, problem: ControlProblem, seed: int = 0) -> None:
        self._problem = derived(problem)
        self._open_loop, ports = OpenLoop(self._problem, foresight=False, seed=seed), self._problem.ports
        self._strict = self._open_loop.bind(self._outputs, strict=True)
        # The horizon takes the states scaled, and the rest of an observation as it is.
        others, scales = (0, len(ports.observed) - len(ports.states)), self._problem.scales.states
        self._center = np.pad(scales.center, others)
        self._scale = np.pad(scales.scale, others, constant_values=1)
        #: The solver that found the last plan, and that still holds it.
        self._planner: BoundGraph | None = None
        #: For each state of the last batch: that solver, and where it ended.
        self._plans: list[tuple[BoundGraph, Floats]] = []
        # All calls share the solvers and the last plans, so threads take turns.
        self._lock = Lock()

    def _outputs(self, model: Any) -> list[Any]:
        """The first move, and the excess over the limits."""
        return [list(self._problem.ports.inputs.physical(objects(model.v[0, :]))), model.excess]

    @cached_property
    def _lenient(self) -> BoundGraph:
        return self._open_loop.bind(self._outputs)

    def reset(self) -> None:
        """Forget the last plans, from which the next call would otherwise start."""
        self._planner, self._plans = None, []

    def __call__(
        self,
        x: ArrayLike,
        *,
        reference: ArrayLike | None = None,
        disturbance: ArrayLike | None = None,
        previous: ArrayLike | None = None,
    ) -> Floats:
        """Return the inputs for a state, or for a batch of states along the last axis.

        The keywords are as for a `Controller`. Each state starts from its own plan in the last call, if that
        had as many states.

        Raises:
            ModelError: If an argument has the wrong shape, or is not finite.
            SolveError: If no plan is found from any of several guesses.
        """
        ports = self._problem.ports
        joined = ports.join(x, previous, reference, disturbance)
        with self._lock:
            if joined.ndim > 1:
                return ports.saturated(self._moves(joined), joined)
            self._plans = []
            return ports.saturated(self._move(joined), joined)

    def _moves(self, observed: Floats) -> Floats:
        """For a batch, each of whose states goes on from its own plan in the last batch of that size."""
        rows, last, self._plans = observed.reshape(-1, observed.shape[-1]), self._plans, []
        moves = np.empty((len(rows), len(self._problem.ports.inputs)))
        plans: list[tuple[BoundGraph, Floats]] = []
        for row, observation in enumerate(rows):
            self._planner = None
            if len(last) == len(rows):
                self._planner, state = last[row]
                self._planner.state[:] = state
            moves[row] = self._move(observation)
            assert self._planner is not None
            plans.append((self._planner, self._planner.state.copy()))
        self._plans, self._planner = plans, None
        return moves.reshape(*observed.shape[:-1], moves.shape[1])

    def _move(self, observation: Floats) -> Floats:
        """The first move of a new plan, as a view that the next solve overwrites."""
        planner, self._planner = self._planner, None
        if not math.isfinite(sum(observation.tolist())):
            raise ModelError("The NMPC was given a value that is not finite")
        if planner is None or not self._solves_warm(observation, planner):
            planner = self._solved_cold(observation)
        self._planner = planner
        return planner.outputs[:-1]

    def _solves_warm(self, observation: Floats, bound: BoundGraph) -> bool:
        np.divide(observation - self._center, self._scale, bound.inputs[: len(observation)])
        # Once the limits can be kept again, the smaller problem takes over.
        return bound.solve() in SOLVED and (bound is self._strict or bound.outputs[-1] > _NO_EXCESS)

    def _solved_cold(self, observation: Floats) -> BoundGraph:
        box = self._problem.start_box
        start = np.append(observation, box.nominal[len(observation) :])
        for attempt, spread in enumerate(_GUESS_SPREADS):
            bound = self._lenient if attempt else self._strict
            self._open_loop.pose(bound, start, self._open_loop.guess(start[None], spread))
            if bound.solve(warm_start=False) in SOLVED:
                return bound
        raise SolveError(f"The NMPC found no optimal inputs from {box.describe(start)}")
