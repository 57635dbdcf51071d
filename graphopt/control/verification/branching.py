"""Branch and bound over a claim's box."""

import math
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from .budget import Budget
from .claims import NUMBERS_BESIDE_SYMBOLS, Claim
from .closed_loop import ClosedLoop

# A batch holds about so many numbers, enough to hide the cost of each NumPy call.
_BATCH_NUMBERS = 3e6
_SMALLEST_BATCH = 4
_LARGEST_BATCH = 4096
# A side narrower than this share of the whole box's is not cut, since rounding would decide.
_NARROWEST = 1e-12
# This bounds the memory of the boxes that wait.
_MOST_BOXES = 2_000_000
# After this share of its budget, a proof goes on only if so many times the rest could finish it.
_REVIEW_SHARE = 0.1
_OPTIMISM = 16
# The number of boxes from which that is estimated.
_PROBES = 64


class Bound(NamedTuple):
    """What branch and bound has shown of a claim."""

    #: No excess is larger, over the whole box.
    upper: float
    boxes: int
    #: Initial states that a simulation shows not to meet the claim.
    counterexamples: Floats


class Branching:
    """A box is a row: its lower corner, its upper corner, and last the best bound that is known for it."""

    def __init__(self, claim: Claim, budget: Budget, enough: float = 0.0) -> None:
        """A box whose bound is at most `enough` is settled. If that is 0, counterexamples end the work."""
        self._claim, self._budget, self._enough = claim, budget, enough
        box = claim.box
        self._loop, self._n = ClosedLoop(claim.problem, claim.controller), len(box.names)
        symbols = len(box.free) + min(claim.steps, 4) * (box.n_states + len(claim.problem.inputs))
        numbers = self._loop.size * (symbols + NUMBERS_BESIDE_SYMBOLS)
        self._batch = int(np.clip(_BATCH_NUMBERS / numbers, _SMALLEST_BATCH, _LARGEST_BATCH))

    def run(self) -> Bound:
        """Enclose and split boxes, the worst first, until all are settled or the budget is spent."""
        claim, box, n, batch = self._claim, self._claim.box, self._n, self._batch
        pending = np.tile(np.concatenate([box.lower, box.upper, [np.inf]]), (len(box.profiles), 1))
        if len(pending) > 1:
            # There is a box for each profile, whose number is the last column.
            pending[:, n - 1] = pending[:, 2 * n - 1] = range(len(pending))
        settled, count, found = -np.inf, 0, np.empty((0, n))
        # The rate is the most boxes that a batch has enclosed, for each share of the budget that it used.
        budget, reviewed, rate = self._budget, False, 0.0
        while 0 < len(pending) < _MOST_BOXES and not len(found) and not budget.exhausted:
            if (
                not reviewed
                and budget.share_used > _REVIEW_SHARE
                and len(pending) >= batch
                and not self._enough
            ):
                reviewed = True
                if self._is_hopeless(pending, _OPTIMISM * rate * (1 - budget.share_used)):
                    break
            pending = pending[np.argsort(-pending[:, -1], kind="stable")]
            # A pass takes the worst quarter, in whole batches.
            n_chosen = math.ceil(len(pending) / (4 * batch)) * batch
            chosen, rest = pending[:n_chosen], [pending[n_chosen:]]
            # While boxes are few, each is cut several times, so that the next batch is full.
            splits = int(np.clip(np.log2(batch / len(pending)), 1, 6))
            for boxes in np.array_split(chosen, math.ceil(len(chosen) / batch)):
                if len(found) or budget.exhausted:
                    rest.append(boxes)
                    continue
                used_before = budget.share_used
                weights = self._enclose(boxes)
                loose = boxes[:, -1] > self._enough
                if loose.any() and not self._enough:
                    centers = (boxes[loose, :n] + boxes[loose, n:-1]) / 2
                    found = centers[np.isinf(claim.steps_needed(claim.run(centers)))]
                    budget.spend(claim.simulation_work(len(centers)))
                loose &= weights.any(axis=1)
                settled = max(settled, boxes[~loose, -1].max(initial=-np.inf))
                count += len(boxes)
                if (used := budget.share_used - used_before) > 0:
                    rate = max(rate, len(boxes) / used)
                boxes, weights = boxes[loose], weights[loose]
                for _ in range(splits if len(boxes) else 0):
                    boxes, weights = np.vstack(self._halves(boxes, weights)), np.tile(weights, (2, 1))
                rest.append(boxes)
            pending = np.vstack(rest)
        return Bound(float(max(settled, pending[:, -1].max(initial=-np.inf))), count, found)

    def _enclose(self, boxes: Floats) -> Floats:
        """Improve the bounds in place, and return how much a cut across each free side promises."""
        box, lower, upper = self._claim.box, boxes[:, : self._n], boxes[:, self._n : -1]
        bounds, influence, work = self._claim.enclose(self._loop, lower, upper)
        self._budget.spend(work)
        boxes[:, -1] = np.minimum(boxes[:, -1], bounds)
        widths = (upper - lower)[:, box.free] / (box.upper - box.lower)[box.free]
        # A side can matter through its curvature alone, so its width counts too.
        linear, plain = (part / part.max(axis=1, initial=1e-300)[:, None] for part in (influence, widths))
        return np.asarray((linear + 0.2 * plain) * (widths > _NARROWEST))

    def _halves(self, boxes: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Cut each box across its side of greatest weight, and halve that weight in place."""
        rows, sides = np.arange(len(boxes)), weights.argmax(axis=1)
        weights[rows, sides] /= 2
        low = self._claim.box.free[sides]
        left, right, high = boxes.copy(), boxes.copy(), self._n + low
        left[rows, high] = right[rows, low] = (boxes[rows, low] + boxes[rows, high]) / 2
        return left, right

    def _is_hopeless(self, pending: Floats, affordable: float) -> bool:
        """Return whether most boxes would still be loose if the pending ones were cut into so many."""
        generator = np.random.default_rng(0)
        boxes = pending[generator.integers(len(pending), size=min(_PROBES, self._batch))]
        weights = self._enclose(boxes)
        for _ in range(int(np.log2(max(1.0, affordable / len(pending))))):
            boxes = np.where(generator.random((len(boxes), 1)) < 0.5, *self._halves(boxes, weights))
        self._enclose(boxes)
        return bool((boxes[:, -1] > 0).mean() > 0.5)
