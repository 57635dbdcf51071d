"""Algebraic variables, and plants from `pyomo.dae` and CasADi, against independent solvers."""

import pickle
from dataclasses import replace

import casadi as ca
import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.integrate import solve_ivp
from scipy.optimize import brentq, root

from graphopt import ModelError
from graphopt.control import NMPC, Controller, ControlProblem, local_law, simulate, train, verify
from graphopt.control.model.fingerprint import fingerprints


def tank(equations, **changes):
    statement = {
        "states": {"h": (0.05, 2)},
        "inputs": {"pump": (0, 1.5)},
        "dynamics": lambda x, u: {"h": u.pump - x.q},
        "stage_cost": lambda x, u: (x.h - 1) ** 2 + 0.1 * (u.pump - x.q) ** 2,
        "algebraic": {"q": (0, None)},
        "initial": {"h": (0.5, 1.5)},
        "dt": 0.2,
        "horizon": 8,
        "terminal": "none",
    }
    return ControlProblem(equations=equations, **statement | changes)


def pipe(x, u):
    return [x.q**3 + x.q == x.h]


def pipe_flow(h):
    """The same by Cardano's formula."""
    radical = pyo.sqrt(h**2 / 4 + 1 / 27)
    return (radical + h / 2) ** (1 / 3) - (radical - h / 2) ** (1 / 3)


def constant(*inputs):
    return lambda x: np.tile(inputs, (len(x), 1))


def exact(rates, start, problem):
    span = 0, problem.dt * problem.horizon
    return solve_ivp(lambda _, x: rates(x), span, start, rtol=1e-11, atol=1e-12).y[:, -1]


@pytest.mark.parametrize(("integrator", "accuracy"), [("euler", 3e-2), ("rk4", 3e-6), ("radau", 3e-5)])
@pytest.mark.parametrize(
    ("residual", "unknowns"),
    [
        (lambda q, h, u: q**2 - h, ()),
        (lambda q, h, u: (1 + h) * q - h - 0.2 * u, ()),
        (lambda q, h, u: q**3 + q * (1 + u) - h, ("q",)),
        # The other root is negative.
        (lambda q, h, u: q**2 + 0.5 * q - h, ("q",)),
    ],
)
def test_a_run_follows_the_differential_algebraic_equation(residual, unknowns, integrator, accuracy):
    problem = tank(lambda x, u: [residual(x.q, x.h, u.pump) == 0], integrator=integrator)
    assert problem.algebraic_system.unknowns == unknowns
    run = simulate(problem, constant(0.4), [[1.2]])
    wanted = exact(lambda x: [0.4 - brentq(residual, 0, 9, (x[0], 0.4), xtol=1e-14)], [1.2], problem)
    assert run.states[-1, 0] == pytest.approx(wanted, abs=accuracy) and run.violation == 0


@pytest.mark.parametrize("seed", range(6))
def test_random_systems_are_solved_whatever_their_order_and_structure(seed):
    generator, n = np.random.default_rng(seed), 2 + seed
    matrix = generator.uniform(-1, 1, (n, n)) * (generator.random((n, n)) < 0.7) + n * np.eye(n)
    cubic, order = generator.random(n) * (generator.random(n) < 0.3), generator.permutation(n)
    names = [f"z{index}" for index in range(n)]

    def residuals(z, h):
        rows = (matrix * (1 + h)) @ np.array(z) - h * np.arange(1, n + 1)
        return [rows[i] + cubic[i] * z[i] ** 3 if cubic[i] else rows[i] for i in order]

    problem = tank(
        lambda x, u: [row == 0 for row in residuals([x[name] for name in names], x.h)],
        algebraic=dict.fromkeys(names),
        dynamics=lambda x, u: {"h": sum(x[name] * weight for weight, name in enumerate(names, 1))},
        stage_cost=lambda x, u: x.z0,
        integrator="discrete",
        horizon=1,
    )
    run = simulate(problem, constant(0), [[0.7]])
    reached = root(residuals, np.zeros(n), 0.7, "lm").x @ np.arange(1, n + 1)
    assert run.states[1, 0, 0] == pytest.approx(reached, rel=1e-9)
    assert run.cost == pytest.approx(root(residuals, np.zeros(n), reached, "lm").x[0], rel=1e-8)


@pytest.mark.parametrize("unit", [1e-7, 1e6])
def test_the_units_of_an_unknown_do_not_matter(unit):
    problem = tank(
        lambda x, u: [(x.q / unit) ** 3 + x.q / unit == x.h],
        dynamics=lambda x, u: {"h": u.pump - x.q / unit},
        stage_cost=lambda x, u: (x.h - 1) ** 2 + 0.1 * (u.pump - x.q / unit) ** 2,
    )
    assert NMPC(problem)([0.9]) == pytest.approx(NMPC(tank(pipe))([0.9]), abs=1e-6)


def test_the_bounds_choose_the_solution():
    # From the usual value of q, Newton's method heads for the negative root once h is large.
    problem = tank(lambda x, u: [x.q**2 - 8 * (x.h - 1) * x.q == 1], initial={"h": (0.1, 1.9)}, horizon=1)
    problem = replace(problem, integrator="discrete", dynamics=lambda x, u: {"h": x.q / 10})
    h = np.linspace(0.1, 1.9, 19)
    wanted = 4 * (h - 1) + np.sqrt(16 * (h - 1) ** 2 + 1)
    assert simulate(problem, constant(0), h[:, None]).states[1, :, 0] == pytest.approx(wanted / 10)


@pytest.mark.parametrize("integrator", ["rk4", "radau"])
def test_nmpc_and_the_local_law_agree_with_those_of_the_solved_equation(integrator):
    implicit = tank(pipe, integrator=integrator, algebraic={"q": (0, 0.8)}, initial={"h": (0.5, 1.2)})
    explicit = replace(implicit, equations=lambda x, u: [x.q == pipe_flow(x.h)])
    assert implicit.algebraic_system.unknowns and not explicit.algebraic_system.unknowns
    starts = np.array([[0.6], [0.95], [1.2]])
    assert NMPC(implicit)(starts) == pytest.approx(NMPC(explicit)(starts), abs=1e-5)
    laws = [local_law(replace(problem, terminal="lqr")) for problem in (implicit, explicit)]
    assert laws[0].input == pytest.approx(pipe_flow(1.0), abs=1e-5)
    assert laws[0].gain == pytest.approx(laws[1].gain, rel=1e-3)


def test_training_keeps_the_bound_of_an_algebraic_variable():
    problem = tank(
        pipe, algebraic={"q": (0, 0.6)}, initial={"h": (0.4, 0.7)}, integrator="radau", dt=0.4, horizon=3
    )
    result = train(problem, hidden=3, verify=False)
    peak = max(map(pipe_flow, simulate(problem, result.controller).states.ravel()))
    assert 0.58 < peak <= 0.6 + 1e-4


def proportional(problem):
    return Controller(problem.ports.unscaled(), [(np.array([[-1.0]]), np.array([1.7]))])


@pytest.mark.parametrize("integrator", ["euler", "rk4", "radau"])
def test_a_proof_covers_algebraic_variables(integrator):
    problem = tank(pipe, integrator=integrator)
    verdict = verify(problem, proportional(problem))
    assert (verdict.status, verdict.scope, verdict.converges) == ("proved", "all time", True)


def test_the_bound_of_an_algebraic_variable_is_a_limit():
    problem = tank(pipe, integrator="euler", algebraic={"q": (0, 0.8)})
    verdict = verify(problem, proportional(problem), time_limit=0)
    assert verdict.status == "violated" and verdict.witness.limit == "the constraint q"


def test_a_loop_of_equations_is_proved():
    problem = tank(
        lambda x, u: [x.q + pyo.sin(x.r) / 3 == x.h, x.r == pyo.tanh(x.q) / 2],
        algebraic={"q": None, "r": None},
        integrator="euler",
    )
    assert verify(problem, proportional(problem)).status == "proved"


def test_equations_with_several_solutions_within_the_bounds_are_not_proved():
    problem = tank(lambda x, u: [x.q**2 + 0.5 * x.q == x.h], integrator="euler")
    assert verify(problem, proportional(problem)).status == "proved"
    verdict = verify(replace(problem, algebraic={"q": (-9, 9)}), proportional(problem))
    assert verdict.status == "unknown" and "only one solution" in verdict.statement


def test_equations_that_lose_their_solution_are_named():
    problem = tank(lambda x, u: [x.q**2 + 0.1 * x.q == 1.4 - x.h], integrator="euler")
    verdict = verify(problem, proportional(problem), time_limit=0)
    assert verdict.status == "violated" and "no solution of the equations for q" in verdict.statement


def test_an_edit_of_the_equations_is_noticed():
    area = [1.0]
    problem = tank(lambda x, u: [x.q**2 == area[0] * x.h])
    before, first = fingerprints(problem), simulate(problem, constant(0.4), [[1.0]]).states[1]
    area[0] = 2.0
    assert fingerprints(problem) != before and simulate(problem, constant(0.4), [[1.0]]).states[1] < first


@pytest.mark.parametrize(
    ("equations", "changes", "message"),
    [
        (lambda x, u: [x.h == 1], {}, "do not determine q.*not of index 1"),
        (lambda x, u: [x.q == 1, x.q == x.h], {}, "there are 2 for 1: q"),
        (lambda x, u: [x.q - x.h], {}, "equalities, written with =="),
        (lambda x, u: [x.r == x.h], {}, "'r' is not one of h, q"),
        (lambda x, u: [x.q**2 + x.q == -x.h], {}, "no solution for q within the bounds"),
        (lambda x, u: [x.q == u.pump], {"measurements": lambda x: {"y": x.q}}, "q cannot be read here"),
    ],
)
def test_faulty_equations_are_named(equations, changes, message):
    with pytest.raises(ModelError, match=message):
        simulate(tank(equations, **changes), constant(0.4))


def carts():
    """Two carts, whose accelerations are coupled by a mass matrix."""
    m = pyo.ConcreteModel()
    m.t, m.i = ContinuousSet(bounds=(0, 5)), pyo.RangeSet(2)
    m.stiffness, m.wind = pyo.Param(initialize=2.0, mutable=True), pyo.Param(m.t, default=0.0, mutable=True)
    m.s, m.v = pyo.Var(m.i, m.t, bounds=(-3, 3)), pyo.Var(m.t, m.i, bounds=(-4, 4))
    m.drive = pyo.Block()
    m.drive.force, m.spring = pyo.Var(m.t, bounds=(-1, 1)), pyo.Var(m.t)
    m.ds, m.dv = DerivativeVar(m.s, wrt=m.t), DerivativeVar(m.v, wrt=m.t)
    m.motion = pyo.Constraint(
        m.i, m.t, rule=lambda m, i, t: m.ds[i, t] == m.v[t, i] if t else pyo.Constraint.Skip
    )
    m.hooke = pyo.Constraint(m.t, rule=lambda m, t: m.spring[t] == m.stiffness * (m.s[1, t] - m.s[2, t]))
    m.first = pyo.Constraint(
        m.t,
        rule=lambda m, t: 2 * m.dv[t, 1] + pyo.cos(m.s[2, t]) * m.dv[t, 2] == m.drive.force[t] - m.spring[t],
    )
    m.second = pyo.Constraint(
        m.t, rule=lambda m, t: pyo.cos(m.s[2, t]) * m.dv[t, 1] + m.dv[t, 2] == m.spring[t] + m.wind[t]
    )
    m.gap = pyo.Constraint(m.t, rule=lambda m, t: m.s[1, t] - m.s[2, t] <= 0.1)
    m.start = pyo.Constraint(expr=m.s[1, 0] == 0)
    return m


SETTINGS = {"stage_cost": lambda x, u, *p: x[0] ** 2, "dt": 0.05, "horizon": 10, "terminal": "none"}


@pytest.mark.parametrize("discretisation", [None, "dae.finite_difference", "dae.collocation"])
def test_a_pyomo_dae_model_is_read(discretisation):
    def rates(x):
        spring, coupling = 3 * (x[0] - x[1]), np.cos(x[1])
        return [*x[2:], *np.linalg.solve([[2, coupling], [coupling, 1]], [0.5 - spring, spring + 0.1])]

    m = carts()
    if discretisation:
        pyo.TransformationFactory(discretisation).apply_to(m, nfe=2)
    times = list(m.t)
    problem = ControlProblem.from_pyomo(
        m,
        inputs=[m.drive.force],
        parameters={"stiffness": (1, 3)},
        disturbances={"wind": (0, 0.2)},
        constraints=lambda x, u, p: {"load": x.spring <= 9},
        **SETTINGS,
    )
    assert dict(problem.states) == {"s[1]": (-3, 3), "s[2]": (-3, 3), "v[1]": (-4, 4), "v[2]": (-4, 4)}
    assert dict(problem.inputs) == {"drive.force": (-1, 1)} and list(m.t) == times
    assert problem.limits.names[-2:] == ("the constraint gap", "the constraint load")
    run = simulate(problem, lambda x, disturbance: constant(0.5)(x), [[0.4, 0, 0, 0.2, 0.1, 3]])
    assert run.states[-1, 0] == pytest.approx(exact(rates, [0.4, 0, 0, 0.2], problem), abs=1e-5)
    assert run.violation == pytest.approx(run.states[1, 0, 0] - run.states[1, 0, 1] - 0.1)


def test_a_model_that_is_discretised_in_space_is_read():
    m = pyo.ConcreteModel()
    m.t, m.x = ContinuousSet(bounds=(0, 1)), ContinuousSet(bounds=(0, 3))
    m.c, m.feed = pyo.Var(m.t, m.x, bounds=(0, 2)), pyo.Var(m.t, bounds=(0, 1))
    m.dt, m.dx = DerivativeVar(m.c, wrt=m.t), DerivativeVar(m.c, wrt=m.x)
    m.flow = pyo.Constraint(
        m.t, m.x, rule=lambda m, t, x: m.dt[t, x] == -m.dx[t, x] if x else m.c[t, x] == m.feed[t]
    )
    with pytest.raises(ModelError, match="Discretise the model in x first"):
        ControlProblem.from_pyomo(m, inputs=["feed"], time=m.t, **SETTINGS)
    pyo.TransformationFactory("dae.finite_difference").apply_to(m, wrt=m.x, nfe=3)
    problem = ControlProblem.from_pyomo(m, inputs=["feed"], time=m.t, **SETTINGS)
    run = simulate(problem, constant(0.5), [[1.0, 1.0, 1.0]])
    assert run.states[-1, 0] == pytest.approx(exact(lambda c: -np.diff(c, prepend=0.5), [1] * 3, problem))


@pytest.mark.parametrize("points", [[0, 1], [0, 1, 2]])
def test_blocks_for_each_time_and_rules_that_name_the_model_itself_are_read(points):
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(initialize=points)
    m.h, m.pump = pyo.Var(m.t, bounds=(0.05, 2)), pyo.Var(m.t, bounds=(0, 1))
    m.rise = DerivativeVar(m.h)

    @m.Block(m.t)
    def valve(block, t):
        block.q = pyo.Var(bounds=(0, None))
        block.law = pyo.Constraint(expr=block.q**3 + block.q == block.model().h[t])

    m.balance = pyo.Constraint(m.t, rule=lambda _, t: m.rise[t] == m.pump[t] - m.valve[t].q)
    problem = ControlProblem.from_pyomo(m, inputs=["pump"], **SETTINGS)
    assert problem.algebraic_system.unknowns == ("valve.q",)
    wanted = exact(lambda x: [0.4 - pipe_flow(x[0])], [1.0], problem)
    assert simulate(problem, constant(0.4), [[1.0]]).states[-1, 0] == pytest.approx(wanted)


def with_rule(rule):
    m = carts()
    m.extra = pyo.Constraint(m.t, rule=rule)
    return m


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (carts, {"inputs": ["power"]}, "inputs names power"),
        (carts, {"inputs": ["s"]}, r"s\[1\], s\[2\] has a differential equation"),
        (carts, {"inputs": []}, "5 equations for 6 .* drive.force"),
        (carts, {"states": {"w": (0, 1)}}, "states names w"),
        (carts, {"integrator": "discrete"}, "gives derivatives"),
        (pyo.ConcreteModel, {}, "The model has none"),
        (pyo.AbstractModel, {}, "ConcreteModel"),
        (
            lambda: with_rule(lambda m, t: m.spring[t] <= t if t else pyo.Constraint.Skip),
            {},
            "extra changes with time",
        ),
        (
            lambda: with_rule(lambda m, t: m.spring[t] <= m.spring[0] + 1),
            {},
            r"spring\[0\], which belongs to another",
        ),
    ],
)
def test_what_a_pyomo_dae_model_cannot_say_is_named(model, arguments, message):
    with pytest.raises(ModelError, match=message):
        ControlProblem.from_pyomo(model(), **{"inputs": ["drive.force"]} | SETTINGS | arguments)


CASADI_SIGNALS = {"states": {"a": (-2, 2), "b": (-2, 2)}, "inputs": {"u": (-1, 1)}}


@pytest.mark.parametrize("symbol", [ca.SX, ca.MX])
def test_each_operation_of_a_casadi_function_keeps_its_value(symbol):
    x, u, p = symbol.sym("x", 2), symbol.sym("u"), symbol.sym("p")
    a, b = x[0], x[1]
    functions = "sin", "cos", "tan", "exp", "tanh", "sinh", "cosh", "asin", "acos", "atan", "asinh", "atanh"
    terms = [getattr(ca, name)(a / 3) for name in (*functions, "fabs", "sign", "log1p", "expm1")]
    terms += [ca.sqrt(a + 3), ca.log(b + 3), ca.log10(b + 3), ca.acosh(b + 4), (a + 3) ** b, (a + 3) ** 0.3]
    terms += [
        ca.atan2(a, b),
        ca.hypot(a, b),
        ca.fmin(a, u),
        ca.fmax(b, p),
        ca.copysign(a, b),
        1 / (b + 3),
        2 * a,
    ]
    terms += [ca.if_else(a < b, a**2, -b), ca.logic_and(a <= 0, b > 0), ca.logic_or(a > 1, a == b), a != b]
    mixed = sum(term * np.sin(number) for number, term in enumerate(terms, 1))
    function = ca.Function("f", [x, u, p], [ca.vertcat(mixed, symbol(1, 1))])
    problem = ControlProblem.from_casadi(
        function,
        signals=["k"],
        references={"r": 0},
        parameters={"k": 0.3},
        integrator="discrete",
        **CASADI_SIGNALS | SETTINGS,
    )
    starts = problem.sample(32)
    run = simulate(problem, lambda x, reference: constant(0.2)(x), starts, 1)
    assert run.states[1] == pytest.approx(function(starts[:, :2].T, 0.2, 0.3).full().T, abs=1e-12)


def test_a_casadi_function_with_algebraic_variables_follows_idas():
    x, z, u = ca.SX.sym("x", 2), ca.SX.sym("z"), ca.SX.sym("u")
    dae = {
        "x": x,
        "z": z,
        "u": u,
        "ode": ca.vertcat(z * x[0] - x[1] + u, x[0]),
        "alg": x[1] ** 2 + z + z**3 - 1,
    }
    function = ca.Function("f", dae, ["x", "z", "u"], ["alg", "ode"])
    problem = ControlProblem.from_casadi(function, algebraic={"z": None}, **CASADI_SIGNALS | SETTINGS)
    idas = ca.integrator("idas", "idas", dae, 0, 0.5, {"abstol": 1e-11, "reltol": 1e-11})
    run = simulate(
        replace(problem, dynamics=pickle.loads(pickle.dumps(problem.dynamics))), constant(0.3), [[0, 1]]
    )
    assert run.states[-1, 0] == pytest.approx(idas(x0=[0, 1], u=0.3)["xf"].full().ravel(), abs=1e-6)


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        (lambda x, u: x[0], r"must return ode of size 2, but its sizes are \[1\]"),
        (lambda x, u: ca.erf(x), "uses erf"),
        (lambda x, u: x * ca.interpolant("table", "bspline", [range(5)], range(5))(u), "LookupTable"),
    ],
)
def test_what_a_casadi_function_cannot_say_is_named(rates, message):
    x, u = ca.MX.sym("x", 2), ca.MX.sym("u")
    with pytest.raises(ModelError, match=message):
        ControlProblem.from_casadi(ca.Function("f", [x, u], [rates(x, u)]), **CASADI_SIGNALS | SETTINGS)
