"""Loads from a CSV file, as people and spreadsheets save it."""

import re
from os import PathLike
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...errors import ModelError
from ...io.tables import UNITS, Row, TableLimits, key_of, lines_of, numbers, rows_of, without_units
from ...solvers.arrays import Floats, Ints
from ..network import PowerNetwork

LIMITS = TableLimits(size=256 * 2**20, lines=5_000_000, line_length=2**22, columns=200_000, cells=20_000_000)
_HEADER_LINES = 200
_BUS = re.compile(r"(bus|node)(i|id|no|nr|num|number)?")
_POWER = re.compile(
    r"(?:(?:bus|node)?(?P<before>\d{1,18}))?(?:(?P<P>pd?|pload|load|demand|(?:active|real)(?:power|load)?)"
    r"|(?P<Q>qd?|qload|reactive(?:power|load)?))?(?:(?:bus|node)?(?P<after>\d{1,18}))?(?P<unit>[kmg]?(?:w|var)|pu)?"
)
_SCENARIO = re.compile(
    r"scenario.*|sample|case|snapshot|period|step|t|year|season|month|week|day|hour|minute|time.*|date.*|name|label|id|index|"
)
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean)\b\W*", re.IGNORECASE)
#: Columns that would change the loads, and the cells with which they do not.
_MODIFIER = re.compile(
    r"pf|powerfactor|cos(phi|φ)|units?|scal(e|ing)(factor)?|factor|multiplier|inservice|status"
)
_NEUTRAL = re.compile(r"1([.,]0*)?|true|yes|on|mw", re.IGNORECASE)
_IN_MEGA = {"k": 1e-3, "m": 1.0, "g": 1e3, "w": 1e-6, "v": 1e-6}


class Loads(NamedTuple):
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
    """From the columns `scenario,bus,Pd,Qd`, or from a row for each scenario under `Pd_1,Qd_1,Pd_2,...`.

    A bus that the file leaves out keeps the case's load, and one with no Qd its power factor.
    """
    with lines_of(path, LIMITS) as lines:
        return _loads(*_table(lines), network)


def _columns(header: list[str]) -> list[_Column]:
    """Those of powers. In a table with a column of buses, each is for all of them."""
    is_long, found = any(_BUS.fullmatch(key_of(heading)) for heading in header), []
    for place, heading in enumerate(header):
        whole = _POWER.fullmatch(key_of(heading))
        if (match := whole or _POWER.fullmatch(key_of(without_units(heading)))) is None:
            continue
        bus, unit = match["before"] or match["after"], match["unit"] or ""
        is_named = bool(match["P"] or match["Q"] or unit or _BUS.match(key_of(heading)))
        if is_named and is_long == (bus is None):
            is_reactive = bool(match["Q"]) or (not match["P"] and unit.endswith("var"))
            unit = unit if whole else key_of(" ".join(UNITS.findall(heading)))
            found.append(_Column(place, is_reactive, None if is_long else int(bus), unit))
    return found


def _table(lines: list[str]) -> tuple[list[str], list[Row], str]:
    """The header, the rows of data below it, and their separator."""
    candidates = [
        (len(_columns(cells)), len(cells) > 1, -line, separator, cells)
        for separator in ",;\t| "
        for line, cells in rows_of(lines[:_HEADER_LINES], separator, LIMITS)
    ]
    count, _, line, separator, header = max(candidates, key=lambda item: item[:3], default=(0, 0, 0, "", []))
    if not count:
        raise ModelError(
            "found no header. Give the columns bus,Pd,Qd, or a column for each load: Pd_1,Qd_1,Pd_2"
        )
    if not any(column.unit for column in _columns(header)):
        for unit in re.findall(
            r"\b(?:[kg](?:w|var)|p\.?u|per.unit)\b", " ".join(lines[: -line - 1]), re.IGNORECASE
        ):
            raise ModelError(f"the title speaks of {unit}. Give the units in the headings, as in Pd (kW)")
    rows = [
        (number, cells)
        for number, cells in rows_of(lines, separator, LIMITS)
        if number > -line and cells != header and not cells[0].startswith("#")
    ]
    # Totals and notes follow the data.
    while rows and (
        (_TOTAL.fullmatch if all(rows[-1][1]) else _TOTAL.match)(rows[-1][1][0])
        or (len(header) > 1 and not any(rows[-1][1][1:]) and re.search(r"[^\W\d]{2}.* ", rows[-1][1][0]))
    ):
        rows.pop()
    if not rows:
        raise ModelError("there are no loads below the header")
    width = max(place for place, heading in enumerate(header) if heading) + 1
    for number, cells in rows:
        if any(cells[len(header) :]) or len(cells) < width or (separator == "," and any(cells[width:])):
            raise ModelError(f"line {number} has {len(cells)} cells where the header has {width}")
    return header[:width], rows, separator


def _in_mega(column: _Column, heading: str, network: PowerNetwork) -> float:
    if column.unit == "pu":
        return network.case.base_mva
    if column.unit and not re.fullmatch("[kmg]?" + ("var" if column.is_reactive else "w"), column.unit):
        raise ModelError(f"{heading!r} must be in {'MVAr, kVAr' if column.is_reactive else 'MW, kW'} or p.u.")
    return _IN_MEGA[column.unit[:1] or "m"]


def _loads(header: list[str], rows: list[Row], separator: str, network: PowerNetwork) -> Loads:
    columns, keys = _columns(header), [key_of(without_units(heading)) for heading in header]
    lines, headings = [line for line, _ in rows], [header[column.place] for column in columns]
    values = numbers(
        [[cells[column.place] for _, cells in rows] for column in columns], headings, lines, separator
    )
    values *= [_in_mega(column, heading, network) for column, heading in zip(columns, headings, strict=True)]
    bus_place = next((place for place, key in enumerate(keys) if _BUS.fullmatch(key)), None)
    names = _names(header, keys, rows, columns, bus_place)
    if bus_place is None:
        buses = np.array([[column.bus for column in columns]])
    else:
        buses = np.array([[_bus(cells[bus_place], line)] for line, cells in rows])
    scenarios = {name: number for number, name in enumerate(dict.fromkeys(names))}
    if len(scenarios) * len(network.buses) > LIMITS.cells:
        raise ModelError(f"its scenarios times the case's buses are more than the limit of {LIMITS.cells:,}")
    kinds = np.array([column.is_reactive for column in columns], int)
    loads = _placed(values, kinds, np.array([[scenarios[name]] for name in names]), buses, lines, network)
    # A scenario's name that is mistyped in one row must not make two incomplete ones.
    missing = np.isnan(loads).all(axis=0)
    for scenario, place in np.argwhere(missing & ~missing.all(axis=0)):
        name, bus = list(scenarios)[scenario], network.buses.index[place]
        raise ModelError(f"the scenario {name!r} has no row for bus {bus}, as others do")
    P, Q = network.buses[["Pd", "Qd"]].to_numpy().T
    real = np.where(np.isnan(loads[0]), P, loads[0])
    followed = Q * np.divide(real, P, out=np.ones_like(real), where=P != 0)
    return Loads(real, np.where(np.isnan(loads[1]), followed, loads[1]), [name or "1" for name in scenarios])


def _names(
    header: list[str], keys: list[str], rows: list[Row], columns: list[_Column], bus_place: int | None
) -> list[str]:
    """Each row's scenario, from the columns that hold no load."""
    others = sorted(set(range(len(header))) - {bus_place} - {column.place for column in columns})
    for place in (place for place in others if _MODIFIER.fullmatch(keys[place])):
        if re.match("p|cos", keys[place]) or not all(_NEUTRAL.fullmatch(cells[place]) for _, cells in rows):
            raise ModelError(
                f"the column {header[place]!r} is not read. Work it into Pd and Qd, and remove it"
            )
    labels = [place for place in others if _SCENARIO.fullmatch(keys[place])]
    if bus_place is None:
        # A misspelt heading must not leave a bus with the case's load.
        for place in others:
            if re.search(r"\d", keys[place]) and keys[place] != "unnamed0":
                raise ModelError(f"{header[place]!r} is not a load's heading, such as Pd_1 or Qd_1")
    else:
        # In a long table, a name or an index belongs to the row.
        labels = [place for place in labels if keys[place] not in ("", "name", "label", "id", "index")]
        if not any(column.is_reactive for column in columns):
            for place in others:
                if keys[place].startswith(("q", "react")):
                    raise ModelError(f"{header[place]!r} may be the reactive load. Head it Qd, or remove it")
    names = [" ".join(cells[place] for place in labels).strip() for _, cells in rows]
    if bus_place is not None and any(names) and not all(names):
        raise ModelError(f"line {rows[names.index('')][0]} has no {header[labels[0]]}")
    if bus_place is None and (len(set(names)) < len(names) or not all(names)):
        return [f"{number} {name}".strip() for number, name in enumerate(names, 1)]
    return names


def _placed(
    values: Floats, kinds: Ints, scenarios: Ints, buses: Ints, lines: list[int], network: PowerNetwork
) -> Floats:
    """From (line, column) to (kind, scenario, bus), with NaN for what is not given."""
    places = network.buses.index.get_indexer(pd.Index(buses.ravel())).reshape(buses.shape)
    unknown = (places < 0) & ((values != 0) | ~np.isin(buses, network.case.buses.index))
    kinds, scenarios, buses, places = np.broadcast_arrays(kinds, scenarios, buses, places)
    for row, column in np.argwhere(unknown):
        raise ModelError(f"line {lines[row]}: {network.case.name} has no bus {buses[row, column]} in service")
    loads, kept = np.full((2, scenarios.max() + 1, len(network.buses)), np.nan), places >= 0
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
