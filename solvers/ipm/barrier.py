"""How the barrier parameter μ moves.

IPOPT's rule holds μ until its barrier problem is solved, and then cuts it sharply. Among thousands of bounds,
a few then block each of the next steps. So while the Hessian needs no correction and the KKT error keeps
falling, μ is *free*: each step chooses it by Mehrotra's predictor, and is corrected to second order.
"""

from collections import deque

import numpy as np

from ..arrays import Floats
from .bounds import Bounds, Move
from .errors import KKTErrors

FIRST_BARRIER = 0.1
_TOLERANCE, _FACTOR, _POWER = 10.0, 0.2, 1.5
_RECENT, _STEEPEST_FALL, _LARGEST_CORRECTION = 8, 0.02, 5.0


class Barrier:
    def __init__(self, bounds: Bounds, mu: float, smallest: float, adaptive: bool) -> None:
        self._bounds, self.mu, self.smallest = bounds, mu, smallest
        self.adaptive = self.free = adaptive and bounds.count > 0
        self._recent: deque[float] = deque(maxlen=_RECENT)
        # Below every barrier problem that has been solved, so that the two rules cannot take turns for ever.
        self._ceiling = np.inf
        #: Where IPOPT's rule would end. The objective is off by μ for each bound, so a free μ ends there too.
        self.last = FIRST_BARRIER
        while self.last > _TOLERANCE * smallest:
            self.last = self._lowered(self.last)

    def review(self, errors: KKTErrors, convex: bool) -> None:
        """To be called before each step."""
        if self.free:
            error = errors.dual / errors.dual_scale + errors.primal + errors.mean_product
            if len(self._recent) == _RECENT and not error < 0.999 * max(self._recent):
                self.hold(errors)
            self._recent.append(error)
        while not self.free and self.mu > self.smallest and errors.overall(self.mu) <= _TOLERANCE * self.mu:
            if self.adaptive and convex and self.mu > self.last:
                self.free, self._ceiling = True, self.mu / 2
                self._recent.clear()
            else:
                self.lower()

    def hold(self, errors: KKTErrors) -> None:
        """Follow IPOPT's rule until a barrier problem is solved."""
        if self.free:
            self.free, self.mu = False, max(self.mu, min(FIRST_BARRIER, self._ceiling, errors.mean_product))

    def end_at(self, mu: float) -> None:
        """Go on below the value at which μ was to end."""
        self.smallest, self.last = min(self.smallest, mu), min(self.last, mu)

    def lower(self) -> None:
        self.mu = self._lowered(self.mu)

    def _lowered(self, mu: float) -> float:
        return float(max(self.smallest, min(_FACTOR * mu, mu**_POWER)))

    def targets(self, slacks: Floats, z: Floats, predictor: Move, mean_product: float) -> Floats:
        """Choose μ from the move for μ = 0. Returns the aim for each slack × multiplier."""
        bounds, primal, dual = self._bounds, predictor.longest, predictor.longest_dual
        second_order = predictor.slack_change * predictor.dz
        change = primal * bounds.dot(predictor.slack_change, z) + dual * bounds.dot(slacks, predictor.dz)
        predicted = mean_product + (change + primal * dual * bounds.total(second_order)) / bounds.count
        fall = float(np.clip((predicted / mean_product) ** 3, _STEEPEST_FALL, 1.0))
        self.mu = max(min(self.last, self.mu), min(self._ceiling, fall * mean_product))
        # The few bounds that the predictor overshoots by far would spoil the step for the rest.
        limit = _LARGEST_CORRECTION * mean_product
        return np.subtract(self.mu, second_order.clip(-limit, limit, out=second_order), out=second_order)
