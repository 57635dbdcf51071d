"""Sets of equalities whose variables must be found together, and their linear systems."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from ..arrays import Floats, Ints, positions


class _Band(NamedTuple):
    #: The rows and variables of all the loops, in the order that makes their matrix narrow.
    order: Ints
    #: The places of the entries in that matrix.
    rows: Ints
    columns: Ints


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
        graph = scipy.sparse.coo_array(
            (np.ones(len(rows)), (rows.astype(np.int32), columns.astype(np.int32))), (total, total)
        )
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(graph.tocsr()).astype(int)
        return _Band(order, *positions(order, total)[[rows, columns]])

    def solve(self, values: Floats, sides: Floats) -> Floats:
        """For the values at `entries`, and sides as (rows, lanes). NaN in a lane that is singular."""
        return self._solved(values, sides[:, None])[:, 0]

    def inverses(self, values: Floats) -> Floats:
        """As (loops × size, size, lanes). NaN in a lane that is singular."""
        count, size = self.rows.shape
        if size == 1:
            return 1 / np.where(values == 0, np.nan, values)[np.argsort(self.places), None]
        # The loops do not touch each other, so one right-hand side serves a column of them all.
        identities = np.tile(np.eye(size)[:, :, None], (count, 1, values.shape[1]))
        return self._solved(values, identities)

    def _solved(self, values: Floats, sides: Floats) -> Floats:
        from ..linear.banded import solve_banded  # It imports Numba.

        return solve_banded(*self._band, values, sides)
