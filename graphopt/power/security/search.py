"""Rounds of attack and defence.

An outage's excess is by how much its worst limit is passed, as a share of a branch's rating. The loss
counts an excess e as e / (e + scale), which nears 1 for any violation as the scale falls.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import SolveError
from ...solvers.arrays import Floats, Ints
from .attack import Attack
from .certificates import Certifier
from .collapse import collapse_of, lost_in
from .defence import ROWS, Defence, DefenceStep
from .flow import PowerFlow, Verdicts
from .outages import minimal, padded, shared, sizes_of
from .rule import OutageResult
from .sampling import Sample, sample_of

#: The defence watches the outages that come this near to a limit.
_NEAR = 0.1
#: It watches all of a set whose outages times the buses are no more than this.
_ALL_WATCHED = 100_000
#: The excess at which an outage costs half of its price, first and last. The loss nears a count as it falls.
_SCALES = 0.3, 0.02
#: The reach is the radius of the trust region, as a share of each set point's range. It starts at this,
_FIRST_REACH = 0.25
#: and a descent ends below this.
_LEAST_REACH = 0.005
#: A descent takes up to so many further steps while a single outage is nearly cured.
_MORE_STEPS = 3
#: The trust region shrinks after a step that gains less than this share of the loss on violations.
_LEAST_GAIN = 0.003
#: A sample's price is spread over at least so many of its outages, since a few say little of their number.
_FEWEST_COUNTED = 30
#: The most collapses that are measured after each step of the defence.
_COLLAPSES = 100
#: A step's penalties on a unit of excess add up to at most this many times the price. They then still
#: outweigh the cost, and steeper ones would make the solver crawl.
_STEEPEST = 2.0
#: A larger excess counts as this, since no step would cure it.
_HOPELESS = 2.0
#: The weight of the attack's set. It is small, since those outages are no fair sample.
_ATTACKED = 0.02


class Search:
    """It minimises the cost plus a price on a smoothed count of the violating outages.

    Each size of outage has a set that stands for all of that size, and the attack has one more. A set's
    price is spread over as many outages as violated in it at first, so that the sets count alike.
    """

    def __init__(
        self,
        defence: Defence,
        certifier: Certifier,
        plain: DefenceStep,
        listed: Ints,
        k: int,
        effort: int,
        random: np.random.Generator,
        say: Callable[[str], None],
    ) -> None:
        """`listed` has the outages that are all run: each single one, or a user's list if `k` is 1."""
        self._defence, self._certifier, self._k, self._random, self._say = defence, certifier, k, random, say
        self.step, self._attack, self._restarts = plain, Attack(plain.flow, k), max(effort // 100, 20)
        self._most_steps = min(max(effort // 500, 1), 10)
        # The defence aims this far inside a limit. Few steps must allow for more error in each.
        self._margin = min(0.05 / self._most_steps, 0.03)
        self._scales = np.geomspace(*_SCALES, 2 if effort < 1000 else 3).tolist()
        self._listed = padded(listed, max(k, listed.shape[1]))
        #: The verdicts on all the listed outages, by dispatch. The report needs them too.
        self._verdicts: dict[PowerFlow, Verdicts] = {}
        verdicts = self.listed_at(plain.flow)
        self._lost = verdicts.outcomes >= OutageResult.LOAD_CUT_OFF
        self._watched = np.sort(
            np.argsort(np.where(self._lost, np.inf, -verdicts.risks), kind="stable")[: 2 * effort]
        )
        alike = np.zeros(plain.flow.n_devices, int)
        self._samples = [sample_of(alike, size, effort, random) for size in range(2, k + 1)]
        #: The outages of several devices that the attack has found to violate at some dispatch.
        self.attacked = self._listed[:0]
        self._counts: list[float] = []
        self.rounds = 0

    def run(self, price: float, rounds: int, solver: Any) -> None:
        """`price` is what all the violations of the plain dispatch are worth, in $/h."""
        best, least = self.step, np.inf
        while rounds:
            is_done = self.rounds >= len(self._scales) and not self._overlooked()
            self._say(f"Round {self.rounds + 1}: attacking")
            outages, weights, excesses, count = self._survey()
            if not (excesses > 0).any() and self._overlooked():
                continue
            # The loss is smoothed, and blind to outages that seemed far from their limits.
            if self.step.cost + price * count < least:
                best, least = self.step, self.step.cost + price * count
            if is_done or self.rounds == rounds or not (excesses > 0).any():
                break
            self._descend(outages, price, weights, self._scales[: self.rounds + 1][-1], solver)
            self.rounds += 1
        self.step = best

    def listed_at(self, flow: PowerFlow) -> Verdicts:
        """Return the verdicts on all the listed outages."""
        if flow not in self._verdicts:
            self._say(f"Running all of {len(self._listed):,} outages")
            self._verdicts[flow] = flow.judge(self._listed)
        return self._verdicts[flow]

    def _overlooked(self) -> bool:
        """Whether a listed outage that was screened out violates now. It is watched from here on."""
        missed = np.setdiff1d(
            np.flatnonzero(self.listed_at(self.step.flow).violating & ~self._lost), self._watched
        )
        self._watched = np.union1d(self._watched, missed)
        return len(missed) > 0

    def attack(self) -> Verdicts:
        """Start from the riskiest single outages and from random ones. Return the watched ones' verdicts."""
        flow, watched = self.step.flow, self._watched
        known, allowed = self._verdicts.get(flow), ~self._lost
        singles = flow.judge(self._listed[watched]) if known is None else known.at(watched)
        allowed[watched[singles.violating]] = False
        if self._k > 1 and len(safe := np.flatnonzero(~singles.violating)):
            ranked, half = watched[safe[np.argsort(-singles.risks[safe], kind="stable")]], self._restarts // 2
            starts = np.union1d(ranked[:half], self._random.choice(ranked, half))
            found = self._attack.run(flow, starts, allowed)
            found = minimal(found[flow.judge(found).violating])
            self.attacked = np.unique(np.concatenate([self.attacked, found]), axis=0)
        return singles

    def _survey(self) -> tuple[Ints, Floats, Floats, float]:
        """The outages that a dispatch might cure or spoil, their weights and excesses, and the true count."""
        flow, singles, parts, count = self.step.flow, self.attack(), [], 0.0
        sets = [Sample.whole(self._listed[self._watched]), *self._samples, Sample.whole(self.attacked)]
        for number, sample in enumerate(sets):
            outages = padded(sample.outages, self._listed.shape[1])
            verdicts = flow.judge(outages) if number else singles
            # A collapse can come while every limit is far away.
            is_cheap = len(outages) * len(flow.grid.loads) <= _ALL_WATCHED
            kept = ((verdicts.excesses > -_NEAR) | is_cheap) & (verdicts.outcomes < OutageResult.LOAD_CUT_OFF)
            unsolved = np.flatnonzero(verdicts.outcomes == OutageResult.NOT_CONVERGED)
            kept[unsolved] = ~self._certifier.covers(outages[unsolved])
            weights = sample.weights
            if number == len(self._counts) < self._k:
                least = 1 if sample.is_whole else _FEWEST_COUNTED * weights.min()
                self._counts.append(float(max(weights[kept & verdicts.violating].sum(), least)))
            shares = (
                weights / self._counts[number]
                if number < self._k
                else weights * _ATTACKED / max(len(outages), _FEWEST_COUNTED)
            )
            count += shares[verdicts.violating].sum() / self._k * (number < self._k)
            parts.append((outages[kept], shares[kept] / self._k, verdicts.excesses[kept]))
        outages, weights, excesses = map(np.concatenate, zip(*parts, strict=True))
        return outages, weights, excesses, count

    def _descend(self, outages: Ints, price: float, weights: Floats, scale: float, solver: Any) -> None:
        """Steps in a trust region, each of which must lower the loss that the true power flows give."""
        prices = price * weights

        def assess(step: DefenceStep, before: Floats) -> tuple[float, Floats]:
            excesses = self._excesses(step.flow, outages, before)
            over = np.clip(excesses + self._margin / 2, 0, _HOPELESS)
            return step.cost + float(prices @ (over / (over + scale))), excesses

        (loss, excesses), reach = assess(self.step, np.zeros(len(outages))), min(_FIRST_REACH, 3 * scale)
        single = (sizes_of(outages) == 1) | (self._k == 1)
        for number in range(self._most_steps + _MORE_STEPS):
            # A single outage is part of many larger ones, so one that is nearly cured earns more steps.
            nearly = (single & (excesses > 0) & (excesses < 2 * _NEAR)).any()
            if number >= self._most_steps and not nearly:
                return
            known = (excesses > 0).sum()
            self._say(f"Round {self.rounds + 1}: {self.step.cost:,.2f} $/h, {known:,} known violations")
            rows, slopes = self._scenarios(outages, prices, excesses, scale, reach)
            if not (rows[:, :, 0] > 0).any():
                return
            slopes *= min(1.0, _STEEPEST * price / float(slopes.sum()))
            try:
                trial = self._defence.step(self.step, rows, slopes, reach, solver)
            except SolveError:
                reach /= 3
                continue
            new_loss, new_excesses = assess(trial, excesses)
            gain = (loss - new_loss) / max(loss - self.step.cost, 1e-300)
            if gain > 0:
                self.step, loss, excesses = trial, new_loss, new_excesses
            if gain < _LEAST_GAIN:
                reach /= 2.5
            if reach < _LEAST_REACH or not (excesses > 0).any():
                return

    def _excesses(self, flow: PowerFlow, outages: Ints, before: Floats) -> Floats:
        """Measuring a collapse is slow, so of many, those that were far from a cure keep their figures."""
        outcomes, _, excesses, _ = flow.judge(outages)
        if len(unsolved := np.flatnonzero(outcomes == OutageResult.NOT_CONVERGED)):
            excesses[unsolved] = earlier = before[unsolved]
            near = unsolved[earlier <= max(np.sort(earlier)[:_COLLAPSES][-1], _NEAR)]
            excesses[near] = shared(
                lambda mine: (collapse_of(flow, self._attack, each).excess for each in mine), outages[near]
            )
        return excesses

    def _scenarios(
        self, outages: Ints, prices: Floats, excesses: Floats, scale: float, reach: float
    ) -> tuple[Floats, Floats]:
        """The rows of the outages to defend against, and the loss's slope by each one's excess."""
        slopes = prices * scale / (np.clip(excesses + self._margin / 2, 0, _HOPELESS) + scale) ** 2
        stakes = slopes * np.exp(np.minimum(excesses, 0) / (_NEAR / 3)) * (excesses > -_NEAR)
        # Where there are too many, a systematic sample stands for them all.
        most = self._defence.capacity
        chances = _chances(stakes, most)
        marks = np.floor(np.cumsum(chances) + self._random.random())
        chosen = np.flatnonzero((np.diff(marks, prepend=0) > 0) & (chances > 0))[:most]
        rows = shared(lambda mine: (self._rows(each, reach) for each in mine), outages[chosen])
        return np.reshape(rows, (-1, ROWS, 1 + self._defence.size)), slopes[chosen] / chances[chosen]

    def _rows(self, outage: Ints, reach: float) -> Floats:
        flow = self.step.flow
        if (aftermath := flow.relaxed(lost_in(flow, outage))) is not None:
            rows = self._defence.rows(aftermath, reach)
        else:
            rows = self._defence.rows_short_of(collapse_of(flow, self._attack, outage), reach)
        rows[:, 0] += self._margin
        return rows


def _chances(stakes: Floats, most: int) -> Floats:
    """In proportion to the stakes but at most 1, for a sample of at most this size."""
    if np.count_nonzero(stakes) <= most:
        return (stakes > 0).astype(float)
    ordered = np.sort(stakes)[::-1]
    level = (np.cumsum(ordered[::-1])[::-1][:most] / (most - np.arange(most))).min()
    return np.asarray(np.minimum(stakes / level, 1))
