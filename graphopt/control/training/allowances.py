"""Leaves room at each limit for the error of the problem's integrator.

An optimal controller rides its limits, so that the real plant would break them by that error.
"""

import numpy as np

from ...solvers.arrays import Floats
from ..model.integrators import integrator_named
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..verification.long_run import SUBSTEPS

# A limit counts while a run is within this share of its scale.
_NEAR = 0.02
# Other starts may show a larger error, so it is multiplied by this.
_SAFETY_FACTOR = 1.5
# A larger error, in the limit's scale, calls for a smaller dt, which the long run's flag then shows.
_MOST_ALLOWANCE = 0.1


def integration_allowances(
    problem: ControlProblem, controller: Controller, starts: Floats, steps: int
) -> tuple[Floats, float]:
    """Return how much nearer a finer integrator comes to each limit, and its largest excess over any.

    Both are in the limits' scales, and at the sampling instants.
    """
    limits = problem.limits
    if not integrator_named(problem.integrator).continuous or not limits.names:
        return np.zeros(len(limits.names)), -np.inf
    coarse = plant_of(problem).run(controller, starts, steps).excesses / limits.scales
    finer = plant_of(problem, SUBSTEPS).run(controller, starts, steps).excesses / limits.scales
    finer = finer[SUBSTEPS - 1 :: SUBSTEPS]
    with np.errstate(invalid="ignore"):
        errors = finer - coarse
    counted = np.isfinite(errors) & (np.maximum(coarse, finer) > -_NEAR)
    allowances = _SAFETY_FACTOR * errors.max(axis=(0, 1), where=counted, initial=0.0)
    return np.minimum(allowances, _MOST_ALLOWANCE), float(finer.max(where=counted, initial=-np.inf))
