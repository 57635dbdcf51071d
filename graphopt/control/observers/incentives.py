"""Finds how far a stage cost works against `track`, and what must be charged to outweigh it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..model.lifetime import runs_for_ever
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..model.steady_states import steady_states
from ..model.tracking import bands_of, error_scales, true_errors

# The steady states are compared for so many values of the signals.
_STEADY_SAMPLES = 16
# An error of up to so many bands counts as none.
_MET = 0.05
# An offset of up to so many bands gains too little for training to exploit it.
_HARMLESS_OFFSET = 2.0


class Incentives(NamedTuple):
    """What a stage cost would gain from an offset. Errors are in the bands of `bands_of`."""

    #: The most that the cost saves in a step by a band of offset, at the target.
    slope: float = 0.0
    #: The factor of `error_charge` that outweighs that, or zero if the cost settles near the target anyway.
    weight: float = 0.0


def error_charge(errors: Any) -> Any:
    """Return a charge for one step's errors, which lie along axis 0.

    It is their square within a band and has the slope 2 far beyond, so it does not dominate a transient.
    """
    return sum(2 * ((1 + error**2) ** 0.5 - 1) for error in errors)


def offset_incentives(problem: ControlProblem) -> Incentives:
    """Compare the steady states of least cost with those that meet `track`, for a sample of the signals."""
    if not (problem.track and runs_for_ever(problem)):
        return Incentives()
    starts, inputs = problem.sample(_STEADY_SAMPLES), problem.scales.inputs
    x = np.tile(starts[:, : len(problem.states)].mean(axis=0), (len(starts), 1))
    p = starts[:, problem.start_box.signals]
    u = np.tile(inputs.physical(inputs.middle), (len(starts), 1))
    # Each gets an entry for the steady states that meet `track`, and then one for the cheapest.
    costs, errors = [], []
    with np.errstate(all="ignore"):
        for statement in problem, replace(problem, track={}):
            states, held = steady_states(statement, x, u, p)
            now = np.hstack([states, held[:, : len(problem.ports.previous)], p])
            costs.append(plant_of(problem).step(now, held).cost)
            errors.append(true_errors(problem, states, p) / bands_of(problem))
    distances = np.linalg.norm(errors[1] - errors[0], axis=1)
    # If the cost is about quadratic, its slope at the target is twice its mean slope on the way there.
    slopes = 2 * (costs[0] - costs[1]) / np.maximum(distances, _MET)
    is_reached = (np.abs(errors[0]).max(axis=1) < _MET) & np.isfinite(slopes)
    slope = float(slopes[is_reached].max(initial=0.0))
    if distances[is_reached].max(initial=0.0) <= _HARMLESS_OFFSET:
        return Incentives(slope)
    # Even if the cost is indifferent, an error of a whole scale should matter as much as a usual step.
    least = problem.scales.cost / problem.horizon * (bands_of(problem) / error_scales(problem)).min() / 2
    return Incentives(slope, max(slope, float(least)))
