"""The preconditioner of the clustering method, which follows the scenarios through a solve.

While they act alike, a few of them stand for the rest. Once their limits bind, each pins the border in its
own way, and those pins are kept instead.
"""

from functools import cached_property

import scipy

from ..arrays import Floats
from .arrowhead import Arrowhead
from .clustered import Clustered
from .pinned import Pinned

# What a step with `Pinned` is expected to cost, in products with Z, until one has been taken.
_PINNED_PRODUCTS = 14
# The other way is tried once it was last cheaper by this factor. Steps tend to grow dearer in either way.
_CLEARLY_CHEAPER = 1.5
# Clusters age faster, as more limits bind. So their last step counts as this many times dearer.
_AGEING = 2.0


class Adaptive:
    """A `Preconditioner` that is `Clustered` or `Pinned`, whichever has cost less."""

    def __init__(self, arrowhead: Arrowhead, product_seconds: float) -> None:
        self._arrowhead, self._product_seconds = arrowhead, product_seconds
        self._clustered = Clustered(arrowhead)
        #: The one that has the factors, and the one for the next matrix.
        self._current: Clustered | Pinned = self._clustered
        self._next: Clustered | Pinned = self._clustered
        #: Of the other one's last step.
        self._other_seconds = _PINNED_PRODUCTS * product_seconds
        self.factor_seconds = self.solve_seconds = 0.0
        self.compression: float | None = None

    @cached_property
    def _pinned(self) -> Pinned:
        return Pinned(self._arrowhead, self._product_seconds)

    def factor(self, rows: scipy.sparse.coo_array) -> int | None:
        current = self._current = self._next
        negative = current.factor(rows)
        self.factor_seconds, self.solve_seconds = current.factor_seconds, current.solve_seconds
        self.compression = current.compression
        return negative

    def solve(self, rhs: Floats) -> Floats:
        return self._current.solve(rhs)

    def learn(self, directions: Floats, products: Floats) -> None:
        self._current.learn(directions, products)
        self._changes(len(directions) * (self._product_seconds + self.solve_seconds))

    def improve(self, seconds: float) -> bool:
        return self._changes(seconds) or self._current.improve(seconds)

    def _changes(self, iteration_seconds: float) -> bool:
        seconds = self.factor_seconds + iteration_seconds
        if seconds > _CLEARLY_CHEAPER * self._other_seconds:
            if self._current is self._clustered:
                self._next, self._other_seconds = self._pinned, _AGEING * seconds
            else:
                self._next, self._other_seconds = self._clustered, seconds
        return self._next is not self._current
