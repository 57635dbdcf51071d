"""What the commands of the studies on the layers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import typer
from rich.progress import Progress

from graphopt import GraphoptError, ModelError
from graphopt.cli.output import check_writable, console, save

__all__ = ["check_writable", "console", "progress_bars", "reported", "save"]


@contextmanager
def reported() -> Iterator[None]:
    """An error becomes one line, with the exit status 2 for bad input and 1 for a failed solve."""
    try:
        if find_spec("torch") is None:
            raise ModelError(
                'This study needs PyTorch. In the graphopt folder, run: pip install ".[studies]"'
            )
        yield
    except (GraphoptError, OSError) as error:
        console(stderr=True).print(f"Error: {error}")
        raise typer.Exit(2 if isinstance(error, ModelError | OSError) else 1) from None


def progress_bars() -> Progress:
    notes = console(stderr=True)
    return Progress(console=notes, transient=True, disable=not notes.is_terminal)
