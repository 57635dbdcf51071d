"""The form in which the interior-point loop sees an NLP: scaled equalities and bounds.

    min  σ f(x) + costsᵀe    s.t.   D c(x) + E e = target,   lower ≤ w = (x, e) ≤ upper

Each *extra* variable in e enters one row with a slope of ±1. The extras are the slacks of
inequalities and, during restoration, the elastic variables.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import Bools, Floats, Ints, scatter
from ..nlp import BlockNLP, Point

_LARGEST_GRADIENT, _SMALLEST_SCALE = 100.0, 1e-8
# Pulls variables with one bound towards it, so that the barrier cannot push them to infinity.
_ONE_SIDED_PULL = 1e-5


@dataclass(frozen=True, eq=False)
class Trial:
    """A value of w, and the functions there."""

    w: Floats
    point: Point
    objective: float
    residual: Floats
    #: The residual's 1-norm, or NaN where a function is undefined.
    infeasibility: float


@dataclass(frozen=True, eq=False)
class Problem:
    nlp: BlockNLP
    objective_scale: float
    row_scales: Floats
    target: Floats
    extra_rows: Ints
    extra_signs: Floats
    extra_costs: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def scaled_at(cls, point: Point, relaxation: float) -> "Problem":
        """Scale by the gradients at a point, and widen bounds so that the feasible set has an interior."""
        nlp = point.nlp

        def scale(norms: Floats) -> Floats:
            scales: Floats = np.clip(_LARGEST_GRADIENT / norms, _SMALLEST_SCALE, 1.0)
            return scales

        def widened(bounds: Floats, direction: int) -> Floats:
            amounts: Floats = np.minimum(relaxation * np.maximum(1.0, np.abs(bounds)), 1e-6)
            return bounds + direction * amounts

        row_scales = scale(point.row_gradient_norms())
        equal = nlp.row_lower == nlp.row_upper
        rows = np.flatnonzero(~equal)

        def bounds(of_variables: Floats, of_rows: Floats, direction: int) -> Floats:
            return np.append(
                np.where(nlp.fragile, of_variables, widened(of_variables, direction)),
                row_scales[rows] * widened(of_rows[rows], direction),
            )

        return cls(
            nlp,
            float(scale(np.array(nlp.comm.norm(point.gradient)))),
            row_scales,
            np.where(equal, row_scales * nlp.row_lower, 0.0),
            rows,
            np.full(len(rows), -1.0),
            np.zeros(len(rows)),
            bounds(nlp.lower, nlp.row_lower, -1),
            bounds(nlp.upper, nlp.row_upper, +1),
        )

    @property
    def n(self) -> int:
        return len(self.nlp.lower)

    @cached_property
    def owned(self) -> Bools:
        return np.append(self.nlp.owned_variables, self.nlp.owned_constraints[self.extra_rows])

    @cached_property
    def bounds(self) -> "Bounds":
        return Bounds(self)

    def total(self, values: Floats, owned: Bools) -> float:
        """The sum of a distributed vector."""
        comm = self.nlp.comm
        return comm.sum(float(values.sum(where=owned) if comm.rank else values.sum()))

    def evaluate(self, w: Floats, point: Point | None = None) -> Trial:
        point = point or Point(self.nlp, w[: self.n])
        extras = w[self.n :]
        residual = self.row_scales * point.constraints - self.target
        if len(extras):
            residual += self.into_rows(self.extra_signs * extras)
        objective = self.objective_scale * point.objective + self.total(
            self.extra_costs * extras, self.owned[self.n :]
        )
        infeasibility = self.total(np.abs(residual), self.nlp.owned_constraints)
        return Trial(
            w, point, objective, residual, infeasibility if np.isfinite(objective + infeasibility) else np.nan
        )

    def into_rows(self, extras: Floats) -> Floats:
        return scatter(self.extra_rows, extras, len(self.target))

    def gradient(self, point: Point) -> Floats:
        return np.append(self.objective_scale * point.gradient, self.extra_costs)

    def jacobian_transpose(self, point: Point, y: Floats) -> Floats:
        return np.append(point.jacobian_transpose(self.row_scales * y), self.extra_signs * y[self.extra_rows])


class Bounds:
    """The finite bounds as one list, lower ones first, with the barrier on them."""

    def __init__(self, problem: Problem) -> None:
        has_lower, has_upper = np.isfinite(problem.lower), np.isfinite(problem.upper)
        self._problem = problem
        self.indices = np.append(np.flatnonzero(has_lower), np.flatnonzero(has_upper))
        self.signs = np.repeat(np.array([1, -1], np.int8), [has_lower.sum(), has_upper.sum()])
        self.values = np.append(problem.lower[has_lower], problem.upper[has_upper])
        self.owned = problem.owned[self.indices]
        self._one_sided = (has_lower != has_upper)[self.indices]
        self.count = problem.nlp.comm.sum(int(self.owned.sum()))

    def gaps(self, w: Floats) -> Floats:
        return (w[self.indices] - self.values) * self.signs

    def change(self, step: Floats) -> Floats:
        """How the gaps change along a step."""
        return step[self.indices] * self.signs

    def spread(self, values: Floats) -> Floats:
        """Sum one value per bound into one per variable."""
        return scatter(self.indices, values, len(self._problem.lower))

    def barrier(self, trial: Trial, mu: float) -> float:
        gaps = self.gaps(trial.w)
        terms = _ONE_SIDED_PULL * gaps * self._one_sided - np.log(gaps)
        return trial.objective + mu * self._problem.total(terms, self.owned)

    def barrier_gradient(self, gaps: Floats, mu: float) -> Floats:
        return self.spread((_ONE_SIDED_PULL * self._one_sided - 1 / gaps) * self.signs * mu)

    def longest_step(self, values: Floats, change: Floats, mu: float) -> float:
        """The longest step, up to 1, that keeps some fraction of these positive values."""
        fraction = max(0.99, 1 - mu)
        return fraction / max(fraction, self._problem.nlp.comm.max(-(change / values).min(initial=0.0)))
