"""A linear graph as one linear program, with nothing merged or left out.

Its columns and rows are the nodes', and then each group's with the lane varying fastest. A group's rows are
followed by its links.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from ...errors import ModelError
from ...solvers.arrays import Floats, Ints, distinct, positions
from ...solvers.comm import Communicator
from ...solvers.lp.program import LinearPoint, LinearProgram
from ...solvers.nlp import excess
from ..blocks.conflicts import crossed_bounds, lift_constant_rows
from ..blocks.link_duals import Multipliers
from ..blocks.merged_variables import sum_rows_of, targets_of
from ..reading.model_arrays import Cutout
from ..reading.nodes import Nodes
from ..reading.read import Source
from ..reading.template import Group


class LinearGraph:
    """This lays a linear graph out as one LP, and maps that LP's solution back to the graph."""

    def __init__(self, nodes: Nodes, groups: Sequence[Group], comm: Communicator) -> None:
        self.nodes, self.groups, self.comm = nodes, groups, comm
        self._sources = [nodes.source, *(group.source for group in groups)]
        sizes = [source.arrays.lower.size for source in self._sources]
        #: Where each source's columns begin.
        self._columns: Ints = np.cumsum([0, *sizes])
        sizes = [nodes.source.arrays.row_lower.size, 0]
        for group in groups:
            sizes += group.source.arrays.row_lower.size, group.linked.size * len(group.scenarios)
        #: Where each source's rows begin, and then its links. The nodes' links count among their rows.
        self._rows: Ints = np.cumsum([0, *sizes])
        with comm.together():
            #: For each group, the nodes' variables that it is linked to.
            self.targets = [targets_of(group, nodes) for group in groups]
            pieces = [_SourceProgram(source) for source in self._sources]
        #: For each group, the nodes' rows that its last rows add to. With any, one rank holds all the lanes.
        self._sums = [sum_rows_of(group, nodes) for group in groups]
        conflicts = [conflict for piece in pieces for conflict in piece.conflicts]
        #: Why the graph is plainly infeasible, if it is.
        self.conflict = next((found[0] for found in comm.gather(conflicts) if found), None)

        matrix, row_lower, row_upper = self._joined_rows(pieces)
        lower = np.concatenate([source.arrays.lower for source in self._sources], axis=None)
        upper = np.concatenate([source.arrays.upper for source in self._sources], axis=None)
        integer = np.concatenate([piece.integer for piece in pieces], axis=None)
        # A variable of the nodes is an integer if a copy of it is.
        whole = [
            targets[np.isin(group.linked, group.source.integers)]
            for group, targets in zip(groups, self.targets, strict=True)
        ]
        integer[comm.union(distinct(np.empty(0, int), *whole))] = True
        self.program = LinearProgram(
            np.concatenate([piece.cost for piece in pieces]),
            pieces[0].offset + comm.sum(sum(piece.offset for piece in pieces[1:])),
            matrix,
            lower,
            np.maximum(lower, upper),
            row_lower,
            np.maximum(row_lower, row_upper),
            integer,
            (int(self._columns[1]), int(self._rows[1])),
            comm,
        )

    def _joined_rows(self, pieces: list[_SourceProgram]) -> tuple[scipy.sparse.csr_array, Floats, Floats]:
        """Return the whole matrix, with the scenarios' links and totals, and the bounds of its rows."""
        of_nodes, *of_groups = pieces
        entries: list[tuple[Ints, Ints, Floats]] = [of_nodes.entries]
        row_bounds = [of_nodes.row_bounds]
        for index, (group, piece) in enumerate(zip(self.groups, of_groups, strict=True)):
            first_row, first_link, end = self._rows[2 * index + 2 : 2 * index + 5]
            rows, columns, slopes = piece.entries
            places = np.arange(first_row, first_link).reshape(piece.offsets.shape)
            places[group.summed] = self._sums[index][:, None]
            entries.append((places.ravel()[rows], self._columns[index + 1] + columns, slopes))
            # Each link is the row: copy − target = 0.
            links, ones = np.arange(first_link, end), np.ones(end - first_link)
            copies = self.columns(index)[group.linked]
            entries.append((links, copies.ravel(), ones))
            entries.append((links, np.broadcast_to(self.targets[index], copies.shape).ravel(), -ones))
            row_bounds += piece.row_bounds, np.zeros((2, len(links)))
        rows, columns, slopes = map(np.concatenate, zip(*entries, strict=True))
        row_lower, row_upper = np.hstack(row_bounds)
        # A total's row is held at zero, with the constants of all its shares moved to the bounds.
        constants = of_nodes.offsets[:, 0].copy()
        for group, piece, sums in zip(self.groups, of_groups, self._sums, strict=True):
            constants[sums] += piece.offsets[group.summed].sum(axis=1)
            row_lower[sums] = row_upper[sums] = -constants[sums]
        return (
            scipy.sparse.csr_array((slopes, (rows, columns)), (self._rows[-1], self._columns[-1])),
            row_lower,
            row_upper,
        )

    @cached_property
    def initial_values(self) -> Floats:
        """The starting value of each column, or zero where the model gives none."""
        values = [source.arrays.initial_values for source in self._sources]
        return np.asarray(np.nan_to_num(np.concatenate(values, axis=None)))

    def variable(self, column: int) -> Any:
        """Return the Pyomo variable of a column. For a scenario, it is that of the template."""
        source, place, _ = self._origin(column)
        return source.variables[place]

    def describe(self, column: int) -> str:
        source, place, lane = self._origin(column)
        return source.describe(source.variables[place], lane)

    def _origin(self, column: int) -> tuple[Source, int, int]:
        """Return the source of a column, and its variable and lane there."""
        index = int(np.searchsorted(self._columns, column, "right")) - 1
        source = self._sources[index]
        return source, *divmod(int(column - self._columns[index]), source.arrays.lanes)

    def with_integers_at(self, x: Floats) -> LinearGraph:
        """Return the graph with the same columns and rows, but the integers and their copies fixed at x."""
        sources = []
        for source, start, end in zip(self._sources, self._columns, self._columns[1:], strict=False):
            arrays = source.arrays
            values, whole = (part[start:end].reshape(arrays.lower.shape) for part in (x, self.program.whole))
            lower, upper = np.where(whole, values, arrays.lower), np.where(whole, values, arrays.upper)
            arrays = replace(arrays, lower=lower, upper=upper)
            sources.append(replace(source, arrays=arrays, integers=source.integers[:0]))
        groups = [
            replace(group, source=source) for group, source in zip(self.groups, sources[1:], strict=True)
        ]
        return LinearGraph(replace(self.nodes, source=sources[0]), groups, self.comm)

    def columns(self, group: int) -> Ints:
        """Return a group's columns, by variable and lane."""
        return np.arange(*self._columns[group + 1 : group + 3]).reshape(-1, len(self.groups[group].scenarios))

    def rows(self, group: int) -> Ints:
        """Return a group's rows and then its links, with a column for each lane."""
        span = self._rows[2 * group + 2], self._rows[2 * group + 4]
        return np.arange(*span).reshape(-1, len(self.groups[group].scenarios))

    def node_values(self, x: Floats) -> Floats:
        return x[: self._columns[1]]

    def values(self, x: Floats) -> list[Floats]:
        """Divide a solution into a matrix for each group, and last a column for the nodes."""
        return [*(x[self.columns(index)] for index in range(len(self.groups))), self.node_values(x)[:, None]]

    def multipliers(self, y: Floats) -> Multipliers:
        """Divide the rows' multipliers likewise, with those of the scenarios' links apart."""
        parts = [
            part.reshape(-1, self._sources[index // 2].arrays.lanes)
            for index, part in enumerate(np.split(y.copy(), self._rows[1:-1]))
        ]
        for group, rows, sums in zip(self.groups, parts[2::2], self._sums, strict=True):
            rows[group.summed] = parts[0][sums]
        return Multipliers([*parts[2::2], parts[0]], parts[3::2])

    def measures(self, x: Floats) -> tuple[float, float]:
        """Return the objective and the largest violation, of a row or of a whole number."""
        program, point = self.program, LinearPoint(self.program, x)
        errors = excess(point.constraints, program.row_lower, program.row_upper)
        return point.objective, self.comm.norm(np.append(errors, (x - x.round())[program.integer]))


class _SourceProgram:
    """One source's part of the program, numbered from zero. A fixed variable counts as a constant."""

    def __init__(self, source: Source) -> None:
        source.check_numbers()
        arrays, lanes = source.arrays, source.arrays.lanes
        free = np.flatnonzero((arrays.lower < arrays.upper).any(axis=1))
        rows = np.arange(arrays.structure.n_rows)
        columns = positions(free, arrays.structure.n_variables)
        part = Cutout(arrays.structure, free, columns, rows, rows).of(arrays)
        model = part.structure.model
        _check_linear(source, model.jacobian_sparsity.rows[~model.constant_entries])
        # A branch on a free variable is not linear, even if both of its sides have constant slopes.
        branching = [
            item for item in part.structure.terms if any(step[0] == "if" for step in item.shape.steps)
        ]
        for item in branching:
            _check_linear(source, item.rows[0, (item.leaves < len(free)).any(axis=0)])
        origin = np.zeros(part.lower.shape)
        part, self.conflicts = lift_constant_rows(
            replace(part, initial_values=origin), source, rows, np.arange(lanes)
        )
        self.conflicts += crossed_bounds(source)

        model = part.structure.model
        slopes = np.hstack([model.jacobian(inputs) for _, inputs in part.in_chunks(origin)])
        offsets, (at_rows, at_columns) = part.rows_at(origin), model.jacobian_sparsity
        undefined = np.append(
            at_rows[~np.isfinite(slopes).all(axis=1)], rows[~np.isfinite(offsets).all(axis=1)]
        )
        if len(undefined):
            raise ModelError(
                f"The {source.describe(source.rows[undefined[0]], 0)} has a number that is NaN or infinite"
            )
        costed = source.is_objective[at_rows]
        cost = np.zeros(arrays.lower.shape)
        np.add.at(cost, free[at_columns[costed]], slopes[costed])
        self.cost, self.offset = cost.ravel(), float(offsets[source.is_objective].sum())
        at_rows, at_columns = (
            (places[~costed, None] * lanes + np.arange(lanes)).ravel()
            for places in (at_rows, free[at_columns])
        )
        #: The constant in each row, by lane.
        self.offsets = offsets
        self.entries = at_rows, at_columns, slopes[~costed].ravel()
        self.row_bounds = np.array([part.row_lower - offsets, part.row_upper - offsets]).reshape(2, -1)
        self.integer = np.zeros(arrays.lower.shape, bool)
        self.integer[source.integers] = True


def _check_linear(source: Source, rows: Ints) -> None:
    """Raise `ModelError` about the first of these rows, which are not linear, if there are any."""
    if len(rows):
        text = f"{source.describe(source.rows[rows[0]], 0)} is not linear"
        if len(source.integers):
            index = source.integers[0]
            raise ModelError(
                f"The {source.describe(source.variables[index], 0)} is not continuous, and the {text}. "
                "Fix the variable, or use a Pyomo solver for mixed-integer nonlinear programs."
            )
        raise ModelError(f"The {text}, and this solver takes only linear graphs")
