"""A limited-memory BFGS preconditioner, from the last run of conjugate gradients (Kang et al., 2014).

The barrier's diagonal changes too fast to be learnt, and is known. So the pairs model the rest of A:

    G = barrier + D − Σ (D s)(D s)ᵀ / sᵀD s + Σ y yᵀ / yᵀs

This is the BFGS update of a diagonal D by conjugate pairs (s, y). Woodbury's formula applies the sums.
"""

import numpy as np
import scipy

from ..arrays import Floats
from ..linear.mumps import Mumps
from . import costs

# Each pair adds two solves to a factorisation, so only those that matter most are kept.
_PAIRS = 20
# A smaller share of the typical curvature is taken for rounding.
_SMALLEST = 1e-8


class LimitedMemory:
    """A `Preconditioner` that needs nothing from the blocks but earlier products with Z."""

    def __init__(self, n_variables: int) -> None:
        self._diagonal = np.ones(n_variables)
        self._vectors, self._signs = np.empty((0, n_variables)), np.empty(0)
        self._mumps: Mumps | None = None
        self.factor_seconds = self.solve_seconds = 0.0
        self.compression: float | None = None

    def factor(self, rows: scipy.sparse.coo_array) -> int | None:
        size, variables = rows.shape[0], np.arange(len(self._diagonal))
        if self._mumps is None:
            self._mumps = Mumps(size, np.append(rows.row, variables), np.append(rows.col, variables))
        negative = self._mumps.factor(np.append(rows.data, self._diagonal))
        self.solve_seconds = size * costs.MUMPS_SOLVE_ROW
        self.factor_seconds = size * costs.MUMPS_FACTOR_ROW + len(self._signs) * self.solve_seconds
        if negative is not None and len(self._signs):
            self._padded = np.pad(self._vectors, ((0, 0), (0, size - len(variables))))
            self._solved = self._mumps.solve(self._padded)
            self._capacitance = scipy.linalg.lu_factor(np.diag(self._signs) + self._padded @ self._solved.T)
        return negative

    def solve(self, rhs: Floats) -> Floats:
        assert self._mumps is not None
        solution = self._mumps.solve(rhs)
        if len(self._signs):
            solution -= (
                scipy.linalg.lu_solve(self._capacitance, self._padded @ solution, check_finite=False)
                @ self._solved
            )
        return solution

    def learn(self, directions: Floats, products: Floats) -> None:
        moved, pushed = np.linalg.norm(directions, axis=0), np.linalg.norm(products, axis=0)
        typical = np.linalg.norm(pushed) / np.linalg.norm(moved)
        if not 0 < typical < np.inf:
            return
        # Each variable's own ratio of gradient change to step, which follows its scale.
        ratios = np.where(moved > 0, pushed / moved, typical)
        self._diagonal = np.clip(ratios, _SMALLEST * typical, typical / _SMALLEST)
        sizes, axes = scipy.linalg.eigh((directions * self._diagonal) @ directions.T)
        basis = (axes / np.sqrt(np.abs(sizes)))[:, sizes > _SMALLEST * sizes.max()].T
        curvatures, axes = scipy.linalg.eigh(basis @ (directions @ products.T) @ basis.T)
        # The conjugate pairs that the diagonal fits worst.
        usable = np.flatnonzero(curvatures > 1e-6)
        chosen = usable[np.argsort(-np.abs(np.log(curvatures[usable])))[:_PAIRS]]
        pairs = axes[:, chosen].T @ basis
        self._vectors = np.vstack(
            [pairs @ directions * self._diagonal, pairs @ products / np.sqrt(curvatures[chosen, None])]
        )
        self._signs = np.repeat([-1.0, 1.0], len(chosen))

    def improve(self, seconds: float) -> bool:
        return False
