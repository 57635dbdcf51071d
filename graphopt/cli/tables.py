"""The results of the commands that give tables."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..io.results import save
from ..io.tables import csv_bytes
from ..solvers import rank
from .output import console, print_json

#: The most rows that a summary shows of a table.
MOST_ROWS = 12


def titled(title: str, table: pd.DataFrame) -> list[str]:
    """Return the lines that show a table in a summary, or none if it is empty."""
    return ["", title, table.reset_index().round(3).to_string(index=False)] if len(table) else []


def deliver(
    tables: Mapping[str, pd.DataFrame],
    out: Path | None,
    as_json: bool,
    figures: Mapping[str, Any],
    summary: Callable[[], str],
) -> None:
    """Save the tables, and print them with the figures as JSON, or else the summary."""
    files = {out / f"{name}.csv": csv_bytes(table) for name, table in tables.items()} if out else {}
    if rank() == 0:
        save(files)
    if as_json:
        records = {name: table.reset_index().to_dict("records") for name, table in tables.items()}
        print_json({**figures, "files": list(files), **records})
    else:
        saved = ", ".join(map(str, files))
        console().print(summary())
        console().print(f"Saved {saved}" if files else "--out FOLDER saves the full tables as CSV.")
