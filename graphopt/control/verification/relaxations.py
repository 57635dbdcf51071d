"""Encloses nonlinear functions between two parallel lines."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...compile.expressions.functions import FUNCTIONS, Curve, Quotient
from ...errors import ModelError
from ...solvers.arrays import Floats
from .affine import PAD, Affine, outward

#: A range up to this width holds at most one joint of a periodic curve.
ONE_JOINT_WIDTH = 1.5


def knots_of(curve: Curve, x: Affine) -> Floats:
    """Five points across the range of x. The middle one is the curve's joint, if the range holds one."""
    low, high = x.lower, x.upper
    joint = np.ceil(low / (np.pi / 2)) * (np.pi / 2) if curve.periodic else 0.0
    middle = np.where((low < joint) & (joint < high), joint, (low + high) / 2)
    return np.array([low, (low + middle) / 2, middle, (middle + high) / 2, high])


def enclose(curve: Curve, x: Affine) -> Affine:
    """The curve's values over x, between two lines parallel to its chord, or flat ones if they are closer."""
    low, high, knots = x.lower, x.upper, knots_of(curve, x)
    values, size = curve.value(knots), np.maximum(np.abs(low), np.abs(high))
    least, greatest = outward(values.min(axis=0), values.max(axis=0))
    slope = np.where(high > low, (values[-1] - values[0]) / (high - low), 0.0)

    # On each piece, the gap to the chord lies between its values at the ends and its tangents there.
    # An infinite slope gives NaN, and the piece's other tangent then serves alone.
    gaps, slopes = values - slope * knots, curve.slope(knots)
    widths, doubt = np.diff(knots, axis=0), PAD * (np.abs(slopes) + np.abs(slope))
    falling, rising = np.minimum(slopes - slope - doubt, 0), np.maximum(slopes - slope + doubt, 0)
    below = np.fmax(gaps[:-1] + falling[:-1] * widths, gaps[1:] - rising[1:] * widths).min(axis=0)
    above = np.fmin(gaps[:-1] + rising[:-1] * widths, gaps[1:] - falling[1:] * widths).max(axis=0)
    below, above = np.minimum(below, gaps.min(axis=0)), np.maximum(above, gaps.max(axis=0))

    flat = ~(above - below < greatest - least)
    rounding = PAD * np.maximum(np.abs(least), np.abs(greatest))
    if curve.periodic:
        # A joint is known only to the rounding of π, and a wide range may hold two.
        wide, blur = high - low > ONE_JOINT_WIDTH, PAD * size
        least, greatest = (
            np.where(wide, -curve.bound, least - blur),
            np.where(wide, curve.bound, greatest + blur),
        )
        flat, rounding = flat | wide, rounding + blur
    least, greatest = np.maximum(least, -curve.bound), np.minimum(greatest, curve.bound)
    slope, below, above = np.where(flat, [0 * slope, least, greatest], [slope, below, above])
    return _line(x, slope, below, above, rounding, least, greatest)


def _line(
    x: Affine, slope: Floats, below: Floats, above: Floats, rounding: Floats, least: Floats, greatest: Floats
) -> Affine:
    terms = x.terms * slope[:, None]
    terms[:, 0] += (below + above) / 2
    error = ((above - below) / 2 + np.abs(slope) * (x.error + PAD * x.size) + rounding) * (1 + PAD)
    return Affine.within(terms, error, least, greatest)


def square(x: Affine) -> Affine:
    low, high = x.lower, x.upper
    nearest, farthest = np.maximum(0, np.maximum(low, -high)) ** 2, np.maximum(-low, high) ** 2
    return _line(
        x, low + high, -((low + high) ** 2) / 4, -low * high, PAD * farthest, *outward(nearest, farthest)
    )


def power_curve(exponent: float) -> Curve:
    return Curve(lambda t: t**exponent, lambda t: exponent * t ** (exponent - 1) if exponent else 0 * t)


def power(x: Affine, exponent: float) -> Affine:
    return square(x) if exponent == 2 else enclose(power_curve(exponent), x)


def _enclose_quotient(quotient: Quotient, x: Affine) -> Affine:
    return enclose(quotient.numerator, x).times(power(enclose(quotient.denominator, x), -1.0))


def clipped(x: Affine, lower: Floats, upper: Floats) -> Affine:
    """Clipping moves a value by no more than its range reaches outside."""
    lower, upper = lower[:, None], upper[:, None]
    moved = np.maximum(0, np.maximum(lower - x.lower, x.upper - upper))
    ends = np.clip([x.lower, x.upper], lower, upper)
    return Affine.within(x.terms, (x.error + moved) * (1 + PAD), *ends)


def _truth(certain: Floats, possible: Floats, like: Affine) -> Affine:
    poison = 0 * like.radius
    return Affine.concatenate([like[:0], Affine.box(certain + poison, possible + poison)])


def _comparison(difference: Affine, holds: str) -> Affine:
    """1 where the relation to zero holds, and 0 where not. Rounding could tip a difference of exactly 0."""
    low, high = difference.lower, difference.upper
    negative, positive, zero = high < 0, low > 0, (low == 0) & (high == 0)
    certain, impossible = {
        "<": (negative, low >= 0),
        "<=": (high <= 0, positive),
        "==": (zero, negative | positive),
        "!=": (negative | positive, zero),
    }[holds]
    return _truth(certain * 1.0, 1.0 - impossible, difference)


def choice(condition: Affine, then: Affine, otherwise: Affine, jumps: bool) -> Affine:
    """A branch that is certainly not taken may be undefined. Unless `jumps` are allowed, so is a doubt."""
    gap = then - otherwise
    middle = otherwise + gap * 0.5
    either = Affine.within(
        middle.terms,
        (middle.error + np.maximum(-gap.lower, gap.upper) / 2) * (1 + PAD)
        + (0 if jumps else np.nan) * condition.radius,
        np.minimum(then.lower, otherwise.lower),
        np.maximum(then.upper, otherwise.upper),
    )
    true = (condition.lower > 0) | (condition.upper < 0)
    false = (condition.lower == 0) & (condition.upper == 0)
    terms = np.where(true[:, None], then.terms, np.where(false[:, None], otherwise.terms, either.terms))
    first, second, third = ([item.error, item.lower, item.upper] for item in (then, otherwise, either))
    return Affine.within(terms, *np.where(true, first, np.where(false, second, third)))


def operation(name: str | tuple[str, float], jumps: bool) -> Callable[..., Affine]:
    """The function of enclosures for an operator of traced code, or for an elementary function."""
    match name:
        case "**", float(exponent):
            return partial(power, exponent=exponent)
        case "<" | "<=" | "==" | "!=":
            return partial(_comparison, holds=name)
        case "*":
            return Affine.times
        case "if":
            return partial(choice, jumps=jumps)
        case str() if name in FUNCTIONS:
            enclosure = FUNCTIONS[name].enclosure
            if isinstance(enclosure, Curve):
                return partial(enclose, enclosure)
            if isinstance(enclosure, Quotient):
                return partial(_enclose_quotient, enclosure)
    raise ModelError(f"A proof cannot enclose the operation {name!r}")
