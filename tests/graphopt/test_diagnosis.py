import json
import pickle

import broken_models
import numpy as np
import pyomo.environ as pyo
import pytest
from broken_models import pinned, reactors
from checks import run_python
from pyomo.contrib.incidence_analysis import IncidenceGraphInterface

from graphopt import ModelError, ModelGraph, SolveError
from graphopt.graph.diagnosis import findings
from graphopt.solvers import BendersSolver, HighsSolver, IpoptSolver, SchurSolver, SchwarzSolver

#: The most flow that a unit of volume converts well enough.
CAPACITY = np.exp(0.9) / 4


def failure(graph, solver=None):
    with pytest.raises(SolveError) as caught:
        graph.solve(solver)
    return str(caught.value), caught.value.solution


def cells(table, *columns):
    return table[list(columns)].to_numpy().tolist()


def farm(domain=pyo.NonNegativeReals, units=(1, 1, 1, 1)):
    """The quotas need 600 acres, and there are 500."""
    graph, (a, b, land, quota) = ModelGraph(), units
    node = graph.add_node("farm")
    node.wheat, node.corn = pyo.Var(domain=domain), pyo.Var(bounds=(300 * b, 1e20))
    node.land = pyo.Constraint(expr=land * (node.wheat / a + node.corn / b) <= land * 500)
    node.quota = pyo.Constraint(expr=quota * node.wheat / a >= quota * 300)
    node.cost = pyo.Objective(expr=node.wheat / a + 2 * node.corn / b)
    return graph, node


@pytest.mark.parametrize(
    ("solver", "units"),
    [(SchurSolver, (1, 1)), (IpoptSolver, (1, 1)), (SchurSolver, (1e6, 1e-5)), (SchurSolver, (1e-5, 3e6))],
)
def test_all_the_infeasible_scenarios_and_their_cure(solver, units):
    flows = np.linspace(1, 6, 20)
    flows[[7, 13]] = 30, 7
    graph, cases = reactors(flows, *units)
    message, solution = failure(graph, solver())
    assert "leave out the scenarios case[7] and case[13]." in message
    assert solution.infeasible_scenarios(cases).tolist() == [7, 13]
    assert set(solution.violations_table().scenario) >= {7, 13}
    table = solution.relaxations_table()
    assert cells(table, "scenario", "name", "side") == [[n, "temperature", "upper"] for n in (7, 13)]
    assert table.value.tolist() == pytest.approx(320 + np.log(4 * flows[[7, 13]] / 10) / 0.03)
    (volume,) = solution.relaxations_table(graph["design"].volume).value
    assert volume == pytest.approx(30 / CAPACITY * units[0], rel=1e-5)
    purities = solution.relaxations_table(cases["purity"]).value / units[1]
    assert purities.tolist() == pytest.approx(1 / (1 + flows[[7, 13]] / (40 * CAPACITY)), rel=1e-5)


def test_one_shared_limit_is_preferred_to_one_in_each_scenario():
    flows = np.random.default_rng(0).uniform(1, 12, 400)
    graph, cases = reactors(flows)
    message, solution = failure(graph)
    hopeless = np.flatnonzero(flows > 10 * CAPACITY)
    assert f"and {len(hopeless) - 10} more." in message
    assert solution.infeasible_scenarios(cases).tolist() == hopeless.tolist()
    assert cells(solution.relaxations_table(), "name", "value") == [
        ["volume", pytest.approx(flows.max() / CAPACITY, rel=1e-5)]
    ]


@pytest.mark.parametrize("solver", [SchurSolver, HighsSolver, BendersSolver])
@pytest.mark.parametrize("units", [(1, 1, 1, 1), (1e4, 1e-3, 1e-6, 1e5), (1e-6, 7, 1e7, 1e-4)])
def test_the_least_relative_change_in_any_units(solver, units):
    graph, node = farm(units=units)
    message, solution = failure(graph, solver())
    assert "the upper limit of the constraint farm.land of node farm moved from" in message
    ((name, value, relative),) = cells(solution.relaxations_table(), "name", "value", "relative")
    assert (name, value / units[2], relative) == ("land", pytest.approx(600), pytest.approx(0.2, rel=1e-5))
    assert solution.relaxations_table(node.corn).value.tolist() == pytest.approx([200 * units[1]])


def test_integers_stay_whole():
    graph, node = farm(pyo.NonNegativeIntegers)
    node.quota.set_value(node.wheat >= 300.5)
    assert cells(failure(graph)[1].relaxations_table(node.land), "value") == [[pytest.approx(601)]]


@pytest.mark.parametrize("seed", range(8))
def test_a_relaxation_mends_a_random_graph_and_has_no_idle_member(seed):
    rng, graph, rows = np.random.default_rng(seed), ModelGraph(), {}
    nodes = list(graph.add_nodes("n", range(3)).values())
    for node in nodes:
        node.x = pyo.Var(bounds=(-1, 1))
    for number in range(8):
        body = sum(rng.normal() * node.x for node in nodes) + nodes[number % 3].x ** 2
        link = graph.link(body <= rng.normal(-1.0))
        rows[link.parent_component().name, link.index()] = link
    table = failure(graph)[1].relaxations_table()
    changes = []
    for row in table.itertuples():
        margin = 1e-5 if row.side == "upper" else -1e-5
        if row.kind == "variable":
            variable = next(node.x for node in nodes if node.name == row.node)
            change = variable.setub if row.side == "upper" else variable.setlb
        else:
            link = rows[row.name, row.index]

            def change(limit, link=link):
                link.set_value(link.body <= limit)

        change(row.value + margin)
        changes.append((change, row.limit, row.value + margin))
    assert graph.solve().status == "optimal"
    for change, limit, needed in changes:
        change(limit)
        assert graph.solve(check=False).status == "infeasible"
        change(needed)


def test_of_two_equal_limits_one_is_named():
    graph = ModelGraph()
    node = graph.add_node("plant")
    node.x = pyo.Var(range(2), bounds=(0, 10))
    node.demand = pyo.Constraint(expr=node.x[0] + node.x[1] == 25)
    assert cells(failure(graph)[1].relaxations_table(), "name", "value") == [["x", pytest.approx(15)]]


def all_fixed(graph, a, b):
    a.x.fix(1), b.x.fix(1)


def scaled(graph, a, b):
    a.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    a.scaling_factor.update([(a.x, 10), (a.cost, 5)])


def shared_expression(graph, a, b):
    a.wave = pyo.Expression(expr=pyo.exp(a.x) * pyo.sin(a.x))
    a.idle = pyo.Constraint(expr=a.wave <= 100)
    a.cost.expr = a.wave**2


def whole_objective(graph, a, b):
    graph.set_objective(-((a.x * b.x) ** 2), sense=pyo.maximize)


def equal_copy(graph, a, b):
    b.copy = pyo.Var()
    graph.link(b.copy == a.x)


@pytest.mark.parametrize("solver", [SchurSolver, SchwarzSolver])
@pytest.mark.parametrize("edit", [all_fixed, scaled, shared_expression, whole_objective, equal_copy])
def test_any_kind_of_graph_gets_advice(solver, edit):
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    for node in a, b:
        node.x = pyo.Var(bounds=(0, 1))
        node.cost = pyo.Objective(expr=node.x**2)
    graph.link(a.x + b.x >= 3)
    edit(graph, a, b)
    solution = graph.solve(solver(max_iter=40), check=False)
    assert cells(solution.relaxations_table(), "side", "limit", "value") == [["lower", 3, pytest.approx(2)]]


def test_scenarios_of_unlike_shapes_with_no_node():
    def build(number):
        model = pyo.ConcreteModel()
        model.x = pyo.Var(range(number % 3 + 1), bounds=(0, 1))
        model.enough = pyo.Constraint(expr=sum(model.x.values()) >= 1.5)
        return model

    graph = ModelGraph()
    scenarios = graph.add_scenarios("s", build, count=7)
    message, solution = failure(graph)
    assert "s[0], s[3] and s[6]." in message
    assert solution.infeasible_scenarios(scenarios).tolist() == [0, 3, 6]
    assert set(solution.violations_table().scenario) == {0, 3, 6} and solution.incidence_table().empty


def test_crossed_bounds_are_not_relaxed_but_named():
    graph, node = farm()
    node.corn.setub(100)
    message, solution = failure(graph)
    assert message == solution.message
    with pytest.raises(SolveError, match=r"corn of node farm has crossed bounds"):
        solution.relaxations_table()


def test_violations_are_those_that_the_check_counts():
    graph, node = farm()
    node.wheat.value, node.corn.value = 250, 400
    node.tiny = pyo.Var(bounds=(0, 1e-7), initialize=1e-8)
    node.trace = pyo.Constraint(expr=node.tiny == 2e-8)
    node.huge = pyo.Var(initialize=1e13)
    node.rounded = pyo.Constraint(expr=node.huge == 1e13 + 0.01)
    solution = graph.solve(SchurSolver(max_iter=0), check=False)
    table = solution.violations_table().set_index("name")
    assert table.side.to_dict() == {"land": "upper", "quota": "lower", "trace": "equal"}
    assert table.relative.is_monotonic_decreasing
    assert table.value["land"] == pytest.approx(solution.value(node.land))
    node.quota.deactivate()
    solved = graph.solve()
    assert solved.violations_table().empty and solved.relaxations_table().empty
    assert solution.violations_table().name.tolist() == table.index.tolist()


def test_scenarios_with_nothing_left_to_choose():
    graph, cases = pinned(4)
    graph["top"].x.fix(1)
    message, solution = failure(graph)
    assert solution.infeasible_scenarios(cases).tolist() == [0, 2, 3]
    assert "outnumber their free variables: the constraint first of node case[0]" in message


def test_nodes_that_are_infeasible_by_themselves_blame_no_scenario():
    graph, cases = reactors([1, 2])
    graph["design"].least = pyo.Constraint(expr=graph["design"].volume >= 11)
    message, solution = failure(graph)
    assert "design.least of node design moved from 11 to 10." in message and "leave out" not in message
    with pytest.raises(SolveError, match="infeasible without any scenario"):
        solution.infeasible_scenarios(cases)


@pytest.mark.parametrize("count", [1, 2, 50])
def test_the_parts_of_alike_scenarios(count):
    table = pinned(count)[0].solve(SchurSolver(max_iter=0), check=False).incidence_table()
    over = ["first", "k", "second", "y"] if count > 1 else []
    for number in range(count):
        own = table[table.scenario == number]
        assert sorted(own.name[own.part == "over"]) == over
        assert sorted(own.name[own.part == "under"]) == ["loose", "u", "v"]
    assert cells(table[table.node == "top"], "name", "part") == [["x", "over"]] * (count > 1)
    assert set(table.name[table.fixed]) <= {"k"}


@pytest.mark.parametrize("seed", range(10))
def test_the_parts_are_those_that_pyomo_finds_in_the_whole_model(seed):
    rng, model = np.random.default_rng(seed), pyo.ConcreteModel()
    model.x = pyo.Var(range(14), initialize=1)
    for place in rng.choice(14, 2).tolist():
        model.x[place].fix()
    reads = [rng.choice(14, rng.integers(1, 4), replace=False).tolist() for _ in range(11)]
    model.c = pyo.Constraint(range(11), rule=lambda m, i: sum(m.x[j] ** 2 for j in reads[i]) == 1)
    model.idle = pyo.Constraint(expr=sum(model.x.values()) <= 100)
    table = ModelGraph.from_model(model).solve(SchurSolver(max_iter=0), check=False).incidence_table()
    columns, rows = IncidenceGraphInterface(model, include_inequality=False).dulmage_mendelsohn()
    expected = {
        "over": [*rows.unmatched, *rows.overconstrained, *columns.overconstrained],
        "under": [*columns.unmatched, *columns.underconstrained, *rows.underconstrained],
    }
    for part, items in expected.items():
        found = cells(table[(table.part == part) & ~table.fixed], "name", "index")
        assert sorted(found) == sorted([item.parent_component().name, item.index()] for item in items)


def test_it_costs_nothing_until_it_is_asked_for_and_then_only_once(monkeypatch):
    calls, search = [], findings.least_relaxation
    monkeypatch.setattr(findings, "least_relaxation", lambda *given: calls.append(1) or search(*given))
    solution = farm()[0].solve(check=False)
    assert solution.message and not calls
    failure(farm()[0])[1].relaxations_table()
    assert len(calls) == 1
    with pytest.raises(SolveError, match="No relaxation was found"):
        solution.relaxations_table(max_iter=2)
    with pytest.raises(ModelError, match="not pickled"):
        pickle.loads(pickle.dumps(solution)).violations_table()


def test_every_rank_gets_the_serial_diagnosis():
    run = run_python(broken_models.__file__, ranks=2)
    assert run.returncode == 0, run.stderr
    serial = broken_models.diagnoses()
    assert [each["scenarios"] for each in serial] == [[1, 4], [1]]
    assert json.loads(run.stdout) == [serial] * 2
