"""Sets of equalities whose variables must be found together, and their linear systems."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import coo_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ..arrays import Floats, Ints, positions


class _Band(NamedTuple):
    #: The rows and variables of all the loops, in the order that makes their matrix narrow.
    order: Ints
    width: int
    #: Of the entries in LAPACK's band storage, flattened column by column.
    places: Ints


@dataclass(frozen=True, eq=False)
class Loops:
    """Sets that are all of one size."""

    #: (loops, size), with each row opposite its variable.
    rows: Ints
    variables: Ints
    #: The Jacobian's entries inside the loops, and their places in (loops, size, size), flattened.
    entries: Ints
    places: Ints

    @cached_property
    def _band(self) -> _Band:
        size, total = self.rows.shape[1], self.rows.size
        rows, columns = np.divmod(self.places, size)
        columns += rows // size * size
        graph = coo_array(
            (np.ones(len(rows)), (rows.astype(np.int32), columns.astype(np.int32))), (total, total)
        )
        order = reverse_cuthill_mckee(graph.tocsr()).astype(int)
        rows, columns = positions(order, total)[[rows, columns]]
        width = int(np.abs(rows - columns).max())
        return _Band(order, width, columns * (3 * width + 1) + 2 * width + rows - columns)

    def solve(self, values: Floats, sides: Floats) -> Floats:
        """For the values at `entries`, and sides as (rows, lanes). NaN in a lane that is singular.

        All the lanes go to LAPACK as one band matrix, since a call for each would cost more than its work.
        """
        (order, width, places), lanes = self._band, values.shape[1]
        usable = np.abs(values).sum(axis=0) + np.abs(sides).sum(axis=0) < 1e100
        band = np.zeros((lanes, len(order) * (3 * width + 1)))
        band[:, places] = np.where(usable, values, 0.0).T
        factors, pivots, _ = lapack.dgbtrf(band.reshape(-1, 3 * width + 1).T, width, width, overwrite_ab=True)
        # Zero times NaN or infinity would reach the next lane.
        singular = ~(np.abs(factors[2 * width]) > 1e-150)
        factors[2 * width, singular] = 1.0
        usable &= ~singular.reshape(lanes, -1).any(axis=1)
        ordered = np.where(usable, sides[order], 0.0).T.reshape(-1, 1)
        solution = np.empty(sides.shape)
        solution[order] = lapack.dgbtrs(factors, width, width, ordered, pivots)[0].reshape(lanes, -1).T
        return np.where(usable, solution, np.nan)

    def inverses(self, values: Floats) -> Floats:
        """As (lanes, loops, size, size). NaN if any is singular."""
        count, size = self.rows.shape
        dense = np.zeros((values.shape[1], count * size * size))
        dense[:, self.places] = values.T
        matrices = dense.reshape(-1, count, size, size)
        try:
            return 1 / matrices if size == 1 else np.linalg.inv(matrices)
        except np.linalg.LinAlgError:
            return matrices * np.nan
