"""No change of units, and no idle bound, alters a nonlinear solver's status or its answer."""

import hock_schittkowski
import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from other_units import restated, sizes
from scipy.optimize import linprog

from graphopt import InfeasibleError, ModelGraph, UnboundedError
from graphopt.solvers import IpoptSolver, SchurSolver

each_solver = pytest.mark.parametrize("solver", [SchurSolver, IpoptSolver])
seeds = st.integers(0, 10**6)
#: Each has one minimum near its start, at which it is not degenerate.
REGULAR = 6, 7, 10, 11, 12, 14, 39, 64, 65, 77, 100, 113, 118


def diet(seed):
    """A linear program with no starting values, and its solution by SciPy."""
    rng = np.random.default_rng(seed)
    contents = rng.uniform(0.2, 2, (5, 8)) * (rng.random((5, 8)) < 0.6) + np.eye(5, 8)
    needs, prices = contents @ rng.uniform(0.5, 2, 8), rng.uniform(1, 3, 8)
    model = pyo.ConcreteModel()
    model.x = pyo.Var(range(8), bounds=(0, None))
    x = np.array(list(model.x.values()))
    model.needs = pyo.Constraint(range(5), rule=lambda _, i: contents[i] @ x >= needs[i])
    model.cost = pyo.Objective(expr=prices @ x)
    return model, linprog(prices, -contents, -needs).x


def other_units(model, rng):
    """Factors from 1e-8 to 1e8 on some of the parts: one for all of a kind, or one for each."""
    counts = dict(zip(["variables", "rows", "objective"], [*sizes(model), None], strict=True))
    return {
        part: 10 ** rng.uniform(-8, 8, count if rng.random() < 0.5 else None)
        for part, count in counts.items()
        if rng.random() < 0.7
    }


def assert_same(graph, read, solver, expected):
    solution = graph.solve(solver())
    assert solution.status == "optimal"
    assert np.abs(read(solution) - expected).max() <= 1e-5 * np.abs(expected).max()


@each_solver
@settings(max_examples=30)
@given(seed=seeds)
def test_a_linear_program_in_any_units(solver, seed):
    model, expected = diet(seed)
    assert_same(*restated(model, **other_units(model, np.random.default_rng(seed))), solver, expected)


@each_solver
@settings(max_examples=40)
@given(number=st.sampled_from(REGULAR), seed=seeds)
def test_a_published_problem_in_any_units(solver, number, seed):
    graph, optimum = hock_schittkowski.build(number, split=False)
    plain, read = restated(model := graph.flatten(copy=True))
    solution = plain.solve(solver())
    assert solution.objective == pytest.approx(optimum, rel=1e-6, abs=1e-6)
    assert_same(*restated(model, **other_units(model, np.random.default_rng(seed))), solver, read(solution))


@each_solver
@settings(max_examples=10)
@given(seed=seeds, exponent=st.floats(10, 30))
def test_idle_bounds_change_nothing(solver, seed, exponent):
    model, expected = diet(seed)
    assert_same(*restated(model, idle=10**exponent), solver, expected)


@each_solver
@settings(max_examples=10)
@given(seed=seeds)
def test_no_units_hide_that_a_model_is_infeasible_or_unbounded(solver, seed):
    model, _ = diet(seed)
    model.budget = pyo.Constraint(expr=sum(model.x.values()) <= 0.1)
    with pytest.raises(InfeasibleError):
        restated(model, **other_units(model, np.random.default_rng(seed)))[0].solve(solver())
    model.del_component(model.budget)
    model.cost.sense = pyo.maximize
    with pytest.raises(UnboundedError):
        restated(model, **other_units(model, np.random.default_rng(seed)))[0].solve(solver())


def newsvendor(demands, weight):
    """Stock costs 0.3 and a shortage 1, so the best stock is the 70% quantile of the demand."""
    graph, day = ModelGraph(), pyo.ConcreteModel()
    shop = graph.add_node("shop")
    shop.stock = pyo.Var(bounds=(0, None))
    shop.cost = pyo.Objective(expr=0.3 * weight * len(demands) * shop.stock)
    day.demand = pyo.Param(mutable=True, initialize=0)
    day.stock, day.short = pyo.Var(), pyo.Var(bounds=(0, None))
    day.cover = pyo.Constraint(expr=day.stock + day.short >= day.demand)
    day.cost = pyo.Objective(expr=day.short)
    graph.add_scenarios("day", day, {"demand": demands}, {"stock": shop.stock}, np.full(len(demands), weight))
    return graph, shop.stock


@pytest.mark.parametrize(
    ("solver", "count", "weight"),
    [(solver, 101, 10.0**exponent) for solver in (SchurSolver, IpoptSolver) for exponent in range(-8, 9, 2)]
    + [(SchurSolver, 50_001, 1 / 50_001)],
)
def test_the_size_of_the_weights_does_not_matter(solver, count, weight):
    demands = np.random.default_rng(0).uniform(0, 1, count)
    graph, stock = newsvendor(demands, weight)
    solution, best = graph.solve(solver()), np.quantile(demands, 0.7, method="inverted_cdf")
    cost = 0.3 * best + np.maximum(demands - best, 0).mean()
    assert solution.status == "optimal" and solution.objective / (weight * count) == pytest.approx(
        cost, rel=1e-6
    )
    assert solution.value(stock) == pytest.approx(best, rel=1e-5)


@each_solver
@pytest.mark.parametrize("limit", [1e6, 1e9, 1e12, 1e17])
@pytest.mark.parametrize("as_row", [False, True])
def test_a_huge_bound_that_is_active_holds(solver, limit, as_row):
    graph = ModelGraph()
    node = graph.add_node("node")
    node.x, node.y = pyo.Var(bounds=(0, None if as_row else limit)), pyo.Var(bounds=(0, None))
    node.cap = pyo.Constraint(expr=node.x <= (limit if as_row else 10 * limit))
    node.need = pyo.Constraint(expr=node.y >= limit / 2)
    node.cost = pyo.Objective(expr=50 * node.y - 3 * node.x)
    solution = graph.solve(solver())
    assert solution.status == "optimal"
    assert solution.value([node.x, node.y]) == pytest.approx([limit, limit / 2], rel=1e-7)


@pytest.mark.parametrize("unit", [1e-12, 1e-8, 1, 1e8])
@pytest.mark.parametrize("where", ["bound", "row", "small row"])
def test_fixed_values_conflict_in_any_units_but_not_by_rounding(unit, where):
    def status(value):
        graph = ModelGraph()
        node = graph.add_node("node")
        node.free, node.a, node.b = pyo.Var(), pyo.Var(), pyo.Var()
        node.cost = pyo.Objective(expr=node.free**2)
        size = 1 if where == "small row" else unit
        node.a.fix(value * size, skip_validation=True)
        node.b.fix(0.3 * size)
        if where == "bound":
            node.a.setub(0.3 * unit)
        else:
            node.row = pyo.Constraint(
                expr=node.a <= 0.3 * unit if where == "row" else unit * (node.a - node.b) <= 0
            )
        return graph.solve(check=False).status

    assert (status(0.1 + 0.2), status(0.31)) == ("optimal", "infeasible")
