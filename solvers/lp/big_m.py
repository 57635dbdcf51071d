"""Shrinks the huge coefficients by which an integer variable switches a row off.

With x ≤ M·b, a solver takes b = 1/M for zero, so that x is free of charge, or it cuts off the optimum.
"""

from dataclasses import replace

import numpy as np

from ..arrays import Bools, Floats, scatter
from .program import LinearProgram

#: The largest such coefficient, in its row's units, that a solver's tightest tolerance copes with.
LARGEST_M = 1e5
# Each round of bound propagation reaches one row further. Around a cycle, bounds could creep for ever.
_MOST_ROUNDS = 20
# A bound that is implied gets this much room, relative to the terms that it comes from, against rounding.
_MARGIN = 1e-9
# Propagation stops if a bound passes this many units, near which whole numbers are no longer exact.
_RUNAWAY = 1e15


def big_entries(program: LinearProgram) -> Bools:
    """Mark the entries of the matrix that are big Ms."""
    return program.whole[program.matrix.indices] & (program.magnitudes.data > LARGEST_M)


def as_constants(program: LinearProgram, x: Floats, row_units: Floats) -> LinearProgram:
    """Move the big Ms' terms at x into the rows' bounds, where their size excuses no violation."""
    rows, columns, slopes = program.entry_rows, program.matrix.indices, program.matrix.data
    big = program.whole[columns] & (np.abs(slopes) > LARGEST_M * row_units[rows])
    shifts = scatter(rows[big], slopes[big] * x[columns[big]], len(row_units))
    return replace(
        program.with_entries(np.where(big, 0.0, slopes)),
        row_lower=program.row_lower - shifts,
        row_upper=program.row_upper - shifts,
    )


def restricted(program: LinearProgram) -> LinearProgram:
    """Return the program with no M above the largest that is safe. It may lose points, and gains none."""
    return _shrunk(program, np.inf, LARGEST_M)


def tightened(program: LinearProgram, cutoff: float) -> LinearProgram:
    """Return the program with each M as small as keeps all points whose objective is at most the cutoff."""
    return _shrunk(program, cutoff, np.inf)


def _shrunk(program: LinearProgram, cutoff: float, most: float) -> LinearProgram:
    """Tighten the coefficients (Savelsbergh, 1994) in the rows that have one bound.

    Points whose objective is above the `cutoff` may be lost, and so may those that need more room than
    `most`.
    """
    lower, upper = _implied_bounds(program, cutoff)
    rows, columns, n_rows = program.entry_rows, program.matrix.indices, len(program.row_lower)
    # Each row is read as Σ slopes·x ≤ limit.
    signs = np.where(np.isfinite(program.row_upper), 1.0, -1.0)
    slopes = signs[rows] * program.matrix.data
    limits = np.where(signs > 0, program.row_upper, -program.row_lower)
    # Each variable's value that leaves its row least room.
    tightest = np.where(slopes > 0, upper[columns], lower[columns])
    one_sided = np.isfinite(program.row_lower) != np.isfinite(program.row_upper)
    big = big_entries(program) & one_sided[rows] & np.isfinite(tightest)
    terms = slopes * tightest
    room = limits - scatter(rows[big], terms[big], n_rows)
    # One step of any of these integers need give no more room than the other terms could take up.
    needed = np.minimum(scatter(rows[~big], terms[~big], n_rows) - room, most + np.maximum(0.0, -room))
    shrunk = np.where(big, np.sign(slopes) * np.minimum(np.abs(slopes), np.fmax(needed, 1.0)[rows]), slopes)
    limits = room + scatter(rows[big], shrunk[big] * tightest[big], n_rows)
    # The new rows hold only within the integers' implied bounds.
    integer = program.integer
    return replace(
        program.with_entries(signs[rows] * shrunk),
        lower=np.where(integer, lower, program.lower),
        upper=np.where(integer, upper, program.upper),
        row_lower=np.where(one_sided & (signs < 0), -limits, program.row_lower),
        row_upper=np.where(one_sided & (signs > 0), limits, program.row_upper),
    )


def _implied_bounds(program: LinearProgram, cutoff: float) -> tuple[Floats, Floats]:
    """Return the lower and upper bounds that the rows and the cutoff put on the variables."""
    costed, n_rows = np.flatnonzero(program.cost), len(program.row_lower)
    # The rows from above, the rows from below, and the objective.
    rows = np.concatenate([program.entry_rows, n_rows + program.entry_rows, np.full(len(costed), 2 * n_rows)])
    columns = np.concatenate([program.matrix.indices, program.matrix.indices, costed])
    slopes = np.concatenate([program.matrix.data, -program.matrix.data, program.cost[costed]])
    limits = np.concatenate([program.row_upper, -program.row_lower, [cutoff - program.offset]])
    rising, last = slopes > 0, slice(len(rows) - len(costed), None)

    def sums(values: Floats) -> Floats:
        """Return, for each entry, the sum of the values over its row."""
        totals = scatter(rows, values, len(limits))
        totals[-1] = program.total(scatter(costed, values[last], len(program.cost)))
        return np.take(totals, rows)

    lower, upper = program.lower, program.upper
    for _ in range(_MOST_ROUNDS):
        # A term can be no larger than the row's limit, less the least that its other terms can be.
        least = slopes * np.where(rising, lower[columns], upper[columns])
        endless = np.isinf(least)
        least[endless] = 0.0
        room = limits[rows] - (sums(least) - least) + _MARGIN * sums(np.abs(least))
        implied = np.where(sums(endless.astype(float)) > endless, np.inf, room) / np.abs(slopes)
        above, below = upper.copy(), -lower
        np.minimum.at(above, columns[rising], implied[rising])
        np.minimum.at(below, columns[~rising], implied[~rising])
        above, below = (
            program.least(np.where(program.whole, np.floor(side + _MARGIN), side)) for side in (above, below)
        )
        # Where there is no point, the bounds cross or run away, and the solver is left to find that out.
        if program.comm.any(bool((above + below < 0).any() or (np.minimum(above, below) < -_RUNAWAY).any())):
            break
        if not program.comm.any(bool((above < upper).any() or (-below > lower).any())):
            break
        lower, upper = -below, above
    return lower, upper
