"""Tells a minimum from a saddle or a maximum, and finds the way off one.

At a minimum, the Hessian of the Lagrangian is positive semidefinite along the active constraints. The inertia
of the KKT matrix shows that, without an eigenvalue being computed (Nocedal and Wright, 2006, section 16.2).
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Floats, unequal_steps
from ..ipm.at_solution import SystemAtSolution
from ..kkt.interface import KKTSystem
from ..nlp import Point
from .inflections import NOISE, STEP
from .plateaus import flat_change

# Curvature is negligible if a move of each variable's own size gains less than this share of a typical term.
_NEGLIGIBLE_GAIN = 1e-5
# Nor does it count below this share of a variable's other curvature, which the multipliers' errors can cause.
_NEGLIGIBLE_SHARE = 1e-9
# A bound that the point lies on holds it as one at this distance would.
_SMALLEST_SLACK = 1e-9
# A flat direction stands out so far from the rest that few iterations find it.
_INVERSE_ITERATIONS = 3


class WayOn(NamedTuple):
    """A step along which the objective curves downwards, or hardly curves at all."""

    step: Floats
    is_saddle: bool


def lowest_curvature(
    point: Point, y: Floats, kkt: KKTSystem, sizes: Floats, curvatures: Floats, cost: float
) -> WayOn | None:
    """None at a minimum, unless that is flat and the NLP `may_have_plateaus`.

    `sizes` and `curvatures` are as in `Judgement`, and `cost` is a typical term of the objective.
    """
    comm = point.nlp.comm
    # A variable that is zero may be large by nature. Its curvature then says how far it has to move.
    natural = np.where(curvatures > 0, np.sqrt(cost / curvatures), 0.0)
    sizes = np.maximum(
        sizes, np.minimum(natural * _is_zero(point.x, sizes), point.nlp.upper - point.nlp.lower)
    )
    newton = SystemAtSolution(point, y, kkt, _SMALLEST_SLACK)
    cost = gain_unit(point, cost)
    newton.sigma.x[:] += _NEGLIGIBLE_GAIN * cost / sizes**2 + _NEGLIGIBLE_SHARE * curvatures
    # An iterative method sees negative curvature only if the right side has a part along it.
    newton.set_side(unequal_steps(1 / sizes), 0.0)
    newton.system.tolerance = 1e-3 * comm.norm(newton.rw.x)
    if not newton.finds_step(False):
        return None
    if newton.met_negative_curvature:
        newton.find_lowest_curvature(np.append(sizes, np.ones(len(newton.rw.extras))))
        return WayOn(STEP * newton.rw.x / comm.norm(newton.rw.x / sizes), True)
    if not point.nlp.may_have_plateaus:
        return None
    # Inverse iteration, in moves relative to the sizes. Only a variable with curvature can have a plateau.
    weights, flat = point.nlp.curved / sizes, flat_change(point, cost)
    for _ in range(_INVERSE_ITERATIONS):
        if not (growth := comm.norm(newton.dw.x * weights)) * flat > 1:
            return None
        newton.set_side(newton.dw.x * weights**2 / growth, 0.0)
        newton.solve(False)
    return WayOn(newton.dw.x / comm.norm(newton.dw.x * weights), False)


def gain_unit(point: Point, cost: float) -> float:
    """A typical term's `cost`, unless the objective is smaller: a secant overstates a sharp well."""
    return min(max(abs(point.objective), _NEGLIGIBLE_SHARE * cost), cost)


def is_plainly_convex(point: Point, y: Floats, margins_needed: Floats) -> bool:
    """Whether every block's Hessian is diagonally dominant, as that of a linear or a separable model is.

    A variable that has second derivatives must be so by its margin.
    """
    plain = True
    for batch in point.nlp.batches:
        rows, columns = batch.model.hessian_sparsity()
        if plain and len(rows):
            hessian, apart = batch.model.hessian(batch.inputs(point.x), batch.rows(y)), rows != columns
            margins = np.zeros((batch.model.n_columns, batch.lanes))
            margins[rows[~apart]] = hessian[~apart]
            for ends in rows[apart], columns[apart]:
                np.subtract.at(margins, ends, np.abs(hessian[apart]))
            plain = bool((margins >= batch.columns(margins_needed * point.nlp.curved)).all())
    return not point.nlp.comm.any(not plain)


def _is_zero(x: Floats, sizes: Floats) -> Bools:
    return np.abs(x) <= NOISE * sizes
