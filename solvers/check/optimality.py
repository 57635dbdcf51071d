"""Judges a point by the KKT conditions, with each error relative to the terms that it is made of.

For multipliers y, a variable's reduced gradient is z = ∇f + Jᵀy. The variable is in order if z cancels to
the tolerance, if it is at the bound that z pushes it to, or if the objective could gain nothing of note by
moving it. A row is in order likewise, with −y in the place of z. These are componentwise backward errors
(Oettli and Prager, 1964), so no change of units alters them. The model's own units only ever make the check
stricter.

The functions here run both in Python, for `Judgement`, and in the kernel that checks a bound graph's answers.
"""

from typing import Any, NamedTuple

import numpy as np

from ..arrays import Bools, Floats
from ..jit.functions import jitable
from ..jit.vectors import each, where
from ..nlp import excess
from .evaluation import Evaluation
from .passes import blank, finite, has_values, largest_of, magnitudes, median_of, sum_of, varied
from .sizes import variable_sizes

#: The relative error that an optimal point may have. It is a hundred times the solvers' default `tol`.
TOLERANCE = 1e-6
# An acceptable point may have errors of these multiples of the tolerance.
_ACCEPTABLE_INFEASIBILITY = 2.5
# An "acceptable" answer may miss the conditions of optimality by this factor.
_ACCEPTABLE = 100.0
# The duality gap sums many errors, and so may be this multiple of the tolerance.
_GAP = 3.0
# A row is also met in the model's own units: to this multiple of the tolerance, and to what IPOPT requires.
_ABSOLUTE = 4.0
# However loose the tolerance, no violation passes IPOPT's default `constr_viol_tol`.
_LARGEST_VIOLATION = 1e-4
#: A violation below this share of a row's terms is put down to rounding.
ROUNDING = 1e-12
# Curvature is measured over this share of each variable's size,
_SECANT_STEP = 1e-2
# or over this one if the model is undefined so far away.
_SHORT_SECANT_STEP = 1e-5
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
        worst: Floats = np.fmin(np.maximum(np.maximum(self.infeasibility, self.optimality), self.gap), np.inf)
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
        self.point, self._y, self._tolerance, self._first_cost = point, y, tolerance, first_cost
        all_units = blank(point, point.x)
        all_units[:] = units
        self._sizes, moved = measure_sizes(point, y, all_units, tolerance, rounding, doubts_units)
        #: As in `Sizes`.
        self.sizes, self.row_sizes = self._sizes.variables, self._sizes.rows
        self.is_small: Bools = self._sizes.is_small > 0
        if y is not None:
            self._slopes = measure_slopes(point, moved, y)
            #: As in `Slopes`.
            self.slopes, self.curvatures = self._slopes.magnitudes, self._slopes.curvatures

    def errors(self, curvature_share: float = 1.0) -> Errors:
        """A small `curvature_share` asks for a point that is right to more digits than the tolerance has."""
        infeasibility = self._sizes.infeasibility
        if self._y is None:
            return Errors(infeasibility, *np.zeros((2, *infeasibility.shape)))
        figures = self._tolerance, self._first_cost, curvature_share
        return Errors(
            infeasibility, *optimality_errors(self.point, self._y, self._sizes, self._slopes, *figures)
        )

    def cost(self) -> Floats:
        """The size of a typical term of the objective. It is infinite if the objective is constant."""
        cost: Floats = _objective_sizes(self.point, self._sizes, self._slopes, self._first_cost, 1.0)[0]
        return cost


class Sizes(NamedTuple):
    """What a point shows of the program's sizes, and how infeasible it is beside them."""

    #: In a narrow box that is far from zero, only the width matters.
    variables: Floats
    #: Of each row's terms.
    rows: Floats
    #: 1 for a variable that is far below its units, and yet not zero.
    is_small: Floats
    #: As in `Errors`.
    infeasibility: Any


class Slopes(NamedTuple):
    """The reduced gradient z, and what it is measured by."""

    z: Floats
    #: The sum of the magnitudes of each entry's terms.
    magnitudes: Floats
    #: How fast each entry changes as all variables move in proportion to their sizes.
    curvatures: Floats
    #: 1 for a variable that the objective reads.
    is_costed: Floats


@jitable
def measure_sizes(
    point: Evaluation, y: Floats | None, units: Floats, tolerance: float, rounding: float, doubts_units: bool
) -> tuple[Sizes, Evaluation]:
    """The arguments are those of `Judgement`. Also returns the program at a point nearby."""
    nlp, x, rows = point.nlp, point.x, point.constraints
    extents, is_small = variable_sizes(point, y, units, doubts_units)
    sizes, row_sizes = blank(point, x), blank(point, rows)
    for i in each(x):
        width = where(nlp.lower[i] < nlp.upper[i], nlp.upper[i] - nlp.lower[i], np.inf)
        sizes[i] = np.minimum(extents[i], width)
    moved = nearby(point, sizes)
    # The terms are also taken nearby, since x² = 0 has no slope at its solution.
    here, there = point.term_sizes(extents), moved.term_sizes(extents)
    for j in each(rows):
        row_sizes[j] = np.abs(rows[j]) + np.fmax(here[j], finite(there[j]))
    infeasibility = np.maximum(
        _worst_excess(point, x, nlp.lower, nlp.upper, extents, tolerance, rounding),
        _worst_excess(point, rows, nlp.row_lower, nlp.row_upper, row_sizes, tolerance, rounding),
    )
    return Sizes(sizes, row_sizes, is_small, infeasibility + 0 * point.objective), moved


@jitable
def _worst_excess(
    point: Evaluation,
    values: Floats,
    lower: Floats,
    upper: Floats,
    sizes: Floats,
    tolerance: float,
    rounding: float,
) -> Any:
    ratios = blank(point, values)
    for i in each(values):
        violation = np.abs(excess(values[i], lower[i], upper[i]))
        ratios[i] = where(violation == 0, 0.0, violation / allowed_violations(sizes[i], tolerance, rounding))
    return largest_of(point, ratios)


@jitable
def measure_slopes(point: Evaluation, moved: Evaluation, y: Floats) -> Slopes:
    """Return the reduced gradient at a point, with curvatures from its secant to the `moved` one."""
    nlp, x, gradient, moved_x, moved_gradient = point.nlp, point.x, point.gradient, moved.x, moved.gradient
    of_rows, of_moved_rows = point.jacobian_transpose(y, False), moved.jacobian_transpose(y, False)
    sizes_of_rows = point.jacobian_transpose(magnitudes(point, y), True)
    z, slopes, curvatures, is_costed = blank(point, x), blank(point, x), blank(point, x), blank(point, x)
    for i in each(x):
        is_free = nlp.lower[i] < nlp.upper[i]
        z[i] = where(is_free, gradient[i] + of_rows[i], 0.0)
        is_costed[i] = ((gradient[i] != 0) | (np.abs(moved_gradient[i]) > 0)) & is_free
    for i in each(x):
        slopes[i] = np.abs(gradient[i]) + sizes_of_rows[i]
        curvatures[i] = finite(np.abs((moved_gradient[i] + of_moved_rows[i] - z[i]) / (moved_x[i] - x[i])))
    return Slopes(z, slopes, curvatures, is_costed)


@jitable
def optimality_errors(
    point: Evaluation,
    y: Floats,
    sizes: Sizes,
    slopes: Slopes,
    tolerance: float,
    first_cost: float,
    curvature_share: float,
) -> tuple[Any, Any]:
    """The `optimality` and the `gap` of `Errors`."""
    nlp, z, rows, x = point.nlp, slopes.z, point.constraints, magnitudes(point, point.x)
    unit, total = _objective_sizes(point, sizes, slopes, first_cost, curvature_share)
    reach = _reach(point, sizes, slopes, unit)

    of_variables, gains, noise = blank(point, x), blank(point, x), blank(point, x)
    for i in each(x):
        slack = np.abs(where(z[i] > 0, point.x[i] - nlp.lower[i], nlp.upper[i] - point.x[i]))
        imbalance = np.abs(z[i]) / (
            slopes.magnitudes[i] + 1e-2 * curvature_share * slopes.curvatures[i] * x[i]
        )
        gain = where(imbalance > tolerance, np.abs(z[i]) * np.minimum(slack, reach[i]), 0.0)
        of_variables[i] = np.fmin(slack / np.minimum(x[i], sizes.variables[i]), gain / unit) + 0 * z[i]
        is_near = slack < _NEAR * reach[i]
        gains[i], noise[i] = gain * is_near, np.abs(z[i]) * x[i] * is_near

    row_reach, own_terms = point.term_sizes(reach), point.term_sizes(x)
    of_rows, row_gains, row_noise = blank(point, rows), blank(point, rows), blank(point, rows)
    for j in each(rows):
        signed_slack = where(y[j] < 0, rows[j] - nlp.row_lower[j], nlp.row_upper[j] - rows[j])
        slack = np.abs(signed_slack)
        gain = where(y[j] == 0, 0.0, np.abs(y[j]) * np.minimum(slack, row_reach[j]))
        of_rows[j] = np.fmin(slack / own_terms[j], gain / unit)
        is_near = slack < _NEAR * row_reach[j]
        # The sum is signed, since it is only then that the huge multipliers of dependent rows cancel.
        row_gains[j], row_noise[j] = (
            np.copysign(gain, signed_slack) * is_near,
            np.abs(y[j]) * own_terms[j] * is_near,
        )

    gap = np.abs(sum_of(point, gains) + sum_of(point, row_gains))
    gap = np.maximum(0.0, gap - ROUNDING * (sum_of(point, noise) + sum_of(point, row_noise)))
    worst = np.maximum(largest_of(point, of_variables), largest_of(point, of_rows))
    return worst / tolerance, gap / total / (_GAP * tolerance)


@jitable
def _objective_sizes(
    point: Evaluation, sizes: Sizes, slopes: Slopes, first_cost: float, curvature_share: float
) -> tuple[Any, Any]:
    """The size of a typical term of the objective, and of the whole. Infinite if it is constant."""
    gradient, objective = point.gradient, np.abs(point.objective)
    typical, own_terms, small_terms = blank(point, gradient), blank(point, gradient), blank(point, gradient)
    for i in each(gradient):
        slope, curvature, is_costed = (
            np.abs(gradient[i]),
            curvature_share * slopes.curvatures[i],
            slopes.is_costed[i] > 0,
        )
        size, x = sizes.variables[i], np.minimum(np.abs(point.x[i]), sizes.variables[i])
        typical[i] = where(is_costed, (slope + curvature * size) * size, np.inf)
        own_terms[i] = where(is_costed, (slope + curvature * x) * x, 0.0)
        small_terms[i] = where(is_costed & (sizes.is_small[i] > 0), typical[i], 0.0)
    # The median is not swayed by a few huge terms, and the mean not by many variables that are zero.
    middle, terms = median_of(point, typical), sum_of(point, own_terms)
    mean = np.maximum(terms, objective) / np.maximum(1.0, sum_of(point, slopes.is_costed))
    # Terms have not vanished if they belong to variables that are small in earnest.
    earnest = largest_of(point, small_terms)
    floor = np.minimum(_VANISHED * middle, where(earnest > 0, np.minimum(earnest, 1.0), 1.0))
    faded = where(earnest == 0, curvature_share * _FADED * min(first_cost, 1.0), 0.0)
    unit = where(middle < np.inf, np.maximum(np.minimum(middle, np.maximum(mean, floor)), faded), np.inf)
    return unit, np.maximum(unit, np.minimum(np.maximum(objective, _CANCELLED * terms), terms))


@jitable
def _reach(point: Evaluation, sizes: Sizes, slopes: Slopes, unit: Any) -> Floats:
    """How far each variable might move: until a row or the objective feels it, or by its Newton step."""
    per_row, gradient, reach = blank(point, sizes.rows), point.gradient, blank(point, point.x)
    for j in each(per_row):
        per_row[j] = finite(1 / sizes.rows[j])
    by_rows = point.jacobian_transpose(per_row, True)
    for i in each(reach):
        felt, newton_step = (
            1 / (by_rows[i] + np.abs(gradient[i]) / unit),
            np.abs(slopes.z[i]) / slopes.curvatures[i],
        )
        reach[i] = np.maximum(sizes.variables[i], finite(np.fmin(felt, newton_step)))
    return reach


@jitable
def allowed_violations(sizes: Floats, tolerance: float, rounding: float = ROUNDING) -> Floats:
    """By how much rows whose terms have these sizes may be missed."""
    absolute = min(_ABSOLUTE * tolerance, _LARGEST_VIOLATION)
    allowed: Floats = np.maximum(np.minimum(tolerance * sizes, absolute), rounding * sizes)
    return allowed


@jitable
def nearby[T: Evaluation](point: T, sizes: Floats) -> T:
    """The program at a point that is a little way off in every variable, within its bounds."""
    x, lower, upper, lengths = point.x, point.nlp.lower, point.nlp.upper, blank(point, point.x)
    for i in each(x):
        lengths[i] = np.minimum(sizes[i], upper[i] - lower[i])
    steps = varied(point, lengths)
    moved = _moved_within_bounds(point, steps, _SECANT_STEP)
    return moved if has_values(moved) else _moved_within_bounds(point, steps, _SHORT_SECANT_STEP)


@jitable
def _moved_within_bounds[T: Evaluation](point: T, steps: Floats, share: float) -> T:
    x, moved = point.x, blank(point, point.x)
    for i in each(x):
        ahead = x[i] + share * steps[i]
        moved[i] = where(
            (point.nlp.lower[i] < ahead) & (ahead < point.nlp.upper[i]), ahead, x[i] - share * steps[i]
        )
    return point.moved_to(moved)
