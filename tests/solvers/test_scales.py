"""Large right-hand sides, loose tolerances, and models that are both infeasible and without a floor."""

import numpy as np
import pyomo.environ as pyo
import pytest
from known_problems import SOLVERS

from graphopt import ModelGraph
from graphopt.models import farmer
from graphopt.solvers import IpoptSolver, SchurSolver

each_method = pytest.mark.parametrize("solver", [solver for solver in SOLVERS if solver is not IpoptSolver])


def supply(demand, curved=False):
    """Capacities and their use. Without the curve, the optimum is proportional to the demand."""
    rng, graph, m, plants = np.random.default_rng(0), ModelGraph(), pyo.ConcreteModel(), range(20)
    owner = graph.add_node("owner")
    owner.size = pyo.Var(plants, bounds=(0, None))
    owner.cost = pyo.Objective(expr=sum(rng.uniform(1, 2) * size for size in owner.size.values()))
    m.size, m.use = pyo.Var(plants), pyo.Var(plants, bounds=(0, None))
    m.demand, m.price = pyo.Param(mutable=True, default=1), pyo.Param(plants, mutable=True, default=1)
    m.limit = pyo.Constraint(plants, rule=lambda _, i: m.use[i] <= m.size[i])
    m.meet = pyo.Constraint(expr=sum(m.use.values()) + (pyo.tanh(m.use[0]) if curved else 0) == m.demand)
    m.cost = pyo.Objective(expr=sum(m.price[i] * m.use[i] for i in plants))
    data = {"demand": demand * rng.uniform(1, 2, 10), "price": rng.uniform(1, 5, (10, 20))}
    graph.add_scenarios("s", m, data, {"size": owner.size}, np.full(10, 0.1))
    return graph


@each_method
@pytest.mark.parametrize("demand", [1e4, 1e7])
def test_a_far_start_of_a_linear_program_costs_few_iterations(demand, solver):
    solution = supply(demand).solve(solver(max_iter=50))
    assert solution.objective / demand == pytest.approx(supply(1).solve(IpoptSolver()).objective, rel=1e-5)


def test_restoration_covers_a_long_way():
    solution = supply(1e8, curved=True).solve(SchurSolver(max_iter=1000))
    assert solution.objective / 1e8 == pytest.approx(supply(1).solve(IpoptSolver()).objective, rel=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_loose_tolerance_and_one_steep_cost_keep_the_objective(solver):
    graph = supply(100)
    owner, expected = graph.nodes["owner"], supply(100).solve().objective
    owner.spare = pyo.Var(bounds=(0, None))
    owner.cost.expr += 1e6 * owner.spare
    assert graph.solve(solver(tol=1e-3)).objective == pytest.approx(expected, rel=1e-4)


@each_method
def test_a_ray_in_an_infeasible_model_does_not_make_it_unbounded(solver):
    graph = farmer.graph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.x, a.y, b.x = pyo.Var(), pyo.Var(), pyo.Var()
    a.cost = pyo.Objective(expr=-1000 * a.y)
    graph.link([a.x - b.x + a.y >= 1, a.x - b.x + a.y <= 0])
    assert graph.solve(solver(), check=False).status == "infeasible"


def test_a_start_that_is_not_convex_follows_ipopts_barrier():
    def concave():
        rng, graph = np.random.default_rng(0), ModelGraph()
        hub, nodes = graph.add_node("hub"), [graph.add_node(f"n{i}") for i in range(160)]
        hub.x = pyo.Var(bounds=(0, 10))
        hub.cost = pyo.Objective(expr=0.1 * hub.x)
        for node in nodes:
            node.y = pyo.Var(bounds=(0, None), initialize=0.5)
            node.cost = pyo.Objective(expr=-((node.y - rng.uniform(0.5, 2.5)) ** 2) / len(nodes))
            graph.link(node.y <= hub.x)
        graph.link(sum(node.y for node in nodes) <= 1.5 * len(nodes))
        return graph

    assert concave().solve().objective == pytest.approx(concave().solve(IpoptSolver()).objective, rel=1e-4)
