"""Loads from a CSV file, as people and spreadsheets save it."""

import csv
import json
import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats
from ..network import Network

LARGEST_FILE = 256 * 2**20
_HEADER_LINES = 200
_BUS = re.compile(r"(bus|node)(i|id|no|nr|num|number)?")
_POWER = re.compile(
    r"(?:(?:bus|node)?(?P<before>\d+))?(?:(?P<P>pd?|pload|load|demand|(?:active|real)(?:power|load)?)"
    r"|(?P<Q>qd?|qload|reactive(?:power|load)?))?(?:(?:bus|node)?(?P<after>\d+))?(?P<unit>[kmg]?(?:w|var)|pu)?"
)
_BRACKETS = re.compile(r"[(\[](.*?)[)\]]")
_SCENARIO = re.compile(r"scenario.*|sample|case|snapshot|period|step|hour|time.*|date.*|name|label|id|index|")
_IN_MEGA = {"k": 1e-3, "m": 1.0, "g": 1e3, "w": 1e-6, "v": 1e-6}
#: By decimal mark. The other mark, a space or an apostrophe may group thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}

Row = tuple[int, list[str]]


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


def read_loads(path: str | PathLike[str], network: Network) -> Loads:
    """From the columns `scenario,bus,Pd,Qd`, or from a row for each scenario under `Pd_1,Qd_1,Pd_2,...`.

    A bus that the file leaves out keeps the case's load, and one with no Qd its power factor.
    """
    if (path := Path(path)).stat().st_size > LARGEST_FILE:
        raise ModelError(f"{path} is larger than {LARGEST_FILE >> 20} MB")
    content = path.read_bytes()
    try:
        return _loads(*_table(content.decode(json.detect_encoding(content), "replace")), network)
    except (ModelError, csv.Error) as error:
        raise ModelError(f"{path}: {error}") from None


def _key(heading: str) -> str:
    return re.sub(r"[^\w%]|_", "", heading.casefold())


def _columns(header: list[str]) -> list[_Column]:
    """Those of powers. In a table with a column of buses, each is for all of them."""
    is_long, found = any(_BUS.fullmatch(_key(heading)) for heading in header), []
    for place, heading in enumerate(header):
        whole = _POWER.fullmatch(_key(heading))
        if (match := whole or _POWER.fullmatch(_key(_BRACKETS.sub("", heading)))) is None:
            continue
        bus, unit = match["before"] or match["after"], match["unit"] or ""
        is_named = bool(match["P"] or match["Q"] or unit or _BUS.match(_key(heading)))
        if is_named and is_long == (bus is None):
            is_reactive = bool(match["Q"]) or (not match["P"] and unit.endswith("var"))
            unit = unit if whole else _key(" ".join(_BRACKETS.findall(heading)))
            found.append(_Column(place, is_reactive, None if is_long else int(bus), unit))
    return found


def _rows(lines: list[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = [re.sub(r" (?=[(\[])", "", " ".join(line.split())) for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _table(text: str) -> tuple[list[str], list[Row]]:
    """The header, and the rows of data below it."""
    if "\0" in text:
        raise ModelError("this is not a text file. Save it as CSV")
    lines = text.translate({0xA0: " ", 0x202F: " ", 0x2212: "-"}).splitlines()
    candidates = [
        (len(_columns(cells)), len(cells) > 1, -line, separator, cells)
        for separator in ",;\t| "
        for line, cells in _rows(lines[:_HEADER_LINES], separator)
    ]
    count, _, line, separator, header = max(candidates, key=lambda item: item[:3], default=(0, 0, 0, "", []))
    if not count:
        raise ModelError(
            "found no header. Give the columns bus,Pd,Qd, or a column for each load: Pd_1,Qd_1,Pd_2"
        )
    rows = [
        (number, cells)
        for number, cells in _rows(lines, separator)
        if number > -line and cells != header and not cells[0].startswith("#")
    ]
    # Totals and notes follow the data.
    while rows and (
        re.match(r"(grand )?totals?\b|sum\b", rows[-1][1][0], re.IGNORECASE)
        or (len(header) > 1 and not any(rows[-1][1][1:]) and re.search(r"[^\W\d]{2}.* ", rows[-1][1][0]))
    ):
        rows.pop()
    if not rows:
        raise ModelError("there are no loads below the header")
    width = max(place for place, heading in enumerate(header) if heading) + 1
    for number, cells in rows:
        if any(cells[len(header) :]) or len(cells) < width or (separator == "," and any(cells[width:])):
            raise ModelError(f"line {number} has {len(cells)} cells where the header has {width}")
    return header[:width], rows


def _numbers(rows: list[Row], columns: list[_Column], header: list[str]) -> Floats:
    """One decimal mark serves the whole file."""
    cells = [(line, row[column.place], header[column.place]) for line, row in rows for column in columns]
    misfits = {
        mark: [item for item in cells if not form.fullmatch(item[1])] for mark, form in _NUMBER.items()
    }
    mark = min(misfits, key=lambda mark: len(misfits[mark]))
    for line, cell, heading in misfits[mark]:
        cause = f"{cell[:40]!r} is not a number like the others" if cell else "the cell is empty"
        raise ModelError(f"line {line}, {heading}: {cause}")
    for line, cell, _ in () if any(misfits.values()) else cells:
        if "," in cell:
            raise ModelError(f"line {line}: {cell!r} may have a decimal comma or a thousands separator")
    plain = str.maketrans(mark, ".", " '’" + ".,".replace(mark, ""))
    values = np.array([cell.translate(plain) for _, cell, _ in cells], float)
    for place in np.flatnonzero(~np.isfinite(values)):
        raise ModelError(f"line {cells[place][0]}: {cells[place][1]!r} is too large")
    return values.reshape(len(rows), -1)


def _in_mega(column: _Column, heading: str, network: Network) -> float:
    if column.unit == "pu":
        return network.case.base_mva
    if column.unit and not re.fullmatch("[kmg]?" + ("var" if column.is_reactive else "w"), column.unit):
        raise ModelError(f"{heading!r} must be in {'MVAr, kVAr' if column.is_reactive else 'MW, kW'} or p.u.")
    return _IN_MEGA[column.unit[:1] or "m"]


def _loads(header: list[str], rows: list[Row], network: Network) -> Loads:
    columns, keys = _columns(header), [_key(_BRACKETS.sub("", heading)) for heading in header]
    values = _numbers(rows, columns, header) * [
        _in_mega(item, header[item.place], network) for item in columns
    ]
    bus_place = next((place for place, key in enumerate(keys) if _BUS.fullmatch(key)), None)
    others = sorted(set(range(len(header))) - {bus_place} - {column.place for column in columns})
    if bus_place is None:
        # A misspelt heading must not leave a bus with the case's load.
        for place in others:
            if re.search(r"\d", keys[place]) and keys[place] != "unnamed0":
                raise ModelError(f"{header[place]!r} is not a load's heading, such as Pd_1 or Qd_1")
    labels = [
        place for place in others if _SCENARIO.fullmatch(keys[place]) and (keys[place] or bus_place is None)
    ]
    if bus_place is not None:
        # In a long table, a name or an index belongs to the row.
        labels = [place for place in labels if keys[place] not in ("name", "label", "id", "index")]
        if not any(column.is_reactive for column in columns):
            for place in others:
                if keys[place].startswith(("q", "react")):
                    raise ModelError(f"{header[place]!r} may be the reactive load. Head it Qd, or remove it")
    names = [" ".join(cells[place] for place in labels).strip() for _, cells in rows]
    for (line, _), name in zip(rows, names, strict=True):
        if any(names) and not name and bus_place is not None:
            raise ModelError(f"line {line} has no {header[labels[0]]}")
    if bus_place is None and (len(set(names)) < len(names) or not all(names)):
        names = [f"{number} {name}".strip() for number, name in enumerate(names, 1)]
    scenarios = {name: number for number, name in enumerate(dict.fromkeys(names))}
    places = {int(bus): place for place, bus in enumerate(network.buses.index)}
    loads = np.full((2, len(scenarios), len(places)), np.nan)
    for (line, cells), name, row in zip(rows, names, values.tolist(), strict=True):
        for column, value in zip(columns, row, strict=True):
            bus = column.bus if bus_place is None else _bus(cells[bus_place], line)
            if bus not in places:
                if bus in network.case.buses.index and value == 0:
                    continue
                raise ModelError(f"line {line}: {network.case.name} has no bus {bus} in service")
            if not np.isnan(loads[at := (int(column.is_reactive), scenarios[name], places[bus])]):
                raise ModelError(
                    f"line {line}: bus {bus} has a second {'PQ'[column.is_reactive]}d. "
                    "Give it once for each value of a column headed scenario"
                )
            loads[at] = value
    # A scenario's name that is mistyped in one row must not make two incomplete ones.
    missing = np.isnan(loads).all(axis=0)
    for scenario, place in np.argwhere(missing & ~missing.all(axis=0)):
        name, bus = list(scenarios)[scenario], network.buses.index[place]
        raise ModelError(f"the scenario {name!r} has no row for bus {bus}, as others do")
    P, Q = network.buses[["Pd", "Qd"]].to_numpy().T
    real = np.where(np.isnan(loads[0]), P, loads[0])
    followed = Q * np.divide(real, P, out=np.ones_like(real), where=P != 0)
    return Loads(real, np.where(np.isnan(loads[1]), followed, loads[1]), [name or "1" for name in scenarios])


def _bus(cell: str, line: int) -> int:
    if (match := re.fullmatch(r"(?:bus[ _]?)?(\d{1,18})(?:[.,]0{1,2})?", cell, re.IGNORECASE)) is None:
        raise ModelError(f"line {line}: {cell[:40]!r} is not a bus's number")
    return int(match[1])
