"""Hessians for a black box that has none, by a partitioned quasi-Newton method (Griewank and Toint, 1982).

Each output is an *element*, with a dense Hessian in the inputs that it reads. So the sparsity is kept, and
nothing that has been learnt depends on the multipliers. In a solve, each element starts from differences of
the Jacobian and then takes symmetric rank-one updates, which may be indefinite as its true Hessian may.
Differences are taken again where it predicts a step badly, or the steps become too short to learn from.
Outside a solve, as for the derivatives of a solution, they are always used.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints, distinct, groups, ranges, unequal_steps
from ...solvers.blocks import Sparsity
from .black_box import BlackBox
from .differences import STEP, rough_slopes, slopes
from .solve_memory import is_solving, solve_memory

# An update is skipped if the terms of its denominator cancel to this share. An angle would have units.
_CANCELLED = 1e-2
# Differences are taken again if a Hessian misses its gradient's change by this share of the terms,
_MISPREDICTED = 0.1
# and by more than this share of the gradient, which may be noise.
_NOISE = 1e-8
# The elements of one call may have this many entries in all, which is a dense Hessian of 4,000 inputs.
_MOST_ENTRIES = 16_000_000
# An output that reads more inputs than this is searched for those that it is linear or separable in.
_WIDE = 100
# That search moves inputs by this share of their sizes.
_PROBE = 1e-2

Jacobian = Callable[[Floats], Floats]


class _Elements(NamedTuple):
    """Elements of one width, with a row for each."""

    outputs: Ints
    #: Their inputs, and the entries of the Jacobian that are their gradients.
    inputs: Ints
    entries: Ints


@dataclass
class _Learnt:
    """Every array has a row for each point, which is one call in one lane."""

    x: Floats
    jacobians: Floats
    #: The largest value that each input has had.
    sizes: Floats
    #: Where differences were last taken.
    anchors: Floats
    #: For each width, by point, element and two inputs.
    hessians: list[Floats]


class QuasiNewton:
    """This estimates the second derivatives of some calls of one box, at the entries of its own `pattern`.

    Args:
        box: The box.
        jacobian: Gives its first derivatives at one point.
        pattern: The entries of those first derivatives.
    """

    def __init__(self, box: BlackBox, jacobian: Jacobian, pattern: Sparsity) -> None:
        self._jacobian, self._n_inputs = jacobian, box.n_inputs
        labels = pattern.rows if box.start is None else _elements_of_entries(jacobian, pattern, box.start)
        self._elements = list(_by_width(labels, pattern))
        if sum(item.inputs.size * item.inputs.shape[1] for item in self._elements) > _MOST_ENTRIES:
            raise ModelError(
                f"The {box.name} has no Hessian, and its outputs join too many inputs to estimate one. "
                "Give it second derivatives, or divide it."
            )
        keys = [np.empty(0, int)]
        for item in self._elements:
            rows, columns = (item.inputs[:, side] for side in np.tril_indices(item.inputs.shape[1]))
            keys.append((rows * box.n_inputs + columns).ravel())
        used, every = distinct(*keys), np.concatenate(keys)
        self.pattern = Sparsity(*np.divmod(used, box.n_inputs))
        places = used.searchsorted(every), np.arange(len(every))
        self._sum = scipy.sparse.csr_array((np.ones(len(every)), places), (len(used), len(every)))

    def __call__(self, x: Floats, jacobians: Floats, weights: Floats) -> Floats:
        """Return the Hessian of the weighted outputs. All the arrays have a row for each point."""
        parts = [np.empty((len(x), 0))]
        for item, hessians in zip(self._elements, self._hessians(x, jacobians), strict=True):
            triangles = hessians[:, :, *np.tril_indices(item.inputs.shape[1])]
            factors = weights[:, item.outputs, None]
            parts.append(np.where(factors == 0, 0.0, factors * triangles).reshape(len(x), -1))
        values: Floats = (self._sum @ np.hstack(parts).T).T
        return values

    def _hessians(self, x: Floats, jacobians: Floats) -> list[Floats]:
        """Return each element's Hessian at these points, after learning from the step to them."""
        notes = solve_memory().notes
        if (learnt := notes.get((self, len(x)))) is None:
            blank: list[Floats] = [
                np.zeros((len(x), *item.inputs.shape, item.inputs.shape[1])) for item in self._elements
            ]
            learnt = notes[self, len(x)] = _Learnt(x, jacobians, np.abs(x), x.copy(), blank)
            afresh = np.ones(len(x), bool)
        else:
            afresh = self._update(learnt, x, jacobians)
        for point in np.flatnonzero(afresh).tolist():
            self._take_differences(learnt, point)
        hessians: list[Floats] = learnt.hessians
        return hessians

    def _update(self, learnt: _Learnt, x: Floats, jacobians: Floats) -> Bools:
        """Learn from the step to these points, and mark those at which differences are due.

        For a step s that changes an element's gradient by y, its Hessian H misses by the residual r = y − Hs.
        The symmetric rank-one update then adds rrᵀ / rᵀs.
        """
        learnt.sizes = np.fmax(learnt.sizes, np.abs(x))
        steps, changes = x - learnt.x, jacobians - learnt.jacobians
        learnt.x, learnt.jacobians = x, jacobians
        is_short = (np.abs(steps) <= STEP * learnt.sizes).all(axis=1)
        has_moved = (np.abs(x - learnt.anchors) > STEP * learnt.sizes).any(axis=1)
        is_due = is_short & has_moved
        for item, hessians in zip(self._elements, learnt.hessians, strict=True):
            step, change = steps[:, item.inputs], changes[:, item.entries]
            residual = change - np.matvec(hessians, step)
            # Each entry is weighed by its input's step, so that the inputs' units cancel.
            missed, denominator = np.vecdot(np.abs(residual), np.abs(step)), np.vecdot(residual, step)
            terms = np.matvec(np.abs(hessians), np.abs(step)) + np.abs(change)
            allowed = _MISPREDICTED * terms + _NOISE * np.abs(jacobians[:, item.entries])
            is_due |= (missed > np.vecdot(allowed, np.abs(step))).any(axis=1) & ~is_short
            is_safe = (np.abs(denominator) > _CANCELLED * missed) & ~is_short[:, None]
            residual, denominator = residual[is_safe], denominator[is_safe, None]
            hessians[is_safe] += residual[:, :, None] * (residual / denominator)[:, None, :]
            is_due |= ~np.isfinite(hessians).all(axis=(1, 2, 3))
        return is_due

    def _take_differences(self, learnt: _Learnt, point: int) -> None:
        """Estimate every element's Hessian at one point afresh, from differences of the Jacobian."""
        x, sizes = learnt.x[point], learnt.sizes[point]
        learnt.anchors[point] = x
        differences = partial(rough_slopes, sizes=np.where(sizes > 0, sizes, 1.0)) if is_solving() else slopes
        for colour in range(self._colours.max(initial=-1) + 1):
            moved = self._colours == colour
            # An element has at most one input of each colour, and its gradient moves by that one's column.
            found = [np.nonzero(moved[item.inputs]) for item in self._elements]
            pairs = list(zip(self._elements, found, strict=True))
            entries = np.concatenate([item.entries[which].ravel() for item, (which, _) in pairs])
            by = np.concatenate([item.inputs[at].repeat(item.inputs.shape[1]) for item, at in pairs])
            gradients = partial(_picked, self._jacobian, entries)
            values = differences(gradients, x, learnt.jacobians[point, entries], moved, by)
            for hessians, (which, places) in zip(learnt.hessians, found, strict=True):
                own, values = np.split(values, [len(which) * hessians.shape[2]])
                hessians[point, which, places] = own.reshape(len(which), hessians.shape[2])
        for hessians in learnt.hessians:
            hessians[point] = (hessians[point] + hessians[point].swapaxes(1, 2)) / 2

    @cached_property
    def _colours(self) -> Ints:
        """A colour for each input, such that no element has two inputs of one colour. An unread one has -1.

        The inputs of one colour can then be moved together (Curtis, Powell and Reid, 1974).
        """
        rows, columns = self.pattern
        starts, colours = rows.searchsorted(np.arange(self._n_inputs + 1)), np.full(self._n_inputs, -1)
        for row in distinct(rows).tolist():
            taken = colours[columns[starts[row] : starts[row + 1] - 1]]
            colours[row] = np.bincount(taken, minlength=taken.max(initial=-1) + 2).argmin()
        return colours


def _picked(jacobian: Jacobian, entries: Ints, x: Floats) -> Floats:
    return jacobian(x)[entries]


def _elements_of_entries(jacobian: Jacobian, pattern: Sparsity, x: Floats) -> Ints:
    """Label each entry of the Jacobian with its element. Usually that is its output.

    In a wide output, an entry that no other input moves is an element by itself. A linear or separable
    objective of thousands of inputs then needs no dense matrix. Any two inputs differ in a bit of their
    numbers, so moving those with and without each bit tries every pair.
    """
    rows, columns = pattern
    is_alone = np.bincount(rows)[rows] > _WIDE
    if not is_alone.any():
        return rows
    steps = _PROBE * np.abs(unequal_steps(np.ones(len(x)))) * np.where(x == 0, 1.0, -x)
    # At zero, or where inputs are equal, products and differences of inputs would vanish by accident.
    x = x + steps
    at_x = jacobian(x)
    for bit in range(len(x).bit_length()):
        has_bit = (np.arange(len(x)) >> bit) % 2 == 1
        for moved in has_bit, ~has_bit:
            is_alone &= moved[columns] | np.isclose(jacobian(x + steps * moved), at_x, 1e-12, 0.0)
    return np.where(is_alone, rows.max() + 1 + np.arange(len(rows)), rows)


def _by_width(labels: Ints, pattern: Sparsity) -> Iterator[_Elements]:
    """Yield the elements in groups that have the same number of inputs."""
    order = labels.argsort(kind="stable")
    _, starts, widths = np.unique(labels[order], return_index=True, return_counts=True)
    for width, members in groups(widths):
        entries = order[ranges(starts[members], widths[members])].reshape(-1, width)
        yield _Elements(pattern.rows[entries[:, 0]], pattern.columns[entries], entries)
