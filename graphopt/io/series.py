"""Reading time-stamped tables as people and spreadsheets save them."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from os import PathLike

import numpy as np
import pandas as pd

from ..errors import ModelError
from .stamps import CLOCK, STAMP, in_zone, stamps_of, time_zone
from .tables import (
    SPACES,
    TableLimits,
    is_number,
    key_of,
    lines_of,
    numbers,
    rows_of,
    without_units,
)

LIMITS = TableLimits(size=32 * 2**20, lines=2_000_000, line_length=20_000, columns=1_000, cells=8_000_000)
#: The header and the first row of data must lie within this many rows.
SAMPLE_ROWS = 200
EMPTY = ("", "-", "--", "–", "—", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "missing")


def read_series(
    path: str | PathLike[str],
    columns: Mapping[str, Sequence[str]],
    *,
    zone: str | None = None,
    optional: Collection[str] = (),
) -> pd.DataFrame:
    """Read a table of time-stamped numbers, such as a CSV file, into a frame by sorted and unique time.

    The frame has a float column for each name in `columns` that the file has.
    `columns` gives each name's other spellings in a header, best first. Case, spacing, punctuation and units
    in brackets are ignored. With no header, the columns are taken in order after the time. Only the names
    in `optional` may be absent. An empty cell is NaN, and rows with the same time are averaged.

    With a `zone`, the index is in that zone. Stamps with no offset are read on its clock, and a stamp that
    comes twice as the clocks go back is two times. With none, the index has the clock times as written, or
    UTC for Unix times. Hours numbered 1 to 24 are hours ending, and are indexed by their start.
    """
    clock = None if zone is None else time_zone(zone)
    spellings = {name: [_key(word) for word in (*others, name)] for name, others in columns.items()}
    with lines_of(path, LIMITS) as lines:
        header, cells, separator = _table(lines, spellings)
        places = _named_places(header, spellings, optional) if header else {}
        stamps, last = stamps_of(cells.drop(columns=list(places.values())), header)
        if not header:
            places = _ordered_places(range(last + 1, cells.shape[1]), columns, optional)
        texts = [cells[place].tolist() for place in places.values()]
        values = numbers(texts, list(places), cells.index.tolist(), separator, EMPTY)
        return pd.DataFrame(values, in_zone(stamps, clock), list(places)).groupby(level=0).mean()


def _key(heading: str) -> str:
    return key_of(without_units(heading)).replace("%", "")


def _is_data(row: Sequence[str]) -> bool:
    """Whether a row can hold a time and a value."""
    kinds = [bool(STAMP.match(cell)) or (is_number(cell) and len(cell) > 3) for cell in row]
    return any(kinds) and sum(kind or is_number(cell) for kind, cell in zip(kinds, row, strict=True)) > 1


def _table(lines: list[str], spellings: Mapping[str, Sequence[str]]) -> tuple[list[str], pd.DataFrame, str]:
    """The header, which is empty if there is none, the cells below it by line number, and their separator."""
    samples = {
        mark: list(islice(rows_of(lines[: 5 * SAMPLE_ROWS], mark, LIMITS), SAMPLE_ROWS)) for mark in "\t;|, "
    }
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
        for line, row in islice(rows_of(lines, separator, LIMITS), first, None)
        if row != sample[at if header else 0] or not header
        if not row[0].startswith("#")
    }
    _drop_footer(rows)
    if not rows:
        raise ModelError("found no row with a time and a number")
    width = len(header) or width
    LIMITS.check_cells(len(rows) * width)
    for line, row in rows.items():
        if any(row[width:]) or (separator == SPACES and len(row) < width):
            raise ModelError(
                f"line {line} has {len(row)} cells where {width} are expected. "
                "Keep empty cells, and quote those that hold the separator"
            )
    padded = [(row + [""] * width)[:width] for row in rows.values()]
    return header, pd.DataFrame(padded, index=list(rows), dtype=object), separator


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
