"""Signed selection matrices, which place bounds and slacks. Each product is one pass over its vectors."""

import numpy as np
from numba import types

from ..arrays import Floats, Ints
from ..kernel_cache import cached_njit

ANY_VECTOR = types.Array(types.float64, 1, "A", readonly=True)
_INDICES, VECTOR = types.uint32[::1], types.float64[::1]


def as_vector(values: Floats | float, size: int) -> Floats:
    """As `np.broadcast_to`, whose checks take longer than a small product."""
    return (
        values
        if isinstance(values, np.ndarray)
        else np.ndarray((size,), float, np.array([values], float), strides=(0,))
    )


class Selection:
    """Row k has one entry, at `indices[k]`: +1 in the first `n_positive` rows, and −1 in the rest."""

    def __init__(self, indices: Ints, n_positive: int) -> None:
        self.indices, self.n_positive = indices.astype(np.uint32), n_positive

    def __len__(self) -> int:
        return len(self.indices)

    def times(self, vector: Floats, plus: Floats | float = 0.0) -> Floats:
        out = np.empty(len(self))
        _gather(self.indices, self.n_positive, vector, as_vector(plus, len(self)), out)
        return out

    def add_to(
        self, out: Floats, values: Floats | float, over: Floats | float = 1.0, sign: int | None = 1
    ) -> Floats:
        """Add `sign` times the transpose's product with values / over to `out`. None ignores all signs."""
        first, rest = (1.0, 1.0) if sign is None else (sign, -sign)
        values, over = as_vector(values, len(self)), as_vector(over, len(self))
        _scatter(self.indices, self.n_positive, first, rest, values, over, out)
        return out


@cached_njit(types.void(_INDICES, types.int64, VECTOR, ANY_VECTOR, VECTOR))
def _gather(indices: Ints, n_positive: int, vector: Floats, plus: Floats, out: Floats) -> None:
    for k in range(len(indices)):
        out[k] = plus[k] + (vector[indices[k]] if k < n_positive else -vector[indices[k]])


@cached_njit(
    types.void(_INDICES, types.int64, types.float64, types.float64, ANY_VECTOR, ANY_VECTOR, VECTOR),
    error_model="numpy",
)
def _scatter(
    indices: Ints, n_positive: int, first: float, rest: float, values: Floats, over: Floats, out: Floats
) -> None:
    for k in range(len(indices)):
        out[indices[k]] += (first if k < n_positive else rest) * values[k] / over[k]
