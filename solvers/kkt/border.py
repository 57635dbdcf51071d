"""A symmetric matrix on the border, summed from the parts of all the blocks on all the ranks."""

from collections.abc import Sequence

import numpy as np

from ..arrays import Floats, Ints, distinct
from ..comm import Communicator

# Up to this size, dense factors cost less than a search for the sparsity would.
_ALWAYS_DENSE = 200
#: A matrix is factored as a dense one if its triangle has this share of all its entries.
DENSE_FILL = 0.1


class BorderMatrix:
    """Its lower triangle: a flattened square if it is dense, and otherwise the values at `pattern`."""

    def __init__(
        self, comm: Communicator, size: int, parts: Sequence[tuple[Ints, Ints]], sparse: bool = False
    ) -> None:
        """Each part gives (entries, lanes) rows and columns in either triangle, or one lane for all."""
        self._slots = [np.maximum(i, j) * size + np.minimum(i, j) for i, j in parts]
        self._diagonal = np.arange(size) * (size + 1)
        self.pattern: tuple[Ints, Ints] | None = None
        n_values = size**2
        if sparse or size > _ALWAYS_DENSE:
            keys = comm.union(distinct(self._diagonal, *self._slots))
            if sparse or len(keys) < DENSE_FILL * n_values:
                self._slots = [np.searchsorted(keys, slots) for slots in self._slots]
                self._diagonal = np.searchsorted(keys, self._diagonal)
                self.pattern, n_values = np.divmod(keys, max(1, size)), len(keys)
        self._values = np.zeros(n_values)

    def clear(self) -> None:
        self._values[:] = 0

    def add(self, part: int, values: Floats) -> None:
        slots = self._slots[part]
        np.add.at(self._values, slots.ravel(), values.sum(axis=1) if slots.shape[1] == 1 else values.ravel())

    def total(self, comm: Communicator, diagonal: Floats | float = 0.0) -> Floats:
        """Sum what the ranks have added, and add a diagonal."""
        comm.add_up(self._values)[self._diagonal] += diagonal
        return self._values
