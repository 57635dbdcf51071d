"""Notices that a graph no longer states the problem that a layer was made from."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from pyomo.common.numeric_types import native_types

from ..compile.expressions.edit_detector import EditDetector, identical
from ..compile.reading.nodes import listed
from ..compile.reading.read import relation_of
from ..graph.store.active_model import ActiveModel
from ..graph.store.components import members
from ..graph.store.graph_data import GraphData
from ..graph.store.scenarios import ScenarioComponent

_value, _bounds, _fixing = attrgetter("value"), attrgetter("bounds"), attrgetter("fixed", "domain")


class GraphSnapshot:
    """It holds all that decides the problem. The values of inputs and of free variables do not."""

    def __init__(self, graph_data: GraphData, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._graph_data, active = graph_data, ActiveModel(graph_data)
        variables, rows, _ = listed(active.contents, active.links, active.objectives)
        self._components = [*variables, *rows, *active.sets.values(), *active.others]
        given, read = (
            members([item for item in items if not isinstance(item, ScenarioComponent)])
            for items in (inputs, outputs)
        )
        self._variables = variables
        #: The variables whose bounds are numbers, and those whose bounds may follow an input.
        self._plain: list[Any] = []
        self._symbolic: list[Any] = []
        for variable in variables:
            is_plain = native_types.issuperset(map(type, (variable.lower, variable.upper)))
            (self._plain if is_plain else self._symbolic).append(variable)
        bounds = [side for variable in self._symbolic for side in (variable.lower, variable.upper)]
        formulas = [item for item in read if hasattr(item, "is_expression_type")]
        named, parameters = _named_and_parameters([*map(relation_of, rows), *bounds, *formulas])
        self._edit_detector = EditDetector([*rows, *named], [row for row in rows if hasattr(row, "sense")])
        input_ids, fixed = set(map(id, given)), [variable for variable in variables if variable.fixed]
        self._constants = [item for item in parameters + fixed if id(item) not in input_ids]
        self._given_data = {
            (item.scenarios, item.name) for item in inputs if isinstance(item, ScenarioComponent)
        }
        self._numbers, self._data = self._read_numbers(), self._read_data(active)

    def _read_numbers(self) -> dict[str, list[Any]]:
        symbolic = [f"{variable.lower} {variable.upper}" for variable in self._symbolic]
        return {
            "a variable's bounds": [*map(_bounds, self._plain), *symbolic],
            "a variable's domain, or whether it is fixed": list(map(_fixing, self._variables)),
            "a parameter or a fixed variable that is not an input": list(map(_value, self._constants)),
        }

    def _read_data(self, active: ActiveModel) -> list[Any]:
        data = []
        for scenarios in active.sets.values():
            arrays = scenarios._data.arrays.items()
            data += [rows for name, rows in arrays if (scenarios, name) not in self._given_data]
            data.append(scenarios._data.weights)
        return data

    def change(self) -> str | None:
        """What has been edited since, or None."""
        active = ActiveModel(self._graph_data)
        variables, rows, _ = listed(active.contents, active.links, active.objectives)
        if not identical([*variables, *rows, *active.sets.values(), *active.others], self._components):
            return "its variables, constraints or objectives"
        if not self._edit_detector.unchanged():
            return "an expression"
        data = self._read_data(active)
        if len(data) != len(self._data) or not all(map(np.array_equal, data, self._data, strict=True)):
            return "the data or the weights of its scenarios"
        return next((what for what, now in self._read_numbers().items() if now != self._numbers[what]), None)


def _named_and_parameters(expressions: list[Any]) -> tuple[list[Any], list[Any]]:
    """The named expressions and the mutable parameters within these, wherever they are declared."""
    named, parameters, pending = {}, {}, list(expressions)
    while pending:
        if type(node := pending.pop()) in native_types or id(node) in named:
            continue
        if node.is_expression_type():
            pending += node.args
            if node.is_named_expression_type():
                named[id(node)] = node
        elif node.is_parameter_type():
            parameters[id(node)] = node
    return list(named.values()), list(parameters.values())
