"""Proofs about the differential equations themselves, against a tight ODE solver."""

from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.integrate import solve_ivp

from graphopt import LookupTable, atan2, maximum, minimum
from graphopt.compile.expressions.functions import FUNCTIONS
from graphopt.control import Controller, ControlProblem, verify
from graphopt.control.model.lqr import derived
from graphopt.control.model.user_functions import Named
from graphopt.control.verification.between_samples import flow_for
from graphopt.control.verification.branching import Branching
from graphopt.control.verification.budget import Budget
from graphopt.control.verification.claims import Claim
from graphopt.control.verification.closed_loop import ClosedLoop
from graphopt.control.verification.enclosure import Builder, Enclosure, Zonotopes
from graphopt.control.verification.flow import Flow
from graphopt.control.verification.tube import Tube

TABLE = LookupTable([-1, -0.2, 0.1, 0.4, 2], [0, 1, 0.5, 0.7, -1])
#: Terms of two arguments, each with the highest order that it allows.
TERMS = {
    "product": (lambda a, b: a * b - a**2, 4),
    "powers": (lambda a, b: a**3 + (b + 4) ** 1.3 / 4 + (a + 4) ** -2 + (a + 4) ** (b / 4) - 2, 4),
    "quotient": (lambda a, b: a / (3 + b) + a / (3 + a) + 1 / (4 + b), 4),
    "atan2": (lambda a, b: atan2(a, b + 3) + atan2(1, b), 4),
    "kinks": (lambda a, b: abs(a) + maximum(a, b, 0.1) - minimum(b, 0), 2),
    "table": (lambda a, b: TABLE(a) * b, 2),
    "jump": (lambda a, b: pyo.Expr_if(a <= 0.1, 0.3 + b, 0.1 + b), 1),
}
for name, function in FUNCTIONS.items():
    if function.arity == 1 and not function.fixed_only and name != "abs":
        shift = 2 * (name in ("sqrt", "log", "log10", "acosh"))
        TERMS[name] = (lambda a, b, name=name, shift=shift: getattr(pyo, name)(shift + a / 2) * b, 4)


def plant(dynamics, dt=0.2, **changes):
    statement = {
        "states": {"a": (-3, 3), "b": (-3, 3)},
        "inputs": {"u": (-1, 1)},
        "stage_cost": lambda x, u, *p: x.a**2,
        "initial": {"a": (-0.5, 0.5), "b": (-0.5, 0.5)},
        "horizon": 10,
        "terminal": "none",
    }
    return ControlProblem(dynamics=dynamics, dt=dt, **statement | changes)


def solution(problem, x, u, times):
    """The states at these times under a held input, as (times, states)."""

    def rates(_, at):
        found = problem.dynamics(Named(problem.states, at.tolist()), Named(problem.inputs, u.tolist()))
        return [pyo.value(found[name]) for name in problem.states]

    return solve_ivp(rates, (0, times[-1]), x, "DOP853", times, rtol=1e-12, atol=1e-13).y.T


def enclosed(problem, flow, lower, upper):
    """The next states and then those within each substep, for one box of states and inputs."""
    builder = Builder()
    x, u = builder.inputs(2), builder.inputs(1)
    end, between = flow(builder, problem, x, u, x[:0])
    return Enclosure(builder, np.concatenate([end, *between]))(Zonotopes.box([lower], [upper], range(3)))


@pytest.mark.parametrize("name", TERMS)
def test_no_solution_leaves_its_enclosure(name):
    (term, highest), generator = TERMS[name], np.random.default_rng(list(name.encode()))
    gains = generator.uniform(0.5, 1, 3).tolist()
    problem = plant(
        lambda x, u: {"a": term(x.a, x.b) + u.u, "b": gains[0] * term(x.b * u.u, x.a) - gains[1] * x.b},
        dt=0.3 * gains[2],
    )
    chosen = Flow.suited_to(problem, generator.uniform(-0.8, 0.8, (64, 3)), problem.horizon)
    assert chosen.order <= highest and (chosen.order == highest or highest == 4)
    # Coarse steps have the largest remainders, and tiny boxes leave nothing else to hide an error in.
    coarse = Flow(int(generator.integers(1, highest + 1)), 2, np.full(2, 0.6))
    for flow, radius, most_error in (chosen, 0.1, 0.1), (chosen, 1e-9, 0.01), (coarse, 1e-9, 0.1):
        center = np.array([0.08, 0.02, 0.4]) + generator.uniform(-0.02, 0.02, 3)
        found = enclosed(problem, flow, center - radius, center + radius)
        assert found.defined.all()
        spread = np.abs(found.generators[0, :2, 3:]).sum(axis=1) + found.error[0, :2]
        assert (spread < most_error).all()
        for symbols in generator.choice([-1.0, 1.0, 0.3], (3, 3)):
            point = center + radius * symbols
            times = np.linspace(0, problem.dt, 4 * flow.substeps + 1)
            path = solution(problem, point[:2], point[2:], times)
            predicted = found.center[0, :2] + found.generators[0, :2, :3] @ symbols
            assert (np.abs(path[-1] - predicted) <= spread + 1e-11).all()
            for substep in range(flow.substeps):
                within, entries = path[4 * substep :][:5], slice(2 * substep + 2, 2 * substep + 4)
                assert (within >= found.lower[0, entries] - 1e-11).all()
                assert (within <= found.upper[0, entries] + 1e-11).all()


@pytest.mark.parametrize(
    ("rate", "order"),
    [
        # The solution escapes to infinity within the step.
        (lambda x: 40 * x.a**2, 4),
        (lambda x: 40 * x.a**2, 1),
        # Each of these breaks a Taylor series within the step, though no coefficient shows it.
        (lambda x: 1 + abs(x.a - 0.3), 3),
        (lambda x: pyo.Expr_if(x.a <= 0.3, 1, 2), 2),
        (lambda x: 4 + atan2(x.a - 0.3, -5) / 10, 3),
    ],
)
def test_a_step_that_cannot_be_validated_is_undefined(rate, order):
    problem = plant(lambda x, u: {"a": rate(x), "b": 0})
    flow = Flow(order, 1, np.full(2, 1.0))
    assert not enclosed(problem, flow, [0.2, 0, 0], [0.2, 0, 0]).defined.any()
    brief = replace(problem, dt=1e-3), replace(flow, order=min(order, 2), bounds=np.full(2, 0.01))
    assert enclosed(*brief, [0.2, 0, 0], [0.2, 0, 0]).defined.all()


@pytest.mark.parametrize("monotone", [False, True])
def test_a_lookup_table_is_enclosed_tightly(monotone):
    table = LookupTable([-1, -0.2, 0.1, 0.4, 2], [0, 1, 0.5, 0.7, -1], monotone=monotone)
    model, builder = pyo.ConcreteModel(), Builder()
    model.x = pyo.Var()
    enclosure = Enclosure(builder, builder.traced([table(model.x)], [model.x], builder.inputs(1)))
    lower = np.linspace(-2, 3, 200)[:, None]
    found = enclosure(Zonotopes.box(lower, lower + 0.03, [0]))
    values = table(lower + np.linspace(0, 0.03, 31))
    assert (found.lower <= values).all() and (values <= found.upper).all()
    assert ((found.upper - found.lower)[:, 0] < np.ptp(values, axis=1) + 0.03).all()


def linear(problem, *gains):
    """u = gains · x, clipped to its bounds."""
    layer = np.array([gains], float), np.zeros(1)
    return Controller(problem.sensed_ports.unscaled(), [layer], (), problem.sampling_time)


def spring(limit, dt):
    """From rest at a = 0 with b = 1, a = sin t."""
    starts = {"a": (-0.01, 0.01), "b": (0.99, 1.0)}
    bounds = {"a": (-3, limit), "b": (-3, 3)}
    return plant(lambda x, u: {"a": x.b, "b": u.u - x.a}, dt, states=bounds, initial=starts, horizon=3)


def test_a_peak_between_two_samples_is_a_violation():
    # The samples nearest to the peak have a = 0.88.
    problem = spring(0.95, np.pi / 3)
    controller = linear(problem, 0, 0)
    sampled, continuous = (verify(problem, controller, between_samples=asked) for asked in (False, True))
    assert (sampled.status, sampled.between_samples) == ("proved", False) and "RK4" in sampled.statement
    assert (continuous.status, continuous.between_samples) == ("violated", True)
    assert continuous.witness.step == 2 and continuous.witness.excess == pytest.approx(0.05, abs=1e-3)
    roomy = verify(spring(1.05, np.pi / 3), controller, between_samples=True)
    assert (roomy.status, roomy.between_samples) == ("proved", True) and -0.05 <= roomy.upper < 0
    assert "differential equations themselves" in roomy.statement and roomy.record.between_samples


def test_an_error_of_the_integrator_alone_is_no_violation():
    problem = replace(spring(1.05, 0.5), integrator="euler", horizon=6)
    controller = linear(problem, 0, 0)
    assert verify(problem, controller).status == "violated"
    verdict = verify(problem, controller, between_samples=True)
    assert (verdict.status, verdict.between_samples) == ("proved", True)


@pytest.mark.parametrize("seed", range(4))
def test_no_planted_violation_is_proved(seed):
    generator = np.random.default_rng(seed)
    term, gains = TERMS[["product", "kinks", "sin", "quotient"][seed]][0], generator.uniform(0.2, 0.5, 2)
    problem = plant(
        lambda x, u: {"a": x.b, "b": u.u - x.a + 0.2 * term(x.a, x.b)},
        0.5,
        initial={"a": (0, 0.02), "b": (0.9, 0.92)},
        horizon=4,
    )
    controller, x, peak = linear(problem, *-gains), np.array([0.02, 0.92]), 0.0
    for _ in range(problem.horizon):
        path = solution(problem, x, controller(x), np.linspace(0, problem.dt, 200))
        x, peak = path[-1], max(peak, path[:, 0].max())
    for room, is_proved in (-1e-6, False), (0.04, True):
        limited = derived(replace(problem, states={"a": (-3, peak + room), "b": (-3, 3)}))
        # The proof alone, with no search.
        loop = ClosedLoop(limited, controller, step=flow_for(limited, controller, generator))
        bound = Branching(Tube(Claim.over_the_horizon(limited, controller), loop), Budget(0.1)).run()
        assert (bound.upper <= 0) == is_proved and bound.upper >= -room


def test_it_is_proved_for_all_time_under_noise():
    problem = plant(
        lambda x, u, p: {"a": x.b, "b": u.u + pyo.sin(x.a) / 2 + p.push},
        noise={"push": (-0.01, 0.01)},
        initial={"a": (-0.2, 0.2), "b": (-0.2, 0.2)},
        states={"a": (-1, None), "b": None},
        terminal="auto",
    )
    verdict = verify(problem, linear(problem, -2, -2), between_samples=True)
    assert (verdict.status, verdict.scope, verdict.between_samples) == ("proved", "all time", True)
    # A constant push of 0.01 is balanced at a = 0.01 / 1.5.
    assert (
        verdict.converges
        and "On the sampled model" in verdict.statement
        and 0.0066 < verdict.offsets[0] < 0.03
    )


def test_runs_may_start_on_a_bound():
    bounds = {"a": (0.3, 2.1), "b": (-1, 1)}
    problem = plant(lambda x, u: {"a": 1 - pyo.sqrt(x.a), "b": u.u}, states=bounds, initial=None)
    verdict = verify(problem, linear(problem, 0, -1), between_samples=True)
    assert (verdict.status, verdict.scope, verdict.between_samples) == ("proved", "all time", True)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (
            {"integrator": "discrete", "dynamics": lambda x, u: {"a": x.a / 2, "b": u.u}},
            "the model is discrete",
        ),
        ({"integrator": "radau", "dynamics": lambda x, u: {"a": -1e4 * x.a, "b": u.u}}, "too stiff"),
    ],
)
def test_the_verdict_falls_back_to_the_sampled_model_and_says_so(changes, reason):
    problem = plant(**changes)
    verdict = verify(problem, linear(problem, 0, -1), between_samples=True)
    assert (verdict.status, verdict.between_samples) == ("proved", False) and reason in verdict.statement
