"""How the barrier parameter μ moves.

IPOPT's rule holds μ until its barrier problem is solved, and then cuts it sharply. Among thousands of bounds,
a few then block each of the next steps. So while the Hessian needs no correction and the KKT error keeps
falling, μ is *free*: each step chooses it by Mehrotra's predictor, and is corrected to second order.
"""

from collections import deque

import numpy as np

from ..arrays import Floats
from .errors import Errors
from .problem import Bounds

FIRST_BARRIER = 0.1
_TOLERANCE, _FACTOR, _POWER = 10.0, 0.2, 1.5
_RECENT, _STEEPEST_FALL, _LARGEST_CORRECTION = 8, 0.02, 5.0


class Barrier:
    def __init__(self, bounds: Bounds, mu: float, smallest: float, adaptive: bool) -> None:
        self._bounds, self.mu, self.smallest = bounds, mu, smallest
        self._adaptive = self.free = adaptive and bounds.count > 0
        self._recent: deque[float] = deque(maxlen=_RECENT)
        # Below every barrier problem that has been solved, so that the two rules cannot take turns for ever.
        self._ceiling = np.inf

    def review(self, errors: Errors, convex: bool) -> None:
        """To be called before each step."""
        if self.free:
            error = errors.dual / errors.dual_scale + errors.primal + errors.mean_product
            if len(self._recent) == _RECENT and not error < 0.999 * max(self._recent):
                self.hold(errors)
            self._recent.append(error)
        while not self.free and self.mu > self.smallest and errors.overall(self.mu) <= _TOLERANCE * self.mu:
            if self._adaptive and convex:
                self.free, self._ceiling = True, self.mu / 2
                self._recent.clear()
            else:
                self.lower()

    def hold(self, errors: Errors) -> None:
        """Follow IPOPT's rule until a barrier problem is solved."""
        if self.free:
            self.free, self.mu = False, max(self.mu, min(FIRST_BARRIER, self._ceiling, errors.mean_product))

    def lower(self) -> None:
        self.mu = max(self.smallest, min(_FACTOR * self.mu, self.mu**_POWER))

    def targets(self, gaps: Floats, z: Floats, change: Floats, mean_product: float) -> Floats:
        """Choose μ from the gaps' change in the step for μ = 0. Returns the aim for each gap × multiplier."""
        bounds = self._bounds
        dz = -z * (1 + change / gaps)
        primal, dual = bounds.longest_step(gaps, change, 0.0), bounds.longest_step(z, dz, 0.0)
        predicted = bounds.mean((gaps + primal * change) * (z + dual * dz))
        fall = float(np.clip((predicted / mean_product) ** 3, _STEEPEST_FALL, 1.0))
        self.mu = max(self.smallest, min(self._ceiling, fall * mean_product))
        # The few bounds that the predictor overshoots by far would spoil the step for the rest.
        limit = _LARGEST_CORRECTION * mean_product
        return self.mu - np.clip(change * dz, -limit, limit)
