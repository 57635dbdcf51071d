import numpy as np
import plants
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plants import constant_controller as constant

from graphopt import ModelError
from graphopt.control import ControlProblem, long_run, simulate, train, verify
from graphopt.control.verification.verifier import Verifier
from graphopt.models import quadtank


def verify_briefly(problem, controller, work):
    return Verifier(problem, controller, np.random.default_rng(0)).decide(work)


def scalar(following, **changes):
    statement = {"states": {"x": (-1, 1)}, "horizon": 5, "integrator": "discrete"} | changes
    return ControlProblem(
        inputs={"u": (-1, 1)},
        dynamics=lambda x, u, *p: {"x": following(x.x, *p) + u.u},
        stage_cost=lambda x, u, *p: x.x**2,
        **statement,
    )


def test_a_constant_input_keeps_the_tanks_box_invariant():
    problem = quadtank.problem()
    verdict = verify(problem, constant(problem, *(47 - np.array(quadtank.FLOWS))))
    assert (verdict.status, verdict.scope) == ("proved", "all time")
    assert verdict.lower <= verdict.upper <= 0 and "Euler" in verdict.statement


def test_a_violation_has_a_witness_and_bounds():
    problem = scalar(lambda x: 1.2 * x, initial={"x": (-0.3, 0.5)})
    verdict = verify(problem, constant(problem, 0))
    assert (verdict.status, verdict.witness.step, verdict.witness.start) == ("violated", 5, [0.5])
    assert (
        verdict.lower == pytest.approx(0.5 * 1.2**5 - 1)
        and verdict.lower <= verdict.upper < 1.06 * verdict.lower
    )
    assert verdict.witness.excess == simulate(problem, constant(problem, 0), verdict.witness.start).violation


def test_a_loop_that_is_safe_only_for_a_while_is_proved_only_for_the_horizon():
    problem = scalar(lambda x: 1.1 * x, initial={"x": (-0.5, 0.5)}, terminal="none")
    verdict, late = verify(problem, constant(problem, 0)), long_run(problem, constant(problem, 0))
    assert (verdict.status, verdict.scope) == ("proved", "horizon")
    assert late.eigenvalues == pytest.approx([1.1]) and late.model.violation == pytest.approx(
        0.5 * 1.1**50 - 1
    )
    assert [flag.split()[0] for flag in late.flags] == ["Unstable:", "Drifts:", "Breaks"]


def test_a_loop_that_comes_back_is_proved_for_all_time():
    problem = ControlProblem(
        {"a": (-1.5, 1.5), "b": (-1.5, 1.5)},
        {"u": (-1, 1)},
        lambda x, u: {"a": x.b, "b": u.u - x.a - 0.3 * x.b},
        lambda x, u: x.a**2,
        initial={"a": (-1, 1), "b": (-1, 1)},
        dt=0.2,
        horizon=10,
    )
    verdict = verify(problem, constant(problem, 0))
    assert verdict.scope == "all time" and verdict.converges
    # This one ends in a cycle about an unstable equilibrium, so it has no tail.
    problem = scalar(lambda x: -0.6 * pyo.tanh(4 * x), states={"x": (-1, None)}, initial={"x": (-0.8, 0.8)})
    verdict = verify(problem, constant(problem, 0))
    assert verdict.scope == "all time" and "back in that box" in verdict.statement
    assert (verdict.converges, verdict.offsets) == (False, None)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([1e-2, 1e-4, 1e-7]), st.sampled_from([(-1, 1), (-0.9, 0.9)]))
def test_a_planted_narrow_violation_is_found(seed, width, initial):
    spot = np.random.default_rng(seed).uniform(-0.8, 0.8, 2).tolist()

    def dynamics(x, u):
        spike = pyo.exp(-((x.a - spot[0]) ** 2 + (x.b - spot[1]) ** 2) / width**2)
        return {"a": 0.5 * x.a + 0.1 * u.u, "b": 0.5 * x.b + 2 * spike}

    problem = ControlProblem(
        {"a": (-1, 1), "b": (-1, 1)},
        {"u": (-1, 1)},
        dynamics,
        lambda x, u: x.a**2,
        initial={"a": initial, "b": initial},
        horizon=3,
        integrator="discrete",
    )
    controller = plants.random_controller(problem, np.random.default_rng(seed))
    verdict = verify(problem, controller)
    assert verdict.status == "violated"
    assert simulate(problem, controller, verdict.witness.start).violation == verdict.witness.excess > 0


def test_a_narrow_violation_after_the_horizon_spoils_only_the_proof_for_all_time():
    def following(x):
        return x / 2 + 3 * pyo.exp(-(((x - 0.0437) / 1e-9) ** 2))

    problem = scalar(following, initial={"x": (0, 0.9)}, horizon=1)
    assert verify(problem, constant(problem, 0)).status == "violated"
    problem = scalar(following, initial={"x": (0.5, 0.9)}, horizon=2, terminal="none")
    assert verify(problem, constant(problem, 0)).scope == "horizon"


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from(["euler", "rk4", "radau", "discrete"]))
def test_the_bounds_hold_on_random_plants(seed, integrator):
    rng = np.random.default_rng(seed)
    problem = plants.random_plant(rng, integrator)
    controller = plants.random_controller(problem, rng)
    verdict = verify_briefly(problem, controller, work=0.3)
    steps = problem.horizon * (10 if verdict.scope == "all time" else 1)
    seen = simulate(problem, controller, problem.sample(500, seed), steps).excesses.max()
    assert max(seen, verdict.lower) <= verdict.upper + 1e-12
    assert (verdict.status == "violated") == (verdict.lower > 0)


@pytest.mark.parametrize(
    ("following", "cause"),
    [
        (lambda x: 1e100 * x, "1e+100*x overflows in the dynamics of x"),
        (lambda x: pyo.log(x + 0.9), "log(x + 0.9) leaves its domain in the dynamics of x"),
        (lambda x: pyo.exp(800 * x) / pyo.exp(800 * x), "exp(800*x)"),
        (lambda x: pyo.Expr_if(x >= 0, pyo.sqrt(x), pyo.acos(2 * x)), "acos(2*x) leaves its domain"),
    ],
    ids=["overflow", "domain", "hidden overflow", "branch"],
)
def test_a_plant_that_becomes_undefined_is_violated_and_the_expression_is_named(following, cause):
    problem = scalar(following, states={"x": None}, initial={"x": (-1, 1)})
    verdict = verify(problem, constant(problem, 0))
    assert (verdict.status, verdict.statistics) == ("violated", None) and cause in verdict.statement
    run = simulate(problem, constant(problem, 0), verdict.witness.start)
    assert run.violation == verdict.witness.excess == np.inf
    assert np.isfinite(run.states[:, 0, 0]).sum() == verdict.witness.step


def test_a_huge_factor_in_a_condition_hides_no_branch():
    problem = scalar(lambda x: pyo.Expr_if(1e200 * (x - 0.3217) ** 2 <= 1e180, 5, x / 2), horizon=1)
    assert verify_briefly(problem, constant(problem, 0), work=0.5).status != "proved"


def test_a_pole_that_no_sample_hits_is_not_proved():
    problem = scalar(lambda x: x / 2 + 1e-30 / (x - 0.123456789), horizon=1)
    assert verify_briefly(problem, constant(problem, 0), work=1).status != "proved"


def test_a_proof_out_of_reach_gives_a_statistical_bound():
    def dynamics(x, u):
        return dict.fromkeys(wide, 0.99 * (pyo.sin(9 * sum(x)) ** 2 + pyo.cos(9 * sum(x)) ** 2))

    wide = {f"x{index}": (-1, 1) for index in range(12)}
    problem = ControlProblem(wide, {"u": (-1, 1)}, dynamics, lambda x, u: 0, horizon=1, integrator="discrete")
    verdict = verify_briefly(problem, constant(problem, 0), work=2)
    assert verdict.status == "unknown" and "not a proof" in verdict.statement
    assert verdict.statistics.samples == 4603
    assert (1 - verdict.statistics.probability) ** 4603 == pytest.approx(
        0.01
    ) and verdict.statistics.probability < 1e-3


def test_the_proof_covers_every_parameter_and_every_profile():
    def verdict(**changes):
        problem = scalar(lambda x, p: 0.5 * x + p.w, initial={"x": (0, 0)}, horizon=3, **changes)
        return verify(problem, constant(problem, 0))

    assert verdict(parameters={"w": (-0.4, 0.4)}).scope == "all time"
    assert verdict(parameters={"w": (-0.4, 0.6)}).witness.start.tolist() == [0, 0.6]
    wide = {"disturbances": {"w": (-2, 2)}, "terminal": "none"}
    assert verdict(**wide, profiles={"w": [[0.9, 0.5, -1.4], [0, 0.9, 0]]}).scope == "horizon"
    found = verdict(**wide, profiles={"w": [[0.9, 0.5, -1.4], [0, 0.9, 0.6]]}).witness
    assert (found.start[-1], found.step, found.excess) == (1, 3, pytest.approx(0.05))


def test_a_terminal_set_is_checked_at_the_last_step_alone():
    def status(size):
        problem = scalar(lambda x: x / 2, terminal_set=lambda x: x.x**2 <= size**2)
        return verify(problem, constant(problem, 0)).status

    assert (status(1.01 / 32), status(0.99 / 32)) == ("proved", "violated")


def test_a_stiff_plant_is_proved_on_its_implicit_steps():
    problem = ControlProblem(
        {"slow": (-1.1, 1.1), "fast": (-2, 2)},
        {"u": (-3, 3)},
        lambda x, u: {"slow": x.fast - x.slow**3, "fast": 500 * (u.u / 2 - x.fast)},
        lambda x, u: x.slow**2 + 0.1 * u.u**2,
        initial={"slow": (-1, 1), "fast": (-1, 1)},
        dt=0.2,
        horizon=8,
        integrator="radau",
    )
    result = train(problem, hidden=3)
    assert result.verdict.scope == "all time"
    assert long_run(problem, result.controller).flags == []


def test_a_counterexample_that_cannot_be_saved_is_no_success():
    # The push is too strong to undo only near x = 0.5, which lies between the starts.
    problem = scalar(lambda x: 2.5 * pyo.exp(-(((x - 0.5) / 0.05) ** 2)), horizon=2)
    result = train(problem, 3, starts=[[-1], [0], [1]])
    assert (result.status, result.verdict.status) == ("infeasible", "violated")
    assert len(result.diagnosis.hopeless) and np.abs(result.diagnosis.hopeless - 0.5).max() < 0.025


def test_a_limit_that_must_be_touched_still_trains():
    problem = ControlProblem(
        {"p": (-1, 1), "v": (-2, 2)},
        {"a": (-5, 5)},
        lambda x, u: {"p": x.v, "v": u.a},
        lambda x, u: x.p**2 + 0.1 * u.a**2,
        initial={"v": (0, 0)},
        dt=0.1,
        horizon=10,
        integrator="euler",
        terminal="none",
    )
    result = train(problem, 3)
    assert result.status == "optimal" and result.verdict.status != "violated"
    assert result.cost == pytest.approx(train(problem, 3, verify=False).cost, rel=2e-3)


def test_the_finer_integrator_shows_what_euler_hides():
    problem = ControlProblem(
        {"x": (0, 1)},
        {"u": (-1, 1)},
        lambda x, u: {"x": u.u - x.x},
        lambda x, u: x.x**2,
        dt=0.1,
        horizon=2,
        integrator="euler",
    )
    late = long_run(problem, constant(problem, 0))
    assert (late.model.offset, late.finer.offset) == pytest.approx((0.9**20, np.exp(-2)), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"inputs": {"u": (-4, 4)}}, "beyond the bounds"),
        ({"rate_limits": {"u": 1}}, "rate limits"),
        ({"states": {"x2": (-4, 4), "x1": (-4, 4)}}, "is for the states x1, x2"),
    ],
)
def test_a_controller_for_another_plant_is_refused(changes, cause):
    with pytest.raises(ModelError, match=f"{cause}.*another plant"):
        verify(plants.oscillator(**changes), constant(plants.oscillator(), 0))


def test_narrower_bounds_are_refused_where_they_could_break_a_rate_limit():
    narrow, wide = (plants.oscillator(inputs={"u": (-size, size)}, rate_limits={"u": 0.5}) for size in (1, 5))
    with pytest.raises(ModelError, match="could break the rate limit"):
        verify(wide, constant(narrow, 0))


def test_an_implicit_step_across_a_jump_is_not_proved():
    def dynamics(x, u):
        return {"x": u.u + 0.3 - x.x - pyo.Expr_if(x.x >= 0.2, 1e-7, -1e-7)}

    problem = ControlProblem(
        {"x": (-1, 1)}, {"u": (-1, 1)}, dynamics, lambda x, u: 0, dt=0.1, horizon=1, integrator="radau"
    )
    assert verify_briefly(problem, constant(problem, 0), work=1).status == "unknown"


def test_a_plant_with_no_steady_state_is_flagged():
    problem = scalar(lambda x: x - 2, states={"x": None}, initial={"x": (0, 1)})
    (flag,) = long_run(problem, constant(problem, 0)).flags
    assert flag == "Drifts: after 50 steps x is still moving, by up to 10 in a horizon."


def test_an_interrupted_run_is_still_searched():
    def interrupt(progress):
        if progress.attempt == 2:
            raise KeyboardInterrupt

    result = train(quadtank.problem(), callback=interrupt, terminal="none")
    assert (result.status, result.feasible, result.verdict.status) == ("interrupted", True, "violated")


@pytest.mark.parametrize("bounds", [(0, None), (None, 1), (0, 1e9), None])
def test_every_kind_of_input_is_proved(bounds):
    problem = ControlProblem(
        {"x": (-1, 2)}, {"u": bounds}, lambda x, u: {"x": u.u - x.x},
        lambda x, u: (x.x - 0.5) ** 2 + (u.u - 0.5) ** 2, dt=0.2, horizon=5,
    )  # fmt: skip
    assert train(problem, 2).verdict.scope == "all time"
