"""The counts of violating outages at the plain and the secure dispatch, and the outages that remain."""

from dataclasses import dataclass
from math import comb
from typing import Any

import numpy as np
import pandas as pd

from ...solvers.arrays import Ints
from ..network import PowerNetwork
from ..results import OPFResult
from .certificates import Certifier, CutCertificate
from .flow import Verdicts
from .rule import OutageResult, Rule
from .verdicts import VOLTAGE_SCALE

_COLUMNS = ["size", "branches", "generators", "found_by", "outcome", "detail", "certificate"]
_MOST_NAMED = 8


@dataclass(frozen=True, eq=False)
class SCOPFResult:
    """Generators and branches go by their rows in the case, from 1."""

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

    @property
    def cost_of_security(self) -> float:
        """In $/h, over the plain optimal power flow."""
        return self.objective - self.plain.objective

    @property
    def exhaustive(self) -> bool:
        return bool(self.counts["exhaustive"].all())

    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            name: getattr(self, name) for name in ("counts", "outages", "buses", "generators", "branches")
        }


class SecurityReport:
    def __init__(self, network: PowerNetwork, rule: Rule, certifier: Certifier) -> None:
        self._rule, self._certifier, self._base = rule, certifier, network.case.base_mva
        self._buses, self._n_branches = network.buses.index.to_numpy(), len(network.branches)
        self._numbers = np.concatenate([network.branches.index, network.generators.index])
        self._counts: list[dict[str, Any]] = []
        self._rows: dict[tuple[int, ...], list[Any]] = {}

    def count(self, size: int, outages: Ints, plain: Verdicts, secure: Verdicts) -> None:
        total, both = comb(len(self._numbers), size), plain.violating & secure.violating
        certified = int(self._certifier.covers(outages[both]).sum())
        self._counts.append(
            {
                "size": size,
                "outages": total,
                "checked": len(outages),
                "exhaustive": len(outages) == total,
                "safe": int((secure.outcomes == OutageResult.SAFE).sum()),
                "islanded": int((secure.outcomes == OutageResult.ISLANDED).sum()),
                "not_converged": int((secure.outcomes == OutageResult.NOT_CONVERGED).sum()),
                "certified": certified,
                "plain_violating": int(plain.violating.sum()) - certified,
                "violating": int(secure.violating.sum()) - certified,
                "plain_unfiltered": int(plain.violating.sum()),
                "unfiltered": int(secure.violating.sum()),
            }
        )
        self.add(outages, secure, "enumeration" if len(outages) == total else "sample")

    def add(self, outages: Ints, verdicts: Verdicts, found_by: str) -> None:
        for place in np.flatnonzero(verdicts.outcomes != OutageResult.SAFE).tolist():
            devices, outcome = outages[place][outages[place] >= 0], OutageResult(verdicts.outcomes[place])
            proof = None if outcome == OutageResult.ISLANDED else self._certifier.of(devices)
            names = (
                self._numbers[devices[kind]]
                for kind in (devices < self._n_branches, devices >= self._n_branches)
            )
            self._rows.setdefault(
                tuple(devices.tolist()),
                [
                    len(devices),
                    *(" ".join(map(str, numbers)) for numbers in names),
                    found_by,
                    outcome.name.lower(),
                    self._detail(outcome, verdicts.limits[place], verdicts.excesses[place]),
                    "" if proof is None else self._proof(proof),
                ],
            )

    def _detail(self, outcome: OutageResult, limit: int, excess: float) -> str:
        if outcome == OutageResult.ISLANDED:
            return "the network splits, and each part with load keeps the rule"
        if outcome == OutageResult.NOT_CONVERGED:
            return "the power flow does not converge"
        if outcome == OutageResult.OVERLOAD:
            return f"branch {self._numbers[limit]} carries {excess + self._rule.loading:.3f} times its rating"
        bus = self._buses[limit - self._n_branches]
        if outcome == OutageResult.VOLTAGE:
            beyond = excess / VOLTAGE_SCALE + self._rule.voltage_margin
            return f"bus {bus} is {beyond:.4f} p.u. outside its bounds"
        amount = "much" if outcome == OutageResult.SURPLUS else "little"
        return f"the island of bus {bus} has too {amount} generation"

    def _proof(self, proof: CutCertificate) -> str:
        named = ", ".join(map(str, self._buses[proof.buses[:_MOST_NAMED]]))
        more = f" and {len(proof.buses) - _MOST_NAMED} more" if len(proof.buses) > _MOST_NAMED else ""
        where = f"bus{'es' * (len(proof.buses) > 1)} {named}{more}"
        if proof.need == np.inf:
            return f"there is load and no generator at {where}"
        unit = f"MVA at {np.degrees(proof.angle):.0f}°" if proof.angle else "MW"
        need, capacity = self._base * proof.need, self._base * proof.capacity
        return f"{need:.2f} {unit} must reach {where} from outside, and at most {capacity:.2f} can"

    def result(self, base_case: OPFResult, cost: float, plain: OPFResult, rounds: int) -> SCOPFResult:
        counts = pd.DataFrame(self._counts).set_index("size")
        outages = pd.DataFrame(self._rows.values(), columns=_COLUMNS).sort_values("size", kind="stable")
        if (outages["outcome"] != "islanded").any():
            status = "violations_remain"
        elif len(outages):
            status = "islanding"
        else:
            status = "secure" if counts["exhaustive"].all() else "no_violation_found"
        # The defence's duals hold its penalties and its trust region, so they are no prices.
        buses = base_case.buses.drop(columns=["price", "reactive_price"])
        return SCOPFResult(
            status,
            cost,
            buses,
            base_case.generators,
            base_case.branches,
            counts,
            outages.set_index("size"),
            plain,
            rounds,
        )
