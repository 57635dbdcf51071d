"""Ways to a "proved" that is not earned, each of which must stay closed."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import plants
import pyomo.environ as pyo
import pytest
from plants import constant_controller

from graphopt import ModelError
from graphopt.control import NMPC, ControlProblem, local_law, long_run, simulate, train, verify
from graphopt.control.model.integrators import INTEGRATORS
from graphopt.control.training import run
from graphopt.control.verification.branching import Branching
from graphopt.control.verification.budget import Budget
from graphopt.control.verification.claims import Claim
from graphopt.control.verification.closed_loop import ClosedLoop
from graphopt.control.verification.enclosure import Zonotopes
from graphopt.control.verification.prover import Proof
from graphopt.control.verification.tube import Tube
from graphopt.control.verification.verifier import Verifier

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def line(rate, **changes):
    statement = {"states": {"x": (-2, 2)}, "initial": {"x": (-1, 1)}, "horizon": 3, "dt": 0.2} | changes
    return ControlProblem(
        inputs={"u": (-1, 1)},
        dynamics=lambda x, u: {"x": rate(x.x) + u.u},
        stage_cost=lambda x, u: x.x**2 + u.u**2,
        **statement,
    )


def bound_without_search(problem, controller, work=0.15):
    """The bounds of branch and bound alone, over the horizon and for one-step invariance."""
    claims = Claim.over_the_horizon(problem, controller), Claim.of_invariance(problem, controller)
    loop = ClosedLoop(problem, controller)
    return [Branching(Tube(claim, loop), Budget(work)).run().upper for claim in claims if claim]


@pytest.mark.parametrize("integrator", INTEGRATORS)
@pytest.mark.parametrize("seed", range(4))
def test_branch_and_bound_never_proves_a_planted_violation(integrator, seed):
    """A spike near one value of a parameter-like state throws another state out, in any units."""
    rng = np.random.default_rng(seed)
    spot, width = float(rng.uniform(-0.8, 0.8)), float(10 ** rng.uniform(-9, -3))
    a_unit, b_unit = (10.0 ** rng.choice([-8, 0, 8], 2)).tolist()
    idle, keep = [1.0, 1e10, 1e30, 1.0][seed], float(integrator == "discrete")

    def plant(height):
        def dynamics(x, u):
            spike = height * pyo.exp(-(((x.a / a_unit - spot) / width) ** 2))
            return {"a": keep * x.a, "b": (keep - 0.5) * x.b + b_unit * (0.1 * u.u + spike)}

        states = {"a": (-2 * a_unit * idle, 2 * a_unit * idle), "b": (-b_unit * idle, b_unit)}
        initial = {"a": (-a_unit, a_unit), "b": (-b_unit / 2, b_unit / 2)}
        return ControlProblem(
            states, {"u": (-1, 1)}, dynamics, lambda x, u: 0, initial=initial, horizon=2, dt=0.5,
            integrator=integrator,
        )  # fmt: skip

    problem = plant(3.0)
    controller = plants.random_controller(problem, rng)
    seen = simulate(problem, controller, [[spot * a_unit, b_unit / 2]]).violation
    over_the_horizon, for_all_time = bound_without_search(problem, controller)
    assert over_the_horizon >= seen > 0 and for_all_time > 0
    # A spike that is too low to matter is proved, so the proof does more than refuse.
    assert bound_without_search(plant(0.1), controller)[0] <= 0


@pytest.mark.parametrize("width", [1e-6, 1e-4, 3e-3])
def test_a_root_that_the_simulation_does_not_take_proves_nothing(width):
    """With static friction, a step from rest may stay at rest or move off. Both solve its equations."""

    def rate(v):
        return 2.4 - 0.5 * v - pyo.tanh(v / width) * (1 + 2 * pyo.exp(-((v / (10 * width)) ** 2)))

    problem = line(
        rate, states={"x": (-1, 3)}, initial={"x": (-0.07, 1)}, dt=0.5, horizon=1,
        integrator="radau", constraints=lambda x, u: x.x >= 0.2,
    )  # fmt: skip
    controller = constant_controller(problem, 0)
    assert simulate(problem, controller, [[0.0]]).violation > 0.1
    assert min(bound_without_search(problem, controller)) > 0


@pytest.mark.parametrize("seed", range(6))
def test_an_implicit_steps_enclosure_holds_the_simulated_root_or_is_undefined(seed):
    rng = np.random.default_rng(seed)
    size, waves, phase = rng.uniform([1, 3, 0], [6, 12, 6]).tolist()
    problem = line(
        lambda x: size * pyo.sin(waves * x + phase) - x, dt=0.3 / (1 + 9 * (seed % 2)), integrator="radau"
    )
    controller, centers = constant_controller(problem, 0), np.linspace(-1, 1, 200)
    boxes = Zonotopes.box(centers[:, None] - 2e-3, centers[:, None] + 2e-3, [0])
    found, _, excesses = ClosedLoop(problem, controller).step(boxes)
    starts = centers + np.linspace(-2e-3, 2e-3, 21)[:, None]
    ends = simulate(problem, controller, starts.reshape(-1, 1), 1).states[1].reshape(starts.shape)
    known = ~np.isnan(excesses[:, -1])
    assert ((found.lower[:, 0] <= ends) & (ends <= found.upper[:, 0]))[:, known].all()
    assert known.mean() > 0.25 or seed % 2 == 0


@pytest.mark.parametrize(
    "rate",
    [
        lambda x: -1e4 * x,
        lambda x: -x - 30 * x**3,
        lambda x: 20 * (1.5 - pyo.sqrt(x + 2.25)),
        lambda x: x**2 - 2 * x,
    ],
    ids=["linear", "dissipative", "stiff with a domain", "a distant second root"],
)
def test_an_implicit_step_with_one_reachable_root_is_proved(rate):
    problem = line(rate, integrator="radau")
    assert verify(problem, constant_controller(problem, 0)).status == "proved"


@pytest.mark.parametrize(("feedback", "is_unique"), [(1.0, True), (12.0, False)])
def test_a_stiff_loop_of_states_has_one_root_unless_its_gain_outruns_the_step(feedback, is_unique):
    def dynamics(x, u):
        return {"a": 10 * feedback * pyo.tanh(x.b) - 5 * x.a, "b": 1e3 * (x.a - x.b - x.b**3) + u.u}

    problem = ControlProblem(
        {"a": (-1, 1), "b": (-1, 1)}, {"u": (-1, 1)}, dynamics, lambda x, u: 0, horizon=1, dt=0.2,
        integrator="radau",
    )  # fmt: skip
    starts = problem.grid(6)
    found = ClosedLoop(problem, constant_controller(problem, 0)).step(Zonotopes.box(starts, starts))
    assert np.isnan(found.excesses).any() != is_unique


def test_a_step_that_may_have_several_roots_is_named():
    problem = line(lambda x: 1 + 0.9 * pyo.sin(12 * x), states={"x": (-9, 30)}, dt=0.15, integrator="radau")
    verdict = verify(problem, constant_controller(problem, 0))
    assert verdict.status == "unknown" and "only one solution" in verdict.statement


def test_a_problem_and_a_controller_cannot_be_edited():
    initial, profile = {"x": [-1, 1]}, np.zeros(3)
    problem = ControlProblem(
        {"x": (-2, 2)}, {"u": (-1, 1)}, follow, follow_cost, initial=initial, horizon=3, dt=0.1,
        references={"r": (0, 1)}, profiles={"r": profile},
    )  # fmt: skip
    initial["x"][1] = profile[0] = 0.5
    assert problem.initial == {"x": (-1, 1)} and not problem.profiles["r"].any()
    controller = constant_controller(problem, 0)
    for clone in lambda item: item, copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item)):
        same_problem, same_controller = clone(problem), clone(controller)
        for dictionary in same_problem.states, same_problem.soft, same_problem.ranges:
            with pytest.raises(TypeError, match=r"dataclasses\.replace"):
                dictionary["x"] = (0, 1)
        arrays = [same_problem.profiles["r"], same_problem.start_box.upper, same_problem.limits.upper]
        for array in *arrays, same_controller.layers[0].weights, same_controller.inputs.upper:
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 5


def follow(x, u, p):
    return {"x": u.u + p.r - x.x}


def follow_cost(x, u, p):
    return x.x**2


def test_what_the_functions_read_may_change_between_calls():
    values = {"gain": 1.0, "limits": {}}
    problem = replace(
        line(
            lambda x: x,
            terminal="lqr",
            constraints=lambda x, u: {name: x.x <= top for name, top in values["limits"].items()},
        ),
        dynamics=lambda x, u: {"x": values["gain"] * u.u - x.x},
    )
    controller, gain = constant_controller(problem, 0), local_law(problem).gain
    assert verify(problem, controller).status == "proved"
    values["gain"] = -1.0
    assert local_law(problem).gain == pytest.approx(-gain)
    values["limits"] = {"new": 0.5}
    assert verify(problem, controller).witness.limit == "the constraint new"


def test_functions_that_change_during_a_run_are_refused():
    generator, gain = np.random.default_rng(0), [1.0]
    noisy = line(lambda x: float(generator.uniform(-1, 0)) * x)
    with pytest.raises(ModelError, match="dynamics changed during the run"):
        verify(noisy, constant_controller(noisy, 0))
    with pytest.raises(ModelError, match="dynamics changed during the run"):
        train(line(lambda x: -gain[-1] * x), 1, verify=False, callback=lambda _: gain.append(2.0))


def test_a_soft_constraint_leaves_the_bounds_of_its_namesake_hard():
    problem = line(lambda x: 2 * x, constraints=lambda x, u: {"x": x.x <= 1}, soft={"x": 1.0})
    assert verify(problem, constant_controller(problem, 0)).status == "violated"
    assert simulate(problem, constant_controller(problem, 0), [[-1.0]]).violation > 1


@pytest.mark.parametrize("changes", [{"states": {"x": None}}, {"soft": {"x": 1.0}}])
def test_with_no_hard_limit_nothing_is_proved(changes):
    result = train(line(lambda x: -x, **changes), 2)
    assert (result.status, result.rounds, result.verdict.status) == ("optimal", 0, "unknown")
    assert "nothing to prove" in result.verdict.statement


def test_a_strict_inequality_is_not_proved_where_it_is_an_equality():
    problem = replace(
        line(abs, integrator="discrete", constraints=lambda x, u: x.x > 0),
        dynamics=lambda x, u: {"x": x.x**2},
    )
    assert verify(problem, constant_controller(problem, 0)).status == "unknown"


@pytest.mark.parametrize("integrator", INTEGRATORS)
def test_each_integrator_names_the_expression_that_leaves_its_domain(integrator):
    problem = line(lambda x: -3 * pyo.sqrt(x + 1.01), states={"x": (None, 2)}, integrator=integrator)
    verdict = verify(problem, constant_controller(problem, 0))
    assert verdict.status == "violated" and "sqrt(x + 1.01) leaves its domain" in verdict.statement


def test_a_constraint_that_leaves_its_domain_is_named():
    problem = line(lambda x: -x, constraints=lambda x, u: {"pH": pyo.log10(x.x) <= 9})
    statement = verify(problem, constant_controller(problem, 0)).statement
    assert "log10(x) leaves its domain in the constraint pH" in statement


def test_a_long_run_fails_on_its_own_model_and_is_only_flagged_on_a_finer_one():
    # Euler's steps of x′ = x double x within ten, and the exact solution grows a little more.
    def late(top):
        problem = line(lambda x: x, states={"x": (-top, top)}, integrator="euler", dt=2**0.1 - 1, horizon=1)
        return long_run(problem, constant_controller(problem, 0))

    assert (late(1.99).failed, late(2.01).failed) == (True, False)
    assert late(2.01).flags[-1].startswith("Breaks a limit on a finer integrator")


def test_the_statistical_tests_of_one_training_share_one_percent_of_risk(monkeypatch):
    tests = []

    class NeverProves(Verifier):
        def decide(self, work, seconds):
            verdict = super().decide(work, seconds)
            tests.append(verdict.statistics)
            return verdict

        def _prove(self, budget):
            return Proof(np.inf)

    monkeypatch.setattr(run, "Verifier", NeverProves)
    result = train(line(lambda x: -x), 2, terminal="none")
    assert len(tests) > 1 and result.verdict.statistics == tests[-1]
    # The chance that any test passes a controller that fails more often than its bound says.
    assert sum((1 - test.probability) ** test.samples for test in tests) < 0.01
    assert max(test.probability for test in tests) <= 1e-3


def test_threads_that_share_a_problem_and_a_controller_get_the_serial_answers():
    problem = plants.oscillator(horizon=5, integrator="radau")
    controller, nmpc = plants.random_controller(problem, np.random.default_rng(0)), NMPC(problem)

    def work(seed):
        starts = problem.sample(4, seed)
        return controller(starts), simulate(problem, controller, starts).states, nmpc(starts)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, range(12)))
    for seed, parts in enumerate(found):
        for part, expected in zip(parts, work(seed), strict=True):
            np.testing.assert_allclose(part, expected, atol=1e-6)
