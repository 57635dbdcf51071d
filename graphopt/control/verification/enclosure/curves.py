"""Encloses a function of one argument between two parallel lines.

A curve is monotone, and convex or concave, between its *joints*. So its values and its slopes are extreme at
the ends of those pieces, and its gap to a line has at most one more extremum in each.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from numba import njit

from ....compile.expressions.functions import FUNCTIONS, Curve
from ...policy.activations import ACTIVATIONS
from ...policy.forward import LIMITER_CURVE
from .rounding import PAD


def inner[F: Callable[..., Any]](function: F, **more: Any) -> F:
    """Compile a function that only kernels call. Without wrappers for Python, that is far faster.

    It is inlined by default, since a call would copy the descriptors of all the arrays that it is given.
    """
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    options |= {"forceinline": True, **more}
    return cast(F, njit(function, error_model="numpy", **options))


#: x / (1 + x), as in Monod's law or the equilibrium of a vapour.
SATURATION = Curve(lambda x: x / (1 + x), lambda x: 1 / ((1 + x) * (1 + x)), joint=-1.0)
#: A curve's place in this list is the kind of the atoms that apply it.
CURVES = list(
    dict.fromkeys(
        [
            *(activation.curve for activation in ACTIVATIONS.values()),
            *(function.enclosure for function in FUNCTIONS.values() if function.enclosure is not None),
            LIMITER_CURVE,
            SATURATION,
        ]
    )
)
#: The kind of a power, whose exponent is the atom's parameter.
POWER = len(CURVES)

_PERIODIC = np.array([curve.periodic for curve in CURVES] + [False])
_JOINTS = np.array([curve.joint for curve in CURVES] + [0.0])
_BOUNDS = np.array([curve.bound for curve in CURVES] + [np.inf])
_QUARTER_TURN = math.pi / 2  # a trigonometric function keeps its slope's and its curvature's sign that long
# Beyond this size, the joints of a periodic curve are too blurred by rounding to be of use.
_LARGEST_ANGLE = 1e9
# A chord that is shorter than this share of its arguments would be mostly rounding, so a tangent is taken.
_SHORTEST_CHORD = 1e-7
# The search for a gap's extremum ends when its bound is loose by less than this share of the gap.
_LOOSENESS = 0.01
_MOST_PROBES = 16  # of an extremum. The bound holds after any number of them, and only gets tighter
# A probe stays this share of the bracket away from its ends, so that the bracket always shrinks.
_END_CLEARANCE = 0.1


@inner
def _power(kind: int, exponent: float, x: float) -> tuple[float, float]:
    if exponent == 2:
        return x * x, 2 * x
    if exponent == -1:
        return 1 / x, -1 / (x * x)
    value = math.pow(x, exponent)
    if x != 0:
        return value, exponent * value / x
    return value, 0.0 if exponent == 0 or exponent > 1 else np.inf


def _chained(place: int, curve: Curve, rest: Any) -> Any:
    """Put a curve in front of a chain of tests, since a kernel cannot index a list of functions."""
    value, slope = (
        part if isinstance(part, np.ufunc) else inner(part) for part in (curve.value, curve.slope)
    )

    def link(kind: int, parameter: float, x: float) -> Any:
        return (value(x), slope(x)) if kind == place else rest(kind, parameter, x)

    # The whole chain becomes one function, with a jump on the kind.
    return inner(link, forceinline=place > 0)


#: From a curve's kind, the atom's parameter and an argument to the value and the slope there.
value_and_slope = _power
for _place, _curve in reversed(list(enumerate(CURVES))):
    value_and_slope = _chained(_place, _curve, value_and_slope)


@inner
def next_joint(kind: int, parameter: float, x: float) -> float:
    """Return the first joint above x, or infinity."""
    if _PERIODIC[kind]:
        joint = (math.floor(x / _QUARTER_TURN) + 1) * _QUARTER_TURN
        return joint if joint > x else joint + _QUARTER_TURN
    return _JOINTS[kind] if x < _JOINTS[kind] else np.inf


@partial(inner, forceinline=False)
def _peak(
    kind: int,
    parameter: float,
    line: float,
    left: tuple[float, float, float],
    right: tuple[float, float, float],
    rounding: float,
) -> float:
    """Bound the extremum of the gap to a line, between two points at which the gap slopes opposite ways.

    Each point is an argument with the gap and its slope there. The gap bends away from its tangents.
    """
    (a, gap_a, slope_a), (b, gap_b, slope_b) = left, right
    sign = 1.0 if slope_a > 0 else -1.0
    base, peak = min(sign * gap_a, sign * gap_b), np.inf
    for _ in range(_MOST_PROBES):
        share = slope_a / (slope_a - slope_b)
        x = a + (b - a) * (min(max(share, _END_CLEARANCE), 1 - _END_CLEARANCE) if share > 0 else 0.5)
        value, slope = value_and_slope(kind, parameter, x)
        if sign * (slope - line) > 0:
            a, gap_a, slope_a = x, value - line * x, slope - line
        else:
            b, gap_b, slope_b = x, value - line * x, slope - line
        peak = min(sign * gap_a + abs(slope_a) * (b - a), sign * gap_b + abs(slope_b) * (b - a))
        # The two tangents cross at this height. It is NaN or no better if one of them is vertical.
        weight = abs(slope_b) / (abs(slope_a) + abs(slope_b))
        crossing = weight * sign * gap_a + (1 - weight) * sign * gap_b + weight * abs(slope_a) * (b - a)
        peak = crossing if crossing < peak else peak
        if peak - max(sign * gap_a, sign * gap_b) <= _LOOSENESS * (peak - base) + rounding:
            break
    return sign * peak


@partial(inner, forceinline=False)
def relaxed(
    kind: int, parameter: float, low: float, high: float, line: float
) -> tuple[float, float, float, float, float, float, float]:
    """Enclose a curve f over a range. `line` is a slope k, or NaN for that of the chord.

    Returns k, and then the ranges of f(x) − k·x, of f and of its slope. The first is not finite if f may be
    undefined.
    """
    size = max(abs(low), abs(high))
    if _PERIODIC[kind] and (high - low > 4 * _QUARTER_TURN or size > _LARGEST_ANGLE):
        line, bound = 0.0 if math.isnan(line) else line, _BOUNDS[kind]
        reach = (bound + abs(line) * size) * (1 + PAD)
        return line, -reach, reach, -bound, bound, -bound, bound
    first, first_slope = value_and_slope(kind, parameter, low)
    last, last_slope = value_and_slope(kind, parameter, high)
    if math.isnan(line):
        is_long = high - low > _SHORTEST_CHORD * size
        line = (last - first) / (high - low) if is_long else (first_slope + last_slope) / 2
        line = line if math.isfinite(line) else 0.0
    a, gap_a, slope_a = low, first - line * low, first_slope - line
    below, above, least, greatest, flattest, steepest = gap_a, gap_a, first, first, first_slope, first_slope
    # It stays zero unless a value is not finite, which `min` and `max` could hide.
    undefined = 0 * first
    # This also covers slopes so near the line's that rounding hides an extremum.
    rounding = 10 * PAD * abs(line) * size
    while a < high:
        b = min(next_joint(kind, parameter, a), high)
        value, slope = (last, last_slope) if b == high else value_and_slope(kind, parameter, b)
        gap_b, slope_b = value - line * b, slope - line
        below, above, undefined = min(below, gap_b), max(above, gap_b), undefined + 0 * value
        least, greatest = min(least, value), max(greatest, value)
        flattest, steepest = min(flattest, slope), max(steepest, slope)
        if slope_a < 0 < slope_b or slope_b < 0 < slope_a:
            noise = rounding + PAD * abs(value)
            peak = _peak(kind, parameter, line, (a, gap_a, slope_a), (b, gap_b, slope_b), noise)
            below, above = min(below, peak), max(above, peak)
        a, gap_a, slope_a = b, gap_b, slope_b
    # A periodic curve's joints are known only to the rounding of π.
    blur = PAD * size if _PERIODIC[kind] else 0.0
    rounding += PAD * (max(-least, greatest) + above - below) + blur + undefined
    return (
        line,
        below - rounding,
        above + rounding,
        # Zero stays zero, so that a level which may be empty can still go under a root.
        max(least - PAD * abs(least) - blur, -_BOUNDS[kind]),
        min(greatest + PAD * abs(greatest) + blur, _BOUNDS[kind]),
        flattest - PAD * abs(flattest) - blur,
        steepest + PAD * abs(steepest) + blur,
    )
