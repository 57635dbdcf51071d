"""Dense symmetric indefinite LDLᵀ with inertia, by LAPACK."""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from ..arrays import Floats


class DenseLDL:
    def __init__(self, size: int) -> None:
        self._size = size
        self._workspace = max(1, int(lapack.dsytrf_lwork(size)[0]))

    def factor(self, values: Floats) -> int | None:
        """Factor the lower triangle of a flattened matrix. Returns as `Mumps.factor` does."""
        matrix: Any = values.reshape(self._size, self._size)
        self._factors, self._pivots, zero_pivot = lapack.dsytrf(matrix, lower=1, lwork=self._workspace)
        diagonal = self._factors.diagonal()
        if zero_pivot or not np.isfinite(diagonal).all():
            return None
        # Each 2×2 Bunch-Kaufman pivot has one eigenvalue of either sign.
        single = self._pivots > 0
        return int((diagonal[single] < 0).sum() + (~single).sum() // 2)

    def solve(self, rhs: Floats) -> Floats:
        side: Any = rhs
        solution: Floats = lapack.dsytrs(self._factors, self._pivots, side, lower=1)[0]
        return solution
