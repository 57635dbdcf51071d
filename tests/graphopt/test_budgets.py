"""No default depends on the clock, and a limit that the user gives does."""

import itertools
import time
from dataclasses import replace

import numpy as np
import plants
import pytest

from graphopt.control import Network, simulate, train, verify
from graphopt.control.report import ControllerReport, page
from graphopt.control.training import retraining
from graphopt.control.verification import branching
from graphopt.control.verification.budget import Budget
from graphopt.control.verification.verifier import Verifier

SPARSE_STARTS = [[-0.5, 0], [0, 0], [0.5, 0]]


@pytest.fixture
def overload(monkeypatch):
    """Once this is called, an hour passes between any two readings of the clock."""

    def begin():
        hours = itertools.count()
        for name in "perf_counter", "monotonic", "process_time":
            monkeypatch.setattr(time, name, lambda: 3600.0 * next(hours))

    return begin


@pytest.fixture(scope="module")
def problem():
    """Its sparse starts leave violations between them, so it needs retraining."""
    return plants.oscillator(
        states={"x1": (-4, 4), "x2": (-0.6, 0.6)},
        initial={"x1": (-1, 1), "x2": (-0.6, 0.6)},
        horizon=15,
        terminal="none",
    )


@pytest.fixture(scope="module")
def idle(problem):
    return train(problem, 4, starts=SPARSE_STARTS)


def figures(verdict):
    return verdict.status, verdict.statement, verdict.lower, verdict.upper, verdict.boxes


def test_retraining_removes_violations_between_the_starts(problem, idle):
    dense, unverified = problem.grid(60), train(problem, 4, starts=SPARSE_STARTS, verify=False)
    assert simulate(problem, unverified.controller, dense).violation > 1e-3
    assert idle.verdict.status == "proved" and len(idle.counterexamples)
    assert simulate(problem, idle.controller, dense).violation == 0


def test_training_gives_the_same_controller_on_an_overloaded_machine(problem, idle, overload):
    overload()
    busy = train(problem, 4, starts=SPARSE_STARTS)
    assert busy.seconds > 3600 and idle.rounds > 0 and idle.verdict.status == "proved"
    assert (busy.status, busy.iterations, busy.rounds) == (idle.status, idle.iterations, idle.rounds)
    assert figures(busy.verdict) == figures(idle.verdict)
    np.testing.assert_equal(busy.controller.layers, idle.controller.layers)


def test_only_a_given_time_limit_makes_a_proof_go_by_the_clock(problem, idle, overload):
    expected = verify(problem, idle.controller)
    overload()
    assert figures(verify(problem, idle.controller)) == figures(expected)
    assert verify(problem, idle.controller, time_limit=30).status == "unknown"
    assert verify(problem, idle.controller, time_limit=1e12).status == expected.status == "proved"


def test_a_proof_that_runs_out_of_work_always_stops_at_the_same_box(problem, idle, overload):
    def decide(work):
        return Verifier(problem, idle.controller, np.random.default_rng(0)).decide(work)

    expected = decide(0.2)
    overload()
    assert figures(decide(0.2)) == figures(expected)
    assert expected.status == "unknown" and 0 < expected.boxes < idle.verdict.boxes


def test_a_proof_is_the_same_on_any_number_of_cores(problem, idle, use_cores, monkeypatch):
    monkeypatch.setattr(branching, "_LARGEST_BATCH", 8)
    found = []
    for cores in 1, 3:
        use_cores(cores)
        found.append(figures(verify(problem, idle.controller)))
    assert found[0] == found[1] and found[0][0] == "proved"


def test_retraining_ends_when_its_work_is_spent_unless_there_is_a_time_limit(problem, idle, monkeypatch):
    monkeypatch.setattr(retraining, "_RETRAINING_WORK", 1e-9)
    result = train(problem, 4, starts=SPARSE_STARTS)
    assert (result.status, result.rounds) == ("iteration_limit", 1)
    assert train(problem, 4, starts=SPARSE_STARTS, time_limit=1e9).rounds == idle.rounds > 1


def test_the_size_of_the_problem_decides_whether_a_report_runs_the_nmpc(problem, idle, overload, monkeypatch):
    monkeypatch.setattr(page, "_MOST_NMPC_WORK", 1.0)
    overload()
    assert ControllerReport(problem, idle.controller, idle.verdict, "short").nmpc is not None
    long = replace(problem, horizon=100)
    network = Network.for_problem(long, 1)
    report = ControllerReport(long, network.controller(np.zeros(network.size)), idle.verdict, "long")
    assert report.nmpc is None and "left out" in report.nmpc_failure


def test_a_part_of_a_budget_is_a_share_of_what_is_left_and_is_charged_to_the_whole():
    whole = Budget(work=10)
    whole.spend(2)
    part = whole.part(0.5)
    part.spend(3)
    assert (part.share_used, whole.share_used, part.exhausted) == (0.75, 0.5, False)
    part.spend(1)
    assert part.exhausted and not whole.exhausted
    assert Budget(work=0).exhausted and Budget(seconds=0).exhausted and not Budget().part(0.5).exhausted
