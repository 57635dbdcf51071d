"""A diagnosis as tables for pandas, and the components that a request for one names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...compile.reading.read import Source
from ...solvers.arrays import Bools, Ints
from ..diagnosis.incidence import OVER
from ..diagnosis.limits import Breaches, fixed_quantities
from ..store.components import members
from ..store.scenarios import ScenarioComponent
from .dataframes import quantities_frame
from .outcome import ComponentIndex, find


def breaches_frame(components: ComponentIndex, found: list[Breaches]) -> pd.DataFrame:
    """Tabulate the limits that are violated or relaxed, the largest relative change first."""
    picked = [
        (
            each.quantities,
            each.lanes,
            {"side": each.sides, "limit": each.limits, "value": each.values, "relative": each.shares},
        )
        for each in found
    ]
    frame = quantities_frame(components, picked)
    return frame.sort_values(
        "relative", ascending=False, kind="stable", na_position="first", ignore_index=True
    )


def incidence_frame(components: ComponentIndex, sources: list[Source], marks: list[Ints]) -> pd.DataFrame:
    """Tabulate the equations and variables that `Incidence.marks` has marked."""
    picked = []
    for source, matrix in zip(sources, marks, strict=True):
        quantities, lanes = at = np.nonzero(matrix)
        parts = np.where(matrix[at] == OVER, "over", "under")
        picked.append((quantities, lanes, {"part": parts, "fixed": fixed_quantities(source.arrays)[at]}))
    return quantities_frame(components, picked)


def chosen_quantities(components: ComponentIndex, items: Sequence[Any]) -> list[Bools]:
    """Mark, for each source, which of its variables and then of its rows are among these components."""
    of_sets = [item for item in items if isinstance(item, ScenarioComponent)]
    for item in of_sets:
        components.check_set(item.scenarios)
    chosen = []
    with components.comm.together():
        for columns in (*components.scenario_columns, None):
            if columns is None:
                wanted = [item for item in items if not isinstance(item, ScenarioComponent)]
            else:
                names = [item.name for item in of_sets if item.scenarios is columns.owner]
                wanted = [columns.owner.component(columns.model, name) for name in names]
            among = [*(columns or components).variables, *(columns or components).rows]
            chosen.append(np.zeros(len(among), bool))
            chosen[-1][find(among, members(wanted), "variable, constraint or link")] = True
    return chosen
