"""Dense symmetric indefinite LDLᵀ with inertia, by LAPACK. Cholesky is faster where it works."""

from typing import Any

import numpy as np
import scipy

from ..arrays import Floats, Ints
from ..jit.functions import in_kernels


def negative_pivots(factors: Floats, pivots: Ints) -> int:
    """The negative eigenvalues, from what `dsytrf` returns. Each 2×2 pivot has one of either sign."""
    single = pivots > 0
    return int(np.count_nonzero(factors[:: len(pivots) + 1][single] < 0) + np.count_nonzero(~single) // 2)


@in_kernels(negative_pivots)
def _negative_pivots(factors: Floats, pivots: Ints) -> int:
    halves = 0
    for i in range(len(pivots)):
        halves += 1 if pivots[i] < 0 else 2 if factors[i * (len(pivots) + 1)] < 0 else 0
    return halves // 2


class DenseLDL:
    """The factors of a symmetric matrix, by Cholesky's method first if it is expected to be definite."""

    def __init__(self, size: int, expect_definite: bool = False) -> None:
        self._size, self._expect_definite = size, expect_definite
        self._workspace = max(1, int(scipy.linalg.lapack.dsytrf_lwork(size)[0]))

    def factor(self, values: Floats) -> int | None:
        """Factor the lower triangle of a flattened matrix. Returns as `Mumps.factor` does."""
        matrix: Any = values.reshape(self._size, self._size)
        self._definite = False
        if self._expect_definite:
            self._factors, failed = scipy.linalg.lapack.dpotrf(matrix.T, lower=0, clean=0)
            if not failed and np.isfinite(self._factors.diagonal()).all():
                self._definite = True
                return 0
        self._factors, self._pivots, zero_pivot = scipy.linalg.lapack.dsytrf(
            matrix, lower=1, lwork=self._workspace
        )
        diagonal = self._factors.diagonal()
        if zero_pivot or not np.isfinite(diagonal).all():
            return None
        return negative_pivots(self._factors.ravel("K"), self._pivots)

    def solve(self, rhs: Floats) -> Floats:
        side: Any = rhs
        if self._definite:
            return np.asarray(scipy.linalg.lapack.dpotrs(self._factors, side, lower=0)[0])
        return np.asarray(scipy.linalg.lapack.dsytrs(self._factors, self._pivots, side, lower=1)[0])
