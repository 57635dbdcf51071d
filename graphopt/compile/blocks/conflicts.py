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
    table = source.table
    for items, lower, upper in (
        (source.variables, table.lower, table.upper),
        (source.rows, table.row_lower, table.row_upper),
    ):
        for index, lane in np.argwhere(crossed)[:1] if (crossed := _crossed(lower, upper)).any() else ():
            fixed = getattr(items[index], "fixed", False)
            yield (
                f"The {source.describe(items[index], lane)} "
                f"{'is fixed outside its bounds' if fixed else 'has crossed bounds'}: "
                f"it must be at least {lower[index, lane]:g} and at most {upper[index, lane]:g}"
            )


def crossed_classes(classes: MergedVariables, limits: MergedBounds, source: Source) -> Iterator[str]:
    for crossed in np.flatnonzero(_crossed(limits.lower, limits.upper))[:1]:
        members = np.flatnonzero(classes.of == crossed)
        table = source.table
        tightest = {members[table.lower[members, 0].argmax()], members[table.upper[members, 0].argmin()]}
        names = " and the ".join(source.describe(source.variables[member], 0) for member in sorted(tightest))
        yield (
            f"Through links, the {names} must be at least {limits.lower[crossed]:g} "
            f"and at most {limits.upper[crossed]:g}"
        )


def lift_constant_rows(
    table: ModelArrays, source: Source, rows: Ints, lanes: Ints
) -> tuple[ModelArrays, list[str]]:
    """Check the rows that have no free variable, and take their bounds away.

    `rows` and `lanes` say where the table's rows and lanes are in the source.
    """
    if not len(constant := table.form.constant_rows):
        return table, []
    values = table.rows_at(table.start)[constant]
    errors = np.abs(excess(values, table.row_lower[constant], table.row_upper[constant]))
    conflicts = [
        f"The {source.describe(source.rows[rows[constant[index]]], lanes[lane])} has no free variable, "
        f"and is violated by {errors[index, lane]:.3g}"
        for index, lane in np.argwhere(errors > _TOLERANCE * np.maximum(1.0, np.abs(values)))[:1]
    ]
    lower, upper = table.row_lower.copy(), table.row_upper.copy()
    lower[constant], upper[constant] = -np.inf, np.inf
    return replace(table, row_lower=lower, row_upper=upper), conflicts


def _crossed(lower: Floats, upper: Floats) -> Bools:
    slack = _TOLERANCE * np.minimum(np.maximum(np.abs(upper), 1.0), 1e100)
    crossed: Bools = (lower == np.inf) | (upper == -np.inf) | (lower > upper + slack)
    return crossed
