"""Expressions as functions of their variables, which can be applied to other expressions."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import casadi as ca
import pyomo.environ as pyo
from pyomo.common.numeric_types import native_types
from pyomo.core.expr import NotEqualExpression

from .constant_steps import build
from .extra_functions import SplineExpression, atan2, maximum, minimum
from .trace import trace

#: From the name of a step of traced code, and its operands, to its result.
Apply = Callable[..., Any]

_BUILDERS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "**": operator.pow,
    "==": operator.eq,
    "!=": lambda *sides: NotEqualExpression(sides),
    "if": pyo.Expr_if,
    "abs": abs,
    "min": minimum,
    "max": maximum,
    "atan2": atan2,
}


def expression_of(name: Any, *operands: Any) -> Any:
    """Return one step of traced code as a Pyomo expression, or as a float if its operands are numbers."""
    if all(type(operand) in native_types for operand in operands):
        return float(build(name, [ca.DM(float(operand)) for operand in operands]))
    match name:
        case "**", float(exponent):
            return operands[0] ** exponent
        case "table", spline:
            return SplineExpression(operands, "table", spline)
        case "<=", strictness:
            lower, *middle, upper = operands
            return pyo.inequality(lower, *middle, upper, strict=strictness if middle else strictness[0])
    return (_BUILDERS.get(name) or getattr(pyo, name))(*operands)


class Formulas:
    """Pyomo expressions, as a function of some of their leaves. Any other keeps its present value."""

    def __init__(self, expressions: Iterable[Any], variables: Iterable[Any]) -> None:
        self._code, leaves = trace(expressions, literal_powers=True)
        places = {id(variable): place for place, variable in enumerate(variables)}
        #: For each leaf, its place among the variables, or else None and its value.
        self._leaves = [
            (places[id(leaf)], 0.0) if id(leaf) in places else (None, float(pyo.value(leaf)))
            for leaf in leaves
        ]

    def __call__(self, values: Any, apply: Apply = expression_of) -> list[Any]:
        """Return the expressions with these values for the variables. What depends on a None is None."""
        # As in the code, leaf i has the index ~i.
        found: list[Any] = [None] * len(self._code.steps)
        found += [number if place is None else values[place] for place, number in reversed(self._leaves)]
        for index, (name, *places) in enumerate(self._code.steps):
            operands = [found[place] for place in places]
            if not any(operand is None for operand in operands):
                found[index] = apply(name, *operands)
        return [found[root] for root in self._code.roots]

    def variables_read(self) -> list[set[int]]:
        """Return, for each expression, the places of the variables in it."""

        def union(_: Any, *operands: Any) -> set[int]:
            return set().union(*(operand for operand in operands if isinstance(operand, set)))

        return [union(None, read) for read in self({place: {place} for place, _ in self._leaves}, union)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formulas) and (self._code, self._leaves) == (other._code, other._leaves)

    def __hash__(self) -> int:
        return hash(self._code)
