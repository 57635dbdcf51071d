"""Carries boxes of starts through the closed loop, step by step."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from .budget import Budget
from .claims import Claim
from .closed_loop import ClosedLoop
from .enclosure import Zonotopes
from .settling import Settling

# By default a set keeps so many symbols, times the square of the number of its entries.
_SYMBOLS_PER_SQUARED_ENTRY = 2
_FEWEST_SYMBOLS = 80
#: More symbols than this cost more than they help.
MOST_SYMBOLS = 2000
# A tube is tested against its tail after so many steps.
_STEPS_BETWEEN_TESTS = 4
# A box closes in if its distance falls to this share within one time constant of the loop.
_PROGRESS = 0.95
# That is tested at least once in so many steps.
_LONGEST_REVIEW = 40
# The work of a step besides that of the enclosure, in the units of `Budget`.
_WORK_PER_SWEEP = 2e-4  # for NumPy's calls, which take as long for one box as for a few
_WORK_PER_NUMBER = 6e-9  # of a set's generators


class Enclosed(NamedTuple):
    """What following a batch of boxes has shown of each."""

    #: A bound on every excess; infinite if the box could not be followed to the claim's end.
    upper: Floats
    #: (boxes, sides): how much each side of the box widens the enclosure, to first order.
    influence: Floats
    #: In the same measure, the whole width of the inputs.
    input_widths: Floats
    #: How far it was followed, and the work of that, without the batch's own.
    steps: Ints
    work: Floats

    @classmethod
    def of_none(cls, count: int, n_sides: int) -> Enclosed:
        """For so many boxes, before any step."""
        widths, work = np.zeros((2, count))
        return cls(np.full(count, -np.inf), np.zeros((count, n_sides)), widths, np.zeros(count, int), work)


@dataclass(frozen=True, eq=False)
class Tube:
    """With `settling`, the claim's limits must hold until a tail takes over, within the claim's steps."""

    claim: Claim
    loop: ClosedLoop
    settling: Settling | None = None
    #: Whether the path limits are known to hold already, so that they narrow the sets and need no test.
    is_safe: bool = False
    #: A multiple of the usual number of symbols.
    detail: int = 1
    #: After so many steps, a box is followed only while it closes in on its tail.
    patience: float = math.inf

    @cached_property
    def sides(self) -> Ints:
        """The columns of the claim's box that can be cut."""
        return np.intersect1d(self.claim.box.free, self.loop.columns)

    @property
    def most_symbols(self) -> int:
        usual = max(_FEWEST_SYMBOLS, _SYMBOLS_PER_SQUARED_ENTRY * self.loop.n_moving**2)
        return len(self.sides) + len(self.loop.scales) + min(self.detail * usual, MOST_SYMBOLS)

    @property
    def batch_work(self) -> float:
        """The work of a step that does not depend on the number of boxes."""
        return _WORK_PER_SWEEP * self.loop.enclosure.n_sweeps

    def box_work(self, n_symbols: int) -> float:
        """The work of a step for each box."""
        return self.loop.work(n_symbols) + _WORK_PER_NUMBER * len(self.loop.scales) * n_symbols

    def first_boxes(self) -> tuple[Floats, Floats]:
        """Return the corners of boxes that cover the claim's: one for each profile, or for each cell."""
        box, settling = self.claim.box, self.settling
        count = len(settling.cells) if settling else len(box.profiles)
        lower, upper = np.tile(box.lower, (count, 1)), np.tile(box.upper, (count, 1))
        if settling:
            lower[:, self.loop.constants], upper[:, self.loop.constants] = settling.lower, settling.upper
        elif count > 1:
            lower[:, -1] = upper[:, -1] = range(count)
        return lower, upper

    def follow(self, lower: Floats, upper: Floats, budget: Budget, stops: bool = True) -> Enclosed:
        """Each box has a row of `lower` and of `upper`. If it `stops`, it does so at any excess above 0."""
        claim, loop, count, kept = self.claim, self.loop, len(lower), len(self.sides)
        limits, has_goal = claim.problem.limits, claim.returns or self.settling is not None
        found, now, alive = Enclosed.of_none(count, kept), self._start(lower, upper), np.arange(count)
        distances = np.full(count, np.inf)
        for step in range(1, claim.steps + 1):
            if budget.seconds_left <= 0:
                break
            now = self._with_profiles(now, lower[alive], step)
            found.steps[alive] = step
            budget.spend(self.batch_work)
            earlier_work = budget.work_spent
            budget.spend(len(alive) * self.box_work(now.n_symbols))
            now, u, excesses = loop.step(now, budget)
            if has_goal or step != claim.problem.horizon:
                excesses[:, limits.n_path : -1] = -np.inf
            if self.is_safe:
                excesses[:, :-1], now = -np.inf, self._within_bounds(now)
            worst = excesses.max(axis=1)
            for sets, scales in (now, loop.scales), (u, claim.problem.ports.inputs.unit):
                shares = np.abs(sets.generators[:, :, :kept]) / scales[:, None]
                found.influence[alive] += np.minimum(shares, 1).sum(axis=1)
            widths = (u.upper - u.lower) / claim.problem.ports.inputs.unit
            found.input_widths[alive] += np.fmin(widths, 1).sum(axis=1)
            going = worst <= 0 if stops and step < claim.steps else ~np.isnan(worst)
            found.upper[alive] = np.where(going, np.maximum(found.upper[alive], worst), np.inf)
            if not has_goal:
                going &= step < claim.steps
            elif claim.returns or step % _STEPS_BETWEEN_TESTS == 0:
                going &= ~self._has_arrived(now, lower[alive], upper[alive], budget)
            found.work[alive] += (budget.work_spent - earlier_work) / len(alive)
            if self.settling is not None and step % self._steps_between_reviews == 0:
                earlier, distances[alive] = distances[alive], self.settling.distances(now)
                progress = _PROGRESS ** (self._steps_between_reviews / self.settling.time_constant)
                is_stuck = going & (step > self.patience) & ~(distances[alive] < progress * earlier)
                found.upper[alive[is_stuck]], going = np.inf, going & ~is_stuck
            if not going.all():
                now, alive = now.sets(going), alive[going]
            if not len(alive):
                break
            now = now.reduced(self.most_symbols, kept, loop.scales)
        found.upper[alive] = np.inf
        return found

    @cached_property
    def _steps_between_reviews(self) -> int:
        """How often a box must show that it closes in on its tail."""
        assert self.settling is not None
        return min(self.settling.time_constant, _LONGEST_REVIEW)

    def failures(self, middles: Floats, steps: int, budget: Budget) -> Floats:
        """Return those of some boxes' middles from which a simulation of so many steps fails."""
        claim = self.claim if self.claim.returns else self.claim.lasting(steps)
        budget.spend(claim.simulation_work(len(middles)))
        return np.asarray(middles[np.isinf(claim.steps_needed(claim.run(claim.with_held_noise(middles))))])

    def _start(self, lower: Floats, upper: Floats) -> Zonotopes:
        return self.loop.start(lower, upper, self.sides)

    def _has_arrived(self, now: Zonotopes, lower: Floats, upper: Floats, budget: Budget) -> Bools:
        """Return whether the sets from these boxes are back in the claim's box, or else in their tails."""
        if self.settling is not None:
            return self.settling.reached_by(now, budget)
        return self.claim.holds(now.lower[:, : self.loop.n_moving], now.upper[:, : self.loop.n_moving])

    def _with_profiles(self, now: Zonotopes, starts: Floats, step: int) -> Zonotopes:
        box = self.claim.box
        if len(box.profiled):
            values = box.profiles[box.profile_of(starts), min(step, box.profiles.shape[1]) - 1]
            for array in now.center, now.lower, now.upper:
                array[:, self.loop.n_moving + box.profiled] = values
        return now

    def _within_bounds(self, now: Zonotopes) -> Zonotopes:
        limits = self.claim.problem.limits
        for side in now.lower[:, : len(limits.lower)], now.upper[:, : len(limits.lower)]:
            np.clip(side, limits.lower, limits.upper, out=side)
        return now
