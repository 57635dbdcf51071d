"""The form in which the interior-point loop sees an NLP: scaled equalities and bounds.

    min  σ f(x) + costsᵀe    s.t.   D c(x) − Eᵀe = target,   lower ≤ w = (x, e) ≤ upper

Each *extra* variable in e enters one row with a slope of ±1. The extras are the slacks of
inequalities and, during restoration, the elastic variables.
"""

from typing import Any

import numpy as np

from ..arrays import Floats
from ..jit.functions import jitable
from ..jit.structs import Struct, Vector
from ..jit.vectors import assign, each, smallest, where
from ..nlp import relaxation_share
from .bounds import Bounds, Selection
from .errors import KKTErrors, multiplier_scale
from .functions import Functions, ModelPoint
from .ranks import Owned

#: The price of a row's violation during restoration.
PENALTY = 1000.0
# As in IPOPT, a function is scaled down until its first slopes are no larger than this,
_LARGEST_GRADIENT = 100.0
# but by no smaller a factor than this.
_SMALLEST_SCALE = 1e-8
_RELAXATION = 1e-8  # of a bound, relative to its size
# Each active bound's relaxation adds to the objective's error. Linear constraints can do with very little, so
# their bounds share this much,
_TOTAL_RELAXATION = 2e-5
# though each gets at least this, to keep an interior.
_LEAST_RELAXATION = 1e-10
# Well within the violation that the check allows.
_LARGEST_RELAXATION = 1e-6


class Joined(Struct):
    """A vector like w, and its parts."""

    w: Vector
    x: Vector
    extras: Vector

    def __init__(self, n: int, n_extras: int) -> None:
        self.w = np.empty(n + n_extras)
        self.x, self.extras = self.w[:n], self.w[n:]


class Iterate(Joined):
    """A value of w. `BarrierProblem.evaluate` fills in the first fields, and `measure` the last ones."""

    point: ModelPoint
    objective: float
    residual: Vector
    #: The residual's 1-norm, or NaN where a function is undefined.
    infeasibility: float
    #: The distance of w from each of its finite bounds.
    slacks: Vector
    barrier_terms: float

    y: Vector
    z: Vector

    #: Minus the gradient of the Lagrangian, without the bounds.
    descent: Joined
    errors: KKTErrors

    def __init__(self, problem: BarrierProblem) -> None:
        super().__init__(*problem.sizes)
        self.point, self.descent, self.errors = (
            ModelPoint(problem.functions),
            Joined(*problem.sizes),
            KKTErrors(),
        )
        self.residual, self.y = np.empty((2, len(problem.target)))
        self.slacks, self.z = np.empty((2, len(problem.bounds.scratch)))

    def barrier(self, mu: float) -> float:
        return self.objective + mu * self.barrier_terms


class BarrierProblem(Struct):
    """Its numbers are set by `scale_at`, or else by whoever makes it."""

    functions: Functions
    objective_scale: float
    row_scales: Vector
    target: Vector
    #: The matrix E.
    extras: Selection
    is_elastic: bool
    has_linear_constraints: bool
    #: Those of x are zero.
    costs: Joined
    lower: Joined
    upper: Joined
    bounds: Bounds
    #: Sums vectors like w.
    owned: Owned
    #: For any caller's intermediate values.
    scratch: Joined
    row_scratch: Vector
    #: 0 for a variable that must not be evaluated outside its bounds, and otherwise 1.
    _may_widen: Vector

    def __init__(self, functions: Functions, is_elastic: bool = False) -> None:
        """One that `is_elastic` has two further variables in each row, at a cost, and no other objective."""
        nlp, self.functions, self.is_elastic = functions.nlp, functions, is_elastic
        n, m = len(nlp.lower), len(nlp.row_lower)
        rows, elastic = (nlp.row_lower != nlp.row_upper).nonzero()[0], np.arange(m if is_elastic else 0)
        self.extras = Selection(np.concatenate([rows, elastic]), elastic)
        #: Of x and of e.
        self.sizes = n, len(self.extras.indices)
        self.row_scales, self.target, self.row_scratch = np.zeros((3, m))
        self.costs, self.lower, self.upper, self.scratch = (Joined(*self.sizes) for _ in range(4))
        self.costs.w[: n + len(rows)], self.costs.extras[len(rows) :] = 0.0, PENALTY
        self.lower.w[:] = np.concatenate([nlp.lower, nlp.row_lower[rows], np.zeros(2 * len(elastic))])
        self.upper.w[:] = np.concatenate([nlp.upper, nlp.row_upper[rows], np.full(2 * len(elastic), np.inf)])
        is_owned = np.concatenate([nlp.owned_variables, nlp.owned_constraints[self.extras.indices]])
        self.owned = Owned(functions.ranks, is_owned)
        self.bounds = Bounds(functions.ranks, np.isfinite(self.lower.w), np.isfinite(self.upper.w), is_owned)
        if nlp.barrier_weights is not None:
            of_variables, of_rows = nlp.barrier_weights
            self.bounds.weigh(np.append(of_variables, of_rows[self.extras.indices]))
        self._may_widen, self.has_linear_constraints = 1.0 - nlp.fragile, nlp.has_linear_constraints

    def scale_at(self, point: ModelPoint, tol: float) -> None:
        """Scale by the gradients at a point, and widen bounds so that the feasible set has an interior."""
        functions, scales, rows = self.functions, self.row_scales, self.extras.indices
        lower, upper, row_lower, row_upper = self.lower, self.upper, functions.row_lower, functions.row_upper
        self.objective_scale = _scale_for(np.float64(functions.ranks.norm(point.gradient)))
        functions.row_gradient_norms(point, scales)
        for j in each(scales):
            scales[j] = _scale_for(scales[j])
            self.row_scratch[j] = where(row_lower[j] == row_upper[j], 1.0, 0.0)
            self.target[j] = where(row_lower[j] == row_upper[j], scales[j] * row_lower[j], 0.0)
        steepness, relaxation = self.scratch.x, min(_RELAXATION, tol)
        if self.has_linear_constraints:
            shared = _TOTAL_RELAXATION / max(1.0, self.bounds.owned.count)
            relaxation = min(relaxation, max(shared, _LEAST_RELAXATION))
        functions.jacobian_transpose(point, self.row_scratch, True, steepness)
        for i in each(steepness):
            share = self._may_widen[i] * relaxation_share(steepness[i])
            lower.x[i] = functions.lower[i] - share * _widening(functions.lower[i], relaxation)
            upper.x[i] = functions.upper[i] + share * _widening(functions.upper[i], relaxation)
        for k in each(rows):
            row = rows[k]
            lower.extras[k] = scales[row] * (row_lower[row] - _widening(row_lower[row], relaxation))
            upper.extras[k] = scales[row] * (row_upper[row] + _widening(row_upper[row], relaxation))
        self.bounds.place(lower.w, upper.w)

    def evaluate(self, at: Iterate) -> None:
        """To be called whenever its w has changed."""
        assign(at.point.x, at.x)
        self.functions.evaluate(at.point)
        self.take_values(at)

    def take_values(self, at: Iterate) -> None:
        """As `evaluate`, if the NLP's functions have been evaluated already."""
        constraints = at.point.constraints
        for j in each(at.residual):
            at.residual[j] = self.row_scales[j] * constraints[j] - self.target[j]
        self.extras.add_to(at.residual, -1.0, at.extras)
        at.objective = self.objective_scale * at.point.objective + self._cost_of(at.w)
        infeasibility = self._row_norm(at.residual)
        at.infeasibility = infeasibility if np.isfinite(at.objective + infeasibility) else np.nan
        self.bounds.find_slacks(at.w, at.slacks)
        at.barrier_terms = self.bounds.barrier_terms(at.slacks)

    def measure(self, at: Iterate) -> None:
        """To be called whenever its multipliers have changed, or after `evaluate`."""
        functions, bounds, descent, errors = self.functions, self.bounds, at.descent, at.errors
        ranks, scale, gradient, costs = functions.ranks, self.objective_scale, at.point.gradient, self.costs
        functions.differentiate(at.point)
        for j in each(at.y):
            self.row_scratch[j] = self.row_scales[j] * at.y[j]
        functions.jacobian_transpose(at.point, self.row_scratch, False, descent.x)
        for i in each(descent.x):
            descent.x[i] = -(descent.x[i] + scale * gradient[i])
        self.extras.times(at.y, descent.extras)
        if self.is_elastic:
            for k in each(descent.extras):
                descent.extras[k] -= costs.extras[k]

        assign(self.scratch.w, descent.w)
        bounds.selection.add_to(self.scratch.w, 1.0, at.z)
        errors.dual, errors.primal = ranks.norm(self.scratch.w), ranks.norm(at.residual)
        products, count, sum_z = bounds.scratch, bounds.owned.count, bounds.owned.total(at.z)
        for k in each(products):
            products[k] = at.slacks[k] * at.z[k]
        errors.mean_product = bounds.owned.total(products) / max(1.0, count)
        if bounds.is_weighted:
            for k in each(products):
                products[k] /= bounds.weights[k]
        errors.largest_product, errors.smallest_product = (
            ranks.norm(products),
            -ranks.max(-smallest(products)),
        )
        errors.dual_scale = multiplier_scale(self._row_norm(at.y) + sum_z, functions.rows.count + count)
        errors.product_scale = multiplier_scale(sum_z, count)

    def slope(self, at: Iterate, step: Floats) -> float:
        """Of the objective."""
        return self.objective_scale * self.functions.variables.dot(at.point.gradient, step) + self._cost_of(
            step
        )

    def residual_per_bound(self, at: Iterate) -> float:
        """What the residual is worth in the objective, shared among the bounds as the duality gap is."""
        for j in each(at.y):
            self.row_scratch[j] = at.y[j] * at.residual[j]
        return self._row_norm(self.row_scratch) / self.bounds.owned.count

    def _cost_of(self, w: Floats) -> float:
        return self.owned.dot(self.costs.w, w) if self.is_elastic else 0.0

    def _row_norm(self, values: Floats) -> float:
        """The 1-norm of a value for each row."""
        for j in each(values):
            self.row_scratch[j] = np.abs(values[j])
        return self.functions.rows.total(self.row_scratch)


@jitable
def _scale_for(largest_slope: Any) -> Any:
    return np.minimum(np.maximum(_LARGEST_GRADIENT / largest_slope, _SMALLEST_SCALE), 1.0)


@jitable
def _widening(bound: Any, relaxation: float) -> Any:
    return np.minimum(relaxation * np.maximum(1.0, np.abs(bound)), _LARGEST_RELAXATION)
