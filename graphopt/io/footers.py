"""Tells a table's data from the totals and the notes among and below it."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from ..errors import ModelError
from .stamps import STAMP
from .tables import Row, is_number, numbers

#: These never name a row of data.
TOTAL = re.compile(
    r"\W*(?:\w+ )?(?:(?:sub-?)?tota+l[se]?|sums?|summe|gesamt\w*|insgesamt|somme|suma|somma|soma"
    r"|count|rows|records|std|stdev|variance|合计|合計|итого|всего)(?![^\W_])",
    re.IGNORECASE,
)
#: A whole cell that says no more than that.
PLAIN_TOTAL = re.compile(TOTAL.pattern + r"\W*", re.IGNORECASE)
#: These may also name a scenario.
_STATISTIC = re.compile(
    r"\W*(?:\w+ )?(?:(?P<mean>mean|average|avg|mittel\w*|durchschnitt|moyenne|media|promedio)"
    r"|(?P<median>median)|(?P<max>max|maximum|peak)|(?P<min>min|minimum))(?![^\W_])",
    re.IGNORECASE,
)
#: Whether a column holds times or numbers is judged on this many rows, which is far more than a footer has.
_SAMPLE_ROWS = 200
#: Of three rows at 50%, 100% and 150% of a load, the last is the sum of the others by chance.
_FEWEST_SUMMED = 3
#: A footer's figures may be rounded to their last digit, or be this share off from sums of rounded data.
_ROUNDING = 1e-3


def is_value(cell: str) -> bool:
    """Return whether a cell is a number or a time."""
    return is_number(cell) or bool(STAMP.match(cell))


def split_footers(rows: list[Row], measured: Collection[int], separator: str) -> tuple[list[Row], list[Row]]:
    """Return the rows of data, and the others. A row that could be either is an error.

    `measured` has the places of the columns that are read as numbers. The others label the rows.
    """
    if not measured:
        return rows, []
    width = max(len(cells) for _, cells in rows[:_SAMPLE_ROWS])
    labels = sorted(set(range(width)) - set(measured))
    # A key, such as a time or a bus, is a value in the first row and in most others.
    sample = [cells for _, cells in rows[:_SAMPLE_ROWS] if not _says(cells, labels, TOTAL, _STATISTIC)]
    sample = [cells for cells in sample if _has_number(cells, measured)] or [rows[0][1]]
    keys = [
        place for place in labels if _is_key([_cell(cells, place) for cells in sample], place < min(measured))
    ]

    def is_summary(cells: list[str]) -> bool:
        if not keys:
            # Only a label such as "Total" settles it. "Total outage" may name a scenario.
            return any(PLAIN_TOTAL.fullmatch(_cell(cells, place)) for place in labels or [0])
        return not all(is_value(_cell(cells, place)) for place in keys) and _says(
            cells, sorted({0, *keys, *labels[:2]}), TOTAL, _STATISTIC
        )

    data, others = list[Row](), list[Row]()
    for row in rows:
        (others if is_summary(row[1]) else data).append(row)
    end = len(data)
    # A spreadsheet's line of totals may have added up the keys too.
    says_total = bool(data) and _says(data[-1][1], labels, TOTAL)
    if says_total and "sum" in _statistics_met(data[:-1], data[-1], measured, separator):
        end -= 1
    while end and not any(is_value(_cell(data[end - 1][1], place)) for place in keys):
        if not _is_footer(data, end - 1, measured, labels, bool(keys), separator):
            break
        end -= 1
    return data[:end], others + data[end:]


def _is_key(column: list[str], is_leading: bool) -> bool:
    """Return whether a column names its rows by times or numbers.

    Numbers count only if the column is before the measured ones. After those they are more measurements,
    which a footer may sum up too.
    """
    fits = is_value if is_leading else STAMP.match
    return bool(fits(column[0])) and 2 * sum(bool(fits(cell)) for cell in column) >= len(column)


def _is_footer(
    rows: list[Row], at: int, measured: Collection[int], labels: list[int], keyed: bool, separator: str
) -> bool:
    """Return whether the last row that is left is a footer. It has no time or number among its labels.

    Raises:
        ModelError: If it could as well be data.
    """
    line, cells = rows[at]
    if not _has_number(cells, measured):
        # A row with a cell for each column is data that cannot be read, unless it is a sentence.
        is_short = sum(map(bool, cells)) < len(rows[0][1])
        return keyed or is_short or " " in cells[0] or (len(cells) == 1 and at > 1)
    above = [row for row in rows[:at] if not _says(row[1], labels, _STATISTIC)]
    statistics = _statistics_met(above, rows[at], measured, separator)
    is_unlabelled = bool(labels) and not any(_cell(cells, place) for place in labels)
    claimed = {found.lastgroup for place in labels if (found := _STATISTIC.match(_cell(cells, place)))}
    claimed |= {"sum"} if _says(cells, labels, TOTAL) else set()
    if statistics and (keyed or statistics & claimed):
        return True
    if statistics and is_unlabelled and all(any(_cell(row, place) for place in labels) for _, row in above):
        return True
    # One number can be the mean of a few others by chance.
    is_like_summary = "sum" in statistics or "mean" in claimed or ("mean" in statistics and len(measured) > 1)
    if keyed or (is_like_summary and len(above) >= _FEWEST_SUMMED):
        raise ModelError(
            f"line {line} ({' '.join(cells)[:40]}) may be data or a line of totals. "
            "Label it like the other rows, or remove it"
        )
    return False


def _statistics_met(above: list[Row], row: Row, measured: Collection[int], separator: str) -> set[str]:
    """Return the statistics of the rows above that a row's numbers all agree with."""
    places = [place for place in measured if is_number(_cell(row[1], place))]
    if len(above) < 2:
        return set()
    columns = [[_cell(cells, place) for _, cells in (*above, row)] for place in places]
    try:
        values = numbers(columns, [""] * len(places), range(len(above) + 1), separator, gaps=True)
    except ModelError:
        return set()
    body = np.ma.masked_invalid(values[:-1])
    found = {name: getattr(np.ma, name)(body, axis=0) for name in ("sum", "mean", "median", "max", "min")}
    last_digits = [10.0 ** -len(re.sub(r"^[^.,]*.?", "", column[-1])) for column in columns]
    slack = _ROUNDING * np.abs(values[-1]) + np.array(last_digits) / 2
    return {name for name, each in found.items() if (np.abs(each.filled(np.nan) - values[-1]) <= slack).all()}


def _cell(cells: Sequence[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _has_number(cells: Sequence[str], places: Collection[int]) -> bool:
    return any(is_number(_cell(cells, place)) for place in places)


def _says(cells: Sequence[str], places: Sequence[int], *words: re.Pattern[str]) -> bool:
    """Return whether a cell at one of these places begins with any of the words."""
    return any(pattern.match(_cell(cells, place)) for place in places for pattern in words)
