import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from graphopt import ModelError
from graphopt.layers import DC3Layer, LayerError, SparseJacobian

BOUNDS = [-1.0, -1.0, -np.inf, 0.5], [1.0, 0.6, np.inf, 0.5]
both_ways = pytest.mark.parametrize("sparse", [False, True], ids=["autograd", "sparse"])


def tensor(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def equalities(y, x):
    """The height y₂ of a surface over y₀ and y₁. The bounds hold y₃."""
    return (y[:, 2] ** 3 + y[:, 2] - y[:, 0] * y[:, 3] - y[:, 1] - x[:, 0])[:, None]


def inequalities(y, x):
    return torch.stack([y[:, 0] ** 2 + y[:, 2] ** 2 - x[:, 1], -y[:, 0] - y[:, 1] - 1], dim=1)


def objective(y, x):
    return (y[:, 0] - x[:, 0]) ** 2 + (y[:, 1] - 1) ** 2 - y[:, 2]


def surface(sparse=False, **options):
    def of_equalities(y, x):
        return torch.stack([-y[:, 3], -1 + 0 * y[:, 0], 3 * y[:, 2] ** 2, 1 + 0 * y[:, 0], -y[:, 0]], dim=1)

    def of_inequalities(y, x):
        return torch.hstack([2 * y[:, [0, 2]], -torch.ones_like(y[:, :2])])

    jacobians = (
        SparseJacobian([0] * 5, [0, 1, 2, 2, 3], of_equalities),
        SparseJacobian([0, 0, 1, 1], [0, 2, 0, 1], of_inequalities),
    )
    options = {"partial": [0, 1], "start": np.zeros(4), "bounds": BOUNDS} | options
    return DC3Layer(equalities, inequalities, jacobians=jacobians if sparse else None, **options)


#: Inside the limits, beyond a bound, beyond the curved limit, and beyond two.
Z = [[0.1, 0.2], [0.0, 0.9], [0.9, 0.1], [-0.9, -0.8]]
X = [[0.1, 1.0], [0.0, 1.0], [0.5, 0.8], [0.3, 0.5]]


@both_ways
@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_answers_are_feasible_and_feasible_ones_are_not_moved(sparse, seed):
    rng, layer = np.random.default_rng(seed), surface(sparse)
    z, x = torch.tensor(rng.uniform(-1.5, 1.5, (20, 2))), torch.tensor(rng.uniform([-0.5, 0.3], 1, (20, 2)))
    completed, was_feasible, y = layer.complete(z, x), layer.feasible, layer(z, x)
    assert layer.feasible.all() and not was_feasible.all()
    assert equalities(y, x).abs().max() < 1e-8 and inequalities(y, x).max() < 1e-6
    assert (y.numpy() > np.array(BOUNDS[0]) - 1e-6).all() and (y.numpy() < np.array(BOUNDS[1]) + 1e-6).all()
    assert torch.equal(y[was_feasible], completed[was_feasible])
    assert torch.allclose(completed[:, :2], z.clamp(*torch.tensor(BOUNDS, dtype=z.dtype)[:, :2]), atol=1e-12)


def test_gradients_pass_through_the_completion_and_the_corrections():
    assert torch.autograd.gradcheck(surface(tol=1e-11), (tensor(Z), tensor(X)), fast_mode=True)


def test_sparse_jacobians_give_the_same_answers_and_the_completions_gradient():
    sparse, z, x = surface(True, tol=1e-11), tensor(Z), tensor(X)
    assert torch.allclose(sparse(z, x), surface(tol=1e-11)(z, x), atol=1e-9)
    assert torch.autograd.gradcheck(sparse.complete, (z, x))
    # The corrections' slopes count as constants, which is exact for these two entries' limits.
    assert torch.autograd.gradcheck(sparse, (tensor(Z[:2]), tensor(X[:2])))


def test_gradients_reach_the_functions_parameters():
    def answer(slope):
        layer = DC3Layer(
            lambda y, x: y[:, 1:] - slope * y[:, :1], lambda y, x: y[:, 1:] ** 2 - x, [0], [0, 0], tol=1e-12
        )
        return layer(tensor([[2.0]]), tensor([[4.0]]))

    assert torch.allclose(answer(tensor(4.0)), tensor([[0.5, 2.0]]))
    assert torch.autograd.gradcheck(answer, tensor(4.0), fast_mode=True)


@both_ways
def test_a_correction_is_the_shortest_in_the_units_of_scale(sparse):
    y = surface(sparse, scale=[1.0, 2.0])(tensor([[-0.75, -0.75]]), tensor([[0.0, 9.0]]))
    assert torch.allclose(y[0, :2], tensor([-0.65, -0.35]))


def optimum(x):
    constraints = [
        {"type": "eq", "fun": lambda y: equalities(y[None], x[None].numpy())[0]},
        {"type": "ineq", "fun": lambda y: -inequalities(torch.tensor(y[None]), x[None])[0].numpy()},
    ]
    found = minimize(
        lambda y: objective(y[None], x[None].numpy())[0],
        np.zeros(4),
        bounds=list(zip(*BOUNDS, strict=True)),
        constraints=constraints,
    )
    assert found.success
    return found.fun


def draw(count):
    return torch.rand(count, 2).double() * torch.tensor([1, 0.5]) + torch.tensor([0, 0.5])


def test_the_loss_is_least_where_the_correction_is_the_optimum():
    layer, x, z = surface(True), draw(6), torch.zeros(6, 2).double()
    for _ in range(150):
        (slopes,) = torch.autograd.grad(layer.loss(objective, z.requires_grad_(), x, weight=40).sum(), z)
        z = z.detach() - slopes / 42
    assert objective(layer(z, x), x).tolist() == pytest.approx(list(map(optimum, x)), abs=2e-4)


@both_ways
def test_a_pull_moves_the_aim_of_the_first_correction(sparse):
    layer, x = surface(sparse, tol=1e-11), tensor([[0.0, 9.0]] * 3)
    z, pull = tensor([[0.1, 0.2], [0.1, 0.2], [-0.4, -0.4]]), tensor([[0.1, 0], [0.1, 2], [-1, -0.8]])
    assert torch.allclose(layer(z, x, pull=pull)[:, :2], tensor([[0.2, 0.2], [0.2, 0.6], [-0.6, -0.4]]))
    assert torch.autograd.gradcheck(lambda z, pull: layer(z, x, pull=pull), (z, pull), fast_mode=True)
    mapped = torch.vmap(lambda pull: layer(z, x, pull=pull))(torch.stack([pull, 2 * pull]))
    assert torch.allclose(mapped[1], layer(z, x, pull=2 * pull))
    with pytest.raises(ModelError, match=r"pull must have the shape \(3, 2\)"):
        layer(z, x, pull=pull[0])


def test_with_a_pull_the_loss_is_least_where_z_is_the_optimum():
    layer, x, both = surface(True), draw(6), torch.zeros(2, 6, 2).double()
    for _ in range(50):
        z, pull = both.requires_grad_()
        (slopes,) = torch.autograd.grad(layer.loss(objective, z, x, weight=6, pull=pull).sum(), both)
        both = both.detach() - slopes / 8
    y = layer.complete(both[0], x)
    assert objective(y, x).tolist() == pytest.approx(list(map(optimum, x)), abs=2e-4)


@both_ways
def test_a_network_learns_with_no_labels(sparse):
    layer, unseen = surface(sparse), draw(10)
    network = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)).double()
    optimiser, best, gaps = torch.optim.Adam(network.parameters()), np.mean(list(map(optimum, unseen))), []
    for rates in [], np.linspace(0.05, 0, 50):
        for rate in rates:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.zero_grad()
            layer.loss(objective, network(x := draw(32)), x, weight=2).mean().backward()
            optimiser.step()
        with torch.inference_mode():
            gaps.append(objective(layer(network(unseen), unseen), unseen).mean() - best)
    assert layer.feasible.all() and gaps[0] > 0.5 and 0 < gaps[1] < 0.01


@both_ways
def test_an_entry_that_cannot_be_corrected_is_not_feasible(sparse):
    layer = surface(sparse)
    y = layer(tensor(Z[1:3]), x := tensor([X[1], [0.5, -1.0]]))
    assert layer.feasible.tolist() == [True, False] and layer.violations[1] >= 1
    assert layer.solved.all() and equalities(y, x).abs().max() < 1e-8


@both_ways
def test_an_entry_that_cannot_be_completed_fails(sparse):
    z, x = tensor(Z[:3]), tensor([[np.nan, 1.0], *X[1:3]])
    with pytest.raises(LayerError, match="entry 0"):
        surface(sparse)(z, x)
    layer = surface(sparse, on_failure="mask")
    y = layer(z, x)
    assert layer.feasible.tolist() == [False, True, True] and not y[0].any()
    assert torch.allclose(y[1:], surface(sparse)(z[1:], x[1:]))
    y.sum().backward()
    assert not z.grad[0].any() and z.grad.isfinite().all()
    (pull,) = torch.autograd.grad(layer.loss(objective, z, x, weight=3).sum(), z)
    assert torch.allclose(pull[0], 3 * z[0])


@both_ways
def test_float32(sparse):
    layer = surface(sparse)
    y = layer(tensor(Z).float(), tensor(X).float())
    assert y.dtype == torch.float32 and layer.feasible.all()
    assert torch.allclose(y.double(), surface()(tensor(Z), tensor(X)), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partial": [0]}, "1 equalities cannot complete 2 variables"),
        ({"partial": [0, 0]}, "different places"),
        ({"partial": [0, 4]}, "different places"),
        ({"partial": [0, 3]}, "nor equal to it"),
        ({"scale": [1, 0]}, "positive"),
        ({"bounds": ([0, 0], 1)}, "one number or 4"),
        ({"sparse": True, "partial": [1, 2], "bounds": ([-1, -1, -1, 0], [1, 1, 1, 0])}, "do not determine"),
    ],
)
def test_bad_problems_are_refused(options, message):
    with pytest.raises(ModelError, match=message):
        surface(**options)(tensor(Z)[:, : len(options.get("partial", "zz"))], tensor(X))


def test_shapes_are_checked():
    with pytest.raises(ModelError, match="same batch"):
        surface()(tensor(Z), tensor(X[:2]))
    with pytest.raises(ModelError, match="one number for each entry"):
        surface().loss(lambda y, x: y.sum(), tensor(Z), tensor(X))


def test_mixed_types_and_absent_limits():
    layer = DC3Layer(lambda y, x: y.sum(dim=1, keepdim=True) - x, None, [0], [0.5, 0.5], bounds=(0, None))
    y = layer(torch.tensor([[0.25], [3.0]], dtype=torch.float32), torch.ones(2, 1, dtype=torch.float64))
    assert y.dtype == torch.float64 and y.flatten().tolist() == pytest.approx([0.25, 0.75, 1, 0], abs=1e-6)
