"""The Newton system at a solution, for which no barrier loop need have run.

    ┌ H + Σ   Jᵀ ┐ ┌ dx ┐   ┌ rx ┐
    └ J       −D ┘ └ dy ┘ = └ ry ┘

Σ is a bound's multiplier over its slack, and D an inequality's slack over its multiplier. So an active one
holds nearly rigidly and an inactive one hardly at all, with no threshold between the two.
"""

import numpy as np

from ..arrays import Floats
from ..nlp import Point
from .problem import BarrierProblem
from .selection import Selection

#: The barrier parameter that sizes any shift on the rows.
FINAL_BARRIER = 1e-9


def problem_at(point: Point, y: Floats, smallest_slack: float) -> tuple[BarrierProblem, Floats]:
    """The problem for a `NewtonSystem`, and the Σ of its variables and slacks."""
    nlp = point.nlp
    rows = np.flatnonzero(nlp.row_lower != nlp.row_upper)
    # Each row has slopes of about 1, so that one shift suits them all.
    norms = point.row_gradient_norms()
    scales: Floats = 1 / np.where(np.isfinite(norms) & (norms > 0), norms, 1.0)
    bound_multipliers = np.append(point.gradient + point.jacobian_transpose(y), -y[rows])
    values = np.append(point.x, point.constraints[rows])
    lower, upper = np.append(nlp.lower, nlp.row_lower[rows]), np.append(nlp.upper, nlp.row_upper[rows])
    slacks = np.where(bound_multipliers > 0, values - lower, upper - values)
    sigma = np.abs(bound_multipliers) / np.maximum(slacks, smallest_slack)
    sigma[len(point.x) :] /= scales[rows] ** 2
    extras, no_costs = Selection(rows, len(rows)), np.zeros(len(rows))
    return BarrierProblem(nlp, 1.0, scales, np.zeros(len(y)), extras, no_costs, lower, upper), sigma
