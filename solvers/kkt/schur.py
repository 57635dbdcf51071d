"""The explicit Schur complement of the arrowhead matrix.

┌ K_1           B_1 ┐
│      K_2      B_2 │      Z = C − Σ B_sᵀ K_s⁻¹ B_s
│           ⋱    ⋮  │
└ B_1ᵀ B_2ᵀ  ⋯   C  ┘      The inertia is the sum of those of Z and each K_s.
"""

from collections.abc import Iterator

import numpy as np

from ..arrays import Floats
from ..blocks import Batch, BlockModel, add_lanes
from ..linear.mumps import Mumps
from ..nlp import BlockNLP, Point
from .batch_system import BatchSystem, Derivatives
from .block_matrix import BlockMatrix, Plan
from .border import BorderMatrix


class SchurSystem:
    def __init__(self, nlp: BlockNLP) -> None:
        self._nlp = nlp
        matrices = {model: BlockMatrix(model) for model in {batch.model for batch in nlp.batches}}
        self._blocks = [
            BatchSystem(batch, matrices[batch.model], nlp.n_border_variables, batch in nlp.transient)
            for batch in nlp.batches
        ]
        size = nlp.n_border_variables + nlp.n_border_constraints
        parts = [entries for blocks in self._blocks for entries in blocks.border_entries()]
        self._border = BorderMatrix(nlp.comm, size, parts)
        self._planned = False
        self._hessians: dict[Batch, Floats] = {}

    def load(self, point: Point, multipliers: Floats, objective_factor: float) -> None:
        self._point, self._multipliers, self._objective_factor = point, multipliers, objective_factor
        self._hessians = {}
        if not self._planned:
            self._choose_pivots()
            self._planned = True

    def _choose_pivots(self) -> None:
        nlp = self._nlp
        equalities = nlp.row_lower == nlp.row_upper
        bounded = np.isfinite(nlp.lower) | np.isfinite(nlp.upper)
        plans: dict[BlockModel, Plan] = {}
        for blocks, (batch, jacobian) in zip(self._blocks, self._point.jacobians(), strict=True):
            if blocks.matrix.n_own:
                if batch.model not in plans:
                    plans[batch.model] = blocks.matrix.plan(
                        jacobian,
                        batch.own_constraints(equalities),
                        batch.own_variables(bounded),
                    )
                blocks.use(plans[batch.model])

    def _derivatives(self) -> Iterator[tuple[BatchSystem, Derivatives]]:
        for blocks, (batch, jacobian) in zip(self._blocks, self._point.jacobians(), strict=True):
            if (hessian := self._hessians.get(batch)) is None:
                inputs, multipliers = batch.inputs(self._point.x), batch.rows(self._multipliers)
                hessian = batch.model.hessian(inputs, multipliers, self._objective_factor)
                if not blocks.transient:
                    self._hessians[batch] = hessian
            yield blocks, (hessian, jacobian)

    def _border_of(self, x: Floats, y: Floats) -> Floats:
        return np.concatenate([x[: self._nlp.n_border_variables], y[: self._nlp.n_border_constraints]])

    def _with_border(self, border: Floats) -> tuple[Floats, Floats]:
        """Full vectors with this border, whose blocks are still to be stored."""
        nlp = self._nlp
        x, y = np.empty(len(nlp.lower)), np.empty(len(nlp.row_lower))
        x[: nlp.n_border_variables], y[: nlp.n_border_constraints] = np.split(
            border, [nlp.n_border_variables]
        )
        return x, y

    def factor(self, p: Floats, d: Floats) -> int | None:
        self._diagonals = p, -d
        self._border.clear()
        negative = 0.0
        for index, (blocks, derivatives) in enumerate(self._derivatives()):
            matrix = blocks.matrix
            for offset, (part, values) in enumerate(zip(matrix.parts, derivatives, strict=True)):
                self._border.add(3 * index + offset, values[part.corner])
            if matrix.n_own:
                if (found := blocks.eliminate(self._diagonals, derivatives)) is None:
                    negative = np.nan
                    break
                negative += found[0]
                self._border.add(3 * index + 2, found[1])
        negative = self._nlp.comm.sum(negative)
        if np.isnan(negative) or (count := self._border.factor(self._border_of(*self._diagonals))) is None:
            return None
        return int(negative) + count

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats]:
        given = self._border_of(rx, ry)
        eliminated = np.zeros(len(given))
        for blocks, derivatives in self._derivatives():
            if len(blocks.matrix.coupled):
                own = blocks.solve(blocks.own(rx, ry), derivatives)
                local = np.zeros((blocks.matrix.n_border, blocks.batch.lanes))
                for part, values in zip(blocks.matrix.parts, derivatives, strict=True):
                    part.to_border.add(values, own, local)
                add_lanes(eliminated, blocks.border, local)
        border = self._border.solve(given - self._nlp.comm.add_up(eliminated))
        dx, dy = self._with_border(border)
        for blocks, derivatives in self._derivatives():
            if blocks.matrix.n_own:
                own, moved = blocks.own(rx, ry), blocks.batch.stack(-border[blocks.border])
                for part, values in zip(blocks.matrix.parts, derivatives, strict=True):
                    part.to_border.transposed.add(values, moved, own)
                blocks.store(dx, dy, blocks.solve(own, derivatives))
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
            changed |= blocks.matrix.n_own > 0 and blocks.pivot_more_carefully()
        return self._nlp.comm.any(changed)
