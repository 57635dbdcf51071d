"""The filter line search, with second-order corrections."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from .bounds import Move
from .problem import BarrierProblem, Trial

# The constants of Wächter and Biegler (2006), section 2.
_GAMMA_THETA, _GAMMA_PHI, _GAMMA_ALPHA, _ETA, _S_THETA, _S_PHI = 1e-5, 1e-8, 0.05, 1e-8, 1.1, 2.3
_MOST_CORRECTIONS, _CORRECTION_GAIN = 4, 0.99
_EPSILON = 10 * float(np.finfo(float).eps)


class Accepted(NamedTuple):
    trial: Trial
    move: Move
    length: float


class FilterSearch:
    def __init__(self, problem: BarrierProblem, first_infeasibility: float) -> None:
        self._problem = problem
        self._theta_min = 1e-4 * max(1.0, first_infeasibility)
        self._theta_max = 1e4 * max(1.0, first_infeasibility)
        self._filter: list[tuple[float, float]] = []

    def reset(self) -> None:
        self._filter.clear()

    def exclude(self, theta: float, phi: float) -> None:
        """Bar points that are no better than this infeasibility θ and barrier value φ."""
        self._filter.append(((1 - _GAMMA_THETA) * theta, phi - _GAMMA_PHI * theta))

    def admits(self, theta: float, phi: float) -> bool:
        if not (theta <= self._theta_max and np.isfinite(phi)):
            return False
        return all(theta <= old_theta or _at_most(phi, old_phi) for old_theta, old_phi in self._filter)

    def search(
        self,
        current: Trial,
        move: Move,
        slope: float,
        mu: float,
        correct: Callable[[Floats], Move | None] | None,
    ) -> Accepted | None:
        """`slope` is φ's along the step, and `correct` gives the step for another constraint residual.

        Without `correct`, only the longest step is tried.
        """
        problem = self._problem
        theta, phi = current.infeasibility, current.barrier(mu)
        # Above this length, a step promises more for the objective than for feasibility.
        switch = float(np.power(theta, _S_THETA) / np.power(-slope, _S_PHI)) if slope < 0 else np.inf

        def accept(trial: Trial, length: float) -> bool:
            new_theta, new_phi = trial.infeasibility, trial.barrier(mu)
            if not self.admits(new_theta, new_phi):
                return False
            armijo = length > switch and _at_most(new_phi, phi + _ETA * length * slope)
            if length > switch and theta <= self._theta_min:
                enough = armijo
            else:
                better = new_theta <= (1 - _GAMMA_THETA) * theta or _at_most(
                    new_phi, phi - _GAMMA_PHI * theta
                )
                enough = better and new_phi - phi <= 1e5 * max(10.0, abs(phi))
            if not enough or not trial.point.has_derivatives():
                return False
            if not armijo:
                self.exclude(theta, phi)
            return True

        def longest(move: Move) -> Accepted:
            return Accepted(problem.evaluate(current.w + move.longest * move.dw), move, move.longest)

        first = longest(move)
        if accept(first.trial, first.length):
            return first
        negligible = problem.nlp.comm.norm(move.dw / (1 + np.abs(current.w))) < _EPSILON
        if negligible and first.trial.infeasibility <= 1e-4:
            return first
        if correct is None:
            return None

        latest, residual = first, current.residual
        for _ in range(_MOST_CORRECTIONS if first.trial.infeasibility >= theta else 0):
            residual = latest.length * residual + latest.trial.residual
            if (corrected := correct(residual)) is None:
                break
            before, latest = latest.trial.infeasibility, longest(corrected)
            if accept(latest.trial, first.length):
                return latest
            if not latest.trial.infeasibility <= _CORRECTION_GAIN * before:
                break

        shortest = _GAMMA_THETA
        if slope < 0:
            shortest = min(shortest, _GAMMA_PHI * theta / -slope, switch if theta <= self._theta_min else 1.0)
        length = first.length
        while (length := length / 2) > max(_GAMMA_ALPHA * shortest, 1e-16):
            trial = problem.evaluate(current.w + length * move.dw)
            if accept(trial, length):
                return Accepted(trial, move, length)
        return None


def _at_most(value: float, limit: float) -> bool:
    return value <= limit + _EPSILON * abs(limit)
