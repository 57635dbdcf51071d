"""Many alike nodes, declared by a template and arrays of data."""

import copy
import gc
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.core.base.block import BlockData
from pyomo.core.base.componentuid import ComponentUID

from ...compile.reading.contents import Contents
from ...compile.reading.model_arrays import ModelArrays
from ...compile.reading.rank_agreement import Outline
from ...compile.reading.template import Group, Template, layout
from ...errors import ModelError
from ...io.labels import Axis, Labelled, has_labels, is_pandas, labels_of
from ...solvers.arrays import Floats, Ints
from ...solvers.comm import Communicator
from .components import in_index_order, indices_of, load, members, paired, reusable, shape_of
from .scenario_data import ScenarioData
from .scenario_tree import TreeVariable, parent_among, parent_numbers
from .totals import SetUse, Totals

_WITH_VALUES = pyo.Var, pyo.Param, pyo.Expression, pyo.Objective


@dataclass(frozen=True, eq=False)
class ScenarioComponent:
    """A component of every scenario, or with `is_link` the links on it, for a `Solution` to look up."""

    scenarios: Scenarios
    name: str
    is_link: bool = False

    def __repr__(self) -> str:
        return f"{self.scenarios.name}{'.links' if self.is_link else ''}[{self.name!r}]"

    def _refuse_arithmetic(self, *others: object) -> NoReturn:
        raise ModelError(
            f"{self!r} stands for a component of every scenario, and cannot be part of an expression. "
            f"Write this in the template, or use the weighted sum {self.scenarios.name}.total({self.name!r})"
        )

    __le__ = __ge__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse_arithmetic
    __mul__ = __rmul__ = __truediv__ = __pow__ = _refuse_arithmetic


class Scenarios:
    """A set of alike nodes that share a template and differ in their data. `add_scenarios` makes one.

    `scenarios["x"]` stands for the component x of every scenario, and `scenarios.links["x"]` for the links
    that tie x to a node or to a parent. Pass either to `Solution.value` or `Solution.dual`. `len` gives the
    number of scenarios.

    Example:
        >>> from graphopt import ModelGraph
        >>> day = pyo.ConcreteModel()
        >>> day.output, day.demand = pyo.Var(), pyo.Param(mutable=True)
        >>> day.cost = pyo.Objective(expr=(day.output - day.demand) ** 2)
        >>> graph = ModelGraph()
        >>> days = graph.add_scenarios("day", day, {"demand": {"mon": 2, "tue": 6}}, weights=0.5)
        >>> mean_output = graph.link(days.total("output") <= 3)
        >>> round(graph.solve().value(days["output"], "tue"), 6)
        5.0
    """

    def __init__(
        self,
        name: str,
        template: Any,
        data: Mapping[str, ArrayLike],
        links: Mapping[str, Any],
        weights: ArrayLike | None,
        count: int | None,
        parents: ArrayLike | None = None,
        root: Any = None,
        copies_template: bool = True,
    ) -> None:
        # The arguments are those of `add_scenarios`. `root` is the graph's private model, for the totals.
        self.name = name
        if not (template.is_constructed() if isinstance(template, BlockData) else callable(template)):
            raise ModelError(f"The template of {name} must be a ConcreteModel or a function that builds one")
        data = _by_name(data)
        if not isinstance(data, Mapping) or not isinstance(links, Mapping):
            raise ModelError(f"The data and the links of {name} must be dictionaries keyed by component name")
        self._template: Any = None
        if isinstance(template, BlockData):
            self._template = template.clone() if copies_template else template
        self._build: Callable[[int], Any] | None = template if self._template is None else None
        self._example = self._template
        #: The template, traced for the data's names and for one use.
        self._traced: Template | None = None
        self._traced_for = SetUse().key
        self.active = True
        self.totals = Totals(name, root)
        further = [array for array in (weights, parents) if array is not None]
        self._data = ScenarioData.sized(name, count, [*data.values(), *further])
        if weights is not None:
            self.set_weights(weights)
        self._targets = {key: reusable(target) for key, target in links.items()}
        self.links = {key: ScenarioComponent(self, key, is_link=True) for key in links}
        #: In a tree: the set that these scenarios descend from, and the number of each one's parent there.
        self.parent: Scenarios | None = parent_among((item.scenarios for item in self._of_sets()), name)
        self.parents: Ints = parent_numbers(parents, self.parent, name, len(self), self._data.labels)
        #: The last solve's values on this rank, as (scenarios, variables by scenario), and its ranks.
        self._solved: tuple[list[tuple[Ints, Floats]], Communicator] = [], Communicator()
        self.set_data(data)
        if self._template is not None or self.parent is not None:
            self._pairs(self.example)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what was compiled, and of the last values keep this rank's alone."""
        return vars(self) | {
            "_traced": None,
            "_example": self._template,
            "_solved": (self._solved[0], Communicator()),
        }

    def __len__(self) -> int:
        return len(self._data.weights)

    __iter__ = None

    def __repr__(self) -> str:
        return f"Scenarios({self.name!r}, {len(self)})"

    def __getitem__(self, name: str) -> ScenarioComponent:
        if self._template is not None or not isinstance(name, str):
            self.component(self._template, name)
        return ScenarioComponent(self, name)

    @property
    def targets(self) -> list[Any]:
        """The nodes' variables that the scenarios are linked to."""
        return members(item for item in self._targets.values() if not isinstance(item, ScenarioComponent))

    @property
    def lineage(self) -> list[Scenarios]:
        """This set, its parent, and so on."""
        return [self] if self.parent is None else [self, *self.parent.lineage]

    @property
    def tree_variables(self) -> list[TreeVariable]:
        """The variables of earlier scenarios that these are linked to."""
        return [item for _, item in self.tree_pairs(self.example)] if self.parent is not None else []

    @property
    def example(self) -> Any:
        """The template, or else the first scenario that the function builds."""
        if self._example is None:
            self._example = self.model(0)
        return self._example

    @property
    def present_data(self) -> ScenarioData:
        """The data and the weights as they are now. Later changes leave this object as it is."""
        return self._data

    def total(self, name: str | ScenarioComponent) -> Any:
        """Return the sum of weight × a component, over all the scenarios.

        With probabilities as the weights, it is an expectation.

        Args:
            name: The name of a variable, an expression, an objective or a mutable parameter of the template.

        Returns:
            A Pyomo variable, for use in links and objectives. An indexed component gives a dictionary of
            them, by index.

        Raises:
            ModelError: If the template has no such component.
        """
        if isinstance(name, ScenarioComponent) and name.scenarios is self and not name.is_link:
            name = name.name
        component = self._summable(self.component(self.example, name))
        scalars = [
            self.totals.of(str(ComponentUID(self._summable(part), context=self.example))).variable
            for part in members(component)
        ]
        return (
            dict(zip(indices_of(component), scalars, strict=True)) if component.is_indexed() else scalars[0]
        )

    @property
    def labels(self) -> Axis:
        """The scenarios' labels in order: those of the rows of their data, or else their numbers."""
        return self._data.labels or range(len(self))

    def activate(self) -> None:
        """Take the set into solves and flattened models again."""
        self.active = True

    def deactivate(self) -> None:
        """Leave the set out of solves and of flattened models."""
        self.active = False

    def copied(self, twin: Callable[[Any], Any], memo: dict[Any, Any]) -> Scenarios:
        """Return a copy for a copied graph, linked to what `twin` gives for the nodes' variables."""
        new = copy.copy(self)
        new._template = None if self._template is None else self._template.clone(memo)
        new._example, new._traced = new._template, None
        new._targets = {key: _twins(target, twin) for key, target in self._targets.items()}
        new.parent, new.totals = twin(self.parent), self.totals.copied(twin)
        new.links = {key: ScenarioComponent(new, key, is_link=True) for key in self.links}
        return new

    def resized(self, count: int) -> Scenarios:
        """Return a set of another size with the same template, the first scenario's data and weights of 1."""
        new = copy.copy(self)
        new._data, new._traced = self._data.resized(count), self._traced
        new.links = {key: ScenarioComponent(new, key, is_link=True) for key in self.links}
        new.remember([], Communicator())
        return new

    def numbers(self, chosen: Any) -> Ints:
        """Return the numbers of some scenarios.

        Args:
            chosen: A NumPy index, or None for all. One of the `labels`, or a list of them, will do too,
                unless the labels are numbers themselves.

        Raises:
            ModelError: If there is no such scenario.
        """
        chosen = list(chosen) if isinstance(chosen, tuple | range) else chosen
        index = slice(None) if chosen is None else chosen
        try:
            if not isinstance(index, slice) and np.asarray(index).dtype.kind in "OU":
                places = {label: number for number, label in enumerate(self._data.labels or ())}
                index = [places[label] for label in index] if np.ndim(index) else places[index]
            numbers = np.asarray(np.arange(len(self))[index])
        except LookupError, TypeError, ValueError:
            numbers = None
        if numbers is None or numbers.ndim > 1:
            raise ModelError(
                f"{self.name} has the scenarios 0 to {len(self) - 1}, and {chosen!r} is not among them"
            )
        return numbers

    def outline(self, groups: list[Group]) -> Outline:
        """Describe the set's structure and data, for the ranks to compare."""
        structure: list[Any] = [
            self.name,
            len(self),
            list(self._data.arrays),
            self._data.columns,
            [item.name for item in self.targets],
            [(item.owner.name, str(item.name)) for item in self.tree_variables],
            zlib.crc32(self.parents.tobytes()),
        ]
        if self._template is not None:
            components = (self._template.find_component(key).parent_component() for key in self._data.arrays)
            structure += [layout(self._template), [list(item.index_set()) for item in components]]
        read = groups[0].source.arrays if groups and self._template is not None else None
        return Outline(self.name, repr(structure), self._data.checksums(), read)

    def set_data(self, data: Mapping[str, ArrayLike] | None = None, **named: ArrayLike) -> None:
        """Replace some of the data. The other data stays, and the next solve uses the new.

        Args:
            data: By component name, a row for each scenario, as for `ModelGraph.add_scenarios`.
            named: The same as keywords, as in `set_data(demand=[1, 2, 6])`.

        Raises:
            ModelError: If an array does not fit the template or the number of scenarios.
        """
        changes = {**({} if data is None else _by_name(data)), **named}
        new = self._data.updated(changes)
        # New starting values take the place of the last solution. A function's components are not known yet.
        given = [self._checked(self._template, key, new) for key in changes if self._template is not None]
        if self._template is None or any(
            not item.fixed for component in given if component.ctype is pyo.Var for item in members(component)
        ):
            self.remember([], Communicator())
        if new.arrays.keys() != self._data.arrays.keys() or new.columns != self._data.columns:
            self._traced = None
        self._data = new

    def set_weights(self, weights: ArrayLike) -> None:
        """Replace the factor on each scenario's objective.

        Args:
            weights: A number for each scenario, or one for all.

        Raises:
            ModelError: If a weight is negative or not finite, or their number is wrong.
        """
        self._data = self._data.weighted(weights)

    def remember(self, values: list[tuple[Ints, Floats]], comm: Communicator) -> None:
        """Keep solved values as the next initial values, as Pyomo variables keep theirs."""
        self._solved = values, comm

    def component(self, model: Any, name: Any) -> Any:
        """Find a component of a scenario's model by its name, or raise `ModelError`."""
        if not isinstance(name, str):
            raise ModelError(f"The components of {self.name} go by their names, and {name!r} is not a string")
        if (component := model.component(name)) is None and (component := model.find_component(name)) is None:
            known = ", ".join(item.name for item in model.component_objects((*_WITH_VALUES, pyo.Constraint)))
            raise ModelError(f"The scenarios {self.name} have no component {name!r}. They have: {known}")
        return component

    def has_data(self, name: str) -> bool:
        """Return whether a component of the template gets its values from the data."""
        return self._template is not None and name in self._data.arrays

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Return the shape of a component in one scenario, or () if there is no template to tell."""
        return () if self._template is None else shape_of(self.component(self._template, name))

    def linked_pairs(self, model: Any) -> list[tuple[Any, Any]]:
        """Pair each variable of a scenario's model that is linked to a node with the node's variable."""
        return [pair for pair in self._pairs(model) if not isinstance(pair[1], TreeVariable)]

    def tree_pairs(self, model: Any) -> list[tuple[Any, TreeVariable]]:
        """Pair each variable of a scenario's model that is linked to an earlier set with the one there."""
        pairs = [] if self.parent is None else self._pairs(model)
        return [pair for pair in pairs if isinstance(pair[1], TreeVariable)]

    def summed(self, model: Any, name: str) -> Any:
        """Return the scalar in a scenario's model that a total adds up."""
        return self._summable(self.component(model, name))

    def _summable(self, item: Any) -> Any:
        if getattr(item, "ctype", None) not in _WITH_VALUES:
            raise ModelError(
                f"A total of {self.name} needs a variable, an expression, an objective or a mutable "
                f"parameter, and {getattr(item, 'name', item)} is none of those"
            )
        return item

    def _of_sets(self) -> list[ScenarioComponent]:
        """Return the targets of the links that are components of earlier sets."""
        return [item for item in self._targets.values() if isinstance(item, ScenarioComponent)]

    def _pairs(self, model: Any) -> list[tuple[Any, Any]]:
        """Pair each linked variable of a scenario's model with a node's variable or a `TreeVariable`."""
        pairs = []
        for key, target in self._targets.items():
            earlier = target.scenarios if isinstance(target, ScenarioComponent) else None
            other = target if earlier is None else earlier.component(earlier.example, target.name)
            found = paired(self.component(model, key), other, f"The link on {key} of {self.name}")
            if not all(getattr(side, "ctype", None) is pyo.Var for pair in found for side in pair):
                raise ModelError(
                    f"Each link of {self.name} must pair a variable of the template with a node's variable, "
                    "or with one of earlier scenarios"
                )
            pairs += found if earlier is None else earlier._with_origins(found)
        if len({id(copy) for copy, _ in pairs}) < len(pairs):
            raise ModelError(f"A variable of {self.name} is in two of its links")
        return pairs

    def _with_origins(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """In pairs that end in a variable of the `example`, replace that by what a descendant is linked to.

        That is a `TreeVariable`, unless the variable is itself a linked copy, which leads on to its original.
        """
        origins = {id(variable): origin for variable, origin in self._pairs(self.example)}
        return [
            (later, origins.get(id(own), TreeVariable(self, ComponentUID(own, context=self.example))))
            for later, own in pairs
        ]

    def groups(
        self, comm: Communicator, first_rank: int, solved: list[tuple[Ints, Floats]], use: SetUse
    ) -> list[Group]:
        """Return this rank's scenarios as arrays, with a group for each structure.

        Args:
            comm: The ranks that share the scenarios.
            first_rank: The rank that gets the first of them.
            solved: Values to start from, as `solved_values` gives them.
            use: What the solve needs of this set.
        """
        if self._template is None:
            built = self._built(comm.deal(len(self), first_rank), use)
            return [_starting_from(group, solved) for group in built]
        if not (share := comm.share(len(self), first_rank)):
            return []
        if self._traced is None or self._traced_for != use.key or not self._traced.edit_detector.unchanged():
            self._traced, self._traced_for = self._trace(self._template, share.start, use), use.key
        values = self._data.values(slice(share.start, share.stop))
        group = self._traced.group(self, np.arange(share.start, share.stop), values)
        return [_starting_from(group, solved)]

    def _built(self, numbers: Ints, use: SetUse) -> list[Group]:
        """Call the user's function for each of some scenarios, and group those of one structure."""
        # Only the first model of each structure is kept alive.
        alike: dict[Hashable, tuple[Group, list[int], list[ModelArrays]]] = {}
        for index in numbers.tolist():
            template = self._trace(self.model(index), index, use)
            group = template.group(self, np.array([index]), self._data.values(slice(index, index + 1)))
            first, scenarios, all_arrays = alike.setdefault(template.structure_key(), (group, [], []))
            structure = replace(
                first.source.arrays.structure, literals=group.source.arrays.structure.literals
            )
            scenarios.append(index)
            all_arrays.append(replace(group.source.arrays, structure=structure))
            del template, group
            # A Pyomo model is full of cycles, and collection is paused while a graph compiles.
            gc.collect(0)
        return [
            first.beside(np.array(scenarios), all_arrays) for first, scenarios, all_arrays in alike.values()
        ]

    def solved_values(self, comm: Communicator) -> list[tuple[Ints, Floats]]:
        """Return what `remember` was given, from all ranks if the next solve spreads the set otherwise."""
        values, earlier = self._solved
        if comm.is_mpi:
            moved = comm.any(earlier.size > 1 and (earlier.rank, earlier.size) != (comm.rank, comm.size))
            return [item for part in comm.gather(values) for item in part] if moved else values
        return [item for part in earlier.gather(values) for item in part] if earlier.is_mpi else values

    def models(self) -> Iterator[tuple[Any, float]]:
        """Yield each scenario as a Pyomo model of its own, with its weight."""
        solved = {
            index: matrix[:, lane]
            for indices, matrix in self.solved_values(Communicator())
            for lane, index in enumerate(indices)
        }
        for index in range(len(self)):
            self.load_data(model := self.model(index).clone(), index, self._data)
            if index in solved and len(variables := Contents(model).variables) == len(solved[index]):
                load(variables, solved[index])
            yield model, float(self._data.weights[index])

    def load_data(self, model: Any, index: int, data: ScenarioData) -> None:
        """Give a model the data of one scenario."""
        values = data.values(slice(index, index + 1))[:-1, 0].tolist()
        for item, value in zip(self.given(model, data), values, strict=True):
            item.value = value

    @property
    def has_template(self) -> bool:
        """Whether the scenarios share a template. If not, a function builds each."""
        return self._template is not None

    def model(self, index: int) -> Any:
        """Return one scenario's model without its data. It may be the template itself, so do not edit it."""
        model = self._template if self._build is None else self._build(index)
        if not isinstance(model, BlockData) or not model.is_constructed():
            raise ModelError(f"The function that builds {self.name} returned {model!r}, not a ConcreteModel")
        return model

    def _trace(self, model: Any, number: int, use: SetUse) -> Template:
        given, links = self.given(model, self._data), self.linked_pairs(model)
        sums = [(self.summed(model, total.name), total.row) for total in use.totals]
        return Template(self.name, model, number, given, links, sums, use.keeps_objectives)

    def given(self, model: Any, data: ScenarioData) -> list[Any]:
        """Return the scalars of a scenario's model that some data is for, in the order of its `values`."""
        return [part for key in data.arrays for part in data.receivers(self._checked(model, key, data), key)]

    def _checked(self, model: Any, key: str, data: ScenarioData) -> Any:
        """Return the component that some data is for, and check that the data fits it."""
        component = self.component(model, key)
        known = self._data.arrays.get(key) if model is self._template else None
        is_labelled = key in data.columns or key in data.keyed
        if known is None or known.shape != data.arrays[key].shape or is_labelled:
            data.check_fit(component, key)
        return component


def in_order_of(item: Any, data: Any, what: str, model: Any = None) -> Any:
    """Return labelled data for a component as an array in its order, and any other data as it is.

    For a `ScenarioComponent`, an axis of scenarios comes first, and `model` is one of them.
    """
    if not has_labels(data):
        return data
    if not isinstance(item, ScenarioComponent):
        return in_index_order(Labelled.of(data, what), item, what).values
    scenarios = item.scenarios
    component = scenarios.component(scenarios.model(0) if model is None else model, item.name)
    given = in_index_order(Labelled.of(data, what), component, what)
    return given.ordered(what, scenarios.labels, *[None] * len(shape_of(component))).values


def _by_name(data: Any) -> Any:
    """Return a DataFrame as a dictionary of its columns, and any other data as it is."""
    return dict(data.items()) if is_pandas(data) else data


def _twins(target: Any, twin: Callable[[Any], Any]) -> Any:
    """Return the copy of a link's variables, with their keys or their shape."""
    if isinstance(target, ScenarioComponent):
        return replace(target, scenarios=twin(target.scenarios))
    if hasattr(target, "ctype"):
        return twin(target)
    if isinstance(labels_of(target), list):
        return {key: _twins(part, twin) for key, part in target.items()}
    return np.array(list(map(twin, members(target))), object).reshape(shape_of(target))


def _starting_from(group: Group, solved: list[tuple[Ints, Floats]]) -> Group:
    """Return the group with the last solve's values as its initial ones, wherever that solve has any."""
    if not solved:
        return group
    arrays = group.source.arrays
    initial_values = arrays.initial_values.copy()
    for scenarios, values in solved:
        if len(values) != len(initial_values):
            continue
        # The lanes of the scenarios that both have, in the group and in the solved values.
        new: Ints | slice = slice(None)
        old: Ints | slice = slice(None)
        if not np.array_equal(scenarios, group.scenarios):
            _, new, old = np.intersect1d(group.scenarios, scenarios, assume_unique=True, return_indices=True)
        initial_values[:, new] = np.where(np.isnan(values[:, old]), initial_values[:, new], values[:, old])
    return group.with_arrays(replace(arrays, initial_values=initial_values))
