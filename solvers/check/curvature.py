"""Tells a minimum from a saddle or a maximum, and finds the way off one.

At a minimum, the Hessian of the Lagrangian is positive semidefinite along the active constraints. The inertia
of the KKT matrix shows that, without an eigenvalue being computed (Nocedal and Wright, 2006, section 16.2).
"""

import numpy as np

from ..arrays import Bools, Floats, unequal_steps
from ..ipm.at_solution import SystemAtSolution
from ..kkt.interface import KKTSystem
from ..nlp import Point
from .optimality import Judgement

# Curvature is negligible if a move of each variable's own size gains less than this share of a typical term.
_NEGLIGIBLE_GAIN = 1e-5
# Nor does it count below this share of a variable's other curvature, which the multipliers' errors can cause.
_NEGLIGIBLE_SHARE = 1e-9
# A bound that the point lies on holds it as one at this distance would.
_SMALLEST_SLACK = 1e-9
# Where the slope fades, as that of x³ does, a solver may stop this share of a size short of the flat point.
_NOISE = 1e-3
_MOST_LENGTHENINGS = 16  # each by a factor of 4
#: The length of a step off a saddle, relative to the variables' sizes.
STEP = 0.05


def way_off_saddle(
    point: Point, y: Floats, kkt: KKTSystem, sizes: Floats, curvatures: Floats, cost: float
) -> Floats | None:
    """A step from which a solver can descend further, or None at a minimum.

    `sizes` and `curvatures` are as in `Judgement`, and `cost` is a typical term of the objective.
    """
    comm = point.nlp.comm
    # A variable that is zero may be large by nature. Its curvature then says how far it has to move.
    natural = np.where(curvatures > 0, np.sqrt(cost / curvatures), 0.0)
    sizes = np.maximum(
        sizes, np.minimum(natural * _is_zero(point.x, sizes), point.nlp.upper - point.nlp.lower)
    )
    newton = SystemAtSolution(point, y, kkt, _SMALLEST_SLACK)
    # A secant overstates the terms of a sharp well that lies far from zero, as the objective's value shows.
    cost = float(np.clip(abs(point.objective), _NEGLIGIBLE_SHARE * cost, cost))
    newton.sigma.x[:] += _NEGLIGIBLE_GAIN * cost / sizes**2 + _NEGLIGIBLE_SHARE * curvatures
    # An iterative method sees negative curvature only if the right side has a part along it.
    newton.set_side(unequal_steps(1 / sizes), 0.0)
    newton.system.tolerance = 1e-3 * comm.norm(newton.rw.x)
    if not (newton.finds_step(False) and newton.met_negative_curvature):
        return None
    newton.find_lowest_curvature(np.append(sizes, np.ones(len(newton.rw.extras))))
    direction = newton.rw.x
    return STEP * direction / comm.norm(direction / sizes)


def is_plainly_convex(point: Point, y: Floats) -> bool:
    """Whether every block's Hessian is diagonally dominant, as that of a linear or a separable model is."""
    plain = True
    for batch in point.nlp.batches:
        rows, columns = batch.model.hessian_sparsity()
        if plain and len(rows):
            hessian, apart = batch.model.hessian(batch.inputs(point.x), batch.rows(y)), rows != columns
            margins = np.zeros((batch.model.n_columns, batch.lanes))
            margins[rows[~apart]] = hessian[~apart]
            for ends in rows[apart], columns[apart]:
                np.subtract.at(margins, ends, np.abs(hessian[apart]))
            plain = bool((margins >= 0).all())
    return not point.nlp.comm.any(not plain)


def may_be_on_plateau(point: Point, y: Floats, sizes: Floats | float) -> bool:
    """Whether some variable with curvature may have no slope at all."""
    flat, comm = ((point.gradient == 0) | _is_zero(point.x, sizes)) & point.nlp.curved, point.nlp.comm
    if not comm.any(bool(flat.any())):
        return False
    return comm.any(bool((point.jacobian_transpose(np.abs(y), absolute=True)[flat] == 0).any()))


def _is_zero(x: Floats, sizes: Floats | float) -> Bools:
    return np.abs(x) <= _NOISE * sizes


def way_off_plateau(point: Point, judgement: Judgement) -> Floats | None:
    """A step downhill in variables that have no slope at all, as x³ has none at zero, or None."""
    nlp = point.nlp
    no_slope = _NOISE**2 * judgement.curvatures * judgement.sizes
    flat = (judgement.slopes <= no_slope) & (judgement.curvatures > 0)
    if not nlp.comm.any(bool(flat.any())):
        return None
    sizes = STEP * np.minimum(judgement.sizes, nlp.upper - nlp.lower) * flat
    for steps in sizes, -sizes, unequal_steps(sizes), -unequal_steps(sizes):
        steps = np.clip(point.x + steps, nlp.lower, nlp.upper) - point.x
        downhill = np.where(point.moved_to(point.x + steps).gradient * steps < 0, steps, 0.0)
        if nlp.comm.any(bool(downhill.any())):
            lower = point.moved_to(point.x + downhill)
            if lower.objective < point.objective and lower.violation <= point.violation:
                return _lengthened(point, downhill)
    return None


def _lengthened(point: Point, step: Floats) -> Floats:
    """A step downhill, made longer while that pays, since a flat variable's size is not known."""
    nlp, reached = point.nlp, point.moved_to(point.x + step)
    for _ in range(_MOST_LENGTHENINGS):
        further = point.moved_to(np.clip(point.x + 4 * (reached.x - point.x), nlp.lower, nlp.upper))
        if not (further.objective < reached.objective and further.violation <= point.violation):
            break
        reached = further
    return reached.x - point.x
