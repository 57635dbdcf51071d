"""The form in which the interior-point loop sees an NLP: scaled equalities and bounds.

    min  σ f(x) + costsᵀe    s.t.   D c(x) − Eᵀe = target,   lower ≤ w = (x, e) ≤ upper

Each *extra* variable in e enters one row with a slope of ±1. The extras are the slacks of
inequalities and, during restoration, the elastic variables.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..nlp import BlockNLP, Point
from .bounds import Bounds
from .selection import Selection

_LARGEST_GRADIENT, _SMALLEST_SCALE = 100.0, 1e-8
# Well within the violation that the check allows.
_LARGEST_RELAXATION = 1e-6


@dataclass(frozen=True, eq=False)
class Trial:
    """A value of w, and the functions there."""

    w: Floats
    point: Point
    objective: float
    residual: Floats
    #: The residual's 1-norm, or NaN where a function is undefined.
    infeasibility: float
    bounds: Bounds

    @cached_property
    def slacks(self) -> Floats:
        """The distance of w from each of its finite bounds."""
        return self.bounds.slacks(self.w)

    @cached_property
    def _barrier_terms(self) -> float:
        return self.bounds.barrier_terms(self.slacks)

    def barrier(self, mu: float) -> float:
        return self.objective + mu * self._barrier_terms


@dataclass(frozen=True, eq=False)
class BarrierProblem:
    nlp: BlockNLP
    objective_scale: float
    row_scales: Floats
    target: Floats
    #: The matrix E.
    extras: Selection
    extra_costs: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def scaled_at(cls, point: Point, relaxation: float) -> BarrierProblem:
        """Scale by the gradients at a point, and widen bounds so that the feasible set has an interior."""
        nlp = point.nlp

        def scale(norms: Floats) -> Floats:
            scales: Floats = np.clip(_LARGEST_GRADIENT / norms, _SMALLEST_SCALE, 1.0)
            return scales

        def widened(bounds: Floats, direction: float | Floats) -> Floats:
            amounts: Floats = np.minimum(relaxation * np.maximum(1.0, np.abs(bounds)), _LARGEST_RELAXATION)
            return bounds + direction * amounts

        row_scales = scale(point.row_gradient_norms())
        equal = nlp.row_lower == nlp.row_upper
        rows, shares = np.flatnonzero(~equal), point.bound_relaxations()

        def bounds(of_variables: Floats, of_rows: Floats, direction: int) -> Floats:
            return np.append(
                np.where(nlp.fragile, of_variables, widened(of_variables, direction * shares)),
                row_scales[rows] * widened(of_rows[rows], direction),
            )

        return cls(
            nlp,
            float(scale(np.array(nlp.comm.norm(point.gradient)))),
            row_scales,
            np.where(equal, row_scales * nlp.row_lower, 0.0),
            Selection(rows, len(rows)),
            np.zeros(len(rows)),
            bounds(nlp.lower, nlp.row_lower, -1),
            bounds(nlp.upper, nlp.row_upper, +1),
        )

    @property
    def n(self) -> int:
        return len(self.nlp.lower)

    @cached_property
    def owned(self) -> Bools:
        return np.append(self.nlp.owned_variables, self.nlp.owned_constraints[self.extras.indices])

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.nlp.comm, self.lower, self.upper, self.owned)

    @cached_property
    def _foreign(self) -> tuple[Ints, Ints]:
        return np.flatnonzero(~self.owned), np.flatnonzero(~self.nlp.owned_constraints)

    def dot(self, a: Floats, b: Floats) -> float:
        """Of two vectors like w, or like x."""
        foreign = self._foreign[0][self._foreign[0] < len(a)]
        return self.nlp.comm.sum(float(a @ b - a[foreign] @ b[foreign]))

    def row_norm(self, values: Floats) -> float:
        """The 1-norm of a value for each row."""
        return self.nlp.comm.sum(float(np.abs(values).sum() - np.abs(values[self._foreign[1]]).sum()))

    @cached_property
    def _costs(self) -> Floats | None:
        anywhere = self.nlp.comm.any(bool(self.extra_costs.any()))
        return np.append(np.zeros(self.n), self.extra_costs) if anywhere else None

    def evaluate(self, w: Floats, point: Point | None = None) -> Trial:
        point = point or Point(self.nlp, w[: self.n])
        residual = self.row_scales * point.constraints
        residual -= self.target
        self.extras.add_to(residual, w[self.n :], sign=-1)
        objective = self.objective_scale * point.objective
        if self._costs is not None:
            objective += self.dot(self._costs, w)
        infeasibility = self.row_norm(residual)
        defined = np.isfinite(objective + infeasibility)
        return Trial(w, point, objective, residual, infeasibility if defined else np.nan, self.bounds)

    def gradient(self, point: Point) -> Floats:
        return np.append(self.objective_scale * point.gradient, self.extra_costs)

    def slope(self, point: Point, step: Floats) -> float:
        """Of the objective."""
        of_extras = 0.0 if self._costs is None else self.dot(self._costs, step)
        return self.objective_scale * self.dot(point.gradient, step[: self.n]) + of_extras

    def descent(self, point: Point, y: Floats) -> Floats:
        """Minus the gradient of the Lagrangian, without the bounds."""
        of_x = point.jacobian_transpose(self.row_scales * y)
        of_x += self.objective_scale * point.gradient
        return np.append(np.negative(of_x, out=of_x), self.extras.times(y) - self.extra_costs)
