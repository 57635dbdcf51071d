"""The tables that MATPOWER, PowerModels and pandapower add to a case, and that this model lacks."""

import re
from typing import Any, NamedTuple

import numpy as np

from ..solvers.arrays import Bools, Floats


class Extension(NamedTuple):
    """A table that changes the network, unless it is empty, zero or out of service."""

    what: str
    #: The columns, from 0, that must all be positive for a row to count. With none, any number but 0 counts.
    switches: tuple[int, ...] = ()

    def rows_in_effect(self, table: Any) -> Bools:
        """Mark the rows that count. A table that is not a matrix counts whole."""
        if not isinstance(table, np.ndarray):
            return np.array([table is None or bool(table.strip())])
        if self.switches and table.shape[1] > max(*self.switches, 0):
            return np.asarray((table[:, self.switches] > 0).all(axis=1))
        return np.asarray(np.nan_to_num(table).any(axis=1))


_CONVERTERS = Extension("HVDC converters", (21,))
_USERS = Extension("constraints and costs of the user's")
#: By the field's name.
EXTENSIONS = {
    "dcline": Extension("DC lines", (2,)),
    "dcconv": _CONVERTERS,
    "convdc": _CONVERTERS,
    "switch": Extension("closed switches", (4, -1)),
    "storage": Extension("storage units", (-1,)),
    "branch_currents": Extension("limits on currents"),
    "buslink": Extension("three-phase networks"),
    **dict.fromkeys(("A", "N", "user_constraints", "userfcn"), _USERS),
    **dict.fromkeys(("svc", "tcsc", "ssc", "vsc", "pst", "sssc"), Extension("FACTS devices")),
    **dict.fromkeys(("load", "shunt"), Extension("loads and shunts outside the table of buses")),
    **{
        f"branch_{part}": Extension("asymmetric branches and their shunt conductances")
        for part in ("r_asym", "x_asym", "b_asym", "g_asym", "g")
    },
}
#: Fields that are read, that only describe, or that have no effect without one of `EXTENSIONS`.
ACCOUNTED_FOR = re.compile(
    r"baseMVA|bus|gen|branch|gencost|version|areas|gentype|genfuel|.*(name|order|coord|geo).*|success|iterations"
    r"|l|u|fparm|H|Cw|z[0lu]|dclinecost|dc(bus|branch)|(bus|branch)_?dc|ne_branch|.*3p|lc"
)
#: PowerModels names a table's columns in a comment. These would add limits on currents.
CURRENT_RATINGS = re.compile(r"^%column_names%.*\bc_rating_a\b.*\n\s*+\w+\.(\w+)", re.MULTILINE)
#: A curve cuts into a generator's limits if it does so by more than this many MVAr, which is above rounding.
_SLACK = 1e-9


def cuts_capability(generators: Floats) -> Bools:
    """Mark the rows of MATPOWER's gen matrix whose PQ capability curve is tighter than their limits on Q."""
    q_max, q_min, p_max, p_min = generators[:, [3, 4, 8, 9]].T
    p_1, p_2, least_1, most_1, least_2, most_2 = generators[:, 10:16].T
    # The curve is two straight lines, so it is tightest at an end of the range of P.
    shares = (np.array([p_min, p_max]) - p_1) / (p_2 - p_1)
    least = least_1 + np.where(least_2 == least_1, 0, shares * (least_2 - least_1))
    most = most_1 + np.where(most_2 == most_1, 0, shares * (most_2 - most_1))
    has_curve = np.abs(p_2 - p_1) > 0
    return np.asarray(has_curve & ((least > q_min + _SLACK) | (most < q_max - _SLACK)).any(axis=0))
