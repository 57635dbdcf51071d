"""The filter line search, with second-order corrections. A point has an infeasibility θ and a value φ."""

import numpy as np

from ..jit.functions import jitable
from ..jit.structs import Struct, Vector
from .steps import Steps

# The Greek names are those of Wächter and Biegler (2006). A trial must lower θ by this share,
_GAMMA_THETA = 1e-5
# or else lower φ by this multiple of θ.
_GAMMA_PHI = 1e-8
# This is the margin of safety on the shortest step that is tried.
_GAMMA_ALPHA = 0.05
# By Armijo's rule, φ must fall by this share of what its slope promises.
_ETA = 1e-8
# The switching condition compares θ to this power
_S_THETA = 1.1
# with the slope of φ to this one.
_S_PHI = 2.3
# A step gets so many second-order corrections at most,
_MOST_CORRECTIONS = 4
# and each must bring θ below this share of the last.
_CORRECTION_GAIN = 0.99
_EPSILON = 10 * float(np.finfo(float).eps)
# The filter is emptied at each change of μ, so it rarely fills. Its oldest entry then makes room.
_FILTER_SIZE = 1000


class FilterSearch(Struct):
    """The filter, and the search along a step for a point that it admits."""

    _theta_min: float
    _theta_max: float
    _thetas: Vector
    _phis: Vector
    #: Since the filter was emptied.
    _n_entries: int
    #: The μ of its entries.
    _mu: float

    def __init__(self) -> None:
        self._thetas, self._phis = np.empty((2, _FILTER_SIZE))

    def begin(self, first_infeasibility: float, mu: float) -> None:
        self._theta_min = 1e-4 * max(1.0, first_infeasibility)
        self._theta_max = 1e4 * max(1.0, first_infeasibility)
        self._n_entries, self._mu = 0, mu

    def reset(self) -> None:
        self._n_entries = 0

    def exclude(self, theta: float, phi: float) -> None:
        """Bar points that are no better than this one."""
        place = self._n_entries % _FILTER_SIZE
        self._thetas[place], self._phis[place] = (1 - _GAMMA_THETA) * theta, phi - _GAMMA_PHI * theta
        self._n_entries += 1

    def admits(self, theta: float, phi: float) -> bool:
        for place in range(min(self._n_entries, _FILTER_SIZE)):
            if theta > self._thetas[place] and not _at_most(phi, self._phis[place]):
                return False
        return bool(theta <= self._theta_max and np.isfinite(phi))

    def finds_point(self, steps: Steps, persists: bool) -> bool:
        """Whether a trial along the move is accepted. Unless it `persists`, only the longest is tried."""
        now, trial, longest = steps.now, steps.trial, steps.move.longest
        if self._mu != steps.mu:
            self._n_entries, self._mu = 0, steps.mu
        theta, slope = (
            now.infeasibility,
            steps.problem.slope(now, steps.move.dw) + steps.mu * steps.move.barrier_slope,
        )
        # Above this length, a step promises more for the objective than for feasibility.
        switch = np.power(theta, _S_THETA) / np.power(-slope, _S_PHI) if slope < 0 else np.inf
        steps.try_step(longest)
        if self._accepts(steps, slope, longest, switch):
            return True
        if steps.relative_step() < _EPSILON and trial.infeasibility <= 1e-4:
            return True
        if not persists:
            return False

        for _ in range(_MOST_CORRECTIONS if trial.infeasibility >= theta else 0):
            before = trial.infeasibility
            if not steps.tries_correction():
                break
            if self._accepts(steps, slope, longest, switch):
                return True
            if not trial.infeasibility <= _CORRECTION_GAIN * before:
                break

        shortest = _GAMMA_THETA
        if slope < 0:
            shortest = min(
                min(shortest, _GAMMA_PHI * theta / -slope), switch if theta <= self._theta_min else 1.0
            )
        length = longest / 2
        while length > max(_GAMMA_ALPHA * shortest, 1e-16):
            steps.try_step(length)
            if self._accepts(steps, slope, length, switch):
                return True
            length /= 2
        return False

    def _accepts(self, steps: Steps, slope: float, length: float, switch: float) -> bool:
        theta, phi = steps.now.infeasibility, steps.now.barrier(steps.mu)
        new_theta, new_phi = steps.trial.infeasibility, steps.trial.barrier(steps.mu)
        if not self.admits(new_theta, new_phi):
            return False
        armijo = length > switch and _at_most(new_phi, phi + _ETA * length * slope)
        if length > switch and theta <= self._theta_min:
            enough = armijo
        else:
            better = new_theta <= (1 - _GAMMA_THETA) * theta or _at_most(new_phi, phi - _GAMMA_PHI * theta)
            enough = better and new_phi - phi <= 1e5 * max(10.0, abs(phi))
        if not enough or not steps.trial_is_defined():
            return False
        if not armijo:
            self.exclude(theta, phi)
        return True


@jitable
def _at_most(value: float, limit: float) -> bool:
    return value <= limit + _EPSILON * abs(limit)
