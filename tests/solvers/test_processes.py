"""Threads, forks and process pools give the serial answers."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyomo.environ as pyo
import pytest
import threadpoolctl
from checks import run_python

from graphopt import ModelGraph
from graphopt.solvers import IpoptSolver, SchurSolver
from graphopt.solvers.native import one_blas_thread


def heated_cube(n, frequency):
    """Its factors are dense enough for SchurSolver to hand them to MUMPS."""
    graph = ModelGraph()
    cells = graph.add_nodes("cell", range(n), range(n), range(n))
    for place, cell in cells.items():
        cell.t, cell.heat = pyo.Var(), pyo.Var(bounds=(-1, 1))
        cell.cost = pyo.Objective(expr=(cell.t - np.sin(frequency * place[0])) ** 2 + pyo.cosh(cell.heat))
    for place, cell in cells.items():
        around = [
            tuple(np.add(place, step).tolist()) for step in np.vstack([np.eye(3), -np.eye(3)]).astype(int)
        ]
        graph.link(6 * cell.t - sum(cells[other].t for other in around if other in cells) == cell.heat)
    return graph


def test_threads_that_build_and_solve_get_the_serial_answers():
    def work(job):
        graph = heated_cube(8, job)
        return [
            graph.solve(solver, warm_start=False).objective for solver in solvers[job % 2 :] + solvers[:1]
        ]

    solvers, jobs = [SchurSolver(), IpoptSolver()], range(4)
    serial, threads = [work(job) for job in jobs], threadpoolctl.threadpool_info()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            assert list(pool.map(work, jobs)) == serial
    finally:
        sys.setswitchinterval(interval)
    assert gc.isenabled() and threadpoolctl.threadpool_info() == threads


WORKERS = """
import multiprocessing, subprocess, sys, threading
import pyomo.environ as pyo
from graphopt import ModelGraph
from graphopt.solvers import IpoptSolver, SchurSolver

def nearest(target, solver=SchurSolver):
    graph = ModelGraph()
    node = graph.add_node("node")
    node.x = pyo.Var(bounds=(0, 2))
    node.cost = pyo.Objective(expr=(node.x - target) ** 2)
    return round(graph.solve(solver()).value(node.x), 5)

def keep_solving():
    while not done.is_set():
        nearest(1, IpoptSolver)

if sys.argv[1] == "child":
    print(nearest(3))
elif __name__ == "__main__":
    found, done = [nearest(1)], threading.Event()
    busy = threading.Thread(target=keep_solving)
    busy.start()
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        done.set()
        found += pool.starmap(nearest, [(0.5, SchurSolver), (1.5, IpoptSolver)])
    busy.join()
    print(*found, subprocess.check_output([sys.executable, __file__, "child"], text=True).strip())
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_the_children_of_a_rank_solve_by_themselves(method, tmp_path):
    (script := tmp_path / "workers.py").write_text(WORKERS)
    run = run_python(script, method, ranks=1)
    assert run.stdout == "1.0 0.5 1.5 2.0\n", run.stderr


def test_the_last_thread_to_finish_gives_the_blas_its_threads_back():
    before = threadpoolctl.threadpool_info()
    one_blas_thread.__enter__()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(one_blas_thread.__exit__).result()
    assert all(library in threadpoolctl.threadpool_info() for library in before)
