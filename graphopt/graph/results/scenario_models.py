"""The scenarios of a solve as models again: their expressions, and one of them in full."""

from numbers import Integral
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData
from pyomo.core.base.componentuid import ComponentUID
from pyomo.core.expr import identify_mutable_parameters

from ...compile.reading.contents import Contents
from ...compile.reading.output_expressions import Formulas
from ...errors import ModelError
from ...solvers.arrays import Floats, Ints
from ..store.components import load, members
from ..store.scenarios import Scenarios
from .outcome import ComponentIndex, ScenarioColumns, find


def evaluated(
    components: ComponentIndex, columns: ScenarioColumns, name: str, values: Floats, numbers: Ints
) -> Floats:
    """Evaluate a component of some scenarios, with a row for each scalar and a column for each scenario.

    `numbers` says which scenarios they are, and `values` has a column of variables for each.
    """
    scenarios = columns.owner
    data = components.scenario_data[scenarios]

    def in_lanes(model: Any, lanes: slice) -> Floats:
        expressions = list(map(_expression, members(scenarios.component(model, name))))
        given = scenarios.given(model, data)
        # A parameter of a node had one value for all, which may have been changed since.
        shared = {
            id(item): item
            for expression in expressions
            for item in identify_mutable_parameters(expression)
            if id(item) in components.constants
        }
        formulas = Formulas(expressions, [*given, *shared.values()])
        own = values[find(Contents(model).variables, formulas.variables, "variable"), lanes]
        constants = np.array([components.constants[key] for key in shared], float).reshape(-1, 1)
        arguments = own, data.values(numbers[lanes])[:-1], constants.repeat(own.shape[1], axis=1)
        with np.errstate(all="ignore"):
            return formulas.values(np.vstack(arguments))

    if scenarios.has_template:
        return in_lanes(columns.model, slice(None))
    # A function may write other numbers, or another formula, into each scenario.
    return np.hstack(
        [in_lanes(scenarios.model(number), slice(at, at + 1)) for at, number in enumerate(numbers.tolist())]
    )


def _expression(item: Any) -> Any:
    return item.body if getattr(item, "ctype", None) is pyo.Constraint else item


def loaded(
    components: ComponentIndex, values: list[Floats], scenarios: Scenarios, number: int | str, model: Any
) -> Any:
    """Return the model, or else a new one, with one scenario's data and values. It is collective."""
    with components.comm.together():
        components.check_set(scenarios)
        if not isinstance(number, Integral) and not (
            isinstance(number, str) and number in (scenarios.labels or ())
        ):
            raise ModelError(f"A scenario of {scenarios.name} goes by its number, not by {number!r}")
        if model is not None and not isinstance(model, BlockData):
            raise ModelError(f"A scenario is loaded into a ConcreteModel, not {type(model).__name__}")
        number = int(scenarios.numbers(number))
    # Ranks may ask for different scenarios.
    wanted = components.comm.gather(number)
    held = {
        int(columns.scenarios[lane]): matrix[:, lane]
        for columns, matrix in zip(components.scenario_columns, values, strict=False)
        if columns.owner is scenarios
        for lane in np.flatnonzero(np.isin(columns.scenarios, wanted))
    }
    column = next(part[number] for part in components.comm.gather(held) if number in part)

    original = scenarios.model(number)
    model = original.clone() if model is None else model
    names = [ComponentUID(variable, context=original) for variable in Contents(original).variables]
    variables = [name.find_component_on(model) for name in names]
    for name, variable in zip(names, variables, strict=True):
        if getattr(variable, "ctype", None) is not pyo.Var:
            raise ModelError(f"The model lacks the variable {name} of the scenarios {scenarios.name}")
    scenarios.load_data(model, number, components.scenario_data[scenarios])
    load(variables, column)
    return model
