"""Tables of text as people and spreadsheets save them, and CSV that a spreadsheet opens safely."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..solvers.arrays import Bools, Floats
from .atomic import read_limited

#: The separator that stands for any run of white space.
SPACES = " "
#: Anything in brackets, which in a heading may be a unit.
UNITS = re.compile(r"\([^()]*+\)|\[[^\[\]]*+\]|\{[^{}]*+\}")
#: The form of a number, by its decimal mark. The other mark, a space or an apostrophe may group thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
#: What a cell with no value may hold, in lower case.
EMPTY = frozenset(
    (
        "",
        "-",
        "--",
        "---",
        "–",
        "—",
        "?",
        "na",
        "n/a",
        "n.a.",
        "#n/a",
        "#nv",
        "nan",
        "null",
        "none",
        "\\n",
        "missing",
    )
)
#: Loggers write these where they have no reading.
_MISSING_CODES = [-(10**digits - rest) for digits in range(3, 10) for rest in (1, 0.1, 0.01, 0.001)]
#: These too, but they are also ordinary numbers. They count as missing only far from a column's other values.
_POSSIBLE_CODES = [
    -99,
    -99.9,
    -99.99,
    -8888,
    -7777,
    -32767,
    -32768,
    32767,
    65535,
    1e20,
    *(-code for code in _MISSING_CODES),
]
#: Fewer values than this say too little about a column's range.
_FEWEST_TO_COMPARE = 10
#: Fill values, such as netCDF's 9.97e36 and the largest float of 32 bits, start here.
_FILL = 1e30
#: A spreadsheet may run a cell that begins like this.
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")

#: A line's number, and its cells.
Row = tuple[int, list[str]]


class TableLimits(NamedTuple):
    """The most that a file may have of each of these. `size` is in bytes."""

    size: int
    lines: int
    line_length: int
    columns: int
    cells: int

    def check_cells(self, count: int) -> None:
        if count > self.cells:
            raise ModelError(f"it has more than the limit of {self.cells:,} cells")


@contextmanager
def lines_of(path: str | PathLike[str], limits: TableLimits) -> Iterator[list[str]]:
    """Read a text file's lines within the limits. A `ModelError` in the block gets the file's name."""
    try:
        content = read_limited(path, limits.size)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    try:
        yield _lines(content.decode(json.detect_encoding(content), errors="replace"), limits)
    except (ModelError, csv.Error) as error:
        raise ModelError(f"{path}: {error}") from None


def _lines(text: str, limits: TableLimits) -> list[str]:
    if "\0" in text:
        raise ModelError("this is not a text file. Save it as CSV")
    text = unicodedata.normalize("NFC", text)
    for theirs, ours in ("\u00a0", " "), ("\u202f", " "), ("\u2212", "-"), ("\r\n", "\n"), ("\r", "\n"):
        text = text.replace(theirs, ours)
    if text.count("\n") > limits.lines:
        raise ModelError(f"it has more than the limit of {limits.lines:,} lines")
    if max(map(len, lines := text.split("\n"))) > limits.line_length:
        raise ModelError(f"a line has more than the limit of {limits.line_length:,} characters")
    return lines


def rows_of(lines: Iterable[str], separator: str, limits: TableLimits) -> Iterator[Row]:
    """Yield the rows that hold anything. Between spaces, a unit in brackets stays with its heading."""
    if separator == SPACES:
        lines = (re.sub(r" (?=[(\[{])", "", " ".join(UNITS.sub(_unspaced, line).split())) for line in lines)
    else:
        # A line break within a quoted cell becomes this space. Without it, the two halves would run together.
        lines = (f"{line} " for line in lines)
    reader, count = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for row in reader:
        if len(row) > limits.columns:
            raise ModelError(f"line {reader.line_num} has more than the limit of {limits.columns:,} columns")
        limits.check_cells(count := count + len(row))
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _unspaced(unit: re.Match[str]) -> str:
    return unit[0].replace(" ", "")


def without_units(heading: str) -> str:
    """Return a heading without what it has in brackets."""
    # Twice, for such as (W/(m K)).
    return UNITS.sub("", UNITS.sub("", heading))


def key_of(heading: str) -> str:
    """Return a heading in lower case, without spaces or punctuation."""
    return re.sub(r"[^\w%]|_", "", heading.casefold())


def is_number(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in _NUMBER.values())


def numbers(
    columns: Sequence[Sequence[str]],
    names: Sequence[str],
    lines: Sequence[int],
    separator: str,
    gaps: bool = False,
) -> Floats:
    """Read columns of cells as numbers.

    An unclear decimal mark, as in 1,234, or in 1.234 between semicolons, follows the other columns.

    Args:
        columns: The cells of each column.
        names: What messages call each column.
        lines: The number of each row's line in the file.
        separator: The file's separator.
        gaps: Whether empty cells and codes such as -999 are allowed. They become NaN.

    Returns:
        A matrix with a row for each line.

    Raises:
        ModelError: If a cell is not a number, or could be read as two.
    """

    def refuse(place: int, cell: str, cause: str) -> ModelError:
        line = lines[columns[place].index(cell)]
        said = f"{cell[:40]!r} {cause}" if cell else "the cell is empty"
        return ModelError(f"line {line}, {names[place]}: {said}")

    empty = EMPTY if gaps else ()
    filled = [[cell for cell in dict.fromkeys(cells) if cell.lower() not in empty] for cells in columns]
    marks = [[mark for mark, form in _NUMBER.items() if all(map(form.fullmatch, cells))] for cells in filled]
    certain = {fits[0] for fits in marks if len(fits) == 1}
    table = np.empty((len(lines), len(columns)))
    for place, (cells, fits) in enumerate(zip(filled, marks, strict=True)):
        if not fits:
            misfits = ([cell for cell in cells if not form.fullmatch(cell)] for form in _NUMBER.values())
            raise refuse(place, min(misfits, key=len)[0], "is not a number like the others")
        if len(fits) > 1 and len(certain) != 1:
            for cell in cells:
                if "," in cell or ("." in cell and separator == ";"):
                    mark = "comma" if "," in cell else "point"
                    raise refuse(place, cell, f"may have a decimal {mark} or a thousands separator")
        mark = next(iter(certain)) if len(fits) > 1 and len(certain) == 1 else fits[0]
        plain = "\n".join(cells).translate(str.maketrans(mark, ".", " '’" + ".,".replace(mark, "")))
        values = dict(zip(cells, map(float, plain.split()), strict=True))
        table[:, place] = [values.get(cell, np.nan) for cell in columns[place]]
    if np.isinf(table).any():
        line, place = np.argwhere(np.isinf(table))[0].tolist()
        raise refuse(place, columns[place][line], "is too large")
    for place, values_of_column in enumerate(table.T):
        codes = _are_codes(values_of_column)
        if codes.any() and not gaps:
            raise refuse(place, columns[place][int(codes.argmax())], "stands for a missing value")
        values_of_column[codes] = np.nan
    return table


def _are_codes(values: Floats) -> Bools:
    """Mark the numbers of a column that stand for a missing value."""
    if not (np.abs(values) >= 99).any():
        return np.zeros(len(values), bool)
    rounded = values.clip(-_FILL, _FILL).round(4)
    certain = np.isin(rounded, np.round(_MISSING_CODES, 4)) | (np.abs(values) >= _FILL)
    possible = np.isin(rounded, np.round(_POSSIBLE_CODES, 4))
    others = values[~(certain | possible | np.isnan(values))]
    if len(others) < _FEWEST_TO_COMPARE:
        return certain
    is_far = (values < 2 * others.min(initial=0)) | (values > 2 * others.max(initial=0))
    return certain | (possible & is_far)


def csv_bytes(table: pd.DataFrame, float_format: str | None = None) -> bytes:
    """Return a table and its index as CSV in UTF-8, for `save`.

    Text that a spreadsheet would run as a formula gets an apostrophe before it.

    Args:
        table: The table.
        float_format: A format for the numbers, such as "%.7g". By default they keep all their digits.

    Example:
        >>> csv_bytes(pd.DataFrame({"name": ["=A1"], "cost": [1.5]})).splitlines()
        [b'index,name,cost', b"0,'=A1,1.5"]
    """

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not is_number(cell) else cell

    table = table.reset_index().rename(columns=inert)
    for name, cells in table.select_dtypes(["object", "string", "category"]).items():
        if any(inert(cell) is not cell for cell in cells.unique()):
            table[name] = cells.astype(object).map(inert)
    return table.to_csv(index=False, float_format=float_format).encode()
