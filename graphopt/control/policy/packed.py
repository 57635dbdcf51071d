"""A controller as flat arrays, and its arithmetic on numbers."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...compile.expressions.switch import switch_over
from ...solvers.arrays import Floats, Ints
from ...solvers.jit.kernels import kernel
from .activations import ACTIVATIONS, RAMP, TANH
from .forward import FeedForward
from .signals import ControllerSignals

_activate = switch_over([(activation.scalar, 1) for activation in ACTIVATIONS.values()])
_tanh, _ramp = TANH.scalar, RAMP.scalar
_TANH_PLACE = list(ACTIVATIONS).index(TANH.name)


class Packed(NamedTuple):
    """The arguments of the kernel `evaluate`, which make a call take about a microsecond."""

    #: The number of states, then the width of the observation and of each layer.
    sizes: Ints
    #: For each observed signal: its center and scale.
    scaling: Floats
    #: For each layer: its biases, then the weights on each of its inputs. The rows of any bypass follow.
    weights: Floats
    #: For each input: its center, scale, bounds and rate limit, and whether it is shaped below and above.
    outputs: Floats
    #: The place in `ACTIVATIONS` of each hidden layer's activation.
    activations: Ints

    @classmethod
    def of(cls, ports: ControllerSignals, network: FeedForward, memory_size: int = 0) -> Packed:
        """Pack a network that reads the observation, and then so many entries of memory."""
        layers = network.layers
        rows = [np.vstack([biases, weights.T]) for weights, biases in layers]
        observed, inputs = ports.observed, ports.inputs
        scaling = np.vstack(
            [np.column_stack([observed.center, observed.scale]), np.tile([0, 1], (memory_size, 1))]
        )
        limits = inputs.lower, inputs.upper, ports.rate_limits, inputs.shaped_below, inputs.shaped_above
        return cls(
            np.array([len(ports.states), len(scaling), *(len(layer.biases) for layer in layers)]),
            scaling,
            np.concatenate(rows if network.bypass is None else [*rows, network.bypass], axis=None),
            np.column_stack([inputs.center, inputs.scale, *limits]),
            np.array([list(ACTIVATIONS).index(activation.name) for activation in network.activations], int),
        )

    @property
    def contents(self) -> tuple[Ints, Floats, Floats, Floats]:
        """Its numbers as a saved fingerprint hashes them, with the weights unit by unit."""
        parts, end = [], 0
        for fan_in, width in pairwise(self.sizes[1:].tolist()):
            start, end = end, end + (fan_in + 1) * width
            parts.append(self.weights[start:end].reshape(-1, width).T)
        return self.sizes, self.scaling, np.concatenate([*parts, self.weights[end:]], axis=None), self.outputs

    def __call__(self, observed: Floats) -> Floats:
        """Return the outputs for a vector, or for a batch of them along the last axis."""
        if observed.ndim == 1:
            return evaluate.run(*self, observed.ravel())
        evaluate.ready()  # Python would take long over a batch.
        return np.reshape(evaluate.run(*self, observed.ravel()), (*observed.shape[:-1], len(self.outputs)))


@kernel(error_model="numpy")
def evaluate(
    sizes: Ints, scaling: Floats, weights: Floats, outputs: Floats, activations: Ints, observed: Floats
) -> Floats:
    """Return the inputs for observations that lie end to end, and lay them end to end too."""
    width, count = sizes[1], len(outputs)
    result = np.empty(len(observed) // width * count)
    widest = 0
    for size in sizes:
        widest = max(widest, size)
    signal, sums = np.empty(widest), np.empty(widest)
    for row in range(len(observed) // width):
        for i in range(width):
            signal[i] = (observed[row * width + i] - scaling[i, 0]) / scaling[i, 1]
        place = 0
        for layer in range(2, len(sizes)):
            # The inner loops run over the units, and so are vectorised with each sum still in its order.
            # Unsigned indices spare Numba's test for negative ones, which would prevent that.
            units = np.uint64(sizes[layer])
            for unit in range(units):
                sums[unit] = weights[np.uint64(place) + unit]
            for i in range(sizes[layer - 1]):
                first, value = np.uint64(place + (i + 1) * sizes[layer]), signal[i]
                for unit in range(units):
                    sums[unit] += weights[first + unit] * value
            place += (sizes[layer - 1] + 1) * sizes[layer]
            if layer < len(sizes) - 1 and activations[layer - 2] == _TANH_PLACE:
                for unit in range(units):
                    signal[unit] = _tanh(sums[unit])
            elif layer < len(sizes) - 1:
                for unit in range(sizes[layer]):
                    signal[unit] = _activate(activations[layer - 2], sums[unit], 0.0)
        # Any weights that are left over are the bypass.
        if place < len(weights):
            for i in range(width):
                signal[i] = (observed[row * width + i] - scaling[i, 0]) / scaling[i, 1]
            for unit in range(count):
                for i in range(width):
                    sums[unit] += weights[place + unit * width + i] * signal[i]
        for i in range(count):
            lower, upper, rate, value = outputs[i, 2], outputs[i, 3], outputs[i, 4], sums[i]
            # This is 1 for an input with a lower bound alone, -1 for an upper one alone, and else 0.
            side = outputs[i, 5] - outputs[i, 6]
            if side:
                value = side * _ramp(value)
            elif outputs[i, 5]:
                value = _tanh(value)
            u = outputs[i, 0] + outputs[i, 1] * value
            if rate < np.inf:
                previous = observed[row * width + sizes[0] + i]
                move = (u - previous) / rate
                u = previous + rate * move * (1 + move**8) ** -0.125
            # NaN stays NaN.
            result[row * count + i] = lower if u < lower else upper if u > upper else u
    return result
