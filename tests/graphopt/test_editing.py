"""Edit and solve again. The reference is always a fresh copy, solved by IPOPT."""

import copy
import pickle

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_problems import SOLVERS, farmer
from random_graphs import nested_graph

from graphopt import InfeasibleError, ModelError, ModelGraph
from graphopt.compile.reading import nodes, template
from graphopt.solvers import HighsSolver, IpoptSolver


def fresh(graph):
    return graph.copy().solve(IpoptSolver(tol=1e-10), check=False)


@pytest.fixture
def chain():
    """Alike nodes, joined by links of several kinds."""

    def stage(node, k):
        node.price, node.most = (pyo.Param(mutable=True, initialize=value) for value in (1.0, 3.0))
        node.gap = pyo.Param(mutable=True, initialize=0.0)
        node.x, node.y = pyo.Var(bounds=(None, node.most)), pyo.Var(initialize=1)
        node.count = pyo.Var(initialize=2.5)
        node.count.fix()
        node.miss = pyo.Expression(expr=node.x - k)
        node.inner = pyo.Block()
        node.inner.row = pyo.Constraint(expr=node.y >= 2 * node.price - 1)
        node.rows = pyo.ConstraintList()
        node.cost = pyo.Objective(expr=node.miss**2 + node.price * (node.y - node.count) ** 2 + node.y**2)

    graph = ModelGraph()
    t = graph.add_nodes("t", range(8), rule=stage)
    graph.link(t[k].x - t[k + 1].y == t[k].gap for k in range(4))
    graph.link(t[5].price * t[5].x == t[6].x, name="scaled")
    graph.link(t[6].y == t[7].x, name="equal")
    graph.link(t[0].y >= 2, name="spare").deactivate()
    return graph


DATA_EDITS = {
    "a coefficient": lambda g, n: n.price.set_value(1.4),
    "a coefficient of equal variables": lambda g, n: g["t[5]"].price.set_value(1.2),
    "an offset of equal variables": lambda g, n: n.gap.set_value(0.3),
    "a parameter in a bound": lambda g, n: g["t[4]"].most.set_value(2.8),
    "a bound": lambda g, n: g["t[4]"].x.setub(2.8),
    "a new bound": lambda g, n: n.y.setlb(1.7),
    "a domain": lambda g, n: setattr(n.x, "domain", pyo.UnitInterval),
    "a fixed value": lambda g, n: n.count.fix(2.7),
}
FIXINGS = {
    "fixing": lambda g, n: n.x.fix(1),
    "fixing one of two equal variables": lambda g, n: g["t[7]"].x.fix(1.5),
    "unfixing": lambda g, n: n.count.unfix(),
    "equal bounds": lambda g, n: setattr(n.x, "bounds", (1, 1)),
}
OTHER_EDITS = {
    "a named expression": lambda g, n: n.miss.set_value(n.x + 1),
    "a constraint": lambda g, n: n.inner.row.set_value(n.y >= 2),
    "an objective": lambda g, n: n.cost.set_value(n.cost.expr + n.x),
    "the sense": lambda g, n: [setattr(node.cost, "sense", pyo.maximize) for node in g.all_nodes],
    "a new member": lambda g, n: n.rows.add(n.x <= 0.5),
    "a new constraint": lambda g, n: n.inner.add_component("more", pyo.Constraint(expr=n.x <= 0.5)),
    "an inactive objective": lambda g, n: n.cost.deactivate(),
    "an inactive node": lambda g, n: n.deactivate(),
    "a removed node": lambda g, n: g.remove(n),
    "a new link": lambda g, n: g.link(n.x + g["t[7]"].y <= 2),
    "a restated link": lambda g, n: g["equal"].set_value(g["t[6]"].y == g["t[7]"].x + 1),
    "an activated link": lambda g, n: g["spare"].activate(),
    "a swapped link": lambda g, n: (g["spare"].activate(), g["equal"].deactivate()),
    "a removed link": lambda g, n: g.remove(g.links[1]),
    "the graph's objective": lambda g, n: g.set_objective((n.x - 1) ** 2),
}


@pytest.mark.parametrize("name", [*DATA_EDITS, *FIXINGS, *OTHER_EDITS])
def test_no_edit_is_missed_and_an_earlier_solution_stays(chain, name, monkeypatch):
    node, first = chain["t[2]"], chain.solve()
    read = [node.x, node.y, node.price * node.y, node.most]
    before, twin = first.value(read).tolist(), chain.copy()
    dual = twin.solve().dual(twin.links[1])
    link = chain.links[1]
    (DATA_EDITS | FIXINGS | OTHER_EDITS)[name](chain, node)
    expected = fresh(chain)
    if name not in OTHER_EDITS:
        monkeypatch.setattr(nodes, "trace_units", None)
    second = chain.solve(check=False)
    assert second.status == expected.status and abs(second.objective - first.objective) > 1e-3
    assert second.status != "optimal" or second.objective == pytest.approx(expected.objective, abs=1e-6)
    assert second.compilation == ("none" if name in DATA_EDITS else "layout" if name in FIXINGS else "full")
    assert first.value(read).tolist() == before
    assert first.dual(link) == pytest.approx(dual, abs=1e-6)


@settings(max_examples=7)
@given(st.integers(0, 10**6), st.sampled_from(SOLVERS))
def test_a_run_of_random_edits(seed, solver):
    graph, rng = nested_graph(seed), np.random.default_rng(seed)
    for _ in range(6):
        node = graph.all_nodes[rng.integers(len(graph.all_nodes))]
        x, link = node.x[int(rng.integers(3))], graph.all_links[rng.integers(graph.num_links)]
        kind = rng.integers(5)
        if kind == 0:
            node.target = rng.normal()
        elif kind == 1:
            x.unfix() if x.fixed else x.fix(0)
        elif kind == 2:
            x.setlb(-rng.random())
        elif kind == 3:
            link.deactivate() if link.active else link.activate()
        for scenarios in graph.all_scenario_sets:
            scenarios.set_data(target=rng.normal(size=3))
        assert graph.solve(solver()).objective == pytest.approx(fresh(graph).objective, abs=1e-5)


def test_new_scenario_data_and_a_parameter_outside_the_template_compile_nothing(monkeypatch):
    graph, m = ModelGraph(), pyo.ConcreteModel()
    hub = graph.add_node("hub")
    hub.shift, hub.x = pyo.Param(mutable=True, initialize=0), pyo.Var()
    hub.twice = pyo.Expression(expr=2 * hub.shift)
    m.target, m.x = pyo.Param(mutable=True), pyo.Var()
    m.cost = pyo.Objective(expr=(m.x - m.target - hub.twice) ** 2)
    scenarios = graph.add_scenarios("s", m, {"target": [1, 1, 1]}, {"x": hub.x})
    graph.solve()
    with monkeypatch.context() as patch:
        patch.setattr(template, "trace", None)
        scenarios.set_data(target=[0, 4, 99])
        scenarios.set_weights([1, 3, 0])
        hub.shift = 5
        solution = graph.solve()
    assert (solution.value(hub.x), solution.compilation) == (pytest.approx(13), "none")
    hub.twice.set_value(hub.shift)
    assert graph.solve().value(hub.x) == pytest.approx(8)


def test_a_variable_that_passed_for_a_constant_cannot_be_freed_unnoticed(chain):
    node = chain["t[2]"]
    for relation, cause in [
        (node.y >= pyo.floor(node.count), "applies floor to a variable"),
        (pyo.inequality(node.count, node.y, 9), "not valid"),
    ]:
        node.inner.row.set_value(relation)
        for value in 2, 3:
            node.count.fix(value)
            assert chain.solve().value(node.y) == pytest.approx(value)
        node.count.unfix()
        with pytest.raises(ModelError, match=cause):
            chain.solve()


def test_a_failed_solve_leaves_the_next_one_right(chain):
    objective, node = chain.solve().objective, chain["t[2]"]
    node.price = 9
    with pytest.raises(InfeasibleError):
        chain.solve()
    node.price = float("nan")
    with pytest.raises(ModelError, match="NaN"):
        chain.solve()
    node.price = 1
    assert chain.solve().objective == pytest.approx(objective)


@pytest.fixture
def market():
    def unit(node, price):
        node.output = pyo.Var(bounds=(0, 4))
        node.cost = pyo.Objective(expr=price * node.output + 1)

    graph = ModelGraph()
    units = graph.add_nodes("unit", [1, 2, 3], rule=unit)
    graph.link(sum(units[:].output) == 5, name="demand")
    return graph, units


@pytest.mark.parametrize("solver", [None, HighsSolver(), "appsi_highs"])
@pytest.mark.parametrize(
    "regroup", [lambda g: g, lambda g: g.aggregate(), lambda g: g.partition(2).aggregate(1)]
)
def test_an_inactive_node_never_supplies_for_free(market, regroup, solver):
    graph, units = regroup(market[0]), market[1]
    units[1].deactivate()
    with pytest.raises(ModelError, match=r"demand.* joins the inactive node .*unit\[1\] to others"):
        graph.solve(solver)
    units[1].output.fix(0)
    assert graph.solve(solver).objective == pytest.approx(2 * 4 + 3 + 2)
    units[1].activate()
    assert graph.solve(solver).objective == pytest.approx(2 * 4 + 3 + 3)


def test_removal(market):
    graph, units = market
    with pytest.raises(ModelError, match=r"demand.* joins a node that is to go to several that stay"):
        graph.remove(units[1])
    graph["demand"].set_value(units[2].output + units[3].output == 5)
    order = graph.link(units[1].output >= units[2].output)
    first = graph.solve()
    assert graph.remove("unit[1]") == [order]
    assert (graph.solve().objective, graph.num_nodes, graph.num_links) == (pytest.approx(13), 2, 1)
    assert first.dual(order) == pytest.approx(-1, abs=1e-4) and len(first.duals_table()) == 2
    with pytest.raises(ModelError, match="not a variable on a node"):
        graph.link(units[1].output == 0)
    graph.set_objective(units[2].output)
    with pytest.raises(ModelError, match=r"objective is tied to the node unit\[2\]"):
        graph.remove(units)
    graph.set_objective(None)
    graph.remove(units)
    assert (graph.num_nodes, graph.num_links, "unit" in graph, "demand" in graph) == (0, 0, False, False)


def test_what_is_removed_can_go_into_another_graph():
    graph, other = farmer().graph, ModelGraph()
    year, inner = graph["year0"], graph.add_subgraph("inner", farmer("template").graph)
    graph.link(inner["master"].acres[0] <= graph["master"].acres[0])
    with pytest.raises(ModelError, match=r"scenarios year are tied to the node inner\.master"):
        graph.remove("inner.master")
    inner.deactivate()
    assert graph.solve().objective == pytest.approx(-108390)
    inner.activate()
    assert len(graph.remove(inner, year)) == 4
    assert inner.solve().objective == pytest.approx(-108390)
    other.add_subgraph("inner", inner)
    graph.link_equal(graph.add_node("year0", year).acres, graph["master"].acres)
    assert other.solve().objective == pytest.approx(graph.solve().objective)


def replace_member(graph, relation):
    del graph["limits"][0]
    graph["limits"][0] = relation


@pytest.mark.parametrize(
    "edit",
    [
        lambda graph, relation: graph["limits"].add(1, relation),
        replace_member,
        lambda graph, relation: (graph.remove(graph["limits"][0]), graph["limits"].add(0, relation)),
        lambda graph, relation: graph.flatten().links.add(relation),
        lambda graph, _: graph.flatten().links.__delitem__(0),
    ],
)
def test_links_edited_behind_the_graphs_back_are_noticed(market, edit):
    graph, units = market
    graph.link([(None, units[1].output, 3), pyo.Constraint.Skip], name="limits")
    graph.link((0.5, units[3].output, 1))
    assert graph.solve().objective == pytest.approx(3 + 3 + 3 + 1.5)
    edit(graph, units[2].output <= 1)
    with pytest.raises(ModelError, match="has gained or lost members"):
        graph.solve()


def test_a_graph_and_its_solution_can_be_pickled():
    original = next(graph for graph in map(nested_graph, range(9)) if graph.scenarios).partition(2)
    expected = original.solve()
    graph, solution = pickle.loads(pickle.dumps((original, expected)))
    assert solution.dual(graph.all_links).tolist() == expected.dual(original.all_links).tolist()
    assert pickle.loads(pickle.dumps(solution)).values_table().equals(expected.values_table())
    model = original.flatten(copy=True)
    model, split = pickle.loads(pickle.dumps((model, ModelGraph.from_model(model))))
    x = graph.all_nodes[1].x[0]
    graph.link(x == 0)
    model.limit = pyo.Constraint(expr=model.source.find_component(x) == 0)
    assert split.solve().objective == pytest.approx(graph.solve().objective) != expected.objective


@pytest.mark.parametrize("style", ["nodes", "template", "function"])
@pytest.mark.parametrize(
    "duplicate", [ModelGraph.copy, copy.deepcopy, lambda graph: graph.aggregate().copy()]
)
def test_a_copy_is_independent(style, duplicate):
    graph = farmer(style).graph
    twin, acres = duplicate(graph), graph["master"].acres
    twin.twin_of(acres)[2].fix(100)
    assert twin.solve().objective > -100000 and acres[2].value is None
    assert graph.solve().objective == pytest.approx(-108390)
    with pytest.raises(ModelError, match="not part of the graph that was copied"):
        twin.twin_of(twin.twin_of(acres))
