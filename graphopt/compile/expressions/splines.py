"""Piecewise cubics as flat data, which traced code carries and compiled kernels read."""

from functools import cached_property
from typing import Any

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.jit.kernels import kernel_part

#: A piece is stored as its origin, and then its coefficients from the constant to the cubic one.
PIECE_SIZE = 5


class Spline(tuple[float, ...]):
    """The number n of knots, the knots, and n + 1 pieces. The first and the last are straight lines.

    Being a tuple, it can be a part of a step of traced code, which is compared, hashed and digested.
    """

    @classmethod
    def of(cls, knots: Floats, values: Floats, slopes: Floats) -> Spline:
        """The spline with these values and slopes at its knots, which goes on along its tangents outside."""
        widths = np.diff(knots)
        chords = np.diff(values) / widths
        quadratic = (3 * chords - 2 * slopes[:-1] - slopes[1:]) / widths
        cubic = (slopes[:-1] + slopes[1:] - 2 * chords) / widths**2
        origins = np.append(0, np.arange(len(knots)))
        pieces = [knots[origins], values[origins], slopes[origins], np.pad(quadratic, 1), np.pad(cubic, 1)]
        return cls([float(len(knots)), *knots.tolist(), *np.transpose(pieces).ravel().tolist()])

    @cached_property
    def data(self) -> Floats:
        return np.array(self)

    @property
    def knots(self) -> Floats:
        return self.data[1 : 1 + int(self[0])]

    @property
    def pieces(self) -> Floats:
        return self.data[1 + int(self[0]) :].reshape(-1, PIECE_SIZE)

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, _: Any) -> Spline:
        return self

    def __call__(self, x: Any) -> Any:
        """The value at a number, or at each of an array's."""
        origin, *terms = np.moveaxis(self.pieces[np.searchsorted(self.knots, x, "right")], -1, 0)
        t = x - origin
        return terms[0] + t * (terms[1] + t * (terms[2] + t * terms[3]))


@kernel_part(error_model="numpy")
def piece_at(data: Floats, start: int, x: float) -> int:
    """The place in `data` of the piece that holds x, for the spline that is stored from `start` on."""
    n = int(data[start])
    low, high = 0, n
    while low < high:
        middle = (low + high) // 2
        if data[start + 1 + middle] <= x:
            low = middle + 1
        else:
            high = middle
    return start + 1 + n + PIECE_SIZE * low
