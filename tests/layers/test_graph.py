"""Graphs as layers, against solves of the graph itself and finite differences."""

import copy
import pickle

import numpy as np
import pyomo.environ as pyo
import pytest
import torch
from checks import run_python
from known_problems import YIELDS, farmer, hs71
from random_graphs import nested_graph
from torch.autograd import gradcheck

from graphopt import ModelError, ModelGraph
from graphopt.layers import GraphLayer, LayerError
from graphopt.solvers import IpoptSolver


def tensor(values):
    return torch.tensor(np.array(values, float), requires_grad=True)


@pytest.mark.parametrize("seed", [0, 3, 4])
def test_any_graph_with_its_values_duals_and_costs(seed):
    graph, rng = nested_graph(seed), np.random.default_rng(seed)
    first, last = graph.all_nodes[0], graph.all_nodes[-1]
    last.x[0].fix(0.0)
    inputs = [[first.target, last.target], last.x[0], *(each["target"] for each in graph.all_scenario_sets)]
    outputs = [first.x, graph.all_links, last.row, first.cost, first.x[0] * last.target]
    outputs += [item for each in graph.all_scenario_sets for item in (each["x"], each.links["x[1]"])]
    layer = GraphLayer(graph.partition(2), inputs, outputs, tol=1e-11)
    given = [
        tensor(rng.normal(size=(2, 2))),
        tensor(-0.05),
        *(tensor(rng.normal(size=3)) for _ in inputs[2:]),
    ]
    found = layer(*given)
    for entry in range(2):
        first.target, last.target = given[0][entry].tolist()
        last.x[0].fix(-0.05)
        for scenarios, data in zip(graph.all_scenario_sets, given[2:], strict=True):
            scenarios.set_data(target=data.detach().numpy())
        solution = graph.solve(IpoptSolver(tol=1e-11))
        for place, (item, output) in enumerate(zip(outputs, found, strict=True)):
            read = solution.dual if place in (1, 2, 6) else solution.value
            assert output[entry].detach().numpy() == pytest.approx(read(item), abs=1e-5)
    assert gradcheck(layer, given, fast_mode=True)


def test_a_nonconvex_graph_with_a_parameter_on_no_node():
    graph, outside = hs71().graph, pyo.ConcreteModel()
    outside.radius = pyo.Param(mutable=True, initialize=1)
    graph.links[1].set_value(graph.links[1].body == outside.radius)
    layer = GraphLayer(graph, [outside.radius], [graph.all_variables, graph.links])
    assert layer(40)[0].tolist() == pytest.approx([1, 4.7429996, 3.8211500, 1.3794083])
    assert gradcheck(layer, tensor([38, 40, 43])) and outside.radius.value == 1


def test_a_two_stage_linear_program():
    graph = farmer("template").graph
    yields = tensor(YIELDS)
    (acres,) = GraphLayer(graph, [graph["year"]["yields"]], [graph["master"].acres])(yields.float())
    acres[2].backward()
    assert acres.dtype == torch.float32 and acres.tolist() == pytest.approx([170, 80, 250])
    assert yields.grad[2, 2] == pytest.approx(-6000 / 24**2)


@pytest.fixture
def supply():
    """Two units meet a demand, up to 2. The cheaper supplies two thirds while it can."""
    graph = ModelGraph()
    node = graph.add_node("market")
    node.demand, node.weight = (pyo.Param(mutable=True, initialize=1) for _ in range(2))
    node.output, node.spare = pyo.Var(range(2), bounds=(0, 1)), pyo.Var()
    node.balance = pyo.Constraint(expr=sum(node.output.values()) == node.demand)
    node.cost = pyo.Objective(
        expr=node.weight * (node.output[0] ** 2 + 2 * node.output[1] ** 2 + node.spare**2) + node.spare
    )
    return graph, [node.demand, node.weight], [node.output]


def test_failed_entries_are_named_or_masked(supply):
    demand, weight = tensor([0.9, 3, 1.2, np.nan, 0.3, -1, 1]), tensor([1, 1, 1, 1, 1, 1, 0])
    with pytest.raises(LayerError, match=r"entry 1 is infeasible \(.*market\.balance\), entry 3 ended"):
        GraphLayer(*supply)(demand, weight)
    layer = GraphLayer(*supply, "mask")
    (output := layer(demand, weight)[0])[:, 0].sum().backward()
    assert layer.statuses == [
        "optimal",
        "infeasible",
        "optimal",
        "evaluation_error",
        "optimal",
        "infeasible",
        "unbounded",
    ]
    assert output[:, 0].tolist() == pytest.approx([0.6, 0, 0.8, 0, 0.2, 0, 0])
    assert demand.grad.tolist() == pytest.approx([2 / 3, 0, 2 / 3, 0, 2 / 3, 0, 0])


def test_a_huge_entry_costs_the_others_no_accuracy(supply):
    (output,) = GraphLayer(*supply)(1.49, tensor([1, 1e9, 1]))
    assert output[:, 0].tolist() == pytest.approx([1.49 * 2 / 3] * 3, abs=1e-7)


def test_calls_before_one_backward_pass_and_warm_starts_and_copies(supply):
    layer, demand = GraphLayer(*supply, warm_start=True), tensor([0.9, 1.7])
    sum(layer(factor * demand, 1)[0][:, 1].sum() for factor in (1, 0.5, 1.1)).backward()
    assert demand.grad.tolist() == pytest.approx([2.6 / 3, 2.1 + 0.5 / 3])
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert twin(0.9, 1)[0].tolist() == pytest.approx([0.6, 0.3])


def test_what_a_layer_refuses(supply):
    graph, inputs, outputs = supply
    for action, cause in [
        (lambda: GraphLayer(graph, outputs, outputs), r"output\[0\] is not a mutable Param or a fixed Var"),
        (lambda: GraphLayer(graph, inputs * 2, outputs), "listed twice"),
        (lambda: GraphLayer(graph, inputs, [hs71().graph["n0"].x]), "x is not part of the graph"),
        (lambda: GraphLayer(graph, inputs[0], outputs), "must each be a list"),
        (lambda: GraphLayer(*supply)(1), "2 inputs, and 1 were given"),
        (lambda: GraphLayer(*supply)(torch.ones(2, 2), 1), "Input 0 must be real, with 0 axes"),
    ]:
        with pytest.raises(ModelError, match=cause):
            action()


def test_the_rest_of_graphopt_does_without_torch():
    script = """
import sys
class Absent:
    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
import graphopt.cli, graphopt.control, graphopt.graph.drawing
from graphopt.models import farmer
print(round(farmer.graph().solve().objective))
import graphopt.layers
"""
    run = run_python("-c", script)
    assert run.stdout == "-108390\n" and 'pip install ".[layers]"' in run.stderr


@pytest.mark.parametrize("warm_start", [False, True])
def test_a_batch_is_the_same_on_any_number_of_cores(warm_start, use_cores):
    graph = ModelGraph()
    m = graph.add_node("plan")
    m.x, m.u = pyo.Var(range(21), bounds=(None, 3), initialize=0), pyo.Var(range(20), bounds=(-1, 1))
    m.x[0].fix()
    m.steps = pyo.Constraint(range(20), rule=lambda m, k: m.x[k + 1] == m.x[k] + pyo.sin(m.u[k]))
    m.cost = pyo.Objective(expr=sum(m.x[k + 1] ** 2 + 0.1 * m.u[k] ** 2 for k in range(20)))
    starts = torch.linspace(-2.5, 2.5, 120, dtype=torch.float64)
    starts[[0, 50]], starts[70] = 9.0, torch.nan
    results = []
    for cores in 1, 3:
        use_cores(cores)
        layer = GraphLayer(graph, [m.x[0]], [m.u], "mask", warm_start=warm_start)
        for given in starts, (starts + 0.01).requires_grad_():
            (u,) = layer(given)
        u.sum().backward()
        assert len(layer._solver._twins._idle) == min(cores, 4)
        results.append((u.detach(), given.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not u[[0, 50, 70]].any()
    alone = graph.bind([m.x[0]], [m.u], tol=1e-9)
    for entry in 1, 49, 62, 119:
        np.testing.assert_allclose(u[entry].detach(), alone(given[entry].item())[0], atol=1e-6)


def test_an_entry_recovers_from_nan_in_a_warm_start():
    graph = ModelGraph()
    m = graph.add_node("node")
    m.aim, m.x, m.offset = pyo.Param(mutable=True, initialize=0), pyo.Var(), pyo.Var()
    m.offset.fix(10)
    m.cost = pyo.Objective(expr=(m.x - m.aim) ** 2)
    layer = GraphLayer(graph, [m.aim], [m.x + m.offset], "mask", warm_start=True)
    layer(torch.tensor([1.0, torch.nan]))
    assert layer(torch.tensor([1.0, 2.0]))[0].tolist() == pytest.approx([11, 12])
