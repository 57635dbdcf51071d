"""An optimal power flow's results."""

from dataclasses import dataclass

import pandas as pd

from ..graph import Solution
from .tables import OperatingPoint, named_tables


@dataclass(frozen=True, eq=False)
class OPFResult:
    """The tables have what is in service. All but the buses go by their rows in the case, from 1."""

    solution: Solution
    buses: pd.DataFrame
    generators: pd.DataFrame
    branches: pd.DataFrame
    #: The limits that bind, each with what relaxing it by one of its units would save, in $/h.
    limits: pd.DataFrame
    dc_lines: pd.DataFrame
    #: The same state as arrays, per unit and in radians.
    point: OperatingPoint

    @property
    def status(self) -> str:
        return self.solution.status

    @property
    def objective(self) -> float:
        return self.solution.objective

    def tables(self) -> dict[str, pd.DataFrame]:
        return named_tables(self, ["buses", "generators", "branches", "limits"])
