"""Sparse products and triangular solves for many blocks at once."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Bools, Floats, Ints, aligned
from ..jit.kernels import kernel, kernel_part
from .lanes import add_product


class Sweep:
    """The steps `target[t] += values[v] * source[s]`, run in order on every lane.

    With separate source and target this is a sparse product; in place, a triangular solve.
    """

    def __init__(self, targets: Ints, values: Ints, sources: Ints) -> None:
        self.steps = np.ascontiguousarray(np.array([targets, values, sources]).T, np.uint32)

    @cached_property
    def transposed(self) -> Sweep:
        targets, values, sources = self.steps[::-1].T
        return Sweep(sources, values, targets)

    def only(self, used: Bools) -> Sweep:
        """The steps whose values are marked."""
        return Sweep(*self.steps[used[self.steps[:, 1]]].T)

    def add(self, values: Floats, source: Floats, target: Floats) -> None:
        """`source` and `target` are (rows, lanes), or (right-hand sides, rows, lanes)."""
        if source.ndim == 2:
            source, target = source[None], target[None]
        _run_steps(self.steps, values, source, target)

    def times(self, values: Floats, source: Floats, n_rows: int) -> Floats:
        target = aligned((*source.shape[:-2], n_rows, source.shape[-1]), np.zeros)
        self.add(values, source, target)
        return target


def kernel_address() -> int:
    """Of the kernel that runs the steps, for `call_kernel`."""
    return _run_steps.address


def symmetric_product(rows: Ints, columns: Ints, entries: Ints | None = None) -> Sweep:
    """Multiplies by a symmetric matrix of which one triangle is given."""
    apart, entries = rows != columns, np.arange(len(rows)) if entries is None else entries
    return Sweep(
        np.append(rows, columns[apart]), np.append(entries, entries[apart]), np.append(columns, rows[apart])
    )


@kernel_part(forceinline=True)
def _run_lanes(steps: NDArray[np.uint32], values: Floats, source: Floats, target: Floats, lanes: Any) -> None:
    for side in range(source.shape[0]):
        for step in range(steps.shape[0]):
            t, v, s = steps[step, 0], steps[step, 1], steps[step, 2]
            add_product(
                target, side * target.shape[1] + t, values, v, source, side * source.shape[1] + s, lanes
            )


@kernel("void(u4[:, ::1], f8[:, ::1], f8[:, :, ::1], f8[:, :, ::1])", is_callee=True, nogil=True)
def _run_steps(steps: NDArray[np.uint32], values: Floats, source: Floats, target: Floats) -> None:
    # Given as a constant, one lane compiles to no loop.
    lanes = values.shape[1]
    if lanes == 1:
        _run_lanes(steps, values, source, target, np.int64(1))
    else:
        _run_lanes(steps, values, source, target, lanes)
