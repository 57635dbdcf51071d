"""Solves with the Schur matrix by conjugate gradients, without forming it.

    Z = ┌ A   Jᵀ ┐      P = ┌ G   Jᵀ ┐
        └ J   −E ┘          └ J   −E ┘

The rows of the border's constraints are formed, and the preconditioner P has them exactly. So every
iterate meets the linearised constraints, and the search directions lie where Z is positive definite if
the inertia is right. A direction of negative curvature shows that it is not.
"""

from typing import Protocol

import numpy as np
import scipy

from ..arrays import Floats, Ints, largest
from . import costs
from .arrowhead import Arrowhead
from .batch_system import BatchSystem, Derivatives
from .border import BorderMatrix
from .interface import NegativeCurvature

# After every so many iterations, the preconditioner is asked to improve.
_PATIENCE = 30
# All the directions are kept in memory, so the method gives up after so many.
_MOST_ITERATIONS = 1000
# Rounding keeps the residual from falling below this share of its first value.
_SMALLEST_GAIN = 1e-9
# A curvature below this share of its terms has no sign that can be trusted.
_ROUNDING = 1e-12


class GiveUp(Exception):
    """The explicit method must take over."""


class Preconditioner(Protocol):
    """An approximation P of Z that is cheap to factor."""

    #: Of the last `factor`: its estimated cost and a solve's, and the share of the blocks left out.
    factor_seconds: float
    solve_seconds: float
    compression: float | None

    def factor(self, rows: scipy.sparse.coo_array) -> int | None:
        """Given the lower triangle of Z without A, but with the barrier's diagonal, return P's inertia."""

    def solve(self, rhs: Floats) -> Floats: ...

    def learn(self, directions: Floats, products: Floats) -> None:
        """See a finished run: its directions, and their products with A less that diagonal."""

    def improve(self, seconds: float) -> bool:
        """Become a closer approximation at the next `factor`, if iterations of this cost warrant it."""


def product_seconds(arrowhead: Arrowhead) -> float:
    """An estimate for one product with Z."""
    coupled = [blocks for blocks in arrowhead.batches if len(blocks.matrix.coupled)]
    seconds = sum(
        costs.BATCH_CALL
        + blocks.batch.lanes
        * (
            blocks.solver.seconds()[0]
            + 4 * len(blocks.matrix.coupling.rows) * costs.sweep_step(blocks.batch.lanes)
        )
        for blocks in coupled
    )
    return arrowhead.nlp.comm.max(seconds) + costs.BATCH_CALL + arrowhead.size * costs.MUMPS_SOLVE_ROW


class ImplicitSchur:
    """Each product with Z is one solve with every block."""

    def __init__(self, arrowhead: Arrowhead, preconditioner: Preconditioner, budget: float) -> None:
        """The method gives up once its factorisations cost more than `budget` seconds each."""
        self._arrowhead, self.preconditioner = arrowhead, preconditioner
        nlp = arrowhead.nlp
        self._n = nlp.n_border_variables
        arrowhead.transient = set()
        self._corner = BorderMatrix(
            nlp.comm, arrowhead.size, [blocks.corner_entries() for blocks in arrowhead.batches], sparse=True
        )
        #: The batches that add to constraints of the border, with those columns of their B.
        self._linked = [
            (blocks, columns)
            for blocks in arrowhead.batches
            if len(
                columns := blocks.matrix.coupled[blocks.matrix.coupled >= len(blocks.batch.border_variables)]
            )
        ]
        parts = [_column_entries(blocks, column) for blocks, columns in self._linked for column in columns]
        self._linked_rows = BorderMatrix(nlp.comm, arrowhead.size, parts, sparse=True)
        self._any_linked = nlp.comm.any(bool(self._linked))
        self._n_own_rows = nlp.comm.sum(len(nlp.row_lower) - nlp.n_border_constraints)
        self._product_seconds = product_seconds(arrowhead)
        self._budget = self._credit = budget
        self.iterations = self._failures = 0
        self._room = np.empty((2, 0, arrowhead.size))
        #: The conjugate directions so far for this matrix, scaled to unit curvature, and their products.
        self._directions, self._products = self._room

    def factor(self) -> int | None:
        arrowhead, nlp = self._arrowhead, self._arrowhead.nlp
        self._finish_run()
        with nlp.stopwatch("blocks"):
            counts = arrowhead.each(
                lambda blocks, derivatives: (
                    blocks.factor(arrowhead.diagonals, derivatives) if blocks.matrix.n_own else 0
                )
            )
            negative = nlp.comm.sum(sum(np.nan if count is None else count for count in counts))
            if np.isnan(negative):
                return None
            if negative != self._n_own_rows:
                if self._any_linked and negative > self._n_own_rows:
                    # A block that is not convex alone may be so under the border's constraints.
                    raise GiveUp
                return int(negative) + nlp.n_border_constraints
            self._assemble()
        self._credit = min(self._credit + self._budget, 3 * self._budget)
        count = self._factor_preconditioner()
        # Dependent constraints make P fail once, until they are regularised.
        self._failures = (self._failures + 1) * (count != nlp.n_border_constraints)
        if self._failures > 1:
            raise GiveUp
        return None if count is None else int(negative) + count

    def _assemble(self) -> None:
        arrowhead = self._arrowhead
        self._corner.clear()
        for part, (blocks, derivatives) in enumerate(arrowhead):
            self._corner.add(part, blocks.matrix.corner_values(*derivatives))
        self._linked_rows.clear()
        columns = ((blocks, column) for blocks, columns in self._linked for column in columns)
        for part, (blocks, column) in enumerate(columns):
            unit = np.eye(blocks.matrix.n_border, 1, -column)
            self._linked_rows.add(
                part, blocks.schur_product(unit, arrowhead.derivatives(blocks))[: column + 1]
            )

        def summed(matrix: BorderMatrix) -> scipy.sparse.coo_array:
            assert matrix.pattern is not None
            return scipy.sparse.coo_array(
                (matrix.total(arrowhead.nlp.comm).copy(), matrix.pattern), (arrowhead.size, arrowhead.size)
            )

        corner, linked = summed(self._corner), summed(self._linked_rows)
        diagonal, everywhere = arrowhead.border_of(*arrowhead.diagonals), np.arange(arrowhead.size)
        in_rows = corner.row >= self._n
        # Joined by hand, since a sum would drop zeros and so change the pattern.
        self._rows = scipy.sparse.coo_array(
            (
                np.concatenate([diagonal, corner.data[in_rows], linked.data]),
                (
                    np.concatenate([everywhere, corner.row[in_rows], linked.row]),
                    np.concatenate([everywhere, corner.col[in_rows], linked.col]),
                ),
            ),
            corner.shape,
        )
        self._formed = _symmetric(corner) + scipy.sparse.diags_array(diagonal)

    def _factor_preconditioner(self) -> int | None:
        with self._arrowhead.nlp.stopwatch("preconditioner"):
            count = self.preconditioner.factor(self._rows)
        self._credit -= self.preconditioner.factor_seconds
        return count

    @property
    def _iteration_seconds(self) -> float:
        return self._product_seconds + self.preconditioner.solve_seconds

    def _precondition(self, rhs: Floats) -> Floats:
        with self._arrowhead.nlp.stopwatch("preconditioner"):
            return self.preconditioner.solve(rhs)

    def _finish_run(self) -> None:
        if len(self._directions):
            of_a = self._products - (_symmetric(self._rows) @ self._directions.T).T
            self.preconditioner.learn(self._directions[:, : self._n], of_a[:, : self._n])
        self._directions, self._products = self._room[:, :0]

    def _keep(self, direction: Floats, product: Floats) -> None:
        if (count := len(self._directions)) == self._room.shape[1]:
            self._room = np.pad(self._room, ((0, 0), (0, count + 16), (0, 0)))
        self._room[:, count] = direction, product
        self._directions, self._products = self._room[:, : count + 1]

    def _times(self, vector: Floats) -> Floats:
        """Z times a vector, without the constraints' rows: those are met already."""

        def of_blocks(blocks: BatchSystem, derivatives: Derivatives) -> Floats | None:
            is_coupled = len(blocks.matrix.coupled)
            return blocks.schur_product(vector[blocks.border], derivatives) if is_coupled else None

        product: Floats = self._arrowhead.border_sum(of_blocks) + self._formed @ vector
        product[self._n :] = 0.0
        self.iterations += 1
        self._credit -= self._iteration_seconds + self._directions.size * costs.CONJUGATED_ENTRY
        return product

    def solve(self, rhs: Floats, tolerance: float) -> Floats:
        """Each direction is conjugate to all earlier ones for this matrix, which later solves reuse."""
        solution: Floats = np.zeros(len(rhs))
        residual = np.append(rhs[: self._n], np.zeros(len(rhs) - self._n))
        if rhs[self._n :].any():
            solution = self._precondition(rhs - residual)
            residual -= self._times(solution)
        tolerance = max(tolerance, _SMALLEST_GAIN * largest(residual))
        lengths = self._directions @ residual
        solution, residual = solution + lengths @ self._directions, residual - lengths @ self._products
        while largest(residual) > tolerance:
            count = len(self._directions)
            if count >= min(_MOST_ITERATIONS, self._n + 20) or self._credit < 0:
                raise GiveUp
            improved = (
                count
                and count % _PATIENCE == 0
                and self.preconditioner.improve(count * self._iteration_seconds)
            )
            if improved and self._factor_preconditioner() != len(rhs) - self._n:
                raise GiveUp
            direction = self._precondition(residual)
            product = self._times(direction)
            # No line search can size a step in the multipliers alone, so the whole step is tried too.
            whole = solution + direction
            # Where the direction is nearly all multipliers, rounding in the rest decides the sign.
            noise = _ROUNDING * (
                np.abs(direction) @ np.abs(product) + largest(direction[self._n :]) * largest(product)
            )
            if largest(residual - product) <= tolerance and direction @ product >= -noise:
                return whole
            for _ in range(2):
                shares = self._products @ direction
                direction, product = direction - shares @ self._directions, product - shares @ self._products
            curvature = direction @ product
            if curvature < -noise:
                raise NegativeCurvature
            if not curvature > noise:
                return whole
            direction, product = direction / np.sqrt(curvature), product / np.sqrt(curvature)
            self._keep(direction, product)
            length = direction @ residual
            solution, residual = solution + length * direction, residual - length * product
        return solution


def _column_entries(blocks: BatchSystem, column: int) -> tuple[Ints, Ints]:
    rows = blocks.border[: column + 1]
    return rows, np.broadcast_to(blocks.border[column], rows.shape)


def _symmetric(triangle: scipy.sparse.coo_array) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array(triangle + triangle.T - scipy.sparse.diags_array(triangle.diagonal()))
