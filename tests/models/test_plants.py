"""The bundled plants beside their NMPC."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from graphopt.control import NMPC, simulate, train
from graphopt.control.model.lqr import derived
from graphopt.control.model.open_loop import OpenLoop
from graphopt.control.model.planning import Planner
from graphopt.models import cartpole, chen_allgower, column, example1, fermenter, reactor


@pytest.mark.parametrize(
    ("module", "terminal", "options"),
    [
        (cartpole, "auto", {}),
        (chen_allgower, "none", {}),
        # The reactor's proof takes a minute, so it is left to the benchmarks.
        (reactor, "none", {"hidden": 4, "verify": False}),
    ],
    ids=["cartpole", "chen_allgower", "reactor"],
)
def test_a_plant_is_safe_and_within_a_percent_of_its_nmpc(module, terminal, options):
    problem = replace(module.problem(), terminal=terminal)
    result, unseen = train(problem, **options), problem.sample(32, seed=5)
    run = simulate(problem, result.controller, unseen)
    assert module is reactor or result.verdict.status == "proved"
    assert run.violation == 0 and run.cost <= 1.01 * simulate(problem, NMPC(problem), unseen).cost


def test_the_fermenter_harvests_nearly_as_much_as_plans_that_know_the_yield():
    problem = fermenter.problem()
    starts, controller = problem.sample(4, seed=5), train(problem, 4, verify=False).controller
    plans = Planner(derived(problem)).plans(starts, problem.horizon)
    most = problem.scales.states.physical(plans.states[:, -1])[:, 0]
    assert plans.solved.all() and -simulate(problem, controller, starts).costs == pytest.approx(
        most, rel=0.02
    )


def test_example_1_defeats_imitation_alone():
    _, imitated, trained = example1.figures(seeds=2)
    assert imitated > 0.1 and max(trained) <= 1e-4
    result = train(example1.problem())
    assert result.cost <= 1e-4 and result.verdict.scope == "all time"


def test_the_column_follows_its_tray_equations():
    def trays(_, x):
        y, reflux, boilup = 1.6 * x / (1 + 0.6 * x), 0.4, 0.6
        liquid = np.where(np.arange(32) < 16, reflux, reflux + 0.4)
        inner = liquid[:-2] * x[:-2] - liquid[1:-1] * x[1:-1] - boilup * (y[1:-1] - y[2:])
        inner[15] += 0.4 * 0.5
        return [boilup * (y[1] - x[0]) / 0.5, *inner / 0.25, 0.8 * x[30] - 0.2 * x[31] - boilup * y[31]]

    problem = column.problem()
    start = problem.start_box.nominal
    exact = solve_ivp(trays, (0, 500), start, "LSODA", t_eval=[50, 500], rtol=1e-10, atol=1e-12).y
    assert simulate(problem, lambda x: np.full(len(x), 2), start).states[-1, 0] == pytest.approx(
        exact[:, 0], abs=1e-6
    )
    # The cost's target is the steady purity at a reflux ratio of 2.
    assert column.vapour(exact[0, 1]) == pytest.approx(0.895814, abs=2e-6)
    assert simulate(problem, lambda x: np.full(len(x), 3), start).states[-1, 0] == pytest.approx(start)


def test_the_column_trains_until_its_cost_stalls():
    problem = column.problem()
    result = train(problem, hidden=3, starts=problem.sample(8), verify=False)
    assert result.status == "stalled"
    start, open_loop = problem.sample(1, seed=1), OpenLoop(problem, foresight=False)
    moves = iter(problem.ports.inputs.physical(open_loop.solve(start, open_loop.guess(start)).inputs[0]))
    least = simulate(problem, lambda x: next(moves), start).cost
    assert least <= simulate(problem, result.controller, start).cost < 1.01 * least
