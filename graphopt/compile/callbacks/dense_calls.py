"""Many calls of one chain of dense layers, with the sparse derivatives that a Newton step needs.

Each input of the chain acts on one *unit*, which is a layer's sum or one of the first layer's inputs, with a
*factor*: the signal that a weight multiplies, or else 1. So a derivative by an input is that by its unit
times its factor.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints, groups, ranges
from ...solvers.blocks import Sparsity
from ...solvers.dense_layers import UNIT_FUNCTIONS, ForwardPass
from .dense_layer import Chain

# More derivatives than this would take many gigabytes, with their indices and the chain rule's copies.
_MOST_DERIVATIVES = 10**8


class ChainPoints(NamedTuple):
    """The inputs with a row for each call and lane, and the weights with a row for each lane or for all."""

    inputs: Floats
    weights: Floats


class ChainCalls:
    """This does for calls of a chain what `Calls` does for a black box. The calls have the same weights."""

    def __init__(self, box: Chain, fixed: Bools, n_calls: int) -> None:
        self.box, self._varying, self._n_calls = box, np.flatnonzero(~fixed), n_calls
        #: Where the units of the inputs and of each layer begin. The signals are numbered alike.
        self._starts = np.cumsum([0, box.fan_in, *(shape.width for shape in box.shapes)])

    @cached_property
    def _units_and_factors(self) -> tuple[Ints, Ints]:
        """The unit and the factor of each input. The factor -1 stands for the number 1."""
        units, factors = [np.arange(self.box.fan_in)], [np.full(self.box.fan_in, -1)]
        for depth, (fan_in, width, _) in enumerate(self.box.shapes):
            own = self._starts[depth + 1] + np.arange(width)
            units += [own.repeat(fan_in), own]
            factors += [np.tile(self._starts[depth] + np.arange(fan_in), width), np.full(width, -1)]
        return np.concatenate(units), np.concatenate(factors)

    @cached_property
    def _early_and_last(self) -> tuple[Ints, list[Ints]]:
        """The varying inputs before the last layer, and for each output those of its own unit."""
        outputs = self._units_and_factors[0][self._varying] - self._starts[-2]
        by_output = dict(groups(np.maximum(outputs, -1)))
        early, *last = (self._varying[by_output.get(key, slice(0))] for key in range(-1, self.box.n_outputs))
        return early, [*last]

    @cached_property
    def jacobian_pattern(self) -> Sparsity:
        early, last = self._early_and_last
        counts = [len(early) + len(own) for own in last]
        _check_size(sum(counts) * self._n_calls)
        columns = np.concatenate([part for own in last for part in (early, own)])
        return Sparsity(np.arange(len(last)).repeat(counts), columns)

    @cached_property
    def hessian_pattern(self) -> Sparsity:
        """The entries of the lower triangle.

        Each input before the last layer meets all later ones, but the weights of different outputs never
        meet.
        """
        early, last = self._early_and_last
        counts = len(self._varying) - np.arange(len(early))
        curved = last if self.box.shapes[-1].activation else []
        _check_size((int(counts.sum()) + sum(len(own) ** 2 // 2 for own in curved)) * self._n_calls)
        pairs = [np.array([self._varying[ranges(np.arange(len(early)), counts)], early.repeat(counts)])]
        pairs += [own[np.array(np.tril_indices(len(own)))] for own in curved]
        return Sparsity(*np.hstack(pairs))

    def values(self, points: ChainPoints) -> Floats:
        return self._for_all(points, self.box.n_outputs, lambda forward, _: forward.outputs)

    def jacobians(self, points: ChainPoints, is_defined: Bools) -> Floats:
        outputs, inputs = self.jacobian_pattern
        units, factors = (part[inputs] for part in self._units_and_factors)

        def entries(forward: ForwardPass, _: slice) -> Floats:
            seeds = np.eye(self.box.n_outputs)[:, None]
            adjoints = np.concatenate(forward.adjoints(seeds), axis=2)
            return adjoints[outputs, :, units].T * _all_factors(forward)[:, factors]

        return np.where(is_defined[:, None], self._for_all(points, len(inputs), entries), 0.0)

    def hessians(self, points: ChainPoints, is_defined: Bools, weights: Floats) -> Floats:
        """Return the second derivatives of the weighted outputs, by forward mode over reverse mode.

        Each entry is the change in the gradient by its row's input, as the unit of its column's input moves.
        """
        (units, factors), (rows, columns) = self._units_and_factors, self.hessian_pattern
        moved, directions = np.unique(units[columns], return_inverse=True)
        seeds = np.split(np.arange(self._starts[-1]) == moved[:, None, None], self._starts[1:-1], axis=2)

        def entries(forward: ForwardPass, chosen: slice) -> Floats:
            adjoints, signals = forward.adjoints(weights[chosen]), _all_factors(forward)
            of_signals, of_adjoints = _changes(forward, weights[chosen], adjoints, seeds)
            found = of_adjoints[directions, :, units[rows]].T * signals[:, factors[rows]]
            found += np.hstack(adjoints)[:, units[rows]] * of_signals[directions, :, factors[rows]].T
            return found * signals[:, factors[columns]]

        return np.where(is_defined[:, None], self._for_all(points, len(rows), entries), 0.0)

    def _for_all(
        self, points: ChainPoints, size: int, evaluate: Callable[[ForwardPass, slice], Floats]
    ) -> Floats:
        """Return `size` numbers for each point, from one forward pass for each distinct set of weights."""
        _check_size(len(points.inputs) * size)
        found = np.empty((len(points.inputs), size))
        for weights, chosen in _sharing_weights(points) if size else ():
            found[chosen] = evaluate(ForwardPass(self.box.shapes, weights, points.inputs[chosen]), chosen)
        return found


def _sharing_weights(points: ChainPoints) -> Iterator[tuple[Floats, slice]]:
    """Yield all the points at once if the lanes' weights agree, and otherwise each lane's."""
    distinct = points.weights[:1] if (points.weights == points.weights[:1]).all() else points.weights
    for lane, weights in enumerate(distinct):
        yield np.ascontiguousarray(weights), slice(lane, None, len(distinct))


def _all_factors(forward: ForwardPass) -> Floats:
    """Return the signals that enter each layer, and last the number 1, with a row for each point."""
    return np.hstack([*forward.signals[:-1], np.ones((len(forward.outputs), 1))])


def _changes(
    forward: ForwardPass, of_outputs: Floats, adjoints: list[Floats], seeds: list[Bools]
) -> tuple[Floats, Floats]:
    """Return how the factors and the adjoints change, as (directions, points, units), as some units move."""
    n_directions, n_points = len(seeds[0]), len(of_outputs)
    of_signals, of_sums = [seeds[0] + np.zeros((n_points, 1))], []
    for matrix, slope, seed in zip(forward.matrices, forward.slopes, seeds[1:], strict=True):
        of_sums.append(of_signals[-1] @ matrix.T + seed)
        of_signals.append(of_sums[-1] * slope)
    of_adjoints, change, adjoint = [], np.zeros(1), of_outputs
    for depth in reversed(range(len(of_sums))):
        curvature = UNIT_FUNCTIONS[forward.shapes[depth].activation].curvature(forward.signals[depth + 1])
        of_adjoints.append(change * forward.slopes[depth] + adjoint * curvature * of_sums[depth])
        change, adjoint = (each @ forward.matrices[depth] for each in (of_adjoints[-1], adjoints[depth + 1]))
    of_factors = np.concatenate([*of_signals[:-1], np.zeros((n_directions, n_points, 1))], axis=2)
    return of_factors, np.concatenate([change, *of_adjoints[::-1]], axis=2)


def _check_size(count: int) -> None:
    if count > _MOST_DERIVATIVES:
        raise ModelError(
            f"Dense layers with this many free weights have {count:,} derivatives, "
            "too many for Newton steps. SchurSolver needs none if the weights are shared by scenarios "
            "whose equations determine all their other variables"
        )
