"""What is known of one solve's faults. Nothing is worked out until it is asked for, and then only once."""

from collections.abc import Mapping

import numpy as np

from ...errors import SolveError
from ...solvers.arrays import Bools, Floats, Ints, distinct
from ...solvers.interface import SOLVED, Status
from ...solvers.monitor import numerical_setting
from ..store.scenarios import Scenarios
from .limits import Breaches, GraphLimits
from .relaxation import Budget, least_relaxation


class Diagnosis:
    """This answers a `Solution`'s questions about its faults. Every method is collective.

    Args:
        graph: The graph's numbers, as the solve read them.
        sets: The graph's sets of scenarios, by their full names.
        values: The point that the solve ended at.
        status: How it ended.
    """

    def __init__(
        self, graph: GraphLimits, sets: Mapping[str, Scenarios], values: list[Floats], status: Status
    ) -> None:
        self.graph, self._values, self._status = graph, values, status
        self.set_names = {scenarios: name for name, scenarios in sets.items()}
        self._relaxation: list[Breaches] | None = None
        self._relaxation_of_scenarios: list[Breaches] | None = None

    def violations(self) -> list[Breaches]:
        """Return, for each source, the limits that the solve's last point violates."""
        with numerical_setting():
            return self.graph.violations(self._values)

    def relaxation(self, budget: Budget, chosen: list[Bools] | None = None) -> list[Breaches]:
        """Return the limits to relax, among all or among those of the `chosen` quantities."""
        if chosen is not None:
            return self._searched(chosen, budget, spare_laws=False)
        if self._relaxation is None:
            self._relaxation = self._searched(self._everything(), budget)
        return self._relaxation

    def infeasible_scenarios(self, budget: Budget) -> dict[str, Ints]:
        """Return, by their set's name, the scenarios that must give way if the nodes and links do not."""
        if self._relaxation_of_scenarios is None:
            self._relaxation_of_scenarios = self._of_scenarios(budget)
        pairs = zip(self.graph.groups, self._relaxation_of_scenarios, strict=False)
        own = [(self.set_names[group.owner], group.scenarios[np.unique(each.lanes)]) for group, each in pairs]
        by_set: dict[str, list[Ints]] = {}
        for name, numbers in (pair for part in self.graph.comm.gather(own) for pair in part):
            by_set.setdefault(name, []).append(numbers)
        return {name: distinct(*parts) for name, parts in sorted(by_set.items())}

    def _of_scenarios(self, budget: Budget) -> list[Breaches]:
        """Relax the scenarios' limits alone. An earlier relaxation serves if it moved nothing else."""
        if self._relaxation is not None and not len(self._relaxation[-1].quantities):
            return self._relaxation
        chosen = self._everything()
        chosen[-1][:] = False
        try:
            return self._searched(chosen, budget)
        except SolveError as error:
            raise SolveError(f"The nodes and links may be infeasible without any scenario. {error}") from None

    def _searched(self, chosen: list[Bools], budget: Budget, spare_laws: bool = True) -> list[Breaches]:
        if self._status in SOLVED:
            places, numbers = np.empty(0, int), np.empty(0)
            return [Breaches(places, places, np.empty(0, str), numbers, numbers, numbers)] * len(chosen)
        with numerical_setting():
            return least_relaxation(self.graph, self._starts(), chosen, budget, spare_laws)

    def _starts(self) -> list[Floats]:
        """Choose where to start. An infeasible solve ends near the least violation, and others anywhere."""
        pairs = zip(self.graph.sources, self._values, strict=True)
        is_defined = all(np.isfinite(x.sum() + source.arrays.rows_at(x).sum()) for source, x in pairs)
        is_useless = self.graph.comm.any(self._status is not Status.INFEASIBLE or not is_defined)
        return self.graph.start.values if is_useless else self._values

    def _everything(self) -> list[Bools]:
        return [np.ones(len(source.variables) + len(source.rows), bool) for source in self.graph.sources]
