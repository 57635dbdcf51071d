"""The closed loop, which every controller is trained and scored in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from .limits import Floats, Limits
from .plant import AIR, RADIATORS, Plant
from .records import HORIZON, STEP_HOURS, Record


class Reading(NamedTuple):
    """What a controller may know, for a batch of buildings. The radiators and the structure are hidden."""

    step: Tensor
    indoor: Tensor
    mean_indoor: Tensor  # over about six hours
    mean_action: Tensor  # over about half an hour


Controller = Callable[[Reading], Tensor]


@dataclass(frozen=True, eq=False)
class Run:
    """By step: the action, the heat in kW, the final indoor temperature and how far that is above the band.

    `outside` is negative below the band.
    """

    action: Floats
    heat: Floats
    indoor: Floats
    outside: Floats

    @property
    def energy(self) -> float:
        """In kWh."""
        return STEP_HOURS * float(self.heat.sum())

    @property
    def too_cold(self) -> float:
        """In K·h."""
        return STEP_HOURS * float(np.maximum(-self.outside, 0).sum())

    @property
    def too_warm(self) -> float:
        return STEP_HOURS * float(np.maximum(self.outside, 0).sum())

    @property
    def discomfort(self) -> float:
        return self.too_cold + self.too_warm


def ahead(values: Floats, steps: int = HORIZON) -> Tensor:
    """Row t holds the values of so many steps from step t on. The last value lasts for ever."""
    return torch.tensor(sliding_window_view(np.pad(values, (0, steps - 1), "edge"), steps))


class Season:
    """A plant under the weather and occupancy of a record."""

    def __init__(self, plant: Plant, record: Record, limits: Limits) -> None:
        self.plant, self.record, self.limits = plant, record, limits
        self.dynamics = plant.dynamics(record, limits.supply[0])
        self.first_temperature = float(limits.occupied[0])
        #: The heat, in kW, that the hottest water gives to cold radiators.
        self.full_power = plant.water_radiators * (limits.supply[1] - limits.supply[0])
        occupancy = record["occupancy"]
        #: The band at the end of each step.
        self.lower, self.upper = limits.band(np.append(occupancy[1:], occupancy[-1]))
        self._transition, self._heating, self._forcing = map(torch.tensor, self.dynamics[:3])
        self._lower, self._upper = torch.tensor(self.lower), torch.tensor(self.upper)

    def __len__(self) -> int:
        return len(self.record)

    def start(self, steps: Tensor) -> tuple[Tensor, Reading]:
        temperatures = torch.full((len(steps), 3), self.first_temperature, dtype=torch.float64)
        indoor = temperatures[:, AIR]
        return temperatures, Reading(steps, indoor, indoor, torch.zeros_like(indoor))

    def advance(
        self, temperatures: Tensor, reading: Reading, action: Tensor
    ) -> tuple[Tensor, Reading, Tensor, Tensor]:
        """The next temperatures and reading, the heat, and the excess over the band. The season repeats."""
        coldest, hottest = self.limits.supply
        action, step = action.clamp(0, 1), reading.step
        lift = (hottest - coldest) * action - (temperatures[:, RADIATORS] - coldest).relu()
        heat = self.plant.water_radiators * lift.relu()
        temperatures = temperatures @ self._transition.T + heat[:, None] * self._heating + self._forcing[step]
        indoor = temperatures[:, AIR]
        outside = indoor - indoor.clamp(self._lower[step], self._upper[step])
        means = reading.mean_indoor.lerp(indoor, 1 / 24), reading.mean_action.lerp(action, 1 / 2)
        return temperatures, Reading((step + 1) % len(self), indoor, *means), heat, outside

    def run(self, controller: Controller) -> Run:
        return self.run_batch(controller, 1)[0]

    @torch.no_grad()
    def run_batch(self, controller: Controller, buildings: int) -> list[Run]:
        """The whole season, for a controller that has different settings for each building."""
        temperatures, reading = self.start(torch.zeros(buildings, dtype=torch.int64))
        history = np.empty((buildings, 4, len(self)))
        for step in range(len(self)):
            action = controller(reading)
            temperatures, reading, heat, outside = self.advance(temperatures, reading, action)
            history[:, :, step] = torch.stack([action, heat, reading.indoor, outside], 1).numpy()
        return [Run(*rows) for rows in history]
