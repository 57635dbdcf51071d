"""No run leaves its tube, its tail or its offsets. The search for violations is off throughout."""

import ctypes
import subprocess
from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest
from plants import constant_controller, random_controller, random_plant

from graphopt import ModelError
from graphopt.control import Controller, ControlProblem, export_c, simulate, verify
from graphopt.control.model.integrators import INTEGRATORS
from graphopt.control.policy.forward import Layer
from graphopt.control.policy.observer import Observer
from graphopt.control.verification.budget import Budget
from graphopt.control.verification.claims import Claim
from graphopt.control.verification.closed_loop import ClosedLoop
from graphopt.control.verification.enclosure import Zonotopes
from graphopt.control.verification.offsets import offsets_of
from graphopt.control.verification.prover import Prover
from graphopt.control.verification.tube import Tube
from graphopt.control.verification.verifier import Verifier

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("integrator", INTEGRATORS)
@pytest.mark.parametrize("seed", range(5))
def test_no_trajectory_leaves_its_enclosure(seed, integrator):
    rng = np.random.default_rng([seed, len(integrator)])
    problem = random_plant(rng, integrator)
    controller, box = random_controller(problem, rng), problem.start_box
    width = np.repeat([1.0, 0.3, 0.03, 0.003], 2)[:, None]
    corner = (1 - width) * rng.random((8, len(box.names)))
    lower, upper = box.at(corner), box.at(corner + width)
    points = lower + (upper - lower) * np.clip(rng.uniform(-0.3, 1.3, (100, *lower.shape)), 0, 1)
    run = simulate(problem, controller, np.clip(points, lower, upper).reshape(800, -1))

    loop = ClosedLoop(problem, controller)
    now, is_followed = loop.start(lower, upper, box.free), np.ones(8, bool)
    for x, u in zip(run.states[1:], run.inputs, strict=True):
        now, inputs, excesses = loop.step(now)
        is_followed &= ~np.isnan(excesses[:, -1])
        for values, found in (x, now.entries(slice(box.n_states))), (u, inputs):
            values = values.reshape(100, 8, -1)
            assert ((values >= found.lower - 1e-12) & (values <= found.upper + 1e-12))[:, is_followed].all()
        now = now.reduced(20, len(box.free), loop.scales)
    bounds = (
        Tube(Claim.over_the_horizon(problem, controller), loop).follow(lower, upper, Budget(), False).upper
    )
    seen = run.excesses.max(axis=(0, 2)).reshape(100, 8).max(axis=0)
    assert (seen <= bounds + 1e-12).all()
    assert (bounds - seen)[-2:].min() < 0.1


def noisy_loop(rng, integrator):
    """A damped, nonlinear oscillator in odd units, with a parameter, noise and a controller with memory."""
    unit, (spin, bend, load) = (
        10.0 ** rng.integers(-4, 5),
        rng.uniform([0.5, -0.4, -0.2], [2, 0.4, 0.2]).tolist(),
    )
    curve = [pyo.sin, pyo.tanh, abs, lambda v: v**2, lambda v: v / (2 + v)][rng.integers(5)]

    def dynamics(x, u, p):
        a = x.a / unit
        rates = {
            "a": unit * (spin * x.b - p.k * a + bend * curve(x.b) + load),
            "b": -spin * a - x.b + 0.3 * a * x.b + u.u + p.w,
        }
        return {name: x[name] + 0.3 * rates[name] for name in rates} if integrator == "discrete" else rates

    problem = ControlProblem(
        {"a": (-unit, unit), "b": (-1, 1)},
        {"u": [(-1, 1), (-1, None), None][rng.integers(3)]},
        dynamics,
        lambda x, u, p: x.b**2,
        initial={"a": (-0.2 * unit, 0.2 * unit), "b": (-0.2, 0.2)},
        parameters={"k": (0.95, 1.05)},
        noise={"w": (-0.01, 0.02), "e": (-0.01, 0.01)},
        measurements=lambda x, p: {"y": x.b + p.e},
        setpoint={"a": 0.0, "b": 0.0},
        dt=0.3,
        horizon=5,
        integrator=integrator,
    )

    def layer(outputs, inputs):
        return Layer(0.25 * rng.normal(size=(outputs, inputs)), 0.1 * rng.normal(size=outputs))

    observer = Observer(("m",), [2.0], layer(1, 1), [layer(2, 3), layer(1, 2)], layer(1, 3).weights)
    activation = ["tanh", "relu", "sigmoid"][rng.integers(3)]
    layers = [layer(3, 2), layer(1, 3)]
    return problem, Controller(problem.sensed_ports, layers, activation, observer=observer)


def proof_without_search(problem, controller, work=1.0):
    box = problem.start_box
    prover = Prover(problem, controller, box.nominal[None], np.random.default_rng(0), lambda *_: False)
    return prover.for_all_time(Budget(work))


def hostile_run(problem, controller, rng, steps=150):
    """From corners, with each noise thrown between its ends at every period up to 30 steps, or held."""
    box, count = problem.start_box, 240
    periods = np.append(rng.uniform(2, 30, count - 40), np.full(40, np.inf))[:, None]
    signals = {}
    for name, (lower, upper) in problem.noise.items():
        waves = np.sin(2 * np.pi * (np.arange(steps) / periods + rng.random((count, 1))))
        signals[name] = np.where(waves > 0, upper, lower)
    return simulate(
        problem, controller, box.at(rng.integers(2, size=(count, len(box.names)))), steps, signals
    )


def assert_within_tube_and_tail(settling, run):
    """The whole box's enclosure holds each run. From the step at which one enters its tail, so does that."""
    loop, box = settling.loop, settling.loop.problem.start_box
    entries = np.concatenate([run.states[1:], run.memory, run.signals[:, :, :1]], axis=2)
    now = loop.start(box.lower[None], box.upper[None], box.free)
    for seen in entries[:10]:
        now = loop.step(now).following.reduced(40, len(box.free), loop.scales)
        assert ((now.lower <= seen) & (seen <= now.upper)).all()

    highest, lowest = np.full((2, len(settling.cells), loop.n_moving), [[[-np.inf]], [[np.inf]]])
    cell_of = ((entries[0, :, -1:] >= settling.lower.T) & (entries[0, :, -1:] <= settling.upper.T)).argmax(1)
    for number, (_, _, tail, certificate, _) in enumerate(settling.cells):
        image = tail.image(certificate.causes, certificate.widths, certificate.goal[None])
        middle, radius = (part[0, -loop.n_moving :] for part in (image.middle, image.radius))
        lowest[number], highest[number] = middle - radius, middle + radius
    has_entered = np.zeros(entries.shape[1], bool)
    for step, seen in enumerate(entries):
        points = Zonotopes.box(seen, seen)
        if step < 30:
            has_entered[~has_entered] = settling.reached_by(points.sets(~has_entered), Budget())
        y = settling.deviations(points).center
        assert ((lowest[cell_of] <= y) & (y <= highest[cell_of]))[has_entered].all()
    assert has_entered.all()


@pytest.mark.parametrize("integrator", INTEGRATORS)
@pytest.mark.parametrize("seed", range(2))
def test_hostile_noise_keeps_within_the_proved_bounds_and_a_tighter_limit_is_not_proved(seed, integrator):
    rng = np.random.default_rng([seed, len(integrator)])
    problem, controller = noisy_loop(rng, integrator)
    proof, run = proof_without_search(problem, controller), hostile_run(problem, controller, rng)
    assert proof.settling.converges and run.excesses.max() <= proof.upper <= 0
    seen, offsets = np.abs(run.states[100:]).max(axis=(0, 1)), offsets_of(proof.settling).distances
    assert (seen <= offsets).all() and (offsets < 2 * seen).all()
    assert_within_tube_and_tail(proof.settling, run)

    # The late peak of b is reached only under noise. A limit just below it is broken, however the start is.
    peak, rest = run.states[100:, :, 1].max(), run.states[100:, :, :].mean(axis=(0, 1)).tolist()
    initial = {name: (value, value) for name, value in zip("ab", rest, strict=True)}
    tight = replace(problem, initial=initial, constraints=lambda x, u, p: x.b <= peak - 1e-6)
    assert not proof_without_search(tight, controller, 0.3).is_for_all_time


@pytest.mark.parametrize(
    ("following", "safe_start", "lost_start"),
    [
        # A stable pair whose first state peaks at 1.94 times the second's start, after nine steps.
        (lambda a, b: (0.9 * a + 0.5 * b, 0.9 * b), 0.5, 0.53),
        # Beyond an unstable equilibrium at 0.5, the second state runs away, and at first slowly.
        (lambda a, b: (0.5 * a + 0.1 * b, 0.9 * b + 0.4 * b**3), 0.49, 0.501),
    ],
    ids=["a late peak", "another basin"],
)
def test_a_set_does_not_enter_the_tail_while_some_of_its_runs_have_yet_to_fail(
    following, safe_start, lost_start
):
    def loop(last_start):
        problem = ControlProblem(
            {"a": (-1, 1), "b": (-5, 5)},
            {"u": (-1, 1)},
            lambda x, u: dict(zip("ab", following(x.a + u.u, x.b), strict=True)),
            lambda x, u: x.a**2,
            initial={"a": (0, 0.01), "b": (0, last_start)},
            horizon=4,
            integrator="discrete",
        )
        return problem, constant_controller(problem, 0)

    assert proof_without_search(*loop(safe_start)).settling is not None
    broken = np.flatnonzero(simulate(*loop(lost_start), [[0, lost_start]], 100).excesses.max(axis=(1, 2)) > 0)
    assert broken[0] >= 4
    assert not proof_without_search(*loop(lost_start), 0.3).is_for_all_time


def scalar(following, **changes):
    statement = {"states": {"x": (-1, 1)}, "initial": {"x": (-0.1, 0.1)}, "horizon": 3} | changes
    return ControlProblem(
        inputs={"u": (-1, 1)},
        dynamics=lambda x, u, *p: {"x": following(x.x, *p) + u.u},
        stage_cost=lambda x, u, *p: x.x**2,
        integrator="discrete",
        **statement,
    )


@pytest.mark.parametrize("pole", [0.9, -0.9])
def test_noise_is_proved_harmless_just_up_to_what_its_worst_sequence_does(pole):
    def verdict(size):
        problem = scalar(
            lambda x, p: pole * x + p.w,
            noise={"w": (-size, size)},
            states={"x": (None, 1)},
            setpoint={"x": 0},
        )
        return problem, verify(problem, constant_controller(problem, 0))

    _, safe = verdict(0.04)
    assert (safe.scope, safe.converges) == ("all time", True) and "any sequence of noise" in safe.statement
    assert safe.offsets == pytest.approx([0.4], rel=0.03) and safe.offsets[0] >= 0.4
    assert verdict(0.09)[1].scope == "all time"
    problem, broken = verdict(0.15)
    assert broken.status == "violated" and broken.witness.step > problem.horizon
    start, _, step, excess, noise = broken.witness
    assert simulate(problem, constant_controller(problem, 0), start, step, noise).violation == excess


def test_noise_that_swings_a_unit_far_from_its_tangent_is_proved_with_chords():
    problem = scalar(
        lambda x, p: x - 0.2 * pyo.tanh(x + p.e),
        noise={"e": (-0.6, 0.6)},
        states={"x": (-3, 3)},
        setpoint={"x": 0},
    )
    verdict = verify(problem, constant_controller(problem, 0))
    # An error that stays at one end of its range moves x by as much.
    assert (verdict.scope, verdict.converges) == ("all time", True) and 0.6 <= verdict.offsets[0] < 1.2


def test_the_offsets_hold_from_the_verdicts_set_point_for_every_constant():
    problem = ControlProblem(
        {"x": (-2, 2)},
        {"u": (-1, 1)},
        lambda x, u, p: {"x": 0.5 * x.x + u.u + 0.3 * p.a * p.b},
        lambda x, u, p: u.u**2,
        initial={"x": (0, 0.1)},
        parameters={"a": (-1, 1), "b": (-0.5, 1), "fixed": 2.0},
        horizon=5,
        integrator="discrete",
    )
    controller, starts = constant_controller(problem, 0), problem.sample(200)
    verdict, ends = verify(problem, controller), simulate(problem, controller, starts, 60).states[-1]
    set_points = np.array([verdict.set_point(a=a, b=b) for _, a, b, _ in starts])
    assert np.abs(ends - set_points).max() <= verdict.offsets[0] < 0.5
    assert "the computed set point" in verdict.statement
    for constants, cause in ({"a": 0}, "takes the constants"), ({"a": 0, "b": 2}, "outside"):
        with pytest.raises(ModelError, match=cause):
            verdict.set_point(**constants)


def test_the_offsets_are_from_the_cheapest_steady_state_and_not_from_the_nearest():
    problem = replace(
        scalar(lambda x: x - 0.2 * (x**3 - x), states={"x": (-2, 2)}, initial={"x": (-1.1, -0.9)}),
        inputs={"u": (-1e-3, 1e-3)},
        stage_cost=lambda x, u: (x.x - 1) ** 2,
    )
    verdict = verify(problem, constant_controller(problem, 0))
    assert verdict.converges and verdict.set_point() == pytest.approx([1], abs=0.01)
    assert verdict.offsets == pytest.approx([2], abs=0.01)


def test_a_limit_that_is_broken_only_after_the_horizon_is_violated_unless_that_is_the_episode():
    problem = scalar(lambda x: 1.1 * x)
    verdict = verify(problem, constant_controller(problem, 0))
    assert (verdict.status, verdict.witness.step) == ("violated", 150)
    assert verdict.lower == pytest.approx(0.1 * 1.1**150 - 1) and verdict.upper < 1.06 * verdict.lower
    episode = verify(replace(problem, terminal="none"), constant_controller(problem, 0))
    assert (episode.status, episode.scope, episode.converges) == ("proved", "horizon", False)


def test_runs_that_may_end_apart_are_not_said_to_converge():
    problem = scalar(lambda x: 0.6 * pyo.tanh(4 * x) + 0.01)
    verdict = Verifier(problem, constant_controller(problem, 0), np.random.default_rng(0)).decide(1.0)
    ends = simulate(problem, constant_controller(problem, 0), [[-0.1], [0.1]], 50).states[-1]
    assert np.ptp(ends) > 1 and (verdict.scope, verdict.converges) == ("all time", False)


def test_an_integral_removes_the_offset_for_every_reference_and_load():
    problem = ControlProblem(
        {"x": (-2, 2)},
        {"u": (-3, 3)},
        lambda x, u, p: {"x": 0.5 * x.x - 0.1 * x.x**2 + u.u + p.load},
        lambda x, u, p: (x.x - p.r) ** 2,
        initial={"x": (-0.5, 0.5)},
        references={"r": (0, 0.5)},
        parameters={"load": (-0.2, 0.2)},
        track={"x": "r"},
        horizon=10,
        integrator="discrete",
    )
    observed = problem.sensed_ports.observed
    error = np.array([[-1.0, 1.0]])
    weights = np.hstack([0.1 * error * observed.scale, [[1.0, 0.0]]])
    update = Layer(weights, 0.1 * error @ observed.center)
    observer = Observer(("integral",), [np.inf], Layer(np.zeros((1, 2)), np.zeros(1)), [update])
    controller = Controller(problem.sensed_ports, [Layer([[0, 0, 0.5]], [0])], observer=observer)
    verdict = verify(problem, controller)
    assert (verdict.scope, verdict.converges) == ("all time", True) and verdict.offsets[0] < 1e-4


def test_a_running_total_need_not_come_to_rest():
    problem = ControlProblem(
        {"speed": (0, 2), "way": None},
        {"u": (-1, 1)},
        lambda x, u: {"speed": 1 - x.speed**2 + u.u, "way": x.speed},
        lambda x, u: (x.speed - 1) ** 2,
        initial={"speed": (0.5, 1.5), "way": (0, 1)},
        dt=0.2,
        horizon=5,
    )
    controller = constant_controller(problem, 0)
    verdict = verify(problem, controller)
    assert verdict.converges and verdict.offsets[0] < 1e-4 and verdict.offsets[1] == np.inf
    # A bound on it is broken in the end, and so no proof is for all time.
    bounded = replace(problem, states={"speed": (0, 2), "way": (0, 1e3)})
    assert not proof_without_search(bounded, controller).is_for_all_time


def test_the_estimate_tells_a_small_proof_from_a_large_one_and_from_none():
    def estimate(pole, count):
        """The first step hides a zero from the enclosure, so that each of so many sides must be cut."""
        names = [f"x{index}" for index in range(count)]

        def dynamics(x, u):
            zero = sum(pyo.sin(4 * value) ** 2 + pyo.cos(4 * value) ** 2 - 1 for value in x)
            return dict.fromkeys(names, u.u) | {"x0": pole * x.x0 + zero}

        box = dict.fromkeys(names, (-1, 1))
        problem = ControlProblem(
            dict.fromkeys(names, (None, 2)), {"u": (-1, 1)}, dynamics, lambda x, u: 0, initial=box, horizon=2,
            integrator="discrete",
        )  # fmt: skip
        return Verifier(problem, constant_controller(problem, 0), np.random.default_rng(0)).estimate().whole

    assert 30 * estimate(0.2, 1) < estimate(0.2, 8) < np.inf == estimate(-1.0, 1)


@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid", "ramp"])
def test_the_exported_c_keeps_within_the_rounding_that_a_proof_carries(activation, tmp_path):
    inputs = {"both": (100.1, 107.3), "above": (None, -0.3), "limited": (50, 60)}
    problem = ControlProblem(
        {"a": (290, 310), "b": (-1e-3, 1e-3)},
        inputs,
        lambda x, u: {"a": u.both, "b": u.above},
        lambda x, u: x.a,
        rate_limits={"limited": 0.7},
        initial_inputs={"above": (-2, -1)},
        dt=1,
        horizon=2,
    )
    rng = np.random.default_rng(0)
    layers = [Layer(rng.normal(size=shape), rng.normal(size=shape[0])) for shape in [(9, 5), (3, 9)]]
    layers[1] = Layer(layers[1].weights / 3, layers[1].biases)
    controller = Controller(problem.ports, layers, activation, bypass=rng.normal(size=(3, 5)) / 3)
    source = export_c(controller, tmp_path, precision="single")[1]
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-lm", "-o", tmp_path / "c.so"], check=True)
    library, starts = ctypes.CDLL(tmp_path / "c.so"), problem.sample(2000)
    exported = np.zeros((len(starts), 3), np.float32)
    for start, u in zip(np.float32(starts), exported, strict=True):
        arrays = start[:2], start[2:], u
        assert library.controller_step(*(ctypes.c_void_p(array.ctypes.data) for array in arrays)) == 0
    single, double = (
        ClosedLoop(problem, controller, precision).step(Zonotopes.box(starts, starts)).inputs
        for precision in ("single", "double")
    )
    assert ((single.lower <= exported) & (exported <= single.upper)).all()
    assert ((double.lower > exported) | (exported > double.upper)).mean() > 0.5
    assert np.median(single.radius) < 1e-3


def test_a_margin_that_single_precision_could_use_up_is_proved_for_double_alone():
    def verdict(margin):
        problem = scalar(lambda x: x / 2, states={"x": (-1, 0.6 + margin)}, setpoint={"x": 0.6})
        return verify(problem, constant_controller(problem, 0.3))

    wide, narrow = verdict(0.1), verdict(1e-7)
    assert (wide.precision, wide.record.precision) == ("single", "single")
    assert (narrow.status, narrow.precision) == ("proved", "double") and "not in single" in narrow.statement
