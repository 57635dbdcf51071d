"""The interior-point step on square systems and on ridges."""

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import brentq

from graphopt import ModelGraph
from graphopt.solvers import IpoptSolver, SchurSolver
from graphopt.solvers.kkt.schur import SchurSystem


def reactors(count, costed):
    """Tanks in series with a second-order reaction, each a node, whose equations leave no freedom."""
    graph, feed, inflows = ModelGraph(), 1.0, []
    for index in range(count):
        tank = graph.add_node(f"tank{index}")
        tank.feed, tank.level = pyo.Var(initialize=0.5), pyo.Var(bounds=(0, 1), initialize=0.5)
        tank.rate = pyo.Var(bounds=(0, None), initialize=10)
        tank.kinetics = pyo.Constraint(expr=tank.rate == 50 * tank.level**2)
        tank.balance = pyo.Constraint(expr=1e3 * (tank.feed - tank.level) == tank.rate)
        inflows.append(graph.link(tank.feed == feed))
        feed = tank.level
    graph.set_objective(feed if costed else 0 * feed)
    return graph, feed, inflows[0]


def outlet(count, feed=1.0):
    for _ in range(count):
        feed = brentq(lambda level, feed=feed: 1e3 * (feed - level) - 50 * level**2, 0, 1, xtol=1e-15)
    return feed


@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize("costed", [False, True])
def test_a_square_system_takes_newtons_few_steps(count, costed):
    graph, last, inflow = reactors(count, costed)
    solution = graph.solve(SchurSolver(reduced_start=False))
    assert solution.status == "optimal" and solution.value(last) == pytest.approx(outlet(count), rel=1e-6)
    assert solution.iterations <= reactors(count, costed)[0].solve(IpoptSolver()).iterations + 2
    slope = (outlet(count, 1.0) - outlet(count, 1 - 1e-6)) / 1e-6
    assert solution.dual(inflow) == pytest.approx(costed * slope, rel=1e-4)


def test_repeated_equations_leave_the_objective_its_freedom():
    graph = ModelGraph()
    node = graph.add_node("node")
    node.x = pyo.Var(range(2), bounds=(0, None), initialize=3)
    node.rows = pyo.Constraint([1, 2], rule=lambda _, k: k * (node.x[0] + node.x[1]) == k)
    node.cost = pyo.Objective(expr=(node.x[0] - 1) ** 2 + (node.x[1] - 0.5) ** 2)
    assert graph.solve().value(node.x) == pytest.approx([0.75, 0.25])


def test_a_ridge_is_left_before_it_is_followed_to_its_end():
    """The twins stay equal by symmetry, and the regularisation that they need holds the level back."""
    graph = ModelGraph()
    node = graph.add_node("node")
    node.twins, node.level = pyo.Var(range(2), bounds=(-1, 1)), pyo.Var()
    node.cost = pyo.Objective(expr=1e-3 * (node.level - 1) ** 2 - 10 * (node.twins[0] - node.twins[1]) ** 2)
    solution = graph.solve()
    assert solution.objective == pytest.approx(-40) and solution.iterations < 60
    assert np.abs(solution.value([node.level, *node.twins.values()])) == pytest.approx(1, rel=1e-5)


def test_too_few_negative_eigenvalues_change_the_pivots_and_not_the_hessian(monkeypatch):
    """Unstable pivots miscount in this way near the optimum of a large power grid."""
    factor = SchurSystem.factor
    monkeypatch.setattr(SchurSystem, "factor", lambda self, p, d: factor(self, p, d) - (not self.is_strained))
    graph, m = ModelGraph(), pyo.ConcreteModel()
    hub = graph.add_node("hub")
    hub.x, m.x, m.y = pyo.Var(), pyo.Var(), pyo.Var()
    m.demand = pyo.Param(mutable=True, initialize=0)
    m.balance = pyo.Constraint(expr=m.x + m.y == m.demand)
    m.cost = pyo.Objective(expr=m.y**2)
    graph.add_scenarios("day", m, {"demand": [1.0, 2.0, 6.0]}, {"x": hub.x})
    solution = graph.solve(SchurSolver(reduced_start=False))
    assert solution.value(hub.x) == pytest.approx(3, abs=1e-7)
    assert not any(row.regularisation for row in solution.log)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_beside_steep_active_rows_is_not_taken_for_negative_curvature(seed):
    """The program is convex, so its Hessian never needs a shift."""
    random, graph, n = np.random.default_rng(seed), ModelGraph(), 150
    node = graph.add_node("node")
    node.x, node.excess = pyo.Var(range(n), initialize=0), pyo.Var(range(n), bounds=(0, None))
    x, excess, aims, slopes = node.x, node.excess, random.normal(size=n), 10 * random.uniform(0.1, 1, n)
    node.limit = pyo.Constraint(
        range(n - 3),
        rule=lambda _, i: (
            slopes[i] * (x[i] - x[i + 1]) + slopes[i + 1] * (x[i + 2] - x[i + 3]) - excess[i] <= 1
        ),
    )
    node.balance = pyo.Constraint(
        range(0, n - 3, 3), rule=lambda _, i: slopes[i] * (x[i] + x[i + 1] - x[i + 2]) + excess[i + 1] == 0
    )
    node.cost = pyo.Objective(
        expr=sum((x[i] - aims[i]) ** 2 * 10 ** random.uniform(-3, 0) + 1e3 * excess[i] for i in range(n))
    )
    solution = graph.solve()
    assert not any(iteration.regularisation for iteration in solution.log)
    assert solution.objective == pytest.approx(
        graph.solve(IpoptSolver(), warm_start=False).objective, rel=1e-5
    )
