"""The part of smoothing that holds the states still, for a plant with uncertain parameters.

A state that the cost leaves free settles slowly, and wherever the parameters take it. The tail of a proof
must then cut their ranges into thousands of cells. Holding that state near one usual value costs little,
since the cost hardly depends on it. It makes the slowest mode faster, and a few dozen cells enough.
"""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...solvers.arrays import Floats
from ..model.lifetime import free_states
from ..model.plant import plant_of
from ..model.problem import ControlProblem, has_uncertain_parameters
from ..policy.controller import Controller
from .lookahead import Lookahead, lasting_signals

# A scaled state that is off by 1 for a horizon is charged as much as so many weights of size 1. Once
# smoothing is firm, that is a few percent of what a state in the cost pays.
_WEIGHTS_PER_HORIZON = 20.0
# This share of each run, at its beginning, is not charged. It is about the time of the first transient.
_SPARED_SHARE = 0.125
# Under a weight penalty below this share of the cost's scale, the charge would change nothing.
_LEAST_PENALTY = 1e-5


def is_charged_for_wandering(lookahead: Lookahead, penalty: float) -> bool:
    """Return whether these runs are, under this weight penalty. Runs that have no tail need not settle."""
    problem = lookahead.problem
    is_smoothed = penalty > _LEAST_PENALTY * problem.scales.cost
    return is_smoothed and lookahead.tail is not None and has_uncertain_parameters(problem)


def usual_states(lookahead: Lookahead, controller: Controller) -> Floats:
    """Return the scaled states at which runs end on average, as a row for each run.

    They are linear in the run's references and disturbances, and do not depend on what is unseen.
    """
    problem, starts = lookahead.problem, lookahead.starts
    ends = problem.scales.states.scaled(plant_of(problem).run(controller, starts, lookahead.steps).states[-1])
    seen, observed = lasting_signals(problem, starts)[:, : problem.n_seen_signals], problem.ports.observed
    first = len(observed) - problem.n_seen_signals
    known = np.column_stack([(seen - observed.center[first:]) / observed.scale[first:], np.ones(len(seen))])
    is_defined = np.isfinite(ends).all(axis=1)
    return np.asarray(known @ np.linalg.lstsq(known[is_defined], ends[is_defined])[0])


def wandering(problem: ControlProblem, model: Any) -> Any:
    """Return what the weight penalty multiplies for a `Horizon`'s model, which gets a parameter `usual`."""
    model.usual = pyo.Param(range(len(problem.states)), mutable=True, initialize=0.0)
    is_held, (steps, _) = ~free_states(problem), max(model.x)
    # The first steps are left out. Hurrying the states there calls for a high gain, which is hard to prove.
    late = (
        (index, state)
        for (step, index), state in model.x.items()
        if step > _SPARED_SHARE * steps and is_held[index]
    )
    squares = sum((state - model.usual[index]) ** 2 for index, state in late)
    return _WEIGHTS_PER_HORIZON / problem.horizon * squares
