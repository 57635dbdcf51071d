"""Applies the user's scaling factors, so that every solver sees the scaled problem."""

from dataclasses import replace

import numpy as np

from ...solvers.arrays import Floats
from ..expressions.shapes import Shape, Terms
from ..expressions.trace import Step
from .model_arrays import ModelArrays, ModelStructure


def scaled_structure(structure: ModelStructure) -> ModelStructure:
    """Its data gains a factor on each variable, on each row and on the objective."""
    n, m = structure.n_variables, structure.n_rows
    first = n + structure.n_data
    one = first + n + m + 1 + len(structure.literals)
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
        for item in structure.terms
    ]
    return replace(
        structure,
        terms=terms,
        n_data=structure.n_data + n + m + 1,
        literals=np.append(structure.literals, 1.0),
    )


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


def scaled_numbers(arrays: ModelArrays, factors: ModelArrays, objective: float) -> ModelArrays:
    """For the scaled structure. `factors` has the factors in `initial_values` and `row_lower`."""
    variables, rows = factors.initial_values, factors.row_lower
    data: Floats = np.concatenate([arrays.data, 1 / variables, rows, np.full((1, arrays.lanes), objective)])
    return ModelArrays(
        arrays.structure,
        variables * arrays.initial_values,
        variables * arrays.lower,
        variables * arrays.upper,
        rows * arrays.row_lower,
        rows * arrays.row_upper,
        data,
    )
