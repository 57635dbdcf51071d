"""Reads the variables, constraints and objectives of Pyomo blocks, and refuses what no NLP can hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core.base.component import ActiveComponent
from pyomo.core.base.matrix_constraint import MatrixConstraint
from pyomo.core.base.objective import ObjectiveData
from pyomo.core.expr import NegationExpression, identify_variables

from ..errors import ModelError
from ..solvers.arrays import Bools, Floats
from .shapes import Terms
from .table import Table

_UNDERSTOOD = (pyo.Block, pyo.Constraint, pyo.Objective, pyo.Suffix)


@dataclass(eq=False)
class Contents:
    """A block's own variables, and its active constraints and objectives."""

    variables: list[Any] = field(default_factory=list)
    constraints: list[Any] = field(default_factory=list)
    objectives: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, block: Any, allowed: tuple[Any, ...] = ()) -> "Contents":
        """Active components of other types than the `allowed` ones and those of an NLP are refused."""
        contents = cls()
        contents._collect(block, True, (*_UNDERSTOOD, *allowed), set())
        return contents

    def _collect(self, block: Any, active: bool, allowed: tuple[Any, ...], seen: set[int]) -> None:
        active = active and block.active
        for component in block.component_objects(descend_into=False):
            ctype = component.ctype
            if issubclass(ctype, pyo.Var) or isinstance(component, pyo.Var):
                # What a reference points to belongs to the block where it lives.
                self.variables += [
                    item for item in component.values() if item.parent_component() is component
                ]
            elif active and (ctype is pyo.Constraint or ctype is pyo.Objective):
                # A reference can show a row twice, or bring one in from an inactive block.
                rows = [row for row in component.values() if row.active and id(row) not in seen]
                seen.update(map(id, rows))
                (self.constraints if ctype is pyo.Constraint else self.objectives).extend(rows)
            elif (
                active
                and isinstance(component, ActiveComponent)
                and component.active
                and ctype not in allowed
            ):
                raise ModelError(
                    f"{component.name} is a {ctype.__name__}, which a nonlinear program cannot hold. "
                    "Transform it into constraints, or solve graph.flatten(copy=True) with a solver for it."
                )
            if isinstance(component, pyo.Block) or ctype is pyo.Block:
                for child in component.values():
                    if child.parent_component() is component:
                        self._collect(child, active, allowed, seen)
                    elif active:
                        # Through a reference, a block lends its rows but keeps its variables.
                        Contents([], self.constraints, self.objectives)._collect(child, True, allowed, seen)


@dataclass(frozen=True, eq=False)
class Source:
    """A table, and the Pyomo objects behind its variables and rows. Each objective has a row of its own."""

    table: Table
    variables: Sequence[Any]
    rows: Sequence[Any]
    #: Words such as "constraint balance[2] of node plant" for an object in a lane.
    describe: Callable[[Any, int], str]

    @cached_property
    def is_objective(self) -> Bools:
        return np.array([isinstance(row, ObjectiveData) for row in self.rows], bool)

    def check_numbers(self) -> None:
        table = self.table
        for bounds, objects in [
            (table.lower, self.variables),
            (table.upper, self.variables),
            (table.row_lower, self.rows),
            (table.row_upper, self.rows),
        ]:
            for index, lane in np.argwhere(np.isnan(bounds))[:1]:
                raise ModelError(f"A bound of {self.describe(objects[index], lane)} is NaN or has no value")
        leaves = [(table.n_variables + index, lane) for index, lane in np.argwhere(np.isnan(table.data))[:1]]
        leaves += [
            (table.n_variables + len(table.data) + index, 0)
            for index in np.flatnonzero(np.isnan(table.shared))
        ]
        for leaf, lane in leaves:
            if (row := _row_reading(table.terms, leaf)) is not None:
                raise ModelError(
                    f"A number or parameter in {self.describe(self.rows[row], lane)} is NaN or has no value"
                )


def _row_reading(terms: list[Terms], leaf: int) -> int | None:
    for item in terms:
        for place, instance in np.argwhere(item.leaves == leaf):
            readers = {~int(place)}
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


def kind_of(item: Any) -> str:
    return "variable" if item.ctype is pyo.Var else item.ctype.__name__.lower()


def number(value: Any, default: float = np.nan) -> float:
    """A constant or a fixed expression as a float, with NaN for one that has no value."""
    if value.__class__ in native_numeric_types:
        return float(value)
    if value is None:
        return default
    value = pyo.value(value, exception=False)
    return np.nan if value is None or isinstance(value, complex) else float(value)


def numbers(values: Sequence[Any], default: float = np.nan) -> Floats:
    """As `number`, for many."""
    plain = native_numeric_types.issuperset(map(type, values))
    return np.array(values if plain else [number(value, default) for value in values], float)


def read_variables(variables: Sequence[Any], describe: Callable[[Any], str], bounds: bool = True) -> Floats:
    """A row each of values (NaN for none), lower bounds and upper bounds."""
    table = []
    for variable in variables:
        value = variable.value
        try:
            lower, upper = variable.bounds if bounds else (None, None)
        except (ValueError, TypeError) as error:
            raise ModelError(f"A bound of {describe(variable)} is not valid: {error}") from None
        if value is not None and not -np.inf < value < np.inf:
            raise ModelError(f"The value of {describe(variable)} is {'NaN' if value != value else value}")
        if not variable.fixed and not variable.is_continuous():
            raise ModelError(
                f"The {describe(variable)} is not continuous, and this solver would have to relax it. "
                "Fix it, or solve graph.flatten() with an integer solver."
            )
        table.append((value, -np.inf if lower is None else lower, np.inf if upper is None else upper))
    return np.array(table, float).reshape(-1, 3).T


def fix(
    variables: Sequence[Any], start: Floats, lower: Floats, upper: Floats, describe: Callable[[Any], str]
) -> None:
    """Close the bounds of fixed variables on their values. A value outside them leaves them crossed."""
    fixed = np.flatnonzero([variable.fixed for variable in variables])
    for index, _ in np.argwhere(np.isnan(start[fixed]))[:1]:
        raise ModelError(f"The {describe(variables[fixed[index]])} is fixed, but has no value")
    lower[fixed], upper[fixed] = (
        np.maximum(lower[fixed], start[fixed]),
        np.minimum(upper[fixed], start[fixed]),
    )


def read_rows(
    constraints: Sequence[Any], objectives: Sequence[Any], describe: Callable[[Any], str]
) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """The expressions of constraints and then of objectives to be minimised, and each row's bounds."""
    bodies, bounds = [], []
    for constraint in constraints:
        try:
            if isinstance(constraint.parent_component(), MatrixConstraint):
                lower, body, upper = constraint.lower, constraint.body, constraint.upper
            else:
                lower, body, upper = constraint.to_bounded_expression()
        except ValueError as error:
            raise ModelError(f"The {describe(constraint)} is not valid: {error}") from None
        bodies.append(body)
        bounds.append((lower, upper))
    return bodies + list(map(_minimised, objectives)), bounds + [(None, None)] * len(objectives)


def foreign_variable_error(
    variable: Any, rows: Sequence[Any], describe: Callable[[Any], str], advice: str
) -> ModelError:
    """The error for the first of these rows that uses a variable which it may not."""
    row = next(row for row in rows if any(used is variable for used in identify_variables(row.expr)))
    return ModelError(f"The {describe(row)} uses the variable {variable.name}, {advice}")
