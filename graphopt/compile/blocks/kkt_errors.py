"""How far each lane of a table is from its KKT conditions, whatever solver was used."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.nlp import excess
from ..reading.read import Source
from .link_duals import lagrangian_gradient


class LaneErrors(NamedTuple):
    objective: Floats
    violation: Floats
    #: In stationarity and complementarity. As in IPOPT, multipliers above 100 excuse more.
    dual: Floats


def lane_errors(source: Source, values: Floats, y: Floats) -> LaneErrors:
    table, y = source.table, np.where(source.is_objective[:, None], 0.0, y)
    rows, forces = table.rows_at(values), lagrangian_gradient(table, values, y + source.is_objective[:, None])
    forces[table.lower >= table.upper] = 0.0

    def largest(matrix: Floats) -> Floats:
        return np.asarray(np.abs(matrix).max(axis=0, initial=0.0))

    def slackness(force: Floats, at: Floats, lower: Floats, upper: Floats) -> Floats:
        """A positive force needs its lower bound to be active, and a negative one its upper."""
        return largest(force * np.clip(np.where(force > 0, at - lower, upper - at), 0.0, 1.0))

    errors = (
        slackness(forces, values, table.lower, table.upper),
        slackness(-y, rows, table.row_lower, table.row_upper),
    )
    return LaneErrors(
        rows[source.is_objective].sum(axis=0),
        largest(excess(rows, table.row_lower, table.row_upper)),
        np.maximum(*errors) / np.maximum(1.0, largest(y) / 100),
    )
