"""Tells a variable that is zero from one that is only small, so that each is judged by the right size.

A solver leaves a zero at some tiny value, which has no correct digits and needs none. A quantity in small
units looks the same, and needs them all. The two part when the value is set to zero exactly: only a true
quantity is then missed, by a row or by the objective.
"""

import numpy as np

from ..arrays import Floats
from ..jit.functions import jitable
from ..jit.vectors import each, where
from ..nlp import excess
from .evaluation import Evaluation
from .passes import blank, has_any, magnitudes, sum_of

_SMALL = 1e-2  # the share of its unit below which a value may be a zero
_MISSED = 1e-2  # the share of its terms by which a row or a gradient must then be off
_LEEWAY = 3.0  # a factor on the size that a row shows
_ROUNDING = 1e-14  # the share of its unit below which a size is itself a rounding error
# Where other values or a box bear the units out, data below this share is noise, as solar power at night is.
_NOISE = 1e-8
_PASSES = 3  # each follows the rows one step further from where a small size is known


@jitable
def variable_sizes(
    point: Evaluation, y: Floats | None, units: Floats, doubts_units: bool
) -> tuple[Floats, Floats]:
    """The size to judge each variable by, and a 1 for each that is a true quantity far below its units."""
    x, lower, upper = point.x, point.nlp.lower, point.nlp.upper
    assumed, floors, marks = blank(point, x), blank(point, x), blank(point, x)
    for i in each(x):
        assumed[i] = floors[i] = np.minimum(units[i], np.maximum(np.abs(lower[i]), np.abs(upper[i])))
        is_ordinary = (np.abs(x[i]) >= _SMALL * assumed[i]) | (upper[i] - lower[i] <= assumed[i] / _SMALL)
        marks[i] = is_ordinary & (lower[i] < upper[i])
    least = where(sum_of(point, marks) > 0, _NOISE, _ROUNDING)
    for _ in range(_PASSES if doubts_units else 0):
        without_small = blank(point, x)
        for i in each(x):
            marks[i] = np.abs(x[i]) < _SMALL * floors[i]
            without_small[i] = where(marks[i] > 0, np.minimum(np.maximum(0.0, lower[i]), upper[i]), x[i])
        if not has_any(point, marks):
            break
        zeroed = point.moved_to(without_small)
        shown = _shown_by_rows(point, zeroed)
        if y is not None:
            _show_wanted(point, zeroed, y, shown)
        for i in each(x):
            shrinks = (
                (marks[i] > 0)
                & (shown[i] < _SMALL * floors[i])
                & (shown[i] > least * np.minimum(assumed[i], 1.0))
            )
            marks[i], floors[i] = shrinks, where(shrinks, shown[i], floors[i])
        if not has_any(point, marks):
            break
    for i in each(x):
        marks[i] = floors[i] < assumed[i]
        floors[i] = np.maximum(np.abs(x[i]), floors[i])
    return floors, marks


@jitable
def _shown_by_rows(point: Evaluation, zeroed: Evaluation) -> Floats:
    """How large each variable would have to be to make up for what the rows lack without the small ones."""
    nlp, rows, weights = point.nlp, zeroed.constraints, blank(point, zeroed.constraints)
    own_terms = point.term_sizes(magnitudes(point, point.x))
    other_terms = point.term_sizes(magnitudes(point, zeroed.x))
    for j in each(rows):
        lack = np.abs(excess(rows[j], nlp.row_lower[j], nlp.row_upper[j]))
        # A row that has no value at zero, such as a logarithm's, cannot do without its own terms.
        lack = where(lack < np.inf, lack, own_terms[j])
        terms = lack + other_terms[j]
        weights[j] = where(lack > _MISSED * terms, 1 / terms, 0.0)
    felt, shown = point.jacobian_transpose(weights, True), blank(point, point.x)
    for i in each(felt):
        shown[i] = _LEEWAY / felt[i]
    return shown


@jitable
def _show_wanted(point: Evaluation, zeroed: Evaluation, y: Floats, shown: Floats) -> None:
    """A variable is no larger than its value if the objective would draw it back to that from zero."""
    x, zeroed_x, slopes = point.x, zeroed.x, zeroed.gradient
    of_rows, sizes_of_rows = (
        point.jacobian_transpose(y, False),
        point.jacobian_transpose(magnitudes(point, y), True),
    )
    for i in each(x):
        pull = -(slopes[i] + of_rows[i]) * np.sign(x[i] - zeroed_x[i])
        is_wanted = (slopes[i] != 0) & (pull >= _MISSED * (np.abs(slopes[i]) + sizes_of_rows[i]))
        shown[i] = where(is_wanted, np.minimum(shown[i], np.abs(x[i])), shown[i])
