"""A network without memory, for sensors whose latest readings give every state.

An observer would gain next to nothing there. It would double the loop's states, which makes the controller
far slower to train and to prove, and its user would have to keep its memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from ...solvers.arrays import Floats
from ..model.horizon import Horizon
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from ..observers.full_state import loads_of
from ..policy.controller import Controller
from ..policy.forward import Layer
from .network import Network, sparse_product

# The readings give the states if they miss by no more than this share of their scales, as a root mean square.
# A quadratic cost pays for the square of that, so no filter could save much.
_MOST_MISS = 0.01
# The fit has so many samples for each of its coefficients, so that a small miss cannot be chance.
_SAMPLES_PER_COEFFICIENT = 16
# A smaller coefficient is the fit's rounding. Zero keeps the training graph sparse.
_NEGLIGIBLE = 1e-9


def has_memory(problem: ControlProblem) -> bool:
    """Return whether `train` gives a controller for this derived problem an observer."""
    return problem.needs_observer and _states_from_readings(problem) is None


def network_for(problem: ControlProblem, hidden: Sequence[int] | int) -> Network:
    """Return the network without memory that suits the problem."""
    estimator = _states_from_readings(problem)
    if estimator is None:
        return Network.for_problem(problem, hidden)
    return SensedNetwork(problem, hidden, estimator)


class SensedNetwork(Network):
    """Its weights act on the states as one linear map finds them from the readings.

    So it imitates plans as any other network does, and is then trained in the loop with the real sensors.
    """

    def __init__(self, problem: ControlProblem, hidden: Sequence[int] | int, estimator: Layer) -> None:
        """The estimator maps the scaled readings to the scaled states."""
        self._lay_out(problem.ports, hidden)
        self._problem, self._estimator, self._dt = problem, estimator, problem.sampling_time

    def chooser(self, weights: Any, horizon: Horizon) -> Callable[[int, Any, Any], Any]:
        problem, choose = self._problem, super().chooser(weights, horizon)

        def choose_from_readings(step: int, observed: Any, previous: Any) -> Any:
            x, others = np.split(observed, [len(problem.states)])
            readings = problem.measured(problem.scales.states.physical(x), horizon.signals(step))
            scaled = problem.sensed_ports.states.scaled(objects(readings.values()))
            return choose(step, np.concatenate([sparse_product(*self._estimator, scaled), others]), previous)

        return choose_from_readings

    def controller(self, weights: ArrayLike) -> Controller:
        """The controller with these weights, whose first layer and bypass include the estimator."""
        direct, n_others = self.state_controller(weights), len(self.ports.observed) - len(self.ports.states)
        matrix = block_diag(self._estimator.weights, np.eye(n_others))
        offset = np.pad(self._estimator.biases, (0, n_others))
        layers, bypass = list(direct.layers), direct.bypass
        layers[0] = Layer(layers[0].weights @ matrix, layers[0].biases + layers[0].weights @ offset)
        if bypass is not None:
            layers[-1], bypass = (
                Layer(layers[-1].weights, layers[-1].biases + bypass @ offset),
                bypass @ matrix,
            )
        return replace(direct, ports=self._problem.sensed_ports, layers=layers, bypass=bypass)


@lru_cache(maxsize=4)
def _states_from_readings(problem: ControlProblem) -> Layer | None:
    """Return the linear map from the scaled readings to the scaled states, unless memory is needed.

    It is needed to remove an offset, to learn an uncertain parameter, or where that map misses the states.
    """
    if problem.measurements is None or problem.track or loads_of(problem).any():
        return None
    states, readings, generator = problem.scales.states, problem.sensed_ports.states, np.random.default_rng(0)
    count = _SAMPLES_PER_COEFFICIENT * (len(readings) + 1)
    usual = np.clip(states.center + np.outer([-1, 1], states.scale), states.lower, states.upper)
    x = generator.uniform(usual[0], usual[1], (count, len(states)))
    least, nominal, greatest = np.reshape(list(problem.ranges.values()), (-1, 3)).T

    def read(signals: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.column_stack([readings.scaled(problem.sensors(x, signals)), np.ones(count)])

    calm, noisy = (
        read(np.tile(nominal, (count, 1))),
        read(generator.uniform(least, greatest, (count, len(least)))),
    )
    if not np.isfinite([calm, noisy]).all():
        return None
    coefficients = np.linalg.lstsq(calm, states.scaled(x))[0]
    coefficients[np.abs(coefficients) < _NEGLIGIBLE] = 0.0
    miss = np.sqrt(np.mean((noisy @ coefficients - states.scaled(x)) ** 2))
    return Layer(coefficients[:-1].T, coefficients[-1]) if miss <= _MOST_MISS else None
