"""The errors that `track` is to remove, and the sizes that its integrators work in.

The observer's estimates of the loads remove most of an offset quickly. What the network then still gets wrong
is removed by an integrator for each tracked measurement:

    z⁺ = clip(z + rate × tanh(error / band), ±1)

At rest the error must be zero, unless z is at its limit because the target cannot be reached. The tanh keeps
a large transient from winding the integrator up.
"""

from typing import Any

import numpy as np

from ...solvers.arrays import Floats
from .problem import ControlProblem

# The band is this share of the measurement's scale, or so many times its noise if that is more.
_BAND_SHARE = 0.025
# A loop can triple the noise, and its runs are proved to merge only while the tanh stays about linear.
_BAND_OVER_NOISE = 5.0
# The noise in a reading is taken to be half the spread of so many samples.
_NOISE_SAMPLES = 256


def tracking_errors(problem: ControlProblem, measured: Any, p: Any) -> Any:
    """Return the tracked measurements less their targets. Both arguments have their entries along axis 0."""
    signals = dict(zip(problem.references, p, strict=False))
    return np.array(
        [
            measured[problem.measured_names.index(name)]
            - (signals[target] if isinstance(target, str) else target)
            for name, target in problem.track.items()
        ]
    )


def without_noise(problem: ControlProblem, signals: Any) -> Any:
    """Return signals, which lie along the last axis, with the noise at the middle of its range."""
    quiet = np.array(signals)
    quiet[..., len(problem.ranges) - len(problem.noise) :] = [
        problem.ranges[name][1] for name in problem.noise
    ]
    return quiet


def true_errors(problem: ControlProblem, states: Floats, signals: Floats) -> Floats:
    """Return the tracking errors that sensors free of noise would show. All lie along the last axis."""
    everywhere = np.ones(states.shape[:-1], bool)
    x, p = states[everywhere], without_noise(problem, signals)[everywhere]
    errors = tracking_errors(problem, problem.sensors(x, p).T, p.T).T
    return np.asarray(errors.reshape(*everywhere.shape, len(problem.track)))


def error_scales(problem: ControlProblem) -> Floats:
    """Return the size of each tracked measurement, or the range of its reference if that is larger."""
    rows = [problem.measured_names.index(name) for name in problem.track]
    ranges = [
        np.ptp(problem.ranges[target]) if isinstance(target, str) else 0 for target in problem.track.values()
    ]
    return np.maximum(problem.sensed_ports.states.scale[rows], ranges)


def bands_of(problem: ControlProblem, over_noise: float = _BAND_OVER_NOISE) -> Floats:
    """Return for each tracked measurement the size of error up to which its integrator is about linear."""
    box, generator = problem.start_box, np.random.default_rng(0)
    rows = [problem.measured_names.index(name) for name in problem.track]
    p = np.tile(box.nominal[box.signals], (_NOISE_SAMPLES, 1))
    for column, (name, (low, _, high)) in enumerate(problem.ranges.items()):
        if name in problem.noise:
            p[:, column] = generator.uniform(low, high, _NOISE_SAMPLES)
    readings = problem.sensors(np.tile(box.nominal[: box.n_states], (_NOISE_SAMPLES, 1)), p)[:, rows]
    return np.asarray(np.fmax(_BAND_SHARE * error_scales(problem), over_noise * np.ptp(readings, axis=0) / 2))
