import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt.solvers.blocks import Sparsity
from graphopt.solvers.kkt.block_solvers import FixedPivots, ThresholdPivots
from graphopt.solvers.linear.dense import DenseLDL
from graphopt.solvers.linear.ldl import EliminationPlan
from graphopt.solvers.linear.mumps import Mumps
from graphopt.solvers.linear.panels import Panels


def kkt_matrices(rng, n, m, lanes):
    """Indefinite matrices of one pattern, in which constraint i can pivot with variable i."""
    size = n + m
    pattern = np.tril(rng.random((size, size)) < min(0.25, 3 / size))
    pattern[n:, n:] = False
    pattern[n + np.arange(m), np.arange(m)] = True
    rows, columns = np.nonzero(pattern | np.eye(size, dtype=bool))
    values = rng.normal(size=(len(rows), lanes)) * (columns < n)[:, None]
    values[(rows == columns + n) | ((rows == columns) & (rows >= m) & (rows < n))] += 6 * rng.choice(
        [-1, 1], lanes
    )
    # Some pivots of a variable and an inequality are definite.
    values[(rows == columns) & (rows >= n)] = -20.0 * (rng.random((m, lanes)) < 0.3)
    values[(rows == columns) & (rows < m)] -= 9.0 * (rng.random((m, lanes)) < 0.3)
    dense = np.zeros((lanes, size, size))
    dense[:, rows, columns] = dense[:, columns, rows] = values.T
    return Sparsity(rows, columns), values, dense


@settings(max_examples=80)
@given(
    *(st.integers(0, 10**6), st.integers(1, 60), st.floats(0, 1), st.integers(1, 5), st.integers(1, 90)),
    *(st.booleans(), st.booleans()),
)
def test_block_solvers_agree_with_dense_algebra(seed, n, share, lanes, n_columns, fixed, summed):
    rng, m = np.random.default_rng(seed), int(share * n)
    sparsity, values, dense = kkt_matrices(rng, n, m, lanes)
    used = rng.random((n + m, n_columns)) < 0.02
    used[rng.integers(n + m, size=n_columns), np.arange(n_columns)] = True
    coupling, border = Sparsity(*np.nonzero(used)), rng.normal(size=(lanes, n + m, n_columns)) * used
    if fixed:
        plan = EliminationPlan(*sparsity, np.append(np.arange(n), np.arange(m)), n)
        solver = FixedPivots(plan, Panels(plan, *coupling, n_columns), lanes)
    else:
        solver = ThresholdPivots(n + m, sparsity, coupling, lanes)
    negative, squares = solver.eliminate(values, np.ascontiguousarray(border[:, used].T), summed)
    assert negative == (np.linalg.eigvalsh(dense) < 0).sum()
    rhs = rng.normal(size=(3, n + m, lanes))
    expected = np.linalg.solve(dense, rhs.T)
    np.testing.assert_allclose(solver.solve(rhs.copy()).T, expected, atol=1e-7 * np.abs(expected).max())

    term = np.zeros((n_columns, n_columns, squares.shape[1]))
    for clique in solver.cliques:
        square, squares = np.split(squares, [len(clique) ** 2])
        term[np.ix_(clique, clique)] += square.reshape(len(clique), len(clique), -1)
    expected = -border.swapaxes(1, 2) @ np.linalg.solve(dense, border)
    expected = expected.sum(axis=0, keepdims=True) if summed else expected
    # Where the true term is zero, the expected one is nothing but rounding.
    np.testing.assert_allclose(
        (term + term.swapaxes(0, 1)).T / 2, expected, atol=max(1e-7 * np.abs(expected).max(), 1e-15)
    )


@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from([0, 20]), st.booleans())
def test_dense_inertia(seed, size, shift, expect_definite):
    matrix = np.random.default_rng(seed).normal(size=(size, size))
    matrix += matrix.T + shift * np.eye(size)
    solver = DenseLDL(size, expect_definite)
    assert solver.factor(np.tril(matrix).ravel()) == (np.linalg.eigvalsh(matrix) < 0).sum()
    assert matrix @ solver.solve(np.ones(size)) == pytest.approx(np.ones(size))


def test_singular_matrices_are_reported():
    assert DenseLDL(2).factor(np.ones(4)) is None
    assert Mumps(2, np.array([0, 1, 1]), np.array([0, 0, 1])).factor(np.ones(3)) is None
