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
    bounds: "Bounds"

    @cached_property
    def gaps(self) -> Floats:
        """The distance from each bound."""
        return self.bounds.gaps(self.w)

    @cached_property
    def _barrier_terms(self) -> float:
        return self.bounds.barrier_terms(self.gaps)

    def barrier(self, mu: float) -> float:
        return self.objective + mu * self._barrier_terms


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

    @cached_property
    def _foreign(self) -> tuple[Ints, Ints]:
        return np.flatnonzero(~self.owned), np.flatnonzero(~self.nlp.owned_constraints)

    def dot(self, a: Floats, b: Floats) -> float:
        """Of two vectors like w."""
        foreign = self._foreign[0]
        return self.nlp.comm.sum(float(a @ b - a[foreign] @ b[foreign]))

    def row_norm(self, values: Floats) -> float:
        """The 1-norm of a value for each row."""
        return self.nlp.comm.sum(_owned_sum(np.abs(values), self._foreign[1]))

    @cached_property
    def _costs(self) -> Floats | None:
        anywhere = self.nlp.comm.any(bool(self.extra_costs.any()))
        return np.append(np.zeros(self.n), self.extra_costs) if anywhere else None

    def evaluate(self, w: Floats, point: Point | None = None) -> Trial:
        point = point or Point(self.nlp, w[: self.n])
        extras = w[self.n :]
        residual = self.row_scales * point.constraints - self.target
        if len(extras):
            residual += self.into_rows(self.extra_signs * extras)
        objective = self.objective_scale * point.objective
        if self._costs is not None:
            objective += self.dot(self._costs, w)
        infeasibility = self.row_norm(residual)
        defined = np.isfinite(objective + infeasibility)
        return Trial(w, point, objective, residual, infeasibility if defined else np.nan, self.bounds)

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
        self._comm, self._size = problem.nlp.comm, len(problem.lower)
        self._indices = np.append(np.flatnonzero(has_lower), np.flatnonzero(has_upper))
        self._n_lower = int(has_lower.sum())
        self._values = np.append(problem.lower[has_lower], -problem.upper[has_upper])
        self._foreign = np.flatnonzero(~problem.owned[self._indices])
        self._pulls = _ONE_SIDED_PULL * (has_lower != has_upper)[self._indices]
        #: On this rank, and in all.
        self.size = len(self._indices)
        self.count = self._comm.sum(self.size - len(self._foreign))

    def total(self, values: Floats) -> float:
        return self._comm.sum(_owned_sum(values, self._foreign))

    def mean(self, values: Floats) -> float:
        return self.total(values) / max(1.0, self.count)

    def gaps(self, w: Floats) -> Floats:
        gaps = self.change(w)
        return np.subtract(gaps, self._values, out=gaps)

    def change(self, step: Floats) -> Floats:
        """How the gaps change along a step."""
        change = step.take(self._indices, mode="wrap")
        change[self._n_lower :] *= -1
        return change

    def spread(self, values: Floats) -> Floats:
        """Sum one value per bound into one per variable."""
        return scatter(self._indices, values, self._size)

    def forces(self, values: Floats) -> Floats:
        """The transpose of `change`."""
        values = values.copy()
        values[self._n_lower :] *= -1
        return self.spread(values)

    def barrier_terms(self, gaps: Floats) -> float:
        return self.total(self._pulls * gaps - np.log(gaps))

    def barrier_slopes(self, gaps: Floats, mu: float, targets: Floats | float) -> Floats:
        """Minus the barrier's derivative by each gap, with `targets` as the weights of the logarithms."""
        return targets / gaps - mu * self._pulls

    def longest_step(self, values: Floats, change: Floats, mu: float) -> float:
        """The longest step, up to 1, that keeps some fraction of these positive values."""
        fraction = max(0.99, 1 - mu)
        return fraction / max(fraction, self._comm.max(-(change / values).min(initial=0.0)))


def _owned_sum(values: Floats, foreign: Ints) -> float:
    """A sum without the few entries that another rank counts."""
    return float(values.sum() - values[foreign].sum())
