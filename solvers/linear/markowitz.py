"""Pivots that are paired and ordered together, by eliminating a KKT matrix's Jacobian numerically.

A matching can pair a constraint only with a variable that it reads. But once a grid's flows are eliminated,
each bus's balance reads its angle, and that pair is both sparser and more stable than any of the first. So
this follows the elimination, as Markowitz (1957) does, and always takes the pivot with the fewest neighbours
among those whose slope is large enough. It costs several times a matching and an ordering.
"""

from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..arrays import Bools, Floats, Ints
from ..kernel_cache import cached_njit
from .ordering import Elimination, TooMuchFill

#: The kinds of index. An inequality and a slack have a diagonal entry of their own, and need no partner.
VARIABLE, EQUALITY, SLACK, INEQUALITY = range(4)

# A pivot is at least this share of its row's largest slope,
_CONSTANT_THRESHOLD = 1e-5
# or this share if the slope varies, since it may shrink during the solve.
_VARYING_THRESHOLD = 0.3
# A slope that varies could vanish later, so such a pair counts as having this many more neighbours.
_VARYING_PENALTY = 2
# A slope that falls to this share of its terms has cancelled.
_CANCELLED = 1e-10
# Stands in for a slope that is zero for now, so that its pair is a last resort.
_NO_SLOPE = 1e-30
# These stand in for a partner: the index is a pivot by itself, or it must wait for its neighbours.
_ALONE, _WAITS = -1, -2


class Pivots(NamedTuple):
    """The pairs, and the order in which to eliminate them."""

    #: As in `EliminationPlan`.
    leaders: Ints
    order: Elimination
    #: The equalities that seem to depend on others, and so may have a pivot of zero.
    dependent: Bools


def markowitz_pivots(
    kinds: Ints, rows: Ints, columns: Ints, slopes: Floats, varies: Bools, most_steps: float
) -> Pivots:
    """Choose pivots for a matrix, given the distinct entries below its diagonal. Variables come first.

    `slopes` has the values of the Jacobian's entries, and `varies` marks those that may change.

    Raises:
        TooMuchFill: If that takes more than `most_steps` steps.
    """
    size = len(kinds)
    slopes = np.where((kinds[rows] == EQUALITY) & (kinds[columns] == VARIABLE), slopes + _NO_SLOPE, 0.0)
    order = np.argsort(owners := np.append(rows, columns), kind="stable")
    lists = (np.append(columns, rows)[order], np.tile(slopes, 2)[order], np.tile(varies, 2)[order])
    starts = owners[order].searchsorted(np.arange(size + 1))
    places, is_regular, entries = _follow_elimination(kinds, starts, *lists, float(most_steps))
    if places.min() < 0:
        raise TooMuchFill
    firsts = np.unique(places, return_index=True)[1]
    below = np.argsort(np.argsort(places, kind="stable"))[entries[1::2]]
    elimination = Elimination(
        places[np.sort(firsts)], *np.divmod(np.sort(entries[0::2] * size + below), size)
    )
    return Pivots(firsts[places], elimination, (kinds == EQUALITY) & ~is_regular)


@njit(error_model="numpy")
def _best_pivot(
    index: int,
    kinds: Ints,
    spans: Ints,
    neighbours: Ints,
    slopes: Floats,
    varies: Bools,
    marks: Ints,
) -> tuple[int, int]:
    """The entry of an index's list that has its best partner, or `_ALONE` or `_WAITS`, and the cost."""
    start, stop = spans[index, 0], spans[index, 1]
    best, least, steepest, is_ready = _ALONE, len(kinds) + _VARYING_PENALTY, 0.0, True
    for entry in range(start, stop):
        marks[neighbours[entry]] = 1
    for entry in range(start, stop):
        other = neighbours[entry]
        # Without a partner, it needs the diagonal entry that these neighbours will leave.
        if kinds[other] == (INEQUALITY if kinds[index] == VARIABLE else SLACK) and kinds[index] <= EQUALITY:
            is_ready = False
        if slopes[entry] == 0:
            continue
        best = _WAITS if best == _ALONE else best
        row, largest = max(index, other), 0.0
        for at in range(spans[row, 0], spans[row, 1]):
            largest = max(largest, abs(slopes[at]))
        share = abs(slopes[entry]) / largest
        if share < (_VARYING_THRESHOLD if varies[entry] else _CONSTANT_THRESHOLD):
            continue
        cost = stop - start - 2 + _VARYING_PENALTY * varies[entry]
        for at in range(spans[other, 0], spans[other, 1]):
            cost += 1 - marks[neighbours[at]]
        if cost < least or (cost == least and share > steepest):
            best, least, steepest = entry, cost, share
    for entry in range(start, stop):
        marks[neighbours[entry]] = 0
    if best == _ALONE:
        return _ALONE if is_ready else _WAITS, stop - start
    return best, least


@cached_njit(error_model="numpy")
def _follow_elimination(
    kinds: Ints, starts: Ints, neighbours: Ints, slopes: Floats, varies: Bools, most_steps: float
) -> tuple[Ints, Bools, Ints]:
    """Each index's place, whether it is regular, and the factor's entries as a place and an index in turn.

    Some places are left at -1 if the steps run out.
    """
    n = len(kinds)
    # Where each index's list starts and stops, and where its room ends. One that outgrows it moves to `free`.
    spans, free = np.empty((n, 3), np.int64), len(neighbours)
    places, marks, found_at = np.full(n, -1), np.full(n, 0), np.full(n, -1)
    # An equality is regular once a slack has left it a diagonal entry, or it has a partner.
    is_regular = np.zeros(n, np.bool_)
    # For each member of the pivot's clique: its slope to the pivot, and whether that varies.
    clique, ties, tie_varies = np.full(n, 0), np.zeros(n), np.zeros(n, np.bool_)
    # The heap has a lower bound on each index's cost. Only its latest ticket counts.
    tickets, n_tickets, heap, entries = np.full(n, 0), n, [(0, 0, 0)][:0], [0][:0]
    for index in range(n):
        spans[index, 0], tickets[index] = starts[index], index
        spans[index, 1] = spans[index, 2] = starts[index + 1]
        heappush(heap, (starts[index + 1] - starts[index] - 1, index, index))
    place = steps = 0
    while heap and steps <= most_steps:
        bound, ticket, index = heappop(heap)
        if places[index] >= 0 or ticket != tickets[index]:
            continue
        best, cost = _best_pivot(index, kinds, spans, neighbours, slopes, varies, marks)
        if best == _WAITS:
            continue
        if cost > bound:
            heappush(heap, (cost, ticket, index))
            continue
        partner, pivot, pivot_varies = index, 0.0, False
        if best != _ALONE:
            partner, pivot, pivot_varies = neighbours[best], slopes[best], varies[best]
        places[index] = places[partner] = place
        row = max(index, partner)
        passes_diagonal = is_regular[row]
        is_regular[row] |= abs(pivot) > _NO_SLOPE**0.5
        size = 0
        for side in (index, partner):
            for entry in range(spans[side, 0], spans[side, 1]):
                other = neighbours[entry]
                if places[other] < 0 and not marks[other]:
                    marks[other], clique[size], ties[other] = 1, other, 0.0
                    size += 1
                if pivot != 0 and slopes[entry] != 0:
                    ties[other], tie_varies[other] = slopes[entry], varies[entry] or pivot_varies

        for member in clique[:size]:
            start, stop = spans[member, 0], spans[member, 1]
            if stop + size > spans[member, 2]:
                spans[member, 0], spans[member, 2] = free, free + 2 * (stop - start + size)
                free = spans[member, 2]
                neighbours, slopes, varies = (
                    _grown(neighbours, free),
                    _grown(slopes, free),
                    _grown(varies, free),
                )
            marks[member], end = 0, spans[member, 0]
            for entry in range(start, stop):
                other = neighbours[entry]
                if places[other] < 0:
                    neighbours[end], slopes[end], varies[end] = other, slopes[entry], varies[entry]
                    found_at[other] = end
                    end += 1
            for other in clique[:size]:
                if other != member and found_at[other] < 0:
                    neighbours[end], slopes[end], varies[end], found_at[other] = other, 0.0, False, end
                    end += 1
                if kinds[other] != kinds[member] and ties[other] != 0 and ties[member] != 0:
                    entry, change = found_at[other], ties[other] * ties[member] / pivot
                    slope = slopes[entry] - change
                    slopes[entry] = slope if abs(slope) > _CANCELLED * abs(change) else 0.0
                    varies[entry] |= tie_varies[other] or tie_varies[member]
            for entry in range(spans[member, 0], end):
                found_at[neighbours[entry]] = -1
            is_regular[member] |= kinds[index] == SLACK or (passes_diagonal and ties[member] != 0)
            spans[member, 1], tickets[member], degree = end, n_tickets, end - spans[member, 0]
            heappush(heap, (degree - 1, n_tickets, member))
            entries.append(place)
            entries.append(member)
            n_tickets, steps = n_tickets + 1, steps + degree
        place += 1
    return places, is_regular, np.array(entries)


@njit
def _grown[T: np.generic](values: NDArray[T], length: int) -> NDArray[T]:
    """The array, or a longer copy if it is shorter than this."""
    if length <= len(values):
        return values
    longer = np.empty(2 * length, values.dtype)
    for i in range(len(values)):
        longer[i] = values[i]
    return longer
