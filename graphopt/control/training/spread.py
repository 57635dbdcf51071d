"""Chooses a few rows that stand for many."""

import numpy as np

from ...solvers.arrays import Floats


def spread_out(rows: Floats, count: int) -> Floats:
    """Return at most so many of the rows, each as far as can be from those before it, in their own order."""
    if len(rows) <= count:
        return rows
    widths = np.ptp(rows, axis=0)
    unit = (rows - rows.mean(axis=0)) / np.where(widths > 0, widths, 1.0)
    chosen, distances = [], np.square(unit).sum(axis=1)
    for _ in range(count):
        chosen.append(int(distances.argmax()))
        to_last = np.square(unit - unit[chosen[-1]]).sum(axis=1)
        distances = np.minimum(distances, to_last) if len(chosen) > 1 else to_last
    return np.asarray(rows[np.unique(chosen)])
