"""Each layer under PyTorch's transforms, compiler and modes, against plain calls and plain autograd."""

import copy
from functools import partial

import pyomo.environ as pyo
import pytest
import torch
from scipy.sparse import csr_array
from torch.autograd.functional import jacobian
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from graphopt import ModelError, ModelGraph
from graphopt.layers import (
    ConeProjection,
    DC3Layer,
    EquationLayer,
    GraphLayer,
    HalfSpaceProjection,
    LayerError,
    PolytopeProjection,
    QPLayer,
    SparseJacobian,
)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


#: Three calls of two entries. Each layer has no solution where the first number is negative.
X = tensor([[[1.0, 2.0], [0.3, 0.1]], [[2.0, -1.0], [0.7, 3.0]], [[0.2, 1.5], [1.4, 0.4]]])
#: The entries share these.
WEIGHTS = tensor([1.2, 0.7])
ROWS = tensor([[1, 1], [-1, -1]])
FIRST = tensor([1, 0])


def qp():
    layer = QPLayer("mask", duals=True, warm_start=True)

    def call(w, x):
        z, duals, _ = layer(w.diag(), -x, ROWS.to(x), x * FIRST.to(x))
        return z + duals

    return layer, call


def sparse_polytope():
    layer, rows = PolytopeProjection("mask"), ROWS.to_sparse()
    return layer, lambda w, x: layer(w, rows.to(x.device, x.dtype), x * FIRST.to(x))


def half_space():
    layer = HalfSpaceProjection("mask")
    return layer, lambda w, x: layer(x, w * (x[:, :1] > 0), x[:, 0])


def cone():
    layer = ConeProjection("mask")
    return layer, lambda w, x: layer(x, w.diag(), [0, 0], [0, 0], x[:, 0])


def graph():
    model = ModelGraph()
    m = model.add_node("market")
    m.demand, m.x = pyo.Param(mutable=True, initialize=1), pyo.Var(range(2), bounds=(0, 3))
    m.price = pyo.Param(range(2), mutable=True, initialize=1)
    m.balance = pyo.Constraint(expr=sum(m.x.values()) == m.demand)
    m.cost = pyo.Objective(expr=m.price[0] * m.x[0] ** 4 + m.price[1] * m.x[1] ** 2)
    layer = GraphLayer(model, [m.price, m.demand], [m.x], "mask")
    return layer, lambda w, x: layer(w, x[:, 0])[0]


def equation():
    """The weights reach g as parameters do, and not as an argument."""
    weights = []
    layer = EquationLayer(
        lambda z, x: z**3 + 2 * z + z.flip(1) - weights[-1] * x[:, :1].sqrt() - x, 2, "mask", warm_start=True
    )
    return layer, lambda w, x: weights.append(w) or layer(x)


def dc3(sparse=False, method="forward"):
    weights = []

    def equalities(y, x):
        return y[:, 1:] ** 3 + y[:, 1:] - weights[-1][0] * y[:, :1] - x[:, :1].sqrt()

    def objective(y, x):
        return weights[-1][1] * (y - x).square().sum(1)

    jacobians = (
        SparseJacobian(
            [0, 0], [0, 1], lambda y, x: torch.stack([0 * y[:, 0] - weights[-1][0], 3 * y[:, 1] ** 2 + 1], 1)
        ),
        SparseJacobian([0], [1], lambda y, x: torch.ones_like(y[:, :1])),
    )
    options = {"tol": 1e-10, "jacobians": jacobians if sparse else None}
    layer = DC3Layer(equalities, lambda y, x: y[:, 1:] - weights[-1][1], [0], [0, 0], "mask", **options)

    def call(w, x):
        weights.append(w)
        return layer(x[:, 1:], x) if method == "forward" else layer.loss(objective, x[:, 1:], x)[:, None]

    return layer, call


CASES = {
    "qp": qp,
    "sparse": sparse_polytope,
    "half-space": half_space,
    "cone": cone,
    "graph": graph,
    "equation": equation,
    "dc3": dc3,
    "sparse dc3": lambda: dc3(sparse=True),
    "dc3 loss": lambda: dc3(method="loss"),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    layer, call = CASES[request.param]()
    values = torch.stack([call(WEIGHTS, x) for x in X])
    by_weights, by_x = map(torch.stack, zip(*(jacobian(call, (WEIGHTS, x)) for x in X), strict=True))
    assert by_weights.any() and by_x.any()
    return layer, call, values, by_weights, by_x


def close(found, expected):
    assert_close(found, expected, atol=1e-6, rtol=0)


def test_jacobians(case):
    _, call, _, by_weights, by_x = case
    close(jacrev(call, (0, 1))(WEIGHTS, X[0]), (by_weights[0], by_x[0]))
    close(jacobian(call, (WEIGHTS, X[0]), vectorize=True), (by_weights[0], by_x[0]))
    close(vmap(jacrev(call, (0, 1)), (None, 0))(WEIGHTS, X), (by_weights, by_x))


def test_each_call_has_its_own_gradient_by_what_they_share(case):
    _, call, _, by_weights, _ = case
    close(vmap(grad(lambda w, x: call(w, x).sum()), (None, 0))(WEIGHTS, X), by_weights.sum((1, 2)))


def test_gradients_pass_through_vmap(case):
    _, call, values, by_weights, _ = case
    mapped, total = vmap(call, (None, 2), 1), by_weights.sum((0, 1, 2))
    close(grad(lambda w: mapped(w, X.movedim(0, 2)).sum())(WEIGHTS), total)
    found = mapped(w := WEIGHTS.clone().requires_grad_(), X.movedim(0, 2))
    close((found, *torch.autograd.grad(found.sum(), w)), (values.movedim(0, 1), total))


def test_one_vmap_over_the_weights_and_another_over_the_data(case):
    _, call, values, *_ = case
    found = vmap(vmap(call, (None, 0)), (0, None))(torch.stack([WEIGHTS, 2 * WEIGHTS]), X)
    close(found, torch.stack([values, call(2 * WEIGHTS, X.flatten(0, 1)).unflatten(0, (3, 2))]))


def test_a_failure_stays_in_its_own_call(case):
    layer, call, values, by_weights, _ = case
    x = X[:, :1] * tensor([1, -1, 1])[:, None, None]
    found, solved = vmap(lambda x: (call(WEIGHTS, x), layer.solved))(x)
    assert solved.tolist() == [[True], [False], [True]] and layer.solved.tolist() == [True, False, True]
    close(found[::2], values[::2, :1])
    gradients = vmap(grad(lambda w, x: call(w, x).sum()), (None, 0))(WEIGHTS, x)
    close(gradients[::2], by_weights[::2, 0].sum(1))
    assert copy.deepcopy(layer).statuses == layer.statuses


def test_compiled(case):
    layer, call, values, by_weights, _ = case
    torch.compiler.reset()

    @torch.compile(backend="eager")
    def step(w, x):
        found = call(w.exp(), x)
        found.sum().backward()
        return found, layer.solved

    found, solved = step(w := WEIGHTS.log().requires_grad_(), X[0])
    close((found, w.grad), (values[0], WEIGHTS * by_weights[0].sum((0, 1))))
    assert solved.all()


@pytest.mark.parametrize("name", ["qp", "equation"])
def test_a_transform_can_be_compiled(name):
    _, call = CASES[name]()
    torch.compiler.reset()
    function = vmap(jacrev(call), (None, 0))
    close(torch.compile(function, backend="aot_eager")(WEIGHTS, X), function(WEIGHTS, X))


def test_the_default_device_plays_no_part(case):
    _, call, values, by_weights, _ = case
    # A tensor that strays to this device has no numbers, so it stands in for a GPU.
    with torch.device("meta"):
        found = call(w := WEIGHTS.clone().requires_grad_(), X[0])
        close((found, *torch.autograd.grad(found.sum(), w)), (values[0], by_weights[0].sum((0, 1))))


@pytest.mark.parametrize("name", CASES)
def test_a_first_call_within_a_checkpoint(name):
    _, call = CASES[name]()
    w = WEIGHTS.clone().requires_grad_()
    found = torch.autograd.grad(checkpoint(call, w, X[0], use_reentrant=False).sum(), w)
    close(found, torch.autograd.grad(call(w, X[0]).sum(), w))


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_under_autocast_the_answers_are_those_of_float32(device):
    rows, x = torch.randn(3, 2, device=device), torch.randn(8, 3, device=device).bfloat16().requires_grad_()
    root = EquationLayer(lambda z, x: z - (z @ rows.T @ rows / 10 + x).tanh(), 2)
    completion = DC3Layer(lambda y, x: y @ rows - x, lambda y, x: y[:, :1] - 0.1, [0], [0, 0, 0])
    calls = (
        lambda x: PolytopeProjection()(x, A=rows.T.tolist(), b=[0.1, 0.1]),
        lambda x: ConeProjection()(x, rows.T.tolist(), [0, 0], [0, 0, 0], d=0.1),
        lambda x: root(x[:, 1:]),
        lambda x: completion(x[:, :1], x[:, 1:]),
    )
    for call in calls:
        with torch.autocast(device, torch.bfloat16):
            found = call(x)
        expected = call(x.float())
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
    for call in calls[2:]:
        with pytest.raises(ModelError, match="bfloat16 is too coarse"):
            call(x)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_on_a_gpu(case):
    layer, call, values, by_weights, by_x = case
    w, x = WEIGHTS.cuda(), X.cuda()
    close(call(w, x[0]), values[0].cuda())
    close(jacobian(call, (w, x[0]), vectorize=True), (by_weights[0].cuda(), by_x[0].cuda()))
    close(vmap(jacrev(call), (None, 0))(w, x), by_weights.cuda())
    call(w, x[0] * tensor([[1], [-1]]).cuda())
    assert layer.solved.is_cuda and layer.solved.tolist() == [True, False]


def test_an_ensemble_of_equilibrium_models_with_nothing_batched():
    class Residual(torch.nn.Linear):
        def forward(self, z, x):
            return z - torch.tanh(super().forward(z) + x)

    layers = [EquationLayer(Residual(2, 2, dtype=torch.float64), 2) for _ in range(3)]
    stacked, _ = torch.func.stack_module_state(layers)
    found = vmap(grad(lambda weights: functional_call(layers[0], weights, X[0, 1]).sum()))(stacked)
    expected = [torch.autograd.grad(layer(X[0, 1]).sum(), layer.g.weight)[0] for layer in layers]
    close(found["g.weight"], torch.stack(expected))


def test_a_masked_call_leaves_a_shared_gradient_finite():
    def total(w):
        layer = EquationLayer(lambda z, x: z - w * x.sqrt(), 1, "mask")
        return vmap(layer)(tensor([4, -1, 9])).sum()

    assert grad(total)(tensor(3.0)) == 5


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matrices_of_each_kind():
    def total(y, rows):
        return PolytopeProjection()(y, rows, [1, 0])[0]

    for rows in ROWS.to_sparse_csr(), csr_array(ROWS.numpy()):
        close(grad(partial(total, rows=rows))(WEIGHTS), tensor([0.5, -0.5]))
    close(grad(total, 1)(WEIGHTS, ROWS.to_sparse()).to_dense(), grad(total, 1)(WEIGHTS, ROWS))


def test_a_layer_within_an_equation():
    project = HalfSpaceProjection()
    layer = EquationLayer(lambda z, x: z - project(z / 2 + x, [1, 1], 1), 2)
    close(layer(tensor([2, 1])), tensor([1.5, -0.5]))
    close(jacrev(layer)(tensor([2, 1])), tensor([[1, -1], [-1, 1]]))


def test_an_error_counts_the_entries_of_all_the_calls():
    with pytest.raises(LayerError, match="entry 2 is infeasible"):
        vmap(lambda h: QPLayer()(torch.eye(2), [1, 1], ROWS, h))(tensor([[1, 0], [2, 0], [-1, 0]]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_other_derivatives_are_refused():
    def clipped(y):
        return PolytopeProjection()(y, ROWS, [1, 0])

    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jacrev(jacrev(clipped))(WEIGHTS)
    with pytest.raises(NotImplementedError, match="no forward mode"):
        jacfwd(clipped)(WEIGHTS)
