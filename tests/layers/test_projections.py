import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck

from graphopt.layers import ConeProjection, HalfSpaceProjection, LayerError, PolytopeProjection


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_a_half_space_has_its_closed_form():
    y, a, b = normal(20, 3), normal(3), normal(20)
    assert torch.allclose(HalfSpaceProjection()(y, a, b), y - ((y @ a - b).relu() / (a @ a))[:, None] * a)
    assert gradcheck(HalfSpaceProjection(), (y, a, b))
    assert torch.equal(HalfSpaceProjection()(y, 0 * a, 0), y)
    with pytest.raises(LayerError, match="entry 0 is infeasible"):
        HalfSpaceProjection()(y[0], 0 * a, -1)


def test_a_box_and_a_simplex():
    y, identity = normal(9, 4), torch.eye(4, dtype=torch.float64)
    assert torch.allclose(
        PolytopeProjection()(y, torch.cat([identity, -identity]), torch.full((8,), 0.5)), y.clamp(-0.5, 0.5)
    )
    threshold = ((y.sort(descending=True)[0].cumsum(1) - 1) / torch.arange(1, 5)).max(1, keepdim=True)[0]
    assert torch.allclose(
        PolytopeProjection()(y, -identity, torch.zeros(4), torch.ones(1, 4), [1]), (y - threshold).relu()
    )
    assert gradcheck(PolytopeProjection(), (y, normal(2, 4), normal(9, 2), normal(9, 1, 4), normal(1)))


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 5), st.sampled_from([0.01, 1, 30]))
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_a_cone_agrees_with_clarabel(seed, n, m, scale):
    cp = pytest.importorskip("cvxpy", reason="its solvers have no build for Python 3.15")
    torch.manual_seed(seed)
    arguments = [
        part.detach()
        for part in (normal(3, n), scale * normal(3, m, n), normal(3, m), normal(3, n), normal(3))
    ]
    found = (layer := ConeProjection("mask"))(*arguments)
    for entry, (y, A, b, c, d) in enumerate(zip(*(part.numpy() for part in arguments), strict=True)):
        x = cp.Variable(n)
        (problem := cp.Problem(cp.Minimize(cp.norm(x - y)), [cp.norm(A @ x + b) <= c @ x + d])).solve(
            cp.CLARABEL
        )
        assert bool(layer.solved[entry]) == problem.status.startswith("optimal")
        if layer.solved[entry]:
            x = found[entry].numpy()
            assert np.linalg.norm(x - y) == pytest.approx(problem.value, rel=1e-6, abs=1e-6)
            assert np.linalg.norm(A @ x + b) <= c @ x + d + 1e-9 * (1 + scale) * (1 + np.abs(x).max())


def test_a_cone_inside_on_its_side_and_at_its_apex():
    identity = torch.eye(3, dtype=torch.float64)
    cone = [
        part.clone().requires_grad_() for part in (identity[1:], identity[0, 1:], identity[0], identity[0, 1])
    ]
    y = torch.tensor([[6.0, 3, 4], [1, 3, 4], [-6, 3, 4], [1, 0, 0]], dtype=torch.float64, requires_grad=True)
    expected = [[6, 3, 4], [3, 1.8, 2.4], [0, 0, 0], [1, 0, 0]]
    np.testing.assert_allclose(ConeProjection()(y, *cone).detach(), expected, atol=1e-12)
    assert gradcheck(ConeProjection(), (y, *cone))
    assert gradcheck(ConeProjection(), (normal(3), normal(8, 2, 3), normal(8, 2), normal(8, 3), normal(8)))
    with pytest.raises(LayerError, match="entry 1 is infeasible"):
        ConeProjection()(y[0], identity, [0, 0, 0], [0, 0, 0], [1, -1])
