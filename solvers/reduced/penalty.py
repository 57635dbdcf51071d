"""The bounds that a simulation does not meet by itself, as the terms of an augmented Lagrangian."""

import numpy as np

from ..arrays import Floats, Ints
from ..nlp import Point, excess
from .space import ReducedSpace

# An equality can only be met to some tolerance, which is this share of its scale.
_EQUALITY_TOLERANCE = 1e-6


class BoundPenalty:
    """The penalty ½ Σ ρ·excess(q + u/ρ)² on the bounded quantities q, with multipliers u.

    The bounds are drawn in by a margin, so that iterates become feasible long before they converge.
    """

    def __init__(self, space: ReducedSpace, point: Point) -> None:
        nlp = self._nlp = space.nlp
        bounded = np.isfinite(nlp.lower) | np.isfinite(nlp.upper)
        self._variables = np.flatnonzero(bounded)
        self._rows = np.flatnonzero(space.outputs & (np.isfinite(nlp.row_lower) | np.isfinite(nlp.row_upper)))
        self.indices = np.append(self._variables, len(bounded) + self._rows)
        self._lower, self._upper = (
            self.select(nlp.lower, nlp.row_lower),
            self.select(nlp.upper, nlp.row_upper),
        )
        self.owned = np.append(nlp.owned_variables[self._variables], nlp.owned_constraints[self._rows])

        # A quantity's scale is its range, unless that is far wider than its values.
        values = self.values(point)
        nearer = np.where(values - self._lower < self._upper - values, self._lower, self._upper)
        floor = min(1.0, nlp.comm.norm(values)) or 1.0
        typical = 4 * np.maximum(np.abs(nearer), floor)
        width = self._upper - self._lower
        self._equal = width == 0
        self.scales = np.where(self._equal, typical, np.minimum(width, typical))
        self.multipliers: Floats = np.zeros(len(values))

    def select(self, of_x: Floats, of_c: Floats) -> Floats:
        return np.concatenate([of_x[self._variables], of_c[self._rows]])

    def values(self, point: Point) -> Floats:
        return self.select(point.x, point.constraints)

    def spread(self, values: Floats) -> tuple[Floats, Floats]:
        """The transpose of `select`."""
        of_x, of_c = np.zeros(len(self._nlp.lower)), np.zeros(len(self._nlp.row_lower))
        of_x[self._variables], of_c[self._rows] = np.split(values, [len(self._variables)])
        return of_x, of_c

    def tune(self, stiffness: float, margin: float) -> None:
        """Set the penalty and the margin, both relative to each quantity's scale."""
        self.weights: Floats = stiffness / self.scales**2
        inset, shift = margin * self.scales * ~self._equal, self.multipliers / self.weights
        self._inset = inset
        self.lower, self.upper = self._lower + inset - shift, self._upper - inset - shift

    def penalty(self, values: Floats) -> float:
        over = excess(values, self.lower, self.upper)
        return self._nlp.comm.sum(float((over * self.owned) @ (over * self.weights)) / 2)

    def updated_multipliers(self, values: Floats) -> Floats:
        """The penalty's gradient, which is the next estimate of the multipliers."""
        return self.weights * excess(values, self.lower, self.upper)

    def near(self, values: Floats, distance: float) -> Ints:
        """The limits of this rank that are active, or within a relative distance of it."""
        room = np.minimum(values - self.lower, self.upper - values)
        return np.flatnonzero((room < distance * self.scales) & self.owned)

    def is_met(self, values: Floats) -> bool:
        """Whether no value is beyond its own bounds."""
        allowed = _EQUALITY_TOLERANCE * self.scales * self._equal
        return not self._nlp.comm.any(not (np.abs(excess(values, self._lower, self._upper)) <= allowed).all())

    def violation(self, values: Floats) -> float:
        """The largest relative excess over a bound that is drawn in."""
        return self._nlp.comm.norm(
            excess(values, self._lower + self._inset, self._upper - self._inset) / self.scales
        )
