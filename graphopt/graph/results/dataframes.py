"""A solution as tables for pandas, with a row for each scalar."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from ...compile.blocks.link_duals import Multipliers
from ...solvers.arrays import Floats, Ints
from ..store.components import members
from ..store.queries import Queries
from ..store.scenarios import ScenarioComponent, Scenarios
from .outcome import ComponentIndex, ScenarioColumns, lookup

#: This takes a group's number and the group. For each part of its table, it gives the variables or rows,
#: their values by lane, and whether they are links.
_Read = Callable[[int, ScenarioColumns], list[tuple[Sequence[Any], Floats, bool]]]


def values_frame(components: ComponentIndex, values: list[Floats], items: Sequence[Any]) -> pd.DataFrame:
    """Tabulate the values of the variables that `items` names, or of all if it is empty."""
    owners = _owners(components)[0]
    chosen = _chosen(components, components.index, owners, items, "variable")
    of_nodes = _of_nodes(components, components.variables, owners, values[-1], chosen)
    frame = _joined(
        components, of_nodes, lambda index, columns: [(columns.variables, values[index], False)], items
    )
    return frame.rename(columns={"name": "variable"})


def duals_frame(components: ComponentIndex, multipliers: Multipliers, items: Sequence[Any]) -> pd.DataFrame:
    """Tabulate the duals of the constraints and links that `items` names, or of all if it is empty."""
    owners = _owners(components)[1]
    chosen = _chosen(components, components.row_index, owners, items, "constraint or link")

    def read(index: int, columns: ScenarioColumns) -> list[tuple[Sequence[Any], Floats, bool]]:
        rows = [row for row in columns.rows if row.ctype is pyo.Constraint]
        # A variable that descendants are linked to has no link of its own.
        count = len(columns.owner.linked_pairs(columns.model)) + len(columns.owner.tree_pairs(columns.model))
        copies = [columns.variables[place] for place in columns.linked[:count]]
        return [(rows, multipliers.rows[index][: len(rows)], False), (copies, multipliers.links[index], True)]

    frame = _joined(
        components, _of_nodes(components, components.rows, owners, multipliers.rows[-1], chosen), read, items
    )
    frame["value"] = 0.0 - components.sign * frame["value"]
    return frame.rename(columns={"name": "constraint", "value": "dual"})


def quantities_frame(
    components: ComponentIndex, picked: Sequence[tuple[Ints, Ints, dict[str, Any]]]
) -> pd.DataFrame:
    """Return a table with a row for each of some variables and constraints, from all ranks.

    For each source, `picked` has their places among its variables and then its rows, their lanes, and further
    columns.
    """
    sets = {item: name for name, item in components.sets.items()}
    frames = []
    for columns, (places, lanes, more) in zip([*components.scenario_columns, None], picked, strict=True):
        holder, unused = columns or components, np.zeros(len(places))
        items = [*holder.variables, *holder.rows]
        if columns is None:
            owners = np.concatenate(_owners(components))
            frame = _of_nodes(components, items, owners, np.zeros((len(items), 1)), places)
        else:
            used, order = np.unique(places, return_inverse=True)
            labels = _labels([items[at] for at in used.tolist()], partial(_name_within, columns.model, ""))
            names, indices = ([part[at] for at in order.tolist()] for part in labels)
            frame = _frame(sets[columns.owner], columns.scenarios[lanes], names, indices, unused)
        frame.insert(2, "kind", np.where(places < len(holder.variables), "variable", "constraint"))
        frames.append(frame.drop(columns="value").assign(**more))
    of_sets = [frame for part in components.comm.gather(frames[:-1]) for frame in part]
    ordered = [pd.concat(of_sets).sort_values(["node", "scenario"], kind="stable")] if of_sets else []
    return pd.concat([frames[-1], *ordered], ignore_index=True)


def _owners(components: ComponentIndex) -> tuple[Ints, Ints]:
    """Return the number of the node of each variable, and of each row. It is -1 for those on no node."""
    counts = np.array(components.counts, int).reshape(-1, 2)
    of_variables, of_rows = (np.repeat(np.arange(len(counts)), side) for side in counts.T)
    of_variables = np.append(of_variables, np.full(len(components.variables) - len(of_variables), -1))
    return of_variables, np.append(of_rows, np.full(len(components.rows) - len(of_rows), -1))


def _chosen(
    components: ComponentIndex, index: dict[int, int], owners: Ints, items: Sequence[Any], kind: str
) -> Ints:
    """Return the places in `index` of the nodes' scalars that `items` names, or that are on a node there."""
    known = np.fromiter(index.values(), int, len(index))
    numbers = {id(node): number for number, node in enumerate(components.nodes)}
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
    """Return the name of each item's component, and the item's index in it."""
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
    components: ComponentIndex, items: Sequence[Any], owners: Ints, values: Floats, chosen: Ints
) -> pd.DataFrame:
    """Tabulate the chosen variables or rows of the plain nodes and links."""
    owner = owners[chosen].tolist()

    def name_of(place: int, component: Any) -> str:
        if owner[place] < 0:
            return str(component.name)
        # The node has its own column, so its name is taken off.
        own = components.nodes[owner[place]].name, components.node_names[owner[place]]
        return min((str(component.name).removeprefix(f"{prefix}.") for prefix in own), key=len)

    nodes = np.array([*components.node_names, None], object)[owner]
    return _frame(
        nodes, None, *_labels([items[place] for place in chosen.tolist()], name_of), values[chosen, 0]
    )


def _joined(
    components: ComponentIndex, of_nodes: pd.DataFrame, read: _Read, items: Sequence[Any]
) -> pd.DataFrame:
    """Append to the nodes' table the rows of the scenarios that `items` names, from all ranks."""
    sets = {item: name for name, item in components.sets.items()}
    whole = [item for item in items if isinstance(item, Scenarios)]
    whole += [
        each for item in items if isinstance(item, Queries) for each in item.all_scenario_sets if each in sets
    ]
    parts = [item for item in items if isinstance(item, ScenarioComponent)]
    for scenarios in [*whole, *(part.scenarios for part in parts)]:
        components.check_set(scenarios)
    frames = []
    for index, columns in enumerate(components.scenario_columns):
        for listed, matrix, is_link in read(index, columns):
            asked = [
                part.name for part in parts if part.scenarios is columns.owner and part.is_link == is_link
            ]
            wanted = set(map(id, members([columns.owner.component(columns.model, name) for name in asked])))
            everything = not items or columns.owner in whole
            if chosen := [place for place, item in enumerate(listed) if everything or id(item) in wanted]:
                name_of = partial(_name_within, columns.model, "links." if is_link else "")
                names, indices = _labels([listed[place] for place in chosen], name_of)
                lanes, numbers = len(columns.scenarios), np.repeat(columns.scenarios, len(chosen))
                frames.append(
                    _frame(
                        sets[columns.owner], numbers, names * lanes, indices * lanes, matrix[chosen].T.ravel()
                    )
                )
    if whole or parts or not items:
        frames = [frame for part in components.comm.gather(frames) for frame in part]
    of_sets = [pd.concat(frames).sort_values(["node", "scenario"], kind="stable")] if frames else []
    return pd.concat([of_nodes, *of_sets], ignore_index=True)
