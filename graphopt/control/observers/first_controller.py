"""Turns a controller that sees everything into one with an observer, by the separation principle.

A Kalman filter with the gain L estimates the states and the loads, ξ, of a `LinearModel`. The network then
reads the corrected estimate in place of the true values:

    innovation = y − C ξ − D s        corrected = ξ + L innovation        ξ⁺ = A corrected + B v + E s

All of that is linear, so it folds into the network's first layer and into the observer's layers.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from ..model.domain import extended
from ..model.plant import Trajectories, plant_of
from ..model.problem import ControlProblem
from ..model.tracking import bands_of, tracking_errors
from ..policy.controller import Controller
from ..policy.forward import Layer
from ..policy.observer import Observer
from .linear_model import LinearModel

# Filters are tried from fast to slow, and the one whose closed loop does best is kept.
_RESTART_RATES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4)
# A run counts as lost once it breaks a limit by this share of its scale.
_LOST = 0.25


def integral_names(problem: ControlProblem) -> tuple[str, ...]:
    """Return what a controller's memory calls its integrators, which come last."""
    return tuple(f"integral of {name} - {target}" for name, target in problem.track.items())


def first_controller(
    problem: ControlProblem, full_state: Controller, model: LinearModel, starts: Floats, steps: int
) -> tuple[Controller, Floats]:
    """Return the controller, and the rows that give its innovation from the known values.

    The innovation is what the readings differ by from their prediction. The network does not read the
    integrators yet.
    """
    assembly, plant = _Assembly(problem, full_state, model), plant_of(extended(problem))
    candidates = []
    for rate in _RESTART_RATES:
        # The filter's Riccati equation has no solution if an unstable motion is hidden.
        with suppress(np.linalg.LinAlgError, ValueError):
            candidates.append(assembly.controller(model.kalman_gain(rate)))
    if not candidates:
        raise ModelError(
            f"The measurements {', '.join(problem.measured_names)} do not show every unstable motion of the "
            "plant, so no controller can hold it. Measure more of the states"
        )
    best = min(candidates, key=lambda controller: _rank(problem, plant.run(controller, starts, steps)))
    return best, assembly.innovation


def _rank(problem: ControlProblem, runs: Trajectories) -> tuple[int, float]:
    """Return the number of runs that are lost, and the cost of the others. Lower is better."""
    is_held = runs.violations(problem.limits.scales) <= _LOST
    return int((~is_held).sum()), float(runs.costs[is_held].sum())


@dataclass(frozen=True, eq=False)
class _Assembly:
    """Builds the controller's layers as products of matrices.

    Each matrix acts on the *known* values: the scaled observation, the memory, and then a 1.
    """

    problem: ControlProblem
    full_state: Controller
    model: LinearModel

    @property
    def _selections(self) -> list[Floats]:
        """Rows that pick the readings, previous inputs, seen signals, estimates, integrals, and the 1."""
        problem, ports = self.problem, self.problem.sensed_ports
        sizes = (
            len(ports.states),
            len(ports.previous),
            problem.n_seen_signals,
            len(self.model.names),
            len(problem.track),
        )
        return np.vsplit(np.eye(sum(sizes) + 1), np.cumsum(sizes))

    @property
    def innovation(self) -> Floats:
        """The rows that give what the readings differ by from their prediction."""
        readings, _, seen, estimates, _, one = self._selections
        return np.asarray(readings - self.model.C @ estimates - self.model.D @ np.vstack([seen, one]))

    def controller(self, gain: Floats) -> Controller:
        """Return the controller for this gain. Its integrators are not read yet, and their rates are 1."""
        problem, ports, model = self.problem, self.problem.sensed_ports, self.model
        *observation, estimates, _, one = self._selections
        corrected = estimates + gain @ self.innovation
        observed = ports.observed
        physical = np.vstack(observation) * observed.scale[:, None] + observed.center[:, None] * one
        estimated = model.spread @ corrected + model.center[:, None] * one
        states, unseen = np.vsplit(estimated, [len(problem.states)])
        # The full-state network reads the unseen signals as further disturbances, in scales of its own.
        theirs = self.full_state.ports.observed
        in_sight = np.vstack([states, physical[len(ports.states) :], unseen])
        scaled = (in_sight - theirs.center[:, None] * one) / theirs.scale[:, None]

        layers, bypass = list(self.full_state.layers), self.full_state.bypass
        bypass = np.zeros((len(ports.inputs), len(theirs))) if bypass is None else bypass
        layers[0] = _layer(layers[0].weights @ scaled + layers[0].biases[:, None] * one)
        direct = _layer(bypass @ scaled)
        layers[-1] = Layer(layers[-1].weights, layers[-1].biases + direct.biases)
        observer = self._observer(corrected, physical)
        return Controller(
            ports, layers, self.full_state.activation, problem.sampling_time, direct.weights, observer
        )

    def _observer(self, corrected: Floats, physical: Floats) -> Observer:
        """Return the observer, given the rows of the corrected estimate and of the unscaled observation."""
        problem, ports, model = self.problem, self.problem.sensed_ports, self.model
        _, _, seen, estimates, integrals, one = self._selections
        n_integrals, n_inputs = len(integrals), len(ports.inputs)
        first = self._first_estimate()
        # The update is the model's prediction. It reads the scaled inputs after the known values.
        update = _layer(np.vstack([model.A @ corrected + model.E @ np.vstack([seen, one]), integrals]))
        by_inputs = np.pad(model.B, ((0, n_integrals), (0, 0)))
        linear = Layer(np.hstack([update.weights, by_inputs]), update.biases)
        names = (*model.names, *integral_names(problem))
        limits = np.append(np.full(len(estimates), np.inf), np.ones(n_integrals))
        if not problem.track:
            return Observer(names, limits, first, [linear])

        # The errors are linear in the known values, so zero and a point on each axis give their rows.
        points = np.hstack([physical[:, :-1] + physical[:, -1:], physical[:, -1:]])
        errors = (
            tracking_errors(problem, points, points[len(physical) - len(seen) :]) / bands_of(problem)[:, None]
        )
        # Each integrator adds the tanh of its error, so those make a hidden layer beside the linear update.
        units = Layer(np.pad(errors[:, :-1] - errors[:, -1:], ((0, 0), (0, n_inputs))), errors[:, -1])
        sums = Layer(np.eye(len(names), n_integrals, -len(estimates)), linear.biases)
        return Observer(names, limits, first, [units, sums], linear.weights)

    def _first_estimate(self) -> Layer:
        """Return the layer that gives the mean of the starts which could have given the first reading."""
        model, (*_, estimates, integrals, one) = self.model, self._selections
        mean = model.first_mean[:, None] * one
        # This is the innovation with that mean of all the starts in place of the estimates.
        surprise = self.innovation - self.innovation @ estimates.T @ (estimates - mean)
        rows = mean + model.gain(model.first_covariance) @ surprise
        weights, biases = _layer(np.vstack([rows, np.zeros_like(integrals)]))
        return Layer(weights[:, : len(self.problem.sensed_ports.observed)], biases)


def _layer(matrix: Floats) -> Layer:
    """Return a matrix that acts on values and then a 1 as weights and biases."""
    return Layer(matrix[:, :-1], matrix[:, -1])
