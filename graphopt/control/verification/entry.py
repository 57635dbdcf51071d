"""The test by which a set enters a tail: its free response C·Aᵏ·y must stay within the goal for ever.

The responses to the tail's causes begin only when a run enters. Until they have built up, the room that they
leave is the free response's. So noise that a set has already gathered is not counted twice.
"""

import numpy as np

from ...solvers.arrays import Bools, Floats
from .budget import Budget
from .enclosure import Zonotopes
from .enclosure.rounding import EPSILON, UPWARD
from .responses import STEPS_AT_ONCE, Responses, next_steps, product_work

# A sum that must not be too large is multiplied by this, which is far below its rounding.
_DOWNWARD = 1 - 1e-6
# The slow modes are those that are left after this share of the steps in which all die away.
_SLOW_SHARE = 1 / 32
_NEGLIGIBLE = 0.01  # of the goal
# A set is tested as a box after every so many steps.
_STEPS_BETWEEN_BOXES = 4
_WORK_PER_STEP = 3e-5  # for NumPy's calls, in the units of `Budget`


class Entry:
    def __init__(
        self, responses: Responses, goal: Floats, causes: Floats, scales: Floats, budget: Budget
    ) -> None:
        """The tail leaves room for responses to `causes` of at least these sizes, of either sign."""
        self._responses, n = responses, len(scales)
        a, c = responses.transition, responses.observed
        # An old set lies along the slow modes, so a box along those fits it far better than an upright one.
        slow = np.linalg.matrix_power(a * scales / scales[:, None], int(_SLOW_SHARE * responses.steps) + 1)
        directions = np.linalg.svd(slow)[0]
        axes, self._inverse = scales[:, None] * directions, directions.T / scales
        residual = np.abs(np.eye(n) - axes @ self._inverse) + 4 * n * EPSILON * np.abs(axes) @ np.abs(
            self._inverse
        )
        #: From the sizes of y to the most that rounding adds to the response of such a box.
        self._slack = responses.peak @ residual + 2 * responses.doubt[:, :n]

        response, forced, peaks = responses.entering, [], []
        for _ in range(responses.steps // STEPS_AT_ONCE):
            block, response = next_steps(a, response)
            seen = c @ block
            forced.append(np.abs(seen) @ causes)
            peaks.append(np.abs(seen[:, :, :n] @ axes).max(axis=0))
        budget.spend(2 * responses.steps * product_work(responses.absolute.size, n))
        #: For each block of steps, the largest response to a unit along each axis.
        self._peaks = np.array(peaks)
        to_come = np.vstack([*forced, np.zeros(len(c))])[::-1].cumsum(axis=0)[::-1]
        # Once the room that is left hardly counts, no more rows of it are kept.
        to_come = np.vstack([to_come[(to_come > _NEGLIGIBLE * goal).any(axis=1)], to_come[-1]])
        #: On the free response at each step. They fall, and the last row holds for ever.
        self.bounds = goal + np.maximum(_DOWNWARD * to_come - 2 * responses.doubt @ causes, 0.0)

    def admits(self, y: Zonotopes, budget: Budget) -> Bools:
        """Follow each set of deviations, until the box about it passes as a disturbance of its size would."""
        a, c = self._responses.transition, self._responses.observed
        parts = y.center[:, :, None], y.generators, y.error[:, :, None] * np.eye(len(a))
        generators, rounding = np.concatenate(parts, axis=2), len(a) * EPSILON * np.abs(c.T)
        passed, open_sets = np.zeros(len(generators), bool), np.arange(len(generators))
        for step in range(self._responses.steps):
            if not len(open_sets):
                break
            budget.spend(_WORK_PER_STEP + product_work(generators[:, 0].size * len(c), len(a)))
            radius = np.abs(generators).sum(axis=2)
            reach = np.abs(c @ generators).sum(axis=2) + radius @ rounding
            going = (reach * UPWARD <= self.bounds[min(step, len(self.bounds) - 1)]).all(axis=1)
            if step % _STEPS_BETWEEN_BOXES == 0:
                budget.spend(product_work(int(going.sum()) * self._peaks[:, :, 0].size, len(a)))
                passed[open_sets[going]] = self._box_passes(generators[going], radius[going], step)
                going &= ~passed[open_sets]
            open_sets, generators = open_sets[going], a @ generators[going]
        return passed

    def _box_passes(self, generators: Floats, radius: Floats, step: int) -> Bools:
        sides = np.abs(self._inverse @ generators).sum(axis=2)
        reach = self._peaks @ sides.T + self._slack @ radius.T
        ends = np.minimum(step + STEPS_AT_ONCE * np.arange(1, len(reach) + 1) - 1, len(self.bounds) - 1)
        return np.asarray((reach * UPWARD <= self.bounds[ends, :, None]).all(axis=(0, 1)))
