"""Newton's method for the power flow, with a shared imbalance and reactive limits.

Each bus has an angle and a magnitude, and a row for each of P and Q. Where sources hold the voltage, a large
number on the diagonal pins the magnitude, and so does one for the angle of each island's anchor. The matrix
so keeps its pattern. Its factors are updated for an outage or a limit, and made anew if progress is slow.
"""

from typing import Any

import numpy as np

from ...solvers.arrays import Floats
from ..network import End
from .factors import Block, add, factor, solve, transposed, update
from .kernels import inlined, inner, kernel, shared_with_python
from .state import (
    ANGLE,
    COSINE,
    DEAD,
    HOLDING,
    ISLANDS,
    MAGNITUDE,
    SINE,
    STEPS,
    UPPER,
    FlowState,
    GridArrays,
)

#: It is far above any admittance, and yet leaves six digits when it is taken out again.
PIN = 1e10
#: It leaves room for slow steps with old factors, and for buses that switch between their limits.
_MOST_STEPS = 40
#: A reactive limit is passed by this many tolerances before its bus lets go of the voltage.
_PLAY = 2.0
#: Reactive powers say little until the mismatch is below this.
_NEAR = 0.1
#: An error in a voltage that is held counts as this many times as much power.
_VOLTAGE_WEIGHT = 10.0
#: A bus holds its voltage again once that passes its set point by this share of the play in reactive power.
_VOLTAGE_PLAY = 0.01
_LONGEST_STEP = 0.25  # in a magnitude
#: No grid runs at a lower voltage, so the method has failed there.
_COLLAPSED = 0.1
#: So it has at a larger mismatch, per unit.
_DIVERGED = 1e6
#: A mismatch below this share of the tolerance is left out of a step, which then visits fewer buses.
_NEGLIGIBLE = 1e-4
#: Up to this turn in radians, four terms of their series give the sine and the cosine to rounding.
_SMALL_TURN = 0.1
#: Bisection alone would reach rounding in so many steps of sharing an imbalance.
_MOST_SHARING_STEPS = 60
#: The power that may be left unshared, per unit. It is below any tolerance of the mismatch.
_SHARED = 1e-11

_power = shared_with_python(End.power)


@shared_with_python
def _seen_from(admittances: Floats, voltages: Floats, branch: int, side: int, own: Any, other: Any) -> Any:
    """Return a branch's end, and its voltage times the conjugate of the other end's."""
    product = voltages[own, MAGNITUDE] * voltages[other, MAGNITUDE]
    real = voltages[own, COSINE] * voltages[other, COSINE] + voltages[own, SINE] * voltages[other, SINE]
    imaginary = voltages[own, SINE] * voltages[other, COSINE] - voltages[own, COSINE] * voltages[other, SINE]
    own_g, own_b = admittances[branch, side, 0], admittances[branch, side, 1]
    end = End(own_g, own_b, admittances[branch, side, 2], admittances[branch, side, 3])
    return end, product * real, product * imaginary


@shared_with_python
def flow_into(admittances: Floats, voltages: Floats, branch: int, side: int, own: Any, other: Any) -> Any:
    """Return the P and Q into a branch at one end."""
    end, real, imaginary = _seen_from(admittances, voltages, branch, side, own, other)
    return _power(end, voltages[own, MAGNITUDE] ** 2, real, imaginary)


@shared_with_python
def slopes(
    admittances: Floats, voltages: Floats, branch: int, side: int, own: Any, other: Any, share: float
) -> tuple[Block, Block]:
    """Return the slopes of a share of the P and Q into a branch, by this end's voltage and by the other's."""
    end, real, imaginary = _seen_from(admittances, voltages, branch, side, own, other)
    here, there = voltages[own, MAGNITUDE], voltages[other, MAGNITUDE]
    real, imaginary = share * real, share * imaginary
    by_angle = _power(end, 0.0, -imaginary, real)
    by_own = _power(end, 2 * share * here, real / here, imaginary / here)
    by_other = _power(end, 0.0, real / there, imaginary / there)
    return (
        (by_angle[0], by_own[0], by_angle[1], by_own[1]),
        (-by_angle[0], by_other[0], -by_angle[1], by_other[1]),
    )


@inner
def evaluate(grid: GridArrays, state: FlowState) -> None:
    """Find the flows and the needs."""
    voltages, needs, flows, service = state.voltages, state.needs, state.flows, state.service
    ends, admittances = grid.ends, grid.admittances
    for bus in range(len(voltages)):
        for kind in range(2):
            needs[bus, kind] = grid.loads[bus, kind] + grid.shunts[bus, kind] * voltages[bus, MAGNITUDE] ** 2
    for branch in range(len(flows)):
        one, other, share = ends[0, branch], ends[1, branch], service[branch]
        sender, real, imaginary = _seen_from(admittances, voltages, branch, 0, one, other)
        receiver, _, _ = _seen_from(admittances, voltages, branch, 1, other, one)
        sent = _power(sender, voltages[one, MAGNITUDE] ** 2, real, imaginary)
        received = _power(receiver, voltages[other, MAGNITUDE] ** 2, real, -imaginary)
        for kind in range(2):
            flows[branch, 0, kind], flows[branch, 1, kind] = sent[kind], received[kind]
            needs[one, kind] += share * sent[kind]
            needs[other, kind] += share * received[kind]


@inner
def _pins_wanted(mode: int, is_anchor: bool) -> tuple[bool, bool]:
    return mode == DEAD or is_anchor, mode in (HOLDING, DEAD)


@inner
def linearise(grid: GridArrays, state: FlowState) -> None:
    """Make the matrix anew, and factor it."""
    pattern, factors, voltages, ends = grid.pattern, state.factors, state.voltages, grid.ends
    factors.pivots[:] = factors.upper[:] = factors.lower[:] = 0.0
    for bus in range(len(voltages)):
        is_anchor = grid.is_slack[bus] or state.anchors[state.islands[bus]] == bus
        state.pins[bus, 0], state.pins[bus, 1] = pins = _pins_wanted(state.modes[bus], is_anchor)
        of_P, of_Q = (
            2 * voltages[bus, MAGNITUDE] * grid.shunts[bus, 0],
            2 * voltages[bus, MAGNITUDE] * grid.shunts[bus, 1],
        )
        add(factors.pivots, bus, (PIN * pins[0], of_P, 0.0, of_Q + PIN * pins[1]))
    for branch in range(len(state.flows)):
        for side in range(2):
            own, other = ends[side, branch], ends[1 - side, branch]
            by_own, by_other = slopes(
                grid.admittances, voltages, branch, side, own, other, state.service[branch]
            )
            add(factors.pivots, own, by_own)
            if pattern.ranks[own] < pattern.ranks[other]:
                add(factors.upper, pattern.slots[branch], by_other)
            else:
                add(factors.lower, pattern.slots[branch], transposed(by_other))
    factor(pattern, factors)
    find_deliveries(grid, state)


@kernel
def restart(grid: GridArrays, state: FlowState) -> None:
    """Make the flows, the needs and the factors those of the state's voltages."""
    evaluate(grid, state)
    linearise(grid, state)


@inner
def find_deliveries(grid: GridArrays, state: FlowState) -> None:
    state.deliveries[:] = 0.0
    for anchor in state.anchors[: state.counts[ISLANDS]]:
        state.deliveries[anchor, 0] = PIN
    solve(grid.pattern, state.factors, state.deliveries, np.bool_(True), 0.0)


@inner
def repin(grid: GridArrays, state: FlowState, bus: int, may_release: Any) -> None:
    """Update the factors for a bus's mode, and for whether it is an anchor."""
    is_anchor = grid.is_slack[bus] or state.anchors[state.islands[bus]] == bus
    angle, magnitude = _pins_wanted(state.modes[bus], is_anchor)
    if not may_release:
        angle, magnitude = angle or state.pins[bus, 0], magnitude or state.pins[bus, 1]
    on_angle, on_magnitude = int(angle) - int(state.pins[bus, 0]), int(magnitude) - int(state.pins[bus, 1])
    if on_angle or on_magnitude:
        change = PIN * on_angle, 0.0, 0.0, PIN * on_magnitude
        update(grid.pattern, state.factors, bus, change, bus, (0.0, 0.0, 0.0, 0.0))
        state.pins[bus, 0], state.pins[bus, 1] = angle, magnitude
        # The deliveries may be rough, but this one would now multiply a pinned row.
        state.deliveries[bus, 1] = 0.0


@inner
def output_of(real: Floats, shares: Floats, limits: Floats, source: int, shift: float) -> float:
    return min(max(real[source] + shift * shares[source], limits[source, 0]), limits[source, 1])  # type: ignore[no-any-return]


@inner
def _share(grid: GridArrays, state: FlowState, island: int) -> None:
    """Find the shift at which an island's sources deliver its shortfall, by Newton's steps in a bracket."""
    real, shares, limits = grid.real, grid.shares, grid.real_limits
    needed, shift, low, high = state.shortfalls[island], state.shifts[island], -np.inf, np.inf
    for _ in range(_MOST_SHARING_STEPS):
        missing, slope = needed, 0.0
        # Where no source is free to move, the nearest shifts at which one would be.
        below, above = -np.inf, np.inf
        for source, bus in enumerate(grid.source_buses):
            weight = state.service[grid.source_devices[source]] * state.deliveries[bus, 0]
            if state.islands[bus] == island and weight != 0:
                output = output_of(real, shares, limits, source, shift)
                missing -= weight * output
                if limits[source, 0] < output < limits[source, 1]:
                    slope += weight * shares[source]
                elif shares[source] > 0 and limits[source, 0] < limits[source, 1] and slope == 0:
                    inside = (limits[source, 0] + limits[source, 1]) / 2
                    turn = (inside - real[source]) / shares[source]
                    below, above = (below, min(above, turn)) if output < inside else (max(below, turn), above)
        state.shifts[island], state.shortfalls[island] = shift, missing
        low, high = (shift, high) if missing > 0 else (low, shift)
        shift = shift + missing / slope if slope > 0 else (above if missing > 0 else below)
        if abs(missing) < _SHARED or not abs(shift) < np.inf:
            return
        if not low < shift < high:
            shift = (low + high) / 2


@inner
def _supply(grid: GridArrays, state: FlowState) -> None:
    """Find what the sources give, and what they can."""
    supplies, limits, curves = state.supplies, grid.reactive_limits, grid.curves
    for bus in grid.sites:
        supplies[bus, 0] = supplies[bus, 1] = supplies[bus, 2] = 0.0
    for source, bus in enumerate(grid.source_buses):
        island, service = state.islands[bus], state.service[grid.source_devices[source]]
        if island >= 0 and service > 0:
            P = output_of(grid.real, grid.shares, grid.real_limits, source, state.shifts[island])
            supplies[bus, 0] += service * P
            supplies[bus, 1] += service * max(
                limits[source, 0], curves[source, 0, 0] * P + curves[source, 0, 1]
            )
            supplies[bus, 2] += service * min(
                limits[source, 1], curves[source, 1, 0] * P + curves[source, 1, 1]
            )
    for island in range(state.counts[ISLANDS]):
        supplies[state.anchors[island], 0] += state.shortfalls[island]


@inner
def _switch(grid: GridArrays, state: FlowState, play: float) -> bool:
    """Let go of voltages that need too much reactive power. Hold again those that pass their set points."""
    switched = False
    for bus in grid.sites:
        mode, need, least, most = (
            state.modes[bus],
            state.needs[bus, 1],
            state.supplies[bus, 1],
            state.supplies[bus, 2],
        )
        if mode == DEAD:
            continue
        if least >= most:
            mode = UPPER
        elif mode == HOLDING:
            mode = int(need > most + play) - int(need < least - play)
        elif mode * (state.voltages[bus, MAGNITUDE] - grid.set_points[bus]) > _VOLTAGE_PLAY * play:
            mode = HOLDING
        if mode != state.modes[bus]:
            state.modes[bus], switched = mode, True
    return switched


@inner
def mismatch(grid: GridArrays, state: FlowState) -> float:
    """Fill in the right-hand sides, and return the largest error."""
    needs, supplies, sides, largest = state.needs, state.supplies, state.sides, 0.0
    for bus, mode in enumerate(state.modes):
        P = 0.0 if mode == DEAD or grid.is_slack[bus] else supplies[bus, 0] - needs[bus, 0]
        if mode == HOLDING:
            gap = grid.set_points[bus] - state.voltages[bus, MAGNITUDE]
            Q, error = PIN * gap, _VOLTAGE_WEIGHT * abs(gap)
        else:
            Q = 0.0 if mode == DEAD else supplies[bus, 1 + (mode == UPPER)] - needs[bus, 1]
            error = abs(Q)
        sides[bus, 0], sides[bus, 1] = P, Q
        if not (error <= largest and abs(P) <= largest):
            largest = max(error, abs(P)) if np.isfinite(error + P) else np.inf
    return largest


@inner
def _balance(grid: GridArrays, state: FlowState) -> None:
    """Move the sources so that the coming step leaves nothing to the anchors."""
    sides, supplies, deliveries, shortfalls = state.sides, state.supplies, state.deliveries, state.shortfalls
    for bus in grid.sites:
        sides[bus, 0] -= supplies[bus, 0]
    for island in range(state.counts[ISLANDS]):
        needed = 0.0
        for bus, own in enumerate(state.islands):
            if own == island:
                needed -= deliveries[bus, 0] * sides[bus, 0] + deliveries[bus, 1] * sides[bus, 1]
        shortfalls[island] = needed
        _share(grid, state, island)
    _supply(grid, state)
    for bus in grid.sites:
        sides[bus, 0] += supplies[bus, 0]


@inner
def _advance(voltages: Floats, steps: Floats) -> bool:
    """Take the step, or a part of it. Return whether the voltages are still of use."""
    longest = 0.0
    for bus in range(len(steps)):
        longest = max(longest, abs(steps[bus, MAGNITUDE]))
    length, is_usable = min(1.0, _LONGEST_STEP / longest), True
    for bus in range(len(steps)):
        turn = length * steps[bus, ANGLE]
        voltages[bus, ANGLE] += turn
        voltages[bus, MAGNITUDE] += length * steps[bus, MAGNITUDE]
        is_usable &= voltages[bus, MAGNITUDE] >= _COLLAPSED
        if abs(turn) < _SMALL_TURN:
            square, old_cosine, old_sine = turn * turn, voltages[bus, COSINE], voltages[bus, SINE]
            cosine = 1 - square * (1 / 2 - square * (1 / 24 - square * (1 / 720 - square * (1 / 40320))))
            sine = turn * (1 - square * (1 / 6 - square * (1 / 120 - square * (1 / 5040))))
            voltages[bus, COSINE] = old_cosine * cosine - old_sine * sine
            voltages[bus, SINE] = old_sine * cosine + old_cosine * sine
        else:
            voltages[bus, COSINE], voltages[bus, SINE] = (
                np.cos(voltages[bus, ANGLE]),
                np.sin(voltages[bus, ANGLE]),
            )
    return is_usable


@inlined
def iterate(grid: GridArrays, state: FlowState, tolerance: float, contraction: float) -> bool:
    """Return whether the largest mismatch falls below the tolerance. It goes on from a `restart`.

    The matrix is factored anew unless a step leaves less than the share `contraction` of the mismatch.
    """
    _supply(grid, state)
    last = np.inf
    for _ in range(_MOST_STEPS):
        error, has_stepped = mismatch(grid, state), state.counts[STEPS] > 0
        if _switch(grid, state, _PLAY * tolerance if has_stepped and error < _NEAR else np.inf):
            error, last = mismatch(grid, state), np.inf
        if error < tolerance and has_stepped:
            return True
        if not error < _DIVERGED:
            return False
        if error > contraction * last:
            linearise(grid, state)
        for bus in grid.sites:
            if state.pins[bus, 1] != (state.modes[bus] in (HOLDING, DEAD)):
                repin(grid, state, bus, np.bool_(True))
        _balance(grid, state)
        solve(grid.pattern, state.factors, state.sides, np.bool_(False), _NEGLIGIBLE * tolerance)
        if not _advance(state.voltages, state.sides):
            return False
        evaluate(grid, state)
        state.counts[STEPS] += 1
        last = error
    return False


@kernel
def converge(grid: GridArrays, state: FlowState, tolerance: float) -> bool:
    """Iterate with new factors at every step, as a start that may be far off needs."""
    return iterate(grid, state, tolerance, 0.0)
