"""The Newton system at a solution, for which no barrier loop need have run.

    ┌ H + Σ   Jᵀ ┐ ┌ dx ┐   ┌ rx ┐
    └ J       −D ┘ └ dy ┘ = └ ry ┘

Σ is a bound's multiplier over its slack, and D an inequality's slack over its multiplier. So an active one
holds nearly rigidly and an inactive one hardly at all, with no threshold between the two.
"""

import numpy as np

from ..arrays import Floats
from ..kkt.interface import KKTSystem
from ..nlp import Point
from .functions import Functions, ModelPoint
from .linear_system import LinearSystem
from .newton import NewtonSystem
from .problem import BarrierProblem

# The barrier parameter that sizes any shift on the rows.
_FINAL_BARRIER = 1e-9


class SystemAtSolution(NewtonSystem):
    """It is loaded, and has the Σ of the variables and the slacks. Only Python runs it."""

    def __init__(self, point: Point, y: Floats, kkt: KKTSystem, smallest_slack: float) -> None:
        functions = Functions(point.nlp)
        super().__init__(problem := BarrierProblem(functions), LinearSystem(functions, kkt))
        rows, norms = problem.extras.indices, point.row_gradient_norms()
        # Each row has slopes of about 1, so that one shift suits them all.
        problem.objective_scale = 1.0
        problem.row_scales[:] = 1 / np.where(np.isfinite(norms) & (norms > 0), norms, 1.0)
        bound_multipliers = np.append(point.gradient + point.jacobian_transpose(y), -y[rows])
        values = np.append(point.x, point.constraints[rows])
        slacks = np.where(bound_multipliers > 0, values - problem.lower.w, problem.upper.w - values)
        self.sigma.w[:] = np.abs(bound_multipliers) / np.maximum(slacks, smallest_slack)
        self.sigma.extras[:] /= problem.row_scales[rows] ** 2
        at = ModelPoint(functions)
        at.x[:], at.point = point.x, point
        functions.differentiate(at)
        self.load(at, y / problem.row_scales, _FINAL_BARRIER)

    def set_side(self, rx: Floats, rc: Floats | float) -> None:
        self.rw.x[:], self.rw.extras[:], self.rc[:] = rx, 0.0, rc
