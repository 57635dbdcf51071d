"""One batch's share of the arrowhead system."""

from collections.abc import Iterator

import numpy as np

from ..arrays import Floats, Ints
from ..blocks import Batch
from .block_matrix import BlockMatrix, Plan
from .block_solvers import BlockSolver, FixedPivots, ThresholdPivots

#: The values of the Hessian and the Jacobian.
Derivatives = tuple[Floats, Floats]


class BatchSystem:
    def __init__(self, batch: Batch, matrix: BlockMatrix, n_border_variables: int, transient: bool) -> None:
        self.batch, self.matrix, self.transient = batch, matrix, transient
        indices = batch.border_variables, n_border_variables + batch.border_constraints
        lanes = max(part.shape[1] for part in indices)
        #: The blocks' places in the Schur matrix.
        self.border = np.concatenate([np.broadcast_to(part, (len(part), lanes)) for part in indices])
        self._solver: BlockSolver
        self._released = False

    def own(self, x: Floats, y: Floats) -> Floats:
        return np.concatenate([self.batch.own_variables(x), self.batch.own_constraints(y)])

    def store(self, x: Floats, y: Floats, own: Floats) -> None:
        n = self.batch.model.n_variables
        self.batch.own_variables(x)[:], self.batch.own_constraints(y)[:] = own[:n], own[n:]

    def use(self, plan: Plan) -> None:
        self._plan = plan
        if plan.pivots is None:
            self._solver = ThresholdPivots(self.matrix.n_own, self.matrix.sparsity, self.batch.lanes)
        else:
            self._solver = FixedPivots(plan.pivots)

    def pivot_more_carefully(self) -> bool:
        if isinstance(self._solver, ThresholdPivots):
            return self._solver.mumps.pivot_more_carefully()
        self.use(self._plan._replace(pivots=None))
        return True

    def border_entries(self) -> Iterator[tuple[Ints, Ints]]:
        """Where the Hessian's corner, the Jacobian's corner and the Schur term go in the Schur matrix."""
        matrix, border = self.matrix, self.border
        for part in matrix.parts:
            yield (
                border[part.rows[part.corner] - matrix.n_own],
                border[part.columns[part.corner] - matrix.n_own],
            )
        rows, columns = np.tril_indices(len(matrix.coupled))
        yield border[matrix.coupled[rows]], border[matrix.coupled[columns]]

    def eliminate(
        self, diagonals: tuple[Floats, Floats], derivatives: Derivatives
    ) -> tuple[int, Floats] | None:
        """The blocks' negative eigenvalues and the lower triangle of −Bᵀ K⁻¹ B. None if singular."""
        self._diagonals = diagonals
        if (negative := self._factor(derivatives)) is None:
            return None
        size = len(self.matrix.coupled)
        term = np.zeros((0, 0, 1))
        if size:
            left, right = self._solver.halves(self.matrix.coupling(*derivatives))
            if self.border.shape[1] == 1:
                term = (left.reshape(size, -1) @ right.reshape(size, -1).T)[:, :, None]
            else:
                term = np.einsum("ikl,jkl->ijl", left, right)
        self._released = self.transient and self._solver.release()
        return negative, (term + term.swapaxes(0, 1))[np.tri(size, dtype=bool)] / 2

    def solve(self, rhs: Floats, derivatives: Derivatives) -> Floats:
        if self._released:
            self._factor(derivatives)
        solution: Floats = self._solver.solve(rhs[None])[0]
        if self._released:
            self._solver.release()
        return solution

    def _factor(self, derivatives: Derivatives) -> int | None:
        diagonal = self.own(*self._diagonals) - self._plan.shifts
        return self._solver.factor(self.matrix.inner_values(diagonal, *derivatives))
