"""Looks for the starts that come nearest to breaking a limit, or break it most.

This is the worst-case problem of Cao and Gopaluni (their equation 4). It climbs each limit's signed excess at
each step separately, since the violation itself is flat wherever the limits hold.
"""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from ..model.integrators import integrator_named
from .claims import Claim

# Samples are stretched about the middle and clipped, which puts many on faces, edges and corners.
_STRETCHES = np.array([1.0, 1.3, 2.0, 4.0, 1e9])
_FEWEST_SAMPLES, _MOST_SAMPLES, _WORK = 64, 30_000, 1.5e6
_MOST_CLIMBERS, _CLIMBS, _NUDGE = 512, 8, 1e-6
_STRIDES = np.array([2.0, 0.7, 0.2])


class Findings(NamedTuple):
    """Starts, with the worst first."""

    starts: Floats
    #: The largest excess of each, in its limit's scale, until the model became undefined if it did.
    excesses: Floats
    #: Starts from which it did.
    undefined: Floats

    @property
    def worst(self) -> float:
        return float(self.excesses[0])


def sample(claim: Claim, generator: np.random.Generator) -> Floats:
    """Points of the unit cube, as many as a quick simulation allows."""
    work = claim.steps * len(claim.problem.states) * integrator_named(claim.problem.integrator).work
    count = int(np.clip(_WORK / work, _FEWEST_SAMPLES, _MOST_SAMPLES))
    centered = generator.uniform(-0.5, 0.5, (count, len(claim.box.names)))
    return np.clip(0.5 + centered * np.resize(_STRETCHES, count)[:, None], 0, 1)


def search(claim: Claim, generator: np.random.Generator) -> Findings:
    box, undefined = claim.box, []

    def excesses(points: Floats) -> Floats:
        """As (points, steps and limits)."""
        starts = box.at(points)
        run = claim.run(starts)
        undefined.append(starts[~run.defined])
        values = claim.excesses(run).swapaxes(0, 1).reshape(len(points), -1)
        return np.where(values < np.inf, values, -np.inf)

    points = sample(claim, generator)
    values = excesses(points)
    worst = values.max(axis=1, initial=-np.inf)
    if len(free := box.free) and np.isfinite(worst).any():
        count = int(np.clip(len(points) // (4 * (len(free) + len(_STRIDES))), 2, _MOST_CLIMBERS))
        chosen, aims = _climbers(values, count)
        climbers, heights, stride = points[chosen], values[chosen, aims], np.full(len(chosen), 0.1)

        def heights_of(trials: Floats) -> Floats:
            found = excesses(trials.reshape(-1, trials.shape[2])).reshape(*trials.shape[:2], -1)
            return found[:, np.arange(len(aims)), aims]

        for _ in range(_CLIMBS):
            nudges = np.where(climbers > 0.5, -_NUDGE, _NUDGE) * np.eye(points.shape[1])[free, None]
            slopes = np.zeros(climbers.shape)
            slopes[:, free] = np.nan_to_num((heights_of(climbers + nudges) - heights) / nudges.sum(axis=2)).T
            slopes[((climbers == 0) & (slopes < 0)) | ((climbers == 1) & (slopes > 0))] = 0
            slopes /= np.abs(slopes).max(axis=1, keepdims=True) + 1e-300
            trials = np.clip(climbers + (_STRIDES[:, None] * stride)[:, :, None] * slopes, 0, 1)
            reached = heights_of(trials)
            best, better = reached.argmax(axis=0), reached.max(axis=0) > heights
            climbers[better] = trials[best, np.arange(len(aims))][better]
            heights = np.maximum(heights, reached.max(axis=0))
            stride *= np.where(better, _STRIDES[best], _STRIDES[-1] / 2)
        points, worst = np.vstack([climbers, points]), np.append(excesses(climbers).max(axis=1), worst)
    order = np.argsort(-worst, kind="stable")
    return Findings(box.at(points[order]), worst[order], np.vstack(undefined))


def _climbers(values: Floats, count: int) -> tuple[Ints, Ints]:
    """Points, each with the excess that it is to climb: the best for each aim first, then the next best."""
    peaks = values.max(axis=0)
    aims = np.argsort(-peaks)[: min(max(1, count // 4), np.isfinite(peaks).sum())]
    points = np.argsort(-values[:, aims], axis=0)[: count // len(aims)]
    return points.ravel(), np.tile(aims, len(points))
