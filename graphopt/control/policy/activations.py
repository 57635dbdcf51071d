"""The table of activations. Training, calls, proofs, the saved file and both exports all read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compile.expressions.functions import TANH_CURVE, Curve
from ...errors import ModelError
from ...solvers.jit.kernels import kernel_part
from ...solvers.tanh import tanh


@dataclass(frozen=True)
class Activation:
    """One activation function, for every back end."""

    #: As controller.json has it. It must also be valid within a name in C.
    name: str
    #: On one Pyomo expression, for training.
    pyomo: Callable[[Any], Any]
    #: On one float, in a form that Numba can call.
    scalar: Callable[[float], float]
    #: How a proof encloses it.
    curve: Curve
    #: A C expression in the double `a`.
    c: str
    #: From `node(operation, *operands)`, which adds an ONNX node, and a tensor's name to the result's name.
    onnx: Callable[[Callable[..., str], str], str]


def _tanh_expression(x: Any) -> Any:
    from pyomo.core.expr import tanh  # Only training needs Pyomo.

    return tanh(x)


def _ramp_expression(x: Any) -> Any:
    return (x + (x**2 + 1) ** 0.5) / 2


@kernel_part(error_model="numpy", forceinline=True)
def _ramp_scalar(x: float) -> Any:
    return (x + np.sqrt(x * x + 1)) / 2


# A proof needs small relative errors, so these avoid the cancellation below zero.
_RAMP_CURVE = Curve(
    lambda x: np.maximum(x, 0.0) + 0.5 / (np.hypot(x, 1.0) + np.abs(x)),
    lambda x: (np.maximum(x, 0.0) + 0.5 / (np.hypot(x, 1.0) + np.abs(x))) / np.hypot(x, 1.0),
)


def _ramp_nodes(node: Callable[..., str], x: str) -> str:
    root = node("Sqrt", node("Add", node("Mul", x, x), 1.0))
    return node("Mul", node("Add", x, root), 0.5)


@kernel_part(error_model="numpy", forceinline=True)
def _relu_scalar(x: float) -> float:
    # NaN stays NaN.
    return 0.0 if x < 0 else x


@kernel_part(error_model="numpy", forceinline=True)
def _sigmoid_scalar(x: float) -> Any:
    return 1 / (1 + np.exp(-x))


#: The units of a trained network. It also keeps an input between two bounds.
TANH = Activation(
    name="tanh",
    pyomo=_tanh_expression,
    scalar=tanh,
    curve=TANH_CURVE,
    # Several times faster than the C library's tanh. Beyond ±20, a double cannot tell it from ±1.
    c="a > 20.0 ? 1.0 : a < -20.0 ? -1.0 : 1.0 - 2.0 / (exp(2.0 * a) + 1.0)",
    onnx=lambda node, x: node("Tanh", x),
)
#: A smooth rise from zero, which keeps an input on one side of a single bound.
RAMP = Activation(
    name="ramp",
    pyomo=_ramp_expression,
    scalar=_ramp_scalar,
    curve=_RAMP_CURVE,
    c="0.5 * (a + sqrt(a * a + 1.0))",
    onnx=_ramp_nodes,
)
#: These two are for networks that were trained elsewhere.
RELU = Activation(
    name="relu",
    pyomo=lambda x: (x + abs(x)) / 2,
    scalar=_relu_scalar,
    curve=Curve(lambda x: np.maximum(x, 0.0), lambda x: (np.sign(x) + 1) / 2),
    c="a < 0.0 ? 0.0 : a",
    onnx=lambda node, x: node("Relu", x),
)
SIGMOID = Activation(
    name="sigmoid",
    pyomo=lambda x: (1 + _tanh_expression(x / 2)) / 2,
    scalar=_sigmoid_scalar,
    curve=Curve(lambda x: 1 / (1 + np.exp(-x)), lambda x: 0.25 / np.cosh(x / 2) ** 2, bound=1.0),
    c="1.0 / (1.0 + exp(-a))",
    onnx=lambda node, x: node("Sigmoid", x),
)

#: By name. A packed controller refers to each by its place here.
ACTIVATIONS = {activation.name: activation for activation in (TANH, RAMP, RELU, SIGMOID)}


def activation_named(name: str) -> Activation:
    """Return the table's entry, or raise a `ModelError` that lists the choices."""
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ModelError(f"activation must be one of {tuple(ACTIVATIONS)}, not {name!r}")
    return ACTIVATIONS[name]
