"""A template model with a row of data for each scenario, as one `ModelArrays` with a lane for each."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyomo.environ as pyo
from numpy.typing import NDArray
from pyomo.core.base.param import ParamData
from pyomo.core.expr import ProductExpression

from ...errors import ModelError
from ...solvers.arrays import Floats, Ints
from ..expressions.code import Code
from ..expressions.edit_detector import EditDetector
from ..expressions.shapes import split_into_terms
from ..expressions.trace import Unsupported, trace
from .contents import Contents, refuse
from .model_arrays import ModelArrays, ModelStructure
from .read import (
    SCALING_SUFFIX,
    Inputs,
    Source,
    fix,
    foreign_variable_error,
    kind_of,
    number,
    numbers,
    read_integers,
    read_rows,
    read_scales,
    read_values,
)

_OUTSIDE = "which is not in the template. Give the template a copy of it, and name the two in `links`"
#: A function that builds scenarios gives the same code again and again.
_terms_of = lru_cache(maxsize=64)(split_into_terms)


@dataclass(frozen=True, eq=False)
class Group:
    """Those of a set's scenarios on this rank that have one structure. Each is a lane of one `Source`."""

    #: Their set, which has a `name`, and their numbers in it.
    owner: Any
    scenarios: Ints
    #: The first of them as a Pyomo model.
    model: Any
    source: Source
    #: Variables of the template. The first of them equal these variables of nodes in every lane.
    linked: Ints
    targets: Sequence[Any]
    #: The rows of nodes that its last rows add to. Each defines a total over the scenarios.
    sums: Sequence[Any] = ()
    #: In a tree: for each further linked variable and each lane, the place of the nodes' variable it equals.
    stand_ins: Ints = field(default_factory=lambda: np.empty((0, 1), int))
    #: How many of those, the last, are this group's own variables, which descendants are linked to.
    n_passed_on: int = 0
    #: In a graph with a tree: for each lane, the number of leaves that descend from it, or 1 for a leaf.
    n_leaves: Floats | None = None

    @property
    def summed(self) -> slice:
        """The source's rows that add to the `sums`."""
        return slice(len(self.source.rows) - len(self.sums), None)

    def pass_to_stand_ins(self, own: NDArray[Any], of_nodes: NDArray[Any]) -> None:
        """Copy numbers, by variable and lane, to the stand-ins of its variables in a column of the nodes."""
        if count := self.n_passed_on:
            of_nodes[self.stand_ins[-count:], 0] = own[self.linked[-count:]]

    @property
    def senses(self) -> list[Any]:
        return [self.source.rows[row].sense for row in np.flatnonzero(self.source.is_objective).tolist()]

    def with_arrays(self, arrays: ModelArrays) -> Group:
        return replace(self, source=replace(self.source, arrays=arrays))

    def beside(self, scenarios: Ints, all_arrays: Sequence[ModelArrays]) -> Group:
        """Return a group of this structure for other scenarios, with the arrays of each as its lanes."""
        describe = partial(_describe, self.owner.name, self.model, scenarios)
        source = replace(
            self.source,
            arrays=ModelArrays.side_by_side(all_arrays),
            describe=describe,
            inputs=self.source.inputs._replace(given=()),
        )
        return replace(self, scenarios=scenarios, source=source)


def _describe(name: str, model: Any, scenarios: Ints, item: Any, lane: int = 0) -> str:
    return f"{kind_of(item)} {item.getname(True, relative_to=model)} of node {name}[{scenarios[lane]}]"


def layout(model: Any) -> Hashable:
    """Return the names and the indices by which a model's values are looked up, in order."""
    components = model.component_objects((pyo.Var, pyo.Constraint))
    return tuple(
        (item.name, tuple((key, getattr(part, "active", True)) for key, part in item.items()))
        for item in components
    )


class _Formulas:
    """Traced code, whose data are the items that are given and the parameters that live outside the model."""

    def __init__(
        self, code: Code, leaves: list[Any], variables: dict[int, int], given: dict[int, int], model: Any
    ) -> None:
        inside = [leaf for leaf in leaves if id(leaf) in given and id(leaf) not in variables]
        self._given = np.array([given[id(leaf)] for leaf in inside], int)
        self._outside = [
            leaf
            for leaf in leaves
            if isinstance(leaf, ParamData) and id(leaf) not in given and leaf.model() is not model
        ]
        self.in_data = inside + self._outside
        order = variables | {id(leaf): at for at, leaf in enumerate(self.in_data, len(variables))}
        self.places = np.array([order.get(id(leaf), -1) for leaf in leaves], int)
        literal = np.flatnonzero(self.places < 0)
        self.places[literal] = len(order) + np.arange(len(literal))
        terms = [replace(item, leaves=self.places[item.leaves]) for item in _terms_of(code)]
        literals = numbers([leaves[place] for place in literal])
        self.structure = ModelStructure(
            terms, len(variables), len(order) - len(variables), len(code.roots), literals
        )

    def data(self, given: Floats) -> Floats:
        """Return the structure's data, from the given items' values by lane and the outside parameters."""
        outside = np.repeat(numbers(self._outside)[:, None], given.shape[1], 1)
        return np.concatenate([given[self._given], outside])


class _Bounds:
    """Bounds, which may be expressions in the data. If none is, a call returns one lane that serves all."""

    def __init__(self, bounds: list[Any], default: float, read: Callable[[list[Any]], _Formulas]) -> None:
        self._values = np.array([number(bound, default) for bound in bounds]).reshape(-1, 1)
        self._open = [
            place
            for place, bound in enumerate(bounds)
            if hasattr(bound, "is_constant") and not bound.is_constant()
        ]
        self._formulas = read([bounds[place] for place in self._open]) if self._open else None

    def __call__(self, given: Floats) -> Floats:
        if self._formulas is None or not self._formulas.structure.n_data:
            return self._values
        values = np.repeat(self._values, given.shape[1], 1)
        values[self._open] = self._formulas.structure.model.values(self._formulas.data(given))[:-1]
        return values


class Template:
    """A scenario's model, which is traced once. No one may edit the model afterwards.

    Args:
        name: The name of the set, for messages.
        model: The Pyomo model.
        first: The number of the scenario that messages name.
        given: The parameters and variables that get a value in each lane.
        links: Variables of the model, each with the node's variable that it equals.
        sums: Scalar components of the model, each with the node's row that it adds to, times the weight.
        keeps_objectives: False if the graph's own objective has replaced the model's.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        first: int,
        given: Sequence[Any],
        links: Sequence[tuple[Any, Any]],
        sums: Sequence[tuple[Any, Any]] = (),
        keeps_objectives: bool = True,
    ) -> None:
        contents, describe = Contents(model), partial(_describe, name, model, np.array([first]))
        refuse(contents.others)
        self._model, self._variables = model, contents.variables
        objectives, summed = contents.objectives if keeps_objectives else [], [item for item, _ in sums]
        own_rows = contents.constraints + objectives
        self._rows, self._sums = own_rows + summed, [row for _, row in sums]
        counts = len(contents.constraints), len(objectives), len(summed)
        self._is_objective = np.repeat([False, True, False], counts)
        index = {id(variable): position for position, variable in enumerate(self._variables)}
        self._weight = pyo.Param(mutable=True, initialize=1.0)
        self._weight.construct()
        rows_of_given = {id(item): row for row, item in enumerate([*given, self._weight])}
        named: list[Any] = []

        expressions, bounds = read_rows(own_rows, self._is_objective[: len(own_rows)], describe)
        expressions += summed
        bounds += [(None, None)] * len(summed)
        for row in range(len(contents.constraints), len(self._rows)):
            expressions[row] = ProductExpression((self._weight, expressions[row]))
        try:
            self._code, leaves = trace(expressions, named)
        except Unsupported as error:
            raise ModelError(f"The {describe(self._rows[error.index])} {error}") from None
        for leaf, is_variable in zip(leaves, self._code.variable, strict=True):
            if is_variable and id(leaf) not in index:
                raise foreign_variable_error(leaf, self._rows, describe, _OUTSIDE)
        self._formulas = _Formulas(self._code, leaves, index, rows_of_given, model)

        def read(bounds: list[Any]) -> _Formulas:
            return _Formulas(*trace(bounds, named), {}, rows_of_given, model)

        self._bounds = [
            _Bounds([variable.lower for variable in self._variables], -np.inf, read),
            _Bounds([variable.upper for variable in self._variables], np.inf, read),
            _Bounds([low for low, _ in bounds], -np.inf, read),
            _Bounds([high for _, high in bounds], np.inf, read),
        ]
        #: This watches the named expressions that live outside the model, and so may still be edited.
        self.edit_detector = EditDetector([item for item in named if item.model() is not model])
        self._initial_values = read_values(self._variables, describe)[:, None]
        initialised = [(index[id(item)], row) for row, item in enumerate(given) if id(item) in index]
        self._initialised, self._initialising_rows = np.array(initialised, int).reshape(-1, 2).T
        self._has_fixed = any(variable.fixed for variable in self._variables)
        self._integers = read_integers(self._variables, describe)
        scaled = any(suffix.local_name == SCALING_SUFFIX for suffix in contents.suffixes)
        self._scales = read_scales(self._variables, self._rows, describe) if scaled else None
        self._linked = np.array([index[id(copy)] for copy, _ in links], int)
        self._inputs = Inputs(self._formulas.in_data, bounds, given)
        self._targets = [target for _, target in links]

    def structure_key(self) -> Hashable:
        """Return a value that is equal for templates that can be lanes of one `ModelArrays`."""
        arrays = self._formulas.places, self._linked, self._integers, *(self._scales or ())
        return (
            self._code,
            self._formulas.structure.n_data,
            tuple(array.tobytes() for array in arrays),
            tuple(map(id, self._targets)),
            layout(self._model),
            tuple(getattr(row, "sense", None) for row in self._rows),
        )

    def group(self, owner: Any, scenarios: Ints, values: Floats) -> Group:
        """Return some scenarios of the set `owner` as arrays.

        `values` has a column for each scenario, with a row for each given item and a last one for the
        weights.
        """
        lanes, describe = len(scenarios), partial(_describe, owner.name, self._model, scenarios)
        initial_values = self._initial_values
        if len(self._initialised):
            initial_values = np.repeat(initial_values, lanes, 1)
            initial_values[self._initialised] = values[self._initialising_rows]
        lower, upper, row_lower, row_upper = (bounds(values) for bounds in self._bounds)
        if self._has_fixed:
            initial_values, lower, upper = (
                matrix.copy() for matrix in np.broadcast_arrays(initial_values, lower, upper)
            )
            fix(self._variables, initial_values, lower, upper, describe)
        initial_values, lower, upper, row_lower, row_upper = (
            matrix if matrix.shape[1] == lanes else np.broadcast_to(matrix, (len(matrix), lanes))
            for matrix in (initial_values, lower, upper, row_lower, row_upper)
        )
        structure, data = self._formulas.structure, self._formulas.data(values)
        arrays = ModelArrays(structure, initial_values, lower, upper, row_lower, row_upper, data)
        source = Source(
            arrays,
            self._variables,
            self._rows,
            self._is_objective,
            self._integers,
            self._scales,
            self._inputs._replace(values=values),
            describe,
        )
        return Group(owner, scenarios, self._model, source, self._linked, self._targets, self._sums)
