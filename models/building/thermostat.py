"""A programmable thermostat with proportional action, and its tuning."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import Bounds, differential_evolution

from graphopt.solvers import cached_njit

from .limits import Floats
from .plant import AIR, Dynamics, advance
from .records import DAY, STEP_HOURS
from .simulation import Controller, Season


@dataclass(frozen=True)
class Thermostat:
    """The action is gain × (target − indoor), within 0 to 1."""

    set_point: float  # the target while occupied, in °C
    setback: float  # the target otherwise
    lead: int  # how many steps before occupancy the set point applies
    gain: float  # per K

    def targets(self, steps_until_occupied: Floats) -> Floats:
        return np.where(steps_until_occupied <= self.lead, self.set_point, self.setback)

    def controller(self, season: Season) -> Controller:
        targets = torch.tensor(self.targets(season.record.steps_until_occupied()))
        return lambda reading: (self.gain * (targets[reading.step] - reading.indoor)).clamp(0, 1)


def tune_thermostat(season: Season, price: float, *, seed: int = 0) -> Thermostat:
    """A global search of all four settings for the least energy + `price` × discomfort."""
    limits, waits = season.limits, season.record.steps_until_occupied()

    def thermostat(settings: Floats) -> Thermostat:
        set_point, setback, lead, log_gain = settings.tolist()
        return Thermostat(set_point, setback, round(lead), 10**log_gain)

    def cost(settings: Floats) -> float:
        trial = thermostat(settings)
        loop = trial.targets(waits), trial.gain, season.first_temperature, float(limits.supply[1])
        return _cost(season.dynamics, *loop, season.lower, season.upper, float(price))

    low, high = limits.occupied
    bounds = Bounds([low - 1, min(limits.vacant[0], low) - 2, 0, -1], [high + 1, high + 1, DAY / 2, 2])
    found = differential_evolution(cost, bounds, popsize=25, tol=1e-5, maxiter=300, polish=False, rng=seed)
    return thermostat(found.x)


@cached_njit()
def _cost(
    dynamics: Dynamics,
    targets: Floats,
    gain: float,
    first_temperature: float,
    hottest_supply: float,
    lower: Floats,
    upper: Floats,
    price: float,
) -> float:
    """`Season.run` for a thermostat, compiled because the search takes thousands of seasons."""
    temperatures = np.full(3, first_temperature)
    cost = 0.0
    for step in range(len(targets)):
        action = min(1.0, max(0.0, gain * (targets[step] - temperatures[AIR])))
        supply = dynamics.coldest_supply + action * (hottest_supply - dynamics.coldest_supply)
        cost += advance(dynamics, step, temperatures, supply)
        cost += price * max(0.0, lower[step] - temperatures[AIR], temperatures[AIR] - upper[step])
    return STEP_HOURS * cost
