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

# Lanes are evaluated this many at a time, which bounds the memory that the inputs and derivatives take.
_LANES_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """A model's rows, as sums of terms.

    The terms read *leaves*. These are numbered in order: the variables, then the rows of data, which may
    differ between lanes and solves, and then the `literals`, which are the numbers written in the
    expressions.
    """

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
        """A measure of what it costs to evaluate one lane."""
        return self.n_variables + self.n_rows + sum(item.leaves.size for item in self.terms)

    @property
    def key(self) -> Hashable:
        """A value that is equal for equal structures."""
        terms = tuple((item.shape, item.leaves.tobytes(), item.rows.tobytes()) for item in self.terms)
        return terms, self.n_variables, self.n_data, self.n_rows, self.literals.tobytes()

    @cached_property
    def model(self) -> BlockModel:
        """The compiled functions and derivatives, with nothing in the border."""
        return self.bordered(self.n_variables, self.n_rows)

    def bordered(self, n_own_variables: int, n_own_rows: int) -> BlockModel:
        """Compile the model, with the variables and rows after its own ones in the border."""
        sizes = n_own_variables, n_own_rows
        model = self._with_layers.get(sizes) or chained(self.whole_block(*sizes))
        if isinstance(model, ChainedBlock) and model.has_calls and not model.has_black_boxes:
            self._with_layers[sizes] = model
        return model

    @cached_property
    def _with_layers(self) -> dict[tuple[int, int], BlockModel]:
        """The compiled models whose only calls are dense layers. Those have no memory, and can be shared."""
        return {}

    def whole_block(self, n_own_variables: int, n_own_rows: int) -> CompiledBlock:
        """Compile the model as `bordered` does, but with one tape for each shape, however wide it is."""
        sizes = self.n_data, self.n_variables, self.n_rows, n_own_variables, n_own_rows
        return CompiledBlock(self.terms, self.literals, *sizes)

    def opened(self, rows: tuple[int, ...]) -> tuple[BlockModel, Ints]:
        """Turn some rows of data into the last variables, so that the model has derivatives by them.

        Returns:
            The compiled model, and the order in which it takes the rows of data.
        """
        if rows not in self._opened:
            n = self.n_variables
            order = np.append(rows, others(np.array(rows, int), self.n_data)).astype(int)
            structure = self
            if rows:
                leaves = np.arange(n + self.n_constants)
                leaves[n + order] = n + np.arange(self.n_data)
                terms = [replace(item, leaves=leaves[item.leaves]) for item in self.terms]
                structure = replace(
                    self, terms=terms, n_variables=n + len(rows), n_data=self.n_data - len(rows)
                )
            # Only the last one is kept.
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
        """Turn the literals that differ between lanes into data, given a column of literals for each lane.

        Returns:
            The new structure, and its further rows of data.
        """
        same = (literals == literals[:, :1]).all(axis=1)
        first = self.n_variables + self.n_data
        leaves = np.append(np.arange(first), first + np.argsort(np.argsort(same, kind="stable")))
        terms = [replace(item, leaves=leaves[item.leaves]) for item in self.terms]
        n_data = self.n_data + int((~same).sum())
        return replace(self, terms=terms, n_data=n_data, literals=literals[same, 0]), literals[~same]


@dataclass(frozen=True, eq=False)
class ModelArrays:
    """A model's structure with its numbers.

    Every matrix has a column for each lane, and may be a broadcast view. A fixed variable has equal bounds.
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
        """Return a structure that takes the variables alone. The first lane's data join its literals."""
        return replace(self.structure, n_data=0, literals=np.append(self.data[:, 0], self.structure.literals))

    def _matrices(self) -> list[Floats]:
        return [self.initial_values, self.lower, self.upper, self.row_lower, self.row_upper, self.data]

    def in_chunks(self, values: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield some lanes at a time, with the model's inputs for these values of the variables."""
        for start in range(0, self.lanes, _LANES_AT_ONCE):
            lanes = slice(start, start + _LANES_AT_ONCE)
            yield lanes, np.ascontiguousarray(np.vstack([values[:, lanes], self.data[:, lanes]]))

    def rows_at(self, values: Floats) -> Floats:
        """Return the value of each row in each lane, at these values of the variables."""
        return np.hstack([self.structure.model.values(inputs)[:-1] for _, inputs in self.in_chunks(values)])

    def take(self, lanes: Ints | slice) -> ModelArrays:
        """Return the model in some of its lanes."""
        return ModelArrays(self.structure, *(_take_lanes(matrix, lanes) for matrix in self._matrices()))

    @staticmethod
    def side_by_side(all_arrays: Sequence[ModelArrays]) -> ModelArrays:
        """Join models that differ only in their numbers, as the lanes of one."""
        matrices = zip(*(arrays._matrices() for arrays in all_arrays), strict=True)
        initial_values, lower, upper, row_lower, row_upper, data = map(np.hstack, matrices)
        literals = [np.repeat(arrays.structure.literals[:, None], arrays.lanes, 1) for arrays in all_arrays]
        structure, differing = all_arrays[0].structure.with_lanes(np.hstack(literals))
        data = np.vstack([data, differing])
        return ModelArrays(structure, initial_values, lower, upper, row_lower, row_upper, data)


class Cutout:
    """Some of a structure's variables and rows, in a new order.

    Args:
        structure: The whole structure.
        variables: The old numbers of the variables that are kept, in their new order.
        columns: Each old variable's new number, or -1 to freeze it at its lower bound.
        rows: The old numbers of the rows that are kept, in their new order.
        places: Each old row's new number, or `OBJECTIVE`.
    """

    def __init__(
        self, structure: ModelStructure, variables: Ints, columns: Ints, rows: Ints, places: Ints
    ) -> None:
        self._variables, self._rows, self._frozen = variables, rows, np.flatnonzero(columns < 0)
        n, n_frozen = len(variables), len(self._frozen)
        leaves = np.append(columns, n + n_frozen + np.arange(structure.n_constants))
        leaves[self._frozen] = n + np.arange(n_frozen)
        terms = [item.renumber(leaves, places) for item in structure.terms]
        self.structure = ModelStructure(terms, n, n_frozen + structure.n_data, len(rows), structure.literals)

    def of(self, arrays: ModelArrays) -> ModelArrays:
        """Return the same part of the whole model's numbers. The frozen variables become data."""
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
    """Index the lanes. A matrix that is broadcast over them stays so, which saves its memory."""
    if isinstance(lanes, slice) or matrix.strides[1]:
        return matrix[:, lanes]
    return np.broadcast_to(matrix[:, :1], (len(matrix), len(lanes)))


def _take_rows(matrix: Floats, rows: Ints) -> Floats:
    """Index the rows. A matrix that is broadcast over the lanes stays so."""
    if matrix.strides[1] or matrix.shape[1] == 1:
        return matrix[rows]
    return np.broadcast_to(matrix[rows, :1], (len(rows), matrix.shape[1]))
