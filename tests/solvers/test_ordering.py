"""The minimum-degree order, against plain elimination and against SuperLU's order."""

import numpy as np
import pytest
from scipy.sparse import diags_array, eye_array, kronsum
from scipy.sparse.linalg import splu

from graphopt.solvers.linear.ordering import TooMuchFill, eliminate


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
