"""The comfort band and the range of the supply water."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphopt import ModelError

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Limits:
    """Each is a lowest and a highest temperature, in °C. The actions 0 and 1 are the ends of `supply`."""

    occupied: tuple[float, float] = (21.9, 25.5)
    vacant: tuple[float, float] = (18.7, 28.7)
    supply: tuple[float, float] = (20.0, 65.0)

    def __post_init__(self) -> None:
        for name, (low, high) in vars(self).items():
            if not -math.inf < low < high < math.inf:
                raise ModelError(f"The {name} range must be finite and rise, not run from {low} to {high}")
        if self.supply[1] <= self.occupied[0]:
            raise ModelError(f"Water at {self.supply[1]} °C cannot heat a room to {self.occupied[0]} °C")

    def band(self, occupancy: Floats) -> tuple[Floats, Floats]:
        lower, upper = np.where(occupancy[:, None] > 0, self.occupied, self.vacant).T
        return lower.copy(), upper.copy()

    def action(self, supply: Floats) -> Floats:
        low, high = self.supply
        return np.maximum(supply - low, 0) / (high - low)
