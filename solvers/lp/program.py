"""A linear program as arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from highspy import Highs, HighsCallbackEvent, HighsStatus, MatrixFormat, ObjSense
from scipy.sparse import csr_array

from .. import interrupts
from ..arrays import Bools, Floats
from ..interface import Result, Status

#: For all but the optimum of a program without integers.
NO_MULTIPLIERS: Floats = np.empty(0)


@dataclass(frozen=True, eq=False)
class LinearProgram:
    """min costᵀx + offset, with x and matrix · x within bounds.

    Its first `n_shared` columns and rows are the same on every rank, and the others are this rank's alone.
    """

    cost: Floats
    offset: float
    matrix: csr_array
    lower: Floats
    upper: Floats
    row_lower: Floats
    row_upper: Floats
    integer: Bools
    n_shared: tuple[int, int] = (0, 0)

    def unsolved(self, status: Status, detail: str = "") -> Result:
        return Result(status, np.clip(0.0, self.lower, self.upper), NO_MULTIPLIERS, detail=detail)

    def in_highs(self, options: dict[str, Any]) -> Any:
        highs: Any = Highs()
        matrix = self.matrix
        for name, value in ({"output_flag": False} | options).items():
            if highs.setOptionValue(name, value) == HighsStatus.kError:
                raise ValueError(f"HiGHS has no option {name} that takes {value!r}")
        status = highs.passModel(
            *matrix.shape[::-1],
            matrix.nnz,
            int(MatrixFormat.kRowwise),
            int(ObjSense.kMinimize),
            self.offset,
            self.cost,
            self.lower,
            self.upper,
            self.row_lower,
            self.row_upper,
            matrix.indptr.astype(np.int32),
            matrix.indices.astype(np.int32),
            matrix.data,
            self.integer.astype(np.int32),
        )
        if status == HighsStatus.kError:
            raise ValueError("HiGHS refused the model. It takes no coefficient of 1e15 or more.")
        return highs


def relay_interrupt(event: HighsCallbackEvent) -> None:
    """A callback that stops HiGHS after Ctrl-C."""
    if interrupts.is_pending():
        event.interrupt()
