"""A chain of dense layers on arrays, with its derivatives, all as matrix products.

Layer l turns its signal a into the sums z = W a + b, and those into the next signal σ(z). The weights of a
chain are one vector: for each layer W row by row, and then b. Signals have a row for each point.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .arrays import Floats
from .tanh import tanh_of_each


class UnitFunction(NamedTuple):
    """An activation σ, and its first two derivatives as functions of its value."""

    value: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    curvature: Callable[[Floats], Floats]


UNIT_FUNCTIONS: dict[str | None, UnitFunction] = {
    None: UnitFunction(lambda z: z, np.ones_like, np.zeros_like),
    "tanh": UnitFunction(tanh_of_each, lambda a: 1 - a * a, lambda a: 2 * a * (a * a - 1)),
    "sigmoid": UnitFunction(
        lambda z: (1 + tanh_of_each(z / 2)) / 2, lambda a: a * (1 - a), lambda a: a * (1 - a) * (1 - 2 * a)
    ),
    "softplus": UnitFunction(
        lambda z: np.logaddexp(0.0, z), lambda a: -np.expm1(-a), lambda a: -np.expm1(-a) * np.exp(-a)
    ),
    "relu": UnitFunction(lambda z: np.maximum(z, 0.0), np.sign, np.zeros_like),
}


class LayerShape(NamedTuple):
    """The numbers of a layer's inputs and outputs, and its key in `UNIT_FUNCTIONS`."""

    fan_in: int
    width: int
    activation: str | None

    @property
    def n_weights(self) -> int:
        return (self.fan_in + 1) * self.width


def unpacked(shapes: Sequence[LayerShape], weights: Floats) -> list[tuple[Floats, Floats]]:
    """Return views of each layer's matrix and biases, along the last axis of the weights."""
    layers, end = [], 0
    for fan_in, width, _ in shapes:
        start, middle, end = end, end + fan_in * width, end + (fan_in + 1) * width
        matrix = weights[..., start:middle].reshape(*weights.shape[:-1], width, fan_in, copy=False)
        layers.append((matrix, weights[..., middle:end]))
    return layers


class ForwardPass:
    """The signals of a chain at some points. Derivatives have a further first axis, for several at once."""

    def __init__(self, shapes: Sequence[LayerShape], weights: Floats, inputs: Floats) -> None:
        self.shapes, self.matrices, self.signals = shapes, [], [inputs]
        for shape, (matrix, biases) in zip(shapes, unpacked(shapes, weights), strict=True):
            sums = self.signals[-1] @ matrix.T
            sums += biases
            self.matrices.append(matrix)
            self.signals.append(UNIT_FUNCTIONS[shape.activation].value(sums))

    @property
    def outputs(self) -> Floats:
        return self.signals[-1]

    @cached_property
    def slopes(self) -> list[Floats]:
        """σ′ of each layer."""
        pairs = zip(self.shapes, self.signals[1:], strict=True)
        return [UNIT_FUNCTIONS[shape.activation].slope(signal) for shape, signal in pairs]

    def adjoints(self, of_outputs: Floats) -> list[Floats]:
        """From a function's derivatives by the outputs, to those by the inputs and by each layer's sums."""
        found, adjoint = [], of_outputs
        for matrix, slope in zip(self.matrices[::-1], self.slopes[::-1], strict=True):
            found.append(adjoint * slope)
            adjoint = found[-1] @ matrix
        return [adjoint, *found[::-1]]

    def input_jacobian(self) -> Floats:
        """Return the derivatives as (outputs, points, inputs), by a pass for each of whichever are fewer."""
        n_inputs, n_outputs = self.shapes[0].fan_in, self.shapes[-1].width
        if n_outputs <= n_inputs:
            return self.adjoints(np.eye(n_outputs)[:, None])[0]
        change: Floats = np.eye(n_inputs)[:, None]
        for matrix, slope in zip(self.matrices, self.slopes, strict=True):
            change = change @ matrix.T * slope
        return change.T
