"""The network's arithmetic on symbols: Pyomo expressions for training, and enclosures for proofs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...compile.expressions.functions import Curve
from ...errors import ModelError
from ...solvers.arrays import Floats
from .activations import RAMP, TANH, Activation
from .signals import ControllerSignals


class Layer(NamedTuple):
    """Its sums are `weights @ values + biases`."""

    #: (outputs, inputs)
    weights: Any
    biases: Any


class FeedForward(NamedTuple):
    """A network whose last layer is linear. Its weights are numbers, or in training Pyomo's variables."""

    layers: Sequence[Layer]
    #: One for each layer but the last.
    activations: Sequence[Activation]
    #: (outputs, inputs): a linear path from the network's inputs to the sums of its last layer.
    bypass: Any = None

    def check(self, what: str, n_inputs: int, n_outputs: int) -> None:
        """Raise `ModelError` unless the shapes fit each other, and these numbers of inputs and outputs."""
        if len(self.activations) != len(self.layers) - 1:
            raise ModelError(
                f"{what} has {len(self.layers)} layers and {len(self.activations)} activations. "
                "It needs at least one layer, and an activation for each but the last"
            )
        width = n_inputs
        for index, (weights, biases) in enumerate(self.layers):
            if biases.ndim != 1 or weights.shape != (len(biases), width):
                raise ModelError(f"{what}'s layer {index} needs {biases.size} rows of {width} weights")
            width = len(biases)
        if width != n_outputs:
            raise ModelError(f"{what}'s last layer has {width} outputs, and needs {n_outputs}")
        if self.bypass is not None and self.bypass.shape != (n_outputs, n_inputs):
            raise ModelError(f"{what}'s bypass needs {n_outputs} rows of {n_inputs} weights")

    def sums(self, inputs: Any, algebra: Algebra) -> Any:
        """Return the sums of the last layer."""
        *hidden, (weights, biases) = self.layers
        signal = inputs
        for depth, (layer, activation) in enumerate(zip(hidden, self.activations, strict=True)):
            sums = algebra.dense(*layer, signal)
            signal = algebra.activate(activation, algebra.keep(sums) if depth else sums)
        if self.bypass is not None:
            weights, signal = np.hstack([weights, self.bypass]), algebra.concatenate([signal, inputs])
        return algebra.dense(weights, biases, signal)


def _unchanged(values: Any, *_: Any) -> Any:
    return values


class Algebra(NamedTuple):
    """What `forward` needs of its vectors, beyond arithmetic and slices."""

    #: Applies an activation to each entry.
    activate: Callable[[Activation, Any], Any]
    #: Applies the function `limiter` to each entry.
    limiter: Callable[[Any], Any]
    concatenate: Callable[[list[Any]], Any]
    #: Sees the sums of each layer after the first, and the result, and may put variables in their place.
    keep: Callable[[Any], Any] = _unchanged
    #: From weights, biases and a vector to a layer's sums.
    dense: Callable[[Any, Any, Any], Any] = lambda weights, biases, values: weights @ values + biases
    #: Brings a vector within lower and upper bounds, which may be infinite. Only `Policy` needs it.
    clip: Callable[[Any, Floats, Floats], Any] = _unchanged
    #: Sees each vector that the exported code stores between its layers, such as the scaled observation.
    store: Callable[[Any], Any] = _unchanged


def limiter(move: Any) -> Any:
    """Return move / (1 + move⁸)^(1/8), a smooth stand-in for clipping to ±1 that never enlarges a move."""
    return move * (1 + move**8) ** -0.125


def _limiter_values(move: Any) -> Any:
    """Return the same on numbers, arranged so that no power overflows."""
    size = np.maximum(np.abs(move), 1.0)
    return move / size * (size**-8.0 + (move / size) ** 8.0) ** -0.125


#: The limiter's values and slopes, for proofs.
LIMITER_CURVE = Curve(_limiter_values, lambda move: (1 + np.abs(move) ** 8.0) ** -1.125)


def forward(
    layers: Sequence[Layer],
    activation: Activation | Sequence[Activation],
    ports: ControllerSignals,
    observed: Any,
    algebra: Algebra,
    bypass: Any = None,
) -> Any:
    """Return the scaled inputs for a scaled observation.

    `activation` is one for all the hidden layers, or one for each.
    """
    activations = [activation] * (len(layers) - 1) if isinstance(activation, Activation) else activation
    signal = FeedForward(layers, activations, bypass).sums(observed, algebra)
    return shaped_inputs(algebra.keep(signal) if activations else signal, ports, observed, algebra)


def shaped_inputs(signal: Any, ports: ControllerSignals, observed: Any, algebra: Algebra) -> Any:
    """Turn the last layer's sums, `signal`, into scaled inputs that keep their bounds and rate limits."""
    inputs, outputs = ports.inputs, []
    for index, (below, above) in enumerate(zip(inputs.shaped_below, inputs.shaped_above, strict=True)):
        output = signal[index : index + 1]
        if below and above:
            output = algebra.activate(TANH, output)
        elif below or above:
            output = algebra.activate(RAMP, output) * (1.0 if below else -1.0)
        if np.isfinite(ports.rate_limits[index]):
            place = len(ports.states) + index
            previous = observed[place : place + 1]
            rate = float(ports.rate_limits[index] / ports.previous.scale[index])
            output = previous + algebra.limiter((output - previous) / rate) * rate
        outputs.append(output)
    return algebra.keep(algebra.concatenate(outputs))
