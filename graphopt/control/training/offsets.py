"""What training charges for the offsets that `track` is to remove."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...solvers.arrays import Floats
from ..model.horizon import Horizon
from ..model.plant import Trajectories
from ..model.problem import ControlProblem
from ..model.tracking import bands_of, tracking_errors, true_errors, without_noise
from ..model.user_functions import objects
from ..observers.incentives import error_charge
from .lookahead import Lookahead

# The offset of a run is its mean error over this last share of its steps.
_LATE_SHARE = 0.25
# The price, as a share of what a run's transient costs. An offset of a tenth of a band then adds 0.75%.
_PRICE_SHARE = 0.75
# It is at least so many times what a band of offset saves over a run, which leaves a tenth of a band.
_OVER_SAVINGS = 5.0


@dataclass(frozen=True, eq=False)
class TrackingLookahead(Lookahead):
    """It also charges for offsets, since a controller of least cost would keep one to save on its inputs.

    The charge is price × log(1 + (offset / band)²). It levels off, so that a target which cannot be reached
    does not outweigh all the other runs.
    """

    price: float = 0.0
    #: On the `error_charge` of every step. Without it, a cost that pulls far away would put off the tracking.
    error_weight: float = 0.0

    @property
    def _n_late(self) -> int:
        return math.ceil(_LATE_SHARE * self.steps)

    @cached_property
    def _bands(self) -> Floats:
        return bands_of(self.problem)

    def extra_cost(self, horizon: Horizon) -> Any:
        problem, m = self.problem, horizon.model

        def errors(step: int) -> Any:
            p = without_noise(problem, horizon.signals(step))
            x = problem.scales.states.physical(objects(m.x[step + 1, i] for i in range(len(problem.states))))
            return tracking_errors(problem, list(problem.measured(x, p).values()), p) / self._bands

        steps = range(self.steps)
        offsets = np.sum([errors(step) for step in steps[-self._n_late :]], axis=0) / self._n_late
        # As variables, the offsets keep the second derivatives sparse.
        m.offsets = pyo.Var(range(len(offsets)))
        m.mean_errors = pyo.Constraint(range(len(offsets)), rule=lambda _, i: m.offsets[i] == offsets[i])
        charges = [self.price * pyo.log(1 + offset**2) for offset in m.offsets.values()]
        if self.error_weight:
            charges += [self.error_weight * error_charge(errors(step)) for step in steps]
        return sum(charges)

    def objective(self, run: Trajectories, rows: slice, terminal_costs: Floats) -> float:
        with np.errstate(all="ignore"):
            errors = true_errors(self.problem, run.states[1:], run.signals)[: self.steps] / self._bands
            charges = self.price * np.log1p(errors[-self._n_late :].mean(axis=0) ** 2).sum(axis=1)
            charges += self.error_weight * error_charge(errors.T).sum(axis=1)
            charge = float(self.weights[rows] @ charges)
        return super().objective(run, rows, terminal_costs) + (charge if np.isfinite(charge) else np.inf)


def offset_price(problem: ControlProblem, runs: Trajectories, slope: float) -> float:
    """Return the price that suits runs like these, and a stage cost of this slope at the target."""
    costs = runs.stage_costs[:, runs.defined]
    transient = float(np.abs(costs - costs[-1]).sum(axis=0).mean()) if costs.size else 0.0
    return max(_PRICE_SHARE * (transient or problem.scales.cost), _OVER_SAVINGS * slope * len(costs))
