"""The floating-point types of exported C, and how numbers and formulas are written in each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ....errors import ModelError
from ....solvers.arrays import Floats


@dataclass(frozen=True)
class Precision:
    """One of C's floating-point types."""

    name: str
    c_type: str
    #: What C appends to a constant, and to a function of <math.h>, to keep it in this type.
    suffix: str
    dtype: type[np.floating[Any]]

    @property
    def epsilon(self) -> float:
        """The distance from 1 to the next number."""
        return float(np.finfo(self.dtype).eps)

    @property
    def largest(self) -> float:
        """The largest finite number."""
        return float(np.finfo(self.dtype).max)

    def rounded(self, values: ArrayLike) -> Floats:
        """Return the nearest numbers of this type. Infinity becomes the largest one."""
        finite = np.clip(np.asarray(values, float), -self.largest, self.largest)
        return np.asarray(finite.astype(self.dtype), float)

    def inward(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Round bounds towards each other, so that what keeps the new ones keeps the old ones.

        Bounds that have no number of this type between them are rounded to the nearest.
        """
        low, high = self.rounded(lower).astype(self.dtype), self.rounded(upper).astype(self.dtype)
        inner_low = np.nextafter(low, np.where(low < lower, np.inf, low).astype(self.dtype))
        inner_high = np.nextafter(high, np.where(high > upper, -np.inf, high).astype(self.dtype))
        has_room = inner_low <= inner_high
        low, high = np.where(has_room, inner_low, low), np.where(has_room, inner_high, high)
        return low.astype(float), high.astype(float)

    def number(self, value: float) -> str:
        """Return the shortest constant that reads back as the nearest number of this type."""
        return str(self.dtype(self.rounded(value))) + self.suffix

    def numbers(self, values: Iterable[float]) -> str:
        """Return the initialiser of an array."""
        return "{" + ", ".join(map(self.number, values)) + "}"

    def formula(self, text: str) -> str:
        """Rewrite a C expression in doubles for this type, by a suffix on each constant and each function."""
        return re.sub(r"\d+\.\d+(?:e[-+]?\d+)?|\w+(?=\()", lambda found: found[0] + self.suffix, text)


PRECISIONS = {
    "double": Precision("double", "double", "", np.float64),
    "single": Precision("single", "float", "f", np.float32),
}


def precision_named(name: str) -> Precision:
    """Return the table's entry, or raise a `ModelError` that lists the choices."""
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ModelError(f'precision must be "double" or "single", not {name!r}')
    return PRECISIONS[name]
