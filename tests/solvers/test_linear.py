import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt.solvers.blocks import Sparsity
from graphopt.solvers.kkt.block_solvers import FixedPivots, ThresholdPivots
from graphopt.solvers.linear.dense import DenseLDL
from graphopt.solvers.linear.ldl import EliminationPlan
from graphopt.solvers.linear.mumps import Mumps


def kkt_matrices(rng, n, m, lanes):
    """Indefinite matrices of one pattern, in which constraint i can pivot with variable i."""
    size = n + m
    pattern = np.tril(rng.random((size, size)) < 0.25)
    pattern[n:, n:] = False
    pattern[n + np.arange(m), np.arange(m)] = True
    rows, columns = np.nonzero(pattern | np.eye(size, dtype=bool))
    values = rng.normal(size=(len(rows), lanes)) * (columns < n)[:, None]
    values[(rows == columns + n) | ((rows == columns) & (rows >= m) & (rows < n))] += 6 * rng.choice(
        [-1, 1], lanes
    )
    dense = np.zeros((lanes, size, size))
    dense[:, rows, columns] = dense[:, columns, rows] = values.T
    return Sparsity(rows, columns), values, dense


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 14), st.floats(0, 1), st.integers(1, 5), st.booleans())
def test_block_solvers_agree_with_dense_algebra(seed, n, share, lanes, fixed):
    rng, m = np.random.default_rng(seed), int(share * n)
    sparsity, values, dense = kkt_matrices(rng, n, m, lanes)
    leaders = np.append(np.arange(n), np.arange(m))
    solver = (
        FixedPivots(EliminationPlan(*sparsity, leaders, n))
        if fixed
        else ThresholdPivots(n + m, sparsity, lanes)
    )
    assert solver.factor(values) == (np.linalg.eigvalsh(dense) < 0).sum()
    rhs = rng.normal(size=(3, n + m, lanes))
    expected = np.linalg.solve(dense, rhs.T)
    np.testing.assert_allclose(solver.solve(rhs.copy()).T, expected, atol=1e-7)
    term = np.einsum("ikl,jkl->lij", *solver.halves(rhs.copy()))
    np.testing.assert_allclose((term + term.swapaxes(1, 2)) / 2, -rhs.T.swapaxes(1, 2) @ expected, atol=1e-7)


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_dense_inertia(seed, size):
    matrix = np.random.default_rng(seed).normal(size=(size, size))
    matrix += matrix.T
    solver = DenseLDL(size)
    assert solver.factor(np.tril(matrix).ravel()) == (np.linalg.eigvalsh(matrix) < 0).sum()
    assert matrix @ solver.solve(np.ones(size)) == pytest.approx(np.ones(size))


def test_singular_matrices_are_reported():
    assert DenseLDL(2).factor(np.ones(4)) is None
    assert Mumps(2, np.array([0, 1, 1]), np.array([0, 0, 1])).factor(np.ones(3)) is None
