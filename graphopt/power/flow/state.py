"""The arrays on which the power flow's kernels work, per unit and in radians.

A source is a generator or a terminal of a DC line. A device is what can fail: devices are numbered by their
places in a `PowerNetwork`, first its branches, then its generators, then its DC lines.
"""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from ..network import PowerNetwork
from .factors import Factors, Pattern, empty_factors, pattern_of

#: What a bus does: its sources are at their lower reactive limit, hold its voltage, or are at the upper.
LOWER, HOLDING, UPPER, DEAD = -1, 0, 1, 2
#: The columns of `FlowState.voltages`, and the entries of `FlowState.counts`.
ANGLE, MAGNITUDE, COSINE, SINE = range(4)
ISLANDS, PARTS, STEPS = range(3)
#: A source with no limit counts as one that could serve the load this many times over.
_PLENTY = 10


class GridArrays(NamedTuple):
    """What no outage changes. Pairs are P and Q, or lower and upper."""

    pattern: Pattern
    ends: Ints
    #: By branch and end, the members of `End`.
    admittances: Floats
    loads: Floats
    #: What each bus's shunt draws at a voltage of 1.
    shunts: Floats
    #: The buses whose angles are given, and which take up any real power. Others leave that to `shares`.
    is_slack: Bools
    #: The buses that have sources.
    sites: Ints
    source_buses: Ints
    source_devices: Ints
    real_limits: Floats
    reactive_limits: Floats
    #: By source and side, a further limit on Q: its slope by P, and its value where P is 0.
    curves: Floats
    #: In proportion to these, an island's sources share its imbalance.
    shares: Floats
    #: The dispatch: each source's P, and each bus's voltage if it is held.
    real: Floats
    set_points: Floats


class FlowState(NamedTuple):
    """Where the method starts, and what it leaves."""

    #: By device: from 0 for one that is out, to 1.
    service: Floats
    #: Each bus's island, or -1 where it has no power. An island's anchor is the bus that keeps its angle.
    islands: Ints
    anchors: Ints
    #: Of the islands, of the connected parts with or without power, and of Newton's steps.
    counts: Ints
    voltages: Floats
    modes: Ints
    #: By island: how far its generators have moved, in their shares, and the power that they cannot give.
    shifts: Floats
    shortfalls: Floats
    #: P and Q by branch and end, as if it were fully in service.
    flows: Floats
    #: By bus: the P and Q that it needs from its sources; and the P, least Q and most Q that they give.
    needs: Floats
    supplies: Floats
    #: By bus: the mismatch of P and Q, and then the step in angle and magnitude.
    sides: Floats
    factors: Factors
    #: By bus: whether the factors pin its angle, and its magnitude.
    pins: Bools
    #: What the anchor gets of a unit of P or Q that is put in at each bus.
    deliveries: Floats

    def copy(self) -> FlowState:
        factors = Factors._make(array.copy() for array in self.factors)
        return FlowState._make(factors if isinstance(part, Factors) else part.copy() for part in self)


def in_rows(values: Floats) -> Floats:
    """Return a copy of the one type that the kernels are compiled for."""
    return np.array(values, float, order="C")


def grid_of(network: PowerNetwork) -> GridArrays:
    """Generators share an imbalance in proportion to Pmax. The dispatch is yet to be filled in."""
    buses, n_sources, n_units = network.buses, len(network.sources), len(network.generators)
    plenty = _PLENTY * network.demand
    real_limits, reactive_limits = np.split(network.output_limits.T, 2)
    real_limits = np.nan_to_num(real_limits, posinf=plenty, neginf=-plenty)
    shares = np.maximum(real_limits[:, 1], 0) * (np.arange(n_sources) < n_units)
    curves = np.tile([[0.0, -np.inf], [0.0, np.inf]], (n_sources, 1, 1))
    on_reactive = network.couplings.where(network.couplings.dependent >= n_sources)
    for side, limits in enumerate([on_reactive.lower, on_reactive.upper]):
        given = np.isfinite(limits)
        curves[on_reactive.independent[given], side] = np.column_stack([on_reactive.slopes, limits])[given]
    line_devices = n_units + np.arange(len(network.dc_lines))
    return GridArrays(
        pattern_of(network.ends, len(buses)),
        network.ends.astype(np.uint32, order="C"),
        in_rows(np.array(network.admittances).T),
        in_rows(buses[["Pd", "Qd"]].to_numpy() / network.case.base_mva),
        in_rows(network.shunts.T),
        np.zeros(len(buses), bool),
        np.unique(network.source_buses).astype(np.int64),
        np.array(network.source_buses, np.int64),
        len(network.branches) + np.concatenate([np.arange(n_units), line_devices, line_devices]),
        in_rows(real_limits),
        in_rows(reactive_limits),
        curves,
        in_rows(shares),
        np.zeros(n_sources),
        np.ones(len(buses)),
    )


def count_devices(grid: GridArrays) -> int:
    return int(grid.source_devices.max(initial=len(grid.admittances) - 1)) + 1


def state_at(grid: GridArrays, magnitudes: Floats, angles: Floats) -> FlowState:
    """All is in service, and every source holds its voltage. The islands are yet to be filled in."""
    n_buses, most_islands = len(grid.loads), len(grid.sites)
    modes = np.full(n_buses, UPPER)
    modes[grid.sites] = HOLDING
    return FlowState(
        np.ones(count_devices(grid)),
        np.zeros(n_buses, np.int64),
        np.zeros(most_islands, np.int64),
        np.zeros(3, np.int64),
        in_rows(np.column_stack([angles, magnitudes, np.cos(angles), np.sin(angles)])),
        modes,
        np.zeros(most_islands),
        np.zeros(most_islands),
        np.zeros((len(grid.admittances), 2, 2)),
        np.zeros((n_buses, 2)),
        np.zeros((n_buses, 3)),
        np.zeros((n_buses, 2)),
        empty_factors(grid.pattern),
        np.zeros((n_buses, 2), bool),
        np.zeros((n_buses, 2)),
    )


def reactive_ranges(grid: GridArrays, real: Floats) -> tuple[Floats, Floats]:
    """Return each source's least and most Q at these real powers, and the slopes of those by the power."""
    on_curves = grid.curves[:, :, 0] * real[:, None] + grid.curves[:, :, 1]
    is_cut = on_curves * [-1, 1] <= grid.reactive_limits * [-1, 1]
    return np.where(is_cut, on_curves, grid.reactive_limits), is_cut * grid.curves[:, :, 0]
