"""One layer that several threads call, or that a fork inherits, gives the serial answers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pyomo.environ as pyo
import pytest
import torch
from torch.utils.data import DataLoader

from graphopt import ModelGraph
from graphopt.layers import ConeProjection, DC3Layer, EquationLayer, GraphLayer, PolytopeProjection


def graph_layer():
    graph = ModelGraph()
    m = graph.add_node("market")
    m.demand, m.x = pyo.Param(mutable=True, initialize=1), pyo.Var(range(2), bounds=(0, 3))
    m.balance = pyo.Constraint(expr=sum(m.x.values()) == m.demand)
    m.cost = pyo.Objective(expr=m.x[0] ** 4 + 2 * m.x[1] ** 2)
    layer = GraphLayer(graph, [m.demand], [m.x], "mask", warm_start=True)
    return layer, lambda x: layer(x[:, 0])[0]


def polytope(sparse):
    layer, G = PolytopeProjection("mask", warm_start=True), torch.tensor([[1.0, 1], [-1, -1]])
    return layer, lambda x: layer([3, 1], G.to_sparse() if sparse else G, torch.hstack([x, 0 * x]))


def cone():
    layer = ConeProjection("mask")
    return layer, lambda x: layer([3, 1], torch.eye(2), [0, 0], [0, 0], x[:, 0])


def equation():
    layer = EquationLayer(lambda z, x: z - x.sqrt() + z.tanh(), 1, "mask", warm_start=True)
    return layer, layer


def dc3():
    layer = DC3Layer(
        lambda y, x: y[:, 1:] - y[:, :1] * x.sqrt(), lambda y, x: y[:, 1:] ** 2 - 1, [0], [0, 0], "mask"
    )
    return layer, lambda x: layer(x, x)


@pytest.fixture(
    params=[graph_layer, lambda: polytope(False), lambda: polytope(True), cone, equation, dc3],
    ids=["graph", "dense", "sparse", "cone", "equation", "dc3"],
)
def work(request):
    """Both passes for one of some batches. A negative entry has no solution."""
    layer, call = request.param()

    def both_passes(number):
        x = torch.linspace(0.5, 2 + number / 4, 3 + number % 2, dtype=torch.float64)[:, None]
        x[number % 3] *= -1 if number % 4 == 0 else 1
        (y := call(x.requires_grad_())).sum().backward()
        return torch.hstack([y.detach(), x.grad.nan_to_num(), layer.solved[:, None]])

    return both_passes


def test_threads(work):
    expected, interval = list(map(work, range(6))), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_data_loaders_worker_that_is_forked_while_a_thread_solves(work):
    expected = list(map(work, range(2)))
    loader = DataLoader(
        range(2), None, collate_fn=work, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    with ThreadPoolExecutor(1) as pool:
        busy = pool.map(work, range(2))
        torch.testing.assert_close([list(loader), list(busy)], [expected] * 2, atol=1e-6, rtol=0)
