"""Generated winter weather, and the logs of a made-up office in it."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from .limits import Floats, Limits
from .plant import AIR, Plant, advance
from .records import DAY, STEP, Record

OFFICE = Plant(
    air_capacity=6,
    radiator_capacity=2,
    structure_capacity=45,
    water_radiators=1.3,
    radiators_air=5,
    air_structure=12,
    air_outdoors=0.7,
    structure_outdoors=0.2,
    diffuse_air=0.02,
    diffuse_structure=0.01,
    direct_air=0.005,
    direct_structure=0.005,
    occupants=4,
    base_load=0.5,
)


def synthetic_logs(days: int = 60, seed: int = 0, plant: Plant = OFFICE) -> Record:
    """A restless thermostat with noisy sensors heats `plant`, which is occupied on weekdays from 8 to 18."""
    rng = np.random.default_rng(seed)
    times = pd.date_range("2001-01-01", periods=days * DAY, freq=STEP)
    hours = np.asarray(times.hour + times.minute / 60)

    def wander(steps: float) -> Floats:
        decay = np.exp(-1 / steps)
        return np.asarray(lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=len(times))), float)

    daylight = np.maximum(np.cos((hours - 12) * np.pi / 12) - 0.3, 0) / 0.7
    clear = 1 / (1 + np.exp(-2 * wander(DAY / 2)))
    occupied = (hours >= 8) & (hours < 18) & (times.day_of_week < 5)
    weather = {
        "outdoor": 3 + 5 * wander(2 * DAY) + 3 * np.cos((hours - 15) * np.pi / 12),
        "diffuse": daylight * (200 - 130 * clear),
        "direct": daylight * 700 * clear**2,
        "occupancy": occupied.astype(float),
    }
    record = Record(f"synthetic data (seed {seed})", pd.DataFrame(weather, index=times))

    coldest, hottest = Limits().supply
    dynamics, temperatures = plant.dynamics(record, coldest), np.full(3, 21.0)
    targets = np.where(occupied, 22.7, 19.5) + 0.6 * wander(4)
    logs = np.empty((len(times), 3))
    for step, target in enumerate(targets):
        indoor = temperatures[AIR] + rng.normal(0, 0.03)
        supply = min(max(coldest + 25 * (target - indoor), coldest), hottest)
        logs[step] = indoor, supply, advance(dynamics, step, temperatures, supply) * rng.normal(1, 0.02)
    return Record(record.name, record.table.assign(indoor=logs[:, 0], supply=logs[:, 1], heat=logs[:, 2]))
