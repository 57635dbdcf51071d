"""Dense layers as Pyomo expressions.

A chain of layers is one call, as of a black box. Its hidden units have no Pyomo objects, and all the calls
of a layer share one node that lists its weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core.base.component import ComponentBase
from pyomo.core.expr.numeric_expr import NumericValue

from ...errors import ModelError
from ...solvers.arrays import Floats
from ...solvers.dense_layers import UNIT_FUNCTIONS, ForwardPass, LayerShape
from .expressions import BlackBoxCall, BlackBoxOutput, DetailedNode


@dataclass(frozen=True)
class Chain:
    """Some layers in sequence, which take the place of a black box.

    Its inputs are the first layer's, and then all the weights.
    """

    shapes: tuple[LayerShape, ...]
    name = "dense layers"

    @property
    def fan_in(self) -> int:
        return self.shapes[0].fan_in

    @property
    def n_inputs(self) -> int:
        return self.fan_in + sum(shape.n_weights for shape in self.shapes)

    @property
    def n_outputs(self) -> int:
        return self.shapes[-1].width

    def values(self, x: Floats) -> Floats:
        return ForwardPass(self.shapes, x[self.fan_in :], x[None, : self.fan_in]).outputs.ravel()


class LayerWeights(DetailedNode):
    """A node whose arguments are a layer's matrix by rows and then its biases. Its value is their vector."""

    __slots__ = ()

    def getname(self, *_: Any, **__: Any) -> str:
        return "weights"

    def _apply_operation(self, result: Sequence[float]) -> Floats:
        return np.array(result, float)

    def _to_string(self, *_: Any) -> str:
        return "<weights>"


class ChainCall(BlackBoxCall):
    """A call whose arguments are the first layer's inputs, and then the `LayerWeights` of each layer."""

    __slots__ = ()

    def _apply_operation(self, result: Sequence[Any]) -> Any:
        return self.detail.values(np.hstack(result, dtype=float))


class ChainOutput(BlackBoxOutput):
    """One output of a `ChainCall`."""

    __slots__ = ()


class LayerOutputs(Sequence[Any]):
    """The expressions for a layer's outputs, made only when something but another layer reads them."""

    def __init__(self, inputs: Sequence[Any], layers: Sequence[LayerWeights]) -> None:
        self.inputs, self.layers = inputs, layers

    @cached_property
    def _expressions(self) -> list[Any]:
        call = ChainCall([*self.inputs, *self.layers], Chain(tuple(layer.detail for layer in self.layers)))
        return [ChainOutput((call,), number) for number in range(len(self))]

    def __len__(self) -> int:
        return int(self.layers[-1].detail.width)

    def __getitem__(self, index: Any) -> Any:
        return self._expressions[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._expressions)


class DenseLayer:
    """The function x ↦ activation(weights @ x + biases), which graphopt evaluates by matrix products.

    Call it on a sequence or an indexed component, or on what another layer has returned, for a sequence of
    expressions. Where there are only numbers it returns an array of them.

    Args:
        weights: A row for each output: a matrix of variables, parameters or numbers, or a component with two
            index sets.
        biases: One for each output. By default they are zero.
        activation: "tanh", "sigmoid", "softplus", "relu", or None for a linear layer.

    Raises:
        ModelError: If the activation is unknown, or if the weights, the biases or a call's inputs have the
            wrong shape.

    Example:
        >>> hidden = DenseLayer([[1, -1], [-1, 1]], activation="relu")
        >>> output = DenseLayer([[1, 1]], biases=[0.5])
        >>> output(hidden([2, 5])).tolist()
        [3.5]
    """

    def __init__(self, weights: Any, biases: Any = None, activation: str | None = None) -> None:
        if not isinstance(activation, str | None) or activation not in UNIT_FUNCTIONS:
            raise ModelError(
                f"A layer's activation must be one of {tuple(UNIT_FUNCTIONS)}, not {activation!r}"
            )
        matrix = _array(weights)
        if matrix.ndim != 2 or not matrix.size:
            raise ModelError(
                "A layer's weights must be a matrix with a row for each output, "
                f"and have the shape {matrix.shape}"
            )
        width, fan_in = matrix.shape
        offsets = np.zeros(width) if biases is None else _array(biases)
        if offsets.shape != (width,):
            raise ModelError(
                f"A layer with {width} outputs needs as many biases, not the shape {offsets.shape}"
            )
        scalars = _scalars(matrix, "weights") + _scalars(offsets, "biases")
        self._weights = LayerWeights(scalars, LayerShape(fan_in, width, activation))
        self._is_numeric = _are_numbers(scalars)

    def __call__(self, inputs: Any) -> Any:
        shape = self._weights.detail
        given = (len(inputs),) if isinstance(inputs, LayerOutputs) else (inputs := _array(inputs)).shape
        if given != (shape.fan_in,):
            raise ModelError(f"This layer takes a vector of {shape.fan_in} inputs, and got the shape {given}")
        if isinstance(inputs, LayerOutputs):
            return LayerOutputs(inputs.inputs, [*inputs.layers, self._weights])
        scalars = _scalars(inputs, "inputs")
        if self._is_numeric and _are_numbers(scalars):
            return Chain((shape,)).values(np.array([*scalars, *self._weights.args]))
        return LayerOutputs(scalars, [self._weights])


def _array(given: Any) -> np.typing.NDArray[Any]:
    """Return the members as an array. A component gets an axis for each of its index sets."""
    if not isinstance(given, ComponentBase) or not given.is_indexed():
        return given if isinstance(given, np.ndarray) else np.array(given, object)
    indices = given.index_set()
    if not indices.isfinite():
        return np.fromiter(given.values(), object)
    members = np.fromiter(map(given.__getitem__, indices), object)
    return members.reshape([len(axis) for axis in indices.subsets()])


def _scalars(array: np.typing.NDArray[Any], what: str) -> list[Any]:
    """Return the members with numbers as Python's floats, which all of Pyomo's walkers know."""
    members = array.ravel().tolist()
    try:
        return [item if isinstance(item, NumericValue) else float(item) for item in members]
    except TypeError, ValueError:
        raise ModelError(f"A layer's {what} must be numbers or scalar expressions") from None


def _are_numbers(scalars: list[Any]) -> bool:
    return bool(native_numeric_types.issuperset(map(type, scalars)))
