"""Nonlinear model predictive control: the baseline that optimises online."""

from threading import Lock

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError, SolveError
from ...solvers.arrays import Floats
from ..model.lqr import derived
from ..model.open_loop import OpenLoop, OpenLoopPlans
from ..model.problem import ControlProblem


class NMPC:
    """Solves the problem from each state that it is given, and returns the first move.

    It is called like a `Controller`. It assumes the nominal parameters, and that references and disturbances
    stay as they are. Where no inputs can keep the limits, it breaks them as little as it can.
    """

    #: It is an ideal baseline, which a simulation gives the true states whatever the sensors are.
    reads_states = True

    def __init__(self, problem: ControlProblem, seed: int = 0) -> None:
        self._problem = derived(problem)
        self._open_loop = OpenLoop(self._problem, foresight=False, seed=seed)
        self._plans: OpenLoopPlans | None = None
        # All calls share one graph and the last plans, so threads take turns.
        self._lock = Lock()

    def reset(self) -> None:
        """Forget the last plans, from which the next call would otherwise start."""
        self._plans = None

    def __call__(
        self,
        x: ArrayLike,
        *,
        reference: ArrayLike | None = None,
        disturbance: ArrayLike | None = None,
        previous: ArrayLike | None = None,
    ) -> Floats:
        ports, box = self._problem.ports, self._problem.start_box
        joined = ports.join(x, previous, reference, disturbance)
        observed = joined.reshape(-1, joined.shape[-1])
        if not np.isfinite(observed).all():
            raise ModelError("The NMPC was given a value that is not finite")
        initial_states = np.tile(box.nominal, (len(observed), 1))
        initial_states[:, : observed.shape[1]] = observed
        with self._lock:
            last, self._plans = self._plans, None
            warm = last is not None and len(last.solved) == len(initial_states)
            guess = last.shifted() if last and warm else self._open_loop.guess(initial_states)
            plans = self._open_loop.solve(initial_states, guess)
            if not plans.solved.all():
                origin = box.describe(initial_states[~plans.solved][0])
                raise SolveError(f"The NMPC found no optimal inputs from {origin}")
            self._plans = plans
        u = ports.saturated(ports.inputs.physical(plans.inputs[:, 0]), observed)
        return u.reshape(*joined.shape[:-1], -1)
