"""What training charges for the offsets that `track` is to remove."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...solvers.arrays import Bools, Floats
from ..model.horizon import Horizon
from ..model.lifetime import free_states, runs_for_ever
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
# An integrator's band is wide for the sake of proofs. The charge measures offsets in a narrower one.
_CHARGED_OVER_NOISE = 2.5
# A drift by this share of a state's scale, over the late steps, counts as much as an offset of one band.
_DRIFT_SHARE = 0.07


@dataclass(frozen=True, eq=False)
class TrackingLookahead(Lookahead):
    """It also charges for offsets, since a controller of least cost would keep one to save on its inputs.

    The charge is price × log(1 + (offset / band)²). It levels off, so that a target which cannot be reached
    does not outweigh all the other runs. A state that still drifts at the end is charged likewise. Otherwise
    training could hold the errors at zero by letting the other states run away, as it can if a plant first
    responds the wrong way.
    """

    price: float = 0.0
    #: On the `error_charge` of every step. Without it, a cost that pulls far away would put off the tracking.
    error_weight: float = 0.0

    @property
    def _n_late(self) -> int:
        return math.ceil(_LATE_SHARE * self.steps)

    @cached_property
    def _bands(self) -> Floats:
        return bands_of(self.problem, _CHARGED_OVER_NOISE)

    @cached_property
    def _resting(self) -> Bools:
        """The states that are to come to rest."""
        return np.asarray(~free_states(self.problem) & runs_for_ever(self.problem))

    def _remainders(self, late_errors: Any, late_states: Any) -> Any:
        """Return the offsets and the drifts, from errors and scaled states with steps along axis 0."""
        # With these weights, a steady drift gives about its change over all the late steps.
        trend = 6 * np.linspace(-1, 1, self._n_late) / (self._n_late + 1) if self._n_late > 1 else np.zeros(1)
        drifts = np.tensordot(trend, late_states[..., self._resting], 1) / _DRIFT_SHARE
        return np.concatenate([late_errors.sum(axis=0) / self._n_late, drifts], axis=-1)

    def extra_cost(self, horizon: Horizon) -> Any:
        problem, m = self.problem, horizon.model
        states = objects(m.x.values()).reshape(self.steps, -1)

        def errors(step: int) -> Any:
            p = without_noise(problem, horizon.signals(step))
            measured = problem.measured(problem.scales.states.physical(states[step]), p)
            return tracking_errors(problem, list(measured.values()), p) / self._bands

        late = range(self.steps - self._n_late, self.steps)
        remainders = self._remainders(np.array([errors(step) for step in late]), states[late])
        # As variables, these keep the second derivatives sparse.
        m.remainders = pyo.Var(range(len(remainders)))
        m.means = pyo.Constraint(range(len(remainders)), rule=lambda _, i: m.remainders[i] == remainders[i])
        charges = [self.price * pyo.log(1 + remainder**2) for remainder in m.remainders.values()]
        if self.error_weight:
            charges += [self.error_weight * error_charge(errors(step)) for step in range(self.steps)]
        return sum(charges)

    def objective(self, run: Trajectories, rows: slice, terminal_costs: Floats) -> float:
        states, late = run.states[1 : 1 + self.steps], slice(-self._n_late, None)
        with np.errstate(all="ignore"):
            errors = true_errors(self.problem, states, run.signals[: self.steps]) / self._bands
            remainders = self._remainders(errors[late], self.problem.scales.states.scaled(states[late]))
            charges = self.price * np.log1p(remainders**2).sum(axis=1)
            charges += self.error_weight * error_charge(errors.T).sum(axis=1)
            charge = float(self.weights[rows] @ charges)
        return super().objective(run, rows, terminal_costs) + (charge if np.isfinite(charge) else np.inf)


def offset_price(problem: ControlProblem, runs: Trajectories, slope: float) -> float:
    """Return the price that suits runs like these, and a stage cost of this slope at the target."""
    costs = runs.stage_costs[:, runs.defined]
    transient = float(np.abs(costs - costs[-1]).sum(axis=0).mean()) if costs.size else 0.0
    return max(_PRICE_SHARE * (transient or problem.scales.cost), _OVER_SAVINGS * slope * len(costs))
