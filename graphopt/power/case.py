"""MATPOWER cases, as tables in the file's own units."""

import warnings
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..io.atomic import read_limited
from ..solvers.arrays import Bools, Floats
from .extensions import ACCOUNTED_FOR, CURRENT_RATINGS, EXTENSIONS, cuts_capability
from .matlab import Script

LARGEST_FILE = 64 * 2**20
LONGEST_COST = 1000
REFERENCE, ISOLATED = 3, 4
#: The columns that are read, of which the last two of a branch may be missing.
_COLUMNS = {
    "bus": "id type Pd Qd Gs Bs area Vm Va baseKV zone Vmax Vmin",
    "gen": "bus Pg Qg Qmax Qmin Vg mBase status Pmax Pmin",
    "branch": "from_bus to_bus r x b rateA rateB rateC tap shift status angmin angmax",
}
_MAY_BE_INFINITE = {"Vmax", "Qmax", "Qmin", "Pmax", "Pmin", "rateA", "angmin", "angmax"}
#: The optimal power flow does not depend on these, except on the angle of a reference bus.
_UNUSED = {"area", "Vm", "Va", "baseKV", "zone", "Pg", "Qg", "Vg", "mBase", "rateB", "rateC"}
#: In version 1, a branch has this many columns of data.
_BRANCH_COLUMNS_1 = 11
#: With saved flows it has at least this many.
_SOLVED_BRANCH_COLUMNS_1 = 15
#: A file that states no version is of version 2 if a generator has this many columns.
_GENERATOR_COLUMNS_2 = 21
#: Ids beyond this are not exact as floats.
_LARGEST_ID = 2**53


class Cost(NamedTuple):
    """In $/h of MW or MVAr: a polynomial with the highest power first, or the largest of some lines."""

    coefficients: tuple[float, ...] = ()
    #: Slopes and intercepts.
    lines: tuple[tuple[float, float], ...] = ()

    def at(self, power: float) -> float:
        if self.lines:
            return max(slope * power + intercept for slope, intercept in self.lines)
        return float(np.polyval(self.coefficients, power))


@dataclass(frozen=True, eq=False)
class Case:
    """The tables have MATPOWER's columns. Buses are indexed by id, and the others by their rows from 1."""

    name: str
    base_mva: float
    buses: pd.DataFrame
    generators: pd.DataFrame
    branches: pd.DataFrame
    #: For each generator, or none at all.
    costs: list[Cost]
    reactive_costs: list[Cost]

    def __repr__(self) -> str:
        counts = (f"{len(getattr(self, name))} {name}" for name in ("buses", "generators", "branches"))
        return f"Case({self.name}: {', '.join(counts)})"


def read_case(path: str | PathLike[str]) -> Case:
    """A file that cannot be read exactly is refused, with the line and the cause."""
    # Only comments and names have other characters than ASCII.
    text = read_limited(path, LARGEST_FILE).decode("utf-8-sig", "replace")
    try:
        with np.errstate(all="ignore"):
            reader = _Reader(Script(text), CURRENT_RATINGS.findall(text))
            case = reader.case(Path(path).stem)
    except ModelError as error:
        raise ModelError(f"{path}, {error}" if str(error).startswith("line") else f"{path} {error}") from None
    if unread := reader.unread_tables():
        warnings.warn(
            f"{path}: as in MATPOWER's own OPF, these are not used: {', '.join(unread)}", stacklevel=2
        )
    return case


class _Reader:
    def __init__(self, script: Script, current_ratings: list[str]) -> None:
        self._script = script
        self._extensions = EXTENSIONS | dict.fromkeys(current_ratings, EXTENSIONS["branch_currents"])
        # Version 1 returns its matrices one by one.
        self._prefix = "" if len(script.outputs) > 1 else f"{(script.outputs or ['mpc'])[0]}."

    def _matrix(self, name: str, width: int, required: bool = True) -> Floats:
        failures = self._script.failures
        for spoilt in {self._prefix + name, self._prefix.rstrip(".")} & failures.keys():
            raise failures[spoilt]
        if (found := self._script.values.get(self._prefix + name)) is None and required:
            for failure in failures.values():
                raise failure
            raise ModelError(f"does not set {self._prefix}{name}, so it is not a MATPOWER case")
        if found is None or (isinstance(found, np.ndarray) and not found.size):
            return np.empty((0, width))
        if not isinstance(found, np.ndarray) or found.shape[1] < width:
            self._refuse(name, np.ones(1, bool), f"{name} must be a matrix with {width} columns or more")
        return np.asarray(found)

    def _refuse(self, name: str, rows: Any, cause: str) -> None:
        """Raise an error for the first of the marked rows."""
        for row in np.flatnonzero(rows).tolist():
            lines = self._script.lines.get(self._prefix + name, [1])
            raise ModelError(f"line {lines[row + 1] if row + 1 < len(lines) else lines[0]}: {cause}")

    def _is_version_1(self) -> bool:
        """Return what MATPOWER's loadcase decides."""
        version = self._script.values.get(self._prefix + "version")
        if version is None:
            return not self._prefix or self._matrix("gen", 0).shape[1] < _GENERATOR_COLUMNS_2
        return isinstance(version, str) and version == "1"

    def _table(self, name: str) -> pd.DataFrame:
        columns = _COLUMNS[name].split()
        matrix = self._matrix(name, len(columns) - 2 * (name == "branch"))
        if name == "branch" and matrix.shape[1] >= _SOLVED_BRANCH_COLUMNS_1 and self._is_version_1():
            # Its saved flows stand where version 2 has the limits on angles.
            matrix = matrix[:, :_BRANCH_COLUMNS_1]
        matrix = matrix[:, : len(columns)]
        padded = np.pad(matrix, ((0, 0), (0, len(columns) - matrix.shape[1])))
        return pd.DataFrame(padded, np.arange(1, len(matrix) + 1), columns)

    def _in_service(self, name: str, table: pd.DataFrame, ends: list[str], buses: pd.DataFrame) -> Any:
        """Mark the generators or the branches that are in service, and check those."""
        self._refuse(name, table["status"].isna(), "status is not a finite number")
        is_on = table["status"] > 0 if name == "gen" else table["status"] != 0
        unknown = "this generator's bus" if name == "gen" else "a bus of this branch"
        self._refuse(
            name, is_on & ~table[ends].isin(set(buses["id"])).all(axis=1), f"{unknown} is not in the case"
        )
        is_on &= table[ends].isin(set(buses["id"][buses["type"] != ISOLATED])).all(axis=1)
        self._check_numbers(name, table, is_on)
        return is_on

    def _check_numbers(self, name: str, table: pd.DataFrame, in_service: Any) -> None:
        for column in (column for column in table if column not in _UNUSED):
            bad = table[column].isna() if column in _MAY_BE_INFINITE else ~np.isfinite(table[column])
            self._refuse(name, in_service & bad, f"{column} is not a finite number")

    def case(self, name: str) -> Case:
        base, buses, generators, branches = self._matrix("baseMVA", 1), *map(self._table, _COLUMNS)
        self._refuse(
            "baseMVA", base.size != 1 or not 0 < base.item() < np.inf, "baseMVA must be one positive number"
        )
        if buses.empty:
            raise ModelError("has no buses")
        self._refuse(
            "bus",
            (buses["id"] < 1) | (buses["id"] % 1 != 0) | (buses["id"] > _LARGEST_ID),
            "a bus's id must be a positive whole number",
        )
        self._refuse("bus", buses["id"].duplicated(), "an earlier bus has this id")
        self._refuse(
            "bus", ~buses["type"].isin([1, 2, REFERENCE, ISOLATED]), "a bus's type must be 1, 2, 3 or 4"
        )
        self._check_numbers("bus", buses, buses["type"] != ISOLATED)
        has_angle = np.isfinite(buses["Va"])
        self._refuse("bus", (buses["type"] == REFERENCE) & ~has_angle, "Va is not a finite number")
        # Any bus may come to be an island's reference.
        buses["Va"] = buses["Va"].where(has_angle, 0.0)
        running = self._in_service("gen", generators, ["bus"], buses)
        closed = self._in_service("branch", branches, ["from_bus", "to_bus"], buses)
        self._refuse(
            "branch", closed & (branches["r"] == 0) & (branches["x"] == 0), "this branch has no impedance"
        )
        self._refuse(
            "branch",
            closed & (branches["from_bus"] == branches["to_bus"]),
            "this branch joins a bus to itself",
        )
        self._refuse("branch", closed & (branches["rateA"] < 0), "this branch has a negative rating")
        self._refuse_extensions(running.to_numpy())
        return Case(
            name,
            float(base.item()),
            _with_integers(buses, "id", "type", "area").set_index("id"),
            _with_integers(generators, "bus"),
            _with_integers(branches, "from_bus", "to_bus"),
            *self._costs(running.to_numpy()),
        )

    def _fields(self) -> dict[str, Any]:
        """Return the case's fields by name. One that could not be read is None."""
        everything = self._script.values | dict.fromkeys(self._script.failures)
        return {
            name.removeprefix(self._prefix): value
            for name, value in everything.items()
            if self._prefix and name.startswith(self._prefix)
        }

    def _refuse_extensions(self, running: Bools) -> None:
        """What the file's own tool would solve for, and this model lacks."""
        for name, table in self._fields().items():
            if extension := self._extensions.get(name.partition(".")[0]):
                cause = f"{extension.what} are not supported, and {self._prefix}{name} has some"
                self._refuse(name, extension.rows_in_effect(table), cause)
        if (generators := self._matrix("gen", 0)).shape[1] >= 16:
            self._refuse(
                "gen", running & cuts_capability(generators), "PQ capability curves are not supported"
            )

    def unread_tables(self) -> list[str]:
        """Return the names of the matrices that are unknown here, or that MATPOWER uses only if asked."""
        return [
            self._prefix + name
            for name, table in self._fields().items()
            if table is None or (isinstance(table, np.ndarray) and table.size > 1 and table.any())
            if not (name in self._extensions or ACCOUNTED_FOR.fullmatch(name))
        ]

    def _costs(self, running: Bools) -> tuple[list[Cost], list[Cost]]:
        matrix, count = self._matrix("gencost", 4, required=False), len(running)
        self._refuse(
            "gencost",
            len(matrix) not in (0, count, 2 * count),
            f"gencost has {len(matrix)} rows for {count} generators",
        )
        costs = []
        for row, (model, _, _, size, *numbers) in enumerate(matrix.tolist()):
            try:
                costs.append(_cost(model, size, numbers) if running[row % count] else Cost())
            except ModelError as error:
                self._refuse("gencost", np.arange(row + 1) == row, str(error))
        return costs[:count], costs[count:]


def _with_integers(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Where a number does not matter, it may be NaN, which becomes 0."""
    return table.assign(
        **{name: table[name].where(table[name].abs() <= _LARGEST_ID, 0).astype(int) for name in columns}
    )


def _cost(model: float, size: float, numbers: list[float]) -> Cost:
    if model not in (1, 2):
        raise ModelError("a cost's model must be 1 or 2")
    if not ((3 - model) * size <= len(numbers) and size % 1 == 0 and size >= 2 * (model == 1)):
        raise ModelError(
            f"this cost does not have {size:g} {'points, and at least 2' if model == 1 else 'coefficients'}"
        )
    if size > LONGEST_COST:
        raise ModelError(f"this cost has more than the limit of {LONGEST_COST:,} points or coefficients")
    if not np.isfinite(used := numbers[: int((3 - model) * size)]).all():
        raise ModelError("a cost is not a finite number")
    if model == 2:
        return Cost(tuple(used))
    powers, prices = np.array(used[::2]), np.array(used[1::2])
    if (np.diff(powers) <= 0).any():
        raise ModelError("the points of a piecewise-linear cost must be in rising order of power")
    slopes = np.diff(prices) / np.diff(powers)
    intercepts = prices[:-1] - slopes * powers[:-1]
    if not np.isfinite([slopes, intercepts]).all():
        raise ModelError("a piece of this cost is too steep")
    # The largest of the lines must pass through every point, to within the rounding of a file's figures.
    if ((slopes[:, None] * powers + intercepts[:, None]).max(axis=0) - prices).max() > 1e-6 * np.abs(
        prices
    ).max():
        raise ModelError("this piecewise-linear cost is not convex")
    return Cost(lines=tuple(zip(slopes.tolist(), intercepts.tolist(), strict=True)))
