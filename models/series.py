"""Reading time-stamped tables as people and spreadsheets save them."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from os import PathLike
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

from graphopt import ModelError
from graphopt.files import read_limited

MAX_BYTES = 32 * 2**20
MAX_LINES, MAX_LINE_LENGTH, MAX_COLUMNS, MAX_CELLS = 2_000_000, 20_000, 1_000, 8_000_000
#: The header and the first row of data must lie within this many rows.
SAMPLE_ROWS = 200
SPACES = " "
EMPTY = ("", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "missing")
TIME_HEADER = re.compile("time|date|stamp|^day$|^ts$|epoch|unix")
HOUR_HEADER = re.compile("^(h|he|hr|hour|hours|hourofday|hourend(ing)?|hourbeginning|time)$")
UNITS = re.compile(r"\([^()]*+\)|\[[^\[\]]*+\]|\{[^{}]*+\}")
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
#: By decimal mark: the other mark may only group thousands.
NUMBER = {
    mark: rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:[eE][+-]?\d+)?"
    for mark, group in (".,", ",.")
}
UNIX_SECONDS = (1e8, 5e9)
SPREADSHEET_DAYS = (2e4, 8e4)


def read_series(
    path: str | PathLike[str],
    columns: Mapping[str, Sequence[str]],
    *,
    zone: str | None = None,
    optional: Collection[str] = (),
) -> pd.DataFrame:
    """One float column for each name in `columns` that the file has, by sorted and unique time.

    `columns` gives each name's other spellings in a header, best first. Case, spacing, punctuation and units
    in brackets are ignored. With no header, the columns are taken in order after the time. Only the names
    in `optional` may be absent. An empty cell is NaN, and rows with the same time are averaged.

    With a `zone`, the index is in that zone. Stamps with no offset are read on its clock, and a stamp that
    comes twice as the clocks go back is two times. With none, the index has the clock times as written, or
    UTC for Unix times. Hours numbered 1 to 24 are hours ending, and are indexed by their start.
    """
    clock = None if zone is None else time_zone(zone)
    try:
        content = read_limited(path, MAX_BYTES)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    try:
        text = content.decode(json.detect_encoding(content), errors="replace")
        spellings = {name: [_key(word) for word in (*others, name)] for name, others in columns.items()}
        header, cells = _table(text, spellings)
        places = _named_places(header, spellings, optional) if header else {}
        stamps, last = _stamps(cells.drop(columns=list(places.values())), header)
        if not header:
            places = _ordered_places(range(last + 1, cells.shape[1]), columns, optional)
        table = _numbers(pd.DataFrame({name: cells[place] for name, place in places.items()}))
        table.index = _in_zone(stamps, clock)
    except (ModelError, csv.Error) as error:
        raise ModelError(f"{path}: {error}") from None
    return table.groupby(level=0).mean()


def time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ModelError(f"{name!r} is not a time zone. Give one such as America/New_York or UTC") from None


def _without_units(text: str) -> str:
    # Twice, for such as (W/(m K)).
    return UNITS.sub("", UNITS.sub("", text))


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", _without_units(heading).casefold())


def _refuse(cells: pd.Series, bad: pd.Series, cause: str) -> None:
    if bad.any():
        raise ModelError(f"line {cells[bad].index[0]}: {cells[bad].iloc[0][:40]!r} {cause}")


def _lines(text: str) -> list[str]:
    if "\0" in text:
        raise ModelError("this is not a text file. Save it as CSV")
    for theirs, ours in ("\u00a0", " "), ("\u202f", " "), ("\u2212", "-"), ("\r\n", "\n"), ("\r", "\n"):
        text = text.replace(theirs, ours)
    if text.count("\n") > MAX_LINES:
        raise ModelError(f"it has more than the limit of {MAX_LINES:,} lines")
    if max(map(len, lines := text.split("\n"))) > MAX_LINE_LENGTH:
        raise ModelError(f"a line has more than the limit of {MAX_LINE_LENGTH:,} characters")
    return lines


def _check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise ModelError(f"it has more than the limit of {MAX_CELLS:,} cells")


def _rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    if separator == SPACES:
        lines = (" ".join(_without_units(line).split()) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    count = 0
    for row in reader:
        if len(row) > MAX_COLUMNS:
            raise ModelError(f"line {reader.line_num} has more than the limit of {MAX_COLUMNS:,} columns")
        _check_cells(count := count + len(row))
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _is_number(cell: str) -> bool:
    return any(re.fullmatch(pattern, cell) for pattern in NUMBER.values())


def _is_data(row: Sequence[str]) -> bool:
    """Whether a row can hold a time and a value."""
    kinds = [bool(STAMP.match(cell)) or (_is_number(cell) and len(cell) > 3) for cell in row]
    return any(kinds) and sum(kind or _is_number(cell) for kind, cell in zip(kinds, row, strict=True)) > 1


def _table(text: str, spellings: Mapping[str, Sequence[str]]) -> tuple[list[str], pd.DataFrame]:
    """The header, which is empty if there is none, and the cells below it by line number."""
    lines = _lines(text)
    samples = {mark: list(islice(_rows(lines[: 5 * SAMPLE_ROWS], mark), SAMPLE_ROWS)) for mark in "\t;|, "}
    counts = {mark: sum(_is_data(row) for _, row in rows) for mark, rows in samples.items()}
    # A wrong separator can split a few rows by chance; a space can split them all.
    separator = next(mark for mark in counts if 2 * counts[mark] >= max(counts.values()))
    if not counts[separator]:
        raise ModelError("found no row with a time and a number")
    sample = [row for _, row in samples[separator]]
    width = int(np.median([len(row) for row in sample if _is_data(row)]))
    matches = [
        sum(any(_key(cell) in words for cell in row) for words in spellings.values()) for row in sample
    ]
    at = max(range(len(sample)), key=lambda i: (matches[i], matches[i] and sum(map(bool, sample[i]))))
    first = next((i for i in range(at, len(sample)) if _is_data(sample[i])), len(sample))
    if not matches[at]:
        at = first - 1
    is_header = at >= 0 and (matches[at] or sum(map(bool, sample[at])) >= width)
    header = list(sample[at]) if is_header and not STAMP.match(sample[at][0]) else []
    if separator == SPACES and header:
        header = header[header[0] == "#" :]
        if len(header) == width - 1 and re.fullmatch(CLOCK, sample[first][1], re.IGNORECASE):
            header.insert(1, "time")
    # Rows just above the first full one are data too, if they start with a time.
    while first > 0 and STAMP.match(sample[first - 1][0]) and (header or len(sample[first - 1]) == width):
        first -= 1
    rows = {
        line: row
        for line, row in islice(_rows(lines, separator), first, None)
        if row != sample[at if header else 0] or not header
        if not row[0].startswith("#")
    }
    _drop_footer(rows)
    if not rows:
        raise ModelError("found no row with a time and a number")
    width = len(header) or width
    _check_cells(len(rows) * width)
    for line, row in rows.items():
        if any(row[width:]) or (separator == SPACES and len(row) < width):
            raise ModelError(
                f"line {line} has {len(row)} cells where {width} are expected. "
                "Keep empty cells, and quote those that hold the separator"
            )
    padded = [(row + [""] * width)[:width] for row in rows.values()]
    return header, pd.DataFrame(padded, index=list(rows), dtype=object)


def _drop_footer(rows: dict[int, list[str]]) -> None:
    """Totals and notes start with a word and have no time."""
    for line in reversed(list(rows)):
        row = rows[line]
        if not re.match(r"\W*[^\W\d]", row[0]) or any(STAMP.match(cell) for cell in row):
            return
        if any(re.fullmatch(r"\d{9,}|\d\.\d+e\+?\d+", cell) for cell in row[1:2]):
            return
        del rows[line]


def _named_places(
    header: Sequence[str], spellings: Mapping[str, Sequence[str]], optional: Collection[str]
) -> dict[str, int]:
    keys = [_key(heading) for heading in header]
    places = {}
    for name, words in spellings.items():
        word = next((word for word in words if word in keys), None)
        if word is None:
            if name not in optional:
                raise ModelError(f"no column is headed {name!r}. The header has {', '.join(header)[:200]}")
        elif keys.count(word) > 1:
            twins = " and ".join(repr(header[i]) for i, key in enumerate(keys) if key == word)
            raise ModelError(f"{twins} could each be {name!r}. Rename or remove one")
        else:
            places[name] = keys.index(word)
    return places


def _ordered_places(free: Sequence[int], names: Collection[str], optional: Collection[str]) -> dict[str, int]:
    places = dict(zip(names, free, strict=False))
    if absent := [name for name in names if name not in places and name not in optional]:
        raise ModelError(f"there is no header, and no column is left for {', '.join(absent)}")
    return places


def _numbers(cells: pd.DataFrame) -> pd.DataFrame:
    """A column whose decimal mark is unclear, as in 1,234, takes that of the others."""
    filled = {name: column[~column.str.lower().isin(EMPTY)] for name, column in cells.items()}
    marks = {}
    for name, column in filled.items():
        misfits = {mark: ~column.str.fullmatch(pattern).astype(bool) for mark, pattern in NUMBER.items()}
        fewest = min(misfits.values(), key=lambda bad: int(bad.sum()))
        _refuse(column, fewest, f"is not a number like the rest of {name!r}")
        marks[name] = [mark for mark, bad in misfits.items() if not bad.any()]
    certain = {fits[0] for fits in marks.values() if len(fits) == 1}
    table = pd.DataFrame(index=cells.index)
    for name, column in filled.items():
        if len(marks[name]) > 1 and len(certain) != 1:
            unclear = column.str.contains(",", regex=False).astype(bool)
            _refuse(column, unclear, "may have a decimal comma or a thousands separator. Write it without")
        mark = next(iter(certain)) if len(marks[name]) > 1 and len(certain) == 1 else marks[name][0]
        plain = column.str.replace(rf"[^\deE+{mark}-]", "", regex=True).str.replace(",", ".")
        table[name] = values = plain.astype(float)
        _refuse(column, values.abs() == np.inf, "is too large")
    return table


def _stamps(cells: pd.DataFrame, header: Sequence[str]) -> tuple[pd.DataFrame, int]:
    """Each row's `clock` time and its `offset` from UTC, if any, and the last column that they take."""
    keys = {int(place): _key(header[int(place)]) if header else "" for place in cells.columns}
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
                minutes = _numbers(cells[[named["minute"]]]).iloc[:, 0].fillna(0)
                _refuse(cells[named["minute"]], ~minutes.between(0, 60), "is not a minute of the hour")
                hours += minutes / 60
        else:
            _refuse(text, cells[place] == "", "has no time of day")
            text = text + " " + cells[place]
    parts = text.str.extract(STAMP)
    _refuse(text, parts["date"].isna(), "is not a time. Write times like 2017-01-31 13:00")
    days = _dates(parts["date"])
    stamps = pd.DataFrame({"offset": _offsets(parts["offset"])})
    if header and re.search("utc|gmt", header[at], re.IGNORECASE):
        stamps["offset"] = stamps["offset"].fillna(pd.Timedelta(0))
    if stamps["offset"].notna().any():
        _refuse(text, stamps["offset"].isna(), "has no UTC offset, as others do")
    if hours is None:
        hours = _clock_hours(text, parts) - keys[last].startswith("hourend")
    elif hours.max() >= 24:
        # A 25th hour shows that hours are counted from midnight, unless a spring day skips a number.
        stamps["midnight"] = days.where(hours.groupby(days).transform("max") != 23)
    stamps["clock"] = days + pd.to_timedelta((hours * 3600).round(), unit="s")
    return stamps, last


def _time_place(cells: pd.DataFrame, keys: Mapping[int, str]) -> int:
    for place in sorted(keys, key=lambda place: not TIME_HEADER.search(keys[place])):
        cell = cells[place].iloc[0]
        count = float(pd.to_numeric(cell.replace(",", "."), errors="coerce"))
        is_unix = any(UNIX_SECONDS[0] < count / scale < UNIX_SECONDS[1] for scale in (1, 1e3, 1e6, 1e9))
        is_serial = TIME_HEADER.search(keys[place]) and SPREADSHEET_DAYS[0] < count < SPREADSHEET_DAYS[1]
        if STAMP.match(cell) or is_unix or is_serial:
            return place
    raise ModelError(f"line {cells.index[0]} has no time. Write times like 2017-01-31 13:00")


def _hour_place(cells: pd.DataFrame, keys: Mapping[int, str], date_place: int) -> int | None:
    for place, key in keys.items():
        column = cells[place]
        if place != date_place and (HOUR_HEADER.match(key) or re.fullmatch(CLOCK, column.iloc[0], re.I)):
            return place
        if not key and place == date_place + 1 and cells[date_place].duplicated().any():
            return place
    return None


def _counted_stamps(text: pd.Series) -> pd.DataFrame:
    """Unix times, in seconds down to nanoseconds, or a spreadsheet's days."""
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
    hours = pd.to_numeric(text, errors="coerce").astype(float)
    if ending or (hours.min() >= 1 and hours.max() >= 24):
        hours -= 1
    _refuse(text, ~hours.between(0, 24), "is not an hour of the day")
    return hours


def _clock_hours(text: pd.Series, parts: pd.DataFrame) -> pd.Series:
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


def _in_zone(stamps: pd.DataFrame, zone: ZoneInfo | None) -> pd.DatetimeIndex:
    times = pd.DatetimeIndex(stamps["clock"], name="time").as_unit("us")
    if zone is None:
        return times
    if stamps["offset"].notna().all():
        times = (times - pd.TimedeltaIndex(stamps["offset"])).tz_localize("UTC").tz_convert(zone)
    else:
        newest_first = times[0] > times[-1]
        summer = ~times.duplicated(keep="last" if newest_first else "first")
        local = times.tz_localize(zone, ambiguous=summer, nonexistent=pd.Timedelta(hours=1))
        midnight = pd.DatetimeIndex(stamps["midnight"] if "midnight" in stamps else [pd.NaT] * len(times))
        start = midnight.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
        times = pd.DatetimeIndex(local.where(midnight.isna(), start + (times - midnight)))
    return times.as_unit("us").rename("time")
