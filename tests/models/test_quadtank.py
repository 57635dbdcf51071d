from functools import cache

import numpy as np
import pytest
from checks import controller_from_file, kkt_error, tank_score

from graphopt.control import compare, simulate, train
from graphopt.models import quadtank
from graphopt.solvers import IpoptSolver


@cache
def unverified(seed):
    return train(quadtank.problem(), terminal="none", seed=seed, verify=False)


def test_the_plant_and_its_grids_are_the_papers():
    def steady(z):
        return np.tile(47 - np.array(quadtank.FLOWS), (len(z), 1))

    problem = quadtank.problem()
    for starts, points in (problem.training_starts(), 3), (problem.test_starts(), 4):
        run = simulate(problem, steady, starts)
        assert (run.cost, run.violation) == pytest.approx(tank_score(steady, points))


@pytest.mark.parametrize("seed", range(1, 4))
def test_the_saved_controller_has_the_papers_quality(seed, tmp_path):
    result = unverified(seed)
    result.controller.save(tmp_path / "c.json")
    cost, violation = tank_score(controller_from_file(tmp_path / "c.json"))
    assert result.status == "optimal"
    assert 577.28 < cost <= 582.29 and violation <= 1e-4
    assert cost == pytest.approx(result.cost)


def test_training_ends_at_a_kkt_point_and_ipopt_agrees():
    result = unverified(1)
    graph, solution = result.graph, result.solution
    plant, flat = graph.scenarios["plant"], graph.flatten()
    duals = {}
    for name, values in [
        ("dynamics", solution.dual(plant["dynamics"])),
        ("network_layers", solution.dual(plant["network_layers"])),
        ("links", solution.dual(plant.links["pi"])),
    ]:
        for index, row in enumerate(values):
            duals |= zip(flat.plant.component(f"scenario{index}").component(name).values(), row, strict=True)
    assert kkt_error(flat, duals.__getitem__) < 1e-6

    again = graph.solve(
        IpoptSolver(mu_init=1e-8, bound_push=1e-9, bound_frac=1e-9, bound_mult_init_method="mu-based")
    )
    assert (again.status, again.objective) == ("optimal", pytest.approx(solution.objective, rel=1e-6))
    pi = graph.nodes["master"].pi
    np.testing.assert_allclose(again.value(pi), solution.value(pi), atol=1e-2)


def test_ipopt_trains_it_too():
    result = train(quadtank.problem(), terminal="none", solver=IpoptSolver(), verify=False)
    cost, violation = tank_score(result.controller)
    assert result.status == "optimal" and cost <= 582.29 and violation <= 1e-4


def test_the_three_methods_reproduce_the_papers_table():
    nmpc, imitation, deeper, trained = compare(quadtank.problem(), depths=[3], verify=False)
    assert (nmpc.training_cost, nmpc.test_cost) == pytest.approx((582.18, 488.53), abs=0.005)
    assert max(nmpc.training_violation, nmpc.test_violation, trained.training_violation) < 1e-5
    assert (imitation.layers, deeper.layers) == (2, 3)
    assert imitation.training_violation > 0.1 and imitation.test_cost == pytest.approx(488.53, rel=0.02)


def test_by_default_the_controller_is_proved_for_ever_and_settles():
    result = train(quadtank.problem())
    assert (result.verdict.status, result.verdict.scope) == ("proved", "all time")
    assert simulate(quadtank.problem(), result.controller, steps=200).cost <= 585
    # The cost that is reported is still the paper's own, over 20 steps.
    assert (result.cost, 0) == pytest.approx(tank_score(result.controller))
    assert tank_score(result.controller, 13)[1] == 0
