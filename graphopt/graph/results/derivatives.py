"""Sensitivities, in terms of a graph's components."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from ...compile.blocks.dependence import Wiring
from ...compile.blocks.link_duals import Multipliers
from ...compile.blocks.sensitivity import Factorisation, Motion, Sensitivity
from ...compile.reading.model_arrays import ModelStructure
from ...compile.reading.read import Source
from ...errors import ModelError
from ...solvers.arrays import Floats, Ints
from ..store.components import members, reusable, shape_of
from ..store.scenarios import ScenarioComponent, in_order_of
from .outcome import ComponentIndex, ScenarioColumns, find, link_places, lookup

#: Components, each with an array of its shape or one that broadcasts to that.
Weighted = Sequence[tuple[Any, ArrayLike]] | Mapping[Any, ArrayLike]


def pairs_of(weighted: Weighted) -> list[tuple[Any, ArrayLike]]:
    """Return the user's components and arrays as a checked list of pairs."""
    pairs = list(weighted.items() if isinstance(weighted, Mapping) else weighted)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ModelError(
            "Give a list of (component, array) pairs. A scalar component cannot be a dictionary's key."
        )
    return [(reusable(item), array) for item, array in pairs]


def key_of(inputs: Sequence[Any]) -> list[Any]:
    """Return a key that is equal for the same inputs, for as long as those exist."""
    return [
        (id(item.scenarios), item.name)
        if isinstance(item, ScenarioComponent)
        else list(map(id, members(item)))
        for item in inputs
    ]


class _Located(NamedTuple):
    """Where the inputs are in one source."""

    #: The number of distinct scalars that the source has of them.
    size: int
    #: For each input, the places of its scalars among those.
    rows: list[Ints]
    wiring: Wiring


# No one edits a template, so what was found in it holds for every solve.
_in_templates: WeakKeyDictionary[ModelStructure, tuple[list[Any], _Located]] = WeakKeyDictionary()


def _located(source: Source, columns: ScenarioColumns | None, inputs: Sequence[Any]) -> _Located:
    """Find the inputs in one source, which is a group of scenarios, or the nodes if `columns` is None."""
    key = [
        item.name if columns and item.scenarios is columns.owner else None
        for item in inputs
        if isinstance(item, ScenarioComponent)
    ]
    is_cacheable = columns is not None and len(key) == len(inputs)
    if is_cacheable and (known := _in_templates.get(source.arrays.structure)) and known[0] == key:
        return known[1]
    listed = [
        _scalars(item, columns) if isinstance(item, ScenarioComponent) else members(item) for item in inputs
    ]
    unique = list({id(part): part for scalars in listed for part in scalars}.values())
    index = {id(part): place for place, part in enumerate(unique)}
    found = _Located(
        len(unique), [lookup(index, scalars, "input") for scalars in listed], Wiring(source, unique)
    )
    if is_cacheable:
        _in_templates[source.arrays.structure] = key, found
    return found


class Differentiator:
    """One solution's derivatives by some mutable parameters, fixed variables and scenarios' data."""

    def __init__(
        self, components: ComponentIndex, factorisation: Factorisation, inputs: Sequence[Any]
    ) -> None:
        self._components, self._inputs, self._factorisation = components, inputs, factorisation
        of_nodes = [
            part for item in inputs if not isinstance(item, ScenarioComponent) for part in members(item)
        ]
        for part in of_nodes:
            if id(part) not in components.constants and id(part) not in components.index:
                raise ModelError(
                    f"{getattr(part, 'name', part)} is not a mutable Param or a fixed Var of this solve"
                )
        for item in (item for item in inputs if isinstance(item, ScenarioComponent)):
            self._components.check_set(item.scenarios)
            if not item.scenarios.has_data(item.name):
                raise ModelError(f"{item.name} is not among the data of a template of {item.scenarios.name}")
        sources, scenario_columns = factorisation.compiled.sources, [*components.scenario_columns, None]
        with components.comm.together():
            self._located = [
                _located(source, columns, inputs)
                for source, columns in zip(sources, scenario_columns, strict=True)
            ]
            dependences = [
                each.wiring.at(source, components.constants)
                for each, source in zip(self._located, sources, strict=True)
            ]
        self._sensitivity = Sensitivity(factorisation, dependences)

    def _rows(self, item: Any, array: ArrayLike, columns: ScenarioColumns | None) -> Floats:
        """Return the user's array for a component, with a row for each scalar and a column for each lane."""
        group = columns if isinstance(item, ScenarioComponent) else None
        if group is None:
            shape = shape_of(item)
        else:
            shape = len(group.owner), *shape_of(group.owner.component(group.model, item.name))
        array = in_order_of(item, array, "A direction or a weight", columns.model if columns else None)
        try:
            full = np.broadcast_to(np.asarray(array, float), shape)
        except ValueError:
            raise ModelError(
                f"The array for {getattr(item, 'name', item)} has the shape {np.shape(array)}, "
                f"and needs {shape}"
            ) from None
        if group is None:
            return full.reshape(-1, 1)
        return full[group.scenarios].reshape(len(group.scenarios), -1).T

    def _places(self) -> Iterator[tuple[int, ScenarioColumns | None, int, Ints]]:
        """For each source and each input that it has, yield both their numbers and the scalars' rows.

        The order is: the source's number, its scenarios or None, the input's number, and the rows.
        """
        for index, columns in enumerate((*self._components.scenario_columns, None)):
            for number, rows in enumerate(self._located[index].rows):
                if len(rows):
                    yield index, columns, number, rows

    def forward(self, directions: Sequence[ArrayLike]) -> Motion:
        """Return how the solution moves when each input moves in its direction."""
        changes: list[Floats] = [
            np.zeros((each.size, values.shape[1]))
            for each, values in zip(self._located, self._factorisation.values, strict=True)
        ]
        with self._components.comm.together():
            for index, columns, number, rows in self._places():
                np.add.at(changes[index], rows, self._rows(self._inputs[number], directions[number], columns))
        return self._sensitivity.forward(changes)

    def reverse(self, values: Weighted, duals: Weighted, objective: float) -> list[Floats]:
        """Return the gradient of a weighted sum of values, duals and the objective, by each input."""
        components, factorisation = self._components, self._factorisation
        weights = Motion(
            [np.zeros(matrix.shape) for matrix in factorisation.values],
            Multipliers(
                [np.zeros(matrix.shape) for matrix in factorisation.multipliers],
                [
                    np.zeros((len(columns.linked), len(columns.scenarios)))
                    for columns in components.scenario_columns
                ],
            ),
            components.sign * objective,
        )
        with components.comm.together():
            for item, array in pairs_of(values):
                self._add(item, array, 1.0, weights.values, components.index, _variable_places)
            # A user's dual is a multiplier times this factor.
            factor, (of_rows, of_links) = -components.sign, weights.multipliers
            for item, array in pairs_of(duals):
                if getattr(item, "is_link", False):
                    self._add(item, array, factor, of_links, {}, link_places)
                else:
                    self._add(item, array, factor, of_rows, components.row_index, _row_places)
        by_source = self._sensitivity.reverse(weights)
        # Every rank has the nodes' part, and adds that of its own scenarios.
        found: list[Floats] = [
            np.zeros(
                (len(item.scenarios), *item.scenarios.shape_of(item.name))
                if isinstance(item, ScenarioComponent)
                else shape_of(item)
            )
            for item in self._inputs
        ]
        for index, columns, number, rows in self._places():
            gradient, part = found[number], by_source[index][rows]
            if columns and isinstance(self._inputs[number], ScenarioComponent):
                gradient[columns.scenarios] = part.T.reshape(-1, *gradient.shape[1:])
            elif columns or components.comm.rank == 0:
                gradient += part.sum(axis=1).reshape(gradient.shape)
        return [components.comm.add_up(gradient) for gradient in found]

    def _add(
        self,
        item: Any,
        array: ArrayLike,
        factor: float,
        matrices: list[Floats],
        index: dict[int, int],
        places: Callable[[ScenarioColumns, list[Any]], Ints],
    ) -> None:
        """Add factor × array to a component's entries in `matrices`, which has one for each source.

        `index` finds a scalar of the nodes, and `places` finds those of a group of scenarios.
        """
        if not isinstance(item, ScenarioComponent):
            kind = "variable" if index is self._components.index else "constraint or link"
            np.add.at(
                matrices[-1], lookup(index, members(item), kind), factor * self._rows(item, array, None)
            )
            return
        self._components.check_set(item.scenarios)
        for matrix, columns in zip(matrices, self._components.scenario_columns, strict=False):
            if scalars := _scalars(item, columns):
                np.add.at(matrix, places(columns, scalars), factor * self._rows(item, array, columns))


def _variable_places(columns: ScenarioColumns, scalars: list[Any]) -> Ints:
    return find(columns.variables, scalars, "variable")


def _row_places(columns: ScenarioColumns, scalars: list[Any]) -> Ints:
    return find(columns.rows, scalars, "constraint")


def _scalars(item: ScenarioComponent, columns: ScenarioColumns | None) -> list[Any]:
    """Return a component's members in a group's model. A group of another set has none."""
    if columns is None or columns.owner is not item.scenarios:
        return []
    return members(columns.owner.component(columns.model, item.name))
