"""Infeasibility that is plain without a solve."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from ...solvers.nlp import excess
from ..reading.model_arrays import ModelArrays
from ..reading.read import Source
from .merged_variables import MergedBounds, MergedVariables

_TOLERANCE = 1e-8


def crossed_bounds(source: Source) -> Iterator[str]:
    arrays = source.arrays
    for items, lower, upper in (
        (source.variables, arrays.lower, arrays.upper),
        (source.rows, arrays.row_lower, arrays.row_upper),
    ):
        for index, lane in np.argwhere(crossed)[:1] if (crossed := _crossed(lower, upper)).any() else ():
            fixed = getattr(items[index], "fixed", False)
            yield (
                f"The {source.describe(items[index], lane)} "
                f"{'is fixed outside its bounds' if fixed else 'has crossed bounds'}: "
                f"it must be at least {lower[index, lane]:g} and at most {upper[index, lane]:g}"
            )


def crossed_classes(
    merged_variables: MergedVariables, merged_bounds: MergedBounds, source: Source
) -> Iterator[str]:
    for crossed in np.flatnonzero(_crossed(merged_bounds.lower, merged_bounds.upper))[:1]:
        members = np.flatnonzero(merged_variables.of == crossed)
        arrays = source.arrays
        tightest = {members[arrays.lower[members, 0].argmax()], members[arrays.upper[members, 0].argmin()]}
        names = " and the ".join(source.describe(source.variables[member], 0) for member in sorted(tightest))
        yield (
            f"Through links, the {names} must be at least {merged_bounds.lower[crossed]:g} "
            f"and at most {merged_bounds.upper[crossed]:g}"
        )


def lift_constant_rows(
    arrays: ModelArrays, source: Source, rows: Ints, lanes: Ints
) -> tuple[ModelArrays, list[str]]:
    """Check the rows that have no free variable, and take their bounds away.

    `rows` and `lanes` say where these arrays' rows and lanes are in the source.
    """
    if not len(constant := arrays.structure.constant_rows):
        return arrays, []
    values = arrays.rows_at(arrays.initial_values)[constant]
    errors = np.abs(excess(values, arrays.row_lower[constant], arrays.row_upper[constant]))
    conflicts = [
        f"The {source.describe(source.rows[rows[constant[index]]], lanes[lane])} has no free variable, "
        f"and is violated by {errors[index, lane]:.3g}"
        for index, lane in np.argwhere(errors > _TOLERANCE * np.maximum(1.0, np.abs(values)))[:1]
    ]
    lower, upper = arrays.row_lower.copy(), arrays.row_upper.copy()
    lower[constant], upper[constant] = -np.inf, np.inf
    return replace(arrays, row_lower=lower, row_upper=upper), conflicts


def _crossed(lower: Floats, upper: Floats) -> Bools:
    slack = _TOLERANCE * np.minimum(np.maximum(np.abs(upper), 1.0), 1e100)
    crossed: Bools = (lower == np.inf) | (upper == -np.inf) | (lower > upper + slack)
    return crossed
