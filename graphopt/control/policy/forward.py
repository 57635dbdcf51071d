"""The network's arithmetic on symbols: Pyomo expressions for training, and enclosures for proofs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...compile.expressions.functions import Curve
from ...solvers.arrays import Floats
from .activations import RAMP, TANH, Activation
from .signals import ControllerSignals


class Layer(NamedTuple):
    #: (outputs, inputs)
    weights: Any
    biases: Any


class Algebra(NamedTuple):
    """What `forward` needs of its vectors, beyond arithmetic and slices."""

    activate: Callable[[Activation, Any], Any]
    limiter: Callable[[Any], Any]
    concatenate: Callable[[list[Any]], Any]
    #: Sees the sums of each layer after the first, and the result, and may put variables in their place.
    keep: Callable[[Any], Any]


def limiter(move: Any) -> Any:
    """A smooth stand-in for clipping to ±1, which never enlarges a move."""
    return move * (1 + move**8) ** -0.125


def _limiter_values(move: Floats) -> Floats:
    """Past 1e30 its formula would overflow."""
    return np.where(np.abs(move) < 1e30, np.copysign(limiter(np.abs(move)), move), np.nan)


LIMITER_CURVE = Curve(_limiter_values, lambda move: (1 + np.abs(move) ** 8) ** -1.125)


def forward(
    layers: Sequence[Layer],
    activation: Activation,
    controller_signals: ControllerSignals,
    observed: Any,
    algebra: Algebra,
) -> Any:
    """From a scaled observation to the scaled inputs. `activation` is that of the hidden layers."""
    signal = layers[0].weights @ observed + layers[0].biases
    for weights, biases in layers[1:]:
        signal = algebra.keep(weights @ algebra.activate(activation, signal) + biases)
    inputs, outputs = controller_signals.inputs, []
    for index, (below, above) in enumerate(zip(inputs.shaped_below, inputs.shaped_above, strict=True)):
        output = signal[index : index + 1]
        if below and above:
            output = algebra.activate(TANH, output)
        elif below or above:
            output = algebra.activate(RAMP, output) * (1.0 if below else -1.0)
        if np.isfinite(controller_signals.rate_limits[index]):
            previous = observed[len(controller_signals.states) + index :][:1]
            rate = float(controller_signals.rate_limits[index] / controller_signals.previous.scale[index])
            output = previous + algebra.limiter((output - previous) / rate) * rate
        outputs.append(output)
    return algebra.keep(algebra.concatenate(outputs))
