"""One batch's share of the arrowhead system."""

import numpy as np

from ..arrays import Floats, Ints, aligned
from ..blocks import Batch
from .block_matrix import SHIFT_SHRINKAGE, BlockMatrix, Plan
from .block_solvers import BlockSolver, FixedPivots, ThresholdPivots

#: The values of the Hessian and the Jacobian.
Derivatives = tuple[Floats, Floats]


class BatchSystem:
    """The blocks K and B of one batch, with the solver that factors K."""

    def __init__(self, batch: Batch, matrix: BlockMatrix, n_border_variables: int) -> None:
        self.batch, self.matrix = batch, matrix
        indices = batch.border_variables, n_border_variables + batch.border_constraints
        lanes = max(part.shape[1] for part in indices)
        #: The blocks' places in the Schur matrix, in one lane if they agree.
        self.border = np.concatenate([np.broadcast_to(part, (len(part), lanes)) for part in indices])
        self.solver: BlockSolver
        self._released = self._shifts_are_small = False

    def own(self, x: Floats, y: Floats) -> Floats:
        return np.concatenate([self.batch.own_variables(x), self.batch.own_constraints(y)])

    def store(self, x: Floats, y: Floats, own: Floats) -> None:
        n = self.batch.model.n_variables
        self.batch.own_variables(x)[:], self.batch.own_constraints(y)[:] = own[:n], own[n:]

    def use(self, plan: Plan) -> None:
        self._plan = plan
        self.solver = self._mumps() if plan.fixed is None else FixedPivots(*plan.fixed, self.batch.lanes)

    def _mumps(self) -> ThresholdPivots:
        matrix = self.matrix
        return ThresholdPivots(matrix.n_own, matrix.sparsity, matrix.coupling, self.batch.lanes)

    def leave_fixed_pivots(self) -> bool:
        if fixed := isinstance(self.solver, FixedPivots):
            self.solver = self._mumps()
        return fixed

    def return_to_fixed_pivots(self) -> bool:
        """One block stays with MUMPS, which is then nearly as fast."""
        has_left = self._plan.fixed is not None and isinstance(self.solver, ThresholdPivots)
        if returns := has_left and self.batch.lanes > 1:
            self.use(self._plan)
        return returns

    def shrink_shifts(self) -> bool:
        """Refinement cannot remove them where the curvature is large. False if there is nothing to shrink."""
        if changed := not self._shifts_are_small and bool(self._plan.shifts.any()):
            self._plan, self._shifts_are_small = (
                self._plan._replace(shifts=SHIFT_SHRINKAGE * self._plan.shifts),
                True,
            )
        return changed

    def corner_entries(self) -> tuple[Ints, Ints]:
        """Where the values of `BlockMatrix.corner_values` go in the Schur matrix."""
        return self.border[self.matrix.corner.rows], self.border[self.matrix.corner.columns]

    def diagonal(self, diagonals: tuple[Floats, Floats]) -> Floats:
        return self.own(*diagonals) - (self._plan.shifts if self.matrix.n_own else 0.0)

    def factor(self, diagonals: tuple[Floats, Floats], derivatives: Derivatives) -> int | None:
        """The blocks' negative eigenvalues, or None if one is singular."""
        self._released = False
        return self.solver.factor(self.matrix.inner_values(self.diagonal(diagonals), *derivatives))

    def eliminate(
        self, diagonals: tuple[Floats, Floats], derivatives: Derivatives, release: bool
    ) -> tuple[int, Floats] | None:
        """Also gives the Schur term. With `release`, the factors are computed anew for each solve."""
        values = self.matrix.inner_values(self.diagonal(diagonals), *derivatives)
        coupling = self.matrix.coupling_values(*derivatives)
        found = self.solver.eliminate(values, coupling, summed=self.border.shape[1] == 1)
        self._diagonals, self._released = diagonals, release and self.solver.release()
        return found

    def solve(self, rhs: Floats, derivatives: Derivatives) -> Floats:
        """K⁻¹ rhs. The right side may be overwritten."""
        if released := self._released:
            self.factor(self._diagonals, derivatives)
        solution: Floats = self.solver.solve(rhs[None])[0]
        self._released = released and self.solver.release()
        return solution

    def to_border(self, own: Floats, derivatives: Derivatives) -> Floats:
        """Bᵀ own, in each lane."""
        local = np.zeros((self.matrix.n_border, self.batch.lanes))
        for part, values in zip(self.matrix.parts, derivatives, strict=True):
            part.to_border.add(values, own, local)
        return local

    def from_border(self, local: Floats, derivatives: Derivatives, own: Floats) -> Floats:
        """Add B local to `own`, and return that."""
        local = self.batch.stack(local)
        for part, values in zip(self.matrix.parts, derivatives, strict=True):
            part.to_border.transposed.add(values, local, own)
        return own

    def schur_product(self, local: Floats, derivatives: Derivatives) -> Floats:
        """−Bᵀ K⁻¹ B local, in each lane."""
        own = self.from_border(-local, derivatives, aligned((self.matrix.n_own, self.batch.lanes), np.zeros))
        return self.to_border(self.solve(own, derivatives), derivatives)
