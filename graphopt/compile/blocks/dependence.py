"""How the numbers of one model depend on some parameters and fixed variables, its inputs.

The bounds are numbered as `lower`, `upper`, `row_lower` and `row_upper` are stacked.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints
from ..expressions.shapes import split_into_terms
from ..expressions.trace import trace
from ..reading.model_arrays import ModelStructure
from ..reading.read import Source, are_literal, number


@dataclass(frozen=True, eq=False)
class Dependence:
    """At one solve's numbers. Inputs and what they move come as matrices with a column for each lane."""

    n_inputs: int
    #: The rows of data that are inputs, and which.
    data_rows: Ints
    data_inputs: Ints
    #: The derivatives of bounds by inputs.
    bounds: Ints
    inputs: Ints
    slopes: Floats

    def _acting(self, at_lower: Bools, rows_at_lower: Bools) -> tuple[Ints, Floats]:
        """Each derivative's variable or, after those, row; and its values where its side acts."""
        n, m = len(at_lower), len(rows_at_lower)
        acts = np.concatenate([at_lower, ~at_lower, rows_at_lower, ~rows_at_lower])[self.bounds]
        owners = np.concatenate([np.arange(n), np.arange(n), n + np.arange(m), n + np.arange(m)])
        return owners[self.bounds], self.slopes * acts

    def pushed(self, changes: Floats, at_lower: Bools, rows_at_lower: Bools) -> tuple[Floats, Floats, Floats]:
        """The changes of the chosen data, and of the acting bound of each variable and each row."""
        owners, slopes = self._acting(at_lower, rows_at_lower)
        moved = np.zeros((len(at_lower) + len(rows_at_lower), changes.shape[1]))
        np.add.at(moved, owners, slopes * changes[self.inputs])
        return changes[self.data_inputs], moved[: len(at_lower)], moved[len(at_lower) :]

    def pulled(
        self, data: Floats, bounds: Floats, row_bounds: Floats, at_lower: Bools, rows_at_lower: Bools
    ) -> Floats:
        """The transpose of `pushed`."""
        owners, slopes = self._acting(at_lower, rows_at_lower)
        gradient = np.zeros((self.n_inputs, bounds.shape[1]))
        np.add.at(gradient, self.data_inputs, data)
        np.add.at(gradient, self.inputs, slopes * np.concatenate([bounds, row_bounds])[owners])
        return gradient


class Wiring:
    """Where the inputs are, in the data and in the bounds as those are written now."""

    def __init__(self, source: Source, inputs: Sequence[Any]) -> None:
        places, self._n_inputs = {id(item): place for place, item in enumerate(inputs)}, len(inputs)

        def among_inputs(items: Sequence[Any]) -> tuple[Ints, Ints]:
            found = np.array([places.get(id(item), -1) for item in items], int)
            return np.flatnonzero(found >= 0), found[found >= 0]

        self._in_data, self._fixed = among_inputs(source.inputs.in_data), among_inputs(source.variables)
        bounds = [
            None if item.fixed else getattr(item, side)
            for side in ("lower", "upper")
            for item in source.variables
        ]
        bounds += [pair[side] for side in range(2) for pair in source.inputs.row_bounds]
        self._open = np.flatnonzero(~are_literal(bounds))
        code, leaves = trace(bounds[place] for place in self._open.tolist())
        wanted, self._of_columns = among_inputs(leaves)
        order = np.argsort(~np.isin(np.arange(len(leaves)), wanted), kind="stable")
        terms = [
            item.renumber(np.argsort(order), np.arange(len(self._open)))
            for item in split_into_terms(code)
            if len(wanted)
        ]
        self._model = ModelStructure(
            terms, len(wanted), len(leaves) - len(wanted), len(self._open), np.empty(0)
        ).model
        given = {id(item): row for row, item in enumerate(source.inputs.given)}
        self._leaves = [leaves[place] for place in order.tolist()]
        self._given = np.array([given.get(id(leaf), -1) for leaf in self._leaves], int)

    def at(self, source: Source, constants: Mapping[int, Any]) -> Dependence:
        """`constants` has the values that parameters had in the solve, by `id`."""
        arrays, (fixed, of_fixed) = source.arrays, self._fixed
        if freed := fixed[(arrays.lower[fixed] < arrays.upper[fixed]).any(axis=1)].tolist():
            raise ModelError(
                f"The {source.describe(source.variables[freed[0]], 0)} was not fixed, so it is no input"
            )
        numbers = np.empty((len(self._leaves), arrays.lanes))
        if (self._given >= 0).any():
            numbers[self._given >= 0] = source.inputs.values[self._given[self._given >= 0]]
        for row in np.flatnonzero(self._given < 0).tolist():
            numbers[row] = constants.get(id(self._leaves[row]), number(self._leaves[row]))
        rows, columns = self._model.jacobian_sparsity
        bounds = np.concatenate([arrays.lower, arrays.upper, arrays.row_lower, arrays.row_upper])[
            self._open[rows]
        ]
        edited = rows[~np.isclose(self._model.values(numbers)[rows], bounds, 1e-9, 1e-12).all(axis=1)]
        if len(edited):
            item = [*source.variables, *source.variables, *source.rows, *source.rows][self._open[edited[0]]]
            raise ModelError(f"A bound of {source.describe(item, 0)} has been edited since the solve")
        slopes = np.nan_to_num(self._model.jacobian(numbers), posinf=0.0, neginf=0.0)
        return Dependence(
            self._n_inputs,
            *self._in_data,
            np.concatenate([fixed, len(source.variables) + fixed, self._open[rows]]),
            np.concatenate([of_fixed, of_fixed, self._of_columns[columns]]),
            np.concatenate([np.ones((2 * len(fixed), arrays.lanes)), slopes]),
        )
