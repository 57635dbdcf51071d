"""Problems on which a layer might call a wrong answer optimal, or a right one a failure."""

import copy

import numpy as np
import pyomo.environ as pyo
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import ortho_group
from torch.autograd import gradcheck

from graphopt import ModelError, ModelGraph
from graphopt.layers import ConeProjection, EquationLayer, GraphLayer, LayerError, QPLayer
from graphopt.solvers.convex import quadratic


def tensor(values):
    return torch.tensor(np.array(values, float), requires_grad=True)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("share", [1e-3, -1e-3])
def test_a_wrong_answer_of_the_active_set_method_is_noticed_and_repaired(monkeypatch, share):
    def mistaken(problem, *arguments, solve=quadratic.solve):
        return solve(problem._replace(h=(1 + share) * problem.h), *arguments)

    monkeypatch.setattr(quadratic, "solve", mistaken)
    for size in 1e-8, 1.0, 1e8:
        z = QPLayer()(np.eye(2), [-size, -3 * size], [[1, 1]], [2 * size])
        assert (z / size).tolist() == pytest.approx([0, 2], abs=1e-7)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("large", [1e6, 1e9, 1e14])
def test_a_large_variable_hides_no_violation_among_the_others(sparse, large):
    G = torch.tensor([[1.0, 1, 0]], dtype=torch.float64)
    z = QPLayer()(np.eye(3), [-1, -3, -large], G.to_sparse() if sparse else G, [3.99])
    assert z.tolist() == pytest.approx([0.995, 2.995, large], rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_many_rows_through_one_point_with_an_ill_conditioned_cost(dtype):
    """The rows leave that point alone, and their rounding may leave none."""
    axes = torch.linalg.qr(normal(60, 8, 8))[0]
    Q, G, point = axes * torch.logspace(0, -5, 8) @ axes.mT, normal(60, 40, 8), normal(60, 8, 1)
    z = QPLayer()(*(part.to(dtype) for part in (Q, normal(60, 8), G, (G @ point)[..., 0])))
    assert (z - point[..., 0]).abs().max() < 1e3 * torch.finfo(dtype).eps ** 0.8


def test_an_answer_that_overflows_its_type_fails():
    with pytest.raises(LayerError, match=r"too large for torch\.float32"):
        QPLayer()(torch.tensor([[1e-30]]), torch.tensor([1e30]))


@pytest.mark.parametrize("ratio", [1e3, 1e6, 1e9])
def test_a_thin_ellipsoid_at_any_angle(ratio):
    """Along its axes, the projection is y / (1 + λa²) for the λ that puts it on the surface."""
    turn, a, y = ortho_group.rvs(3, random_state=0), np.array([ratio, 2, 1]), np.array([1.0, 2, 3])
    multiplier = brentq(lambda each: np.linalg.norm(a * y / (1 + each * a**2)) - 1, 0.1, 10, xtol=1e-15)
    x = ConeProjection()(turn @ y, a[:, None] * turn.T, np.zeros(3), np.zeros(3), 1)
    assert x.numpy() == pytest.approx(turn @ (y / (1 + multiplier * a**2)), abs=1e-14 * ratio)
    assert gradcheck(lambda y: ConeProjection()(y, np.diag(a), np.zeros(3), np.zeros(3), 1), tensor(y))


@pytest.mark.parametrize(
    ("A", "b", "c", "d", "nearest", "slopes"),
    [
        ([[1e8, 0]], [0], [0, 1], 0, [0, 4], [0, 1]),
        ([[1, 0]], [0], [0, 1e8], 0, [3, 4], [1, 1]),
        ([[1, 0], [0, 1]], [-1, -2], [0, 0], 0, [1, 2], [0, 0]),
        ([[1, -1], [2, -2]], [0, 0], [0, 0], 0, [3.5, 3.5], [1, 1]),
        ([[1, 0], [0, 1]], [0, 0], [1, 0], 0, [3, 0], [1, 0]),
    ],
    ids=["narrow", "wide", "point", "line", "ray"],
)
def test_cones_that_are_nearly_or_wholly_flat(A, b, c, d, nearest, slopes):
    (x := ConeProjection()(y := tensor([3, 4]), A, b, c, d)).sum().backward()
    assert x.tolist() == pytest.approx(nearest, abs=1e-5)
    assert y.grad.tolist() == pytest.approx(slopes, abs=1e-5)


def wells(limit=None):
    """Zero is a maximum in x and a minimum in y. The minima have x² = depth, and y = 0."""
    graph = ModelGraph()
    m = graph.add_node("wells")
    m.depth, m.weight = (pyo.Param(mutable=True, initialize=1.0) for _ in range(2))
    m.x, m.y = (pyo.Var(initialize=0, bounds=(limit and -limit, limit)) for _ in range(2))
    m.height = pyo.Expression(expr=m.x**4 / 4 - m.depth * m.x**2 / 2 + m.y**2)
    m.cost = pyo.Objective(expr=m.weight * m.height)
    return graph, m


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("spread", [0, 8])
def test_no_entry_stays_on_a_saddle(limit, spread):
    graph, m = wells(limit)
    layer = GraphLayer(graph, [m.depth, m.weight], [m.x], warm_start=True)
    weights = 10 ** (spread * (2 * torch.rand(16, dtype=torch.float64) - 1))
    sizes = 0.1 + 4 * torch.rand(16, dtype=torch.float64)
    # All start on one. Then zero is the minimum, which becomes a saddle for the lightest entry, and for all.
    for signs in 1, -1, torch.where(weights == weights.min(), 1, -1), 1:
        depth = (signs * sizes).requires_grad_()
        (x,) = layer(depth, weights)
        assert torch.allclose(x.abs(), depth.relu().sqrt(), atol=1e-5)
        assert torch.allclose(
            torch.autograd.grad(x.square().sum(), depth)[0], (depth > 0).double(), atol=1e-4
        )


def test_no_entry_stays_on_a_maximum_along_a_constraint_or_on_a_plateau():
    graph = ModelGraph()
    m = graph.add_node("circle")
    m.slope, m.x, m.y = pyo.Param(mutable=True, initialize=1.0), pyo.Var(initialize=1), pyo.Var(initialize=0)
    m.t = pyo.Var(initialize=0, bounds=(-1, 1))
    m.circle = pyo.Constraint(expr=m.x**2 + m.y**2 == 1)
    m.cost = pyo.Objective(expr=m.slope * (m.x + m.t**3))
    slope = tensor([-1, 1, 1e-7, 3])
    for found in GraphLayer(graph, [m.slope], [m.x, m.t])(slope):
        assert torch.allclose(found, -slope.sign(), atol=1e-5)


def test_an_entry_with_small_values_beside_one_with_large():
    graph = ModelGraph()
    m = graph.add_node("market")
    m.demand, m.x = pyo.Param(mutable=True, initialize=1.0), pyo.Var(range(3), bounds=(0, None))
    m.balance = pyo.Constraint(expr=sum(m.x.values()) == m.demand)
    m.cost = pyo.Objective(expr=m.x[0] ** 2 + 2 * m.x[1] ** 2 + 9 * m.demand * m.x[2])
    demand = tensor([1, 1e-8, 1e-4, 1e8, 2])
    (x,) = GraphLayer(graph, [m.demand], [m.x])(demand)
    assert torch.allclose(x / demand[:, None], tensor([2 / 3, 1 / 3, 0]), atol=1e-6)
    assert torch.allclose(torch.autograd.grad(x[:, 0].sum(), demand)[0], tensor(2 / 3))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m.x.setub(1), "bounds"),
        (lambda m: m.y.fix(1), "fixed"),
        (lambda m: m.weight.set_value(2), "parameter"),
        (lambda m: m.height.set_value(m.x**2), "expression"),
        (lambda m: m.cost.set_sense(pyo.maximize), "expression"),
        (lambda m: m.add_component("cap", pyo.Constraint(expr=m.x**2 <= 1)), "constraints"),
    ],
)
def test_a_graph_that_was_edited_is_refused_and_a_copy_keeps_the_old_one(edit, cause):
    graph, m = wells()
    layer = GraphLayer(graph, [m.depth], [m.x**2])
    kept = copy.deepcopy(layer)
    m.depth = 9
    graph.solve()
    assert layer(4)[0].item() == pytest.approx(4)
    edit(m)
    with pytest.raises(ModelError, match=f"has changed since this layer was made.*{cause}"):
        layer(4)
    assert kept(4)[0].item() == pytest.approx(4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("g", "start", "root"),
    [
        (lambda z: z**2 - 1e-14, [1], [1e-7]),
        (lambda z: z**3, [1], [0]),
        (lambda z: 1e-12 * (torch.exp(z / 0.025) - 1) - 1, [0], [0.025 * np.log(1e12)]),
        (lambda z: z**2 - 1e-6, [0], None),
        (lambda z: z**2 + 1e-12, [1], None),
        (lambda z: (z - 300) ** 2 + 1e-3, [1], None),
        (lambda z: 1e-12 * (torch.exp(z / 0.025) - 1) + 1e-6, [0], None),
        (lambda z: torch.exp(-z), [80], None),
        (lambda z: z + (z > 0.2) - 0.7, [1], None),
        (lambda z: z @ z.new_tensor([[0.1, 0.3], [0.7, 2.1]]) - 1, [0, 0], None),
    ],
    ids=["small", "triple", "steep", "flat", "above", "far", "diode", "fading", "jump", "parallel"],
)
def test_a_root_is_reported_only_where_there_is_one(g, start, root, dtype):
    layer = EquationLayer(g, len(start), "mask")
    z = layer(start=torch.tensor(start, dtype=dtype))
    assert layer.solved.item() == (root is not None)
    assert z.tolist() == pytest.approx(root or [0] * len(start), rel=1e-5)


def test_a_root_that_the_rounding_of_larger_terms_blurs():
    x = torch.linspace(-1e-3, 1e-3, 50)[:, None] * 1e8
    z = EquationLayer(lambda z, x: (z + 3e8) * 1.1 - 3.3e8 - x, 1)(x)
    assert torch.allclose(z, x / 1.1, atol=100)


def test_a_later_solve_in_other_units_leaves_the_derivatives_of_an_earlier_one():
    graph = ModelGraph()
    m = graph.add_node("n")
    m.unit, m.cap = (pyo.Param(mutable=True, initialize=1.0) for _ in range(2))
    m.x = pyo.Var(range(2))
    m.limit = pyo.Constraint(expr=(m.x[0] + m.x[1]) / m.unit <= m.cap)
    m.cost = pyo.Objective(expr=(m.x[0] / m.unit - 3) ** 2 + 3 * (m.x[1] / m.unit - 1) ** 2)
    layer, cap = GraphLayer(graph, [m.unit, m.cap], [m.x]), tensor(1)
    found = [layer(unit, cap)[0][0] / unit for unit in (1e8, 1e-8, 1.0)]
    assert [torch.autograd.grad(x, cap)[0].item() for x in found] == pytest.approx([0.75] * 3)
