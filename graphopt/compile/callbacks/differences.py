"""Derivatives by finite differences, for code that gives none, whatever the units of its inputs."""

from collections.abc import Callable

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints

#: The first step, as a share of an input's size. Code that differences its own values is too noisy for less.
STEP = 1e-4
# An input may vary on another scale than its value suggests, so other steps are tried, this factor apart.
_RATIO = 100.0
# They go down to this share of the first step, and up to the step that suits an input of size 1.
_SHORTEST = 1e-4
# An input that is zero, or nearly so, is first taken to have this size.
_SMALLEST_SIZE = 1e-16
# A step's *roughness* is its third difference as a share of the first two. The search ends below this,
_SMOOTH = 1e-7
# and a step is of no use above this.
_FAIR = 1e-3
# A third difference adds up the rounding of its four samples, whose coefficients 1, 3, 3 and 1 sum to 8.
_ROUNDING = 8 * np.finfo(float).eps

Function = Callable[[Floats], Floats]


def rough_slopes(
    function: Function, x: Floats, at_x: Floats, moved: Bools, by: Ints, sizes: Floats
) -> Floats:
    """Return each entry's derivative by its input, from one step of several inputs together.

    Args:
        function: It maps the inputs to a vector of entries.
        x: The inputs.
        at_x: The function's value there.
        moved: The inputs that take the step.
        by: For each entry of the function, the one moved input that it depends on.
        sizes: The scale on which each input varies.
    """
    step, (ahead,) = _sampled(function, x, STEP * sizes * moved, 1)
    return (ahead - at_x) / step[by]


def slopes(function: Function, x: Floats, at_x: Floats, moved: Bools, by: Ints) -> Floats:
    """Return what `rough_slopes` does, but to third order, and with the step that suits each entry best.

    The formula is Newton's forward series, Δ − Δ²/2 + Δ³/3, divided by the step. An entry that no step suits
    is constant but for noise, of which the longest step has least.
    """

    def trial(sizes: Floats) -> tuple[Floats, Floats]:
        """Return the derivatives from steps for these sizes, and their roughness, or ∞ if of no use."""
        step, samples = _sampled(function, x, STEP * sizes * moved, 3)
        first, second, third = (np.diff([at_x, *samples], order, axis=0)[0] for order in (1, 2, 3))
        roughness = (np.abs(third) + _ROUNDING * np.abs(at_x)) / (np.abs(first) + np.abs(second))
        return (first - second / 2 + third / 3) / step[by], np.where(roughness <= _FAIR, roughness, np.inf)

    own = np.maximum(np.abs(x), _SMALLEST_SIZE)
    with np.errstate(all="ignore"):
        best, least = trial(own)
        # Try longer steps and then shorter ones, for as long as an entry's roughness falls.
        for ratio, limits in (_RATIO, np.maximum(own, 1.0)), (1 / _RATIO, _SHORTEST * own):
            sizes, pending = own, least > _SMOOTH
            while (pending := pending & (sizes != limits)[by]).any():
                sizes = np.clip(sizes * ratio, np.minimum(own, limits), np.maximum(own, limits))
                found, roughness = trial(sizes)
                is_better, is_unsuited = pending & (roughness < least), pending & np.isinf(least)
                taken = is_better | (is_unsuited & np.isfinite(found) & (ratio > 1))
                best[taken], least[taken] = found[taken], roughness[taken]
                pending = (is_better | is_unsuited) & (least > _SMOOTH)
    return best


def _sampled(function: Function, x: Floats, lengths: Floats, count: int) -> tuple[Floats, list[Floats]]:
    """Return a step of these lengths, and the function's values after each of `count` such steps.

    A domain most often ends at zero, or far above it. So steps go towards zero but never across it, and turn
    round if the function is undefined there.
    """
    forward = np.where(x < 0, -lengths, lengths) * np.where(np.abs(x) > 2 * count * lengths, -1.0, 1.0)
    for side in forward, -forward:
        # This is the step that the sum can represent.
        step = (x + side) - x
        samples = [function(x + times * step) for times in range(1, count + 1)]
        if np.isfinite(samples).all():
            break
    return step, samples
