import weakref

import numpy as np
import pyomo.environ as pyo
import pytest
from known_problems import SOLVERS

from graphopt import InfeasibleError, ModelError, ModelGraph
from graphopt.models import farmer

DATA = {
    "target": [[1, 2], [3, 9], [-4, 5], [2, 2]],
    "cap": [9, 4, 0, np.inf],
    "most": [8, 8, 8, 1.5],
    "held": [0, 1, 2, 3],
}
WEIGHTS = [1, 0.5, 2, 3]


def scenario(target=(0, 0), cap=1, most=1, held=0, weight=1):
    """Data in an objective, a variable's bound, a linked variable's bound, a range and a fixed variable."""
    m = pyo.ConcreteModel()
    m.target = pyo.Param(range(2), mutable=True, initialize=dict(enumerate(target)))
    m.cap, m.most = pyo.Param(mutable=True, initialize=cap), pyo.Param(mutable=True, initialize=most)
    m.shared, m.held = pyo.Var(bounds=(None, m.most)), pyo.Var()
    m.held.fix(held)
    m.y = pyo.Var(range(2), bounds=(0, m.cap))
    m.band = pyo.Constraint(expr=pyo.inequality(-m.most, m.y[1] - m.shared, m.most / 2))
    m.cost = pyo.Objective(
        expr=weight * (sum((m.y[i] - m.target[i]) ** 2 for i in m.y) + (m.shared - 2 * m.held) ** 2)
    )
    return m


def with_master():
    graph = ModelGraph()
    master = graph.add_node("master")
    master.x = pyo.Var()
    master.cost = pyo.Objective(expr=master.x**2)
    return graph, master


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("template", [scenario, lambda: lambda index: scenario()])
@pytest.mark.parametrize("master_is", ["free", "bounded", "fixed"])
def test_scenarios_equal_the_same_nodes_added_one_by_one(master_is, template, solver):
    (graph, master), (plain, plain_master) = with_master(), with_master()
    for node in master, plain_master:
        {
            "free": node.x.unfix,
            "bounded": lambda n=node: n.x.setub(1.2),
            "fixed": lambda n=node: n.x.fix(0.7),
        }[master_is]()
    s = graph.add_scenarios("s", template(), DATA, {"shared": master.x}, WEIGHTS)
    nodes = [
        plain.add_node(f"s{i}", scenario(*row))
        for i, row in enumerate(zip(*DATA.values(), WEIGHTS, strict=True))
    ]
    links = plain.link(node.shared - plain_master.x == 0 for node in nodes)
    ours, theirs = graph.solve(solver()), plain.solve(solver())
    assert ours.objective == pytest.approx(theirs.objective, rel=1e-6)
    for found, expected in [
        (ours.value(s["y"]), [theirs.value(node.y) for node in nodes]),
        (ours.value(s["held"]), DATA["held"]),
        (ours.dual(s["band"]), [theirs.dual(node.band) for node in nodes]),
        (ours.dual(s.links["shared"]), theirs.dual(links)),
    ]:
        np.testing.assert_allclose(found, expected, atol=2e-4)


def test_the_template_is_taken_as_it_stands_and_data_can_change():
    graph, master = with_master()
    template = scenario(cap=100, most=100)
    s = graph.add_scenarios("s", template, {"target": [[1, 2], [3, 4]]}, {"shared": master.x})
    template.y[0].fix(50)
    first = graph.solve()
    s.set_data({"target": [[5, 6], [7, 8]]})
    np.testing.assert_allclose(graph.solve().value(s["y"]), [[5, 6], [7, 8]], atol=1e-6)
    np.testing.assert_allclose(first.value(s["y"]), [[1, 2], [3, 4]], atol=1e-6)


def test_a_function_may_build_scenarios_of_different_structure():
    def build(index):
        m = pyo.ConcreteModel()
        m.y = pyo.Var(range(1 + index % 2))
        m.gain = pyo.Objective(expr=1 - sum((y - index) ** 2 for y in m.y.values()), sense=pyo.maximize)
        return m

    graph = ModelGraph()
    s = graph.add_scenarios("s", build, count=4)
    solution = graph.solve()
    assert solution.objective == pytest.approx(4)
    assert [row.round(6).tolist() for row in solution.value(s["y"])] == [[0], [1, 1], [2], [3, 3]]


def test_a_fault_names_its_scenario():
    graph, master = with_master()
    template = scenario()
    template.least = pyo.Constraint(expr=template.y[0] ** 2 >= 4)
    graph.add_scenarios("s", template, {"cap": [3, 3, 1, 3], "y": np.ones((4, 2))}, {"shared": master.x})
    with pytest.raises(InfeasibleError, match=r"constraint least of node s\[2\]"):
        graph.solve()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": {"targte": [[1, 2]]}}, "no component 'targte'.*target"),
        ({"data": {"target": [[1, 2, 3]]}}, r"needs \(2,\)"),
        ({"data": {"cap": [1, 2], "most": [1]}}, "needs 2 rows"),
        ({"data": {"cap": [1, np.nan]}}, "NaN for scenario 1"),
        ({"data": {"cap": ["high"]}}, "not an array of numbers"),
        ({"data": {"band": [1]}}, "mutable=True"),
        ({"weights": [1, -1]}, "weights"),
        ({}, "count"),
        ({"count": 2, "links": {"y": scenario().shared}}, "pairs 2 variables with 1"),
        ({"count": 2, "links": {"shared": scenario().shared}}, "not a variable on a node"),
    ],
)
def test_bad_declarations_are_refused(arguments, cause):
    graph, _ = with_master()
    with pytest.raises(ModelError, match=cause):
        graph.add_scenarios("s", scenario(), **arguments)
    assert not graph.scenarios


def test_a_template_may_not_use_a_nodes_variable():
    graph, master = with_master()
    template = scenario()
    template.reach = pyo.Constraint(expr=template.shared == master.x)
    graph.add_scenarios("s", template, count=2)
    with pytest.raises(ModelError, match=r"constraint reach of node s\[0\] uses the variable master\.x"):
        graph.solve()


def test_set_objective_does_not_silently_drop_the_scenarios_objectives():
    graph, master = with_master()
    graph.add_scenarios("s", scenario(), count=2)
    graph.set_objective(master.x**2)
    with pytest.raises(ModelError, match="would discard"):
        graph.solve()


@pytest.mark.parametrize(
    "chosen", [2, -1, [3, 0], slice(1, 3), np.array([True, False, True, False]), "local"]
)
def test_chosen_scenarios_are_rows_of_the_whole(chosen):
    graph = farmer.graph(4)
    solution, harvest = graph.solve(), graph.scenarios["harvest"]
    rows = solution.local_scenarios(harvest) if isinstance(chosen, str) else chosen
    for read, item in (solution.value, harvest["sold"]), (solution.dual, harvest.links["acres"]):
        np.testing.assert_array_equal(read(item, scenarios=chosen), read(item)[rows], strict=True)


@pytest.mark.parametrize("chosen", [4, [0, 9], 1.5, "mine", [[0]]])
def test_a_scenario_that_is_not_there_is_refused(chosen):
    graph = farmer.graph(4)
    with pytest.raises(ModelError, match="has the scenarios 0 to 3"):
        graph.solve().value(graph.scenarios["harvest"]["sold"], chosen)


def test_a_function_s_models_are_freed_as_they_are_read():
    models, alive = [], []

    def build(_):
        alive.append(sum(model() is not None for model in models))
        models.append(weakref.ref(model := scenario()))
        return model

    graph = ModelGraph()
    graph.add_scenarios("s", build, count=30)
    graph.solve()
    assert len(alive) == 30 and max(alive) <= 2
