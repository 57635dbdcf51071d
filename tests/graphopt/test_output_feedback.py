"""Training from measurements, and without offsets, checked on plants that are simulated here by hand."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

from graphopt import CheckpointError, ModelError
from graphopt.control import (
    Controller,
    ControlProblem,
    compare,
    imitate,
    long_run,
    simulate,
    train,
    write_report,
)
from graphopt.control.model.lqr import derived
from graphopt.control.policy.forward import Layer
from graphopt.control.training.sensed_network import has_memory

NOISE = 0.02


def lags(unit=1.0, **changes):
    """Two lags in a row, with an unknown load. The sensor reads the second, in some unit."""
    statement = {
        "references": {"r": (-0.5 * unit, 0.5 * unit)},
        "parameters": {"load": (-0.3, 0.3)},
        "noise": {"e": (-NOISE * unit, NOISE * unit)},
        "measurements": lambda x, p: {"y": unit * x.b + p.e},
        "track": {"y": "r"},
        "initial": {"a": (-1, 1), "b": (-1, 1)},
    }
    return ControlProblem(
        {"a": (-4, 4), "b": (-4, 4)},
        {"v": (-3, 3)},
        lambda x, u, p: {"a": 0.5 * x.a + 0.5 * (u.v + p.load), "b": 0.6 * x.b + 0.4 * x.a},
        lambda x, u, p: (x.b - p.r / unit) ** 2 + 0.1 * u.v**2,
        integrator="discrete",
        horizon=6,
        **statement | changes,
    )


def quickly(problem, iterations=12, **options):
    options = {"starts": problem.sample(16), "verify": False} | options
    return train(problem, 2, callback=lambda now: now.iteration >= iterations, **options)


def offsets(controller, load, reference, unit=1.0, steps=400, seen=lambda a, b: [b]):
    a, b, loop, errors = 0.8, -0.8, controller.start(), []
    for _ in range(steps):
        (v,) = loop(unit * np.array(seen(a, b)), reference=unit * reference)
        a, b = 0.5 * a + 0.5 * (v + load), 0.6 * b + 0.4 * a
        errors.append(b - reference)
    return np.array(errors)


@pytest.fixture(scope="module")
def tracking():
    return quickly(lags())


@pytest.mark.parametrize(("load", "reference"), [(0.3, -0.5), (-0.3, -0.5), (0.1, 0.4), (0.5, 0.0)])
def test_no_offset_lasts_although_the_cost_would_keep_one(tracking, load, reference):
    # The least steady cost is 0.1 / 1.1 × (reference - load) away from the reference.
    errors = offsets(tracking.controller, load, reference)
    assert abs(errors[29]) < 0.01 and abs(errors[-1]) < 1e-7


def test_the_graph_is_the_loop_that_is_simulated():
    problem = lags(rate_limits={"v": 1.5}, initial_inputs={"v": (0, 0)}, disturbances={"d": (0, 1)})
    result = quickly(problem, 3)
    states = result.solution.value(result.graph.scenarios["plant"]["x"]).reshape(16, -1, 2).swapaxes(0, 1)
    run = simulate(problem, result.controller, result.starts, len(states))
    np.testing.assert_allclose(problem.scales.states.physical(states), run.states[1:], atol=1e-8)


def test_the_sensor_s_unit_does_not_matter(tracking):
    other = quickly(lags(1e5))
    assert other.cost == pytest.approx(tracking.cost, rel=0.03)
    assert abs(offsets(other.controller, 0.3, -0.5, 1e5)[-1]) < 1e-7


def test_states_can_be_tracked_without_measurements():
    result = quickly(lags(measurements=None, noise={}, track={"b": 0.25}, references={"r": 0.25}), 5)
    assert abs(offsets(result.controller, -0.3, 0.25, seen=lambda a, b: [a, b])[-1]) < 1e-7


def test_tracking_wins_over_a_cost_that_pulls_elsewhere():
    problem = lags(track={"y": 1.5}, references={"r": 0.0})
    errors = offsets(quickly(problem).controller, 0.3, 0.0) - 1.5
    assert abs(errors[29]) < 0.02 and abs(errors[-1]) < 1e-7


def unstable(measured):
    return ControlProblem(
        {"a": (-20, 20), "b": (-20, 20)},
        {"v": (-30, 30)},
        lambda x, u, p: {"a": 1.1 * x.a + 0.5 * x.b, "b": 0.9 * x.b + 0.5 * u.v + p.w},
        lambda x, u, p: x.a**2 + x.b**2 + u.v**2,
        integrator="discrete",
        horizon=10,
        initial={"a": (-1, 1), "b": (-1, 1)},
        noise={"w": (-0.2, 0.2), "e": (-0.1, 0.1)},
        measurements=lambda x, p: {"y": x[measured] + p.e},
    )


def test_an_unstable_plant_is_held_nearly_as_cheaply_as_by_kalman_filter_and_lqr():
    A, B, generator = np.array([[1.1, 0.5], [0, 0.9]]), np.array([[0], [0.5]]), np.random.default_rng(0)
    to_go = solve_discrete_are(A, B, np.eye(2), np.eye(1))
    gain = np.linalg.solve(1 + B.T @ to_go @ B, B.T @ to_go @ A)
    ours = theirs = generator.uniform(-1, 1, (500, 2))
    loop = quickly(unstable("a"), starts=None).controller.start()
    estimate, covariance, costs = 0 * ours, np.eye(2) / 3, np.zeros(2)
    for _ in range(50):
        w, e = generator.uniform(-1, 1, (2, 500, 1)) * [[[0.2]], [[0.1]]]
        correction = covariance[0] / (covariance[0, 0] + 0.1**2 / 3)
        estimate = estimate + (theirs[:, :1] + e - estimate[:, :1]) * correction
        u, v = loop(ours[:, :1] + e), -estimate @ gain.T
        ours, theirs = ours @ A.T + u @ B.T + w * [0, 1], theirs @ A.T + v @ B.T + w * [0, 1]
        estimate = estimate @ A.T + v @ B.T
        covariance = A @ (covariance - np.outer(correction, covariance[0])) @ A.T + np.diag([0, 0.2**2 / 3])
        costs += [(ours**2).sum() + (u**2).sum(), (theirs**2).sum() + (v**2).sum()]
    assert 0.99 * costs[1] < costs[0] < 1.05 * costs[1]


def fully_sensed(error=0.005, **changes):
    """Three readings in other units give both states."""
    statement = {
        "noise": {"w": (-0.01, 0.01), "e": (-error, error)},
        "measurements": lambda x, p: {"sum": 50 + 100 * (x.a + x.b + p.e), "b": -x.b, "a": x.a - p.e},
    }
    return replace(unstable("a"), **statement | changes)


def test_readings_that_give_every_state_need_no_memory_and_do_as_well_as_lqr():
    A, B = np.array([[1.1, 0.5], [0, 0.9]]), np.array([[0], [0.5]])
    # Each step is charged on the state that it leads to.
    to_go = solve_discrete_are(A, B, np.eye(2), np.eye(1)) - np.eye(2)
    result = train(problem := fully_sensed(), 2)
    assert result.controller.observer is None and (result.verdict.scope, result.verdict.converges) == (
        "all time",
        True,
    )
    x = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    least, cost = np.einsum("si,ij,sj", x, to_go, x), 0.0
    for _ in range(50):
        u = result.controller(np.column_stack([50 + 100 * x.sum(axis=1), -x[:, 1], x[:, 0]]))
        x = x @ A.T + u @ B.T
        cost += (x**2).sum() + (u**2).sum()
    assert least <= cost < 1.005 * least
    again = quickly(problem, 0, initial_controller=result.controller)
    assert simulate(problem, again.controller).cost == pytest.approx(
        simulate(problem, result.controller).cost, 0.02
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"error": 0.2},
        {"track": {"a": 0.0}},
        {"parameters": {"gain": (0.9, 1.1)}},
        {"measurements": lambda x, p: {"sum": x.a + x.b, "twice": 2 * (x.a + x.b)}},
    ],
)
def test_memory_is_kept_where_it_can_gain_something(changes):
    assert has_memory(derived(fully_sensed(**changes))) and not has_memory(derived(fully_sensed()))


def test_sensors_that_hide_an_unstable_motion_are_named():
    with pytest.raises(ModelError, match="The measurements y do not show every unstable motion"):
        quickly(unstable("b"))


def test_the_long_run_includes_the_memory_and_names_a_target_out_of_reach(tracking):
    late = long_run(lags(), tracking.controller)
    errors = offsets(tracking.controller, 0.0, 0.0, steps=200)
    assert len(late.eigenvalues) == 6 and not late.flags
    assert late.spectral_radius == pytest.approx(errors[-1] / errors[-2], abs=2e-3)
    (flag,) = long_run(lags(), tracking.controller, [[0.8, -0.8, 0.5, -2.9, 0]]).flags
    assert f"y is up to {-offsets(tracking.controller, -2.9, 0.5, steps=60)[-1]:.3g} from" in flag


def test_training_resumes_and_goes_on_from_a_controller(tracking, tmp_path):
    file, seen = tmp_path / "checkpoint.json", []
    stopped = quickly(lags(), 4, checkpoint=file, initial_controller=tracking.controller)
    resumed = quickly(lags(), 5, checkpoint=file)
    assert resumed.resumed and resumed.cost == pytest.approx(stopped.cost, rel=1e-9)
    for other in (
        lags(track={"y": 0.0}),
        lags(measurements=lambda x, p: {"y": x.a}),
        lags(measurements=None, track={}),
    ):
        with pytest.raises(CheckpointError, match="sensors"):
            quickly(other, checkpoint=file)
    train(
        lags(),
        initial_controller=tracking.controller,
        verify=False,
        callback=lambda now: not seen.append(now),
    )
    assert seen[0].controller.fingerprint == tracking.controller.fingerprint


def test_a_controller_without_memory_is_imitated_at_first():
    problem = lags(track={})
    sluggish = Controller(problem.sensed_ports.unscaled(), [Layer(np.array([[-0.2, 0.2]]), np.zeros(1))])
    first = quickly(problem, 0, initial_controller=sluggish)
    assert first.cost == pytest.approx(simulate(problem, sluggish, first.starts).cost, rel=0.1)


def test_reports_and_comparisons_run_a_controller_with_memory(tracking, tmp_path):
    write_report(tmp_path / "report.html", lags(), tracking.controller, tracking.verdict)
    assert "NMPC" in (tmp_path / "report.html").read_text("utf-8")
    ideal, trained = compare(replace(lags(), track={}), 2, starts=4, verify=False)
    assert ideal.method == "NMPC" and ideal.test_cost < trained.test_cost < 3 * ideal.test_cost
    with pytest.raises(ModelError, match="reads the states"):
        imitate(lags())


def test_tracking_settles_under_a_horizon_far_shorter_than_the_plant_needs():
    def dynamics(x, u, p):
        return {"a": 0.95 * x.a + 0.05 * (u.v + p.load), "b": 0.97 * x.b + 0.03 * x.a}

    problem = replace(lags(), horizon=2, dynamics=dynamics)
    controller = train(problem, 2, starts=problem.sample(32), verify=False).controller
    run = simulate(problem, controller, problem.sample(8, seed=1), 1000, {"e": 0})
    assert np.abs(run.states[300:, :, 1] - run.signals[299:, :, 0]).max() < 0.02
