"""Named states or inputs, with their bounds and the scales that a network sees them in."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..errors import ModelError
from ..solvers.arrays import Bools, Floats

#: (lower, upper). None, for the pair or for one side, means no bound.
Bounds = tuple[float | None, float | None] | None


@dataclass(frozen=True, eq=False)
class Signals:
    """A signal's value is `center + scale * scaled`."""

    names: tuple[str, ...]
    lower: Floats
    upper: Floats
    center: Floats
    scale: Floats
    #: The bounds that a network's last layer is shaped to keep. Any others are kept by clipping.
    shaped_below: Bools
    shaped_above: Bools

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of_inputs(cls, inputs: Mapping[str, Bounds]) -> "Signals":
        """Two bounds map to ±1, and a single bound to 0."""
        lower, upper = read_box(inputs, "inputs")
        below, above = np.isfinite(lower), np.isfinite(upper)
        low = np.where(below, lower, np.where(above, upper, 0.0))
        high = np.where(above, upper, low)
        scale = np.where(below & above, (high - low) / 2, np.where(low != 0, np.abs(low), 1.0))
        return cls(tuple(inputs), lower, upper, (low + high) / 2, scale, below, above)

    @classmethod
    def of_states(cls, states: Mapping[str, Bounds], initial: Mapping[str, Bounds]) -> "Signals":
        """Centred on the initial box, and twice as wide as it unless the bounds are narrower."""
        lower, upper = read_box(states, "states")
        usual = cls.of_inputs({**states, **initial})
        scale = np.minimum(2 * usual.scale, (upper - lower) / 2)
        # For a state that always starts at one value: the way to its nearer bound, or that value, or 1.
        ways = np.abs([lower - usual.center, upper - usual.center])
        for spare in np.where(ways > 0, ways, np.inf).min(axis=0), np.abs(usual.center), 1.0:
            scale = np.where((scale > 0) & (scale < np.inf), scale, spare)
        unshaped = np.zeros(len(lower), bool)
        return cls(tuple(states), lower, upper, usual.center, scale, unshaped, unshaped)

    @classmethod
    def of_ranges(cls, ranges: Mapping[str, Bounds]) -> "Signals":
        """References or disturbances, of which there may be none."""
        empty, none = np.empty(0), np.empty(0, bool)
        return cls.of_states(ranges, {}) if ranges else cls((), empty, empty, empty, empty, none, none)

    @classmethod
    def joined(cls, *parts: "Signals") -> "Signals":
        arrays = (np.concatenate([getattr(part, item.name) for part in parts]) for item in fields(cls)[1:])
        return cls(tuple(name for part in parts for name in part.names), *arrays)

    @property
    def unit(self) -> Floats:
        """The scale, or 1 for an input that equal bounds leave none."""
        return np.where(self.scale > 0, self.scale, 1.0)

    @property
    def middle(self) -> Floats:
        """The scaled input that a network gives for a sum of zero."""
        return np.asarray(0.5 * self.shaped_below - 0.5 * self.shaped_above)

    def scaled(self, values: Any) -> Any:
        return (values - self.center) / self.scale

    def physical(self, scaled: Any) -> Any:
        return self.center + self.scale * scaled


def read_box(box: Mapping[str, Bounds], what: str) -> tuple[Floats, Floats]:
    if not isinstance(box, Mapping) or not box:
        raise ModelError(f"{what} must be a dictionary from names to (lower, upper), with at least one entry")
    sides = []
    for name, bounds in box.items():
        if not isinstance(name, str):
            raise ModelError(f"The names in {what} must be strings, and {name!r} is not")
        try:
            low, high = (None, None) if bounds is None else bounds
            lower, upper = -np.inf if low is None else float(low), np.inf if high is None else float(high)
        except (TypeError, ValueError):
            raise ModelError(
                f"{what}[{name!r}] must be a pair of numbers (lower, upper), not {bounds!r}"
            ) from None
        if not (lower <= upper and lower < np.inf and upper > -np.inf):
            raise ModelError(
                f"{what}[{name!r}] = {bounds!r} holds no value: it needs lower ≤ upper, and no NaN"
            )
        sides.append((lower, upper))
    lowers, uppers = np.array(sides).T
    return lowers, uppers
