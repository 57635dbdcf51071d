"""What a proxy returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats
from ..network import PowerNetwork
from ..tables import table_of

FEASIBLE, REPAIRED, UNREPAIRABLE, VIOLATED = "feasible", "repaired", "unrepairable", "violated"


@dataclass(frozen=True, eq=False)
class Prediction:
    """A proxy's dispatches, with a row for each set of loads. Columns follow the network's tables."""

    network: PowerNetwork
    #: "feasible" as predicted; "repaired" by the solver; "unrepairable" if that failed too; or "violated"
    #: if no repair was asked for. The last two keep the prediction, which is NaN if it has no power flow.
    status: NDArray[np.object_]
    #: In $/h.
    cost: Floats
    #: The largest of the equalities, and of the limits, per unit or in radians.
    mismatch: Floats
    violation: Floats
    #: Whether every load is within the range that it had in training, or a tenth of that range beyond.
    is_familiar: Bools
    #: Per unit, degrees, MW and MVAr.
    Vm: Floats
    Va: Floats
    Pg: Floats
    Qg: Floats
    #: Pf, Qf, Pt and Qt, with a column for each of `network.dc_lines`.
    dc_lines: dict[str, Floats]

    @property
    def is_feasible(self) -> Bools:
        """For each set of loads, whether its dispatch passed the check, with or without a repair."""
        return np.isin(self.status, [FEASIBLE, REPAIRED])

    def tables(self, names: Sequence[Any] | None = None) -> dict[str, pd.DataFrame]:
        """Return the tables by name, as `--out` saves them. Every row carries its scenario's status.

        Args:
            names: One for each scenario. By default they are numbered from 1.

        Raises:
            ModelError: If the number of names is wrong.
        """
        if names is not None and len(names) != len(self.cost):
            raise ModelError(f"There are {len(names)} names for {len(self.cost)} scenarios")
        index = pd.Index(range(1, len(self.cost) + 1) if names is None else names, name="scenario")
        figures = {name: getattr(self, name) for name in ("status", "cost", "mismatch", "violation")}

        def table(element: str, numbers: Any, **columns: Any) -> pd.DataFrame:
            return table_of(element, numbers, index, status=self.status[:, None], **columns)

        units, lines = self.network.generators, self.network.dc_lines
        return {
            "scenarios": pd.DataFrame(figures | {"familiar": self.is_familiar}, index),
            "generators": table("generator", units.index, bus=units["bus"], Pg=self.Pg, Qg=self.Qg),
            "buses": table("bus", self.network.buses.index, Vm=self.Vm, Va=self.Va),
        } | ({"dc_lines": table("dc_line", lines.index, **self.dc_lines)} if len(lines) else {})


class Assessment(NamedTuple):
    """How a proxy's predictions compare with the solver's optima, before any repair."""

    samples: int
    #: Those that the solver or the proxy found a dispatch for, and those that the proxy did.
    solvable: int
    feasible: int
    #: Of a feasible prediction's cost above the solver's, as a share of that.
    mean_gap: float
    worst_gap: float
