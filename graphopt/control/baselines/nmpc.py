"""Nonlinear model predictive control: the baseline that optimises online."""

from threading import Lock

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError, SolveError
from ...solvers.arrays import Floats
from ...solvers.interface import SOLVED
from ..model.lqr import derived
from ..model.open_loop import OpenLoop
from ..model.problem import ControlProblem
from ..model.user_functions import objects

# How far each guess's inputs may lie from their middle. All but the first are tried only after a failure.
_GUESS_SPREADS = (0.1, *[1.0] * 16)


class NMPC:
    """Solves the problem from each state that it is given, and returns the first move.

    It is called like a `Controller`. It assumes the nominal parameters, and that references and disturbances
    stay as they are. Where no inputs can keep the limits, it breaks them as little as it can.
    """

    #: It is an ideal baseline, which a simulation gives the true states whatever the sensors are.
    reads_states = True

    def __init__(self, problem: ControlProblem, seed: int = 0) -> None:
        self._problem = derived(problem)
        self._open_loop, ports = OpenLoop(self._problem, foresight=False, seed=seed), self._problem.ports
        self._bound = self._open_loop.bind(lambda m: [list(ports.inputs.physical(objects(m.v[0, :])))])
        # The horizon takes the states scaled, and the rest of an observation as it is.
        others = (0, len(ports.observed) - len(ports.states))
        scales = self._problem.scales.states
        self._center, self._scale = (
            np.pad(scales.center, others),
            np.pad(scales.scale, others, constant_values=1),
        )
        #: The last solution for each state of a batch, from which its next solve starts.
        self._solutions = np.empty((0, len(self._bound.state)))
        # All calls share one solver and the last solutions, so threads take turns.
        self._lock = Lock()

    def reset(self) -> None:
        """Forget the last plans, from which the next call would otherwise start."""
        self._solutions = self._solutions[:0]

    def __call__(
        self,
        x: ArrayLike,
        *,
        reference: ArrayLike | None = None,
        disturbance: ArrayLike | None = None,
        previous: ArrayLike | None = None,
    ) -> Floats:
        ports, bound = self._problem.ports, self._bound
        joined = ports.join(x, previous, reference, disturbance)
        observed = joined.reshape(-1, joined.shape[-1])
        if not np.isfinite(observed).all():
            raise ModelError("The NMPC was given a value that is not finite")
        scaled, moves = (observed - self._center) / self._scale, np.empty((len(observed), len(bound.outputs)))
        with self._lock:
            solutions, self._solutions = self._solutions, self._solutions[:0]
            if not (is_warm := len(solutions) == len(observed)):
                solutions = np.empty((len(observed), len(bound.state)))
            for row in range(len(observed)):
                if is_warm:
                    bound.inputs[: len(self._center)], bound.state[:] = scaled[row], solutions[row]
                if not (is_warm and bound.solve() in SOLVED):
                    self._solve_cold(observed[row])
                moves[row], solutions[row] = bound.outputs, bound.state
            self._solutions = solutions
        return ports.saturated(moves, observed).reshape(*joined.shape[:-1], -1)

    def _solve_cold(self, observed: Floats) -> None:
        box = self._problem.start_box
        start = np.append(observed, box.nominal[len(observed) :])
        for spread in _GUESS_SPREADS:
            self._open_loop.pose(self._bound, start, self._open_loop.guess(start[None], spread))
            if self._bound.solve(warm_start=False) in SOLVED:
                return
        raise SolveError(f"The NMPC found no optimal inputs from {box.describe(start)}")
