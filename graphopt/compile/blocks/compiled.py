"""A graph as an NLP, with the way back from the solver's vectors to the model's variables and rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...solvers import Result, Solver, Status
from ...solvers.arrays import Floats
from ...solvers.check.repair import solve_checked
from ...solvers.comm import Communicator
from ...solvers.monitor import Monitor
from ...solvers.nlp import Point, Units
from ..expressions.edit_detector import identical
from ..reading.model_arrays import ModelArrays
from ..reading.nodes import Nodes
from ..reading.read import ScalingFactors
from ..reading.template import Group
from .assemble import NODES, Layout
from .conflicts import crossed_bounds, crossed_classes, lift_constant_rows
from .merged_variables import MergedBounds, MergedVariables, onto_targets
from .presolve import Fixings, Presolve

# A scenario's barrier is weighted by this power of the number of leaves below it. Both ½ and 1 take longer.
_BARRIER_POWER = 0.75


class CompiledGraph:
    """Values and multipliers come as a matrix for each source: the groups' on this rank, then the nodes'.

    It takes over what it can from an `earlier` one on the same ranks, and overwrites that one's `nlp`.
    """

    def __init__(
        self,
        nodes: Nodes,
        groups: Sequence[Group],
        comm: Communicator,
        earlier: CompiledGraph | None = None,
    ) -> None:
        self.nodes, self.groups, self.comm = nodes, groups, comm
        self.sources = [*(group.source for group in groups), nodes.source]
        with comm.together():
            for source in self.sources:
                source.check_continuous()
                source.check_numbers()
        if comm.any(earlier is None or not self._has_the_structure_of(earlier)):
            earlier = None
        self.merged_variables: MergedVariables = (
            earlier.merged_variables if earlier else MergedVariables(nodes, groups, comm)
        )
        self.merged_bounds = self.merged_variables.merged_bounds(nodes.source.arrays, groups, comm)
        fixings = Fixings.of(self.merged_variables, self.merged_bounds, groups)
        kept = earlier.layout if earlier and not earlier.layout.in_use else None
        if comm.any(kept is None or not kept.presolve.fixings.equal(fixings)):
            kept = None
        self.layout: Layout = kept or Layout(
            Presolve(nodes, self.merged_variables, fixings, comm.size), groups, comm
        )
        self.is_relaid = kept is None

        merged, all_arrays, conflicts = self._numbers()
        self.nlp = self.layout.fill(merged, all_arrays, comm)
        scaled = comm.any(any(source.scales for source in self.sources))
        self.nlp.given_units = self._given_units() if scaled else None
        if self.is_relaid and comm.any(any(group.n_leaves is not None for group in groups)):
            self.nlp.barrier_weights = self._barrier_weights()
        #: How its solve was put to the solver. Later solves overwrite the NLP's record of that.
        self.conditioning: object = None
        #: Why the model is infeasible, if that is plain without a solve.
        self.conflict = next((found[0] for found in comm.gather(conflicts) if found), None)

    def _has_the_structure_of(self, other: CompiledGraph) -> bool:
        structures = ([source.arrays.structure for source in graph.sources] for graph in (self, other))
        return (
            self.comm.has_the_ranks_of(other.comm)
            and identical(*structures)
            and all(
                np.array_equal(a.scenarios, b.scenarios)
                for a, b in zip(self.groups, other.groups, strict=True)
            )
        )

    def _numbers(self) -> tuple[ModelArrays, list[ModelArrays], list[str]]:
        """The merged nodes' arrays, each share's, and the conflicts that this rank sees."""
        presolve, source = self.layout.presolve, self.nodes.source
        conflicts = [conflict for each in self.sources for conflict in crossed_bounds(each)]
        conflicts += crossed_classes(self.merged_variables, self.merged_bounds, source)
        merged = presolve.merged(source.arrays, self.merged_bounds)
        merged, found = lift_constant_rows(merged, source, presolve.rows, np.zeros(1, int))
        conflicts += found
        if len(self.merged_variables.sum_rows):
            is_sum = np.isin(presolve.rows, self.merged_variables.sum_rows)[:, None]
            lower, upper = (np.where(is_sum, 0.0, side) for side in (merged.row_lower, merged.row_upper))
            merged = replace(merged, row_lower=lower, row_upper=upper)
        origins = [
            *(presolve.tied(index, group, self.merged_bounds) for index, group in enumerate(self.groups)),
            merged,
        ]
        all_arrays = []
        for share in self.layout.shares:
            arrays, source = share.family.numbers(origins[share.origin]), self.sources[share.origin]
            if share.origin != NODES:
                arrays, found = lift_constant_rows(
                    arrays, source, np.flatnonzero(~source.is_objective), share.lanes
                )
                conflicts += found
            all_arrays.append(arrays)
        return merged, all_arrays, conflicts

    def _given_units(self) -> Units:
        """The factors go the same way as the numbers, in the places of `initial_values` and `row_lower`."""
        merged_variables, origins, of_objectives = self.merged_variables, [], []
        for source in self.sources:
            arrays = source.arrays
            variables, rows = source.scales or ScalingFactors(
                np.ones((1, 1)), np.ones((arrays.structure.n_rows, 1))
            )
            of_objectives += rows[source.is_objective & (rows[:, 0] != 1), 0].tolist()
            initial_values = variables + np.zeros(arrays.initial_values.shape)
            row_lower = rows + np.zeros(arrays.row_lower.shape)
            origins.append(replace(arrays, initial_values=initial_values, row_lower=row_lower))
        # Equal variables share one factor, and the objectives must too, or their sum would change.
        of_classes = np.ones(merged_variables.count)
        given = np.flatnonzero(origins[-1].initial_values != 1)[::-1]
        of_classes[merged_variables.of[given]] = origins[-1].initial_values[given, 0]
        for arrays, group, targets in zip(origins, self.groups, merged_variables.targets, strict=False):
            arrays.initial_values[group.linked] = of_classes[merged_variables.of[targets]]
        objective = min((item for part in self.comm.gather(of_objectives) for item in part), default=1.0)
        origins[-1] = self.layout.presolve.merged(
            origins[-1], MergedBounds(*self.merged_bounds[:2], of_classes)
        )
        factors = [share.family.numbers(origins[share.origin]) for share in self.layout.shares]
        variables, _, _, rows, _ = self.layout.vectors(origins[-1], factors)
        return Units(1 / variables, 1 / rows, 1 / objective)

    def _barrier_weights(self) -> tuple[Floats, Floats]:
        """For a tree, whose early stages have far larger multipliers than its leaves. Collective.

        Under one barrier their slacks would be as many times smaller, and block the steps.
        """
        counts = [np.ones(1) if group.n_leaves is None else group.n_leaves for group in self.groups]
        # The nodes are above all the leaves.
        counts.append(np.array([self.comm.max(max((len(group.owner) for group in self.groups), default=1))]))
        variables, rows = (
            [
                count**_BARRIER_POWER + np.zeros(getattr(source.arrays, side).shape)
                for count, source in zip(counts, self.sources, strict=True)
            ]
            for side in ("lower", "row_lower")
        )
        of_stand_ins = np.zeros(variables[NODES].shape)
        for group, matrix in zip(self.groups, variables, strict=False):
            group.pass_to_stand_ins(matrix, of_stand_ins)
        variables[NODES] = np.where(self.comm.add_up(of_stand_ins) > 0, of_stand_ins, variables[NODES])
        return self.solver_values(variables), self.solver_multipliers(rows)

    def solve(self, solver: Solver, monitor: Monitor, claim: Result | None = None) -> Result:
        nlp = self.nlp
        if self.conflict is None and self.comm.any(len(nlp.start) > 0):
            # A callback might solve the same graph, or differentiate an earlier solution.
            self.layout.in_use = True
            try:
                return solve_checked(solver, nlp, monitor, claim)
            finally:
                self.layout.in_use, self.conditioning = False, nlp.conditioning
        start = np.clip(np.nan_to_num(nlp.start), nlp.lower, nlp.upper)
        status = Status.OPTIMAL if Point(nlp, start).has_values() else Status.EVALUATION_ERROR
        return Result(Status.INFEASIBLE if self.conflict else status, start, np.zeros(len(nlp.row_lower)))

    def measures(self, x: Floats) -> tuple[float, float]:
        """The objective and the largest violation."""
        point = Point(self.nlp, x)
        return point.objective, point.violation

    def node_values(self, x: Floats, change: bool = False) -> Floats:
        """Collective."""
        presolve = self.layout.presolve
        values = np.zeros(self.merged_variables.count) if change else self.merged_bounds.frozen
        shared = presolve.border_places >= 0
        values[shared] = x[presolve.border_places[shared]]
        if (in_blocks := presolve.fixings.free & ~shared).any():
            held = np.zeros(len(values))
            for placed in self.layout.placed:
                if placed.origin == NODES:
                    held[placed.variables] = placed.own_variables(x)
            values[in_blocks] = self.comm.add_up(held)[in_blocks]
        return values[self.merged_variables.of]

    def values(self, x: Floats, change: bool = False) -> list[Floats]:
        """For a `change` of x, frozen variables get zero."""
        of_nodes = self.node_values(x, change)
        lower = (group.source.arrays.lower for group in self.groups)
        values: list[Floats] = [np.zeros(matrix.shape) if change else matrix.copy() for matrix in lower]
        for placed in self.layout.placed:
            if placed.origin != NODES:
                values[placed.origin].flat[placed.variables] = placed.own_variables(x)
        for matrix, group, targets in zip(values, self.groups, self.merged_variables.targets, strict=True):
            matrix[group.linked] = of_nodes[targets]
        return [*values, of_nodes[:, None]]

    def multipliers(self, y: Floats, of_objectives: float = 1.0) -> list[Floats]:
        """Zero for the links that made variables one."""
        presolve = self.layout.presolve
        multipliers: list[Floats] = [np.zeros(source.arrays.row_lower.shape) for source in self.sources]
        for placed in self.layout.placed:
            multipliers[placed.origin].flat[placed.rows] = placed.own_constraints(y)
        border = presolve.rows[presolve.border_rows]
        self.comm.add_up(multipliers[NODES])[border, 0] = y[: len(border)]
        for matrix, group, sums in zip(multipliers, self.groups, self.merged_variables.sums, strict=False):
            matrix[group.summed] = multipliers[NODES][sums]
        for matrix, source in zip(multipliers, self.sources, strict=True):
            matrix[source.is_objective] = of_objectives
        return multipliers

    def at_nodes(self, of_copies: Sequence[Floats]) -> Floats:
        """Sum values of the groups' linked variables onto the nodes' variables they equal. Collective."""
        sums = np.zeros(len(self.merged_variables.of))
        for matrix, targets in zip(of_copies, self.merged_variables.targets, strict=True):
            onto_targets(np.add, sums, targets, matrix)
        return self.comm.add_up(sums)

    def by_class(self, matrices: list[Floats]) -> Floats:
        """The sum over each class of equal variables. Collective."""
        copies = [matrix[group.linked] for matrix, group in zip(matrices, self.groups, strict=False)]
        return np.bincount(
            self.merged_variables.of, matrices[-1][:, 0] + self.at_nodes(copies), self.merged_variables.count
        ).astype(float)

    def solver_values(self, values: list[Floats]) -> Floats:
        """The inverse of `values`."""
        return self._as_variables(values, values[-1][self.merged_variables.firsts, 0])

    def solver_rhs(self, dual_rhs: list[Floats], rows: list[Floats]) -> tuple[Floats, Floats]:
        """A gradient and changes of the rows, as the solver sees them. Collective."""
        rows = [*rows[:-1], rows[NODES] + self.at_sums(rows)]
        return self._as_variables(dual_rhs, self.by_class(dual_rhs)), self.solver_multipliers(rows)

    def at_sums(self, of_rows: Sequence[Floats]) -> Floats:
        """Add the groups' shares of the totals onto a column with the nodes' rows. Collective."""
        sums = np.zeros(self.nodes.source.arrays.row_lower.shape)
        for matrix, group, rows in zip(of_rows, self.groups, self.merged_variables.sums, strict=False):
            sums[rows, 0] += matrix[group.summed].sum(axis=1)
        return self.comm.add_up(sums) if len(self.merged_variables.sum_rows) else sums

    def with_true_totals(self, values: list[Floats]) -> list[Floats]:
        """Make each total its true sum, so that a link on it shows any violation. Collective."""
        if not len(rows := self.merged_variables.sum_rows):
            return values
        of_groups = zip(self.groups, values, strict=False)
        sums = self.at_sums(
            [group.source.arrays.rows_at(x) if group.sums else x[:0] for group, x in of_groups]
        )
        of_nodes = values[NODES].copy()
        entries = self.nodes.source.arrays.structure.model.jacobian_sparsity
        of_nodes[entries.columns[entries.rows.searchsorted(rows)]] = sums[rows]
        return [*values[:-1], of_nodes]

    def _as_variables(self, matrices: list[Floats], of_classes: Floats) -> Floats:
        x, places = np.empty(len(self.nlp.lower)), self.layout.presolve.border_places
        x[places[places >= 0]] = of_classes[places >= 0]
        for placed in self.layout.placed:
            origin = of_classes if placed.origin == NODES else matrices[placed.origin].ravel()
            placed.own_variables(x)[:] = origin[placed.variables]
        return x

    def solver_multipliers(self, matrices: list[Floats]) -> Floats:
        """The inverse of `multipliers`."""
        y, presolve = np.empty(len(self.nlp.row_lower)), self.layout.presolve
        border = presolve.rows[presolve.border_rows]
        y[: len(border)] = matrices[NODES][border, 0]
        for placed in self.layout.placed:
            placed.own_constraints(y)[:] = matrices[placed.origin].ravel()[placed.rows]
        return y
