"""The finite bounds as one list, lower ones first, with the barrier on them and their multipliers z."""

from typing import Any

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..jit.functions import jitable
from ..jit.structs import Indices, Struct, Vector
from ..jit.vectors import add_at, add_multiple_at, each, take_multiple, where
from .ranks import Owned, Ranks

# Pulls variables with one bound towards it, so that the barrier cannot push them to infinity.
_ONE_SIDED_PULL = 1e-5
# A multiplier stays within this factor of μ / slack, which is IPOPT's `kappa_sigma`.
_MULTIPLIER_DRIFT = 1e10
# From this size of a bound on, its slack is kept above the bound's own rounding.
_LARGE_BOUND = 1e-3
# A lengthened step may overshoot this share of the bounds,
_OVERSHOT_SHARE = 0.02
# and goes at most this share of the way to the rest.
_LENGTHENED_FALL = 0.9
_SHORTENING = 0.85  # between the lengths that are tried
# A slack or a multiplier that would fall below this share of its value has been overshot.
_OVERSHOT = 0.005
# It is held at this share instead, so that it does not block the next step.
_HELD = 0.3


class Selection(Struct):
    """A matrix that places bounds or slacks. Row k has one entry, which is `signs[k]`, at `indices[k]`."""

    indices: Indices
    signs: Vector
    _n_positive: int

    def __init__(self, positive: Ints, negative: Ints) -> None:
        self.indices = np.concatenate([positive, negative])
        self.signs, self._n_positive = np.ones(len(self.indices)), len(positive)
        self.signs[len(positive) :] = -1.0

    def times(self, vector: Floats, out: Floats) -> None:
        n = self._n_positive
        take_multiple(out[:n], 1.0, vector, self.indices[:n])
        take_multiple(out[n:], -1.0, vector, self.indices[n:])

    def add_to(self, out: Floats, factor: float, values: Floats) -> None:
        """Add a multiple of the transpose's product with the values."""
        n, end = self._n_positive, len(self.indices)
        add_multiple_at(out, self.indices[:n], factor, values[:n])
        add_multiple_at(out, self.indices[n:], -factor, values[n:end])


class Move(Struct):
    """A step in all the unknowns, and how far it can go in the primal ones and in z."""

    dw: Vector
    dy: Vector
    slack_change: Vector
    dz: Vector
    longest: float
    longest_dual: float
    #: Whether those lengths overshoot a few bounds, by `Bounds.lengthen`.
    overshoots: bool
    overshoots_dual: bool
    #: Of `Bounds.barrier_terms`.
    barrier_slope: float

    def __init__(self, size: int, n_rows: int, n_bounds: int) -> None:
        self.dw, self.dy = np.empty(size), np.empty(n_rows)
        self.slack_change, self.dz = np.empty(n_bounds), np.empty(n_bounds)


class Bounds(Struct):
    """Which bounds are finite is settled when it is made. Their values are given to `place`."""

    #: Gives the slacks' change along a step.
    selection: Selection
    owned: Owned
    #: For any caller's intermediate values, one for each bound.
    scratch: Vector
    #: The factor on μ for each bound. Their mean is 1, and unless the NLP has weights, so is each.
    weights: Vector
    is_weighted: bool
    _offsets: Vector
    _least_slacks: Vector
    _pulls: Vector

    def __init__(self, ranks: Ranks, has_lower: Bools, has_upper: Bools, is_owned: Bools) -> None:
        self.selection = Selection(has_lower.nonzero()[0], has_upper.nonzero()[0])
        indices = self.selection.indices
        self.owned, self._pulls = (
            Owned(ranks, is_owned[indices]),
            _ONE_SIDED_PULL * (has_lower ^ has_upper)[indices],
        )
        self.scratch, self._offsets, self._least_slacks = np.empty((3, len(indices)))
        self.weights, self.is_weighted = np.ones(len(indices)), False

    def weigh(self, weights: Floats) -> None:
        """Given a weight for each unknown."""
        own = weights[self.selection.indices]
        if self.owned.count:
            self.weights[:], self.is_weighted = own * self.owned.count / self.owned.total(own), True

    def place(self, lower: Floats, upper: Floats) -> None:
        indices, signs = self.selection.indices, self.selection.signs
        for k in each(signs):
            self._offsets[k] = where(signs[k] > 0, -lower[indices[k]], upper[indices[k]])
            # Beside a large bound, the slack that the barrier asks for may round to zero.
            size = np.abs(self._offsets[k])
            self._least_slacks[k] = where(size > _LARGE_BOUND, np.spacing(size), 0.0)

    def find_slacks(self, w: Floats, slacks: Floats) -> None:
        self.selection.times(w, slacks)
        for k in each(slacks):
            slacks[k] = np.maximum(slacks[k] + self._offsets[k], self._least_slacks[k])

    def barrier_terms(self, slacks: Floats) -> float:
        pull = self.owned.dot(self._pulls, slacks)
        if not self.is_weighted:
            return pull - self.owned.total_of_logarithms(slacks)
        for k in each(slacks):
            self.scratch[k] = np.log(slacks[k])
        return pull - self.owned.dot(self.weights, self.scratch)

    def add_barrier_descent(self, out: Floats, slacks: Floats, mu: float, targets: Floats) -> None:
        """Subtract the barrier's gradient, with `targets` as the weights of the logarithms."""
        for k in each(slacks):
            self.scratch[k] = targets[k] / slacks[k] - mu * self._pulls[k]
        self.selection.add_to(out, 1.0, self.scratch)

    def add_curvature(self, out: Floats, slacks: Floats, z: Floats) -> None:
        """Add Σ, which is each bound's multiplier over its slack."""
        for k in each(slacks):
            self.scratch[k] = z[k] / slacks[k]
        add_at(out, self.selection.indices, self.scratch)

    def complete(self, move: Move, slacks: Floats, z: Floats, mu: float, targets: Floats) -> None:
        """Complete a Newton step that aims each slack × z at its target. It keeps a fraction of each."""
        change, dz, relative, ranks = move.slack_change, move.dz, self.scratch, self.owned.ranks
        self.selection.times(move.dw, change)
        for k in each(z):
            relative[k] = change[k] / slacks[k]
            dz[k] = targets[k] / slacks[k] - z[k] * (1 + relative[k])
        growth = self.owned.dot(self.weights, relative) if self.is_weighted else self.owned.total(relative)
        move.barrier_slope = self.owned.dot(self._pulls, change) - growth
        for k in each(z):
            relative[k] = np.minimum(relative[k], 0.0)
        move.longest = _longest_step(ranks.norm(relative), mu)
        for k in each(z):
            relative[k] = np.minimum(dz[k] / z[k], 0.0)
        move.longest_dual = _longest_step(ranks.norm(relative), mu)
        move.overshoots, move.overshoots_dual = False, False

    def lengthen(self, move: Move, slacks: Floats, z: Floats) -> None:
        """Let a complete move go past the few bounds that block it. Those entries will be held back.

        Among many scenarios, some always change their active sets, and the rest need not wait for them. What
        is held back leaves a residual in its own scenario, which the next step removes.
        """
        relative = self.scratch
        for k in each(z):
            relative[k] = move.slack_change[k] / slacks[k]
        primal = self._longest_for_most(relative, move.longest)
        for k in each(z):
            relative[k] = move.dz[k] / z[k]
        dual = self._longest_for_most(relative, move.longest_dual)
        move.overshoots, move.overshoots_dual = primal > move.longest, dual > move.longest_dual
        move.longest, move.longest_dual = primal, dual

    def _longest_for_most(self, relative: Floats, for_all: float) -> float:
        length, most = 1.0, _OVERSHOT_SHARE * self.owned.count
        while length > for_all and self.owned.count_below(relative, -_LENGTHENED_FALL / length) > most:
            length *= _SHORTENING
        return max(length, for_all)

    def hold_back(self, w: Floats, move: Move, length: float, slacks: Floats) -> None:
        """Bring the end of a step from these slacks back inside the bounds that it overshoots."""
        for k in each(slacks):
            moved = slacks[k] + length * move.slack_change[k]
            self.scratch[k] = _held(moved, slacks[k], _OVERSHOT) - moved
        self.selection.add_to(w, 1.0, self.scratch)

    def find_multipliers(self, move: Move, z: Floats, slacks: Floats, mu: float, moved: Floats) -> None:
        """They are kept within a wide range of μ / slack, for the slacks that the move led to."""
        length, least = move.longest_dual, _OVERSHOT if move.overshoots_dual else -np.inf
        for k in each(z):
            central, value = mu / slacks[k], _held(z[k] + length * move.dz[k], z[k], least)
            moved[k] = np.minimum(
                np.maximum(value, central * (1 / _MULTIPLIER_DRIFT)), central * _MULTIPLIER_DRIFT
            )


@jitable
def _held(moved: Any, before: Any, least_share: float) -> Any:
    return where(moved < least_share * before, _HELD * before, moved)


@jitable
def _longest_step(fall: float, mu: float) -> float:
    """The step length that keeps a fraction of a value, if a full step has this relative fall."""
    fraction = max(0.99, 1 - mu)
    return fraction / fall if fall > fraction else 1.0
