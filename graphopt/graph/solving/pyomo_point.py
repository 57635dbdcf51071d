"""A Pyomo model as the check's `Evaluation`, for the feasibility of models that graphopt cannot compile."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...solvers.arrays import Floats, unequal_steps
from ...solvers.comm import Communicator
from ..store.components import load

# A row's terms are measured by its change over this share of each variable's size.
_SECANT_STEP = 1e-6


class PyomoProgram:
    """The model's variables, its active constraints, and their bounds."""

    def __init__(self, model: Any, variables: Sequence[Any]) -> None:
        self.comm, self.variables = Communicator(), variables
        self.rows = list(model.component_data_objects(pyo.Constraint, active=True))
        self.lower, self.upper = _bounds(variables)
        self.row_lower, self.row_upper = _bounds(self.rows)


class PyomoPoint:
    """It serves for feasibility alone, and has no objective. Evaluating it sets the variables."""

    objective = 0.0

    def __init__(self, nlp: PyomoProgram, x: Floats) -> None:
        self.nlp, self.x, self.gradient = nlp, x, np.zeros(len(x))

    @cached_property
    def constraints(self) -> Floats:
        load(self.nlp.variables, self.x)
        return np.array([_value(row.body) for row in self.nlp.rows], float)

    def moved_to(self, x: Floats) -> PyomoPoint:
        return PyomoPoint(self.nlp, x)

    def jacobian_transpose(self, y: Floats, absolute: bool = False) -> Floats:
        raise TypeError("A model that is not compiled has no derivatives to judge its multipliers by")

    def term_sizes(self, sizes: Floats) -> Floats:
        moved = self.moved_to(self.x + _SECANT_STEP * unequal_steps(sizes))
        return np.nan_to_num(np.abs(moved.constraints - self.constraints) / _SECANT_STEP)


def _value(expression: Any) -> float:
    """NaN outside its domain."""
    try:
        return float(expression(exception=True))
    except ArithmeticError, TypeError, ValueError:
        return np.nan


def _bounds(items: Sequence[Any]) -> tuple[Floats, Floats]:
    lower = [-np.inf if item.lb is None else item.lb for item in items]
    upper = [np.inf if item.ub is None else item.ub for item in items]
    return np.array(lower, float), np.array(upper, float)
