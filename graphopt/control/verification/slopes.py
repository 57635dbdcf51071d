"""The chain rule on enclosures: bounds on an operation's derivative, from those on its operands'."""

from collections.abc import Sequence

import numpy as np

from ...compile.expressions.functions import FUNCTIONS, Curve, Quotient
from .affine import PAD, Affine, outward
from .relaxations import ONE_JOINT_WIDTH, choice, enclose, knots_of, power, power_curve


def chain_rule(name: str | tuple[str, float], values: Sequence[Affine], slopes: Sequence[Affine]) -> Affine:
    """Enclose the derivative of an operation that `relaxations.operation` knows. A jump gives NaN."""
    match name:
        case "**", float(exponent):
            return _slope_range(power_curve(exponent), values[0]).times(slopes[0])
        case "<" | "<=" | "==" | "!=":
            # The choice that reads a comparison is what jumps.
            return slopes[0] * 0.0
        case "*":
            return values[0].times(slopes[1]) + values[1].times(slopes[0])
        case "if":
            return choice(values[0], slopes[1], slopes[2], jumps=False)
    (x,), enclosure = values, FUNCTIONS[str(name)].enclosure
    if isinstance(enclosure, Quotient):
        top, bottom = enclosure.numerator, enclosure.denominator
        difference = _slope_range(top, x).times(enclose(bottom, x)) - _slope_range(bottom, x).times(
            enclose(top, x)
        )
        return difference.times(power(enclose(bottom, x), -2.0)).times(slopes[0])
    assert isinstance(enclosure, Curve)
    return _slope_range(enclosure, x).times(slopes[0])


def _slope_range(curve: Curve, x: Affine) -> Affine:
    """A curve's slope is monotone between its joints, so it is least and greatest at the knots."""
    slopes = curve.slope(knots_of(curve, x))
    least, greatest = outward(slopes.min(axis=0), slopes.max(axis=0))
    if curve.periodic:
        steepest = np.abs(curve.slope(np.arange(4) * np.pi / 2)).max()
        wide, blur = x.upper - x.lower > ONE_JOINT_WIDTH, PAD * x.size
        least, greatest = np.where(wide, -steepest, least - blur), np.where(wide, steepest, greatest + blur)
    return Affine.box(least, greatest)
