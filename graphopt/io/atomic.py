"""Writing files so that a crash leaves either the old one or the new one, and reading them within a limit."""

import errno
import json
import os
import stat
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import ModelError

#: A lock is held for a few renames, so one that lasts this long was left by a run that was killed.
_STALE_LOCK_SECONDS = 5.0


def read_limited(path: str | os.PathLike[str], most_bytes: int) -> bytes:
    """Read a whole file, unless it is too large.

    Args:
        path: The file.
        most_bytes: The limit on its size.

    Returns:
        Its content.

    Raises:
        ModelError: If it is larger.
        OSError: If it cannot be read.
    """
    # It also counts what it reads, because a pipe or a device has no size.
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size <= most_bytes:
            content = bytearray()
            while len(content) <= most_bytes and (piece := file.read(2**20)):
                content += piece
            if len(content) <= most_bytes:
                return bytes(content)
    raise ModelError(f"{path} is larger than the limit of {most_bytes / 2**20:g} MiB")


def read_json(path: str | os.PathLike[str], most_bytes: int, most_values: int, **options: Any) -> Any:
    """Parse a JSON file, unless it is too large.

    Args:
        path: The file.
        most_bytes: The limit on its size.
        most_values: The limit on its values, each of which can take thirty times its size once parsed.
        options: These go to `json.loads`.

    Raises:
        ModelError: If it is not valid JSON, or is beyond a limit.
        OSError: If it cannot be read.
    """
    return parse_json(read_limited(path, most_bytes), path, most_values, **options)


def parse_json(content: bytes, path: str | os.PathLike[str], most_values: int, **options: Any) -> Any:
    """Parse what was read from `path`, which messages name. The rest is as for `read_json`."""
    if sum(map(content.count, b",[{")) > most_values:
        raise ModelError(f"{path} has more than the limit of {most_values:,} values")
    try:
        return json.loads(content, **options)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON, and may be cut short: {error}") from None


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file, so that no reader ever sees it half written."""
    write_all({path: content})


def write_all(files: Mapping[Path, bytes]) -> None:
    """Replace some files atomically. If one of them does not fit on the disk, none is replaced."""
    with staged(files) as temporaries:
        for path, temporary in temporaries.items():
            temporary.replace(path)


@contextmanager
def staged(files: Mapping[Path, bytes]) -> Iterator[dict[Path, Path]]:
    """Write each file under a hidden name beside its path, and give those names by path.

    The block renames the ones that it wants. Any that are left are removed afterwards.
    """
    temporaries = {path: path.parent / f".{path.name[:40]}.{uuid.uuid4().hex}" for path in files}
    try:
        for path, temporary in temporaries.items():
            # One look, since another run may rename the file between two.
            with suppress(FileNotFoundError):
                if not stat.S_ISREG(path.stat().st_mode):
                    raise OSError(errno.EEXIST, "This is a folder or a device, not a file", str(path))
            try:
                with temporary.open("xb") as file:
                    file.write(files[path])
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
        yield temporaries
    finally:
        for temporary in filter(os.path.exists, temporaries.values()):
            temporary.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder for a moment. Unlike `flock`, a lock file works over a network too."""
    lock, stale_at = folder / ".graphopt.lock", time.monotonic() + _STALE_LOCK_SECONDS
    while time.monotonic() < stale_at:
        try:
            lock.touch(exist_ok=False)
            break
        except FileExistsError:
            time.sleep(0.01)
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)
