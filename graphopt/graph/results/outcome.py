"""What every way of solving a graph gives, and the components that its arrays stand for."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.var import ScalarVar
from pyomo.core.expr import replace_expressions

from ...compile.blocks.compiled import CompiledGraph
from ...compile.blocks.link_duals import Multipliers
from ...compile.callbacks.expressions import output_values
from ...errors import ModelError
from ...solvers import Iteration, Status
from ...solvers.arrays import Floats, Ints
from ...solvers.comm import Communicator
from ..store.active_model import ActiveModel
from ..store.components import members, reusable, shape_of, variables_in
from ..store.scenarios import Scenarios


@dataclass(eq=False)
class SolveOutcome:
    """The end of a solve, as arrays. Its figures are those of the objective that was minimised."""

    status: Status
    objective: float
    violation: float
    #: A matrix for each group of scenarios, and then a column for the nodes.
    values: list[Floats]
    #: None where there are no duals, as with integer variables.
    multipliers: Callable[[], Multipliers] | None
    iterations: int = 0
    #: What the solver says of a failure.
    detail: str = ""
    #: No feasible point has a lower objective.
    bound: float | None = None
    #: Gives the compiled graph, and what the solver would reuse on it. None for Pyomo's solvers.
    compiled: Callable[[], tuple[CompiledGraph, object]] | None = None
    log: list[Iteration] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)


class StandIn(ScalarVar):  # type: ignore[misc]
    """A name for the nodes' variables that stand for one variable of a tree. It is on no block."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name)
        self.construct()


class ScenarioColumns(NamedTuple):
    """Some scenarios of one structure, with a column each."""

    #: Their set, and their numbers in it.
    owner: Scenarios
    scenarios: Ints
    #: The first of them, whose components stand for all.
    model: Any
    variables: Sequence[Any]
    rows: Sequence[Any]
    #: The places of the linked variables among `variables`.
    linked: Ints


class ComponentIndex:
    """The components of one solve, in the order of its arrays, and the values that its parameters had."""

    def __init__(
        self,
        active_model: ActiveModel,
        comm: Communicator,
        maximise: bool,
        scenario_columns: list[ScenarioColumns],
        variables: Sequence[Any],
        rows: Sequence[Any],
        index: dict[int, int] | None = None,
        parameters: Sequence[Any] = (),
    ) -> None:
        self.comm, self.scenario_columns, self.variables, self.rows = comm, scenario_columns, variables, rows
        self.sign = -1.0 if maximise else 1.0
        self.sets, self.nodes, self.node_names = active_model.sets, active_model.nodes, active_model.names
        #: The data and the weights that each set had.
        self.scenario_data = {item: item.present_data for item in self.sets.values()}
        #: Each node's number of variables and of rows.
        self.counts = [
            (len(node.variables), len(node.constraints) + len(node.objectives))
            for node in active_model.contents
        ]
        if index is not None:
            self.index = index
        self._parameters = [
            *parameters,
            *(item for each in active_model.parameters for item in each.sparse_values()),
        ]
        self._parameter_values = [item(exception=False) for item in self._parameters]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what goes by `id`. The nodes stay, as components refer only weakly to their blocks."""
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in ("index", "row_index", "constants")
        }
        return kept | {"comm": Communicator()}

    @cached_property
    def index(self) -> dict[int, int]:
        """The place of each variable of the nodes, by its `id`."""
        return {id(item): place for place, item in enumerate(self.variables) if not isinstance(item, StandIn)}

    @cached_property
    def row_index(self) -> dict[int, int]:
        """The place of each constraint and link of the nodes, by its `id`."""
        return {id(row): place for place, row in enumerate(self.rows) if not hasattr(row, "sense")}

    @cached_property
    def constants(self) -> dict[int, Any]:
        """The value that each mutable parameter had in the solve, by its `id`."""
        pairs = zip(map(id, self._parameters), self._parameter_values, strict=True)
        return {key: value for key, value in pairs if value is not None}

    def check_set(self, scenarios: Scenarios) -> None:
        if scenarios not in self.sets.values():
            raise ModelError(f"The scenarios {scenarios.name} were not part of this solve")

    def evaluate(
        self, item: Any, values: Floats, add_up: Callable[[Scenarios, str], float] | None = None
    ) -> Any:
        """Return the value of a component or an expression, or of many, at these values of the nodes.

        `add_up` gives the totals that were not part of the solve, by their set and their name.
        """
        scalars, index = members(item := reusable(item)), self.index
        if all(id(part) in index for part in scalars):
            return shaped(values[lookup(index, scalars, "variable")], item)
        for part in scalars:
            if part is None or isinstance(part, str):
                raise ModelError(
                    f"A value is that of a Pyomo component or expression, and {part!r} is neither"
                )
        expressions = [
            part.body if getattr(part, "ctype", None) is pyo.Constraint else getattr(part, "expr", part)
            for part in scalars
        ]
        read = {id(variable): variable for variable in variables_in(*expressions)}
        totals = {
            id(read.pop(id(total.variable))): add_up(scenarios, total.name)
            for scenarios in self.sets.values()
            for total in scenarios.totals.by_name.values()
            if add_up and id(total.variable) in read and id(total.variable) not in index
        }
        self._refuse_templates(item for key, item in read.items() if key not in index)
        found = values[lookup(index, list(read.values()), "variable")].tolist()
        numbers = ChainMap(dict(zip(read, found, strict=True)), totals, self.constants)
        numbers = numbers.new_child(output_values(expressions, numbers))
        return shaped(np.array([pyo.value(replace_expressions(each, numbers)) for each in expressions]), item)

    def _refuse_templates(self, unknown: Iterable[Any]) -> None:
        """Raise a `ModelError` that says how to read it, if a variable seems to be one of a template."""
        for variable in unknown:
            component = variable.parent_component()
            if component is None or component.parent_block() is None:
                continue
            for columns in self.scenario_columns:
                if columns.model.find_component(component.name) is not None:
                    raise ModelError(
                        f"{variable} is not an active variable of this solve. For that of the scenarios "
                        f"{columns.owner.name}, pass scenarios[{component.name!r}]"
                    )


def lookup(index: dict[int, int], items: list[Any], kind: str) -> Ints:
    """Return the items' places in an index by `id`. The error for a missing one calls it a `kind`."""
    try:
        return np.array([index[id(item)] for item in items], int)
    except KeyError:
        missing = next(item for item in items if id(item) not in index)
        raise ModelError(f"{missing} is not an active {kind} of this solve") from None


def find(among: Sequence[Any], items: list[Any], kind: str) -> Ints:
    """Return the items' places in a sequence, as `lookup` does in an index."""
    return lookup({id(item): index for index, item in enumerate(among)}, items, kind)


def link_places(columns: ScenarioColumns, variables: list[Any]) -> Ints:
    """Return the places of some variables among those of a group that are linked."""
    return find([columns.variables[place] for place in columns.linked.tolist()], variables, "linked variable")


def shaped(values: Floats, item: Any) -> Any:
    """Return a flat array in the shape of a component, or as a float if that is a scalar."""
    shape = shape_of(item)
    return values.reshape(shape) if shape else float(values[0])
