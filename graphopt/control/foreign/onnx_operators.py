"""The ONNX operators that a dense network is written with.

Each function takes an operator's inputs in order, and its attributes by name. Where a later operator set
made an attribute into an input, one parameter serves for both.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from . import dense
from .dense import Flow, Refused, Value, constant, rearranged

REAL_TYPES = TensorProto.FLOAT, TensorProto.DOUBLE


def _integers(value: Value) -> tuple[int, ...]:
    return tuple(constant(value, "a shape or an index").astype(int).ravel().tolist())


def _elementwise(operation: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    # Before operator set 7, broadcasting had to be asked for.
    return lambda left, right, /, broadcast=0: operation(left, right)


def _divide(left: Value, right: Value) -> Value:
    if not isinstance(left, Flow) and left.dtype.kind in "iu":
        raise Refused("divides whole numbers")
    return dense.divide(left, right)


def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    /,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Value:
    def matrix(value: Value, transposed: int) -> Value:
        # MATLAB hands over an image of one row, where the standard asks for a matrix.
        return rearranged(value, lambda x: x.reshape(len(x), -1).T if transposed else x.reshape(len(x), -1))

    product = dense.multiply(dense.matmul(matrix(a, transA), matrix(b, transB)), np.array(alpha))
    return product if c is None else dense.add(product, dense.multiply(c, np.array(beta)))


def _conv(
    x: Value,
    kernels: Value,
    biases: Value | None = None,
    /,
    auto_pad: bytes = b"NOTSET",
    dilations: Any = (),
    group: int = 1,
    kernel_shape: Any = (),
    pads: Any = (),
    strides: Any = (),
) -> Value:
    is_padded = any(pads) or (auto_pad.startswith(b"SAME") and math.prod(kernels.shape[2:]) > 1)
    if is_padded or group != 1 or set(dilations) - {1}:
        raise Refused("has padding, dilation or groups")
    return dense.convolve(x, kernels, biases)


def _batch_normalisation(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    /,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 1,
    training_mode: int = 0,
) -> Value:
    _check_not_training(training_mode or not is_test)
    return dense.normalise(x, scale, shift, mean, variance, epsilon)


def _dropout(
    x: Value, /, ratio: Value = 0.5, training_mode: Value = False, is_test: int = 1, seed: int = 0
) -> Value:
    _check_not_training(constant(training_mode, "a mode").any() or not is_test)
    return x


def _check_not_training(is_training: Any) -> None:
    if is_training:
        raise Refused("was exported in training mode")


def _cast(x: Value, /, to: int, saturate: int = 1) -> Value:
    if not isinstance(x, Flow):
        return x.astype(helper.tensor_dtype_to_np_dtype(to))
    if to not in REAL_TYPES:
        raise Refused(f"rounds its values to {TensorProto.DataType.Name(to)}")
    return x


def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    (given,) = (
        item for item in (value, value_float, value_floats, value_int, value_ints) if item is not None
    )
    return np.asarray(given)


def _reshape(x: Value, /, shape: Value, allowzero: int = 0) -> Value:
    # A size of zero stands for the size that the axis has already.
    sizes = [size or x.shape[axis] for axis, size in enumerate(_integers(shape))]
    return rearranged(x, lambda a: a.reshape(sizes))


def _flatten(x: Value, /, axis: int = 1) -> Value:
    return rearranged(x, lambda a: a.reshape(math.prod(a.shape[:axis]), -1))


def _squeeze(x: Value, /, axes: Value | None = None) -> Value:
    return rearranged(x, lambda a: a.squeeze(None if axes is None else _integers(axes)))


def _gather(x: Value, indices: Value, /, axis: int = 0) -> Value:
    indices = constant(indices, "an index")
    dense.check_weights(indices.size * x.size // x.shape[axis])
    return rearranged(x, lambda a: a.take(indices, axis))


def _slice(
    x: Value, /, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    starts, ends, index = _integers(starts), _integers(ends), [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else _integers(axes)
    steps = [1] * len(starts) if steps is None else _integers(steps)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(start, end, step)
    return rearranged(x, lambda a: a[tuple(index)])


def _scaler(x: Value, /, offset: Any = (0.0,), scale: Any = (1.0,)) -> Value:
    return dense.multiply(dense.subtract(x, np.array(offset)), np.array(scale))


#: By name. One outside the standard domain has its domain in front.
OPERATORS: dict[str, Callable[..., Value]] = {
    "Gemm": _gemm,
    "MatMul": lambda left, right, /: dense.matmul(left, right),
    "Conv": _conv,
    "Relu": lambda x, /: dense.activate("relu", x),
    "Sigmoid": lambda x, /: dense.activate("sigmoid", x),
    "Tanh": lambda x, /: dense.activate("tanh", x),
    "Clip": lambda x, /, min=None, max=None: dense.clip(x, min, max),
    "Max": partial(dense.extreme, True),
    "Min": partial(dense.extreme, False),
    # Scaling.
    "Add": _elementwise(dense.add),
    "Sub": _elementwise(dense.subtract),
    "Mul": _elementwise(dense.multiply),
    "Div": _elementwise(_divide),
    "Neg": lambda x, /: dense.multiply(x, np.array(-1)),
    "Sqrt": lambda x, /: np.sqrt(constant(x, "a square root")),
    "BatchNormalization": _batch_normalisation,
    "ai.onnx.ml.Scaler": _scaler,
    # These only move values about.
    "Identity": lambda x, /: x,
    "Dropout": _dropout,
    "Cast": _cast,
    "Constant": _constant,
    "Shape": lambda x, /, start=0, end=None: np.array(x.shape[start:end], int),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda x, /, axes: rearranged(x, lambda a: np.expand_dims(a, _integers(axes))),
    "Transpose": lambda x, /, perm=None: rearranged(x, lambda a: a.transpose(perm)),
    "Concat": lambda *parts, axis: dense.concatenate(parts, axis),
    "Gather": _gather,
    "Slice": _slice,
}
