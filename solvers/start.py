"""Starting points that both solvers can take a first step from."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .arrays import Bools, Floats
from .jit.functions import jitable
from .nlp import BlockNLP, Point

#: How far inside its bounds a cold start is moved.
BOUND_PUSH = 1e-2
# Tried in turn for variables that have no value, until the model can be evaluated.
_GUESSES = (1.0, 0.5, 0.1, 10.0, -1.0, 1e3, 1e-3, -10.0)
# After a change of data that violates a row by this share of its terms, old multipliers mislead.
_LARGE_CHANGE = 0.3


@dataclass(frozen=True)
class WarmStart:
    """A point near a solution, with its multipliers and a barrier parameter that suits it."""

    x: Floats
    multipliers: Floats
    #: Positive at a lower bound and negative at an upper one.
    bound_multipliers: Floats
    barrier: float
    #: How far inside its bounds the point is to be moved.
    push: float
    #: If finite, a better start can be had. Then a solve gives up, rather than restore feasibility,
    #: take short steps, or go on with an objective above this.
    ceiling: float = np.inf


@jitable
def push_inside(values: Floats, lower: Floats, upper: Floats, push: float = BOUND_PUSH) -> Floats:
    """Move values strictly inside their bounds, by IPOPT's rule."""
    width = upper - lower
    low = lower + push * np.minimum(np.maximum(1.0, np.abs(lower)), width)
    high = upper - push * np.minimum(np.maximum(1.0, np.abs(upper)), width)
    # An infinite bound gives NaN here, which fmax and fmin pass over.
    return np.fmin(np.fmax(values, low), high)


def starting_point(nlp: BlockNLP) -> Floats:
    """The model's values, with those it lacks chosen where its functions are defined."""
    missing = np.isnan(nlp.start)
    plain = np.clip(np.where(missing, 0.0, nlp.start), nlp.lower, nlp.upper)
    for x in _candidates(nlp, plain, missing & nlp.fragile):
        point = Point(nlp, push_inside(x, nlp.lower, nlp.upper))
        if point.has_values() and point.has_derivatives():
            # No Newton step can mend a violated constraint that is flat, such as x·y = 5 at zero.
            flat = (point.row_gradient_norms() == 0) & (point.row_violations() != 0)
            return _nudged(nlp, x, x == 0) if nlp.comm.any(bool(flat.any())) else x
    return plain


def restart(nlp: BlockNLP, bold: bool = False) -> WarmStart | None:
    """The earlier solution that the NLP starts from, if any, with a barrier to suit the change since.

    A `bold` one has no barrier to speak of. It pays where few bounds can come into play or out of it.
    """
    if nlp.multipliers is None:
        return None
    point = Point(nlp, np.clip(nlp.start, nlp.lower, nlp.upper))
    if not (point.has_values() and point.has_derivatives()):
        return None
    norm, x = nlp.comm.norm, point.x
    gradient = point.gradient + point.jacobian_transpose(nlp.multipliers)
    slacks = np.where(gradient > 0, x - nlp.lower, nlp.upper - x)
    at_bounds = np.where(slacks < np.minimum(np.abs(gradient), BOUND_PUSH), gradient, 0.0)
    scale = point.typical_slope()
    change = max(point.violation, norm(gradient - at_bounds) / max(scale, norm(point.gradient)))

    # After a large change, multipliers that hold the point at its old bounds do more harm than good.
    if norm(point.row_violations() / (1 + point.row_gradient_norms() * norm(x))) > _LARGE_CHANGE:
        return None
    push = float(np.clip((1e-4 if bold else 0.03) * change, 1e-9, BOUND_PUSH))
    return WarmStart(x, nlp.multipliers, at_bounds, 0.0 if bold else scale * push * 0.1, push)


def off_zero(nlp: BlockNLP, x: Floats) -> Floats | None:
    """A start beside x, if some variable is exactly zero there, as at the saddle of a square."""
    return (
        _nudged(nlp, x, x == 0)
        if nlp.comm.any(bool(((x == 0) & (x > nlp.lower) & (x < nlp.upper)).any()))
        else None
    )


def _candidates(nlp: BlockNLP, plain: Floats, free: Bools) -> Iterator[Floats]:
    # A bound on such a variable often marks a singularity, as T ≥ 0 does for exp(−5/T).
    room = np.minimum(1.0, (nlp.upper - nlp.lower) / 2)
    yield np.where(free, np.clip(plain, nlp.lower + room, nlp.upper - room), plain)
    for guess in _GUESSES if nlp.comm.any(bool(free.any())) else ():
        x = np.clip(np.where(free, guess, plain), nlp.lower, nlp.upper)
        yield x
        yield _nudged(nlp, x, free)


def _nudged(nlp: BlockNLP, x: Floats, chosen: Bools) -> Floats:
    """Shift the chosen variables by unequal amounts that do not depend on how blocks fall on ranks."""
    shifts = np.empty(len(x))
    shifts[: nlp.n_border_variables] = np.cos(np.arange(nlp.n_border_variables))
    for batch in nlp.batches:
        batch.own_variables(shifts)[:] = np.sin(np.arange(batch.model.n_variables))[:, None]
    return np.clip(x + chosen * (0.1 + 0.05 * shifts), nlp.lower, nlp.upper)
