"""Solves with the Newton system at a solution, which is the matrix of the implicit function theorem."""

import numpy as np

from .arrays import Floats
from .check.conditioning import COMFORTABLE, Conditioning, conditioning_at
from .check.rescaled import rescaled
from .ipm.at_solution import FINAL_BARRIER, problem_at
from .ipm.newton import NewtonSystem
from .ipm.refinement import Step
from .kkt.schur import SchurSystem
from .nlp import BlockNLP, Point

_SMALLEST_SLACK = 1e-14  # for a bound that the point lies on
_LEAST_CURVATURE = 1e-12  # for a variable that nothing holds
_EXACT = 1e-10  # the relative residual up to which a solve needs no shifts


class _AnyInertia(NewtonSystem):
    """The theorem needs a regular matrix, not a minimum."""

    #: Of the matrix with no shifts: whether it is regular, and whether the factors at hand are its own.
    _is_regular, _is_unshifted = True, False

    def solved(self, rw: Floats, rc: Floats) -> Step | None:
        """Shifts are the last resort, since one of any fixed size is large in some model's units."""
        was_regular = self._is_regular
        if was_regular and not self._is_unshifted:
            self._is_regular = self._is_unshifted = super()._factor(self._sigma, 0.0) is not None
        if self._is_regular and (found := self._solve(rw, rc, refine=True)) and found[1] <= _EXACT:
            return found[0]
        self._is_unshifted = False
        return (None if was_regular else self.again(rw, rc)) or self.step(rw, rc)

    def _factor(self, diagonal: Floats, row_shift: float) -> int | None:
        diagonal = np.append(diagonal[: self._problem.n] + _LEAST_CURVATURE, diagonal[self._problem.n :])
        return (
            None if super()._factor(diagonal, max(row_shift, self._row_shift)) is None else int(self.n_rows)
        )


class SolvedSystem:
    """It is factored once, with the pivots of the solver's `analysis` if that is given.

    It works in the units of the solve's `conditioning`, unless the solution has outgrown them.
    """

    def __init__(self, nlp: BlockNLP, x: Floats, y: Floats, analysis: object, conditioning: object) -> None:
        if not isinstance(conditioning, Conditioning) or nlp.comm.norm(x / conditioning.sizes) > COMFORTABLE:
            conditioning = conditioning_at(Point(nlp, x))
        units = conditioning.units
        self._units = variables, rows, objective = units or (1.0, 1.0, 1.0)
        if units is not None:
            nlp, x, y = rescaled(nlp, units), x / variables, y * rows / objective
        point = Point(nlp, x)
        self._problem, sigma = problem_at(point, y, _SMALLEST_SLACK)
        kept = analysis if isinstance(analysis, SchurSystem) and analysis.is_explicit_for(nlp) else None
        kkt = SchurSystem(nlp, "explicit") if nlp.comm.any(kept is None) or kept is None else kept
        self._newton = _AnyInertia(self._problem, kkt)
        self._newton.load(point, y / self._problem.row_scales, sigma, FINAL_BARRIER)

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats] | None:
        """None if the matrix is too near to singular."""
        problem, (variables, rows, objective) = self._problem, self._units
        row_factors = problem.row_scales / rows
        side = np.append(rx * variables / objective, np.zeros(len(problem.extras)))
        step = self._newton.solved(side, ry * row_factors)
        return step and (step[0][: problem.n] * variables, step[1] * row_factors * objective)
