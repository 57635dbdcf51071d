"""Evaluates single steps of traced code on numbers, with NaN or infinity where Python would raise."""

import operator
from functools import reduce
from typing import Any

import casadi as ca

from ...errors import ModelError
from .functions import FUNCTIONS

_BUILDERS: dict[str, Any] = {
    "+": lambda *terms: reduce(operator.add, terms, ca.DM(0)),
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "if": ca.if_else,
} | {name: function.on_numbers for name, function in FUNCTIONS.items()}


def build(name: Any, operands: list[Any]) -> Any:
    """One step of traced code, on CasADi's numbers."""
    match name:
        case str() if name in _BUILDERS:
            return _BUILDERS[name](*operands)
        case "**", exponent:
            return operands[0] ** exponent
        case "table", spline:
            return ca.DM(spline(operands[0].full()))
        case "<=", strictness:
            sides = zip(strictness, operands, operands[1:], strict=False)
            return reduce(
                ca.logic_and, [low < high if strict else low <= high for strict, low, high in sides]
            )
    raise ModelError(f"graphopt cannot differentiate the operation {name!r}")
