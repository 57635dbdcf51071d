"""An optimal power flow's results."""

from dataclasses import dataclass

import pandas as pd

from ..graph import Solution
from .tables import OperatingPoint, named_tables


@dataclass(frozen=True, eq=False)
class OPFResult:
    """The optimum of an `OPF`, as pandas tables of what is in service, in MW, MVAr and degrees.

    The buses go by their ids, and all else by its row in the case, from 1.
    """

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
        """The solution's status, such as "optimal"."""
        return self.solution.status

    @property
    def objective(self) -> float:
        """The cost of the dispatch, in $/h."""
        return self.solution.objective

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables by name, as `--out` saves them, with the DC lines if the case has any."""
        return named_tables(self, ["buses", "generators", "branches", "limits"])
