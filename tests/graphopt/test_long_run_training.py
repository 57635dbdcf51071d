"""`terminal="auto"`, against Riccati's equation and plain simulations."""

import itertools
import time
from dataclasses import replace

import numpy as np
import plants
import pyomo.environ as pyo
import pytest
from scipy.linalg import solve_discrete_are

from graphopt import ModelError, NoControllerError, maximum
from graphopt.control import Controller, ControlProblem, Network, long_run, simulate, train, verify
from graphopt.control.model.domain import domain_edges
from graphopt.control.model.lifetime import free_states, is_batch
from graphopt.control.model.lqr import derived, settling_law
from graphopt.control.policy.forward import Layer
from graphopt.control.report import ControllerReport
from graphopt.control.training import retraining
from graphopt.control.training.buffers import widened
from graphopt.control.training.counterexamples import CounterexampleSearch
from graphopt.control.training.diagnosis import least_excesses
from graphopt.control.training.lookahead import Lookahead
from graphopt.control.training.network import Frame
from graphopt.models import cartpole, cruise, fermenter, quadtank, reactor


def unstable(**changes):
    statement = {"initial": {"x": (-0.8, 0.8)}, "horizon": 3, "integrator": "discrete"}
    return ControlProblem(
        {"x": (-2, 2)},
        {"u": (-0.25, 0.25)},
        lambda x, u: {"x": 1.25 * x.x + u.u},
        lambda x, u: 0.1 * x.x**2 + u.u**2,
        **statement | changes,
    )


@pytest.fixture(scope="module")
def lasting():
    return train(unstable())


def test_a_short_horizon_gets_the_least_cost_for_all_time():
    problem = replace(plants.linear_quadratic()[0], horizon=2)
    result, starts = train(problem, verify=False), problem.sample(16)
    a, b = np.array([[1, 0.2], [0, 1]]), np.array([[0.02], [0.2]])
    to_go = solve_discrete_are(a, b, np.eye(2), [[0.1]]) - np.eye(2)
    least = np.einsum("si,ij,sj->s", starts, to_go, starts)
    assert simulate(problem, result.controller, starts, 300).costs == pytest.approx(least, rel=2e-3)
    assert result.cost == simulate(problem, result.controller, result.starts).cost
    assert result.hidden == (4,) and result.flags == []


def test_a_limit_holds_long_after_the_horizon(lasting):
    starts = unstable().grid(41)
    assert (lasting.verdict.status, lasting.flags) == ("proved", [])
    assert simulate(unstable(), lasting.controller, starts, 500).violation == 0
    episode = train(unstable(), 2, terminal="none", verify=False)
    assert simulate(unstable(), episode.controller, starts, 30).violation > 1
    assert any("Breaks a limit" in flag for flag in episode.flags)


def test_starts_that_are_lost_only_after_the_horizon_are_named_and_the_rest_are_saved():
    # Beyond x = 1 no input can undo the growth, but the limit is not reached within three steps.
    problem = unstable(initial={"x": (-0.8, 1.1)})
    result = train(problem, 3)
    assert result.verdict.status == "violated"
    assert len(result.diagnosis.hopeless) and result.diagnosis.hopeless.min() > 1
    assert simulate(problem, result.controller, np.linspace(-0.8, 0.9, 18)[:, None], 200).violation == 0


def test_a_report_sets_the_long_run_beside_the_nmpcs(lasting):
    report = ControllerReport(unstable(), lasting.controller, lasting.verdict, "long")
    assert report.long_costs == pytest.approx(
        simulate(unstable(), lasting.controller, report.shown, 30).costs
    )  # With three steps and no terminal cost, the NMPC acts too gently.
    assert report.nmpc_long_costs[-1] > 1.1 * report.long_costs[-1]
    assert b"Cost over 30 steps" in report.html()


@pytest.mark.parametrize(
    ("module", "batch", "free"),
    [
        (quadtank, False, []),
        (cartpole, False, []),
        (reactor, False, []),
        (cruise, False, [3]),
        (fermenter, True, None),
    ],
)
def test_batches_and_free_states_are_recognised(module, batch, free):
    problem = derived(module.problem())
    assert is_batch(problem) is batch
    assert batch or np.flatnonzero(free_states(problem)).tolist() == free


def test_a_free_state_that_heads_for_a_far_bound_is_flagged_and_violates_it():
    road = ControlProblem(
        {"place": (None, 80), "speed": (0, 3)},
        {"push": (-1, 1)},
        lambda x, u: {"place": x.place + x.speed, "speed": x.speed + u.push},
        lambda x, u: (x.speed - 1) ** 2,
        initial={"place": (0, 0), "speed": (0.9, 1.1)},
        horizon=10,
        integrator="discrete",
    )
    late = long_run(road, lambda x: 1 - x[:, 1])
    assert late.flags == ["Runs on: at its last speed, place would pass its bound after about 80 steps."]

    road = replace(road, states={"place": (None, 2000), "speed": (0, 3)})
    holding = Controller(road.ports.unscaled(), [Layer(np.array([[0.0, -1.0]]), np.ones(1))])
    verdict = verify(road, holding)
    assert (verdict.status, verdict.witness.limit) == ("violated", "the upper bound of place")
    assert simulate(road, holding, verdict.witness.start, verdict.witness.step).violation > 0
    assert "runs free" in verdict.statement


def test_starts_from_which_the_plant_overflows_are_named():
    exploding = replace(
        unstable(initial={"x": (-0.5, 1.5)}, horizon=12), dynamics=lambda x, u: {"x": x.x**3 + u.u}
    )
    with pytest.raises(NoControllerError, match="No controller can save") as caught:
        train(exploding, 2, starts=[[-0.5], [0.0], [0.5], [0.9], [1.5]])
    assert caught.value.hopeless.tolist() == [[1.5]]


@pytest.mark.parametrize("bounds", [((1, 3), (-2, 2), -0.5), ((-3, 3), (0.5, 2), 0.0)])
def test_the_cost_to_go_has_the_right_slope_where_the_steady_state_touches_a_limit(bounds):
    # Both rest at x = 1 and u = 0.5. If x is what must be held, one more of it saves half as much of u, once.
    states, inputs, slope = bounds
    problem = ControlProblem(
        {"x": states},
        {"u": inputs},
        lambda x, u: {"x": 0.5 * x.x + u.u},
        lambda x, u: u.u**2,
        horizon=5,
        integrator="discrete",
    )
    law = settling_law(derived(problem))
    assert (*law.state, *law.slope) == pytest.approx((1, slope), abs=1e-5)


def test_buffers_charge_for_nearness_alone_and_at_most_a_hundredth_of_the_cost(lasting):
    problem = derived(replace(unstable(), states={"x": (-2, 0.8)}))
    runs = Lookahead(problem, 40, problem.grid(9), np.full(9, 1 / 9))
    buffers = widened(None, runs, lasting.controller, np.array([-np.inf, 0.05]))
    run = simulate(problem, lasting.controller, runs.starts, runs.steps)
    excesses = run.excesses / problem.limits.scales
    charge = pyo.value(buffers.charge([(limit, value) for (_, _, limit), value in np.ndenumerate(excesses)]))
    assert 0 < charge / 9 <= 0.01 * run.cost
    assert pyo.value(buffers.charge([(0, 0.0), (1, -buffers.widths[1])])) == 0


def test_a_cost_of_absolute_values_comes_close_to_its_linear_program():
    # Fuel is cheap enough that the optimum is full thrust until x = 0.
    problem = ControlProblem(
        {"x": (-2, 2)},
        {"u": (-0.25, 0.25)},
        lambda x, u: {"x": x.x + u.u},
        lambda x, u: abs(x.x) + maximum(0.5 * u.u, -0.5 * u.u),
        initial={"x": (-1, 1)},
        horizon=6,
        integrator="discrete",
    )
    starts = problem.sample(16)
    least = np.maximum(np.abs(starts) - 0.25 * np.arange(1, 5), 0).sum(axis=1) + 0.5 * np.abs(starts[:, 0])
    cost = simulate(problem, train(problem, verify=False).controller, starts, 60).cost
    assert least.mean() <= cost <= 1.02 * least.mean()


def test_smoothing_holds_a_state_that_the_cost_leaves_to_an_uncertain_parameter():
    def spread(weight_penalty):
        problem = ControlProblem(
            {"x": (-2, 2), "heat": (-9, 9)},
            {"u": (-2, 2), "cooling": (-2, 2)},
            lambda x, u, p: {"x": 0.5 * x.x + u.u, "heat": 0.95 * x.heat + 0.1 * p.load - u.cooling},
            lambda x, u, p: x.x**2 + 0.1 * (u.u**2 + u.cooling**2),
            initial={"x": (-1, 1), "heat": (-1, 1)},
            parameters={"load": (-1, 1)},
            horizon=10,
            integrator="discrete",
        )
        controller = train(problem, 2, weight_penalty=weight_penalty, verify=False).controller
        return np.ptp(simulate(problem, controller, steps=100).states[-1, :, 1])

    # With no cooling, the ends lie 4 apart.
    assert spread(None) > 2 and spread(0.01) < 1


def test_a_tank_that_starts_empty_stays_under_its_root():
    problem = ControlProblem(
        {"h": (0, 1)},
        {"q": (0, 1)},
        lambda x, u: {"h": 0.3 * u.q - 0.1 * pyo.sqrt(x.h)},
        lambda x, u: x.h**2,
        dt=1,
        horizon=10,
    )
    assert [edges.tolist() for edges in domain_edges(derived(problem))] == [[0], []]
    run = simulate(problem, train(problem, 3).controller, problem.grid(201), 60)
    assert run.violation == 0 and run.states[-1].max() < 0.01


def test_a_local_minimum_is_not_taken_for_a_start_that_cannot_be_saved():
    # No input at all keeps these limits, but a large one is a local minimum of their excess.
    power = plants.oscillator(constraints=lambda x, u: pyo.inequality(-0.8, x.x2 * u.u, 0.8), horizon=12)
    assert least_excesses(derived(power), power.grid(5), 24, np.inf).max() < 1e-6


@pytest.mark.parametrize("terminal", ["auto", "none"])
def test_a_kink_at_the_optimum_is_no_failure(terminal):
    problem = replace(unstable(), stage_cost=lambda x, u: abs(x.x), initial={"x": (-0.15, 0.15)})
    result = train(problem, 2, terminal=terminal, starts=problem.grid(8), verify=False)
    assert result.status in ("optimal", "acceptable", "stalled")
    assert result.cost < simulate(problem, lambda x: 0 * x, result.starts).cost / 4


@pytest.mark.parametrize("seed", range(5))
def test_weights_are_recovered_from_a_controller_in_other_scales(seed):
    generator, problem = np.random.default_rng(seed), plants.oscillator()

    def framed(problem):
        frame = Frame(generator.normal(size=2), generator.uniform(0.3, 3, 2), np.ones(2, bool))
        return Network.for_problem(problem, (3, 2)).with_frame(frame)

    first, second = framed(problem), framed(replace(problem, initial={"x1": (0, 3), "x2": (-0.2, 0.1)}))
    controller, x = first.controller(generator.normal(size=first.size)), generator.normal(size=(20, 2))
    assert second.controller(second.weights_of(controller))(x) == pytest.approx(controller(x))


def test_training_begins_with_the_initial_controller(lasting):
    seen, x = [], unstable().grid(9)
    train(unstable(), initial_controller=lasting.controller, callback=lambda now: seen.append(now) or True)
    assert seen[0].controller(x) == pytest.approx(lasting.controller(x))
    with pytest.raises(ModelError, match="another plant"):
        train(plants.oscillator(), initial_controller=lasting.controller)
    with pytest.raises(ModelError, match="must be a Controller"):
        train(unstable(), initial_controller=lambda x: x)


@pytest.mark.parametrize(("activation", "gain"), [("relu", -0.15), ("sigmoid", -0.3)])
def test_a_violated_network_of_other_units_is_repaired(activation, gain):
    layers = [Layer(np.array([[1.0], [-1.0]]), np.zeros(2)), Layer(gain * np.array([[1, -1]]), np.zeros(1))]
    weak = Controller(unstable().ports.unscaled(), layers, activation)
    assert simulate(unstable(), weak, steps=30).violation > 1
    assert train(unstable(), 3, initial_controller=weak).verdict.status == "proved"


def test_slow_planning_is_announced_and_ends_with_the_time(monkeypatch):
    # A tenth of a second passes at each reading of the clock, so planning soon runs out of time.
    ticks, seen = itertools.count(), []
    monkeypatch.setattr(time, "perf_counter", lambda: 0.1 * next(ticks))
    result = train(plants.oscillator(horizon=60), time_limit=3, verify=False, callback=seen.append)
    assert (seen[0].phase, seen[0].feasible) == ("planning", False)
    assert result.status == "time_limit" and result.iterations < 30


def test_a_violation_that_only_the_last_verification_finds_is_mended(monkeypatch):
    # The search of the rounds sees nothing, and the estimate sends the controller straight to its verdict.
    monkeypatch.setattr(CounterexampleSearch, "excess", lambda *_: -1.0)
    monkeypatch.setattr(retraining, "is_out_of_reach", lambda *_: True)
    result = train(unstable(initial={"x": (-0.98, 0.98)}), 2, starts=[[-0.05], [0.05]])
    assert result.rounds > 0 and result.verdict.status != "violated"
