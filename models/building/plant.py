"""The building: a network of three heat stores, which are the air, the radiators and the structure."""

from dataclasses import astuple, dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import expm

from graphopt import ModelError
from graphopt.solvers import cached_njit

from .limits import Floats
from .records import STEP_HOURS, Record

AIR, RADIATORS, STRUCTURE = range(3)


class Dynamics(NamedTuple):
    """Over step t, the temperatures x become `transition` x + `heating` heat + `forcing`[t]."""

    transition: Floats
    heating: Floats
    forcing: Floats
    water_radiators: float
    coldest_supply: float


@dataclass(frozen=True)
class Plant:
    """Every parameter is positive, so heat flows from warm to cold and the plant is stable."""

    air_capacity: float  # kWh/K
    radiator_capacity: float
    structure_capacity: float
    water_radiators: float  # kW/K
    radiators_air: float
    air_structure: float
    air_outdoors: float
    structure_outdoors: float
    diffuse_air: float  # kW for each W/m²
    diffuse_structure: float
    direct_air: float
    direct_structure: float
    occupants: float  # kW, into the air
    base_load: float

    def __post_init__(self) -> None:
        for field, value in zip(fields(self), astuple(self), strict=True):
            if not 0 < value < np.inf:
                raise ModelError(f"The plant's {field.name} must be positive and finite, not {value}")

    @property
    def capacities(self) -> Floats:
        return np.array([self.air_capacity, self.radiator_capacity, self.structure_capacity], float)

    @property
    def time_constants(self) -> Floats:
        """In hours, with the heating off."""
        return np.sort(-1 / np.linalg.eigvals(self._rates[:, :3]).real)

    @cached_property
    def _rates(self) -> Floats:
        """In K/h. The columns are the three temperatures, the heat, the drivers and a constant."""
        radiators, structure = self.radiators_air, self.air_structure
        between = [
            [-radiators - structure - self.air_outdoors, radiators, structure],
            [radiators, -radiators, 0],
            [structure, 0, -structure - self.structure_outdoors],
        ]
        inflows = [
            [0, self.air_outdoors, self.diffuse_air, self.direct_air, self.occupants, self.base_load],
            [1, 0, 0, 0, 0, 0],
            [0, self.structure_outdoors, self.diffuse_structure, self.direct_structure, 0, 0],
        ]
        return np.asarray(np.hstack([np.array(between), np.array(inflows)]) / self.capacities[:, None])

    def dynamics(self, record: Record, coldest_supply: float) -> Dynamics:
        """Exact while the heat and the drivers are held over each step."""
        step = expm(STEP_HOURS * np.vstack([self._rates, np.zeros((6, 9))]))[:3]
        forcing = record.drivers @ step[:, 4:8].T + step[:, 8]
        return Dynamics(
            step[:, :3].copy(), step[:, 3].copy(), forcing, float(self.water_radiators), float(coldest_supply)
        )


@cached_njit(inline="always")
def advance(dynamics: Dynamics, step: int, temperatures: Floats, supply: float) -> float:
    """Moves `temperatures` on by one step, and returns its heat in kW. The coldest supply means off."""
    air, radiators, structure = temperatures[AIR], temperatures[RADIATORS], temperatures[STRUCTURE]
    heat: float = dynamics.water_radiators * max(0.0, supply - max(radiators, dynamics.coldest_supply))
    for store in range(3):
        temperatures[store] = (
            dynamics.transition[store, AIR] * air
            + dynamics.transition[store, RADIATORS] * radiators
            + dynamics.transition[store, STRUCTURE] * structure
            + dynamics.heating[store] * heat
            + dynamics.forcing[step, store]
        )
    return heat
