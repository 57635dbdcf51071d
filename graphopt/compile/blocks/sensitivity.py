"""Derivatives of a solution by the implicit function theorem, in the model's own variables and rows.

With a multiplier λ for each link that merges variables and r for each acting bound, a solution moves by

    H dv + Jᵀdy + Lᵀdλ + dr = a,    J dv = b,    L dv = ε,    dv = δ where a bound holds.

That system is symmetric, so one routine serves forward and reverse mode. A first move removes ε and δ,
and leaves the rest to the solver's factorisation. Arrays come as a matrix for each source.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import SolveError
from ...solvers.arrays import Floats
from ...solvers.linear.sweep import symmetric_product
from ...solvers.monitor import numerical_setting
from ...solvers.sensitivity import SolvedSystem
from ..reading.read import Source
from .compiled import CompiledGraph
from .dependence import Dependence
from .link_duals import Multipliers, Ties


class Motion(NamedTuple):
    """Changes of a solution and of the minimised objective, or weights on those."""

    values: list[Floats]
    multipliers: Multipliers
    objective: float


class _Derivatives:
    """One source's, by its variables and then by the data that are inputs."""

    def __init__(self, source: Source, dependence: Dependence, values: Floats, multipliers: Floats) -> None:
        self._n, arrays = len(values), source.arrays
        self._model, order = arrays.structure.opened(tuple(dependence.data_rows.tolist()))
        inputs = np.ascontiguousarray(np.concatenate([values, arrays.data[order]]))
        # A fixed variable may sit where a slope is infinite.
        self._jacobian, self._hessian = (
            matrix if np.isfinite(matrix.sum()) else np.nan_to_num(matrix, posinf=0.0, neginf=0.0)
            for matrix in (self._model.jacobian(inputs), self._model.hessian(inputs, multipliers))
        )
        self._curvature = symmetric_product(*self._model.hessian_sparsity())
        self.gradient, self.data_gradient = self.dual_product(None, None, multipliers)

    def _columns(self, variables: Floats | None, data: Floats | None) -> Floats:
        columns = np.zeros((self._model.n_columns, self._jacobian.shape[1]))
        columns[: self._n], columns[self._n :] = (0.0 if part is None else part for part in (variables, data))
        return columns

    def rows(self, variables: Floats, data: Floats | None) -> Floats:
        return self._model.jacobian_product.times(
            self._jacobian, self._columns(variables, data), self._model.n_rows
        )

    def dual_product(
        self, variables: Floats | None, data: Floats | None, rows: Floats | None
    ) -> tuple[Floats, Floats]:
        """H (variables, data) + Jᵀ rows, in its two parts."""
        total = self._columns(None, None)
        if variables is not None:
            self._curvature.add(self._hessian, self._columns(variables, data), total)
        if rows is not None:
            self._model.jacobian_product.transposed.add(self._jacobian, np.ascontiguousarray(rows), total)
        return total[: self._n], total[self._n :]


class Factorisation:
    """The solver's system at one solution. Later solves overwrite the NLP, and it is then made again."""

    def __init__(
        self, compiled: CompiledGraph, values: list[Floats], multipliers: list[Floats], analysis: object
    ) -> None:
        self.compiled, self.values, self._analysis = compiled, values, analysis
        self._conditioning = compiled.conditioning
        #: Zero for the links that merge variables, and 1 for the objectives.
        self.multipliers = [
            np.where(source.is_objective[:, None], 1.0, rows)
            for source, rows in zip(compiled.sources, multipliers, strict=True)
        ]
        self.multipliers[-1][compiled.merged_variables.aliases.rows] = 0.0
        self._system: tuple[SolvedSystem, object] | None = None

    def solve(self, dual_rhs: list[Floats], rows: list[Floats]) -> tuple[list[Floats], list[Floats]]:
        compiled = self.compiled
        if self._system is None or self._system[1] is not compiled.layout.filling or compiled.layout.in_use:
            compiled = self.compiled = CompiledGraph(compiled.nodes, compiled.groups, compiled.comm, compiled)
            x, y = compiled.solver_values(self.values), compiled.solver_multipliers(self.multipliers)
            system = SolvedSystem(compiled.nlp, x, y, self._analysis, self._conditioning)
            self._system = system, compiled.layout.filling
        if not compiled.comm.any(len(compiled.nlp.lower) > 0):
            return [0 * matrix for matrix in dual_rhs], [0 * matrix for matrix in rows]
        if (step := self._system[0].solve(*compiled.solver_rhs(dual_rhs, rows))) is None:
            raise SolveError("The solution has no derivative, since its KKT matrix is singular")
        return compiled.values(step[0], change=True), compiled.multipliers(step[1], of_objectives=0.0)


class Sensitivity:
    """Inputs come as a matrix for each source, by input and lane. Every method is collective."""

    def __init__(self, factorisation: Factorisation, dependences: Sequence[Dependence]) -> None:
        self._factorisation, self._dependences, compiled = factorisation, dependences, factorisation.compiled
        self._y = factorisation.multipliers
        with numerical_setting():
            self._derivatives = list(
                map(_Derivatives, compiled.sources, dependences, factorisation.values, self._y, strict=True)
            )
        gradients = [each.gradient for each in self._derivatives]
        self._ties = Ties(compiled, gradients)
        self._on_bounds = self._ties.on_bounds(gradients)
        self._sides = [(z > 0, y < 0) for z, y in zip(self._on_bounds, self._y, strict=True)]

    def _respond(
        self,
        dual_rhs: list[Floats],
        offsets: Multipliers,
        bounds: list[Floats],
        data: Sequence[Floats | None],
    ) -> tuple[list[Floats], Multipliers, list[Floats], list[Floats]]:
        """dv, dy and dλ, −dr, and the change of the Lagrangian's gradient by the data."""
        each = self._derivatives
        with numerical_setting():
            first = self._ties.displaced(offsets, bounds)
            left = list(dual_rhs)
            primal_rhs = list(offsets.rows)
            for index, (move, change) in enumerate(zip(first, data, strict=True)):
                if change is not None or move.any():
                    left[index] = left[index] - each[index].dual_product(move, change, None)[0]
                    primal_rhs[index] = primal_rhs[index] - each[index].rows(move, change)
            dv, dy = self._factorisation.solve(left, primal_rhs)
            dv = list(map(np.add, dv, first, strict=True))
            totals = list(map(_Derivatives.dual_product, each, dv, data, dy, strict=True))
        residuals: list[Floats] = [total - rhs for (total, _), rhs in zip(totals, dual_rhs, strict=True)]
        return (
            dv,
            self._ties.balanced(residuals, dy),
            self._ties.on_bounds(residuals),
            [total for _, total in totals],
        )

    def forward(self, changes: list[Floats]) -> Motion:
        compiled = self._factorisation.compiled
        data, bounds, row_bounds = zip(
            *(
                each.pushed(change, *sides)
                for each, change, sides in zip(self._dependences, changes, self._sides, strict=True)
            ),
            strict=True,
        )
        links: list[Floats] = [
            np.zeros((len(group.linked), len(group.scenarios))) for group in compiled.groups
        ]
        dv, multipliers, _, _ = self._respond(
            [0 * matrix for matrix in bounds], Multipliers(list(row_bounds), links), list(bounds), data
        )
        *of_groups, of_nodes = (
            float((each.data_gradient * a).sum() + (z * b).sum() - (y * c).sum())
            for each, z, y, a, b, c in zip(
                self._derivatives, self._on_bounds, self._y, data, bounds, row_bounds, strict=True
            )
        )
        return Motion(dv, multipliers, of_nodes + compiled.comm.sum(sum(of_groups)))

    def reverse(self, weights: Motion) -> list[Floats]:
        """The gradient of a weighted sum of the values, the multipliers and the objective."""
        share, comm = weights.objective, self._factorisation.compiled.comm
        data = [share * each.data_gradient for each in self._derivatives]
        bounds, row_bounds = [share * z for z in self._on_bounds], [-share * y for y in self._y]
        if comm.any(any(matrix.any() for part in (weights.values, *weights.multipliers) for matrix in part)):
            still: list[Floats] = [np.zeros(matrix.shape) for matrix in bounds]
            _, dy, on_bounds, by_data = self._respond(
                weights.values, weights.multipliers, still, [None] * len(data)
            )
            data = list(map(np.subtract, data, by_data, strict=True))
            bounds = list(map(np.subtract, bounds, on_bounds, strict=True))
            row_bounds = list(map(np.add, row_bounds, dy.rows, strict=True))
        parts = zip(self._dependences, data, bounds, row_bounds, self._sides, strict=True)
        return [each.pulled(a, b, c, *sides) for each, a, b, c, sides in parts]
