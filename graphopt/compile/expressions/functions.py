"""The table of elementary functions. Tracing, differentiation, the interpreter and proofs all read it."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from importlib import import_module
from typing import Any

import numpy as np

from ...solvers.jit.kernels import kernel_part
from ...solvers.tanh import tanh


@dataclass(frozen=True)
class Curve:
    """What a proof needs of a function that is monotone, and convex or concave, between its *joints*.

    Numba compiles the value and the slope for one float. Their relative errors must be a few last places.
    """

    value: Callable[[Any], Any]
    slope: Callable[[Any], Any]
    #: The joints are the multiples of π/2, or else only `joint`.
    periodic: bool = False
    joint: float = 0.0
    #: What no value passes in size, if anything.
    bound: float = np.inf


@dataclass(frozen=True)
class Function:
    """One elementary function, for every back end."""

    #: The function on CasADi's numbers, which gives NaN outside its domain.
    on_numbers: Callable[..., Any]
    #: The function on floats, in a form that Numba can call. It must not raise in Python either.
    scalar: Callable[..., Any]
    #: Its derivative by each argument, from the `Symbol`s of its two arguments and its value. A function of
    #: one argument gets that twice.
    slopes: Callable[[Any, Any, Any], list[Any]]
    #: How a proof encloses it. None if it takes fixed values alone, or if a proof writes it with others.
    enclosure: Curve | None
    _: KW_ONLY
    #: The number of arguments of `scalar`.
    arity: int = 1
    #: Whether it is undefined for some arguments, so that a solver must keep to their bounds exactly.
    partial_domain: bool = False
    #: Whether only parameters and fixed variables may enter it, because it is not smooth.
    fixed_only: bool = False


@kernel_part(forceinline=True)
def _smaller(a: float, b: float) -> float:
    return a if a < b or math.isnan(a) else b


@kernel_part(forceinline=True)
def _larger(a: float, b: float) -> float:
    return a if a > b or math.isnan(a) else b


def _casadi(name: str) -> Callable[..., Any]:
    """CasADi's function of that name. It is imported late, since a saved controller needs none."""
    return lambda *numbers: getattr(import_module("casadi"), name)(*numbers)


def _folded(function: np.ufunc) -> Callable[..., Any]:
    """For any number of CasADi's numbers. Its own `fmin` and `fmax` would hide a NaN."""
    return lambda *numbers: _casadi("DM")(reduce(function, [number.full() for number in numbers]))


def _atan2_slopes(y: Any, x: Any, _: Any) -> list[Any]:
    inverse = 1 / (x * x + y * y)
    return [x * inverse, -y * inverse]


def _choice(lead: Any) -> list[Any]:
    """The slopes of a function that takes its first argument where `lead` is positive. A tie is shared."""
    return [(lead.sign() + 1) * 0.5, (1 - lead.sign()) * 0.5]


_SINE = Curve(np.sin, np.cos, periodic=True, bound=1.0)
_COSINE = Curve(np.cos, lambda x: -np.sin(x), periodic=True, bound=1.0)
TANH_CURVE = Curve(np.tanh, lambda x: 1 / np.cosh(x) ** 2, bound=1.0)

#: By the name that Pyomo's `getname` gives.
FUNCTIONS: dict[str, Function] = {
    "sqrt": Function(
        _casadi("sqrt"),
        np.sqrt,
        lambda x, _, y: [0.5 / y],
        Curve(np.sqrt, lambda x: 0.5 / np.sqrt(np.abs(x))),
        partial_domain=True,
    ),
    "exp": Function(_casadi("exp"), np.exp, lambda x, _, y: [y], Curve(np.exp, np.exp)),
    "log": Function(
        _casadi("log"), np.log, lambda x, _, y: [1 / x], Curve(np.log, np.reciprocal), partial_domain=True
    ),
    "log10": Function(
        _casadi("log10"),
        np.log10,
        lambda x, _, y: [1 / math.log(10) / x],
        Curve(np.log10, lambda x: 1 / (x * np.log(10))),
        partial_domain=True,
    ),
    "abs": Function(_casadi("fabs"), np.fabs, lambda x, _, y: [x.sign()], Curve(np.abs, np.sign)),
    "sin": Function(_casadi("sin"), np.sin, lambda x, _, y: [x.into("cos")], _SINE),
    "cos": Function(_casadi("cos"), np.cos, lambda x, _, y: [-x.into("sin")], _COSINE),
    "tan": Function(_casadi("tan"), np.tan, lambda x, _, y: [y * y + 1], None),
    "asin": Function(
        _casadi("asin"),
        np.arcsin,
        lambda x, _, y: [(1 - x * x) ** -0.5],
        Curve(np.arcsin, lambda x: ((1 - x) * (1 + x)) ** -0.5),
        partial_domain=True,
    ),
    "acos": Function(
        _casadi("acos"),
        np.arccos,
        lambda x, _, y: [-((1 - x * x) ** -0.5)],
        Curve(np.arccos, lambda x: -(((1 - x) * (1 + x)) ** -0.5)),
        partial_domain=True,
    ),
    "atan": Function(
        _casadi("atan"),
        np.arctan,
        lambda x, _, y: [1 / (x * x + 1)],
        Curve(np.arctan, lambda x: 1 / (1 + x * x)),
    ),
    "sinh": Function(_casadi("sinh"), np.sinh, lambda x, _, y: [x.into("cosh")], Curve(np.sinh, np.cosh)),
    "cosh": Function(_casadi("cosh"), np.cosh, lambda x, _, y: [x.into("sinh")], Curve(np.cosh, np.sinh)),
    "tanh": Function(_casadi("tanh"), tanh, lambda x, _, y: [1 - y * y], TANH_CURVE),
    "asinh": Function(
        _casadi("asinh"),
        np.arcsinh,
        lambda x, _, y: [(x * x + 1) ** -0.5],
        Curve(np.arcsinh, lambda x: (1 + x * x) ** -0.5),
    ),
    "acosh": Function(
        _casadi("acosh"),
        np.arccosh,
        lambda x, _, y: [((x - 1) * (x + 1)) ** -0.5],
        Curve(np.arccosh, lambda x: ((x - 1) * (x + 1)) ** -0.5),
        partial_domain=True,
    ),
    "atanh": Function(
        _casadi("atanh"),
        np.arctanh,
        lambda x, _, y: [1 / (1 - x * x)],
        Curve(np.arctanh, lambda x: 1 / ((1 - x) * (1 + x))),
        partial_domain=True,
    ),
    "floor": Function(_casadi("floor"), np.floor, lambda x, _, y: [], None, fixed_only=True),
    "ceil": Function(_casadi("ceil"), np.ceil, lambda x, _, y: [], None, fixed_only=True),
    "min": Function(_folded(np.minimum), _smaller, lambda a, b, y: _choice(b - a), None, arity=2),
    "max": Function(_folded(np.maximum), _larger, lambda a, b, y: _choice(a - b), None, arity=2),
    "atan2": Function(_casadi("atan2"), np.arctan2, _atan2_slopes, None, arity=2),
}
