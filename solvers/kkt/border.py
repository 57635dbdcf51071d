"""The Schur matrix: assembled from every block's part, summed over the ranks, factored on each."""

from collections.abc import Sequence

import numpy as np

from ..arrays import Floats, Ints
from ..blocks import add_lanes
from ..comm import Communicator
from ..linear.dense import DenseLDL
from ..linear.mumps import Mumps

_ALWAYS_DENSE, _DENSE_FILL = 200, 0.05


class BorderMatrix:
    def __init__(self, comm: Communicator, size: int, parts: Sequence[tuple[Ints, Ints]]) -> None:
        """Each part gives the (entries, lanes) row and column indices of one triangle of a contribution."""
        self._comm = comm
        self._slots = [np.maximum(i, j) * size + np.minimum(i, j) for i, j in parts]
        self._diagonal = np.arange(size) * (size + 1)
        self.solver: DenseLDL | Mumps
        largest_part = comm.max(max(map(len, self._slots), default=0))
        if size <= _ALWAYS_DENSE or largest_part >= _DENSE_FILL * size**2:
            self.solver = DenseLDL(size)
            self._values = np.zeros(size * size)
        else:
            local = np.unique(np.concatenate([self._diagonal, *self._slots], axis=None))
            keys = np.unique(np.concatenate(comm.gather(local)))
            self._slots = [np.searchsorted(keys, slots) for slots in self._slots]
            self._diagonal = np.searchsorted(keys, self._diagonal)
            self.solver = Mumps(size, *np.divmod(keys, size))
            self._values = np.zeros(len(keys))

    def clear(self) -> None:
        self._values[:] = 0

    def add(self, part: int, values: Floats) -> None:
        add_lanes(self._values, self._slots[part], values)

    def factor(self, diagonal: Floats) -> int | None:
        if not len(diagonal):
            return 0
        self._comm.add_up(self._values)[self._diagonal] += diagonal
        return self.solver.factor(self._values)

    def solve(self, rhs: Floats) -> Floats:
        return self.solver.solve(rhs) if len(rhs) else rhs
