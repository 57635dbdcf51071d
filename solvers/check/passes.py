"""The check's operations on whole vectors, in Python and in kernels.

In Python a vector may be spread over ranks, or be a matrix with a column for each program, so a reduction
gives an array. A kernel judges one program on one rank, and gets a number.
"""

from typing import Any

import numpy as np

from ..arrays import N_DIRECTIONS, Floats, largest, unequal_steps
from ..comm import Communicator
from ..jit.functions import in_kernels, jitable
from ..jit.vectors import each, total, where
from .evaluation import Evaluation

_DIRECTIONS = unequal_steps(np.ones(N_DIRECTIONS))


def blank(point: Evaluation, like: Floats) -> Floats:
    """A new vector, which is still to be filled in."""
    return np.empty(like.shape)


@in_kernels(blank)
def _blank(point: Any, like: Floats) -> Any:
    return point.blank(len(like))


@jitable
def magnitudes(point: Evaluation, values: Floats) -> Floats:
    result = blank(point, values)
    for i in each(values):
        result[i] = np.abs(values[i])
    return result


def varied(point: Evaluation, sizes: Floats) -> Floats:
    """As `unequal_steps`."""
    return unequal_steps(sizes)


@in_kernels(varied)
def _varied(point: Any, sizes: Floats) -> Any:
    steps = point.blank(len(sizes))
    for i in range(len(sizes)):
        steps[i] = sizes[i] * _DIRECTIONS[i % N_DIRECTIONS]
    return steps


@jitable
def finite(values: Any) -> Any:
    """With zero in place of NaN and infinity."""
    return where(np.abs(values) < np.inf, values, 0.0)


def sum_of(point: Evaluation, values: Floats) -> Any:
    return point.nlp.comm.add_up(np.atleast_1d(values.sum(axis=0, dtype=float)))


@in_kernels(sum_of)
def _sum_of(point: Any, values: Floats) -> float:
    return total(values)


def largest_of(point: Evaluation, values: Floats) -> Any:
    """Of values that are not negative. It is infinite if one is NaN."""
    found = np.atleast_1d(values.max(axis=0, initial=0.0))
    return -point.nlp.comm.least(np.where(np.isnan(found), -np.inf, -found))


@in_kernels(largest_of)
def _largest_of(point: Any, values: Floats) -> float:
    found = largest(values)
    return found if found < np.inf else np.inf


def has_any(point: Evaluation, values: Floats) -> bool:
    """Whether any value of any program is not zero."""
    return point.nlp.comm.any(bool(values.any()))


@in_kernels(has_any)
def _has_any(point: Any, values: Floats) -> bool:
    return largest(values) != 0


def has_values(point: Evaluation) -> bool:
    """Whether all the functions of all the programs are defined."""
    return not point.nlp.comm.any(not np.isfinite(np.sum(point.objective) + point.constraints.sum()))


@in_kernels(has_values)
def _has_values(point: Any) -> bool:
    return bool(np.isfinite(point.objective + total(point.constraints)))


def median(comm: Communicator, values: Floats) -> Floats:
    """The lower median of each column's finite values, and the least of those over the ranks."""
    ordered = np.sort(np.reshape(values, (len(values), *(values.shape[1:] or (1,)))), axis=0)
    if not len(ordered):
        return comm.least(np.full(ordered.shape[1], np.inf))
    middle = np.maximum(0, (np.isfinite(ordered).sum(axis=0) - 1) // 2)
    return comm.least(np.fmin(ordered[middle, np.arange(len(middle))], np.inf))


def median_of(point: Evaluation, values: Floats) -> Any:
    return median(point.nlp.comm, values)


@in_kernels(median_of)
def _median_of(point: Any, values: Floats) -> float:
    """Hoare's selection, with passes that have no branch to mispredict."""
    kept, count = point.blank(len(values)), 0
    for value in values:
        kept[count] = value
        count += value < np.inf
    rank, below = (count - 1) // 2, point.blank(count)
    while count:
        pivot, n_below, n_above = kept[count // 2], 0, 0
        for i in range(count):
            value = kept[i]
            below[n_below], kept[n_above] = value, value
            n_below, n_above = n_below + (value < pivot), n_above + (value > pivot)
        if rank < n_below:
            kept, below, count = below, kept, n_below
        elif rank >= count - n_above:
            rank, count = rank - (count - n_above), n_above
        else:
            return pivot  # type: ignore[no-any-return]
    return np.inf
