import json
from functools import cache
from pathlib import Path

import pytest
from checks import run_python

SCRIPT = Path(__file__).parents[1] / "support" / "mpi_script.py"


@cache
def reports(ranks):
    run = run_python(SCRIPT, ranks=ranks)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_gets_the_serial_answer(ranks):
    (serial,) = reports(1)
    assert len(reports(ranks)) == ranks
    for report in reports(ranks):
        for name, expected in serial["answers"].items():
            assert report["answers"][name] == pytest.approx(expected, rel=1e-6, abs=1e-6), name


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_fault_in_one_scenario_is_raised_on_every_rank(ranks):
    for report in reports(ranks):
        missing, infeasible = report["errors"]
        assert missing.startswith("2")
        assert "constraint quota of node year[2]" in infeasible


def test_a_serial_solve_does_not_load_mpi():
    code = (
        "import sys, known_problems; known_problems.hs71().graph.solve(); print('mpi4py.MPI' in sys.modules)"
    )
    assert run_python("-c", code, cwd=SCRIPT.parent).stdout.strip() == "False"


def test_ranks_that_built_different_graphs_are_refused():
    for report in reports(2):
        causes = "graphs", "data or weights for harvest", "templates for s", "graphs"
        for cause, message in zip(causes, report["disagreements"], strict=True):
            assert f"The ranks built different {cause}." in message


def test_an_uncaught_exception_on_one_rank_ends_all():
    code = """
import known_problems
from mpi4py import MPI
graph = known_problems.farmer().graph
graph.solve()
assert MPI.COMM_WORLD.rank == 0, "only here"
graph.solve()
"""
    run = run_python("-c", code, ranks=2, cwd=SCRIPT.parent)
    assert run.returncode != 0 and "only here" in run.stderr


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_chosen_scenarios_are_read_without_the_rest(ranks):
    assert [report["wrong reads"] for report in reports(ranks)] == [[]] * ranks


def test_each_method_runs_on_several_ranks():
    for method in "explicit", "lbfgs", "clustering":
        assert reports(3)[0]["answers"][f"{method} is used"] == [1, 1]


def test_ranks_get_even_loads_and_one_thread_each():
    nodes, scenarios, threads = zip(*(report["loads"].values() for report in reports(2)), strict=True)
    assert max(nodes) < 1.02 * min(nodes)
    assert sum(scenarios) == 36 * 37 / 2 and max(scenarios) < 1.06 * min(scenarios)
    assert threads == ([1], [1])


def test_an_exception_before_the_first_solve_ends_all():
    code = """
import os, known_problems
assert os.environ["PMI_RANK"] == "0", "only here"
known_problems.farmer().graph.solve()
"""
    run = run_python("-c", code, ranks=2, cwd=SCRIPT.parent)
    assert run.returncode != 0 and "only here" in run.stderr


def test_an_exception_deep_in_the_solver_ends_all_even_if_the_script_catches_it():
    code = """
import known_problems
from mpi4py import MPI
from graphopt.solvers.linear.ldl import EliminationPlan

def fail(*_):
    raise MemoryError("only here")

if MPI.COMM_WORLD.rank == 1:
    EliminationPlan.factor = fail
try:
    known_problems.farmer().graph.solve()
except MemoryError:
    pass
"""
    run = run_python("-c", code, ranks=2, cwd=SCRIPT.parent)
    assert run.returncode != 0 and "only here" in run.stderr


def test_ranks_take_the_same_matrix_free_steps():
    """With two scenarios, the third rank has none."""
    code = """
import json
from layered_models import steering
from graphopt.solvers import SchurSolver
from graphopt.solvers.comm import Communicator
from graphopt.solvers.schur import SerialSchurSolver

def solved(solver, count):
    solver.reduced_only, graph = True, steering(hidden=(8, 8), count=count)
    solution = graph.solve(solver)
    return solution.status, solution.objective, solution.value(graph.nodes["master"].w).tolist()

comm = Communicator.world()
reports = comm.gather([solved(SchurSolver(), count) for count in (2, 7)])
if comm.rank == 0:
    print(json.dumps([[solved(SerialSchurSolver(), count) for count in (2, 7)], *reports]))
"""
    run = run_python("-c", code, ranks=3, cwd=SCRIPT.parent)
    assert run.returncode == 0, run.stderr
    serial, first, *others = json.loads(run.stdout)
    assert others == [first, first]
    for (status, objective, _), (_, expected, _) in zip(first, serial, strict=True):
        assert status == "stalled" and objective == pytest.approx(expected, rel=5e-3)
