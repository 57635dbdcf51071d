"""Teaches Pyomo's NL writer the extra functions, so that solvers such as the `ipopt` program take them too.

An NL expression is in prefix form, with one operator or number on each line. Pyomo has no public way to add
an operator, so this extends its writer's two tables.
"""

import math
from collections.abc import Sequence
from typing import Any

from pyomo.repn import ampl

from .splines import Spline

# The numbers of these operators in the NL format.
_MIN, MAX, _ATAN2 = 11, 12, 48
# In a formula's text, this stands for the node's next argument.
_ARGUMENT = "@"


def register(minimum: type, maximum: type, atan2: type, table: type) -> None:
    """Let the writer take these four classes of expressions."""
    ampl.nl_operators.update(
        {_MIN: (None, lambda *xs: min(xs)), MAX: (None, lambda *xs: max(xs)), _ATAN2: (2, math.atan2)}
    )
    formulas = {
        minimum: lambda node: f"o{_MIN}\n{node.nargs()}\n" + _ARGUMENT * node.nargs(),
        maximum: lambda node: f"o{MAX}\n{node.nargs()}\n" + _ARGUMENT * node.nargs(),
        atan2: lambda _: f"o{_ATAN2}\n" + _ARGUMENT * 2,
        table: lambda node: _spline_formula(node.spline, 0, len(node.spline.knots)),
    }
    for kind, formula in formulas.items():
        ampl._operator_handles[kind] = lambda visitor, node, *arguments, formula=formula: _written(
            visitor, node, arguments, formula(node)
        )


def _spline_formula(spline: Spline, first: int, last: int) -> str:
    """A search by halving among some pieces, and each one's cubic by Horner's rule."""
    text = ampl.TextNLTemplate
    if first < last:
        middle = (first + last) // 2
        test = text.less_than + _ARGUMENT + text.const % float(spline.knots[middle])
        return f"{text.exprif}{test}{_spline_formula(spline, first, middle)}" + _spline_formula(
            spline, middle + 1, last
        )
    origin, *terms, highest = spline.pieces[first].tolist()
    times_t = text.product + text.binary_sum + _ARGUMENT + text.const % -origin
    return "".join(text.binary_sum + text.const % term + times_t for term in terms) + str(
        text.const % highest
    )


def _written(visitor: Any, node: Any, arguments: Sequence[Any], formula: str) -> tuple[Any, Any]:
    """What the writer's visitor expects for a node. The formula goes through the arguments in a cycle."""
    if all(argument[0] is ampl._CONSTANT for argument in arguments):
        return ampl._CONSTANT, node._apply_operation([argument[1] for argument in arguments])
    named: set[int] = set()
    compiled = [visitor.node_result_to_amplrepn(item).compile_repn("", [], named) for item in arguments]
    head, *tails = formula.split(_ARGUMENT)
    parts, variables = [head], []
    for place, tail in enumerate(tails):
        text, read, _ = compiled[place % len(compiled)]
        parts += text, tail
        variables += read
    return ampl._GENERAL, visitor.Result(0, None, ("".join(parts), variables, named))
