"""A fixed pivot sequence for a KKT matrix, which all alike blocks can share."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching, reverse_cuthill_mckee

from ..arrays import Bools, Floats, Ints, groups

# The matching algorithm takes quadratic time, so it is given this many neighbouring constraints at once.
_ROWS_AT_ONCE = 2000


def pair_constraints(rows: Ints, columns: Ints, costs: Floats, needy: Bools, n_columns: int) -> Ints:
    """Match constraints with variables at least cost; -1 marks a constraint left alone.

    The pivot [[h, a], [a, 0]] is regular whatever h is, so pairs get past the zeros on a KKT diagonal.
    As many `needy` constraints as possible are matched, and the others where that is cheap.
    """
    n_rows = len(needy)
    turns = np.zeros(n_rows, int)
    if n_rows > _ROWS_AT_ONCE:
        edges = coo_array((np.ones(len(rows)), (rows, n_rows + columns)), (n_rows + n_columns,) * 2).tocsr()
        order = reverse_cuthill_mckee(edges)
        turns[order[order < n_rows]] = np.arange(n_rows) // _ROWS_AT_ONCE
    partners, taken = np.full(n_rows, -1), np.zeros(n_columns, bool)
    for _, entries in groups(turns[rows]):
        entries = entries[~taken[columns[entries]]]
        (some_rows, i), (some_columns, j) = (
            np.unique(of[entries], return_inverse=True) for of in (rows, columns)
        )
        found = _cheapest_matching(i, j, costs[entries], needy[some_rows], len(some_columns))
        partners[some_rows[found >= 0]] = some_columns[found[found >= 0]]
        taken[some_columns[found[found >= 0]]] = True
    return partners


def _cheapest_matching(rows: Ints, columns: Ints, costs: Floats, needy: Bools, n_columns: int) -> Ints:
    n_rows = len(needy)
    alone = np.arange(n_rows)
    # Whole numbers: rounding errors can make the matching algorithm cycle.
    weights = np.concatenate([1 + np.round(10 * np.minimum(costs, 50)), np.where(needy, 1e6, 50)])
    indices = np.append(rows, alone).astype(np.int32), np.append(columns, n_columns + alone).astype(np.int32)
    graph = coo_array((weights, indices), (n_rows, n_columns + n_rows)).tocsr()
    partners: Ints = min_weight_full_bipartite_matching(graph)[1]
    return np.where(partners < n_columns, partners, -1)
