"""The variables of a MATLAB file, whichever kind of file they came from."""

from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats


class Workspace:
    """Every number is a matrix, and a field of a struct goes by a name such as "mpc.bus"."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        #: The variables that could not be read, each with the error to raise if it matters.
        self.failures: dict[str, ModelError] = {}
        #: The names of what the file gives to its caller.
        self.outputs: list[str] = []

    def place_of(self, name: str, row: int) -> str:
        """Say where a user finds a row of a matrix, counted from 0."""
        return f"row {row + 1} of {name}"

    def refuse(self, name: str, rows: Any, cause: str) -> None:
        """Raise an error for the first of the marked rows of a matrix, if there is one."""
        if len(marked := np.flatnonzero(rows)):
            raise ModelError(f"{self.place_of(name, int(marked[0]))}: {cause}")

    def matrix(self, name: str, width: int) -> Floats | None:
        """Return a matrix with at least so many columns, or None if the file does not set it."""
        for spoilt in {name, name.partition(".")[0]} & self.failures.keys():
            raise self.failures[spoilt]
        if (found := self.values.get(name)) is None:
            return None
        if isinstance(found, np.ndarray) and not found.size:
            return np.empty((0, width))
        if not isinstance(found, np.ndarray) or found.shape[1] < width:
            self.refuse(
                name, True, f"{name.rpartition('.')[2]} must be a matrix with {width} columns or more"
            )
        return np.asarray(found)

    def required(self, name: str, width: int, kind: str) -> Floats:
        """Return a matrix without which the file is not of this kind, such as "a MATPOWER case"."""
        if (found := self.matrix(name, width)) is not None:
            return found
        if self.failures:
            raise next(iter(self.failures.values()))
        raise ModelError(f"does not set {name}, so it is not {kind}")
