import hock_schittkowski
import numpy as np
import pytest
from checks import kkt_error
from known_problems import PROBLEMS, SOLVERS, hanging_chain

from graphopt.solvers import SchurSolver


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("build", PROBLEMS)
def test_known_optimum(build, solver):
    known = build()
    solution = known.graph.solve(solver())
    assert solution.status == "optimal"
    assert solution.objective == pytest.approx(known.objective, rel=known.tolerance)
    assert solution.violation <= 1e-5
    for item, value in known.values:
        assert solution.value(item) == pytest.approx(value, rel=1e-5)
    for item, dual in known.duals:
        assert solution.dual(item) == pytest.approx(dual, rel=1e-5)


@pytest.mark.parametrize("pieces", [1, 3, 7, 20, 33, 41, 66, 199])
def test_the_chain_however_it_is_cut(pieces):
    """With its two ends given, a piece's constraints are dependent at the optimum."""
    solution = hanging_chain(pieces).graph.solve(SchurSolver(max_iter=30))
    assert (solution.status, solution.objective) == ("optimal", pytest.approx(5.06891, rel=1e-4))


def test_restoration_leads_on_to_a_kkt_point():
    restored = 0
    for start in 5 * np.random.default_rng(0).normal(size=(20, 4)):
        graph, phases = hock_schittkowski.build(40, split=False, start=start)[0], []
        solution = graph.solve(SchurSolver(max_iter=300), check=False, callback=phases.append)
        if solution.status == "optimal":
            assert kkt_error(graph.flatten(), solution.dual) < 1e-5
            restored += any(progress.phase == "restoration" for progress in phases)
    assert restored >= 2


def test_a_steep_start_does_not_loosen_the_tolerance():
    graph, _ = hock_schittkowski.build(64, split=False, start=(1e-5, 1e-5, 1e-5))
    solution = graph.solve()
    assert kkt_error(graph.flatten(), solution.dual) < 1e-4


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("number", hock_schittkowski.PROBLEMS)
def test_hock_schittkowski(number, split):
    graph, optimum = hock_schittkowski.build(number, split)
    solution = graph.solve()
    assert solution.status == "optimal"
    tolerance = hock_schittkowski.TOLERANCES.get(number, 1e-6)
    optima = optimum, hock_schittkowski.OTHER_OPTIMA.get(number, optimum)
    assert solution.objective in [pytest.approx(value, rel=tolerance, abs=1e-6) for value in optima]
    assert kkt_error(graph.flatten(), solution.dual) < tolerance * max(1, abs(optimum))
