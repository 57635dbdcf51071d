"""Proofs that no dispatch survives an outage.

Take any set of buses, and the mix cos φ·P + sin φ·Q. Branches only consume it, apart from their charging. So
the set's load, less all that its generators and capacitors can give, must come in through its remaining
branches, each within its limit. A maximum flow finds the set for which that fails most. An island is a set
with no such branches.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from ...solvers.arrays import Bools, Floats, Ints, scatter
from ..network import PowerNetwork
from .newton import GridArrays
from .verdicts import find_islands

_ANGLES = np.radians([0, 25, 50])


class CutCertificate(NamedTuple):
    """These buses need more of the mix at this angle than can reach them. Per unit, and by places."""

    buses: Ints
    angle: float
    #: Infinite if they have load and no generator, and so no voltage.
    need: float
    capacity: float


class Certifier:
    def __init__(self, network: PowerNetwork, grid: GridArrays) -> None:
        self._grid, self._ends = grid, network.ends
        r, x, b, tap = network.branches[["r", "x", "b", "tap"]].to_numpy().T
        self._impedances = np.column_stack([r, x])
        self._charging = np.array([b / np.where(tap == 0, 1, tap) ** 2, b]) / 2
        self._known: dict[tuple[int, ...], CutCertificate | None] = {}

    def of(self, outage: Ints) -> CutCertificate | None:
        if (key := tuple(outage[outage >= 0].tolist())) not in self._known:
            self._known[key] = self._find(list(key))
        return self._known[key]

    def covers(self, outages: Ints) -> Bools:
        return np.array([self.of(outage) is not None for outage in outages], bool)

    def _find(self, devices: list[int]) -> CutCertificate | None:
        grid = self._grid
        service = np.ones(len(grid.ratings) + len(grid.shares))
        service[devices] = 0
        islands, _, _, stranded = find_islands(grid, service)
        if stranded >= 0:
            dark = np.flatnonzero(islands < 0)
            return CutCertificate(dark, 0.0, np.inf, 0.0)
        closed, running = np.split(service > 0, [len(grid.ratings)])
        closed &= islands[self._ends[0]] >= 0
        ends, capacities = self._ends[:, closed], grid.loading * grid.ratings[closed]
        for angle in _ANGLES.tolist():
            needs = np.where(islands >= 0, self._needs(angle, closed, running), 0)
            inside = _neediest(needs, ends, capacities)
            need, capacity = needs[inside].sum(), capacities[inside[ends[0]] != inside[ends[1]]].sum()
            if need > capacity + 1e-6:
                return CutCertificate(np.flatnonzero(inside), angle, float(need), float(capacity))
        return None

    def _needs(self, angle: float, closed: Bools, running: Bools) -> Floats:
        """The least that each bus needs of the mix, at any voltage within the rule."""
        grid, mix, count = self._grid, np.array([np.cos(angle), np.sin(angle)]), len(self._grid.loads)
        ends = self._ends[:, closed]
        drawn = grid.shunts @ mix - mix[1] * scatter(ends, self._charging[:, closed], count)
        voltages = np.where(drawn >= 0, np.maximum(grid.voltage_limits[:, 0], 0), grid.voltage_limits[:, 1])
        most = mix[0] * grid.real_limits[:, 1] + (mix[1] * grid.reactive_limits[:, 1] if angle else 0)
        needs = (
            grid.loads @ mix
            + drawn * voltages**2
            - scatter(grid.generator_buses[running], most[running], count)
        )
        # A negative impedance is a source, so no set may hold its ends.
        needs[ends[:, self._impedances[closed] @ mix < 0]] = -np.inf
        return np.asarray(needs)


def _neediest(needs: Floats, ends: Ints, capacities: Floats) -> Bools:
    """The buses on the far side of a minimum cut between supply and need."""
    count, total = len(needs), needs[needs > 0].sum()
    if total == 0:
        return np.zeros(count, bool)
    # The flow runs backwards, from the need, so that the search below starts there.
    need, supply, buses = count, count + 1, np.arange(count)
    tails = np.concatenate([*ends, np.where(needs > 0, need, buses)])
    heads = np.concatenate([*ends[::-1], np.where(needs > 0, buses, supply)])
    graph = csr_array(
        (np.concatenate([capacities, capacities, np.abs(needs)]), (tails, heads)), (count + 2,) * 2
    )
    graph.data = np.minimum(graph.data / total * 2**28, 2**29).astype(np.int32)
    residual = (graph - maximum_flow(graph, need, supply).flow) > 0
    inside = np.zeros(count + 2, bool)
    inside[breadth_first_order(residual, need, return_predecessors=False)] = True
    return inside[:count]
