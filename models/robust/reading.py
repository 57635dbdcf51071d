"""A user's matrices, from a JSON or .npz file."""

import json
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from graphopt import ModelError

from .system import System

REQUIRED, OPTIONAL = ("A", "B", "G", "C"), ("D", "Q", "R", "alpha")


def read_system(path: str | Path) -> System:
    """The file's keys are `System`'s arguments. Nothing in it is unpickled."""
    path = Path(path)
    try:
        entries = _npz_entries(path) if path.suffix.lower() == ".npz" else _json_entries(path)
        names = f"The keys are {', '.join(REQUIRED)}, and optionally {', '.join(OPTIONAL)}"
        # A misspelt D would otherwise give a guarantee for another plant.
        if unknown := [key for key in entries if key not in REQUIRED + OPTIONAL]:
            raise ModelError(f"The key {unknown[0]!r} is unknown. {names}")
        if missing := [key for key in REQUIRED if key not in entries]:
            raise ModelError(f"It has no {' and no '.join(missing)}. {names}")
        return System(**entries)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}") from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def _json_entries(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    try:
        entries = json.loads(content, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelError(f"It is not JSON, nor named .npz: {error}") from None
    if not isinstance(entries, dict):
        raise ModelError('It must hold one object, such as {"A": [[0, 1], [2, 0]], "B": ...}')
    return entries


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ModelError(f"The key {key!r} is given twice")
        entries[key] = value
    return entries


def _npz_entries(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ModelError(f"It is not an archive of numeric arrays from numpy.savez: {error}") from None
