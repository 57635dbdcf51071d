"""Chooses the units in which a linear program is solved, and the bounds that are left out as idle."""

from dataclasses import replace

import numpy as np

from ..arrays import Floats, scatter
from ..check.evaluation import JacobianEntries
from ..check.passes import median
from ..check.units import find_units
from ..nlp import Units
from .program import LinearPoint, LinearProgram

# A simplex solver's absolute tolerances suit coefficients and bounds from this size
_SMALLEST = 1e-3
# up to this one.
_LARGEST = 1e4
# Costs are put between 1 and this, where they span no more.
_LARGEST_COST = 1e6
# The model's own unit is kept for an objective whose costs are at least this large.
_SMALLEST_COST = 0.1
# A bound that is this many units away most likely stands for "no limit".
_IDLE = 1e6
# As for HiGHS, a bound of this size is infinite,
_INFINITE = 1e20
# unless it is fewer than so many of the variable's units away.
_REACHABLE = 1e12


def first_units(program: LinearProgram) -> Units:
    """Return the model's own units if they will do, and otherwise those that its numbers suggest."""
    if _looks_ill_scaled(program):
        return units_at(
            program, np.where(program.whole, np.clip(1.0, program.lower, program.upper), program.origin)
        )
    return own_units(program)


def own_units(program: LinearProgram) -> Units:
    """Return units that scale only the objective."""
    variables = np.ones(len(program.lower))
    return Units(variables, np.ones(len(program.row_lower)), _cost_unit(program, variables))


def units_at(program: LinearProgram, x: Floats) -> Units:
    """Return the units that fit the program at x. Integers keep theirs.

    An integer's terms count as constants, so that a big M does not set the unit of its row.
    """
    rows, columns, whole = program.entry_rows, program.matrix.indices, program.whole
    n_rows, first_row = len(program.row_lower), program.n_shared[1] if program.comm.rank else 0
    free = ~whole[columns]
    mine = free & (rows >= first_row)
    entries = JacobianEntries(rows[mine], columns[mine], program.matrix.data[mine], np.ones(mine.sum(), bool))
    fitted = find_units(LinearPoint(program, x), entries, program.n_shared)
    variables = np.where(whole, 1.0, fitted.variables)
    # A row of integers alone must feel a step in any one of them.
    steps = np.full(n_rows, np.inf)
    np.minimum.at(steps, rows, program.magnitudes.data)
    by_steps = (scatter(rows, free.astype(float), n_rows) == 0) & (steps < np.inf)
    return Units(
        variables, np.where(by_steps, power_of_two(steps), fitted.rows), _cost_unit(program, variables)
    )


def power_of_two(sizes: Floats) -> Floats:
    """Return the nearest powers of two, since scaling by those rounds nothing."""
    return np.exp2(np.log2(sizes).round())


def _cost_unit(program: LinearProgram, variables: Floats) -> float:
    """Return the objective's unit. Even small costs, as with weights of 1/N, must exceed the tolerances."""
    costs, comm = np.abs(program.cost) * variables, program.comm
    if not (largest := comm.norm(costs)):
        return 1.0
    costs[costs == 0] = np.inf
    smallest, usual = -comm.max(-float(costs.min(initial=np.inf))), float(median(comm, costs)[0])
    unit = min(max(smallest, largest / _LARGEST_COST), usual)
    return 1.0 if unit >= _SMALLEST_COST and largest <= _LARGEST_COST else float(power_of_two(np.array(unit)))


def _looks_ill_scaled(program: LinearProgram) -> bool:
    """Return whether any number is far from 1. This quick test spares most models the fit of their units."""
    bounds = program.lower, program.upper, program.row_lower, program.row_upper
    return program.comm.any(
        any(
            bool((((sizes > 0) & (sizes < _SMALLEST)) | ((sizes > _LARGEST) & (sizes < np.inf))).any())
            for sizes in map(np.abs, (program.matrix.data, *bounds))
        )
    )


def without_far_bounds(program: LinearProgram, units: Units, drops_idle: bool) -> LinearProgram:
    """Leave out the bounds that are infinite, or else idle, and that leave zero well inside."""

    def near(lower: Floats, upper: Floats, sizes: Floats) -> tuple[Floats, Floats]:
        far = _IDLE * sizes if drops_idle else np.clip(_INFINITE, _REACHABLE * sizes, _INFINITE * sizes)
        return (
            np.where((lower <= -far) & (upper > lower / 2), -np.inf, lower),
            np.where((upper >= far) & (lower < upper / 2), np.inf, upper),
        )

    lower, upper = near(program.lower, program.upper, units.variables)
    # A big M in a row brings a bound of its own size with it.
    steps = program.magnitudes @ program.whole.astype(float) * (_LARGEST / _IDLE)
    row_lower, row_upper = near(program.row_lower, program.row_upper, np.maximum(units.rows, steps))
    return replace(program, lower=lower, upper=upper, row_lower=row_lower, row_upper=row_upper)
