"""Reads Pyomo expressions into flat code, which is equal for models of equal structure."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pyomo.common.numeric_types import native_numeric_types, native_types
from pyomo.core import expr

from .functions import FUNCTIONS

#: An operator and its operands. An operand is an earlier step's index, or ~i for leaf i.
Step = tuple[Any, ...]

DEEPEST_NESTING = 100_000

_FIXED_ONLY = {name for name, function in FUNCTIONS.items() if function.fixed_only}
_OPERATORS = (
    (expr.SumExpression, "+"),
    (expr.ProductExpression, "*"),
    (expr.DivisionExpression, "/"),
    (expr.NegationExpression, "neg"),
    (expr.PowExpression, "**"),
    (expr.UnaryFunctionExpression, "function"),
    (expr.Expr_ifExpression, "if"),
    (expr.InequalityExpression, "<="),
    (expr.RangedExpression, "<="),
    (expr.EqualityExpression, "=="),
    (expr.NotEqualExpression, "!="),
    (expr.numeric_expr.MaxExpression, "max"),
    (expr.numeric_expr.MinExpression, "min"),
)
_kinds: dict[type, str] = {}


class Unsupported(Exception):
    """Expression number `index` holds something that cannot be compiled."""

    index = unit = 0


@dataclass(frozen=True)
class Code:
    steps: tuple[Step, ...]
    #: The operand that each expression comes to.
    roots: tuple[int, ...]
    #: Which leaves are variables. The others are numbers and parameters.
    variable: tuple[bool, ...]

    @property
    def is_smooth(self) -> bool:
        """False if it has a function that only fixed variables may enter."""
        return _FIXED_ONLY.isdisjoint(step[0] for step in self.steps)


def trace(expressions: Iterable[Any], named: list[Any] | None = None) -> tuple[Code, list[Any]]:
    """The code for some expressions, and its leaves. A shared subexpression is read once.

    The named expressions on the way are added to `named`, since an edit can give them another meaning.
    """
    steps: list[Step] = []
    leaves: list[Any] = []
    variable: list[bool] = []
    seen: dict[int, int] = {}

    def visit(node: Any) -> int:
        cls = node.__class__
        if cls in native_numeric_types:
            _kinds[cls] = "constant"
            leaves.append(node)
            variable.append(False)
            return -len(leaves)
        operand = seen.get(id(node))
        if operand is not None:
            return operand
        kind = _kinds.get(cls) or _kinds.setdefault(cls, _classify(node))
        if kind == "*" or kind == "/":
            left, right = node.args
            steps.append((kind, visit(left), visit(right)))
        elif kind == "variable" or kind == "constant":
            leaves.append(node)
            variable.append(kind == "variable")
            seen[id(node)] = -len(leaves)
            return -len(leaves)
        elif kind == "+" or kind == "neg":
            steps.append((kind, *[visit(argument) for argument in node.args]))
        elif kind == "named":
            if named is not None:
                named.append(node)
            return visit(node.expr)
        else:
            operator, arguments = operation(kind, node)
            steps.append((operator, *[visit(argument) for argument in arguments]))
        seen[id(node)] = len(steps) - 1
        return len(steps) - 1

    # Held in a list, because `seen` goes by identity.
    expressions = list(expressions)
    roots: list[int] = []
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 3 * DEEPEST_NESTING)
    try:
        for expression in expressions:
            roots.append(visit(expression))
    except (Unsupported, RecursionError) as error:
        nested = f"is nested more than {DEEPEST_NESTING:,} levels deep"
        failure = error if isinstance(error, Unsupported) else Unsupported(nested)
        failure.index = len(roots)
        raise failure from None
    finally:
        sys.setrecursionlimit(limit)
    return Code(tuple(steps), tuple(roots), tuple(variable)), leaves


#: The kind of a class that `trace` has met, and otherwise None.
kind_of_class: Callable[[type], Any] = _kinds.get


def _classify(node: Any) -> str:
    if node is None:
        raise Unsupported("uses a named expression that has no value")
    if isinstance(node, bool):
        return "constant"
    if node.__class__ in native_types or not hasattr(node, "is_expression_type") or node.is_indexed():
        raise Unsupported(f"holds a {type(node).__name__} where a number or a scalar expression should be")
    if node.is_named_expression_type():
        return "named"
    if node.is_expression_type():
        for cls, kind in _OPERATORS:
            if isinstance(node, cls):
                return kind
    elif node.is_numeric_type():
        return "variable" if node.is_variable_type() else "constant"
    raise Unsupported(f"uses {type(node).__name__}, which graphopt cannot differentiate")


def operation(kind: str, node: Any) -> tuple[Any, Any]:
    """The operator and the arguments of an expression that is not plain arithmetic."""
    arguments = node.args
    if kind == "function":
        kind = node.getname()
        if kind not in FUNCTIONS:
            raise Unsupported(f"uses the function {kind}, which graphopt cannot differentiate")
    if kind in _FIXED_ONLY and not node.is_fixed():
        raise Unsupported(f"applies {kind} to a variable, which is not smooth")
    if kind == "**" and arguments[1].__class__ in native_numeric_types and arguments[1] == arguments[1]:
        # A literal exponent is part of the structure: x**2 and x**0.5 differ in cost and in domain.
        return ("**", float(arguments[1])), arguments[:1]
    operator = ("<=", node.strict if len(arguments) == 3 else (node.strict,)) if kind == "<=" else kind
    return operator, arguments
