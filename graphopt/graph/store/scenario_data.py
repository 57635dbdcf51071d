"""The arrays that make scenarios differ, and the checks on them."""

from collections.abc import Sized
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.core.base.param import ParamData

from ...errors import ModelError
from ...solvers.arrays import Floats
from .components import members, shape_of


@dataclass(frozen=True, eq=False)
class ScenarioData:
    """Each array has a row for each scenario. It never changes, so copies of a set can share it."""

    #: The set's name.
    name: str
    weights: Floats
    arrays: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def sized(cls, name: str, count: int | None, arrays: list[Any]) -> ScenarioData:
        """With no arrays yet, for the count that is given, or else for that of the first array."""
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
        return cls(name, np.broadcast_to(1.0, count))

    def resized(self, count: int) -> ScenarioData:
        arrays = {
            key: np.broadcast_to(rows[:1], (count, *rows.shape[1:])) for key, rows in self.arrays.items()
        }
        return ScenarioData(self.name, np.broadcast_to(1.0, count), arrays)

    def weighted(self, weights: ArrayLike) -> ScenarioData:
        if (rows := self.rows("weights", weights)).ndim != 1 or not (np.isfinite(rows) & (rows >= 0)).all():
            raise ModelError(
                f"The weights of {self.name} must be one finite number, zero or more, for each scenario"
            )
        return replace(self, weights=rows)

    def rows(self, key: str, values: ArrayLike) -> Floats:
        try:
            rows = np.array(values, float)
        except (TypeError, ValueError) as error:
            raise ModelError(f"The data {key!r} of {self.name} is not an array of numbers: {error}") from None
        if rows.shape[:1] != (count := len(self.weights),):
            raise ModelError(
                f"The data {key!r} of {self.name} has the shape {rows.shape}, and needs {count} rows"
            )
        if (missing := np.isnan(rows)).any():
            raise ModelError(
                f"The data {key!r} of {self.name} is NaN for scenario {np.argwhere(missing)[0, 0]}"
            )
        return rows

    def check_fit(self, component: Any, key: str, rows: Floats) -> None:
        ctype = getattr(component, "ctype", None)
        mutable = ctype is pyo.Param and all(
            isinstance(item, ParamData) and not item.is_constant() for item in members(component)
        )
        if not (ctype is pyo.Var or mutable):
            raise ModelError(
                f"The data {key!r} of {self.name} needs a Var, or a Param declared with mutable=True"
            )
        size, shape = len(members(component)), shape_of(component)
        if rows.shape[1:] not in (shape, (size,)) and rows[0].size * size != 1:
            raise ModelError(
                f"The data {key!r} of {self.name} has rows of shape {rows.shape[1:]}, and needs {shape}"
            )

    def values(self, chosen: slice) -> Floats:
        """By scenario: a row for each scalar that the arrays set, and one for the weights."""
        count = chosen.stop - chosen.start
        return np.concatenate(
            [rows[chosen].reshape(count, -1).T for rows in (*self.arrays.values(), self.weights)]
        )

    def checksums(self) -> Floats:
        arrays = [
            np.nan_to_num(rows, posinf=1.0, neginf=-1.0).ravel()
            for rows in (self.weights, *self.arrays.values())
        ]
        return np.array([(array @ np.cos(np.arange(len(array))), np.abs(array).sum()) for array in arrays])
