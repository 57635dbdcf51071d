"""What the commands of the studies on the layers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import typer
from rich.console import Console
from rich.progress import Progress

from graphopt import GraphoptError, ModelError
from graphopt.solvers import rank


def console(stderr: bool = False) -> Console:
    """Return a console that prints text as it is, and on the first rank only."""
    return Console(
        stderr=stderr, quiet=rank() > 0, markup=False, highlight=False, emoji=False, soft_wrap=True
    )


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
