"""Scenarios from a CSV file: a table of loads, with further columns that hold for a whole scenario."""

import re
from os import PathLike

import numpy as np

from ...errors import ModelError
from ...io.layout import Measure, Table, TableKind, read_table
from ...io.tables import key_of, without_units
from ...io.units import KNOWN, bracketed, unit_of
from ...solvers.arrays import Floats, Ints
from ..loads import LIMITS, load_places, loads_in
from ..network import PowerNetwork
from .scenarios import PowerScenarios, arrays_of

_PROBABILITY = re.compile(r"(?P<share>prob(ability)?)(?P<percent>%|pct|percent)?|weight")
#: Such as Pmax_3, gen 3 or Pmax_gen3_MW. A name such as wind_3 may well count the farms, and is not taken.
_AVAILABLE = re.compile(
    r"(?=.*[^\d_])(pmax|avail(able)?)?(gen(erator)?)?(?<=\D)(?P<number>\d{1,9})(pmax|avail(able)?)?(?P<unit>[kmg]?w|pu)?"
)


def read_scenarios(path: str | PathLike[str], network: PowerNetwork) -> PowerScenarios:
    """Read loads as `read_loads` does, with the optional columns `probability` and `Pmax_N`.

    `Pmax_N` has the MW that the renewable generator in row N of the case could give. A `weight` in place of a
    `probability` is divided by its sum. Where a scenario has several rows, each repeats these columns.

    Raises:
        ModelError: If the file is unclear, or does not fit the network. The message gives the place.
    """
    with read_table(path, TableKind(LIMITS, _measured, gaps=False)) as table:
        chances, available = (_matches(table.header, pattern) for pattern in (_PROBABILITY, _AVAILABLE))
        if len(chances) > 1:
            raise ModelError(
                f"{' and '.join(repr(table.header[at]) for at in chances)} mean the same. Keep one"
            )
        numbers = [int(found["number"]) for found in available.values()]
        if len(set(numbers)) < len(numbers):
            raise ModelError(f"generator {max(numbers, key=numbers.count)} has two columns")
        measures = [
            Measure(at, table.header[at], found["unit"] or "", KNOWN["mw"]) for at, found in available.items()
        ]
        measures += [Measure(at, table.header[at], "", None) for at in chances]
        loads, scenarios, values = loads_in(table, network, measures)
        columns = list(_by_scenario(table, measures, values, scenarios).T)
        probabilities = None
        for at, found in chances.items():
            is_percent = found["percent"] or KNOWN["%"] in map(unit_of, bracketed(table.header[at]))
            whole = (100 if is_percent else 1) if found["share"] else columns[-1].sum() or 1
            probabilities = columns.pop() / whole
        read = PowerScenarios(
            loads.Pd, loads.Qd, dict(zip(numbers, columns, strict=True)), probabilities, loads.names
        )
        # An error here gets the file's name.
        arrays_of(read, network)
        return read


def _matches(header: list[str], pattern: re.Pattern[str]) -> dict[int, re.Match[str]]:
    found = (pattern.fullmatch(key_of(without_units(heading))) for heading in header)
    return {place: match for place, match in enumerate(found) if match}


def _measured(header: list[str]) -> list[int]:
    return sorted({*load_places(header), *_matches(header, _PROBABILITY), *_matches(header, _AVAILABLE)})


def _by_scenario(table: Table, measures: list[Measure], values: Floats, scenarios: Ints) -> Floats:
    """Return each scenario's first row of values, which its others must repeat."""
    firsts = values[np.unique(scenarios, return_index=True)[1]]
    for row, column in np.argwhere(values != firsts[scenarios]):
        raise ModelError(
            f"line {table.lines[row]}: {measures[column].name!r} differs from the scenario's first row"
        )
    return firsts
