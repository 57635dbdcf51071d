"""Loads from a CSV file, as people and spreadsheets save it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..io.footers import TOTAL
from ..io.layout import Measure, Table, TableKind, read_table
from ..io.tables import TableLimits, is_number, key_of, without_units
from ..io.units import KNOWN, bracketed, unit_of
from ..solvers.arrays import Floats, Ints
from .network import PowerNetwork

LIMITS = TableLimits(size=256 * 2**20, lines=5_000_000, line_length=2**22, columns=200_000, cells=20_000_000)
_BUS = re.compile(r"(bus|node)(i|id|no|nr|num|number)?")
#: A load's heading is made of these words in any order, with or without spaces between them.
_WORD = re.compile(
    r"(?P<bus>\d{1,18})|(?P<unit>[kmg]?(?:var|va|wh|w)|pu)|(?P<Q>reactive|qd|q)|(?P<P>active|real|pd|p(?!ower))"
    r"|(?P<load>load|demand|power)|(?P<place>bus|node)|at|in|[\W_]+"
)
_SCENARIO = re.compile(
    r"scenario.*|sample|case|snapshot|period|step|t|year|season|month|week|day|hour|minute|time.*|date.*|name|label|id|index|"
)
#: Columns of numbers that cannot be loads.
_HARMLESS = re.compile(
    r"area|zone|region|(bus)?type|(base)?kv|v[ma]|vm(in|ax)|voltage|lat(itude)?|lon(gitude)?|temp(erature)?"
    r"|(total|sum).*|unnamed0|row|no|(load)?id|notes?|comments?"
)
#: Columns that would change the loads, and the cells with which they do not.
_MODIFIER = re.compile(
    r"pf|powerfactor|cos(phi|φ)|units?|scal(e|ing)(factor)?|factor|multiplier|inservice|status"
)
_NEUTRAL = re.compile(r"1([.,]0*)?|true|yes|on|mw", re.IGNORECASE)


class Loads(NamedTuple):
    """The scenarios of a file of loads. The columns of `Pd` and `Qd` follow the network's buses."""

    #: In MW and MVAr, by (scenario, bus).
    Pd: Floats
    Qd: Floats
    names: list[str]


class _Column(NamedTuple):
    place: int
    is_reactive: bool
    bus: int | None
    unit: str


def read_loads(path: str | PathLike[str], network: PowerNetwork) -> Loads:
    """Read scenarios of load from a CSV file.

    A bus that the file leaves out keeps the case's load, and one with no Qd its power factor.

    Args:
        path: A file with the columns `scenario,bus,Pd,Qd`, or with a row for each scenario under
            `Pd_1,Qd_1,Pd_2,...`.
        network: The network whose buses it names, such as a proxy's `network`.

    Raises:
        ModelError: If the file is unclear, or names an unknown bus. The message gives the line.
    """
    with read_table(path, TableKind(LIMITS, load_places, gaps=False)) as table:
        return loads_in(table, network)[0]


def _column(place: int, heading: str, is_long: bool) -> _Column | None:
    """Return the load that a heading stands for, if any. In a long table it is for all the buses."""
    text, words, at = without_units(heading).casefold().replace("p.u", "pu"), defaultdict(list), 0
    while at < len(text):
        if (word := _WORD.match(text, at)) is None:
            return None
        words[word.lastgroup].append(word[0])
        at = word.end()
    kinds = {kind for kind in ("P", "Q", "load", "unit", "place") if words[kind]}
    if len(words["bus"]) != (not is_long) or len(words["unit"]) > 1 or {"P", "Q"} <= kinds:
        return None
    # "Bus 3" heads a load in a wide table, and so does "3 (MW)".
    units = [unit for text in (*words["unit"], *bracketed(heading)) if (unit := unit_of(text))]
    if not (kinds - {"place"} if is_long else kinds or units):
        return None
    in_vars = any(unit.quantity == "reactive power" for unit in units)
    is_reactive = "Q" in kinds or (in_vars and "P" not in kinds)
    return _Column(place, is_reactive, None if is_long else int(words["bus"][0]), "".join(words["unit"]))


def _columns(header: list[str]) -> list[_Column]:
    is_long = any(_BUS.fullmatch(key_of(without_units(heading))) for heading in header)
    found = (_column(place, text, is_long) for place, text in enumerate(header) if not is_number(text))
    return [column for column in found if column]


def load_places(header: list[str]) -> list[int]:
    """Return the places of the headings that stand for loads."""
    return [column.place for column in _columns(header)]


def loads_in(
    table: Table, network: PowerNetwork, further: Sequence[Measure] = ()
) -> tuple[Loads, Ints, Floats]:
    """Return a table's loads, the number of each row's scenario, and the values of some further columns."""
    header, lines = table.header, table.lines
    if not (columns := _columns(header)) and not further:
        raise ModelError(
            "found no header. Give the columns bus,Pd,Qd, or a column for each load: Pd_1,Qd_1,Pd_2"
        )
    if not table.rows:
        raise ModelError("there are no loads below the header")
    keys = [key_of(without_units(heading)) for heading in header]
    bus_place = next((place for place, key in enumerate(keys) if _BUS.fullmatch(key)), None)
    read = {column.place for column in columns} | {measure.place for measure in further}
    others = sorted(set(range(len(header))) - {bus_place} - read)
    if bus_place is not None and not columns:
        raise ModelError(f"the column {header[bus_place]!r} needs one headed Pd beside it")
    _check_unread(table, keys, others, columns)
    measures = [
        Measure(place, header[place], unit, KNOWN["mvar" if is_reactive else "mw"])
        for place, is_reactive, _, unit in columns
    ]
    values, rest = np.hsplit(table.numbers([*measures, *further], network.case.base_mva), [len(measures)])
    names = _names(table, keys, others, is_long=bus_place is not None)
    if bus_place is None:
        buses = np.array([[column.bus for column in columns]], int)
    else:
        buses = np.array(
            [[_bus(cells[bus_place], line)] for line, cells in zip(lines, table.rows, strict=True)]
        )
    scenarios = {name: number for number, name in enumerate(dict.fromkeys(names))}
    if len(scenarios) * len(network.buses) > LIMITS.cells:
        raise ModelError(f"its scenarios times the case's buses are more than the limit of {LIMITS.cells:,}")
    kinds = np.array([column.is_reactive for column in columns], int)
    numbers = np.array([scenarios[name] for name in names])
    loads = _placed(values, kinds, numbers[:, None], buses, lines, network)
    # A scenario's name that is mistyped in one row must not make two incomplete ones.
    missing = np.isnan(loads).all(axis=0)
    for scenario, place in np.argwhere(missing & ~missing.all(axis=0)):
        name, bus = list(scenarios)[scenario], network.buses.index[place]
        raise ModelError(f"the scenario {name!r} has no row for bus {bus}, as others do")
    real = np.where(np.isnan(loads[0]), network.buses["Pd"], loads[0])
    reactive = np.where(np.isnan(loads[1]), network.following_reactive_loads(real), loads[1])
    return Loads(real, reactive, [name or "1" for name in scenarios]), numbers, rest


def _check_unread(table: Table, keys: list[str], others: list[int], columns: list[_Column]) -> None:
    """Refuse a column that is not read, if it may hold a load or change one."""
    is_long, kinds = any(column.bus is None for column in columns), {column.is_reactive for column in columns}
    for place in others:
        key, heading = keys[place], table.header[place]
        if _MODIFIER.fullmatch(key):
            if re.match("p|cos", key) or not all(map(_NEUTRAL.fullmatch, table.column(place))):
                raise ModelError(f"the column {heading!r} is not read. Work it into Pd and Qd, and remove it")
            continue
        is_label = _SCENARIO.fullmatch(key) if key else place == 0
        if is_label or _HARMLESS.fullmatch(key) or not table.has_numbers(place):
            continue
        if not is_long:
            raise ModelError(
                f"{heading!r} is not a load's heading, such as Pd_1 or Qd_1. Rename or remove it"
            )
        if len(kinds) == 1:
            kind, name = ("real", "Pd") if True in kinds else ("reactive", "Qd")
            raise ModelError(f"{heading!r} may be the {kind} load. Head it {name}, or remove it")
        if re.search("^[pq]d|load|demand|[kmg](w|var)$", key_of(heading)):
            raise ModelError(f"{heading!r} may be a further load. Add it to Pd or Qd, and remove it")


def _names(table: Table, keys: list[str], others: list[int], is_long: bool) -> list[str]:
    """Each row's scenario, from the columns that hold no load."""
    labels = [place for place in others if _SCENARIO.fullmatch(keys[place])]
    if is_long:
        # In a long table, a name or an index belongs to the row.
        labels = [place for place in labels if keys[place] not in ("", "name", "label", "id", "index")]
    names = [" ".join(cells[place] for place in labels).strip() for cells in table.rows]
    if is_long and any(names) and not all(names):
        raise ModelError(f"line {table.lines[names.index('')]} has no {table.header[labels[0]]}")
    distinct = dict.fromkeys(names)
    if len(distinct) > 1 and (total := next(filter(TOTAL.match, distinct), None)):
        raise ModelError(
            f"line {table.lines[names.index(total)]}: {total!r} may be a total. Rename or remove it"
        )
    if not is_long and (len(distinct) < len(names) or not all(names)):
        return [f"{number} {name}".strip() for number, name in enumerate(names, 1)]
    return names


def _placed(
    values: Floats, kinds: Ints, scenarios: Ints, buses: Ints, lines: list[int], network: PowerNetwork
) -> Floats:
    """From (line, column) to (kind, scenario, bus), with NaN for what is not given."""
    places = network.buses.index.get_indexer(pd.Index(buses.ravel())).reshape(buses.shape)
    unknown = (places < 0) & ((values != 0) | ~np.isin(buses, network.case.buses.index))
    n_scenarios = scenarios.max() + 1
    kinds, scenarios, buses, places = np.broadcast_arrays(kinds, scenarios, buses, places)
    for row, column in np.argwhere(unknown):
        raise ModelError(f"line {lines[row]}: {network.case.name} has no bus {buses[row, column]} in service")
    loads, kept = np.full((2, n_scenarios, len(network.buses)), np.nan), places >= 0
    slots = np.ravel_multi_index((kinds[kept], scenarios[kept], places[kept]), loads.shape)
    for row, column in np.argwhere(kept)[pd.Index(slots).duplicated()]:
        raise ModelError(
            f"line {lines[row]}: bus {buses[row, column]} has a second {'PQ'[kinds[row, column]]}d. "
            "Give it once for each value of a column headed scenario"
        )
    loads.flat[slots] = values[kept]
    return loads


def _bus(cell: str, line: int) -> int:
    if (match := re.fullmatch(r"(?:bus[ _]?)?(\d{1,18})(?:[.,]0{1,2})?", cell, re.IGNORECASE)) is None:
        raise ModelError(f"line {line}: {cell[:40]!r} is not a bus's number")
    return int(match[1])
