"""A graph as the template of a set of scenarios, with a name for each kind of component that is bound."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.constraint import ConstraintData
from pyomo.core.base.param import ParamData
from pyomo.core.expr.numeric_expr import NumericValue

from ...errors import ModelError
from ...solvers.arrays import Floats, Ints
from ..store.components import attach, members, shape_of
from ..store.flatten import FlatCopy
from ..store.graph_data import GraphData
from ..store.scenarios import ScenarioComponent, Scenarios


class Named:
    """Some scalars of a model, as a reference for each kind, by which they are found in any copy of it."""

    def __init__(self, block: Any, prefix: str, scalars: list[Any]) -> None:
        self.count = len(scalars)
        #: By the name of a reference: the places of its scalars among all.
        self.places: dict[str, Ints] = {}
        for ctype in pyo.Param, pyo.Var, pyo.Constraint:
            if places := [place for place, item in enumerate(scalars) if item.ctype is ctype]:
                reference = pyo.Reference([scalars[place] for place in places], ctype=ctype)
                self.places[attach(block, f"{prefix}_{ctype.__name__}", reference).name] = np.array(places)

    def found_in(self, model: Any) -> list[Any]:
        found: dict[int, Any] = {}
        for name, places in self.places.items():
            found |= dict(zip(places.tolist(), model.find_component(name).values(), strict=True))
        return [found[place] for place in range(self.count)]

    def data(self, rows: Floats) -> dict[str, Floats]:
        """For `set_data`, from a matrix that has a row for each scenario."""
        return {name: rows[:, places] for name, places in self.places.items()}


class FlatTemplate:
    """An independent copy of a graph, as one Pyomo model."""

    def __init__(self, graph_data: GraphData) -> None:
        self._copy = FlatCopy(graph_data)
        self._block = attach(self._copy.model, "bound", pyo.Block(concrete=True))
        for variable in self._copy.model.component_data_objects(pyo.Var, active=True):
            if not (variable.is_continuous() or variable.fixed):
                raise ModelError(
                    f"The variable {variable.name} is not continuous, so it has no gradient. Fix or relax it."
                )

    def scalars(self, items: Sequence[Any]) -> list[Any]:
        """The copies of all the members of some components of the graph."""
        return [part for item in items for part in self._copy.twins(item)]

    def inputs(self, items: Sequence[Any]) -> list[Any]:
        scalars = self.scalars(items)
        for part in scalars:
            if not (isinstance(part, ParamData) and not part.is_constant()) and not getattr(
                part, "fixed", False
            ):
                raise ModelError(
                    f"The input {getattr(part, 'name', part)} is not a mutable Param or a fixed Var"
                )
        if len(set(map(id, scalars))) < len(scalars):
            raise ModelError("An input is listed twice")
        return scalars

    def outputs(self, items: Sequence[Any]) -> list[Any]:
        for part in members([item for item in items if not isinstance(item, ScenarioComponent)]):
            if not isinstance(part, NumericValue | ConstraintData):
                raise ModelError(
                    "An output must be a variable, an expression, an objective, a constraint or a link, "
                    f"not {type(part).__name__}"
                )
        return self.scalars(items)

    def sign(self) -> float:
        """−1 if the objective is maximised, and otherwise 1."""
        (objective,) = self._copy.model.component_data_objects(pyo.Objective, active=True)
        return -1.0 if objective.sense == pyo.maximize else 1.0

    def named(self, prefix: str, scalars: list[Any]) -> Named:
        return Named(self._block, prefix, scalars)

    def scenarios(self) -> Scenarios:
        """A set of one. It copies the model, so all names must have been given."""
        return Scenarios("entry", self._copy.model, {}, {}, None, 1)


def shape_of_item(item: Any) -> tuple[int, ...]:
    """The shape of an input's or an output's array. Scenarios add a first axis."""
    if isinstance(item, ScenarioComponent):
        return len(item.scenarios), *shape_of(item.scenarios.component(item.scenarios.model(0), item.name))
    return shape_of(item)
