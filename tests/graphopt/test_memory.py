"""Controllers with memory: in Python, in their file, in C of both precisions, and in ONNX."""

import ctypes
import json
import pickle
import re
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pyomo.environ as pyo
import pytest
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

from graphopt import ModelError
from graphopt.cli import app
from graphopt.control import NMPC, Controller, ControlProblem, export_c, export_onnx, simulate
from graphopt.control.model.feedback import Feedback
from graphopt.control.model.fingerprint import record_of
from graphopt.control.policy.forward import Algebra, Layer, limiter
from graphopt.control.policy.observer import Observer
from graphopt.control.policy.records import VerdictRecord

GCC = ["gcc", "-std=c99", "-O2", "-Wall", "-Wextra", "-Wshadow", "-pedantic", "-Werror"]
NO_DOUBLES = ["-Wdouble-promotion", "-Wfloat-conversion"]
RATE = 0.05


def plant(x, u, p):
    return {"a": 0.9 * x.a + 0.1 * u.v + p.w, "b": 0.8 * x.b + 0.2 * p.k * x.a + 0.01 * u.heat}


PROBLEM = ControlProblem(
    {"a": (-2, 2), "b": (-2, 2)},
    {"v": (-0.1, 0.7), "heat": (2, None)},
    plant,
    lambda x, u, p: (x.b - p.r) ** 2,
    integrator="discrete",
    horizon=12,
    references={"r": (0, 1)},
    parameters={"k": (0.9, 1.1)},
    noise={"w": (-0.01, 0.03), "e": (-0.1, 0.1)},
    measurements=lambda x, p: {"*/ level": 100 + 10 * pyo.sin(x.b) + p.e},
    rate_limits={"v": RATE},
    initial_inputs={"v": (0.0, 0.2), "heat": (3, 3)},
)


@pytest.fixture(scope="module")
def controller():
    generator = np.random.default_rng(0)

    def layer(outputs, inputs):
        return Layer(
            generator.normal(size=(outputs, inputs)) / inputs**0.5, generator.normal(size=outputs) / 3
        )

    update = [layer(4, 9), layer(3, 4)]
    observer = Observer(("a", "b", "*/"), [np.inf, np.inf, 0.3], layer(3, 4), update, layer(3, 9).weights / 2)
    layers = [layer(5, 7), layer(2, 5)]
    return Controller(PROBLEM.sensed_ports, layers, bypass=layer(2, 7).weights, observer=observer)


@pytest.fixture(scope="module")
def readings():
    """Each step's measurement and reference."""
    return np.random.default_rng(1).uniform([90, 0], [110, 1], (40, 2)).astype(np.float32).astype(float)


def as_documented(saved, readings):
    """The inputs that the manual's description of controller.json gives."""
    observer, inputs, u, memory = saved["observer"], saved["inputs"], saved["initial_inputs"], None
    signals = saved["states"] + inputs + saved["references"]
    center, scale = (np.array([signal[key] for signal in signals]) for key in ("center", "scale"))

    def network(part, values):
        hidden, last = part["layers"]
        units = np.tanh(hidden["weights"] @ values + hidden["biases"])
        return last["weights"] @ units + last["biases"] + part["bypass"] @ values

    for measured, reference in readings:
        s = (np.array([measured, *u, reference]) - center) / scale
        memory = observer["first"]["weights"] @ s + observer["first"]["biases"] if memory is None else memory
        a = network(saved, np.append(s, memory))
        wanted = center[1:3] + scale[1:3] * np.array([np.tanh(a[0]), (a[1] + np.hypot(a[1], 1)) / 2])
        move = (wanted[0] - u[0]) / RATE
        u = np.array([u[0] + RATE * move / (1 + move**8) ** (1 / 8), wanted[1]])
        memory = network(observer, np.concatenate([s, memory, (u - center[1:3]) / scale[1:3]]))
        memory[2] = np.clip(memory[2], -0.3, 0.3)
        yield u


def run(loop, readings):
    return np.array([loop([measured], reference=[reference]) for measured, reference in readings])


def test_a_loop_computes_what_its_file_says(controller, readings, tmp_path):
    controller.save(tmp_path / "c.json")
    saved = json.loads((tmp_path / "c.json").read_text())
    assert saved["initial_inputs"] == [0.1, 3]
    expected = list(as_documented(saved, readings))
    for copy in controller, Controller.load(tmp_path / "c.json"), pickle.loads(pickle.dumps(controller)):
        np.testing.assert_allclose(run(copy.start(), readings), expected, 1e-11, 1e-13)
        assert copy.fingerprint == controller.fingerprint
    other = controller.observer._replace(limits=np.array([np.inf, np.inf, 0.4]))
    assert replace(controller, observer=other).fingerprint != controller.fingerprint


def test_a_loop_runs_a_batch_and_survives_a_lost_reading(controller, readings):
    expected, loop = run(controller.start(), readings), controller.start()
    for step, (measured, reference) in enumerate(readings[:-1]):
        # The second plant's first reading is lost, so it runs one step behind.
        late = readings[step - 1] if step else [np.nan, 0.5]
        u = loop([[measured], [late[0]]], reference=[reference, late[1]])
        np.testing.assert_allclose(u, [expected[step], expected[step - 1] if step else [np.nan] * 2], 1e-12)
    with pytest.raises(ModelError, match=r"shape \(2,"):
        loop([[100.0]] * 3, reference=0.5)


def test_the_first_move_is_from_the_given_inputs(controller):
    u = controller.start(previous={"v": 0.6, "heat": 2})({"*/ level": 100}, reference=0.5)
    assert abs(u[0] - 0.6) <= RATE


def test_a_controller_with_memory_refuses_a_bare_call_and_a_misfit_observer(controller):
    with pytest.raises(ModelError, match=r"controller\.start\(\)"):
        controller([100.0], reference=0.5, previous=[0, 2])
    with pytest.raises(ModelError, match="first estimate"):
        replace(controller, observer=controller.observer._replace(first=controller.layers[0]))
    with pytest.raises(ModelError, match="needs 5 rows of 4 weights"):
        replace(controller, observer=None)


def test_simulation_and_the_symbolic_step_agree_with_a_loop_run_by_hand(controller):
    starts = PROBLEM.sample(4)
    simulated = simulate(PROBLEM, controller, starts)
    algebra = Algebra(lambda f, a: f.curve.value(a), limiter, np.concatenate, clip=np.clip)

    def measure(x, p):
        return np.array([100 + 10 * np.sin(x[1]) + p[3]])

    def advance(x, u, _, p):
        return np.array([0.9 * x[0] + 0.1 * u[0] + p[2], 0.8 * x[1] + 0.2 * p[1] * x[0] + 0.01 * u[1]]), None

    feedback = Feedback(PROBLEM, controller.policy, algebra, measure)
    for lane, start in enumerate(starts):
        x, loop, signals = start[:2], controller.start(start[2:4]), simulated.signals[:, lane]
        state = feedback.first_state(start[:4], signals[0])
        for step, p in enumerate(signals, 1):
            x, _ = advance(x, loop(measure(x, p), reference=p[0]), None, p)
            state = feedback.step(state, p, advance).state
            np.testing.assert_allclose(simulated.states[step, lane], x, 1e-10)
            np.testing.assert_allclose(state, [*x, *loop.previous, *loop.memory[1:]], 1e-10)


def test_noise_fills_its_range_and_belongs_to_its_start(controller):
    starts = PROBLEM.sample(8)
    noise = simulate(PROBLEM, controller, starts, 200).signals[:, :, 2:]
    np.testing.assert_allclose(
        [noise.min((0, 1)), noise.max((0, 1))], [[-0.01, -0.1], [0.03, 0.1]], atol=1e-3
    )
    assert np.abs(np.corrcoef([noise[1:, 0, 0], noise[:-1, 0, 0], noise[1:, 1, 0]]) - np.eye(3)).max() < 0.25
    np.testing.assert_array_equal(
        simulate(PROBLEM, controller, starts[3], 50).signals[:, 0, 2:], noise[:50, 3]
    )
    starts[:, -1] = 0.1
    held = simulate(PROBLEM, controller, starts, signals={"w": [0.0, 0.02]}).signals
    assert (held[:, :, 3] == 0.1).all() and (held[0, :, 2] == 0).all() and (held[1:, :, 2] == 0.02).all()


def test_a_function_sees_the_measurements_and_an_nmpc_the_states():
    seen = []
    simulate(
        PROBLEM, lambda y, **_: seen.append(y) or np.tile([0, 2], (len(y), 1)), [[0.5, 1]], 1, {"e": 0.1}
    )
    assert seen[0] == pytest.approx(100.1 + 10 * np.sin(1))
    ideal = replace(PROBLEM, measurements=None, move_penalty={"heat": 1})
    costs = [
        simulate(p, NMPC(p), [[0.5, 1]], 2).cost
        for p in (ideal, replace(ideal, measurements=PROBLEM.measurements))
    ]
    assert costs[0] == pytest.approx(costs[1])


def test_other_sensors_are_another_problem():
    changed = replace(PROBLEM, measurements=lambda x, p: {"*/ level": x.b + p.e})
    assert record_of(PROBLEM).differences(record_of(changed)) == ["sensors"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"measurements": lambda x, p: [x.a]}, "must return a dictionary"),
        ({"measurements": lambda x: {"y": x.a}}, r"it takes \(x, p\)"),
        ({"track": {"b": "r"}}, "not measured"),
        ({"track": {"*/ level": "k"}}, "a number or the name of a reference"),
        ({"noise": {"k": (0, 1)}}, "another kind of signal"),
        ({"noise": {"w": (0, np.inf)}}, "finite range"),
    ],
)
def test_bad_declarations_are_named(changes, message):
    with pytest.raises(ModelError, match=message):
        replace(PROBLEM, **changes)


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"), [("double", float, 1e-10), ("single", np.float32, 2e-4)]
)
def test_c_carries_the_same_state(controller, readings, tmp_path, precision, dtype, tolerance):
    _, source, test = export_c(controller, tmp_path, precision=precision)
    flags = GCC + NO_DOUBLES
    subprocess.run([*flags, "-shared", "-fPIC", source, test, "-lm", "-o", tmp_path / "c.so"], check=True)
    library, loop = ctypes.CDLL(tmp_path / "c.so"), controller.start()
    assert library.main() == 0
    memory, u = np.zeros(4, dtype), np.array([0.1, 3], dtype)

    def step(measured, reference):
        arrays = np.array([measured], dtype), u, np.array([reference], dtype), memory, u
        return library.controller_step(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))

    for measured, reference in readings:
        before = float(u[0])
        assert step(np.nan, reference) == 1 and step(measured, reference) == 0
        np.testing.assert_allclose(u, loop([measured], reference=reference), tolerance, tolerance)
        np.testing.assert_allclose(memory, loop.memory, tolerance, tolerance)
        assert abs(float(u[0]) - before) <= RATE + 1e-16


def test_single_precision_has_no_doubles_and_keeps_bounds_and_rates_exactly(tmp_path):
    # The first input is thrown from bound to bound, with moves whose eighth power overflows a float.
    inputs = {"slow": (-700.1, 700.1), "fast": (-0.3, 0.1)}
    problem = ControlProblem(
        {"x": (-1, 1)},
        inputs,
        lambda x, u: {"x": u.fast},
        lambda x, u: x.x**2,
        dt=1,
        horizon=2,
        rate_limits={"slow": 0.003},
    )
    hidden, last = Layer(np.eye(3), np.zeros(3)), Layer(np.array([[1e3, 0, 0]] * 2), np.zeros(2))
    controller = Controller(
        problem.ports, [hidden, hidden, last], ("sigmoid", "ramp"), bypass=last.weights * 9
    )
    files = export_c(controller, tmp_path, precision="single")
    code = re.sub(r"/\*.*?\*/", "", "".join(file.read_text() for file in files), flags=re.DOTALL)
    assert "double" not in code and not re.search(r"\d\.\d+(e[-+]\d+)?(?![\def])", code)
    subprocess.run(
        [*GCC, *NO_DOUBLES, "-shared", "-fPIC", *files[1:], "-lm", "-o", "c.so"], cwd=tmp_path, check=True
    )
    needed = subprocess.run(["nm", "-uj", "c.so"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "expf" in needed and not re.search(r"^(exp|sqrt|fabs|pow|tanh)\b", needed, re.MULTILINE)
    library = ctypes.CDLL(tmp_path / "c.so")
    assert library.main() == 0
    for sign, before in zip(np.resize([1, -1], 400), np.float32(np.linspace(-200, 200, 400)), strict=True):
        x, u = np.float32([sign]), np.float32([before, 0])
        assert library.controller_step(*(ctypes.c_void_p(array.ctypes.data) for array in (x, u, u))) == 0
        assert 0.0027 < sign * (float(u[0]) - float(before)) <= 0.003
        assert -0.3 <= float(u[1]) <= 0.1 and u[1] == pytest.approx(0.1 if sign > 0 else -0.3)


def test_single_precision_vectors_notice_a_wrong_weight(controller, tmp_path):
    _, source, test = export_c(controller, tmp_path, precision="single")
    weight = np.float32(controller.observer.layers[0].weights[0, 0])
    assert f"{weight!s}f" in source.read_text()
    source.write_text(source.read_text().replace(f"{weight!s}f", f"{weight + 0.002}f"))
    subprocess.run([*GCC, source, test, "-lm", "-o", tmp_path / "check"], check=True)
    assert subprocess.run(tmp_path / "check", capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("bounds", "message"), [((1e7, 1e7 + 1), "would move u by"), ((0, 1e40), "beyond the range")]
)
def test_single_precision_is_refused_where_it_cannot_serve(bounds, message, tmp_path):
    problem = ControlProblem(
        {"x": bounds}, {"u": (0, 1)}, lambda x, u: {"x": u.u}, lambda x, u: u.u, dt=1, horizon=2
    )
    controller = Controller(problem.ports, [Layer(np.ones((1, 1)), np.zeros(1))])
    with pytest.raises(ModelError, match=message):
        export_c(controller, tmp_path, precision="single")
    with pytest.raises(ModelError, match='"double" or "single"'):
        export_c(controller, tmp_path, precision="half")
    assert not list(tmp_path.iterdir())


def test_onnx_carries_the_same_state(controller, readings, tmp_path):
    path = export_onnx(controller, tmp_path / "c.onnx")
    onnx.checker.check_model(path, full_check=True)
    try:
        from onnxruntime import InferenceSession
    except ImportError:
        InferenceSession = ReferenceEvaluator
    session, loop = InferenceSession(str(path)), controller.start()
    memory, u = np.zeros((1, 4)), np.array([[0.1, 3]])
    for measured, reference in readings:
        given = {"previous": u, "reference": np.array([[reference]]), "memory": memory}
        _, kept = session.run(None, given | {"x": np.array([[np.nan]])})
        np.testing.assert_array_equal(kept, memory)
        u, memory = session.run(["u", "next_memory"], given | {"x": np.array([[measured]])})
        np.testing.assert_allclose(u[0], loop([measured], reference=reference), 1e-10, 1e-12)
        np.testing.assert_allclose(memory[0], loop.memory, 1e-10, 1e-12)


@pytest.mark.parametrize(
    ("covered", "status"), [("single", "proved"), ("double", "unknown"), (None, "unknown")]
)
def test_the_command_claims_a_proof_only_of_a_precision_that_it_covers(controller, tmp_path, covered, status):
    proof = {"status": "proved", "scope": "all time", "statement": "Proved.", "precision": covered}
    record = VerdictRecord(**proof, network=controller.fingerprint, problem=record_of(PROBLEM))
    replace(controller).adopt(record).save(file := tmp_path / "c.json")
    command = ["export", str(file), "--precision", "single", "--json"]
    assert json.loads(CliRunner().invoke(app, command).stdout)["verdict"] == status
    header = (tmp_path / "controller.h").read_text()
    assert f'CONTROLLER_VERDICT "{status}"' in header and "float *memory" in header
    assert ("Nothing is proved of this code" in header) == (status == "unknown")
    refused = CliRunner().invoke(app, [*command, "--format", "onnx"])
    assert refused.exit_code and "is for --format c" in refused.output
