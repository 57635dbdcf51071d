"""Flattening, partitioning, aggregating, copying and splitting keep the optimum and the duals."""

import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_problems import YIELDS, farmer_year
from pyomo.dae import ContinuousSet, DerivativeVar, Integral
from random_graphs import nested_graph, shaped_graph

from graphopt import ModelError, ModelGraph
from graphopt.solvers import BendersSolver, IpoptSolver, SchurSolver, SchwarzSolver

REGROUPINGS = {
    "automatic": lambda graph, rng: graph.partition(int(rng.integers(1, 4))),
    "labels": lambda graph, rng: graph.partition(
        {node: rng.choice([None, "a", 1]) for node in graph.all_nodes}
    ),
    "one node": lambda graph, _: graph.aggregate(),
    "to a depth": lambda graph, rng: graph.aggregate(int(rng.integers(1, 3))),
    "partition, then aggregate": lambda graph, _: graph.partition(2).aggregate(1).aggregate(),
    "induced by all": lambda graph, _: graph.induced(graph),
}


def answers(graph, solution, find=lambda item: item):
    read = [solution.objective, solution.value(find(graph.all_variables))]
    read.append(solution.dual(find(graph.all_constraints + graph.all_links)))
    for scenarios in graph.all_scenario_sets:
        read += solution.value(find(scenarios["x"])), solution.dual(find(scenarios.links["x[1]"]))
    return np.concatenate(read, axis=None)


@pytest.mark.parametrize("name", REGROUPINGS)
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6))
def test_regrouping_and_copying_keep_every_value_and_dual(name, seed):
    graph = nested_graph(seed)
    regrouped = REGROUPINGS[name](graph, np.random.default_rng(seed))
    copied, flat = regrouped.copy(), regrouped.flatten(copy=True)
    assert regrouped.num_variables == graph.num_variables
    assert regrouped.num_constraints + regrouped.num_links == graph.num_constraints + graph.num_links
    found = answers(graph, regrouped.solve(SchurSolver(tol=1e-10)))
    expected = answers(graph, graph.solve(IpoptSolver(tol=1e-10), warm_start=False))
    assert found == pytest.approx(expected, abs=1e-4)
    assert answers(graph, copied.solve(SchurSolver(tol=1e-10)), copied.twin_of) == pytest.approx(
        expected, abs=1e-4
    )
    assert pyo.value(regrouped.flatten().objective) == pytest.approx(expected[0])
    alone = ModelGraph()
    alone.add_node("flat", flat)
    assert alone.solve().objective == pytest.approx(expected[0], abs=1e-6)


@settings(max_examples=20)
@given(
    st.integers(0, 10**6), st.sampled_from([None, 1, 3, lambda variable: variable.index()]), st.integers(1, 3)
)
def test_a_flattened_model_splits_into_the_same_problem(seed, parts, depth):
    graph = nested_graph(seed)
    model = graph.flatten(copy=True)
    split = ModelGraph.from_model(model, parts, depth=depth)
    solution, expected = (each.solve(SchurSolver(tol=1e-10)) for each in (split, graph))
    assert solution.objective == pytest.approx(expected.objective)
    for read, items in ("value", graph.all_variables), ("dual", graph.all_constraints + graph.all_links):
        found = getattr(solution, read)([model.find_component(item) for item in items])
        assert found == pytest.approx(getattr(expected, read)(items), abs=1e-4)
    assert split.aggregate().copy().solve().objective == pytest.approx(expected.objective)


def test_automatic_parts_are_even_with_few_links_between_them():
    graph = shaped_graph("mesh", size=144)
    parts = graph.partition(4)
    assert [34 <= part.num_nodes <= 38 for part in parts.local_subgraphs] == [True] * 4
    assert len(parts.topology().induced_links(parts["part0"])) == parts["part0"].num_links
    cut = {frozenset(graph.topology().nodes_of(link)) for link in parts.local_links}
    assert len(cut) <= 28
    assert graph.partition(4)["part2"].all_nodes == parts["part2"].all_nodes
    assert (parts.aggregate(1).num_nodes, parts.aggregate(1).all_links) == (4, parts.local_links)


def test_every_way_to_state_a_partition():
    graph = shaped_graph("chain", size=4)
    a, b, c, d = graph.all_nodes
    for parts in (
        [0, 0, 1, 1],
        np.array([0, 0, 1, 1]),
        [[a, "n1"], [c, d]],
        {a: 0, "n1": 0, (c, d): 1},
        lambda n: 1 * (n in (c, d)),
    ):
        assert [part.all_nodes for part in graph.partition(parts).local_subgraphs] == [[a, b], [c, d]]


def test_a_regrouped_graph_sees_data_and_refuses_to_miss_a_new_link():
    graph = nested_graph(1)
    parts, node = graph.partition(2), graph.all_nodes[0]
    parts.solve()
    node.x[0].fix(0)
    assert parts.solve().objective == pytest.approx(graph.solve().objective)
    graph.link(node.x[1] == 0)
    for stale in parts, parts["part0"], parts.aggregate():
        with pytest.raises(ModelError, match="Make this one again"):
            stale.solve()


def two_stage_model():
    m = pyo.ConcreteModel()
    m.acres = pyo.Var(range(3), bounds=(0, None))
    m.most = pyo.Param(mutable=True, initialize=500)
    m.land = pyo.Constraint(expr=sum(m.acres.values()) <= m.most)
    m.year = pyo.Block(range(3), rule=lambda _, s: farmer_year(YIELDS[s]))
    for year in m.year.values():
        year.cost.deactivate()
        year.same = pyo.Constraint(range(3), rule=lambda b, i: b.acres[i] == m.acres[i])
    m.recourse = pyo.Expression(expr=sum(year.cost.expr for year in m.year.values()) / 3)
    m.profit = pyo.Objective(
        expr=-(150 * m.acres[0] + 230 * m.acres[1] + 260 * m.acres[2] + m.recourse), sense=pyo.maximize
    )
    m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    return m


@pytest.mark.parametrize("solver", [None, BendersSolver(), SchwarzSolver(2), "appsi_highs"])
def test_a_model_splits_by_its_blocks_and_gets_its_values_and_duals(solver):
    m = two_stage_model()
    components = list(m.component_objects())
    graph = ModelGraph.from_model(m)
    assert (list(graph.nodes), graph.num_links) == (["main", "year[0]", "year[1]", "year[2]"], 9)
    assert graph.solve(solver).objective == pytest.approx(108390) == pyo.value(m.profit)
    assert (m.acres[2].value, m.dual[m.land]) == pytest.approx((250, 275))
    assert pyo.value(sum(node.objective for node in graph.all_nodes)) == pytest.approx(108390)
    assert all(a is b for a, b in zip(m.component_objects(), components, strict=True))


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.most.set_value(400),
        lambda m: m.year[0].same.deactivate() or m.year[0].acres.setub(300),
        lambda m: m.add_component("cut", pyo.Constraint(expr=m.acres[0] + m.year[1].sell[1] <= 100)),
        lambda m: m.recourse.set_value(m.year[0].cost.expr),
        lambda m: m.profit.set_value(m.profit.expr - 99 * m.acres[0]),
    ],
)
def test_an_edit_of_the_model_reaches_its_graph(edit):
    graph = ModelGraph.from_model(m := two_stage_model())
    graph.solve()
    edit(m)
    pyo.SolverFactory("appsi_highs").solve(m)
    assert abs((expected := pyo.value(m.profit)) - 108390) > 100
    for each in graph, graph.partition(2), graph.copy():
        assert each.solve().objective == pytest.approx(expected)
    m.extra = pyo.Var()
    with pytest.raises(ModelError, match="Call from_model again"):
        graph.solve()


def regulator():
    """With x' = u and the cost ∫ x² + u² over one second, the least cost from x = 1 is tanh 1."""
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 1))
    m.x, m.u, m.spent = pyo.Var(m.t), pyo.Var(m.t), pyo.Var(m.t)
    m.dx, m.rate = DerivativeVar(m.x), DerivativeVar(m.spent)
    m.moves = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[t])
    m.costs = pyo.Constraint(m.t, rule=lambda m, t: m.rate[t] == m.x[t] ** 2 + m.u[t] ** 2)
    m.mean = Integral(m.t, wrt=m.t, rule=lambda m, t: m.x[t])
    m.x[0].fix(1), m.spent[0].fix(0)
    m.cost = pyo.Objective(expr=m.spent[1])
    return m


def test_a_differential_equation_must_be_discretised_and_then_splits_in_time():
    graph = ModelGraph()
    graph.add_node("raw", regulator())
    for action in graph.solve, graph.flatten:
        with pytest.raises(ModelError, match=r"raw\.dx has not been discretised"):
            action()
    pyo.TransformationFactory("dae.collocation").apply_to(m := regulator(), nfe=20, ncp=3)
    graph = ModelGraph.from_model(m, 4)
    solution = graph.solve()
    assert solution.objective == pytest.approx(np.tanh(1)) and graph.num_links < 25
    assert solution.value(m.mean) == pytest.approx(np.tanh(1), rel=1e-3)


def test_an_integral_is_refused_only_if_it_misses_points():
    pyo.TransformationFactory("dae.collocation").apply_to(m := regulator(), nfe=20, ncp=3)
    m.effort = Integral(m.t, wrt=m.t, rule=lambda m, t: m.x[t] ** 2)
    m.cost.set_value(m.spent[1] + 0 * m.effort)
    # The best path is cosh(1 − t) / cosh 1.
    exact = (0.5 + np.sinh(2) / 4) / np.cosh(1) ** 2
    assert ModelGraph.from_model(m).solve().value(m.effort) == pytest.approx(exact, rel=1e-3)

    # With a set left over, Pyomo does not sum an earlier integral again.
    m = regulator()
    m.z = ContinuousSet(bounds=(0, 1))
    pyo.TransformationFactory("dae.collocation").apply_to(m, wrt=m.t, nfe=20, ncp=3)
    with pytest.raises(ModelError, match="mean has not been discretised"):
        ModelGraph.from_model(m).solve()


def test_a_fixed_variable_joins_no_nodes():
    m = pyo.ConcreteModel()
    m.rate = pyo.Var(initialize=2)
    m.rate.fix()

    @m.Block(range(3))
    def unit(block, k):
        block.x = pyo.Var()
        block.least = pyo.Constraint(expr=m.rate * block.x >= k)

    m.cost = pyo.Objective(expr=sum(block.x + m.rate for block in m.unit.values()))
    graph = ModelGraph.from_model(m)
    assert (graph.num_links, graph.solve().objective) == (0, pytest.approx(7.5))
    m.rate.fix(1)
    for solver in None, BendersSolver(), SchwarzSolver(2), "appsi_highs":
        assert graph.solve(solver).objective == pytest.approx(6)
    assert graph.induced("unit[2]").copy().solve().objective == pytest.approx(2)
    m.rate.unfix()
    with pytest.raises(ModelError, match="rate was fixed when the model was split"):
        graph.solve()


@pytest.fixture
def coupled():
    m = pyo.ConcreteModel()
    m.part = pyo.Block("abk", rule=lambda block, _: block.add_component("x", pyo.Var()))
    a, b, k = m.part[:].x
    m.cover = pyo.Constraint(expr=a + b >= 4)
    m.cost = pyo.Objective(expr=a**2 + b**2 + (a - b - 5) ** 2 + (k - 1) ** 2 + 1)
    return m, ModelGraph.from_model(m)


def test_a_cost_that_spans_nodes_counts_wherever_they_all_are(coupled):
    _, graph = coupled
    both = ["part[a]", "part[b]"]
    assert graph.induced("part[b]").solve().objective == pytest.approx(0)
    for each in graph.induced(both), graph.partition([both, ["part[k]"]])["part0"], graph.copy():
        assert each.solve().objective == pytest.approx(1 + 49 / 3)
    with pytest.raises(ModelError, match=r"objective is tied to the node part\[b\]"):
        graph.remove("part[b]")
    graph.remove("part[k]")
    assert graph.solve().objective == pytest.approx(1 + 49 / 3)


def test_edits_of_a_nodes_objective_count_and_are_never_overwritten(coupled):
    m, graph = coupled
    m.cost.expr += 1
    assert graph.solve().objective == pytest.approx(2 + 49 / 3)
    graph["part[k]"].objective.expr += 5
    assert graph.solve().objective == pytest.approx(7 + 49 / 3)
    m.cost.expr += 1
    with pytest.raises(ModelError, match="Both the model's objective and a node's"):
        graph.solve()


def test_a_later_constraint_may_read_a_fixed_variable_from_anywhere(coupled):
    (m, graph), other = coupled, pyo.ConcreteModel()
    other.floor = pyo.Var(initialize=3)
    other.floor.fix()
    m.late = pyo.Constraint(expr=m.part["k"].x >= other.floor)
    assert graph.solve().objective == pytest.approx(5 + 49 / 3)
    assert graph.induced("part[k]").solve().objective == pytest.approx(4)
    other.floor.unfix()
    with pytest.raises(ModelError, match="floor, which is on no node"):
        graph.solve()


def test_later_constraints_count_as_those_that_were_there_at_the_split():
    m = pyo.ConcreteModel()
    m.b = pyo.Block(range(4), rule=lambda block, _: block.add_component("x", pyo.Var(bounds=(0, 10))))
    m.chain = pyo.Constraint(range(3), rule=lambda m, at: m.b[at].x - m.b[at + 1].x <= 20)
    m.gain = pyo.Objective(expr=-sum(block.x for block in m.b.values()))

    def views(graph):
        parts = graph.partition([0, 0, 1, 1])
        return [graph, parts, parts["part0"], graph.induced(["b[0]", "b[3]"]), parts.aggregate(1)]

    def described(graph):
        solution = graph.solve()
        rows = solution.duals_table().fillna({"node": ""}).sort_values(["constraint", "node"])
        edges = {names: len(links) for names, links in graph.topology().hyperedges.items()}
        return round(solution.objective, 4), graph.num_links, graph.num_constraints, edges, list(rows["node"])

    early = views(ModelGraph.from_model(m))
    plain = list(map(described, early))
    m.far, m.near = (pyo.Constraint(expr=m.b[0].x + m.b[other].x <= 9 + other) for other in (3, 1))
    m.own = pyo.Constraint(expr=m.b[2].x <= 1)
    expected, late = list(map(described, views(ModelGraph.from_model(m)))), views(early[0])
    assert expected[0][:3] == (-21, 5, 1)
    assert list(map(described, early[:4])) == expected[:4] and described(early[4])[0] == -21
    assert list(map(described, late)) == expected and described(early[0].copy()) == expected[0]
    assert early[0].topology().expand("b[0]").solve().objective == pytest.approx(-20)
    for row in m.far, m.near, m.own:
        m.del_component(row)
    assert list(map(described, early)) == plain and [described(each)[0] for each in late] == [
        objective for objective, *_ in plain
    ]
