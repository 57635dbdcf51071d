"""Reads Pyomo expressions into flat code.

The walk is breadth first. A level of all the expressions then takes a few passes of built-in functions, and
no Python code runs for a leaf, a sum or a product. Compiled loops find what is shared, and sort the steps.
"""

from collections import deque
from collections.abc import Iterable
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from pyomo.common.numeric_types import native_numeric_types, native_types
from pyomo.core import expr

from ...solvers.arrays import Ints
from ..callbacks.dense_layer import LayerWeights
from ..callbacks.expressions import BlackBoxCall, BlackBoxOutput
from ..callbacks.external_functions import external_call
from .code import ARITHMETIC, FIXED_ONLY, Code, Objects
from .extra_functions import Atan2Expression, SplineExpression
from .functions import FUNCTIONS
from .trace_loops import ALIAS, CONSTANT, NUMBER, REFUSED, VARIABLE, in_order, numbered

#: A level is read in pieces of this many nodes, which stay in the processor's cache between the passes.
_PIECE = 4096

_OPERATORS = (
    (expr.SumExpression, "+"),
    (expr.ProductExpression, "*"),
    (expr.DivisionExpression, "/"),
    (expr.NegationExpression, "neg"),
    (expr.PowExpression, "**"),
    (SplineExpression, "table"),
    (expr.UnaryFunctionExpression, "function"),
    (Atan2Expression, "atan2"),
    (expr.Expr_ifExpression, "if"),
    (expr.InequalityExpression, "<="),
    (expr.RangedExpression, "<="),
    (expr.EqualityExpression, "=="),
    (expr.NotEqualExpression, "!="),
    (expr.numeric_expr.MaxExpression, "max"),
    (expr.numeric_expr.MinExpression, "min"),
    (expr.ExternalFunctionExpression, "external"),
    (BlackBoxCall, "call"),
    (BlackBoxOutput, "output"),
    (LayerWeights, "weights"),
)
#: What a node can be, by number. An arithmetic node's kind is the number of its operator.
_KINDS = tuple(dict.fromkeys([*ARITHMETIC, "named", "refused", *(kind for _, kind in _OPERATORS)]))
# In place of the kind of a class that has not been met yet. It is the largest byte.
_UNKNOWN = 255
_arguments = attrgetter("args")


class Unsupported(Exception):
    """Expression number `index` holds something that cannot be compiled."""

    index = 0


class Traced(NamedTuple):
    """The code for some expressions, its leaves in the order of first use, and the unit of each leaf."""

    code: Code
    leaves: Objects
    units: Ints


class _Refusal:
    """Stands in for a node that cannot be compiled, until it is known which expression first holds one."""

    args = ()

    def __init__(self, reason: str) -> None:
        self.reason = reason


_kind_of_class: dict[type, int] = {_Refusal: _KINDS.index("refused")}


def trace(
    expressions: Iterable[Any], named: list[Any] | None = None, literal_powers: bool = False
) -> tuple[Code, list[Any]]:
    """The code for some expressions, and its leaves. A shared subexpression is read once.

    The named expressions on the way are added to `named`, since an edit can give them another meaning.
    With `literal_powers`, every exponent that is a plain number is part of its operator.
    """
    expressions = list(expressions)
    code, leaves, _ = _Walk(named, literal_powers).run(expressions, np.zeros(len(expressions), np.int64))
    return code, leaves.tolist()


def trace_units(expressions: list[Any], units: Ints, named: list[Any]) -> Traced:
    """As `trace`, given each expression's unit. Different units share no step and no leaf."""
    return _Walk(named, literal_powers=False).run(expressions, units)


class _Walk:
    """Numbers the steps and the leaves in the order in which it meets them."""

    def __init__(self, named: list[Any] | None, literal_powers: bool) -> None:
        self._named, self._literal_powers = [] if named is None else named, literal_powers
        self._names: dict[Any, int] = {name: number for number, name in enumerate(ARITHMETIC)}
        #: These are kept alive, so that no other node can take their addresses.
        self._steps: list[Any] = []
        self._refusals: dict[int, str] = {}

    def run(self, expressions: list[Any], units: Ints) -> Traced:
        seen: Ints = np.zeros((0, 3), np.int64)
        counts = np.zeros(3, np.int64)
        pending, pieces = deque([(np.fromiter(expressions, object, len(expressions)), units)]), []
        while pending:
            items, units = pending.popleft()
            if len(items) > _PIECE:
                pending.appendleft((items[_PIECE:], units[_PIECE:]))
                items, units = items[:_PIECE], units[:_PIECE]
            kinds = _kinds(items)
            # An array of objects holds their addresses, which are far dearer to get from `id`.
            addresses = np.frombuffer(items.tobytes(), np.intp).astype(np.int64)
            seen, operands, steps, leaves = numbered(seen, counts, addresses, kinds, units)
            operators = kinds[steps].astype(np.int64)
            arguments = self._read(items[steps].tolist(), operators)
            sizes = np.fromiter(map(len, arguments), np.int64, len(arguments))
            if len(below := units[steps].repeat(sizes)):
                pending.append((np.fromiter(chain.from_iterable(arguments), object, len(below)), below))
            pieces.append((operators, sizes, operands, items[leaves], kinds[leaves], units[leaves]))
        del seen
        return self._sorted(len(expressions), *map(np.concatenate, zip(*pieces, strict=True)))

    def _read(self, nodes: list[Any], operators: Ints) -> list[Any]:
        """The arguments of some new steps. Their kinds are replaced by their operators."""
        arguments = list(map(_arguments, nodes))
        if len(places := (operators >= len(ARITHMETIC)).nonzero()[0]):
            names, found = self._names, []
            for place, kind in zip(places.tolist(), operators[places].tolist(), strict=True):
                node = nodes[place]
                if _KINDS[kind] == "named":
                    self._named.append(node)
                    arguments[place] = (node.expr,)
                    found.append(ALIAS)
                    continue
                try:
                    name, arguments[place] = self._operation(_KINDS[kind], node, arguments[place])
                    found.append(names.setdefault(name, len(names)))
                except Unsupported as error:
                    self._refusals[len(self._steps) + place], arguments[place] = str(error), ()
                    found.append(REFUSED)
            operators[places] = found
        self._steps += nodes
        return arguments

    def _operation(self, kind: str, node: Any, arguments: Any) -> tuple[Any, Any]:
        """The operator and the arguments of an expression that is not plain arithmetic."""
        if kind == "**":
            if arguments[1].__class__ in native_numeric_types:
                # Whole powers and square roots differ from others in cost or in domain. The rest are data.
                exponent = float(arguments[1])
                if (
                    exponent.is_integer()
                    or abs(exponent) == 0.5
                    or (self._literal_powers and exponent == exponent)
                ):
                    return ("**", exponent), arguments[:1]
            return kind, arguments
        if kind == "function":
            kind = node.getname()
            if kind not in FUNCTIONS:
                raise Unsupported(f"uses the function {kind}, which graphopt cannot differentiate")
        elif kind == "table":
            return (kind, node.spline), arguments
        elif kind == "external":
            box, arguments = external_call(node)
            return ("call", box), arguments
        elif kind in ("call", "output", "weights"):
            return (kind, node.detail), arguments
        elif kind == "<=":
            return (kind, node.strict if len(arguments) == 3 else (node.strict,)), arguments
        elif kind == "refused":
            raise Unsupported(node.reason)
        if kind in FIXED_ONLY and not node.is_fixed():
            raise Unsupported(f"applies {kind} to a variable, which is not smooth")
        return kind, arguments

    def _sorted(
        self,
        n_roots: int,
        operators: Ints,
        sizes: Ints,
        operands: Ints,
        leaves: Objects,
        leaf_kinds: Ints,
        leaf_units: Ints,
    ) -> Traced:
        culprit, *steps, roots, order = in_order(operators, sizes, operands, n_roots, len(leaves))
        if len(roots) < n_roots:
            error = Unsupported(self._refusals.get(culprit, "uses a named expression that contains itself"))
            error.index = len(roots)
            raise error
        code = Code(
            tuple(self._names),
            steps[0],
            steps[1],
            steps[2],
            tuple(roots.tolist()),
            leaf_kinds[order] == VARIABLE,
        )
        return Traced(code, leaves[order], leaf_units[order])


def _kinds(items: Objects) -> Ints:
    """A `_Refusal` takes the place in the array of each node whose class cannot be compiled."""
    kinds = bytearray(map(_kind_of_class.get, map(type, items.tolist()), repeat(_UNKNOWN)))
    place = 0
    while (place := kinds.find(_UNKNOWN, place)) >= 0:
        if (cls := type(items[place])) not in _kind_of_class:
            try:
                _kind_of_class[cls] = _classify(items[place])
            except Unsupported as error:
                items[place] = _Refusal(str(error))
        kinds[place] = _kind_of_class[type(items[place])]
    return np.frombuffer(kinds, np.uint8)


def _classify(node: Any) -> int:
    if node is None:
        raise Unsupported("uses a named expression that has no value")
    if node.__class__ in native_numeric_types:
        return NUMBER
    if isinstance(node, bool):
        return CONSTANT
    if node.__class__ in native_types or not hasattr(node, "is_expression_type") or node.is_indexed():
        raise Unsupported(f"holds a {type(node).__name__} where a number or a scalar expression should be")
    if node.is_named_expression_type():
        return _KINDS.index("named")
    if node.is_expression_type():
        for cls, kind in _OPERATORS:
            if isinstance(node, cls):
                return _KINDS.index(kind)
    elif node.is_numeric_type():
        return VARIABLE if node.is_variable_type() else CONSTANT
    raise Unsupported(f"uses {type(node).__name__}, which graphopt cannot differentiate")
