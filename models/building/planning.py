"""The two QPs over plans of twelve actions: the projection, and MPC."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from graphopt.layers import QPLayer

from .first_order import FirstOrder, response
from .records import HORIZON
from .simulation import Controller, Reading, Season, ahead

# The price of a kelvin outside the band for one step. The linear part makes it exact: the slack stays
# at zero unless the band is out of reach, or nearly so.
SLACK_PRICE = 100.0
#: It makes the QP strictly convex in the slacks too.
SLACK_CURVATURE = 10.0
# MPC is an LP. This much curvature makes its plan unique.
MPC_CURVATURE = 1e-3


class Planner:
    """QPs in the actions u and slacks s ≥ 0, with 0 ≤ u ≤ 1 and lower − s ≤ predicted ≤ upper + s.

    `tolerance` widens the band on both sides, by so many kelvin at each step of the horizon.
    """

    def __init__(self, model: FirstOrder, season: Season, tolerance: ArrayLike = 0.0) -> None:
        spread = torch.tensor(response(model.decay))
        self._persistence = model.decay * spread[:, 0]
        self._drift = ahead(model.drift(season.record)) @ spread.T
        widening = torch.tensor(np.asarray(tolerance, float))
        self._lower, self._upper = ahead(season.lower) - widening, ahead(season.upper) + widening
        heating, one, zero = model.gain * spread.numpy(), np.eye(HORIZON), np.zeros((HORIZON, HORIZON))
        self._rows = torch.tensor(
            np.block([[-heating, -one], [heating, -one], [one, zero], [-one, zero], [zero, -one]])
        )
        self._box = torch.tensor(np.repeat([1.0, 0, 0], HORIZON))
        self._projection_hessian, self._mpc_hessian = (
            torch.tensor(np.diag(np.repeat([curvature, SLACK_CURVATURE], HORIZON)))
            for curvature in (1, MPC_CURVATURE)
        )
        self._layer = QPLayer(warm_start=True)

    def project(self, proposal: Tensor, reading: Reading) -> Tensor:
        """The nearest plan that the model expects to keep the band."""
        room = self._room(reading, self._lower[reading.step])
        # Most proposals keep the band already, and need no QP.
        moved = (proposal @ self._rows[:, :HORIZON].T > room).any(dim=1)
        if not moved.any():
            return proposal
        return proposal.index_put(
            (moved,), self._solve(self._projection_hessian, -proposal[moved], room[moved])
        )

    def cheapest(self, reading: Reading, margin: Tensor, floor: Tensor) -> Tensor:
        """The plan with the least sum that stays `margin` above the band's lower end, and above `floor`."""
        lower = torch.maximum(self._lower[reading.step] + margin[:, None], floor[:, None])
        return self._solve(self._mpc_hessian, torch.ones_like(lower), self._room(reading, lower))

    def _room(self, reading: Reading, lower: Tensor) -> Tensor:
        """Return the right-hand sides of the constraints."""
        unheated = reading.indoor[:, None] * self._persistence + self._drift[reading.step]
        room = [unheated - lower, self._upper[reading.step] - unheated, self._box.expand(len(lower), -1)]
        return torch.cat(room, 1)

    def _solve(self, hessian: Tensor, prices: Tensor, room: Tensor) -> Tensor:
        prices = torch.nn.functional.pad(prices, (0, HORIZON), value=SLACK_PRICE)
        solution: Tensor = self._layer(hessian, prices, self._rows, room)
        return solution[:, :HORIZON]


@dataclass(frozen=True)
class MPC:
    """Applies the first action of the cheapest plan. Its settings make up for the model's errors."""

    model: FirstOrder
    margin: float  # in K
    floor: float  # in °C; it keeps the building warm enough to recover within a horizon

    def controller(self, season: Season) -> Controller:
        return _controller(self.model, season, [(self.margin, self.floor)])


def tune_mpc(model: FirstOrder, season: Season, price: float) -> MPC:
    """A grid search, and then a finer one, for the least energy + `price` × discomfort."""
    warm, cool = season.limits.occupied[0], season.limits.vacant[0]
    best, spacing = np.array([0.1, (warm + cool) / 2]), np.array([0.12, (warm - cool) / 3])
    for _ in range(2):
        trials = best + spacing * np.array(list(itertools.product((-1, 0, 1), repeat=2)))
        runs = season.run_batch(_controller(model, season, trials.tolist()), len(trials))
        best = trials[np.argmin([run.energy + price * run.discomfort for run in runs])]
        spacing /= 3
    return MPC(model, *best.tolist())


def _controller(model: FirstOrder, season: Season, settings: list[tuple[float, float]]) -> Controller:
    planner = Planner(model, season)
    margin, floor = torch.tensor(settings, dtype=torch.float64).T
    return lambda reading: planner.cheapest(reading, margin, floor)[:, 0]
