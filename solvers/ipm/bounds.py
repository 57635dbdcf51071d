"""The finite bounds as one list, lower ones first, with the barrier on them and their multipliers z."""

from typing import NamedTuple

import numpy as np
from numba import types

from ..arrays import Bools, Floats
from ..comm import Communicator
from ..kernel_cache import cached_njit
from .selection import ANY_VECTOR, VECTOR, Selection, as_vector

# Pulls variables with one bound towards it, so that the barrier cannot push them to infinity.
_ONE_SIDED_PULL = 1e-5
_MULTIPLIER_DRIFT = 1e10
_LARGE_BOUND = 1e-3


class Move(NamedTuple):
    """A step in all the unknowns, and how far it can go in the primal ones and in z."""

    dw: Floats
    dy: Floats
    slack_change: Floats
    dz: Floats
    longest: float
    longest_dual: float
    #: Of `Bounds.barrier_terms`.
    barrier_slope: float


class Bounds:
    def __init__(self, comm: Communicator, lower: Floats, upper: Floats, owned: Bools) -> None:
        has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
        self._comm = comm
        indices = np.append(np.flatnonzero(has_lower), np.flatnonzero(has_upper))
        #: Gives the slacks' change along a step.
        self.selection = Selection(indices, int(has_lower.sum()))
        self._offsets = np.append(-lower[has_lower], upper[has_upper])
        # Beside a large bound, the slack that the barrier asks for may round to zero.
        self._coarse = np.flatnonzero(np.abs(self._offsets) > _LARGE_BOUND)
        self._resolutions = np.spacing(np.abs(self._offsets[self._coarse]))
        self._foreign = np.flatnonzero(~owned[indices])
        self._pulls = has_lower.astype(np.int8) - has_upper
        self._one_sided = np.flatnonzero((self._pulls != 0)[indices] & owned[indices])
        #: Over all ranks.
        self.count = comm.sum(len(indices) - len(self._foreign))

    def total(self, values: Floats) -> float:
        return self._comm.sum(float(values.sum() - values[self._foreign].sum()))

    def dot(self, a: Floats, b: Floats) -> float:
        return self._comm.sum(float(a @ b - a[self._foreign] @ b[self._foreign]))

    def slacks(self, w: Floats) -> Floats:
        slacks = self.selection.times(w, self._offsets)
        slacks[self._coarse] = np.maximum(slacks[self._coarse], self._resolutions)
        return slacks

    def barrier_terms(self, slacks: Floats) -> float:
        return self._pull(slacks) - self.total(np.log(slacks))

    def _pull(self, slacks: Floats) -> float:
        return _ONE_SIDED_PULL * self._comm.sum(float(slacks[self._one_sided].sum()))

    def barrier_descent(self, slacks: Floats, mu: float, targets: Floats | float) -> Floats:
        """Minus the barrier's gradient, with `targets` as the weights of the logarithms."""
        return self.selection.add_to(self._pulls * (-mu * _ONE_SIDED_PULL), targets, slacks)

    def move(
        self, dw: Floats, dy: Floats, slacks: Floats, z: Floats, mu: float, targets: Floats | float
    ) -> Move:
        """Complete a Newton step that aims each slack × z at its target. It keeps a fraction of each."""
        change, dz = self.selection.times(dw), np.empty(len(z))
        primal, dual, growth = _complete(change, slacks, z, as_vector(targets, len(z)), dz)
        primal, dual = self._comm.max(primal), self._comm.max(dual)
        foreign = float((change[self._foreign] / slacks[self._foreign]).sum())
        slope = self._pull(change) - self._comm.sum(growth - foreign)
        fraction = max(0.99, 1 - mu)
        return Move(
            dw, dy, change, dz, fraction / max(fraction, primal), fraction / max(fraction, dual), slope
        )

    def multipliers_after(self, move: Move, z: Floats, slacks: Floats, mu: float) -> Floats:
        """Kept within a wide range of μ / slack, for the slacks that the move led to."""
        moved = move.longest_dual * move.dz
        moved += z
        products = moved * slacks
        low, high = mu / _MULTIPLIER_DRIFT, mu * _MULTIPLIER_DRIFT
        if products.min(initial=mu) < low or products.max(initial=mu) > high:
            np.clip(moved, low / slacks, high / slacks, out=moved)
        return moved


@cached_njit(
    types.UniTuple(types.float64, 3)(VECTOR, VECTOR, VECTOR, ANY_VECTOR, VECTOR),
    error_model="numpy",
)
def _complete(
    change: Floats, slacks: Floats, z: Floats, targets: Floats, dz: Floats
) -> tuple[float, float, float]:
    """Fills in dz. Returns the largest relative falls of a slack and of a z, and Σ change / slack."""
    primal = dual = growth = 0.0
    for k in range(len(z)):
        inverse = 1 / slacks[k]
        relative = change[k] * inverse
        dz[k] = targets[k] * inverse - z[k] * (1 + relative)
        growth += relative
        if -relative > primal:
            primal = -relative
        if -dz[k] > dual * z[k]:
            dual = -dz[k] / z[k]
    return primal, dual, growth
