"""A model as arrays, in one or many lanes: a structure that no change of data alters, and its numbers."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...solvers.arrays import Floats, Ints, others
from ...solvers.blocks import BlockModel
from ..expressions.block_model import CompiledBlock
from ..expressions.chained_block import ChainedBlock, chained
from ..expressions.shapes import Terms

_LANES_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """The terms' leaves are the variables, then the rows of data, then the `literals`."""

    terms: list[Terms]
    n_variables: int
    n_data: int
    n_rows: int
    literals: Floats

    @property
    def n_constants(self) -> int:
        return self.n_data + len(self.literals)

    @property
    def work(self) -> int:
        """A measure of one lane's cost."""
        return self.n_variables + self.n_rows + sum(item.leaves.size for item in self.terms)

    @property
    def key(self) -> Hashable:
        """Equal for equal structures."""
        terms = tuple((item.shape, item.leaves.tobytes(), item.rows.tobytes()) for item in self.terms)
        return terms, self.n_variables, self.n_data, self.n_rows, self.literals.tobytes()

    @cached_property
    def model(self) -> BlockModel:
        return self.bordered(self.n_variables, self.n_rows)

    def bordered(self, n_own_variables: int, n_own_rows: int) -> BlockModel:
        """The model, with its later variables and rows in the border."""
        sizes = n_own_variables, n_own_rows
        model = self._with_layers.get(sizes) or chained(self.whole_block(*sizes))
        if isinstance(model, ChainedBlock) and model.has_calls and not model.has_black_boxes:
            self._with_layers[sizes] = model
        return model

    @cached_property
    def _with_layers(self) -> dict[tuple[int, int], BlockModel]:
        """Each batch with calls asks for a model of its own, but dense layers learn nothing and can share."""
        return {}

    def whole_block(self, n_own_variables: int, n_own_rows: int) -> CompiledBlock:
        """As `bordered`, but with one tape for each shape, however wide it is."""
        sizes = self.n_data, self.n_variables, self.n_rows, n_own_variables, n_own_rows
        return CompiledBlock(self.terms, self.literals, *sizes)

    def opened(self, rows: tuple[int, ...]) -> tuple[BlockModel, Ints]:
        """The model with some rows of data as its last variables, and the order of its data."""
        if rows not in self._opened:
            order, n = np.append(rows, others(np.array(rows, int), self.n_data)).astype(int), self.n_variables
            leaves = np.arange(n + self.n_constants)
            leaves[n + order] = n + np.arange(self.n_data)
            terms = [replace(item, leaves=leaves[item.leaves]) for item in self.terms]
            structure = (
                ModelStructure(terms, n + len(rows), self.n_data - len(rows), self.n_rows, self.literals)
                if rows
                else self
            )
            self._opened.clear()
            self._opened[rows] = structure.model, order
        return self._opened[rows]

    @cached_property
    def _opened(self) -> dict[tuple[int, ...], tuple[BlockModel, Ints]]:
        return {}

    @cached_property
    def constant_rows(self) -> Ints:
        """The rows that read no variable."""
        varies = np.zeros(self.n_rows + 1, bool)
        for item in self.terms:
            varies[item.rows[:, (item.leaves < self.n_variables).any(axis=0)]] = True
        return np.flatnonzero(~varies[:-1])

    def with_lanes(self, literals: Floats) -> tuple[ModelStructure, Floats]:
        """For the literals of each lane: a structure that has those that differ as data, and that data."""
        same = (literals == literals[:, :1]).all(axis=1)
        first = self.n_variables + self.n_data
        leaves = np.append(np.arange(first), first + np.argsort(np.argsort(same, kind="stable")))
        terms = [replace(item, leaves=leaves[item.leaves]) for item in self.terms]
        n_data = self.n_data + int((~same).sum())
        return replace(self, terms=terms, n_data=n_data, literals=literals[same, 0]), literals[~same]


@dataclass(frozen=True, eq=False)
class ModelArrays:
    """Every matrix has a column for each lane, and may be a broadcast view.

    A fixed variable has equal bounds.
    """

    structure: ModelStructure
    initial_values: Floats
    lower: Floats
    upper: Floats
    row_lower: Floats
    row_upper: Floats
    data: Floats

    @property
    def lanes(self) -> int:
        return int(self.data.shape[1])

    def settled(self) -> ModelStructure:
        """With the first lane's data among the literals, for a model that takes the variables alone."""
        return replace(self.structure, n_data=0, literals=np.append(self.data[:, 0], self.structure.literals))

    def _matrices(self) -> list[Floats]:
        return [self.initial_values, self.lower, self.upper, self.row_lower, self.row_upper, self.data]

    def in_chunks(self, values: Floats) -> Iterator[tuple[slice, Floats]]:
        """The model's inputs for these values of the variables, some lanes at a time."""
        for start in range(0, self.lanes, _LANES_AT_ONCE):
            lanes = slice(start, start + _LANES_AT_ONCE)
            yield lanes, np.ascontiguousarray(np.vstack([values[:, lanes], self.data[:, lanes]]))

    def rows_at(self, values: Floats) -> Floats:
        return np.hstack([self.structure.model.values(inputs)[:-1] for _, inputs in self.in_chunks(values)])

    def take(self, lanes: Ints | slice) -> ModelArrays:
        return ModelArrays(self.structure, *(_take_lanes(matrix, lanes) for matrix in self._matrices()))

    @staticmethod
    def side_by_side(all_arrays: Sequence[ModelArrays]) -> ModelArrays:
        """Models that differ in numbers alone, as the lanes of one."""
        a, b, c, d, e, data = map(np.hstack, zip(*(arrays._matrices() for arrays in all_arrays), strict=True))
        structure, differing = all_arrays[0].structure.with_lanes(
            np.hstack(
                [np.repeat(arrays.structure.literals[:, None], arrays.lanes, 1) for arrays in all_arrays]
            )
        )
        return ModelArrays(structure, a, b, c, d, e, np.vstack([data, differing]))


class Cutout:
    """Some of a structure's variables and rows, in a new order."""

    def __init__(
        self, structure: ModelStructure, variables: Ints, columns: Ints, rows: Ints, places: Ints
    ) -> None:
        """
        Args:
            columns: Each variable's new number, or -1 to freeze it at its lower bound.
            places: Each row's new number, or `OBJECTIVE`.
        """
        self._variables, self._rows, self._frozen = variables, rows, np.flatnonzero(columns < 0)
        n, n_frozen = len(variables), len(self._frozen)
        leaves = np.append(columns, n + n_frozen + np.arange(structure.n_constants))
        leaves[self._frozen] = n + np.arange(n_frozen)
        terms = [item.renumber(leaves, places) for item in structure.terms]
        self.structure = ModelStructure(terms, n, n_frozen + structure.n_data, len(rows), structure.literals)

    def of(self, arrays: ModelArrays) -> ModelArrays:
        return ModelArrays(
            self.structure,
            _take_rows(arrays.initial_values, self._variables),
            _take_rows(arrays.lower, self._variables),
            _take_rows(arrays.upper, self._variables),
            _take_rows(arrays.row_lower, self._rows),
            _take_rows(arrays.row_upper, self._rows),
            np.concatenate([arrays.lower[self._frozen], arrays.data]),
        )


def _take_lanes(matrix: Floats, lanes: Ints | slice) -> Floats:
    if isinstance(lanes, slice) or matrix.strides[1]:
        return matrix[:, lanes]
    return np.broadcast_to(matrix[:, :1], (len(matrix), len(lanes)))


def _take_rows(matrix: Floats, rows: Ints) -> Floats:
    if matrix.strides[1] or matrix.shape[1] == 1:
        return matrix[rows]
    return np.broadcast_to(matrix[rows, :1], (len(rows), matrix.shape[1]))
