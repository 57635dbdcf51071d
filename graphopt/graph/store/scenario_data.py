"""The arrays that make scenarios differ, and the checks on them."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.core.base.param import ParamData

from ...errors import ModelError
from ...io.labels import Axis, Labelled, common_labels, labels_of
from ...solvers.arrays import Floats, Ints
from .components import in_index_order, indices_of, members, shape_of


@dataclass(frozen=True, eq=False)
class ScenarioData:
    """The weights and the data of a set of scenarios. Each array has a row for each scenario.

    It never changes, so copies of a set and earlier solutions can share it.
    """

    #: The set's name.
    name: str
    weights: Floats
    arrays: dict[str, Floats] = field(default_factory=dict)
    #: The labels of the rows, from the first data that had any. Later data is put in their order.
    labels: Axis = None
    #: For each array that came with labels on its other axes, those. A function's scenarios may each have
    #: their own order of indices, so the array stays as it came.
    columns: dict[str, tuple[Axis, ...]] = field(default_factory=dict)
    #: The arrays that came with labels on their rows.
    keyed: frozenset[str] = frozenset()

    @classmethod
    def sized(cls, name: str, count: int | None, arrays: list[Any]) -> ScenarioData:
        """Return data with no arrays yet, for the given count, or else for that of the first array."""
        if count is None:
            sized = [
                len(array)
                for array in arrays
                if isinstance(array, Sized) and getattr(array, "shape", None) != ()
            ]
            if not sized:
                raise ModelError(
                    f"Give {name} data or weights with a row for each scenario, or give their count"
                )
            count = sized[0]
        if not isinstance(count, Integral) or count < 1:
            raise ModelError(f"{name} needs a whole number of scenarios, at least 1, not {count!r}")
        labels = common_labels(axis for axis in map(labels_of, arrays) if axis and len(axis) == count)
        return cls(name, np.broadcast_to(1.0, count), labels=labels)

    def resized(self, count: int) -> ScenarioData:
        """Return data for another number of scenarios, all with the first one's numbers and weight 1."""
        arrays = {
            key: np.broadcast_to(rows[:1], (count, *rows.shape[1:])) for key, rows in self.arrays.items()
        }
        return ScenarioData(self.name, np.broadcast_to(1.0, count), arrays, columns=self.columns)

    def weighted(self, weights: ArrayLike) -> ScenarioData:
        """Return the data with other weights. One number stands for the same weight on all."""
        if isinstance(weights, Real):
            weights = np.full(len(self.weights), weights)
        new = self._labelled_by(weights)
        rows = new._rows("weights", weights).values
        if rows.ndim != 1 or not (np.isfinite(rows) & (rows >= 0)).all():
            raise ModelError(
                f"The weights of {self.name} must be one finite number, zero or more, for each scenario"
            )
        return replace(new, weights=rows)

    def updated(self, data: Mapping[str, ArrayLike]) -> ScenarioData:
        """Return the data with these arrays in place of any that have their names."""
        new = self._labelled_by(*data.values())
        arrays, columns = dict(self.arrays), dict(self.columns)
        for key, values in data.items():
            rows = new._rows(key, values)
            arrays[key], columns[key] = rows.values, rows.axes[1:]
            if all(axis is None for axis in columns[key]):
                del columns[key]
        keyed = self.keyed.difference(data) | {key for key in data if isinstance(labels_of(data[key]), list)}
        return replace(new, arrays=arrays, columns=columns, keyed=keyed)

    def _labelled_by(self, *arrays: Any) -> ScenarioData:
        """Scenarios that have only had numbers so far take the first labels that they are given."""
        count = len(self.weights)
        given = [axis for axis in map(labels_of, arrays) if axis is not None and len(axis) == count]
        return replace(self, labels=common_labels([self.labels or range(count), *given])) if given else self

    def _rows(self, key: str, values: ArrayLike) -> Labelled:
        """Return the user's values as checked floats, with their rows in the order of the scenarios."""
        what = f"The data {key!r} of {self.name}"
        given = Labelled.of(values, what)
        given = given.ordered(what, self.labels, *[None] * (len(given.axes) - 1))
        try:
            rows = np.array(given.values, float)
        except (TypeError, ValueError) as error:
            raise ModelError(f"{what} is not an array of numbers: {error}") from None
        if rows.shape[:1] != (count := len(self.weights),):
            raise ModelError(
                f"The data {key!r} of {self.name} has the shape {rows.shape}, and needs {count} rows"
            )
        if (missing := np.isnan(rows)).any():
            raise ModelError(
                f"The data {key!r} of {self.name} is NaN for scenario {np.argwhere(missing)[0, 0]}"
            )
        return Labelled(rows, given.axes)

    def receivers(self, component: Any, key: str) -> list[Any]:
        """Return the members of a component, in the order of the numbers in a row of its data."""
        parts, shape = members(component), self.arrays[key].shape[1:]
        if key not in self.columns:
            return parts
        row = Labelled(np.arange(len(parts)).reshape(shape), self.columns[key])
        places = in_index_order(row, component, f"A row of the data {key!r} of {self.name}").values
        return [parts[number] for number in np.argsort(places.ravel())]

    def check_fit(self, component: Any, key: str) -> None:
        """Raise `ModelError` unless the array under this key can set the members of a component."""
        rows = self.arrays[key]
        ctype = getattr(component, "ctype", None)
        mutable = ctype is pyo.Param and all(
            isinstance(item, ParamData) and not item.is_constant() for item in members(component)
        )
        if not (ctype is pyo.Var or mutable):
            raise ModelError(
                f"The data {key!r} of {self.name} needs a Var, or a Param declared with mutable=True"
            )
        size, shape = len(members(component)), shape_of(component)
        if size > 1 and self._is_transposed(component, key):
            raise ModelError(
                f"The rows of the data {key!r} of {self.name} are labelled by its indices. "
                "Give a row for each scenario, and the indices as the columns of a DataFrame"
            )
        if rows.shape[1:] not in (shape, (size,)) and rows[0].size * size != 1:
            raise ModelError(
                f"The data {key!r} of {self.name} has rows of shape {rows.shape[1:]}, and needs {shape}"
            )
        self.receivers(component, key)

    def _is_transposed(self, component: Any, key: str) -> bool:
        """Return whether the component's indices label the rows, and not the columns."""
        if not isinstance(self.labels, list) or any(
            isinstance(axis, list) for axis in self.columns.get(key, ())
        ):
            return False
        return key in self.keyed and set(self.labels) == set(indices_of(component))

    def values(self, chosen: slice | Ints) -> Floats:
        """Return a column for each chosen scenario, with a row for each scalar and a last one for weights."""
        count = len(self.weights[chosen])
        return np.concatenate(
            [rows[chosen].reshape(count, -1).T for rows in (*self.arrays.values(), self.weights)]
        )

    def checksums(self) -> Floats:
        """Return, for each array, a sum that depends on its order, and the scale of that sum."""
        arrays = [
            np.nan_to_num(rows, posinf=1.0, neginf=-1.0).ravel()
            for rows in (self.weights, *self.arrays.values())
        ]
        return np.array([(array @ np.cos(np.arange(len(array))), np.abs(array).sum()) for array in arrays])
