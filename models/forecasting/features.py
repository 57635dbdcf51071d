"""What the forecaster knows on the eve of each day."""

from collections.abc import Collection
from datetime import date

import numpy as np
import pandas as pd
from pandas.tseries.holiday import USFederalHolidayCalendar

from graphopt.io import time_zone

from .days import HOURS, Days, Floats

#: These are the columns of some of the features.
YESTERDAYS_LOAD = slice(0, HOURS)
YESTERDAYS_TEMPERATURE = slice(HOURS, 2 * HOURS)
TEMPERATURE = slice(3 * HOURS, 4 * HOURS)
CALENDAR = slice(6 * HOURS, None)


def features(days: Days, holidays: Collection[date] | None = None) -> Floats:
    """149 numbers for each day, with NaN among them if a reading is unknown.

    The holidays default to the federal ones of the United States.
    """
    dates, temperature = days.dates, days.temperature
    if holidays is None:
        holidays = USFederalHolidayCalendar().holidays(dates[0], dates[-1]).date.tolist()
    zone = time_zone(days.zone)
    season = 2 * np.pi * dates.day_of_year.to_numpy() / 365
    return np.column_stack(
        [
            *map(_day_before, (days.load, temperature, temperature**2)),
            *(temperature**power for power in (1, 2, 3)),
            dates.day_of_week >= 5,
            dates.isin(pd.to_datetime(list(holidays))),
            [bool(zone.dst(noon)) for noon in (dates + pd.Timedelta(hours=12)).to_pydatetime()],
            np.sin(season),
            np.cos(season),
        ]
    )


def _day_before(values: Floats) -> Floats:
    return np.vstack([np.full(HOURS, np.nan), values[:-1]])
