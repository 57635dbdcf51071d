"""The blocks of the arrowhead matrix, and what can be done with them apart from its Schur matrix Z.

┌ K_1           B_1 ┐
│      K_2      B_2 │      Z = C − Σ B_sᵀ K_s⁻¹ B_s
│           ⋱    ⋮  │
└ B_1ᵀ B_2ᵀ  ⋯   C  ┘      The inertia is the sum of those of Z and each K_s.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ..arrays import Floats
from ..blocks import Batch, BlockModel, add_lanes
from ..linear.panels import Panels
from ..nlp import BlockNLP, Point
from .batch_system import BatchSystem, Derivatives
from .block_matrix import BlockMatrix, Plan
from .block_solvers import ThresholdPivots


class Arrowhead:
    """This rank's blocks, with the products and solves that any method for Z needs."""

    def __init__(self, nlp: BlockNLP) -> None:
        self.nlp = nlp
        matrices = {model: BlockMatrix(model) for model in {batch.model for batch in nlp.batches}}
        self.batches = [
            BatchSystem(batch, matrices[batch.model], nlp.n_border_variables) for batch in nlp.batches
        ]
        #: Of the border: its variables, then its rows.
        self.size = nlp.n_border_variables + nlp.n_border_constraints
        #: The batches whose derivatives are not kept.
        self.transient = nlp.transient
        #: The variables' and the rows' parts of the diagonal.
        self.diagonals: tuple[Floats, Floats]
        self._derivatives: dict[Batch, Derivatives] = {}
        self._panels: list[Panels] = []

    def load(self, point: Point, multipliers: Floats, objective_factor: float) -> None:
        self._point, self._multipliers, self._objective_factor = point, multipliers, objective_factor
        self._derivatives = {}
        for panels in self._panels:
            panels.settle()

    def choose_pivots(self) -> None:
        """From the values that are loaded."""
        nlp = self.nlp
        equalities = nlp.row_lower == nlp.row_upper
        bounded = np.isfinite(nlp.lower) | np.isfinite(nlp.upper)
        plans: dict[BlockModel, Plan] = {}
        for blocks in self.batches:
            if blocks.matrix.n_own:
                batch = blocks.batch
                if batch.model not in plans:
                    plans[batch.model] = blocks.matrix.plan(
                        self._point.jacobian(batch),
                        batch.own_constraints(equalities),
                        batch.own_variables(bounded),
                    )
                blocks.use(plans[batch.model])
        self._panels = [plan.fixed[1] for plan in plans.values() if plan.fixed]

    def derivatives(self, blocks: BatchSystem) -> Derivatives:
        batch = blocks.batch
        if (found := self._derivatives.get(batch)) is None:
            with self.nlp.stopwatch("derivatives"):
                inputs, multipliers = batch.inputs(self._point.x), batch.rows(self._multipliers)
                hessian = batch.model.hessian(inputs, multipliers, self._objective_factor)
            found = hessian, self._point.jacobian(batch)
            if batch not in self.transient:
                self._derivatives[batch] = found
        return found

    def __iter__(self) -> Iterator[tuple[BatchSystem, Derivatives]]:
        return ((blocks, self.derivatives(blocks)) for blocks in self.batches)

    def each[R](self, function: Callable[[BatchSystem, Derivatives], R]) -> Iterator[R]:
        """Its result for each batch in turn, from threads if that pays. It must not be collective."""
        return self.nlp.each(lambda blocks: function(blocks, self.derivatives(blocks)), self.batches)

    def border_sum(self, function: Callable[[BatchSystem, Derivatives], Floats | None]) -> Floats:
        """The sum over all ranks of what each batch gives for its places in the border."""
        total = np.zeros(self.size)
        for blocks, local in zip(self.batches, self.each(function), strict=True):
            if local is not None:
                add_lanes(total, blocks.border, local)
        return self.nlp.comm.add_up(total)

    def border_of(self, x: Floats, y: Floats) -> Floats:
        return np.concatenate([x[: self.nlp.n_border_variables], y[: self.nlp.n_border_constraints]])

    def _with_border(self, border: Floats) -> tuple[Floats, Floats]:
        """Full vectors with this border, whose blocks are still to be stored."""
        n = self.nlp.n_border_variables
        x, y = np.empty(len(self.nlp.lower)), np.empty(len(self.nlp.row_lower))
        x[:n], y[: self.size - n] = border[:n], border[n:]
        return x, y

    def condense(self, rx: Floats, ry: Floats) -> Floats:
        """The right side for Z."""

        def eliminated(blocks: BatchSystem, derivatives: Derivatives) -> Floats | None:
            if not len(blocks.matrix.coupled):
                return None
            return blocks.to_border(blocks.solve(blocks.own(rx, ry), derivatives), derivatives)

        return self.border_of(rx, ry) - self.border_sum(eliminated)

    def expand(self, rx: Floats, ry: Floats, border: Floats) -> tuple[Floats, Floats]:
        """The whole solution, from its border."""
        dx, dy = self._with_border(border)

        def store(blocks: BatchSystem, derivatives: Derivatives) -> None:
            if blocks.matrix.n_own:
                own = blocks.from_border(-border[blocks.border], derivatives, blocks.own(rx, ry))
                blocks.store(dx, dy, blocks.solve(own, derivatives))

        list(self.each(store))
        return dx, dy

    def residual(self, rx: Floats, ry: Floats, dx: Floats, dy: Floats) -> tuple[Floats, Floats]:
        border = self.border_of(dx, dy)
        x, y = self._with_border(border)

        def store(blocks: BatchSystem, derivatives: Derivatives) -> Floats:
            """Store the blocks' own residuals, and return their part of the border's product."""
            n = blocks.matrix.n_own
            local = blocks.batch.stack(
                blocks.batch.own_variables(dx), blocks.batch.own_constraints(dy), border[blocks.border]
            )
            product = np.zeros(local.shape)
            np.multiply(blocks.own(*self.diagonals), local[:n], out=product[:n])
            for part, values in zip(blocks.matrix.parts, derivatives, strict=True):
                part.product.add(values, local, product)
            blocks.store(x, y, blocks.own(rx, ry) - product[:n])
            return product[n:]

        left = self.border_of(rx, ry) - self.border_sum(store) - self.border_of(*self.diagonals) * border
        n = self.nlp.n_border_variables
        x[:n], y[: self.size - n] = left[:n], left[n:]
        return x, y

    def shrink_shifts(self) -> bool:
        changed = [blocks.shrink_shifts() for blocks in self.batches if blocks.matrix.n_own]
        return self.nlp.comm.any(any(changed))

    def leave_fixed_pivots(self) -> bool:
        """Hand all the blocks to MUMPS. False if it has them already."""
        changed = [blocks.leave_fixed_pivots() for blocks in self.batches if blocks.matrix.n_own]
        return self.nlp.comm.any(any(changed))

    def return_to_fixed_pivots(self) -> bool:
        """False if no blocks have any to return to."""
        changed = [blocks.return_to_fixed_pivots() for blocks in self.batches if blocks.matrix.n_own]
        return self.nlp.comm.any(any(changed))

    def raise_pivot_thresholds(self) -> bool:
        solvers = [blocks.solver for blocks in self.batches if blocks.matrix.n_own]
        changed = [solver.pivot_more_carefully() for solver in solvers if isinstance(solver, ThresholdPivots)]
        return self.nlp.comm.any(any(changed))
