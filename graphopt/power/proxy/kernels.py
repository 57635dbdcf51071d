"""The balances and the branches' apparent powers for a batch, and their slopes, as compiled loops.

A row of y begins with the angles and the magnitudes. Each kernel fills the first columns of `found`.
A few small predictions run as Python, so that they need not wait for a compiler.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from ...solvers.jit.kernels import Kernel, kernel
from ..flow.kernels import shared_with_python
from ..flow.newton import flow_into, slopes
from ..flow.state import ANGLE, COSINE, MAGNITUDE, SINE

#: This is added to an apparent power's square, so that it has a slope where a branch carries nothing.
LEAST_SQUARE = 1e-24
_ROWS = "f8[:, ::1]"


def _kernel(*types: str) -> Callable[[Callable[..., None]], Kernel[None]]:
    """Decorate a function of the members of `Branches`, and of further arguments with these types."""
    signature = f"void(u4[:, ::1], f8[:, :, ::1], i8, {', '.join(types)})"
    return kernel(signature, error_model="numpy", fastmath={"contract"}, nogil=True)


class Branches(NamedTuple):
    """The arrays are as in `GridArrays`."""

    ends: Ints
    admittances: Floats
    n_buses: int


@shared_with_python
def _read_voltages(y: Floats, voltages: Floats) -> None:
    n = len(voltages)
    for bus in range(n):
        voltages[bus, ANGLE], voltages[bus, MAGNITUDE] = y[bus], y[n + bus]
        voltages[bus, COSINE], voltages[bus, SINE] = math.cos(y[bus]), math.sin(y[bus])


@_kernel(_ROWS, "i8[::1]", _ROWS, _ROWS, _ROWS)
def balances(
    ends: Ints, admittances: Floats, n: int, shunts: Floats, sites: Ints, x: Floats, y: Floats, found: Floats
) -> None:
    """Find the shortfall of P at each bus, and then of Q. `sites` has the bus of each source."""
    voltages = np.empty((n, 4))
    for entry in range(len(y)):
        _read_voltages(y[entry], voltages)
        row = found[entry]
        for kind in range(2):
            for bus in range(n):
                drawn = shunts[bus, kind] * voltages[bus, MAGNITUDE] ** 2
                row[kind * n + bus] = x[entry, kind * n + bus] + drawn
            for source in range(len(sites)):
                row[kind * n + sites[source]] -= y[entry, 2 * n + kind * len(sites) + source]
        for branch in range(len(admittances)):
            for side in range(2):
                own = ends[side, branch]
                P, Q = flow_into(admittances, voltages, branch, side, own, ends[1 - side, branch])
                row[own] += P
                row[n + own] += Q


@_kernel(_ROWS, _ROWS, _ROWS)
def balance_slopes(ends: Ints, admittances: Floats, n: int, shunts: Floats, y: Floats, found: Floats) -> None:
    """Find a block for each bus by its own voltage, and then for each branch and end by the other end's.

    A block has the slopes of P by the angle and by the magnitude, and then those of Q.
    """
    voltages = np.empty((n, 4))
    for entry in range(len(y)):
        _read_voltages(y[entry], voltages)
        row = found[entry]
        for bus in range(n):
            for kind in range(2):
                row[4 * bus + 2 * kind] = 0.0
                row[4 * bus + 2 * kind + 1] = 2 * voltages[bus, MAGNITUDE] * shunts[bus, kind]
        for branch in range(len(admittances)):
            for side in range(2):
                own, other = ends[side, branch], ends[1 - side, branch]
                by_own, by_other = slopes(admittances, voltages, branch, side, own, other, 1.0)
                for place in range(4):
                    row[4 * own + place] += by_own[place]
                    row[4 * (n + 2 * branch + side) + place] = by_other[place]


@_kernel("f8[::1]", _ROWS, _ROWS)
def overloads(ends: Ints, admittances: Floats, n: int, ratings: Floats, y: Floats, found: Floats) -> None:
    """Find the apparent power less the rating at each from end, and then at each to end."""
    voltages = np.empty((n, 4))
    for entry in range(len(y)):
        _read_voltages(y[entry], voltages)
        for branch in range(len(ratings)):
            for side in range(2):
                own, other = ends[side, branch], ends[1 - side, branch]
                P, Q = flow_into(admittances, voltages, branch, side, own, other)
                apparent = math.sqrt(P * P + Q * Q + LEAST_SQUARE)
                found[entry, side * len(ratings) + branch] = apparent - ratings[branch]


@_kernel(_ROWS, _ROWS)
def overload_slopes(ends: Ints, admittances: Floats, n: int, y: Floats, found: Floats) -> None:
    """Find four for each overload: by the angle and the magnitude at its own end, and then at the other."""
    voltages = np.empty((n, 4))
    for entry in range(len(y)):
        _read_voltages(y[entry], voltages)
        for branch in range(len(admittances)):
            for side in range(2):
                own, other = ends[side, branch], ends[1 - side, branch]
                P, Q = flow_into(admittances, voltages, branch, side, own, other)
                share = 1 / math.sqrt(P * P + Q * Q + LEAST_SQUARE)
                by_own, by_other = slopes(admittances, voltages, branch, side, own, other, share)
                first = 4 * (side * len(admittances) + branch)
                for column in range(2):
                    found[entry, first + column] = P * by_own[column] + Q * by_own[2 + column]
                    found[entry, first + 2 + column] = P * by_other[column] + Q * by_other[2 + column]


ALL = balances, balance_slopes, overloads, overload_slopes
