"""Faults that users of other tools have reported, where they involve links, scenarios or a graph's size.

Those that fit on one node are in test_hard_inputs.py.
"""

import cProfile
import gc
import math
import tracemalloc
from functools import cache

import numpy as np
import pyomo.environ as pyo
import pytest
from checks import kkt_error
from known_problems import SOLVERS
from random_graphs import SHAPES, shaped_graph

from graphopt import InfeasibleError, ModelGraph
from graphopt.solvers import IpoptSolver

pytestmark = pytest.mark.parametrize("solver", SOLVERS)
each_sense = pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])


def pair():
    graph = ModelGraph()
    for name, target in ("a", 1), ("b", 5):
        node = graph.add_node(name)
        node.x = pyo.Var()
        node.cost = pyo.Objective(expr=(node.x - target) ** 2)
    return graph, *graph.nodes.values()


def objectives_everywhere(sense):
    """Each objective has its own power of two as its best value, so the sum shows any that is lost."""
    graph, template = ModelGraph(), pyo.ConcreteModel()
    a, b, idle = graph.add_node("a"), graph.add_node("b", pyo.ConcreteModel()), graph.add_node("idle")
    a.x, a.inner, b.x, template.x = pyo.Var(range(2)), pyo.Block(), pyo.Var(), pyo.Var()
    a.inner.x, idle.in_a_link, idle.unused = pyo.Var(), pyo.Var(), pyo.Var(initialize=7)
    a.goal = pyo.Objective(range(2), rule=lambda a, i: sense * (2**i + (a.x[i] - i) ** 2), sense=sense)
    for block, best in (a.inner, 4), (b, 8), (template, 16):
        block.goal = pyo.Objective(expr=sense * (best + (block.x - best) ** 2), sense=sense)
    b.constant = pyo.Objective(expr=sense * 64, sense=sense)
    b.dropped = pyo.Objective(expr=128 + b.x**2)
    b.dropped.deactivate()
    graph.link(idle.in_a_link == a.inner.x + b.x)
    graph.add_scenarios("s", template, weights=[1, 2])
    return graph, sense * 127


@each_sense
def test_every_active_objective_counts_with_its_sign(sense, solver):
    graph, optimum = objectives_everywhere(sense)
    solution = graph.solve(solver())
    assert solution.objective == pytest.approx(optimum)
    assert solution.value(graph.nodes["idle"].in_a_link) == pytest.approx(12)
    assert solution.value(graph.scenarios["s"]["x"]) == pytest.approx([16, 16])


def test_node_objectives_count_again_once_the_graphs_own_is_removed(solver):
    graph, a, b = pair()
    graph.link(a.x == b.x)
    graph.set_objective(3 - (a.x + b.x) ** 2, pyo.maximize)
    assert graph.solve(solver()).objective == pytest.approx(3)
    graph.set_objective(None)
    assert graph.solve(solver()).objective == pytest.approx(8)


@each_sense
def test_flattening_loses_no_variable_or_objective(sense, solver):
    graph, optimum = objectives_everywhere(sense)
    view, flat, alone = graph.flatten(), graph.flatten(copy=True), ModelGraph()
    for model in view, flat:
        assert len(list(model.component_data_objects(pyo.Var))) == 8
    alone.add_node("all", flat)
    assert alone.solve(solver()).objective == pytest.approx(optimum)
    assert (flat.idle.in_a_link.value, flat.idle.unused.value, flat.s.scenario1.x.value) == pytest.approx(
        (12, 7, 16)
    )
    assert graph.solve(solver()).objective == pytest.approx(optimum)


@pytest.mark.parametrize(
    ("relation", "dual"),
    [(lambda a, b: a == b, 4), (lambda a, b: a - b >= 0, 4), (lambda a, b: a**3 - b**3 == 0, 4 / 27)],
)
def test_a_link_added_after_a_solve_has_a_dual(relation, dual, solver):
    graph, a, b = pair()
    slack = graph.link(a.x + b.x <= 10)
    assert graph.solve(solver()).objective == pytest.approx(0, abs=1e-6)
    late = graph.link(relation(a.x, b.x))
    assert graph.solve(solver()).dual([slack, late]) == pytest.approx([0, dual], abs=1e-5)


@pytest.mark.parametrize(
    "relation",
    [
        lambda copy, master, _: copy == master,
        lambda copy, master, _: master == copy,
        lambda copy, master, _: master - copy == 0,
        lambda copy, master, index: copy == master if index % 2 else master == copy,
    ],
)
def test_the_border_has_one_size_whichever_way_links_are_written(relation, solver, monkeypatch):
    graph, spied, borders = ModelGraph(), solver(), []
    master = graph.add_node("master")
    master.x = pyo.Var(range(3))
    for index in range(5):
        node = graph.add_node(f"n{index}")
        node.x, node.y = pyo.Var(range(3)), pyo.Var()
        node.cost = pyo.Objective(
            expr=(node.y - index) ** 2 + sum((x - node.y) ** 2 for x in node.x.values())
        )
        graph.link(relation(node.x[i], master.x[i], index) for i in range(3))

    def solve(nlp, callback, solve=spied.solve):
        borders.append((nlp.n_border_variables, nlp.n_border_constraints))
        return solve(nlp, callback)

    monkeypatch.setattr(spied, "solve", solve)
    assert graph.solve(spied).value(master.x) == pytest.approx([2, 2, 2])
    assert borders == [(3, 0)]


@pytest.mark.parametrize("hold", [lambda x: x.fix(2), lambda x: (x.setlb(2), x.setub(2))])
@pytest.mark.parametrize("relation", [lambda a, b: b - a == 0, lambda a, b: b - a <= 0])
def test_a_link_to_a_variable_that_cannot_move(hold, relation, solver):
    graph, a, b = pair()
    hold(a.x)
    link = graph.link(relation(a.x, b.x))
    solution = graph.solve(solver())
    assert (solution.objective, a.x.value, b.x.value, solution.dual(link)) == pytest.approx((10, 2, 2, -6))


LINKS = {
    "merging": lambda a, b: a - b,
    "linear": lambda a, b: 2 * a + 3 * (1 - b),
    "nonlinear": lambda a, b: pyo.exp(a / 3) - pyo.exp(b / 3),
}


@pytest.mark.parametrize("copies", [2, 3])
@pytest.mark.parametrize("body", LINKS)
def test_copies_of_a_link_share_its_dual(body, copies, solver):
    """Three copies are more equalities than there are variables."""
    found = []
    for count in 1, copies:
        graph, a, b = pair()
        links = graph.link(LINKS[body](a.x, b.x) == 0 for _ in range(count))
        solution = graph.solve(solver())
        found.append((solution.objective, a.x.value, b.x.value, solution.dual(links).sum()))
    assert found[1] == pytest.approx(found[0], rel=1e-5)


@pytest.mark.parametrize("body", LINKS)
def test_a_contradictory_copy_of_a_link_is_infeasible(body, solver):
    graph, a, b = pair()
    graph.link(LINKS[body](a.x, b.x) == level for level in (0, 1))
    with pytest.raises(InfeasibleError, match="link"):
        graph.solve(solver())


def test_a_constraint_written_twice_in_a_larger_graph(solver):
    """Here the equalities are dependent without outnumbering the variables."""
    found = []
    for copies in 1, 2:
        graph, template = ModelGraph(), pyo.ConcreteModel()
        master = graph.add_node("master")
        master.x, template.x, template.y = pyo.Var(), pyo.Var(), pyo.Var(range(3), bounds=(0, None))
        template.need = pyo.Param(mutable=True, initialize=0)
        template.meet = pyo.Constraint(range(copies), rule=lambda m, _: m.x + sum(m.y.values()) == m.need)
        template.cost = pyo.Objective(expr=template.x**2 + sum(y**2 for y in template.y.values()))
        days = graph.add_scenarios("day", template, {"need": [3, 4, 5]}, {"x": master.x})
        solution = graph.solve(solver())
        found.append([solution.objective, master.x.value, *solution.dual(days["meet"]).sum(axis=1)])
    assert found == [pytest.approx([38 / 3, 1, 4 / 3, 2, 8 / 3], rel=1e-5)] * 2


@pytest.mark.parametrize(("shape", "seed"), [("chain", 5), ("mesh", 7)])
def test_every_row_written_several_times(shape, seed, solver):
    graph = shaped_graph(shape, "repeated_rows", seed=seed)
    solution = graph.solve(solver())
    assert solution.status == "optimal"
    assert kkt_error(graph.flatten(), solution.dual) < 1e-5


@pytest.mark.parametrize(
    ("options", "cost", "relation", "optimum"),
    [
        pytest.param(
            {"initialize": 0}, lambda x, y: x**2 + y**2, lambda x, y: x * y == 5, 10, id="product at zero"
        ),
        pytest.param(
            {},
            lambda x, y: x + y,
            lambda x, y: pyo.log(x) + pyo.log(y) >= 0,
            2,
            id="no start for a logarithm",
        ),
        pytest.param(
            {"bounds": (0, None)},
            lambda x, y: (x - y) ** 2 + y,
            lambda x, y: pyo.exp(-5 / x) == 0.5,
            5 / math.log(2) - 0.25,
            id="no start for a quotient",
        ),
        pytest.param(
            {"initialize": 50},
            lambda x, y: x + y - pyo.log(x) - pyo.log(y),
            lambda x, y: x == y,
            2,
            id="a full step leaves a logarithm's domain",
        ),
        pytest.param(
            {"bounds": (0, None)},
            lambda x, y: x * pyo.log(x) + 40 * x + y,
            lambda x, y: x + y >= 1,
            1,
            id="a logarithm at its bound",
        ),
        pytest.param(
            {"bounds": (0, None)},
            lambda x, y: x * pyo.sqrt(x) + 2 * x + y,
            lambda x, y: x + y >= 1,
            1,
            id="a root at its bound",
        ),
        pytest.param(
            {"initialize": -1},
            lambda x, y: (x + 2) ** 2 + y**2,
            lambda x, y: pyo.Expr_if(x > 0, pyo.log(x), x) == y,
            2,
            id="NaN in the untaken branch",
        ),
        pytest.param(
            {"initialize": 1200},
            lambda x, y: (x - 1201) ** 2 + y,
            lambda x, y: pyo.tanh(x) == y,
            1,
            id="tanh far out",
        ),
    ],
)
def test_awkward_functions_across_nodes(options, cost, relation, optimum, solver):
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.x, b.x = pyo.Var(**options), pyo.Var(**options)
    graph.set_objective(cost(a.x, b.x))
    graph.link(relation(a.x, b.x))
    solution = graph.solve(solver())
    assert (solution.status, solution.objective) == ("optimal", pytest.approx(optimum, rel=1e-6))


def many_nodes(shape, size):
    graph = ModelGraph()
    nodes = [graph.add_node(f"n{index}") for index in range(size)]
    for index, node in enumerate(nodes):
        node.x = pyo.Var(range(3), bounds=(0, 9))
        node.row = pyo.Constraint(expr=node.x[0] * node.x[1] + node.x[2] >= 1)
        node.cost = pyo.Objective(expr=sum((x - 2 - index % 3) ** 2 for x in node.x.values()))
    for i, j in SHAPES[shape](size, None):
        graph.link(nodes[i].x[0] == nodes[j].x[1])
    graph.link(sum(node.x[2] for node in nodes) <= size)
    return graph


def many_scenarios(size):
    graph, template = ModelGraph(), pyo.ConcreteModel()
    master = graph.add_node("master")
    master.x, template.x, template.y = pyo.Var(), pyo.Var(), pyo.Var(bounds=(0, None))
    template.demand = pyo.Param(mutable=True, initialize=0)
    template.cover = pyo.Constraint(expr=template.x + template.y >= template.demand)
    template.cost = pyo.Objective(expr=template.x**2 + template.y**2)
    graph.add_scenarios("day", template, {"demand": np.linspace(1, 2, size)}, {"x": master.x})
    return graph


def effort(action):
    """The Python calls that an action makes, and its peak of traced memory in bytes."""
    gc.collect()
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            action()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return np.array([sum(entry.callcount for entry in profile.getstats()), peak])


def take_one_step(graph, solver):
    assert graph.solve(solver(max_iter=1), check=False).status == "iteration_limit"


@pytest.mark.parametrize("shape", ["star", "chain"])
def test_calls_and_memory_grow_in_proportion_to_the_nodes(shape, solver):
    def run(size):
        graph = many_nodes(shape, size)
        graph.flatten()
        take_one_step(graph, solver)

    run(50)  # Imports and compiles what the measured runs need.
    small, medium, large = (effort(lambda size=size: run(size)) for size in (100, 200, 800))
    first, later = (medium - small) / 100, (large - medium) / 600
    assert (later < [1.1, 1.5] * first).all()
    assert (later < [5_000, 30_000]).all()


def test_a_scenario_costs_few_calls_and_little_memory(solver):
    take_one_step(many_scenarios(500), solver)
    small, large = (
        effort(lambda size=size: take_one_step(many_scenarios(size), solver)) for size in (500, 4500)
    )
    calls, memory = (large - small) / 4000
    assert calls < 2
    assert memory < 3000


KINDS = (
    "node rows",
    "merging links",
    "linear links",
    "inequality links",
    "nonlinear links",
    "scenario rows",
    "scenario links",
)


def shifted_graph(seed, kind=None, step=0.0):
    """A random convex graph with independent rows, in which those of one kind have their bounds shifted.

    Also returns, for each kind, its rows and the direction in which their bounds move with `step`.
    """
    rng, graph, rows = np.random.default_rng(seed), ModelGraph(), {name: [] for name in KINDS}
    sense = pyo.maximize if seed % 2 else pyo.minimize

    def add(name, adder, relation):
        direction = rng.uniform(0.5, 1.5)
        rows[name].append((adder(relation(step * direction * (name == kind))), direction))

    def mix(*variables):
        return sum(rng.uniform(0.5, 1.5) * x for x in variables)

    nodes = [graph.add_node(f"n{index}") for index in range(rng.integers(3, 7))]
    for node in nodes:
        node.x, node.rows = pyo.Var(range(7), bounds=(-3, None)), pyo.ConstraintList()
        x = list(node.x.values())
        node.cost = pyo.Objective(expr=sense * sum((v - rng.uniform(1, 4)) ** 2 for v in x), sense=sense)
        add("node rows", node.rows.add, lambda e, x=x: mix(x[0], x[1], x[5]) == 1 + e)
        add("node rows", node.rows.add, lambda e, x=x: x[6] ** 2 + mix(x[2], x[5]) <= 1 + e)
    for index, node in enumerate(nodes[1:], 1):
        a, b = node.x, nodes[rng.integers(index)].x
        add("merging links", graph.link, lambda e, a=a, b=b: a[0] - b[0] == e if e else a[0] == b[0])
        add("linear links", graph.link, lambda e, a=a, b=b: mix(a[1], b[2]) == 1 + e)
        add("inequality links", graph.link, lambda e, a=a, b=b: -mix(a[3], b[4]) >= e - 1)
        add("nonlinear links", graph.link, lambda e, a=a, b=b: pyo.exp(a[4]) + b[3] ** 2 <= 2 + e)

    m, count = pyo.ConcreteModel(), 4
    m.x, m.y = pyo.Var(), pyo.Var(range(2))
    m.target, m.level, m.offset = (pyo.Param(mutable=True, initialize=0) for _ in range(3))
    # A scenario's link cannot be shifted, so the scenario sees its copy through an offset instead.
    copy = m.x + m.offset
    m.row = pyo.Constraint(expr=pyo.exp(m.y[0]) + mix(m.y[1], copy) <= m.level)
    m.cost = pyo.Objective(expr=sense * sum((v - m.target) ** 2 for v in (copy, *m.y.values())), sense=sense)
    of_rows, of_links = rng.uniform(0.5, 1.5, (2, count))
    data = {
        "target": rng.uniform(2, 4, count),
        "level": 1 + step * of_rows * (kind == "scenario rows"),
        "offset": step * of_links * (kind == "scenario links"),
    }
    scenarios = graph.add_scenarios("s", m, data, {"x": nodes[0].x[0]}, rng.uniform(0.2, 2, count))
    rows["scenario rows"].append((scenarios["row"], of_rows))
    rows["scenario links"].append((scenarios.links["x"], of_links))
    return graph, rows


@cache
def slope_of_the_optimum(seed, kind, step=1e-3):
    """By central differences of IPOPT's optima."""
    above, below = (shifted_graph(seed, kind, e)[0].solve(IpoptSolver()).objective for e in (step, -step))
    return (above - below) / (2 * step)


@pytest.mark.parametrize("seed", range(4))
def test_duals_are_the_slopes_of_the_optimum_on_random_graphs(seed, solver):
    graph, rows = shifted_graph(seed)
    solution = graph.solve(solver())
    for kind in KINDS:
        slope = sum(np.dot(solution.dual(row), direction) for row, direction in rows[kind])
        assert abs(slope) > 0.01, kind
        assert slope == pytest.approx(slope_of_the_optimum(seed, kind), rel=1e-4, abs=1e-4), kind
