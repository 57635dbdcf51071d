"""One power flow after an outage, and the slopes of its limits by implicit differentiation."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats, Ints, scatter
from ..flow.factors import solve
from ..flow.kernels import inner, kernel
from ..flow.newton import PIN, output_of, restart, slopes
from ..flow.state import (
    ANGLE,
    HOLDING,
    ISLANDS,
    MAGNITUDE,
    UPPER,
    FlowState,
    GridArrays,
    reactive_ranges,
)
from .verdicts import VOLTAGE_SCALE, OutageRules


@inner
def _add_slope(
    grid: GridArrays, rules: OutageRules, state: FlowState, limit: int, weight: float, sides: Floats
) -> None:
    """Add a multiple of the slopes of a limit's excess by the angles and the magnitudes."""
    bus, n_buses = limit - len(rules.ratings), len(sides)
    if bus >= n_buses:
        sides[bus - n_buses, ANGLE] += weight
    elif bus >= 0:
        is_low = (
            2 * state.voltages[bus, MAGNITUDE] < rules.voltage_limits[bus, 0] + rules.voltage_limits[bus, 1]
        )
        sides[bus, MAGNITUDE] += weight * (-VOLTAGE_SCALE if is_low else VOLTAGE_SCALE)
    else:
        flows = state.flows
        side = int(
            np.hypot(flows[limit, 1, 0], flows[limit, 1, 1])
            > np.hypot(flows[limit, 0, 0], flows[limit, 0, 1])
        )
        P, Q = flows[limit, side, 0], flows[limit, side, 1]
        own, other = np.int64(grid.ends[side, limit]), np.int64(grid.ends[1 - side, limit])
        weight *= state.service[limit] / rules.ratings[limit] / max(np.hypot(P, Q), 1e-12)
        by_own, by_other = slopes(grid.admittances, state.voltages, limit, side, own, other, weight)
        for column in range(2):
            sides[own, column] += P * by_own[column] + Q * by_own[2 + column]
            sides[other, column] += P * by_other[column] + Q * by_other[2 + column]


@kernel
def _pulls(
    grid: GridArrays, rules: OutageRules, state: FlowState, limits: Ints, weights: Floats, found: Floats
) -> None:
    """For each row of weights on some excesses, find their sum's slopes by the P and Q put in at each bus.

    The generators take up the imbalance. Where they hold the voltage, the second slope is by its set point.
    """
    for row in range(len(weights)):
        sides = found[row]
        for place in range(len(limits)):
            _add_slope(grid, rules, state, limits[place], weights[row, place], sides)
        solve(grid.pattern, state.factors, sides, np.bool_(True), 0.0)
        for island in range(state.counts[ISLANDS]):
            caused, delivered = 0.0, 1e-300
            for source in range(len(grid.source_buses)):
                bus = grid.source_buses[source]
                output = output_of(grid.real, grid.shares, grid.real_limits, source, state.shifts[island])
                if (
                    state.islands[bus] == island
                    and grid.real_limits[source, 0] < output < grid.real_limits[source, 1]
                ):
                    share = state.service[grid.source_devices[source]] * grid.shares[source]
                    caused += share * sides[bus, 0]
                    delivered += share * state.deliveries[bus, 0]
            for bus in range(len(sides)):
                if state.islands[bus] == island:
                    for kind in range(2):
                        sides[bus, kind] -= caused / delivered * state.deliveries[bus, kind]
        for bus in grid.sites:
            sides[bus, 1] *= PIN if state.modes[bus] == HOLDING else 1.0


class Aftermath(NamedTuple):
    """A solved power flow, with the excess of each branch and then of each bus.

    Those are numbered in that order, and the numbers after them stand for the buses' angles.
    """

    grid: GridArrays
    rules: OutageRules
    state: FlowState
    excesses: Floats

    def worst(self, count: int) -> Ints:
        """Return the limits with the largest excesses, the worst first."""
        limits = np.argpartition(-self.excesses, min(count, len(self.excesses)) - 1)[:count]
        limits = limits[np.argsort(-self.excesses[limits])]
        return limits[np.isfinite(self.excesses[limits])]

    def by_dispatch(self, limits: Ints, reach: float) -> tuple[Floats, Floats]:
        """Return each limit's slopes by the sources' real powers, and by the buses' set points.

        A generator that the outage pushes into a limit only answers to moves that bring it out again. Its
        slope is that of the secant over a move of `reach` times its range.
        """
        grid, state, found = self.grid, self.state, self._pulls(limits, np.eye(len(limits)))
        (least, most), wanted = grid.real_limits.T, self._wanted()
        beyond = np.maximum(np.maximum(wanted - most, least - wanted), 0)
        answers = np.maximum(1 - beyond / np.maximum(reach * (most - least), 1e-12), 0)
        by_real = found[:, grid.source_buses, 0] + found[:, grid.source_buses, 1] * self._reactive(wanted)[1]
        return by_real * answers * state.service[grid.source_devices], found[:, :, 1] * (
            state.modes == HOLDING
        )

    def by_service(self, limits: Ints, weights: Floats) -> Floats:
        """Return the slopes of a weighted sum of excesses by each device's service."""
        grid, state, found = self.grid, self.state, self._pulls(limits, weights[None])[0]
        found[state.modes == HOLDING, 1] = 0
        wanted, (by_real, by_reactive) = self._wanted(), found[grid.source_buses].T
        of_sources = by_real * np.clip(wanted, *grid.real_limits.T) + by_reactive * self._reactive(wanted)[0]
        total = scatter(grid.source_devices, of_sources, len(state.service))
        total[: len(state.flows)] = -np.einsum("sbk,bsk->b", found.take(grid.ends, axis=0), state.flows)
        is_branch = limits < len(state.flows)
        own = limits[is_branch]
        total[own] += weights[is_branch] * (self.excesses[own] + self.rules.loading) / state.service[own]
        return total

    def _pulls(self, limits: Ints, weights: Floats) -> Floats:
        found = np.zeros((len(weights), len(self.grid.loads), 2))
        restart(self.grid, self.state)
        _pulls(self.grid, self.rules, self.state, limits, weights, found)
        return found

    def _wanted(self) -> Floats:
        """Return what each source would give if it had no limits."""
        islands = self.state.islands[self.grid.source_buses]
        return np.asarray(self.grid.real + self.state.shifts[islands] * self.grid.shares * (islands >= 0))

    def _reactive(self, wanted: Floats) -> tuple[Floats, Floats]:
        """Return the Q of each source that is at a limit, and its slope by P. The others get zeros."""
        modes = self.state.modes[self.grid.source_buses]
        ranges, by_real = reactive_ranges(self.grid, np.clip(wanted, *self.grid.real_limits.T))
        chosen = np.arange(len(modes)), (modes == UPPER).astype(int)
        is_limited = (modes != HOLDING) & np.isfinite(ranges[chosen])
        return np.where(is_limited, ranges[chosen], 0.0), by_real[chosen] * is_limited
