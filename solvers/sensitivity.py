"""The Newton system at a solution, which is the matrix of the implicit function theorem.

    ┌ H + Σ   Jᵀ ┐ ┌ dx ┐   ┌ rx ┐
    └ J       −D ┘ └ dy ┘ = └ ry ┘

Σ is a bound's multiplier over its gap, and D an inequality's gap over its multiplier. So an active one
holds nearly rigidly and an inactive one hardly at all, with no threshold between the two.
"""

import numpy as np

from .arrays import Floats
from .ipm.newton import NewtonSystem
from .ipm.problem import Problem
from .ipm.selection import Selection
from .kkt.schur import SchurSystem
from .nlp import BlockNLP, Point

_SMALLEST_GAP, _LEAST_CURVATURE, _BARRIER = 1e-14, 1e-12, 1e-9


class _AnyInertia(NewtonSystem):
    """The theorem needs a regular matrix, not a minimum. Rows are often dependent, so all are shifted."""

    def _factor(self, diagonal: Floats, row_shift: float) -> int | None:
        return (
            None if super()._factor(diagonal, max(row_shift, self._row_shift)) is None else int(self.n_rows)
        )


class SolvedSystem:
    """It is factored once, with the pivots of the solver's `analysis` if that is given."""

    def __init__(self, nlp: BlockNLP, x: Floats, y: Floats, analysis: object) -> None:
        point, rows = Point(nlp, x), np.flatnonzero(nlp.row_lower != nlp.row_upper)
        forces = np.append(point.gradient + point.jacobian_transpose(y), -y[rows])
        values = np.append(x, point.constraints[rows])
        lower, upper = np.append(nlp.lower, nlp.row_lower[rows]), np.append(nlp.upper, nlp.row_upper[rows])
        gaps = np.where(forces > 0, values - lower, upper - values)
        sigma = np.abs(forces) / np.maximum(gaps, _SMALLEST_GAP)
        sigma[: len(x)] += _LEAST_CURVATURE
        # Each row has slopes of about 1, so that one shift suits them all.
        norms = point.row_gradient_norms()
        self._scales: Floats = 1 / np.where(np.isfinite(norms) & (norms > 0), norms, 1.0)
        sigma[len(x) :] /= self._scales[rows] ** 2
        self._n, self._slacks = len(x), np.zeros(len(rows))
        problem = Problem(
            nlp, 1.0, self._scales, np.zeros(len(y)), Selection(rows, len(rows)), self._slacks, lower, upper
        )
        kept = analysis if isinstance(analysis, SchurSystem) and analysis.is_explicit_for(nlp) else None
        kkt = SchurSystem(nlp, "explicit") if nlp.comm.any(kept is None) or kept is None else kept
        self._newton, self._factored = _AnyInertia(problem, kkt), False
        self._newton.load(point, y / self._scales, sigma, _BARRIER)

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats] | None:
        """None if the matrix is too near to singular."""
        rw, ry = np.append(rx, self._slacks), ry * self._scales
        step = (self._newton.again(rw, ry) if self._factored else None) or self._newton.step(rw, ry)
        self._factored = step is not None
        return step and (step[0][: self._n], step[1] * self._scales)
