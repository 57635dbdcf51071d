"""Finds the row to blame for a failed solve."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ...solvers.nlp import excess
from ...solvers.reduced.lifting import is_too_large_for_newton
from ..reading.read import Source


def worst_row(sources: Sequence[Source], values: list[Floats], comm: Communicator) -> str:
    """A sentence on the row that is undefined or most violated; empty if there is none. Collective."""
    found = [
        fault for source, matrix in zip(sources, values, strict=True) for fault in _faults(source, matrix)
    ]
    return max(comm.gather(max(found, default=(0.0, ""))))[1]


def _faults(source: Source, values: Floats) -> Iterator[tuple[float, str]]:
    arrays, model = source.arrays, source.arrays.structure.model
    for lanes, inputs in arrays.in_chunks(values):

        def name(row: int, lane: int, first: int = lanes.start) -> str:
            return source.describe(source.rows[row], first + lane)

        rows = model.values(inputs)[:-1]
        if not np.isfinite(rows).all():
            row, lane = np.argwhere(~np.isfinite(rows))[0]
            yield (
                np.inf,
                f"The {name(row, lane)} evaluates to {'NaN' if np.isnan(rows[row, lane]) else 'infinity'}.",
            )
            return
        if not is_too_large_for_newton([(model, arrays.lanes)]):
            entry_rows, columns = model.jacobian_sparsity
            free = (arrays.lower[:, lanes] < arrays.upper[:, lanes])[columns]
            for entry, lane in np.argwhere(~np.isfinite(model.jacobian(inputs)) & free)[:1]:
                yield (
                    np.finfo(float).max,
                    f"The {name(entry_rows[entry], lane)} has a derivative that is NaN or infinite.",
                )
        errors = np.abs(excess(rows, arrays.row_lower[:, lanes], arrays.row_upper[:, lanes]))
        if errors.max(initial=0.0) > 0:
            row, lane = np.unravel_index(errors.argmax(), errors.shape)
            yield (
                errors.max(),
                f"The largest violation is {errors.max():.3g}, in the {name(int(row), int(lane))}.",
            )
