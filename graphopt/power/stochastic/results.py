"""The results of a stochastic optimal power flow."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from ...graph import Solution
from ...solvers.arrays import Floats
from ..network import PowerNetwork
from ..tables import OperatingPoint, named_tables, tables_of


@dataclass(frozen=True, eq=False)
class StochasticResult:
    """A schedule, and what each scenario does with it. The tables of elements are by scenario and element."""

    solution: Solution
    #: By generator: its `bus`, its scheduled `Pg`, and the `ramp` by which it may leave that, in MW.
    schedule: pd.DataFrame
    #: By scenario: its `probability` and its `cost` in $/h; and in MW its `load`, the part of that which is
    #: `shed`, the output that is `dropped` beyond the ramps, and the renewable power that is `curtailed`.
    scenarios: pd.DataFrame
    _network: PowerNetwork
    _point: OperatingPoint
    #: Further columns of the buses' table, by (scenario, bus).
    _by_bus: dict[str, Floats]

    @property
    def status(self) -> str:
        """The solution's status, such as "optimal"."""
        return self.solution.status

    @property
    def objective(self) -> float:
        """The expected cost in $/h, with that of any load that is shed."""
        return self.solution.objective

    @property
    def buses(self) -> pd.DataFrame:
        """As for an optimal power flow, with the MW that are `shed`. The prices are those of the scenario."""
        return self._tables["buses"].assign(**{name: rows.ravel() for name, rows in self._by_bus.items()})

    @property
    def generators(self) -> pd.DataFrame:
        """Each generator's `Pg` and `Qg` in each scenario."""
        return self._tables["generators"]

    @property
    def branches(self) -> pd.DataFrame:
        """Each branch's flows and loading in each scenario."""
        return self._tables["branches"]

    @property
    def dc_lines(self) -> pd.DataFrame:
        """Each DC line's flows in each scenario."""
        return self._tables["dc_lines"]

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables by name, as `--out` saves them, with the DC lines if the case has any."""
        return named_tables(self, ["schedule", "scenarios", "buses", "generators", "branches"])

    @cached_property
    def _tables(self) -> dict[str, pd.DataFrame]:
        return tables_of(self._network, self._point, self.scenarios.index)
