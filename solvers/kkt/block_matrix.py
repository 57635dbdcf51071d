"""Where a block's derivatives go in the arrowhead matrix.

A block's part of the matrix is symmetric, and is numbered in this order:

    own variables     ┌ K   B ┐
    own constraints   │       │
    border variables  │       │
    border rows       └ Bᵀ  C ┘
"""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..blocks import BlockModel, Sparsity
from ..linear.ldl import PERTURBATION, EliminationPlan
from ..linear.ordering import TooMuchFill
from ..linear.panels import Panels
from ..linear.pivots import pair_constraints
from ..linear.sweep import Sweep, symmetric_product
from . import costs

if TYPE_CHECKING:
    from ..linear import markowitz

#: A factor on shifts that refinement has failed to remove.
SHIFT_SHRINKAGE = 1e-4
# Markowitz's pivots are tried for several blocks that each take this many multiplications to factor,
_COSTLY_BLOCK = 10_000
# and are taken if they cut that to this share.
_CLEAR_GAIN = 0.8
# Their search may take this many steps for each multiplication that the other pivots take.
_SEARCH_STEPS = 5


class Plan(NamedTuple):
    """How all the blocks of one model are to be factored."""

    #: None where MUMPS should choose the pivots.
    fixed: tuple[EliminationPlan, Panels] | None
    #: Taken off the diagonal, and put right by iterative refinement. With the border held still, a block's
    #: equalities can be dependent though the graph's are not, unless each has a constant slope of its own.
    shifts: Floats


class Entries:
    """The Hessian's or the Jacobian's entries, sorted into K, B and C."""

    def __init__(self, first: Ints, second: Ints, n_own: int) -> None:
        self.rows, self.columns = np.maximum(first, second), np.minimum(first, second)
        self.inner = np.flatnonzero(self.rows < n_own)
        self.coupling = np.flatnonzero((self.rows >= n_own) & (self.columns < n_own))
        self.corner = np.flatnonzero(self.columns >= n_own)
        #: Multiplies by Bᵀ.
        self.to_border = Sweep(self.rows[self.coupling] - n_own, self.coupling, self.columns[self.coupling])

    @cached_property
    def product(self) -> Sweep:
        return symmetric_product(self.rows, self.columns)


class BlockMatrix:
    """The patterns of K, B and C for one block model, and the choice of pivots for K."""

    def __init__(self, model: BlockModel) -> None:
        self.model = model
        n, m = model.n_variables, model.n_constraints
        self.n_own = n + m
        self.n_border = model.n_columns + model.n_rows - self.n_own
        of_column = np.append(np.arange(n), m + np.arange(n, model.n_columns))
        of_row = np.append(n + np.arange(m), model.n_columns + np.arange(m, model.n_rows))
        hessian, jacobian = model.hessian_sparsity(), model.jacobian_sparsity
        self.parts = (
            Entries(of_column[hessian.rows], of_column[hessian.columns], self.n_own),
            Entries(of_row[jacobian.rows], of_column[jacobian.columns], self.n_own),
        )
        border = np.concatenate([part.rows[part.coupling] for part in self.parts]) - self.n_own
        #: The border indices for which B has a column.
        self.coupled, columns = np.unique(border, return_inverse=True)
        #: The pattern of those columns, and of C.
        self.coupling = Sparsity(
            np.concatenate([part.columns[part.coupling] for part in self.parts]), columns
        )
        self.corner = Sparsity(
            np.concatenate([part.rows[part.corner] for part in self.parts]) - self.n_own,
            np.concatenate([part.columns[part.corner] for part in self.parts]) - self.n_own,
        )

        curvature, slopes = self.parts
        # The Hessian's diagonal entries merge into the full diagonal, which comes first.
        on_diagonal = (curvature.rows == curvature.columns)[curvature.inner]
        self._diagonal, self._off_diagonal = curvature.inner[on_diagonal], curvature.inner[~on_diagonal]
        diagonal = np.arange(self.n_own)
        self.sparsity = Sparsity(
            np.concatenate([diagonal, curvature.rows[self._off_diagonal], slopes.rows[slopes.inner]]),
            np.concatenate([diagonal, curvature.columns[self._off_diagonal], slopes.columns[slopes.inner]]),
        )

    def inner_values(self, diagonal: Floats, hessian: Floats, jacobian: Floats) -> Floats:
        """The values of K at `sparsity`."""
        values = np.concatenate([diagonal, hessian[self._off_diagonal], jacobian[self.parts[1].inner]])
        values[self.parts[0].rows[self._diagonal]] += hessian[self._diagonal]
        return values

    def inner_places(self) -> Ints:
        """The place in `sparsity` of each of the Hessian's entries in K, and then of the Jacobian's."""
        curvature, n_before = self.parts[0], self.n_own + len(self._off_diagonal)
        places = curvature.rows.copy()
        places[self._off_diagonal] = np.arange(self.n_own, n_before)
        return np.append(places[curvature.inner], np.arange(n_before, len(self.sparsity.rows)))

    def coupling_values(self, hessian: Floats, jacobian: Floats) -> Floats:
        return np.concatenate([hessian[self.parts[0].coupling], jacobian[self.parts[1].coupling]])

    def corner_values(self, hessian: Floats, jacobian: Floats) -> Floats:
        return np.concatenate([hessian[self.parts[0].corner], jacobian[self.parts[1].corner]])

    @cached_property
    def corner_product(self) -> Sweep:
        """Multiplies by the Hessian's part of C."""
        part = self.parts[0]
        return symmetric_product(
            part.rows[part.corner] - self.n_own, part.columns[part.corner] - self.n_own, part.corner
        )

    def plan(self, jacobian: Floats, equalities: Bools, bounded: Bools) -> Plan:
        """A plan that suits these values. All three arguments have a column for each lane."""
        pivots, shifts = self.pivots(jacobian, equalities, bounded)
        if pivots is None:
            return Plan(None, shifts)
        return Plan((pivots, Panels(pivots, *self.coupling, len(self.coupled))), shifts)

    def pivots(
        self, jacobian: Floats, equalities: Bools, bounded: Bools
    ) -> tuple[EliminationPlan | None, Floats]:
        """The part of that plan which concerns K alone, and its shifts."""
        equalities, bounded = np.asarray(equalities.any(axis=1)), np.asarray(bounded.any(axis=1))
        n, slopes = self.model.n_variables, self.parts[1]
        rows, columns = slopes.rows[slopes.inner] - n, slopes.columns[slopes.inner]
        constant = self.model.constant_entries[slopes.inner]
        sizes = np.abs(jacobian[slopes.inner]).min(axis=1) + 1e-30
        row_sizes = np.zeros(len(equalities))
        np.maximum.at(row_sizes, rows, sizes)
        all_shifts = np.zeros((self.n_own, 1))
        all_shifts[n:, 0] = PERTURBATION * equalities * np.where(row_sizes > 1e-15, row_sizes, 1.0) ** 2

        # A good partner has a large, constant slope, and no bound that could come to hold it still.
        drawbacks = np.log(row_sizes[rows] / sizes) + 2 * ~constant + bounded[columns]
        useful = equalities[rows] | ~bounded[columns]
        partners = pair_constraints(rows[useful], columns[useful], drawbacks[useful], equalities, n)
        shifts = all_shifts.copy()
        shifts[n + rows[(columns == partners[rows]) & (constant | (len(self.coupled) == 0))]] = 0.0
        leaders = np.arange(self.n_own)
        leaders[n:][partners >= 0] = partners[partners >= 0]
        lanes = jacobian.shape[1]
        products = 2 * self.n_own * costs.MUMPS_FACTOR_ROW / (costs.sweep_step(lanes) - costs.MUMPS_PRODUCT)
        try:
            plan = EliminationPlan(*self.sparsity, leaders, n, products)
            products = plan.products
        except TooMuchFill:
            plan, shifts = None, shifts * (len(self.coupled) > 0)
        if lanes > 1 and products > _COSTLY_BLOCK:
            with suppress(TooMuchFill):
                found = self._markowitz_pivots(jacobian, equalities, bounded, _SEARCH_STEPS * products)
                other = EliminationPlan(*self.sparsity, found.leaders, n, order=found.order)
                if other.products < _CLEAR_GAIN * products:
                    return other, all_shifts * found.dependent[:, None]
        return plan, shifts

    def _markowitz_pivots(
        self, jacobian: Floats, equalities: Bools, bounded: Bools, most_steps: float
    ) -> markowitz.Pivots:
        from ..linear import markowitz  # It imports Numba.

        n, n_curved, inner = self.model.n_variables, len(self._off_diagonal), self.parts[1].inner
        rows, columns = (indices[self.n_own :] for indices in self.sparsity)
        # A slack has a bound, is in at most one equality, and shares no second derivative.
        is_slack = bounded & (np.bincount(columns[n_curved:], equalities[rows[n_curved:] - n], n) <= 1)
        is_slack[rows[:n_curved]] = is_slack[columns[:n_curved]] = False
        kinds = np.append(
            np.where(is_slack, markowitz.SLACK, markowitz.VARIABLE),
            np.where(equalities, markowitz.EQUALITY, markowitz.INEQUALITY),
        )
        slopes = jacobian[inner]
        varies = ~self.model.constant_entries[inner] | (np.ptp(slopes, axis=1) > np.abs(slopes).min(axis=1))
        of_entries = np.pad(slopes[:, 0], (n_curved, 0)), np.pad(varies, (n_curved, 0))
        return markowitz.markowitz_pivots(kinds, rows, columns, *of_entries, most_steps)
