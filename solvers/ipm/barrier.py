"""How the barrier parameter μ moves.

IPOPT's rule holds μ until its barrier problem is solved, and then cuts it sharply. Among thousands of bounds,
a few then block each of the next steps. So while the Hessian needs no correction and the KKT error keeps
falling, μ is *free*: each step chooses it by Mehrotra's predictor, and is corrected to second order.
"""

import numpy as np

from ..arrays import Floats, largest
from ..jit.structs import Struct, Vector
from ..jit.vectors import each
from .bounds import Bounds, Move
from .errors import KKTErrors
from .problem import Iterate

# This is IPOPT's `mu_init`.
FIRST_BARRIER = 0.1
# By IPOPT's rule, a barrier problem is solved once its error is at most this multiple of μ.
_TOLERANCE = 10.0
# Then μ is multiplied by this factor,
_FACTOR = 0.2
# or raised to this power if that gives less.
_POWER = 1.5
# A free μ is held once the error is no smaller than the worst of so many earlier ones.
_RECENT = 8
# A free μ keeps at least this share of the mean product, or the next steps would be blocked.
_STEEPEST_FALL = 0.02
# The few bounds that the predictor overshoots by far would spoil the step for the rest. So the correction
# raises an aim by at most this many mean products,
_LARGEST_CORRECTION = 5.0
# and lowers it by at most this share of μ.
_LARGEST_CUT = 0.9


class Barrier(Struct):
    """The parameter μ, and the state of the rule that moves it."""

    mu: float
    smallest: float
    #: Where IPOPT's rule would end. The objective is off by μ for each bound, so a free μ ends there too.
    last: float
    adaptive: bool
    free: bool
    #: Below every barrier problem that has been solved, so that the two rules cannot take turns for ever.
    _ceiling: float
    #: The last errors while μ was free, as a ring.
    _recent: Vector
    _n_recent: int

    def __init__(self) -> None:
        self._recent = np.empty(_RECENT)

    def begin(self, mu: float, smallest: float, adaptive: bool) -> None:
        self.mu, self.smallest, self.adaptive, self.free = mu, smallest, adaptive, adaptive
        self._ceiling, self._n_recent, self.last = np.inf, 0, FIRST_BARRIER
        while self.last > _TOLERANCE * smallest:
            self.last = self._lowered(self.last)

    def review(self, errors: KKTErrors, convex: bool) -> None:
        """To be called before each step."""
        if self.free:
            error = errors.dual / errors.dual_scale + errors.primal + errors.mean_product
            if self._n_recent >= _RECENT and not error < 0.999 * largest(self._recent):
                self.hold(errors)
            self._recent[self._n_recent % _RECENT] = error
            self._n_recent += 1
        while not self.free and self.mu > self.smallest and errors.overall(self.mu) <= _TOLERANCE * self.mu:
            if self.adaptive and convex and self.mu > self.last:
                self.free, self._ceiling, self._n_recent = True, self.mu / 2, 0
            else:
                self.lower()

    def hold(self, errors: KKTErrors) -> None:
        """Follow IPOPT's rule until a barrier problem is solved."""
        if self.free:
            self.free = False
            self.mu = max(self.mu, min(min(FIRST_BARRIER, self._ceiling), errors.mean_product))

    def end_at(self, mu: float) -> None:
        """Go on below the value at which μ was to end."""
        self.smallest, self.last = min(self.smallest, mu), min(self.last, mu)

    def lower(self) -> None:
        self.mu = self._lowered(self.mu)

    def _lowered(self, mu: float) -> float:
        return max(self.smallest, min(_FACTOR * mu, np.power(mu, _POWER)))

    def choose(self, now: Iterate, predictor: Move, bounds: Bounds, least: float, targets: Floats) -> None:
        """Choose μ from the move for μ = 0, and fill in the aim for each slack × multiplier.

        It does not fall below the `least`, though it may be there already.
        """
        owned, weights = bounds.owned, bounds.weights
        primal, dual, mean_product = predictor.longest, predictor.longest_dual, now.errors.mean_product
        change, dz = predictor.slack_change, predictor.dz
        first_order = primal * owned.dot(change, now.z) + dual * owned.dot(now.slacks, dz)
        ratio = 1 + (first_order + primal * dual * owned.dot(change, dz)) / owned.count / mean_product
        fall = min(max(max(ratio * ratio * ratio, _STEEPEST_FALL), least / mean_product), 1.0)
        floor = min(self.last, self.mu)
        mu = self.mu = max(floor, min(self._ceiling, fall * mean_product))
        # A step at the last μ is nothing like the predictor, whose correction would keep it off the centre.
        limit = _LARGEST_CORRECTION * mean_product if mean_product > 2 * floor else 0.0
        cut = min(_LARGEST_CUT * mu, limit)
        for k in each(targets):
            correction = np.minimum(np.maximum(change[k] * dz[k], -limit * weights[k]), cut * weights[k])
            targets[k] = mu * weights[k] - correction
