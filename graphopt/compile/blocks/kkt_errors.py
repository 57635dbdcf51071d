"""How far each lane of a model is from its KKT conditions, whatever solver was used."""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.nlp import excess
from ..reading.read import Source
from .link_duals import lagrangian_gradient


class LaneErrors(NamedTuple):
    """Each array has a number for each lane: its objective, its primal error and its dual error."""

    objective: Floats
    violation: Floats
    #: In stationarity and complementarity. As in IPOPT, multipliers above 100 excuse more.
    dual: Floats


def lane_errors(source: Source, values: Floats, y: Floats) -> LaneErrors:
    arrays, y = source.arrays, np.where(source.is_objective[:, None], 0.0, y)
    rows = arrays.rows_at(values)
    reduced_costs = lagrangian_gradient(arrays, values, y + source.is_objective[:, None])
    reduced_costs[arrays.lower >= arrays.upper] = 0.0

    def largest(matrix: Floats) -> Floats:
        return np.asarray(np.abs(matrix).max(axis=0, initial=0.0))

    def slackness(multiplier: Floats, at: Floats, lower: Floats, upper: Floats) -> Floats:
        """A positive multiplier needs its lower bound to be active, and a negative one its upper."""
        return largest(multiplier * np.clip(np.where(multiplier > 0, at - lower, upper - at), 0.0, 1.0))

    errors = (
        slackness(reduced_costs, values, arrays.lower, arrays.upper),
        slackness(-y, rows, arrays.row_lower, arrays.row_upper),
    )
    return LaneErrors(
        rows[source.is_objective].sum(axis=0),
        largest(excess(rows, arrays.row_lower, arrays.row_upper)),
        np.maximum(*errors) / np.maximum(1.0, largest(y) / 100),
    )
