"""Generated load and temperature, for trying the study without data."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from .days import DEFAULT_ZONE, HOURS, Days, Floats


def synthetic_days(count: int = 1096, seed: int = 0) -> Days:
    """A region's load in MW: a daily shape, heating and cooling, and noise that grows with the heat."""
    rng = np.random.default_rng(seed)
    start = pd.Timestamp("2021-01-01")
    times = pd.date_range(
        start, start + pd.Timedelta(days=count), freq="h", tz=DEFAULT_ZONE, inclusive="left"
    )

    def drift(hours: float) -> Floats:
        memory = np.exp(-1 / hours)
        return np.asarray(lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=len(times))))

    hour, season = times.hour.to_numpy(), 2 * np.pi * (times.day_of_year.to_numpy() - 20) / 365.25
    temperature = 12 - 12 * np.cos(season) - 4 * np.cos(2 * np.pi * (hour - 4) / HOURS) + 4 * drift(60)
    activity = np.exp(-(((hour - 10) / 4) ** 2)) + 1.2 * np.exp(-(((hour - 18) / 3.5) ** 2))
    cooling, heating = np.logaddexp(0, temperature - 19), np.logaddexp(0, 10 - temperature)
    load = 650 + np.where(times.day_of_week < 5, 250, 170) * activity + 28 * cooling + 12 * heating
    load += (18 + 4 * cooling) * drift(12)
    return Days.from_table(pd.DataFrame({"load": load, "temperature": temperature}, times), "synthetic data")
