"""A linear model of a plant and its sensors, fitted where a controller takes it, and its Kalman filter.

A fit serves over the whole range of the runs, and needs no steady state. With ξ for the scaled states and
loads, v for the scaled inputs, and s for the scaled references and disturbances followed by a 1:

    ξ⁺ = A ξ + B v + E s        y = C ξ + D s

Here y holds the scaled measurements. A *load* is a combination of unseen signals, taken to be constant.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, null_space, solve_discrete_are

from ...solvers.arrays import Bools, Floats
from ..model.lifetime import idle_states
from ..model.plant import Trajectories, plant_of
from ..model.problem import ControlProblem
from .full_state import loads_of

# The model is fitted to so many points, which is far more than it has slopes in any row.
_SAMPLES = 2000
# In a run the inputs follow from the states, so samples are moved by this share of their spread.
_DITHER = 0.3
# A quantity that spreads less than this share of its scale is not magnified further.
_LEAST_SPREAD = 0.02
# So many samples are moved along one axis at a time, to see what depends on it. Smaller changes are rounding.
_PROBES = 8
_NEGLIGIBLE = 1e-7
# A load is estimated if it shifts the readings at rest by this share of the strongest load's effect.
_VISIBLE_SHARE = 0.02
# The least variance of a scaled reading's error, which keeps the gain finite for a perfect sensor.
_LEAST_SENSOR_VARIANCE = 1e-6
# With this discount, a drifting state that no sensor shows leaves the filter's equation solvable.
_DISCOUNT = 0.999


@dataclass(frozen=True, eq=False)
class LinearModel:
    """The matrices of the equations above, and the uncertainties that the filter weighs."""

    #: What each entry of ξ estimates.
    names: tuple[str, ...]
    #: The states and the unseen signals are `center + spread @ ξ`.
    center: Floats
    spread: Floats
    A: Floats
    B: Floats
    E: Floats
    C: Floats
    D: Floats
    #: The covariances of what the model misses in a step and in a reading.
    process_covariance: Floats
    sensor_covariance: Floats
    #: The mean and the covariance of ξ at the start of a run.
    first_mean: Floats
    first_covariance: Floats

    def gain(self, covariance: Floats) -> Floats:
        """Return the best correction for each innovation, if the estimate's error has this covariance."""
        innovations = self.C @ covariance @ self.C.T + self.sensor_covariance
        return np.linalg.solve(innovations, self.C @ covariance).T

    def kalman_gain(self, restart_rate: float) -> Floats:
        """Return the steady gain for a plant that is as if started anew with this probability at each step.

        A constant gain must serve both the first steps, when little is known, and the later ones.
        """
        # A restart brings back what is still unknown after a first reading.
        first = self.first_covariance
        unknown = first - self.gain(first) @ self.C @ first
        process = self.process_covariance + restart_rate * (unknown + unknown.T) / 2
        return self.gain(solve_discrete_are(_DISCOUNT * self.A.T, self.C.T, process, self.sensor_covariance))


def fit_model(problem: ControlProblem, runs: Trajectories) -> LinearModel:
    """Fit the model about runs whose states are finite."""
    ports, states, generator = problem.sensed_ports, problem.scales.states, np.random.default_rng(0)
    n, n_seen, loads = len(states), problem.n_seen_signals, loads_of(problem)
    low, nominal, high = np.reshape(list(problem.ranges.values()), (-1, 3)).T
    x, u, p = _samples(problem, runs, generator)
    x_center, x_spread = x.mean(axis=0), np.maximum(2 * x.std(axis=0), _LEAST_SPREAD * states.scale)
    # The seen signals keep the controller's scales, and the others are scaled by their ranges.
    seen = slice(len(ports.observed) - n_seen, None)
    p_center = np.append(ports.observed.center[seen], nominal[n_seen:])
    p_spread = np.append(ports.observed.scale[seen], np.where(high > low, (high - low) / 2, 1.0)[n_seen:])
    center = np.concatenate([x_center, p_center, ports.applied.center])
    spread = np.concatenate([x_spread, p_spread, ports.applied.scale])
    points = (np.hstack([x, p, u]) - center) / spread

    def outcomes(points: Floats) -> Floats:
        x, p, u = np.hsplit(center + spread * points, [n, n + len(nominal)])
        with np.errstate(all="ignore"):
            following = plant_of(problem).step(np.hstack([x, u[:, : len(ports.previous)], p]), u).states
            return np.hstack([(following - x_center) / x_spread, ports.states.scaled(problem.sensors(x, p))])

    slopes, constants, misses = _regression(outcomes, points)
    by_x, by_p, by_u = np.hsplit(slopes, [n, n + len(nominal)])
    # The rows are the next states and then the readings. A state that nothing needs is not estimated.
    kept = np.append(~idle_states(problem), np.ones(len(ports.states), bool))
    n_kept = int(kept[:n].sum())
    by_x, by_p, by_u, constants = by_x[kept][:, kept[:n]], by_p[kept], by_u[kept], constants[kept]

    # The unseen signals are the estimated loads, along these directions, and otherwise count as noise.
    directions = np.eye(len(loads))[:, loads] @ _visible_loads(by_x, by_p[:, loads])
    n_loads = directions.shape[1]
    is_noise = np.array([name in problem.noise for name in problem.ranges], bool)
    # A signal that is uniform within ±1 has the variance 1/3.
    noise = by_p[:, is_noise] @ by_p[:, is_noise].T / 3 + np.cov(misses[:, kept].T)
    by_state = np.hstack([by_x, by_p @ directions])
    by_seen = np.column_stack([by_p[:, :n_seen], constants])

    def with_loads(rows: Floats) -> Floats:
        """Return the rows of the states, and zeros for the loads, which nothing moves."""
        return np.vstack([rows[:n_kept], np.zeros((n_loads, rows.shape[1]))])

    lower, upper = ((side - x_center)[kept[:n]] / x_spread[kept[:n]] for side in problem.initial_box)
    first_radii = np.append(np.maximum((upper - lower) / 2, _LEAST_SPREAD), np.ones(n_loads))
    names = [f"estimate of {name}" for name, is_kept in zip(states.names, kept, strict=False) if is_kept]
    return LinearModel(
        names=(*names, *(f"estimate of load {number + 1}" for number in range(n_loads))),
        center=np.append(x_center, nominal[n_seen:]),
        spread=block_diag(np.diag(x_spread)[:, kept[:n]], (p_spread[:, None] * directions)[n_seen:]),
        A=np.vstack([by_state[:n_kept], np.eye(n_loads, n_kept + n_loads, n_kept)]),
        B=with_loads(by_u),
        E=with_loads(by_seen),
        C=by_state[n_kept:],
        D=by_seen[n_kept:],
        process_covariance=block_diag(noise[:n_kept, :n_kept], np.zeros((n_loads, n_loads))),
        sensor_covariance=noise[n_kept:, n_kept:] + _LEAST_SENSOR_VARIANCE * np.eye(len(ports.states)),
        first_mean=np.append((lower + upper) / 2, np.zeros(n_loads)),
        first_covariance=np.diag(first_radii**2 / 3),
    )


def _samples(problem: ControlProblem, runs: Trajectories, generator: np.random.Generator) -> list[Floats]:
    """Return rows of states, inputs and signals near the runs, most of them from early steps."""
    n_steps, n_runs = runs.stage_costs.shape
    steps = (n_steps * generator.random(_SAMPLES) ** 2).astype(int)
    lanes = generator.integers(n_runs, size=_SAMPLES)
    samples = []
    for values, signals in (runs.states, problem.scales.states), (runs.inputs, problem.scales.inputs):
        rows = values[steps, lanes]
        widths = _DITHER * np.maximum(2 * rows.std(axis=0), _LEAST_SPREAD * signals.scale)
        samples.append(
            np.clip(rows + widths * generator.uniform(-1, 1, rows.shape), signals.lower, signals.upper)
        )
    p = runs.signals[steps, lanes]
    for column, (name, (low, _, high)) in enumerate(problem.ranges.items()):
        if name in problem.noise:
            p[:, column] = generator.uniform(low, high, _SAMPLES)
    return [*samples, p]


def _regression(function: Callable[[Floats], Floats], points: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the slopes, the constants and the misses of a least-squares fit to a function of rows.

    Each result is fitted only to the columns that it depends on, so that chance adds no false couplings.
    """
    values = function(points)
    defined = np.isfinite(values).all(axis=1)
    points, values = points[defined], values[defined]
    # Each probe takes one column from another sample, which keeps it within its usual range.
    others = np.eye(points.shape[1], dtype=bool)[:, None]
    moved = np.where(others, points[-_PROBES:], points[:_PROBES])
    changes = function(np.vstack(list(moved))).reshape(len(moved), -1, values.shape[1]) - values[:_PROBES]
    depends: Bools = (np.abs(changes) > _NEGLIGIBLE).any(axis=1).T
    slopes, centered = np.zeros(depends.shape), points - points.mean(axis=0)
    for row, columns in enumerate(depends):
        slopes[row, columns] = np.linalg.lstsq(centered[:, columns], values[:, row])[0]
    misses = values - points @ slopes.T
    return slopes, misses.mean(axis=0), misses - misses.mean(axis=0)


def _visible_loads(by_states: Floats, by_loads: Floats) -> Floats:
    """Return, as columns, the combinations of loads that the readings of a plant at rest can tell apart.

    Any other load looks like a shift of the states, and its estimate would never settle.
    """
    unexplained = null_space((by_states - np.eye(*by_states.shape)).T).T @ by_loads
    _, sizes, directions = np.linalg.svd(unexplained, full_matrices=False)
    least = _VISIBLE_SHARE * np.linalg.svd(by_loads, compute_uv=False).max(initial=0.0)
    return np.asarray(directions[sizes > least].T)
