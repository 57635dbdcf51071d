"""A network that proposes plans, and its training through the projection and the plant."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .first_order import FirstOrder
from .planning import Planner
from .plant import AIR
from .records import HORIZON, STEP_HOURS
from .simulation import Controller, Reading, Run, Season, ahead

#: Of the two hidden layers, which only add to a proportional feedback.
WIDTH = 32
#: Adam's. It is large, since each update sees the whole season and has no noise.
LEARNING_RATE = 0.02
#: The season is cut into windows of so many steps, which are simulated side by side.
WINDOW = 24
#: This only draws proposals back from where the projection would hide their gradient.
DISTANCE_WEIGHT = 1.0
#: Before the sigmoid, per K. The network then starts as a thermostat, and has only to learn its set point.
FEEDBACK = 3.0
#: The forecast is averaged between these steps from now. A cold building takes many hours to warm up.
FORECAST_EDGES = (0, 1, 2, 6, 12, 24, 48)
#: The policy sees the occupancy of so many steps, and beyond them only the wait for it.
OCCUPANCY_STEPS = 6
#: The price's logarithm moves by at most this in an update, which is slow enough for the weights to follow.
PRICE_RATE = 0.05
#: The price stays within this factor of its first value, since a comfort may be out of reach, or free.
PRICE_RANGE = 30.0


class Policy(nn.Module):
    """Proposes a horizon of actions from a reading and the forecast."""

    def __init__(self, model: FirstOrder, season: Season, seed: int = 0, tolerance: ArrayLike = 0.0) -> None:
        super().__init__()
        self.model, self.tolerance = model, tolerance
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
        """By step: the weather to come and when occupancy next starts, the occupancy, and the wait for it."""
        reach = FORECAST_EDGES[-1]
        wait = torch.tensor(np.minimum(season.record.steps_until_occupied(), reach - 1))[:, None]
        columns = [ahead(season.record["occupancy"], OCCUPANCY_STEPS), wait / HORIZON]
        for driver in ((season.record.drivers - self.centre) / self.spread).T[:3]:
            coming = ahead(driver, reach)
            columns += [
                coming[:, first:last].mean(1, keepdim=True) for first, last in pairwise(FORECAST_EDGES)
            ]
            columns.append(coming.gather(1, wait.long()))
        return torch.cat(columns, 1)

    def forward(self, reading: Reading, forecast: Tensor) -> Tensor:
        state = [
            reading.indoor - self.comfortable,
            reading.mean_indoor - self.comfortable,
            reading.mean_action,
        ]
        outputs = self.network(torch.cat([torch.stack(state, 1), forecast], 1))
        return torch.sigmoid(outputs - FEEDBACK * state[0][:, None])

    def controller(self, season: Season, *, projected: bool = True) -> Controller:
        planner, forecasts = Planner(self.model, season, self.tolerance), self.forecasts(season)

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
    tolerance: ArrayLike = 0.0,
    as_comfortable_as: Run | None = None,
    on_update: Callable[[], None] = lambda: None,
) -> Policy:
    """Descend on energy + `price` × discomfort + the squared distance that proposals are projected.

    This is multiple shooting. Each window starts where the one before it ended in the last update, and its
    own end is priced by the next one's gradient, the costate. As those settle, the windows' gradients add
    up to the whole season's. `tolerance` is as for `Planner`.

    Given another run in this season, the price is a multiplier. It rises while the policy is colder than that
    run or has more discomfort in all, and otherwise falls.
    """
    policy = Policy(model, season, seed, tolerance)
    planner, forecasts = Planner(model, season, tolerance), policy.forecasts(season)
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    first_steps = torch.arange(0, len(season), WINDOW)
    starts = _packed(*season.start(first_steps))
    # At first, a kilowatt-hour that is stored at a window's end counts as one that need not be bought.
    costates = torch.zeros_like(starts)
    costates[:, :3] = -torch.tensor(season.plant.capacities) / STEP_HOURS / season.full_power
    least_price, most_price = price / PRICE_RANGE, price * PRICE_RANGE
    for update in range(updates):
        temperatures, means = starts.requires_grad_()[:, :3], starts[:, 3:].unbind(1)
        reading, costs, outsides = Reading(first_steps, temperatures[:, AIR], *means), [], []
        for _ in range(WINDOW):
            proposal = policy(reading, forecasts[reading.step])
            plan = planner.project(proposal, reading)
            temperatures, reading, heat, outside = season.advance(temperatures, reading, plan[:, 0])
            distance = (plan - proposal).square().mean(1)
            costs.append((heat + price * outside.abs()) / season.full_power + DISTANCE_WEIGHT * distance)
            outsides.append(outside.detach())
        ends = _packed(temperatures, reading)
        optimiser.zero_grad()
        torch.autograd.backward(torch.stack(costs).sum() + (costates * ends).sum())
        assert starts.grad is not None
        costates = starts.grad.roll(-1, 0)
        starts = ends.detach().roll(1, 0)
        nn.utils.clip_grad_norm_(policy.parameters(), len(season))
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
        optimiser.step()
        if as_comfortable_as is not None:
            shortfall = _comfort_shortfall(torch.stack(outsides), as_comfortable_as)
            price = min(max(price * math.exp(PRICE_RATE * shortfall), least_price), most_price)
        on_update()
    return policy


def _comfort_shortfall(outside: Tensor, other: Run) -> float:
    """Return by how much these steps are colder than a run's, or less comfortable, from -1 to 1."""
    own = STEP_HOURS * np.array([(-outside).relu().sum().item(), outside.abs().sum().item()])
    allowed = np.array([other.too_cold, other.discomfort])
    return float(((own - allowed) / np.maximum(own + allowed, np.finfo(float).tiny)).max())


def _packed(temperatures: Tensor, reading: Reading) -> Tensor:
    """Return all that one step hands to the next, with a row for each building."""
    return torch.column_stack([temperatures, reading.mean_indoor, reading.mean_action])
