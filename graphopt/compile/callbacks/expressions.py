"""Pyomo expressions for the outputs of a black box. All of them read one node, so that one call serves."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from pyomo.common.numeric_types import native_types
from pyomo.core.expr import replace_expressions, value
from pyomo.core.expr.numeric_expr import NumericExpression
from pyomo.repn import ampl

from ...errors import ModelError
from .black_box import BlackBox


class DetailedNode(NumericExpression):  # type: ignore[misc]
    """An expression with any number of arguments, and a `detail` that says what it does with them."""

    __slots__ = ("_args", "detail")
    PRECEDENCE = None

    def __init__(self, args: Sequence[Any], detail: Any) -> None:
        self._args, self.detail = tuple(args), detail

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args

    def nargs(self) -> int:
        return len(self._args)

    def create_node_with_local_data(self, args: Sequence[Any], classtype: Any = None) -> DetailedNode:
        return type(self)(args, self.detail)

    def _compute_polynomial_degree(self, degrees: Sequence[int | None]) -> int | None:
        return 0 if all(degree == 0 for degree in degrees) else None


class BlackBoxCall(DetailedNode):
    """One call of a box, which is its `detail`. Its value is the vector of all the outputs."""

    __slots__ = ()

    def getname(self, *_: Any, **__: Any) -> str:
        return str(self.detail.name)

    def _apply_operation(self, result: Sequence[float]) -> Any:
        return self.detail.values(np.array(result, float))

    def _to_string(self, values: Sequence[str], *_: Any) -> str:
        return f"<{self.detail.name}>"


class BlackBoxOutput(DetailedNode):
    """One output of a `BlackBoxCall`. Its `detail` is that output's number."""

    __slots__ = ()

    def getname(self, *_: Any, **__: Any) -> str:
        return "output"

    def _apply_operation(self, result: Sequence[Any]) -> float:
        return float(result[0][self.detail])

    def _to_string(self, values: Sequence[str], *_: Any) -> str:
        return f"{values[0]}[{self.detail}]"


def outputs_of(box: BlackBox, inputs: Sequence[Any]) -> list[BlackBoxOutput]:
    """Return an expression for each output of one call of a box."""
    call = BlackBoxCall(inputs, box)
    return [BlackBoxOutput((call,), number) for number in range(box.n_outputs)]


def output_values(expressions: Sequence[Any], values: Mapping[int, float]) -> dict[int, float]:
    """Evaluate the boxes' outputs in some expressions, with one call of each box, not one for each output.

    Both the variables' `values` and the result go by `id`.
    """
    pending, seen, calls, found = list(expressions), set(), {}, {}
    while pending:
        if isinstance(node := pending.pop(), BlackBoxOutput):
            if id(call := node.args[0]) not in calls:
                calls[id(call)] = value(replace_expressions(call, values))
            found[id(node)] = float(calls[id(call)][node.detail])
        elif node.__class__ not in native_types and node.is_expression_type() and id(node) not in seen:
            seen.add(id(node))
            pending += node.args
    return found


def _refuse_to_write(visitor: Any, node: BlackBoxCall, *arguments: Any) -> NoReturn:
    raise ModelError(f"The {node.detail.name} is Python code, which only graphopt's own solvers can call")


# Without this, Pyomo's NL writer would fail with a message about an unknown class.
ampl._operator_handles[BlackBoxCall] = _refuse_to_write
