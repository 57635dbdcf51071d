"""What reading and laying out a model share, and what they keep apart."""

import time
from itertools import pairwise

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import brentq

from graphopt import ModelError, ModelGraph
from graphopt.compile.expressions.shapes import split_into_terms
from graphopt.compile.expressions.trace import trace
from graphopt.compile.reading import nodes
from graphopt.graph.solving.session import Session
from graphopt.solvers import BendersSolver, HighsSolver, SchurSolver


def test_fitted_exponents_are_data():
    graph, powers = ModelGraph(), np.linspace(1.6, 2.9, 12)
    node = graph.add_node("a")
    node.x = pyo.Var(range(12), bounds=(0, None), initialize=1)
    node.cost = pyo.Objective(expr=sum(x**p for x, p in zip(node.x.values(), powers.tolist(), strict=True)))
    node.total = pyo.Constraint(expr=sum(node.x.values()) == 12)
    assert len(split_into_terms(trace([node.cost.expr])[0])) == 1

    def demand(price):
        return (price / powers) ** (1 / (powers - 1))

    price = brentq(lambda price: demand(price).sum() - 12, 0.1, 10)
    assert graph.solve().value(node.x) == pytest.approx(demand(price), rel=1e-6)


def test_a_named_expression_that_contains_itself_is_refused():
    graph = ModelGraph()
    node = graph.add_node("a")
    node.x, node.loop = pyo.Var(), pyo.Expression(expr=1)
    node.fine, node.odd = pyo.Constraint(expr=node.x >= 0), pyo.Constraint(expr=node.loop <= 1)
    node.loop.set_value(node.x * node.loop)
    with pytest.raises(ModelError, match=r"a\.odd .* contains itself"):
        graph.solve()


def test_units_that_are_read_in_batches_keep_their_rows(monkeypatch):
    monkeypatch.setattr(nodes, "_FIRST_ROWS", 1)
    monkeypatch.setattr(nodes, "_OPERANDS_AT_ONCE", 30)
    graph = ModelGraph()
    parts = [graph.add_node(f"n{k}") for k in range(20)]
    for k, node in enumerate(parts):
        node.x, node.p = pyo.Var(initialize=k / 9), pyo.Param(mutable=True, initialize=k + 0.5)
        node.wave = pyo.Expression(expr=pyo.sin(node.p * node.x + k))
        node.rows = pyo.Constraint(range(k % 3), rule=lambda b, i: b.wave * (i + 2) + b.x ** (i + 1) <= 99)
    links = [graph.link(a.wave * 3.5 - b.wave * b.x <= 99) for a, b in pairwise(parts)]
    rows = [row for node in parts for row in node.rows.values()] + links
    expected = sorted(pyo.value(row.body) for row in rows)
    assert sorted(graph.to_nlp().evaluate_constraints()) == pytest.approx(expected)

    parts[17].odd = pyo.Constraint(expr=pyo.floor(parts[17].x) <= 1)
    with pytest.raises(ModelError, match=r"n17\.odd"):
        graph.to_nlp()


def test_small_sets_of_alike_scenarios_share_a_batch():
    template, graph = pyo.ConcreteModel(), ModelGraph()
    template.x, template.y, template.d = pyo.Var(), pyo.Var(), pyo.Param(mutable=True, initialize=0)
    template.cover = pyo.Constraint(expr=template.x + template.y == template.d)
    template.cost = pyo.Objective(expr=template.y**2)
    demands = [np.arange(2.0 + k) ** 2 for k in range(4)]
    hubs, sets = [graph.add_node(f"hub{k}") for k in range(4)], []
    for k, hub in enumerate(hubs):
        hub.x = pyo.Var()
        sets.append(graph.add_scenarios(f"s{k}", template, {"d": demands[k]}, links={"x": hub.x}))
    assert [batch.lanes for batch in graph.to_nlp()._nlp.batches] == [14]
    solution = graph.solve()
    for hub, scenarios, demand in zip(hubs, sets, demands, strict=True):
        assert solution.value(hub.x) == pytest.approx(demand.mean(), abs=1e-7)
        assert solution.value(scenarios["y"]) == pytest.approx(demand - demand.mean(), abs=1e-7)


@pytest.mark.parametrize("kind", [SchurSolver, HighsSolver, BendersSolver])
def test_compiling_counts_towards_the_time_limit(kind, monkeypatch):
    rng, graph = np.random.default_rng(0), ModelGraph()
    node = graph.add_node("a")
    node.x = pyo.Var(range(9), bounds=(0, 5))
    node.rows = pyo.Constraint(range(7), rule=lambda b, _: sum(rng.random() * x for x in b.x.values()) >= 3)
    node.cost = pyo.Objective(expr=sum(rng.random() * x for x in node.x.values()))
    clock, read, delays = time.perf_counter, Session.read, []

    def slow_read(*arguments):
        delays.append(1000.0)
        return read(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(delays))
    monkeypatch.setattr(Session, "read", slow_read)
    solver = kind(time_limit=900)
    assert graph.solve(solver, check=False).status == "time_limit" and solver.time_limit == 900
    assert graph.solve(kind(time_limit=1900)).status == "optimal"
