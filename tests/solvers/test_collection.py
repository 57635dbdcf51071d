"""SchurSolver against IPOPT on the whole collection, with every answer checked independently."""

from functools import cache

import collection
import cops
import pytest
from checks import kkt_error, relative_kkt_error
from known_problems import SOLVERS
from random_graphs import SHAPES, shaped_graph

from graphopt.solvers import IpoptSolver, SchurSolver

each_variant = pytest.mark.parametrize(
    "solver", [solver for solver in SOLVERS if isinstance(solver(), SchurSolver)]
)


@cache
def outcome(name, solver):
    return collection.solve(name, solver(max_iter=1000))


@each_variant
@pytest.mark.parametrize("name", collection.PROBLEMS)
def test_a_point_called_optimal_passes_the_kkt_check(name, solver):
    found = outcome(name, solver)
    assert found.status != "optimal" or found.kkt_error <= found.kkt_tolerance


@each_variant
def test_it_solves_95_percent_of_what_ipopt_solves(solver):
    by_ipopt = [name for name in collection.PROBLEMS if outcome(name, IpoptSolver).status == "optimal"]
    missed = {name: outcome(name, solver) for name in by_ipopt if not outcome(name, solver).solved}
    assert len(by_ipopt) >= 90
    assert len(missed) <= 0.05 * len(by_ipopt), missed


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("build", cops.OPTIMA)
def test_published_cops_optima(build, solver):
    found = outcome(f"cops_{build.__name__}", solver)
    assert (found.status, found.objective) == ("optimal", pytest.approx(cops.OPTIMA[build], rel=2e-5))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_relative_check_fails_off_the_optimum(shape):
    graph = shaped_graph(shape, "badly_scaled", size=4)
    solution, flat = graph.solve(IpoptSolver()), graph.flatten()

    def passes(dual=solution.dual):
        return relative_kkt_error(flat, dual) <= collection.RELATIVE_TOLERANCE

    assert passes()
    assert not passes(lambda row: 1.1 * solution.dual(row))
    for node in graph.nodes.values():
        for x in node.x.values():
            x.set_value(1.01 * x.value, skip_validation=True)
        assert not passes()
        for x in node.x.values():
            x.set_value(solution.value(x), skip_validation=True)
    assert passes()


def test_the_check_sees_the_rows_and_links_of_scenarios():
    graph = collection.PROBLEMS["two_stage_convex"]()
    flat, dual = collection.flat_with_duals(graph, graph.solve(IpoptSolver()))
    assert kkt_error(flat, dual) < 1e-6
    for spoilt in flat.s.scenario7.cover[2], flat.s.scenario7.links[2]:
        assert kkt_error(flat, lambda row, spoilt=spoilt: dual(row) + 0.01 * (row is spoilt)) > 1e-3
