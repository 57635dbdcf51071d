"""The model's names for the variables and rows of its compiled NLP."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...compile.blocks.compiled import CompiledGraph
from ...solvers.arrays import Floats


class ModelNames:
    """A node's component goes by its full name, and a scenario's by one such as `day[3].shortage`."""

    def __init__(self, compiled: CompiledGraph) -> None:
        self._compiled = compiled

    def of_variables(self) -> list[str]:
        compiled = self._compiled
        return self._in_order([source.variables for source in compiled.sources], compiled.solver_values)

    def of_rows(self) -> list[str]:
        compiled = self._compiled
        return self._in_order([source.rows for source in compiled.sources], compiled.solver_multipliers)

    def _in_order(
        self, components: list[Sequence[Any]], to_solver: Callable[[list[Floats]], Floats]
    ) -> list[str]:
        """Number all the components, and send the numbers the way that their values go to the solver."""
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
        return [names[number] for number in to_solver(numbers).astype(int).tolist()]
