"""Many calls of one black box, with whatever derivatives it lacks filled in."""

from functools import cached_property, partial

import numpy as np

from ...solvers.arrays import Bools, Floats
from ...solvers.blocks import Sparsity
from .black_box import BlackBox
from .differences import slopes
from .quasi_newton import QuasiNewton
from .solve_memory import solve_memory


class Calls:
    """This evaluates one box at many points. Every array has a row for each point.

    The patterns leave out the inputs that are `fixed` at all the points.
    """

    def __init__(self, box: BlackBox, fixed: Bools) -> None:
        self.box, self._fixed = box, fixed
        rows, columns = box.jacobian_pattern
        self._varying = np.flatnonzero(~fixed[columns])
        self.jacobian_pattern = Sparsity(rows[self._varying], columns[self._varying])

    @cached_property
    def hessian_pattern(self) -> Sparsity:
        if (pattern := self.box.hessian_pattern) is None:
            return self._quasi_newton.pattern
        return Sparsity(pattern.rows[self._curved], pattern.columns[self._curved])

    @cached_property
    def _curved(self) -> Bools:
        """The entries of the box's own Hessian that are kept."""
        kept: Bools = ~self._fixed[np.array(self.box.hessian_pattern)].any(axis=0)
        return kept

    @cached_property
    def _quasi_newton(self) -> QuasiNewton:
        return QuasiNewton(self.box, self._jacobian_at, self.jacobian_pattern)

    def values(self, points: Floats) -> Floats:
        return np.array(list(map(self._values_at, points)))

    def jacobians(self, points: Floats, is_defined: Bools) -> Floats:
        """Return the first derivatives, and remember them for the rest of the solve's work at these points.

        They are zero where the box is undefined, since an `Expr_if` can pass over a NaN value but not a NaN
        slope.
        """
        notes, key = solve_memory().notes, points.tobytes()
        if (last := notes.get(self)) is None or last[0] != key:
            found = np.zeros((len(points), len(self._varying)))
            if len(self._varying):
                for place in np.flatnonzero(is_defined):
                    found[place] = self._jacobian_at(points[place])
            last = notes[self] = key, found
        jacobians: Floats = last[1]
        return jacobians

    def hessians(self, points: Floats, is_defined: Bools, weights: Floats) -> Floats:
        """Return the second derivatives of the weighted outputs: the box's own, or else estimates."""
        weights = np.where(is_defined[:, None], weights, 0.0)
        found, box = np.zeros((len(points), len(self.hessian_pattern.rows))), self.box
        if not found.size:
            return found
        for place in np.flatnonzero(weights.any(axis=1)):
            given = None
            if box.hessian_pattern is not None:
                given = box.attempt(
                    box.hessian, len(self._curved), points[place], self._fixed, weights[place]
                )
            if given is None:
                return self._quasi_newton(points, self.jacobians(points, is_defined), weights)
            found[place] = given[self._curved]
        return found

    def _values_at(self, x: Floats) -> Floats:
        values = self.box.attempt(self.box.values, self.box.n_outputs, x)
        assert values is not None
        return values

    def _jacobian_at(self, x: Floats) -> Floats:
        """Return the box's own first derivatives at one point, or else finite differences."""
        box = self.box
        if (given := box.attempt(box.jacobian, len(box.jacobian_pattern.rows), x, self._fixed)) is not None:
            return given[self._varying]
        rows, columns = self.jacobian_pattern
        by_input = partial(slopes, self._values_at, x, self._values_at(x))
        dense = np.zeros((box.n_outputs, len(x)))
        for place in np.flatnonzero(~self._fixed):
            dense[:, place] = by_input(np.arange(len(x)) == place, np.full(box.n_outputs, place))
        return dense[rows, columns]
