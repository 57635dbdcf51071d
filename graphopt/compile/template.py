"""A template model with a row of data for each scenario, as one table with a lane for each."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import ProductExpression

from ..errors import ModelError
from ..solvers.arrays import Floats, Ints
from .read import (
    Contents,
    Source,
    fix,
    foreign_variable_error,
    kind_of,
    number,
    read_rows,
    read_variables,
)
from .shapes import split_into_terms
from .table import Table
from .trace import Code, Unsupported, trace


@dataclass(frozen=True, eq=False)
class Group:
    """Scenarios of one structure."""

    #: Their set, which has a `name`, and their numbers in it.
    owner: Any
    scenarios: Ints
    #: The first of them as a Pyomo model.
    model: Any
    source: Source
    #: Variables of the table, and the node variables that they equal.
    linked: Ints
    targets: Sequence[Any]
    #: Equal for groups that can be lanes of one table.
    structure: Hashable

    @property
    def senses(self) -> list[Any]:
        return [row.sense for row in self.source.rows if row.ctype is pyo.Objective]

    @staticmethod
    def side_by_side(groups: Sequence["Group"]) -> "Group":
        first, scenarios = groups[0], np.concatenate([group.scenarios for group in groups])
        table = Table.side_by_side([group.source.table for group in groups])
        source = replace(
            first.source, table=table, describe=_describer(first.owner.name, first.model, scenarios)
        )
        return replace(first, scenarios=scenarios, source=source)


def _describer(name: str, model: Any, scenarios: Ints) -> Callable[[Any, int], str]:
    def describe(item: Any, lane: int) -> str:
        return f"{kind_of(item)} {item.getname(True, relative_to=model)} of node {name}[{scenarios[lane]}]"

    return describe


def layout(model: Any) -> Hashable:
    """The names and indices that a model's values are looked up by, in order."""
    components = model.component_objects((pyo.Var, pyo.Constraint))
    return tuple(
        (item.name, tuple((key, getattr(part, "active", True)) for key, part in item.items()))
        for item in components
    )


def read_template(
    owner: Any,
    model: Any,
    scenarios: Ints,
    data: Sequence[tuple[Any, Floats]],
    weights: Floats,
    links: Sequence[tuple[Any, Any]],
) -> Group:
    """`data` gives parameters and variables a value for each lane, and `weights` scale the objectives."""
    lanes, contents = len(scenarios), Contents.of(model)
    variables, rows = contents.variables, contents.constraints + contents.objectives
    index = {id(variable): position for position, variable in enumerate(variables)}
    describe_lane = _describer(owner.name, model, scenarios)

    def describe(item: Any) -> str:
        return describe_lane(item, 0)

    weight = pyo.Param(mutable=True, initialize=1.0)
    weight.construct()
    given = {id(item): values for item, values in [*data, (weight, weights)]}

    def tabulate(code: Code, leaves: list[Any], columns: dict[int, int]) -> tuple[Table, Ints]:
        varying = [leaf for leaf in leaves if id(leaf) in given and id(leaf) not in columns]
        order = columns | {id(leaf): len(columns) + place for place, leaf in enumerate(varying)}
        places = np.array([order.get(id(leaf), -1) for leaf in leaves], int)
        shared = np.flatnonzero(places < 0)
        places[shared] = len(order) + np.arange(len(shared))
        terms = [replace(item, leaves=places[item.leaves]) for item in split_into_terms(code)]
        of_variables, of_rows = (
            np.broadcast_to(0.0, (size, lanes)) for size in (len(columns), len(code.roots))
        )
        matrix = np.array([given[id(leaf)] for leaf in varying], float).reshape(-1, lanes)
        numbers = np.array([number(leaves[place]) for place in shared])
        return Table(
            terms, of_variables, of_variables, of_variables, of_rows, of_rows, matrix, numbers
        ), places

    def evaluate(bounds: list[Any], default: float) -> Floats:
        """Bounds, which may be expressions in the data. One lane stands for all where none is."""
        values = np.array([number(bound, default) for bound in bounds]).reshape(-1, 1)
        open_ = [
            place
            for place, bound in enumerate(bounds)
            if hasattr(bound, "is_constant") and not bound.is_constant()
        ]
        if open_:
            table, _ = tabulate(*trace(bounds[place] for place in open_), {})
            if len(table.data):
                values = np.repeat(values, lanes, 1)
                values[open_] = table.model().values(table.data)[:-1]
        return values

    expressions, bounds = read_rows(contents.constraints, contents.objectives, describe)
    for row in range(len(contents.constraints), len(rows)):
        expressions[row] = ProductExpression((weight, expressions[row]))
    try:
        code, leaves = trace(expressions)
    except Unsupported as error:
        raise ModelError(f"The {describe(rows[error.index])} {error}") from None
    for leaf, is_variable in zip(leaves, code.variable, strict=True):
        if is_variable and id(leaf) not in index:
            advice = (
                "which is not in the template. Give the template a copy of it, and name the two in `links`"
            )
            raise foreign_variable_error(leaf, rows, describe, advice)
    table, places = tabulate(code, leaves, index)

    start = read_variables(variables, describe, bounds=False)[0][:, None]
    lower = evaluate([variable.lower for variable in variables], -np.inf)
    upper = evaluate([variable.upper for variable in variables], np.inf)
    if chosen := [(index[id(item)], values) for item, values in data if id(item) in index]:
        start = np.repeat(start, lanes, 1)
        for position, values in chosen:
            start[position] = values
    if any(variable.fixed for variable in variables):
        start, lower, upper = (matrix.copy() for matrix in np.broadcast_arrays(start, lower, upper))
        fix(variables, start, lower, upper, describe)

    def all_lanes(matrix: Floats) -> Floats:
        return np.broadcast_to(matrix, (len(matrix), lanes))

    table = replace(
        table,
        start=all_lanes(start),
        lower=all_lanes(lower),
        upper=all_lanes(upper),
        row_lower=all_lanes(evaluate([low for low, _ in bounds], -np.inf)),
        row_upper=all_lanes(evaluate([high for _, high in bounds], np.inf)),
    )
    linked = np.array([index[id(copy)] for copy, _ in links], int)
    targets = [target for _, target in links]
    senses = tuple(item.sense for item in contents.objectives)
    structure = code, places.tobytes(), linked.tobytes(), tuple(map(id, targets)), layout(model), senses
    source = Source(table, variables, rows, describe_lane)
    return Group(owner, scenarios, model, source, linked, targets, structure)
