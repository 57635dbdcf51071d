"""Sparse matrices that grow by rows, each a combination of earlier ones. Values have a row for each lane."""

from typing import NamedTuple

import numpy as np
import scipy

from ...solvers.arrays import Floats, Ints
from ...solvers.jit.kernels import kernel


class Pattern(NamedTuple):
    """Row i has entries in `columns[starts[i] : starts[i + 1]]`."""

    starts: Ints
    columns: Ints

    @classmethod
    def of(cls, rows: Ints, columns: Ints, n_rows: int) -> Pattern:
        """From entries that are sorted by row."""
        return cls(rows.searchsorted(np.arange(n_rows + 1)), np.ascontiguousarray(columns))

    @property
    def rows(self) -> Ints:
        return np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))

    def below(self, first_row: int) -> Pattern:
        return Pattern(
            self.starts[first_row:] - self.starts[first_row], self.columns[self.starts[first_row] :]
        )


class Extension:
    """A base matrix M with further rows A M. A row of A may also read the new rows before its own."""

    def __init__(self, base: Pattern, factors: Pattern, n_columns: int, lower: bool = False) -> None:
        """With `lower`, only the lower triangle of A M is computed."""
        self._factors, self._n_columns, self._lower = factors, n_columns, lower
        starts, columns = _pattern(*base, *factors, n_columns, lower)
        matrix = scipy.sparse.csr_array(
            (np.empty(len(columns), bool), columns, starts), (len(starts) - 1, n_columns)
        )
        matrix.sort_indices()
        self.pattern = Pattern(starts, matrix.indices.astype(np.int64, copy=False))

    def __call__(self, base: Floats, factors: Floats) -> Floats:
        """The values of all the rows, from those of M and of A."""
        values = np.empty((len(base), len(self.pattern.columns)))
        values[:, : base.shape[1]] = base
        _fill(
            *self.pattern, values, *self._factors, np.ascontiguousarray(factors), self._n_columns, self._lower
        )
        return values


@kernel("(i8[::1], i8[::1], i8[::1], i8[::1], i8, b1)")
def _pattern(
    base_starts: Ints, base_columns: Ints, factor_starts: Ints, sources: Ints, n_columns: int, lower: bool
) -> tuple[Ints, Ints]:
    first, count = len(base_starts) - 1, len(base_columns)
    starts = np.concatenate((base_starts, factor_starts[1:]))
    columns, met_in = base_columns, np.full(n_columns, -1)
    for row in range(len(factor_starts) - 1):
        if count + n_columns > len(columns):
            columns = np.concatenate((columns, np.empty(len(columns) + n_columns, np.int64)))
        width = row + 1 if lower else n_columns
        for factor in range(factor_starts[row], factor_starts[row + 1]):
            if count - starts[first + row] == width:
                break
            for entry in range(starts[sources[factor]], starts[sources[factor] + 1]):
                column = columns[entry]
                if column < width and met_in[column] != row:
                    met_in[column], columns[count] = row, column
                    count += 1
        starts[first + row + 1] = count
    return starts, columns[:count].copy()


@kernel("void(i8[::1], i8[::1], f8[:, ::1], i8[::1], i8[::1], f8[:, ::1], i8, b1)", fastmath={"contract"})
def _fill(
    starts: Ints,
    columns: Ints,
    values: Floats,
    factor_starts: Ints,
    sources: Ints,
    factors: Floats,
    n_columns: int,
    lower: bool,
) -> None:
    # Unsigned indices spare the checks for negative ones, which would keep loops from being vectorised.
    u = np.uint64
    first, sums = len(starts) - len(factor_starts), np.zeros(n_columns)
    for lane in range(len(values)):
        for row in range(len(factor_starts) - 1):
            width = row + 1 if lower else n_columns
            for place in range(factor_starts[row], factor_starts[row + 1]):
                factor, start, end = factors[lane, place], starts[sources[place]], starts[sources[place] + 1]
                if start < end and columns[end - 1] - columns[start] == end - 1 - start:
                    # The columns are consecutive, as those of a dense matrix are.
                    column = columns[start]
                    for k in range(min(end - start, width - column)):
                        sums[u(column + k)] += factor * values[lane, u(start + k)]
                    continue
                for entry in range(start, end):
                    if columns[u(entry)] >= width:
                        break
                    sums[u(columns[u(entry)])] += factor * values[lane, u(entry)]
            for entry in range(starts[first + row], starts[first + row + 1]):
                values[lane, entry], sums[columns[entry]] = sums[columns[entry]], 0.0
