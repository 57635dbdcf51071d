"""The table of elementary functions. Tracing, differentiation, the interpreter and proofs all read it."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import Any

import casadi as ca
import numpy as np
from numba import njit

from ...solvers.arrays import Floats


@dataclass(frozen=True)
class Curve:
    """What a proof needs of a function that is monotone, and convex or concave, between its *joints*."""

    value: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    #: The joints are the multiples of π/2, or else only zero.
    periodic: bool = False
    #: What no value passes in size, if anything.
    bound: float = np.inf


@dataclass(frozen=True)
class Quotient:
    """A function with poles, which a proof encloses as one curve over another."""

    numerator: Curve
    denominator: Curve


@dataclass(frozen=True)
class Function:
    """One elementary function, for every back end."""

    #: The function on CasADi's symbols, which gives its derivatives.
    symbolic: Callable[..., Any]
    #: The operation that CasADi records for it, or None if `symbolic` writes it with other functions.
    casadi_operation: int | None
    #: That operation on floats, in a form that Numba can call.
    scalar: Callable[..., Any]
    #: How a proof encloses it. A function of fixed values alone needs none.
    enclosure: Curve | Quotient | None
    _: KW_ONLY
    #: The number of arguments of `scalar`.
    arity: int = 1
    #: Whether it is undefined for some arguments, so that a solver must keep to their bounds exactly.
    partial_domain: bool = False
    #: Whether only parameters and fixed variables may enter it, because it is not smooth.
    fixed_only: bool = False


@njit(error_model="numpy", fastmath={"contract"}, forceinline=True)
def tanh(x: float) -> float:
    """Accurate to a few units in the last place. Unlike the C library's, it can be vectorised."""
    z = -0.625 if abs(x) > 20 else abs(x) / -32
    e = 1 / 720 + z * (1 / 5040 + z * (1 / 40320 + z * (1 / 362880 + z * (1 / 3628800))))
    e = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * e)))))
    # From exp(z) − 1 to exp(64 z) − 1.
    for _ in range(6):
        e *= e + 2
    return math.copysign(e / (e + 2), x)


@njit(inline="always")
def _smaller(a: float, b: float) -> float:
    return a if a < b else b


@njit(inline="always")
def _larger(a: float, b: float) -> float:
    return a if a > b else b


_SINE = Curve(np.sin, np.cos, periodic=True, bound=1.0)
_COSINE = Curve(np.cos, lambda x: -np.sin(x), periodic=True, bound=1.0)
TANH_CURVE = Curve(np.tanh, lambda x: 1 / np.cosh(x) ** 2, bound=1.0)

#: By the name that Pyomo's `getname` gives.
FUNCTIONS: dict[str, Function] = {
    "sqrt": Function(
        ca.sqrt,
        ca.OP_SQRT,
        math.sqrt,
        Curve(np.sqrt, lambda x: 0.5 / np.sqrt(np.abs(x))),
        partial_domain=True,
    ),
    "exp": Function(ca.exp, ca.OP_EXP, math.exp, Curve(np.exp, np.exp)),
    "log": Function(ca.log, ca.OP_LOG, math.log, Curve(np.log, np.reciprocal), partial_domain=True),
    "log10": Function(
        lambda x: ca.log(x) / math.log(10),
        None,
        math.log10,
        Curve(np.log10, lambda x: 1 / (x * np.log(10))),
        partial_domain=True,
    ),
    "abs": Function(ca.fabs, ca.OP_FABS, math.fabs, Curve(np.abs, np.sign)),
    "sin": Function(ca.sin, ca.OP_SIN, math.sin, _SINE),
    "cos": Function(ca.cos, ca.OP_COS, math.cos, _COSINE),
    "tan": Function(ca.tan, ca.OP_TAN, math.tan, Quotient(_SINE, _COSINE)),
    "asin": Function(
        ca.asin,
        ca.OP_ASIN,
        math.asin,
        Curve(np.arcsin, lambda x: ((1 - x) * (1 + x)) ** -0.5),
        partial_domain=True,
    ),
    "acos": Function(
        ca.acos,
        ca.OP_ACOS,
        math.acos,
        Curve(np.arccos, lambda x: -(((1 - x) * (1 + x)) ** -0.5)),
        partial_domain=True,
    ),
    "atan": Function(ca.atan, ca.OP_ATAN, math.atan, Curve(np.arctan, lambda x: 1 / (1 + x * x))),
    "sinh": Function(ca.sinh, ca.OP_SINH, math.sinh, Curve(np.sinh, np.cosh)),
    "cosh": Function(ca.cosh, ca.OP_COSH, math.cosh, Curve(np.cosh, np.sinh)),
    "tanh": Function(ca.tanh, ca.OP_TANH, tanh, TANH_CURVE),
    "asinh": Function(ca.asinh, ca.OP_ASINH, math.asinh, Curve(np.arcsinh, lambda x: (1 + x * x) ** -0.5)),
    "acosh": Function(
        ca.acosh,
        ca.OP_ACOSH,
        math.acosh,
        Curve(np.arccosh, lambda x: ((x - 1) * (x + 1)) ** -0.5),
        partial_domain=True,
    ),
    "atanh": Function(
        ca.atanh,
        ca.OP_ATANH,
        math.atanh,
        Curve(np.arctanh, lambda x: 1 / ((1 - x) * (1 + x))),
        partial_domain=True,
    ),
    "floor": Function(ca.floor, ca.OP_FLOOR, np.floor, None, fixed_only=True),
    "ceil": Function(ca.ceil, ca.OP_CEIL, np.ceil, None, fixed_only=True),
    "min": Function(lambda *xs: reduce(ca.fmin, xs), ca.OP_FMIN, _smaller, None, arity=2, fixed_only=True),
    "max": Function(lambda *xs: reduce(ca.fmax, xs), ca.OP_FMAX, _larger, None, arity=2, fixed_only=True),
}
