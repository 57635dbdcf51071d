"""The QP layer, against the KKT conditions, HiGHS and finite differences."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch.autograd import gradcheck

from graphopt import ModelError
from graphopt.layers import LayerError, PolytopeProjection, QPLayer


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def problems(batch, n, m, p=0, rank=None):
    """Feasible, and bounded even if Q is singular, since q comes from hidden duals."""
    root, G, A, inside = (
        normal(batch, n, n if rank is None else rank),
        normal(batch, m, n),
        normal(batch, p, n),
        normal(batch, n, 1),
    )
    Q = root @ root.mT + (1e-3 if rank is None else 0) * torch.eye(n)
    q = -(Q @ normal(batch, n, 1) + G.mT @ normal(batch, m, 1).relu() + A.mT @ normal(batch, p, 1))[..., 0]
    return [Q, q, G, (G @ inside)[..., 0] + normal(batch, m).abs(), A, (A @ inside)[..., 0]]


def kkt_error(problem, solution):
    (Q, q, G, h, A, b), (z, lam, nu) = problem, (part[..., None] for part in solution)
    slack = h[..., None] - G @ z
    parts = [
        Q @ z + q[..., None] + G.mT @ lam + A.mT @ nu,
        A @ z - b[..., None],
        slack.clamp(max=0),
        lam.clamp(max=0),
        lam * slack.clamp(max=1),
    ]
    return float(torch.cat(parts, dim=-2).abs().max())


def needing_gradients(tensors):
    return [tensor.clone().requires_grad_() for tensor in tensors]


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.integers(1, 14),
    st.integers(0, 25),
    st.integers(0, 5),
    st.sampled_from([None, 0, 1, 3]),
    st.booleans(),
)
def test_every_answer_meets_the_kkt_conditions(seed, n, m, p, rank, degenerate):
    torch.manual_seed(seed)
    problem = problems(6, n, m, p, rank)
    if degenerate:
        # A zero row, every row twice, and each equality again as two inequalities.
        _, _, G, h, A, b = problem
        problem[2:4] = (
            torch.cat([0 * G[:, :1], G, 2 * G, A, -A], 1),
            torch.cat([0 * h[:, :1], h, 2 * h, b, -b], 1),
        )
        problem[4:] = torch.cat([A, A], 1), torch.cat([b, b], 1)
    problem = needing_gradients(problem)
    solution = QPLayer(duals=True)(*problem)
    solution[0].sum().backward()
    assert kkt_error([part.detach() for part in problem], [part.detach() for part in solution]) < 1e-6
    assert all(part.grad.isfinite().all() for part in problem)


@pytest.mark.parametrize("shared", [(), (0,), (2, 3), (0, 2, 4), (0, 1, 2, 3, 4, 5)])
def test_gradients_of_values_and_duals_by_every_argument(shared):
    problem = [
        part[0] if place in shared else part[0] + 0.05 * part
        for place, part in enumerate(problems(3, 4, 6, 1))
    ]
    assert gradcheck(QPLayer(duals=True), needing_gradients(problem))


@pytest.mark.parametrize("left_out", [(2, 3), (4, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize("absent", [None, torch.empty(0)])
def test_constraints_of_either_kind_may_be_left_out(left_out, absent):
    problem = needing_gradients(problems(2, 3, 4, 2))
    assert gradcheck(QPLayer(), [absent if place in left_out else part for place, part in enumerate(problem)])


def test_a_linear_program_has_highs_answer_and_with_smoothing_a_gradient_by_its_cost():
    _, q, G, h, A, b = problems(5, 4, 12, 1, rank=0)
    expected = np.array(
        [
            linprog(*(part.numpy() for part in parts), bounds=(None, None)).x
            for parts in zip(q, G, h, A, b, strict=True)
        ]
    )
    for Q in None, torch.zeros(4, 4):
        assert QPLayer()(Q, q, G, h, A, b).numpy() == pytest.approx(expected)
    assert gradcheck(lambda *rest: QPLayer()(None, *rest), needing_gradients([q, G, h, A, b]))
    slopes = [
        torch.autograd.functional.jacobian(lambda q, layer=layer: layer(None, q, G, h, A, b), q)
        for layer in (QPLayer(), QPLayer(smoothing=30))
    ]
    assert slopes[0].abs().max() < 1e-8 < 1e-3 < slopes[1].abs().max()


def test_each_entry_is_as_accurate_as_alone_whatever_the_scales():
    problem, scales = problems(7, 6, 10, 1), torch.logspace(-9, 9, 7, dtype=torch.float64)
    expected = QPLayer()(*problem)
    Q, q, G, h, A, b = problem
    scaled = (
        scales[:, None, None] * Q,
        scales[:, None] * q,
        G / scales[:, None, None],
        h / scales[:, None],
        A,
        b,
    )
    together = QPLayer()(*scaled)
    assert torch.allclose(together, expected, 1e-9, 1e-9)
    assert all(
        torch.equal(together[entry], QPLayer()(*(part[entry] for part in scaled))) for entry in range(7)
    )


@pytest.fixture
def mixed():
    """Entries 1 to 4 are infeasible, unbounded, not convex and undefined."""
    Q, q = torch.eye(2).repeat(6, 1, 1).double(), torch.ones(6, 2).double()
    G, h = torch.tensor([[1.0, 0], [-1, 0]]).double(), torch.full((6, 2), 0.5).double()
    h[1], Q[2], Q[3, 1, 1], q[4, 0], h[5, 0] = -1, 0, -1, torch.nan, torch.inf
    return needing_gradients([Q, q, G, h])


def test_a_failed_entry_is_named(mixed):
    with pytest.raises(
        LayerError, match=r"entry 1 is infeasible, entry 2 is unbounded, entry 3 ended as failed"
    ) as caught:
        QPLayer()(*mixed)
    assert list(caught.value.statuses) == [1, 2, 3, 4]
    with pytest.raises(LayerError, match="not positive semidefinite"):
        QPLayer()(mixed[0][3], mixed[1][3])


def test_a_masked_entry_gives_zeros_and_no_gradient(mixed):
    layer = QPLayer("mask")
    (z := layer(*mixed)).sum().backward()
    assert layer.statuses == ["optimal", "infeasible", "unbounded", "failed", "evaluation_error", "optimal"]
    assert z[layer.solved].tolist() == [[-0.5, -1]] * 2 and not z[1:5].any()
    assert not any(part.grad[1:5].any() for part in (mixed[0], mixed[1], mixed[3]))
    # Two entries share G, and each adds its part.
    assert mixed[2].grad.tolist() == [[0, 0], [-1, -3]]


def test_types_and_other_kinds_of_argument():
    problem = problems(4, 5, 7, 1, rank=3)
    single = needing_gradients(part.float() for part in problem)
    (z := QPLayer()(*single)).sum().backward()
    assert z.dtype == single[0].grad.dtype == torch.float32
    assert torch.allclose(z.double(), QPLayer()(*problem), atol=1e-3)
    assert QPLayer()(np.eye(2), [1, -2], torch.eye(2, dtype=torch.int64), [0, 0]).tolist() == [-1, 0]
    assert QPLayer()(torch.eye(2), torch.empty(0, 2)).shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((torch.eye(3), torch.ones(2)), r"Q has the shape \(3, 3\), which does not fit q"),
        ((torch.ones(4, 2, 2), torch.ones(3, 2)), r"Q has the shape \(4, 2, 2\), which does not fit q"),
        ((torch.eye(2), torch.ones(2), torch.ones(3, 2)), "G and h must be given together"),
        ((torch.eye(2), torch.ones(2), torch.ones(3, 2), torch.ones(2)), "h has the shape"),
        ((torch.eye(2), torch.ones(1, 1, 2)), "1 axes or one more"),
        ((torch.eye(2, device="meta"), torch.ones(2)), "different devices"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ModelError, match=cause):
        QPLayer()(*arguments)


def test_a_warm_start_changes_no_answer_and_a_changed_argument_is_noticed():
    layer, problem = QPLayer(warm_start=True), problems(8, 10, 20)
    for scale in 0, 0.01, 3:
        problem[1] = (problem[1].detach() + scale * normal(8, 10)).requires_grad_()
        z = layer(*problem)
        assert torch.allclose(z, QPLayer()(*problem))
    problem[2] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrices_give_the_dense_answer_and_gradients(layout):
    problem = problems(1, 6, 8, 1)
    problem = [
        (part[0] * (part[0].abs() > 0.4) if place in (2, 4) else part[0])
        for place, part in enumerate(problem)
    ]
    problem[1], problem[3] = problem[1] + normal(3, 6), problem[3] + 1
    dense = needing_gradients(problem)
    sparse = needing_gradients(
        part.to_sparse(layout=layout) if place % 2 == 0 else part for place, part in enumerate(problem)
    )
    results = [torch.cat(QPLayer(duals=True, smoothing=0.1)(*arguments), 1) for arguments in (dense, sparse)]
    weights = normal(*results[0].shape)
    sum((weights * result).sum() for result in results).backward()
    assert torch.allclose(*results, atol=1e-6)
    assert all(
        torch.allclose(a.grad * (a != 0), b.grad.to_dense(), atol=1e-5)
        for a, b in zip(dense, sparse, strict=True)
    )


def test_five_thousand_sparse_variables():
    """The nearest rising sequence, which SciPy finds by pooling. A pool shares its gradient evenly."""
    from scipy.optimize import isotonic_regression

    n = 5000
    y = (torch.arange(n) / 3 + normal(n)).requires_grad_()
    differences = torch.sparse.spdiags(
        torch.tensor([[1.0], [-1]]).double().expand(2, n), torch.tensor([0, 1]), (n - 1, n)
    )
    x, pooled = (
        PolytopeProjection()(y, differences, torch.zeros(n - 1)),
        isotonic_regression(y.detach().numpy()),
    )
    (x * (weights := normal(n))).sum().backward()
    assert x.detach().numpy() == pytest.approx(pooled.x, abs=1e-4)
    means = np.repeat(
        np.add.reduceat(weights.numpy(), pooled.blocks[:-1]) / pooled.weights, np.diff(pooled.blocks)
    )
    assert np.quantile(np.abs(y.grad.numpy() - means), 0.99) < 1e-4
