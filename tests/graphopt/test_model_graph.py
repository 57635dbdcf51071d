import gc

import networkx as nx
import numpy as np
import pyomo.environ as pyo
import pytest
from checks import kkt_error
from known_problems import PROBLEMS, SOLVERS, farmer, farmer_year, two_stage_qp
from pyomo.gdp import Disjunction

from graphopt import ModelError, ModelGraph
from graphopt.solvers import IpoptSolver


@pytest.fixture
def pair():
    graph = ModelGraph()
    for name, target in ("a", 1), ("b", 5):
        node = graph.add_node(name)
        node.x = pyo.Var(range(2))
        node.cost = pyo.Objective(expr=sum((x - target) ** 2 for x in node.x.values()))
    return graph, *graph.nodes.values()


def test_nodes_are_plain_blocks_and_adopted_models_stay_themselves():
    graph, model = ModelGraph(), farmer_year()
    assert set(vars(graph.add_node("fresh"))) == set(vars(pyo.Block(concrete=True)))
    assert graph.add_node("name", model) is model is graph.nodes["name"]
    with pytest.raises(ModelError, match="already in use"):
        graph.add_node("again", model)
    with pytest.raises(ModelError, match="already has a node named fresh"):
        graph.add_node("fresh")
    with pytest.raises(ModelError, match="ConcreteModel"):
        graph.add_node("abstract", pyo.AbstractModel())
    assert list(graph.nodes) == ["fresh", "name"]


def test_link_refuses_what_is_no_relation_and_adds_nothing(pair):
    graph, a, b = pair
    stranger = farmer_year()
    for bad, cause in [
        (a.x == b.x, "link_equal"),
        ([a.x[0] == b.x[0], True], "link_equal"),
        (a.x[0] + b.x[0], "needs a relation"),
        ([a.x[0] == b.x[0], a.x[1] == stranger.acres[0]], r"acres\[0\], which is not a variable on a node"),
    ]:
        with pytest.raises(ModelError, match=cause):
            graph.link(bad)
    assert graph.links == []


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])
@pytest.mark.parametrize(
    "relation",
    [
        lambda a, b, e: a - b == e,
        lambda a, b, e: 3 * b - 3 * a == e,
        lambda a, b, e: a - b >= e,
        lambda a, b, e: b - a <= e,
        lambda a, b, e: pyo.inequality(-9, b**2 - a, 4 + e),
    ],
)
def test_a_dual_is_the_slope_of_the_objective(pair, relation, sense, solver):
    graph, a, b = pair
    for node in a, b:
        node.cost.set_value(sense * node.cost.expr)
        node.cost.sense = sense
    a.shift = pyo.Param(mutable=True, initialize=0.0)
    b.x[0].setub(2.5)
    link = graph.link(relation(a.x[0], b.x[0], a.shift))
    dual = graph.solve(solver()).dual(link)
    objectives = []
    for a.shift in 1e-3, -1e-3:
        objectives.append(graph.solve(solver()).objective)
    assert dual == pytest.approx((objectives[0] - objectives[1]) / 2e-3, rel=1e-3)


@pytest.mark.parametrize("flip", [False, True])
def test_equal_variables_are_one_whichever_way_round(pair, flip):
    graph, a, b = pair
    links = graph.link(b.x[i] == a.x[i] if flip else a.x[i] == b.x[i] for i in range(2))
    assert (graph.to_nlp().n_primals(), graph.to_nlp().n_constraints()) == (2, 0)
    assert str(links[0].body) == ("b.x[0] - a.x[0]" if flip else "a.x[0] - b.x[0]")
    solution = graph.solve()
    assert solution.dual(links) == pytest.approx([-4, -4] if flip else [4, 4])


def test_values_of_every_form_and_an_earlier_solution_keeps_them(pair):
    graph, a, b = pair
    a.grid, a.total = pyo.Var(range(2), "xyz", initialize=7), pyo.Expression(expr=a.x[0] + b.x[1])
    first = graph.solve()
    link = graph.link(a.x[0] == b.x[0])
    second = graph.solve()
    assert a.x[0].value == second.value(a.x[0]) == pytest.approx(3)
    assert first.value(a.x) == pytest.approx([1, 1])
    assert first.value([a.total, 2 * b.x[0], b.cost]) == pytest.approx([6, 10, 0])
    np.testing.assert_array_equal(first.value(a.grid), np.full((2, 3), 7))
    assert second.dual(link) == pytest.approx(4)
    with pytest.raises(ModelError, match="not an active constraint or link"):
        first.dual(link)


def test_deactivated_parts_are_left_out(pair):
    graph, a, b = pair
    graph.link(a.x[0] == b.x[0]).deactivate()
    a.inner = pyo.Block()
    a.inner.row = pyo.Constraint(expr=a.x[1] >= 3)
    assert graph.solve().objective == pytest.approx(4)
    a.inner.deactivate()
    assert graph.solve().objective == pytest.approx(0)
    assert list(graph.flatten().component_data_objects(pyo.Constraint, active=True)) == []


def test_objectives(pair):
    graph, a, b = pair
    b.cost.sense = pyo.maximize
    for action in graph.solve, graph.flatten:
        with pytest.raises(ModelError, match="Node b maximises and node a minimises"):
            action()
    graph.set_objective(9 - (a.x[0] - b.x[0]) ** 2 - (a.x[0] - 2) ** 2, pyo.maximize)
    assert (graph.solve().objective, b.x[0].value) == pytest.approx((9, 2))
    assert pyo.value(graph.flatten().objective) == pytest.approx(9)


def test_a_node_may_not_use_another_nodes_free_variable(pair):
    graph, a, b = pair
    a.reach = pyo.Constraint(expr=a.x[0] <= b.x[1])
    b.x[1].fix(0)
    assert graph.solve().objective == pytest.approx(26)
    b.x[1].unfix()
    with pytest.raises(
        ModelError, match=r"constraint a\.reach of node a uses the variable b\.x\[1\].*graph\.link"
    ):
        graph.solve()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda a: setattr(a.x[1], "domain", pyo.Integers), r"a\.x\[1\] of node a is not continuous"),
        (lambda a: a.x[1].set_value(float("nan"), skip_validation=True), r"a\.x\[1\] of node a is NaN"),
        (lambda a: a.x[1].setub(float("nan")), r"bound of variable a\.x\[1\]"),
        (lambda a: a.x[1].fix(), "fixed, but has no value"),
        (
            lambda a: a.add_component("row", pyo.Constraint(expr=a.x[0] <= float("nan"))),
            r"bound of constraint a\.row",
        ),
        (lambda a: a.add_component("sos", pyo.SOSConstraint(var=a.x, sos=1)), r"a\.sos is a SOSConstraint"),
        (lambda a: a.add_component("either", Disjunction(expr=[[a.x[0] <= 0], [a.x[0] >= 2]])), "Disjunct"),
    ],
)
def test_bad_models_are_refused(pair, spoil, cause):
    graph, a, _ = pair
    spoil(a)
    with pytest.raises(ModelError, match=cause):
        graph.solve()


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("build", PROBLEMS)
def test_the_flat_model_has_the_graphs_optimum(build, copy):
    """The flat model holds the solved point, and has no better one."""
    known = build()
    known.graph.solve()
    flat = known.graph.flatten(copy=copy)
    (objective,) = flat.component_data_objects(pyo.Objective, active=True)
    assert pyo.value(objective) == pytest.approx(known.objective, rel=known.tolerance)
    assert all(row.slack() > -1e-5 for row in flat.component_data_objects(pyo.Constraint, active=True))
    if copy:
        alone = ModelGraph()
        alone.add_node("all", flat)
        assert alone.solve(IpoptSolver()).objective == pytest.approx(known.objective, rel=known.tolerance)


@pytest.mark.parametrize("style", ["nodes", "template"])
def test_another_pyomo_solver_solves_the_view_and_loads_the_nodes(style):
    graph = farmer(style).graph
    flat, master = graph.flatten(), graph.nodes["master"]
    assert flat.master.acres[0] is master.acres[0]
    pyo.SolverFactory("appsi_highs").solve(flat)
    assert [master.acres[i].value for i in range(3)] == pytest.approx([170, 80, 250])
    assert graph.solve().objective == pytest.approx(-108390)


def test_a_copy_is_independent_and_a_view_outlives_its_graph(tmp_path):
    graph = two_stage_qp().graph
    graph.flatten(copy=True).master.d.fix(100)
    assert graph.solve().objective == pytest.approx(44.75)
    flat = farmer().graph.flatten()
    gc.collect()
    flat.write(str(tmp_path / "farmer.nl"))
    assert (tmp_path / "farmer.nl").read_text().splitlines()[1].split()[:2] == ["30", "19"]


@pytest.mark.parametrize("solver", SOLVERS)
def test_duals_of_merged_links_make_a_kkt_point(solver):
    graph = farmer().graph
    graph.nodes["year1"].acres[2].setub(200)
    solution = graph.solve(solver())
    assert kkt_error(graph.flatten(), solution.dual) < 1e-3


def test_topology():
    graph = farmer().graph
    graph.add_scenarios("more", farmer_year(), links={"acres": graph.nodes["master"].acres}, count=5)
    topology = graph.to_networkx()
    assert nx.shortest_path(topology, "year0", "more")[::2] == ["year0", "master"]
    assert (graph.num_nodes, topology.degree["master"]) == (9, 10)
