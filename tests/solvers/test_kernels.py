"""Kernels give the same results compiled as they do in Python."""

from pathlib import Path

import hock_schittkowski
import numpy as np
import pyomo.environ as pyo
import pytest
from checks import run_python

from graphopt import LookupTable, ModelGraph
from graphopt.compile.expressions.functions import FUNCTIONS
from graphopt.solvers.ipm.driver import KERNEL
from graphopt.solvers.jit.kernels import KERNELS

SUPPORT = Path(hock_schittkowski.__file__).parent


def use_python(monkeypatch):
    monkeypatch.setattr(KERNEL, "ready", lambda may_compile: False)
    for kernel in KERNELS.values():
        monkeypatch.setattr(kernel, "run", np.errstate(all="ignore")(kernel.__wrapped__))


@pytest.mark.parametrize("number", [7, 39, 65, 77, 100, 118])
@pytest.mark.parametrize("split", [False, True])
def test_the_loop_takes_the_same_steps_either_way(number, split, monkeypatch):
    assert KERNEL.ready()
    compiled = hock_schittkowski.build(number, split)[0].solve()
    use_python(monkeypatch)
    in_python = hock_schittkowski.build(number, split)[0].solve()
    assert compiled.status == in_python.status == "optimal"
    steps = [
        [(line.objective, line.barrier, line.step_length) for line in each.log]
        for each in (compiled, in_python)
    ]
    np.testing.assert_allclose(*steps, rtol=1e-6, atol=1e-9)


def test_an_error_in_a_callback_passes_through_the_kernel():
    assert KERNEL.ready()
    graph = ModelGraph()
    node = graph.add_node("node")
    node.x = pyo.Var(initialize=3)
    node.cost = pyo.Objective(expr=pyo.cosh(node.x))
    with pytest.raises(ZeroDivisionError):
        graph.solve(callback=lambda progress: 1 / (progress.iteration - 2) > 5)
    assert graph.solve().objective == pytest.approx(1)


def test_python_runs_scenarios_tables_and_wide_sums(monkeypatch):
    def objective():
        graph, day = ModelGraph(), pyo.ConcreteModel()
        plant = graph.add_node("plant")
        plant.x = pyo.Var(range(30), initialize=0.1)
        plant.cost = pyo.Objective(expr=pyo.exp(sum(plant.x.values())) + sum(x**2 for x in plant.x.values()))
        day.demand, day.size = pyo.Param(mutable=True, initialize=1.0), pyo.Var()
        day.output = pyo.Var(initialize=9)
        curve = LookupTable([0, 1, 2, 3], [0, 1, 4, 9])
        # The first step leaves the logarithm's domain.
        day.cost = pyo.Objective(expr=day.output - day.demand * pyo.log(day.output) + curve(day.size + 1))
        day.limit = pyo.Constraint(expr=day.output <= day.size + 20)
        graph.add_scenarios("day", day, {"demand": np.linspace(1, 2, 9)}, {"size": plant.x[0]})
        return graph.solve().objective

    compiled = objective()
    use_python(monkeypatch)
    assert objective() == pytest.approx(compiled, rel=1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_function_raises_in_python_where_a_kernel_would_not(name):
    function = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        for x in np.array([-1e300, -2, 0, 2, 1e300, np.inf, np.nan]):
            assert isinstance(function.scalar(*[x] * function.arity), float)


def test_a_small_script_compiles_nothing_and_skips_slow_imports(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    script = """
import sys, hock_schittkowski
print(hock_schittkowski.build(7, False)[0].solve().objective, "scipy.stats" in sys.modules)
"""
    objective, has_statistics = run_python("-c", script, cwd=SUPPORT).stdout.split()
    assert float(objective) == pytest.approx(-(3**0.5)) and has_statistics == "False"
    assert not list(tmp_path.rglob("*.nbc"))
