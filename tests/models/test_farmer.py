import io
import sys
from contextlib import redirect_stdout
from importlib import import_module

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.optimize import linprog

from graphopt.models import farmer
from graphopt.solvers import IpoptSolver, SchurSolver


@pytest.mark.parametrize("solver", [SchurSolver, IpoptSolver])
def test_published_optimum(solver):
    graph = farmer.graph()
    solution, farm = graph.solve(solver()), graph.nodes["farm"]
    assert solution.objective == pytest.approx(-108390)
    assert solution.value(farm.acres) == pytest.approx([170, 80, 250])
    assert solution.dual(farm.land) == pytest.approx(-275)


def test_synthetic_yields_agree_with_highs():
    count = 25
    yields = farmer.synthetic_yields(count, seed=3)
    # A scenario buys wheat and corn, sells the three crops, and sells beets above the quota.
    trade = [[-1, 0, 1, 0, 0, 0], [0, -1, 0, 1, 0, 0], [0, 0, 0, 0, 1, 1]]
    feed = np.hstack([-np.vstack([np.diag(row) for row in yields]), block_diag(*[trade] * count)])
    expected = linprog(
        np.r_[150, 230, 260, np.tile([238, 210, -170, -150, -36, -10], count) / count],
        np.vstack([np.arange(feed.shape[1]) < 3, feed]),
        np.r_[500, np.tile([-200, -240, 0], count)],
        bounds=[(0, None)] * 3 + ([(0, None)] * 4 + [(0, 6000), (0, None)]) * count,
    )
    for graph in farmer.graph(count, seed=3), farmer.graph(yields=yields.tolist()):
        solution = graph.solve()
        assert solution.objective == pytest.approx(expected.fun)
        assert solution.value(graph.nodes["farm"].acres) == pytest.approx(expected.x[:3], abs=1e-3)


def test_main(capsys):
    farmer.main()
    assert "-108390" in capsys.readouterr().out


@pytest.mark.parametrize("study", ["farmer", "estimation 5", "dispatch 8 3"])
def test_a_serial_study_needs_no_mpi(study, monkeypatch):
    name, *sizes = study.split()
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with redirect_stdout(io.StringIO()) as printed:
        import_module(f"graphopt.models.{name}").main(*map(int, sizes))
    assert printed.getvalue()
