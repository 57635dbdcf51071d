"""How the numbers of one table depend on some parameters and fixed variables, its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import ModelError
from ..solvers.arrays import Bools, Floats, Ints
from .read import Source, are_literal, number
from .shapes import split_into_terms
from .table import Form
from .trace import trace


class Dependence:
    """Inputs and what they move come as matrices with a column for each lane."""

    def __init__(self, source: Source, inputs: Sequence[Any], constants: Mapping[int, Any]) -> None:
        """`constants` has the values that parameters had in the solve, by `id`."""
        self._source, self.n_inputs = source, len(inputs)
        self._places = places = {id(item): place for place, item in enumerate(inputs)}
        read = np.array([places.get(id(item), -1) for item in source.inputs.in_data], int)
        #: The rows of data that are inputs.
        self.data_rows: Ints = np.flatnonzero(read >= 0)
        self._data_inputs = read[self.data_rows]

        # The bounds are numbered as lower, upper, row_lower and row_upper are stacked.
        table, variables = source.table, source.variables
        self._bounds = np.concatenate([table.lower, table.upper, table.row_lower, table.row_upper])
        fixed = np.array([at for at, item in enumerate(variables) if id(item) in places], int)
        for position in fixed[(table.lower[fixed] < table.upper[fixed]).any(axis=1)].tolist():
            raise ModelError(
                f"The {source.describe(variables[position], 0)} was not fixed, so it is no input"
            )
        sides = np.append(fixed, len(variables) + fixed)
        own = np.array([places[id(variables[position])] for position in fixed.tolist()] * 2, int)
        at, of, slopes = self._open_bounds(constants)
        self._at, self._of = np.append(sides, at), np.append(own, of)
        self._slopes = np.concatenate([np.ones((len(sides), table.lanes)), slopes])

    def _open_bounds(self, constants: Mapping[int, Any]) -> tuple[Ints, Ints, Floats]:
        """The derivatives of the bounds that are expressions in the inputs: bounds, inputs and values."""
        source, lanes = self._source, self._source.table.lanes
        bounds = [
            None if item.fixed else getattr(item, side)
            for side in ("lower", "upper")
            for item in source.variables
        ]
        bounds += [pair[side] for side in range(2) for pair in source.inputs.row_bounds]
        open_ = np.flatnonzero(~are_literal(bounds))
        code, leaves = trace(bounds[place] for place in open_.tolist())
        wanted = np.array([id(leaf) in self._places for leaf in leaves], bool)
        if not wanted.any():
            return np.empty(0, int), np.empty(0, int), np.empty((0, lanes))
        order, given = (
            np.argsort(~wanted, kind="stable"),
            dict(zip(map(id, source.inputs.given), source.inputs.values, strict=False)),
        )
        numbers = np.empty((len(leaves), lanes))
        for row, leaf in zip(numbers, (leaves[place] for place in order.tolist()), strict=True):
            row[:] = given.get(id(leaf), constants.get(id(leaf), number(leaf)))
        terms = [item.renumber(np.argsort(order), np.arange(len(open_))) for item in split_into_terms(code)]
        model = Form(terms, int(wanted.sum()), int((~wanted).sum()), len(open_), np.empty(0)).model
        rows, columns = model.jacobian_sparsity
        for row in rows[
            ~np.isclose(model.values(numbers)[rows], self._bounds[open_[rows]], 1e-9, 1e-12).all(axis=1)
        ]:
            item = [*source.variables, *source.variables, *source.rows, *source.rows][open_[row]]
            raise ModelError(f"A bound of {source.describe(item, 0)} has been edited since the solve")
        of_columns = np.array([self._places[id(leaves[place])] for place in order[: wanted.sum()].tolist()])
        return (
            open_[rows],
            of_columns[columns],
            np.nan_to_num(model.jacobian(numbers), posinf=0.0, neginf=0.0),
        )

    def _acting(self, at_lower: Bools, rows_at_lower: Bools) -> tuple[Ints, Floats]:
        """Each derivative's variable or, after those, row; and its values where its side acts."""
        n, m = len(at_lower), len(rows_at_lower)
        acts = np.concatenate([at_lower, ~at_lower, rows_at_lower, ~rows_at_lower])[self._at]
        owners = np.concatenate([np.arange(n), np.arange(n), n + np.arange(m), n + np.arange(m)])
        return owners[self._at], self._slopes * acts

    def pushed(self, changes: Floats, at_lower: Bools, rows_at_lower: Bools) -> tuple[Floats, Floats, Floats]:
        """The changes of the chosen data, and of the acting bound of each variable and each row."""
        owners, slopes = self._acting(at_lower, rows_at_lower)
        moved = np.zeros((len(at_lower) + len(rows_at_lower), changes.shape[1]))
        np.add.at(moved, owners, slopes * changes[self._of])
        return changes[self._data_inputs], moved[: len(at_lower)], moved[len(at_lower) :]

    def pulled(
        self, data: Floats, bounds: Floats, row_bounds: Floats, at_lower: Bools, rows_at_lower: Bools
    ) -> Floats:
        """The transpose of `pushed`."""
        owners, slopes = self._acting(at_lower, rows_at_lower)
        gradient = np.zeros((self.n_inputs, bounds.shape[1]))
        np.add.at(gradient, self._data_inputs, data)
        np.add.at(gradient, self._of, slopes * np.concatenate([bounds, row_bounds])[owners])
        return gradient
