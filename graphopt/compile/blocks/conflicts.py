"""Infeasibility that is plain without a solve."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from ...solvers.check.optimality import TOLERANCE, allowed_violations
from ...solvers.nlp import excess
from ..reading.model_arrays import ModelArrays
from ..reading.read import Source
from .merged_variables import MergedBounds, MergedVariables

_TOLERANCE = 1e-8  # relative to the size of what is compared
_LIMIT_FACTOR = 1e4  # by which that size may exceed the limit itself


def crossed_bounds(source: Source) -> Iterator[str]:
    """Describe a variable or row whose lower bound is above its upper one, if there is any."""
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
    """Describe variables that links make equal though their bounds do not overlap, if there are any."""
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
    allowed = _allowed(_row_sizes(source, rows[constant], lanes, values)) if errors.any() else 0.0
    conflicts = [
        f"The {source.describe(source.rows[rows[constant[index]]], lanes[lane])} has no free variable, "
        f"and is violated by {errors[index, lane]:.3g}"
        for index, lane in np.argwhere(errors > allowed)[:1]
    ]
    lower, upper = arrays.row_lower.copy(), arrays.row_upper.copy()
    lower[constant], upper[constant] = -np.inf, np.inf
    return replace(arrays, row_lower=lower, row_upper=upper), conflicts


def _allowed(sizes: Floats) -> Floats:
    allowed: Floats = np.minimum(_TOLERANCE * sizes, allowed_violations(sizes, TOLERANCE))
    return allowed


def _row_sizes(source: Source, rows: Ints, lanes: Ints, values: Floats) -> Floats:
    """The size of these rows' terms. A value counts as 1 at least, since it may be a solver's zero."""
    arrays, parts = source.arrays.take(lanes), []
    model, x = (
        arrays.structure.model,
        np.clip(np.nan_to_num(arrays.initial_values), arrays.lower, arrays.upper),
    )
    for chunk, inputs in arrays.in_chunks(x):
        slopes = np.nan_to_num(np.abs(model.jacobian(inputs)), posinf=0.0)
        parts.append(model.jacobian_product.times(slopes, np.maximum(np.abs(x[:, chunk]), 1.0), model.n_rows))
    terms = np.hstack(parts)[rows]
    limits = np.clip(values, arrays.row_lower[rows], arrays.row_upper[rows])
    return np.maximum(np.abs(values), _no_larger_than_limits(np.where(terms > 0, terms, 1.0), limits))


def _no_larger_than_limits(sizes: Floats | float, limits: Floats) -> Floats:
    """A limit that is tiny but not zero shows that the units are small."""
    return np.where(limits == 0, sizes, np.minimum(sizes, _LIMIT_FACTOR * np.abs(limits)))


def _crossed(lower: Floats, upper: Floats) -> Bools:
    crossed: Bools = (lower == np.inf) | (upper == -np.inf) | (lower > upper)
    if crossed.any():
        nearer = np.minimum(np.abs(lower), np.abs(upper))
        slack = _allowed(np.maximum(nearer, _no_larger_than_limits(1.0, nearer)))
        with np.errstate(invalid="ignore"):
            crossed &= ~(lower - upper <= slack) | np.isinf(nearer)
    return crossed
