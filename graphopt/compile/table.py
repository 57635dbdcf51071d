"""Terms with their variables, bounds and data: a model as arrays, in one or many lanes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..solvers.arrays import Floats, Ints
from .block_model import CompiledBlock
from .shapes import Terms

_LANES_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Table:
    """The terms' leaves are the variables, then the rows of `data`, then the `shared` numbers.

    Every matrix has a column for each lane, and may be a broadcast view. A fixed variable has equal bounds.
    """

    terms: list[Terms]
    start: Floats
    lower: Floats
    upper: Floats
    row_lower: Floats
    row_upper: Floats
    data: Floats
    shared: Floats

    @property
    def lanes(self) -> int:
        return int(self.data.shape[1])

    @property
    def n_variables(self) -> int:
        return len(self.start)

    @property
    def n_rows(self) -> int:
        return len(self.row_lower)

    @property
    def work(self) -> int:
        """A measure of one lane's cost."""
        return self.n_variables + self.n_rows + sum(item.leaves.size for item in self.terms)

    def _matrices(self) -> list[Floats]:
        return [self.start, self.lower, self.upper, self.row_lower, self.row_upper, self.data]

    def model(self, n_own_variables: int | None = None, n_own_rows: int | None = None) -> CompiledBlock:
        """By default, with no border."""
        sizes = self.n_variables, self.n_rows
        own = (
            size if count is None else count
            for size, count in zip(sizes, (n_own_variables, n_own_rows), strict=True)
        )
        return CompiledBlock(self.terms, self.shared, len(self.data), *sizes, *own)

    def in_chunks(self, values: Floats) -> Iterator[tuple[CompiledBlock, slice, Floats]]:
        """The model, with its inputs for these values of the variables, some lanes at a time."""
        model = self.model()
        for start in range(0, self.lanes, _LANES_AT_ONCE):
            lanes = slice(start, start + _LANES_AT_ONCE)
            yield model, lanes, np.ascontiguousarray(np.vstack([values[:, lanes], self.data[:, lanes]]))

    def take(self, lanes: Ints | slice) -> "Table":
        a, b, c, d, e, data = (_take_lanes(matrix, lanes) for matrix in self._matrices())
        return Table(self.terms, a, b, c, d, e, data, self.shared)

    @staticmethod
    def side_by_side(tables: Sequence["Table"]) -> "Table":
        """Tables that have the same terms, as the lanes of one."""
        a, b, c, d, e, data = map(np.hstack, zip(*(table._matrices() for table in tables), strict=True))
        shared = np.hstack([np.repeat(table.shared[:, None], table.lanes, 1) for table in tables])
        return Table(tables[0].terms, a, b, c, d, e, np.vstack([data, shared]), np.empty(0)).compact()

    def compact(self) -> "Table":
        """Share the data that is the same in every lane."""
        same = (self.data == self.data[:, :1]).all(axis=1)
        n, end = self.n_variables, self.n_variables + len(same)
        leaves = np.arange(end + len(self.shared))
        leaves[n:end] = n + np.argsort(np.argsort(same, kind="stable"))
        terms = [replace(item, leaves=leaves[item.leaves]) for item in self.terms]
        return replace(
            self, terms=terms, data=self.data[~same], shared=np.append(self.data[same, 0], self.shared)
        )

    def select(self, variables: Ints, columns: Ints, rows: Ints, places: Ints) -> "Table":
        """Keep some variables and rows, in a new order.

        `columns` gives each variable's new number, or -1 to freeze it at its lower bound.
        `places` gives each row's new number, or `OBJECTIVE`.
        """
        frozen = np.flatnonzero(columns < 0)
        leaves = np.append(
            columns, len(variables) + len(frozen) + np.arange(len(self.data) + len(self.shared))
        )
        leaves[frozen] = len(variables) + np.arange(len(frozen))
        return Table(
            [item.renumber(leaves, places) for item in self.terms],
            _take_rows(self.start, variables),
            _take_rows(self.lower, variables),
            _take_rows(self.upper, variables),
            _take_rows(self.row_lower, rows),
            _take_rows(self.row_upper, rows),
            np.vstack([self.lower[frozen], self.data]),
            self.shared,
        ).compact()


def _take_lanes(matrix: Floats, lanes: Ints | slice) -> Floats:
    if isinstance(lanes, slice) or matrix.strides[1]:
        return matrix[:, lanes]
    return np.broadcast_to(matrix[:, :1], (len(matrix), len(lanes)))


def _take_rows(matrix: Floats, rows: Ints) -> Floats:
    return (
        matrix[rows] if matrix.strides[1] else np.broadcast_to(matrix[rows, :1], (len(rows), matrix.shape[1]))
    )
