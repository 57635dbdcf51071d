"""Divides the constants' ranges into cells, and finds a tail for each."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats
from .budget import Budget
from .closed_loop import ClosedLoop
from .enclosure import Zonotopes
from .linear_model import LoopProgram, Tangent
from .tail import Certificate, Ending, Tail

# The equilibrium is sought from the nominal run, after each of these numbers of steps.
_RUN_INS = (16, 64, 256)
# The tail's matrices are dense, and grow with the square of this.
_MOST_ROWS = 3000
_MOST_CELLS = 4096
# A cell is cut unless it leaves a tube this share of the room that a single point of it would.
_ROOM_SHARE = 0.06
# A side narrower than this share of its whole range is not cut.
_NARROWEST = 1e-3
_TIME_CONSTANTS_TO_DECAY = 16
_SHORTEST_TIME_CONSTANT = 8  # in steps, so that an oscillation does not look like a standstill
_WORK_PER_TANGENT = 2e-3
_WORK_PER_CUBED_ROW = 1e-9
_WORK_PER_RUN_IN_SWEEP = 1e-4
# Shares of the widest goal's room, over which a network may bend too much for runs to be seen to merge.
_NARROWER_GOALS = (1 / 4, 1 / 16, 1 / 128)


class Cell(NamedTuple):
    """A box of constants, with the tail about the equilibrium at its middle."""

    lower: Floats
    upper: Floats
    tail: Tail
    certificate: Certificate
    ending: Ending


class Settling:
    """The goal of a tube that is to be safe for all time. Its cells cover the constants' ranges."""

    def __init__(self, loop: ClosedLoop, cells: list[Cell]) -> None:
        self.loop, self.cells = loop, cells
        self.lower, self.upper = (np.array([cell[side] for cell in cells]) for side in range(2))

    @classmethod
    def find(cls, loop: ClosedLoop, budget: Budget, has_limits: bool = True) -> Settling | None:
        """Return None if some constants have no tail, or if the budget runs out."""
        box = loop.problem.start_box
        whole_lower, whole_upper = box.lower[loop.constants], box.upper[loop.constants]
        first = _first_equilibrium(loop, budget)
        pending = [(whole_lower, whole_upper, first)]
        cells: list[Cell] = []
        while pending and len(pending) + len(cells) < _MOST_CELLS and not budget.exhausted:
            lower, upper, tangent = pending.pop(0)
            if tangent is None:
                return None
            tail, span = Tail(tangent, budget), Zonotopes.box(lower[None], upper[None])
            shares = (upper - lower) / np.where(whole_upper > whole_lower, whole_upper - whole_lower, 1.0)
            found = _certified(tail, span.error[0], has_limits)
            if (shares > _NARROWEST).any():
                if (best := _certified(tail, 0 * shares, has_limits)) is None:
                    return None
                if found is None or _is_far_worse(found, best):
                    side = _side_to_cut(tail, span.error[0], shares)
                    pending += _halves(tail, lower, upper, side, budget)
                    continue
            if found is None:
                return None
            cells.append(Cell(lower, upper, tail, *found))
        return None if pending else cls(loop, cells)

    @property
    def converges(self) -> bool:
        return all(cell.ending.converges for cell in self.cells)

    @property
    def most_excess(self) -> float:
        """No path limit's excess is larger once a run has reached its goal."""
        return max(cell.certificate.upper for cell in self.cells)

    @property
    def decay_steps(self) -> int:
        """The steps in which a small disturbance dies away."""
        return max(cell.tail.responses.steps for cell in self.cells if cell.tail.responses)

    @cached_property
    def time_constant(self) -> int:
        """About the steps in which the slowest disturbance falls by a factor of e."""
        return max(_SHORTEST_TIME_CONSTANT, self.decay_steps // _TIME_CONSTANTS_TO_DECAY)

    def reached_by(self, sets: Zonotopes) -> Bools:
        reached = np.zeros(len(sets.center), bool)
        for cell, members in self._cells_of(sets):
            reached[members] = cell.tail.entered_by(sets.sets(members), cell.certificate)
        return reached

    def distances(self, sets: Zonotopes) -> Floats:
        """Return how far each set reaches from its equilibrium, summed over the entries in their scales."""
        distances = np.full(len(sets.center), np.inf)
        for cell, members in self._cells_of(sets):
            y, moving = cell.tail.deviations(sets.sets(members)), cell.tail.tangent.whole.moving
            distances[members] = (np.maximum(-y.lower, y.upper) / self.loop.scales[moving]).sum(axis=1)
        return distances

    def _cells_of(self, sets: Zonotopes) -> Iterator[tuple[Cell, Bools]]:
        constants = sets.entries(slice(self.loop.n_moving, None))
        holds = ((self.lower <= constants.lower[:, None]) & (constants.upper[:, None] <= self.upper)).all(
            axis=2
        )
        numbers = np.where(holds.any(axis=1), holds.argmax(axis=1), -1)
        for number in np.unique(numbers[numbers >= 0]):
            yield self.cells[number], numbers == number


def _certified(tail: Tail, widths: Floats, has_limits: bool) -> tuple[Certificate, Ending] | None:
    """The widest goal, or a narrower one if safety does not rest on it and only that shows convergence."""
    if (widest := tail.certificate(widths, has_limits)) is None:
        return None
    ending = tail.ending(widest)
    for share in () if has_limits or ending.converges else _NARROWER_GOALS:
        narrower = tail.certificate(widths, has_limits, share * widest.room)
        if narrower is not None and (its_ending := tail.ending(narrower)).converges:
            return narrower, its_ending
    return widest, ending


def _is_far_worse(found: tuple[Certificate, Ending], best: tuple[Certificate, Ending]) -> bool:
    return found[0].room < _ROOM_SHARE * best[0].room or found[1].converges < best[1].converges


def _side_to_cut(tail: Tail, widths: Floats, shares: Floats) -> int:
    effects = tail.effects_of_constants(widths)
    return int(
        ((effects / effects.max(initial=1e-300) + shares / shares.max()) * (shares > _NARROWEST)).argmax()
    )


def _halves(
    tail: Tail, lower: Floats, upper: Floats, side: int, budget: Budget
) -> list[tuple[Floats, Floats, Tangent | None]]:
    whole, is_cut, halves = tail.tangent.whole, np.arange(len(lower)) == side, []
    middle = (lower + upper) / 2
    for low, high in (lower, np.where(is_cut, middle, upper)), (np.where(is_cut, middle, lower), upper):
        point = tail.tangent.point.copy()
        point[whole.constants] = (low + high) / 2
        point[whole.moving] += tail.shift @ ((low + high) / 2 - middle)
        halves.append((low, high, _equilibrium(whole, point, budget)))
    return halves


def _equilibrium(whole: LoopProgram, point: Floats, budget: Budget) -> Tangent | None:
    budget.spend(_WORK_PER_TANGENT + _WORK_PER_CUBED_ROW * whole.program.n_rows**3)
    return whole.equilibrium(point)


def _first_equilibrium(loop: ClosedLoop, budget: Budget) -> Tangent | None:
    """Return the stable equilibrium that the run from the middle of the start box heads for."""
    box = loop.problem.start_box
    middle = ((box.lower + box.upper) / 2)[None]
    near = loop.start(middle, middle).center
    if loop.enclosure.n_rows > _MOST_ROWS:
        return None
    whole, steps = LoopProgram(loop, near[0]), 0
    for run_in in _RUN_INS:
        while steps < run_in and not budget.exhausted:
            near = loop.enclosure(Zonotopes.box(near, near)).center[:, loop.outputs.following]
            budget.spend(_WORK_PER_RUN_IN_SWEEP * loop.enclosure.n_sweeps + loop.work(0))
            steps += 1
        tangent = _equilibrium(whole, whole.point(near[0]), budget)
        if tangent is not None and tangent.spectral_radius < 1:
            return tangent
    return None
