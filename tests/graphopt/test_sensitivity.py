"""Derivatives of solutions, against central differences of fresh solves and against each other."""

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_problems import farmer
from random_graphs import nested_graph

from graphopt import ModelError, ModelGraph
from graphopt.solvers import BendersSolver, HighsSolver, IpoptSolver, SchurSolver, SchwarzSolver

STEP = 1e-4


def outputs(graph):
    values = [graph.all_variables, *(each["x"] for each in graph.all_scenario_sets)]
    duals = [graph.all_constraints + graph.all_links]
    return values, duals + [
        item for each in graph.all_scenario_sets for item in (each["row"], *each.links.values())
    ]


def everything(graph, results):
    values, duals = outputs(graph)
    return np.concatenate(
        [results.objective, *map(results.value, values), *map(results.dual, duals)], axis=None
    )


def with_inputs(seed):
    """Parameters in costs, in a link, in bounds of rows and of variables, and a fixed variable."""
    graph = nested_graph(seed)
    a, b, c = graph.all_nodes[:3]
    a.room, b.gain, c.held = (
        pyo.Param(mutable=True, initialize=0.2),
        pyo.Param(mutable=True, initialize=0.7),
        pyo.Var(),
    )
    c.held.fix(0.3)
    c.x[2].setub(a.room**2)
    c.x[0].setlb(-a.room)
    a.extra = pyo.Var()
    graph.link([a.extra == c.held, b.gain * b.x[0] + a.extra * a.x[1] <= a.room / 2])
    inputs = [node.target for node in graph.all_nodes] + [a.room, b.gain, c.held]
    if seed % 3 == 0:
        a.scaling_factor = pyo.Suffix()
        a.scaling_factor.update([(a.x, 3), (a.row, 0.5), (a.cost, 2)])
    return graph, inputs


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([SchurSolver, IpoptSolver]))
def test_forward_mode_matches_differences_and_reverse_mode_matches_forward(seed, solver):
    (graph, inputs), rng = with_inputs(seed), np.random.default_rng(seed)
    changes = [(item, rng.normal()) for item in inputs]
    data = [(each, rng.normal(size=3), rng.normal(size=3)) for each in graph.all_scenario_sets]
    starts = [item.value for item in inputs]

    def solved(step):
        for (item, direction), start in zip(changes, starts, strict=True):
            item.value = start + step * direction
        for scenarios, target, direction in data:
            scenarios.set_data(target=target + step * direction)
        return graph.solve(solver(tol=1e-11))

    solution = solved(0)
    # The later solves overwrite the NLP that the solution was found on.
    before, after = (everything(graph, solved(step)) for step in (-STEP, STEP))
    changes += [(scenarios["target"], direction) for scenarios, _, direction in data]
    rates = everything(graph, derivative := solution.derivative(*changes))
    assert rates == pytest.approx((after - before) / (2 * STEP), rel=2e-3, abs=2e-3)

    values, duals = (
        [(item, rng.normal(size=np.shape(read(item)))) for item in items]
        for read, items in zip((derivative.value, derivative.dual), outputs(graph), strict=True)
    )
    gradients = solution.gradient([item for item, _ in changes], values=values, duals=duals, objective=0.5)
    weights = np.concatenate([0.5, *(weight for _, weight in values + duals)], axis=None)
    total = sum(
        np.vdot(gradient, direction) for gradient, (_, direction) in zip(gradients, changes, strict=True)
    )
    assert total == pytest.approx(weights @ rates, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("solver", [SchurSolver(), SchurSolver("clustering"), HighsSolver(), BendersSolver()])
def test_a_linear_program(solver):
    graph = farmer("template").graph
    master, years = graph["master"], graph["year"]
    master.area = pyo.Param(mutable=True, initialize=500)
    master.land.set_value(sum(master.acres.values()) <= master.area)
    solution = graph.solve(solver)
    derivative = solution.derivative(master.area)
    assert derivative.objective == solution.gradient(master.area) == pytest.approx(-275)
    assert derivative.value(master.acres) == pytest.approx([1, 0, 0], abs=1e-5)
    # In the best year the beets just fill the quota of 6000 tons.
    gradient = solution.gradient(years["yields"], values=[(master.acres, [0, 0, 1])])
    assert gradient == pytest.approx(np.array([[0, 0, 0], [0, 0, 0], [0, 0, -6000 / 24**2]]), abs=1e-4)


def test_a_bound_that_only_scenarios_have_and_a_parameter_that_they_share():
    graph, m = ModelGraph(), pyo.ConcreteModel()
    hub = graph.add_node("hub")
    hub.x, hub.pull = pyo.Var(), pyo.Param(mutable=True, initialize=2)
    m.most = pyo.Param(mutable=True, initialize=0)
    m.x, m.y = pyo.Var(bounds=(None, 2 * m.most)), pyo.Var()
    m.cost = pyo.Objective(expr=(m.x - 9) ** 2 + (m.y - hub.pull * m.x) ** 2)
    scenarios = graph.add_scenarios("s", m, {"most": [3, 1, 2]}, {"x": hub.x})
    solution = graph.solve()
    by_most, by_pull = solution.gradient([scenarios["most"], hub.pull], values=[(scenarios["y"], 1)])
    assert (*by_most, by_pull) == pytest.approx((0, 12, 0, 6), abs=1e-5)
    assert solution.gradient(scenarios["most"]) == pytest.approx([0, 2 * 3 * 2 * (2 - 9), 0], abs=1e-5)


def test_what_has_no_derivative():
    graph, inputs = with_inputs(1)
    node, solution = graph.all_nodes[2], graph.solve(SchwarzSolver())
    assert solution.gradient(inputs[0]) == pytest.approx(graph.solve().gradient(inputs[0]), abs=1e-5)
    node.constant = pyo.Param(initialize=1)
    for action, cause in [
        (lambda: solution.derivative(node.constant), "not a mutable Param"),
        (lambda: solution.derivative(node.x), "was not fixed"),
        (lambda: solution.derivative((node.target, [1, 2])), "needs ()"),
        (lambda: solution.derivative(node.target).value(node.cost), "not an active variable"),
        (lambda: solution.gradient(node.target, values=[node.x]), "pairs"),
        (
            lambda: graph.solve(SchurSolver(max_iter=0), warm_start=False, check=False).gradient(node.target),
            "Only an optimum",
        ),
        (lambda: node.x[0].setlb(-2 * inputs[-3]) or solution.gradient(inputs[-3]), "edited since the solve"),
    ]:
        with pytest.raises(ModelError, match=cause):
            action()
