"""Solves a few equations for as many variables by a formula, where there is one."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from ...compile.expressions.formulas import Formulas, expression_of

# Cramer's rule needs no pivots, so it holds wherever the matrix is regular. Past this size it costs too much.
_LARGEST_SYSTEM = 4
# The key of the constant term. Any other term's key is the number of its variable and its exponent.
_CONSTANT = (-1, 0.0)


class _Terms(dict[tuple[int, float], Any]):
    """A sum of powers of the variables, with a coefficient for each that does not depend on them."""

    def scaled(self, name: str, factor: Any) -> _Terms:
        """Return the sum multiplied by a factor if `name` is "*", or divided by it if that is "/"."""
        return _Terms({key: expression_of(name, value, factor) for key, value in self.items()})


def _apply(name: Any, *operands: Any) -> Any:
    """Take a step of traced code on `_Terms`. The result is None if it has no such form."""
    dependent = [isinstance(operand, _Terms) for operand in operands]
    if not any(dependent):
        return expression_of(name, *operands)
    first, last = operands[0], operands[-1]
    match name, dependent:
        case "+", _:
            total = _Terms()
            for operand in operands:
                for key, value in (operand if isinstance(operand, _Terms) else {_CONSTANT: operand}).items():
                    total[key] = total.get(key, 0.0) + value
            return total
        case "neg", _:
            return first.scaled("*", -1.0)
        case "*" | "/", [True, False]:
            return first.scaled(name, last)
        case "*", [False, True]:
            return last.scaled("*", first)
        case ("**", float(exponent)), _ if exponent and len(first) == 1:
            (((variable, power), factor),) = first.items()
            # A fractional power of a negative factor would be undefined.
            if power == 1 and (exponent.is_integer() or (isinstance(factor, float) and factor > 0)):
                return _Terms({(variable, exponent): expression_of(name, factor)})
    return None


def solve_by_formula(
    residuals: Formulas, values: list[Any], places: Sequence[int], nonnegative: Sequence[bool]
) -> list[Any] | None:
    """Return what the variables at `places` must be for the residuals to vanish, or None if no formula says.

    There is a formula if the residuals are linear in the variables, or in one power of each that cannot be
    negative. `values` has an expression for every other variable.
    """
    if len(places) > _LARGEST_SYSTEM:
        return None
    values = list(values)
    for variable, place in enumerate(places):
        values[place] = _Terms({(variable, 1.0): 1.0})
    rows = residuals(values, _apply)
    if not all(isinstance(row, _Terms) for row in rows):
        return None
    keys = sorted({key for row in rows for key in row} - {_CONSTANT})
    if len(keys) != len(places) or not all(power == 1 or nonnegative[variable] for variable, power in keys):
        return None
    powers = _cramer([[row.get(key, 0.0) for key in (*keys, _CONSTANT)] for row in rows])
    return [_root(value, power) for value, (_, power) in zip(powers, keys, strict=True)]


def _root(value: Any, power: float) -> Any:
    """Return the z ≥ 0 whose power is this value."""
    if power == 1:
        return value
    # By way of the square root, so that a negative value is undefined whatever the power is.
    if (1 / power).is_integer():
        return expression_of(("**", 2 / power), expression_of("sqrt", value))
    return expression_of("sqrt", value) if power == 2 else expression_of(("**", 1 / power), value)


def _cramer(rows: list[list[Any]]) -> list[Any]:
    """Solve A z + b = 0, given the rows of [A b]."""
    n = len(rows)

    @cache
    def minor(columns: tuple[int, ...]) -> Any:
        """Return the determinant of these columns in as many of the last rows."""
        if not columns:
            return 1.0
        row, total = rows[n - len(columns)], 0.0
        for place, column in enumerate(columns):
            entry, rest = row[column], minor(columns[:place] + columns[place + 1 :])
            if not any(isinstance(factor, float) and factor == 0 for factor in (entry, rest)):
                total = total - entry * rest if place % 2 else total + entry * rest
        return total

    every = tuple(range(n + 1))
    return [
        expression_of(
            "/", (-1) ** (n - column) * minor(every[:column] + every[column + 1 :]), minor(every[:n])
        )
        for column in range(n)
    ]
