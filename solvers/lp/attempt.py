"""One way to put a linear program to a solver, with the means to judge what comes back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Floats
from ..check.optimality import Errors, Judgement
from ..interface import Result
from ..nlp import Units
from . import big_m
from .program import LinearPoint, LinearProgram

# An objective that is far smaller than its terms is judged against this share of them.
_CANCELLED = 1e-3


@dataclass(frozen=True, eq=False)
class Attempt:
    """A program as a solver gets it, beside the model that its answer is judged by.

    The methods take vectors in the attempt's units, and are collective.
    """

    #: What the solver is to solve.
    program: LinearProgram
    #: What its answer is judged by, in the user's units.
    model: LinearProgram
    units: Units
    tolerance: float
    #: Whether the solver should use its tightest tolerances.
    is_strict: bool = False
    #: Whether `program` has lost some of the model's points, so that its bound is not the model's.
    is_restricted: bool = False

    def point(self, x: Floats) -> LinearPoint:
        """Return a solver's point as the user would get it: in the model's units, and rounded."""
        return LinearPoint(self.model, self.model.rounded(x * self.units.variables))

    def multipliers(self, y: Floats) -> Floats:
        """Return a solver's multipliers in the model's units."""
        return y * self.units.objective / self.units.rows

    def errors(self, x: Floats, y: Floats | None = None, sizes: Floats | None = None) -> Errors:
        """Judge the point x by the independent check.

        Without the multipliers y, only feasibility is judged. `sizes` replace the variables' units in that.
        """
        y = None if y is None else self.multipliers(y)
        point = self.point(x)
        if self.model.has_integers:
            point = LinearPoint(big_m.as_constants(self.model, point.x, self.units.rows), point.x)
        return Judgement(point, y, self.units.variables if sizes is None else sizes, self.tolerance).errors()

    def allowed_gap(self, x: Floats) -> float:
        """Return how far a bound may lie from the objective at x. A constant term does not widen it."""
        program = self.program
        terms = program.total(np.abs(program.cost * x))
        size = np.clip(abs(LinearPoint(program, x).objective), _CANCELLED * terms, terms)
        return self.tolerance * max(float(size), _CANCELLED)


#: A solver, which may claim more than is so. Its integers should come back unrounded.
type Run = Callable[[Attempt], Result]
