"""The explicit, L-BFGS and clustering methods, and the choice between them."""

import tracemalloc

import numpy as np
import pyomo.environ as pyo
import pytest
from checks import kkt_error
from collection import flat_with_duals
from commitment import commitment
from hypothesis import given, settings
from hypothesis import strategies as st
from planning import expansion, random_grid, reserves
from random_graphs import random_graph, two_stage_graph

from graphopt import ModelGraph
from graphopt.graph.solving.solve import compile_graph
from graphopt.models import dispatch
from graphopt.solvers import HighsSolver, IpoptSolver, SchurSolver
from graphopt.solvers.comm import Communicator
from graphopt.solvers.kkt.arrowhead import Arrowhead
from graphopt.solvers.kkt.block_solvers import FixedPivots
from graphopt.solvers.kkt.clusters import cluster
from graphopt.solvers.kkt.schur import SchurSystem
from graphopt.solvers.kkt.sketch import Sketcher
from graphopt.solvers.nlp import Point
from graphopt.solvers.pynumero import FlatNLP

iterative = pytest.mark.parametrize("method", ["lbfgs", "clustering"])


@pytest.mark.parametrize("method", ["explicit", "lbfgs", "clustering"])
@settings(max_examples=25)
@given(st.integers(0, 10**6), st.booleans())
def test_a_kkt_system_agrees_with_dense_algebra(method, seed, star):
    graph, rng = two_stage_graph(5, seed=seed) if star else random_graph(seed), np.random.default_rng(seed)
    nlp = compile_graph(graph._graph_data).nlp
    n, m = len(nlp.lower), len(nlp.row_lower)
    x, y, p, d = rng.uniform(0.1, 1, n), rng.uniform(0, 0.1, m), rng.uniform(3, 30, n), rng.uniform(0.1, 1, m)
    flat = FlatNLP(nlp, x, y)
    hessian, jacobian = flat.evaluate_hessian_lag().toarray(), flat.evaluate_jacobian().toarray()
    dense = np.block([[hessian + np.diag(p), jacobian.T], [jacobian, -np.diag(d)]])
    system, rhs = SchurSystem(nlp, method), rng.normal(size=n + m)
    with np.errstate(all="ignore"):
        system.load(Point(nlp, x), y, 1.0)
        assert system.factor(p, d) == (np.linalg.eigvalsh(dense) < 0).sum()
        step = np.concatenate(system.solve(rhs[:n], rhs[n:]))
    expected = np.linalg.solve(dense, rhs)
    np.testing.assert_allclose(step, expected, atol=1e-5 * np.abs(expected).max())
    assert system.report().method == (method if nlp.n_border_variables else "explicit")


@iterative
@pytest.mark.parametrize("build", [lambda: dispatch.graph(25, 30), lambda: commitment(8, 6, 30)])
def test_a_large_first_stage_agrees_with_ipopt(build, method):
    solution = build().solve(SchurSolver(method))
    assert solution.objective == pytest.approx(build().solve(IpoptSolver()).objective, rel=1e-7)
    assert solution.method == method
    assert solution.iterations < solution.krylov_iterations < 25 * solution.iterations
    assert solution.compression >= 0.9 if method == "clustering" else solution.compression is None


@iterative
def test_a_nonconvex_problem_ends_at_a_kkt_point(method):
    graph = commitment(5, 4, 8, convex=False)
    solution = graph.solve(SchurSolver(method))
    assert solution.method == method and any(entry.regularisation for entry in solution.log)
    assert kkt_error(*flat_with_duals(graph, solution)) < 1e-4


@iterative
def test_curvature_that_only_the_schur_matrix_has_leads_away_from_a_maximum(method):
    """Each block is convex. With y = x, the sum over the three is Σ x⁴ − x², whose minima are at ±√½."""
    graph, m = ModelGraph(), pyo.ConcreteModel()
    master = graph.add_node("master")
    master.x = pyo.Var(range(4), initialize=lambda _, i: 0.01 * (i - 1.5))
    master.cost = pyo.Objective(expr=sum(x**4 for x in master.x.values()))
    m.x, m.y = pyo.Var(range(4)), pyo.Var(range(4))
    m.cost = pyo.Objective(expr=sum(m.y[i] ** 2 - 2 * m.x[i] * m.y[i] for i in m.x))
    graph.add_scenarios("s", m, links={"x": master.x}, weights=np.full(3, 1 / 3))
    solution = graph.solve(SchurSolver(method))
    assert (solution.method, solution.objective) == (method, pytest.approx(-1))


@iterative
def test_a_piecewise_linear_recourse_is_solved(method):
    solution = commitment(6, 6, 20, linear=True).solve(SchurSolver(method))
    expected = commitment(6, 6, 20, linear=True).solve(IpoptSolver())
    assert (solution.status, solution.objective) == ("optimal", pytest.approx(expected.objective, rel=1e-7))


@iterative
def test_no_dense_first_stage_matrix_is_formed(method):
    graph = commitment(1500, 2, 2, ramps=False)
    tracemalloc.start()
    solution = graph.solve(SchurSolver(method))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert solution.method == method and peak < 8 * 3000**2


def test_clusters_follow_scenarios_of_very_different_kinds(monkeypatch):
    """Each kind is stiff in other directions, so that one representative cannot do."""
    monkeypatch.setattr("graphopt.solvers.kkt.adaptive._PINNED_PRODUCTS", np.inf)
    n, kinds = 300, np.arange(60) % 3
    stiffness = (10 ** np.random.default_rng(0).uniform(-3, 3, (3, n)))[kinds]
    graph, m = ModelGraph(), pyo.ConcreteModel()
    master = graph.add_node("master")
    master.x = pyo.Var(range(n))
    m.x, m.y, m.k = pyo.Var(range(n)), pyo.Var(range(n)), pyo.Param(range(n), mutable=True, default=1)
    m.same = pyo.Constraint(range(n), rule=lambda _, i: m.y[i] == m.x[i] + 1)
    m.cost = pyo.Objective(expr=sum(m.k[i] * (pyo.exp(m.y[i]) - 20 * m.y[i]) for i in m.x))
    graph.add_scenarios("s", m, {"k": stiffness}, {"x": master.x})
    solution = graph.solve(SchurSolver("clustering", reduced_start=False))
    assert solution.value(master.x) == pytest.approx(np.log(20) - 1, abs=1e-4)
    assert solution.log[-1].compression == pytest.approx(1 - 3 / 60, abs=0.02)
    assert solution.log[-1].krylov_iterations <= 3


@pytest.mark.parametrize("plan", [expansion, reserves])
def test_clustering_holds_up_where_scenarios_pin_the_first_stage(plan):
    solution = plan(random_grid(90), 12).solve(SchurSolver("clustering"))
    expected = plan(random_grid(90), 12).solve(HighsSolver()).objective
    assert (solution.status, solution.objective) == ("optimal", pytest.approx(expected, rel=1e-6))
    assert {entry.method for entry in solution.log} == {"clustering"}
    assert solution.krylov_iterations < 15 * solution.iterations


@pytest.mark.parametrize("build", [lambda: reserves(random_grid(9), 2), lambda: commitment(3, 2, 2)])
def test_a_sketch_has_the_schur_term_as_its_mean(build, monkeypatch):
    monkeypatch.setattr("graphopt.solvers.kkt.sketch.N_SAMPLES", 2000)
    nlp, rng = compile_graph(build()._graph_data).nlp, np.random.default_rng(0)
    arrowhead, n, is_inequality = Arrowhead(nlp), len(nlp.lower), nlp.row_lower < nlp.row_upper
    arrowhead.load(Point(nlp, np.ones(n)), np.zeros(len(is_inequality)), 1.0)
    arrowhead.choose_pivots()
    diagonals = 10 ** rng.uniform(-2, 2, n), -(10 ** rng.uniform(-2, 2, len(is_inequality))) * is_inequality
    ((blocks, derivatives),) = (item for item in arrowhead if item[0].matrix.n_own)
    blocks.factor(diagonals, derivatives)
    pins, samples = Sketcher(blocks.matrix).sketch(blocks, blocks.own(*diagonals), derivatives, 2)

    own, whole = blocks.matrix.n_own, np.zeros((blocks.matrix.n_own + blocks.matrix.n_border,) * 2)
    for part, values in zip(blocks.matrix.parts, derivatives, strict=True):
        whole[part.rows, part.columns] = whole[part.columns, part.rows] = values[:, 0]
    inner = whole[:own, :own] + np.diag(blocks.own(*diagonals)[:, 0])
    term = whole[own:, own:] - whole[own:, :own] @ np.linalg.solve(inner, whole[:own, own:])
    scales = np.sqrt(np.outer(term.diagonal(), term.diagonal()))
    assert np.abs(pins[0] @ pins[0].T / scales).max() > 0.1
    np.testing.assert_allclose(
        (pins[0] @ pins[0].T + samples[0] @ samples[0].T) / scales, term / scales, atol=0.1
    )


@pytest.mark.parametrize("method", ["explicit", "clustering"])
def test_one_bad_step_costs_neither_the_method_nor_the_fixed_pivots(method, monkeypatch):
    """The fixed pivots solve wrongly at one iterate."""
    solve, numbers, used_at = FixedPivots.solve, [], set()

    def spoilt(self, rhs):
        used_at.add(len(numbers))
        return solve(self, rhs) * (1 + np.arange(rhs.shape[1])[:, None] % 3 * (len(numbers) == 4))

    expected = dispatch.graph(10, 6).solve().objective
    monkeypatch.setattr(FixedPivots, "solve", spoilt)
    solution = dispatch.graph(10, 6).solve(SchurSolver(method), callback=numbers.append)
    assert solution.objective == pytest.approx(expected, rel=1e-7)
    assert solution.log[4].method == "explicit" and solution.method == method
    assert set(range(10)) - used_at == {5}


def test_a_few_scenarios_do_not_block_the_steps_of_the_rest(monkeypatch):
    solution = reserves(random_grid(30), 200).solve()
    monkeypatch.setattr("graphopt.solvers.ipm.loop._MANY_BLOCKS", np.inf)
    strict = reserves(random_grid(30), 200).solve()
    assert solution.objective == pytest.approx(strict.objective, rel=1e-7)
    assert solution.iterations < strict.iterations


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_k_means_finds_separate_groups_and_keeps_kinds_apart(seed, count):
    rng = np.random.default_rng(seed)
    groups, kinds = np.arange(20 * count) % count, np.arange(20 * count) // (10 * count)
    features = 100 * np.eye(6)[groups] + rng.normal(size=(len(groups), 6))
    labels, representatives, sizes = cluster(Communicator(), features, kinds, 2, 2 * count - 2)
    assert len(set(zip(labels, groups, kinds, strict=True))) == len(set(labels)) == 2 * count
    assert sizes.tolist() == [10] * 2 * count and sorted(labels[representatives]) == list(range(2 * count))


@pytest.mark.parametrize(
    ("build", "method"),
    [
        (lambda: dispatch.graph(10, 40), "explicit"),
        (lambda: commitment(20, 48, 30, ramps=False), "explicit"),
        (lambda: dispatch.graph(300, 30), "clustering"),
        (lambda: dispatch.graph(300, 3), "clustering"),
    ],
)
def test_auto_iterates_only_where_the_schur_matrix_is_large_and_dense(build, method):
    assert build().solve(SchurSolver(max_iter=2), check=False).method == method
