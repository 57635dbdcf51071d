"""Finds the way down from a point where some variables have no slope at all, as x³ has none at zero."""

import numpy as np

from ..arrays import Floats
from ..jit.functions import jitable
from ..jit.vectors import each, where
from ..nlp import Point
from .optimality import Judgement
from .passes import blank, has_any, varied

#: Where the slope fades, a solver may stop this share of a size short of the flat point.
NOISE = 1e-3
#: The length of a step off a stationary point, relative to the variables' sizes.
STEP = 0.05
_MOST_LENGTHENINGS = 16  # each by a factor of 4


def way_off_inflection(point: Point, judgement: Judgement) -> Floats | None:
    """A step downhill, or None."""
    step = step_downhill(point, judgement.sizes, judgement.slopes, judgement.curvatures)
    return _lengthened(point, step) if has_any(point, step) else None


@jitable
def step_downhill(point: Point, sizes: Floats, slopes: Floats, curvatures: Floats) -> Floats:
    """It is zero if there is none. The arguments are as in `Judgement`."""
    x, lower, upper = point.x, point.nlp.lower, point.nlp.upper
    lengths, step = blank(point, x), blank(point, x)
    for i in each(x):
        is_flat = (slopes[i] <= NOISE**2 * curvatures[i] * sizes[i]) & (curvatures[i] > 0)
        lengths[i] = where(is_flat, STEP * np.minimum(sizes[i], upper[i] - lower[i]), 0.0)
    if not has_any(point, lengths):
        return lengths
    unequal = varied(point, lengths)
    for attempt in range(4):
        sign, steps, ahead = (
            (-1.0 if attempt % 2 else 1.0),
            lengths if attempt < 2 else unequal,
            blank(point, x),
        )
        for i in each(x):
            ahead[i] = np.minimum(np.maximum(x[i] + sign * steps[i], lower[i]), upper[i])
        gradient, downhill = point.moved_to(ahead).gradient, blank(point, x)
        for i in each(x):
            step[i] = where(gradient[i] * (ahead[i] - x[i]) < 0, ahead[i] - x[i], 0.0)
            downhill[i] = x[i] + step[i]
        if has_any(point, step):
            reached = point.moved_to(downhill)
            if reached.objective < point.objective and reached.violation <= point.violation:
                return step
    for i in each(x):
        step[i] = 0.0
    return step


def _lengthened(point: Point, step: Floats) -> Floats:
    """A step downhill, made longer while that pays, since a flat variable's size is not known."""
    nlp, reached = point.nlp, point.moved_to(point.x + step)
    for _ in range(_MOST_LENGTHENINGS):
        further = point.moved_to(np.clip(point.x + 4 * (reached.x - point.x), nlp.lower, nlp.upper))
        if not (further.objective < reached.objective and further.violation <= point.violation):
            break
        reached = further
    return reached.x - point.x
