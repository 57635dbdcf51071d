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
        #: Where each source's columns begin, and where its rows do and then its links.
        self._columns: Ints = np.cumsum([0, *sizes])
        sizes = [nodes.source.arrays.row_lower.size, 0]
        sizes += [
            size
            for g in groups
            for size in (g.source.arrays.row_lower.size, g.linked.size * len(g.scenarios))
        ]
        self._rows: Ints = np.cumsum([0, *sizes])
        with comm.together():
            #: For each group, the nodes' variables that it is linked to.
            self.targets = [targets_of(group, nodes) for group in groups]
            pieces = [_SourceProgram(source) for source in self._sources]
        #: For each group, the nodes' rows that its last rows add to. With any, one rank holds all the lanes.
        self._sums = [sum_rows_of(group, nodes) for group in groups]
        conflicts = [conflict for piece in pieces for conflict in piece.conflicts]
        self.conflict = next((found[0] for found in comm.gather(conflicts) if found), None)

        entries, row_bounds = [], []
        for index, piece in enumerate(pieces):
            rows, columns, slopes = piece.entries
            places = np.arange(*self._rows[2 * index : 2 * index + 2]).reshape(piece.offsets.shape)
            if index:
                places[groups[index - 1].summed] = self._sums[index - 1][:, None]
            entries.append((places.ravel()[rows], self._columns[index] + columns, slopes))
            row_bounds.append(piece.row_bounds)
            if index:
                ties = np.arange(self._rows[2 * index + 1], self._rows[2 * index + 2])
                group, ones = groups[index - 1], np.ones(len(ties))
                copies = self.columns(index - 1)[group.linked]
                entries.append((ties, copies.ravel(), ones))
                entries.append((ties, np.broadcast_to(self.targets[index - 1], copies.shape).ravel(), -ones))
                row_bounds.append(np.zeros((2, len(ties))))
        rows, columns, slopes = map(np.concatenate, zip(*entries, strict=True))
        row_lower, row_upper = np.hstack(row_bounds)
        constants = pieces[0].offsets[:, 0].copy()
        for group, piece, sums in zip(groups, pieces[1:], self._sums, strict=True):
            constants[sums] += piece.offsets[group.summed].sum(axis=1)
            row_lower[sums] = row_upper[sums] = -constants[sums]
        lower, upper, integer = (
            np.concatenate(part, axis=None)
            for part in zip(
                *(
                    (s.arrays.lower, s.arrays.upper, p.integer)
                    for s, p in zip(self._sources, pieces, strict=True)
                ),
                strict=True,
            )
        )
        # A variable of the nodes is an integer if a copy of it is.
        whole = [
            targets[np.isin(group.linked, group.source.integers)]
            for group, targets in zip(groups, self.targets, strict=True)
        ]
        integer[comm.union(distinct(np.empty(0, int), *whole))] = True
        self.program = LinearProgram(
            np.concatenate([piece.cost for piece in pieces]),
            pieces[0].offset + comm.sum(sum(piece.offset for piece in pieces[1:])),
            scipy.sparse.csr_array((slopes, (rows, columns)), (self._rows[-1], self._columns[-1])),
            lower,
            np.maximum(lower, upper),
            row_lower,
            np.maximum(row_lower, row_upper),
            integer,
            (int(self._columns[1]), int(self._rows[1])),
            comm,
        )

    @cached_property
    def initial_values(self) -> Floats:
        """Zero where there are none."""
        values = [source.arrays.initial_values for source in self._sources]
        return np.asarray(np.nan_to_num(np.concatenate(values, axis=None)))

    def variable(self, column: int) -> Any:
        """For a scenario, that of its template."""
        source, place, _ = self._origin(column)
        return source.variables[place]

    def describe(self, column: int) -> str:
        source, place, lane = self._origin(column)
        return source.describe(source.variables[place], lane)

    def _origin(self, column: int) -> tuple[Source, int, int]:
        """The source of a column, and its variable and lane there."""
        index = int(np.searchsorted(self._columns, column, "right")) - 1
        source = self._sources[index]
        return source, *divmod(int(column - self._columns[index]), source.arrays.lanes)

    def with_integers_at(self, x: Floats) -> LinearGraph:
        """With the integers and their copies fixed, and the same columns and rows."""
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
        """By variable and lane."""
        return np.arange(*self._columns[group + 1 : group + 3]).reshape(-1, len(self.groups[group].scenarios))

    def rows(self, group: int) -> Ints:
        """By row or link, and lane."""
        span = self._rows[2 * group + 2], self._rows[2 * group + 4]
        return np.arange(*span).reshape(-1, len(self.groups[group].scenarios))

    def node_values(self, x: Floats) -> Floats:
        return x[: self._columns[1]]

    def values(self, x: Floats) -> list[Floats]:
        return [*(x[self.columns(index)] for index in range(len(self.groups))), self.node_values(x)[:, None]]

    def multipliers(self, y: Floats) -> Multipliers:
        parts = [
            part.reshape(-1, self._sources[index // 2].arrays.lanes)
            for index, part in enumerate(np.split(y.copy(), self._rows[1:-1]))
        ]
        for group, rows, sums in zip(self.groups, parts[2::2], self._sums, strict=True):
            rows[group.summed] = parts[0][sums]
        return Multipliers([*parts[2::2], parts[0]], parts[3::2])

    def measures(self, x: Floats) -> tuple[float, float]:
        """The objective and the largest violation."""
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
        part = Cutout(arrays.structure, free, positions(free, arrays.structure.n_variables), rows, rows).of(
            arrays
        )
        _check_linear(
            source, part.structure.model.jacobian_sparsity.rows[~part.structure.model.constant_entries]
        )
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
    if len(rows):
        text = f"{source.describe(source.rows[rows[0]], 0)} is not linear"
        if len(source.integers):
            index = source.integers[0]
            raise ModelError(
                f"The {source.describe(source.variables[index], 0)} is not continuous, and the {text}. "
                "Fix the variable, or use a Pyomo solver for mixed-integer nonlinear programs."
            )
        raise ModelError(f"The {text}, and this solver takes only linear graphs")
