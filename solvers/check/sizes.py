"""Tells a variable that is zero from one that is only small, so that each is judged by the right size.

A solver leaves a zero at some tiny value, which has no correct digits and needs none. A quantity in small
units looks the same, and needs them all. The two part when the value is set to zero exactly: only a true
quantity is then missed, by a row or by the objective.
"""

import numpy as np

from ..arrays import Bools, Floats
from ..nlp import excess
from .evaluation import Evaluation

_SMALL = 1e-2  # the share of its unit below which a value may be a zero
_MISSED = 1e-2  # the share of its terms by which a row or a gradient must then be off
_LEEWAY = 3.0  # a factor on the size that a row shows
_ROUNDING = 1e-14  # the share of its unit below which a size is itself a rounding error
# Where other values or a box bear the units out, data below this share is noise, as solar power at night is.
_NOISE = 1e-8
_PASSES = 3  # each follows the rows one step further from where a small size is known


def variable_sizes(
    point: Evaluation, y: Floats | None, units: Floats | float, doubts_units: bool
) -> tuple[Floats, Bools]:
    """The size to judge each variable by, and which are true quantities far below their units."""
    nlp, x = point.nlp, np.abs(point.x)
    assumed = floors = np.minimum(units, np.maximum(np.abs(nlp.lower), np.abs(nlp.upper)))
    is_ordinary = ((x >= _SMALL * assumed) | (nlp.upper - nlp.lower <= assumed / _SMALL)) & (
        nlp.lower < nlp.upper
    )
    n_ordinary = nlp.comm.add_up(np.atleast_1d(is_ordinary.sum(axis=0, dtype=float)))
    least = np.where(n_ordinary > 0, _NOISE, _ROUNDING) * np.minimum(assumed, 1.0)
    for _ in range(_PASSES if doubts_units else 0):
        small = x < _SMALL * floors
        if not nlp.comm.any(bool(small.any())):
            break
        zeroed = point.moved_to(np.where(small, np.clip(0.0, nlp.lower, nlp.upper), point.x))
        shown = _shown_by_rows(point, zeroed)
        if y is not None:
            shown = np.where(_is_wanted(point, zeroed, y), np.minimum(shown, x), shown)
        shrinks = small & (shown < _SMALL * floors) & (shown > least)
        if not nlp.comm.any(bool(shrinks.any())):
            break
        floors = np.where(shrinks, shown, floors)
    return np.maximum(x, floors), floors < assumed


def _shown_by_rows(point: Evaluation, zeroed: Evaluation) -> Floats:
    """How large each variable would have to be to make up for what the rows lack without the small ones."""
    nlp = point.nlp
    lack = np.abs(excess(zeroed.constraints, nlp.row_lower, nlp.row_upper))
    # A row that has no value at zero, such as a logarithm's, cannot do without its own terms.
    lack = np.where(np.isfinite(lack), lack, point.term_sizes(np.abs(point.x)))
    terms = lack + point.term_sizes(np.abs(zeroed.x))
    weights = np.where(lack > _MISSED * terms, 1 / terms, 0.0)
    return _LEEWAY / point.jacobian_transpose(weights, absolute=True)


def _is_wanted(point: Evaluation, zeroed: Evaluation, y: Floats) -> Bools:
    """Which variables the objective would draw back from zero towards their values."""
    slopes = zeroed.gradient
    pull = -(slopes + point.jacobian_transpose(y)) * np.sign(point.x - zeroed.x)
    others = np.abs(slopes) + point.jacobian_transpose(np.abs(y), absolute=True)
    wanted: Bools = (slopes != 0) & (pull >= _MISSED * others)
    return wanted
