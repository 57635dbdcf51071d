"""The times in a table of text, however they are spelt."""

import re
from collections.abc import Mapping, Sequence
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

from ..errors import ModelError
from .tables import key_of, without_units

#: The keys of the headings of a column of times, and of one of hours of the day.
TIME_HEADER = re.compile("time|date|stamp|^day$|^ts$|epoch|unix")
HOUR_HEADER = re.compile("^(h|he|hr|hour|hours|hourofday|hourend(ing)?|hourbeginning|time)$")
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
CLOCK = (
    r"(?P<hour>\d{1,2})(?=:|\s*[ap]\.?m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?)?"
    r"\s*+(?:(?P<half>[ap])\.?m\.?)?\s*+(?P<offset>z|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?|utc|gmt)?"
)
STAMP = re.compile(
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
    r"(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d\d[01]\d[0-3]\d|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)"
    rf"|\d\d?\.?[-/ ]?{MONTH}[-/ ]?(?:\d{{4}}|\d\d)|{MONTH} \d\d?,? \d{{4}})(?:(?:t|,?\s+){CLOCK})?$",
    re.IGNORECASE,
)
#: A plain number is taken for a Unix time if it falls in this range, from 1973 to 2128.
UNIX_SECONDS = (1e8, 5e9)
#: Under a heading for times, it is taken for a spreadsheet's date in this one, from 1954 to 2119.
SPREADSHEET_DAYS = (2e4, 8e4)


def time_zone(name: str) -> ZoneInfo:
    """Return the time zone of an IANA name, such as "Europe/Paris".

    Raises:
        ModelError: If there is no such zone.
    """
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ModelError(f"{name!r} is not a time zone. Give one such as America/New_York or UTC") from None


def _refuse(cells: pd.Series, bad: pd.Series, cause: str) -> None:
    """Raise `ModelError` about the first bad cell, if there is one. The cells are indexed by line."""
    if bad.any():
        raise ModelError(f"line {cells[bad].index[0]}: {cells[bad].iloc[0][:40]!r} {cause}")


def stamps_of(cells: pd.DataFrame, header: Sequence[str]) -> tuple[pd.DataFrame, int]:
    """Read the times of a table, from one column or several.

    Returns:
        A frame with each row's `clock` time and its `offset` from UTC, if any, and the place of the last
        column that was used. Where hours are counted from the start of a day, the frame has that `midnight`
        too.
    """
    keys = {
        int(place): key_of(without_units(header[int(place)])) if header else "" for place in cells.columns
    }
    named = {key: place for place, key in keys.items()}
    if {"year", "month", "day"} <= named.keys():
        at = named["day"]
        text = cells[named["year"]] + "-" + cells[named["month"]] + "-" + cells[at]
    else:
        at = _time_place(cells, keys)
        text = cells[at]
        if not STAMP.match(text.iloc[0]):
            return _counted_stamps(text), at
    hours = None
    last = at
    if not text.str.contains(":").any() and (place := _hour_place(cells, keys, at)) is not None:
        last = place
        if cells[place].str.fullmatch(r"\d\d?").any():
            hours = _hours(cells[place], ending=keys[place].startswith(("he", "hourend")))
            if "minute" in named:
                minutes = pd.to_numeric(cells[named["minute"]].replace("", "0"), errors="coerce")
                _refuse(cells[named["minute"]], ~minutes.between(0, 60), "is not a minute of the hour")
                hours += minutes / 60
        else:
            _refuse(text, cells[place] == "", "has no time of day")
            text = text + " " + cells[place]
    parts = text.str.extract(STAMP)
    _refuse(text, parts["date"].isna(), "is not a time. Write times like 2017-01-31 13:00")
    # Spreadsheets leave out a time of 00:00. Where others have it, a bare date heads that day's totals.
    if (parts["hour"].isin(["0", "00"]) & (parts["minute"] == "00")).any():
        _refuse(text, parts["hour"].isna(), "has no time of day, as others do")
    days = _dates(parts["date"])
    stamps = pd.DataFrame({"offset": _offsets(parts["offset"])})
    if header and re.search("utc|gmt", header[at], re.IGNORECASE):
        stamps["offset"] = stamps["offset"].fillna(pd.Timedelta(0))
    if stamps["offset"].notna().any():
        _refuse(text, stamps["offset"].isna(), "has no UTC offset, as others do")
    if hours is None:
        hours = _clock_hours(text, parts)
        if keys[last].startswith("hourend"):
            hours -= 1
    elif hours.max() >= 24:
        # A 25th hour shows that hours are counted from midnight, unless a spring day skips a number.
        stamps["midnight"] = days.where(hours.groupby(days).transform("max") != 23)
    stamps["clock"] = days + pd.to_timedelta((hours * 3600).round(), unit="s")
    return stamps, last


def _time_place(cells: pd.DataFrame, keys: Mapping[int, str]) -> int:
    """Return the first column whose first cell is a time. Those with a fitting heading are tried first."""
    for place in sorted(keys, key=lambda place: not TIME_HEADER.search(keys[place])):
        cell = cells[place].iloc[0]
        count = float(pd.to_numeric(cell.replace(",", "."), errors="coerce"))
        is_unix = any(UNIX_SECONDS[0] < count / scale < UNIX_SECONDS[1] for scale in (1, 1e3, 1e6, 1e9))
        is_serial = TIME_HEADER.search(keys[place]) and SPREADSHEET_DAYS[0] < count < SPREADSHEET_DAYS[1]
        if STAMP.match(cell) or is_unix or is_serial:
            return place
    raise ModelError(f"line {cells.index[0]} has no time. Write times like 2017-01-31 13:00")


def _hour_place(cells: pd.DataFrame, keys: Mapping[int, str], date_place: int) -> int | None:
    """Return the column with the time of day that goes with a column of dates, or None."""
    for place, key in keys.items():
        column = cells[place]
        if place != date_place and (HOUR_HEADER.match(key) or re.fullmatch(CLOCK, column.iloc[0], re.I)):
            return place
        if not key and place == date_place + 1 and cells[date_place].duplicated().any():
            return place
    return None


def _counted_stamps(text: pd.Series) -> pd.DataFrame:
    """Read Unix times, in seconds down to nanoseconds, or a spreadsheet's days."""
    counts = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)
    if counts.iloc[0] < SPREADSHEET_DAYS[1]:
        _refuse(text, ~counts.between(*SPREADSHEET_DAYS), "is not a time")
        clock = pd.to_datetime(counts, unit="D", origin="1899-12-30").dt.round("min")
        return pd.DataFrame({"clock": clock, "offset": pd.NaT})
    while counts.iloc[0] > UNIX_SECONDS[1]:
        counts /= 1000
    _refuse(text, ~counts.between(*UNIX_SECONDS), "is not a Unix time")
    return pd.DataFrame({"clock": pd.to_datetime(counts.round(), unit="s"), "offset": pd.Timedelta(0)})


def _dates(text: pd.Series) -> pd.Series:
    """Read dates. Day and month come in the order that fits all of them, and if both do, that is an error."""
    # Only where the year comes last, after two numbers, can day and month be confused.
    year_last = text.str.fullmatch(r"\d\d?[-/.]\d\d?[-/.]\d+").astype(bool)
    clear = pd.to_datetime(text.where(~year_last), format="mixed", errors="coerce")
    numeric = text.where(year_last, "").str.replace("[-.]", "/", regex=True)
    readings = []
    for order in ["%d/%m/"] if text.str.contains(".", regex=False).all() else ["%d/%m/", "%m/%d/"]:
        long, short = (pd.to_datetime(numeric, format=order + year, errors="coerce") for year in ("%Y", "%y"))
        readings.append(clear.fillna(short).fillna(long))
    best, *others = sorted(readings, key=lambda days: int(days.isna().sum()))
    _refuse(text, ~best.dt.year.between(1900, 2200), "is not a date like the others")
    for other in others:
        if other.notna().all():
            _refuse(text, other != best, "may be day/month or month/day. Write dates like 2017-01-31")
    return best


def _hours(text: pd.Series, *, ending: bool) -> pd.Series:
    """Read numbered hours as the hours since midnight at which they start."""
    hours = pd.to_numeric(text, errors="coerce").astype(float)
    if ending or (hours.min() >= 1 and hours.max() >= 24):
        hours -= 1
    _refuse(text, ~hours.between(0, 24), "is not an hour of the day")
    return hours


def _clock_hours(text: pd.Series, parts: pd.DataFrame) -> pd.Series:
    """Return the hours since midnight, from the parts of `CLOCK` in each stamp."""
    hour, minute, second = (
        parts[name].fillna("0").str.replace(",", ".").astype(float) for name in ("hour", "minute", "second")
    )
    half = parts["half"].fillna("").str.lower()
    hours = hour.where(half == "", hour % 12 + 12 * (half == "p")) + minute / 60 + second / 3600
    bad = (hours > 24) | (minute > 59) | (second > 60) | ((half != "") & (hour > 12))
    _refuse(text, bad, "has no valid time of day")
    return hours


def _offsets(text: pd.Series) -> pd.Series:
    def minutes(offset: str) -> int:
        digits = re.sub(r"\D", "", offset).ljust(4, "0")
        return (-1 if "-" in offset else 1) * (60 * int(digits[:2]) + int(digits[2:]))

    return pd.to_timedelta(text.map(minutes, na_action="ignore").astype(float), unit="min")


def in_zone(stamps: pd.DataFrame, zone: ZoneInfo | None) -> pd.DatetimeIndex:
    """Return what `stamps_of` has read as an index in a time zone, or as it was written if there is none."""
    times = pd.DatetimeIndex(stamps["clock"], name="time").as_unit("us")
    if zone is None:
        return times
    if stamps["offset"].notna().all():
        times = (times - pd.TimedeltaIndex(stamps["offset"])).tz_localize("UTC").tz_convert(zone)
    else:
        # Of two equal stamps as the clocks go back, the earlier is in summer time.
        newest_first = times[0] > times[-1]
        summer = ~times.duplicated(keep="last" if newest_first else "first")
        local = times.tz_localize(zone, ambiguous=summer, nonexistent=pd.Timedelta(hours=1))
        midnight = pd.DatetimeIndex(stamps["midnight"] if "midnight" in stamps else [pd.NaT] * len(times))
        start = midnight.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
        times = pd.DatetimeIndex(local.where(midnight.isna(), start + (times - midnight)))
    return times.as_unit("us").rename("time")
