"""Sequences of noise for simulations and training. A proof covers every sequence, and needs none of these."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike

from ...solvers.arrays import Floats
from .starts import StartBox


@dataclass(frozen=True, eq=False)
class NoisyStartBox(StartBox):
    """The starts of a problem with noise, which makes up the last of the signals.

    A start seeds its own sequence, so that it has the same run in any batch and on any rank. Its columns of
    noise hold the mean of each sequence. That is the middle of the range unless a start is given otherwise.
    """

    #: A row of (lower, upper) for each kind of noise.
    noise: Floats

    def schedule(self, starts: Floats, steps: int, given: Mapping[str, ArrayLike] | None = None) -> Floats:
        """Return the signals as (steps, starts, signals). Noise that is not given is drawn at random.

        It is uniform about its mean, as widely as its range allows. A mean at an end of the range is held.
        """
        values = np.array(super().schedule(starts, steps, given))
        count, (lower, upper) = len(self.noise), self.noise.T
        means = starts[:, self.signals][:, -count:]
        widths = np.maximum(np.minimum(means - lower, upper - means), 0)
        drawn = np.zeros((steps, len(starts), count))
        for lane in np.flatnonzero(widths.any(axis=1)):
            seed = int.from_bytes(blake2b(starts[lane].tobytes(), digest_size=8).digest())
            drawn[:, lane] = np.random.default_rng(seed).uniform(-1, 1, (steps, count))
        is_given = [name in (given or {}) for name in self.names[self.signals][-count:]]
        values[:, :, -count:] += np.where(is_given, 0.0, widths * drawn)
        return values
