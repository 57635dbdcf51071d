"""Finds the sizes that a plant's states and inputs really have, so that units do not matter.

Bounds and the initial box usually show them. Where they are missing, or far from the sizes at which
anything happens, the dynamics are probed instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats
from ..policy.signals import Signals

# Each size is a median over so many random points.
_SAMPLES = 64
# The moves of an input that are tried, which span any unit that a user may choose.
_MAGNITUDES = 10.0 ** np.arange(-15, 15.1, 0.5)
# A bound stands for "no bound" if it is at least this large,
_HUGE = 1e5
# and also this many times beyond the input's useful size.
_FAR_BOUND = 1000.0
# Each pass of the probe carries motion one integrator further, as from a speed to a position.
_MOST_PASSES = 4
# A state is moved by this share of its travel, to see how fast it settles.
_NUDGE = 1e-6
# An initial range this many times below a state's travel says nothing of its size.
_NARROW_START = 100.0


class SignalScales(NamedTuple):
    """The usual sizes, by which every solve and every network scales its numbers."""

    states: Signals
    inputs: Signals
    #: How much the cost of a horizon varies, and each constraint's function.
    cost: float
    constraints: Floats


@dataclass(frozen=True)
class Probe:
    """Finds sizes by evaluating a problem's functions at random points."""

    #: From (states, samples) and (inputs, samples) to rows. Each state has one, with its change over the
    #: horizon at its present rate. Those of the stage cost, the terminal cost and each constraint follow.
    evaluate: Callable[[Floats, Floats], Floats]
    horizon: int

    def scales(self, states: Signals, inputs: Signals, widths: Floats) -> SignalScales:
        """Improve on the scales that the bounds give. `widths` are those of the initial box."""
        # With no width, a state's size is known only from a bound or a start that is not zero.
        known = (widths > 0) | (states.center != 0) | (np.isfinite([states.lower, states.upper]).any(axis=0))
        with np.errstate(all="ignore"):
            inputs = self._input_scales(states, inputs, known)
            states = self._state_scales(states, inputs, widths)
            starts = replace(states, scale=np.where(widths >= states.scale, widths / 2, states.scale))
            rows = self.evaluate(_sample(starts, 0), _sample(inputs, 1))[len(states) :]
            stage, terminal, *others = (_median(np.abs(row - np.fmin.reduce(row))) for row in rows)
        cost = (self.horizon * stage + terminal) or 1.0
        return SignalScales(states, inputs, cost, np.array([spread or 1.0 for spread in others]))

    def _input_scales(self, states: Signals, inputs: Signals, known: Bools) -> Signals:
        """Rescale each input that lacks a bound, or has one that stands for "no bound", by its useful size.

        That is the least move which shifts some state, among those whose size is `known`, across its range.
        """
        x, rest = _sample(states, 0), np.clip(0.0, inputs.lower, inputs.upper)
        at_rest = np.repeat(rest[:, None], _SAMPLES, 1)
        unmoved = self.evaluate(x, at_rest)[: len(x)]
        ranges = np.where(states.upper - states.lower < _HUGE, states.upper - states.lower, 2 * states.scale)
        useful = np.full(len(inputs), np.inf)
        for index in range(len(inputs)):
            # It moves in the direction with more room.
            direction = 1 if inputs.upper[index] - rest[index] >= rest[index] - inputs.lower[index] else -1
            u = np.tile(at_rest, len(_MAGNITUDES))
            u[index] += direction * np.repeat(_MAGNITUDES, _SAMPLES)
            moved = self.evaluate(np.tile(x, len(_MAGNITUDES)), u)[: len(x)].reshape(len(x), -1, _SAMPLES)
            enough = (np.abs(moved - unmoved[:, None]) >= ranges[:, None, None]).mean(axis=2) >= 0.5
            useful[index] = _MAGNITUDES[enough[known & (ranges > 0)].any(axis=0)].min(initial=np.inf)
        far = np.maximum(_HUGE, _FAR_BOUND * useful)
        below = inputs.shaped_below & ~(rest - inputs.lower >= far)
        above = inputs.shaped_above & ~(inputs.upper - rest >= far)
        probed = ~(below & above) & np.isfinite(useful)
        center = np.where(below, inputs.lower, np.where(above, inputs.upper, rest))
        scale = np.maximum(useful, np.abs(rest - center) / 2)
        return replace(
            inputs,
            center=np.where(probed, center, inputs.center),
            scale=np.where(probed, scale, inputs.scale),
            shaped_below=below,
            shaped_above=above,
        )

    def _state_scales(self, states: Signals, inputs: Signals, widths: Floats) -> Signals:
        """Rescale each state whose starts are far narrower than its *travel*, or its move in a horizon."""
        u, room = _sample(inputs, 1), (states.upper - states.lower) / 2
        spread = np.minimum(widths, states.scale)
        for _ in range(min(len(states), _MOST_PASSES)):
            x = _sample(replace(states, scale=spread), 0)
            change = self.evaluate(x, u)[: len(x)]
            travel = np.array([_median(np.abs(row)) for row in change])
            for index in np.flatnonzero(travel > _NARROW_START * widths):
                # A state that settles within the horizon travels less than its first rate suggests.
                nudge = _NUDGE * travel[index]
                settled = self.evaluate(x + nudge * np.eye(len(x))[:, index, None], u)[index]
                travel[index] /= max(1.0, _median(np.abs(settled - change[index])) / nudge)
            travel = np.minimum(travel, room)
            spread = np.where(travel > _NARROW_START * widths, travel, spread)
        return replace(states, scale=np.where(spread > 0, spread, states.scale))


def _sample(signals: Signals, seed: int) -> Floats:
    """Return random values within each signal's scale and bounds, as (signals, samples)."""
    scaled = np.random.default_rng(seed).uniform(-1, 1, (_SAMPLES, len(signals)))
    # An input with one bound has its center there, so it is sampled on one side alone.
    ramp = signals.shaped_below != signals.shaped_above
    scaled[:, ramp] = np.abs(scaled[:, ramp]) * np.where(signals.shaped_below, 1, -1)[ramp]
    values: Floats = np.clip(signals.physical(scaled), signals.lower, signals.upper).T
    return values


def _median(values: Floats) -> float:
    """Return the median of the finite values, or zero if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else 0.0
