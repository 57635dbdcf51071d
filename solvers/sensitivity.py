"""The Newton system at a solution, which is the matrix of the implicit function theorem.

    ┌ H + Σ   Jᵀ ┐ ┌ dx ┐   ┌ rx ┐
    └ J       −D ┘ └ dy ┘ = └ ry ┘

Σ is a bound's multiplier over its slack, and D an inequality's slack over its multiplier. So an active one
holds nearly rigidly and an inactive one hardly at all, with no threshold between the two.
"""

import numpy as np

from .arrays import Floats
from .ipm.newton import NewtonSystem, Step
from .ipm.problem import BarrierProblem
from .ipm.selection import Selection
from .kkt.schur import SchurSystem
from .nlp import BlockNLP, Point

_SMALLEST_SLACK, _LEAST_CURVATURE, _BARRIER, _EXACT = 1e-14, 1e-12, 1e-9, 1e-10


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
    """It is factored once, with the pivots of the solver's `analysis` if that is given."""

    def __init__(self, nlp: BlockNLP, x: Floats, y: Floats, analysis: object) -> None:
        point, rows = Point(nlp, x), np.flatnonzero(nlp.row_lower != nlp.row_upper)
        bound_multipliers = np.append(point.gradient + point.jacobian_transpose(y), -y[rows])
        values = np.append(x, point.constraints[rows])
        lower, upper = np.append(nlp.lower, nlp.row_lower[rows]), np.append(nlp.upper, nlp.row_upper[rows])
        slacks = np.where(bound_multipliers > 0, values - lower, upper - values)
        sigma = np.abs(bound_multipliers) / np.maximum(slacks, _SMALLEST_SLACK)
        # Each row has slopes of about 1, so that one shift suits them all.
        norms = point.row_gradient_norms()
        self._scales: Floats = 1 / np.where(np.isfinite(norms) & (norms > 0), norms, 1.0)
        sigma[len(x) :] /= self._scales[rows] ** 2
        self._n, self._zeros = len(x), np.zeros(len(rows))
        problem = BarrierProblem(
            nlp, 1.0, self._scales, np.zeros(len(y)), Selection(rows, len(rows)), self._zeros, lower, upper
        )
        kept = analysis if isinstance(analysis, SchurSystem) and analysis.is_explicit_for(nlp) else None
        kkt = SchurSystem(nlp, "explicit") if nlp.comm.any(kept is None) or kept is None else kept
        self._newton = _AnyInertia(problem, kkt)
        self._newton.load(point, y / self._scales, sigma, _BARRIER)

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats] | None:
        """None if the matrix is too near to singular."""
        step = self._newton.solved(np.append(rx, self._zeros), ry * self._scales)
        return step and (step[0][: self._n], step[1] * self._scales)
