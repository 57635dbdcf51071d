"""Judges a point by the KKT conditions, with each error relative to the terms that it is made of.

For multipliers y, a variable's reduced gradient is z = ∇f + Jᵀy. The variable is in order if z cancels to
the tolerance, if it is at the bound that z pushes it to, or if the objective could gain nothing of note by
moving it. A row is in order likewise, with −y in the place of z. These are componentwise backward errors
(Oettli and Prager, 1964), so no change of units alters them. The model's own units only ever make the check
stricter.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Floats, unequal_steps
from ..comm import Communicator
from ..nlp import excess
from .evaluation import Evaluation
from .sizes import variable_sizes

#: The relative error that an optimal point may have. It is a hundred times the solvers' default `tol`.
TOLERANCE = 1e-6
# An acceptable point may have errors of these multiples of the tolerance.
_ACCEPTABLE_INFEASIBILITY = 2.5
_ACCEPTABLE = 100.0
# The duality gap sums many errors, and so may be this multiple of the tolerance.
_GAP = 3.0
# A row is also met in the model's own units: to this multiple of the tolerance, and to what IPOPT requires.
_ABSOLUTE = 4.0
_LARGEST_VIOLATION = 1e-4
#: A violation below this share of a row's terms is put down to rounding.
ROUNDING = 1e-12
# Curvature is measured over the first of these shares of each variable's size at which it is defined.
_SECANT_STEPS = (1e-2, 1e-5)
# Where all the objective's terms vanish, errors are measured against this share of its typical term.
_VANISHED = 1e-4
# Where even those fade, as exp(−x) does, errors are measured against this share of the term at the start.
_FADED = 1e-12
# A bound counts in the duality gap if the point is within this share of the variable's reach from it.
_NEAR = 0.1
# An objective that is far smaller than its terms is judged against this share of them.
_CANCELLED = 1e-3


class Errors(NamedTuple):
    """Multiples of the tolerance, with one entry for each program. NaN counts as too large."""

    infeasibility: Floats
    #: In stationarity and complementarity, for the worst variable or row.
    optimality: Floats
    #: The total duality gap, which many small errors may add up to.
    gap: Floats

    @property
    def worst(self) -> Floats:
        worst: Floats = np.nan_to_num(np.max(self, axis=0), nan=np.inf, posinf=np.inf)
        return worst

    def are_acceptable(self) -> Bools:
        return (self.infeasibility <= _ACCEPTABLE_INFEASIBILITY) & (self.worst <= _ACCEPTABLE)

    def describe(self, program: int = 0) -> str:
        """Why a point fails the check, as a clause for a message."""
        faults = "it violates a constraint", "it could still be improved", "its duality gap is open"
        errors = np.nan_to_num(np.array(self)[:, program], nan=np.inf, posinf=np.inf)
        worst = 0 if errors[0] > _ACCEPTABLE_INFEASIBILITY else int(errors.argmax())
        return f"its answer failed the check: {faults[worst]}, by {errors[worst]:.2g} times the tolerance"


def tolerance_for(tol: float) -> float:
    """The check's tolerance for a solver with this `tol`. Only a looser one than the default changes it."""
    return max(TOLERANCE, 100 * tol)


class Judgement:
    """The errors of a point, and the sizes that they were measured by. It is collective.

    Args:
        point: The model as the user gave it, at the very values that are to be returned.
        y: The multipliers of the Lagrangian f + yᵀc, or None to judge feasibility alone.
        units: The variables' typical sizes. They stand in only for values that are smaller, such as zero.
        tolerance: The relative error that is allowed.
        first_cost: The size of a typical term of the objective where the solver started, if it is known.
        rounding: The share of a row's terms that rounding explains. It is larger for data in float32.
        doubts_units: Whether to test if the values that are far below their units are zeros indeed.
    """

    def __init__(
        self,
        point: Evaluation,
        y: Floats | None,
        units: Floats | float = 1.0,
        tolerance: float = TOLERANCE,
        first_cost: float = 0.0,
        rounding: float = ROUNDING,
        doubts_units: bool = True,
    ) -> None:
        self.point, self._y, self._tolerance, self._rounding = point, y, tolerance, rounding
        self._least_cost = _FADED * min(first_cost, 1.0)
        nlp, x = point.nlp, point.x
        #: Which variables are far below their units, and yet not zero.
        self.is_small: Bools
        extents, self.is_small = variable_sizes(point, y, units, doubts_units)
        #: Of each variable. In a narrow box that is far from zero, only the width matters.
        self.sizes: Floats = np.minimum(
            extents, np.where(nlp.lower < nlp.upper, nlp.upper - nlp.lower, np.inf)
        )
        moved = nearby(point, self.sizes)
        #: Of each row's terms. They are also taken nearby, since x² = 0 has no slope at its solution.
        self.row_sizes = np.abs(point.constraints) + np.fmax(
            point.term_sizes(extents), _finite(moved.term_sizes(extents))
        )
        self._infeasibility = np.maximum(
            self._excesses(x, nlp.lower, nlp.upper, extents),
            self._excesses(point.constraints, nlp.row_lower, nlp.row_upper, self.row_sizes),
        ) + 0 * np.asarray(point.objective)
        if y is None:
            return
        self._z = np.where(nlp.lower < nlp.upper, point.gradient + point.jacobian_transpose(y), 0.0)
        self._costed = ((point.gradient != 0) | (np.abs(moved.gradient) > 0)) & (nlp.lower < nlp.upper)
        #: The sum of the magnitudes of each reduced gradient's terms.
        self.slopes: Floats = np.abs(point.gradient) + point.jacobian_transpose(np.abs(y), absolute=True)
        change = moved.gradient + moved.jacobian_transpose(y) - self._z
        #: How fast each reduced gradient changes as all variables move in proportion to their sizes.
        self.curvatures: Floats = _finite(np.abs(change / (moved.x - x)))

    def errors(self, curvature_share: float = 1.0) -> Errors:
        """A small `curvature_share` asks for a point that is right to more digits than the tolerance has."""
        if self._y is None:
            return Errors(self._infeasibility, *np.zeros((2, *self._infeasibility.shape)))
        point, y, z, nlp = self.point, self._y, self._z, self.point.nlp
        x, curvatures = np.abs(point.x), curvature_share * self.curvatures
        unit, total = self._objective_sizes(curvature_share)
        reach = self._reach(unit)

        slack = np.abs(np.where(z > 0, point.x - nlp.lower, nlp.upper - point.x))
        imbalance = np.abs(z) / (self.slopes + 1e-2 * curvatures * x)
        gain = np.where(imbalance > self._tolerance, np.abs(z) * np.minimum(slack, reach), 0.0)
        of_variables = np.fmin(slack / np.minimum(x, self.sizes), gain / unit) + 0 * z

        rows, row_reach = point.constraints, point.term_sizes(reach)
        signed_slack = np.where(y < 0, rows - nlp.row_lower, nlp.row_upper - rows)
        row_slack = np.abs(signed_slack)
        own_terms = point.term_sizes(x)
        row_gain = np.where(y == 0, 0.0, np.abs(y) * np.minimum(row_slack, row_reach))
        of_rows = np.fmin(row_slack / own_terms, row_gain / unit)

        # The sum is signed, since it is only then that the huge multipliers of dependent rows cancel.
        is_near, row_is_near = slack < _NEAR * reach, row_slack < _NEAR * row_reach
        gap = _sum(nlp.comm, gain * is_near) + _sum(
            nlp.comm, np.copysign(row_gain, signed_slack) * row_is_near
        )
        noise = _sum(nlp.comm, np.abs(z) * x * is_near) + _sum(nlp.comm, np.abs(y) * own_terms * row_is_near)
        gap = np.maximum(0.0, np.abs(gap) - ROUNDING * noise)
        worst = np.maximum(_largest(nlp.comm, of_variables), _largest(nlp.comm, of_rows))
        return Errors(self._infeasibility, worst / self._tolerance, gap / total / (_GAP * self._tolerance))

    def cost(self) -> Floats:
        """The size of a typical term of the objective. It is infinite if the objective is constant."""
        return self._objective_sizes(1.0)[0]

    def _objective_sizes(self, curvature_share: float) -> tuple[Floats, Floats]:
        """The size of a typical term of the objective, and of the whole. Infinite if it is constant."""
        point, comm = self.point, self.point.nlp.comm
        slopes, curvatures = np.abs(point.gradient), curvature_share * self.curvatures
        x, costed = np.minimum(np.abs(point.x), self.sizes), self._costed
        typical = np.where(costed, (slopes + curvatures * self.sizes) * self.sizes, np.inf)
        # The median is not swayed by a few huge terms, and the mean not by many variables that are zero.
        middle = median(comm, typical)
        terms = _sum(comm, np.where(costed, (slopes + curvatures * x) * x, 0.0))
        mean = np.maximum(terms, np.abs(point.objective)) / np.maximum(1.0, _sum(comm, costed))
        # Terms have not vanished if they belong to variables that are small in earnest.
        earnest = _largest(comm, np.where(costed & self.is_small, typical, 0.0))
        floor = np.minimum(_VANISHED * middle, np.where(earnest > 0, np.minimum(earnest, 1.0), 1.0))
        unit = np.minimum(middle, np.maximum(mean, floor))
        unit = np.where(
            middle < np.inf, np.maximum(unit, curvature_share * self._least_cost * (earnest == 0)), np.inf
        )
        return unit, np.maximum(unit, np.clip(np.abs(point.objective), _CANCELLED * terms, terms))

    def _reach(self, unit: Floats) -> Floats:
        """How far each variable might move: until a row or the objective feels it, or by its Newton step."""
        per_row = _finite(1 / self.row_sizes)
        felt = 1 / (
            self.point.jacobian_transpose(per_row, absolute=True) + np.abs(self.point.gradient) / unit
        )
        return np.maximum(self.sizes, _finite(np.fmin(felt, np.abs(self._z) / self.curvatures)))

    def _excesses(self, values: Floats, lower: Floats, upper: Floats, sizes: Floats) -> Floats:
        allowed = allowed_violations(sizes, self._tolerance, self._rounding)
        violations = np.abs(excess(values, lower, upper))
        ratios = np.where(violations == 0, 0.0, violations / allowed)
        return _largest(self.point.nlp.comm, ratios)


def allowed_violations(sizes: Floats, tolerance: float, rounding: float = ROUNDING) -> Floats:
    """By how much rows whose terms have these sizes may be missed."""
    absolute = min(_ABSOLUTE * tolerance, _LARGEST_VIOLATION)
    allowed: Floats = np.maximum(np.minimum(tolerance * sizes, absolute), rounding * sizes)
    return allowed


def nearby[T: Evaluation](point: T, sizes: Floats) -> T:
    """The program at a point that is a little way off in every variable, within its bounds."""
    nlp, x = point.nlp, point.x
    steps = unequal_steps(np.minimum(sizes, nlp.upper - nlp.lower))
    for share in _SECANT_STEPS:
        ahead = x + share * steps
        moved = point.moved_to(np.where((nlp.lower < ahead) & (ahead < nlp.upper), ahead, x - share * steps))
        if not nlp.comm.any(not np.isfinite(np.sum(moved.objective) + moved.constraints.sum())):
            break
    return moved


def _finite(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, 0.0)


def _sum(comm: Communicator, values: Floats) -> Floats:
    return comm.add_up(np.atleast_1d(values.sum(axis=0, dtype=float)))


def _largest(comm: Communicator, values: Floats) -> Floats:
    largest = np.atleast_1d(values.max(axis=0, initial=0.0))
    return -comm.least(np.where(np.isnan(largest), -np.inf, -largest))


def median(comm: Communicator, values: Floats) -> Floats:
    """The lower median of each column's finite values, and the least of those over the ranks."""
    ordered = np.sort(np.reshape(values, (len(values), *(values.shape[1:] or (1,)))), axis=0)
    if not len(ordered):
        return comm.least(np.full(ordered.shape[1], np.inf))
    middle = np.maximum(0, (np.isfinite(ordered).sum(axis=0) - 1) // 2)
    return comm.least(np.nan_to_num(ordered[middle, np.arange(len(middle))], nan=np.inf, posinf=np.inf))
