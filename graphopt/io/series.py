"""Reading time-stamped tables as people and spreadsheets save them."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from os import PathLike

import pandas as pd

from ..errors import ModelError
from .layout import Measure, Table, TableKind, read_table
from .stamps import HOUR_HEADER, TIME_HEADER, in_zone, stamps_of, time_zone
from .tables import TableLimits, key_of, without_units
from .units import KNOWN, Unit, unit_key, unit_of

#: Decades of hourly readings fit well within these.
LIMITS = TableLimits(size=32 * 2**20, lines=2_000_000, line_length=20_000, columns=1_000, cells=8_000_000)
#: A column with such a heading tells several series apart, whose readings must not be averaged.
_SERIES_HEADER = re.compile(
    r"(zone|area|region|site|station|sensor|meter|building|room|location|country|bus|node|series|scenario"
    r"|variable|type|kind|category|source)(id|name|code|no)?|name"
)


def read_series(
    path: str | PathLike[str],
    columns: Mapping[str, Sequence[str]],
    *,
    zone: str | None = None,
    optional: Collection[str] = (),
    units: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Read a table of time-stamped numbers, such as a CSV file.

    An empty cell or a code such as -999 is NaN, and rows with the same time are averaged. Hours numbered 1 to
    24 are hours ending, and are indexed by their start.

    Args:
        path: The file.
        columns: The name of each wanted column, with its other spellings in a header, best first. Case,
            spacing and punctuation are ignored. With no header, the columns are taken in order after the
            time.
        zone: An IANA time zone for the index. Stamps with no offset are read on its clock, and a stamp that
            comes twice as the clocks go back is two times. With no zone, the index has the clock times as
            written, or UTC for Unix times.
        optional: The names in `columns` that may be absent.
        units: The units that columns are wanted in, such as "°C" or "kW". A column that states another is
            converted or refused.

    Returns:
        A frame by sorted and unique time, with a float column for each wanted name that the file has. Its
        `attrs["units"]` has the unit of each column for which that is known.

    Raises:
        ModelError: If the file cannot be read, is too large, or can be understood in two ways. The message
            names the file, and the line or the column.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("meter.csv").write_text("Time;Demand (kW)\\n2024-03-13 12:00;1500,5")
        >>> read_series("meter.csv", {"load": ["demand"]}, units={"load": "MW"})["load"].round(6).tolist()
        [1.5005]
    """
    clock = None if zone is None else time_zone(zone)
    wanted = {name: _known_unit(symbol) for name, symbol in (units or {}).items()}
    headings = _Headings(columns)
    with read_table(path, TableKind(LIMITS, headings.measured, gaps=True)) as table:
        if not table.rows:
            raise ModelError("found no row with a time and a number")
        cells = pd.DataFrame(table.rows, index=table.lines, dtype=object)
        places = headings.places(table.header, optional) if table.header else {}
        stamps, last = stamps_of(cells.drop(columns=[place for place, _ in places.values()]), table.header)
        if not table.header:
            free = range(last + 1, cells.shape[1])
            places = {name: (place, "") for name, place in _ordered_places(free, columns, optional).items()}
        measures = [
            Measure(place, name, suffix, wanted.get(name)) for name, (place, suffix) in places.items()
        ]
        frame = pd.DataFrame(table.numbers(measures), in_zone(stamps, clock), list(places))
        unread = sorted(set(range(len(table.header))) - {last, *(measure.place for measure in measures)})
        _check_one_series(table, unread, frame.index)
        _check_unread(path, table, unread, {name: columns[name] for name in columns if name not in places})
        known = {measure.name: measure.wanted or table.stated_unit(measure) for measure in measures}
    frame = frame.groupby(level=0).mean()
    frame.attrs["units"] = {name: unit.symbol for name, unit in known.items() if unit}
    return frame


def _known_unit(symbol: str) -> Unit:
    if (unit := unit_of(symbol)) is None:
        raise ModelError(f"{symbol!r} is not a unit that can be converted to")
    return unit


class _Headings:
    """This matches a header's cells to the names of the wanted columns."""

    def __init__(self, columns: Mapping[str, Sequence[str]]) -> None:
        self._names = list(columns)
        #: By a heading's key: the name that it stands for, how well (0 is best), and the unit at its end.
        self._meanings: dict[str, tuple[str, int, str]] = {}
        # Headings without a unit come first, so that they win where a key could be read in two ways.
        for suffixes in [""], KNOWN:
            for name, others in columns.items():
                for rank, spelling in enumerate(map(unit_key, (*others, name))):
                    for suffix in suffixes:
                        # A spelling may be a unit alone, such as MW.
                        meaning = name, rank, suffix or (spelling if spelling in KNOWN else "")
                        for joint in ("", "in") if suffix else ("",):
                            self._meanings.setdefault(spelling + joint + suffix, meaning)

    def _meaning(self, heading: str) -> tuple[str, int, str] | None:
        return self._meanings.get(unit_key(without_units(heading)))

    def measured(self, header: list[str]) -> list[int]:
        return [place for place, heading in enumerate(header) if self._meaning(heading)]

    def places(self, header: list[str], optional: Collection[str]) -> dict[str, tuple[int, str]]:
        """Return the place of each name's column, and the unit at the end of its heading."""
        meanings = {place: found for place, heading in enumerate(header) if (found := self._meaning(heading))}
        places = {}
        for name in self._names:
            ranks = {place: rank for place, (own, rank, _) in meanings.items() if own == name}
            best = [place for place, rank in ranks.items() if rank == min(ranks.values())]
            if len(best) > 1:
                twins = " and ".join(repr(header[place]) for place in best)
                raise ModelError(f"{twins} could each be {name!r}. Rename or remove one")
            if best:
                places[name] = best[0], meanings[best[0]][2]
            elif name not in optional:
                raise ModelError(f"no column is headed {name!r}. The header has {', '.join(header)[:200]}")
        return places


def _check_one_series(table: Table, unread: Sequence[int], times: pd.Index) -> None:
    """Refuse rows with the same time that belong to different zones, meters or the like."""
    if not times.has_duplicates:
        return
    for place in unread:
        if not _SERIES_HEADER.fullmatch(key_of(heading := table.header[place])):
            continue
        if pd.Series(table.column(place), times).groupby(level=0).nunique().max() > 1:
            raise ModelError(
                f"rows with the same time differ in {heading!r}. Keep those of one, or add them up"
            )


def _check_unread(
    path: str | PathLike[str], table: Table, unread: Sequence[int], absent: Mapping[str, Sequence[str]]
) -> None:
    """Refuse or warn of unread columns of numbers, since one may be an `absent` one under another name."""

    def words(text: str) -> str:
        return " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "

    def is_time(key: str) -> bool:
        is_part_of_time = key in ("", "year", "month", "minute")
        return is_part_of_time or bool(TIME_HEADER.search(key) or HOUR_HEADER.match(key))

    if not absent:
        return
    headings = [table.header[place] for place in unread if table.has_numbers(place)]
    headings = [heading for heading in headings if not is_time(key_of(heading))]
    for heading in (heading for heading in headings if "setpoint" not in key_of(heading)):
        for name, others in absent.items():
            if any(words(heading).startswith(words(spelling)) for spelling in (name, *others)):
                raise ModelError(
                    f"{heading!r} may be {name!r}. Head it so, with its unit in brackets, or rename it"
                )
    if headings:
        warnings.warn(
            f"{path} has no column headed {', '.join(absent)}. "
            f"These are not read: {', '.join(headings)[:200]}",
            stacklevel=3,
        )


def _ordered_places(free: Sequence[int], names: Collection[str], optional: Collection[str]) -> dict[str, int]:
    """Give each name the next free column, for a table that has no header."""
    places = dict(zip(names, free, strict=False))
    if absent := [name for name in names if name not in places and name not in optional]:
        raise ModelError(f"there is no header, and no column is left for {', '.join(absent)}")
    return places
