"""Logs and weather on a grid of 15 minutes."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from graphopt import ModelError
from graphopt.io import read_series

from .limits import Floats

STEP = pd.Timedelta(minutes=15)
STEP_HOURS = 0.25
#: In steps.
DAY = 96
#: The steps of a plan, which make three hours.
HORIZON = 12
LONGEST_FILLED_GAP = pd.Timedelta(hours=3)
#: A fit simulates a whole day, which a shorter record would hardly hold.
SHORTEST_RECORD = 2 * DAY

HEADERS = {
    "outdoor": ("outdoor", "Outdoor Temp.", "outdoor temperature", "outside temperature"),
    "occupancy": ("occupancy", "Occupancy Flag", "occupied"),
    "indoor": ("indoor", "Indoor Air Temp.", "indoor temperature", "room temperature"),
    "supply": ("supply", "HW Supply Setpoint", "supply temperature", "flow temperature"),
    "heat": ("heat", "Heating Demand", "heating power"),
    "diffuse": ("diffuse", "Diff. Solar Rad.", "diffuse solar"),
    "direct": ("direct", "Direct Solar Rad.", "direct solar", "solar"),
    "humidity": ("humidity", "Outdoor RH"),
    "wind_speed": ("wind_speed", "Wind Speed"),
    "wind_direction": ("wind_direction", "Wind Direction"),
}
UNITS = {
    **dict.fromkeys(("outdoor", "indoor", "supply"), "°C"),
    **dict.fromkeys(("diffuse", "direct"), "W/m²"),
    "heat": "kW",
    "humidity": "%",
    "wind_speed": "m/s",
    "wind_direction": "deg",
}
#: What drives the plant, besides the heating.
DRIVERS = ("outdoor", "diffuse", "direct", "occupancy")
NEEDED_IN_LOGS = ("outdoor", "occupancy", "indoor", "supply")
# Wide enough for any climate, and narrow enough to catch °F and kelvins that a heading does not state.
PLAUSIBLE = {"outdoor": (-70, 60), "indoor": (-20, 50), "supply": (-20, 130)}


@dataclass(frozen=True, eq=False)
class Record:
    """A row for each step: `indoor` at its start, and the other columns over its length.

    The drivers are never NaN. Steps where they are unknown have no row.
    """

    name: str
    table: pd.DataFrame

    def __post_init__(self) -> None:
        if len(self) < SHORTEST_RECORD:
            raise ModelError(f"{self.name} has {len(self) / DAY:.1f} usable days, and needs at least 2")

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, column: str) -> bool:
        return column in self.table

    def __getitem__(self, column: str) -> Floats:
        if column not in self:
            raise ModelError(f"{self.name} has no column '{column}'")
        return np.array(self.table[column], float)

    @property
    def times(self) -> pd.DatetimeIndex:
        return pd.DatetimeIndex(self.table.index)

    @property
    def drivers(self) -> Floats:
        return np.column_stack([self[name] if name in self else np.zeros(len(self)) for name in DRIVERS])

    @property
    def steps_left_out(self) -> int:
        return (self.times[-1] - self.times[0]) // STEP + 1 - len(self)

    def steps_until_occupied(self) -> Floats:
        """Infinite after the last occupied step."""
        steps = np.arange(len(self))
        occupied = np.append(np.flatnonzero(self["occupancy"]), np.inf)
        return np.asarray(occupied[np.searchsorted(occupied, steps)] - steps)

    def stretches(self) -> list[Record]:
        """The unbroken runs of over two days in which indoor and supply are both logged."""
        if "indoor" not in self or "supply" not in self:
            return []
        logged = self.table.dropna(subset=["indoor", "supply"])
        runs = logged.groupby((logged.index.to_series().diff() != STEP).cumsum())
        return [replace(self, table=run) for _, run in runs if len(run) > SHORTEST_RECORD]

    def split(self) -> tuple[Record, Record]:
        """The first two thirds, and the rest."""
        cut = 2 * len(self) // 3
        return (
            Record(f"{self.name} (first two thirds)", self.table.iloc[:cut]),
            Record(f"{self.name} (last third)", self.table.iloc[cut:]),
        )


def read_logs(path: Path | str, *, zone: str | None = None) -> Record:
    """A CSV file to fit the models to. `HEADERS` lists its columns."""
    return _record(Path(path).name, _read(Path(path), NEEDED_IN_LOGS, zone))


def read_weather(path: Path | str, logs: Record, *, zone: str | None = None) -> Record:
    """A CSV file to test on. If it has no occupancy, it takes the usual week of `logs`."""
    table = _read(Path(path), tuple(name for name in DRIVERS if name in logs and name != "occupancy"), zone)
    if "occupancy" not in table:
        usual = logs.table["occupancy"].groupby(_step_of_week(logs.times)).mean() >= 0.5
        table["occupancy"] = usual.reindex(_step_of_week(pd.DatetimeIndex(table.index))).to_numpy(float)
    return _record(Path(path).name, table)


def _step_of_week(times: pd.DatetimeIndex) -> Floats:
    return np.asarray(times.day_of_week * DAY + times.hour * 4 + times.minute // 15, float)


def _record(name: str, table: pd.DataFrame) -> Record:
    return Record(name, table.dropna(subset=[driver for driver in DRIVERS if driver in table]))


def _read(path: Path, needed: tuple[str, ...], zone: str | None) -> pd.DataFrame:
    optional = set(HEADERS) - set(needed)
    raw = read_series(path, HEADERS, zone=zone, optional=optional, units=UNITS).dropna(axis=1, how="all")
    for name in needed:
        if name not in raw:
            raise ModelError(f"{path.name} has no values in its column '{name}'")
    for name, (low, high) in PLAUSIBLE.items():
        if name in raw and len(odd := raw[name][(raw[name] < low) | (raw[name] > high)]):
            raise ModelError(
                f"{path.name}: {name} is {odd.iloc[0]:g} at {odd.index[0]}, which is no temperature in °C. "
                f"State another unit in the heading, as in '{name} (°F)'"
            )
    grid = raw.resample(STEP).size().index
    return pd.DataFrame({name: _on_grid(name, raw[name].dropna(), grid) for name in raw.columns}, index=grid)


def _on_grid(name: str, readings: pd.Series[float], grid: pd.Index) -> Floats:
    """Averages the readings within a step, and fills the steps in a short gap between two readings."""
    times = np.asarray((readings.index - grid[0]) / STEP, float)
    values = readings.to_numpy(float)
    steps = np.arange(len(grid))
    # A meter reports the heat of the interval that ends at its stamp.
    moments = steps + (name == "heat")
    before = np.searchsorted(times, moments, side="right") - 1
    after = np.searchsorted(times, moments)
    gap = np.append(times, np.inf)[after] - np.append(times, -np.inf)[before]
    if name == "heat":
        filled = np.append(values, np.nan)[after]
    elif name in ("supply", "occupancy"):
        filled = values[before]
    else:
        filled = np.interp(steps, times, values)
    filled[gap > LONGEST_FILLED_GAP / STEP] = np.nan
    if name != "indoor":
        owner = np.ceil(times) - 1 if name == "heat" else np.floor(times)
        means = pd.Series(values).groupby(owner.astype(int)).mean().reindex(steps).to_numpy()
        filled = np.where(np.isnan(means), filled, means)
    return np.heaviside(filled, 0) if name == "occupancy" else filled
