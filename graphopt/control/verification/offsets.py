"""Turns the ends of a proof's tails into each state's distance from its set point."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats, Ints
from ..model.problem import ControlProblem
from ..model.steady_states import cheapest_steady_states
from .enclosure.rounding import PAD, UPWARD
from .settling import Cell, Settling


@dataclass(frozen=True, eq=False)
class SetPoint:
    """The states from which a verdict's offsets are proved. Within a cell it is linear in the constants."""

    #: The references, disturbances and parameters.
    names: tuple[str, ...]
    #: A row for each cell: its corners, and the states at its middle.
    lower: Floats
    upper: Floats
    middles: Floats
    #: (cells, constants, states)
    slopes: Floats

    def __call__(self, **constants: float) -> Floats:
        """Return it for these constants, in the plant's units. One that cannot vary may be left out."""
        ranges = zip(self.names, self.lower.min(axis=0), self.upper.max(axis=0), strict=True)
        values = {name: low for name, low, high in ranges if low == high} | constants
        if set(values) != set(self.names):
            raise ModelError(f"The set point takes the constants {self.names}, and got {tuple(constants)}")
        point = np.array([values[name] for name in self.names], float)
        holds = ((self.lower <= point) & (point <= self.upper)).all(axis=1)
        if not holds.any():
            raise ModelError(f"{constants} is outside the declared ranges, of which nothing is proved")
        cell = holds.argmax()
        return np.asarray(
            self.middles[cell] + (point - (self.lower + self.upper)[cell] / 2) @ self.slopes[cell]
        )


class Offsets(NamedTuple):
    #: For each state. Infinite for a running total, which does not settle.
    distances: Floats
    set_point: SetPoint
    #: What that is, in words.
    origin: str


def offsets_of(settling: Settling) -> Offsets:
    """The distances are proved from `set_point`, however well that was computed.

    The steady state's estimated bend within a cell is added, so that they should hold for the exact one too.
    """
    problem, cells = settling.loop.problem, settling.cells
    n, count = len(problem.states), len(settling.loop.constants)
    resting = settling.moving[settling.moving < n]
    # For each cell: its middle, then a step up each side, and then a step down each.
    directions = np.vstack([np.zeros(count), np.eye(count), -np.eye(count)])
    targets, origin = _set_points(settling, directions, resting)
    middles, above, below = targets[:, 0], targets[:, 1 : 1 + count], targets[:, 1 + count :]
    widths = np.array([cell.certificate.widths for cell in cells])[:, :, None]
    slopes = (above - below) / 2 / np.where(widths > 0, widths, np.inf)
    bends = count * np.abs((above + below) / 2 - middles[:, None]).sum(axis=1)

    # A run ends at rest + shift × (constants − middle) + y.
    rests = np.array([cell.tail.tangent.point[resting] for cell in cells])
    shifts = np.array([cell.tail.shift[: len(resting)].T for cell in cells])
    y = np.array([cell.ending[:2] for cell in cells])[:, :, : len(resting)]
    ends = np.abs((rests - middles[:, resting])[:, None] + y).max(axis=1)
    tilts = (np.abs(shifts - slopes[:, :, resting]) * widths).sum(axis=1)
    margins = bends + PAD * np.abs(targets).sum(axis=1)
    distances = np.full(n, np.inf)
    distances[resting] = (ends + tilts + margins[:, resting]).max(axis=0) * UPWARD
    middles = np.where(np.isfinite(distances), middles, np.nan)
    names = tuple(problem.ranges)[:count]
    return Offsets(distances, SetPoint(names, settling.lower, settling.upper, middles, slopes), origin)


def _set_points(settling: Settling, directions: Floats, resting: Ints) -> tuple[Floats, str]:
    """Return them as (cells, directions, states), and in words what they are for the resting states."""
    problem = settling.loop.problem
    x, u, signals = map(np.vstack, zip(*(_guesses(cell, directions) for cell in settling.cells), strict=True))
    stated = _stated(problem, signals)
    targets = np.full(x.shape, np.nan)
    if len(stated) < len(problem.states):
        targets = cheapest_steady_states(problem, x, u, signals).states
    for name, values in stated.items():
        targets[:, list(problem.states).index(name)] = values
    is_found = np.isfinite(targets).all(axis=0)
    origin = "the set point"
    if not is_found[resting].all():
        origin = "the loop's computed equilibrium"
    elif any(list(problem.states)[index] not in stated for index in resting):
        origin = "the computed set point"
    return np.where(is_found, targets, x).reshape(len(settling.cells), len(directions), -1), origin


def _guesses(cell: Cell, directions: Floats) -> tuple[Floats, Floats, Floats]:
    """Return rows of the loop's own states, inputs and signals at rest, about the middle of a cell."""
    tangent, moves = cell.tail.tangent, directions * cell.certificate.widths
    whole, points = tangent.whole, np.tile(tangent.point, (len(directions), 1))
    points[:, whole.constants] += moves
    points[:, whole.moving] += moves @ cell.tail.shift.T
    problem, u = whole.loop.problem, tangent.values[whole.program.outputs[whole.loop.outputs.inputs]]
    noise = np.tile([problem.ranges[name][1] for name in problem.noise], (len(points), 1))
    signals = np.hstack([points[:, whole.constants], noise])
    return points[:, : len(problem.states)], np.tile(u, (len(points), 1)), signals


def _stated(problem: ControlProblem, signals: Floats) -> dict[str, Floats | float]:
    """Return the set points that the problem gives for some states, for each row of signals."""
    stated: dict[str, Floats | float] = dict(problem.setpoint)
    if problem.measurements is None:
        for name, target in problem.track.items():
            stated[name] = (
                signals[:, list(problem.ranges).index(target)] if isinstance(target, str) else target
            )
    return stated
