"""The model's names for the variables and rows of its compiled NLP."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...solvers.arrays import Floats


class ModelNames:
    """A node's component goes by its full name, and a scenario's by one such as `day[3].shortage`."""

    def __init__(self, compiled: CompiledGraph) -> None:
        self._compiled = compiled

    def of_variables(self) -> list[str]:
        return self._in_order([source.variables for source in self._compiled.sources], of_variables=True)

    def of_rows(self) -> list[str]:
        return self._in_order([source.rows for source in self._compiled.sources], of_variables=False)

    def _in_order(self, components: list[Sequence[Any]], of_variables: bool) -> list[str]:
        """Return the names in the solver's order.

        Each component gets a number, and the numbers take the way that values take to the solver.
        """
        names: list[str] = []
        numbers: list[Floats] = []
        for items, group in zip(components, [*self._compiled.groups, None], strict=True):
            if group is None:
                prefixes, local_names = [""], [item.name for item in items]
            else:
                prefixes = [f"{group.owner.name}[{scenario}]." for scenario in group.scenarios.tolist()]
                local_names = [item.getname(True, relative_to=group.model) for item in items]
            first = len(names)
            names += [prefix + name for name in local_names for prefix in prefixes]
            numbers.append(np.arange(first, len(names), dtype=float).reshape(len(items), len(prefixes)))
        if of_variables:
            for group, matrix in zip(self._compiled.groups, numbers, strict=False):
                group.pass_to_stand_ins(matrix, numbers[-1])
        to_solver = self._compiled.solver_values if of_variables else self._compiled.solver_multipliers
        return [names[number] for number in to_solver(numbers).astype(int).tolist()]
