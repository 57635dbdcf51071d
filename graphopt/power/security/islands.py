"""The parts into which outages split a network."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from ...solvers.arrays import Ints
from ..flow.kernels import inner, kernel
from ..flow.state import ISLANDS, PARTS, FlowState, GridArrays


def cycle_marks(ends: Ints, n_buses: int) -> Ints:
    """Return a number for each branch, such that those of the branches across any cut XOR to zero.

    Each loop of a spanning tree gets random bits, and a branch has the XOR of the loops that pass it. A loop
    crosses a cut an even number of times. So most outages are seen to split nothing without a search.
    """
    _, parts = connected_components(coo_array((np.ones(ends.shape[1]), tuple(ends)), (n_buses,) * 2), False)
    firsts = np.unique(parts, return_index=True)[1]
    # One more bus joins the parts, so that one tree spans them all.
    edges = np.hstack([ends, [firsts, np.full(len(firsts), n_buses)]])
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), (n_buses + 1,) * 2).tocsr()
    order, parents = breadth_first_order(graph, n_buses, directed=False)
    upward = np.full(n_buses + 1, -1)
    for child, parent in ends, ends[::-1]:
        upward[child[parents[child] == parent]] = np.flatnonzero(parents[child] == parent)
    marks, totals = (
        np.random.default_rng(0).integers(2**63, size=len(ends[0])),
        np.zeros(n_buses + 1, np.int64),
    )
    marks[upward[upward >= 0]] = 0
    np.bitwise_xor.at(totals, ends.ravel(), np.tile(marks, 2))
    for bus in order[:0:-1].tolist():
        totals[parents[bus]] ^= totals[bus]
    marks[upward[upward >= 0]] = totals[upward >= 0]
    return marks


@inner
def may_split(marks: Ints, count: Any) -> bool:
    """Return whether any of the first few marks XOR to zero. It overwrites them, by Gaussian elimination."""
    for place in range(count):
        if marks[place] == 0:
            return True
        lowest_bit = marks[place] & -marks[place]
        for later in range(place + 1, count):
            if marks[later] & lowest_bit:
                marks[later] ^= marks[place]
    return False


@inner
def _root(parents: Ints, start: Any) -> Any:
    bus = np.int64(start)
    while parents[bus] != bus:
        parents[bus] = parents[parents[bus]]
        bus = parents[bus]
    return bus


@kernel
def find_islands(grid: GridArrays, state: FlowState, work: Ints) -> int:
    """Fill in the islands and their anchors. Return a bus that has load and no source, or else -1.

    A part with no load shuts down. An island's anchor is the bus of its largest generator. `work` has three
    rows of a number for each bus.
    """
    ends, loads, buses, shares, service = grid.ends, grid.loads, grid.source_buses, grid.shares, state.service
    # The last two are by part, which goes by its first bus.
    parents, largest, is_loaded = work[0], work[1], work[2]
    for bus in range(len(loads)):
        parents[bus], largest[bus], is_loaded[bus] = bus, -1, 0
    for branch in range(ends.shape[1]):
        if service[branch] > 0:
            one, other = _root(parents, ends[0, branch]), _root(parents, ends[1, branch])
            parents[max(one, other)] = min(one, other)
    for bus in range(len(loads)):
        parents[bus] = parents[parents[bus]]
    for source in range(len(buses)):
        if service[grid.source_devices[source]] > 0:
            part = parents[buses[source]]
            is_loaded[part] |= grid.real_limits[source, 0] < 0
            if largest[part] < 0 or shares[source] > shares[largest[part]]:
                largest[part] = source
    stranded, n_islands, n_parts = -1, 0, 0
    for bus in range(len(loads)):
        if loads[bus, 0] != 0 or loads[bus, 1] != 0:
            is_loaded[parents[bus]] = 1
            stranded = bus if largest[parents[bus]] < 0 else stranded
    for bus in range(len(loads)):
        if parents[bus] != bus:
            state.islands[bus] = state.islands[parents[bus]]
            continue
        state.islands[bus], n_parts = -1, n_parts + 1
        if is_loaded[bus] and largest[bus] >= 0:
            state.islands[bus], state.anchors[n_islands] = n_islands, buses[largest[bus]]
            n_islands += 1
    state.counts[ISLANDS], state.counts[PARTS] = n_islands, n_parts
    return stranded
