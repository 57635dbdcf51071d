"""The attack: projected gradient ascent on relaxed outages, with restarts and rounding."""

from itertools import combinations

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from .aftermath import Aftermath
from .flow import PowerFlow
from .outages import shared

#: A climb takes this many steps. Only the order of its entries is kept, so it need not converge.
_STEPS = 4
#: A step takes this share of the steepest device out, so that two steps take out all of it.
_STEP_LENGTH = 0.7
#: The loss is a soft maximum, in which an excess that is this much lower weighs 1/e as much.
_SOFTNESS = 0.05
#: It is taken over so many of the worst limits, since the others weigh little.
_LIMITS = 16
#: A branch that alone joins two parts carries all of a transfer, which would leave it no way to fail in part.
_MOST_OWN_SHARE = 0.95


def projected(point: Floats, budget: int) -> Floats:
    """The nearest point in [0, 1] whose sum is within the budget."""
    if np.clip(point, 0, 1).sum() <= budget:
        return point.clip(0, 1)
    # The sum is piecewise linear in the amount that is taken off. It bends where an entry reaches 1 or 0.
    positive = point[point > 0]
    bends, turns = np.append(positive - 1, positive), np.repeat([-1.0, 1.0], len(positive))
    order = np.argsort(bends)
    sums = len(positive) + np.append(0, np.cumsum(np.cumsum(turns[order])[:-1] * np.diff(bends[order])))
    return np.asarray(np.clip(point - np.interp(-budget, -sums, bends[order]), 0, 1))


class Attack:
    """A device that is out by y in [0, 1] is scaled down, with Σy ≤ k.

    Halving a strong branch moves almost no power, which hides what its loss would do. So a branch loses the
    share y / (1 − h + h·y) of its admittance, where h is its own share. The other flows are then nearly
    linear in y.
    """

    def __init__(self, flow: PowerFlow, k: int) -> None:
        shares = np.clip(np.nan_to_num(flow.own_shares()), 0, _MOST_OWN_SHARE)
        self._k, self._shares = k, np.pad(shares, (0, flow.n_devices - len(shares)))

    def share_lost(self, y: Floats) -> Floats:
        return np.where(y < 1, y / (1 - self._shares + self._shares * y), 1.0)

    def stretch(self, y: Floats) -> Floats:
        """The slopes of `share_lost`."""
        return np.asarray((1 - self._shares) / (1 - self._shares + self._shares * y) ** 2)

    def run(self, flow: PowerFlow, starts: Ints, allowed: Bools) -> Ints:
        """From each start's device, climb to an outage of allowed devices. Returns those and their parts."""
        tops = shared(lambda mine: (self._climb(flow, start, allowed) for start in mine.tolist()), starts)
        found = {
            part + (-1,) * (self._k - size)
            for top in tops
            for size in {min(2, self._k), self._k}
            for part in combinations(top, size)
        }
        return np.array(sorted(found), np.int64).reshape(-1, self._k)

    def _climb(self, flow: PowerFlow, start: int, allowed: Bools) -> list[int]:
        y: Floats = np.zeros(flow.n_devices)
        slopes = np.zeros(flow.n_devices)
        y[start] = 1
        for _ in range(_STEPS):
            if (aftermath := flow.relaxed(self.share_lost(y))) is None:
                break
            slopes = np.where(allowed, -_slopes(aftermath) * self.stretch(y), 0)
            if (steepest := slopes[y < 1].max(initial=0.0)) <= 0:
                break
            # The start stays out, which keeps the restarts from all meeting at one outage.
            y[start] = slopes[start] = 0
            y = projected(y + _STEP_LENGTH * slopes / steepest, self._k - 1)
            y[start] = 1
        return sorted(np.lexsort((-slopes, -y))[: self._k].tolist())


def _slopes(aftermath: Aftermath) -> Floats:
    limits = aftermath.worst(_LIMITS)
    weights = np.exp((aftermath.excesses[limits] - aftermath.excesses.max()) / _SOFTNESS)
    return aftermath.by_service(limits, weights)
