"""Kernels that take a solved base case through an outage, and judge it by the rule."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints
from ..flow.factors import restore, update
from ..flow.kernels import inlined, inner, kernel
from ..flow.newton import find_deliveries, iterate, repin, slopes
from ..flow.state import DEAD, ISLANDS, MAGNITUDE, PARTS, FlowState, GridArrays
from .islands import find_islands, may_split
from .rule import OutageResult

#: Excesses are in units of a branch's rating. A voltage's is scaled to compare with them.
VOLTAGE_SCALE = 5.0
#: The factors serve while each step leaves less than this share of the mismatch.
_CONTRACTION = 0.3
#: A rough solution settles the verdict if the worst limit is this far away, on either side.
_CLEAR = 0.04
#: Otherwise it is refined by this factor, and so is that distance, up to twice.
_REFINEMENT = 0.01
#: Near a collapse, a rough solution may be no solution. So one that has moved a voltage this far is refined.
_STEADY = 0.02
#: An island is out of balance if its sources miss this much power, per unit.
_IMBALANCE = 1e-7
#: An outage's risk is its excess if it had this many times its effect.
_RISK_FACTOR = 4.0

_SAFE, _ISLANDED, _OVERLOAD, _VOLTAGE, _NOT_CONVERGED, _LOAD_CUT_OFF, _SURPLUS = map(int, OutageResult)


class OutageRules(NamedTuple):
    """What judges an outage, and room to work in."""

    #: By branch, per unit. The most apparent power is `loading` times that.
    ratings: Floats
    loading: float
    voltage_limits: Floats
    #: The largest mismatch of a rough solution.
    tolerance: float
    #: From `cycle_marks`.
    marks: Ints
    #: Three rows, each with room for a number for every bus or branch.
    work: Ints
    #: Of the last power flow: by how much each branch, and then each bus, passes its limit.
    excesses: Floats


@inner
def _find_excesses(grid: GridArrays, rules: OutageRules, state: FlowState) -> int:
    """Return the worst limit. An excess is negative within its limit, and −∞ where there is none."""
    flows, ratings, limits, excesses = state.flows, rules.ratings, rules.voltage_limits, rules.excesses
    islands, service, voltages, worst, largest = state.islands, state.service, state.voltages, 0, -np.inf
    for branch in range(len(ratings)):
        excess = -np.inf
        if service[branch] > 0 and ratings[branch] < np.inf and islands[grid.ends[0, branch]] >= 0:
            sent = flows[branch, 0, 0] ** 2 + flows[branch, 0, 1] ** 2
            received = flows[branch, 1, 0] ** 2 + flows[branch, 1, 1] ** 2
            excess = service[branch] * np.sqrt(max(sent, received)) / ratings[branch] - rules.loading
        excesses[branch] = excess
        if excess > largest:
            worst, largest = branch, excess
    for bus in range(len(voltages)):
        beyond = max(limits[bus, 0] - voltages[bus, MAGNITUDE], voltages[bus, MAGNITUDE] - limits[bus, 1])
        excess = VOLTAGE_SCALE * beyond if islands[bus] >= 0 else -np.inf
        excesses[len(ratings) + bus] = excess
        if excess > largest:
            worst, largest = len(ratings) + bus, excess
    return worst


@inner
def _starved(grid: GridArrays, state: FlowState) -> int:
    """Return the anchor of an island whose load is more than its sources can give, or -1."""
    for island in range(state.counts[ISLANDS]):
        spare = 0.0
        for bus in range(len(grid.loads)):
            spare -= grid.loads[bus, 0] * (state.islands[bus] == island)
        for source in range(len(grid.source_buses)):
            if state.islands[grid.source_buses[source]] == island:
                spare += state.service[grid.source_devices[source]] * grid.real_limits[source, 1]
        if spare < 0:
            return int(state.anchors[island])
    return -1


@inner
def _go_back(grid: GridArrays, base: FlowState, state: FlowState) -> None:
    """Make the state that of the base case again, except for what is in service."""
    for bus in range(len(state.voltages)):
        state.islands[bus], state.modes[bus] = base.islands[bus], base.modes[bus]
        for column in range(4):
            state.voltages[bus, column] = base.voltages[bus, column]
        for kind in range(2):
            state.needs[bus, kind], state.pins[bus, kind] = base.needs[bus, kind], base.pins[bus, kind]
            state.deliveries[bus, kind] = base.deliveries[bus, kind]
    for island in range(len(state.anchors)):
        state.anchors[island], state.shifts[island], state.shortfalls[island] = base.anchors[island], 0.0, 0.0
    for place in range(len(state.counts)):
        state.counts[place] = base.counts[place]
    restore(grid.pattern, state.factors, base.factors)


@inner
def _may_change_islands(grid: GridArrays, rules: OutageRules, state: FlowState, devices: Ints) -> bool:
    marks, count = rules.work[0], 0
    for device in devices:
        if 0 <= device < len(rules.marks) and state.service[device] == 0:
            marks[count], count = rules.marks[device], count + 1
    for source in range(len(grid.source_buses)):
        bus = grid.source_buses[source]
        if state.service[grid.source_devices[source]] == 0 and state.anchors[state.islands[bus]] == bus:
            return True
    return may_split(marks, np.int64(count))


@inner
def _take_out(grid: GridArrays, base: FlowState, state: FlowState, devices: Ints) -> None:
    """Update the needs and the factors for the share that each of these devices has lost."""
    for device in devices:
        if 0 <= device < len(state.flows):
            change = state.service[device] - 1
            for side in range(2):
                own, other = np.int64(grid.ends[side, device]), np.int64(grid.ends[1 - side, device])
                for kind in range(2):
                    state.needs[own, kind] += change * base.flows[device, side, kind]
                by_own, by_other = slopes(grid.admittances, state.voltages, device, side, own, other, change)
                update(grid.pattern, state.factors, own, by_own, other, by_other)


@inlined
def _after(
    grid: GridArrays, rules: OutageRules, base: FlowState, state: FlowState, devices: Ints, is_precise: bool
) -> tuple[int, int, float]:
    """Solve for the state's service, which is below 1 for these devices alone. Among them, -1 is none.

    Return the outcome, the worst limit or -1, and its excess. `is_precise` refines every solution in full.
    """
    _go_back(grid, base, state)
    n_branches, is_regrouped = len(rules.ratings), _may_change_islands(grid, rules, state, devices)
    if is_regrouped:
        stranded = find_islands(grid, state, rules.work)
        if stranded >= 0:
            return _LOAD_CUT_OFF, n_branches + stranded, np.inf
        # The matrix must stay regular on the way, so the new pins go in before the old ones come out.
        for bus in range(len(state.modes)):
            state.modes[bus] = DEAD if state.islands[bus] < 0 else state.modes[bus]
            if state.modes[bus] == DEAD or state.anchors[state.islands[bus]] == bus:
                repin(grid, state, bus, np.bool_(False))
    _take_out(grid, base, state, devices)
    if is_regrouped:
        for island in range(base.counts[ISLANDS]):
            repin(grid, state, base.anchors[island], np.bool_(True))
        find_deliveries(grid, state)

    worst, excess, unbalanced = -1, np.inf, -1
    for scale in 1.0, _REFINEMENT, _REFINEMENT**2:
        if not iterate(grid, state, scale * rules.tolerance, _CONTRACTION):
            starved = _starved(grid, state)
            if starved >= 0:
                return _LOAD_CUT_OFF, n_branches + starved, np.inf
            return _NOT_CONVERGED, -1, np.inf
        worst, unbalanced, move = _find_excesses(grid, rules, state), -1, 0.0
        excess = rules.excesses[worst]
        for island in range(state.counts[ISLANDS]):
            unbalanced = island if abs(state.shortfalls[island]) > _IMBALANCE else unbalanced
        for bus in range(len(state.voltages)):
            move = max(move, abs(state.voltages[bus, MAGNITUDE] - base.voltages[bus, MAGNITUDE]))
        is_plain = move < _STEADY and state.counts[ISLANDS] == base.counts[ISLANDS]
        is_settled = excess > scale * _CLEAR or (excess < -scale * _CLEAR and (is_plain or scale < 1))
        if is_settled and unbalanced < 0 and not is_precise:
            break
    if unbalanced >= 0:
        outcome = _LOAD_CUT_OFF if state.shortfalls[unbalanced] > 0 else _SURPLUS
        return outcome, n_branches + state.anchors[unbalanced], np.inf
    if excess > 0:
        return _OVERLOAD if worst < n_branches else _VOLTAGE, worst, excess
    return _ISLANDED if state.counts[PARTS] > base.counts[PARTS] else _SAFE, worst, excess


@kernel
def judge(
    grid: GridArrays,
    rules: OutageRules,
    base: FlowState,
    state: FlowState,
    before: Floats,
    outages: Ints,
    services: Floats,
    is_precise: bool,
    verdicts: Floats,
) -> None:
    """For each row of devices and of their services, fill in the results of `_after` and the risk.

    `before` has the base's excesses. The state starts as a copy of the base, and ends as the last row's.
    """
    for row in range(len(outages)):
        devices = outages[row]
        for place in range(len(devices) * (row > 0)):
            state.service[outages[row - 1, place]] = 1.0
        for place in range(len(devices)):
            if devices[place] >= 0:
                state.service[devices[place]] = services[row, place]
        outcome, worst, excess = _after(grid, rules, base, state, devices, is_precise)
        risk = np.inf
        if excess < np.inf:
            risk = -np.inf
            for limit in range(len(before)):
                rise = rules.excesses[limit] - before[limit]
                if rise > 0:
                    risk = max(risk, before[limit] + _RISK_FACTOR * rise)
        verdicts[row, 0], verdicts[row, 1], verdicts[row, 2], verdicts[row, 3] = outcome, worst, excess, risk
