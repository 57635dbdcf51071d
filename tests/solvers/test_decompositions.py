"""Benders, Schwarz and HiGHS, against Pyomo's own interface to HiGHS, IPOPT and the KKT conditions."""

from itertools import pairwise

import numpy as np
import pyomo.environ as pyo
import pytest
from checks import kkt_error
from collection import flat_with_duals
from hypothesis import example, given, settings
from hypothesis import strategies as st
from known_problems import PROBLEMS, farmer, farmer_year, hs71, inequality_links, maximise, no_interior
from random_graphs import SHAPES, linear_tree, random_graph, shaped_graph

from graphopt import InfeasibleError, LimitError, ModelError, ModelGraph, SolveError, UnboundedError
from graphopt.models import farmer as many_harvests
from graphopt.solvers import BendersSolver, HighsSolver, IpoptSolver, SchurSolver, SchwarzSolver

seeds = st.integers(0, 10**6)
linear_solvers = pytest.mark.parametrize("solver", [BendersSolver(), HighsSolver(), "appsi_highs", "highs"])


def flat_optimum(graph):
    flat, highs = graph.flatten(copy=True), pyo.SolverFactory("appsi_highs")
    pyo.assert_optimal_termination(highs.solve(flat, options={"mip_rel_gap": 0}))
    return pyo.value(flat.objective)


@settings(max_examples=35)
@given(seeds, st.booleans(), st.booleans())
def test_benders_and_highs_reach_the_flat_optimum_with_its_duals(seed, integers, cycles):
    graph = linear_tree(seed, integers, cycles)
    expected = flat_optimum(graph)
    for solver in BendersSolver(), HighsSolver(), BendersSolver(None if integers else "n1"):
        solution = graph.solve(solver)
        assert (solution.objective, solution.bound) == pytest.approx((expected, expected), rel=1e-6, abs=1e-6)
        assert solution.violation < 1e-6 and solution.has_duals != integers
        if integers:
            assert all(graph["n0"].x[i].value % 1 == 0 for i in range(2))
        else:
            assert kkt_error(graph.flatten(), solution.dual) < 1e-5
        sense = graph["n0"].cost.sense
        assert all(sense * (entry.bound - expected) <= 1e-6 * max(1, abs(expected)) for entry in solution.log)


@linear_solvers
@pytest.mark.parametrize("build", [no_interior, maximise, inequality_links, *PROBLEMS[4:7]])
def test_published_linear_optima(build, solver):
    known = build()
    solution = known.graph.solve(solver)
    assert solution.objective == pytest.approx(known.objective)
    for read, pairs in (solution.value, known.values), (solution.dual, known.duals):
        assert all(read(item) == pytest.approx(expected) for item, expected in pairs)
    assert kkt_error(*flat_with_duals(known.graph, solution)) < 1e-6


def test_benders_bundles_many_scenarios_and_many_leaves():
    graph = many_harvests.graph(250)
    for index in range(120):
        node = graph.add_node(f"year{index}", farmer_year([2 + index / 100, 3, 20], 1e-3))
        graph.link_equal(node.acres, graph["farm"].acres)
    solution = graph.solve(BendersSolver())
    assert solution.objective == pytest.approx(graph.solve(SchurSolver()).objective, rel=1e-7)
    graph.solve(BendersSolver())
    assert kkt_error(*flat_with_duals(graph, solution)) < 1e-5


def pair(cost):
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.x, b.y = pyo.Var(), pyo.Var()
    graph.set_objective(cost(a.x, b.y))
    return graph, a, b


@pytest.mark.parametrize("solver", [BendersSolver(), BendersSolver("b"), HighsSolver(), "appsi_highs"])
def test_a_root_that_only_its_child_bounds_and_then_nothing_and_then_no_point(solver):
    graph, a, b = pair(lambda x, y: y - x)
    steep = graph.link(b.y >= 2 * a.x - 3e4)
    graph.link(b.y >= 0.5 * a.x)
    assert graph.solve(solver).objective == pytest.approx(-1e4)
    steep.deactivate()
    with pytest.raises(UnboundedError):
        graph.solve(solver)
    graph.link(2 * b.y + 1 <= a.x)
    with pytest.raises(InfeasibleError):
        graph.solve(solver)
    assert a.x.value == pytest.approx(2e4)


def test_what_a_linear_solver_refuses():
    graph, a, b = pair(lambda x, y: x + y)
    a.x.bounds = b.y.bounds = 1, 4
    product = graph.link(a.x * b.y >= 3)
    for solver in BendersSolver(), HighsSolver():
        with pytest.raises(ModelError, match=r"link links\[0\].* is not linear"):
            graph.solve(solver)
    a.x.fix(2)
    assert graph.solve(HighsSolver()).dual(product) == pytest.approx(0.5)
    a.x.unfix()
    product.set_value(a.x + 2 * b.y >= 4.5)
    a.x.domain = b.y.domain = pyo.Integers
    with pytest.raises(ModelError, match=r"b\.y of node b is not continuous.*only in the root"):
        graph.solve(BendersSolver())
    with pytest.raises(ModelError, match="root c is not a node"):
        graph.solve(BendersSolver("c"))
    with pytest.raises(ValueError, match="no option gap"):
        graph.solve(HighsSolver(gap=1))
    assert graph.partition([0, 0]).solve(BendersSolver()).objective == 3


@pytest.mark.parametrize("solver", [None, HighsSolver(), BendersSolver(), "appsi_highs"])
def test_integers_are_kept_whole(solver):
    graph = farmer("template").graph
    farm = graph["master"]
    farm.fields = pyo.Var(range(3), domain=pyo.NonNegativeIntegers)
    farm.whole = pyo.Constraint(range(3), rule=lambda n, i: n.acres[i] == 70 * n.fields[i])
    solution = graph.solve(solver)
    assert solution.objective == pytest.approx(flat_optimum(graph)) and solution.objective > -108000
    assert solution.value(graph["year"]["acres"]) == pytest.approx(
        70 * solution.value([farm.fields] * 3).reshape(3, 3)
    )
    with pytest.raises(ModelError, match="no duals"):
        solution.dual(farm.land)
    farm.fields.fix()
    assert graph.solve(solver).dual(farm.land) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("solver", [SchurSolver(), IpoptSolver(), SchwarzSolver()])
def test_integers_are_never_relaxed(solver):
    graph, a, _ = pair(lambda x, y: x + y)
    a.x.domain = pyo.Binary
    with pytest.raises(ModelError, match=r"a\.x of node a is not continuous"):
        graph.solve(solver)


def test_a_pyomo_solver_that_relaxes_is_caught():
    graph, a, b = pair(lambda x, y: x + y)
    a.x.domain, a.x.value = pyo.Binary, 1
    b.y.fix(0)
    graph.link(a.x >= 0.5)
    relaxing = pyo.SolverFactory("appsi_highs")
    relaxing.options["solve_relaxation"] = True
    with pytest.raises(ModelError, match=r"a\.x is not continuous.*would relax"):
        graph.solve(relaxing)
    assert a.x.value == 1
    with pytest.raises(ModelError, match="cannot find a solver named nonesuch"):
        graph.solve("nonesuch")


def test_benders_stops_with_its_best_point_and_a_valid_bound():
    graph, seen = farmer().graph, []
    with pytest.raises(LimitError) as caught:
        graph.solve(
            BendersSolver(max_iter=3), callback=lambda now: seen.append(now.value(graph["master"].acres))
        )
    solution = caught.value.solution
    assert solution.bound < -108390 < solution.objective and solution.violation < 1e-9
    assert seen[-1] == pytest.approx(solution.value(graph["master"].acres))


def agree(graph, solver):
    expected, solution = graph.copy().solve(IpoptSolver(tol=1e-10)), graph.solve(solver)
    assert solution.objective == pytest.approx(expected.objective, rel=1e-5, abs=1e-5)
    assert kkt_error(graph.flatten(), solution.dual) < 1e-4
    return solution


@settings(max_examples=12)
@example(0, "chain", ("repeated_rows",))
@given(
    seeds, st.sampled_from(sorted(SHAPES)), st.sampled_from([(), ("coupled_objective",), ("repeated_rows",)])
)
def test_schwarz_reaches_ipopts_optimum_on_any_shape(seed, shape, traits):
    agree(shaped_graph(shape, *traits, size=25, seed=seed), SchwarzSolver())


@settings(max_examples=6)
@given(seeds)
def test_schwarz_on_small_and_on_linear_graphs(seed):
    agree(random_graph(seed), SchwarzSolver(2))
    agree(linear_tree(seed), SchwarzSolver(2))


def horizon(steps=120):
    def stage(node, k):
        node.x, node.u = pyo.Var(), pyo.Var(bounds=(-0.3, 0.3))
        node.cost = pyo.Objective(expr=(node.x - np.sin(k / 5)) ** 2 + node.u**2)

    graph = ModelGraph()
    t = graph.add_nodes("t", range(steps), rule=stage)
    t[0].x.fix(0)
    graph.link(t[k + 1].x == t[k].x - 0.1 * t[k].x ** 3 + t[k].u for k in range(steps - 1))
    return graph


@pytest.mark.parametrize("inner", [None, IpoptSolver(tol=1e-10)])
def test_more_overlap_takes_fewer_sweeps(inner):
    solutions = [
        agree(horizon().partition(4), SchwarzSolver(overlap=width, inner=inner)) for width in (1, 10)
    ]
    assert 1 < solutions[1].iterations < solutions[0].iterations
    assert {entry.overlap for entry in solutions[0].log} == {1}


def test_schwarz_never_calls_a_disagreement_optimal():
    graph = horizon(40)
    graph["t[1]"].x.fix(3)
    with pytest.raises(InfeasibleError):
        graph.solve(SchwarzSolver())
    graph["t[1]"].x.unfix()
    with pytest.raises(LimitError):
        graph.solve(SchwarzSolver(overlap=1, max_iter=2))
    chain = ModelGraph()
    nodes = list(chain.add_nodes("n", range(20)).values())
    for node in nodes:
        node.x = pyo.Var()
    nodes[0].x.setub(0), nodes[-1].x.setlb(1)
    chain.link(a.x == b.x for a, b in pairwise(nodes))
    with pytest.raises(SolveError, match="with an overlap of 1"):
        chain.solve(SchwarzSolver(overlap=1))
    with pytest.raises(InfeasibleError):
        chain.solve(SchwarzSolver())
    assert hs71().graph.solve(SchwarzSolver()).objective == pytest.approx(17.0140173)
    with pytest.raises(ModelError, match="star of scenarios year"):
        farmer("template").graph.solve(SchwarzSolver())


@pytest.mark.parametrize("solver", [None, "appsi_highs"])
def test_variables_that_no_row_uses_or_that_are_fixed_keep_their_bounds(solver):
    graph, a, b = pair(lambda x, _: x)
    a.x.setlb(1)
    b.y.domain, b.y.bounds = pyo.Integers, (0.5, 2)
    assert graph.solve(solver).value(b.y) in (1, 2)
    b.y.setub(0.9)
    assert graph.solve(solver, check=False).status == "infeasible"
    b.y.setub(2)
    a.x.fix(3), b.y.fix(2)
    assert graph.solve(solver).objective == 3
    a.x.setub(2)
    assert graph.solve(solver, check=False).status == "infeasible"


@pytest.mark.parametrize("solver", [SchurSolver(), HighsSolver(), BendersSolver()])
def test_reduced_costs(solver):
    graph = farmer("template").graph
    acres, first = graph["master"].acres, graph.solve(solver)
    acres[2].setlb(260)
    solution = graph.solve(solver)
    slope = (solution.objective - first.objective) / 10
    assert solution.reduced_cost(acres) == pytest.approx([0, 0, slope], abs=1e-3) and slope > 1
    # In the best of three years, a ton more of quota sells for 36 and not for 10.
    assert solution.reduced_cost(graph["year"]["sell"])[2, 2] == pytest.approx(-26 / 3)


@settings(max_examples=20)
@given(seeds, st.sampled_from([1e-7, 1e7]))
def test_benders_takes_costs_in_any_unit(seed, unit):
    graph = linear_tree(seed)
    expected = flat_optimum(graph)
    for node in graph.all_nodes:
        node.cost.expr = unit * node.cost.expr
    assert graph.solve(BendersSolver()).objective / unit == pytest.approx(expected, rel=1e-6, abs=1e-6)
