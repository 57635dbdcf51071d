"""Warm starts, the adaptive barrier, and what a solve reports."""

import numpy as np
import pyomo.environ as pyo
import pytest
from commitment import commitment
from known_problems import SOLVERS, farmer, hs71, maximise

from graphopt import ModelGraph
from graphopt.models import dispatch
from graphopt.models import farmer as many_harvests
from graphopt.solvers import IpoptSolver, SchurSolver

each_solver = pytest.mark.parametrize("solver", SOLVERS)


@each_solver
def test_a_small_change_of_data_takes_few_iterations(solver):
    grid, wind = dispatch.synthetic_case(15, 6)
    graph, fresh = dispatch.graph(case=(grid, wind)), dispatch.graph(case=(grid, wind))
    graph.solve(solver())
    for each in graph, fresh:
        each.scenarios["real_time"].set_data(wind=1.001 * wind)
    warm, cold = graph.solve(solver()), fresh.solve(IpoptSolver())
    assert warm.objective == pytest.approx(cold.objective, rel=1e-6)
    assert warm.iterations <= cold.iterations / 3


@each_solver
def test_a_large_change_and_a_new_link_still_reach_the_optimum(solver):
    def edit(graph):
        graph.link(graph.nodes["plan"].x[0, 0] + graph.nodes["plan"].x[1, 1] <= 5)
        graph.scenarios["day"].set_data(demand=np.full((4, 3), 20.0))
        return graph

    graph = commitment(3, 3, 4)
    graph.solve(solver())
    expected = edit(commitment(3, 3, 4)).solve(IpoptSolver()).objective
    assert edit(graph).solve(solver()).objective == pytest.approx(expected, rel=1e-6)


@each_solver
def test_new_starting_values_are_a_cold_start(solver):
    graph = hs71().graph
    variables = list(graph.flatten().component_data_objects(pyo.Var))
    start, first = [x.value for x in variables], graph.solve(solver())
    assert graph.solve(solver()).iterations <= 2 < graph.solve(solver(), warm_start=False).iterations
    for x, value in zip(variables, start, strict=True):
        x.value = value
    assert graph.solve(solver()).iterations == first.iterations


def test_the_adaptive_barrier_takes_fewer_steps_to_ipopts_objective():
    ours, theirs = (many_harvests.graph(500).solve(solver) for solver in (SchurSolver(), IpoptSolver()))
    assert ours.objective == pytest.approx(theirs.objective, rel=1e-7)
    assert ours.iterations < theirs.iterations / 2


@each_solver
def test_running_away_from_the_feasible_set_is_not_called_unbounded(solver):
    graph = ModelGraph()
    node = graph.add_node("n")
    node.x, node.y = pyo.Var(), pyo.Var()
    node.rate = pyo.Constraint(expr=pyo.exp(-5 / node.x) == 0.5)
    node.cost = pyo.Objective(expr=(node.x - node.y) ** 2 + node.y)
    assert graph.solve(solver(), check=False).status != "unbounded"


@each_solver
def test_the_log_follows_the_iterates(solver, capsys):
    seen = []
    solution = maximise().graph.solve(solver(), callback=seen.append, verbose=True)
    assert [entry.objective for entry in solution.log] == [progress.objective for progress in seen]
    assert [entry.number for entry in solution.log] == list(range(solution.iterations + 1))
    assert solution.log[-1].objective == pytest.approx(7) and solution.log[-1].barrier < 1e-7
    lines = capsys.readouterr().out.splitlines()
    last = lines[len(solution.log)].split()
    assert lines[0].split()[:3] == ["iter", "phase", "objective"]
    assert (int(last[0]), float(last[2])) == (solution.iterations, pytest.approx(7))
    assert {line.split()[0] for line in lines if line} >= {"compiling", "derivatives", "total"}


def test_a_solve_is_silent_and_names_its_tasks(capsys):
    timings = farmer().graph.solve(SchurSolver("clustering")).timings
    assert set(timings) >= {"compiling", "functions", "derivatives", "blocks", "clustering", "solves"}
    assert min(timings.values()) > 0 and capsys.readouterr().out == ""


@each_solver
def test_a_warm_start_costs_little_after_a_large_change(solver):
    counts = []
    for warm_start in True, False:
        graph = commitment(6, 6, 6)
        graph.solve()
        graph.link(sum(graph.nodes["plan"].x.values()) <= 300)
        counts.append(graph.solve(solver(), warm_start=warm_start).iterations)
    assert counts[0] <= counts[1] + 15
