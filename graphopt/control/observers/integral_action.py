"""Connects a controller's integrators to its network, so that training cannot weaken them.

An integrator acts as a shift of the set point: it adds to the last sums what holds the shifted steady state,
and it takes that shift off all that the network reads. The shifted state is then at rest whatever the
network's gains are, so each error follows its integrator by the same factor before and after training.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ..model.domain import extended
from ..model.plant import Trajectories, plant_of
from ..model.problem import ControlProblem
from ..model.tracking import bands_of, true_errors
from ..policy.controller import Controller
from ..policy.forward import Algebra, Layer, limiter

# An integrator at its limit moves its measurement by so many bands.
_AUTHORITY = 8.0
# Within its band, an integrator's time constant is this share of a run, so that a transient adds little.
_INTEGRAL_TIME_SHARE = 0.3
# It is also at least this multiple of the loop's delay. A faster integrator winds up in a slow transient, and
# training then escapes that offset by leaving the slow mode all but unstable.
_DELAYS_PER_INTEGRAL_TIME = 8.0
# The last sums are shifted by this much, to see how the loop responds.
_NUDGE = 1e-3
# A combination of errors is left alone if the inputs move it less than this share of the easiest one.
_UNREACHABLE = 1e-3

# A network's arithmetic on numbers, with a column for each vector.
_ON_COLUMNS = Algebra(
    lambda activation, sums: activation.curve.value(sums),
    limiter,
    np.concatenate,
    dense=lambda weights, biases, values: weights @ values + biases[:, None],
)


class IntegralAction(NamedTuple):
    """How the integrators act. The *known* values are what the network reads: observation and memory."""

    #: With a column for each integrator: how it is to move the known values at rest, and the last sums.
    known_shifts: Floats
    sum_shifts: Floats
    #: Each integrator's time constant, in steps.
    times: Floats

    @property
    def unshifting(self) -> Floats:
        """The matrix that takes the integrators' shifts off the known values."""
        size, count = self.known_shifts.shape
        return np.eye(size) - self.known_shifts @ np.eye(count, size, size - count)

    def applied_to(self, controller: Controller) -> Controller:
        """Return a copy of a controller from `first_controller`, with its integrators connected."""
        (first, *later), observer = controller.layers, controller.observer
        assert observer is not None and controller.bypass is not None
        bypass = controller.bypass @ self.unshifting
        bypass[:, -len(self.times) :] += self.sum_shifts
        units, sums = observer.layers
        return replace(
            controller,
            layers=[Layer(first.weights @ self.unshifting, first.biases), *later],
            bypass=bypass,
            observer=observer._replace(
                layers=[units, Layer(sums.weights / (_AUTHORITY * self.times), sums.biases)]
            ),
        )


def integral_action(
    problem: ControlProblem, controller: Controller, starts: Floats, steps: int
) -> IntegralAction:
    """Design the action from the loop's response to a shift of each last sum, with no integrator read."""
    n_integrals, n_inputs = len(problem.track), len(problem.inputs)
    n_known = controller.layers[0].weights.shape[1]
    is_read = np.arange(n_known) < n_known - n_integrals
    layers = [
        Layer(controller.layers[0].weights * is_read, controller.layers[0].biases),
        *controller.layers[1:],
    ]
    bypass = controller.network.bypass * is_read

    def outcomes(shift: Floats) -> Floats:
        """Return the errors, the known values and the last sums, as (steps, starts, all of those)."""
        last = Layer(layers[-1].weights, layers[-1].biases + shift)
        shifted = replace(controller, layers=[*layers[:-1], last], bypass=bypass)
        runs = plant_of(extended(problem)).run(shifted, starts, 2 * steps + 1)
        errors = true_errors(problem, runs.states[1:-1], runs.signals[1:]) / bands_of(problem)
        known = known_values(problem, shifted, runs) * is_read
        sums = shifted.network.sums(known.reshape(-1, n_known).T, _ON_COLUMNS).T
        return np.concatenate([errors, known, sums.reshape(*known.shape[:2], -1)], axis=2)

    with np.errstate(all="ignore"):
        unmoved = outcomes(np.zeros(n_inputs))
        slopes = np.stack([outcomes(shift) - unmoved for shift in _NUDGE * np.eye(n_inputs)], -1) / _NUDGE
    # The typical response is the median over the runs that stay finite. It has come to rest in their
    # second half.
    slopes = slopes[:, np.isfinite(slopes).all(axis=(0, 2, 3))]
    responses = np.median(slopes, axis=1) if slopes.size else np.zeros((2 * steps, *slopes.shape[2:]))
    at_rest = responses[steps:].mean(axis=0)
    # Each column is the shift of the sums that moves one error by a band, and no other.
    directions = np.linalg.pinv(at_rest[:n_integrals], _UNREACHABLE)
    # The mean delay with which each error follows its own integrator.
    followed = (responses[:, :n_integrals] @ directions).diagonal(axis1=1, axis2=2)
    delays = (followed[steps:].mean(axis=0) - followed[:steps]).sum(axis=0)
    shifts = -_AUTHORITY * at_rest[n_integrals:] @ directions
    times = np.maximum(_INTEGRAL_TIME_SHARE * steps, _DELAYS_PER_INTEGRAL_TIME * delays)
    return IntegralAction(shifts[:n_known], shifts[n_known:], times)


def known_values(problem: ControlProblem, controller: Controller, runs: Trajectories) -> Floats:
    """Return what the network reads at each step but the first, as (steps, starts, values)."""
    x, p = runs.states[1:-1], runs.signals[1:]
    everywhere = np.ones(x.shape[:2], bool)
    readings = problem.sensors(x[everywhere], p[everywhere]).reshape(*x.shape[:2], len(controller.states))
    previous = runs.inputs[:-1, :, : len(controller.ports.previous)]
    observed = np.concatenate([readings, previous, p[:, :, : problem.n_seen_signals]], axis=2)
    return np.concatenate([controller.ports.observed.scaled(observed), runs.memory[:-1]], axis=2)
