"""Factorisations of the diagonal blocks K_s of one batch."""

from typing import Protocol

import numpy as np

from ..arrays import Floats
from ..blocks import Sparsity
from ..linear.ldl import EliminationPlan
from ..linear.mumps import Mumps
from ..linear.sweep import Sweep


class BlockSolver(Protocol):
    """Right-hand sides are (sides, rows, lanes), and may be overwritten."""

    def factor(self, values: Floats) -> int | None:
        """The number of negative eigenvalues of all the blocks, or None if one is singular."""

    def solve(self, rhs: Floats) -> Floats: ...

    def release(self) -> bool:
        """Free the factors, if they are cheap to compute again."""

    def halves(self, coupling: Floats) -> tuple[Floats, Floats]:
        """U and V such that, in each lane, −Bᵀ K⁻¹ B is the symmetric part of U Vᵀ."""


class FixedPivots:
    def __init__(self, plan: EliminationPlan) -> None:
        self._plan = plan

    def factor(self, values: Floats) -> int | None:
        self._factors, negative = self._plan.factor(values)
        return negative if np.isfinite(self._factors.sum()) else None

    def release(self) -> bool:
        del self._factors
        return True

    def solve(self, rhs: Floats) -> Floats:
        plan, factors = self._plan, self._factors
        plan.forward.add(factors, rhs, rhs)
        solution = plan.diagonal.times(factors, rhs, rhs.shape[1])
        plan.forward.transposed.add(factors, solution, solution)
        return np.negative(solution, out=solution)

    def halves(self, coupling: Floats) -> tuple[Floats, Floats]:
        # Equalities leave zeros in the factors, which are worth skipping over so many right-hand sides.
        zero = np.asarray(~self._factors.any(axis=1))
        self._plan.forward.without(zero).add(self._factors, coupling, coupling)
        # Folding D⁻¹ onto its lower triangle empties the first row of most 2×2 pivots.
        targets, values, sources = self._plan.diagonal.without(zero).steps.T
        rows = np.maximum(targets, sources)
        first = int(rows.min(initial=coupling.shape[1] - 1))
        folded = Sweep(rows - first, values, np.minimum(targets, sources))
        return coupling[:, first:], folded.times(self._factors, coupling, coupling.shape[1] - first)


class ThresholdPivots:
    """All the blocks as one block-diagonal matrix in MUMPS."""

    def __init__(self, size: int, sparsity: Sparsity, lanes: int) -> None:
        rows, columns = ((indices[:, None] * lanes + np.arange(lanes)).ravel() for indices in sparsity)
        self.mumps = Mumps(size * lanes, rows, columns)

    def factor(self, values: Floats) -> int | None:
        return self.mumps.factor(values.ravel())

    def release(self) -> bool:
        return False

    def solve(self, rhs: Floats) -> Floats:
        return self.mumps.solve(rhs)

    def halves(self, coupling: Floats) -> tuple[Floats, Floats]:
        return coupling, -self.solve(coupling)
