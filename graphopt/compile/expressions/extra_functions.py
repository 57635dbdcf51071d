"""Functions that Pyomo lacks. Each builds an expression, or on numbers and arrays gives its value."""

import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pyomo.core.expr.numeric_expr import (
    MaxExpression,
    MinExpression,
    NumericExpression,
    NumericValue,
    UnaryFunctionExpression,
)

from ...errors import ModelError
from ...solvers.arrays import Floats
from . import nl_layers, nl_operators
from .splines import Spline

# A larger table is refused, since its SVD and its splines would take long and much memory.
_MOST_ENTRIES = 100_000
# Of a table's largest singular value. Smaller ones are the rounding of a table whose rank is low.
_NEGLIGIBLE = 1e-15


class Atan2Expression(NumericExpression):  # type: ignore[misc]
    """The node of `atan2` in a Pyomo expression."""

    __slots__ = ("_args",)
    PRECEDENCE = None

    def __init__(self, args: Any) -> None:
        self._args = tuple(args)

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args

    def nargs(self) -> int:
        return 2

    def getname(self, *_: Any, **__: Any) -> str:
        return "atan2"

    def _apply_operation(self, result: Any) -> float:
        return math.atan2(*result)

    def _to_string(self, values: Any, *_: Any) -> str:
        return f"atan2({', '.join(values)})"


class SplineExpression(UnaryFunctionExpression):  # type: ignore[misc]
    """The node of a `LookupTable`'s spline in a Pyomo expression."""

    __slots__ = ()

    @property
    def spline(self) -> Spline:
        spline: Spline = self._fcn
        return spline

    def _apply_operation(self, result: Any) -> float:
        return float(self.spline(result[0]))


nl_operators.register(MinExpression, MaxExpression, Atan2Expression, SplineExpression)
nl_layers.register()


def _is_symbolic(*arguments: Any) -> bool:
    return any(isinstance(argument, NumericValue) for argument in arguments)


def _plain(*arguments: Any) -> tuple[Any, ...]:
    """Pyomo's walkers know NumPy's numbers only after one has met an operator."""
    return tuple(argument if _is_symbolic(argument) else float(argument) for argument in arguments)


def atan2(y: Any, x: Any) -> Any:
    """Return the angle of the point (x, y), from −π to π. It jumps across the negative x axis."""
    return Atan2Expression(_plain(y, x)) if _is_symbolic(y, x) else np.arctan2(y, x)


def minimum(first: Any, second: Any, /, *others: Any) -> Any:
    """Return the least of some expressions or numbers. Python's `min` cannot compare expressions."""
    terms = first, second, *others
    return MinExpression(_plain(*terms)) if _is_symbolic(*terms) else reduce(np.minimum, terms)


def maximum(first: Any, second: Any, /, *others: Any) -> Any:
    """Return the greatest of some expressions or numbers. Python's `max` cannot compare expressions."""
    terms = first, second, *others
    return MaxExpression(_plain(*terms)) if _is_symbolic(*terms) else reduce(np.maximum, terms)


class LookupTable:
    """A smooth function of one or two arguments through measured values. Call it on expressions or numbers.

    It is the cubic spline with not-a-knot ends, and it goes on along its tangents outside the points.

    Args:
        points: The points of the axis, which rise or fall throughout. For two arguments, a pair of axes.
        values: The value at each point. For two arguments, a row for each point of the first axis.
        monotone: For one argument: never overshoot the values. The second derivative then jumps.

    Raises:
        ModelError: If the points and the values do not match, are not finite, or are more than 100,000.

    Example:
        >>> round(LookupTable([0, 1, 2, 3], [0, 1, 4, 9])(1.5), 6)
        2.25
    """

    def __init__(self, points: Any, values: ArrayLike, *, monotone: bool = False) -> None:
        table = _finite(values, "values")
        if table.ndim not in (1, 2) or table.size > _MOST_ENTRIES:
            raise ModelError(
                f"A table's values must be a list or a matrix of at most {_MOST_ENTRIES:,} numbers, "
                f"and have the shape {table.shape}"
            )
        #: It is a sum of products, each of a spline of every argument.
        self._products: list[tuple[Spline, ...]]
        if table.ndim == 1:
            self._products = [(_spline(_axis(points, len(table)), table, monotone),)]
            return
        if monotone:
            raise ModelError("Only a table of one argument can be monotone")
        if not hasattr(points, "__len__") or len(points) != 2 or np.ndim(points[0]) != 1:
            raise ModelError("A matrix of values needs a pair of axes: LookupTable((rows, columns), values)")
        rows, columns = (_axis(axis, size) for axis, size in zip(points, table.shape, strict=True))
        # Interpolation is linear in the values, so each term of the matrix's SVD can be interpolated alone.
        left, sizes, right = np.linalg.svd(table, full_matrices=False)
        self._products = [
            (_spline(rows, sizes[term] * left[:, term], False), _spline(columns, right[term], False))
            for term in np.flatnonzero(sizes >= _NEGLIGIBLE * sizes[0])
        ]

    def __call__(self, *arguments: Any) -> Any:
        """Return an expression if any argument is one, and otherwise the number or the array."""
        if len(arguments) != len(self._products[0]):
            raise ModelError(f"This table takes {len(self._products[0])} argument(s), not {len(arguments)}")
        return sum(math.prod(map(_applied, row, arguments, strict=True)) for row in self._products)


def _applied(spline: Spline, x: Any) -> Any:
    if _is_symbolic(x):
        return SplineExpression((x,), "table", spline)
    value = spline(np.asarray(x, float))
    return value if value.ndim else float(value)


def _finite(given: Any, what: str) -> Floats:
    try:
        array = np.array(given, float)
    except TypeError, ValueError:
        raise ModelError(f"A table's {what} must be numbers, in rows of one length") from None
    if not np.isfinite(array).all():
        raise ModelError(f"A table's {what} must all be finite")
    return array


def _axis(given: Any, size: int) -> Floats:
    points = _finite(given, "points")
    if points.shape != (size,) or size < 2:
        raise ModelError(
            f"A table needs at least two points on each axis, and one for each value. An axis of {size} "
            f"values has points of the shape {points.shape}"
        )
    if not ((np.diff(points) > 0).all() or (np.diff(points) < 0).all()):
        raise ModelError("A table's points must rise or fall throughout, with none repeated")
    return points


def _spline(points: Floats, values: Floats, monotone: bool) -> Spline:
    # Deferred, since it takes longer to import than a small model takes to solve.
    from scipy.interpolate import CubicSpline, PchipInterpolator

    order = np.argsort(points)
    knots, values = points[order], values[order]
    curve = PchipInterpolator(knots, values) if monotone else CubicSpline(knots, values)
    return Spline.of(knots, values, curve(knots, 1))
