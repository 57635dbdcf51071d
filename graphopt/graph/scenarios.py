"""Many alike nodes, declared by a template and arrays of data."""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.core.base.block import BlockData

from ..compile.agreement import Outline
from ..compile.read import Contents
from ..compile.template import Group, layout, read_template
from ..errors import ModelError
from ..solvers.arrays import Floats, Ints
from ..solvers.comm import Communicator
from .components import load, members, paired, reusable, shape_of


@dataclass(frozen=True, eq=False)
class ScenarioComponent:
    """A component of every scenario, or with `is_link` the links on it, for a `Solution` to look up."""

    scenarios: "Scenarios"
    name: str
    is_link: bool = False


class Scenarios:
    """What `ModelGraph.add_scenarios` returns.

    `scenarios["x"]` stands for the variable or constraint x of every scenario, and
    `scenarios.links["x"]` for the links that tie x to a node.
    """

    def __init__(
        self,
        name: str,
        template: Any,
        data: Mapping[str, ArrayLike],
        links: Mapping[str, Any],
        weights: ArrayLike | None,
        count: int | None,
    ) -> None:
        self.name = name
        if not (template.is_constructed() if isinstance(template, BlockData) else callable(template)):
            raise ModelError(f"The template of {name} must be a ConcreteModel or a function that builds one")
        if not isinstance(data, Mapping) or not isinstance(links, Mapping):
            raise ModelError(f"The data and the links of {name} must be dictionaries keyed by component name")
        self._template = template.clone() if isinstance(template, BlockData) else None
        self._build: Callable[[int], Any] = template if self._template is None else lambda _: self._template
        self._count = _count(name, count, [*data.values(), *([] if weights is None else [weights])])
        self._weights = (
            np.broadcast_to(1.0, self._count) if weights is None else self._rows("weights", weights)
        )
        if self._weights.ndim != 1 or not (np.isfinite(self._weights) & (self._weights >= 0)).all():
            raise ModelError(
                f"The weights of {name} must be one finite number, zero or more, for each scenario"
            )
        self._targets = {key: reusable(target) for key, target in links.items()}
        self.links = {key: ScenarioComponent(self, key, is_link=True) for key in links}
        self._data: dict[str, Floats] = {}
        #: The last solve's values on this rank, as (scenarios, variables by scenario), and its ranks.
        self._solved: tuple[list[tuple[Ints, Floats]], Communicator] = [], Communicator()
        self.set_data(data)
        if self._template is not None:
            self.linked_pairs(self._template)

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Scenarios({self.name!r}, {self._count})"

    def __getitem__(self, name: str) -> ScenarioComponent:
        if self._template is not None or not isinstance(name, str):
            self.component(self._template, name)
        return ScenarioComponent(self, name)

    @property
    def targets(self) -> list[Any]:
        """The nodes' variables that the scenarios are linked to."""
        return members(self._targets.values())

    def numbers(self, chosen: Any) -> Ints:
        """The scenarios that a NumPy index picks, or all of them for None."""
        chosen = list(chosen) if isinstance(chosen, tuple | range) else chosen
        try:
            numbers = np.asarray(np.arange(self._count)[slice(None) if chosen is None else chosen])
        except IndexError:
            numbers = np.empty((0, 0), int)
        if numbers.ndim > 1:
            raise ModelError(
                f"{self.name} has the scenarios 0 to {self._count - 1}, and {chosen!r} is not among them"
            )
        return numbers

    def outline(self) -> Outline:
        arrays = [
            np.nan_to_num(rows, posinf=1.0, neginf=-1.0).ravel()
            for rows in (self._weights, *self._data.values())
        ]
        sums = np.array([(array @ np.cos(np.arange(len(array))), np.abs(array).sum()) for array in arrays])
        structure: list[Any] = [
            self.name,
            self._count,
            list(self._data),
            [item.name for item in self.targets],
        ]
        if self._template is not None:
            components = (self._template.find_component(key).parent_component() for key in self._data)
            structure += [layout(self._template), [list(item.index_set()) for item in components]]
        return Outline(repr(structure), sums, self._template is not None)

    def set_data(self, data: Mapping[str, ArrayLike] | None = None, **named: ArrayLike) -> None:
        """Replace data by component name, with a row for each scenario. Other data stays."""
        new = {key: self._rows(key, values) for key, values in {**(data or {}), **named}.items()}
        # New starting values take the place of the last solution. A function's components are not known yet.
        if self._template is None or any(
            item.ctype is pyo.Var for item, _ in list(self._columns(self._template, new, slice(0, 1)))
        ):
            self.remember([], Communicator())
        self._data |= new

    def remember(self, values: list[tuple[Ints, Floats]], comm: Communicator) -> None:
        """Keep solved values as the next start, as Pyomo variables keep theirs."""
        self._solved = values, comm

    def component(self, model: Any, name: str) -> Any:
        if not isinstance(name, str):
            raise ModelError(f"The components of {self.name} go by their names, and {name!r} is not a string")
        if (component := model.find_component(name)) is None:
            known = ", ".join(
                item.name for item in model.component_objects((pyo.Var, pyo.Param, pyo.Constraint))
            )
            raise ModelError(f"The scenarios {self.name} have no component {name!r}. They have: {known}")
        return component

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of a component in one scenario, or () if there is no template to tell."""
        return () if self._template is None else shape_of(self.component(self._template, name))

    def linked_pairs(self, model: Any) -> list[tuple[Any, Any]]:
        """Each linked variable of a scenario's model, with the node's variable that it equals."""
        pairs = []
        for key, target in self._targets.items():
            pairs += paired(self.component(model, key), target, f"The link on {key} of {self.name}")
        if not all(getattr(side, "ctype", None) is pyo.Var for pair in pairs for side in pair):
            raise ModelError(
                f"Each link of {self.name} must pair a variable of the template with a node's variable"
            )
        if len({id(copy) for copy, _ in pairs}) < len(pairs):
            raise ModelError(f"A variable of {self.name} is in two of its links")
        return pairs

    def groups(self, comm: Communicator, first_rank: int, solved: list[tuple[Ints, Floats]]) -> list[Group]:
        """This rank's scenarios as tables, one for each structure, starting from any `solved` values."""
        if self._template is not None:
            share = comm.share(self._count, first_rank)
            groups = [self._read(self._template, slice(share.start, share.stop))] if share else []
        else:
            alike: dict[Hashable, list[Group]] = defaultdict(list)
            for index in comm.deal(self._count, first_rank).tolist():
                group = self._read(self._model(index), slice(index, index + 1))
                if earlier := alike[group.structure]:
                    # Only the first model of each structure is kept alive.
                    group = replace(
                        earlier[0],
                        scenarios=group.scenarios,
                        source=replace(earlier[0].source, table=group.source.table),
                    )
                earlier.append(group)
                # A Pyomo model is full of cycles, and collection is paused while a graph compiles.
                gc.collect(0)
            groups = [Group.side_by_side(items) for items in alike.values()]
        return [_starting_from(group, solved) for group in groups]

    def solved_values(self, comm: Communicator) -> list[tuple[Ints, Floats]]:
        """What `remember` was given, from all the ranks if the next solve spreads the scenarios otherwise."""
        values, earlier = self._solved
        if comm.is_mpi:
            moved = comm.any(earlier.size > 1 and (earlier.rank, earlier.size) != (comm.rank, comm.size))
            return [item for part in comm.gather(values) for item in part] if moved else values
        return [item for part in earlier.gather(values) for item in part] if earlier.is_mpi else values

    def models(self) -> Iterator[tuple[Any, float]]:
        """Each scenario as a Pyomo model of its own, with its weight."""
        solved = {
            index: matrix[:, lane]
            for indices, matrix in self.solved_values(Communicator())
            for lane, index in enumerate(indices)
        }
        for index in range(self._count):
            model = self._model(index).clone()
            for item, values in self._columns(model, self._data, slice(index, index + 1)):
                item.value = float(values[0])
            if index in solved and len(variables := Contents.of(model).variables) == len(solved[index]):
                load(variables, solved[index])
            yield model, float(self._weights[index])

    def _model(self, index: int) -> Any:
        if not isinstance(model := self._build(index), BlockData) or not model.is_constructed():
            raise ModelError(f"The function that builds {self.name} returned {model!r}, not a ConcreteModel")
        return model

    def _read(self, model: Any, chosen: slice) -> Group:
        data = list(self._columns(model, self._data, chosen))
        scenarios = np.arange(chosen.start, chosen.stop)
        return read_template(self, model, scenarios, data, self._weights[chosen], self.linked_pairs(model))

    def _rows(self, key: str, values: ArrayLike) -> Floats:
        try:
            rows = np.array(values, float)
        except (TypeError, ValueError) as error:
            raise ModelError(f"The data {key!r} of {self.name} is not an array of numbers: {error}") from None
        if rows.shape[:1] != (self._count,):
            raise ModelError(
                f"The data {key!r} of {self.name} has the shape {rows.shape}, and needs {self._count} rows"
            )
        for place in np.argwhere(np.isnan(rows))[:1]:
            raise ModelError(f"The data {key!r} of {self.name} is NaN for scenario {place[0]}")
        return rows

    def _columns(self, model: Any, data: Mapping[str, Floats], chosen: slice) -> Iterator[tuple[Any, Floats]]:
        """Each scalar that the data sets, with its values in the chosen scenarios."""
        for key, rows in data.items():
            component = self.component(model, key)
            ctype = getattr(component, "ctype", None)
            if not (ctype is pyo.Var or (ctype is pyo.Param and component.parent_component().mutable)):
                raise ModelError(
                    f"The data {key!r} of {self.name} needs a Var, or a Param declared with mutable=True"
                )
            items, shape = members(component), shape_of(component)
            if rows.shape[1:] not in (shape, (len(items),)) and rows[0].size * len(items) != 1:
                raise ModelError(
                    f"The data {key!r} of {self.name} has rows of shape {rows.shape[1:]}, and needs {shape}"
                )
            yield from zip(items, rows[chosen].reshape(-1, len(items)).T, strict=True)


def _count(name: str, count: int | None, arrays: list[Any]) -> int:
    if count is None:
        sized = [
            len(array) for array in arrays if isinstance(array, Sized) and getattr(array, "shape", None) != ()
        ]
        if not sized:
            raise ModelError(f"Give {name} data or weights with a row for each scenario, or give their count")
        count = sized[0]
    if not isinstance(count, Integral) or count < 1:
        raise ModelError(f"{name} needs a whole number of scenarios, at least 1, not {count!r}")
    return count


def _starting_from(group: Group, solved: list[tuple[Ints, Floats]]) -> Group:
    if not solved:
        return group
    table = group.source.table
    start = table.start.copy()
    for scenarios, values in solved:
        if len(values) == len(start):
            _, new, old = np.intersect1d(group.scenarios, scenarios, assume_unique=True, return_indices=True)
            start[:, new] = values[:, old]
    return replace(group, source=replace(group.source, table=replace(table, start=start)))
