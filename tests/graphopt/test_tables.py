"""Every entry in the tables of functions, activations and integrators, on each back end."""

import math
import subprocess
from dataclasses import replace

import casadi as ca
import numpy as np
import plants
import pyomo.environ as pyo
import pytest
from onnx.reference import ReferenceEvaluator
from pyomo.core.expr.numeric_expr import MaxExpression, MinExpression
from scipy.integrate import solve_ivp

from graphopt import ModelError, atan2
from graphopt.compile.expressions import interpreter, tape
from graphopt.compile.expressions.circuit import Circuit
from graphopt.compile.expressions.constant_steps import build
from graphopt.compile.expressions.functions import FUNCTIONS, Curve
from graphopt.compile.expressions.shapes import split_into_terms
from graphopt.compile.expressions.trace import Unsupported, trace
from graphopt.control import Controller, Network, export_c, export_onnx, simulate
from graphopt.control.model import integrators
from graphopt.control.model.open_loop import OpenLoop
from graphopt.control.policy.activations import ACTIVATIONS
from graphopt.control.verification.closed_loop import ClosedLoop
from graphopt.control.verification.enclosure import Builder, Enclosure, Zonotopes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPELLED_OTHERWISE = {
    "abs": abs,
    "atan2": atan2,
    "min": lambda *terms: MinExpression(terms),
    "max": lambda *terms: MaxExpression(terms),
}
#: Written apart from the table, which must not have an entry that this lacks.
ACTIVATION_FORMULAS = {
    "tanh": np.tanh,
    "ramp": lambda x: np.exp(np.arcsinh(x)) / 2,
    "relu": lambda x: x * (x > 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


def run_tape(recorded, inputs):
    """The tape's first output, for each column of inputs."""
    job = interpreter.Job(recorded, np.arange(len(inputs))[:, None], np.array([[0], [-1]]))
    return interpreter.TapeProgram([job], np.empty(0))(np.ascontiguousarray(inputs), 1)[0]


def traced_kernel(name, fixed):
    model = pyo.ConcreteModel()
    model.v = pyo.Var(range(FUNCTIONS[name].arity), initialize=0.5)
    if fixed:
        model.v.fix()
    expression = (SPELLED_OTHERWISE.get(name) or getattr(pyo, name))(*model.v.values())
    (terms,) = split_into_terms(trace([expression])[0])
    return tape.Kernel(terms.shape, tuple(range(len(model.v))))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_slope_agree_with_numpy(name):
    entry = FUNCTIONS[name]
    reference = getattr(np, {"min": "minimum", "max": "maximum"}.get(name, name))
    points = np.random.default_rng(0).uniform(-3, 3, (entry.arity, 300))
    kernel, expected = traced_kernel(name, entry.fixed_only), reference(*points)
    np.testing.assert_allclose(run_tape(kernel.values, points), expected, rtol=1e-14)
    assert entry.partial_domain == np.isnan(expected).any() == bool(kernel.fragile)
    if entry.fixed_only:
        with pytest.raises(Unsupported, match="not smooth"):
            traced_kernel(name, fixed=False)
        return
    points = points[:, np.isfinite(expected)]
    nudge = 1e-7 * np.eye(entry.arity)[:, :1]
    slopes = (reference(*(points + nudge)) - reference(*(points - nudge))) / 2e-7
    first_slope = run_tape(kernel.jacobian.tape, points)
    np.testing.assert_allclose(first_slope, slopes, rtol=1e-5, atol=1e-7)
    if isinstance(entry.enclosure, Curve):
        np.testing.assert_allclose(entry.enclosure.slope(*points), slopes, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_agrees_with_its_formula_in_training_and_in_proofs(name):
    entry, formula = ACTIVATIONS[name], ACTIVATION_FORMULAS[name]
    center, radius = np.linspace(-6, 6, 41), np.resize([3, 0.3, 1e-3], 41)
    assert [pyo.value(entry.pyomo(x)) for x in center.tolist()] == pytest.approx(formula(center), rel=1e-12)
    builder = Builder()
    enclosure = Enclosure(builder, [builder.curve(entry.curve, *builder.inputs(1))])
    found = enclosure(Zonotopes.box((center - radius)[:, None], (center + radius)[:, None], [0]))
    slope, error = found.generators[:, 0].T
    shares = np.linspace(-1, 1, 101)[:, None]
    line = found.center[:, 0] + slope * shares
    assert (np.abs(formula(center + radius * shares) - line) <= error + 1e-14).all()
    is_smooth = (center != 0) | (name != "relu")
    assert error[(radius == 1e-3) & is_smooth].max() < 1e-6


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_controller_with_an_activation_is_the_same_everywhere(name, tmp_path):
    problem = plants.oscillator()
    network = Network.for_problem(problem, (4, 3))
    replace(network.controller(3 * network.initial_weights()), activation=name).save(tmp_path / "c.json")
    controller, x = Controller.load(tmp_path / "c.json"), problem.sample(32)
    signal = controller.states.scaled(x)
    for weights, biases in controller.layers:
        sums = signal @ weights.T + biases
        signal = ACTIVATION_FORMULAS[name](sums)
    expected = pytest.approx(5 * np.tanh(sums), rel=1e-10)

    assert controller(x) == expected
    assert expected == ClosedLoop(problem, controller, "double").step(Zonotopes.box(x, x)).inputs.center
    exported = ReferenceEvaluator(str(export_onnx(controller, tmp_path / "c.onnx")))
    assert exported.run(["u"], {"x": x})[0] == expected
    # The test vectors in the C come from the call that was checked above.
    _, source, test = export_c(controller, tmp_path)
    subprocess.run(["gcc", "-Wall", "-Werror", source, test, "-lm", "-o", tmp_path / "check"], check=True)
    assert subprocess.run(tmp_path / "check", capture_output=True).stdout.startswith(b"0 wrong")


@pytest.fixture(params=[*integrators.INTEGRATORS, "radau5"])
def integrator(request, monkeypatch):
    """Each entry, and Radau IIA with three stages, to show that one more entry is all that it takes."""
    root = math.sqrt(6)
    matrix = (
        ((88 - 7 * root) / 360, (296 - 169 * root) / 1800, (-2 + 3 * root) / 225),
        ((296 + 169 * root) / 1800, (88 + 7 * root) / 360, (-2 - 3 * root) / 225),
        ((16 - root) / 36, (16 + root) / 36, 1 / 9),
    )
    monkeypatch.setitem(
        integrators.INTEGRATORS, "radau5", integrators.implicit_runge_kutta("Radau", matrix, 5)
    )
    return request.param


def test_an_integrator_converges_at_its_stated_order(integrator):
    def rates(_, x):
        return [x[1], (1 - x[0] ** 2) * x[1] - x[0] + 0.3]

    def end(steps):
        problem = plants.oscillator(integrator=integrator, dt=1 / steps, horizon=steps)
        return simulate(problem, lambda x: np.full((len(x), 1), 0.3), [[1, -0.5]]).states[-1, 0]

    order = integrators.INTEGRATORS[integrator].order
    if order is None:
        assert end(1) == pytest.approx(rates(0, [1, -0.5]))
        return
    exact = solve_ivp(rates, (0, 1), [1, -0.5], "DOP853", rtol=1e-13, atol=1e-13).y[:, -1]
    coarse, fine = (np.abs(end(steps) - exact).max() for steps in (10, 20))
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.3)


def test_an_integrator_takes_the_same_step_in_simulation_optimisation_and_proof(integrator):
    problem = plants.oscillator(integrator=integrator, horizon=1)
    network, x = Network.for_problem(problem, 3), problem.sample(4)
    controller = network.controller(0.1 * network.initial_weights())
    simulated = simulate(problem, controller, x).states[1]
    enclosed = ClosedLoop(problem, controller).step(Zonotopes.box(x - 1e-6, x + 1e-6, [0, 1])).following
    assert ((enclosed.lower <= simulated) & (simulated <= enclosed.upper)).all()
    assert (enclosed.upper - enclosed.lower).max() < 1e-4

    open_loop = OpenLoop(problem, foresight=False)
    plans = open_loop.solve(x, open_loop.guess(x))
    replayed = simulate(problem, lambda _: controller.inputs.physical(plans.inputs[:, 0]), x).states[1]
    assert plans.solved.all()
    assert controller.states.physical(plans.states[:, 0]) == pytest.approx(replayed, abs=1e-7)


def test_an_unknown_member_is_an_error():
    network, x = Network.for_problem(plants.oscillator()), ca.DM(1)
    for name in "gauss", ["rk4"]:
        with pytest.raises(ModelError, match=r"integrator must be one of .*'rk4'"):
            plants.oscillator(integrator=name)
    with pytest.raises(ModelError, match=r"activation must be one of .*'tanh'.* not 'swish'"):
        replace(network.controller(network.initial_weights()), activation="swish")
    for name in "erf", ("%", 2.0):
        with pytest.raises(ModelError, match="cannot differentiate"):
            build(name, [x])
        with pytest.raises(ModelError, match="cannot differentiate"):
            Circuit().step(name, [0])
        with pytest.raises(ModelError, match="cannot enclose"):
            (builder := Builder()).apply(name, *builder.inputs(1))
    unknown = max(interpreter.FUNCTION_OPERATIONS.values()) + 1
    with pytest.raises(ValueError, match="not in its table"):
        run_tape(interpreter.Tape(np.array([[unknown, 1, 0, 0]], np.int32), np.empty(0), 2), np.ones((1, 1)))
