"""Constraints, moves, signals and terminal laws, each against a plain simulation or a known law."""

import numpy as np
import plants
import pyomo.environ as pyo
import pytest
from scipy.linalg import solve_discrete_are

from graphopt import ModelError, NoControllerError
from graphopt.control import NMPC, Controller, ControlProblem, local_law, long_run, simulate, train
from graphopt.models import chen_allgower


def integrator(stage_cost=lambda x, u: x.x**2, **changes):
    statement = {
        "states": {"x": (-3, 3)},
        "inputs": {"u": (-2, 2)},
        "dynamics": lambda x, u, *p: {"x": x.x + u.u},
        "initial": {"x": (-1, 1)},
        "horizon": 4,
        "integrator": "discrete",
    }
    return ControlProblem(stage_cost=stage_cost, **statement | changes)


def test_a_nonlinear_path_constraint_is_kept_and_used():
    def power(x, u):
        return np.max(np.abs(x[1:, :, 1] * u[:, :, 0]))

    free = simulate(plants.oscillator(), NMPC(plants.oscillator()), [[1, 1]])
    assert power(free.states, free.inputs) > 1.2
    problem = plants.oscillator(
        constraints=lambda x, u: {"power": pyo.inequality(-0.8, x.x2 * u.u, 0.8)}, horizon=12
    )
    result = train(problem, hidden=6, terminal="none")
    run = simulate(problem, result.controller, problem.grid(40))
    assert result.verdict.status == "proved" and 0.75 < power(run.states, run.inputs) <= 0.8


@pytest.mark.parametrize(
    "changes",
    [
        {"states": {"x": (-3, 0.5)}, "soft": {"x": 3}},
        {"constraints": lambda x, u: {"top": x.x <= 0.5}, "soft": {"top": 3}},
    ],
)
def test_a_soft_limit_is_traded_against_the_cost(changes):
    problem = integrator(lambda x, u: (x.x - 1) ** 2, **changes)
    result = train(problem, hidden=3, terminal="none")
    run = simulate(problem, result.controller)
    # (x − 1)² + 3 (x − 0.5)² is least at 0.625.
    assert run.states[1:] == pytest.approx(0.625, abs=0.01) and run.violation == 0
    assert run.cost == pytest.approx(4 * 0.1875, rel=1e-3)


def test_a_rate_limit_holds_on_the_first_move_and_is_used(tmp_path):
    problem = integrator(rate_limits={"u": 0.25}, initial_inputs={"u": (-0.2, 0.2)}, horizon=8)
    train(problem).controller.save(tmp_path / "c.json")
    controller, starts = Controller.load(tmp_path / "c.json"), problem.sample(32)
    run = simulate(problem, controller, starts)
    moves = np.diff(run.inputs[:, :, 0], axis=0, prepend=starts[None, :, 1])
    assert 0.249 < np.abs(moves[0]).max() <= np.abs(moves).max() <= 0.25 + 1e-15
    assert run.cost < 1.02 * simulate(problem, NMPC(problem), starts).cost
    assert abs(controller([100.0], previous=[1.5])[0] - 1.5) <= 0.25
    with pytest.raises(ModelError, match="needs previous="):
        controller([0.0])


def test_a_move_penalty_charges_the_first_move():
    problem = integrator(move_penalty={"u": 10}, horizon=2)
    assert simulate(problem, lambda x, previous: previous + 0.5, [[0, -0.5]]).cost == 0.25 + 2 * 2.5
    # (1 + u)² + 10 (u − 0.1)² is least at 0.
    assert NMPC(integrator(move_penalty={"u": 10}, horizon=1))([1], previous=0.1) == pytest.approx(
        0, abs=1e-6
    )


def test_step_k_uses_reference_k():
    profile = [0.5, -0.5, 1.0, 0.0]
    problem = integrator(lambda x, u, p: (x.x - p.r) ** 2, references={"r": (-1, 1)}, profiles={"r": profile})
    result = train(problem, verify=False)
    assert simulate(problem, result.controller, [[0.3]]).states[1:, 0, 0] == pytest.approx(profile, abs=0.02)
    run = simulate(problem, lambda x, reference: reference - x, [[0.3]], 6, {"r": [0.1, 0.2, 0.3]})
    assert run.states[1:, 0, 0] == pytest.approx([0.1, 0.2, 0.3, 0.3, 0.3, 0.3]) and run.cost < 1e-20


def test_a_disturbance_is_seen_and_a_parameter_is_not():
    def final_error(kind):
        problem = integrator(
            lambda x, u, p: x.x**2,
            dynamics=lambda x, u, p: {"x": x.x + u.u + p.w},
            horizon=1,
            **{kind: {"w": (-0.5, 0.5)}},
        )
        controller = train(problem, terminal="none").controller
        return controller, np.abs(simulate(problem, controller).states[-1]).max()

    (seeing, small), (blind, large) = final_error("disturbances"), final_error("parameters")
    assert small < 0.02 and large == pytest.approx(0.5, abs=0.02)
    assert seeing([[0.2], [0.1]], disturbance=0.3)[:, 0] == pytest.approx([-0.5, -0.4], abs=0.01)
    assert blind([0.2]) == pytest.approx(-0.2, abs=0.01)
    with pytest.raises(ModelError, match="takes no disturbance"):
        blind([0.2], disturbance=0.3)


def test_the_local_law_is_riccatis_about_a_computed_steady_state():
    a, b, q = np.array([[1, 0.2], [0, 0.9]]), np.array([[0.02], [0.2]]), np.diag([1, 0.5])
    problem = ControlProblem(
        {"p": (0, 10), "v": (-1, 1)},
        {"u": (-5, 5)},
        lambda x, u: {"p": x.p + 0.2 * x.v + 0.02 * (u.u - 1), "v": 0.9 * x.v + 0.2 * (u.u - 1)},
        lambda x, u: (x.p - 4) ** 2 + 0.5 * x.v**2 + 0.1 * (u.u - 1) ** 2,
        horizon=5,
        integrator="discrete",
    )
    law, to_go = local_law(problem), solve_discrete_are(a, b, q, [[0.1]])
    assert [*law.state, *law.input] == pytest.approx([4, 0, 1], abs=1e-5)
    assert law.root.T @ law.root == pytest.approx(to_go - q, rel=1e-3)
    assert law.gain == pytest.approx(-np.linalg.solve(0.1 + b.T @ to_go @ b, b.T @ to_go @ a), rel=1e-3)
    angles = np.linspace(0, 7, 500)
    rim = np.linalg.solve(law.root, np.sqrt(law.level) * np.array([np.cos(angles), np.sin(angles)]))
    assert 0.85 < max(np.abs(((a + b @ law.gain) @ rim)[1]).max(), (law.gain @ rim).max() / 4) <= 1


def test_lqr_makes_a_short_horizon_settle_and_imposes_a_set_that_is_in_reach():
    problem = plants.oscillator(horizon=4, terminal="none")
    assert "Drifts" in " ".join(long_run(problem, train(problem, 4, verify=False).controller).flags)
    result = train(problem, 4, terminal="lqr")
    assert np.abs(simulate(problem, result.controller, steps=150).states[-1]).max() < 2e-3
    closed_loop = long_run(problem, result.controller).spectral_radius
    assert closed_loop == pytest.approx(0.89, abs=0.02)
    assert (
        local_law(plants.oscillator()).imposed
        and not local_law(plants.oscillator(horizon=1, initial=None)).imposed
    )


def test_hopeless_starts_are_told_from_those_that_the_network_fails():
    problem = chen_allgower.problem()
    with pytest.raises(NoControllerError, match=r"No controller can save 1 start: \(x1 = 0.3, x2 = 0.3\)"):
        train(problem, starts=np.vstack([problem.grid(3), [0.3, 0.3]]))
    # One unit gives a monotone law, and this plant needs a wavy one.
    wavy = integrator(
        states={"x": (-1, 1)}, dynamics=lambda x, u: {"x": 2 * pyo.cos(6 * x.x) + u.u}, horizon=1
    )
    with pytest.raises(NoControllerError, match="larger network") as caught:
        train(wavy, hidden=1, terminal="none")
    assert len(caught.value.savable) and not len(caught.value.hopeless)


def test_a_nearly_empty_tank_stays_under_its_root():
    problem = plants.draining_tank()
    result = train(problem, hidden=3)
    levels = simulate(problem, result.controller, problem.grid(5000)).states
    assert result.verdict.status == "proved" and levels.min() >= 0.01
    emptied = simulate(problem, lambda x: 0 * x, [[0.02], [1.5]], steps=2)
    assert emptied.violation == np.inf and emptied.defined.tolist() == [False, True]


def test_one_failed_implicit_step_spoils_no_other_start():
    problem = ControlProblem(
        {"x": None}, {"u": (0, 1)}, lambda x, u: {"x": -pyo.sqrt(x.x)}, lambda x, u: u.u,
        initial={"x": (0, 9)}, dt=0.5, horizon=2, integrator="radau",
    )  # fmt: skip
    ends = simulate(problem, lambda x: 0 * x, [[9], [0.01], [-1], [4]]).states[-1, :, 0]
    assert ends == pytest.approx([2.5**2, np.nan, np.nan, 1.5**2], nan_ok=True, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"constraints": lambda x, u: x.x == 0}, "must give inequalities"),
        ({"constraints": lambda x, u: {"top": x.x - 1}}, "for top it gives"),
        ({"terminal_set": lambda x: True}, "must give inequalities"),
        ({"soft": {"y": 1}}, "not a state or a constraint"),
        ({"rate_limits": {"u": 0}}, "positive number"),
        ({"move_penalty": {"x": 1}}, "not an input"),
        ({"move_penalty": {"u": 1}, "initial_inputs": {"u": (0, 9)}}, "outside its bounds"),
        ({"references": {"r": (0, 1)}}, r"takes \(x, u, p\)"),
        ({"references": {"r": (0, None)}}, "finite range"),
        ({"references": {"r": 0}, "parameters": {"r": 0}}, "another kind"),
        ({"profiles": {"r": [0] * 4}}, "not a reference"),
        (
            {"stage_cost": lambda x, u, p: 0, "references": {"r": (0, 1)}, "profiles": {"r": [0] * 3}},
            "4 values",
        ),
        (
            {"stage_cost": lambda x, u, p: 0, "references": {"r": (0, 1)}, "profiles": {"r": [2] * 4}},
            "leaves",
        ),
        ({"setpoint": {"x": 4}}, "within the bounds"),
        ({"terminal": "lqr", "setpoint": {"x": 1}}, "least stage cost has x"),
        ({"terminal": "lqr", "stage_cost": lambda x, u: abs(x.x)}, "smooth|steady state"),
        ({"terminal": "pid"}, "terminal must be"),
        ({"terminal": "lqr", "dynamics": lambda x, u: {"x": x.x + u.u + 3}}, "needs a steady state"),
        ({"terminal": "lqr", "dynamics": lambda x, u: {"x": 2 * x.x}}, "can stabilise"),
    ],
)
def test_bad_statements_are_refused(changes, cause):
    with pytest.raises(ModelError, match=cause):
        train(integrator(**changes))


def test_a_changed_constant_is_read_again():
    constants = {"gain": 1.0}
    problem = integrator(dynamics=lambda x, u: {"x": constants["gain"] * x.x}, horizon=1)
    assert simulate(problem, lambda x: 0 * x, [[1]]).cost == 1
    constants["gain"] = 2.0
    assert simulate(problem, lambda x: 0 * x, [[1]]).cost == 4
