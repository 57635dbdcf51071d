"""Applies the user's scaling factors, so that every solver sees the scaled problem."""

from dataclasses import replace

import numpy as np

from ...solvers.arrays import Floats
from ..expressions.shapes import Shape, Terms
from ..expressions.trace import Step
from .model_arrays import ModelArrays, ModelStructure


def scaled_form(form: ModelStructure) -> ModelStructure:
    """Its data gains a factor on each variable, on each row and on the objective."""
    n, m = form.n_variables, form.n_rows
    first = n + form.n_data
    one = first + n + m + 1 + len(form.literals)
    terms = [
        Terms(
            _scaled_shape(item.shape),
            np.vstack(
                [
                    np.where(item.leaves < first, item.leaves, item.leaves + n + m + 1),
                    np.where(item.leaves < n, first + item.leaves, one),
                    first + n + item.rows % (m + 1),
                ]
            ),
            item.rows,
        )
        for item in form.terms
    ]
    return replace(form, terms=terms, n_data=form.n_data + n + m + 1, literals=np.append(form.literals, 1.0))


def _scaled_shape(shape: Shape) -> Shape:
    """The inputs are followed by a factor for each of them, and one for each output."""
    n = shape.n_inputs

    def moved(operand: int) -> int:
        return ~operand if operand < 0 else n + operand

    steps: list[Step] = [("*", ~(n + index), ~index) for index in range(n)]
    steps += [(operator, *map(moved, operands)) for operator, *operands in shape.steps]
    outputs = tuple(range(len(steps), len(steps) + len(shape.outputs)))
    steps += [("*", ~(2 * n + index), moved(output)) for index, output in enumerate(shape.outputs)]
    return Shape(tuple(steps), outputs, 2 * n + len(outputs))


def scaled_numbers(table: ModelArrays, factors: ModelArrays, objective: float) -> ModelArrays:
    """For the scaled form. `factors` has the variables' as `start`, and the rows' as `row_lower`."""
    variables, rows = factors.start, factors.row_lower
    data: Floats = np.concatenate([table.data, 1 / variables, rows, np.full((1, table.lanes), objective)])
    return ModelArrays(
        table.form,
        variables * table.start,
        variables * table.lower,
        variables * table.upper,
        rows * table.row_lower,
        rows * table.row_upper,
        data,
    )
