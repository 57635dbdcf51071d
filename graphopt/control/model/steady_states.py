"""The steady states at which a plant should settle."""

from typing import NamedTuple

import numpy as np
import pyomo.environ as pyo

from ...graph import ModelGraph
from ...solvers import Status
from ...solvers.arrays import Bools, Floats
from ...solvers.schur import SerialSchurSolver
from .integrators import integrator_named
from .lifetime import free_states
from .plant import plant_of
from .problem import ControlProblem
from .stepper import with_roots
from .tracking import error_scales, tracking_errors
from .user_functions import objects

# Beside a cost of about 1: on the states' drift, on the way to a set point, and on the way from the guess.
_DRIFT, _SETPOINT, _GUESS = 1e10, 1e4, 1e-6
# On the errors that `track` removes, which go before a set point.
_TRACK = 1e7
_STEADY = 1e-5
# Two steady states whose costs differ by less than this share of the cost's scale are equally good.
_CHEAPER = 1e-6


class SteadyStates(NamedTuple):
    """Rows in physical units, which are NaN where no steady state was found."""

    states: Floats
    inputs: Floats


def cheapest_steady_states(problem: ControlProblem, x: Floats, u: Floats, signals: Floats) -> SteadyStates:
    """`steady_states`, from this guess or from the point of least cost, whichever ends cheaper.

    A pendulum that hangs is at rest, and a local solve from there does not find the upright state.
    """
    ideal = _solved(problem, x, u, signals, np.zeros(x.shape[1], bool))
    # A cost that falls without end has no such point.
    guesses = [(x, u), ideal] if np.isfinite(ideal.states).all() else [(x, u)]
    found = [steady_states(problem, *guess, signals) for guess in guesses]

    def first_cost(steady: SteadyStates) -> float:
        now = np.hstack([steady.states, steady.inputs[:, : len(problem.ports.previous)], signals])[:1]
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(plant_of(problem).step(now, steady.inputs[:1]).cost[0], nan=np.inf))

    costs = list(map(first_cost, found))
    return found[-1] if costs[-1] < costs[0] - _CHEAPER * problem.scales.cost / problem.horizon else found[0]


def steady_states(problem: ControlProblem, x: Floats, u: Floats, signals: Floats) -> SteadyStates:
    """For each row of signals, the steady state nearest the set point, or else that of least cost.

    It meets `track` as far as the limits allow.
    Of several equally good ones, it is the one nearest the guess (x, u). Free states keep moving in it.
    """
    return _solved(problem, x, u, signals, ~free_states(problem))


def _solved(problem: ControlProblem, x: Floats, u: Floats, signals: Floats, resting: Bools) -> SteadyStates:
    states, inputs, limits = problem.ports.states, problem.ports.inputs, problem.limits
    scale = np.append(states.scale, inputs.unit)
    center = np.append(states.center, inputs.center)
    sides = (np.hstack([[limits.lower, limits.upper], [inputs.lower, inputs.upper]]) - center) / scale
    m, bounds = pyo.ConcreteModel(), sides.T.tolist()
    m.z, m.drift = (
        pyo.Var(range(len(scale)), bounds=lambda _, i: tuple(bounds[i])),
        pyo.Var(range(len(states))),
    )
    m.guess, m.p = (pyo.Param(range(n), mutable=True, initialize=0.0) for n in (len(scale), signals.shape[1]))
    z, drift, guess, p = (objects(item.values()) for item in (m.z, m.drift, m.guess, m.p))
    level, held = np.split(center + scale * z, [len(states)])
    m.roots, m.rows = pyo.VarList(), pyo.ConstraintList()
    completed = with_roots(problem, m.roots, m.rows, level, held, p)
    rates, stage = problem.rates(completed, held, p), problem.stage(completed, held, held, p)
    changes = rates * problem.dt if integrator_named(problem.integrator).continuous else rates - level
    # As a penalty, the drift also serves states that never move, and plants that never rest.
    for variable, change in zip(drift, changes * (resting * problem.horizon / states.scale), strict=True):
        m.rows.add(variable == change)
    for (_, excess), size in zip(stage.excesses, problem.scales.constraints.tolist(), strict=False):
        m.rows.add(excess / size <= 0)
    misses = [
        (value - problem.setpoint[name]) / size
        for name, value, size in zip(states.names, level, states.scale.tolist(), strict=True)
        if name in problem.setpoint
    ]
    errors = tracking_errors(problem, list(problem.measured(level, p).values()), p)
    m.cost = pyo.Objective(
        expr=stage.cost * (problem.horizon / problem.scales.cost)
        + _DRIFT * sum(drift**2)
        + _SETPOINT * sum(miss**2 for miss in misses)
        + _TRACK * sum((errors / error_scales(problem)) ** 2)
        + _GUESS * sum((z - guess) ** 2)
    )
    first = np.clip((np.hstack([x, u]) - center) / scale, *sides)
    graph = ModelGraph()
    points = graph.add_scenarios(
        "steady", m, {"z": first, "guess": first} | ({"p": signals} if len(p) else {})
    )
    solution = graph.solve(SerialSchurSolver(tol=1e-10, max_iter=300), check=False)
    found = center + scale * solution.value(points["z"])
    solved = solution.status in (Status.OPTIMAL, Status.ACCEPTABLE)
    found[(np.abs(solution.value(points["drift"])) > _STEADY).any(axis=1) | (not solved)] = np.nan
    return SteadyStates(found[:, : len(states)], found[:, len(states) :])
