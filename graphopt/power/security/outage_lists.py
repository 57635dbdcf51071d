"""A user's list of outages: a CSV table, or MATPOWER's change table."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

import numpy as np

from ...errors import ModelError
from ...io.footers import PLAIN_TOTAL
from ...io.layout import Table, TableKind, read_table
from ...io.tables import EMPTY, TableLimits, key_of, without_units
from ..case import Case
from ..files.formats import opened
from ..files.matfile import MatFile
from ..files.workspace import Workspace
from ..sources import DC_LINE, GENERATOR

#: An element, such as "branch", and its row in the case, from 1.
type Device = tuple[str, int]
#: The case's table for each element that can fail.
TABLES = {"branch": "branches", GENERATOR: "generators", DC_LINE: "dc_lines"}
LIMITS = TableLimits(size=32 * 2**20, lines=1_000_000, line_length=20_000, columns=1000, cells=8_000_000)

_ELEMENTS = {
    "branch": "branch(es)?|lines?|transformers?|trafos?|xfmrs?",
    GENERATOR: "generators?|gens?|units?|machines?",
    DC_LINE: "(hv)?dc(lines?|links?)?",
}
_NUMBER = "(number|no|nr|num|id|row|index|idx)"
#: By the part that a column plays, its headings.
_HEADINGS = {
    **{element: f"({words}){_NUMBER}?s?" for element, words in _ELEMENTS.items()},
    "label": f"(outage|contingency|ctg|event)(name|label|{_NUMBER})?|label",
    "element": "(element|device|equipment|component)(type|kind)?|type|kind",
    "number": f"(element|device|equipment|component)?{_NUMBER}",
    "from": f"from(bus)?{_NUMBER}?|fbus|busfrom",
    "to": f"to(bus)?{_NUMBER}?|tbus|busto",
    "circuit": f"(circuit|ckt){_NUMBER}?",
    "name": "name",
}
#: Such a column may mean that some rows do not count, or that they do something else.
_MODIFIER = re.compile("status|action|active|enabled|skip|include|inservice|chgtype|newval")
#: By MATPOWER's code for a table: the element, and the column of its status.
_CHANGED = {2: (GENERATOR, 8), 3: ("branch", 11)}
#: Its codes for replacing a value and for scaling it.
_REPLACED, _SCALED = 1, 2


def read_outages(path: str | PathLike[str], case: Case) -> dict[str, list[Device]]:
    """Read a list of outages.

    Args:
        path: A .m or .mat file holds MATPOWER's change table. Any other is a table with the columns
            `element,number`, or `from_bus,to_bus`, or any of `branches,generators,dc_lines`. Rows with the
            same `outage` fail together.
        case: The case whose devices it names.

    Returns:
        By each outage's label, the devices that fail together, such as `[("branch", 3), ("generator", 1)]`.

    Raises:
        ModelError: If a row is unclear or names an unknown device. The message gives its line.
    """
    outages = defaultdict(list)
    if Path(path).suffix.lower() in (".m", ".mat"):
        with opened(path) as workspace:
            rows = list(_changes(workspace, case))
    else:
        with read_table(path, TableKind(LIMITS, _known_places, gaps=True, is_list=True)) as table:
            rows = list(_rows(table, case))
            _refuse_near_twins(label for label, _ in rows)
    for label, device in rows:
        outages[label].append(device)
    return dict(outages)


def _refuse_near_twins(labels: Iterable[str]) -> None:
    """A slip in a label would split an outage into smaller ones, which are easier to survive."""
    spellings: dict[str, str] = {}
    for label in labels:
        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if first != label:
            raise ModelError(
                f"{first!r} and {label!r} may be one outage or two. Spell them alike, or rename one"
            )


def _changes(workspace: Workspace, case: Case) -> Iterator[tuple[str, Device]]:
    is_alone = len(workspace.outputs) == 1 or not isinstance(workspace, MatFile)
    name = workspace.outputs[0] if workspace.outputs and is_alone else "chgtab"
    labels, _, codes, rows, columns, changes, values = workspace.required(name, 7, "a change table").T[:7]
    is_outage = np.zeros(len(codes), bool)
    for code, (element, status) in _CHANGED.items():
        is_outage |= (
            (codes == code) & (columns == status) & np.isin(changes, [_REPLACED, _SCALED]) & (values == 0)
        )
        is_known = np.isin(rows, getattr(case, TABLES[element]).index)
        workspace.refuse(name, (codes == code) & ~is_known, f"this row names no one {element} of {case.name}")
    workspace.refuse(name, ~is_outage, "this change is no outage. It must set BR_STATUS or GEN_STATUS to 0")
    workspace.refuse(name, ~np.isfinite(labels), "the label is not a finite number")
    for label, code, row in zip(labels.tolist(), codes.tolist(), rows.tolist(), strict=True):
        yield f"{label:.15g}", (_CHANGED[int(code)][0], int(row))


def _part_of(text: str, patterns: dict[str, str]) -> str | None:
    key = key_of(without_units(text))
    return next((part for part, pattern in patterns.items() if re.fullmatch(pattern, key)), None)


def _known_places(header: list[str]) -> list[int]:
    return [place for place, heading in enumerate(header) if _part_of(heading, _HEADINGS)]


def _rows(table: Table, case: Case) -> Iterator[tuple[str, Device]]:
    places = defaultdict(list)
    for place, heading in enumerate(table.header):
        if _MODIFIER.fullmatch(key_of(heading)):
            raise ModelError(
                f"the column {heading!r} is not read. Keep the rows that are outages, and remove it"
            )
        places[_part_of(heading, _HEADINGS)].append(place)
    # Of several columns such as "id" and "number", it is unclear which one names the device.
    for part in {"label", "element", "number", "from", "to", "circuit"} & places.keys():
        if len(places[part]) > 1:
            raise ModelError(
                f"{' and '.join(repr(table.header[at]) for at in places[part])} mean the same. Keep one"
            )
    has_lists, has_ends = bool(places.keys() & TABLES), {"from", "to"} <= places.keys()
    if not (has_lists or has_ends or {"element", "number"} <= places.keys()):
        raise ModelError(
            "found no header. Give the columns element,number or from_bus,to_bus or branches,generators"
        )
    if not table.rows:
        raise ModelError("there are no outages below the header")
    between = defaultdict(list)
    for number, *ends in case.branches[["from_bus", "to_bus"]].itertuples(name=None):
        between[tuple(sorted(ends))].append(number)
    for line, cells in zip(table.lines, table.rows, strict=True):
        row = {
            part: " ".join(cells[at] for at in found if cells[at].lower() not in EMPTY)
            for part, found in places.items()
            if part
        }
        try:
            if PLAIN_TOTAL.fullmatch(cells[0]):
                raise ModelError(f"{cells[0]!r} may be a total. Rename or remove it")
            devices = _devices(row, between)
            for element, number in devices:
                if not 1 <= number <= len(getattr(case, TABLES[element])):
                    raise ModelError(f"{case.name} has no {element} {number}. They go by their rows, from 1")
            if "label" in row and not row["label"]:
                raise ModelError(f"the cell under {table.header[places['label'][0]]!r} is empty")
        except ModelError as error:
            raise ModelError(f"line {line}: {error}") from None
        label = (
            row.get("label")
            or row.get("name")
            or " + ".join(f"{element} {number}" for element, number in devices)
        )
        yield from ((label, device) for device in devices)


def _devices(row: dict[str, str], between: dict[tuple[int, ...], list[int]]) -> list[Device]:
    """Return those that a row names. `between` has the numbers of the branches by their two buses."""
    devices = [(element, number) for element in TABLES for number in _numbers(row.get(element, ""))]
    element = _part_of(row.get("element") or "branch", _ELEMENTS)
    if element is None:
        raise ModelError(f"{row['element'][:40]!r} is not a branch, a generator or a dc_line")
    if row.get("element"):
        devices += [(element, number) for number in _numbers(row.get("number", ""))]
    if ends := sorted(_numbers(f"{row.get('from', '')} {row.get('to', '')}")) if element == "branch" else []:
        parallel = between.get(tuple(ends), [])
        if not parallel:
            raise ModelError(f"no branch joins the buses {' and '.join(map(str, ends))}")
        if named := [number for kind, number in devices if kind == "branch"]:
            if not set(named) <= set(parallel):
                raise ModelError(f"branch {named[0]} does not join the buses {ends[0]} and {ends[1]}")
        else:
            circuits = _numbers(row.get("circuit", "")) or [1] * (len(parallel) == 1)
            if not circuits or not 1 <= min(circuits) <= max(circuits) <= len(parallel):
                raise ModelError(
                    f"the buses {ends[0]} and {ends[1]} are joined by {len(parallel)} branches. "
                    f"Say which fails in a column circuit, from 1 to {len(parallel)}"
                )
            devices += [("branch", parallel[circuit - 1]) for circuit in circuits]
    if not devices:
        raise ModelError("this row names no device")
    return devices


def _numbers(cell: str) -> list[int]:
    """Return the whole numbers in a cell. A spreadsheet may have written 7 as 7.0 or as 7,00."""
    parts = re.findall(r"(?:[eE]\+|[^\s;+,])+", re.sub(r"(?<=\d)[.,]0{1,2}(?![\d.,])", "", cell))
    if re.search(r"\d,\d", cell) and len(parts) > 1:
        raise ModelError(f"{cell[:40]!r} may be one number or several. Separate them with spaces")
    for part in parts:
        if not (re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d+)?", part) and float(part).is_integer()):
            raise ModelError(f"{part[:40]!r} is not a whole number")
    return [int(float(part)) for part in parts]
