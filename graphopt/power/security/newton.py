"""Newton's method for the power flow after an outage, with shared imbalance and reactive limits.

Each bus has an angle and a magnitude, and a row for each of P and Q. Where generators hold the voltage, a
large number on the diagonal pins the magnitude, and so does one for the angle of each island's anchor. The
matrix so keeps its pattern, and only the rows that an outage disturbs are factored again.
"""

from typing import Any, NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from ..network import End
from .factors import Pattern, cleared, kernel, refactor, solve, solve_transposed

PIN = 1e12
#: What a bus does: its generators are at their lower reactive limit, hold its voltage, or are at the upper.
LOWER, HOLDING, UPPER, DEAD = -1, 0, 1, 2
_MOST_STEPS = 40
#: A reactive limit is passed by this many tolerances before its bus lets go of the voltage.
_PLAY = 2

_power = kernel(End.power)


class GridArrays(NamedTuple):
    """What no outage changes, per unit. Pairs are P and Q, or lower and upper."""

    pattern: Pattern
    ends: Ints
    #: By branch and end, the members of `End`.
    admittances: Floats
    #: The branches at each bus, as 2 × branch + end.
    incident_starts: Ints
    incident: Ints
    loads: Floats
    #: What each bus's shunt draws at a voltage of 1.
    shunts: Floats
    generator_buses: Ints
    real_limits: Floats
    reactive_limits: Floats
    shares: Floats
    #: Q / P for a dispatchable load, and otherwise 0.
    ties: Floats
    #: The rule's limits: the most apparent power in units of the rating, and the voltages.
    ratings: Floats
    loading: float
    voltage_limits: Floats


class Setting(NamedTuple):
    """A dispatch, and what is in service."""

    real: Floats
    set_points: Floats
    #: From 0 for a device that is out to 1.
    branches: Floats
    generators: Floats
    #: Each bus's, or -1 where it has no power.
    islands: Ints
    anchors: Ints
    #: The connected parts, with or without power.
    n_parts: int


class FlowState(NamedTuple):
    """Where the method starts, and what it leaves."""

    #: Angle and magnitude.
    voltages: Floats
    modes: Ints
    #: By island: how far its generators have moved, in their shares, and the power that they cannot give.
    shifts: Floats
    shortfalls: Floats
    #: P and Q by branch and end, as if it were fully in service.
    flows: Floats
    #: What each bus needs from its generators.
    needs: Floats
    #: By branch, V at the from end times the conjugate of the other.
    products: Floats
    factors: Floats
    #: The rows of the factors that are out of date.
    stale: Bools
    #: What the anchor gets of a unit of P or Q that is put in at each bus.
    deliveries: Floats


@kernel
def end_of(values: Floats, branch: int, side: int) -> End:
    return End(
        values[branch, side, 0], values[branch, side, 1], values[branch, side, 2], values[branch, side, 3]
    )


@kernel
def slopes(end: End, own: float, other: float, real: float, imaginary: float) -> Any:
    """As `End.slopes`, for one end."""
    return (
        _power(end, 0.0, -imaginary, real),
        _power(end, 2 * own, real / own, imaginary / own),
        _power(end, 0.0, real / other, imaginary / other),
    )


@kernel
def _evaluate(grid: GridArrays, setting: Setting, state: FlowState) -> None:
    voltages, needs, flows, products = state.voltages, state.needs, state.flows, state.products
    ends, loads, shunts, service, values = (
        grid.ends,
        grid.loads,
        grid.shunts,
        setting.branches,
        grid.admittances,
    )
    phasors = np.empty_like(voltages)
    for bus in range(len(voltages)):
        angle, magnitude = voltages[bus, 0], voltages[bus, 1]
        phasors[bus, 0], phasors[bus, 1] = magnitude * np.cos(angle), magnitude * np.sin(angle)
        for kind in range(2):
            needs[bus, kind] = loads[bus, kind] + shunts[bus, kind] * magnitude**2
    for branch in range(len(service)):
        one, other = ends[0, branch], ends[1, branch]
        real = phasors[one, 0] * phasors[other, 0] + phasors[one, 1] * phasors[other, 1]
        imaginary = phasors[one, 1] * phasors[other, 0] - phasors[one, 0] * phasors[other, 1]
        products[branch, 0], products[branch, 1] = real, imaginary
        for side in range(2):
            bus = ends[side, branch]
            end = end_of(values, branch, side)
            P, Q = _power(end, voltages[bus, 1] ** 2, real, (1 - 2 * side) * imaginary)
            flows[branch, side, 0], flows[branch, side, 1] = P, Q
            needs[bus, 0] += service[branch] * P
            needs[bus, 1] += service[branch] * Q


@kernel
def linearise(grid: GridArrays, setting: Setting, state: FlowState) -> None:
    """Make the stale rows anew, and factor them."""
    pattern, matrix, voltages, products = grid.pattern, state.factors, state.voltages, state.products
    ends, slots, service, values = grid.ends, pattern.slots, setting.branches, grid.admittances
    incident, starts, modes = grid.incident, grid.incident_starts, state.modes
    rows, shunts, diagonals = cleared(pattern, matrix, state.stale), grid.shunts, pattern.diagonals
    for bus in rows:
        own, diagonal = voltages[bus, 1], diagonals[bus]
        matrix[diagonal, 1], matrix[diagonal, 3] = 2 * own * shunts[bus, 0], 2 * own * shunts[bus, 1]
        for place in range(starts[bus], starts[bus + 1]):
            branch, side = incident[place] >> 1, incident[place] & 1
            end = end_of(values, branch, side)
            other, slot = voltages[ends[1 - side, branch], 1], slots[side, branch]
            real, imaginary = products[branch, 0], (1 - 2 * side) * products[branch, 1]
            by_angle, by_own, by_other = slopes(end, own, other, real, imaginary)
            for kind in range(2):
                matrix[diagonal, 2 * kind] += service[branch] * by_angle[kind]
                matrix[diagonal, 2 * kind + 1] += service[branch] * by_own[kind]
                matrix[slot, 2 * kind] -= service[branch] * by_angle[kind]
                matrix[slot, 2 * kind + 1] += service[branch] * by_other[kind]
        if modes[bus] == HOLDING or modes[bus] == DEAD:
            matrix[diagonal, 3] += PIN
        if modes[bus] == DEAD or setting.anchors[setting.islands[bus]] == bus:
            matrix[diagonal, 0] += PIN
    refactor(pattern, matrix, rows)
    state.deliveries[:] = 0.0
    for anchor in setting.anchors:
        state.deliveries[anchor, 0] = PIN
    solve_transposed(pattern, state.factors, state.deliveries)


@kernel
def output_of(real: Floats, shares: Floats, limits: Floats, unit: int, shift: float) -> float:
    return min(max(real[unit] + shift * shares[unit], limits[unit, 0]), limits[unit, 1])  # type: ignore[no-any-return]


@kernel
def _share(grid: GridArrays, setting: Setting, state: FlowState, island: int, needed: float) -> None:
    """Find the shift at which an island's generators deliver so much, by Newton's steps in a bracket."""
    real, shares, limits, buses = setting.real, grid.shares, grid.real_limits, grid.generator_buses
    units = np.flatnonzero((setting.islands[buses] == island) & (setting.generators > 0))
    weights = setting.generators[units] * state.deliveries[:, 0][buses[units]]
    low = high = 0.0
    for unit in units:
        if shares[unit] > 0:
            low = min(low, (limits[unit, 0] - real[unit]) / shares[unit])
            high = max(high, (limits[unit, 1] - real[unit]) / shares[unit])
    shift, missing = state.shifts[island], 0.0
    for _ in range(60):
        missing, slope = needed, 0.0
        for place, unit in enumerate(units):
            output = output_of(real, shares, limits, int(unit), shift)
            missing -= weights[place] * output
            slope += weights[place] * shares[unit] * (limits[unit, 0] < output < limits[unit, 1])
        if abs(missing) < 1e-11:
            break
        low, high = (shift, high) if missing > 0 else (low, shift)
        shift += missing / slope
        if not low < shift < high:
            shift = (low + high) / 2
    state.shifts[island], state.shortfalls[island] = shift, missing


@kernel
def _supply(grid: GridArrays, setting: Setting, state: FlowState, sides: Floats, sign: float) -> None:
    """Add the real power that is put in."""
    real, shares, limits, islands, shifts = (
        setting.real,
        grid.shares,
        grid.real_limits,
        setting.islands,
        state.shifts,
    )
    for unit, bus in enumerate(grid.generator_buses):
        if islands[bus] >= 0:
            output = output_of(real, shares, limits, unit, shifts[islands[bus]])
            sides[bus, 0] += sign * setting.generators[unit] * output
    for island, anchor in enumerate(setting.anchors):
        sides[anchor, 0] += sign * state.shortfalls[island]


@kernel
def _switch(setting: Setting, state: FlowState, ranges: Floats, slack: float) -> bool:
    """Let go of voltages that need too much reactive power. Hold again those that pass their set points."""
    modes, needs, voltages, set_points = state.modes, state.needs, state.voltages, setting.set_points
    switched = False
    for bus in range(len(modes)):
        mode = modes[bus]
        if setting.islands[bus] < 0:
            mode = DEAD
        elif ranges[bus, 0] == ranges[bus, 1]:
            mode = UPPER
        elif mode == HOLDING:
            mode = int(needs[bus, 1] > ranges[bus, 1] + slack) - int(needs[bus, 1] < ranges[bus, 0] - slack)
        elif mode * (voltages[bus, 1] - set_points[bus]) > slack / 100:
            mode = HOLDING
        if mode != modes[bus]:
            modes[bus], state.stale[bus], switched = mode, True, True
    return switched


@kernel
def _mismatch(grid: GridArrays, setting: Setting, state: FlowState, ranges: Floats, sides: Floats) -> float:
    modes, needs, voltages = state.modes, state.needs, state.voltages
    for bus in range(len(modes)):
        sides[bus, 0] = 0.0 if modes[bus] == DEAD else -needs[bus, 0]
        if modes[bus] == DEAD:
            sides[bus, 1] = 0.0
        elif modes[bus] == HOLDING:
            sides[bus, 1] = PIN * (setting.set_points[bus] - voltages[bus, 1])
        else:
            sides[bus, 1] = ranges[bus, int(modes[bus] == UPPER)] - needs[bus, 1]
    _supply(grid, setting, state, sides, 1.0)
    largest = 0.0
    for bus in range(len(modes)):
        error = max(abs(sides[bus, 0]), abs(sides[bus, 1]) * (10 / PIN if modes[bus] == HOLDING else 1.0))
        if not error <= largest:
            largest = error if error == error else np.inf
    return largest


@kernel
def iterate(grid: GridArrays, setting: Setting, state: FlowState, tolerance: float) -> bool:
    """Whether the largest mismatch falls below the tolerance."""
    voltages, islands, deliveries = state.voltages, setting.islands, state.deliveries
    ranges, sides = np.zeros_like(voltages), np.empty_like(voltages)
    for unit, bus in enumerate(grid.generator_buses):
        if setting.generators[unit] > 0:
            for side in range(2):
                ranges[bus, side] += setting.generators[unit] * grid.reactive_limits[unit, side]
    last, stepped = np.inf, False
    for _ in range(_MOST_STEPS):
        _evaluate(grid, setting, state)
        error = _mismatch(grid, setting, state, ranges, sides)
        # Far from a solution, the reactive powers say little.
        switched = _switch(setting, state, ranges, _PLAY * tolerance if stepped and error < 0.1 else np.inf)
        if switched:
            error, last = _mismatch(grid, setting, state, ranges, sides), np.inf
        if error < tolerance and stepped:
            return True
        if not error < 1e6 or voltages[:, 1].min() < 0.1:
            return False
        if error > 0.2 * last:
            state.stale[:] = True
        if state.stale.any():
            linearise(grid, setting, state)
        _supply(grid, setting, state, sides, -1.0)
        needed = np.zeros(len(setting.anchors))
        for bus in range(len(islands)):
            if islands[bus] >= 0:
                needed[islands[bus]] -= (
                    deliveries[bus, 0] * sides[bus, 0] + deliveries[bus, 1] * sides[bus, 1]
                )
        for island in range(len(needed)):
            _share(grid, setting, state, island, needed[island])
        _supply(grid, setting, state, sides, 1.0)
        solve(grid.pattern, state.factors, sides)
        longest = 0.0
        for bus in range(len(islands)):
            longest = max(longest, abs(sides[bus, 1]))
        length = min(1.0, 0.25 / longest)
        for bus in range(len(islands)):
            voltages[bus, 0] += length * sides[bus, 0]
            voltages[bus, 1] += length * sides[bus, 1]
        last, stepped = error, True
    return False
