"""A network and its observer, as Pyomo expressions in the weights π of one graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...compile.expressions.extra_functions import maximum, minimum
from ...errors import ModelError
from ...solvers.arrays import Floats
from ..model.feedback import Feedback
from ..model.horizon import Horizon
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from ..policy.controller import Controller
from ..policy.forward import FeedForward, Layer
from ..policy.observer import Policy
from .network import Network, pyomo_algebra, sparse_product

# Random weights are changes of this size to the first controller.
_RANDOM_CHANGE = 0.02
# The penalty on a change of a linear gain, beside that on a weight of the network's layers.
_GAIN_PENALTY = 0.1
# An estimate that the readings hardly correct at first may still learn corrections of this size.
_LEAST_GAIN = 1e-3


class RecurrentNetwork(Network):
    """The weights are changes to a first controller: to its network, and to its observer's gains and offsets.

    They act on *features*: the innovations, and all else that the network reads but the readings and the
    integrators. A reading and its prediction are nearly equal, and would make the graph ill-conditioned.
    The observer's model and the integrators stay as they are, so that training cannot undo what they ensure.
    """

    def __init__(self, problem: ControlProblem, first: Controller, features: Floats) -> None:
        """The rows of `features` act on what the network reads and on a 1. The last gives that 1."""
        self._problem, self._first, self._features = problem, first, features
        self.ports, self.hidden = first.ports, tuple(len(layer.biases) for layer in first.layers[:-1])
        n_readings = len(first.states)
        self._corrections = self._features[[*range(n_readings), -1]]
        self.memory_size = self._first.policy.memory_size
        n_estimates = self.memory_size - len(problem.track)
        # A load's estimate sums its corrections, so a small one goes far. Each is sized by the first gains.
        _, _, observer = first.policy
        assert observer is not None
        linear = observer.layers[0].weights if observer.bypass is None else observer.bypass
        gains = linear[:n_estimates, :n_readings] / features[:, :n_readings].diagonal()
        self._gain_sizes = np.maximum(np.linalg.norm(gains, axis=1), _LEAST_GAIN)
        self._shapes = [
            (len(self._first.layers[0].biases), len(self._features)),
            *((len(biases), weights.shape[1] + 1) for weights, biases in self._first.layers[1:]),
            (len(self.ports.inputs), len(self._features) - 1),
            (n_estimates, len(self._corrections)),
        ]
        self.size = sum(rows * columns for rows, columns in self._shapes)

    @property
    def has_bypass(self) -> bool:
        return True

    def initial_weights(self, seed: int | np.random.Generator | None = 0) -> Floats:
        return _RANDOM_CHANGE * np.random.default_rng(seed).normal(size=self.size)

    def roughness(self, weights: Any) -> Any:
        *changes, bypass, gains = self._parts(weights)
        first, *later = (np.column_stack(layer) for layer in self._first.layers)
        before = [np.linalg.lstsq(self._features.T, first.T)[0].T, *later]
        layers = sum(((old + change) ** 2).sum() for old, change in zip(before, changes, strict=True))
        return layers + _GAIN_PENALTY * ((bypass**2).sum() + (gains**2).sum())

    def controller(self, weights: ArrayLike) -> Controller:
        values = np.array(weights, float)
        if not np.isfinite(values).all():
            raise ModelError("The weights of a controller must be finite")
        _, network, observer = self._policy(values)
        return replace(
            self._first,
            dt=self._problem.sampling_time,
            layers=network.layers,
            bypass=network.bypass,
            observer=observer,
        )

    def chooser(self, weights: Any, horizon: Horizon) -> Callable[[int, Any, Any], Any]:
        """Return what `horizon.unroll` takes. It carries the memory from each step to the next."""
        problem, states = self._problem, self._problem.scales.states
        # The last layer keeps the bounds that matter, so the inputs need no clip.
        infinite = np.full(len(self.ports.inputs), np.inf)
        ports = replace(self.ports, inputs=replace(self.ports.inputs, lower=-infinite, upper=infinite))
        algebra = pyomo_algebra(horizon.model)._replace(dense=sparse_product, clip=_clipped)
        memory = None

        def measure(x: Any, p: Any) -> Any:
            return objects(problem.measured(x, p).values())

        def choose(step: int, observed: Any, previous: Any) -> Any:
            nonlocal memory
            # Steps that shared an expression would be compiled as one huge formula, so each gets its own.
            feedback = Feedback(problem, self._policy(weights)._replace(ports=ports), algebra, measure)
            start, p = (
                np.concatenate([states.physical(observed[: len(states)]), previous]),
                horizon.signals(step),
            )
            state = feedback.first_state(start, p) if memory is None else np.concatenate([start, memory])
            u, memory = feedback.decide(state, p)
            return u

        return choose

    def _parts(self, weights: Any) -> list[Any]:
        """The changes to each layer, with its biases last, then those to the bypass and to the observer."""
        ends = np.cumsum([rows * columns for rows, columns in self._shapes])
        return [
            part.reshape(shape)
            for part, shape in zip(np.split(weights, ends[:-1]), self._shapes, strict=True)
        ]

    def _policy(self, weights: Any) -> Policy:
        ports, network, observer = self._first.policy
        assert observer is not None
        *changes, bypass, gains = self._parts(weights)
        changes[0], bypass = _times(changes[0], self._features), _times(bypass, self._features[:-1])
        layers = [
            Layer(old.weights + change[:, :-1], old.biases + change[:, -1])
            for old, change in zip(network.layers, changes, strict=True)
        ]
        layers[-1] = Layer(layers[-1].weights, layers[-1].biases + bypass[:, -1])
        network = FeedForward(layers, network.activations, network.bypass + bypass[:, :-1])

        gains = gains * self._gain_sizes[:, None]
        gains = np.pad(_times(gains, self._corrections), ((0, len(self._problem.track)), (0, 0)))
        linear = np.pad(gains[:, :-1], ((0, 0), (0, len(ports.inputs))))
        *hidden, last = observer.layers
        if hidden:
            observer = observer._replace(bypass=observer.bypass + linear)
        last = Layer(last.weights if hidden else last.weights + linear, last.biases + gains[:, -1])
        return Policy(ports, network, observer._replace(layers=[*hidden, last]))


def _times(weights: Any, matrix: Floats) -> Any:
    """Return `weights @ matrix`, for numbers or for Pyomo's variables."""
    if weights.dtype != object:
        return weights @ matrix
    return np.array([sparse_product(matrix.T, np.zeros(matrix.shape[1]), row) for row in weights])


def _clipped(values: Any, lower: Floats, upper: Floats) -> Any:
    rows = zip(values, lower.tolist(), upper.tolist(), strict=True)
    return objects(
        minimum(maximum(value, low), high) if high < np.inf else value for value, low, high in rows
    )
