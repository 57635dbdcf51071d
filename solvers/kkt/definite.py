"""Factors a preconditioner's sparse matrix, shifted until it has the inertia of a minimum."""

import numpy as np

from ..arrays import Floats, Ints, scatter
from ..linear.dense import DenseLDL
from ..linear.mumps import Mumps
from . import costs
from .border import DENSE_FILL

_FIRST_SHIFT = 1e-6  # of a typical entry
# Each try costs a factorisation, so the shift grows fast,
_SHIFT_GROWTH = 30.0
# and so many tries take it far beyond a typical entry.
_MOST_SHIFTS = 8


class DefiniteFactors:
    """P may be indefinite or singular where Z is not. It is made definite, and the iteration judges Z."""

    def __init__(self, n_variables: int) -> None:
        """The matrices begin with this many variables of the border, which take the shift."""
        self._variables = np.arange(n_variables)
        self._pattern = np.empty((2, 0), int)
        self._solver: Mumps | DenseLDL
        #: Estimates for the last matrix.
        self.factor_seconds = self.solve_seconds = 0.0

    def factor(self, size: int, pattern: Ints, values: Floats, n_rows: int, typical: float) -> int | None:
        """`pattern` has the rows above the columns, in either triangle. Returns as `Mumps.factor` does."""
        n = len(self._variables)
        pattern, values = np.hstack([[self._variables] * 2, pattern]), np.append(np.zeros(n), values)
        is_dense = len(values) > DENSE_FILL * size**2
        if is_dense:
            self._solver, self._pattern = DenseLDL(size, not n_rows), pattern[:, :0]
            slots = np.maximum(*pattern) * size + np.minimum(*pattern)
        elif not np.array_equal(pattern, self._pattern):
            self._solver, self._pattern = Mumps(size, *pattern), pattern
        self._size, self.factor_seconds, shift = size, 0.0, _FIRST_SHIFT * typical
        self.solve_seconds = size * costs.MUMPS_SOLVE_ROW
        for attempt in range(_MOST_SHIFTS):
            negative = self._solver.factor(scatter(slots, values, size**2) if is_dense else values)
            self.factor_seconds += size * costs.MUMPS_FACTOR_ROW + (
                self._solver.products * costs.MUMPS_PRODUCT
                if isinstance(self._solver, Mumps)
                else size**3 / 3 * costs.BLAS_PRODUCT
            )
            if attempt if negative is None else negative <= n_rows:
                break
            values[:n], shift = shift, _SHIFT_GROWTH * shift
        return negative

    def solve(self, rhs: Floats) -> Floats:
        """For the first rows alone. The right side is zero in the others."""
        return self._solver.solve(np.pad(rhs, (0, self._size - len(rhs))))[: len(rhs)]
