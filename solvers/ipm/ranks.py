"""Sums and norms of vectors that are spread over MPI ranks. With one rank, they need no Python."""

import numpy as np

from ..arrays import Bools, Floats, largest
from ..comm import Communicator
from ..jit.structs import Indices, Struct, Vector, in_python
from ..jit.vectors import count_below, dot, each, total, total_of_logarithms


class Ranks(Struct):
    """Its methods are those of a `Communicator`, and as collective."""

    is_parallel: bool

    def __init__(self, comm: Communicator) -> None:
        self._comm, self.is_parallel = comm, comm.size > 1

    def sum(self, value: float) -> float:
        return self._sum(value) if self.is_parallel else value

    def max(self, value: float) -> float:
        return self._max(value) if self.is_parallel else value

    def norm(self, values: Floats) -> float:
        return self.max(largest(values))

    @in_python
    def _sum(self, value: float) -> float:
        return self._comm.sum(value)

    @in_python
    def _max(self, value: float) -> float:
        return self._comm.max(value)


class Owned(Struct):
    """It sums vectors of one kind. An entry that all ranks hold is counted by the one that owns it."""

    ranks: Ranks
    #: The entries on all ranks together.
    count: float
    _foreign: Indices
    _picked: Vector

    def __init__(self, ranks: Ranks, is_owned: Bools) -> None:
        self.ranks, self._foreign = ranks, (~is_owned).nonzero()[0]
        self._picked = np.empty(len(self._foreign))
        self.count = ranks.sum(len(is_owned) - len(self._foreign))

    def total(self, values: Floats) -> float:
        for k in each(self._foreign):
            self._picked[k] = values[self._foreign[k]]
        return self.ranks.sum(total(values) - total(self._picked))

    def count_below(self, values: Floats, limit: float) -> float:
        for k in each(self._foreign):
            self._picked[k] = values[self._foreign[k]]
        return self.ranks.sum(float(count_below(values, limit) - count_below(self._picked, limit)))

    def dot(self, first: Floats, second: Floats) -> float:
        for k in each(self._foreign):
            self._picked[k] = first[self._foreign[k]] * second[self._foreign[k]]
        return self.ranks.sum(dot(first, second) - total(self._picked))

    def total_of_logarithms(self, values: Floats) -> float:
        for k in each(self._foreign):
            self._picked[k] = values[self._foreign[k]]
        return self.ranks.sum(total_of_logarithms(values) - total_of_logarithms(self._picked))
