"""Many alike nodes, declared by a template and arrays of data."""

import copy
import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.core.base.block import BlockData
from pyomo.core.base.param import ParamData

from ..compile.agreement import Outline
from ..compile.contents import Contents
from ..compile.table import Table
from ..compile.template import Group, Template, layout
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
        self._build: Callable[[int], Any] | None = template if self._template is None else None
        #: The template, traced for the data's names.
        self._traced: Template | None = None
        self.active = True
        self._count = _count(name, count, [*data.values(), *([] if weights is None else [weights])])
        self._weights: Floats = np.broadcast_to(1.0, self._count)
        if weights is not None:
            self.set_weights(weights)
        self._targets = {key: reusable(target) for key, target in links.items()}
        self.links = {key: ScenarioComponent(self, key, is_link=True) for key in links}
        self._data: dict[str, Floats] = {}
        #: The last solve's values on this rank, as (scenarios, variables by scenario), and its ranks.
        self._solved: tuple[list[tuple[Ints, Floats]], Communicator] = [], Communicator()
        self.set_data(data)
        if self._template is not None:
            self.linked_pairs(self._template)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has this rank's last values alone."""
        return vars(self) | {"_traced": None, "_solved": (self._solved[0], Communicator())}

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

    def activate(self) -> None:
        self.active = True

    def deactivate(self) -> None:
        """Leave the set out of solves and of flattened models."""
        self.active = False

    def copied(self, twin: Callable[[Any], Any], memo: dict[Any, Any]) -> "Scenarios":
        """Linked to the twins of the nodes' variables. Arrays of data never change, so they are shared."""
        new = copy.copy(self)
        new._template = None if self._template is None else self._template.clone(memo)
        new._traced, new._data = None, dict(self._data)
        new._targets = {
            key: twin(target)
            if hasattr(target, "ctype")
            else np.array(list(map(twin, members(target))), object).reshape(shape_of(target))
            for key, target in self._targets.items()
        }
        new.links = {key: ScenarioComponent(new, key, is_link=True) for key in self.links}
        return new

    def resized(self, count: int) -> "Scenarios":
        """Another set that shares the template. Its weights are 1, and its data is the first row's."""
        new = copy.copy(self)
        new._count, new._weights, new._traced = count, np.broadcast_to(1.0, count), self._traced
        new._data = {
            key: np.broadcast_to(rows[:1], (count, *rows.shape[1:])) for key, rows in self._data.items()
        }
        new.links = {key: ScenarioComponent(new, key, is_link=True) for key in self.links}
        new.remember([], Communicator())
        return new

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

    def outline(self, groups: list[Group]) -> Outline:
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
        read = groups[0].source.table if groups and self._template is not None else None
        return Outline(self.name, repr(structure), sums, read)

    def set_data(self, data: Mapping[str, ArrayLike] | None = None, **named: ArrayLike) -> None:
        """Replace data by component name, with a row for each scenario. Other data stays."""
        new = {key: self._rows(key, values) for key, values in {**(data or {}), **named}.items()}
        # New starting values take the place of the last solution. A function's components are not known yet.
        given = [self._checked(self._template, *item) for item in new.items() if self._template is not None]
        if self._template is None or any(
            not item.fixed for component in given if component.ctype is pyo.Var for item in members(component)
        ):
            self.remember([], Communicator())
        if not new.keys() <= self._data.keys():
            self._traced = None
        self._data |= new

    def set_weights(self, weights: ArrayLike) -> None:
        """Replace the factor on each scenario's objective."""
        if (rows := self._rows("weights", weights)).ndim != 1 or not (np.isfinite(rows) & (rows >= 0)).all():
            raise ModelError(
                f"The weights of {self.name} must be one finite number, zero or more, for each scenario"
            )
        self._weights = rows

    def remember(self, values: list[tuple[Ints, Floats]], comm: Communicator) -> None:
        """Keep solved values as the next start, as Pyomo variables keep theirs."""
        self._solved = values, comm

    def component(self, model: Any, name: str) -> Any:
        if not isinstance(name, str):
            raise ModelError(f"The components of {self.name} go by their names, and {name!r} is not a string")
        if (component := model.component(name)) is None and (component := model.find_component(name)) is None:
            known = ", ".join(
                item.name for item in model.component_objects((pyo.Var, pyo.Param, pyo.Constraint))
            )
            raise ModelError(f"The scenarios {self.name} have no component {name!r}. They have: {known}")
        return component

    def has_data(self, name: str) -> bool:
        """Whether a component of the template gets its values from the data."""
        return self._template is not None and name in self._data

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
        if self._template is None:
            return [
                _starting_from(group, solved) for group in self._built(comm.deal(self._count, first_rank))
            ]
        if not (share := comm.share(self._count, first_rank)):
            return []
        if self._traced is None or not self._traced.watch.holds():
            self._traced = self._trace(self._template, share.start)
        chosen = slice(share.start, share.stop)
        return [
            _starting_from(
                self._traced.group(self, np.arange(share.start, share.stop), self._values(chosen)), solved
            )
        ]

    def _built(self, numbers: Ints) -> list[Group]:
        # Only the first model of each structure is kept alive.
        alike: dict[Hashable, tuple[Group, list[int], list[Table]]] = {}
        for index in numbers.tolist():
            template = self._trace(self.model(index), index)
            group = template.group(self, np.array([index]), self._values(slice(index, index + 1)))
            first, scenarios, tables = alike.setdefault(template.structure(), (group, [], []))
            form = replace(first.source.table.form, literals=group.source.table.form.literals)
            scenarios.append(index)
            tables.append(replace(group.source.table, form=form))
            del template, group
            # A Pyomo model is full of cycles, and collection is paused while a graph compiles.
            gc.collect(0)
        return [first.beside(np.array(scenarios), tables) for first, scenarios, tables in alike.values()]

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
            model = self.model(index).clone()
            values = self._values(slice(index, index + 1))[:-1, 0].tolist()
            for item, value in zip(self._given(model), values, strict=True):
                item.value = value
            if index in solved and len(variables := Contents(model).variables) == len(solved[index]):
                load(variables, solved[index])
            yield model, float(self._weights[index])

    def model(self, index: int) -> Any:
        """Without its data. It may be the template itself."""
        model = self._template if self._build is None else self._build(index)
        if not isinstance(model, BlockData) or not model.is_constructed():
            raise ModelError(f"The function that builds {self.name} returned {model!r}, not a ConcreteModel")
        return model

    def _trace(self, model: Any, number: int) -> Template:
        return Template(self.name, model, number, self._given(model), self.linked_pairs(model))

    def _rows(self, key: str, values: ArrayLike) -> Floats:
        try:
            rows = np.array(values, float)
        except (TypeError, ValueError) as error:
            raise ModelError(f"The data {key!r} of {self.name} is not an array of numbers: {error}") from None
        if rows.shape[:1] != (self._count,):
            raise ModelError(
                f"The data {key!r} of {self.name} has the shape {rows.shape}, and needs {self._count} rows"
            )
        if (missing := np.isnan(rows)).any():
            raise ModelError(
                f"The data {key!r} of {self.name} is NaN for scenario {np.argwhere(missing)[0, 0]}"
            )
        return rows

    def _values(self, chosen: slice) -> Floats:
        """By scenario: a row for each scalar that the data sets, and one for the weights."""
        count = chosen.stop - chosen.start
        return np.concatenate(
            [rows[chosen].reshape(count, -1).T for rows in (*self._data.values(), self._weights)]
        )

    def _given(self, model: Any) -> list[Any]:
        return members([self._checked(model, key, rows) for key, rows in self._data.items()])

    def _checked(self, model: Any, key: str, rows: Floats) -> Any:
        """The component that some data is for."""
        component = self.component(model, key)
        if model is self._template and key in self._data and self._data[key].shape == rows.shape:
            return component
        ctype = getattr(component, "ctype", None)
        if not (
            ctype is pyo.Var
            or (
                ctype is pyo.Param
                and all(isinstance(item, ParamData) and not item.is_constant() for item in members(component))
            )
        ):
            raise ModelError(
                f"The data {key!r} of {self.name} needs a Var, or a Param declared with mutable=True"
            )
        size, shape = len(members(component)), shape_of(component)
        if rows.shape[1:] not in (shape, (size,)) and rows[0].size * size != 1:
            raise ModelError(
                f"The data {key!r} of {self.name} has rows of shape {rows.shape[1:]}, and needs {shape}"
            )
        return component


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
            new: Ints | slice = slice(None)
            old = new
            if not np.array_equal(scenarios, group.scenarios):
                _, new, old = np.intersect1d(
                    group.scenarios, scenarios, assume_unique=True, return_indices=True
                )
            start[:, new] = np.where(np.isnan(values[:, old]), start[:, new], values[:, old])
    return group.with_table(replace(table, start=start))
