"""Reads the numbers of Pyomo variables and rows, and refuses what no solver can take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core.base.matrix_constraint import MatrixConstraint
from pyomo.core.base.suffix import SuffixFinder
from pyomo.core.expr import NegationExpression, identify_mutable_parameters, identify_variables

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints
from ..expressions.shapes import Terms
from .model_arrays import ModelArrays

SCALING_SUFFIX = "scaling_factor"


class ScalingFactors(NamedTuple):
    """The user's factors on the variables and rows of a model, in one lane."""

    variables: Floats
    rows: Floats


class Inputs(NamedTuple):
    """The parameters behind a model's numbers."""

    #: The parameter in each row of data.
    in_data: Sequence[Any]
    #: Each row's lower and upper bound, as numbers or expressions.
    row_bounds: Sequence[tuple[Any, Any]]
    #: Those that have a value for each lane, and these values.
    given: Sequence[Any] = ()
    values: Floats = np.empty((0, 1))


@dataclass(frozen=True, eq=False)
class Source:
    """Arrays, and the Pyomo objects behind their variables and rows. Each objective has a row of its own."""

    arrays: ModelArrays
    variables: Sequence[Any]
    rows: Sequence[Any]
    is_objective: Bools
    #: The variables that are not fixed and must be whole numbers.
    integers: Ints
    scales: ScalingFactors | None
    inputs: Inputs
    #: Gives words such as "constraint balance[2] of node plant" for an object in a lane.
    describe: Callable[[Any, int], str]

    def check_numbers(self) -> None:
        """Raise `ModelError` if a bound, a parameter or a number in a row is NaN or has no value."""
        arrays, structure = self.arrays, self.arrays.structure
        for bounds, objects in [
            (arrays.lower, self.variables),
            (arrays.upper, self.variables),
            (arrays.row_lower, self.rows),
            (arrays.row_upper, self.rows),
        ]:
            if place := _first_nan(bounds):
                index, lane = place
                raise ModelError(
                    f"A bound of {self.describe(objects[index], lane)} is NaN or has no value"
                    + self._unset_parameter(objects[index])
                )
        leaves = []
        if place := _first_nan(arrays.data):
            leaves.append(place)
        if place := _first_nan(structure.literals[:, None]):
            leaves.append((structure.n_data + place[0], 0))
        for leaf, lane in leaves:
            if (row := _row_that_reads(structure.terms, structure.n_variables + leaf)) is not None:
                raise ModelError(
                    f"A number or parameter in {self.describe(self.rows[row], lane)} is NaN or has no value"
                    + self._unset_parameter(self.rows[row])
                )

    def _unset_parameter(self, row: Any) -> str:
        """Return ": " and a name, if just one parameter of a row has no value and gets no data."""
        if not hasattr(row, "expr"):
            return ""
        given = set(map(id, self.inputs.given))
        parameters = (item for item in identify_mutable_parameters(row.expr) if id(item) not in given)
        names = [item.name for item in parameters if np.isnan(number(item))]
        return f": {names[0]}" if len(names) == 1 else ""

    def check_continuous(self) -> None:
        """Raise `ModelError` if a free variable is an integer."""
        if len(self.integers):
            index = self.integers[0]
            raise ModelError(
                f"The {self.describe(self.variables[index], 0)} is not continuous, and this solver would "
                "have to relax it. Fix it, or use HighsSolver, BendersSolver or a Pyomo solver for integers."
            )


def _first_nan(matrix: Floats) -> tuple[int, int] | None:
    """Return the row and the lane of the first NaN, if there is one."""
    missing = np.isnan(matrix)
    return divmod(int(missing.argmax()), matrix.shape[1]) if missing.any() else None


def _row_that_reads(terms: list[Terms], leaf: int) -> int | None:
    """Return the number of a row that depends on a leaf, or None if no term reads that leaf."""
    for item in terms:
        if uses := np.argwhere(item.leaves == leaf).tolist():
            place, instance = uses[0]
            readers = {~place}
            for index, (_, *operands) in enumerate(item.shape.steps):
                if readers.intersection(operands):
                    readers.add(index)
            return next(
                int(row)
                for row, output in zip(item.rows[:, instance], item.shape.outputs, strict=True)
                if output in readers
            )
    return None


def _minimised(objective: Any) -> Any:
    return NegationExpression((objective.expr,)) if objective.sense == pyo.maximize else objective.expr


def relation_of(row: Any) -> Any:
    """Return an expression with all of a row's variables. A row of a `MatrixConstraint` has only a body."""
    return row.expr if hasattr(row, "expr") else row.body


def kind_of(item: Any) -> str:
    return "variable" if item.ctype is pyo.Var else item.ctype.__name__.lower()


def number(value: Any, default: float = np.nan) -> float:
    """Return a constant or a fixed expression as a float. None gives the default, and no value gives NaN."""
    if value.__class__ in native_numeric_types:
        return float(value)
    if value is None:
        return default
    value = value(exception=False) if callable(value) else value
    return np.nan if value is None or isinstance(value, complex) else float(value)


def numbers(values: Sequence[Any], default: float = np.nan) -> Floats:
    """Return an array of what `number` gives for each value."""
    plain = native_numeric_types.issuperset(map(type, values))
    return np.array(values if plain else [number(value, default) for value in values], float)


def are_literal(values: Sequence[Any]) -> Bools:
    """Mark those of some constants that no edit can change: plain numbers, and None."""
    classes = native_numeric_types | {type(None)}
    return np.frombuffer(bytearray(map(classes.__contains__, map(type, values))), bool)


def read_values(variables: Sequence[Any], describe: Callable[[Any], str]) -> Floats:
    """Return the variables' values, with NaN for None. A value that is not finite raises `ModelError`."""
    listed = list(map(attrgetter("value"), variables))
    values = np.array(listed, float)
    if (undefined := ~np.isfinite(values)).sum() > listed.count(None):
        index = next(index for index in np.flatnonzero(undefined).tolist() if listed[index] is not None)
        value = "NaN" if np.isnan(values[index]) else values[index]
        raise ModelError(f"The value of {describe(variables[index])} is {value}")
    return values


def read_bounds(variables: Sequence[Any], describe: Callable[[Any], str]) -> tuple[Floats, Floats]:
    """Return the variables' lower and upper bounds, which are infinite where there are none."""
    bounds: list[Any] = []
    try:
        bounds.extend(chain.from_iterable(map(attrgetter("bounds"), variables)))
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"A bound of {describe(variables[len(bounds) // 2])} is not valid: {error}"
        ) from None
    # Pyomo has refused any NaN, so these stand for None.
    lower, upper = np.array(bounds, float).reshape(-1, 2).T
    return np.fmax(lower, -np.inf), np.fmin(upper, np.inf)


def read_integers(variables: Sequence[Any], describe: Callable[[Any], str]) -> Ints:
    """Return the positions of the variables that are free and not continuous."""
    found = [index for index, item in enumerate(variables) if not (item.is_continuous() or item.fixed)]
    for index in found:
        if not (variable := variables[index]).is_integer():
            raise ModelError(
                f"The domain of {describe(variable)} is neither continuous nor a range of integers"
            )
    return np.array(found, int)


def read_scales(
    variables: Sequence[Any], rows: Sequence[Any], describe: Callable[[Any], str]
) -> ScalingFactors:
    """Read the scaling factors, by Pyomo's rules for the `scaling_factor` suffixes of the blocks above."""
    finder, items = SuffixFinder(SCALING_SUFFIX, 1.0), [*variables, *rows]
    factors = np.abs(numbers(list(map(finder.find, items))))
    if invalid := np.flatnonzero(~np.isfinite(factors) | (factors == 0)).tolist():
        raise ModelError(
            f"The scaling factor of {describe(items[invalid[0]])} must be a finite number, and not zero"
        )
    return ScalingFactors(factors[: len(variables), None], factors[len(variables) :, None])


def fix(
    variables: Sequence[Any],
    initial_values: Floats,
    lower: Floats,
    upper: Floats,
    describe: Callable[[Any], str],
) -> None:
    """Close the bounds of fixed variables on their values. A value outside them leaves them crossed."""
    fixed = np.flatnonzero(np.fromiter(map(attrgetter("fixed"), variables), bool, len(variables)))
    if place := _first_nan(initial_values[fixed]):
        raise ModelError(f"The {describe(variables[fixed[place[0]]])} is fixed, but has no value")
    lower[fixed] = np.maximum(lower[fixed], initial_values[fixed])
    upper[fixed] = np.minimum(upper[fixed], initial_values[fixed])


def read_rows(
    rows: Sequence[Any], is_objective: Bools, describe: Callable[[Any], str]
) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Return the rows' bodies and their pairs of bounds. An objective's body is what is to be minimised."""
    # The rows of a `MatrixConstraint` have a class of their own.
    examples = dict(zip(map(type, rows), rows, strict=True))
    has_matrix = any(isinstance(row.parent_component(), MatrixConstraint) for row in examples.values())
    bodies, bounds = [], []
    try:
        for row, objective in zip(rows, is_objective.tolist(), strict=True):
            if objective:
                lower, body, upper = None, _minimised(row), None
            elif has_matrix and isinstance(row.parent_component(), MatrixConstraint):
                lower, body, upper = row.lower, row.body, row.upper
            else:
                lower, body, upper = row.to_bounded_expression()
            bodies.append(body)
            bounds.append((lower, upper))
    except ValueError as error:
        raise ModelError(f"The {describe(rows[len(bodies)])} is not valid: {error}") from None
    return bodies, bounds


def foreign_variable_error(
    variable: Any, rows: Sequence[Any], describe: Callable[[Any], str], advice: str
) -> ModelError:
    """Return the error for the first of these rows that uses a variable which it may not."""
    row = next(row for row in rows if any(used is variable for used in identify_variables(relation_of(row))))
    return ModelError(f"The {describe(row)} uses the variable {variable.name}, {advice}")
