"""The easier problem in which nothing is hidden. Its controller is where output feedback begins."""

from dataclasses import replace
from typing import Any

import numpy as np
from pyomo.core.expr import identify_variables

from ...solvers.arrays import Bools, Floats
from ..model.problem import ControlProblem
from ..model.tracking import bands_of, tracking_errors
from ..model.user_functions import Named, objects
from .incentives import error_charge


def loads_of(problem: ControlProblem) -> Bools:
    """Mark the unseen signals that can hold the plant off its course.

    Those are the uncertain parameters and, if offsets matter, the noise that the sensors do not read,
    since its mean may be anywhere in its range.
    """
    _model, x, _, p = problem.symbols()
    read = {
        id(variable) for value in problem.measured(x, p).values() for variable in identify_variables(value)
    }
    unread = {name for name, symbol in zip(problem.ranges, p, strict=True) if id(symbol) not in read}
    loads = set(problem.parameters)
    if problem.track:
        loads |= unread.intersection(problem.noise)
    return np.array([name in loads and low < high for name, (low, _, high) in problem.ranges.items()], bool)


def full_state_problem(problem: ControlProblem, error_weight: float) -> ControlProblem:
    """Return the problem with the states and the loads in sight, and no other noise. Its starts are alike.

    The `error_charge` of the tracking errors is added to its stage cost, with this weight.
    """
    # A load keeps its range, and any other unseen signal is fixed at its nominal value.
    signals = zip(problem.ranges.items(), loads_of(problem), strict=True)
    hidden = {
        name: values if is_load else values[1]
        for (name, values), is_load in list(signals)[problem.n_seen_signals :]
    }
    disturbances = {**problem.disturbances, **hidden}
    in_sight = replace(
        problem, disturbances=disturbances, parameters={}, noise={}, measurements=None, track={}, units={}
    )
    if not error_weight:
        return in_sight
    bands = bands_of(problem)

    def stage_cost(x: Named, u: Named, *signals: Named) -> Any:
        p = objects(signals[0] if signals else ())
        errors = tracking_errors(problem, list(problem.measured(objects(x), p).values()), p) / bands
        return problem.stage_cost(x, u, *signals) + error_weight * error_charge(errors)

    return replace(in_sight, stage_cost=stage_cost)


def varied_starts(problem: ControlProblem, count: int) -> Floats:
    """Return a sample of starts, in half of which any noise that counts as a load has a mean of its own."""
    starts, generator = problem.sample(count, seed=2), np.random.default_rng(0)
    signals, loads = starts[::2, problem.start_box.signals], loads_of(problem)
    for column, (name, (low, _, high)) in enumerate(problem.ranges.items()):
        if name in problem.noise and loads[column]:
            signals[:, column] = generator.uniform(low, high, len(signals))
    return starts
