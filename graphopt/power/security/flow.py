"""The power flow after outages, from one dispatch.

Devices are numbered by their places in a `PowerNetwork`: first its branches, then its generators.
"""

from typing import Any, NamedTuple

import numpy as np

from ...errors import SolveError
from ...solvers.arrays import Bools, Floats, Ints, scatter
from ..network import PowerNetwork
from .factors import pattern_of
from .newton import HOLDING, UPPER, FlowState, GridArrays, Setting, linearise
from .outages import shared
from .rule import OutageResult, Rule
from .verdicts import after, excesses_of, find_islands, judge, pulls

# Between batches, Ctrl-C is heard.
_BATCH = 512


def grid_of(network: PowerNetwork, rule: Rule) -> GridArrays:
    base, buses, generators = network.case.base_mva, network.buses, network.generators
    loads, real_limits = buses[["Pd", "Qd"]].to_numpy() / base, generators[["Pmin", "Pmax"]].to_numpy() / base
    # A generator with no limit counts as one that could serve the load many times over.
    plenty = 10 * network.demand
    real_limits = np.nan_to_num(real_limits, posinf=plenty, neginf=-plenty)
    incident = np.argsort(network.ends.T.ravel(), kind="stable")

    def own(values: Floats) -> Floats:
        return np.array(values, float, order="C")

    return GridArrays(
        pattern_of(network.ends, len(buses)),
        network.ends.astype(np.uint32, order="C"),
        own(np.array(network.admittances).T),
        np.searchsorted(network.ends.T.ravel()[incident], np.arange(len(buses) + 1)),
        incident,
        own(loads),
        own(network.shunts.T),
        np.array(network.generator_buses, np.int64),
        own(real_limits),
        own(generators[["Qmin", "Qmax"]].to_numpy() / base),
        own(np.maximum(real_limits[:, 1], 0)),
        own(scatter(network.tied, network.tied_ratios, len(generators))),
        own(network.ratings),
        float(rule.loading),
        own(buses[["Vmin", "Vmax"]].to_numpy() + rule.voltage_margin * np.array([-1, 1])),
    )


class Verdicts(NamedTuple):
    outcomes: Ints
    #: The worst limit: a branch, or a bus after all the branches. It is -1 if there is none.
    limits: Ints
    #: By how much it is passed. Infinite with no power flow.
    excesses: Floats
    #: The excess if the outage had four times its effect. It ranks those that another dispatch may spoil.
    risks: Floats

    @property
    def violating(self) -> Bools:
        return self.outcomes >= OutageResult.OVERLOAD


class Aftermath(NamedTuple):
    """One solved power flow, and the slopes of its limits by implicit differentiation."""

    grid: GridArrays
    setting: Setting
    state: FlowState
    excesses: Floats

    def by_dispatch(self, limits: Ints, reach: float) -> tuple[Floats, Floats]:
        """Each limit's slopes by the generators' real powers, and by the buses' set points.

        A generator that the outage pushes into a limit only answers to moves that bring it out again. Its
        slope is that of the secant over a move of `reach` times its range.
        """
        grid, setting, state = self[:3]
        found = pulls(grid, setting, state, limits, np.eye(len(limits)))
        least, most = grid.real_limits.T
        wanted = self._wanted()
        beyond = np.maximum(np.maximum(wanted - most, least - wanted), 0)
        answers = setting.generators * np.maximum(1 - beyond / np.maximum(reach * (most - least), 1e-12), 0)
        holding, buses = state.modes == HOLDING, grid.generator_buses
        by_real = found[:, buses, 0] + found[:, buses, 1] * grid.ties * ~holding[buses]
        return by_real * answers, found[:, :, 1] * holding

    def by_service(self, limits: Ints, weights: Floats) -> Floats:
        """The slopes of a weighted sum of excesses by each device's service."""
        grid, setting, state = self[:3]
        found, buses = pulls(grid, setting, state, limits, weights[None])[0], grid.generator_buses
        found[state.modes == HOLDING, 1] = 0
        branches = -np.einsum("sbk,bsk->b", found[grid.ends], state.flows)
        own = limits[limits < len(branches)]
        loadings = (self.excesses[own] + grid.loading) / setting.branches[own]
        branches[own] += weights[limits < len(branches)] * loadings
        reactive = np.where(
            state.modes[buses] == UPPER, grid.reactive_limits[:, 1], grid.reactive_limits[:, 0]
        )
        generators = found[buses, 0] * np.clip(self._wanted(), *grid.real_limits.T)
        return np.concatenate(
            [branches, generators + found[buses, 1] * np.where(np.isinf(reactive), 0, reactive)]
        )

    def _wanted(self) -> Floats:
        shifts = np.append(self.state.shifts, 0)[self.setting.islands[self.grid.generator_buses]]
        return np.asarray(self.setting.real + shifts * self.grid.shares)


class PowerFlow:
    """From a solved base case, per unit and in radians."""

    def __init__(self, grid: GridArrays, magnitudes: Floats, angles: Floats, real: Floats) -> None:
        self.real, self.magnitudes = np.array(real, float), np.array(magnitudes, float)
        # A dispatchable load takes what it was dispatched, and holds no voltage.
        reactive = np.where(grid.ties[:, None] != 0, (grid.ties * self.real)[:, None], grid.reactive_limits)
        self.grid = grid = grid._replace(reactive_limits=reactive)
        n_buses, n_branches = len(grid.loads), len(grid.ratings)
        self.n_devices = n_branches + len(real)
        loads = np.abs(grid.loads[grid.loads[:, 0] != 0, 0])
        # 0.1 MVA on the usual base, and less where the loads are small.
        self._tolerance = float(np.clip(0.02 * np.median(loads) if len(loads) else 0, 1e-5, 1e-3))
        service = np.ones(self.n_devices)
        self._base = Setting(
            self.real,
            self.magnitudes,
            service[:n_branches],
            service[n_branches:],
            *find_islands(grid, service)[:3],
        )
        start = FlowState(
            np.column_stack([angles, magnitudes]),
            np.zeros(n_buses, np.int64),
            np.zeros(0),
            np.zeros(0),
            np.zeros((n_branches, 2, 2)),
            np.zeros((n_buses, 2)),
            np.zeros((n_branches, 2)),
            np.zeros((len(grid.pattern.columns), 4)),
            np.ones(n_buses, bool),
            np.zeros((n_buses, 2)),
        )
        _, _, excess, self._base, self._start = after(grid, self._base, start, service, self._tolerance)
        if excess == np.inf:
            raise SolveError("This dispatch has no power flow even with no outage")
        self._start.stale[:] = True
        linearise(grid, self._base, self._start)

    def judge(self, outages: Ints) -> Verdicts:
        """For rows of devices, in which -1 is none. The ranks share the work, so all must call it."""

        def judged(mine: Ints) -> Any:
            batches = np.split(np.array(mine, np.int64, order="C"), np.arange(_BATCH, len(mine), _BATCH))
            return np.concatenate(
                [judge(self.grid, self._base, self._start, batch, self._tolerance) for batch in batches]
            ).tolist()

        merged = np.reshape(shared(judged, outages), (-1, 4))
        return Verdicts(merged[:, 0].astype(int), merged[:, 1].astype(int), merged[:, 2], merged[:, 3])

    def relaxed(self, lost: Floats) -> Aftermath | None:
        """With a share of each device lost. None if there is no power flow that serves the load."""
        _, _, excess, setting, state = after(self.grid, self._base, self._start, 1 - lost, self._tolerance)
        return (
            None
            if excess == np.inf
            else Aftermath(self.grid, setting, state, excesses_of(self.grid, setting, state))
        )
