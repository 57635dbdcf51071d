"""A solution as tables for pandas, with a row for each scalar."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from ...compile.blocks.link_duals import Multipliers
from ...errors import ModelError
from ...solvers.arrays import Floats, Ints
from ..store.components import members
from ..store.queries import Queries
from ..store.scenarios import ScenarioComponent, Scenarios
from .outcome import ComponentIndex, ScenarioColumns, lookup

#: From a sheet and its number to its variables or rows, their values by lane, and whether they are links.
_Read = Callable[[int, ScenarioColumns], list[tuple[Sequence[Any], Floats, bool]]]


def values_frame(catalogue: ComponentIndex, values: list[Floats], items: Sequence[Any]) -> pd.DataFrame:
    owners = np.repeat(np.arange(len(catalogue.counts)), [count for count, _ in catalogue.counts])
    chosen = _chosen(catalogue, catalogue.index, owners, items, "variable")
    of_nodes = _of_nodes(catalogue, catalogue.variables, owners, values[-1], chosen)
    frame = _joined(
        catalogue, of_nodes, lambda index, sheet: [(sheet.variables, values[index], False)], items
    )
    return frame.rename(columns={"name": "variable"})


def duals_frame(catalogue: ComponentIndex, multipliers: Multipliers, items: Sequence[Any]) -> pd.DataFrame:
    owners = np.repeat(np.arange(len(catalogue.counts)), [count for _, count in catalogue.counts])
    owners = np.append(owners, np.full(len(catalogue.rows) - len(owners), -1))
    chosen = _chosen(catalogue, catalogue.row_index, owners, items, "constraint or link")

    def read(index: int, sheet: ScenarioColumns) -> list[tuple[Sequence[Any], Floats, bool]]:
        rows = [row for row in sheet.rows if row.ctype is pyo.Constraint]
        copies = [sheet.variables[place] for place in sheet.linked]
        return [(rows, multipliers.rows[index][: len(rows)], False), (copies, multipliers.links[index], True)]

    frame = _joined(
        catalogue, _of_nodes(catalogue, catalogue.rows, owners, multipliers.rows[-1], chosen), read, items
    )
    frame["value"] = 0.0 - catalogue.sign * frame["value"]
    return frame.rename(columns={"name": "constraint", "value": "dual"})


def _chosen(
    catalogue: ComponentIndex, index: dict[int, int], owners: Ints, items: Sequence[Any], kind: str
) -> Ints:
    known = np.fromiter(index.values(), int, len(index))
    numbers = {id(node): number for number, node in enumerate(catalogue.nodes)}
    nodes, found = [], [np.empty(0, int)]
    for item in (item for item in items if not isinstance(item, Scenarios | ScenarioComponent)):
        listed = item.all_nodes + item.all_links if isinstance(item, Queries) else members(item)
        nodes += [numbers[id(each)] for each in listed if id(each) in numbers]
        others = [
            each
            for each in listed
            if id(each) not in numbers and (id(each) in index or not isinstance(item, Queries))
        ]
        found.append(lookup(index, others, kind))
    return np.unique(np.concatenate([*found, known[np.isin(owners[known], nodes)]])) if items else known


def _labels(items: Sequence[Any], name_of: Callable[[int, Any], str]) -> tuple[list[str], list[Any]]:
    """Each item's component by name, and its index there."""
    names: dict[int, str] = {id(None): "removed"}
    components = [item.parent_component() for item in items]
    for place, component in enumerate(components):
        if id(component) not in names:
            names[id(component)] = name_of(place, component)
    return [names[id(component)] for component in components], [item.index() for item in items]


def _name_within(model: Any, prefix: str, _: int, component: Any) -> str:
    return f"{prefix}{component.getname(True, relative_to=model)}"


def _frame(node: Any, scenario: Any, name: Any, index: Any, value: Floats) -> pd.DataFrame:
    columns = {
        "node": node,
        "scenario": scenario,
        "name": name,
        "index": pd.Series(index, dtype=object),
        "value": value,
    }
    return pd.DataFrame(columns).astype({"node": "str", "scenario": "Int64", "name": "str"})


def _of_nodes(
    catalogue: ComponentIndex, items: Sequence[Any], owners: Ints, values: Floats, chosen: Ints
) -> pd.DataFrame:
    owner = owners[chosen].tolist()

    def name_of(place: int, component: Any) -> str:
        if owner[place] < 0:
            return str(component.name)
        own = catalogue.nodes[owner[place]].name, catalogue.node_names[owner[place]]
        return min((str(component.name).removeprefix(f"{prefix}.") for prefix in own), key=len)

    nodes = np.array([*catalogue.node_names, None], object)[owner]
    return _frame(
        nodes, None, *_labels([items[place] for place in chosen.tolist()], name_of), values[chosen, 0]
    )


def _joined(
    catalogue: ComponentIndex, of_nodes: pd.DataFrame, read: _Read, items: Sequence[Any]
) -> pd.DataFrame:
    sets = {item: name for name, item in catalogue.sets.items()}
    whole = [item for item in items if isinstance(item, Scenarios)]
    whole += [
        each for item in items if isinstance(item, Queries) for each in item.all_scenario_sets if each in sets
    ]
    parts = [item for item in items if isinstance(item, ScenarioComponent)]
    for scenarios in (each for each in [*whole, *(part.scenarios for part in parts)] if each not in sets):
        raise ModelError(f"The scenarios {scenarios.name} were not part of this solve")
    frames = []
    for index, sheet in enumerate(catalogue.sheets):
        for listed, matrix, is_link in read(index, sheet):
            asked = [part.name for part in parts if part.scenarios is sheet.owner and part.is_link == is_link]
            wanted = set(map(id, members([sheet.owner.component(sheet.model, name) for name in asked])))
            everything = not items or sheet.owner in whole
            if chosen := [place for place, item in enumerate(listed) if everything or id(item) in wanted]:
                name_of = partial(_name_within, sheet.model, "links." * is_link)
                names, indices = _labels([listed[place] for place in chosen], name_of)
                lanes, numbers = len(sheet.scenarios), np.repeat(sheet.scenarios, len(chosen))
                frames.append(
                    _frame(
                        sets[sheet.owner], numbers, names * lanes, indices * lanes, matrix[chosen].T.ravel()
                    )
                )
    if whole or parts or not items:
        frames = [frame for part in catalogue.comm.gather(frames) for frame in part]
    of_sets = [pd.concat(frames).sort_values(["node", "scenario"], kind="stable")] if frames else []
    return pd.concat([of_nodes, *of_sets], ignore_index=True)
