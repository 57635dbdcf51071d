"""Graphs of many nodes: reading alike ones together, and grouping small ones into blocks."""

import numpy as np
import pyomo.environ as pyo
import pytest
from checks import kkt_error
from hypothesis import given, settings
from hypothesis import strategies as st
from known_problems import hanging_chain
from random_graphs import SHAPES, shaped_graph

from graphopt import ModelError, ModelGraph
from graphopt.graph.solving.solve import compile_graph
from graphopt.solvers import IpoptSolver


def compiled(graph):
    return compile_graph(graph._graph_data).nlp


def twice(value):
    return value * value


def named(node, value):
    node.part = pyo.Expression(expr=value)
    return node.part


#: Each differs from the first in one respect.
VARIANTS = [
    lambda n, c: twice(n.x + c) + pyo.sin(n.y) ** 2,
    lambda n, c: twice(n.y + c) + pyo.sin(n.y) ** 2,
    lambda n, c: twice(n.x + n.y) + pyo.sin(n.y) ** 2,
    lambda n, c: twice(n.x + n.y + c) + pyo.sin(n.y) ** 2,
    lambda n, c: (n.x + c) * (n.x + 2 * c) + pyo.sin(n.y) ** 2,
    lambda n, c: twice(n.x + c) + pyo.cos(n.y) ** 2,
    lambda n, c: twice(n.x + c) + pyo.sin(n.y) ** 3,
    lambda n, c: twice(n.x + c) + pyo.sin(n.y) ** n.p,
    lambda n, c: twice(n.x + n.p) + pyo.sin(n.y) ** 2,
    lambda n, c: twice(n.x + 3) + pyo.sin(n.y) ** 2,
    lambda n, c: twice(named(n, n.x + c)) + pyo.sin(n.y) ** 2,
    lambda n, c: twice(n.x + c) - pyo.sin(n.y) ** 2,
    lambda n, c: (n.x + c) / (n.x + c) + pyo.sin(n.y) ** 2,
]


def nearly_alike(kinds, rng):
    graph = ModelGraph()
    for index, kind in enumerate(kinds):
        node = graph.add_node(f"n{index}")
        node.x, node.y = pyo.Var(initialize=rng.random()), pyo.Var(initialize=rng.random())
        node.p = pyo.Param(mutable=True, initialize=1 + rng.random())
        node.cost = pyo.Objective(expr=VARIANTS[kind](node, rng.random()))
    return graph


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(0, len(VARIANTS) - 1))
def test_nodes_that_are_nearly_alike_keep_their_own_functions(seed, usual):
    rng = np.random.default_rng(seed)
    graph = nearly_alike(np.where(rng.random(90) < 0.7, usual, rng.integers(len(VARIANTS), size=90)), rng)
    expected = sum(pyo.value(node.cost) for node in graph.nodes.values())
    assert graph.to_nlp().evaluate_objective() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda n, other: twice(other.x + 0.5) + pyo.sin(n.y) ** 2, "on another node"),
        (lambda n, _: twice(n.x + 0.5) + pyo.floor(n.y) ** 2, "not smooth"),
    ],
)
def test_a_fault_among_alike_nodes_names_its_own_node(spoil, cause):
    graph = nearly_alike([0] * 80, np.random.default_rng(0))
    graph.nodes["n70"].cost.expr = spoil(graph.nodes["n70"], graph.nodes["n3"])
    with pytest.raises(ModelError, match=f"of node n70 .*{cause}"):
        graph.solve()


def test_a_chain_of_tiny_nodes_becomes_alike_blocks_with_a_small_border():
    graph = hanging_chain(1000, 1000).graph
    nlp = compiled(graph)
    assert nlp.n_border_variables < 0.05 * len(nlp.lower) and len(nlp.batches) <= 4
    assert graph.solve().objective == pytest.approx(5.0685, rel=1e-4)


def test_a_tree_of_tiny_nodes_is_cut_into_subtrees():
    graph, states = ModelGraph(), []
    for index in range(1023):
        node = graph.add_node(f"n{index}")
        node.before, node.after, node.u = pyo.Var(), pyo.Var(), pyo.Var(bounds=(-0.3, 0.3))
        node.step = pyo.Constraint(expr=node.after == node.before + node.u + 0.2 * np.cos(index))
        node.cost = pyo.Objective(expr=pyo.cosh(node.after - 1) + node.u**2)
        graph.link(node.before == (states[(index - 1) // 2] if index else 0))
        states.append(node.after)
    nlp = compiled(graph)
    assert nlp.n_border_variables <= 20 and len(nlp.batches) <= 4
    solution = graph.solve()
    assert kkt_error(graph.flatten(), solution.dual) < 1e-5


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("trait", ["dependent_links", "singular_blocks"])
def test_unlike_nodes_are_merged_and_keep_the_optimum(shape, trait):
    graph = shaped_graph(shape, trait, size=300)
    assert len(compiled(graph).batches) <= 10
    solution = graph.solve()
    assert kkt_error(graph.flatten(), solution.dual) < 1e-4
    expected = shaped_graph(shape, trait, size=300).solve(IpoptSolver()).objective
    assert solution.objective == pytest.approx(expected, rel=1e-6)
