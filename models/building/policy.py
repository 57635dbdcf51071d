"""A network that proposes plans, and its training through the projection and the plant."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from .first_order import FirstOrder
from .planning import Planner
from .records import DAY, HORIZON, STEP_HOURS
from .simulation import Controller, Reading, Season, ahead

WIDTH = 64
BUILDINGS = 32
WINDOW = 48
LEARNING_RATE = 1e-2
DISTANCE_WEIGHT = 10.0
# Heat that is stored at a window's end mostly replaces later heating. Without this credit, training would
# favour draining the structure.
STORED_HEAT_VALUE = 0.85
# A window hides the cold that follows its end, so training puts this multiple of the price on discomfort.
COMFORT_CAUTION = 1.5


class Policy(nn.Module):
    """Proposes a horizon of actions from a reading and the forecast."""

    def __init__(self, model: FirstOrder, season: Season, seed: int = 0) -> None:
        super().__init__()
        self.model = model
        self.comfortable = season.limits.occupied[0]
        drivers = season.record.drivers
        self.centre, self.spread = drivers.mean(axis=0), np.maximum(drivers.std(axis=0), 0.5)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            inputs = 3 + self.forecasts(season).shape[1]
            self.network = nn.Sequential(
                nn.Linear(inputs, WIDTH),
                nn.SiLU(),
                nn.Linear(WIDTH, WIDTH),
                nn.SiLU(),
                nn.Linear(WIDTH, HORIZON),
            ).double()

    def forecasts(self, season: Season) -> Tensor:
        """By step: the weather now and for three hours, the occupancy, and the wait until it starts."""
        weather = [ahead(column) for column in ((season.record.drivers - self.centre) / self.spread).T[:3]]
        wait = np.minimum(season.record.steps_until_occupied(), DAY / 2) / HORIZON
        return torch.cat(
            [
                *(column[:, :1] for column in weather),
                *(column.reshape(len(column), 3, -1).mean(2) for column in weather),
                ahead(season.record["occupancy"]),
                ahead(season.lower)[:, :1] - self.comfortable,
                torch.tensor(wait)[:, None],
            ],
            1,
        )

    def forward(self, reading: Reading, forecast: Tensor) -> Tensor:
        state = [
            reading.indoor - self.comfortable,
            reading.mean_indoor - self.comfortable,
            reading.mean_action,
        ]
        return torch.sigmoid(self.network(torch.cat([torch.stack(state, 1), forecast], 1)))

    def controller(self, season: Season, *, projected: bool = True) -> Controller:
        planner, forecasts = Planner(self.model, season), self.forecasts(season)

        def act(reading: Reading) -> Tensor:
            proposal: Tensor = self(reading, forecasts[reading.step])
            return (planner.project(proposal, reading) if projected else proposal)[:, 0]

        return act


def train_policy(
    model: FirstOrder,
    season: Season,
    price: float,
    *,
    updates: int,
    seed: int = 0,
    on_update: Callable[[], None] = lambda: None,
) -> Policy:
    """Descends on energy + `price` × discomfort + the squared distance that proposals are projected.

    Copies of the building start at different times of the season. Each update runs them on for a window.
    """
    policy = Policy(model, season, seed)
    planner, forecasts = Planner(model, season), policy.forecasts(season)
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE, betas=(0.9, 0.99))
    capacities = torch.tensor(season.plant.capacities)
    rng = np.random.default_rng(seed)
    starts = (np.arange(BUILDINGS) + rng.random(BUILDINGS)) * len(season) / BUILDINGS
    temperatures, reading = season.start(torch.tensor(starts.astype(np.int64)))
    for update in range(updates):
        temperatures, reading = temperatures.detach(), Reading(*(part.detach() for part in reading))
        cost = distance = torch.zeros(BUILDINGS, dtype=torch.float64)
        for _ in range(WINDOW):
            proposal = policy(reading, forecasts[reading.step])
            plan = planner.project(proposal, reading)
            temperatures, reading, heat, outside = season.advance(temperatures, reading, plan[:, 0])
            cost = cost + heat + COMFORT_CAUTION * price * outside.abs()
            distance = distance + (plan - proposal).square().mean(1)
        cost = cost - STORED_HEAT_VALUE * temperatures @ capacities / STEP_HOURS
        loss = (cost / season.full_power + DISTANCE_WEIGHT * distance).mean() / WINDOW
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
        optimiser.step()
        on_update()
    return policy
