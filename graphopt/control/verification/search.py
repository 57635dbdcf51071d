"""Looks for the initial states that come nearest to breaking a limit, or break it most.

This is the worst-case problem of Cao and Gopaluni (their equation 4). It climbs each limit's signed excess at
each step separately, since the violation itself is flat wherever the limits hold.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from .claims import Claim

# Samples are stretched about the middle and clipped, which puts many on faces, edges and corners.
_STRETCHES = np.array([1.0, 1.3, 2.0, 4.0, 1e9])
# The samples together simulate about so many values of states, which keeps a search quick.
_SIMULATED_VALUES = 1.5e6
_FEWEST_SAMPLES = 64
_MOST_SAMPLES = (64, 2000, 6000, 30_000)  # by the number of dimensions, since few are soon covered
# Under a time limit they get this share of what is left. The ascent takes as long again.
_SAMPLING_TIME_SHARE = 0.05
# Corners are tried besides, for about so much work.
_SIMULATED_CORNER_WORK = 0.2
_FEWEST_CORNERS = 8
_MOST_CORNERS = 1024
# At most so many of the best samples take so many steps of gradient ascent.
_MOST_ASCENTS = 512
_ASCENT_STEPS = 8
# The worst noise is sought for so many limits.
_PUSHED_LIMITS = 8
# The step of the finite differences, in the unit cube.
_DIFFERENCE_STEP = 1e-6
# Each step of ascent tries these multiples of its last stride.
_STRIDES = np.array([2.0, 0.7, 0.2])


class Findings(NamedTuple):
    """The initial states that a search has tried, with the worst first."""

    initial_states: Floats
    #: The largest excess of each, in its limit's scale, until the model became undefined if it did.
    excesses: Floats
    #: Those from which it did.
    undefined: Floats

    @property
    def worst(self) -> float:
        return float(self.excesses[0])


def sample(
    claim: Claim, generator: np.random.Generator, effort: float = 1.0, deadline: float = math.inf
) -> Floats:
    """Return points of the unit cube: `effort` times what a quick simulation allows, if there is time."""
    dimensions = len(claim.box.free) + len(claim.problem.noise) + (len(claim.box.profiles) > 1)
    most = _MOST_SAMPLES[min(dimensions, len(_MOST_SAMPLES) - 1)]
    affordable = _SAMPLING_TIME_SHARE * (deadline - time.perf_counter()) / claim.simulation_work(most) * most
    count = int(
        max(_FEWEST_SAMPLES, min(effort * min(_SIMULATED_VALUES / claim.simulated_values, most), affordable))
    )
    centered = generator.uniform(-0.5, 0.5, (count, len(claim.box.names)))
    return np.clip(0.5 + centered * np.resize(_STRETCHES, count)[:, None], 0, 1)


def corners(claim: Claim, generator: np.random.Generator, effort: float = 1.0) -> Floats:
    """Return the corners of the unit cube, or random ones if they are too many."""
    box, simulated = claim.box, _SIMULATED_CORNER_WORK / (claim.simulation_work(2) - claim.simulation_work(1))
    count = int(np.clip(effort * simulated, _FEWEST_CORNERS, _MOST_CORNERS))
    points = generator.integers(2, size=(count, len(box.names))).astype(float)
    if 2 ** len(box.free) <= count:
        points = points[: 2 ** len(box.free) * (1 + bool(claim.problem.noise))]
        points[:, box.free] = np.arange(len(points))[:, None] >> np.arange(len(box.free)) & 1
    if len(box.profiles) > 1:
        points[:, -1] = generator.random(len(points))
    return points


def search(
    claim: Claim, generator: np.random.Generator, deadline: float = math.inf, effort: float = 1.0
) -> Findings:
    """Sample the claim's box, and improve the best samples by projected gradient ascent.

    No step of ascent begins after the deadline, which is by `time.perf_counter`. With an `effort` below 1,
    none does once the best point is a corner that cannot be improved.
    """
    box, undefined = claim.box, []

    def excesses(points: Floats) -> Floats:
        """Return a row for each point, with a column for each limit at each step."""
        initial_states = claim.at(points)
        run = claim.run(initial_states)
        undefined.append(initial_states[~run.defined])
        values = claim.excesses(run).swapaxes(0, 1).reshape(len(points), -1)
        return np.where(values < np.inf, values, -np.inf)

    points = np.vstack([sample(claim, generator, effort, deadline), corners(claim, generator, effort)])
    values = excesses(points)
    worst = values.max(axis=1, initial=-np.inf)
    if len(free := box.free) and np.isfinite(worst).any():
        count = int(np.clip(len(points) // (4 * (len(free) + len(_STRIDES))), 2, _MOST_ASCENTS))
        chosen, columns = _best_samples(values, count)
        iterates, objectives, stride = points[chosen], values[chosen, columns], np.full(len(chosen), 0.1)

        def objectives_of(trials: Floats) -> Floats:
            found = excesses(trials.reshape(-1, trials.shape[2])).reshape(*trials.shape[:2], -1)
            return found[:, np.arange(len(columns)), columns]

        for _ in range(_ASCENT_STEPS):
            if time.perf_counter() > deadline:
                break
            differences = (
                np.where(iterates > 0.5, -_DIFFERENCE_STEP, _DIFFERENCE_STEP)
                * np.eye(points.shape[1])[free, None]
            )
            slopes = np.zeros(iterates.shape)
            slopes[:, free] = np.nan_to_num(
                (objectives_of(iterates + differences) - objectives) / differences.sum(axis=2)
            ).T
            slopes[((iterates == 0) & (slopes < 0)) | ((iterates == 1) & (slopes > 0))] = 0
            if effort < 1 and not slopes[objectives.argmax()].any():
                break
            slopes /= np.abs(slopes).max(axis=1, keepdims=True) + 1e-300
            trials = np.clip(iterates + (_STRIDES[:, None] * stride)[:, :, None] * slopes, 0, 1)
            reached = objectives_of(trials)
            best, better = reached.argmax(axis=0), reached.max(axis=0) > objectives
            iterates[better] = trials[best, np.arange(len(columns))][better]
            objectives = np.maximum(objectives, reached.max(axis=0))
            stride *= np.where(better, _STRIDES[best], _STRIDES[-1] / 2)
        points, worst = np.vstack([iterates, points]), np.append(excesses(iterates).max(axis=1), worst)
    order = np.argsort(-worst, kind="stable")
    return Findings(claim.at(points[order]), worst[order], np.vstack(undefined))


def worst_noise(claim: Claim, start: Floats) -> dict[str, Floats]:
    """Return a few series of each noise, each of which pushes one limit hardest at the claim's last step.

    Each step's noise takes the sign of the response to a pulse that came as long before.
    """
    problem, steps = claim.problem, claim.steps
    lower, upper = claim.noise_ranges
    count, middle, reach = len(lower), (lower + upper) / 2, (upper - lower) / 2
    # A long run's pulse waits until the start is forgotten.
    pulse = steps // 2 if steps > problem.horizon else 0
    series = np.tile(middle[:, None, None], (1, 1 + count, steps))
    series[range(count), range(1, 1 + count), pulse] += reach
    run = claim.run(np.tile(start, (1 + count, 1)), dict(zip(problem.noise, series, strict=True)))
    excesses = claim.excesses(run)[pulse:, :, : problem.limits.n_path]
    responses = np.nan_to_num(excesses[:, 1:] - excesses[:, :1], posinf=0.0, neginf=0.0)
    nearest = np.argsort(-(excesses[-1, 0] + np.abs(responses).sum(axis=(0, 1))))[:_PUSHED_LIMITS]
    signs = np.zeros((count, max(1, len(nearest)), steps))
    signs[:, : len(nearest), pulse:] = np.sign(responses[::-1, :, nearest]).transpose(1, 2, 0)
    pushes = np.clip(middle + reach * signs.T, lower, upper).T
    return dict(zip(problem.noise, pushes, strict=True))


def _best_samples(values: Floats, count: int) -> tuple[Ints, Ints]:
    """Return points, and the column that each is to maximise: each column's best point, then its next."""
    peaks = values.max(axis=0)
    columns = np.argsort(-peaks)[: min(max(1, count // 4), np.isfinite(peaks).sum())]
    points = np.argsort(-values[:, columns], axis=0)[: count // len(columns)]
    return points.ravel(), np.tile(columns, len(points))
