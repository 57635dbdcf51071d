"""Follows a network's arithmetic, and gathers it into dense layers.

A reader runs the network's operations on `Flow`s in place of numbers. All that is linear between two
activations then ends up in one layer, however the exporter spelled it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...solvers.arrays import Floats

MOST_WEIGHTS = 500_000  # far more than a proof can follow, and still quick to read
MOST_UNITS = 2048  # in one layer
# A clip is measured from its nearer bound, which costs digits if even that bound is far away.
_FAR_BOUND = 1e6
# Exporters write the largest single-precision number for "no bound".
_NO_BOUND = float(np.finfo(np.float32).max)


class Refused(Exception):
    """The network does something that dense layers cannot. The message completes "it ..."."""


class HiddenLayer(NamedTuple):
    #: (outputs, inputs)
    weights: Floats
    biases: Floats
    activation: str


class DenseNetwork(NamedTuple):
    """Hidden layers, and then a linear one."""

    hidden: tuple[HiddenLayer, ...]
    weights: Floats
    biases: Floats

    @property
    def n_inputs(self) -> int:
        return int((self.hidden[0] if self.hidden else self).weights.shape[1])


@dataclass(frozen=True, eq=False)
class Flow:
    """A tensor that depends on the network's input: `weights @ units + biases`, in some shape.

    The units are those of the last hidden layer, or the network's inputs if there is none yet.
    """

    hidden: tuple[HiddenLayer, ...]
    weights: Floats
    biases: Floats
    shape: tuple[int, ...]

    @classmethod
    def of_inputs(cls, shapes: Sequence[tuple[int, ...]]) -> list[Flow]:
        """Tensors whose entries, end to end, are the network's inputs."""
        sizes = [math.prod(shape) for shape in shapes]
        _check_units(sum(sizes))
        rows = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
        return [cls((), part, np.zeros(len(part)), shape) for part, shape in zip(rows, shapes, strict=True)]

    @property
    def size(self) -> int:
        return len(self.biases)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def network(self) -> DenseNetwork:
        """The network whose output this is."""
        arrays = [self.weights, self.biases, *(part for layer in self.hidden for part in layer[:2])]
        check_weights(sum(array.size for array in arrays))
        if not all(np.isfinite(array).all() for array in arrays):
            raise Refused("has a weight that is not finite")
        return DenseNetwork(self.hidden, self.weights, self.biases)


#: A tensor: a `Flow`, or a NumPy array if it is constant.
Value = Any


def rearranged(value: Value, move: Callable[[Any], Any]) -> Value:
    """Apply a function that only moves, repeats or drops the entries of an array."""
    if not isinstance(value, Flow):
        return np.asarray(move(value))
    places = np.asarray(move(np.arange(value.size).reshape(value.shape)))
    _check_units(places.size)
    rows = places.ravel()
    return Flow(value.hidden, value.weights[rows], value.biases[rows], places.shape)


def add(left: Value, right: Value) -> Value:
    left, right = _broadcast(left, right)
    if not (isinstance(left, Flow) or isinstance(right, Flow)):
        return left + right
    left, right = _in_one_layer([left, right])
    return replace(left, weights=left.weights + right.weights, biases=left.biases + right.biases)


def subtract(left: Value, right: Value) -> Value:
    return add(left, multiply(right, np.array(-1)))


def multiply(left: Value, right: Value) -> Value:
    left, right = _broadcast(left, right)
    flow, factor = (left, right) if isinstance(left, Flow) else (right, left)
    if isinstance(factor, Flow):
        raise Refused("multiplies two values that both depend on the input")
    if not isinstance(flow, Flow):
        return left * right
    factor = factor.ravel()
    return replace(flow, weights=factor[:, None] * flow.weights, biases=factor * flow.biases)


def divide(left: Value, right: Value) -> Value:
    return multiply(left, 1 / constant(right, "a divisor").astype(float))


def constant(value: Value, what: str) -> Any:
    if isinstance(value, Flow):
        raise Refused(f"has {what} that depends on the input")
    return np.asarray(value)


def matmul(left: Value, right: Value) -> Value:
    """As NumPy's, for one vector that depends on the input and one constant matrix."""
    if isinstance(left, Flow):
        flow, matrix = left, constant(right, "a matrix of weights").T
        is_vector, shape = left.shape[-1:] == (left.size,), (*left.shape[:-1], *matrix.shape[:-1])
    elif isinstance(right, Flow):
        flow, matrix = right, left
        is_vector, shape = right.ndim <= 2 and right.shape[:1] == (right.size,), left.shape[:-1]
        shape += right.shape[1:]
    else:
        raise Refused("multiplies two constant matrices")
    if not is_vector or matrix.ndim not in (1, 2) or matrix.shape[-1] != flow.size:
        raise Refused(f"multiplies the shapes {left.shape} and {right.shape}, which is not a dense layer")
    return _mapped(np.atleast_2d(matrix), flow, shape)


def convolve(x: Value, kernels: Value, biases: Value | None) -> Value:
    """A convolution without padding. It is a dense layer if each kernel covers the whole input."""
    kernels = constant(kernels, "a kernel")
    if x.shape != (1, *kernels.shape[1:]):
        raise Refused(f"slides kernels of the shape {kernels.shape[1:]} over an input of {x.shape[1:]}")
    sums = matmul(rearranged(x, np.ravel), kernels.reshape(len(kernels), -1).T)
    sums = sums if biases is None else add(sums, biases)
    return rearranged(sums, lambda a: a.reshape(1, -1, *[1] * (x.ndim - 2)))


def normalise(x: Value, scale: Value, shift: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    """Batch normalisation by stored statistics. Each of those has an entry for each channel, on axis 1."""
    scale, shift, mean, variance = (
        constant(part, "a statistic").astype(float).reshape(-1, *[1] * (x.ndim - 2))
        for part in (scale, shift, mean, variance)
    )
    return add(multiply(subtract(x, mean), scale / np.sqrt(variance + epsilon)), shift)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    flows = [part for part in parts if isinstance(part, Flow)]
    if not flows:
        check_weights(sum(part.size for part in parts))
        return np.concatenate(parts, axis)
    _check_units(sum(part.size for part in parts))
    flows, ends = _in_one_layer(parts), np.cumsum([part.size for part in parts])
    places = [
        np.arange(end - part.size, end).reshape(part.shape) for part, end in zip(flows, ends, strict=True)
    ]
    weights, biases = np.vstack([part.weights for part in flows]), np.hstack([part.biases for part in flows])
    joined = Flow(flows[0].hidden, weights, biases, biases.shape)
    return rearranged(joined, lambda _: np.concatenate(places, axis))


def activate(activation: str, x: Value) -> Flow:
    """End a hidden layer."""
    if not isinstance(x, Flow):
        raise Refused(f"applies {activation} to a constant")
    layer = HiddenLayer(x.weights, x.biases, activation)
    return Flow((*x.hidden, layer), np.eye(x.size), np.zeros(x.size), x.shape)


def clip(x: Value, lower: Value | None, upper: Value | None) -> Value:
    """Clip x, as a layer of ReLUs.

    For any c between the bounds, the result is c + (x − c)₊ − (x − upper)₊ − (c − x)₊ + (lower − x)₊.
    With c at a bound, two of those terms cancel.
    """
    lower, upper = (
        constant(side if bound is None else bound, "a bound")
        for bound, side in ((lower, -np.inf), (upper, np.inf))
    )
    if not isinstance(x, Flow):
        x, lower = _broadcast(x, lower)
        return np.minimum(*_broadcast(np.maximum(x, lower), upper))
    lower, upper = (np.broadcast_to(bound, x.shape).ravel().astype(float) for bound in (lower, upper))
    if not (lower <= upper).all():
        raise Refused("clips between bounds that are out of order")
    if (lower <= -_NO_BOUND).all() and (upper >= _NO_BOUND).all():
        return x
    nearer = np.where(np.abs(lower) <= np.abs(upper), lower, upper)
    c = np.where(np.abs(nearer) <= _FAR_BOUND, nearer, np.clip(0.0, lower, upper))
    kinks = np.array([c, upper, c, lower])
    needed = np.array([c < upper, c < upper, lower < c, lower < c]) & (np.abs(kinks) < _NO_BOUND)
    term, entry = np.nonzero(needed)
    directions, signs = np.array([1, 1, -1, -1])[term], np.array([1, -1, -1, 1])[term]
    sums = multiply(subtract(rearranged(x, lambda a: a.ravel()[entry]), kinks[needed]), directions)
    if not len(entry):
        return add(multiply(x, np.array(0)), c.reshape(x.shape))
    total = _mapped(np.eye(x.size)[:, entry] * signs, activate("relu", sums), x.shape)
    return add(total, c.reshape(x.shape))


def extreme(is_max: bool, left: Value, right: Value, /) -> Value:
    """The larger or the smaller of two values, of which one is constant."""
    x, bound = (right, left) if isinstance(right, Flow) else (left, right)
    return clip(x, bound, None) if is_max else clip(x, None, bound)


def _mapped(matrix: Floats, flow: Flow, shape: tuple[int, ...]) -> Flow:
    _check_units(len(matrix))
    return Flow(flow.hidden, matrix @ flow.weights, matrix @ flow.biases, shape)


def _broadcast(left: Value, right: Value) -> tuple[Value, Value]:
    shape = np.broadcast_shapes(left.shape, right.shape)
    check_weights(math.prod(shape))
    left, right = (rearranged(value, lambda a: np.broadcast_to(a, shape)) for value in (left, right))
    return left, right


def _in_one_layer(values: Sequence[Value]) -> list[Flow]:
    """Some values, of which one at least is a flow, as flows from the same units."""
    first, *others = (value for value in values if isinstance(value, Flow))
    if any(other.hidden is not first.hidden for other in others):
        raise Refused("joins values from different layers, as a skip connection or a second branch does")
    width = first.weights.shape[1]
    return [
        value
        if isinstance(value, Flow)
        else Flow(first.hidden, np.zeros((value.size, width)), value.ravel().astype(float), value.shape)
        for value in values
    ]


def _check_units(count: int) -> None:
    if count > MOST_UNITS:
        raise Refused(f"has a layer of {count:,} units, and the limit is {MOST_UNITS:,}")


def check_weights(count: int) -> None:
    if count > MOST_WEIGHTS:
        raise Refused(f"has more than the limit of {MOST_WEIGHTS:,} weights")
