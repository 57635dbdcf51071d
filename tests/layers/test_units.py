"""Problems in awkward units and types, whose answers are known in closed form."""

import io

import numpy as np
import pyomo.environ as pyo
import pytest
import torch
from scipy.sparse import csr_array

from graphopt import ModelError, ModelGraph
from graphopt.layers import ConeProjection, EquationLayer, GraphLayer, PolytopeProjection, QPLayer


def tensor(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def slope(output, argument):
    return torch.autograd.grad(output, argument, retain_graph=True)[0].tolist()


def tracker(scale=1.0):
    graph = ModelGraph()
    node = graph.add_node("n")
    node.p, node.x = pyo.Param(mutable=True, initialize=2.0), pyo.Var(initialize=1.0)
    node.cost = pyo.Objective(expr=((node.x - node.p) / scale) ** 2)
    return graph, node


@pytest.mark.parametrize("scale", [1e-4, 1e6, 1e8])
def test_a_derivative_does_not_depend_on_units(scale):
    graph, node = tracker()
    node.watts = pyo.Var()
    node.conversion = pyo.Constraint(expr=node.watts == scale * node.x)
    p = tensor(2.0)
    x, watts = GraphLayer(graph, [node.p], [node.x, node.watts])(p)
    assert [slope(x, p), slope(watts, p)] == pytest.approx([1, scale], rel=1e-8)
    graph, node = tracker(scale)
    assert slope(GraphLayer(graph, [node.p], [node.x])(p)[0], p) == pytest.approx(1)


def test_outputs_do_not_disturb_the_solve_or_each_other():
    graph, node = tracker()
    p = tensor([20.0, -1.0, 30.0])
    layer = GraphLayer(graph, [node.p], [node.x, node.p * pyo.exp(node.x), pyo.log(node.x), node.x], "mask")
    x, steep, logarithm, twice = layer(p)
    assert layer.statuses == ["optimal", "evaluation_error", "optimal"]
    assert slope(x.sum(), p) == slope(twice.sum(), p) == pytest.approx([1, 0, 1])
    assert slope(steep.sum(), p) == pytest.approx([21 * np.exp(20), 0, 31 * np.exp(30)])
    assert slope(logarithm.sum(), p) == pytest.approx([1 / 20, 0, 1 / 30])
    with pytest.raises(ModelError, match="An output must be a variable"):
        GraphLayer(graph, [node.p], [node])
    node.count = pyo.Var(within=pyo.Integers)
    with pytest.raises(ModelError, match="count is not continuous"):
        GraphLayer(graph, [node.p], [node.x])


def test_rows_that_are_dependent_up_to_float32_rounding():
    generator = torch.Generator().manual_seed(0)
    y, marginals = torch.randn(100, 16, generator=generator), torch.randn(100, 2, 4, generator=generator)
    eye, ones = torch.eye(4), torch.ones(1, 4)
    A = torch.vstack([torch.kron(eye, ones), torch.kron(ones, eye)])
    given = [y, -torch.eye(16), torch.zeros(16), A]
    rounded = PolytopeProjection()(*given, marginals.softmax(2).flatten(1))
    exact = PolytopeProjection()(*(item.double() for item in given), marginals.double().softmax(2).flatten(1))
    assert (rounded - exact).abs().max() < 1e-5
    A = torch.tensor([[0.1, 0.2, 0.3], [0.3, 0.6, 0.9]])
    x = PolytopeProjection()(torch.tensor([1.0, 1, 2]), A=A, b=torch.tensor([1.0, 3]))
    assert x.tolist() == pytest.approx([15 / 14, 16 / 14, 31 / 14])


@pytest.mark.parametrize("stiffness", [1e4, 1e8, 1e12])
def test_a_singular_cost_with_a_wide_spectrum(stiffness):
    q = tensor([stiffness, -1, 1])
    z = QPLayer()(np.diag([stiffness, 1, 0]), q, [[0, 0, -1]], [0])
    assert z.tolist() == pytest.approx([-1, 1, 0], abs=1e-7)
    assert slope(z[1], q) == pytest.approx([0, -1, 0], abs=1e-7)


@pytest.mark.parametrize("size", [1e-9, 1e-4, 1, 1e8])
def test_a_sparse_projection_at_any_size(size):
    y = tensor([size, 3 * size])
    x = PolytopeProjection()(y, csr_array([[1e3, 1e3]]), [2e3 * size])
    assert (x / size).tolist() == pytest.approx([0, 2], abs=1e-7)
    assert slope(x[0], y) == pytest.approx([0.5, -0.5])


@pytest.mark.parametrize("factor", [1, 3])
def test_a_sparse_equality_as_two_inequalities(factor):
    layer = PolytopeProjection()
    x = layer(tensor([3, 1]), csr_array([[1.0, 2], [-factor, -2 * factor]]), [1, -factor])
    assert x.tolist() == pytest.approx([2.2, -0.6])
    torch.save(layer, io.BytesIO())


@pytest.mark.parametrize("form", [np.array, csr_array])
def test_statuses_do_not_depend_on_the_largest_number(form):
    layer, box = QPLayer("mask"), form([[0.0, 1], [0, -1]])
    for Q, q, h, status in [
        ([1e6, -1], [1, 0], [1e3, 1e3], "failed"),
        ([1, 1], [-1e7, 0], [-1e-3, 0], "infeasible"),
        ([1, 1], [1, 0], [-np.inf, 0], "infeasible"),
    ]:
        layer(form(np.diag(Q).astype(float)), q, box, h)
        assert layer.statuses == [status]
    z = layer(None, [-1, -1], form([[1.0, 0], [0, 1], [0, -1]]), [1e8, 1, 0])
    assert z.tolist() == pytest.approx([1e8, 1], rel=1e-9, abs=1e-11 * 1e8)


@pytest.mark.parametrize("ratio", [1e2, 1e3, 1e5, 1e6, 1e7, 1e9])
def test_a_thin_ellipse_is_solved_or_fails_but_is_never_empty(ratio):
    layer = ConeProjection("mask")
    x = layer(tensor([0, 5]), np.diag([ratio, 1]), [0, 0], [0, 0], 1)
    assert x.tolist() == pytest.approx([0, 1]) or (ratio > 1e3 and layer.statuses == ["failed"])


def test_a_nan_gradient_passes_through_the_cone():
    y = tensor([3, 4])
    ConeProjection()(y, np.eye(2), [0, 0], [0, 0], 1).backward(torch.full((2,), torch.nan))
    assert y.grad.isnan().all()


def test_a_second_derivative_is_refused():
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.functional.hessian(lambda q: QPLayer()(np.eye(2), q).square().sum(), tensor([1, 2]))
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.functional.hessian(lambda q: QPLayer()(np.eye(2), q).sum(), tensor([1, 2]))


def test_a_masked_equation_leaves_shared_gradients_finite():
    weight, mixing = tensor(3.0), tensor([[1, 0], [0, 2]])
    layer = EquationLayer(lambda z, x, mixing: z - weight * x.sqrt() @ mixing, 2, "mask")
    layer(tensor([[4, 9], [-1, 1]]), mixing).sum().backward()
    assert weight.grad == 8
    assert mixing.grad.tolist() == [[6, 6], [9, 9]]


def test_roots_are_as_accurate_as_their_type():
    x = torch.linspace(300, 400, 20)[:, None]
    z = EquationLayer(lambda z, x: x * z.exp() - 350, 1)(x)
    assert torch.allclose(z, (350 / x).log(), atol=1e-6)
    assert EquationLayer(lambda z, x: z - x, 1)(torch.tensor([4e-6])).item() == pytest.approx(4e-6)
    with torch.inference_mode():
        z = EquationLayer(lambda z, x: z * x - 1, 1)(torch.tensor([3.0]).double(), start=torch.ones(1))
    assert z.item() == pytest.approx(1 / 3, rel=1e-14)
