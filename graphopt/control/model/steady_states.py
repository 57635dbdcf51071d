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

# One NLP weighs all the aims, beside a scaled cost of about 1. Each weight far outweighs the next, so the
# aims are met in this order: rest, the errors that `track` removes, the set point, the cost, the guess.
_DRIFT_WEIGHT = 1e10
_TRACK_WEIGHT = 1e7
_SETPOINT_WEIGHT = 1e4
_GUESS_WEIGHT = 1e-6
# A point is steady if no state would drift by more than this share of its scale in a horizon.
_STEADY = 1e-5
# Two steady states whose costs differ by less than this share of the cost's scale are equally good.
_CHEAPER = 1e-6


class SteadyStates(NamedTuple):
    """Rows in physical units, which are NaN where no steady state was found."""

    states: Floats
    inputs: Floats


def cheapest_steady_states(problem: ControlProblem, x: Floats, u: Floats, signals: Floats) -> SteadyStates:
    """Return `steady_states` from this guess or from the point of least cost, whichever ends cheaper.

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

    least_gain = _CHEAPER * problem.scales.cost / problem.horizon
    return found[-1] if first_cost(found[-1]) < first_cost(found[0]) - least_gain else found[0]


def steady_states(problem: ControlProblem, x: Floats, u: Floats, signals: Floats) -> SteadyStates:
    """Return for each row of signals the steady state nearest the set point, or else that of least cost.

    It meets `track` as far as the limits allow. Of several equally good ones, it is the one nearest the
    guess (x, u). Free states keep moving in it.
    """
    return _solved(problem, x, u, signals, ~free_states(problem))


def _solved(problem: ControlProblem, x: Floats, u: Floats, signals: Floats, resting: Bools) -> SteadyStates:
    """Solve that NLP for all the rows at once. Only the `resting` states are charged for their drift."""
    states, inputs, limits = problem.ports.states, problem.ports.inputs, problem.limits
    scale = np.append(states.scale, inputs.unit)
    center = np.append(states.center, inputs.center)
    sides = (np.hstack([[limits.lower, limits.upper], [inputs.lower, inputs.upper]]) - center) / scale
    m, bounds = pyo.ConcreteModel(), sides.T.tolist()
    # z holds the scaled states, and then the scaled inputs.
    m.z = pyo.Var(range(len(scale)), bounds=lambda _, i: tuple(bounds[i]))
    m.drift = pyo.Var(range(len(states)))
    m.guess = pyo.Param(range(len(scale)), mutable=True, initialize=0.0)
    m.p = pyo.Param(range(signals.shape[1]), mutable=True, initialize=0.0)
    z, drift, guess, p = (objects(item.values()) for item in (m.z, m.drift, m.guess, m.p))
    steady_x, steady_u = np.split(center + scale * z, [len(states)])
    m.roots, m.rows = pyo.VarList(), pyo.ConstraintList()
    completed = with_roots(problem, m.roots, m.rows, steady_x, steady_u, p)
    rates, stage = problem.rates(completed, steady_u, p), problem.stage(completed, steady_u, steady_u, p)
    changes = rates * problem.dt if integrator_named(problem.integrator).continuous else rates - steady_x
    # As a penalty, the drift also serves states that never move, and plants that never rest.
    for variable, change in zip(drift, changes * (resting * problem.horizon / states.scale), strict=True):
        m.rows.add(variable == change)
    for (_, excess), size in zip(stage.excesses, problem.scales.constraints.tolist(), strict=False):
        m.rows.add(excess / size <= 0)
    misses = [
        (value - problem.setpoint[name]) / size
        for name, value, size in zip(states.names, steady_x, states.scale.tolist(), strict=True)
        if name in problem.setpoint
    ]
    errors = tracking_errors(problem, list(problem.measured(steady_x, p).values()), p)
    m.cost = pyo.Objective(
        expr=stage.cost * (problem.horizon / problem.scales.cost)
        + _DRIFT_WEIGHT * sum(drift**2)
        + _SETPOINT_WEIGHT * sum(miss**2 for miss in misses)
        + _TRACK_WEIGHT * sum((errors / error_scales(problem)) ** 2)
        + _GUESS_WEIGHT * sum((z - guess) ** 2)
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
