"""Totals and trees of scenario sets, against the same programs with a plain node for each scenario."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from reservoir import TAIL, as_nodes, as_sets, period, stages, with_dam

from graphopt import InfeasibleError, ModelError, ModelGraph
from graphopt.solvers import BendersSolver, HighsSolver, IpoptSolver, SchurSolver


def close(expected, tolerance=2e-5):
    return pytest.approx(expected, rel=tolerance, abs=tolerance)


@cache
def written_out(curvature=0.05, counts=(2, 5, 9), seed=0):
    plain = as_nodes(counts, curvature, seed=seed)
    return plain, plain.graph.solve(IpoptSolver(tol=1e-10) if curvature else HighsSolver())


def newsvendor(count=40):
    """With the demands 1, 2, ..., each as likely."""
    model = pyo.ConcreteModel()
    model.demand = pyo.Param(mutable=True, initialize=0)
    model.stock, model.short = pyo.Var(), pyo.Var(bounds=(0, None))
    model.cover = pyo.Constraint(expr=model.stock + model.short >= model.demand)
    model.loss = pyo.Expression(expr=3 * model.short)
    model.missed = pyo.Expression(expr=1 / (1 + pyo.exp(model.stock - model.demand)))
    model.cost = pyo.Objective(expr=0.01 * model.short)
    graph, demands = ModelGraph(), np.arange(1.0, count + 1)
    top = graph.add_node("top")
    top.stock = pyo.Var(bounds=(0, 100), initialize=count / 2)
    top.cost = pyo.Objective(expr=top.stock)
    days = graph.add_scenarios(
        "day", model, {"demand": demands}, {"stock": top.stock}, np.full(count, 1 / count)
    )
    return graph, top, days, demands, model


@pytest.mark.parametrize(
    ("solver", "built"),
    [
        (None, False),
        (None, True),
        (SchurSolver("clustering"), False),
        (SchurSolver("lbfgs"), False),
        (IpoptSolver(), False),
        ("graphopt", False),
    ],
)
def test_a_tree_with_a_risk_limit_is_the_written_out_program(solver, built):
    (plain, expected), tree = written_out(), as_sets(built=built)
    solution = tree.graph.solve(solver)
    assert solution.status == "optimal" and solution.objective == close(expected.objective, 1e-6)
    assert (
        solution.dual(tree.risk) == close(expected.dual(plain.risk), 1e-4)
        and solution.dual(tree.risk) < -0.01
    )
    for scenarios, nodes in zip(tree.sets, plain.layers, strict=True):
        for name in "level", "loss", "price", "demand":
            wanted = expected.value([node.component(name) for node in nodes])
            assert solution.value(scenarios[name]) == close(wanted, 1e-3), name
    assert solution.dual(tree.sets[-1].links["before"]) == close(expected.dual(plain.last_ties), 1e-3)


@pytest.mark.parametrize("solver", [SchurSolver(), HighsSolver(), BendersSolver(), "appsi_highs"])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_linear_tree_in_every_solver(solver, seed):
    plain, expected = written_out(0.0, seed=seed)
    tree = as_sets(curvature=0.0, seed=seed)
    solution = tree.graph.solve(solver)
    assert solution.status == "optimal" and solution.objective == close(expected.objective, 1e-6)
    assert solution.dual(tree.risk) == close(expected.dual(plain.risk))


@pytest.mark.parametrize("counts", [(2, 5, 9), (3, 120)])
def test_benders_nests_the_stages_of_a_tree(counts):
    tree = as_sets(counts, curvature=0.0)
    tree.graph.remove(tree.risk)
    assert tree.graph.solve(BendersSolver()).objective == close(
        tree.graph.solve(HighsSolver()).objective, 1e-7
    )


def test_a_deep_tree_takes_few_more_iterations_than_two_stages():
    tree, flat = as_sets((4, 16, 64, 256, 1024), limit=7.0), as_sets((1364,), limit=3.0)
    assert tree.graph.solve().iterations <= 2 * flat.graph.solve().iterations


def test_views_and_copies_of_a_tree_have_its_optimum(tmp_path):
    tree, expected = as_sets(curvature=0.0), written_out(0.0, seed=0)[1].objective
    for copy in True, False:
        flat = tree.graph.flatten(copy=copy)
        pyo.SolverFactory("appsi_highs").solve(flat)
        assert pyo.value(flat.objective) == close(expected)
        assert flat.s2.scenario0.before.value == close(
            flat.s1.component(f"scenario{tree.sets[2].parents[0]}").level.value
        )
    others = tree.graph.copy(), pickle.loads(pickle.dumps(tree.graph)), tree.graph.aggregate()
    for other in *others, tree.graph.partition([0]), tree.graph.partition([0]).copy():
        assert other.solve().objective == close(expected)
    tree.risk.deactivate()
    assert others[0].solve().objective == close(expected) and tree.graph.solve().objective < expected - 0.01
    tree.risk.activate()
    topology = tree.graph.topology()
    assert topology.nodes_of(tree.risk) == [tree.dam, tree.sets[2]]
    assert topology.neighbors(tree.sets[1]) == [tree.dam, tree.sets[0], tree.sets[2]]
    assert {"s1[3].level", "total_of_s2.excess"} <= set(tree.graph.to_nlp().primals_names())
    tree.graph.write(tmp_path / "tree.lp")
    tree.graph.draw_kkt()
    tree.graph.draw()


def test_new_data_reuses_the_layout_and_derivatives_agree_with_differences():
    tree, step = as_sets(), 1e-3
    solution, middle = tree.graph.solve(SchurSolver(tol=1e-10)), tree.sets[1]
    gradient = solution.gradient(middle["price"], values=[(tree.dam.level, 1.0)])
    motion, sides = solution.derivative(middle["price"]), []
    for sign in 1, -1:
        middle.set_data(price=stages((2, 5, 9), 0)[1][0]["price"] + sign * step)
        sides.append(tree.graph.solve(SchurSolver(tol=1e-10)))
        assert sides[-1].compilation == "none" and sides[-1].iterations < solution.iterations
    for item in tree.dam.level, tree.sets[2]["level"], tree.sets[2].total("excess"):
        assert motion.value(item) == close((sides[0].value(item) - sides[1].value(item)) / (2 * step), 1e-3)
    assert gradient.sum() == close(motion.value(tree.dam.level)) and abs(gradient.sum()) > 1e-3
    assert motion.objective == close((sides[0].objective - sides[1].objective) / (2 * step), 1e-3)
    # Later data leaves an earlier solution as it was.
    assert solution.value(middle["price"]) == close(stages((2, 5, 9), 0)[1][0]["price"], 1e-12)


def test_a_parent_that_is_fixed_in_some_scenarios_only():
    first, second = pyo.ConcreteModel(), pyo.ConcreteModel()
    first.top = pyo.Param(mutable=True, initialize=1)
    first.x = pyo.Var(["a", "b"], bounds=(1, first.top))
    second.x, second.y = pyo.Var(["b", "a"]), pyo.Var()
    second.cost = pyo.Objective(
        expr=(second.x["a"] - 3) ** 2 + (second.x["b"] - 9) ** 2 + (second.y - second.x["a"]) ** 2
    )
    graph = ModelGraph()
    days = graph.add_scenarios("day", first, {"top": pd.Series({"mon": 1, "tue": 5})})
    hours = graph.add_scenarios("hour", second, links={"x": days["x"]}, parents=["tue", "mon", "tue"])
    solution = graph.solve()
    assert solution.value(hours["y"]) == close([3, 1, 3]) and solution.value(days["x"]) == close(
        np.array([[1, 1], [3, 5]])
    )
    assert solution.reduced_cost(days["x"])[1] == close([0, -16])
    assert set(solution.values_table().node) == {"day", "hour"}
    assert set(solution.duals_table().node) == {"hour"}
    assert pickle.loads(pickle.dumps(solution)).values_table().equals(solution.values_table())


@pytest.mark.parametrize("solver", [None, HighsSolver(), BendersSolver()])
def test_a_limit_on_an_expectation(solver):
    graph, top, days, demands, _ = newsvendor()
    graph.link(days.total("loss") <= 3 * 55 / 40)
    solution = graph.solve(solver)
    assert solution.value(top.stock) == close(30) and solution.value(days.total("loss")) == close(3 * 55 / 40)
    # These totals were not in the solve.
    assert solution.value(days.total("demand") + top.stock) == close(50.5)
    assert solution.value(days.total("missed")) == close(np.mean(1 / (1 + np.exp(30 - demands))))


def test_a_smoothed_chance_constraint_on_a_node():
    graph, top, days, demands, _ = newsvendor()
    top.chance = pyo.Constraint(expr=days.total("missed") <= 0.1)
    stock = graph.solve().value(top.stock)
    assert np.mean(1 / (1 + np.exp(stock - demands))) == close(0.1, 1e-6)


def test_totals_in_objectives():
    graph, top, days, demands, _ = newsvendor()
    stocks = np.linspace(0, 40, 40_001)
    shortages = np.maximum(demands - stocks[:, None], 0).mean(axis=1)
    top.cost.expr = top.stock + days.total("loss") ** 2
    assert graph.solve().objective == close((stocks + (3 * shortages) ** 2 + 0.01 * shortages).min())
    graph.set_objective(top.stock + 200 * days.total("cost"))
    for solver in None, BendersSolver():
        assert graph.solve(solver).objective == close((stocks + 2 * shortages).min())
    graph.set_objective(top.stock)
    with pytest.raises(ModelError, match="would discard the objective of the scenarios day"):
        graph.solve()


@pytest.mark.parametrize("solver", [None, HighsSolver()])
def test_a_total_that_is_tied_to_a_fixed_variable_still_binds(solver):
    graph, top, days, _, _ = newsvendor()
    top.allowed = pyo.Var(initialize=55 / 40)
    top.allowed.fix()
    graph.link(days.total("short") == top.allowed)
    assert graph.solve(solver).value(top.stock) == close(30)


def test_an_impossible_limit_on_a_total_is_named():
    graph, top, days, _, _ = newsvendor(10)
    top.stock.setub(6)
    limit = graph.link(days.total("short") <= 0.2, name="service")
    with pytest.raises(InfeasibleError) as failure:
        graph.solve()
    table = failure.value.solution.relaxations_table(limit)
    assert table.name.tolist() == ["service"] and table.value.tolist() == close([1.0], 1e-3)
    assert len(failure.value.solution.violations_table())


def test_an_infeasible_tree_names_its_scenario():
    first, second = pyo.ConcreteModel(), pyo.ConcreteModel()
    first.level = pyo.Var(bounds=(0, 5))
    second.level, second.need = pyo.Var(), pyo.Param(mutable=True, initialize=0)
    second.enough = pyo.Constraint(expr=second.level >= second.need)
    graph = ModelGraph()
    days = graph.add_scenarios("day", first, count=2)
    hours = graph.add_scenarios(
        "hour", second, {"need": [1, 2, 7]}, {"level": days["level"]}, parents=[0, 0, 1]
    )
    with pytest.raises(InfeasibleError, match=r"hour\[2\]") as failure:
        graph.solve()
    solution = failure.value.solution
    assert len(solution.infeasible_scenarios(hours)) + len(solution.infeasible_scenarios(days)) == 1
    assert solution.incidence_table().empty


def test_one_scenario_is_loaded_into_a_model():
    graph, _, days, demands, template = newsvendor()
    graph.link(days.total("short") <= 55 / 40)
    solution = graph.solve()
    days.set_data(demand=0 * demands)
    assert solution.load_scenario(days, 34, template) is template
    for model, short in (template, 5), (solution.load_scenario(days, -1), 10):
        assert [model.demand.value, model.stock.value, pyo.value(model.loss)] == close(
            [30 + short, 30, 3 * short]
        )
    assert solution.value(days["cost"], scenarios=[39, 34]) == close([0.1, 0.05])
    with pytest.raises(ModelError, match="lacks the variable stock"):
        solution.load_scenario(days, 0, pyo.ConcreteModel())
    with pytest.raises(ModelError, match="0 to 39"):
        solution.load_scenario(days, 40)
    with pytest.raises(ModelError, match="loss is not a variable"):
        solution.reduced_cost(days["loss"])


def test_a_function_may_write_its_numbers_into_the_expressions():
    def build(number):
        model = pyo.ConcreteModel()
        model.x = pyo.Var(range(2))
        model.gain = pyo.Expression(expr=(number + 1) * model.x[0])
        model.cost = pyo.Objective(expr=(model.x[0] - 2) ** 2 + (model.x[1] - number) ** 2)
        return model

    graph = ModelGraph()
    days = graph.add_scenarios("day", build, count=3)
    graph.link(days.total("x")[1] == 0)
    solution = graph.solve()
    assert solution.value(days["gain"]) == close([2, 4, 6]) and solution.value(days["x"])[:, 1] == close(
        [-1, 0, 1]
    )


def test_removing_and_deactivating_sets():
    tree = as_sets((2, 3))
    with pytest.raises(ModelError, match="s1 descend from s0, which must stay too"):
        tree.graph.remove("s0")
    tree.sets[0].deactivate()
    with pytest.raises(ModelError, match="s1 descend from s0, which this solve lacks"):
        tree.graph.solve()
    tree.sets[0].activate()
    tree.sets[1].deactivate()
    without = tree.graph.solve().objective
    assert tree.graph.remove("s1") == [tree.risk] and tree.graph.solve().objective == close(without)
    with pytest.raises(ModelError, match="not a variable on a node of this graph"):
        tree.graph.link(tree.sets[1].total("excess") <= TAIL)


@pytest.mark.parametrize(
    ("links", "parents", "message"),
    [
        ("a", None, "Give `parents`"),
        ("", [0, 1], "needs a link to their set"),
        ("a", [0, 2], r"parent of late\[1\] is 2"),
        ("a", [0, 0.5], r"parent of late\[1\] is 0.5"),
        ("a", [-1, 0], r"parent of late\[0\] is -1"),
        ("a", [0, 1, 1], "need one entry for each of 2"),
        ("ab", [0, 1], "neither of those descends from the other"),
    ],
)
def test_bad_parents_are_refused(links, parents, message):
    graph, _ = with_dam()
    sets = {name: graph.add_scenarios(name, period(0), count=2) for name in "ab"}
    links = {key: sets[name]["level"] for key, name in zip(("before", "spent"), links, strict=False)}
    with pytest.raises(ModelError, match=message):
        graph.add_scenarios("late", period(0), links=links, count=2, parents=parents)
    assert "late" not in graph


def test_a_total_needs_something_with_a_value():
    _, _, days, _, _ = newsvendor()
    with pytest.raises(ModelError, match="cover is none of those"):
        days.total("cover")
    with pytest.raises(ModelError, match=r"no component 'los'.*loss"):
        days.total("los")


@pytest.mark.parametrize("as_set", [True, False])
def test_benders_takes_copies_of_the_roots_integers(as_set):
    def day(demand):
        model = pyo.ConcreteModel()
        model.demand = pyo.Param(mutable=True, initialize=demand)
        model.units, model.short = pyo.Var(domain=pyo.NonNegativeIntegers), pyo.Var(bounds=(0, None))
        model.cover = pyo.Constraint(expr=2 * model.units + model.short >= model.demand)
        model.cost = pyo.Objective(expr=model.short)
        return model

    graph, demands = ModelGraph(), [2.5, 5.4, 9.1]
    nodes = [] if as_set else [graph.add_node(f"day{demand}", day(demand)) for demand in demands]
    top = graph.add_node("top")
    top.units = pyo.Var(domain=pyo.NonNegativeIntegers)
    top.cost = pyo.Objective(expr=3 * top.units)
    graph.link(node.units == top.units for node in nodes)
    if as_set:
        graph.add_scenarios("day", day(0), {"demand": demands}, {"units": top.units})
    best = min(3 * units + np.maximum(np.array(demands) - 2 * units, 0).sum() for units in range(6))
    for domain in pyo.NonNegativeIntegers, pyo.NonNegativeReals:
        top.units.domain = domain
        assert graph.solve(
            BendersSolver(root=None if domain is pyo.NonNegativeIntegers else "top")
        ).objective == close(best)
