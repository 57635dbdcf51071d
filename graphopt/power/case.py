"""MATPOWER cases, as tables in the file's own units."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..io.atomic import read_limited
from ..solvers.arrays import Bools, Floats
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
_MAY_BE_INFINITE = {"Vmax", "Qmax", "Qmin", "Pmax", "Pmin", "rateA", "rateB", "rateC", "angmin", "angmax"}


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
            return _Reader(Script(text)).case(Path(path).stem)
    except ModelError as error:
        raise ModelError(f"{path}, {error}" if str(error).startswith("line") else f"{path} {error}") from None


class _Reader:
    def __init__(self, script: Script) -> None:
        self._script = script
        # Version 1 returns its matrices one by one.
        self._prefix = "" if len(script.outputs) > 1 else f"{(script.outputs or ['mpc'])[0]}."

    def _matrix(self, name: str, width: int, required: bool = True) -> Floats:
        if (found := self._script.values.get(self._prefix + name)) is None and required:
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

    def _table(self, name: str) -> pd.DataFrame:
        columns = _COLUMNS[name].split()
        matrix = self._matrix(name, len(columns) - 2 * (name == "branch"))[:, : len(columns)]
        table = pd.DataFrame(
            np.pad(matrix, ((0, 0), (0, len(columns) - matrix.shape[1]))),
            np.arange(1, len(matrix) + 1),
            columns,
        )
        for column, values in table.items():
            self._refuse(
                name,
                values.isna() if column in _MAY_BE_INFINITE else ~np.isfinite(values),
                f"{column} is not a finite number",
            )
        return table

    def case(self, name: str) -> Case:
        base, buses, generators, branches = self._matrix("baseMVA", 1), *map(self._table, _COLUMNS)
        self._refuse(
            "baseMVA", base.size != 1 or not 0 < base.item() < np.inf, "baseMVA must be one positive number"
        )
        if buses.empty:
            raise ModelError("has no buses")
        self._refuse(
            "bus",
            (buses["id"] < 1) | (buses["id"] % 1 != 0) | (buses["id"] > 2**53),
            "a bus's id must be a positive whole number",
        )
        self._refuse("bus", buses["id"].duplicated(), "an earlier bus has this id")
        self._refuse(
            "bus", ~buses["type"].isin([1, 2, REFERENCE, ISOLATED]), "a bus's type must be 1, 2, 3 or 4"
        )
        self._refuse("gen", ~generators["bus"].isin(buses["id"]), "this generator's bus is not in the case")
        self._refuse(
            "branch",
            ~branches[["from_bus", "to_bus"]].isin(set(buses["id"])).all(axis=1),
            "a bus of this branch is not in the case",
        )
        running, closed = generators["status"] > 0, branches["status"] != 0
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
            buses.astype({"id": int, "type": int, "area": int}).set_index("id"),
            generators.astype({"bus": int}),
            branches.astype({"from_bus": int, "to_bus": int}),
            *self._costs(running.to_numpy()),
        )

    def _refuse_extensions(self, running: Bools) -> None:
        """What MATPOWER would solve for, and this model lacks."""
        self._refuse(
            "dcline", self._matrix("dcline", 3, required=False)[:, 2] > 0, "DC lines are not supported"
        )
        for name in "A", "N":
            self._refuse(
                name,
                len(self._matrix(name, 1, required=False)) > 0,
                "constraints and costs of the user's are not supported",
            )
        if (generators := self._matrix("gen", 0)).shape[1] >= 16:
            self._refuse(
                "gen",
                running & (generators[:, 10] != generators[:, 11]),
                "PQ capability curves are not supported",
            )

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
