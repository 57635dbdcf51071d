"""Saving a run's results without ever overwriting earlier ones."""

import sys
import tempfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from ..solvers import interrupts
from ..solvers.comm import Communicator
from .atomic import locked, staged


def check_writable(folder: Path) -> None:
    """Make a folder if need be, and check that files can be written in it.

    Call it before long work whose results go there. Under MPI, every rank must call it.

    Raises:
        OSError: If no file can be written there.
    """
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
    """Write all the files or none of them, and keep any earlier results.

    If a file that is there already would change, the whole earlier set is renamed with one number, as from
    `scores.csv` to `scores.1.csv`, and standard error says so. Under MPI, call it on one rank.

    Args:
        files: The content for each path. Folders are made as needed.
        outdated: Further paths of the earlier set, for which this run has no content.

    Raises:
        OSError: If a file cannot be written. Earlier results are then as they were.

    Example:
        >>> save({Path("results/scores.csv"): b"cost,12"})
        >>> save({Path("results/scores.csv"): b"cost,11"})
        >>> Path("results/scores.1.csv").read_bytes()
        b'cost,12'
    """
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
        print(f"An earlier result is now {path}", file=sys.stderr)
    if interrupt.pending:
        raise KeyboardInterrupt
