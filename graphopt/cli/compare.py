"""`graphopt compare`."""

from collections.abc import Sequence
from typing import Any

from rich.table import Table

from ..control import Comparison, Published, compare
from .output import console, print_json, stdout_kept_for
from .problems import load_problem

#: The heading and the format of each figure of a `Comparison`, in its order.
_COLUMNS = {
    "Layers": "d",
    "Training\ncost": ".5g",
    "Training\nviol.": ".3g",
    "Test\ncost": ".5g",
    "Test\nviol.": ".3g",
    "Offline\ns": ".1f",
    "Online\ns": ".2g",
}


def run(reference: str, as_json: bool, **options: Any) -> bool:
    """Print the comparison, and return True unless the trained controller is violated."""
    with stdout_kept_for(as_json):
        name, problem = load_problem(reference)
        rows = compare(problem, progress=console(stderr=True).print, **options)
    if as_json:
        print_json({"problem": name, "methods": rows, "published": problem.published})
    else:
        console().print(_table(rows, problem.published))
        console().print(f"Verdict on optimize and train: {rows[-1].verdict}")
    return rows[-1].verdict != "violated"


def _table(rows: Sequence[Comparison], published: Published | None) -> Table:
    table = Table("", box=None, pad_edge=False, padding=(0, 0, 0, 1))
    table.columns[0].no_wrap = True
    for heading in _COLUMNS:
        table.add_column(heading, justify="right")
    # The last member of a row is its verdict, which is printed below the table.
    lines: list[tuple[Any, ...]] = [row[:-1] for row in rows]
    if published:
        lines.append((published.source, None, *published[1:], None, None))
    for label, *figures in lines:
        pairs = zip(figures, _COLUMNS.values(), strict=True)
        table.add_row(label, *("" if value is None else format(value, form) for value, form in pairs))
    return table
