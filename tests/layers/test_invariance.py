"""Other units, and bounds that are huge and idle, change no layer's statuses, answers or gradients.

Each test restates a problem with PyTorch's own operations, so that autograd gives the gradients by the
original data. Every entry of a batch gets factors of its own, from 1e-8 to 1e8.
"""

import numpy as np
import pyomo.environ as pyo
import pytest
import torch

from graphopt import ModelGraph
from graphopt.layers import (
    ConeProjection,
    DC3Layer,
    EquationLayer,
    GraphLayer,
    HalfSpaceProjection,
    PolytopeProjection,
    QPLayer,
    SparseJacobian,
)

BATCH = 4
CHANGES = ["variables", "size", "rows", "objective", "idle", "all"]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Change:
    """It draws the factors for one kind of change, and ones for the others."""

    def __init__(self, kind=None):
        self.kind = kind
        self.idle = 10 ** (10 + 20 * float(torch.rand(()))) if kind == "idle" else None

    def factors(self, kind, count):
        exponents = 16 * torch.rand(BATCH, count, dtype=torch.float64) - 8
        return 10 ** (exponents * (self.kind in (kind, "all")))

    def of_variables(self, count):
        return self.factors("variables", count) if self.kind != "size" else self.size().expand(-1, count)

    def size(self):
        return self.factors("size", 1)

    def with_idle_box(self, G, h):
        if self.idle is None:
            return G, h
        box = torch.eye(G.shape[-1]).expand(BATCH, -1, -1)
        return torch.cat([G, box, -box], 1), torch.cat(
            [h, h.new_full((BATCH, 2 * G.shape[-1]), self.idle)], 1
        )


def assert_unchanged(solve, data, kind):
    """`solve(change, *data)` returns the answers in the original units, and the statuses."""
    results = []
    for change in Change(), Change(kind):
        given = [part.clone().requires_grad_() for part in data]
        answers, statuses = solve(change, *given)
        gradients = torch.autograd.grad((answers * torch.arange(1, 1 + answers.shape[1]).cos()).sum(), given)
        results.append((statuses, answers.detach(), torch.hstack([each.flatten(1) for each in gradients])))
    (statuses, *expected), (new_statuses, *found) = results
    assert new_statuses == statuses and statuses.count("optimal") >= BATCH - 1
    for old, new in zip(expected, found, strict=True):
        assert ((new - old).abs() <= 1e-5 * old.abs().amax(dim=1, keepdim=True)).all()


def polytopes(n, m):
    """Two variables have bounds at zero. The last entry is infeasible."""
    G, A, inside = normal(BATCH, m, n), normal(BATCH, 1, n), normal(BATCH, n, 1).abs()
    h = (G @ inside)[..., 0] + normal(BATCH, m).abs()
    G[:, :2], h[:, :2] = -torch.eye(n)[:2], 0.0
    G[-1, -1], h[-1, -1] = -G[-1, -2], -h[-1, -2] - 1
    return G, h, A, (A @ inside)[..., 0]


def restated_rows(change, units, G, h, A, b):
    of_G, of_A = change.factors("rows", h.shape[1]), change.factors("rows", 1)
    G, h = change.with_idle_box(G * of_G[..., None] / units[:, None], h * of_G)
    return G, h, A * of_A[..., None] / units[:, None], b * of_A


@pytest.mark.parametrize("kind", CHANGES)
@pytest.mark.parametrize(("sparse", "rank"), [(False, 5), (False, 2), (False, 0), (True, 5), (True, 0)])
def test_qps(sparse, rank, kind):
    def solve(change, q, *rows):
        units, cost, layer = change.of_variables(5), change.factors("objective", 1), QPLayer("mask")
        rows, *rest = restated_rows(change, units, G, *rows)
        Q = cost[..., None] * (root @ root.mT) / units[:, None] / units[..., None]
        return layer(Q, cost * q / units, rows.to_sparse() if sparse else rows, *rest) / units, layer.statuses

    G, *rest = polytopes(5, 12)
    # The cost is bounded, since it is made of multipliers.
    q = -(G.mT @ normal(BATCH, 12, 1).abs())[..., 0]
    root = normal(BATCH, 5, rank)
    assert_unchanged(solve, [q, *rest], kind)


@pytest.mark.parametrize("kind", ["size", "rows", "idle", "all"])
def test_projections(kind):
    """A distance changes with the units of each variable, so all of them get one factor."""

    def polytope(change, y, *rows):
        size, layer = change.size(), PolytopeProjection("mask")
        return layer(size * y, *restated_rows(change, size, *rows)) / size, layer.statuses

    def half_space(change, y, a, b):
        size, row, layer = change.size(), change.factors("rows", 1), HalfSpaceProjection("mask")
        return layer(size * y, row * a / size, (row * b)[:, 0]) / size, layer.statuses

    def cone(change, y, A, b, c, d):
        size, row, layer = change.size(), change.factors("rows", 1), ConeProjection("mask")
        x = layer(size * y, (row / size)[..., None] * A, row * b, row * c / size, (row * d)[:, 0])
        return x / size, layer.statuses

    y = 3 * normal(BATCH, 4)
    assert_unchanged(polytope, [y, *polytopes(4, 7)], kind)
    assert_unchanged(half_space, [y, normal(BATCH, 4), normal(BATCH, 1)], kind)
    assert_unchanged(
        cone, [y, normal(BATCH, 3, 4), normal(BATCH, 3), normal(BATCH, 4), normal(BATCH, 1)], kind
    )


def market(idle):
    """Three units meet a demand, with a bound, a curved limit and a cost that is not quadratic."""
    graph = ModelGraph()
    m = graph.add_node("market")
    m.demand, m.cost_unit = (pyo.Param(mutable=True, initialize=1.0) for _ in range(2))
    m.price, m.unit = (pyo.Param(range(3), mutable=True, initialize=1.0) for _ in range(2))
    m.row_unit = pyo.Param(range(2), mutable=True, initialize=1.0)
    m.x = pyo.Var(range(3), bounds=lambda m, i: (0, 2 * m.unit[i] if i == 0 else idle))
    x = [m.x[i] / m.unit[i] for i in range(3)]
    m.balance = pyo.Constraint(expr=m.row_unit[0] * sum(x) == m.row_unit[0] * m.demand)
    m.limit = pyo.Constraint(
        expr=(idle and -idle, m.row_unit[1] * (x[1] ** 2 + x[2] ** 2), 9 * m.row_unit[1])
    )
    m.cost = pyo.Objective(
        expr=m.cost_unit * sum(m.price[i] * x[i] ** 2 + pyo.exp(x[i] / 2) for i in range(3))
    )
    return graph, m


MARKETS = [
    torch.tensor([[2.0], [5.0], [6.1], [7.0]], dtype=torch.float64),
    torch.tensor([[1, 2, 3], [0.5, 2, 3], [1, 1, 5], [1, 1, 1]], dtype=torch.float64),
]


@pytest.mark.parametrize("kind", CHANGES)
def test_graphs(kind):
    def solve(change, demand, price):
        graph, m = market(change.idle)
        layer = GraphLayer(
            graph, [m.demand, m.price, m.unit, m.row_unit, m.cost_unit], [m.x, m.balance], "mask"
        )
        units, rows, cost = change.of_variables(3), change.factors("rows", 2), change.factors("objective", 1)
        x, dual = layer(demand[:, 0], price, units, rows, cost[:, 0])
        return torch.hstack([x / units, dual[:, None] * rows[:, :1] / cost]), layer.statuses

    assert_unchanged(solve, MARKETS, kind)


@pytest.mark.parametrize("kind", CHANGES)
def test_a_solutions_derivatives(kind):
    def derivatives(change, entry):
        graph, m = market(change.idle)
        units, rows, cost = (
            each[0].numpy()
            for each in (change.of_variables(3), change.factors("rows", 2), change.factors("objective", 1))
        )
        m.demand, m.cost_unit = MARKETS[0][entry].item(), cost.item()
        for parameter, values in (m.price, MARKETS[1][entry]), (m.unit, units), (m.row_unit, rows):
            parameter.store_values(dict(enumerate(values.tolist())))
        solution = graph.solve()
        rates = solution.derivative(m.demand)
        gradients = solution.gradient([m.demand, m.price], values=[(m.x, [1, 2, 4] / units)])
        return rates.value(m.x) / units, [rates.dual(m.balance) * rows[0] / cost[0]], np.hstack(gradients)

    for entry in range(3):
        for old, new in zip(derivatives(Change(), entry), derivatives(Change(kind), entry), strict=True):
            assert new == pytest.approx(old, abs=1e-5 * np.abs(old).max())


@pytest.mark.parametrize("kind", ["variables", "size", "rows", "all"])
def test_equations(kind):
    def circuit(z, source, units, rows):
        """A diode and a resistor. A source that draws current from the diode leaves no root."""
        voltage, current, drop = (z / units).T
        diode = 1e-12 * (torch.exp(voltage / 0.025) - 1) - current
        supply = source[:, 1] * (voltage + drop) + (1 - source[:, 1]) * current - source[:, 0]
        return rows * torch.stack([diode, drop - 1e3 * current, supply], dim=1)

    def solve(change, level):
        units, layer = change.of_variables(3), EquationLayer(circuit, 3, "mask")
        source = torch.hstack([level, torch.tensor([[1], [1], [0], [0]])])
        return layer(source, units, change.factors("rows", 3)) / units, layer.statuses

    assert_unchanged(solve, [torch.tensor([[5.0], [0.2], [5e-6], [-1e-6]], dtype=torch.float64)], kind)


@pytest.mark.parametrize("kind", ["variables", "size", "rows", "idle", "all"])
@pytest.mark.parametrize("sparse", [False, True], ids=["autograd", "sparse"])
def test_dc3(sparse, kind):
    """The bounds and `scale` belong to the layer, so the entries share the variables' units."""

    def solve(change, z, x):
        units, rows = change.of_variables(3)[0], change.factors("rows", 3)

        def functions(y, x):
            a, b, c = (y / units).T
            return x[:, 2:] * torch.stack(
                [c**3 + c - a / 2 - b - x[:, 0], a**2 + c**2 - x[:, 1], -a - b - 1], 1
            )

        def slopes(y, x):
            a, _, c = (y / units).T
            one = torch.ones_like(a)
            values = torch.stack([-one / 2, -one, 3 * c**2 + 1, 2 * a, 2 * c, -one, -one], 1)
            return values * x[:, [2, 2, 2, 3, 3, 4, 4]] / units[[0, 1, 2, 0, 2, 0, 1]]

        jacobians = (
            SparseJacobian([0, 0, 0], [0, 1, 2], lambda y, x: slopes(y, x)[:, :3]),
            SparseJacobian([0, 0, 1, 1], [0, 2, 0, 1], lambda y, x: slopes(y, x)[:, 3:]),
        )
        layer = DC3Layer(
            lambda y, x: functions(y, x)[:, :1],
            lambda y, x: functions(y, x)[:, 1:],
            [0, 1],
            np.zeros(3),
            bounds=(np.array([-units[0], -units[1], 0.0]), change.idle),
            scale=units[:2],
            jacobians=jacobians if sparse else None,
        )
        y = layer(z * units[:2], torch.hstack([x, rows])) / units
        assert layer.feasible.all()
        return y, layer.statuses

    z = torch.tensor([[0.1, 0.2], [0.0, -0.9], [0.9, 0.1], [-0.9, -0.8]], dtype=torch.float64)
    x = torch.tensor([[0.1, 1.0], [0.0, 1.0], [0.5, 0.8], [1.3, 0.9]], dtype=torch.float64)
    assert_unchanged(solve, [z, x], kind)
