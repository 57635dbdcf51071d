"""MATPOWER cases, as tables in the file's own units."""

import warnings
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ModelError
from ..solvers.arrays import Bools, Floats
from .costs import Cost, cost_of
from .files.extensions import ACCOUNTED_FOR, CURRENT_RATINGS, EXTENSIONS
from .files.formats import opened
from .files.matlab import Script
from .files.workspace import Workspace

#: MATPOWER's types of bus.
PQ, PV, REFERENCE, ISOLATED = 1, 2, 3, 4
#: The columns that are read, of which the last two of a branch may be missing.
_COLUMNS = {
    "bus": "id type Pd Qd Gs Bs area Vm Va baseKV zone Vmax Vmin",
    "gen": "bus Pg Qg Qmax Qmin Vg mBase status Pmax Pmin",
    "branch": "from_bus to_bus r x b rateA rateB rateC tap shift status angmin angmax",
    "dcline": "from_bus to_bus status Pf Pt Qf Qt Vf Vt Pmin Pmax QminF QmaxF QminT QmaxT loss0 loss1",
}
#: The next columns of a generator, which a file may leave out.
_CURVE_COLUMNS = ["Pc1", "Pc2", "Qc1min", "Qc1max", "Qc2min", "Qc2max"]
_RAMP_COLUMNS = ["ramp_agc", "ramp_10", "ramp_30"]
#: pandapower saves each of these beside the branches, unless it is zero.
FURTHER_BRANCH_COLUMNS = ["g", "r_asym", "x_asym", "g_asym", "b_asym"]
#: In its table of buses, these hold the shares of load with a constant current or impedance.
_VOLTAGE_DEPENDENCE_COLUMNS = [13, 14, 16, 17]
_NOUNS = {"gen": "generator", "branch": "branch", "dcline": "DC line"}
_MAY_BE_INFINITE = {"Vmax", "Qmax", "Qmin", "Pmax", "Pmin", "rateA", "angmin", "angmax"}
_MAY_BE_INFINITE |= {"QminF", "QmaxF", "QminT", "QmaxT"}
#: The optimal power flow does not depend on these, except on the angle of a reference bus.
_UNUSED = {"area", "Vm", "Va", "baseKV", "zone", "Pg", "Qg", "Vg", "mBase", "rateB", "rateC"}
_UNUSED |= {"Pf", "Pt", "Qf", "Qt", "Vf", "Vt"}
#: In version 1, a branch has this many columns of data.
_BRANCH_COLUMNS_1 = 11
#: With saved flows it has at least this many.
_SOLVED_BRANCH_COLUMNS_1 = 15
#: A file that states no version is of version 2 if a generator has this many columns.
_GENERATOR_COLUMNS_2 = 21
#: Ids beyond this are not exact as floats.
_LARGEST_ID = 2**53


def _empty(columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame(columns=columns, dtype=float)


@dataclass(frozen=True, eq=False)
class Case:
    """A power system, as `read_case` gives it. Its tables can be edited before they go to a solver.

    They have MATPOWER's columns and units. Buses are indexed by id, and the others by their rows from 1.
    """

    name: str
    base_mva: float
    buses: pd.DataFrame
    generators: pd.DataFrame
    branches: pd.DataFrame
    #: For each generator, or none at all.
    costs: list[Cost]
    reactive_costs: list[Cost]
    dc_lines: pd.DataFrame = field(default_factory=lambda: _empty(_COLUMNS["dcline"].split()))
    #: Of the flow at the from end, for each DC line or none at all.
    dc_line_costs: list[Cost] = field(default_factory=list)
    #: By generator, for those that have one: the least and the most Q at each of two real powers.
    capability_curves: pd.DataFrame = field(default_factory=lambda: _empty(_CURVE_COLUMNS))
    #: By generator, for those that state any: in MW a minute, MW in 10 minutes and MW in 30 minutes.
    ramps: pd.DataFrame = field(default_factory=lambda: _empty(_RAMP_COLUMNS))

    def __repr__(self) -> str:
        counts = [f"{len(getattr(self, name))} {name}" for name in ("buses", "generators", "branches")]
        if count := len(self.dc_lines):
            counts.append(f"{count} DC line{'s' * (count > 1)}")
        return f"Case({self.name}: {', '.join(counts)})"


def read_case(path: str | PathLike[str]) -> Case:
    """Read a MATPOWER case of version 1 or 2. Nothing in the file is run.

    Args:
        path: A .m or .mat file.

    Raises:
        ModelError: If the file cannot be read exactly, or has devices that the model lacks. The message
            names the line or the row.
    """
    with opened(path) as workspace:
        reader = _Reader(workspace)
        case = reader.case(Path(path).stem)
    if unread := reader.unread_tables():
        warnings.warn(
            f"{path}: as in MATPOWER's own OPF, these are not used: {', '.join(unread)}", stacklevel=2
        )
    return case


def as_case(case: Case | str | PathLike[str]) -> Case:
    """Return a case as it is, or else read it from its file."""
    return case if isinstance(case, Case) else read_case(case)


def _prefix_of(workspace: Workspace) -> str:
    """Return what the names of the case's matrices start with. Version 1 gives them one by one."""
    if isinstance(workspace, Script):
        return "" if len(workspace.outputs) > 1 else f"{(workspace.outputs or ['mpc'])[0]}."
    cases = [name for name in workspace.outputs if f"{name}.bus" in workspace.values]
    if len(cases) > 1 and "mpc" not in cases:
        raise ModelError(f"holds the cases {', '.join(cases)}. Save one of them alone, or name it mpc")
    if len(cases) == 1:
        return f"{cases[0]}."
    return "" if not cases and "bus" in workspace.values else "mpc."


class _Reader:
    """Turns a file's variables into a `Case`, and names the place of any that it must refuse."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._prefix = workspace, _prefix_of(workspace)
        current_ratings = CURRENT_RATINGS.findall(workspace.text) if isinstance(workspace, Script) else []
        self._extensions = EXTENSIONS | dict.fromkeys(current_ratings, EXTENSIONS["branch_currents"])

    def _matrix(self, name: str, width: int, required: bool = True) -> Floats:
        if required:
            return self._workspace.required(self._prefix + name, width, "a MATPOWER case")
        found = self._workspace.matrix(self._prefix + name, width)
        return np.empty((0, width)) if found is None else found

    def _refuse(self, name: str, rows: Any, cause: str) -> None:
        self._workspace.refuse(self._prefix + name, rows, cause)

    def _is_version_1(self) -> bool:
        """Return what MATPOWER's loadcase decides."""
        version = self._workspace.values.get(self._prefix + "version")
        if version is None:
            is_script = isinstance(self._workspace, Script)
            return (is_script and not self._prefix) or self._matrix("gen", 0).shape[1] < _GENERATOR_COLUMNS_2
        return isinstance(version, str) and version == "1"

    def _table(self, name: str) -> pd.DataFrame:
        columns = _COLUMNS[name].split()
        matrix = self._matrix(name, len(columns) - 2 * (name == "branch"))
        if name == "branch" and matrix.shape[1] >= _SOLVED_BRANCH_COLUMNS_1 and self._is_version_1():
            # Its saved flows stand where version 2 has the limits on angles.
            matrix = matrix[:, :_BRANCH_COLUMNS_1]
        return _frame(matrix, columns)

    def _in_service(self, name: str, table: pd.DataFrame, ends: list[str], buses: pd.DataFrame) -> Any:
        """Mark the generators, the branches or the DC lines that are in service, and check those."""
        self._refuse(name, table["status"].isna(), "status is not a finite number")
        is_on = table["status"] != 0 if name == "branch" else table["status"] > 0
        unknown = "this generator's bus" if name == "gen" else f"a bus of this {_NOUNS[name]}"
        sites = table[ends].to_numpy()
        self._refuse(name, is_on & ~np.isin(sites, buses["id"]).all(axis=1), f"{unknown} is not in the case")
        is_on &= ~np.isin(sites, buses["id"][buses["type"] == ISOLATED]).any(axis=1)
        self._check_numbers(name, table, is_on)
        if len(ends) == 2:
            is_loop = table["from_bus"] == table["to_bus"]
            self._refuse(name, is_on & is_loop, f"this {_NOUNS[name]} joins a bus to itself")
        return is_on

    def _check_numbers(self, name: str, table: pd.DataFrame, in_service: Any) -> None:
        in_service = np.asarray(in_service)
        for column, values in zip(table, table.to_numpy().T, strict=True):
            if column not in _UNUSED:
                is_bad = np.isnan(values) if column in _MAY_BE_INFINITE else ~np.isfinite(values)
                self._refuse(name, in_service & is_bad, f"{column} is not a finite number")

    def case(self, name: str) -> Case:
        base = self._matrix("baseMVA", 1)
        self._refuse(
            "baseMVA", base.size != 1 or not 0 < base.item() < np.inf, "baseMVA must be one positive number"
        )
        buses, generators = self._buses(), self._table("gen")
        running = self._in_service("gen", generators, ["bus"], buses).to_numpy()
        branches, (dc_lines, dc_line_costs) = self._branches(buses), self._dc_lines(buses)
        self._refuse_extensions()
        costs = self._costs("gencost", running, "generators", most_sets=2)
        return Case(
            name,
            float(base.item()),
            _with_integers(buses, "id", "type", "area").set_index("id"),
            _with_integers(generators, "bus"),
            _with_integers(branches, "from_bus", "to_bus"),
            costs[: len(running)],
            costs[len(running) :],
            _with_integers(dc_lines, "from_bus", "to_bus"),
            dc_line_costs,
            *self._curves_and_ramps(running),
        )

    def _buses(self) -> pd.DataFrame:
        if (buses := self._table("bus")).empty:
            raise ModelError("has no buses")
        self._refuse(
            "bus",
            (buses["id"] < 1) | (buses["id"] % 1 != 0) | (buses["id"] > _LARGEST_ID),
            "a bus's id must be a positive whole number",
        )
        self._refuse("bus", buses["id"].duplicated(), "an earlier bus has this id")
        self._refuse(
            "bus", ~buses["type"].isin([PQ, PV, REFERENCE, ISOLATED]), "a bus's type must be 1, 2, 3 or 4"
        )
        self._check_numbers("bus", buses, buses["type"] != ISOLATED)
        has_angle = np.isfinite(buses["Va"])
        self._refuse("bus", (buses["type"] == REFERENCE) & ~has_angle, "Va is not a finite number")
        # Any bus may come to be an island's reference.
        buses["Va"] = buses["Va"].where(has_angle, 0.0)
        if "internal.branch_is" in self._fields():
            matrix = self._matrix("bus", 0)
            shares = matrix[:, [place for place in _VOLTAGE_DEPENDENCE_COLUMNS if place < matrix.shape[1]]]
            self._refuse("bus", shares.any(axis=1), "loads that depend on the voltage are not supported")
        return buses

    def _branches(self, buses: pd.DataFrame) -> pd.DataFrame:
        branches = self._table("branch")
        for column in FURTHER_BRANCH_COLUMNS:
            if (values := self._matrix(f"branch_{column}", 1, required=False).ravel()).any():
                # pandapower leaves what is out of service in these, and out of its table of branches.
                kept = self._matrix("internal.branch_is", 1, required=False).ravel() > 0
                values = values[kept] if len(values) == len(kept) else values
                self._refuse(f"branch_{column}", len(values) != len(branches), "each branch needs one number")
                branches[column] = values
        closed = self._in_service("branch", branches, ["from_bus", "to_bus"], buses)
        r, x = branches["r"], branches["x"]
        is_short = (r == 0) & (x == 0) | (r == -branches.get("r_asym", 0)) & (x == -branches.get("x_asym", 0))
        self._refuse("branch", closed & is_short, "this branch has no impedance")
        self._refuse("branch", closed & (branches["rateA"] < 0), "this branch has a negative rating")
        return branches

    def _dc_lines(self, buses: pd.DataFrame) -> tuple[pd.DataFrame, list[Cost]]:
        columns = _COLUMNS["dcline"].split()
        # Lines that are all out of service need no columns past their status.
        matrix = self._matrix("dcline", columns.index("status") + 1, required=False)
        if (matrix[:, columns.index("status")] > 0).any():
            matrix = self._matrix("dcline", len(columns))
        lines = _frame(matrix, columns)
        if lines.empty:
            return lines, []
        is_on = self._in_service("dcline", lines, ["from_bus", "to_bus"], buses)
        self._refuse("dcline", is_on & (lines["loss1"] >= 1), "loss1 is a share of the flow, below 1")
        return lines, self._costs("dclinecost", is_on.to_numpy(), "DC lines", most_sets=1)

    def _curves_and_ramps(self, running: Bools) -> tuple[pd.DataFrame, pd.DataFrame]:
        further = self._matrix("gen", 0)[:, len(_COLUMNS["gen"].split()) :]
        if further.shape[1] < len(_CURVE_COLUMNS):
            # Version 1 saves multipliers there.
            further = further[:, :0]
        table = _frame(further, _CURVE_COLUMNS + _RAMP_COLUMNS)
        curves, ramps = table[_CURVE_COLUMNS], table[_RAMP_COLUMNS].fillna(0.0)
        has_curve = running & ((curves["Pc1"] - curves["Pc2"]).abs() > 0)
        self._check_numbers("gen", curves, has_curve)
        return curves[has_curve], ramps[ramps.any(axis=1)]

    def _fields(self) -> dict[str, Any]:
        """Return the case's fields by name. One that could not be read is None."""
        everything = self._workspace.values | dict.fromkeys(self._workspace.failures)
        return {
            name.removeprefix(self._prefix): value
            for name, value in everything.items()
            if self._prefix and name.startswith(self._prefix)
        }

    def _refuse_extensions(self) -> None:
        """What the file's own tool would solve for, and this model lacks."""
        for name, table in self._fields().items():
            if extension := self._extensions.get(name.partition(".")[0]):
                cause = f"{extension.what} are not supported, and {self._prefix}{name} has some"
                self._refuse(name, extension.rows_in_effect(table), cause)

    def unread_tables(self) -> list[str]:
        """Return the names of the matrices that are unknown here, or that MATPOWER uses only if asked."""
        return [
            self._prefix + name
            for name, table in self._fields().items()
            if table is None or (isinstance(table, np.ndarray) and table.size > 1 and table.any())
            if not (name in self._extensions or ACCOUNTED_FOR.fullmatch(name))
        ]

    def _costs(self, name: str, in_service: Bools, owners: str, most_sets: int) -> list[Cost]:
        """Return a cost for each row of a matrix that has whole sets of rows, with one for each owner."""
        matrix, count = self._matrix(name, 4, required=False), len(in_service)
        self._refuse(
            name,
            len(matrix) not in (0, count, most_sets * count),
            f"{name} has {len(matrix)} rows for {count} {owners}",
        )
        costs = []
        for row, (model, _, _, size, *numbers) in enumerate(matrix.tolist()):
            try:
                costs.append(cost_of(model, size, numbers) if in_service[row % count] else Cost())
            except ModelError as error:
                self._refuse(name, np.arange(row + 1) == row, str(error))
        return costs


def _frame(matrix: Floats, columns: list[str]) -> pd.DataFrame:
    """Return a matrix's first columns, with zeros for those that it lacks, and its rows numbered from 1."""
    matrix = matrix[:, : len(columns)]
    padded = np.pad(matrix, ((0, 0), (0, len(columns) - matrix.shape[1])))
    return pd.DataFrame(padded, np.arange(1, len(matrix) + 1), columns)


def _with_integers(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Where a number does not matter, it may be NaN, which becomes 0."""
    numbers = table[list(columns)].to_numpy()
    integers = np.where(np.abs(numbers) <= _LARGEST_ID, numbers, 0).astype(int)
    return table.assign(**dict(zip(columns, integers.T, strict=True)))
