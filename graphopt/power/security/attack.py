"""The attack: projected gradient ascent on relaxed outages, with restarts and rounding."""

from itertools import combinations

import numpy as np
from scipy.sparse import coo_array, eye_array
from scipy.sparse.linalg import splu

from ...solvers.arrays import Bools, Floats, Ints
from .flow import Aftermath, PowerFlow
from .newton import GridArrays
from .outages import shared

_STEPS, _STEP = 4, 0.7
# The loss is a soft maximum of the excesses.
_SOFTNESS, _LIMITS = 0.05, 16


def projected(point: Floats, budget: int) -> Floats:
    """The nearest point in [0, 1] whose sum is within the budget."""
    low, high = 0.0, float(point.max(initial=0.0))
    if np.clip(point, 0, 1).sum() <= budget:
        return point.clip(0, 1)
    positive = point[point > 0]
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if np.clip(positive - middle, 0, 1).sum() > budget else (low, middle)
    return np.asarray(np.clip(point - high, 0, 1))


def _own_shares(grid: GridArrays) -> Floats:
    """The share of a transfer between a branch's ends that the branch itself carries, in a linear model."""
    count, numbers = len(grid.loads), np.arange(len(grid.ratings))
    strengths = np.hypot(grid.admittances[:, 0, 2], grid.admittances[:, 0, 3])
    signs = np.repeat([1.0, -1.0], len(numbers))
    incidence = coo_array((signs, (grid.ends.ravel(), np.tile(numbers, 2))), (count, len(numbers))).tocsc()
    factors = splu(((incidence * strengths) @ incidence.T + 1e-6 * eye_array(count)).tocsc(), "MMD_AT_PLUS_A")
    shares = np.zeros(len(numbers))
    for chosen in np.split(numbers, np.arange(32, len(numbers), 32)):
        angles, columns = factors.solve(incidence[:, chosen].toarray()), np.arange(len(chosen))
        shares[chosen] = angles[grid.ends[0, chosen], columns] - angles[grid.ends[1, chosen], columns]
    return np.asarray(shares * strengths)


class Attack:
    """A device that is out by y in [0, 1] is scaled down, with Σy ≤ k.

    Halving a strong branch moves almost no power, which hides what its loss would do. So a branch loses the
    share y / (1 − h + h·y) of its admittance, where h is its own share. The other flows are then nearly
    linear in y.
    """

    def __init__(self, grid: GridArrays, k: int) -> None:
        self._k = k
        self._shares = np.concatenate([np.clip(_own_shares(grid), 0, 0.95), np.zeros(len(grid.shares))])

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
            y = projected(y + _STEP * slopes / steepest, self._k - 1)
            y[start] = 1
        return sorted(np.lexsort((-slopes, -y))[: self._k].tolist())


def _slopes(aftermath: Aftermath) -> Floats:
    limits = np.argsort(-aftermath.excesses)[:_LIMITS]
    limits = limits[np.isfinite(aftermath.excesses[limits])]
    weights = np.exp((aftermath.excesses[limits] - aftermath.excesses.max()) / _SOFTNESS)
    return aftermath.by_service(limits, weights)
