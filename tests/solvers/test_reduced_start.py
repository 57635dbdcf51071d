"""The feasible-path start on graphs that have nothing to do with controllers."""

import numpy as np
import pyomo.environ as pyo
import pytest
from estimation import TRUE_RATES, estimation_graph
from known_problems import farmer, hanging_chain

from graphopt import ModelGraph
from graphopt.solvers import IpoptSolver, SchurSolver


def solve_with_phases(graph, solver=None):
    seen = []
    return graph.solve(solver, callback=seen.append), [progress.phase for progress in seen], seen


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("as_nodes", [False, True])
def test_estimation_recovers_the_rates_in_the_reduced_phase(implicit, as_nodes):
    graph = estimation_graph(6, implicit, as_nodes)
    solution, phases, seen = solve_with_phases(graph)
    assert solution.status == "optimal"
    assert solution.value(graph.nodes["master"].k) == pytest.approx(TRUE_RATES, rel=1e-5)
    assert seen[phases.index("interior") - 1].objective < 1e-8 * seen[0].objective


def test_limits_of_every_kind_hold_when_the_reduced_phase_ends():
    """A linear objective, with limits on a state, a scenario's row, the border, and a sum over nodes."""

    def build():
        graph = ModelGraph()
        master = graph.add_node("master")
        master.p = pyo.Var(range(4), bounds=(0, 3), initialize=0.5)
        master.budget = pyo.Constraint(expr=master.p[0] + master.p[3] <= 4.2)
        nodes = [graph.add_node(f"n{i}") for i in range(3)]
        for i, node in enumerate(nodes):
            node.p, node.y = pyo.Var(range(4)), pyo.Var(range(4))
            node.y[0].setub(1.5)
            node.step = pyo.Constraint(
                range(4), rule=lambda n, j, i=i: n.y[j] + 0.1 * n.y[j] ** 3 == n.p[j] + 0.1 * i
            )
            node.cap = pyo.Constraint(expr=node.y[0] + node.y[1] ** 2 <= 3)
            node.gain = pyo.Objective(expr=sum((4 - j) * node.y[j] for j in range(4)), sense=pyo.maximize)
            graph.link_equal(node.p, master.p)
        graph.link(sum(node.y[2] for node in nodes) <= 2)
        return graph

    solution, phases, seen = solve_with_phases(build())
    reference = build().solve(IpoptSolver()).objective
    handover = seen[phases.index("interior") - 1]
    assert handover.violation < 1e-2 and handover.objective == pytest.approx(reference, rel=1e-2)
    assert solution.objective == pytest.approx(reference, rel=1e-6)


@pytest.mark.parametrize("build", [farmer, hanging_chain])
def test_other_graphs_skip_it(build):
    assert "reduced" not in solve_with_phases(build().graph)[1]


def test_it_can_be_turned_off_and_given_to_ipopt():
    for solver, first in (
        (SchurSolver(reduced_start=False), "interior"),
        (IpoptSolver(reduced_start=True), "reduced"),
    ):
        graph = estimation_graph(3)
        solution, phases, _ = solve_with_phases(graph, solver)
        assert phases[0] == first
        np.testing.assert_allclose(solution.value(graph.nodes["master"].k), TRUE_RATES, rtol=1e-4)
