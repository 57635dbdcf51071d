"""Estimates how far a barrier still holds an interior-point solver's answer from the optimum.

In a flat valley, a small error in the gradient is a large one in x, and no test of residuals can tell. But
the central path is nearly linear in the barrier parameter μ, so its last stretch shows what is left of it.
"""

import numpy as np

from ..arrays import Floats
from ..comm import Communicator


class BarrierBias:
    """It is shown every iterate of one run of a solver."""

    def __init__(self) -> None:
        # The last iterate, and the last one that had a larger μ.
        self._latest: tuple[Floats, float] | None = None
        self._earlier: tuple[Floats, float] | None = None

    def see(self, x: Floats, mu: float | None) -> None:
        if self._latest and mu and mu < self._latest[1]:
            self._earlier = self._latest
        elif not mu or (self._latest and mu > self._latest[1]):
            self._earlier = None
        self._latest = (x, mu) if mu else None

    def relative_to(self, sizes: Floats, comm: Communicator) -> float:
        """The root mean square of the variables' relative errors, or zero if μ has not fallen."""
        if self._latest is None or self._earlier is None:
            return 0.0
        (x, mu), (earlier_x, earlier_mu) = self._latest, self._earlier
        errors = (x - earlier_x) / sizes * mu / (earlier_mu - mu)
        squares, count = comm.add_up(np.array([errors @ errors, len(errors)]))
        return float(np.sqrt(squares / count))
