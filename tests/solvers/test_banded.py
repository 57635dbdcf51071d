"""Band matrices in lanes, against NumPy's dense solver."""

import numpy as np
import pytest

from graphopt.solvers.linear.banded import solve_banded


@pytest.mark.parametrize(("n", "width", "lanes"), [(1, 0, 3), (5, 0, 2), (4, 3, 1), (9, 2, 70), (30, 4, 9)])
def test_each_lane_is_solved_and_a_singular_one_spoils_no_other(n, width, lanes):
    generator = np.random.default_rng(n)
    rows, columns = np.nonzero(np.abs(np.subtract.outer(range(n), range(n))) <= width)
    values, sides = generator.normal(size=(len(rows), lanes + 1)), generator.normal(size=(n, 2, lanes + 1))
    if width:
        values[(rows == 0) & (columns == 0)] = 0.0  # This needs a swap.
    values[rows == n // 2, -1] = 0.0
    order, dense = generator.permutation(n), np.zeros((lanes + 1, n, n))
    dense[:, order[rows], order[columns]] = values.T

    found = solve_banded(order, rows.copy(), columns.copy(), values, sides)

    expected = np.linalg.solve(dense[:-1], sides.transpose(2, 0, 1)[:-1]).transpose(1, 2, 0)
    assert found[:, :, :-1] == pytest.approx(expected, rel=1e-8, abs=1e-9)
    assert np.isnan(found[:, :, -1]).all()
