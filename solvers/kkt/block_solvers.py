"""Factorisations of the diagonal blocks K_s of one batch."""

from typing import Protocol

import numpy as np

from ..arrays import Floats, Ints
from ..blocks import Sparsity
from ..linear.ldl import EliminationPlan
from ..linear.mumps import Mumps
from ..linear.panels import Panels
from . import costs

# With more columns than this, MUMPS forms a Schur term faster than it solves for them.
_FEW_COLUMNS = 8


class BlockSolver(Protocol):
    """What the arrowhead system asks of a factorisation of K."""

    def factor(self, values: Floats) -> int | None:
        """The number of negative eigenvalues of all the blocks, or None if one is singular."""

    def eliminate(self, values: Floats, coupling: Floats, summed: bool) -> tuple[int, Floats] | None:
        """Factor, and also return −Bᵀ K⁻¹ B as `Panels.term` does."""

    def solve(self, rhs: Floats) -> Floats:
        """`rhs` is (sides, rows, lanes), and may be overwritten."""

    def release(self) -> bool:
        """Free the factors, if they are cheap to compute again."""

    @property
    def cliques(self) -> list[Ints]:
        """The sets of B's columns on which the Schur term is dense."""

    def seconds(self) -> tuple[float, float]:
        """Estimates, for one lane, of a solve and of the Schur term."""


class FixedPivots:
    """All the lanes are factored together by vector loops, with one sequence of pivots."""

    def __init__(self, plan: EliminationPlan, panels: Panels, lanes: int) -> None:
        self._plan, self._panels, self._lanes = plan, panels, lanes
        self._nonzero = np.zeros(plan.n_entries, bool)
        self._forward = self._diagonal = plan.diagonal.only(self._nonzero)

    @property
    def cliques(self) -> list[Ints]:
        return self._panels.cliques

    def factor(self, values: Floats) -> int | None:
        self._factors, negative = self._plan.factor(values)
        sizes = np.einsum("ij,ij->i", self._factors, self._factors)
        # Equalities leave zeros in the factors, which are worth skipping.
        # A few more zeros are not worth new sweeps.
        if (used := sizes > 0).sum() < 0.8 * self._nonzero.sum() or (used > self._nonzero).any():
            self._nonzero = used if used.sum() < 0.8 * self._nonzero.sum() else used | self._nonzero
            self._forward = self._plan.forward.only(self._nonzero)
            self._diagonal = self._plan.diagonal.only(self._nonzero)
        return negative if np.isfinite(sizes.sum()) else None

    def eliminate(self, values: Floats, coupling: Floats, summed: bool) -> tuple[int, Floats] | None:
        negative = self.factor(values)
        return None if negative is None else (negative, self.term(self._panels, coupling, summed))

    def panels_for(self, rows: Ints, columns: Ints, n_columns: int) -> Panels:
        """For the term of another B, which has this pattern."""
        return Panels(self._plan, rows, columns, n_columns)

    def term(self, panels: Panels, coupling: Floats, summed: bool) -> Floats:
        """As `Panels.term`, with the last factors."""
        return panels.term(self._factors, self._nonzero, coupling, summed)

    def release(self) -> bool:
        del self._factors
        return True

    def solve(self, rhs: Floats) -> Floats:
        factors = self._factors
        self._forward.add(factors, rhs, rhs)
        solution = self._diagonal.times(factors, rhs, rhs.shape[1])
        self._forward.transposed.add(factors, solution, solution)
        return np.negative(solution, out=solution)

    def seconds(self) -> tuple[float, float]:
        return 4 * self._plan.n_entries * costs.sweep_step(self._lanes), float(self.term_seconds().sum())

    def term_seconds(self) -> Floats:
        """The estimate for the Schur term in two parts: that of sweeps, and that of BLAS."""
        return np.multiply(self._panels.products, [costs.sweep_step(self._lanes), costs.BLAS_PRODUCT])


class ThresholdPivots:
    """All the blocks as one block-diagonal matrix in MUMPS."""

    def __init__(self, size: int, sparsity: Sparsity, coupling: Sparsity, lanes: int) -> None:
        self._size, self._sparsity, self._coupling, self._lanes = size, sparsity, coupling, lanes
        self._n_columns = int(coupling.columns.max(initial=-1)) + 1
        self.cliques: list[Ints] = [np.arange(self._n_columns)] if self._n_columns else []
        self._mumps: Mumps | None = None

    def _instance(self, n_border: int) -> Mumps:
        if self._mumps is None or self._mumps.n_border != n_border:
            lanes = self._lanes

            def in_lanes(indices: Ints) -> Ints:
                return (indices[:, None] * lanes + np.arange(lanes)).ravel()

            rows, columns = map(in_lanes, self._sparsity)
            if n_border:
                rows = np.append(rows, self._size * lanes + np.repeat(self._coupling.columns, lanes))
                columns = np.append(columns, in_lanes(self._coupling.rows))
            self._mumps = Mumps(self._size * lanes, rows, columns, n_border)
        return self._mumps

    def factor(self, values: Floats) -> int | None:
        return self._instance(0).factor(values.ravel())

    def eliminate(self, values: Floats, coupling: Floats, summed: bool) -> tuple[int, Floats] | None:
        if summed and self._n_columns > _FEW_COLUMNS:
            mumps = self._instance(self._n_columns)
            negative = mumps.factor(np.append(values, coupling))
            term = 2 * np.tril(mumps.schur, -1) + np.diag(mumps.schur.diagonal())
            return None if negative is None else (negative, term.reshape(-1, 1))
        if (negative := self.factor(values)) is None:
            return None
        dense = np.zeros((self._n_columns, self._size, self._lanes))
        dense[self._coupling.columns, self._coupling.rows] = coupling
        term = -np.einsum("ikl,jkl->ijl", dense, self.solve(dense)).reshape(-1, self._lanes)
        return negative, term.sum(axis=1, keepdims=True) if summed else term

    def release(self) -> bool:
        return False

    def solve(self, rhs: Floats) -> Floats:
        assert self._mumps is not None
        return self._mumps.solve(rhs)

    def pivot_more_carefully(self) -> bool:
        return self._mumps is not None and self._mumps.pivot_more_carefully()

    def seconds(self) -> tuple[float, float]:
        # As in a mesh, where the rows that all the columns reach are a few times the root of all.
        dense_rows = min(self._size, 4 * self._size**0.5)
        return self._size * costs.MUMPS_SOLVE_ROW, self._n_columns**2 * dense_rows * costs.MUMPS_PRODUCT
