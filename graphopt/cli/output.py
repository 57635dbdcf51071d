"""What the commands share: consoles, JSON, and files that never overwrite earlier results."""

import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from ..io.atomic import locked, staged
from ..solvers import interrupts
from ..solvers.comm import Communicator


def console(stderr: bool = False) -> Console:
    """It is silent on all ranks but the first."""
    quiet = Communicator.world().rank > 0
    return Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(first: str, seconds_apart: float = 5.0) -> Iterator[Callable[[str], None]]:
    """A terminal shows the latest line. A log gets one every so many seconds."""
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
    """What a user's file prints must not get into the JSON."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def print_json(content: Mapping[str, Any]) -> None:
    if Communicator.world().rank == 0:
        print(json.dumps(_plain(content)))


def _plain(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return str(value) if isinstance(value, Path) else value


def check_writable(folder: Path) -> None:
    """A folder that cannot be written should fail before the work, not after it. Collective."""
    with Communicator.world().together():
        if Communicator.world().rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()


def _set_aside(paths: Collection[Path]) -> list[Path]:
    """Rename those that exist with the first number that is free for all of them."""
    numbered = ([path.with_suffix(f".{number}{path.suffix}") for path in paths] for number in count(1))
    free = next(names for names in numbered if not any(name.exists() for name in names))
    return [path.rename(name) for path, name in zip(paths, free, strict=True) if path.is_file()]


def save(files: Mapping[Path, bytes], outdated: Collection[Path] = ()) -> None:
    """Write all the files or none. Earlier ones that differ, and any that are `outdated`, get a number."""
    if Communicator.world().rank > 0:
        return
    paths = [*files, *outdated]
    folders = sorted({path.parent.resolve() for path in paths})
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    with staged(files) as temporaries, interrupts.deferred() as interrupt, ExitStack() as locks:
        for folder in folders:
            locks.enter_context(locked(folder))
        differs = any(path.is_file() and path.read_bytes() != files.get(path) for path in paths)
        earlier = _set_aside(paths) if differs else []
        for path, temporary in temporaries.items():
            temporary.replace(path)
    for path in earlier:
        console(stderr=True).print(f"An earlier result is now {path}")
    if interrupt.pending:
        raise KeyboardInterrupt
