"""Finds the bounds beyond which a plant's model is undefined, as a tank's is below its bottom."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...solvers.arrays import Bools, Floats, Ints
from .planning import variant
from .plant import plant_of
from .problem import ControlProblem
from .user_functions import Named, objects

# A bound is an edge if the model is undefined beyond it from each of so many starts.
_SAMPLES = 16
# The model is tried so far beyond a bound, in the state's scale.
_BEYOND = 0.02
# A root grows infinitely steep at the edge, so the extension begins this far inside. Margins are wider.
_INSIDE = 4e-5


@lru_cache(maxsize=8)
def domain_edges(problem: ControlProblem) -> tuple[Ints, Ints]:
    """Return the states whose hard lower bound is an edge of the domain, and those whose upper bound is."""
    states, inputs, limits = problem.scales.states, problem.scales.inputs, problem.limits
    points = problem.sample(_SAMPLES)[:, : problem.start_box.signals.stop]
    u = np.tile(np.clip(inputs.physical(inputs.middle), inputs.lower, inputs.upper), (_SAMPLES, 1))

    def is_defined_at(index: int, value: float) -> bool:
        moved = points.copy()
        moved[:, index] = value
        with np.errstate(all="ignore"):
            return bool(np.isfinite(plant_of(problem).step(moved, u).states).all(axis=1).any())

    def edges(bounds: Floats, outward: float) -> Ints:
        steps = outward * _BEYOND * states.scale
        finite = np.flatnonzero(np.isfinite(bounds)).tolist()
        return np.array([i for i in finite if not is_defined_at(i, bounds[i] + steps[i])], np.int64)

    return edges(limits.lower, -1.0), edges(limits.upper, 1.0)


def edge_limits(problem: ControlProblem) -> Bools:
    """Mark those bounds among `problem.limits`."""
    limits = problem.limits
    sides = zip((limits.lower, limits.upper), domain_edges(problem), strict=True)
    marks = [np.isin(np.flatnonzero(np.isfinite(bounds)), edges) for bounds, edges in sides]
    return np.concatenate([*marks, np.zeros(len(limits.names) - limits.n_bounds, bool)])


@lru_cache(maxsize=8)
def extended(problem: ControlProblem) -> ControlProblem:
    """Return the problem with dynamics that beyond each such bound are as they are at it.

    A solver then sees a state that leaves the domain as a broken limit, which it can mend, and not as NaN.
    """
    (below, above), states = domain_edges(problem), problem.scales.states
    if problem.algebraic or len(below) == len(above) == 0:
        return problem
    lower = problem.limits.lower + _INSIDE * states.scale
    upper = problem.limits.upper - _INSIDE * states.scale

    def dynamics(x: Named, *others: Any) -> Mapping[str, Any]:
        values = objects(x)
        # A start is a number, which may lie on the edge itself and needs no derivative.
        if not any(map(pyo.is_potentially_variable, values)):
            return problem.dynamics(x, *others)
        for index in below:
            values[index] = pyo.Expr_if(values[index] >= lower[index], values[index], float(lower[index]))
        for index in above:
            values[index] = pyo.Expr_if(values[index] <= upper[index], values[index], float(upper[index]))
        return problem.dynamics(Named(problem.states, values), *others)

    return variant(problem, dynamics=dynamics)
