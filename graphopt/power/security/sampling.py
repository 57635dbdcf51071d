"""Stratified samples of the outages of one size, and the counts that they estimate.

In a large network few outages violate, and nearly all of those hold a device whose loss alone violates or
comes near to it. A uniform sample may miss them all. So the devices are put in classes, from the worst down,
and an outage's stratum is the class of its worst device. Each stratum is drawn from uniformly.
"""

from collections.abc import Sequence
from functools import partial
from math import comb
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from ...solvers.arrays import Bools, Floats, Ints
from .flow import Verdicts
from .outages import LISTED_FACTOR, all_outages, distinct, random_outages

#: An interval misses the true count at most about this often.
_MISS_RATE = 0.05
#: This share of a sample is spread evenly over the strata, and the rest by their sizes.
_EVEN_SHARE = 0.5
#: A sample with fewer outages than this for each stratum is drawn uniformly.
_FEWEST_IN_A_STRATUM = 4


class Estimate(NamedTuple):
    """A count, and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Sample(NamedTuple):
    outages: Ints
    #: Each outage's stratum, and the number of all the outages in each stratum.
    strata: Ints
    totals: list[int]

    @classmethod
    def whole(cls, outages: Ints) -> Sample:
        return cls(outages, np.zeros(len(outages), np.int64), [len(outages)])

    @property
    def is_whole(self) -> bool:
        return len(self.outages) == sum(self.totals)

    @property
    def weights(self) -> Floats:
        """The number of outages that each stands for."""
        return np.asarray(np.array(self.totals, float) / np.bincount(self.strata, minlength=1).clip(min=1))[
            self.strata
        ]

    def estimate(self, hits: Bools, known: int = 0) -> Estimate:
        """Estimate how many of all the outages are like the marked ones, and add some that are known apart.

        Each stratum gets Clopper and Pearson's interval, which holds even with no hit. Their widths are added
        in squares, which is the method of variance estimates recovery.
        """
        totals, drawn = np.array(self.totals, float), np.bincount(self.strata)
        found = np.bincount(self.strata, hits)
        low = np.where(found > 0, betaincinv(found.clip(min=1), drawn - found + 1, _MISS_RATE / 2), 0.0)
        high = np.where(
            found < drawn, betaincinv(found + 1, (drawn - found).clip(min=1), 1 - _MISS_RATE / 2), 1.0
        )
        # The part of a stratum that was drawn is certain.
        spread, rates = np.sqrt(totals * (totals - drawn)), found / drawn
        below, above = (float(np.linalg.norm(spread * (side - rates))) for side in (low, high))
        value, least = float((totals * found / drawn).sum()) + known, float(found.sum()) + known
        return Estimate(value, max(value - below, least), min(value + above, least + (totals - drawn).sum()))


class _Stratum(NamedTuple):
    """The outages of a size that have at least one of the `own` devices, and any others from the `later`."""

    own: Ints
    later: Ints
    size: int

    def totals(self) -> dict[int, int]:
        """Return how many there are with each number of own devices."""
        counts = {
            j: comb(len(self.own), j) * comb(len(self.later), self.size - j) for j in range(1, self.size + 1)
        }
        return {j: count for j, count in counts.items() if count}

    def drawn(self, count: int, random: np.random.Generator) -> Ints:
        totals = self.totals()
        if (total := sum(totals.values())) > LISTED_FACTOR * count:
            return distinct(partial(self._random, random=random), count)
        parts = [(all_outages(self.own, j), all_outages(self.later, self.size - j)) for j in totals]
        every = np.vstack(
            [np.hstack([own.repeat(len(later), 0), np.tile(later, (len(own), 1))]) for own, later in parts]
        )
        return np.sort(every[np.sort(random.choice(total, count, replace=False))])

    def _random(self, count: int, random: np.random.Generator) -> Ints:
        totals = self.totals()
        counts = random.multinomial(count, [each / sum(totals.values()) for each in totals.values()])
        parts = [
            np.hstack(
                [random_outages(self.own, j, n, random), random_outages(self.later, self.size - j, n, random)]
            )
            for j, n in zip(totals, counts.tolist(), strict=True)
        ]
        return np.vstack(parts)


def classes_of(is_hopeless: Bools, *singles: Verdicts) -> Ints:
    """Return each device's class, from the verdicts on its loss at the plain dispatch and at any later one.

    In order: no dispatch survives its loss; that violates at the last dispatch, or at the first; a few such
    losses together could violate; and the rest.
    """
    is_risky = np.max([verdicts.risks for verdicts in singles], axis=0) > 0
    marks = [is_hopeless, singles[-1].violating, singles[0].violating, is_risky, np.ones_like(is_risky)]
    return np.asarray(np.argmax(marks, axis=0))


def sample_of(classes: Ints, size: int, most: int, random: np.random.Generator) -> Sample:
    """Return all the outages of a size, or else `most` of them. `classes` is from `classes_of`."""
    if comb(len(classes), size) <= most:
        return Sample.whole(all_outages(np.arange(len(classes)), size))
    if most < _FEWEST_IN_A_STRATUM * len(np.unique(classes)):
        classes = np.zeros_like(classes)
    strata = [
        _Stratum(np.flatnonzero(classes == c), np.flatnonzero(classes > c), size) for c in np.unique(classes)
    ]
    strata = [stratum for stratum in strata if stratum.totals()]
    totals = [sum(stratum.totals().values()) for stratum in strata]
    counts = _allotted(totals, most)
    outages = np.vstack([stratum.drawn(count, random) for stratum, count in zip(strata, counts, strict=True)])
    return Sample(outages, np.arange(len(counts)).repeat(counts), totals)


def _allotted(totals: Sequence[int], most: int) -> list[int]:
    """Divide a sample among the strata. What a small one cannot use goes to the larger ones."""
    shares = [_EVEN_SHARE / len(totals) + (1 - _EVEN_SHARE) * (total / sum(totals)) for total in totals]
    counts, left, share_left = [0] * len(totals), most, 1.0
    for place in sorted(range(len(totals)), key=totals.__getitem__):
        counts[place] = min(totals[place], round(left * shares[place] / share_left))
        left, share_left = left - counts[place], share_left - shares[place]
    return counts
