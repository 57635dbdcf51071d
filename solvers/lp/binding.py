"""Hands a linear program to HiGHS."""

import os
from typing import Any

import numpy as np
from highspy import Highs, HighsCallbackEvent, HighsStatus, MatrixFormat, ObjSense

from .. import interrupts
from .program import LinearProgram

#: By default HiGHS drops coefficients up to 1e-9, and refuses large numbers. These are its widest limits.
KEEP_COEFFICIENTS = {
    "small_matrix_value": 1e-12,
    "large_matrix_value": np.inf,
    "infinite_bound": np.inf,
    "infinite_cost": np.inf,
}


def in_highs(program: LinearProgram, options: dict[str, Any]) -> Any:
    """Return a new, silent `Highs` that holds the program and has these options.

    Raises:
        ValueError: If HiGHS refuses an option or a number.
    """
    highs: Any = Highs()
    matrix = program.matrix
    for name, value in ({"output_flag": False} | KEEP_COEFFICIENTS | options).items():
        if highs.setOptionValue(name, value) == HighsStatus.kError:
            raise ValueError(f"HiGHS has no option {name} that takes {value!r}")
    status = highs.passModel(
        *matrix.shape[::-1],
        matrix.nnz,
        int(MatrixFormat.kRowwise),
        int(ObjSense.kMinimize),
        program.offset,
        program.cost,
        program.lower,
        program.upper,
        program.row_lower,
        program.row_upper,
        matrix.indptr.astype(np.int32),
        matrix.indices.astype(np.int32),
        matrix.data,
        program.integer.astype(np.int32),
    )
    if status == HighsStatus.kError:
        raise ValueError("HiGHS refused the model, since a coefficient or a bound is out of its range")
    return highs


def relay_interrupt(event: HighsCallbackEvent) -> None:
    """Stop HiGHS if Ctrl-C has been pressed. HiGHS calls this back."""
    if interrupts.is_pending():
        event.interrupt()


def stop_workers() -> None:
    """End the threads that HiGHS keeps for the calling thread. Its next run starts new ones."""
    Highs.resetGlobalScheduler(True)


# A forked child has none of its parent's threads, and HiGHS would wait for them for ever.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=stop_workers)
