"""N-k security-constrained optimal power flow."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers import SchurSolver
from ...solvers.arrays import Ints
from ..case import Case, as_case
from ..flow.state import grid_of
from ..network import PowerNetwork
from ..opf import OPF
from .certificates import Certifier
from .defence import Defence
from .flow import PowerFlow, rules_of
from .outage_lists import Device, read_outages
from .outages import devices_of, in_service, sizes_of
from .report import SCOPFResult, SecurityReport
from .rule import Rule
from .sampling import Sample, classes_of, sample_of
from .search import Search

#: The buses times the outages of one size that the search runs by default.
_WORK = 1_200_000
#: Fewer would not stand for the rest.
_LEAST_EFFORT = 100
#: More outages of a size than this hardly change the dispatch.
_MOST_EFFORT = 2500


class SCOPF:
    """A dispatch that few outages of branches, generators and DC lines can take beyond the rule.

    The method alternates an attack on relaxed outages with a defence, as Donti and co-authors do.

    Args:
        case: A `Case`, or the path of a MATPOWER file.
        k: Every set of up to so many devices may fail.
        rule: The limits after an outage. By default it is `Rule()`.
        outages: The only outages to consider, in place of `k`: a file as for `read_outages`, or by each
            outage's label a list such as `[("branch", 3), ("generator", 1)]`.

    Raises:
        ModelError: If the case or the outages cannot be read, or if both `k` and `outages` are given.
    """

    def __init__(
        self,
        case: Case | str | PathLike[str],
        k: int = 1,
        rule: Rule | None = None,
        outages: Mapping[str, Iterable[Device]] | str | PathLike[str] | None = None,
    ) -> None:
        self.case, self.rule, self.k = as_case(case), rule or Rule(), _whole("k", k, 1)
        self.network = PowerNetwork(self.case)
        if self.k > (n_devices := len(devices_of(self.network))):
            raise ModelError(f"k is {k}, but {self.case.name} has {n_devices} devices in service")
        self._labels: list[str] | None = None
        self._listed: Ints = np.arange(n_devices)[:, None]
        if outages is not None:
            if self.k > 1:
                raise ModelError(
                    "Give either k or a list of outages. An outage in the list may have several devices"
                )
            if not isinstance(outages, Mapping | str | PathLike):
                raise ModelError(
                    "The outages must be a file, or a dictionary with a list of devices for each label"
                )
            given = outages if isinstance(outages, Mapping) else read_outages(outages, self.case)
            self._labels, self._listed = in_service(self.network, given)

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
        """Find the dispatch, and count the outages that still violate.

        Under MPI, every rank calls it and gets the same result.

        Args:
            solver: For the plain case and the defence; `SchurSolver()` by default.
            price: What curing all the plain dispatch's violations is worth, in multiples of its cost.
            rounds: The most rounds of attack and defence. With 0, the plain dispatch is only counted.
            effort: The outages of each size that the search runs in a round. It also sets the restarts.
            samples: The most outages of each size above 1 to count, drawn apart from the search's.
            seed: Of both.
            progress: It is called with a line of text at each stage.

        Returns:
            The dispatch, and a `status` that says whether any violations remain.

        Raises:
            ModelError: If an argument is out of range.
            SolveError: If the plain optimal power flow fails.
        """
        if not 0 < price < np.inf:
            raise ModelError(f"The price must be positive and finite, not {price}")
        n_buses, say = len(self.network.buses), progress or (lambda _: None)
        effort = _whole(
            "effort", min(max(_WORK // n_buses, _LEAST_EFFORT), _MOST_EFFORT) if effort is None else effort, 1
        )
        samples = _whole("samples", _samples(n_buses) if samples is None else samples, 1)
        rounds, solver = _whole("rounds", rounds, 0), SchurSolver() if solver is None else solver
        searching, counting = np.random.default_rng(_whole("seed", seed, 0)).spawn(2)

        say("Solving the plain optimal power flow")
        opf, grid, rules = OPF(self.case), grid_of(self.network), rules_of(self.network, self.rule)
        defence, certifier = Defence(opf, grid, rules), Certifier(self.network, grid, rules)
        plain = defence.step_of(opf.solve(solver))
        search = Search(defence, certifier, plain, self._listed, self.k, effort, searching, say)
        search.run(price * max(abs(plain.cost), self._least_cost()), rounds, solver)
        secure, report = search.step, SecurityReport(self.network, self.rule, certifier)

        before, after, sizes = (
            search.listed_at(plain.flow),
            search.listed_at(secure.flow),
            sizes_of(self._listed),
        )
        for size in np.unique(sizes).tolist():
            rows = np.flatnonzero(sizes == size)
            outages, labels = self._listed[rows, :size], self._labels and [self._labels[row] for row in rows]
            report.count(Sample.whole(outages), outages[:0], before.at(rows), after.at(rows), labels)
        if self.k > 1:
            classes = classes_of(certifier.covers(self._listed), before, after)
            drawn = [sample_of(classes, size, samples, counting) for size in range(2, self.k + 1)]
            _count(report, search, drawn, plain.flow, say)
        return report.result(secure.result, secure.cost, plain.result, search.rounds)

    def _least_cost(self) -> float:
        """Of the cheapest generator that costs anything, at full output. The plain dispatch may be free."""
        outputs = self.network.generators["Pmax"].clip(upper=self.network.demand * self.case.base_mva)
        costs = (
            self.case.costs[number - 1].at(output)
            for number, output in zip(outputs.index, outputs, strict=True)
        )
        return min((cost for cost in costs if cost > 1), default=1.0)


def _count(
    report: SecurityReport,
    search: Search,
    samples: list[Sample],
    plain: PowerFlow,
    say: Callable[[str], None],
) -> None:
    """Add the sizes above 1 to the report. Where they are sampled, what the attack has found counts too."""
    secure = search.step.flow
    if not all(sample.is_whole for sample in samples) and not secure.judge(search.attacked).violating.any():
        say("Attacking the dispatch")
        search.attack()
    for size, sample in enumerate(samples, 2):
        say(f"Counting the violating N-{size} outages")
        attacked = search.attacked[(sizes_of(search.attacked) == size) & (not sample.is_whole), :size]
        outages = np.vstack([sample.outages, attacked])
        before = plain.judge(outages)
        report.count(sample, attacked, before, before if secure is plain else secure.judge(outages))


def _samples(n_buses: int) -> int:
    """A power flow's work grows faster than its network."""
    return int(np.clip(2e7 / n_buses**1.3, 300, 30_000))


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)
