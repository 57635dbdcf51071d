"""Turns the ends of a proof's tails into each state's distance from its set point."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats
from ..model.problem import ControlProblem
from ..model.steady_states import steady_states
from .enclosure.rounding import PAD, UPWARD
from .settling import Cell, Settling


class Offsets(NamedTuple):
    #: For each state. Infinite for a running total, which does not settle.
    distances: Floats
    #: Whether they are all measured from a set point. If there is none, the loop's equilibrium stands in.
    has_set_point: bool


def offsets_of(settling: Settling) -> Offsets:
    """Within a cell, the set point is taken to be linear in the constants, and its bend is added."""
    problem, cells = settling.loop.problem, settling.cells
    n, count = len(problem.states), len(settling.loop.constants)
    resting = cells[0].tail.tangent.whole.moving
    resting = resting[resting < n]
    # For each cell: its middle, then a step up each side, and then a step down each.
    directions = np.vstack([np.zeros(count), np.eye(count), -np.eye(count)])
    targets, is_found = _set_points(settling, directions)
    distances = np.full(n, np.inf)
    distances[resting] = 0.0
    for cell, points in zip(cells, targets[:, :, resting], strict=True):
        middle, above, below = points[0], points[1 : 1 + count], points[1 + count :]
        shift, rest = cell.tail.shift[: len(resting)].T, cell.tail.tangent.point[resting]
        tilt = np.abs(shift * cell.certificate.widths[:, None] - (above - below) / 2).sum(axis=0)
        bend = count * np.abs((above + below) / 2 - middle).sum(axis=0)
        ends = np.abs(rest - middle + np.array(cell.ending[:2])[:, : len(resting)]).max(axis=0)
        rounding = PAD * np.abs(points).sum(axis=0)
        distances[resting] = np.maximum(distances[resting], (ends + tilt + bend + rounding) * UPWARD)
    return Offsets(distances, bool(is_found[resting].all()))


def _set_points(settling: Settling, directions: Floats) -> tuple[Floats, Bools]:
    """Return them as (cells, directions, states), and for each state whether it has one everywhere."""
    problem = settling.loop.problem
    x, u, signals = map(np.vstack, zip(*(_guesses(cell, directions) for cell in settling.cells), strict=True))
    stated = _stated(problem, signals)
    targets = np.full(x.shape, np.nan)
    if len(stated) < len(problem.states):
        targets = steady_states(problem, x, u, signals).states
    for name, values in stated.items():
        targets[:, list(problem.states).index(name)] = values
    is_found = np.isfinite(targets).all(axis=0)
    return np.where(is_found, targets, x).reshape(len(settling.cells), len(directions), -1), is_found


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
