"""A state of the network as tables, in MW, MVAr and degrees."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..solvers.arrays import Floats
from .network import PowerNetwork
from .sources import DC_LINE, GENERATOR

#: A quantity is at its limit within this share of its size, or of 1 per unit.
_NEAR = 1e-5


class OperatingPoint(NamedTuple):
    """Per unit and in radians. The arrays may have a leading axis of scenarios."""

    magnitudes: Floats
    angles: Floats
    #: The P of every source, followed by the Q of every source.
    outputs: Floats


def table_of(element: str, numbers: pd.Index, scenarios: pd.Index | None, **columns: Any) -> pd.DataFrame:
    """Return a row for each element, or for each scenario and element. The columns are broadcast."""
    if scenarios is None:
        return pd.DataFrame({key: np.asarray(item) for key, item in columns.items()}, numbers.rename(element))
    rows = pd.MultiIndex.from_product([scenarios, numbers], names=["scenario", element])
    shape = len(scenarios), len(numbers)
    return pd.DataFrame({key: np.broadcast_to(item, shape).ravel() for key, item in columns.items()}, rows)


def dc_line_columns(network: PowerNetwork, outputs: Floats) -> dict[str, Floats]:
    """As in MATPOWER, Pf and Pt flow towards the to end, and Qf and Qt flow into the buses."""
    powers = network.case.base_mva * np.stack(np.split(outputs, 2, axis=-1))
    (sent, Qf), (Pt, Qt) = np.split(powers[..., len(network.generators) :], 2, axis=-1)
    return {"Pf": -sent, "Qf": Qf, "Pt": Pt, "Qt": Qt}


def tables_of(
    network: PowerNetwork, point: OperatingPoint, scenarios: pd.Index | None = None
) -> dict[str, pd.DataFrame]:
    """Return the tables of the buses, the generators, the branches and the DC lines."""

    def table(element: str, given: pd.DataFrame, kept: list[str], **columns: Any) -> pd.DataFrame:
        return table_of(element, given.index, scenarios, **{key: given[key] for key in kept}, **columns)

    base, ends = network.case.base_mva, ["from_bus", "to_bus"]
    Pg, Qg = (base * part[..., : len(network.generators)] for part in np.split(point.outputs, 2, axis=-1))
    P, Q = network.admittances.powers(point.magnitudes, point.angles, network.ends)
    (Pf, Pt), (Qf, Qt) = base * np.moveaxis(np.array([P, Q]), -2, 1)
    loading = np.where(network.ratings < np.inf, np.hypot(P, Q).max(axis=-2) / network.ratings, np.nan)
    return {
        "buses": table("bus", network.buses, ["area"], Vm=point.magnitudes, Va=np.degrees(point.angles)),
        "generators": table(GENERATOR, network.generators, ["bus"], Pg=Pg, Qg=Qg),
        "branches": table("branch", network.branches, ends, Pf=Pf, Qf=Qf, Pt=Pt, Qt=Qt, loading=loading),
        "dc_lines": table(DC_LINE, network.dc_lines, ends, **dc_line_columns(network, point.outputs)),
    }


def named_tables(result: Any, names: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Return some tables of a result, and that of its DC lines if the case has any."""
    return {name: getattr(result, name) for name in [*names, *["dc_lines"] * bool(len(result.dc_lines))]}


class _Quantities(NamedTuple):
    """Some quantities that have limits, in the case's units. The members are broadcast."""

    element: Any
    number: Any
    quantity: Any
    value: Any
    lower: Any
    upper: Any
    #: The size of 1 per unit.
    unit: Any


def _quantities(network: PowerNetwork, point: OperatingPoint) -> Iterator[_Quantities]:
    base, buses, sources, couplings = network.case.base_mva, network.buses, network.sources, network.couplings
    yield _Quantities("bus", buses.index, "Vm", point.magnitudes, buses["Vmin"], buses["Vmax"], 1.0)
    for kind, outputs in zip("PQ", np.split(base * point.outputs, 2), strict=True):
        signs = np.where((sources["end"] == "f") & (kind == "P"), -1, 1)
        limits = np.sort(signs * sources[[f"{kind}min", f"{kind}max"]].to_numpy().T, axis=0)
        names = kind + sources["end"].to_numpy(object)
        yield _Quantities(
            sources["element"], sources["number"], names, signs * outputs, limits[0], limits[1], base
        )
    curves = couplings.where(couplings.is_curve)
    least, most = base * ([curves.lower, curves.upper] + curves.slopes * point.outputs[curves.independent])
    numbers = np.array([number for _, number in curves.keys], int)
    yield _Quantities(GENERATOR, numbers, "curve", base * point.outputs[curves.dependent], least, most, base)
    numbers = network.branches.index.to_numpy()
    apparent = base * np.hypot(*network.admittances.powers(*point[:2], network.ends)).max(axis=0)
    yield _Quantities("branch", numbers, "MVA", apparent, -np.inf, base * network.ratings, base)
    differences = np.degrees(np.subtract(*point.angles[network.ends]))
    least, most = np.degrees(network.angle_limits)
    yield _Quantities("branch", numbers, "angle", differences, least, most, 1.0)


def _all_quantities(network: PowerNetwork, point: OperatingPoint) -> tuple[_Quantities, Floats]:
    """Return them joined, and how near each must be to count as at its limit."""
    columns = zip(*(np.broadcast_arrays(*part) for part in _quantities(network, point)), strict=True)
    found = _Quantities(*map(np.concatenate, columns))
    return found, _NEAR * np.maximum(found.unit, np.abs(found.value))


def _limits_table(found: _Quantities, at_lower: Any, at_upper: Any, **more: Floats) -> pd.DataFrame:
    columns = {name: getattr(found, name) for name in ("element", "number", "quantity")}
    columns["side"] = np.where(at_upper, "upper", "lower")
    columns["limit"] = np.where(at_upper, found.upper, found.lower)
    chosen = at_lower != at_upper
    return pd.DataFrame({name: column[chosen] for name, column in (columns | more).items()}).set_index(
        "element"
    )


def binding_limits(network: PowerNetwork, point: OperatingPoint, shadow_prices: Floats) -> pd.DataFrame:
    """Return the limits that bind. A quantity whose two limits are equal is no decision, and is left out.

    The prices are for every magnitude, output, capability curve, rating and angle difference, in that order.
    """
    found, near = _all_quantities(network, point)
    at_lower, at_upper = (np.abs(found.value - side) <= near for side in (found.lower, found.upper))
    return _limits_table(found, at_lower, at_upper, shadow_price=shadow_prices)


def exceeded_limits(network: PowerNetwork, point: OperatingPoint) -> pd.DataFrame:
    """Return the limits that a point is beyond."""
    found, near = _all_quantities(network, point)
    return _limits_table(
        found, found.value < found.lower - near, found.value > found.upper + near, value=found.value
    )
