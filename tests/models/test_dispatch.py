from dataclasses import replace

import networkx as nx
import numpy as np
import pytest

from graphopt.models import dispatch
from graphopt.solvers import IpoptSolver


def checked_operation(grid, wind):
    """Solve, check the answer with NumPy and IPOPT, and return the angle differences, spill and shedding."""
    graph = dispatch.graph(case=(grid, wind))
    solution = graph.solve()
    schedule = solution.value(graph.nodes["day_ahead"].schedule)
    output, angle, spill, shed = (
        solution.value(graph.scenarios["real_time"][name]) for name in ("output", "angle", "spill", "shed")
    )
    at = np.eye(len(grid.load))
    incidence = at[grid.ends[:, 0]] - at[grid.ends[:, 1]]
    across = angle @ incidence.T
    supply = output @ at[grid.unit_bus] + (wind - spill) @ at[grid.farm_bus] + shed @ at[grid.short_buses]
    assert supply - grid.load == pytest.approx(grid.susceptance * np.sin(across) @ incidence, abs=1e-6)
    assert (abs(across) <= grid.angle_limit + 1e-7).all()
    for values, most in (schedule, grid.capacity), (output, grid.capacity), (spill, wind):
        assert ((values >= -1e-7) & (values <= most + 1e-7)).all()
    assert schedule.sum() >= grid.load.sum() - wind.sum() / len(wind) - 1e-6
    real_time = output @ grid.fuel_price + (output - schedule) ** 2 @ grid.deviation_price
    cost = grid.curvature @ schedule**2 + np.mean(real_time + dispatch.SHEDDING_PRICE * shed.sum(axis=1))
    assert solution.objective == pytest.approx(cost)
    assert cost == pytest.approx(dispatch.graph(case=(grid, wind)).solve(IpoptSolver()).objective)
    return across, spill, shed


def test_a_few_lines_bind():
    grid, wind = dispatch.synthetic_case(60, 8)
    across, _, _ = checked_operation(grid, wind)
    assert 0.01 < np.mean(abs(across) > grid.angle_limit - 1e-5) < 0.1


def test_any_wind_is_feasible_on_weak_lines():
    grid, _ = dispatch.synthetic_case(40, 1)
    _, spill, shed = checked_operation(
        replace(grid, angle_limit=grid.angle_limit / 100), np.outer([0, 1, 30], np.ones(4))
    )
    assert shed[0].sum() > 0.1
    assert spill[2].sum() > 100


def test_default_size():
    grid, wind = dispatch.synthetic_case(700, 200)
    network = nx.Graph(grid.ends.tolist())
    assert (len(network), network.size(), len(grid.capacity), wind.shape) == (700, 1099, 2100, (200, 70))
    assert nx.is_connected(network)
    assert nx.is_planar(network)


def test_main(capsys):
    dispatch.main(20, 3)
    assert "synthetic" in capsys.readouterr().out
