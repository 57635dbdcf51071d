"""Writes dense layers out as sums of products, for Pyomo's NL writer and so for solvers such as `ipopt`."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from pyomo.repn import ampl

from ...errors import ModelError
from ..callbacks.dense_layer import ChainCall, ChainOutput, LayerWeights
from .nl_operators import MAX

_OPERATORS, _ONE = ampl.TextNLTemplate, "n1\n"
_ONE_PLUS_EXP = _OPERATORS.binary_sum + _ONE + _OPERATORS.unary["exp"]
#: What comes before a unit's sum, in prefix form.
_ACTIVATIONS = {
    None: "",
    "tanh": _OPERATORS.unary["tanh"],
    "sigmoid": _OPERATORS.division + _ONE + _ONE_PLUS_EXP + _OPERATORS.negation,
    "softplus": _OPERATORS.unary["log"] + _ONE_PLUS_EXP,
    "relu": f"o{MAX}\n2\nn0\n",
}
# Each hidden unit is repeated wherever it is read, so the text grows with the product of the widths.
_MOST_PRODUCTS = 10**7


class _Text(NamedTuple):
    """A formula, and the variables that its placeholders stand for."""

    text: str
    variables: list[Any]


def register() -> None:
    """The writer hands each node's result to its parent, so the two inner nodes just pass theirs on."""
    for kind in LayerWeights, ChainCall:
        ampl._operator_handles[kind] = lambda _visitor, _node, *arguments: arguments
    ampl._operator_handles[ChainOutput] = _written


def _written(visitor: Any, node: ChainOutput, arguments: Sequence[Any]) -> tuple[Any, Any]:
    box = node.args[0].detail
    if (count := np.prod([shape.fan_in for shape in box.shapes], dtype=float)) > _MOST_PRODUCTS:
        raise ModelError(
            f"For another solver, each output of these dense layers would take {count:,.0f} products. "
            "Give the hidden layers' outputs variables of their own, or use one of graphopt's solvers"
        )
    given = [*arguments[: box.fan_in], *chain.from_iterable(arguments[box.fan_in :])]
    if all(item[0] is ampl._CONSTANT for item in given):
        return ampl._CONSTANT, float(box.values(np.array([item[1] for item in given], float))[node.detail])
    named: set[int] = set()
    texts = (_Text(*visitor.node_result_to_amplrepn(item).compile_repn("", [], named)[:2]) for item in given)
    signal = [next(texts) for _ in range(box.fan_in)]
    for _, width, activation in box.shapes:
        rows = [[(next(texts), value) for value in signal] for _ in range(width)]
        signal = [_unit(_ACTIVATIONS[activation], row, next(texts)) for row in rows]
    return ampl._GENERAL, visitor.Result(0, None, (*signal[node.detail], named))


def _unit(activation: str, products: list[tuple[_Text, _Text]], bias: _Text) -> _Text:
    head = _OPERATORS.nary_sum % (len(products) + 1) if len(products) > 1 else _OPERATORS.binary_sum
    terms = "".join(_OPERATORS.product + weight.text + value.text for weight, value in products)
    variables = [variable for pair in products for part in pair for variable in part.variables]
    return _Text(activation + head + terms + bias.text, variables + bias.variables)
