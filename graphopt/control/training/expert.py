"""Turns demonstrations into examples that also show how to recover from an error.

Optimal runs never leave their own paths, so a network that copies them alone cannot hold an unstable plant.
Each run therefore gets the gains of a time-varying LQR, and is repeated under those with noise on its inputs.
This is DART (Laskey et al., 2017), with the local experts of guided policy search.
"""

import math

import numpy as np

from ...solvers.arrays import Floats
from ..model.finite_differences import jacobians
from ..model.problem import ControlProblem
from .demonstrations import Demonstrations, Runs, run_law, step_of
from .fitting import Examples

# Each run is repeated so often with noise, so that most examples lie beside the plans.
_REPEATS = 2
_NOISE = 0.15  # of the usual spread: enough to show a recovery, and within reach of linear gains
_MOST_EXAMPLES = 2500  # a fit's time grows with them
# The local law's later runs give at most this share as many examples as the window.
_LATER_SHARE = 0.15
# This share of the stage cost's spread steadies a cost that has no curvature of its own.
_CURVATURE_FLOOR = 3e-3
_BARRIER = 1e-3  # in the same measure. It makes the gains defend a limit that is near
# The least room that the barrier sees at a limit, in its scale. It is the margin that plans keep.
_LEAST_ROOM = 4e-3
_LEAST_INPUT_ROOM = 1e-5  # so small that an input at its bound gets next to no gain


def examples_of(problem: ControlProblem, shown: Demonstrations, generator: np.random.Generator) -> Examples:
    """Return observations on and beside the demonstrated runs, with the inputs that suit them."""
    runs, n = shown.runs, problem.start_box.signals.start
    if not len(shown.starts):
        return Examples(np.empty((0, len(problem.ports.observed))), np.empty((0, len(problem.inputs))))
    parts = [(runs.points, runs.inputs)]
    with np.errstate(all="ignore"):
        if shown.optimal or shown.law is None:
            gains = _gains(problem, shown)
        else:
            gains = np.broadcast_to(shown.law.gain, (*runs.inputs.shape, n))
        parts += [_disturbed(problem, runs, gains, generator) for _ in range(_REPEATS)]
    points, inputs = (
        np.vstack([rows for part in side for rows in part]) for side in zip(*parts, strict=True)
    )
    if shown.later is not None:
        kept = np.logical_and.accumulate(shown.later.excesses <= 0)
        every = math.ceil((kept.sum() + 1) / (_LATER_SHARE * len(points)))
        points = np.vstack([points, shown.later.points[kept][::every]])
        inputs = np.vstack([inputs, shown.later.inputs[kept][::every]])
    usable = np.flatnonzero(np.isfinite(points.sum(axis=1) + inputs.sum(axis=1)))
    chosen = generator.permutation(usable)[:_MOST_EXAMPLES]
    return Examples(points[chosen, : len(problem.ports.observed)], inputs[chosen])


def _disturbed(
    problem: ControlProblem, runs: Runs, gains: Floats, generator: np.random.Generator
) -> tuple[Floats, Floats]:
    """Follow the runs under noise. Return the points, and the inputs before the noise was added."""
    box, n = problem.start_box, problem.start_box.signals.start
    usual, spread = runs.points[:, :, :n].std(axis=(0, 1)), runs.inputs.std(axis=(0, 1))
    wanted = np.empty(runs.inputs.shape)

    def law(step: int, points: Floats) -> Floats:
        errors = points[:, :n] - runs.points[step, :, :n]
        # A run that has strayed far says nothing of the gains' own neighbourhood.
        errors[(np.abs(errors) > 2 * usual + 1e-9 * np.abs(points[:, :n])).any(axis=1)] = np.nan
        u = runs.inputs[step] + np.einsum("sij,sj->si", gains[step], errors)
        wanted[step] = problem.ports.saturated(u, points[:, : len(problem.ports.observed)])
        return np.asarray(wanted[step] + _NOISE * spread * generator.normal(size=u.shape))

    first = runs.points[0].copy()
    first[:, :n] += _NOISE * first[:, :n].std(axis=0) * generator.normal(size=(len(first), n))
    first[:, :n] = np.clip(first[:, :n], box.lower[:n], box.upper[:n])
    return run_law(problem, law, first, runs.points[:, :, n:]).points, wanted


def _gains(problem: ControlProblem, shown: Demonstrations) -> Floats:
    """Return (steps, starts, inputs, states): how the best inputs answer a small error in the states."""
    runs, n, inputs = shown.runs, problem.start_box.signals.start, problem.scales.inputs
    steps, count, _ = runs.inputs.shape
    loop, signals = np.split(runs.points.reshape(steps * count, -1), [n], axis=1)
    origins = np.hstack([loop, runs.inputs.reshape(steps * count, -1)])
    units = np.append(problem.ports.observed.scale[:n], inputs.unit)
    # The work is done in units of each quantity's spread over the runs.
    sizes = np.maximum(origins.std(axis=0), 1e-2 * units)

    def outcomes(z: Floats, signals: Floats) -> Floats:
        """Return the next states, the cost and the excesses, for rows of scaled states and inputs."""
        now, u = np.split(z * sizes, [n], axis=1)
        taken = step_of(problem, np.hstack([now, np.repeat(signals, len(z) // len(signals), axis=0)]), u)
        return np.column_stack([taken.following / sizes[:n], taken.cost, taken.excesses])

    slopes = np.nan_to_num(jacobians(lambda z: outcomes(z, signals), origins / sizes), posinf=0, neginf=0)
    cost_size = float(runs.stage_costs.std()) or problem.scales.cost / problem.horizon
    curvature = jacobians(
        lambda z: jacobians(lambda y: outcomes(y, signals[-1:])[:, n], z, 1e-3)[:, 0],
        origins[-1:] / sizes,
        1e-3,
    )[0]
    values, vectors = np.linalg.eigh(np.nan_to_num(curvature + curvature.T, posinf=0, neginf=0) / 2)
    shared = vectors * (np.maximum(values, 0) / cost_size + _CURVATURE_FLOOR) @ vectors.T

    rooms = np.maximum(-outcomes(origins / sizes, signals)[:, n + 1 :], _LEAST_ROOM)
    pushes = slopes[:, n + 1 :] / rooms[:, :, None]
    weights = shared + _BARRIER * pushes.swapaxes(1, 2) @ pushes
    input_rooms = np.minimum(origins[:, n:] - inputs.lower, inputs.upper - origins[:, n:]) / sizes[n:]
    diagonal = np.arange(n, len(sizes))
    weights[:, diagonal, diagonal] += _BARRIER / np.maximum(input_rooms, _LEAST_INPUT_ROOM) ** 2

    root = np.zeros((n, n)) if shown.law is None else shown.law.root * sizes[:n]
    scaled = _riccati(
        slopes[:, :n].reshape(steps, count, n, -1),
        weights.reshape(steps, count, len(sizes), -1),
        2 * root.T @ root / cost_size,
    )
    return np.asarray(sizes[n:, None] * scaled / sizes[:n])


def _riccati(slopes: Floats, weights: Floats, to_go: Floats) -> Floats:
    """Return the gains for each step's [A B] and weights on (x, u), given the last states' cost to go."""
    n, gains = len(to_go), []
    for slope, weight in zip(slopes[::-1], weights[::-1], strict=True):
        total = weight + slope.swapaxes(1, 2) @ to_go @ slope
        # An error that no input can mend grows without end, and must not overflow.
        total = np.nan_to_num(total).clip(-1e30, 1e30)
        gains.append(-np.linalg.pinv(total[:, n:, n:], hermitian=True) @ total[:, n:, :n])
        to_go = total[:, :n, :n] + total[:, :n, n:] @ gains[-1]
        to_go = (to_go + to_go.swapaxes(1, 2)) / 2
    return np.array(gains[::-1])
