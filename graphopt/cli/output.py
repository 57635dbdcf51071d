"""What the commands share: consoles, progress lines and JSON."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from ..solvers.comm import Communicator

#: How each kind of verdict is printed.
STYLES = {"proved": "bold green", "violated": "bold red", "unknown": "bold yellow"}


def console(stderr: bool = False) -> Console:
    """Return a console that prints users' text as it is. It is silent on all ranks but the first."""
    quiet = Communicator.world().rank > 0
    return Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(first: str, seconds_apart: float = 5.0) -> Iterator[Callable[[str], None]]:
    """Give a function that shows a line of progress on standard error.

    A terminal shows the latest line, beginning with `first`. A log gets one every so many seconds.
    """
    log, printed = console(stderr=True), -math.inf
    with log.status(first) as status:

        def show(line: str) -> None:
            nonlocal printed
            if log.is_terminal:
                status.update(line)
            elif time.monotonic() - printed >= seconds_apart:
                printed = time.monotonic()
                log.print(line)

        yield show


def stdout_kept_for(as_json: bool) -> AbstractContextManager[Any]:
    """Send what a user's file prints to standard error, if standard output is for JSON."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def print_json(content: Mapping[str, Any]) -> None:
    """Print one object on one line, from the first rank alone."""
    if Communicator.world().rank == 0:
        print(json.dumps(_plain(content)))


def _plain(value: Any) -> Any:
    """Return the value as data that JSON can hold. It has no infinity or NaN, so those become null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return str(value) if isinstance(value, Path) else value
