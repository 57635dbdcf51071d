"""Load and temperature by day and hour, from a user's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from itertools import permutations
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from graphopt import ModelError
from graphopt.io import read_limited, read_series

Floats = NDArray[np.float64]
HOURS = 24
LONGEST_FILLED_GAP = 3  # hours
DEFAULT_ZONE = "America/New_York"
#: Wide enough for °C, °F and K, and narrow enough to catch a column that is no temperature.
TEMPERATURE_RANGE = (-90, 340)
#: A load that never falls below this share of its mean while it runs does not fall to 0 either.
_LEAST_SHARE = 0.2
#: If a larger share of the readings is 0, the load is one that is switched off at times.
_MOST_DROPOUTS = 0.02
#: Weather differs between years by far less than this share of the gap between two scales of temperature.
_CLEARLY_CLOSER = 0.25
COLUMNS = {
    "load": [
        *("load", "demand", "total load", "system load", "actual load", "total demand", "consumption"),
        *("power", "energy", "usage", "kW", "MW", "GW", "kWh", "MWh"),
    ],
    "temperature": [
        f"{place} {word} {height}"
        for place in ("", "air", "outdoor", "outside", "ambient", "dry bulb")
        for word in ("temperature", "temp")
        for height in ("", "2m")
    ],
}


@dataclass(frozen=True)
class Days:
    """A row for each date and a column for each hour of the local clock. NaN stands for unknown."""

    dates: pd.DatetimeIndex  # consecutive, with no zone
    load: Floats
    temperature: Floats
    zone: str
    source: str

    @classmethod
    def from_table(cls, table: pd.DataFrame, source: str = "a table") -> Days:
        """From columns `load` and `temperature`, with an index of times at any spacing.

        Readings in one clock hour are averaged, so the hour that repeats in autumn counts once. The hour that
        is skipped in spring is a gap. Short gaps are interpolated, and a day with a longer one is unknown.
        """
        if not isinstance(table.index, pd.DatetimeIndex) or table.empty or not set(COLUMNS) <= set(table):
            raise ModelError("The table needs an index of times and the columns 'load' and 'temperature'")
        table = table[list(COLUMNS)].astype(float)
        times = pd.DatetimeIndex(table.index)
        if np.isinf(table.to_numpy()).any():
            raise ModelError(f"{source}: a load or a temperature is infinite")
        readings = table["temperature"].dropna()
        if len(wild := readings[~readings.between(*TEMPERATURE_RANGE)]):
            raise ModelError(
                f"{source}: {wild.iloc[0]:g} at {wild.index[0]} is not a temperature in °C, °F or K. "
                "Leave a cell empty where the reading is missing"
            )
        clock = times.tz_localize(None)
        dates = pd.date_range(clock.min().normalize(), clock.max().normalize())
        grid = pd.date_range(dates[0], periods=HOURS * len(dates), freq="h")
        hourly = _without_dropouts(table).groupby(clock.floor("h")).mean().reindex(grid)
        load, temperature = (_filled(hourly[name].to_numpy().reshape(-1, HOURS)) for name in COLUMNS)
        return cls(dates, load, temperature, str(times.tz or "UTC"), source)

    @property
    def stuck(self) -> int:
        """The number of days on which the temperature never changes."""
        return int((np.ptp(self.temperature, axis=1) == 0).sum())


def _without_dropouts(table: pd.DataFrame) -> pd.DataFrame:
    """Make a gap of each load of exactly 0, if all the others are far above that. The meter was down."""
    load = table["load"]
    running = load[load != 0]
    if running.min() > _LEAST_SHARE * running.mean() and (load == 0).mean() < _MOST_DROPOUTS:
        return table.assign(load=load.where(load != 0))
    return table


def _filled(values: Floats) -> Floats:
    """Only a day's own readings fill its gaps, or yesterday's features would reveal today's load."""
    gaps = sliding_window_view(np.isnan(values), LONGEST_FILLED_GAP + 1, axis=1)
    filled = np.full_like(values, np.nan)
    for day in np.flatnonzero(~np.any(gaps.all(axis=2), axis=1)):
        known = np.flatnonzero(~np.isnan(values[day]))
        filled[day] = np.interp(np.arange(HOURS), known, values[day, known])
    return filled


def read_days(*paths: str | PathLike[str], zone: str = DEFAULT_ZONE) -> Days:
    """The days in files of time, load and temperature. Where files overlap, they are averaged.

    Each column is converted to the first unit that a file states for it.
    """
    if not paths:
        raise ModelError("Give at least one file")
    tables: list[pd.DataFrame] = []
    for path in paths:
        units = tables[-1].attrs["units"] if tables else None
        tables.append(read_series(path, COLUMNS, zone=zone, units=units))
    _check_units(paths, [table["load"].abs().mean() for table in tables])
    _check_temperatures(paths, [table["temperature"] for table in tables])
    return Days.from_table(pd.concat(tables), ", ".join(Path(path).name for path in paths))


def _check_units(paths: Sequence[str | PathLike[str]], means: Sequence[float]) -> None:
    for path, mean in zip(paths, means, strict=True):
        if mean > 10 * np.fmin.reduce(means):
            raise ModelError(f"{path}: its load is over ten times that of another file. Use one unit in all")


def _check_temperatures(paths: Sequence[str | PathLike[str]], readings: Sequence[pd.Series[float]]) -> None:
    """Refuse two files whose monthly means agree far better once one is converted from °C to °F or K."""
    monthly = [each.groupby(pd.DatetimeIndex(each.index).month).mean() for each in readings]
    for (path, celsius), (other, means) in permutations(zip(paths, monthly, strict=True), 2):
        for unit, converted in ("°F", 1.8 * celsius + 32), ("K", celsius + 273.15):
            if (converted - means).abs().mean() < _CLEARLY_CLOSER * (celsius - means).abs().mean():
                raise ModelError(
                    f"{path} seems to be in °C, and {other} in {unit}. State the units in the headings"
                )


def read_holidays(path: str | PathLike[str]) -> list[date]:
    """Dates such as 2017-12-25, one a line."""
    try:
        content = read_limited(path, 2**20)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    try:
        return list(map(date.fromisoformat, content.decode("utf-8-sig").split()))
    except ValueError as error:
        raise ModelError(f"{path}: each line must be a date like 2017-12-25 ({error})") from None
