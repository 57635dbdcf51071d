"""Dense symmetric indefinite LDLᵀ with inertia, by LAPACK. Cholesky is faster where it works."""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from ..arrays import Floats


class DenseLDL:
    def __init__(self, size: int, expect_definite: bool = False) -> None:
        self._size, self._expect_definite = size, expect_definite
        self._workspace = max(1, int(lapack.dsytrf_lwork(size)[0]))

    def factor(self, values: Floats) -> int | None:
        """Factor the lower triangle of a flattened matrix. Returns as `Mumps.factor` does."""
        matrix: Any = values.reshape(self._size, self._size)
        self._definite = False
        if self._expect_definite:
            self._factors, failed = lapack.dpotrf(matrix.T, lower=0, clean=0)
            if not failed and np.isfinite(self._factors.diagonal()).all():
                self._definite = True
                return 0
        self._factors, self._pivots, zero_pivot = lapack.dsytrf(matrix, lower=1, lwork=self._workspace)
        diagonal = self._factors.diagonal()
        if zero_pivot or not np.isfinite(diagonal).all():
            return None
        # Each 2×2 Bunch-Kaufman pivot has one eigenvalue of either sign.
        single = self._pivots > 0
        return int((diagonal[single] < 0).sum() + (~single).sum() // 2)

    def solve(self, rhs: Floats) -> Floats:
        side: Any = rhs
        if self._definite:
            return np.asarray(lapack.dpotrs(self._factors, side, lower=0)[0])
        return np.asarray(lapack.dsytrs(self._factors, self._pivots, side, lower=1)[0])
