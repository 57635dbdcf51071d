"""Pairs of a constraint and a variable, which make the 2×2 pivots that all alike blocks can share."""

from heapq import heappop, heappush

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..jit.kernels import kernel

# Costs are whole numbers of this unit, so that rounding cannot upset the search.
_COST_UNIT = 0.1
# Costs are cut off here, so that a slope of zero is still better than no partner for a needy constraint.
_HIGHEST_COST = 50
# It costs this many units to leave a constraint alone,
_ALONE = 50
# and this many if it needs a partner.
_NEEDY_ALONE = 1_000_000
# The cheapest matching takes quadratic time on a chain. So the searches share this many visits to rows,
_ALL_VISITS = 4_000_000
# though each may make this many, and any that has found no partner for a needy constraint goes on.
_FEWEST_VISITS = 30


def pair_constraints(rows: Ints, columns: Ints, costs: Floats, needy: Bools, n_columns: int) -> Ints:
    """Match constraints with variables at least cost; -1 marks a constraint left alone.

    The pivot [[h, a], [a, 0]] is regular whatever h is, so pairs get past the zeros on a KKT diagonal.
    As many `needy` constraints as possible are matched, and the others where that is cheap.
    The entries come sorted by row.
    """
    weights = (1.5 + np.fmin(costs, _HIGHEST_COST) / _COST_UNIT).astype(np.int64)
    starts = rows.searchsorted(np.arange(len(needy) + 1))
    return _cheapest_matching(starts, columns, weights, np.where(needy, _NEEDY_ALONE, _ALONE), n_columns)


@kernel("(i8[::1], i8[::1], i8[::1], i8[::1], i8)")
def _cheapest_matching(starts: Ints, columns: Ints, weights: Ints, alone: Ints, n_columns: int) -> Ints:
    """Add each row by a shortest augmenting path, as Jonker and Volgenant (1987) do.

    A path ends at a free column, or by leaving a row alone. The columns' prices keep its steps from
    being negative, so that Dijkstra's method finds it.
    """
    n_rows = len(alone)
    partners, paid = np.full(n_rows, -1), np.full(n_rows, 0)
    owners, prices = np.full(n_columns, -1), np.full(n_columns, 0)
    # Of each column: the last search that reached it and that settled it, its distance, and the way there.
    reached_in, settled_in = np.full(n_columns, -1), np.full(n_columns, -1)
    distances, entries, sources = np.full(n_columns, 0), np.full(n_columns, 0), np.full(n_columns, 0)
    settled, most_visits = np.full(n_columns, 0), max(_FEWEST_VISITS, _ALL_VISITS // max(1, n_rows))
    for new_row in range(n_rows):
        row, base, n_settled, horizon = new_row, 0, 0, 0
        shortest, last_row, last_entry = alone[row], row, -1
        heap = [(shortest, -1)]
        while True:
            if base + alone[row] < shortest:
                shortest, last_row, last_entry = base + alone[row], row, -1
            for entry in range(starts[row], starts[row + 1]):
                column = columns[entry]
                distance = base + weights[entry] + prices[column]
                if distance >= shortest or settled_in[column] == new_row:
                    continue
                if owners[column] < 0:
                    shortest, last_row, last_entry = distance, row, entry
                elif reached_in[column] != new_row or distance < distances[column]:
                    reached_in[column], distances[column] = new_row, distance
                    sources[column], entries[column] = row, entry
                    heappush(heap, (distance, column))
            horizon, column = heappop(heap)
            while column >= 0 and settled_in[column] == new_row:
                horizon, column = heappop(heap)
            has_an_end = last_entry >= 0 or alone[last_row] < _NEEDY_ALONE
            if horizon >= shortest or (n_settled >= most_visits and has_an_end):
                break
            settled_in[column], settled[n_settled], row = new_row, column, owners[column]
            n_settled, base = n_settled + 1, horizon - paid[row] - prices[column]

        for column in settled[:n_settled]:
            prices[column] += max(0, min(horizon, shortest) - distances[column])
        # Each row on the path takes its new column, and hands its old one to the row before it.
        row, entry = last_row, last_entry
        while True:
            given_up, partners[row] = partners[row], -1
            if entry >= 0:
                partners[row], paid[row], owners[columns[entry]] = columns[entry], weights[entry], row
            if row == new_row:
                break
            row, entry = sources[given_up], entries[given_up]
    return partners
