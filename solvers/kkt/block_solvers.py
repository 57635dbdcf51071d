"""Factorisations of the diagonal blocks K_s of one batch."""

from typing import Protocol

import numpy as np

from ..arrays import Floats
from ..blocks import Sparsity
from ..linear.ldl import EliminationPlan
from ..linear.mumps import Mumps


class BlockSolver(Protocol):
    """Right-hand sides are (sides, rows, lanes), and may be overwritten."""

    def factor(self, values: Floats) -> int | None:
        """The number of negative eigenvalues of all the blocks, or None if one is singular."""

    def solve(self, rhs: Floats) -> Floats: ...

    def halves(self, coupling: Floats) -> tuple[Floats, Floats]:
        """U and V with U Vᵀ = −Bᵀ K⁻¹ B in each lane."""


class FixedPivots:
    def __init__(self, plan: EliminationPlan) -> None:
        self._plan = plan

    def factor(self, values: Floats) -> int | None:
        self._factors, negative = self._plan.factor(values)
        return negative if np.isfinite(self._factors.sum()) else None

    def solve(self, rhs: Floats) -> Floats:
        solution = self.halves(rhs)[1]
        self._plan.forward.transposed.add(self._factors, solution, solution)
        return np.negative(solution, out=solution)

    def halves(self, coupling: Floats) -> tuple[Floats, Floats]:
        self._plan.forward.add(self._factors, coupling, coupling)
        return coupling, self._plan.diagonal.times(self._factors, coupling, coupling.shape[1])


class ThresholdPivots:
    """All the blocks as one block-diagonal matrix in MUMPS."""

    def __init__(self, size: int, sparsity: Sparsity, lanes: int) -> None:
        rows, columns = ((indices[:, None] * lanes + np.arange(lanes)).ravel() for indices in sparsity)
        self.mumps = Mumps(size * lanes, rows, columns)

    def factor(self, values: Floats) -> int | None:
        return self.mumps.factor(values.ravel())

    def solve(self, rhs: Floats) -> Floats:
        return self.mumps.solve(rhs)

    def halves(self, coupling: Floats) -> tuple[Floats, Floats]:
        return coupling, -self.solve(coupling)
