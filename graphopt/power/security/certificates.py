"""Proofs that no dispatch survives an outage.

Take any set of buses, and the mix cos φ·P + sin φ·Q. Branches only consume it, apart from their charging. So
the set's load, less all that its sources and capacitors can give, must come in through its remaining
branches, each within its limit. A maximum flow finds a set for which that fails. An island is a set with no
such branches. The flow after an outage starts from that of the whole network, and so takes only a few paths.
"""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from ..flow.kernels import inner, kernel
from ..flow.state import FlowState, GridArrays, in_rows, state_at
from ..network import PowerNetwork
from .islands import find_islands
from .verdicts import OutageRules

#: The values of φ that are tried, in degrees.
ANGLES = 0, 25, 50
#: A certificate names this many of its buses.
MOST_NAMED = 8
#: A set must lack this much per unit, which is far above rounding.
_LEAST_LACK = 1e-6


class Certificates(NamedTuple):
    """For each outage, some buses that need more of a mix than can reach them. Per unit, and by places."""

    #: It is 0 where there is no certificate.
    n_buses: Ints
    first_buses: Ints
    #: The place in `ANGLES`.
    mixes: Ints
    #: Infinite if the buses have load and no generator, and so no voltage.
    needs: Floats
    capacities: Floats


class _Transport(NamedTuple):
    """The network as a problem of transport. The first five arrays are by mix."""

    loads: Floats
    #: What each bus's shunt, and each end of each branch, draws at a voltage of 1.
    shunts: Floats
    charging: Floats
    #: The most that each source gives.
    supplies: Floats
    #: By branch: a flow towards the to end that serves the loads with no outage.
    base_flows: Floats
    #: The ends at each bus, as 2 × branch + side.
    incident_starts: Ints
    incident: Ints
    #: Room to work in: the flow, what each bus still lacks, a search's queue, and the ends that it came by.
    flows: Floats
    lacks: Floats
    queue: Ints
    came_by: Ints


@inner
def _start(grid: GridArrays, rules: OutageRules, state: FlowState, transport: _Transport, mix: int) -> None:
    """Take the base flow less the lost branches', and find the least that each bus lacks at any voltage."""
    lacks, flows, ends, service = transport.lacks, transport.flows, grid.ends, state.service
    for bus in range(len(lacks)):
        lacks[bus] = transport.shunts[mix, bus]
    for branch in range(len(flows)):
        if service[branch] > 0:
            for side in range(2):
                lacks[ends[side, branch]] += transport.charging[mix, side, branch]
    for bus in range(len(lacks)):
        voltage = max(rules.voltage_limits[bus, 0], 0.0) if lacks[bus] >= 0 else rules.voltage_limits[bus, 1]
        drawn = lacks[bus] * voltage**2 if lacks[bus] > -np.inf else -np.inf
        lacks[bus] = transport.loads[mix, bus] + drawn if state.islands[bus] >= 0 else -np.inf
    for source in range(len(grid.source_buses)):
        if service[grid.source_devices[source]] > 0:
            lacks[grid.source_buses[source]] -= transport.supplies[mix, source]
    for branch in range(len(flows)):
        flows[branch] = service[branch] * transport.base_flows[mix, branch]
        lacks[ends[0, branch]] += flows[branch]
        lacks[ends[1, branch]] -= flows[branch]


@inner
def _serve(grid: GridArrays, rules: OutageRules, state: FlowState, transport: _Transport, needy: int) -> int:
    """Bring a bus what it lacks, along shortest paths from buses with a surplus.

    If that fails, return how many buses were reached. They are first in the queue, and no branch into them
    has any room left.
    """
    lacks, flows, queue, came_by = transport.lacks, transport.flows, transport.queue, transport.came_by
    while lacks[needy] > _LEAST_LACK:
        queue[0], came_by[needy], taken, count = needy, 0, 0, 1
        while taken < count and lacks[queue[taken]] >= 0:
            bus, taken = queue[taken], taken + 1
            for place in range(transport.incident_starts[bus], transport.incident_starts[bus + 1]):
                end = transport.incident[place]
                branch, inward = end // 2, 2 * (end % 2) - 1
                other = np.int64(grid.ends[1 - end % 2, branch])
                has_room = inward * flows[branch] < rules.loading * rules.ratings[branch] - 1e-12
                if has_room and state.service[branch] > 0 and came_by[other] < 0:
                    queue[count], came_by[other], count = other, end, count + 1
        if taken < count:
            giver = queue[taken]
            amount = min(lacks[needy], -lacks[giver])
            for is_sending in range(2):
                bus = giver
                while bus != needy:
                    branch, inward = came_by[bus] // 2, 2 * (came_by[bus] % 2) - 1
                    if is_sending:
                        flows[branch] += inward * amount
                    else:
                        amount = min(amount, rules.loading * rules.ratings[branch] - inward * flows[branch])
                    bus = np.int64(grid.ends[came_by[bus] % 2, branch])
            lacks[needy], lacks[giver] = lacks[needy] - amount, lacks[giver] + amount
        for place in range(count):
            came_by[queue[place]] = -1
        if taken == count:
            return count
    return 0


@kernel
def _certify(
    grid: GridArrays,
    rules: OutageRules,
    state: FlowState,
    transport: _Transport,
    outages: Ints,
    is_base: bool,
    found: Certificates,
) -> None:
    """Fill in the certificates. With `is_base`, keep the flows for later calls to start from."""
    lacks, flows, queue, inside = transport.lacks, transport.flows, transport.queue, rules.work[0]
    for row in range(len(outages)):
        for device in outages[row]:
            if device >= 0:
                state.service[device] = 0.0
        count = 0
        stranded = find_islands(grid, state, rules.work)
        if stranded >= 0:
            queue[0], count, found.needs[row] = stranded, 1, np.inf
        for mix in range(len(transport.loads)):
            if count > 0:
                break
            _start(grid, rules, state, transport, mix)
            for bus in range(len(lacks)):
                if count == 0 and lacks[bus] > _LEAST_LACK:
                    count = _serve(grid, rules, state, transport, bus)
                    found.mixes[row] = mix
            for branch in range(len(flows) * is_base):
                transport.base_flows[mix, branch] = flows[branch]
        found.n_buses[row] = count
        if count > 0 and stranded < 0:
            for bus in range(len(lacks)):
                inside[bus] = 0
            for place in range(count):
                inside[queue[place]] = 1
                found.needs[row] += lacks[queue[place]]
            for branch in range(len(flows)):
                if inside[grid.ends[0, branch]] != inside[grid.ends[1, branch]]:
                    found.capacities[row] += abs(flows[branch])
            found.needs[row] += found.capacities[row]
        for place in range(min(count, MOST_NAMED)):
            found.first_buses[row, place] = queue[place]
        for device in outages[row]:
            state.service[device] = 1.0


class Certifier:
    """Finds the certificates of outages, which are rows of devices in which -1 is none."""

    def __init__(self, network: PowerNetwork, grid: GridArrays, rules: OutageRules) -> None:
        n_buses, n_branches = len(network.buses), len(network.branches)
        self._grid, self._rules = grid, rules
        self._state = state_at(grid, np.ones(n_buses), np.zeros(n_buses))
        mixes = np.exp(1j * np.radians(ANGLES))[:, None]
        weights = np.hstack([mixes.real, mixes.imag])
        # A branch with a negative or an unsymmetric impedance may be a source, so no set may hold its ends.
        is_active = ((network.impedances[0] / mixes).real < 0) | (
            network.impedances[0] != network.impedances[1]
        )
        charging = np.where(is_active[:, None], -np.inf, (network.charging * mixes[..., None]).real)
        most_reactive = np.where(mixes.imag > 0, grid.reactive_limits[:, 1], 0.0)
        ends = network.ends.T.ravel()
        incident = np.argsort(ends, kind="stable")
        self._transport = _Transport(
            in_rows(weights @ grid.loads.T),
            in_rows(weights @ grid.shunts.T),
            in_rows(charging),
            in_rows(mixes.real * grid.real_limits[:, 1] + mixes.imag * most_reactive),
            np.zeros((len(ANGLES), n_branches)),
            np.searchsorted(ends[incident], np.arange(n_buses + 1)),
            incident,
            np.zeros(n_branches),
            np.zeros(n_buses),
            np.zeros(n_buses, np.int64),
            np.full(n_buses, -1),
        )
        self._tried(np.empty((1, 0), np.int64), is_base=True)

    def of(self, outages: Ints) -> Certificates:
        return self._tried(outages, is_base=False)

    def covers(self, outages: Ints) -> Bools:
        return self.of(outages).n_buses > 0

    def _tried(self, outages: Ints, is_base: bool) -> Certificates:
        count, rows = len(outages), np.array(outages, np.int64, order="C")
        named = np.zeros((count, MOST_NAMED), np.int64)
        found = Certificates(
            np.zeros(count, np.int64), named, np.zeros(count, np.int64), *np.zeros((2, count))
        )
        _certify(self._grid, self._rules, self._state, self._transport, rows, is_base, found)
        return found
