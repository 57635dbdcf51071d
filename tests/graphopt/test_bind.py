"""A bound graph gives what an ordinary solve gives, from compiled code."""

import copy
import pickle
import sys
from functools import partial

import numpy as np
import pyomo.environ as pyo
import pytest

from graphopt import InfeasibleError, LookupTable, ModelError, ModelGraph
from graphopt.graph.solving.solve import compile_graph
from graphopt.solvers import IpoptSolver
from graphopt.solvers.kkt.direct import SINGULAR, _UnrolledFactors
from graphopt.solvers.linear.ldl import EliminationPlan


def market(sense=pyo.minimize):
    """Two nodes, with inputs in a cost, in a row's bound, in a variable's bound and as a fixed variable."""
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    a.price, a.demand, b.cap = (pyo.Param(mutable=True, initialize=value) for value in (1.0, 3.0, 1.5))
    a.x, b.x = pyo.Var(range(2), bounds=(0, 4), initialize=1), pyo.Var(bounds=(0, b.cap), initialize=1)
    b.base = pyo.Var(bounds=(0, 2))
    b.base.fix(0.5)
    b.sane = pyo.Constraint(expr=b.base <= 2 * b.cap)
    balance = graph.link(a.x[0] + a.x[1] + b.x + b.base >= a.demand)
    cost = a.price * (a.x[0] - 0.2) ** 2 + pyo.exp(a.x[1]) + (b.x - 1) ** 2
    graph.set_objective(int(sense) * cost, sense)
    return graph, [a.price, a.demand, b.cap, b.base], [a.x, balance, b.x * b.base + a.price]


@pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])
@pytest.mark.parametrize("warm_start", [False, True])
def test_it_agrees_with_ipopt(sense, warm_start):
    graph, inputs, (x, balance, formula) = market(sense)
    bound = graph.bind(inputs, [x, balance, formula])
    for values in np.random.default_rng(0).uniform([0.5, 1, 0.5, 0], [3, 6, 2, 1], (8, 4)):
        for item, value in zip(inputs, values.tolist(), strict=True):
            item.set_value(value)
        solution = graph.solve(IpoptSolver(tol=1e-10))
        expected = solution.value(x), solution.dual(balance), solution.value(formula)
        for found, wanted in zip(bound(*values, warm_start=warm_start), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-6)


def test_a_later_solve_runs_no_python_in_its_iterations():
    graph, inputs, outputs = market()
    bound = graph.bind(inputs, outputs)
    bound.solve()
    bound.inputs[1], calls = 5.0, []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        status = bound.solve(False)
    finally:
        sys.setprofile(None)
    assert status == "optimal" and bound.iterations > 3 and len(calls) <= 3


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1, 30, 1.5, 0.5], "infeasible"),
        ([1, 3, -1, 0.0], "crossed bounds"),
        ([1, 3, 1.5, 2.5], "fixed outside its bounds"),
        ([1, 3, 0.2, 0.5], "has no free variable"),
    ],
)
def test_inputs_that_make_it_infeasible(values, cause):
    graph, inputs, outputs = market()
    bound = graph.bind(inputs, outputs)
    first = bound(1, 3, 1.5, 0.5)
    with pytest.raises(InfeasibleError, match=cause):
        bound(*values)
    assert np.isnan(bound.outputs).all()
    np.testing.assert_array_equal(bound(1, 3, 1.5, 0.5)[0], first[0])


def test_bounds_that_meet_for_some_inputs():
    graph, inputs, _ = market()
    bound = graph.bind(inputs, [graph["b"].x])
    found = [float(bound(1, 6, cap, 0)[0]) for cap in (0.0, 0.25, 0.0, 0.5, 0.75)]
    assert found == pytest.approx([0, 0.25, 0, 0.5, 0.75], abs=1e-7)


def one_variable(cost, start, **options):
    graph = ModelGraph()
    node = graph.add_node("node")
    node.p, node.x = pyo.Param(mutable=True, initialize=1.0), pyo.Var(initialize=start, bounds=(-2, 2))
    node.cost = pyo.Objective(expr=cost(node.x, node.p))
    return graph.bind([node.p], [node.x], **{key: [node.x] for key in options})


@pytest.mark.parametrize("cost", [lambda x, p: p * x**2, lambda x, p: (1 + p) * x**2 + (1 - p) * x**3])
def test_a_maximum_or_an_inflection_is_not_taken_for_a_minimum(cost):
    bound = one_variable(cost, 0.0)
    assert bound(1.0)[0] == pytest.approx(0, abs=1e-7)
    assert abs(bound(-1.0)[0]) == pytest.approx(2)


def test_an_answer_in_quite_other_units_has_all_its_digits():
    bound = one_variable(lambda x, p: (x - p) ** 2, 1.0)
    for target in 1.0, 1e-7, 0.5, 1e-5:
        assert bound(target, warm_start=False)[0] == pytest.approx(target, rel=1e-5)


def test_a_guess_chooses_the_minimum():
    bound = one_variable(lambda x, p: (x**2 - p) ** 2, 0.5, guesses=True)
    for side in 1, -1, 1:
        bound.guesses[:] = 0.7 * side
        assert bound(1.0, warm_start=False)[0] == pytest.approx(side)


def test_a_shifted_plan_is_already_the_next_solution():
    graph = ModelGraph()
    node = graph.add_node("node")
    node.x, node.u = pyo.Var(range(31), initialize=0), pyo.Var(range(30), bounds=(-1, 1))
    node.x[0].fix(4.5)
    node.steps = pyo.Constraint(range(30), rule=lambda m, k: m.x[k + 1] == m.x[k] + pyo.sin(m.u[k]))
    node.cost = pyo.Objective(expr=sum(node.x[k + 1] ** 2 + 0.1 * node.u[k] ** 2 for k in range(30)))
    iterations = []
    for shift in [], [(node.x, 1), (node.u, 1), (node.steps, 1)]:
        bound = graph.bind([node.x[0]], [node.x], shift=shift)
        plan = bound(4.5)[0]
        np.testing.assert_allclose(bound(plan[1])[0][:-1], plan[1:], atol=1e-6)
        iterations.append(bound.iterations)
    assert iterations[1] <= 2 < iterations[0]


def test_a_function_of_a_long_sum():
    graph = ModelGraph()
    node = graph.add_node("node")
    node.p, node.x = pyo.Param(mutable=True, initialize=1.0), pyo.Var(range(40), initialize=0)
    node.cost = pyo.Objective(expr=(sum(node.x.values()) - node.p) ** 2 + sum(x**2 for x in node.x.values()))
    bound = graph.bind([node.p], [node.x])
    for p in 1.0, 2.0, -3.0:
        np.testing.assert_allclose(bound(p)[0], p / 41)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda bound: pickle.loads(pickle.dumps(bound))])
def test_a_copy_is_independent(duplicate):
    bound = one_variable(lambda x, p: (x - p) ** 2, 1.0)
    bound(0.5)
    assert duplicate(bound)(1.5)[0] == pytest.approx(1.5)
    assert bound.outputs == pytest.approx([0.5])


def test_mistakes_are_named():
    graph, inputs, outputs = market()
    bound, x = graph.bind(inputs, outputs), graph["a"].x
    for mistake, words in [
        (lambda: bound(1, 2), "has 4 inputs"),
        (lambda: bound([1, 2], 3, 1, 1), "Input 0 has the shape"),
        (lambda: bound(np.nan, 3, 1, 1), "NaN"),
        (lambda: graph.bind([x], outputs), "not a mutable Param"),
        (lambda: graph.bind(inputs, outputs, guesses=inputs[:1]), "free variable"),
        (lambda: graph.bind(inputs, outputs, shift=[(x, 0)]), "positive number"),
        (lambda: graph.bind(x, outputs), "must each be a list"),
    ]:
        with pytest.raises(ModelError, match=words):
            mistake()


def test_an_input_may_turn_a_range_into_an_equality_or_remove_a_bound():
    graph = ModelGraph()
    m = graph.add_node("m")
    m.ends = pyo.Param(range(2), mutable=True, initialize={0: 0.0, 1: 1.0})
    m.x, m.y = pyo.Var(), pyo.Var()
    m.total = pyo.Constraint(expr=(m.ends[0], m.x + m.y, m.ends[1]))
    m.cost = pyo.Objective(expr=(m.x - 2) ** 2 + (m.y - 2) ** 2)
    bound = graph.bind([m.ends], [m.x])
    for ends, expected in ([0, 1], 0.5), ([3, 3], 1.5), ([3, 9], 2), ([5, np.inf], 2.5), ([0, 1], 0.5):
        assert bound(ends)[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("count", [1, 21, 300])
def test_folded_tapes_give_what_the_models_own_do(count):
    graph, rng = ModelGraph(), np.random.default_rng(count)
    node, curve = graph.add_node("node"), LookupTable([-1, 0, 1, 2], [3, 1, 4, 1])
    node.x, node.p = pyo.Var(range(count + 1)), pyo.Param(mutable=True, initialize=0.7)
    # One row has a parameter where the others have a literal number.
    factors, x = [node.p, *rng.uniform(1, 2, count - 1).tolist()], node.x
    node.rows = pyo.Constraint(
        range(count), rule=lambda _, i: 3 * x[i] + pyo.sqrt(factors[i] * x[i]) / (2 + curve(x[i + 1])) == 1
    )
    node.cost = pyo.Objective(expr=sum((i + 0.5) * pyo.sin(x[i]) ** 2 + 2 * x[i] for i in x))
    nlp = compile_graph(graph._graph_data).nlp
    (batch,), tapes = nlp.batches, nlp.tapes()
    tapes.fold()
    for _ in range(2):
        point, y = rng.uniform(0.1, 1, count + 1), rng.normal(size=count)
        model, inputs = batch.model, np.append(point, batch.data)[:, None]
        for evaluate, expected in [
            (partial(tapes.values, point), model.values(inputs)),
            (partial(tapes.gradient, point), model.gradient(inputs)),
            (partial(tapes.derivatives, point), np.vstack([model.gradient(inputs), model.jacobian(inputs)])),
            (partial(tapes.hessian, point, y, 0.3), model.hessian(inputs, y[:, None], 0.3)),
        ]:
            evaluate(found := np.empty(len(expected)))
            np.testing.assert_allclose(found, expected[:, 0], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_unrolled_factors_solve_and_count_as_dense_ones_do(seed):
    rng, n, m = np.random.default_rng(seed), 30, 20
    matrix = np.tril(rng.normal(size=(n + m, n + m)) * (rng.random((n + m, n + m)) < 0.06), -1)
    matrix[n:, n:], matrix[n + np.arange(m), np.arange(m)] = 0.0, 4.0
    # The first rows are equalities, each of which is paired with a variable.
    is_zero, leaders = (np.arange(n + m) >= n) & (np.arange(n + m) < n + 15), np.arange(n + m)
    diagonal, leaders[is_zero] = np.where(is_zero, 0.0, rng.choice([-3.0, 3.0], n + m)), np.arange(15)
    rows, columns = matrix.nonzero()
    plan = EliminationPlan(np.append(range(n + m), rows), np.append(range(n + m), columns), leaders, n)
    factors = _UnrolledFactors(plan, is_zero, n + m + np.arange(len(rows)))
    whole, side = matrix + matrix.T + np.diag(diagonal), rng.normal(size=n + m)
    assert factors.factor(diagonal, matrix[rows, columns]) == (np.linalg.eigvalsh(whole) < 0).sum()
    factors.sweeps.solve(factors.matrix.values, step := side.copy())
    np.testing.assert_allclose(whole @ step, side, atol=1e-9)
    assert factors.factor(diagonal - 1e-8, matrix[rows, columns]) == SINGULAR
