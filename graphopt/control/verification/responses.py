"""Sums of the impulse responses of y⁺ = A·y + B·r + w, as seen through a matrix C.

The state is written as a finite sum of the responses that were computed, rounding and all. What rounding and
the cut-off leave over in each step is a *leak*, which is counted into the disturbance w. So nothing here
rests on an eigenvalue, or on an infinite series.
"""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats
from .budget import Budget
from .enclosure.rounding import EPSILON, UPWARD

# The responses are cut off where a disturbance has fallen to this share of the states' scales.
_NEGLIGIBLE = 1e-7
_STEPS_AT_ONCE = 16
_WORK_PER_STEP = 3e-6
_WORK_PER_NUMBER = 2e-9
_WORK_PER_PRODUCT = 5e-11


def spectral_radius(matrix: Floats, scales: Floats) -> float:
    """It is infinite for a matrix that is not finite."""
    if not np.isfinite(matrix).all():
        return np.inf
    return float(np.abs(np.linalg.eigvals(matrix * scales / scales[:, None])).max(initial=0.0))


class Responses(NamedTuple):
    """Each matrix has a column for each disturbance w, and then for each r."""

    transition: Floats
    observed: Floats
    #: Σ C·Aᵏ·B, Σ |C·Aᵏ·B|, and the most by which rounding has changed either.
    total: Floats
    absolute: Floats
    doubt: Floats
    #: The largest |C·Aᵏ|.
    peak: Floats
    #: From the sizes of w and r to a bound on the leak.
    leak: Floats
    steps: int

    @classmethod
    def of(cls, a: Floats, b: Floats, c: Floats, scales: Floats, budget: Budget) -> Responses | None:
        """Return None if the responses do not die away within the budget."""
        n, response = len(a), np.hstack([np.eye(len(a)), b])
        block = np.empty((_STEPS_AT_ONCE, *response.shape))
        total, sizes = np.zeros((2, *response.shape))
        absolute, peak, steps = np.zeros((len(c), response.shape[1])), np.zeros(c.shape), 0
        work = _WORK_PER_STEP + absolute.size * (_WORK_PER_NUMBER + _WORK_PER_PRODUCT * n)
        radius = spectral_radius(a, scales)
        if not (
            radius < 1 and work * np.log(_NEGLIGIBLE) / np.log(max(radius, _NEGLIGIBLE)) < budget.work_left
        ):
            return None
        while not (np.abs(response[:, :n]) @ scales < _NEGLIGIBLE * scales).all():
            if budget.exhausted:
                return None
            for place in range(_STEPS_AT_ONCE):
                block[place], response = response, a @ response
            seen = np.abs(c @ block)
            absolute, peak = absolute + seen.sum(axis=0), np.maximum(peak, seen[:, :, :n].max(axis=0))
            total, sizes = total + block.sum(axis=0), sizes + np.abs(block).sum(axis=0)
            steps += _STEPS_AT_ONCE
            budget.spend(work * _STEPS_AT_ONCE)
        doubt = 2 * (n + steps) * EPSILON * np.abs(c) @ sizes
        leak = (2 * n * EPSILON * np.abs(a) @ sizes + np.abs(response)) * UPWARD
        return cls(a, c, c @ total, absolute + 2 * doubt, doubt, peak + doubt[:, :n], leak, steps)

    def stay_within(self, generators: Floats, bounds: Floats) -> tuple[Bools, int]:
        """Return whether |C·Aᵏ·G·ε| ≤ bounds at every k, for each matrix G, and the steps that this took.

        A set is followed until the box about it passes the test by `peak`, as a disturbance would.
        """
        passed, open_sets = np.zeros(len(generators), bool), np.arange(len(generators))
        rounding, step = len(self.transition) * EPSILON * np.abs(self.observed.T), 0
        while len(open_sets) and step < self.steps:
            radius = np.abs(generators).sum(axis=2)
            is_small = (radius @ self.peak.T * UPWARD <= bounds).all(axis=1)
            passed[open_sets[is_small]] = True
            reach = np.abs(self.observed @ generators).sum(axis=2) + radius @ rounding
            going = ~is_small & (reach * UPWARD <= bounds).all(axis=1)
            open_sets, generators, step = open_sets[going], self.transition @ generators[going], step + 1
        return passed, step
