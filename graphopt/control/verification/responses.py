"""Sums of the impulse responses of y⁺ = A·y + B·r + w, as seen through a matrix C.

The state is written as a finite sum of the responses that were computed, rounding and all. What rounding and
the cut-off leave over in each step is a *leak*, which is counted into the disturbance w. So nothing here
rests on an eigenvalue, or on an infinite series.
"""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from .budget import Budget
from .enclosure.rounding import EPSILON, UPWARD

# The responses are cut off where a disturbance has fallen to this share of the states' scales.
_NEGLIGIBLE = 1e-7
STEPS_AT_ONCE = 16  # in one product of matrices, which spares NumPy's calls
_WORK_PER_STEP = 3e-6  # of the responses, in the units of `Budget`
_WORK_PER_NUMBER = 2e-9  # for each entry of a product, whose size is added up
_WORK_PER_PRODUCT = 5e-11  # for each multiplication within it


def spectral_radius(matrix: Floats, scales: Floats) -> float:
    """It is infinite for a matrix that is not finite."""
    if not np.isfinite(matrix).all():
        return np.inf
    return float(np.abs(np.linalg.eigvals(matrix * scales / scales[:, None])).max(initial=0.0))


class Responses(NamedTuple):
    """Each matrix has a column for each disturbance w, and then for each r."""

    transition: Floats
    #: The matrix [I B].
    entering: Floats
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
        n = len(a)
        entering = response = np.hstack([np.eye(n), b])
        total, sizes = np.zeros((2, *response.shape))
        absolute, peak, steps = np.zeros((len(c), response.shape[1])), np.zeros(c.shape), 0
        work, radius = _WORK_PER_STEP + product_work(absolute.size, n), spectral_radius(a, scales)
        if not (
            radius < 1 and work * np.log(_NEGLIGIBLE) / np.log(max(radius, _NEGLIGIBLE)) < budget.work_left
        ):
            return None
        while not (np.abs(response[:, :n]) @ scales < _NEGLIGIBLE * scales).all():
            if budget.exhausted:
                return None
            block, response = next_steps(a, response)
            seen = np.abs(c @ block)
            absolute, peak = absolute + seen.sum(axis=0), np.maximum(peak, seen[:, :, :n].max(axis=0))
            total, sizes = total + block.sum(axis=0), sizes + np.abs(block).sum(axis=0)
            steps += STEPS_AT_ONCE
            budget.spend(work * STEPS_AT_ONCE)
        doubt = 2 * (n + steps) * EPSILON * np.abs(c) @ sizes
        leak = (2 * n * EPSILON * np.abs(a) @ sizes + np.abs(response)) * UPWARD
        return cls(a, entering, c, c @ total, absolute + 2 * doubt, doubt, peak + doubt[:, :n], leak, steps)


def next_steps(transition: Floats, response: Floats) -> tuple[Floats, Floats]:
    """Return the responses at a few steps from this one on, and the one after those."""
    block = np.empty((STEPS_AT_ONCE, *response.shape))
    for place in range(STEPS_AT_ONCE):
        block[place], response = response, transition @ response
    return block, response


def product_work(size: int, n: int) -> float:
    """Estimate the work of so many sums of n products, and of adding up their sizes."""
    return size * (_WORK_PER_NUMBER + _WORK_PER_PRODUCT * n)
