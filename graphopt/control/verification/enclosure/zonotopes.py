"""Batches of sets, each a zonotope intersected with a box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....solvers.arrays import Bools, Floats
from ....solvers.kernel_cache import cached_njit
from .rounding import EPSILON, TINY, UPWARD

# A generator that boxing would widen by less than this share of the whole set is never worth keeping.
_NEGLIGIBLE = 1e-6
# In the entries' scales, no radius counts as less than this share of the set's largest.
_THINNEST = 1e-3
# The threshold between kept and boxed generators is found by so many bisections of its logarithm.
_BISECTIONS = 14


class Zonotopes(NamedTuple):
    """Vectors that equal `center + generators @ ε ± error` for *symbols* ε in [−1, 1], and lie in a box.

    The first axis of each array runs over the sets, and the second over a vector's entries. Entries share
    their symbols, which keeps the dependency between them. One that may be undefined, or overflow, is NaN.
    """

    center: Floats
    #: (sets, entries, symbols)
    generators: Floats
    error: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def box(cls, lower: Floats, upper: Floats, symbols: Any = ()) -> Zonotopes:
        """The entries in `symbols` get a symbol each, and the width of any other is an error."""
        lower, upper, symbols = np.array(lower, float), np.array(upper, float), np.asarray(symbols, int)
        center = (lower + upper) / 2
        error = np.maximum(upper - center, center - lower) * (1 + 2 * EPSILON)
        generators = np.zeros((*center.shape, len(symbols)))
        generators[:, symbols, np.arange(len(symbols))] = error[:, symbols]
        error[:, symbols] = 0
        return cls(center, generators, error, lower, upper)

    @classmethod
    def of(cls, center: Floats, generators: Floats, error: Floats) -> Zonotopes:
        """Zonotopes with the smallest boxes that hold them."""
        reach = (np.abs(generators).sum(axis=2) + error + 2 * EPSILON * np.abs(center)) * UPWARD
        return cls(center, generators, error, center - reach, center + reach)

    @classmethod
    def joined(cls, *parts: Zonotopes) -> Zonotopes:
        """The entries of all the parts. A part with fewer symbols has the first ones."""
        center, error, lower, upper = (
            np.concatenate([getattr(part, name) for part in parts], axis=1)
            for name in ("center", "error", "lower", "upper")
        )
        generators, start = np.zeros((*center.shape, max(part.n_symbols for part in parts))), 0
        for part in parts:
            generators[:, start : (start := start + part.center.shape[1]), : part.n_symbols] = part.generators
        return cls(center, generators, error, lower, upper)

    @property
    def n_symbols(self) -> int:
        return int(self.generators.shape[2])

    @property
    def radius(self) -> Floats:
        """How far each entry of the zonotope reaches from its center."""
        return np.asarray((np.abs(self.generators).sum(axis=2) + self.error) * UPWARD)

    @property
    def defined(self) -> Bools:
        """For each set, whether all its entries are."""
        return np.asarray(~np.isnan(self.upper).any(axis=1))

    def entries(self, chosen: slice | Sequence[int] | Any) -> Zonotopes:
        return Zonotopes(*(array[:, chosen] for array in self))

    def sets(self, chosen: slice | Sequence[int] | Any) -> Zonotopes:
        return Zonotopes(*(array[chosen] for array in self))

    def where(self, is_valid: Bools) -> Zonotopes:
        """The same sets, of which those that are not valid have become undefined."""
        blank = np.where(is_valid, 0.0, np.nan)[:, None]
        return self._replace(center=self.center + blank, lower=self.lower + blank, upper=self.upper + blank)

    def contiguous(self) -> Zonotopes:
        """The same in the layout that kernels take. They would be compiled again for any other."""
        return Zonotopes(*map(np.ascontiguousarray, self))

    def mapped(self, matrix: Floats, origin: Floats | float = 0.0) -> Zonotopes:
        """Return `matrix @ (x − origin)`, for one matrix or one for each set."""
        moved = self.center - origin
        spread = self.error + (moved.shape[1] + 4) * EPSILON * (np.abs(moved) + self.radius)
        error = np.matvec(np.abs(matrix), spread) * UPWARD + TINY
        return Zonotopes.of(np.matvec(matrix, moved), matrix @ self.generators, error)

    def plus(self, other: Zonotopes) -> Zonotopes:
        """Return the sum with sets that have the same symbols, and maybe more."""
        generators = other.generators.copy()
        generators[:, :, : self.n_symbols] += self.generators
        center = self.center + other.center
        rounding = EPSILON * (np.abs(center) + np.abs(generators).sum(axis=2))
        return Zonotopes.of(center, generators, (self.error + other.error + rounding) * UPWARD)

    def without(self, symbols: slice) -> Zonotopes:
        """Return sets that hold these, in which some symbols have become errors."""
        error = (self.error + np.abs(self.generators[:, :, symbols]).sum(axis=2)) * UPWARD
        return self._replace(generators=np.delete(self.generators, symbols, axis=2), error=error)

    def reduced(self, most_symbols: int, kept: int, scales: Floats) -> Zonotopes:
        """Return sets that hold these, with no error and at most so many symbols, by Girard's method.

        The first `kept` symbols stay as they are. Of the others, those that lie nearest to an axis are
        replaced, together with the errors, by one symbol for each entry. Each entry counts by its own radius.
        """
        (count, n), given = self.center.shape, self.contiguous()
        radius = self.radius
        sizes = radius + (_THINNEST * (radius / scales).max(axis=1, keepdims=True) + TINY) * scales
        room = max(0, min(self.n_symbols - kept, most_symbols - kept - n))
        generators = np.zeros((count, n, kept + n + room))
        work = np.empty((2, self.n_symbols)), np.empty(self.n_symbols, np.int64)
        used = _reduce(given.generators, given.error, kept, 1 / sizes, generators, *work)
        return given._replace(generators=np.ascontiguousarray(generators[:, :, :used]), error=0 * given.error)


@cached_njit(error_model="numpy", fastmath={"reassoc"}, nogil=True, _nrt=False)
def _reduce(
    generators: Floats, errors: Floats, kept: int, weights: Floats, reduced: Floats, work: Floats, order: Any
) -> int:
    """Fill `reduced` with the kept symbols, the box and the chosen symbols. Return the most in any set."""
    count, n, n_symbols = generators.shape
    room, used, losses, peaks = reduced.shape[2] - kept - n, 0, work[0], work[1]
    for box in range(count):
        for symbol in range(n_symbols):
            losses[symbol] = peaks[symbol] = 0.0
        for entry in range(n):
            for symbol in range(n_symbols):
                size = abs(generators[box, entry, symbol]) * weights[box, entry]
                losses[symbol] += size
                peaks[symbol] = size if size > peaks[symbol] else peaks[symbol]
        total = 0.0
        for symbol in range(n_symbols):
            total += losses[symbol]
            losses[symbol] = losses[symbol] - peaks[symbol] if symbol >= kept else 0.0

        # Find about the lowest threshold that no more losses pass than there is room for.
        low, threshold, trial = _NEGLIGIBLE * total, total, _NEGLIGIBLE * total
        for _ in range(_BISECTIONS):
            passing = 0
            for symbol in range(n_symbols):
                passing += losses[symbol] > trial
            if passing > room:
                low = trial
            else:
                threshold = trial
            if passing == room or threshold == low:
                break
            trial = low * np.sqrt(threshold / low)

        chosen = 0
        for symbol in range(n_symbols):
            is_chosen = losses[symbol] > threshold and chosen < room
            order[chosen] = symbol
            chosen += is_chosen
            # From here on, `peaks` marks the symbols to box.
            peaks[symbol] = symbol >= kept and not is_chosen
        for entry in range(n):
            boxed = errors[box, entry]
            for symbol in range(n_symbols):
                boxed += peaks[symbol] * abs(generators[box, entry, symbol])
            for symbol in range(kept):
                reduced[box, entry, symbol] = generators[box, entry, symbol]
            reduced[box, entry, kept + entry] = boxed * UPWARD
            for place in range(chosen):
                reduced[box, entry, kept + n + place] = generators[box, entry, order[place]]
        used = max(used, chosen)
    return int(kept + n + used)
