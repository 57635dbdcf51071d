"""Looks for the initial states that come nearest to breaking a limit, or break it most.

This is the worst-case problem of Cao and Gopaluni (their equation 4). It climbs each limit's signed excess at
each step separately, since the violation itself is flat wherever the limits hold.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from .budget import Budget
from .claims import Claim

# Samples are stretched about the middle and clipped, which puts many on faces, edges and corners.
_STRETCHES = np.array([1.0, 1.3, 2.0, 4.0, 1e9])
# The samples together simulate about so many values of states, which keeps a search quick.
_SIMULATED_VALUES = 1.5e6
# Fewer samples would save little, since NumPy's calls then take most of the time.
_FEWEST_SAMPLES = 64
_MOST_SAMPLES = (64, 2000, 6000, 30_000)  # by the number of dimensions, since few are soon covered
# Under a time limit they get this share of what is left. The ascent takes as long again.
_SAMPLING_TIME_SHARE = 0.05
# Corners are tried besides, for about so much work.
_SIMULATED_CORNER_WORK = 0.2
_FEWEST_CORNERS = 8  # all of them, in up to three dimensions
_MOST_CORNERS = 1024  # all of them, in up to ten
# At most so many of the best samples are improved by gradient ascent.
_MOST_ASCENTS = 512
# An ascent takes so many steps, in which its stride can cross the box and then shrink to a peak.
_ASCENT_STEPS = 8
# Each gradient takes a run for each side of the box. So a large plant gets only the steps that simulate about
# so many values of states, which is as much as an ordinary plant's ascent does.
_ASCENT_VALUES = 4 * _SIMULATED_VALUES
_FEWEST_ASCENT_STEPS = 2  # one to reach a corner, and one to correct it
# The worst noise is sought for so many limits.
_PUSHED_LIMITS = 8
# The step of the finite differences, in the unit cube.
_DIFFERENCE_STEP = 1e-6
_FIRST_STRIDE = 0.1  # in the unit cube
# Each step of ascent tries these multiples of its last stride. The first goes all the way to the corner that
# the gradient points at, where the worst start of a nearly linear loop lies.
_STRIDES = np.array([1e9, 2.0, 0.7, 0.2])

#: From points as (trials, ascents, sides) to the excess that each ascent maximises, as (trials, ascents).
type _Objectives = Callable[[Floats], Floats]


class Findings(NamedTuple):
    """The initial states that a search has tried, with the worst first."""

    initial_states: Floats
    #: The largest excess of each, in its limit's scale, until the model became undefined if it did.
    excesses: Floats
    #: Those from which it did.
    undefined: Floats
    #: That of the search, in the units of `Budget`.
    work: float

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
    undefined, tally = [], Budget()

    def excesses(points: Floats, steps: int = claim.steps) -> Floats:
        """Return a row for each point, with a column for each limit at each of so many steps."""
        initial_states = claim.at(points)
        run = (part := replace(claim, steps=steps)).run(initial_states)
        tally.spend(part.simulation_work(len(points)))
        undefined.append(initial_states[~run.defined])
        values = claim.excesses(run).swapaxes(0, 1).reshape(len(points), -1)
        return np.where(values < np.inf, values, -np.inf)

    points = np.vstack([sample(claim, generator, effort, deadline), corners(claim, generator, effort)])
    values = excesses(points)
    worst = values.max(axis=1, initial=-np.inf)
    if len(free := claim.box.free) and np.isfinite(worst).any():
        runs_per_ascent = len(free) + len(_STRIDES)
        count = int(np.clip(len(points) // (4 * runs_per_ascent), 2, _MOST_ASCENTS))
        chosen, columns = _best_samples(values, count)
        # The runs of the ascent need go no further than the last step at which it measures an excess.
        steps = int(columns.max()) // (values.shape[1] // claim.steps) + 1
        affordable = _ASCENT_VALUES / (count * runs_per_ascent * replace(claim, steps=steps).simulated_values)

        def objectives_of(trials: Floats) -> Floats:
            found = excesses(trials.reshape(-1, trials.shape[2]), steps).reshape(*trials.shape[:2], -1)
            return found[:, np.arange(len(columns)), columns]

        iterates, objectives = points[chosen], values[chosen, columns]
        strides = np.full(len(chosen), _FIRST_STRIDE)
        for _ in range(int(np.clip(affordable, _FEWEST_ASCENT_STEPS, _ASCENT_STEPS))):
            if time.perf_counter() > deadline:
                break
            slopes = _projected_gradients(objectives_of, iterates, objectives, free)
            if effort < 1 and not slopes[objectives.argmax()].any():
                break
            iterates, objectives, strides = _climbed(objectives_of, iterates, objectives, slopes, strides)
        points, worst = np.vstack([iterates, points]), np.append(excesses(iterates).max(axis=1), worst)
    order = np.argsort(-worst, kind="stable")
    return Findings(claim.at(points[order]), worst[order], np.vstack(undefined), tally.work_spent)


def _projected_gradients(function: _Objectives, points: Floats, values: Floats, free: Ints) -> Floats:
    """Return them by finite differences, without the entries that point out of the unit cube."""
    inward = np.where(points > 0.5, -_DIFFERENCE_STEP, _DIFFERENCE_STEP)
    moves = inward * np.eye(points.shape[1])[free, None]
    slopes = np.zeros(points.shape)
    slopes[:, free] = np.nan_to_num((function(points + moves) - values) / moves.sum(axis=2)).T
    slopes[((points == 0) & (slopes < 0)) | ((points == 1) & (slopes > 0))] = 0
    return slopes


def _climbed(
    function: _Objectives, points: Floats, values: Floats, slopes: Floats, strides: Floats
) -> tuple[Floats, Floats, Floats]:
    """Move each point by the best of a few strides, if that gains. Return the points, values and strides."""
    directions = slopes / (np.abs(slopes).max(axis=1, keepdims=True) + 1e-300)
    trials = np.clip(points + (_STRIDES[:, None] * strides)[:, :, None] * directions, 0, 1)
    reached = function(trials)
    best, has_gained = reached.argmax(axis=0), reached.max(axis=0) > values
    points = np.where(has_gained[:, None], trials[best, np.arange(len(points))], points)
    strides = np.minimum(strides * np.where(has_gained, _STRIDES[best], _STRIDES[-1] / 2), 1.0)
    return points, np.maximum(values, reached.max(axis=0)), strides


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
