"""The one reader of tables. It finds the separator, the header, the units, the data and the notes."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from ..solvers.arrays import Floats
from .footers import is_value, split_footers
from .stamps import CLOCK, STAMP
from .tables import EMPTY, SPACES, Row, TableLimits, is_number, key_of, lines_of, numbers, rows_of
from .units import KNOWN, MULTIPLIER, Unit, bracketed, mentioned, unit_of

#: In the order of preference. A wrong one can split a few rows by chance, and a space can split them all.
_SEPARATORS = "\t;|," + SPACES
#: The header and the first row of data must lie within this many rows.
_SAMPLE_ROWS = 200
#: This many cells of a row show whether it is data.
_SAMPLE_CELLS = 50
#: Neither #12 nor a spreadsheet's error, such as #REF!, starts a comment.
_COMMENT = re.compile(r"#(?!\d+$|[A-Z/0]+[!?]$)")

#: A row with no such character is only a ruled line.
_NOT_A_RULE = re.compile(r"[^-=_*+:\s]")


class TableKind(NamedTuple):
    """What a caller expects of its tables."""

    #: How large a file may be.
    limits: TableLimits
    #: Gives the places of the columns that would be read as numbers, if a row were the header.
    measured: Callable[[list[str]], list[int]]
    #: Whether a number may be missing.
    gaps: bool
    #: Whether its numbers only name things. It then has no row of units, and no totals.
    is_list: bool = False


class Measure(NamedTuple):
    """A column to read."""

    place: int
    #: What messages call it.
    name: str
    #: The unit that its heading has outside brackets, as in load_kW, or else "".
    suffix: str
    #: The unit to convert it to, which is also its unit if it states none. None leaves it as it is.
    wanted: Unit | None


@dataclass(frozen=True)
class Table:
    """The cells of a table's data, with a row for each of `lines`."""

    #: It is empty if there is none. A row of units below it is added to the headings, in brackets.
    header: list[str]
    lines: list[int]
    rows: list[list[str]]
    separator: str
    #: The text above and below the data.
    title: str
    footer: str
    gaps: bool

    def column(self, place: int) -> list[str]:
        return [cells[place] for cells in self.rows]

    def has_numbers(self, place: int) -> bool:
        return any(map(is_number, set(self.column(place))))

    def stated_unit(self, measure: Measure) -> Unit | None:
        """Return the unit in a column's heading. One that is unknown is an error, if a unit is wanted."""
        texts = [measure.suffix] if measure.suffix else []
        texts += bracketed(self.header[measure.place]) if self.header else []
        units = set(map(unit_of, texts))
        if len(units - {None}) > 1:
            raise ModelError(f"{self.header[measure.place]!r} states two units")
        if None in units and measure.wanted:
            raise self._wrong_unit(measure.place, measure.wanted)
        return next((unit for unit in units if unit), None)

    def numbers(self, measures: Sequence[Measure], per_unit: float | None = None) -> Floats:
        """Return the columns in their wanted units, by (row, column). `per_unit` is 1 p.u. in those."""
        stated = list(map(self.stated_unit, measures))
        self._check_unstated(measures, stated)
        columns = [self.column(measure.place) for measure in measures]
        values = numbers(columns, [each.name for each in measures], self.lines, self.separator, self.gaps)
        for number, ((place, _, _, wanted), unit) in enumerate(zip(measures, stated, strict=True)):
            if unit is None or wanted is None:
                continue
            if unit.quantity == wanted.quantity:
                values[:, number] = unit.convert(values[:, number], wanted)
            elif unit.quantity == "per unit" and per_unit is not None:
                values[:, number] *= per_unit
            else:
                raise self._wrong_unit(place, wanted)
        return values

    def _wrong_unit(self, place: int, wanted: Unit) -> ModelError:
        others = {unit.symbol for unit in KNOWN.values() if unit.quantity == wanted.quantity}
        others.discard(wanted.symbol)
        return ModelError(
            f"{self.header[place]!r} must be in {' or '.join([wanted.symbol, *sorted(others)])}"
        )

    def _check_unstated(self, measures: Sequence[Measure], stated: Sequence[Unit | None]) -> None:
        """Refuse a column with no unit, if the rest of the file casts doubt on the usual one."""
        bare = {each.wanted: each for each, unit in zip(measures, stated, strict=True) if not unit}
        unit_columns = [
            place for place, name in enumerate(self.header) if key_of(name) in ("unit", "units", "uom")
        ]
        hints: dict[str, Collection[Unit | None]] = {
            "the title": set(mentioned(self.title)),
            "a note": set(mentioned(self.footer)),
            "another heading": set(stated),
            "the column of units": {unit_of(cell) for at in unit_columns for cell in set(self.column(at))},
        }
        if any(bare) and (scale := MULTIPLIER.search(f"{self.title}\n{self.footer}")):
            raise ModelError(f"a note says {scale[0].strip()!r}. Give each column's unit in its heading")
        for wanted, measure in bare.items():
            for source, units in hints.items():
                for unit in units:
                    if wanted and unit and _casts_doubt(unit, wanted):
                        raise ModelError(
                            f"{source} speaks of {unit.symbol}, and {measure.name!r} has no unit. "
                            f"Give it one in its heading, as in '{measure.name} ({wanted.symbol})'"
                        )


def _casts_doubt(unit: Unit, wanted: Unit) -> bool:
    """Return whether a unit that the file speaks of suggests that a bare column is not in the wanted one."""
    # Real and reactive powers are nearly always given on one scale.
    powers = {"power", "reactive power"}
    if wanted.quantity in powers and unit.quantity in {*powers, "per unit"}:
        return unit.factor != wanted.factor
    return unit.quantity == wanted.quantity and unit != wanted


@contextmanager
def read_table(path: str | PathLike[str], kind: TableKind) -> Iterator[Table]:
    """Read a table as people and spreadsheets save it. An error in the block gets the file's name."""
    with lines_of(path, kind.limits) as lines:
        yield _table(lines, kind)


def _table(lines: list[str], kind: TableKind) -> Table:
    """Divide a file's lines into the title, the header, the data and the notes below it."""
    separator, sample = _separated(lines, kind)
    header, first_line = _header(sample, kind)
    title = lines[: first_line - 1 - bool(header)]
    rows, footer = list[Row](), list[str]()
    for line, cells in rows_of(lines, separator, kind.limits):
        if line < first_line or cells == header:
            continue
        if _COMMENT.match(cells[0]) and cells[0].lower() not in EMPTY:
            footer.append(" ".join(cells))
        elif any(map(_NOT_A_RULE.search, cells)):
            rows.append((line, cells))
    while kind.is_list and rows and _is_sentence(rows[-1][1]):
        footer.append(rows.pop()[1][0])
    if header and not kind.is_list:
        if separator == SPACES:
            header = _spaced(header, rows)
        header, rows = _with_units(header, rows, separator, footer)
    if rows and not kind.is_list:
        measured = kind.measured(header) if header else range(1, len(rows[0][1]))
        rows, others = split_footers(rows, measured, separator)
        footer += [" ".join(cells) for _, cells in others]
    data = _rectangle(header, rows, separator, kind)
    return Table(
        header, [line for line, _ in rows], data, separator, "\n".join(title), "\n".join(footer), kind.gaps
    )


def _is_sentence(cells: list[str]) -> bool:
    """Return whether a row has nothing but some words in its first cell."""
    return not any(cells[1:]) and len(re.findall(r"[^\W\d]{2,}", cells[0])) > 1


def _values_in(cells: Sequence[str]) -> int:
    return sum(map(is_value, cells[:_SAMPLE_CELLS]))


def _separated(lines: list[str], kind: TableKind) -> tuple[str, list[Row]]:
    """Return the separator that lays bare most of the values and the headings, and the first rows by it."""
    samples = {
        mark: list(islice(rows_of(lines[: 5 * _SAMPLE_ROWS], mark, kind.limits), _SAMPLE_ROWS))
        for mark in _SEPARATORS
    }
    counts = {mark: sum(_values_in(cells) for _, cells in rows) for mark, rows in samples.items()}
    likely = [mark for mark in _SEPARATORS if 2 * counts[mark] > max(counts.values())] or list(_SEPARATORS)

    separator = max(
        likely, key=lambda mark: max((_score(cells, kind) for _, cells in samples[mark]), default=())
    )
    return separator, samples[separator]


def _score(cells: list[str], kind: TableKind) -> tuple[bool, int, bool]:
    """Return how like a header a row is: by having no values, many wanted headings, and other cells."""
    count = len(kind.measured(cells))
    return count > 0 and not _values_in(cells), count, len(cells) > 1


def _header(sample: list[Row], kind: TableKind) -> tuple[list[str], int]:
    """Return the header, which is empty if there is none, and the line from which data may follow."""
    scores = [(*_score(cells, kind), sum(map(bool, cells))) for _, cells in sample]
    if scores and max(scores)[1]:
        line, header = sample[scores.index(max(scores))]
        return header, line + 1
    full = [at for at, (_, cells) in enumerate(sample) if _values_in(cells) > 1]
    if not full:
        return [], sample[-1][0] + 1 if sample else 1
    width = int(np.median([len(sample[at][1]) for at in full]))
    first = next((at for at in full if len(sample[at][1]) >= width), full[0])
    # Rows just above the first full one are data too, if they start with a time.
    while first and STAMP.match(sample[first - 1][1][0]) and len(sample[first - 1][1]) > 1:
        first -= 1
    if first and sum(map(bool, sample[first - 1][1])) >= width:
        return sample[first - 1][1], sample[first - 1][0] + 1
    return [], sample[first][0]


def _spaced(header: list[str], rows: list[Row]) -> list[str]:
    """Mend a header that spaces separate. A comment sign is no heading, and a time of day needs one."""
    if header[0] == "#":
        header = header[1:]
    cells = next((cells for _, cells in rows if _values_in(cells)), [])
    if header and len(cells) == len(header) + 1 and re.fullmatch(CLOCK, cells[1], re.IGNORECASE):
        return [header[0], "time", *header[1:]]
    return header


def _with_units(
    header: list[str], rows: list[Row], separator: str, notes: list[str]
) -> tuple[list[str], list[Row]]:
    """Move the rows of text just below the header into its headings, or else into `notes`."""
    first = next((at for at, (_, cells) in enumerate(rows) if _is_data(cells)), 0)
    texts = [cells for _, cells in rows[:first]]
    for cells in texts:
        if (separator == SPACES and len(cells) != len(header)) or (len(header) > 1 and not any(cells[1:])):
            notes.append(" ".join(cells))
        else:
            units = (re.sub(r"[()\[\]{}]", "", cell) for cell in cells + [""] * len(header))
            header = [
                f"{name} ({unit})" if name and unit else name
                for name, unit in zip(header, units, strict=False)
            ]
    # A header that comes again, as on a new page, brings its units with it.
    return header, [row for row in rows[first:] if row[1] not in texts]


def _is_data(cells: list[str]) -> bool:
    """Return whether a row has a value, or marks its values as missing."""
    return _values_in(cells) > 0 or any(cell.lower() in EMPTY and len(cell) > 1 for cell in cells)


def _rectangle(header: list[str], rows: list[Row], separator: str, kind: TableKind) -> list[list[str]]:
    """Return the rows' cells, all of one width."""
    width = len(header) or int(np.median([len(cells) for _, cells in rows] or [0]))
    kind.limits.check_cells(len(rows) * width)
    named = max((place + 1 for place, heading in enumerate(header) if heading), default=width)
    for line, cells in rows:
        is_short = len(cells) < named and (separator == SPACES or not kind.gaps)
        # A decimal comma that is not quoted pushes a number past the last heading.
        is_long = any(cells[width:]) or (separator == "," and any(map(is_number, cells[named:])))
        if is_short or is_long:
            raise ModelError(
                f"line {line} has {len(cells)} cells where {named} are expected. "
                "Keep empty cells, and quote those that hold the separator"
            )
    return [cells if len(cells) == width else (cells + [""] * width)[:width] for _, cells in rows]
