"""The explicit Schur complement of the arrowhead matrix.

    ┌ K_1           B_1 ┐
    │      K_2      B_2 │      Z = C − Σ B_sᵀ K_s⁻¹ B_s
    │           ⋱    ⋮  │
    └ B_1ᵀ B_2ᵀ  ⋯   C  ┘      The inertia is the sum of those of Z and each K_s.
"""

from collections.abc import Iterator

import numpy as np

from ..arrays import Floats, Ints
from ..blocks import Batch, BlockModel, add_lanes
from ..linear.ldl import PERTURBATION, EliminationPlan
from ..linear.mumps import Mumps
from ..nlp import BlockNLP, Point
from .block_matrix import BlockMatrix
from .block_solvers import BlockSolver, FixedPivots, ThresholdPivots
from .border import BorderMatrix

# Hessian values kept between uses: a fixed allowance, or this many for each variable if that is more.
# The rest are evaluated again, so that dense coupling to the border does not dominate memory.
_KEPT_HESSIAN_VALUES, _KEPT_PER_VARIABLE = 8_000_000, 8


class _Blocks:
    """One batch's share of the system."""

    def __init__(self, batch: Batch, matrix: BlockMatrix, n_border_variables: int) -> None:
        self.batch = batch
        self.matrix = matrix
        indices = batch.border_variables, n_border_variables + batch.border_constraints
        lanes = max(part.shape[1] for part in indices)
        self.border = np.concatenate([np.broadcast_to(part, (len(part), lanes)) for part in indices])
        self.solver: BlockSolver | None = None
        #: Equalities that no variable of the block is left to meet.
        self.surplus: Ints = np.empty(0, int)

    def own(self, x: Floats, y: Floats) -> Floats:
        return np.concatenate([self.batch.own_variables(x), self.batch.own_constraints(y)])

    def store(self, x: Floats, y: Floats, own: Floats) -> None:
        n = self.batch.model.n_variables
        self.batch.own_variables(x)[:], self.batch.own_constraints(y)[:] = own[:n], own[n:]

    def border_entries(self) -> Iterator[tuple[Ints, Ints]]:
        """The places in Z of the Hessian's corner, the Jacobian's corner, and the Schur term."""
        matrix = self.matrix
        for part in matrix.parts:
            yield self.border[part.rows[part.corner] - matrix.n_own], self.border[part.columns[part.corner] - matrix.n_own]
        rows, columns = np.tril_indices(len(matrix.coupled))
        yield self.border[matrix.coupled[rows]], self.border[matrix.coupled[columns]]

    def schur_term(self, solver: BlockSolver, hessian: Floats, jacobian: Floats) -> Floats:
        left, right = solver.halves(self.matrix.coupling(hessian, jacobian))
        if self.border.shape[1] == 1:
            term = (left.reshape(len(left), -1) @ right.reshape(len(right), -1).T)[:, :, None]
        else:
            term = np.einsum("ikl,jkl->ijl", left, right)
        lower: Floats = (term + term.swapaxes(0, 1))[np.tri(len(left), dtype=bool)] / 2
        return lower

    def use_threshold_pivots(self) -> None:
        self.solver = ThresholdPivots(self.matrix.n_own, self.matrix.sparsity, self.batch.lanes)


class SchurSystem:
    def __init__(self, nlp: BlockNLP) -> None:
        self._nlp = nlp
        matrices = {model: BlockMatrix(model) for model in {batch.model for batch in nlp.batches}}
        self._blocks = [_Blocks(batch, matrices[batch.model], nlp.n_border_variables) for batch in nlp.batches]
        size = nlp.n_border_variables + nlp.n_border_constraints
        parts = [entries for blocks in self._blocks for entries in blocks.border_entries()]
        self._border = BorderMatrix(nlp.comm, size, parts)
        self._planned = False
        self._hessians: dict[int, Floats] = {}

    def load(self, point: Point, multipliers: Floats, objective_factor: float) -> None:
        self._point, self._multipliers, self._objective_factor = point, multipliers, objective_factor
        self._hessians = {}
        self._allowance = max(_KEPT_HESSIAN_VALUES, _KEPT_PER_VARIABLE * len(point.x))
        if not self._planned:
            self._choose_pivots()
            self._planned = True

    def _choose_pivots(self) -> None:
        nlp = self._nlp
        equalities = nlp.row_lower == nlp.row_upper
        bounded = np.isfinite(nlp.lower) | np.isfinite(nlp.upper)
        plans: dict[BlockModel, tuple[EliminationPlan, Ints] | None] = {}
        for blocks, jacobian in zip(self._blocks, self._point.jacobians, strict=True):
            batch = blocks.batch
            if not blocks.matrix.n_own:
                continue
            if batch.model not in plans:
                plans[batch.model] = blocks.matrix.plan(
                    jacobian, batch.own_constraints(equalities).any(axis=1), batch.own_variables(bounded).any(axis=1)
                )
            if plan := plans[batch.model]:
                blocks.solver, blocks.surplus = FixedPivots(plan[0]), plan[1]
            else:
                blocks.use_threshold_pivots()

    def _derivatives(self) -> Iterator[tuple[_Blocks, tuple[Floats, Floats]]]:
        for index, (blocks, jacobian) in enumerate(zip(self._blocks, self._point.jacobians, strict=True)):
            hessian = self._hessians.get(index)
            if hessian is None:
                batch = blocks.batch
                inputs, multipliers = batch.inputs(self._point.x), batch.rows(self._multipliers)
                hessian = batch.model.hessian(inputs, multipliers, self._objective_factor)
                if hessian.size <= self._allowance:
                    self._allowance -= hessian.size
                    self._hessians[index] = hessian
            yield blocks, (hessian, jacobian)

    def _border_of(self, x: Floats, y: Floats) -> Floats:
        return np.concatenate([x[: self._nlp.n_border_variables], y[: self._nlp.n_border_constraints]])

    def _with_border(self, border: Floats) -> tuple[Floats, Floats]:
        """Full vectors with this border, whose blocks are still to be stored."""
        nlp = self._nlp
        x, y = np.empty(len(nlp.lower)), np.empty(len(nlp.row_lower))
        x[: nlp.n_border_variables], y[: nlp.n_border_constraints] = np.split(border, [nlp.n_border_variables])
        return x, y

    def factor(self, p: Floats, d: Floats) -> int | None:
        self._diagonals = p, -d
        self._border.clear()
        negative = 0.0
        for index, (blocks, derivatives) in enumerate(self._derivatives()):
            matrix = blocks.matrix
            for offset, (part, values) in enumerate(zip(matrix.parts, derivatives, strict=True)):
                self._border.add(3 * index + offset, values[part.corner])
            if blocks.solver is None:
                continue
            diagonal = blocks.own(*self._diagonals)
            diagonal[blocks.surplus] -= PERTURBATION
            count = blocks.solver.factor(matrix.inner_values(diagonal, *derivatives))
            if count is None:
                negative = np.nan
                break
            negative += count
            if len(matrix.coupled):
                self._border.add(3 * index + 2, blocks.schur_term(blocks.solver, *derivatives))
        negative = self._nlp.comm.sum(negative)
        if np.isnan(negative) or (count := self._border.factor(self._border_of(*self._diagonals))) is None:
            return None
        return int(negative) + count

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats]:
        given = self._border_of(rx, ry)
        eliminated = np.zeros(len(given))
        for blocks, derivatives in self._derivatives():
            if blocks.solver is not None and len(blocks.matrix.coupled):
                own = blocks.solver.solve(blocks.own(rx, ry)[None])[0]
                local = np.zeros((blocks.matrix.n_border, blocks.batch.lanes))
                for part, values in zip(blocks.matrix.parts, derivatives, strict=True):
                    part.to_border.add(values, own, local)
                add_lanes(eliminated, blocks.border, local)
        border = self._border.solve(given - self._nlp.comm.add_up(eliminated))
        dx, dy = self._with_border(border)
        for blocks, derivatives in self._derivatives():
            if blocks.solver is not None:
                own, local = blocks.own(rx, ry), blocks.batch.stack(-border[blocks.border])
                for part, values in zip(blocks.matrix.parts, derivatives, strict=True):
                    part.to_border.transposed.add(values, local, own)
                blocks.store(dx, dy, blocks.solver.solve(own[None])[0])
        return dx, dy

    def multiply(self, dx: Floats, dy: Floats) -> tuple[Floats, Floats]:
        border = self._border_of(dx, dy)
        sums = np.zeros(len(border))
        x, y = self._with_border(sums)
        for blocks, derivatives in self._derivatives():
            local = blocks.batch.stack(blocks.own(dx, dy), border[blocks.border])
            product = np.zeros(local.shape)
            for part, values in zip(blocks.matrix.parts, derivatives, strict=True):
                part.product.add(values, local, product)
            blocks.store(x, y, product[: blocks.matrix.n_own])
            add_lanes(sums, blocks.border, product[blocks.matrix.n_own :])
        n = self._nlp.n_border_variables
        x[:n], y[: len(sums) - n] = np.split(self._nlp.comm.add_up(sums), [n])
        x += self._diagonals[0] * dx
        y += self._diagonals[1] * dy
        return x, y

    def pivot_more_carefully(self) -> bool:
        changed = isinstance(self._border.solver, Mumps) and self._border.solver.pivot_more_carefully()
        for blocks in self._blocks:
            if isinstance(blocks.solver, ThresholdPivots):
                changed |= blocks.solver.mumps.pivot_more_carefully()
            elif blocks.solver is not None:
                blocks.use_threshold_pivots()
                changed = True
        return self._nlp.comm.any(changed)
