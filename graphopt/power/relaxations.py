"""The limits that an infeasible case must change, by the case's own numbers, columns and units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..graph.diagnosis.advice import MOST_NAMED, in_words
from .network import PowerNetwork
from .sources import DC_LINE

_COLUMNS = ["element", "number", "column", "limit", "needed", "unit"]
_POWER_UNITS = {"P": "MW", "Q": "MVAr"}


def in_case_terms(network: PowerNetwork, buses: Mapping[str, int], table: pd.DataFrame) -> pd.DataFrame:
    """From the `relaxations_table` of the graph, whose nodes have these bus numbers."""
    rows = [_translated(network, buses, row) for row in table.to_dict("records")]
    # Both ends of a branch have one rating, and the table has the larger change first.
    return pd.DataFrame(rows, columns=_COLUMNS).drop_duplicates(_COLUMNS[:3], ignore_index=True)


def _translated(network: PowerNetwork, buses: Mapping[str, int], row: Mapping[Any, Any]) -> tuple[Any, ...]:
    base, end = network.case.base_mva, "min" if row["value"] < row["limit"] else "max"
    pair, is_link = np.array([row["limit"], row["value"]]), pd.isna(row["node"])
    match row["name"], row["index"]:
        case "magnitude", _ if row["node"] in buses:
            return "bus", buses[row["node"]], f"V{end}", *pair, "per unit"
        case "output", (number, "Pf") if row["node"] in buses:
            # The terminal's output is the opposite of the line's flow.
            return DC_LINE, number, "Pmax" if end == "min" else "Pmin", *-base * pair, "MW"
        case "output", (number, "Pt") if row["node"] in buses:
            return DC_LINE, number, f"P{end}", *base * pair, "MW"
        case "output", (number, "Qf" | "Qt" as kind) if row["node"] in buses:
            return DC_LINE, number, f"Q{end}{kind[1].upper()}", *base * pair, "MVAr"
        case "coupling", ("losses", number) if is_link:
            return DC_LINE, number, "loss0", *-base * pair, "MW"
        case "coupling", (kind, number) if is_link:
            rule = "the power factor" if kind == "power_factor" else f"the {row['side']} capability curve"
            return "generator", number, f"Q at P = 0 on {rule}", *base * pair, "MVAr"
        case "output", (number, kind) if row["node"] in buses:
            return "generator", number, f"{kind}{end}", *base * pair, _POWER_UNITS[kind]
        case "balance", (number, kind) if is_link:
            return "bus", number, f"{kind}d", *base * pair, _POWER_UNITS[kind]
        case "rating", (number, _) if is_link:
            # The row is the square of the flow, in units of the rating.
            rating = base * network.ratings[network.branches.index.get_loc(number)]
            return "branch", number, "rateA", *rating * np.sqrt(pair), "MVA"
        case "angle", number if is_link:
            return "branch", number, f"ang{end}", *np.degrees(pair), "degrees"
    # Such as a constraint that the user has added.
    name = row["name"] if is_link else f"{row['node']}.{row['name']}"
    return name, row["index"], f"{row['side']} limit", *pair, ""


def sentence(table: pd.DataFrame) -> str:
    """The message of a failed solve, from what `in_case_terms` gives."""
    changes = []
    for element, number, column, limit, needed, unit in table.head(MOST_NAMED).to_numpy().tolist():
        what = f"the voltage limit {column}" if unit == "per unit" else column
        owner = element if pd.isna(number) else f"{'DC line' if element == DC_LINE else element} {number}"
        changes.append(f"{what} of {owner} moved from {limit:.6g} to {needed:.6g} {unit}".strip())
    return (
        "No dispatch was found that balances the loads within the limits. "
        f"There is one with {in_words(changes, len(table))}."
    )
