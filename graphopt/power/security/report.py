"""The counts of violating outages at the plain and the secure dispatch, and the outages that remain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ...solvers.arrays import Bools, Ints
from ..network import PowerNetwork
from ..results import OPFResult
from ..tables import named_tables
from .certificates import ANGLES, MOST_NAMED, Certifier
from .flow import Verdicts
from .outage_lists import TABLES
from .outages import devices_of
from .rule import OutageResult, Rule
from .sampling import Sample
from .verdicts import VOLTAGE_SCALE


@dataclass(frozen=True, eq=False)
class SCOPFResult:
    """An `SCOPF`'s dispatch, and the outages that remain. Devices go by their rows in the case, from 1."""

    #: "secure" if every outage was run and is safe, "no_violation_found" if that holds of a sample,
    #: "islanding" if none violates but some split the network, and otherwise "violations_remain".
    status: str
    #: The cost of the dispatch in $/h, with no penalty.
    objective: float
    #: The base case at the dispatch.
    buses: pd.DataFrame
    generators: pd.DataFrame
    branches: pd.DataFrame
    #: A row for each size of outage.
    counts: pd.DataFrame
    #: Each outage that was run and is not safe.
    outages: pd.DataFrame
    plain: OPFResult
    rounds: int
    dc_lines: pd.DataFrame

    @property
    def cost_of_security(self) -> float:
        """What the dispatch costs over the plain optimal power flow, in $/h."""
        return self.objective - self.plain.objective

    @property
    def exhaustive(self) -> bool:
        """Whether every outage was run, so that no count is an estimate."""
        return bool(self.counts["exhaustive"].all())

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables by name, as `--out` saves them, with the DC lines if the case has any."""
        return named_tables(self, ["counts", "outages", "buses", "generators", "branches"])


class SecurityReport:
    """It gains a row of counts for each size of outage, and a row for each outage that is not safe."""

    def __init__(self, network: PowerNetwork, rule: Rule, certifier: Certifier) -> None:
        self._rule, self._certifier, self._base = rule, certifier, network.case.base_mva
        self._buses, self._n_branches = network.buses.index.tolist(), len(network.branches)
        self._devices = devices_of(network)
        self._columns = {
            element: table
            for element, table in TABLES.items()
            if element != "dc_line" or len(network.dc_lines)
        }
        self._counts: list[dict[str, Any]] = []
        self._outages: list[pd.DataFrame] = []

    def count(
        self,
        sample: Sample,
        attacked: Ints,
        plain: Verdicts,
        secure: Verdicts,
        labels: Sequence[str] | None = None,
    ) -> None:
        """Count the outages of one size. The verdicts are on the sample, followed by those from the attack.

        What the attack found is counted exactly, and the sample then stands for the rest.
        """
        outages, n_drawn = np.vstack([sample.outages, attacked]), len(sample.outages)
        is_drawn, is_unsafe = np.arange(len(outages)) < n_drawn, secure.outcomes != OutageResult.SAFE
        proofs = np.full(len(outages), "", object)
        proofs[secure.violating] = self._proofs(outages[secure.violating])
        is_certified = plain.violating & (proofs != "")
        table = pd.DataFrame(outages)
        is_also_attacked, is_also_drawn = (
            table.duplicated(keep="last").to_numpy(),
            table.duplicated().to_numpy(),
        )

        def count(marks: Bools) -> int:
            return int(marks[:n_drawn].sum())

        def estimated(marks: Bools) -> tuple[float, float, float]:
            return sample.estimate((marks & ~is_also_attacked)[:n_drawn], int(marks[n_drawn:].sum()))

        counts = {
            "size": outages.shape[1],
            "outages": sum(sample.totals),
            "checked": n_drawn,
            "exhaustive": sample.is_whole,
            "safe": count(~is_unsafe),
            "islanded": count(secure.outcomes == OutageResult.ISLANDED),
            "not_converged": count(secure.outcomes == OutageResult.NOT_CONVERGED),
            "certified": count(is_certified),
            "plain_violating": count(plain.violating & ~is_certified),
            "violating": count(secure.violating & ~is_certified),
            "plain_unfiltered": count(plain.violating),
            "unfiltered": count(secure.violating),
        }
        for prefix, verdicts in ("plain_", plain), ("", secure):
            names = [prefix + name for name in ("estimate", "low", "high")]
            counts |= dict(zip(names, estimated(verdicts.violating & ~is_certified), strict=True))
        self._counts.append(counts | {"certified_estimate": estimated(is_certified)[0]})

        origin = "list" if labels is not None else "enumeration" if sample.is_whole else "sample"
        shown = np.flatnonzero(is_unsafe & ~is_also_drawn)
        columns: dict[str, Any] = (
            {} if labels is None else {"label": [labels[place] for place in shown.tolist()]}
        )
        columns |= self._named(outages[shown])
        columns["found_by"] = np.where(is_drawn[shown], origin, "attack")
        columns["outcome"] = np.array([outcome.name.lower() for outcome in OutageResult])[
            secure.outcomes[shown]
        ]
        columns["detail"] = list(
            map(self._detail, *(part.tolist() for part in secure.at(shown)[:3]), strict=True)
        )
        index = pd.Index(np.full(len(shown), outages.shape[1]), name="size")
        self._outages.append(pd.DataFrame(columns | {"certificate": proofs[shown]}, index, dtype=str))

    def _named(self, outages: Ints) -> dict[str, list[str]]:
        rows = [[self._devices[place] for place in row] for row in outages.tolist()]
        return {
            column: [" ".join([str(number) for kind, number in row if kind == element]) for row in rows]
            for element, column in self._columns.items()
        }

    def _detail(self, outcome: int, limit: int, excess: float) -> str:
        if outcome == OutageResult.ISLANDED:
            return "the network splits, and each part with load keeps the rule"
        if outcome == OutageResult.NOT_CONVERGED:
            return "the power flow does not converge"
        if outcome == OutageResult.OVERLOAD:
            return (
                f"branch {self._devices[limit][1]} carries {excess + self._rule.loading:.3f} times its rating"
            )
        bus = self._buses[limit - self._n_branches]
        if outcome == OutageResult.VOLTAGE:
            beyond = excess / VOLTAGE_SCALE + self._rule.voltage_margin
            return f"bus {bus} is {beyond:.4f} p.u. outside its bounds"
        amount = "much" if outcome == OutageResult.SURPLUS else "little"
        return f"the island of bus {bus} has too {amount} generation"

    def _proofs(self, outages: Ints) -> list[str]:
        """Return each outage's certificate in words, or "" if it has none."""
        return list(map(self._proof, *(part.tolist() for part in self._certifier.of(outages)), strict=True))

    def _proof(self, n_buses: int, first_buses: list[int], mix: int, need: float, capacity: float) -> str:
        if not n_buses:
            return ""
        named = ", ".join(str(self._buses[place]) for place in sorted(first_buses[:n_buses]))
        more = f" and {n_buses - MOST_NAMED} more" if n_buses > MOST_NAMED else ""
        where = f"bus{'es' * (n_buses > 1)} {named}{more}"
        if need == np.inf:
            return f"there is load and no generator in the island of {where}"
        unit = f"MVA at {ANGLES[mix]}°" if ANGLES[mix] else "MW"
        need, capacity = self._base * need, self._base * capacity
        return f"{need:.2f} {unit} must reach {where} from outside, and at most {capacity:.2f} can"

    def result(self, base_case: OPFResult, cost: float, plain: OPFResult, rounds: int) -> SCOPFResult:
        counts, outages = pd.DataFrame(self._counts).set_index("size"), pd.concat(self._outages)
        if (outages["outcome"] != "islanded").any():
            status = "violations_remain"
        elif len(outages):
            status = "islanding"
        else:
            status = "secure" if counts["exhaustive"].all() else "no_violation_found"
        # The defence's duals hold its penalties and its trust region, so they are no prices.
        buses = base_case.buses.drop(columns=["price", "reactive_price"])
        tables = buses, base_case.generators, base_case.branches, counts, outages
        return SCOPFResult(status, cost, *tables, plain, rounds, base_case.dc_lines)
