"""Branch and bound over a claim's box."""

import math
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.threads import in_threads
from .budget import Budget
from .tube import Enclosed, Tube

# A batch holds at most about so many numbers in its generators, so that they stay in the cache.
_BATCH_NUMBERS = 3e5
_SMALLEST_BATCH = 4  # even if they do not fit, since a batch has a fixed cost
_LARGEST_BATCH = 2048  # that cost is negligible by then, and threads need several batches
# While boxes are few, each is cut up to so many times at once.
_MOST_CUTS = 5
# A side narrower than this share of the whole box's is not cut, since rounding would decide.
_NARROWEST = 1e-12
# A side can matter through its curvature alone, so its width counts too, with this weight.
_WIDTH_WEIGHT = 0.2
# Influences that explain less than this share of the inputs' widths count for less.
_HIDDEN_SHARE = 0.05
# This bounds the memory of the boxes that wait.
_MOST_BOXES = 2_000_000
# Single points are tried after so many boxes, and whenever that number has doubled, so they add little work.
_BOXES_BEFORE_POINTS = 512
_POINTS = 8  # they cost about as much as one, in a batch
# A proof is reviewed after each of these shares of its budget. It goes on only if the rest, times the factor
# beside that share, is estimated to be enough. An estimate from the first few boxes may be far too high.
_REVIEWS = ((0.05, 4.0), (0.2, 2.0), (0.5, 1.5))
# An estimate follows at most so many boxes on each level of the tree, which keeps it a small part of a proof.
_PROBES = 24
# One deep probe can make it ten times too high. So where that would matter, it is repeated with so many times
# the probes.
_MORE_PROBES = 4
_CHEAP_ESTIMATE = 0.6  # one that took more work than this is not repeated
_CUTS_BETWEEN_PROBES = 2  # it skips every other level, to halve its work


class Bound(NamedTuple):
    """What branch and bound has shown of a claim."""

    #: No excess is larger, over the whole box.
    upper: float
    boxes: int
    #: Initial states that a simulation shows not to meet the claim, within so many steps.
    counterexamples: Floats
    steps: int


class Branching:
    """A box is a row: its lower corner, its upper corner, and last the best bound that is known for it."""

    def __init__(self, tube: Tube, budget: Budget, enough: float = 0.0) -> None:
        """A box whose bound is at most `enough` is settled. If that is 0, counterexamples end the work."""
        self._tube, self._budget, self._enough = tube, budget, enough
        lower, upper = tube.first_boxes()
        self._first_boxes = np.column_stack([lower, upper, np.full(len(lower), np.inf)])
        self._whole_widths = (upper.max(axis=0) - lower.min(axis=0))[tube.sides]
        self._n, symbols = lower.shape[1], tube.most_symbols
        if tube.claim.steps == 1:
            symbols = len(tube.sides)
        numbers = len(tube.loop.scales) * (symbols + tube.loop.enclosure.n_rows)
        self._batch = int(np.clip(_BATCH_NUMBERS / numbers, _SMALLEST_BATCH, _LARGEST_BATCH))
        #: So many boxes cost as much as their batch itself.
        self._few = tube.batch_work / tube.box_work(symbols)

    def run(self) -> Bound:
        """Enclose and split boxes, the worst first, until all are settled or the budget is spent."""
        budget, batch, pending = self._budget, self._batch, self._first_boxes
        settled, count, steps = -np.inf, 0, 0
        next_point_test = _BOXES_BEFORE_POINTS
        reviews = [] if self._enough else list(_REVIEWS)
        found: Floats = np.empty((0, self._n))
        while 0 < len(pending) < _MOST_BOXES and not len(found) and not budget.exhausted:
            if reviews and budget.share_used > reviews[0][0] and len(pending) >= _PROBES:
                affordable = reviews.pop(0)[1] * budget.work_left
                if self.estimate(affordable, (affordable, math.inf), pending) >= affordable:
                    break
            if count >= next_point_test and not self._enough:
                next_point_test = 2 * count
                if self._has_lost_point(pending):
                    break
            pending = pending[np.argsort(-pending[:, -1], kind="stable")]
            # A pass takes the worst quarter, in whole batches.
            n_chosen = math.ceil(len(pending) / (4 * batch)) * batch
            chosen, rest = pending[:n_chosen], [pending[n_chosen:]]
            cuts = int(np.clip(np.log2(2 * self._few / len(pending)), 1, _MOST_CUTS))
            batches = np.array_split(chosen, math.ceil(len(chosen) / batch))
            results = in_threads(self._follow, batches)
            for boxes in batches:
                if len(found) or budget.exhausted:
                    rest.append(boxes)
                    continue
                enclosed, weights = self._take(boxes, *next(results))
                loose = boxes[:, -1] > self._enough
                if loose.any() and not self._enough:
                    steps = int(enclosed.steps[loose].max())
                    middles = (boxes[loose, : self._n] + boxes[loose, self._n : -1]) / 2
                    found = self._tube.failures(middles, steps, budget)
                loose &= weights.any(axis=1)
                settled, count = float(boxes[~loose, -1].max(initial=settled)), count + len(boxes)
                rest.append(self._pieces(boxes[loose], weights[loose], cuts))
            pending = np.vstack(rest)
            if settled > self._enough:
                break
        return Bound(float(pending[:, -1].max(initial=settled)), count, found, steps)

    def _has_lost_point(self, pending: Floats) -> bool:
        """Return whether the middle of one of the smallest boxes fails as a point, so that no cut can help.

        A simulation shows only a broken limit. This also finds a run that never comes to the tail.
        """
        lower, upper = pending[:, : self._n], pending[:, self._n : -1]
        sizes = ((upper - lower)[:, self._tube.sides] / self._whole_widths).sum(axis=1)
        middles = ((lower + upper) / 2)[np.argsort(sizes, kind="stable")[:_POINTS]]
        return bool((self._tube.follow(middles, middles, self._budget).upper > 0).any())

    def estimate(self, ceiling: float, doubtful: tuple[float, float], pending: Floats | None = None) -> float:
        """Estimate the work of settling the pending boxes, or else all of them.

        The estimate stops at `ceiling`, and is infinite if a box cannot be settled or the budget runs out.
        One within the `doubtful` range is checked with more probes.
        """
        boxes, earlier_work = self._first_boxes if pending is None else pending, self._budget.work_spent
        probes = min(_PROBES, 2 * self._batch)
        work = self._enumerated(boxes, probes, ceiling)
        is_cheap = self._budget.work_spent - earlier_work < _CHEAP_ESTIMATE
        if is_cheap and doubtful[0] <= work < doubtful[1]:
            return self._enumerated(boxes, _MORE_PROBES * probes, ceiling)
        return work

    def _enumerated(self, boxes: Floats, probes: int, ceiling: float) -> float:
        """Follow a random sample of each level of the tree, by Rubinstein's stochastic enumeration (2013).

        Probes that are settled give their places to the others' halves, so a thin but deep part of the tree
        is followed to its end.
        """
        generator = np.random.default_rng(0)
        # Each probe stands for so many boxes.
        multiple, total = 1.0, 0.0
        while not self._budget.exhausted:
            multiple *= max(1.0, len(boxes) / probes)
            boxes = boxes[generator.permutation(len(boxes))[:probes]]
            enclosed, weights = self._take(boxes, *self._follow(boxes))
            total += multiple * float(enclosed.work.sum())
            loose = boxes[:, -1] > 0
            if not loose.any() or total >= ceiling:
                return float(total)
            if not weights[loose].any(axis=1).all():
                break
            boxes = self._pieces(boxes[loose], weights[loose], _CUTS_BETWEEN_PROBES)
        return math.inf

    def _follow(self, boxes: Floats) -> tuple[Enclosed, float]:
        """Also return the work. It is charged in order, so that no result depends on the threads."""
        tally = Budget(seconds=self._budget.seconds_left)
        enclosed = self._tube.follow(
            boxes[:, : self._n], boxes[:, self._n : -1], tally, stops=not self._enough
        )
        return enclosed, tally.work_spent

    def _take(self, boxes: Floats, enclosed: Enclosed, work: float) -> tuple[Enclosed, Floats]:
        """Improve the bounds in place. Also return how much a cut across each side promises."""
        self._budget.spend(work)
        lower, upper = boxes[:, : self._n], boxes[:, self._n : -1]
        boxes[:, -1] = np.minimum(boxes[:, -1], enclosed.upper)
        widths = (upper - lower)[:, self._tube.sides] / self._whole_widths
        # A saturated unit hides a side's influence. The others must then not be cut for ever in its place.
        largest = np.maximum(
            enclosed.influence.max(axis=1, initial=1e-300), _HIDDEN_SHARE * enclosed.input_widths
        )
        linear, plain = (
            enclosed.influence / largest[:, None],
            widths / widths.max(axis=1, initial=1e-300)[:, None],
        )
        return enclosed, (linear + _WIDTH_WEIGHT * plain) * (widths > _NARROWEST)

    def _pieces(self, boxes: Floats, weights: Floats, cuts: int) -> Floats:
        """Halve each box so many times, across the side of greatest weight. Each cut halves that weight."""
        for _ in range(cuts if len(boxes) else 0):
            rows, sides = np.arange(len(boxes)), weights.argmax(axis=1)
            weights[rows, sides] /= 2
            low = self._tube.sides[sides]
            left, right, high = boxes.copy(), boxes.copy(), self._n + low
            left[rows, high] = right[rows, low] = (boxes[rows, low] + boxes[rows, high]) / 2
            boxes, weights = np.vstack([left, right]), np.tile(weights, (2, 1))
        return boxes
