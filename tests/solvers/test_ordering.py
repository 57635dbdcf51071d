"""The pairs and the order of the fixed pivots, against plain algorithms and SciPy's."""

import numpy as np
import pytest
from planning import random_grid, reserves
from scipy.optimize import linear_sum_assignment
from scipy.sparse import diags_array, eye_array, kronsum
from scipy.sparse.linalg import splu

from graphopt.graph.solving.solve import compile_graph
from graphopt.solvers.kkt.block_matrix import BlockMatrix
from graphopt.solvers.kkt.block_solvers import FixedPivots
from graphopt.solvers.linear import markowitz
from graphopt.solvers.linear.ldl import EliminationPlan
from graphopt.solvers.linear.ordering import TooMuchFill, eliminate
from graphopt.solvers.linear.panels import Panels
from graphopt.solvers.linear.pivots import pair_constraints
from graphopt.solvers.nlp import Point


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


@pytest.mark.parametrize("seed", range(30))
def test_markowitz_pivots_factor_a_matrix_with_zeros_on_its_diagonal(seed):
    """Only slacks and inequalities have diagonal entries, and a slope of 1 or -1 invites cancellation."""
    rng, n_free, n_slacks = np.random.default_rng(seed), 4 + seed, 5
    n, n_equal = n_free + n_slacks, int(rng.integers(1, n_free + n_slacks))
    jacobian = rng.choice([0.0, 1, -1], (n_equal, n), p=[0.8, 0.1, 0.1])
    jacobian[:, n_free:] = np.eye(n_equal)[:, rng.integers(n_equal, size=n_slacks)]
    jacobian = jacobian[np.abs(np.linalg.qr(jacobian.T)[1].diagonal()) > 1e-9]
    n_equal, jacobian = len(jacobian), np.vstack([jacobian, np.eye(n_free, n)])
    kinds = np.repeat(
        [markowitz.VARIABLE, markowitz.SLACK, markowitz.EQUALITY, markowitz.INEQUALITY],
        [n_free, n_slacks, n_equal, n_free],
    )
    size, (rows, columns) = len(kinds), np.nonzero(jacobian)
    signs = 1.0 * (kinds == markowitz.SLACK) - (kinds == markowitz.INEQUALITY)
    matrix = np.diag(signs * rng.uniform(0.1, 10, size))
    matrix[n:, :n], matrix[:n, n:] = jacobian, jacobian.T

    found = markowitz.markowitz_pivots(kinds, n + rows, columns, jacobian[rows, columns], rows < 0, np.inf)
    pattern = np.append(range(size), n + rows), np.append(range(size), columns)
    plan = EliminationPlan(*pattern, found.leaders, n, order=found.order)
    solver, rhs = FixedPivots(plan, Panels(plan, rows[:0], rows[:0], 0), 1), rng.normal(size=size)
    assert solver.factor(matrix[pattern][:, None]) == size - n and not found.dependent.any()
    assert matrix @ solver.solve(rhs[None, :, None].copy()).ravel() == pytest.approx(rhs, abs=1e-9)


def test_markowitz_pivots_mark_a_dependent_equality_and_keep_to_their_budget():
    kinds = np.repeat([markowitz.VARIABLE, markowitz.EQUALITY], 3)
    incidence = np.eye(3) - np.roll(np.eye(3), 1, axis=1)
    rows, columns = np.nonzero(incidence)
    entries = 3 + rows, columns, incidence[rows, columns], rows < 0
    assert markowitz.markowitz_pivots(kinds, *entries, np.inf).dependent.sum() == 1
    with pytest.raises(TooMuchFill):
        markowitz.markowitz_pivots(kinds, *entries, 1)


def test_a_grid_with_flows_takes_far_fewer_products_in_many_lanes_than_a_matching_gives():
    nlp = compile_graph(reserves(random_grid(200), 2)._graph_data).nlp
    (batch,) = (batch for batch in nlp.batches if batch.lanes == 2)
    arguments = (
        Point(nlp, np.zeros(len(nlp.lower))).jacobian(batch),
        batch.own_constraints(nlp.row_lower == nlp.row_upper),
        batch.own_variables(np.isfinite(nlp.lower)),
    )
    matched, followed = (BlockMatrix(batch.model).pivots(*(a[:, :n] for a in arguments))[0] for n in (1, 2))
    assert followed.products < 0.5 * matched.products
