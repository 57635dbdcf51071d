"""Kernels give the same results compiled as they do in Python."""

from pathlib import Path

import hock_schittkowski
import numpy as np
import pyomo.environ as pyo
import pytest
from checks import run_python
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from graphopt import LookupTable, ModelGraph
from graphopt.compile.expressions.functions import FUNCTIONS
from graphopt.solvers import clock, kernel_cache
from graphopt.solvers.arrays import components
from graphopt.solvers.ipm.driver import KERNEL
from graphopt.solvers.jit.kernels import KERNELS, Kernel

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


SMALL_SOLVES = """
import sys, hock_schittkowski, pyomo.environ as pyo
graph = hock_schittkowski.build(7, {split})[0]
model = pyo.ConcreteModel()
model.x = pyo.Var(bounds=(0, 1))
model.cost = pyo.Objective(expr=(model.x - 3) ** 2)
print({solve}, *sys.modules)
"""


@pytest.mark.parametrize(
    ("split", "solve", "objective"),
    [
        (True, "graph.solve().objective", -(3**0.5)),
        (False, "pyo.SolverFactory('graphopt').solve(model, timelimit=60) and model.cost()", 4),
    ],
)
def test_a_small_script_skips_slow_imports(split, solve, objective):
    found, *modules = run_python(
        "-c", SMALL_SOLVES.format(split=split, solve=solve), cwd=SUPPORT
    ).stdout.split()
    assert float(found) == pytest.approx(objective)
    assert not {"casadi", "numba", "scipy.linalg", "scipy.sparse", "scipy.stats"}.intersection(modules)


def test_blas_has_one_thread_in_a_solve_that_is_the_first_to_import_it(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    script = """
import threadpoolctl
from graphopt.solvers.native import one_blas_thread
with one_blas_thread:
    import scipy.linalg.cython_lapack
    print({each["num_threads"] for each in threadpoolctl.threadpool_info()})
print(scipy.linalg.cython_lapack.__name__)
"""
    assert run_python("-c", script).stdout.split() == ["{1}", "scipy.linalg.cython_lapack"]


def test_compiling_is_announced_and_takes_no_time(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(kernel_cache.config, "CACHE_DIR", str(tmp_path))
    kernel_cache._say_that_it_compiles.cache_clear()
    times = []
    monkeypatch.setattr(kernel_cache, "declare_to_numba", lambda: times.extend([clock.now(), clock.now()]))
    kernel = Kernel(doubled, "(f8,)", {})
    assert kernel.ready() and kernel(2.0) == 4 and "compiling" in caplog.text
    assert times[0] == times[1] < clock.now()


def doubled(x):
    return 2 * x


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_components_are_scipys(edges):
    firsts, seconds = np.array(edges, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), (firsts, seconds)), (30, 30))
    assert components(30, firsts, seconds).tolist() == connected_components(graph, False)[1].tolist()
