"""The interior-point method's Newton system at a solution, which is the matrix of the implicit function theorem.

    ┌ H + Σ   Jᵀ ┐ ┌ dx ┐   ┌ rx ┐
    └ J       −D ┘ └ dy ┘ = └ ry ┘

Σ is a bound's multiplier over its gap, and D an inequality's gap over its multiplier. So an active bound or row holds
nearly rigidly and an inactive one hardly at all, with no threshold between the two.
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
    """The theorem needs a regular matrix, and not a minimum."""

    def _factor(self, diagonal: Floats, row_shift: float) -> int | None:
        return None if super()._factor(diagonal, row_shift) is None else int(self.n_rows)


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
        self._n, self._slacks = len(x), np.zeros(len(rows))
        problem = Problem(nlp, 1.0, np.ones(len(y)), np.zeros(len(y)), Selection(rows, len(rows)), self._slacks, lower, upper)
        kept = analysis if isinstance(analysis, SchurSystem) and analysis.is_explicit_for(nlp) else None
        kkt = SchurSystem(nlp, "explicit") if nlp.comm.any(kept is None) or kept is None else kept
        self._newton, self._factored = _AnyInertia(problem, kkt), False
        self._newton.load(point, y, sigma, _BARRIER)

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats] | None:
        """None if the matrix is too near to singular."""
        rw = np.append(rx, self._slacks)
        step = (self._newton.again(rw, ry) if self._factored else None) or self._newton.step(rw, ry)
        self._factored = step is not None
        return step and (step[0][: self._n], step[1])
