"""The tables that MATPOWER, PowerModels and pandapower add to a case, and that this model lacks."""

import re
from typing import Any, NamedTuple

import numpy as np

from ...solvers.arrays import Bools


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
    "dcconv": _CONVERTERS,
    "convdc": _CONVERTERS,
    "switch": Extension("closed switches", (4, -1)),
    "storage": Extension("storage units", (-1,)),
    "branch_currents": Extension("limits on currents"),
    "buslink": Extension("three-phase networks"),
    **dict.fromkeys(("A", "N", "user_constraints", "userfcn"), _USERS),
    **dict.fromkeys(("svc", "tcsc", "ssc", "vsc", "pst", "sssc"), Extension("FACTS devices")),
    **dict.fromkeys(("load", "shunt"), Extension("loads and shunts outside the table of buses")),
}
#: Fields that are read, that only describe, or that have no effect without one of `EXTENSIONS`.
ACCOUNTED_FOR = re.compile(
    r"baseMVA|bus|gen|branch|gencost|version|areas|gentype|genfuel|.*(name|order|coord|geo).*|success|iterations"
    r"|l|u|fparm|H|Cw|z[0lu]|dcline(cost)?|dc(bus|branch)|(bus|branch|source)_?dc|ne_branch|.*3p|lc"
    r"|branch_([rxbg]_asym|g)|(internal|om|mu|var|nle|nli|lin|qdc|nlc|raw)\..*|x"
)
#: PowerModels names a table's columns in a comment. These would add limits on currents.
CURRENT_RATINGS = re.compile(r"^%column_names%.*\bc_rating_a\b.*\n\s*+\w+\.(\w+)", re.MULTILINE)
