"""Divides the constants' ranges into cells, and finds a tail for each."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from .budget import Budget
from .closed_loop import ClosedLoop
from .enclosure import Zonotopes
from .linear_model import LoopProgram, Tangent
from .tail import Certificate, Ending, Tail

# The equilibrium is sought from the nominal run, after each of these numbers of steps.
_RUN_INS = (16, 64, 256)
# The tail's matrices are dense, and grow with the square of this.
_MOST_ROWS = 3000
_MOST_CELLS = 4096  # each keeps its own matrices, so this bounds the memory
# A cell is cut unless it leaves a tube this share of the room that a single point of it would.
_ROOM_SHARE = 0.06
# Under noise a tube never shrinks to a point, so it needs more.
_ROOM_SHARE_UNDER_NOISE = 0.2
# A side narrower than this share of its whole range is not cut.
_NARROWEST = 1e-3
# A short chord fits best, which shows convergence. A long one leaves a tube more room.
_CHORD_STRETCHES = (0.85, 1.1, 1.5)
_TIME_CONSTANTS_TO_DECAY = 16  # the responses are cut off at 1e-7, which is e to the power of −16
_SHORTEST_TIME_CONSTANT = 8  # in steps, so that an oscillation does not look like a standstill
_WORK_PER_TANGENT = 2e-3  # for NumPy's calls in Newton's method, in the units of `Budget`
_WORK_PER_CUBED_ROW = 1e-9  # for its dense matrices
_WORK_PER_RUN_IN_SWEEP = 1e-4  # for NumPy's calls in a step of the nominal run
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
        #: The entries that come to rest.
        self.moving = cells[0].tail.tangent.whole.moving
        self._read = np.append(self.moving, np.arange(loop.n_moving, len(loop.scales)))
        self._points = np.array([cell.tail.tangent.point[: len(loop.scales)] for cell in cells])
        self._shifts = np.array([cell.tail.shift for cell in cells])
        self._entries = [cell.tail.entry(cell.certificate) for cell in cells]
        # For each cell, how large y may be on entering. Its rows are the last that a tail observes.
        self._goal_sizes = np.array([entry.bounds[0, -len(self.moving) :] for entry in self._entries])

    @classmethod
    def find(cls, loop: ClosedLoop, budget: Budget, has_limits: bool = True) -> Settling | None:
        """Return None if some constants have no tail, or if the budget runs out."""
        if (tangent := _first_equilibrium(loop, budget)) is None:
            return None
        found = cls._with_slopes(tangent, 0.0, budget, has_limits)
        is_best = found is not None and (found.converges or not loop.is_the_model)
        if (
            not is_best
            and len(tangent.whole.noise)
            and (stretch := _best_stretch(tangent, budget, has_limits))
        ):
            return cls._with_slopes(tangent, stretch, budget, has_limits) or found
        return found

    @classmethod
    def _with_slopes(
        cls, first: Tangent, stretch: float, budget: Budget, has_limits: bool
    ) -> Settling | None:
        loop, box = first.whole.loop, first.whole.loop.problem.start_box
        whole_lower, whole_upper = box.lower[loop.constants], box.upper[loop.constants]
        pending: list[tuple[Floats, Floats, Tangent | None]] = [(whole_lower, whole_upper, first)]
        cells: list[Cell] = []
        best = None
        room_share = _ROOM_SHARE_UNDER_NOISE if loop.problem.noise else _ROOM_SHARE
        while pending and len(pending) + len(cells) < _MOST_CELLS and not budget.exhausted:
            lower, upper, tangent = pending.pop(0)
            if tangent is None:
                return None
            tail = _tail_about(tangent, stretch, budget)
            widths = Zonotopes.box(lower[None], upper[None]).error[0]
            found = _certified(tail, widths, has_limits)
            shares = (upper - lower) / np.where(whole_upper > whole_lower, whole_upper - whole_lower, 1.0)
            if (shares > _NARROWEST).any():
                if found is None and tail.least_causes(0 * widths, has_limits) is None:
                    return None
                # A cell that does about as well as the last point that was tried needs no point of its own.
                if best is None or (found and _is_far_worse(found, best, room_share)):
                    best = _certified(tail, 0 * widths, has_limits)
                if best is None:
                    return None
                if found is None or _is_far_worse(found, best, room_share):
                    pending += _halves(tail, lower, upper, _side_to_cut(tail, widths, shares), budget)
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

    def reached_by(self, sets: Zonotopes, budget: Budget) -> Bools:
        """Return whether each set's free response stays within its tail's goal."""
        y, numbers = self.deviations(sets), self._numbers(sets.entries(slice(self.loop.n_moving, None)))
        reached = (np.maximum(-y.lower, y.upper) <= self._goal_sizes[numbers]).all(axis=1)
        for number in np.unique(numbers[reached]):
            members = reached & (numbers == number)
            reached[members] = self._entries[number].admits(y.sets(members), budget)
        return reached

    def deviations(self, sets: Zonotopes) -> Zonotopes:
        """Return each set's distance y from its equilibrium. It is undefined if no one cell holds the set."""
        numbers, entries = self._numbers(sets.entries(slice(self.loop.n_moving, None))), self._read
        shifts, points = self._shifts[numbers], self._points[numbers]
        identities = np.broadcast_to(np.eye(len(self.moving)), (len(shifts), *(len(self.moving),) * 2))
        y = sets.entries(entries).mapped(np.concatenate([identities, -shifts], axis=2), points[:, entries])
        return y.where(numbers >= 0)

    def displaced(self, y: Zonotopes, constants: Zonotopes) -> Zonotopes:
        """The inverse of `deviations`. A running total may be anything, since nothing reads it."""
        numbers, n = self._numbers(constants), self.loop.n_moving
        points, places = self._points[numbers], np.eye(n)[:, self.moving]
        moves = y.plus(constants.mapped(self._shifts[numbers], points[:, n:])).mapped(places)
        states = Zonotopes.box(points[:, :n], points[:, :n]).plus(moves)
        return Zonotopes.joined(states, constants).where(numbers >= 0)

    def distances(self, sets: Zonotopes) -> Floats:
        """Return how far each set reaches from its equilibrium, summed over the entries in their scales."""
        y = self.deviations(sets)
        return np.asarray((np.maximum(-y.lower, y.upper) / self.loop.scales[self.moving]).sum(axis=1))

    def _numbers(self, constants: Zonotopes) -> Ints:
        """Return the first cell that holds each set of constants, or −1."""
        lower, upper = constants.lower[:, None], constants.upper[:, None]
        holds = ((self.lower <= lower) & (upper <= self.upper)).all(axis=2)
        return np.where(holds.any(axis=1), holds.argmax(axis=1), -1)


def _best_stretch(tangent: Tangent, budget: Budget, has_limits: bool) -> float:
    """Noise may swing an argument so widely that a tangent fits its curve badly, and a chord does better."""

    def merit(stretch: float) -> tuple[bool, float]:
        widths = np.zeros(len(tangent.whole.constants))
        found = _certified(_tail_about(tangent, stretch, budget), widths, has_limits)
        return (found[1].converges, found[0].room) if found else (False, 0.0)

    return max((0.0, *_CHORD_STRETCHES), key=merit)


def _tail_about(tangent: Tangent, stretch: float, budget: Budget) -> Tail:
    """With a stretch of zero, the slopes are the tangent's own."""
    tail = Tail(tangent, budget)
    return Tail(tail.with_chords(stretch), budget) if stretch and tail.responses else tail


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


def _is_far_worse(found: tuple[Certificate, Ending], best: tuple[Certificate, Ending], share: float) -> bool:
    return found[0].room < share * best[0].room or found[1].converges < best[1].converges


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
