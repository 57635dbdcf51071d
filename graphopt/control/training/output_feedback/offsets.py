"""What training charges for the offsets that `track` is to remove."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ....solvers.arrays import Floats
from ...model.horizon import Horizon
from ...model.plant import Trajectories
from ...model.problem import ControlProblem
from ...model.tracking import bands_of, tracking_errors, true_errors, without_noise
from ...model.user_functions import objects
from ..lookahead import Lookahead

# The offset of a run is its mean error over this last share of its steps.
_LATE_SHARE = 0.25
# The price, as a share of what a run's transient costs. An offset of a tenth of a band then adds 0.75%.
_PRICE_SHARE = 0.75


@dataclass(frozen=True, eq=False)
class TrackingLookahead(Lookahead):
    """It also charges for offsets, since a controller of least cost would keep one to save on its inputs.

    The charge is price × log(1 + (offset / band)²). It levels off, so that a target which cannot be reached
    does not outweigh all the other runs.
    """

    price: float = 0.0

    @property
    def _late_steps(self) -> range:
        return range(self.steps - math.ceil(_LATE_SHARE * self.steps), self.steps)

    @cached_property
    def _bands(self) -> Floats:
        return bands_of(self.problem)

    def extra_cost(self, horizon: Horizon) -> Any:
        problem, m, errors = self.problem, horizon.model, []
        for step in self._late_steps:
            p = without_noise(problem, horizon.signals(step))
            x = problem.scales.states.physical(objects(m.x[step + 1, :]))
            errors.append(tracking_errors(problem, list(problem.measured(x, p).values()), p))
        offsets = sum(errors) / (len(errors) * self._bands)
        # As variables, the offsets keep the second derivatives sparse.
        m.offsets = pyo.Var(range(len(offsets)))
        m.mean_errors = pyo.Constraint(range(len(offsets)), rule=lambda _, i: m.offsets[i] == offsets[i])
        return self.price * sum(pyo.log(1 + offset**2) for offset in m.offsets.values())

    def objective(self, run: Trajectories, rows: slice, terminal_costs: Floats) -> float:
        steps = np.array(self._late_steps)
        with np.errstate(all="ignore"):
            offsets = (
                true_errors(self.problem, run.states[steps + 1], run.signals[steps]).mean(axis=0)
                / self._bands
            )
            charge = self.price * float(self.weights[rows] @ np.log1p(offsets**2).sum(axis=1))
        return super().objective(run, rows, terminal_costs) + (charge if np.isfinite(charge) else np.inf)


def offset_price(problem: ControlProblem, runs: Trajectories) -> float:
    """Return the price that suits runs like these, whatever the units of the cost are."""
    costs = runs.stage_costs[:, runs.defined]
    transient = float(np.abs(costs - costs[-1]).sum(axis=0).mean()) if costs.size else 0.0
    return _PRICE_SHARE * (transient or problem.scales.cost)
