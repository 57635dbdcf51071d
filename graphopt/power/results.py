"""An optimal power flow's results, as tables in MW, MVAr, degrees and dollars."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..graph import Solution
from ..solvers.arrays import Floats
from .network import PowerNetwork

# A limit binds within this share of its size, or of 1 per unit.
_NEAR = 1e-5


@dataclass(frozen=True, eq=False)
class OPFResult:
    """The tables have what is in service. Generators and branches go by their rows in the case, from 1."""

    solution: Solution
    buses: pd.DataFrame
    generators: pd.DataFrame
    branches: pd.DataFrame
    #: The limits that bind.
    limits: pd.DataFrame

    @property
    def status(self) -> str:
        return self.solution.status

    @property
    def objective(self) -> float:
        return self.solution.objective

    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: getattr(self, name) for name in ("buses", "generators", "branches", "limits")}

    @classmethod
    def of(cls, network: PowerNetwork, solution: Solution, prices: Floats, *values: Floats) -> OPFResult:
        """From the real and reactive prices, and the magnitudes, angles and two outputs, all per unit."""
        base, (magnitudes, angles, real, reactive) = network.case.base_mva, values
        P, Q = base * real, base * reactive
        buses = network.buses[["area"]].assign(
            Vm=magnitudes, Va=np.degrees(angles), price=prices[0] / base, reactive_price=prices[1] / base
        )
        generators = network.generators[["bus"]].assign(Pg=P, Qg=Q)
        (Pf, Pt), (Qf, Qt) = base * np.array(network.admittances.powers(magnitudes, angles, network.ends))
        apparent = np.maximum(np.hypot(Pf, Qf), np.hypot(Pt, Qt))
        loading = np.where(network.ratings < np.inf, apparent / base / network.ratings, np.nan)
        branches = network.branches[["from_bus", "to_bus"]].assign(
            Pf=Pf, Qf=Qf, Pt=Pt, Qt=Qt, loading=loading
        )

        given, differences = network.generators, np.degrees(np.subtract(*angles[network.ends]))
        least, most = np.degrees(network.angle_limits)
        limits = [
            _binding("bus", "Vm", buses.index, magnitudes, network.buses["Vmin"], network.buses["Vmax"], 1.0),
            _binding("generator", "Pg", given.index, P, given["Pmin"], given["Pmax"], base),
            _binding("generator", "Qg", given.index, Q, given["Qmin"], given["Qmax"], base),
            _binding("branch", "MVA", branches.index, apparent, -np.inf, base * network.ratings, base),
            _binding("branch", "angle", branches.index, differences, least, most, 1.0),
        ]
        return cls(
            solution,
            buses.rename_axis("bus"),
            generators.rename_axis("generator"),
            branches.rename_axis("branch"),
            pd.concat(limits).set_index("element"),
        )


def _binding(
    element: str, quantity: str, numbers: Any, values: Floats, lower: Any, upper: Any, unit: float
) -> pd.DataFrame:
    """A quantity whose two limits are equal is no decision, and is left out."""
    at_lower, at_upper = (
        np.abs(values - np.asarray(side)) <= _NEAR * np.maximum(unit, np.abs(values))
        for side in (lower, upper)
    )
    table = pd.DataFrame(
        {
            "element": element,
            "number": numbers,
            "quantity": quantity,
            "side": np.where(at_upper, "upper", "lower"),
            "limit": np.where(at_upper, upper, lower),
        }
    )
    return pd.DataFrame(table[at_lower != at_upper])
