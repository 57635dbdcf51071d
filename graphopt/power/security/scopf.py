"""N-k security-constrained optimal power flow."""

from collections.abc import Callable
from math import comb
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers import SchurSolver
from ..case import Case, read_case
from ..network import PowerNetwork
from ..opf import OPF
from .certificates import Certifier
from .defence import Defence
from .flow import grid_of
from .outages import outages_of
from .report import SCOPFResult, SecurityReport
from .rule import Rule
from .search import Search

#: The buses times the outages of one size that the search runs by default.
_WORK = 1_200_000


class SCOPF:
    """A dispatch that few outages of up to `k` branches and generators can take beyond the rule."""

    def __init__(self, case: Case | str | PathLike[str], k: int = 1, rule: Rule | None = None) -> None:
        self.case, self.rule = case if isinstance(case, Case) else read_case(case), rule or Rule()
        self.network = PowerNetwork(self.case)
        self._n_devices = len(self.network.branches) + len(self.network.generators)
        self.k = _whole("k", k, 1)
        if self.k > self._n_devices:
            raise ModelError(
                f"k is {k}, but {self.case.name} has {self._n_devices} branches and generators in service"
            )

    def solve(
        self,
        solver: Any = None,
        *,
        price: float = 50.0,
        rounds: int = 5,
        effort: int | None = None,
        samples: int | None = None,
        seed: int = 0,
        progress: Callable[[str], None] | None = None,
    ) -> SCOPFResult:
        """Under MPI, every rank calls it and gets the same result.

        Args:
            solver: For the plain case and the defence; `SchurSolver()` by default.
            price: What curing all the plain dispatch's violations is worth, in multiples of its cost.
            rounds: The most rounds of attack and defence. With 0, the plain dispatch is only counted.
            effort: The outages of each size that the search runs in a round. It also sets the restarts.
            samples: The most outages of each size above 1 to count, drawn apart from the search's.
            seed: Of both.
            progress: It is called with a line of text at each stage.
        """
        if not 0 < price < np.inf:
            raise ModelError(f"The price must be positive and finite, not {price}")
        n_buses, say = len(self.network.buses), progress or (lambda _: None)
        effort = _whole("effort", min(max(_WORK // n_buses, 100), 10_000) if effort is None else effort, 1)
        samples = _whole("samples", _samples(n_buses) if samples is None else samples, 1)
        rounds, solver = _whole("rounds", rounds, 0), SchurSolver() if solver is None else solver
        searching, counting = np.random.default_rng(_whole("seed", seed, 0)).spawn(2)

        say("Solving the plain optimal power flow")
        opf, grid = OPF(self.case), grid_of(self.network, self.rule)
        defence, certifier = Defence(opf, grid), Certifier(self.network, grid)
        plain = defence.step_of(opf.solve(solver))
        search = Search(defence, certifier, plain, self.k, effort, searching, say)
        search.run(price * max(abs(plain.cost), self._least_cost()), rounds, solver)
        secure, report = search.step, SecurityReport(self.network, self.rule, certifier)

        for size in range(1, self.k + 1):
            say(f"Counting the violating N-{size} outages")
            outages = outages_of(self._n_devices, size, self._n_devices if size == 1 else samples, counting)
            before, after = (
                search.singles_at(step.flow) if size == 1 else step.flow.judge(outages)
                for step in (plain, secure)
            )
            report.count(size, outages, before, after)
        if any(comb(self._n_devices, size) > samples for size in range(2, self.k + 1)):
            say("Attacking the dispatch")
            if not secure.flow.judge(search.attacked).violating.any():
                search.attack()
            report.add(search.attacked, secure.flow.judge(search.attacked), "attack")
        return report.result(secure.result, secure.cost, plain.result, search.rounds)

    def _least_cost(self) -> float:
        """Of the cheapest generator that costs anything, at full output. The plain dispatch may be free."""
        outputs = self.network.generators["Pmax"].clip(upper=self.network.demand * self.case.base_mva)
        costs = (
            self.case.costs[number - 1].at(output)
            for number, output in zip(outputs.index, outputs, strict=True)
        )
        return min((cost for cost in costs if cost > 1), default=1.0)


def _samples(n_buses: int) -> int:
    """A power flow's work grows faster than its network."""
    return int(np.clip(2e7 / n_buses**1.3, 300, 30_000))


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)
