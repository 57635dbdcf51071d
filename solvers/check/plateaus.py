"""Finds the way off a plateau, where the slopes are too small to show that the objective can still fall far.

A fit such as V s / (K + s) has one wherever K is far above the data, since only V / K then matters. Its edge
may be many orders of magnitude away, and no derivative can see that far. So the Lagrangian is sampled along
*rays*, on which each variable is multiplied by a power of one factor.
"""

from collections.abc import Iterator

import numpy as np

from ..arrays import Floats
from ..nlp import Point
from .optimality import Judgement

# A move is flat if going the variables' own size along it changes less than this share of the objective.
_FLAT = 1e-3
# A ray covers the orders of magnitude between a start of 1 and nearly any quantity in SI units.
_MOST_DECADES = 20
# The dip at a plateau's edge is about a decade wide.
_SAMPLES_IN_A_DECADE = 2
# A ray has left the plateau once the Lagrangian has risen by this share of the objective.
_EDGE = 0.1
# A fall of less than this share of a typical term is not worth another solve,
_LEAST_FALL = 1e-5
# and this share of the objective's value may be rounding.
_ROUNDING = 1e-11
# A variable that a flat direction moves by this much more than its value is passing zero,
_LARGEST_POWER = 4.0
# and one that it moves by this much less is at rest.
_SMALLEST_POWER = 1e-2
# The powers are mostly whole or half numbers. Over many decades, their last digits matter.
_POWER_ERROR = 1e-2
_BOX = 30.0  # a factor to either side of the edge
_MOST_IDLE = 8  # variables that get a ray of their own


def flat_change(point: Point, cost: float) -> float:
    """The objective's change below which a move is flat. On a plateau, a term's `cost` may have faded."""
    return _FLAT * max(
        cost, abs(point.objective) / point.nlp.comm.sum(float(point.nlp.owned_variables.sum()))
    )


def edge_of_plateau(
    point: Point, y: Floats, judgement: Judgement, direction: Floats, cost: float
) -> Floats | None:
    """A start from which a solver should reach a lower objective, or None. It is collective.

    The objective is flat along the `direction`, which keeps to the constraints. `cost` is a typical term of
    it.
    """
    best, lowest = None, -max(_LEAST_FALL * min(cost, abs(point.objective)), _ROUNDING * abs(point.objective))
    for origin, powers in _rays(point, judgement, direction, flat_change(point, cost)):
        for way in powers, -powers:
            for x, change in _samples(point, y, origin, way, max(cost, abs(point.objective))):
                if change < lowest:
                    best, lowest = x, change
    return best


def box_around(edge: Floats, flat: Point) -> tuple[Floats, Floats]:
    """Bounds that keep each variable which a ray has moved near its value at the edge."""
    ends, has_moved = np.sort([edge / _BOX, edge * _BOX], axis=0), edge != flat.x
    return np.where(has_moved, ends[0], -np.inf), np.where(has_moved, ends[1], np.inf)


def _rays(
    point: Point, judgement: Judgement, direction: Floats, flat: float
) -> Iterator[tuple[Floats, Floats]]:
    """Each ray's origin and powers: for the direction, and for each variable that has no effect by itself."""
    nlp, sizes = point.nlp, judgement.sizes
    relative = np.where(point.x != 0, direction / point.x, 0.0)
    moves = np.abs(direction / sizes)
    if leading := nlp.comm.norm(relative * (moves >= nlp.comm.norm(moves) / 2)):
        powers = relative / leading
        powers[(np.abs(powers) > _LARGEST_POWER) | (np.abs(powers) < _SMALLEST_POWER)] = 0.0
        rounded = np.round(2 * powers) / 2
        powers = np.where(np.abs(powers - rounded) < _POWER_ERROR, rounded, powers)
        yield point.x, powers
        # A valley that leads out to infinity comes back from the other side.
        yield np.where(powers % 2 == 1, -point.x, point.x), powers
    is_idle = ((judgement.slopes + judgement.curvatures * sizes) * sizes < flat) & nlp.curved & (point.x != 0)
    # All ranks hold the border alike, and that is where a fit's parameters are.
    for place in np.flatnonzero(is_idle[: nlp.n_border_variables if nlp.comm.size > 1 else None])[
        :_MOST_IDLE
    ]:
        yield point.x, (np.arange(len(sizes)) == place).astype(float)


def _samples(
    point: Point, y: Floats, origin: Floats, powers: Floats, size: float
) -> Iterator[tuple[Floats, float]]:
    """Points along a ray, each with the Lagrangian's change, which is the objective's if the rows are met."""
    nlp, is_inequality = point.nlp, point.nlp.row_lower < point.nlp.row_upper
    for step in range(1, _MOST_DECADES * _SAMPLES_IN_A_DECADE + 1):
        x = origin * 10 ** (powers * step / _SAMPLES_IN_A_DECADE)
        if nlp.comm.any(bool(((x < nlp.lower) | (x > nlp.upper)).any())):
            return
        moved = point.moved_to(x)
        of_rows = (y * (moved.constraints - point.constraints))[nlp.owned_constraints]
        change = moved.objective - point.objective + nlp.comm.sum(float(of_rows.sum()))
        if (
            not change < _EDGE * size
            or nlp.comm.norm(moved.row_violations()[is_inequality]) > point.violation
        ):
            return
        yield x, change
        if change < -size:
            return
