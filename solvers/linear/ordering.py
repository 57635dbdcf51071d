"""An order of elimination with little fill, and the pattern of the factor in that order.

It is approximate minimum degree (Amestoy, Davis and Duff, 1996), without supervariables. An eliminated
vertex stays in the graph as an *element*, which stands for the clique of its remaining neighbours. That
clique is the vertex's column of the factor, so the pattern comes at no further cost.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Ints, distinct
from ..jit.kernels import kernel, kernel_part

# A vertex with more neighbours than this times the root of the graph's size is simply put last, since
# keeping its degree would take quadratic time.
_DENSE_DEGREE = 10
_VARIABLE, _DENSE, _ELEMENT, _ABSORBED = range(4)
_BEFORE, _AFTER = range(2)


class TooMuchFill(Exception):
    """The factor is dense enough for a supernodal solver to do better."""


class Elimination(NamedTuple):
    """Each vertex's place in the order, and the places of the factor's entries below its diagonal."""

    places: Ints
    #: Sorted by column, and then by row.
    columns: Ints
    rows: Ints


def eliminate(widths: Ints, rows: Ints, columns: Ints, most_products: float = np.inf) -> Elimination:
    """Order a graph whose vertices stand for `widths` indices each. Edges may repeat, in either direction.

    Raises:
        TooMuchFill: As soon as factoring is seen to take more multiplications than `most_products`.
    """
    size, apart = len(widths), rows != columns
    rows, columns = rows[apart], columns[apart]
    owners, neighbours = np.divmod(distinct(rows * size + columns, columns * size + rows), size)
    starts = owners.searchsorted(np.arange(size + 1))
    places, ends, members = _minimum_degree(starts, neighbours, widths, most_products)
    if ends[-1] < 0:
        raise TooMuchFill
    keys = np.arange(size).repeat(ends[1:] - ends[:-1]) * size + places[members]
    keys.sort()
    return Elimination(places, *np.divmod(keys, size))


@kernel_part(error_model="numpy")
def _enter(rings: Ints, vertex: int, head: int) -> None:
    """At the back, so that ties go to vertices far from the last pivots, which keeps the tree shallow."""
    rings[vertex, _BEFORE], rings[vertex, _AFTER] = rings[head, _BEFORE], head
    rings[rings[head, _BEFORE], _AFTER] = vertex
    rings[head, _BEFORE] = vertex


@kernel_part(error_model="numpy")
def _leave(rings: Ints, vertex: int) -> None:
    before, after = rings[vertex, _BEFORE], rings[vertex, _AFTER]
    rings[before, _AFTER], rings[after, _BEFORE] = after, before


@kernel("(i8[::1], i8[::1], i8[::1], f8)")
def _minimum_degree(starts: Ints, lists: Ints, widths: Ints, most_products: float) -> tuple[Ints, Ints, Ints]:
    """Each vertex's place, and by place the ends and the members of the cliques.

    The last end is -1 if there is too much fill.
    A variable's stretch of `lists` holds its neighbouring variables and elements, and never has to grow.
    """
    n = len(widths)
    places, stops, states = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    ends, members = np.full(n + 1, -1), np.empty(len(lists) + n, np.int64)
    # For a variable, the last place whose clique held it. For an element, the last that set its `outside`.
    met_at, outside = np.full(n, -1), np.empty(n, np.int64)
    # The variables of each degree form a ring, whose head is the row n + degree.
    rings = np.empty((2 * n, 2), np.int64)
    for head in range(n, 2 * n):
        rings[head, _BEFORE] = rings[head, _AFTER] = head
    dense, n_dense = np.empty(n, np.int64), 0
    for vertex in range(n - 1, -1, -1):
        stops[vertex], degree = starts[vertex + 1], starts[vertex + 1] - starts[vertex]
        if degree * degree > _DENSE_DEGREE * _DENSE_DEGREE * n:
            states[vertex], dense[n_dense] = _DENSE, vertex
            n_dense += 1
        else:
            states[vertex] = _VARIABLE
            _enter(rings, vertex, n + degree)

    ends[0], count, lowest, products = 0, 0, 0, 0
    for place in range(n):
        if count + n > len(members):
            members = np.concatenate((members, members))
        first = count
        if n - place <= n_dense:
            # The dense vertices are taken for one clique.
            pivot = dense[n - place - 1]
            for at in range(n - place - 1):
                members[count] = dense[at]
                count += 1
        else:
            while rings[n + lowest, _AFTER] >= n:
                lowest += 1
            pivot = rings[n + lowest, _AFTER]
            _leave(rings, pivot)
            met_at[pivot] = place
            # A neighbour brings itself to the new clique, and an element brings its own clique.
            for item in range(starts[pivot], stops[pivot]):
                other = lists[item]
                if states[other] == _ELEMENT:
                    states[other] = _ABSORBED
                    for at in range(ends[places[other]], ends[places[other] + 1]):
                        if met_at[members[at]] != place:
                            met_at[members[at]], members[count] = place, members[at]
                            count += 1
                elif states[other] != _ABSORBED and met_at[other] != place:
                    met_at[other], members[count] = place, other
                    count += 1
        places[pivot], states[pivot], height = place, _ABSORBED, 0
        for at in range(first, count):
            height += widths[members[at]]
        products += height * (height + 1) // 2 * widths[pivot]
        if products > most_products:
            break
        ends[place + 1] = count

        # Count each neighbouring element's members outside the new clique.
        for vertex in members[first:count]:
            for item in range(starts[vertex], stops[vertex] if states[vertex] == _VARIABLE else 0):
                other = lists[item]
                if states[other] == _ELEMENT:
                    if met_at[other] != place:
                        met_at[other], outside[other] = place, ends[places[other] + 1] - ends[places[other]]
                    outside[other] -= 1
        # Drop from each member's list what the new element covers, and bound its degree by the rest.
        for vertex in members[first:count]:
            if states[vertex] == _DENSE:
                continue
            kept, degree = starts[vertex], count - first - 1
            for item in range(starts[vertex], stops[vertex]):
                other = lists[item]
                if states[other] == _ELEMENT and outside[other] == 0:
                    states[other] = _ABSORBED
                if states[other] == _ELEMENT or (states[other] != _ABSORBED and met_at[other] != place):
                    degree += outside[other] if states[other] == _ELEMENT else 1
                    lists[kept] = other
                    kept += 1
            lists[kept], stops[vertex], degree = pivot, kept + 1, min(degree, n - place - 2)
            _leave(rings, vertex)
            _enter(rings, vertex, n + degree)
            lowest = min(lowest, degree)
        states[pivot] = _ELEMENT
    return places, ends, members[:count]
