"""Work is spread over the cores, and no answer depends on how many there are."""

import threading

import numpy as np
import pyomo.environ as pyo
import pytest

from graphopt import ModelGraph
from graphopt.compile.blocks import assemble
from graphopt.solvers import SchurSolver, nlp, threads
from graphopt.solvers.convex import batches
from graphopt.solvers.convex.quadratic import Quadratic
from graphopt.solvers.reduced import space


@pytest.fixture
def small_batches(monkeypatch):
    """Cut even a few hundred scenarios into batches that go to the threads."""
    monkeypatch.setattr(nlp, "_SMALLEST_THREADED_BATCH", 0)
    monkeypatch.setattr(assemble, "_MOST_LANES", 32)


def test_the_count_follows_the_affinity_and_the_usual_variables(use_cores, monkeypatch):
    use_cores(6)
    assert threads.thread_count() == 6
    for name, text, count in (
        ("MKL_NUM_THREADS", "x", 6),
        ("OMP_NUM_THREADS", "4,2", 4),
        ("NUMBA_NUM_THREADS", "1", 1),
    ):
        monkeypatch.setenv(name, text)
        assert threads.thread_count() == count


def test_workers_keep_the_order_and_numpys_settings_and_leave_no_thread(use_cores):
    use_cores(3)
    together, before = threading.Barrier(3, timeout=60), threading.active_count()

    def work(item):
        together.wait()
        return item, np.geterr()["over"], threads.thread_count()

    with np.errstate(over="raise"):
        assert list(threads.in_threads(work, range(9))) == [(item, "raise", 1) for item in range(9)]
    with pytest.raises(ZeroDivisionError):
        list(threads.in_threads(lambda item: 1 / item, range(-5, 5)))
    assert threading.active_count() == before


@pytest.mark.parametrize("seed", range(3))
def test_scenarios_get_the_same_answer_to_the_last_bit(seed, use_cores, small_batches):
    def solved(cores):
        use_cores(cores)
        graph, day = ModelGraph(), pyo.ConcreteModel()
        plant = graph.add_node("plant")
        plant.size = pyo.Var(range(2), bounds=(0, 5), initialize=1)
        day.aim = pyo.Param(range(3), mutable=True, initialize=1.0)
        day.size, day.x = pyo.Var(range(2)), pyo.Var(range(3), bounds=(-4, 4), initialize=0.5)
        day.cost = pyo.Objective(expr=sum(pyo.cos(day.x[i]) + (day.x[i] - day.aim[i]) ** 2 for i in range(3)))
        day.balance = pyo.Constraint(expr=day.x[0] * day.size[0] + day.x[1] ** 3 == day.aim[0] + day.size[1])
        day.limit = pyo.Constraint(expr=day.x[2] ** 2 <= day.size[1] * day.x[0] + 1)
        aims = np.random.default_rng(seed).uniform(0.2, 2, (200, 3))
        days = graph.add_scenarios("day", day, {"aim": aims}, {"size": plant.size})
        return graph.solve().value(days["x"])

    alone = solved(1)
    assert np.array_equal(alone, solved(2)) and np.array_equal(alone, solved(5))


@pytest.mark.parametrize("method", ["explicit", "clustering"])
def test_so_do_simulations_on_the_feasible_path(method, use_cores, small_batches, monkeypatch):
    monkeypatch.setattr(space, "_GROUP_LANES", 64)

    def solved(cores):
        use_cores(cores)
        graph, run = ModelGraph(), pyo.ConcreteModel()
        fit = graph.add_node("fit")
        fit.rates = pyo.Var(range(2), bounds=(0, 5), initialize=1)
        run.feed, run.seen = pyo.Param(mutable=True, initialize=1.0), pyo.Param(mutable=True, initialize=1.0)
        run.rates, run.level = pyo.Var(range(2)), pyo.Var(initialize=0.5)
        run.balance = pyo.Constraint(expr=run.rates[0] * run.level + run.rates[1] * run.level**3 == run.feed)
        run.limit = pyo.Constraint(expr=run.level * run.rates[0] <= 2.5)
        run.misfit = pyo.Objective(expr=(run.level - run.seen) ** 2)
        levels = np.random.default_rng(0).uniform(0.2, 1.5, 200)
        data = {"feed": 2 * levels + 0.3 * levels**3, "seen": levels}
        runs = graph.add_scenarios("run", run, data, {"rates": fit.rates})
        solution = graph.solve(SchurSolver(method))
        assert solution.log[1].phase == "reduced"
        return [iteration.objective for iteration in solution.log], solution.value(runs["level"]).tolist()

    assert solved(1) == solved(2) == solved(5)


def test_a_batch_of_qps_gets_the_same_answers_in_pieces_as_one_by_one(use_cores):
    use_cores(3)
    random, count, n = np.random.default_rng(0), 301, 20
    root = random.normal(size=(count, n, n))
    data = random.normal(size=(count, n)), random.normal(size=(1, 30, n)), random.uniform(size=(count, 30))
    problem = Quadratic(root @ root.mT, *data, np.empty((1, 0, n)), np.empty((1, 0)), False, 0.0)
    found = batches.solve(problem, count, np.empty((count, 0), int))
    of_z, of_y = random.normal(size=found.z.shape), np.zeros(found.y.shape)
    dz, _ = batches.adjoint(problem, found, of_z, of_y)
    assert len(batches._pieces(problem, count)) > 1
    for entry in range(0, count, 20):
        one = slice(entry, entry + 1)
        alone = batches.solve(problem.take(one), 1, np.empty((1, 0), int))
        assert np.array_equal(alone.z, found.z[one])
        assert np.array_equal(batches.adjoint(problem.take(one), alone, of_z[one], of_y[one])[0], dz[one])
