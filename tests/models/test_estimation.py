import numpy as np
import pytest
from scipy.integrate import solve_ivp

from graphopt.models import estimation
from graphopt.solvers import IpoptSolver


def integrated(kinetics, temperature, charge, times):
    k = np.exp(kinetics[:3] + kinetics[3:] * (1 - 350 / temperature))
    stoichiometry = np.array([[-1, 0, -2], [1, -1, 0], [0, 1, 0], [0, 0, 1]])
    return solve_ivp(
        lambda _, c: stoichiometry @ (k * [c[0], c[1], c[0] ** 2]), (0, 1), charge, t_eval=times, rtol=1e-8
    ).y.T


@pytest.mark.parametrize(("samples", "noise", "tolerance"), [(10, 0.01, 0.03), (40, 0.0, 1e-3)])
def test_recovers_the_true_parameters(samples, noise, tolerance):
    graph = estimation.graph(data=estimation.synthetic_experiments(30, samples=samples, noise=noise))
    found = graph.solve().value(graph.nodes["fit"].kinetics)
    assert found == pytest.approx(estimation.TRUE_KINETICS, rel=tolerance)


def test_trajectories_agree_with_an_integrator():
    data, graph = estimation.synthetic_experiments(5, seed=1), estimation.graph(5, seed=1)
    solution = graph.solve()
    kinetics = solution.value(graph.nodes["fit"].kinetics)
    found = solution.value(graph.scenarios["batch"]["concentration"])
    times = np.linspace(0, 1, 31)[1:]
    for trajectory, temperature, charge in zip(found, data.temperature, data.charge, strict=True):
        assert trajectory == pytest.approx(integrated(kinetics, temperature, charge, times), abs=5e-3)
    assert solution.objective == pytest.approx(((found[:, 2::3] - data.measured) ** 2).sum() / 5 / 0.01**2)
    assert solution.objective == pytest.approx(estimation.graph(5, seed=1).solve(IpoptSolver()).objective)


def test_main(capsys):
    estimation.main(5)
    assert "synthetic" in capsys.readouterr().out
