"""HiGHS, Benders, Schwarz and Pyomo's solvers earn their status, in any units."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyomo.environ as pyo
import pytest
from checks import run_python
from graph_units import CHANGES, restated_graph
from linear_models import depots, knapsack, newsvendor, one_machine, pipes
from pyomo.opt import Solution, SolverResults, TerminationCondition
from random_graphs import linear_tree, shaped_graph
from scipy.sparse import csr_array

from graphopt import ModelGraph, SolveError
from graphopt.solvers import BendersSolver, HighsSolver, IpoptSolver, Result, SchwarzSolver, Status
from graphopt.solvers.lp.checked import solve_linear
from graphopt.solvers.lp.program import LinearProgram
from graphopt.solvers.monitor import numerical_setting

SOLVERS = HighsSolver(), BendersSolver(), "appsi_highs"
linear_solvers = pytest.mark.parametrize("solver", SOLVERS, ids=["highs", "benders", "pyomo"])
changes = pytest.mark.parametrize("seed, change", list(enumerate(CHANGES)), ids=str)


def assert_same_answer(graph, expected, solver, seed, change):
    """As Pyomo evaluates it on the graph in its first units."""
    restated, load = restated_graph(graph, seed, **change)
    assert restated.solve(solver).status == "optimal"
    load()
    flat = graph.flatten()
    assert pyo.value(flat.objective) == pytest.approx(expected, rel=1e-6)
    assert min(row.slack() for row in flat.component_data_objects(pyo.Constraint)) > -1e-5


@changes
@pytest.mark.parametrize("integers", [False, True])
def test_units_and_idle_bounds_change_no_linear_answer(seed, change, integers):
    graph = linear_tree(seed, integers, cycles=seed % 3 == 0)
    flat = graph.flatten(copy=True)
    pyo.SolverFactory("appsi_highs").solve(flat, options={"mip_rel_gap": 0})
    for solver in SOLVERS:
        assert_same_answer(graph, pyo.value(flat.objective), solver, seed, change)


@changes
def test_units_and_idle_bounds_change_no_answer_of_schwarz(seed, change):
    graph = shaped_graph("chain", size=16, seed=seed)
    expected = graph.copy().solve(IpoptSolver(tol=1e-10)).objective
    assert_same_answer(graph, expected, SchwarzSolver(2, overlap=3), seed, change)


@changes
def test_units_change_no_verdict(seed, change):
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.x, b.y = pyo.Var(bounds=(1, None)), pyo.Var()
    a.cost, b.cost = pyo.Objective(expr=-a.x), pyo.Objective(expr=1.99 * b.y)
    graph.link(2 * b.y >= a.x)
    # Any bound below 1e20 would be the optimum of an unbounded model.
    if change.get("idle", np.inf) > 1e20:
        for solver in SOLVERS:
            assert restated_graph(graph, seed, **change)[0].solve(solver, check=False).status == "unbounded"
    graph.link(2 * b.y + 0.01 <= a.x)
    for solver in SOLVERS:
        assert restated_graph(graph, seed, **change)[0].solve(solver, check=False).status == "infeasible"


@linear_solvers
@pytest.mark.parametrize("count, weight", [(20, 1e-8), (20, 1e8), (1500, 1.0)])
def test_weights_of_any_size(solver, count, weight):
    graph, optimum = newsvendor(count, weight)
    solution = graph.solve(solver)
    assert solution.status == "optimal" and solution.objective == pytest.approx(optimum, rel=1e-7, abs=0)


@linear_solvers
@pytest.mark.parametrize("bound", [1e7, 1e18])
def test_a_huge_bound_that_binds_is_kept(solver, bound):
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.x, b.y, b.z = pyo.Var(bounds=(0, bound)), pyo.Var(bounds=(1, None)), pyo.Var(bounds=(0, 5))
    graph.link(b.y >= a.x / 2 + b.z)
    graph.set_objective(b.y - a.x - 2 * b.z)
    assert graph.solve(solver).value([a.x, b.z]) == pytest.approx([bound, 5])


@linear_solvers
def test_a_tiny_coefficient_is_not_dropped(solver):
    node = (graph := ModelGraph()).add_node("store")
    node.joules = pyo.Var(bounds=(0, 1e13))
    node.limit = pyo.Constraint(expr=node.joules / 3.6e9 <= 40)
    node.stored = pyo.Objective(expr=node.joules, sense=pyo.maximize)
    solution = graph.solve(solver)
    assert (solution.objective, solution.dual(node.limit)) == pytest.approx((40 * 3.6e9, 3.6e9))


@linear_solvers
@pytest.mark.parametrize(
    "build, big, unit",
    [
        (depots, 1e7, 1.0),
        (depots, 1e15, 1e-8),
        (depots, 1e25, 1e8),
        (one_machine, 1e9, 1.0),
        (one_machine, 1e6, 1e-8),
        (pipes, 1e8, 1.0),
        (pipes, 1e12, 1.0),
    ],
)
def test_a_big_m_changes_nothing(solver, build, big, unit):
    graph, optimum = build(big, unit)
    solution = graph.solve(solver)
    assert solution.status == "optimal" and solution.violation < 1e-6 * unit
    assert (solution.objective, solution.bound) == pytest.approx((optimum, optimum), rel=1e-6)
    assert all(entry.bound <= optimum * (1 + 1e-6) for entry in solution.log)


@linear_solvers
def test_constants_that_a_big_m_rounds_are_restored_or_the_solve_fails(solver):
    graph, optimum = one_machine(1e12)
    assert graph.solve(solver).objective == pytest.approx(optimum, rel=1e-9)
    assert min(row.slack() for row in graph["shop"].apart.values()) > -1e-9
    with pytest.raises(SolveError, match="big M is so large"):
        one_machine(1e19)[0].solve(solver)


def test_options_do_not_buy_the_status():
    graph, optimum = knapsack()
    loose = pyo.SolverFactory("appsi_highs")
    loose.options["mip_rel_gap"] = 1
    for solver in HighsSolver(mip_rel_gap=1), loose:
        solution = graph.solve(solver)
        assert solution.status == "acceptable" and solution.objective <= optimum < solution.bound
    assert loose.options == {"mip_rel_gap": 1}
    with pytest.raises(ValueError, match="solve_relaxation"):
        graph.solve(HighsSolver(solve_relaxation=True))
    for threads in 2, 1:
        assert graph.solve(HighsSolver(threads=threads)).objective == optimum


@pytest.mark.parametrize(
    "status, x, cause",
    [
        ("optimal", 0.5, "violates a constraint"),
        ("optimal", 3.0, "improved"),
        ("unbounded", 3.0, "no point and ray"),
    ],
)
def test_a_false_claim_is_a_failure(status, x, cause):
    """The program is min x with x ≥ 1."""
    one, infinity = np.ones(1), np.full(1, np.inf)
    program = LinearProgram(one, 0.0, csr_array([[1.0]]), 0 * one, infinity, one, infinity, np.zeros(1, bool))
    with numerical_setting():
        result = solve_linear(program, lambda _: Result(Status(status), x * one, -one))
    assert result.status == "failed" and cause in result.detail


def test_highs_in_threads_gives_the_serial_answers():
    def error(task):
        graph, optimum = knapsack() if task % 2 else depots(1e3)
        return (
            graph.solve(HighsSolver(threads=1 + task % 3) if task % 4 else BendersSolver()).objective
            - optimum
        )

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(error, range(8))) == pytest.approx([0] * 8, abs=1e-6)


def test_a_fork_after_a_solve_does_not_hang():
    code = """
import os, signal
from linear_models import knapsack
from graphopt.solvers import HighsSolver
graph, optimum = knapsack()
graph.solve(HighsSolver(threads=4))
if not os.fork():
    signal.alarm(60)
    os._exit(int(graph.solve().objective != optimum))
assert os.wait()[1] == 0
"""
    run = run_python("-W", "error::DeprecationWarning", "-c", code, cwd=Path(__file__).parents[1] / "support")
    assert run.returncode == 0, run.stderr


def test_schwarz_leaves_a_saddle_that_no_subproblem_sees():
    """A string with both ends held buckles as a whole, though any half of it is stable."""
    graph = ModelGraph()
    nodes = list(graph.add_nodes("n", range(21)).values())
    for node in nodes:
        node.x, node.slope = pyo.Var(initialize=0), pyo.Var(initialize=0)
        node.energy = pyo.Objective(expr=node.slope**2 - 0.03 * node.x**2 + 0.01 * node.x**4)
    nodes[0].x.fix(0), nodes[-1].x.fix(0)
    graph.link(b.x - a.x == a.slope for a, b in pairwise(nodes))
    bent = graph.copy()
    bent["n[10]"].x.value = 1
    expected = bent.solve(IpoptSolver()).objective
    assert expected < -1e-3
    assert graph.solve(SchwarzSolver(4, overlap=2)).objective == pytest.approx(expected, rel=1e-5)


class Credulous:
    """A Pyomo solver that calls the starting values optimal."""

    options = ()

    def available(self, exception_flag):
        return True

    def solve(self, model, **_):
        results = SolverResults()
        results.solver.termination_condition = TerminationCondition.optimal
        results.solution.insert(Solution())
        results.solution[0]._cuid = False
        return results


def test_a_pyomo_solvers_maximum_is_left():
    node = (graph := ModelGraph()).add_node("n")
    node.x = pyo.Var(initialize=0)
    node.cost = pyo.Objective(expr=node.x**4 - 2 * node.x**2)
    assert graph.solve(Credulous()).objective == pytest.approx(-1)


@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
def test_a_pyomo_solvers_point_must_be_feasible_where_nothing_compiles(unit):
    node = (graph := ModelGraph()).add_node("n")
    node.x, node.count = pyo.Var(initialize=2), pyo.Var(domain=pyo.Integers, initialize=3)
    node.area = pyo.Constraint(expr=unit * node.x * node.count >= unit * 6)
    node.cost = pyo.Objective(expr=node.x + node.count)
    assert graph.solve(Credulous()).objective == 5
    node.x.value = 1.99
    with pytest.raises(SolveError, match="violates a constraint"):
        graph.solve(Credulous())


@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_a_pyomo_solvers_answer_is_checked_in_each_scenario(unit):
    graph, day, targets = ModelGraph(), pyo.ConcreteModel(), np.array([1.0, 2.0, 6.0])
    hub = graph.add_node("hub")
    hub.x, day.x, day.y = (pyo.Var(bounds=(-9, 9)) for _ in range(3))
    day.target = pyo.Param(mutable=True, initialize=0)
    day.sum = pyo.Constraint(expr=day.x + day.y == day.target)
    day.cost = pyo.Objective(expr=unit * day.y**2)
    days = graph.add_scenarios("day", day, {"target": targets}, {"x": hub.x})
    solution = graph.solve("highs")
    assert solution.value(days["y"]) == pytest.approx(targets - 3, rel=1e-5)
    assert solution.dual(days["sum"]) / unit == pytest.approx(2 * (targets - 3), rel=1e-5)


def test_repairs_go_on_tightening_when_new_units_would_be_no_smaller():
    graph = shaped_graph("chain", size=16)
    restated = restated_graph(graph, variables="mixed", rows="mixed", idle=1e30)[0]
    assert restated.solve(SchwarzSolver()).objective == pytest.approx(graph.solve().objective, rel=1e-6)
