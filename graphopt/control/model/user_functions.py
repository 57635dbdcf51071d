"""Calls a user's functions on Pyomo expressions, and checks what they return."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from pyomo.core.expr import InequalityExpression, RangedExpression
from pyomo.core.expr.numeric_expr import NumericValue

from ...errors import ModelError


class Named:
    """Signals as a user's function sees them: `x.level`, `x["level"]`, or unpacked in order."""

    def __init__(self, names: Iterable[str], values: Any) -> None:
        vars(self).update(zip(names, values, strict=True))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name!r} is not one of {', '.join(vars(self))}")

    def __getitem__(self, key: str | int) -> Any:
        return getattr(self, key) if isinstance(key, str) else list(self)[key]

    def __len__(self) -> int:
        return len(vars(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())


def objects(items: Any) -> np.typing.NDArray[Any]:
    """Return expressions as a NumPy array, so that one formula serves them and numbers alike."""
    return np.fromiter(items, object)


def call(name: str, function: Callable[..., Any], arguments: Mapping[str, Named]) -> Any:
    """Call a user's function. Any exception becomes a `ModelError`, with advice for the usual mistakes."""
    try:
        return function(*arguments.values())
    except Exception as error:
        advice = ""
        if any(word in str(error) for word in ("Pyomo", "ufunc")):
            advice = (
                " Use pyo.sqrt, pyo.exp and pyo.Expr_if in place of math, NumPy and if, and graphopt.minimum"
                " and graphopt.maximum in place of min and max."
            )
        elif isinstance(error, TypeError) and "positional argument" in str(error):
            advice = f" In this problem it takes ({', '.join(arguments)})."
        first_line = str(error).strip().partition("\n")[0]
        raise ModelError(f"{name} raised {type(error).__name__}: {first_line}{advice}") from error


def scalar(value: Any, what: str) -> Any:
    """Return the value if it is a number or a Pyomo expression. An error says that `what` gave it."""
    if not isinstance(value, Real | NumericValue):
        raise ModelError(f"{what} must give a number or a Pyomo expression, not {type(value).__name__}")
    return value


def rates(result: Any, states: Iterable[str]) -> Any:
    """Return the checked result of `dynamics`, as an array in the states' order."""
    names = list(states)
    if not isinstance(result, Mapping):
        raise ModelError(
            f"dynamics must return a dictionary with the keys {', '.join(names)}, not {type(result).__name__}"
        )
    if missing := [name for name in names if name not in result]:
        raise ModelError(
            f"dynamics omits the state {', '.join(missing)}: it returns {', '.join(map(str, result))}"
        )
    if extra := [str(name) for name in result if name not in names]:
        raise ModelError(
            f"dynamics returns {', '.join(extra)}, which is not among the states {', '.join(names)}"
        )
    return objects([scalar(result[name], f"dynamics, for {name},") for name in names])


def measured(result: Any) -> dict[str, Any]:
    """Return the checked result of `measurements`."""
    if not (isinstance(result, Mapping) and result and all(isinstance(name, str) for name in result)):
        raise ModelError(
            "measurements must return a dictionary from names to expressions, with at least one entry, "
            f"not {type(result).__name__}"
        )
    return {name: scalar(value, f"measurements, for {name},") for name, value in result.items()}


def by_name(result: Any) -> dict[Any, Any]:
    """Return one relation, or a list or a dictionary of them, by name. Those without a name are numbered."""
    if isinstance(result, Mapping):
        return dict(result)
    listed = result if isinstance(result, Iterable) else [result]
    return {str(number): relation for number, relation in enumerate(listed, 1)}


def excesses(result: Any, what: str) -> list[tuple[str, Any]]:
    """Return inequalities, which `by_name` reads, as names with functions that must not be positive."""
    rows = []
    for name, relation in by_name(result).items():
        if not isinstance(relation, InequalityExpression | RangedExpression):
            raise ModelError(
                f"{what} must give inequalities in the states or inputs, with <=, >= or pyo.inequality, "
                f"and for {name} it gives {type(relation).__name__}"
            )
        for strict, (low, high) in zip(np.atleast_1d(relation.strict), pairwise(relation.args), strict=True):
            # The least positive number keeps a proof from accepting equality in place of <.
            rows.append((str(name), low - high + sys.float_info.min if strict else low - high))
    return rows
