import json
import math
import signal
from dataclasses import replace

import numpy as np
import plants
import pyomo.environ as pyo
import pytest
from checks import controller_from_file
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from graphopt import EvaluationError, InfeasibleError, ModelError
from graphopt.control import Controller, Network, simulate, train
from graphopt.models import cartpole, reactor
from graphopt.solvers import IpoptSolver, SchurSolver


@pytest.mark.parametrize(("integrator", "order"), [("euler", 1), ("radau", 3), ("rk4", 4)])
def test_integrators_converge_at_their_order(integrator, order):
    exact = solve_ivp(
        lambda _, x: [x[1], (1 - x[0] ** 2) * x[1] - x[0] + 0.3], (0, 1), [1, -0.5], rtol=1e-12, atol=1e-12
    )
    errors = []
    for steps in 20, 40:
        problem = plants.oscillator(integrator=integrator, dt=1 / steps, horizon=steps)
        run = simulate(problem, lambda x: np.full((len(x), 1), 0.3), [[1, -0.5]])
        errors.append(np.abs(run.states[-1, 0] - exact.y[:, -1]).max())
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.3)


def test_a_step_is_charged_on_its_input_and_the_state_it_leads_to():
    problem = plants.oscillator(
        dynamics=lambda x, u: {"x1": x.x1 + u.u, "x2": x["x2"]},
        integrator="discrete",
        horizon=3,
        terminal_cost=lambda x: 100 * x.x1,
    )
    run = simulate(problem, lambda x: np.full((len(x), 1), 2.0), [[0, 0]])
    assert (run.cost, run.violation) == pytest.approx((4 + 16 + 36 + 3 * 0.4 + 600, 2))


@pytest.mark.parametrize("solver", [SchurSolver, IpoptSolver])
def test_training_reaches_the_riccati_cost(solver):
    problem, least_cost = plants.linear_quadratic()
    result = train(problem, hidden=4, terminal="none", solver=solver())
    assert result.status == "optimal"
    assert least_cost(result.starts) <= result.cost <= 1.001 * least_cost(result.starts)


@pytest.mark.parametrize("seed", [1, 2])
def test_an_unstable_plant_is_stabilised_from_random_weights(seed):
    result = train(cartpole.problem(), hidden=4, seed=seed, terminal="none", verify=False)
    assert result.feasible
    assert np.abs(simulate(cartpole.problem(), result.controller, steps=200).states[-1]).max() < 0.1


def test_units_do_not_matter():
    in_bar, in_pascal = (train(plants.draining_tank(unit), hidden=3) for unit in (1, 1e5))
    assert in_bar.feasible and in_pascal.feasible
    assert in_pascal.cost == pytest.approx(in_bar.cost, rel=1e-4)


def test_a_badly_scaled_plant_trains_with_the_implicit_integrator():
    problem = replace(
        reactor.problem(), integrator="radau", move_penalty={}, parameters={"alpha": 1, "beta": 1}
    )
    result = train(problem, hidden=3, starts=problem.grid(2), terminal="none", verify=False)
    assert result.status == "optimal"
    assert np.abs(simulate(problem, result.controller).states[-1, :, :2] - [0.7, 0.6]).max() < 0.1


def test_state_bounds_are_hard():
    free = train(plants.oscillator(), hidden=(4, 3), terminal="none", verify=False)
    assert np.abs(simulate(plants.oscillator(), free.controller, free.starts).states[1:, :, 1]).max() > 0.75
    problem = plants.oscillator(
        states={"x1": (-4, 4), "x2": (-0.6, 0.6)}, initial={"x1": (-1, 1), "x2": (-0.6, 0.6)}
    )
    result = train(problem, hidden=(4, 3), terminal="none", verify=False)
    assert (
        0.599
        < np.abs(simulate(problem, result.controller, result.starts).states[1:, :, 1]).max()
        <= 0.6 + 1e-6
    )
    assert result.verdict.status == "unknown"


def test_an_impossible_problem_names_the_start():
    with pytest.raises(InfeasibleError, match=r"bound of x1 .* starting from x1 = -?1, x2 = -?1"):
        train(plants.oscillator(states={"x1": (-1, 1), "x2": (-1, 1)}, horizon=3), hidden=2)


def test_a_plant_that_is_never_defined():
    with pytest.raises(EvaluationError, match="NaN"):
        train(plants.oscillator(dynamics=lambda x, u: {"x1": pyo.sqrt(x.x1 - 9), "x2": u.u}, horizon=2))


def test_the_callback_stops_training_at_its_iterate():
    seen = []
    result = train(
        plants.oscillator(), callback=lambda progress: seen.append(progress) or progress.iteration == 4
    )
    assert (result.status, result.controller, len(seen)) == ("stopped", seen[-1].controller, 5)
    assert result.cost == simulate(plants.oscillator(), result.controller, result.starts).cost


@pytest.mark.parametrize("status", ["interrupted", "iteration_limit", "time_limit"])
def test_a_run_that_is_cut_short_keeps_the_best_controller(status):
    seen = []

    def watch(progress):
        seen.append(progress)
        if status == "interrupted" and progress.iteration == 12:
            signal.raise_signal(signal.SIGINT)

    solver = SchurSolver(max_iter=12 if status == "iteration_limit" else 3000)
    result = train(
        plants.oscillator(terminal="none"),
        solver=solver,
        time_limit=0 if status == "time_limit" else None,
        callback=watch,
    )
    assert (result.status, len(seen)) == (status, 1 if status == "time_limit" else 13)
    assert result.cost == min(seen, key=lambda progress: (progress.violation, progress.cost)).cost
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dynamics": lambda x, u: {"x1": x.x2}}, "omits the state x2"),
        ({"dynamics": lambda x, u: {"x1": 0, "x2": 0, "x3": 0}}, "x3, which is not among the states"),
        ({"dynamics": lambda x, u: [x.x2, u.u]}, "must return a dictionary"),
        ({"dynamics": lambda x, u: {"x1": x.x3, "x2": 0}}, "'x3' is not one of x1, x2"),
        ({"dynamics": lambda x, u: {"x1": math.sin(x.x1), "x2": 0}}, "pyo.sqrt"),
        ({"dynamics": lambda x, u: {"x1": max(x.x1, 0), "x2": 0}}, "pyo.Expr_if"),
        ({"dynamics": lambda x, u: {"x1": x.x2, "x2": math.nan * u.u}}, "dynamics of x2 is NaN"),
        ({"dynamics": lambda x, u: {"x1": pyo.floor(x.x2), "x2": u.u}}, "dynamics of x1 applies floor"),
        ({"stage_cost": lambda x, u: None}, "stage_cost must give a number"),
        ({"states": {"x1": (4, -4), "x2": (-4, 4)}}, "lower ≤ upper"),
        ({"inputs": {"u": 5}}, "pair of numbers"),
        ({"initial": {"x1": (-9, 9)}}, "reach outside"),
        ({"initial": {"y": (0, 1)}}, "'y', which is not a state"),
        ({"states": {"x1": None, "x2": None}, "initial": None}, "finite range of starts"),
        ({"dt": 0}, "dt must be"),
        ({"horizon": 2.5}, "horizon must be"),
        ({"horizon": 10**7}, "horizon must be"),
        ({"integrator": "rk45"}, "integrator must be"),
    ],
)
def test_bad_problems_are_refused(changes, cause):
    with pytest.raises(ModelError, match=cause):
        train(plants.oscillator(**changes))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden": (0,)}, "positive whole numbers"),
        ({"hidden": (500, 500)}, "the limit is"),
        ({"starts": [[1, 2, 3]]}, "a column for each of x1, x2"),
        ({"starts": [[0, 0], [0, math.nan]]}, "Start 1"),
    ],
)
def test_bad_training_options_are_refused(options, cause):
    with pytest.raises(ModelError, match=cause):
        train(plants.oscillator(), **options)


INPUTS = {"both": (-0.1, 0.7), "above": (2, None), "below": (None, -3), "free": None, "equal": (1.5, 1.5)}


@settings(max_examples=25)
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(0, 1000), st.sampled_from([1, 30]))
def test_a_network_keeps_its_bounds_and_equals_its_expressions(tmp_path_factory, hidden, seed, gain):
    network = Network({"a": (0, 10), "b": (-1, 1)}, INPUTS, hidden)
    weights, x = gain * network.initial_weights(seed), np.random.default_rng(seed).normal(size=(50, 2)) * 10
    controller = network.controller(weights)
    u = controller(x)
    assert (u >= [-0.1, 2, -np.inf, -np.inf, 1.5]).all() and (u <= [0.7, np.inf, -3, np.inf, 1.5]).all()
    m = pyo.ConcreteModel()
    m.pi, m.x = (
        pyo.Var(range(network.size), initialize=dict(enumerate(weights))),
        pyo.Var([0, 1], initialize=dict(enumerate(x[0]))),
    )
    assert [pyo.value(expression) for expression in network.expressions(m.pi, m.x)] == pytest.approx(
        controller(x[0])
    )
    path = tmp_path_factory.mktemp("saved") / "c.json"
    controller.save(path)
    np.testing.assert_array_equal(Controller.load(path)(x), u)


@pytest.fixture
def saved(tmp_path):
    network = Network.for_problem(plants.oscillator(), (3, 2))
    network.controller(network.initial_weights()).save(tmp_path / "c.json")
    return tmp_path / "c.json"


def test_the_file_is_plain_data_as_documented(saved):
    x = plants.oscillator().grid(4)
    assert json.loads(saved.read_text())["format_version"] == 3
    np.testing.assert_allclose(controller_from_file(saved)(x), Controller.load(saved)(x))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_loads(saved, encoding):
    expected = Controller.load(saved)([0.3, 0.4])
    saved.write_text(saved.read_text(), encoding, newline="\r\n")
    assert Controller.load(saved)([0.3, 0.4]) == expected


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "cut short"),
        (lambda text: text.replace('"format_version": 3', '"format_version": 4'), "format version 4"),
        (lambda text: text.replace('"upper": 5.0', '"upper": 6.0'), "edited or damaged"),
        (lambda text: text.replace('"x2"', '"speed"'), "edited or damaged"),
        (lambda text: text[: text.index(',\n "checksum"')] + "}", "edited or damaged"),
        (lambda text: text.replace('"biases": [', '"biases": [0.5,', 1), "layer 0 needs 4 rows"),
        (lambda text: text.replace('"center": 0.0', '"center": NaN', 1), "states.0.center"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[]", "not a valid controller"),
    ],
)
def test_a_damaged_file_is_refused(saved, damage, cause):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(ModelError, match=cause):
        Controller.load(saved)


def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before, network = saved.read_bytes(), Network.for_problem(plants.oscillator())
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*c\.json"):
        network.controller(network.initial_weights()).save(saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


def test_a_controller_for_another_plant_is_refused(saved):
    with pytest.raises(ModelError, match="is for the states"):
        simulate(cartpole.problem(), Controller.load(saved))
    with pytest.raises(ModelError, match="takes the states x1, x2"):
        Controller.load(saved)([1, 2, 3])
