"""`graphopt compare`."""

from typing import Any

from rich.table import Table

from ..control import compare
from .output import console, print_json, stdout_kept_for
from .problems import load_problem

_COLUMNS = (
    "Layers",
    "Training\ncost",
    "Training\nviol.",
    "Test\ncost",
    "Test\nviol.",
    "Offline\ns",
    "Online\ns",
)
_FORMATS = "d", ".5g", ".3g", ".5g", ".3g", ".1f", ".2g"


def run(reference: str, as_json: bool, **options: Any) -> bool:
    """Print the comparison, and return True unless the trained controller is violated."""
    with stdout_kept_for(as_json):
        name, problem = load_problem(reference)
        rows = compare(problem, progress=console(stderr=True).print, **options)
    if as_json:
        print_json({"problem": name, "methods": rows, "published": problem.published})
    else:
        table = Table("", box=None, pad_edge=False, padding=(0, 0, 0, 1))
        table.columns[0].no_wrap = True
        for column in _COLUMNS:
            table.add_column(column, justify="right")
        lines: list[tuple[Any, ...]] = [row[:-1] for row in rows]
        if published := problem.published:
            lines.append((published.source, None, *published[1:], None, None))
        for label, *figures in lines:
            cells = (
                "" if value is None else format(value, form)
                for value, form in zip(figures, _FORMATS, strict=True)
            )
            table.add_row(label, *cells)
        console().print(table)
        console().print(f"Verdict on optimize and train: {rows[-1].verdict}")
    return rows[-1].verdict != "violated"
