"""The control law μ(π, x) as Pyomo expressions in the weights π."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike

from ...compile.callbacks.dense_layer import DenseLayer
from ...errors import ModelError
from ...graph.store.components import members
from ...solvers.arrays import Bools, Floats
from ...solvers.reduced.space import LARGEST_DENSE_BORDER
from ..model.horizon import Horizon
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from ..policy.activations import TANH, Activation
from ..policy.controller import Controller
from ..policy.forward import Algebra, Layer, forward, limiter, shaped_inputs
from ..policy.signals import Bounds, ControllerSignals, Signals

# A checkpoint holds up to ten sets of weights, and with more it could not be read again.
MOST_WEIGHTS = 250_000
# The penalty on a weight of the bypass, beside that on any other. A linear gain costs a proof less, but it
# still drives the inputs through their saturation, and magnifies every remainder of the plant.
_BYPASS_PENALTY = 0.2


class Frame(NamedTuple):
    """For each scaled observation: its usual value, the gain that sizes it, and whether the bypass reads it.

    Weights are trained on (observation − center) × gain, which a controller folds into its first layer.
    """

    center: Floats
    gain: Floats
    bypassed: Bools


def _activate(activation: Activation, sums: Any) -> Any:
    return objects(map(activation.pyomo, sums))


def pyomo_algebra(block: Any) -> Algebra:
    """Return the arithmetic of expressions. What it keeps gets variables on the block, if there is one."""

    def keep(expressions: Any) -> Any:
        if block is None:
            return expressions
        if not hasattr(block, "network_signals"):
            block.network_signals, block.network_layers = pyo.VarList(), pyo.ConstraintList()
        variables = objects(block.network_signals.add() for _ in expressions)
        for variable, expression in zip(variables, expressions, strict=True):
            block.network_layers.add(variable == expression)
        return variables

    return Algebra(_activate, limiter, np.concatenate, keep)


def sparse_product(weights: Any, biases: Any, values: Any) -> Any:
    """Return `weights @ values + biases` without the terms whose weight is the number zero."""
    return objects(
        sum((weight * value for weight, value in zip(row, values, strict=True) if not _is_zero(weight)), bias)
        for row, bias in zip(weights, biases, strict=True)
    )


def _is_zero(weight: Any) -> bool:
    return isinstance(weight, int | float) and weight == 0


class Network:
    """Layers of tanh units, with a last layer that maps onto the inputs' bounds.

    Args:
        states, inputs, initial: As in `ControlProblem`. They set the scales that the network works in.
        hidden: The width of each hidden layer.
    """

    #: The number of values that it carries from step to step.
    memory_size = 0
    _activation = TANH
    #: The sampling time that its controllers record, if it was made for a problem.
    _dt: float | None = None
    #: A network that has one also has a linear bypass.
    _frame: Frame | None = None

    def __init__(
        self,
        states: Mapping[str, Bounds],
        inputs: Mapping[str, Bounds],
        hidden: Sequence[int] | int = (10,),
        initial: Mapping[str, Bounds] | None = None,
    ) -> None:
        self._lay_out(
            ControllerSignals.plain(Signals.of_states(states, initial or {}), Signals.of_inputs(inputs)),
            hidden,
        )

    def _lay_out(self, controller_signals: ControllerSignals, hidden: Sequence[int] | int) -> None:
        widths = list(hidden) if isinstance(hidden, Iterable) else [hidden]
        if not all(isinstance(width, Integral) and width >= 1 for width in widths):
            raise ModelError(
                f"hidden must hold positive whole numbers, such as (10,) or (8, 8), not {hidden!r}"
            )
        self.ports, self.hidden = controller_signals, tuple(widths)
        self._shapes = list(
            pairwise([len(controller_signals.observed), *widths, len(controller_signals.inputs)])
        )
        #: The number of weights, biases included.
        self.size = self._n_layer_weights = sum((fan_in + 1) * width for fan_in, width in self._shapes)
        if self.size > MOST_WEIGHTS:
            raise ModelError(
                f"hidden={tuple(widths)} makes {self.size:,} weights, and the limit is {MOST_WEIGHTS:,}"
            )

    @classmethod
    def for_problem(cls, problem: ControlProblem, hidden: Sequence[int] | int = (10,)) -> Network:
        """A network that reads all that the problem measures, in the scales that its dynamics show."""
        network = cls.__new__(cls)
        # A copy has no cached scales, which the problem's functions may have outdated.
        network._lay_out(replace(problem).ports, hidden)
        network._dt = problem.sampling_time
        return network

    def with_frame(self, frame: Frame) -> Network:
        """This network with a bypass from its observations to its last sums. Its weights come last."""
        framed = copy.copy(self)
        framed._frame, framed.size = frame, self.size + len(self.ports.inputs) * int(frame.bypassed.sum())
        return framed

    @property
    def has_bypass(self) -> bool:
        """Whether a linear map leads from its observations straight to the sums of its last layer."""
        return self._frame is not None

    @property
    def is_large(self) -> bool:
        """Whether it is made of `DenseLayer` objects, and so trained by the matrix-free step alone."""
        return not self.memory_size and self.size > LARGEST_DENSE_BORDER

    def roughness(self, weights: Any) -> Any:
        """The sum of squares that the weight penalty multiplies."""
        # The last biases set the steady inputs, and are as harmless as the bypass.
        end = self._n_layer_weights - self.has_bypass * len(self.ports.inputs)
        layers = sum(weight**2 for weight in weights[:end])
        return (
            layers + _BYPASS_PENALTY * sum(weight**2 for weight in weights[end:]) if self._frame else layers
        )

    def initial_weights(self, seed: int | np.random.Generator | None = 0) -> Floats:
        """Random weights that leave the units unsaturated."""
        weights = np.random.default_rng(seed).normal(size=self.size)
        for depth, layer in enumerate(self._layers(weights)):
            layer.weights[:] *= (1.0 if depth else 0.9) / np.sqrt(layer.weights.shape[1])
            layer.biases[:] *= 0.3
        weights[self._n_layer_weights :] = 0.0
        return weights

    def expressions(self, weights: Any, x: Any, block: Any = None) -> list[Any]:
        """The inputs μ(π, x), for an indexed variable π and a sequence or indexed component x.

        After the states, x holds any previous inputs, references and disturbances.
        Given a `block`, the layers after the first get variables and constraints on it. That keeps second
        derivatives sparse, which makes a solve several times faster.
        """
        values, observed = objects(members(x)), self.ports.observed
        if len(values) != len(observed):
            raise ModelError(
                f"The network takes the states {', '.join(observed.names)}, and got {len(values)} values"
            )
        return list(self.law(objects(members(weights)), block)(self.framed(observed.scaled(values))))

    def framed(self, scaled: Any) -> Any:
        """Return what the weights act on, for a scaled observation or for a row of each."""
        return (scaled - self._frame.center) * self._frame.gain if self._frame else scaled

    def law(self, weights: Any, block: Any) -> Callable[[Any], Any]:
        """Return `expressions` for an array of weights, as a function of the `framed` observation."""
        algebra, layers, bypass = pyomo_algebra(block), self._layers(weights), self._bypass(weights)
        physical = self.ports.inputs.physical
        if not self.is_large:
            return lambda seen: physical(forward(layers, self._activation, self.ports, seen, algebra, bypass))
        chain = [
            *(DenseLayer(*layer, self._activation.name) for layer in layers[:-1]),
            DenseLayer(*layers[-1]),
        ]
        shortcut = None if bypass is None else DenseLayer(bypass)

        def inputs_for(seen: Any) -> Any:
            sums = objects(reduce(lambda signal, layer: layer(signal), chain, seen))
            sums = sums if shortcut is None else sums + objects(shortcut(seen))
            return physical(shaped_inputs(sums, self.ports, seen, algebra))

        return inputs_for

    def chooser(self, weights: Any, horizon: Horizon) -> Callable[[int, Any, Any], Any]:
        """The function by which `horizon.unroll` gets each step's inputs from this network."""
        law = self.law(weights, horizon.model)
        return lambda _, observed, __: law(self.framed(observed))

    def controller(self, weights: ArrayLike) -> Controller:
        """Return the controller with these weights, such as `solution.value(master.pi)`.

        Raises:
            ModelError: If they are not `size` finite numbers.
        """
        return self.state_controller(weights)

    def state_controller(self, weights: ArrayLike) -> Controller:
        """Return the controller with these weights that reads the states themselves, whatever the sensors.

        :meta private:
        """
        values = np.array(weights, float)
        if not np.isfinite(values).all():
            raise ModelError("The weights of a controller must be finite")
        layers, bypass = self._layers(values), self._bypass(values)
        if self._frame:
            center, gain, _ = self._frame
            first, bypass = layers[0].weights * gain, bypass * gain
            layers[0] = Layer(first, layers[0].biases - first @ center)
            layers[-1] = Layer(layers[-1].weights, layers[-1].biases - bypass @ center)
        return Controller(self.ports, layers, self._activation.name, self._dt, bypass)

    def weights_of(self, controller: Controller) -> Floats:
        """The inverse of `controller`, for one of this shape that may observe in other scales."""
        ours, theirs, count = self.ports.observed, controller.ports.observed, len(self.ports.observed)
        center, gain, bypassed = self._frame or Frame(np.zeros(count), np.ones(count), np.zeros(count, bool))
        # Its scaled observation is offset + factor × what this network's weights act on.
        offset = theirs.scaled(ours.physical(center))
        factor = np.divide(ours.scale / theirs.scale, gain, out=np.zeros(count), where=gain != 0)
        layers, bypass = list(controller.layers), controller.bypass
        bypass = np.zeros((len(self.ports.inputs), count)) if bypass is None else bypass
        layers[0] = Layer(layers[0].weights * factor, layers[0].biases + layers[0].weights @ offset)
        layers[-1] = Layer(layers[-1].weights, layers[-1].biases + bypass @ offset)
        parts = [*(part for layer in layers for part in layer), (bypass * factor)[:, bypassed]]
        return np.concatenate([part.ravel() for part in parts])

    def _bypass(self, weights: Any) -> Any:
        """The bypass as a matrix, or None if there is none."""
        if not self._frame:
            return None
        matrix = np.zeros((len(self.ports.inputs), len(self.ports.observed)), weights.dtype)
        matrix[:, self._frame.bypassed] = weights[self._n_layer_weights :].reshape(len(matrix), -1)
        return matrix

    def _layers(self, weights: Any) -> list[Layer]:
        """Views of a flat vector: for each layer its weights, row by row, then its biases."""
        if weights.shape != (self.size,):
            raise ModelError(f"The network has {self.size} weights, and got the shape {weights.shape}")
        layers, end = [], 0
        for fan_in, width in self._shapes:
            first_weight, first_bias = end, end + fan_in * width
            end = first_bias + width
            matrix = weights[first_weight:first_bias].reshape(width, fan_in)
            layers.append(Layer(matrix, weights[first_bias:end]))
        return layers
