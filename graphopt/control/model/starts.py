"""The box of starts, and points in it.

A *start* is the initial condition of one run of the plant, never a solver's first guess or a network's first
weights. It holds the states, any previous inputs, then the references, disturbances and parameters, which
together are the *signals*. Where there are several profiles, the number of one comes last.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import qmc

from ...errors import ModelError
from ...io.labels import Labelled, has_labels
from ...solvers.arrays import Floats, Ints
from ..policy.frozen import FrozenFields
from .labels import Labels

#: More starts than this are refused before they fill the memory.
MOST_STARTS = 1_000_000
# A default grid has at least as many starts as three points give in four dimensions, as on the paper's tank.
_USUAL_STARTS = 81
# Three points in five dimensions. A grid grows too fast beyond that, so a sample takes its place.
_LARGEST_DEFAULT_GRID = 243
_SAMPLED_STARTS = 128  # a power of two, for which Sobol points are balanced


@dataclass(frozen=True, eq=False)
class StartBox(FrozenFields):
    """The range of each column of a start, and the profiles that its signals may follow."""

    #: For each column of a start: its name, its range, and the value that stands in if none is given.
    names: tuple[str, ...]
    lower: Floats
    upper: Floats
    nominal: Floats
    #: The states are the first so many columns.
    n_states: int
    #: The columns of the signals.
    signals: slice
    #: (profiles, steps, signals that follow them), and which signals those are.
    profiles: Floats
    profiled: Ints
    #: The units in which `describe` writes a start.
    labels: Labels = field(default=Labels({}), kw_only=True)

    @property
    def free(self) -> Ints:
        """The columns that take a continuous range of values."""
        return np.flatnonzero((self.lower < self.upper)[: self.signals.stop])

    def at(self, unit: Floats) -> Floats:
        """Return the starts for rows of points in the unit cube."""
        starts: Floats = np.clip((1 - unit) * self.lower + unit * self.upper, self.lower, self.upper)
        if (count := len(self.profiles)) > 1:
            starts[:, -1] = np.minimum(np.floor(unit[:, -1] * count), count - 1)
        return starts

    def grid(self, points: int) -> Floats:
        """Return all combinations of so many evenly spaced values in each free column, and a profile."""
        if (
            not isinstance(points, Integral)
            or points < 2
            or int(points) ** len(self.free) * len(self.profiles) > MOST_STARTS
        ):
            raise ModelError(
                f"A grid needs at least 2 points a state and at most {MOST_STARTS:,} in all, "
                f"so it cannot have {points} a state"
            )
        axes: list[Any] = list(map(np.unique, np.linspace(self.lower, self.upper, points).T))
        if len(self.profiles) > 1:
            axes[-1] = range(len(self.profiles))
        return np.array(list(itertools.product(*axes)))

    def sample(self, count: int, seed: int) -> Floats:
        """Return the first so many points of a scrambled Sobol sequence over the box."""
        if not isinstance(count, Integral) or not 1 <= count <= MOST_STARTS:
            raise ModelError(f"A sample needs 1 to {MOST_STARTS:,} starts, not {count}")
        sequence = qmc.Sobol(len(self.names), seed=seed)
        return self.at(sequence.random_base2(math.ceil(math.log2(count)))[:count])

    def default(self, few: bool, finer: bool) -> Floats:
        """Return the starts for training, or the `finer` ones for testing. `few` halves a sample."""
        dimension, n_profiles = max(1, len(self.free)), len(self.profiles)
        # The small subtraction keeps an exact root from being rounded up.
        points = max(3, math.ceil((_USUAL_STARTS / n_profiles) ** (1 / dimension) - 1e-9))
        if points**dimension * n_profiles <= _LARGEST_DEFAULT_GRID:
            return self.grid(points + 1 if finer else points)
        count = max(_SAMPLED_STARTS // 2 if few else _SAMPLED_STARTS, 2 * n_profiles)
        return self.sample(2 * count, seed=1) if finer else self.sample(count, seed=0)

    def check(self, starts: ArrayLike, spread: bool = False) -> Floats:
        """Return a user's starts as whole rows, or raise `ModelError`.

        Rows of states alone get the nominal values in their other columns, or with `spread` a sample.
        """
        if has_labels(starts):
            given = Labelled.by_column(starts, "starts", self.names)
            is_whole = given.values.shape[-1] > self.n_states
            starts = given.ordered("starts", self.names if is_whole else self.names[: self.n_states]).values
        try:
            array = np.atleast_2d(np.array(starts, float))
        except (TypeError, ValueError) as error:
            raise ModelError(f"starts is not an array of numbers: {error}") from None
        widths = self.n_states, len(self.names)
        if array.ndim != 2 or array.shape[1] not in widths or not 0 < len(array) <= MOST_STARTS:
            columns = " or of ".join(", ".join(self.names[:width]) for width in sorted(set(widths)))
            raise ModelError(
                f"starts needs 1 to {MOST_STARTS:,} rows and a column for each of {columns}, "
                f"and has the shape {array.shape}"
            )
        if not (is_finite := np.isfinite(array).all(axis=1)).all():
            row = int(is_finite.argmin())
            raise ModelError(f"Start {row} is not finite: {array[row].tolist()}")
        if array.shape[1] < len(self.names):
            whole = self.sample(len(array), 0) if spread else np.tile(self.nominal, (len(array), 1))
            whole[:, : self.n_states] = array
            return whole
        if (count := len(self.profiles)) > 1 and not np.isin(array[:, -1], range(count)).all():
            raise ModelError(f"The last column of starts must hold a profile's number, 0 to {count - 1}")
        return array

    def schedule(self, starts: Floats, steps: int, given: Mapping[str, ArrayLike] | None = None) -> Floats:
        """Return the signals as (steps, starts, signals). A series that ends holds its last value.

        A signal follows its series in `given`, or else its profile, or else keeps its value in the start.
        """
        constant = starts[:, self.signals]
        if not len(self.profiled) and not given:
            return np.broadcast_to(constant, (steps, *constant.shape))
        values, names = np.tile(constant, (steps, 1, 1)), self.names[self.signals]
        values[:, :, self.profiled] = _held(self.profiles[self.profile_of(starts)], steps)
        for name, series in (given or {}).items():
            if name not in names:
                raise ModelError(f"signals names {name!r}, and the problem has {', '.join(names) or 'none'}")
            rows = read_series(series, f"signals[{name!r}]")
            if len(rows) not in (1, len(starts)):
                raise ModelError(
                    f"signals[{name!r}] needs one series, or one for each of {len(starts)} starts"
                )
            values[:, :, names.index(name)] = _held(rows, steps)
        return values

    def profile_of(self, starts: Floats) -> Ints:
        """Return the number of each start's profile."""
        return starts[:, -1].astype(int) if len(self.profiles) > 1 else np.zeros(len(starts), int)

    def describe(self, start: Floats) -> str:
        """Return a start, or its first columns, in words. A signal that follows a profile is left out."""
        hidden = self.signals.start + self.profiled
        return ", ".join(
            f"{self.names[column]} = {self.labels.quantity(self.names[column], value)}"
            for column, value in enumerate(start)
            if column not in hidden
        )


def read_series(series: ArrayLike, what: str) -> Floats:
    """Return a number, a series or several of them as (series, steps). An error calls them `what`."""
    try:
        rows = np.atleast_2d(np.array(series, float))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{what} is not an array of numbers: {error}") from None
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise ModelError(f"{what} needs a finite value for each step, or several rows of them")
    return rows


def _held(rows: Floats, steps: int) -> Floats:
    """Cut each row to so many steps, or extend it by its last value. The steps become the first axis."""
    return rows[:, np.minimum(np.arange(steps), rows.shape[1] - 1)].swapaxes(0, 1)
