"""The power flow of a case as it stands, with MATPOWER's meaning of its buses' types."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike

import numpy as np
import pandas as pd

from ...errors import ModelError, SolveError
from ...solvers.arrays import Bools, Floats, scatter
from ..case import PQ, REFERENCE, Case, as_case
from ..network import PowerNetwork
from ..sources import DC_LINE, costs_of
from ..start import calm_voltages
from ..tables import OperatingPoint, exceeded_limits, named_tables, tables_of
from .newton import converge, restart
from .state import ANGLE, DEAD, MAGNITUDE, STEPS, FlowState, GridArrays, grid_of, reactive_ranges, state_at

#: The largest mismatch of a solution, per unit.
_TOLERANCE = 1e-10
#: Or else this share of the largest admittance, since a smaller mismatch is lost in rounding.
_ROUNDING = 5e-15


@dataclass(frozen=True, eq=False)
class FlowResult:
    """A solved power flow. Its tables are those of an `OPFResult`, without the prices."""

    #: It is "converged", since a power flow that does not converge raises a `SolveError`.
    status: str
    #: The cost of the outputs in $/h, or None if the case has no costs.
    objective: float | None
    iterations: int
    buses: pd.DataFrame
    generators: pd.DataFrame
    branches: pd.DataFrame
    dc_lines: pd.DataFrame
    #: The limits that are exceeded, each with its quantity's value.
    limits: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables by name, as `--out` saves them, with the DC lines if the case has any."""
        return named_tables(self, ["buses", "generators", "branches", "limits"])


def power_flow(case: Case | str | PathLike[str], *, reactive_limits: bool = False) -> FlowResult:
    """Solve the AC power flow for a case's own loads, outputs and voltage set points.

    Each island's reference bus takes up its imbalance. An island with no load and no source has no voltage.

    Args:
        case: A `Case`, or the path of a MATPOWER file. It needs no costs.
        reactive_limits: Whether a bus lets go of its voltage where its generators reach their limits on Q.
            By default it does not, as in MATPOWER. A reference bus never does.

    Raises:
        ModelError: If the case cannot be read, or an island with load has nothing to hold its voltage.
        SolveError: If Newton's method does not converge.
    """
    network = PowerNetwork(as_case(case))
    is_holding, is_slack = _roles(network)
    is_live = np.isin(network.islands, network.islands[is_slack])
    own = grid_of(network)
    grid = _dispatched(network, own, is_holding, is_slack, reactive_limits)
    state = _solved(network, grid, is_holding, is_live)
    outputs = _outputs(network, own, grid, state, is_holding)
    angles, magnitudes = np.where(is_live, state.voltages[:, [ANGLE, MAGNITUDE]].T, 0.0)
    point, objective = OperatingPoint(magnitudes, angles, outputs), None
    if network.case.costs:
        pairs = zip(costs_of(network.case, network.sources), network.case.base_mva * outputs, strict=True)
        objective = float(sum(cost.at(power) for cost, power in pairs))
    steps, limits = int(state.counts[STEPS]), exceeded_limits(network, point)
    return FlowResult("converged", objective, steps, limits=limits, **tables_of(network, point))


def _roles(network: PowerNetwork) -> tuple[Bools, Bools]:
    """Mark the buses that hold their voltages, and those of them that take up the imbalance."""
    buses, sites, types = network.buses, network.source_buses, network.buses["type"].to_numpy()
    is_holding = np.zeros(len(buses), bool)
    is_holding[sites[(types[sites] != PQ) | (network.sources["element"] == DC_LINE)]] = True
    is_slack = is_holding & (types == REFERENCE)
    is_used = buses[["Pd", "Qd"]].to_numpy().any(axis=1) | np.isin(np.arange(len(buses)), sites)
    generating = np.unique(network.generator_buses)
    for island in np.setdiff1d(network.islands[is_used], network.islands[is_slack]):
        candidates = generating[(network.islands[generating] == island) & is_holding[generating]]
        if not len(candidates):
            raise ModelError(
                f"The island of bus {buses.index[network.islands == island][0]} has no generator in service "
                "on a bus of type 2 or 3, so nothing holds its voltage"
            )
        # As in MATPOWER, the first PV bus stands in for a missing reference.
        is_slack[candidates[0]] = True
    if not is_slack.any():
        raise ModelError(f"{network.case.name} has no load and no generator in service")
    return is_holding, is_slack


def _dispatched(
    network: PowerNetwork, grid: GridArrays, is_holding: Bools, is_slack: Bools, has_limits: bool
) -> GridArrays:
    """Return the grid with the case's set points, and with the limits that this power flow keeps."""
    sources, sites = network.sources, network.source_buses
    (real, reactive), voltages = sources[["Pg", "Qg"]].to_numpy().T / network.case.base_mva, sources["Vg"]
    is_usable = np.isfinite(real) & np.where(
        is_holding[sites], voltages.between(0, np.inf, "neither"), np.isfinite(reactive)
    )
    for element, number in sources.loc[~is_usable, ["element", "number"]].to_numpy():
        raise ModelError(
            f"A power flow needs a finite P and Q, and a positive voltage, for {element} {number}"
        )
    set_points = np.ones(len(network.buses))
    # Of several sources on a bus, the last sets the voltage.
    set_points[sites] = voltages
    unlimited = np.tile([-np.inf, np.inf], (len(sites), 1))
    is_limited = (is_holding & ~is_slack & has_limits)[sites, None]
    limits = np.where(is_limited, reactive_ranges(grid, real)[0], unlimited)
    return grid._replace(
        is_slack=is_slack,
        real=np.array(real),
        set_points=set_points,
        real_limits=unlimited,
        reactive_limits=np.where(is_holding[sites, None], limits, reactive[:, None]),
        curves=np.stack([np.zeros_like(unlimited), unlimited], axis=-1),
    )


def _starts(network: PowerNetwork) -> Iterator[tuple[Floats, Floats]]:
    """Yield magnitudes and angles: the case's own, and then those at which the branches carry the least."""
    angles = np.radians(network.buses["Va"].to_numpy())
    across = np.subtract(*angles[network.ends]) - np.radians(network.branches["shift"].to_numpy())
    # Flat angles are far off across a transformer that shifts by 150°, and may lead to a collapsed solution.
    if (np.cos(across) > 0).all():
        yield network.buses["Vm"].to_numpy(), angles
    yield calm_voltages(network)


def _solved(network: PowerNetwork, grid: GridArrays, is_holding: Bools, is_live: Bools) -> FlowState:
    given = np.radians(network.buses["Va"].to_numpy())
    tolerance = max(_TOLERANCE, _ROUNDING * np.abs(grid.admittances).max(initial=0.0))
    for magnitudes, angles in _starts(network):
        magnitudes = np.where(is_holding, grid.set_points, np.where(magnitudes > 0, magnitudes, 1.0))
        state = state_at(grid, magnitudes, np.where(grid.is_slack, given, angles))
        # The slack buses take the place of anchors.
        state.anchors[:], state.modes[~is_live] = -1, DEAD
        restart(grid, state)
        if converge(grid, state, tolerance):
            # A pinned angle moves a little, which turns its whole island.
            drifts = np.zeros(network.islands.max() + 1)
            drifts[network.islands[grid.is_slack]] = (state.voltages[:, ANGLE] - given)[grid.is_slack]
            state.voltages[:, ANGLE] -= drifts[network.islands]
            return state
    weakest = network.buses.index[int(np.nan_to_num(state.voltages[:, MAGNITUDE], nan=np.inf).argmin())]
    raise SolveError(
        "The power flow does not converge, from the case's voltages or from a start of its own. "
        f"The voltage fell furthest at bus {weakest}: the network may be unable to carry these powers"
    )


def _outputs(
    network: PowerNetwork, own: GridArrays, grid: GridArrays, state: FlowState, is_holding: Bools
) -> Floats:
    """Divide what each bus needs among its sources, as MATPOWER does. `own` has the case's limits."""
    sites, real = network.source_buses, grid.real.copy()

    def at_own_bus(values: Floats) -> Floats:
        return np.asarray(scatter(sites, values, len(network.buses))[sites])

    # The first generator on a reference bus takes the imbalance.
    firsts = np.unique(sites, return_index=True)[1]
    slacks = firsts[grid.is_slack[sites[firsts]]]
    real[slacks] += (state.needs[sites, 0] - at_own_bus(real))[slacks]

    # The sources on a bus are at one share of their ranges of Q. A large range stands for an endless one.
    needed, ranges = state.needs[sites, 1], reactive_ranges(own, real)[0].T
    large = np.abs(needed) + at_own_bus(np.where(np.isfinite(ranges), np.abs(ranges), 0.0).sum(axis=0))
    least, most = np.clip(ranges, -large, large)
    widths = np.where(at_own_bus(most - least) > 0, most - least, 1.0)
    shared = least + (needed - at_own_bus(least)) * widths / at_own_bus(widths)
    return np.append(real, np.where(is_holding[sites], shared, grid.reactive_limits[:, 0]))
