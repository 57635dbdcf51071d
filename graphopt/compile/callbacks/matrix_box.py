"""A black box that gives its derivatives as matrices, whose patterns have to be found by asking."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats, Ints, distinct, scatter, unequal_steps
from ...solvers.blocks import Sparsity
from ...solvers.start import push_inside
from .black_box import BlackBox
from .solve_memory import solve_memory

# Code that drops zeros from its matrices shows more entries off the start, by these shares of the inputs.
_PROBES = 0.01, -0.1
# For inputs with no value, these are tried in turn until the derivatives can be evaluated.
_GUESSES = 1.0, 0.1, 10.0, 1e3
# With no more inputs than this, a full Hessian costs little, and cannot lack an entry.
_FEW_INPUTS = 16

#: The rows, columns and values of a matrix. Repeated entries add up.
Entries = tuple[Ints, Ints, Floats]


class MatrixBox(BlackBox):
    """A box around a `model` that is first given a point, and then asked for values and matrices there.

    The patterns are found near the values of `inputs`, which are Pyomo variables, and within their bounds.
    """

    def __init__(self, name: str, model: Any, n_outputs: int, inputs: Sequence[Any]) -> None:
        self.name, self.model, self.n_outputs, self.n_inputs = name, model, n_outputs, len(inputs)
        jacobians, hessians = zip(*self._probed(inputs), strict=True)
        self.jacobian_pattern = self._pattern(jacobians)
        if None in hessians:
            self.hessian_pattern = None
        elif self.n_inputs <= _FEW_INPUTS:
            self.hessian_pattern = Sparsity(*np.tril_indices(self.n_inputs))
        else:
            self.hessian_pattern = self._pattern(hessians)

    @abstractmethod
    def _set_point(self, x: Floats) -> None: ...

    @abstractmethod
    def _values(self) -> Floats: ...

    @abstractmethod
    def _jacobian(self) -> Entries: ...

    @abstractmethod
    def _hessian(self, weights: Floats) -> Entries | None:
        """Return the Hessian's lower triangle, or None if the model has no second derivatives."""

    def values(self, x: Floats) -> Floats:
        self._move_to(x)
        return self._values()

    def jacobian(self, x: Floats, fixed: Bools) -> Floats:
        self._move_to(x)
        return self._at(self.jacobian_pattern, self._jacobian(), "Jacobian")

    def hessian(self, x: Floats, fixed: Bools, weights: Floats) -> Floats:
        self._move_to(x)
        if self.hessian_pattern is None or (entries := self._hessian(weights)) is None:
            raise ModelError(f"The {self.name} gives a Hessian at some points, but not at all")
        return self._at(self.hessian_pattern, entries, "Hessian")

    def _move_to(self, x: Floats) -> None:
        """Give the model a point, unless it has that one already.

        Many models do their work when they get a point. Several boxes may share one model.
        """
        notes, point = solve_memory().notes, x.tobytes()
        # The note is taken away first, so that none is left if the model raises an error.
        if notes.pop(id(self.model), None) != point:
            self._set_point(x.copy())
        notes[id(self.model)] = point

    def _entries(self, matrix: Any, n_rows: int, first_row: int = 0) -> Entries:
        """Return the entries of a SciPy matrix or a `BlockMatrix`, or of an array, whose zeros count too."""
        if hasattr(matrix, "tocoo"):
            matrix = matrix.tocoo()
        if np.shape(matrix) != (n_rows, self.n_inputs):
            raise ModelError(
                f"The {self.name} returned a matrix of the shape {np.shape(matrix)}, "
                f"and not {(n_rows, self.n_inputs)}"
            )
        if not scipy.sparse.issparse(matrix):
            matrix = scipy.sparse.coo_array((np.ravel(matrix), np.indices(np.shape(matrix)).reshape(2, -1)))
        rows, columns = matrix.row.astype(int), matrix.col.astype(int)
        return first_row + rows, columns, self.numbers(matrix.data, len(rows))

    def _triangle(self, hessian: Any, factor: float = 1.0) -> Entries:
        """Return the lower triangle of a symmetric matrix that is given whole, or as either triangle."""
        rows, columns, values = self._entries(hessian, self.n_inputs)
        if not values[rows > columns].any() and values[rows < columns].any():
            rows, columns = columns, rows
        kept = rows >= columns
        return rows[kept], columns[kept], factor * values[kept]

    def _pattern(self, matrices: Sequence[Entries]) -> Sparsity:
        """Return the union of some matrices' patterns."""
        keys = distinct(*(rows * self.n_inputs + columns for rows, columns, _ in matrices))
        return Sparsity(*np.divmod(keys, self.n_inputs))

    def _at(self, pattern: Sparsity, entries: Entries, what: str) -> Floats:
        """Return a matrix's values at a pattern. A nonzero outside the pattern raises `ModelError`."""
        rows, columns, values = entries
        known, keys = pattern.rows * self.n_inputs + pattern.columns, rows * self.n_inputs + columns
        places = known.searchsorted(keys)
        is_known = np.append(known, -1)[places] == keys
        if len(new := np.flatnonzero(~is_known & (np.abs(values) > 0))):
            raise ModelError(
                f"The {what} of the {self.name} has gained an entry in row {rows[new[0]]} and column "
                f"{columns[new[0]]}. Its pattern must be the same at every point, so store the zeros too."
            )
        return scatter(places[is_known], values[is_known], len(known))

    def _probed(self, inputs: Sequence[Any]) -> list[tuple[Entries, Entries | None]]:
        """Return the Jacobian and the Hessian at the start and near it, wherever they are defined."""
        values, lower, upper = np.array([(item.value, *item.bounds) for item in inputs], float).T
        lower, upper = np.fmax(lower, -np.inf), np.fmin(upper, np.inf)
        fixed = np.array([item.fixed for item in inputs]) & ~np.isnan(values)
        weights = np.abs(unequal_steps(np.ones(self.n_outputs)))
        failures: list[Exception] = []

        def derivatives(x: Floats) -> tuple[Entries, Entries | None]:
            self._move_to(x)
            return self._jacobian(), self._hessian(weights)

        with np.errstate(all="ignore"):
            for guess in _GUESSES if np.isnan(values).any() else _GUESSES[:1]:
                start = np.where(fixed, values, push_inside(np.nan_to_num(values, nan=guess), lower, upper))
                steps = unequal_steps(np.where(start == 0, 1.0, start))
                nearby = [push_inside(start + share * steps, lower, upper) for share in _PROBES]
                if found := list(_where_defined(derivatives, [start, *nearby], failures)):
                    self.start = start
                    return found
        raise ModelError(
            f"The {self.name} cannot be evaluated at its starting values: {failures[0]!r}"
        ) from failures[0]


def _where_defined[T](
    function: Callable[[Floats], T], points: list[Floats], failures: list[Exception]
) -> Iterator[T]:
    """Yield the function's value at each point where it has one. `failures` gains the other errors."""
    for x in points:
        try:
            yield function(x)
        except ModelError:
            raise
        except (ArithmeticError, ValueError) as error:
            failures.append(error)


def joined(parts: Sequence[Entries]) -> Entries:
    """Return the sum of some matrices."""
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    return rows, columns, values
