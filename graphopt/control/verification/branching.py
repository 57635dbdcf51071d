"""Branch and bound over a claim's box."""

import math
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from .budget import Budget
from .tube import Enclosed, Tube

# A batch holds at most about so many numbers in its generators, so that they stay in the cache.
_BATCH_NUMBERS = 3e5
_SMALLEST_BATCH = 4
_LARGEST_BATCH = 2048
# While boxes are few, each is cut up to so many times at once.
_MOST_CUTS = 5
# A side narrower than this share of the whole box's is not cut, since rounding would decide.
_NARROWEST = 1e-12
# A side can matter through its curvature alone, so its width counts too, with this weight.
_WIDTH_WEIGHT = 0.2
# This bounds the memory of the boxes that wait.
_MOST_BOXES = 2_000_000
# After this share of its budget, a proof goes on only if so many times the rest could finish it.
_REVIEW_SHARE = 0.05
_OPTIMISM = 8
# The number of random descents from which that is estimated.
_PROBES = 24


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
        self._n, symbols = len(tube.claim.box.names), tube.most_symbols
        if tube.claim.steps == 1:
            symbols = len(tube.sides)
        numbers = len(tube.loop.scales) * (symbols + tube.loop.enclosure.n_rows)
        self._batch = int(np.clip(_BATCH_NUMBERS / numbers, _SMALLEST_BATCH, _LARGEST_BATCH))
        #: So many boxes cost as much as their batch itself.
        self._few = tube.batch_work / tube.box_work(symbols)

    def _first_boxes(self) -> Floats:
        lower, upper = self._tube.first_boxes()
        return np.column_stack([lower, upper, np.full(len(lower), np.inf)])

    def run(self) -> Bound:
        """Enclose and split boxes, the worst first, until all are settled or the budget is spent."""
        budget, batch, pending = self._budget, self._batch, self._first_boxes()
        settled, count, steps, reviewed = -np.inf, 0, 0, bool(self._enough)
        found: Floats = np.empty((0, self._n))
        while 0 < len(pending) < _MOST_BOXES and not len(found) and not budget.exhausted:
            if not reviewed and budget.share_used > _REVIEW_SHARE and len(pending) >= _PROBES:
                reviewed, affordable = True, _OPTIMISM * budget.work_left
                if self.estimate(affordable, pending) >= affordable:
                    break
            pending = pending[np.argsort(-pending[:, -1], kind="stable")]
            # A pass takes the worst quarter, in whole batches.
            n_chosen = math.ceil(len(pending) / (4 * batch)) * batch
            chosen, rest = pending[:n_chosen], [pending[n_chosen:]]
            cuts = int(np.clip(np.log2(2 * self._few / len(pending)), 1, _MOST_CUTS))
            for boxes in np.array_split(chosen, math.ceil(len(chosen) / batch)):
                if len(found) or budget.exhausted:
                    rest.append(boxes)
                    continue
                enclosed, weights = self._enclose(boxes)
                loose = boxes[:, -1] > self._enough
                if loose.any() and not self._enough:
                    steps = int(enclosed.steps[loose].max())
                    found = self._counterexamples(boxes[loose], steps)
                loose &= weights.any(axis=1)
                settled, count = float(boxes[~loose, -1].max(initial=settled)), count + len(boxes)
                boxes, weights = boxes[loose], weights[loose]
                for _ in range(cuts if len(boxes) else 0):
                    boxes, weights = np.vstack(self._halves(boxes, weights)), np.tile(weights, (2, 1))
                rest.append(boxes)
            pending = np.vstack(rest)
            if settled > self._enough:
                break
        return Bound(float(pending[:, -1].max(initial=settled)), count, found, steps)

    def estimate(self, ceiling: float, pending: Floats | None = None) -> float:
        """Estimate the work of settling all boxes, from random descents (Knuth, 1975). It tends to be low.

        It stops at `ceiling`, and is infinite if a box cannot be settled or the budget runs out.
        """
        generator, pending = np.random.default_rng(0), self._first_boxes() if pending is None else pending
        boxes = pending[generator.permutation(len(pending))[:_PROBES]]
        # Each probe stands for so many boxes.
        multiple, total = len(pending) / len(boxes), 0.0
        while not self._budget.exhausted:
            enclosed, weights = self._enclose(boxes)
            total += multiple * float(enclosed.work.sum())
            loose = boxes[:, -1] > 0
            if not loose.any() or total >= ceiling:
                return float(total)
            if not weights[loose].any(axis=1).all():
                break
            boxes, weights = boxes[loose], weights[loose]
            for _ in range(1 + (multiple > 1 or len(boxes) < self._few)):
                halves = self._halves(boxes, weights)
                if multiple == 1 and 2 * len(boxes) <= _PROBES:
                    boxes, weights = np.vstack(halves), np.tile(weights, (2, 1))
                else:
                    boxes, multiple = np.where(generator.random((len(boxes), 1)) < 0.5, *halves), 2 * multiple
        return math.inf

    def _enclose(self, boxes: Floats) -> tuple[Enclosed, Floats]:
        """Improve the bounds in place. Also return how much a cut across each side promises."""
        box, lower, upper = self._tube.claim.box, boxes[:, : self._n], boxes[:, self._n : -1]
        enclosed = self._tube.follow(lower, upper, self._budget, stops=not self._enough)
        boxes[:, -1] = np.minimum(boxes[:, -1], enclosed.upper)
        widths = (upper - lower)[:, self._tube.sides] / (box.upper - box.lower)[self._tube.sides]
        parts = enclosed.influence, widths
        linear, plain = (part / part.max(axis=1, initial=1e-300)[:, None] for part in parts)
        return enclosed, (linear + _WIDTH_WEIGHT * plain) * (widths > _NARROWEST)

    def _counterexamples(self, boxes: Floats, steps: int) -> Floats:
        """Return the middles of these boxes from which a simulation of so many steps fails."""
        claim, centers = self._tube.claim.lasting(steps), (boxes[:, : self._n] + boxes[:, self._n : -1]) / 2
        if self._tube.claim.returns:
            claim = self._tube.claim
        self._budget.spend(claim.simulation_work(len(centers)))
        return np.asarray(centers[np.isinf(claim.steps_needed(claim.run(claim.with_held_noise(centers))))])

    def _halves(self, boxes: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Cut each box across its side of greatest weight, and halve that weight in place."""
        rows, sides = np.arange(len(boxes)), weights.argmax(axis=1)
        weights[rows, sides] /= 2
        low = self._tube.sides[sides]
        left, right, high = boxes.copy(), boxes.copy(), self._n + low
        left[rows, high] = right[rows, low] = (boxes[rows, low] + boxes[rows, high]) / 2
        return left, right
