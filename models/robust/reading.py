"""A user's matrices, from a JSON or .npz file."""

import io
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from graphopt import ModelError
from graphopt.io import read_json, read_limited

from .system import System

REQUIRED, OPTIONAL = ("A", "B", "G", "C"), ("D", "Q", "R", "alpha")
#: An archive may not expand beyond this size either.
LARGEST_FILE = 32 * 2**20
#: In a JSON file, where each becomes a Python object.
MOST_VALUES = 1_000_000


def read_system(path: str | Path) -> System:
    """The file's keys are `System`'s arguments. Nothing in it is unpickled."""
    path = Path(path)
    try:
        entries = _npz_entries(path) if path.suffix.lower() == ".npz" else _json_entries(path)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}") from None
    try:
        names = f"The keys are {', '.join(REQUIRED)}, and optionally {', '.join(OPTIONAL)}"
        # A misspelt D would otherwise give a guarantee for another plant.
        if unknown := [key for key in entries if key not in REQUIRED + OPTIONAL]:
            raise ModelError(f"The key {unknown[0]!r} is unknown. {names}")
        if missing := [key for key in REQUIRED if key not in entries]:
            raise ModelError(f"It has no {' and no '.join(missing)}. {names}")
        return System(**entries)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def _json_entries(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in pairs:
            if key in entries:
                repeated.append(key)
            entries[key] = value
        return entries

    repeated: list[str] = []
    entries = read_json(path, LARGEST_FILE, MOST_VALUES, object_pairs_hook=without_repeats)
    if repeated:
        raise ModelError(f"{path}: The key {repeated[0]!r} is given twice")
    if not isinstance(entries, dict):
        raise ModelError(f'{path}: It must hold one object, such as {{"A": [[0, 1], [2, 0]], "B": ...}}')
    return entries


def _npz_entries(path: Path) -> dict[str, Any]:
    content = io.BytesIO(read_limited(path, LARGEST_FILE))
    try:
        with zipfile.ZipFile(content) as archive:
            members = archive.infolist()
        # Only for these two methods does zipfile stop expanding at the size that a member claims.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("NumPy does not compress in this way")
        if sum(member.file_size for member in members) <= LARGEST_FILE:
            return dict(np.lib.npyio.NpzFile(content, allow_pickle=False))
    except Exception as error:  # A damaged header can raise nearly anything, a MemoryError too.
        raise ModelError(
            f"{path}: It is not an archive of numeric arrays from numpy.savez: {error}"
        ) from None
    raise ModelError(f"{path} expands to more than the limit of {LARGEST_FILE >> 20} MiB")
