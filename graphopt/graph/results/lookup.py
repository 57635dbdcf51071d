"""Looks up a solve's arrays by component."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyomo.environ as pyo

from ...compile.blocks.link_duals import Multipliers
from ...compile.callbacks.grey_boxes import is_grey_box, rows_of
from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints, positions
from ...solvers.comm import Communicator
from ..store.components import members, reusable, shape_of
from ..store.scenarios import ScenarioComponent, Scenarios
from .outcome import ComponentIndex, ScenarioColumns, find, link_places, lookup, shaped
from .scenario_models import evaluated

if TYPE_CHECKING:
    import pandas as pd

#: Some scenarios of a set: by number, by label, "local" for this rank's, or None for all.
Chosen = int | str | Sequence[int] | Sequence[str] | Ints | slice | None


class Results:
    """The values and duals of one solve, or their derivatives, by component."""

    def __init__(
        self, components: ComponentIndex, values: list[Floats], multipliers: Callable[[], Multipliers] | None
    ) -> None:
        self._components, self._values, self._read_multipliers = components, values, multipliers

    @property
    def has_duals(self) -> bool:
        """Whether the solver gave duals. With integer variables, no solver does."""
        return self._read_multipliers is not None

    def value(self, item: Any, scenarios: Chosen = None) -> Any:
        """Return the value of a variable, a parameter or an expression.

        Args:
            item: A Pyomo component, a sequence of them, or a component of a set such as `days["output"]`.
            scenarios: For a component of a set, the number or the label of one scenario, or several. "local"
                gives the `local_scenarios`. Any other choice makes the call collective under MPI.

        Returns:
            A float for a scalar, and an array for an indexed component or a sequence. For a set of scenarios
            there is a leading axis of scenarios, unless one scenario was named.

        Raises:
            ModelError: If the item was not part of the solve.
        """
        if not _of_scenarios(item, scenarios):
            return self._components.evaluate(item, self._values[-1][:, 0], self._total)
        return self._over_scenarios(item, scenarios, partial(self._of_group, item.name))

    def _of_group(
        self, name: str, index: int, columns: ScenarioColumns, scalars: list[Any], lanes: Bools
    ) -> Floats:
        """Return the values of a component's scalars in some lanes of one group."""
        if all(getattr(item, "ctype", None) is pyo.Var for item in scalars):
            return self._values[index][find(columns.variables, scalars, "variable")][:, lanes]
        return self._of_expressions(name, columns, self._values[index][:, lanes], columns.scenarios[lanes])

    def _of_expressions(self, name: str, columns: ScenarioColumns, values: Floats, numbers: Ints) -> Floats:
        return evaluated(self._components, columns, name, values, numbers)

    def _total(self, scenarios: Scenarios, name: str) -> float:
        """Add up a total that the solve did not use, and so has no value for."""
        own = self.value(scenarios[name], "local")
        weights = self._components.scenario_data[scenarios].weights[self.local_scenarios(scenarios)]
        return self._components.comm.sum(float(weights @ own))

    def dual(self, item: Any, scenarios: Chosen = None) -> Any:
        """Return d(objective)/dε, where ε is added to the bound of a constraint or a link.

        The arguments and the shape of the result are as for `value`. One grey-box block gives the duals of
        its equalities, and then those of its outputs.

        Raises:
            ModelError: If the solver gave no duals, or the item was not part of the solve.
        """
        # Subtracting from 0.0, below, keeps a zero from printing as -0.0.
        multipliers, sign = self._multipliers, self._components.sign
        if not _of_scenarios(item, scenarios):
            item = rows_of(item).constraints if is_grey_box(getattr(item, "ctype", object)) else item
            rows = lookup(self._components.row_index, members(item := reusable(item)), "constraint or link")
            return shaped(0.0 - sign * multipliers.rows[-1][rows, 0], item)

        def duals(index: int, columns: ScenarioColumns, scalars: list[Any], lanes: Bools) -> Floats:
            if item.is_link:
                return 0.0 - sign * multipliers.links[index][link_places(columns, scalars)][:, lanes]
            rows = [row for row in columns.rows if row.ctype is pyo.Constraint]
            return 0.0 - sign * multipliers.rows[index][find(rows, scalars, "constraint")][:, lanes]

        return self._over_scenarios(item, scenarios, duals)

    def values_table(self, *items: Any) -> pd.DataFrame:
        """Return the values as a pandas table, with a row for each scalar. Under MPI it is collective.

        Args:
            items: The variables, nodes, subgraphs or scenario sets to show. By default it shows all.

        Returns:
            A table with the columns `node`, `scenario`, `variable`, `index` and `value`.

        Raises:
            ModelError: If an item was not part of the solve.
        """
        from .dataframes import values_frame

        return values_frame(self._components, self._values, items)

    def duals_table(self, *items: Any) -> pd.DataFrame:
        """Return the duals as a pandas table, with a row for each scalar. Under MPI it is collective.

        Args:
            items: The constraints, links, nodes, subgraphs or scenario sets to show. By default it shows all.

        Returns:
            A table with the columns `node`, `scenario`, `constraint`, `index` and `dual`.

        Raises:
            ModelError: If the solver gave no duals, or an item was not part of the solve.
        """
        from .dataframes import duals_frame

        return duals_frame(self._components, self._multipliers, items)

    def local_scenarios(self, scenarios: Scenarios) -> Ints:
        """Return the numbers of the scenarios of a set that this rank holds, in order."""
        self._components.check_set(scenarios)
        held = [
            columns.scenarios for columns in self._components.scenario_columns if columns.owner is scenarios
        ]
        return np.sort(np.concatenate([np.empty(0, int), *held]))

    @cached_property
    def _multipliers(self) -> Multipliers:
        if self._read_multipliers is None:
            raise ModelError(
                "The solver gave no duals. None does with integer variables: fix them, and solve again."
            )
        with np.errstate(all="ignore"):
            return self._read_multipliers()

    def _over_scenarios(
        self,
        item: ScenarioComponent,
        chosen: Chosen,
        read: Callable[[int, ScenarioColumns, list[Any], Bools], Floats],
    ) -> Any:
        """Gather a component's numbers in the chosen scenarios, as an array, or a list if shapes differ.

        `read` takes a group's number, the group, the component's scalars and the wanted lanes. It gives a
        matrix by scalar and lane.
        """
        scenarios, local = item.scenarios, isinstance(chosen, str) and chosen == "local"
        comm = Communicator() if local else self._components.comm
        with comm.together():
            held = self.local_scenarios(scenarios)
            wanted = held if local else scenarios.numbers(chosen)
        # Ranks may ask for different scenarios.
        needed = held if comm.any(chosen is None) else np.concatenate(comm.gather(wanted), axis=None)
        found = []
        with comm.together():
            for index, columns in enumerate(self._components.scenario_columns):
                if columns.owner is scenarios and (lanes := np.isin(columns.scenarios, needed)).any():
                    component = scenarios.component(columns.model, item.name)
                    matrix = read(index, columns, members(component), lanes).T
                    numbers = columns.scenarios[lanes]
                    found.append((numbers, matrix.reshape(len(numbers), *shape_of(component))))
        found = [part for scalars in comm.gather(found) for part in scalars]
        if not wanted.size:
            return np.empty((0, *scenarios.shape_of(item.name)))
        places = positions(np.concatenate([numbers for numbers, _ in found]), len(scenarios))[wanted]
        if len({matrix.shape[1:] for _, matrix in found}) == 1:
            values = np.concatenate([matrix for _, matrix in found])[places]
            return values if values.ndim else float(values)
        rows = [row for _, matrix in found for row in matrix]
        return [rows[place] for place in places] if places.ndim else rows[int(places)]


def _of_scenarios(item: Any, chosen: Chosen) -> bool:
    """Return whether an item is a component of a set. Only then may some scenarios be chosen."""
    if chosen is not None and not isinstance(item, ScenarioComponent):
        raise ModelError(
            f'`scenarios` goes with a component of a set, such as scenarios["x"], not with {item}'
        )
    return isinstance(item, ScenarioComponent)
