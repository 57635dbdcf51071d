"""Kernels that take a solved base case through an outage, judge it, and differentiate its limits."""

from typing import Any

import numpy as np

from ...solvers.arrays import Floats, Ints
from .factors import kernel, solve_transposed
from .newton import (
    HOLDING,
    PIN,
    FlowState,
    GridArrays,
    Setting,
    end_of,
    iterate,
    linearise,
    output_of,
    slopes,
)
from .rule import OutageResult

#: Excesses are in units of a branch's rating. A voltage's is scaled to compare with them.
VOLTAGE_SCALE = 5.0
# A rough solution is refined by this factor, unless every limit is this far away. Near a collapse, it may
# be no solution, so no voltage may have moved by more than the last figure either.
_REFINEMENT, _CLEAR, _STEADY = 1e-4, 0.04, 0.02


@kernel
def _root(parents: Ints, start: Any) -> Any:
    bus = np.int64(start)
    while parents[bus] != bus:
        parents[bus] = parents[parents[bus]]
        bus = parents[bus]
    return bus


@kernel
def find_islands(grid: GridArrays, service: Floats) -> tuple[Ints, Ints, int, int]:
    """Each bus's island and each island's anchor, the number of parts, and a bus with load and no supply.

    A part with no load shuts down. An island's anchor is the bus of its largest generator.
    """
    ends, loads, buses, shares = grid.ends, grid.loads, grid.generator_buses, grid.shares
    parents, n_parts = np.arange(len(loads)), len(loads)
    for branch in range(ends.shape[1]):
        if service[branch] > 0:
            one, other = _root(parents, ends[0, branch]), _root(parents, ends[1, branch])
            parents[max(one, other)], n_parts = min(one, other), n_parts - (one != other)
    largest, numbers = np.full(len(loads), -1), np.full(len(loads), -1)
    for bus in range(len(loads)):
        parents[bus] = parents[parents[bus]]
    loaded = np.zeros(len(loads), np.bool_)
    for unit, bus in enumerate(buses):
        if service[ends.shape[1] + unit] > 0:
            part = parents[bus]
            loaded[part] |= grid.real_limits[unit, 0] < 0
            if largest[part] < 0 or shares[unit] > shares[largest[part]]:
                largest[part] = unit
    stranded = -1
    for bus in range(len(loads)):
        if loads[bus, 0] != 0 or loads[bus, 1] != 0:
            loaded[parents[bus]] = True
            stranded = bus if largest[parents[bus]] < 0 else stranded
    live = np.flatnonzero(loaded & (largest >= 0))
    for number, part in enumerate(live):
        numbers[part] = number
    return numbers[parents], buses[largest[live]], n_parts, stranded


@kernel
def excesses_of(grid: GridArrays, setting: Setting, state: FlowState) -> Floats:
    """By how much each branch, and then each bus, passes its limit. Negative if it does not."""
    flows, ratings, limits, voltages = state.flows, grid.ratings, grid.voltage_limits, state.voltages
    islands, ends, service = setting.islands, grid.ends, setting.branches
    excesses = np.full(len(ratings) + len(voltages), -np.inf)
    for branch in range(len(ratings)):
        if islands[ends[0, branch]] >= 0 and service[branch] > 0 and ratings[branch] < np.inf:
            square = max(
                flows[branch, 0, 0] ** 2 + flows[branch, 0, 1] ** 2,
                flows[branch, 1, 0] ** 2 + flows[branch, 1, 1] ** 2,
            )
            excesses[branch] = service[branch] * np.sqrt(square) / ratings[branch] - grid.loading
    for bus in range(len(voltages)):
        if islands[bus] >= 0:
            beyond = max(limits[bus, 0] - voltages[bus, 1], voltages[bus, 1] - limits[bus, 1])
            excesses[len(ratings) + bus] = VOLTAGE_SCALE * beyond
    return excesses


@kernel
def _starved(grid: GridArrays, setting: Setting) -> int:
    """The anchor of an island whose load is more than its generators can give, or -1."""
    spare = np.zeros(len(setting.anchors) + 1)
    for bus, island in enumerate(setting.islands):
        spare[island] -= grid.loads[bus, 0]
    for unit, bus in enumerate(grid.generator_buses):
        if setting.generators[unit] > 0:
            spare[setting.islands[bus]] += setting.generators[unit] * grid.real_limits[unit, 1]
    for island, anchor in enumerate(setting.anchors):
        if spare[island] < 0:
            return int(anchor)
    return -1


@kernel
def after(
    grid: GridArrays, base: Setting, start: FlowState, service: Floats, tolerance: float
) -> tuple[int, int, float, Setting, FlowState]:
    """The outcome, the worst limit or -1, its excess, and the power flow. `service` is by device."""
    islands, anchors, n_parts, stranded = find_islands(grid, service)
    count = len(grid.ratings)
    if stranded >= 0:
        return OutageResult.LOAD_CUT_OFF.value, count + stranded, np.inf, base, start
    setting = Setting(base.real, base.set_points, service[:count], service[count:], islands, anchors, n_parts)
    state = FlowState(
        start.voltages.copy(),
        start.modes.copy(),
        np.zeros(len(anchors)),
        np.zeros(len(anchors)),
        np.empty_like(start.flows),
        np.empty_like(start.needs),
        np.empty_like(start.products),
        start.factors.copy(),
        start.stale.copy(),
        start.deliveries.copy(),
    )
    for branch in np.flatnonzero(setting.branches != base.branches):
        state.stale[grid.ends[0, branch]] = state.stale[grid.ends[1, branch]] = True
    if len(anchors) != len(base.anchors) or (anchors != base.anchors).any():
        state.stale[anchors] = state.stale[base.anchors] = True
    worst, excess, unbalanced = -1, np.inf, False
    for accuracy in tolerance, _REFINEMENT * tolerance:
        if not iterate(grid, setting, state, accuracy):
            starved = _starved(grid, setting)
            if starved >= 0:
                return OutageResult.LOAD_CUT_OFF.value, count + starved, np.inf, setting, state
            return OutageResult.NOT_CONVERGED.value, -1, np.inf, setting, state
        excesses = excesses_of(grid, setting, state)
        worst = int(excesses.argmax())
        excess, unbalanced = excesses[worst], bool((np.abs(state.shortfalls) > 1e-7).any())
        is_steady = np.abs(state.voltages[:, 1] - start.voltages[:, 1]).max() < _STEADY
        if excess < -_CLEAR and is_steady and not unbalanced and len(anchors) == len(base.anchors):
            break
    if unbalanced:
        island = np.abs(state.shortfalls).argmax()
        outcome = (
            OutageResult.LOAD_CUT_OFF.value if state.shortfalls[island] > 0 else OutageResult.SURPLUS.value
        )
        return outcome, count + anchors[island], np.inf, setting, state
    if excess > 0:
        outcome = OutageResult.OVERLOAD.value if worst < count else OutageResult.VOLTAGE.value
    else:
        outcome = OutageResult.ISLANDED.value if n_parts > base.n_parts else OutageResult.SAFE.value
    return outcome, worst, excess, setting, state


@kernel
def judge(grid: GridArrays, base: Setting, start: FlowState, outages: Ints, tolerance: float) -> Floats:
    """For each row of devices, in which -1 is none: the first three results of `after`, and the risk."""
    verdicts, before = np.full((len(outages), 4), np.inf), excesses_of(grid, base, start)
    for row, devices in enumerate(outages):
        service = np.ones(len(grid.ratings) + len(grid.shares))
        for device in devices:
            if device >= 0:
                service[device] = 0.0
        outcome, worst, excess, setting, state = after(grid, base, start, service, tolerance)
        verdicts[row, 0], verdicts[row, 1], verdicts[row, 2] = outcome, worst, excess
        if excess < np.inf:
            risk = -np.inf
            for limit, now in enumerate(excesses_of(grid, setting, state)):
                if now > before[limit]:
                    risk = max(risk, now + 3 * (now - before[limit]))
            verdicts[row, 3] = risk
    return verdicts


@kernel
def pulls(grid: GridArrays, setting: Setting, state: FlowState, limits: Ints, weights: Floats) -> Floats:
    """For each row of weights on some limits' excesses, the sum's slopes by the P and Q put in at each bus.

    The generators take up the imbalance. Where they hold the voltage, the second slope is by its set point.
    The numbers after the last limit stand for the buses' angles.
    """
    count, voltages, islands = len(grid.ratings), state.voltages, setting.islands
    state.stale[:] = True
    linearise(grid, setting, state)
    found = np.zeros((len(weights), len(voltages), 2))
    for row in range(len(weights)):
        sides = found[row]
        for place, limit in enumerate(limits):
            weight = weights[row, place]
            if limit >= count + len(voltages):
                sides[limit - count - len(voltages), 0] += weight
                continue
            if limit >= count:
                bus, bounds = limit - count, grid.voltage_limits[limit - count]
                low = voltages[bus, 1] - bounds[0] < bounds[1] - voltages[bus, 1]
                sides[bus, 1] += weight * (-VOLTAGE_SCALE if low else VOLTAGE_SCALE)
                continue
            flows = state.flows[limit]
            side = int(np.hypot(flows[1, 0], flows[1, 1]) > np.hypot(flows[0, 0], flows[0, 1]))
            P, Q, own, other = (
                flows[side, 0],
                flows[side, 1],
                grid.ends[side, limit],
                grid.ends[1 - side, limit],
            )
            weight *= setting.branches[limit] / grid.ratings[limit] / max(np.hypot(P, Q), 1e-12)
            real, imaginary = state.products[limit, 0], (1 - 2 * side) * state.products[limit, 1]
            end = end_of(grid.admittances, limit, side)
            by_angle, by_own, by_other = slopes(end, voltages[own, 1], voltages[other, 1], real, imaginary)
            sides[own, 0] += weight * (P * by_angle[0] + Q * by_angle[1])
            sides[other, 0] -= weight * (P * by_angle[0] + Q * by_angle[1])
            sides[own, 1] += weight * (P * by_own[0] + Q * by_own[1])
            sides[other, 1] += weight * (P * by_other[0] + Q * by_other[1])
        solve_transposed(grid.pattern, state.factors, sides)
        caused, delivered = np.zeros(len(setting.anchors)), np.full(len(setting.anchors), 1e-300)
        for unit, bus in enumerate(grid.generator_buses):
            if islands[bus] >= 0:
                output = output_of(
                    setting.real, grid.shares, grid.real_limits, unit, state.shifts[islands[bus]]
                )
                if grid.real_limits[unit, 0] < output < grid.real_limits[unit, 1]:
                    share = setting.generators[unit] * grid.shares[unit]
                    caused[islands[bus]] += share * sides[bus, 0]
                    delivered[islands[bus]] += share * state.deliveries[bus, 0]
        for bus, island in enumerate(islands):
            for kind in range(2 * (island >= 0)):
                sides[bus, kind] -= caused[island] / delivered[island] * state.deliveries[bus, kind]
            sides[bus, 1] *= PIN if state.modes[bus] == HOLDING else 1.0
    return found
