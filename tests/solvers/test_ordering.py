"""The pairs and the order of the fixed pivots, against plain algorithms and SciPy's."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.sparse import diags_array, eye_array, kronsum
from scipy.sparse.linalg import splu

from graphopt.solvers.linear.ordering import TooMuchFill, eliminate
from graphopt.solvers.linear.pivots import pair_constraints


def filled(size, rows, columns):
    """The pattern below the diagonal after eliminating a graph in its own order."""
    pattern = np.zeros((size, size), bool)
    pattern[rows, columns] = pattern[columns, rows] = True
    for pivot in range(size):
        later = pivot + 1 + np.flatnonzero(pattern[pivot + 1 :, pivot])
        pattern[np.ix_(later, later)] = True
    return np.tril(pattern, -1)


@pytest.mark.parametrize("seed", range(30))
def test_the_pattern_is_that_of_plain_elimination(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 180))
    rows, columns = rng.integers(size, size=(2, rng.integers(4 * size)))
    # Up to two vertices meet all the others, which makes them dense in a graph of over 100.
    hubs = rng.integers(size, size=seed % 3)
    rows, columns = np.append(rows, hubs.repeat(size)), np.append(columns, np.tile(range(size), len(hubs)))
    found = eliminate(np.ones(size, int), rows, columns.astype(int))
    assert sorted(found.places) == list(range(size))
    expected = np.nonzero(filled(size, found.places[rows], found.places[columns.astype(int)]).T)
    assert np.array_equal([found.columns, found.rows], expected)


def test_a_mesh_has_little_more_fill_than_in_superlu_and_too_much_is_refused():
    line = diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(40, 40))
    mesh = (kronsum(line, line) + eye_array(1600)).tocsc()
    edges = np.array(mesh.tocoo().coords, int)
    theirs = splu(mesh, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).L.nnz - 1600
    assert len(eliminate(np.ones(1600, int), *edges).rows) < 1.2 * theirs
    with pytest.raises(TooMuchFill):
        eliminate(np.ones(1600, int), *edges, most_products=theirs)


@pytest.mark.parametrize("seed", range(40))
def test_the_pairs_are_a_cheapest_matching(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.integers(1, 40, 2)
    rows, columns = np.divmod(np.flatnonzero(rng.random((m, n)) < rng.uniform(0.03, 0.3)), n)
    costs, needy = rng.integers(80, size=len(rows)) / 10, rng.random(m) < 0.7
    # Each row has a further column of its own, which stands for being left alone.
    matrix = np.full((m, n + m), 1e9)
    matrix[rows, columns], matrix[range(m), n + np.arange(m)] = 1 + 10 * costs, np.where(needy, 1e6, 50)
    partners = pair_constraints(rows, columns, costs, needy, n)
    chosen = np.where(partners < 0, n + np.arange(m), partners)
    assert len(set(chosen)) == m
    assert matrix[range(m), chosen].sum() == pytest.approx(
        matrix[linear_sum_assignment(matrix)].sum(), abs=0.1
    )


def test_a_long_chain_is_matched_whole_though_each_row_prefers_the_wrong_end():
    size = 20_000
    rows = np.arange(2 * size - 1) // 2
    columns = rows + np.arange(2 * size - 1) % 2
    partners = pair_constraints(rows, columns, 1.0 * (rows == columns), np.ones(size, bool), size)
    assert np.array_equal(partners, np.arange(size))
