"""Functions of many variables, which are differentiated through intermediates."""

import numpy as np
import pyomo.environ as pyo
import pytest
from derivative_checks import check_derivatives

from graphopt import ModelGraph
from graphopt.compile.expressions import tape
from graphopt.compile.expressions.block_model import CompiledBlock
from graphopt.compile.expressions.chained_block import ChainedBlock
from graphopt.compile.reading import lifting
from graphopt.compile.reading.contents import Contents
from graphopt.compile.reading.nodes import NodeReader
from graphopt.solvers import SchurSolver


def states(x):
    found = [0.5]
    for control in x:
        found.append(0.9 * found[-1] + 0.2 * pyo.sin(control * found[-1]) + 0.1 * control)
    return found[1:]


def weighted(x, phase):
    return sum(float(np.cos(phase * k + 1)) / len(x) * item for k, item in enumerate(x))


def shared_with_a_sum(x):
    part = pyo.sin(x[0] * x[1])
    return [part * pyo.exp(weighted(x, 1) + part), part**2]


#: Each makes some expressions from a list of variables.
WIDE = {
    "least squares": lambda x: [sum((weighted(x, row) - row) ** 2 for row in range(5)), weighted(x, 7) ** 3],
    "log-sum-exp": lambda x: [pyo.log(sum(map(pyo.exp, x))), pyo.sqrt(sum(item**2 for item in x[3:])) * x[0]],
    "shooting": lambda x: [sum(state**2 for state in states(x)), *states(x)[::7]],
    "sums of sums": lambda x: [pyo.exp(weighted([pyo.tanh(weighted(x, k)) for k in range(30)], 2))] * 2,
    "product": lambda x: [pyo.prod(1 + item / 9 for item in x), x[2] + x[3]],
    "scattered": lambda x: [weighted(x[::2], 1) * weighted(x[1::2], 2), 1 / (3 + weighted(x[::2] * 2, 3))],
    "shared with a sum": shared_with_a_sum,
    "linear": lambda x: [(total := weighted(x, 1)), 2 * total, x[0] ** 2 - total],
}


def model_of(name, size=60):
    model = pyo.ConcreteModel()
    model.x = pyo.Var(range(size), initialize=lambda _, k: 0.6 + 0.3 * np.sin(k))
    cost, *bodies = WIDE[name](list(model.x.values()))
    model.cost = pyo.Objective(expr=cost)
    model.rows = pyo.Constraint(range(len(bodies)), rule=lambda _, k: bodies[k] <= 9)
    return model, cost, bodies


@pytest.mark.parametrize("name", WIDE)
def test_against_pyomo_and_finite_differences(name):
    model, cost, bodies = model_of(name)
    graph = ModelGraph()
    graph.add_node("a", model)
    nlp = graph.to_nlp()
    if name != "shooting":  # Pyomo takes exponential time to evaluate it.
        assert nlp.evaluate_objective() == pytest.approx(pyo.value(cost), rel=1e-12)
        assert nlp.evaluate_constraints() == pytest.approx(list(map(pyo.value, bodies)), rel=1e-12)
    check_derivatives(nlp, nlp.init_primals())


@pytest.mark.parametrize("name", WIDE)
def test_the_chain_rule_agrees_with_whole_tapes_in_every_lane(name):
    structure = NodeReader([Contents(model_of(name)[0])]).read().source.arrays.structure
    sizes = structure.n_variables, structure.n_rows
    chained, whole = structure.model, CompiledBlock(structure.terms, structure.literals, 0, *sizes, *sizes)
    assert isinstance(chained, ChainedBlock)
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0.2, 1, (sizes[0], 3)), rng.normal(size=(sizes[1], 3))

    def everything(block):
        patterns = *block.jacobian_sparsity, *block.hessian_sparsity()
        flags = block.constant_entries, block.fragile_columns
        return *patterns, *flags, block.values(x), block.jacobian(x), block.hessian(x, y, 0.7)

    for found, expected in zip(everything(chained), everything(whole), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-13)


def test_an_infinite_slope_in_a_constraint_leaves_the_gradient_alone():
    graph = ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var(range(30), initialize=0)
    node.cost = pyo.Objective(expr=(sum(node.x.values()) - 1) ** 2)
    node.row = pyo.Constraint(expr=sum(map(pyo.sqrt, node.x.values())) ** 2 <= 1)
    assert graph.to_nlp().evaluate_grad_objective() == pytest.approx(np.full(30, -2))


def test_least_squares_needs_the_same_few_tapes_at_any_size():
    def tapes(size):
        rng, graph = np.random.default_rng(0), ModelGraph()
        matrix, target = rng.normal(size=(2 * size, size)), rng.normal(size=2 * size)
        node = graph.add_node("a")
        node.x = pyo.Var(range(size))
        fits = (sum(a * x for a, x in zip(row, node.x.values(), strict=True)) for row in matrix.tolist())
        node.cost = pyo.Objective(
            expr=sum((fit - y) ** 2 for fit, y in zip(fits, target.tolist(), strict=True))
        )
        misses = tape.kernel_for.cache_info().misses
        assert graph.solve().value(node.x) == pytest.approx(np.linalg.lstsq(matrix, target)[0], abs=1e-7)
        return tape.kernel_for.cache_info().misses - misses

    tapes(30)
    assert tapes(70) == 0


def test_a_feasible_path_start_through_a_wide_term():
    """Each scenario's states follow from the shared rate, and their total is fitted to a measurement."""
    template = pyo.ConcreteModel()
    template.rate, template.x = pyo.Var(), pyo.Var(range(41), initialize=1)
    template.start, template.total = (pyo.Param(mutable=True, initialize=1) for _ in range(2))
    template.first = pyo.Constraint(expr=template.x[0] == template.start)
    template.steps = pyo.Constraint(range(40), rule=lambda m, k: m.x[k + 1] == m.rate * m.x[k])
    template.mean = pyo.Var()
    template.means = pyo.Constraint(
        expr=template.mean**3 + template.mean == sum(template.x.values()) ** 2 / 99
    )
    template.cost = pyo.Objective(expr=(sum(template.x.values()) - template.total) ** 2)
    starts = np.linspace(1, 2, 40)
    graph = ModelGraph()
    hub = graph.add_node("hub")
    hub.rate = pyo.Var(bounds=(0, 1), initialize=0.7)
    data = {"start": starts, "total": starts * (0.9 ** np.arange(41)).sum()}
    graph.add_scenarios("s", template, data, links={"rate": hub.rate})
    solution = graph.solve(SchurSolver(reduced_start=True))
    assert len({row.phase for row in solution.log}) > 1
    assert solution.value(hub.rate) == pytest.approx(0.9, abs=1e-7)


def market(n_firms, capacity):
    """Firms on nodes of their own, whose outputs must lie in a ball. The answer is a projection onto it."""
    wishes, graph = np.linspace(1, 2, n_firms), ModelGraph()
    firms = [graph.add_node(f"firm{k}") for k in range(n_firms)]
    for firm, wish in zip(firms, wishes.tolist(), strict=True):
        firm.x = pyo.Var(bounds=(0.01, 5), initialize=1)
        firm.cost = pyo.Objective(expr=(firm.x - wish) ** 2)
    firms[0].capacity = pyo.Param(mutable=True, initialize=capacity)
    limit = graph.link(pyo.sqrt(sum(firm.x**2 for firm in firms)) <= firms[0].capacity)
    return graph, firms, limit, wishes


def test_a_function_of_a_long_sum_never_forms_its_dense_hessian(monkeypatch):
    monkeypatch.setattr(ChainedBlock, "hessian_sparsity", None)
    graph, firms, limit, wishes = market(300, 10.0)
    length = np.linalg.norm(wishes)
    for capacity in 10.0, 10.1:
        firms[0].capacity.set_value(capacity)
        solution = graph.solve()
        assert solution.status == "optimal"
        assert [firm.x.value for firm in firms] == pytest.approx(wishes * capacity / length, rel=1e-6)
        assert solution.objective == pytest.approx((length - capacity) ** 2, rel=1e-7)
        assert solution.dual(limit) == pytest.approx(-2 * (length - capacity), rel=1e-6)
    assert solution.compilation == "none"
    assert len(solution.values_table()) == 300


def test_a_lifted_solve_has_the_derivatives_of_the_model():
    graph, firms, _, wishes = market(150, 10.0)
    slopes = graph.solve().derivative(firms[0].capacity).value(firms[7].x)
    assert slopes == pytest.approx(wishes[7] / np.linalg.norm(wishes), rel=1e-5)


def test_an_infeasible_model_with_a_long_sum_is_reported_in_its_own_rows():
    graph, *_ = market(150, 0.01)
    solution = graph.solve(check=False)
    assert solution.status == "infeasible"
    assert solution.violation == pytest.approx(0.01 * 150**0.5 - 0.01, rel=1e-3)


@pytest.mark.parametrize("name", ["log-sum-exp", "shooting", "scattered"])
def test_lifting_changes_no_optimum(name, monkeypatch):
    def solved():
        model, cost, _ = model_of(name, 140)
        model.x.setlb(0.05)
        model.x.setub(2)
        model.cost.expr = cost + sum((x - np.cos(k)) ** 2 for k, x in model.x.items())
        graph = ModelGraph()
        graph.add_node("a", model)
        solution = graph.solve()
        x = solution.value(model.x)
        expected = WIDE[name](x.tolist())[0] + ((x - np.cos(np.arange(140))) ** 2).sum()
        assert solution.objective == pytest.approx(expected, rel=1e-12)
        return x, solution.dual(model.rows)

    values, duals = solved()
    monkeypatch.setattr(lifting, "_DENSE_WIDTH", 10**6)
    as_written = solved()
    assert values == pytest.approx(as_written[0], abs=1e-6)
    assert duals == pytest.approx(as_written[1], abs=1e-6)
