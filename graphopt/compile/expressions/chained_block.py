"""A `BlockModel` whose wide terms are evaluated through intermediates, and differentiated by the chain rule.

The *lifted* block treats the intermediates u as further variables, so its derivatives are as sparse as the
model's text. With Z the derivative of (x, u) by x, the true Jacobian is J Z. The true Hessian is Zᵀ H Z,
where the rows that define u have the Lagrangian's derivatives by u as their multipliers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints, groups
from ...solvers.blocks import BlockModel, Function, SimulationStage, Sparsity
from ...solvers.linear.sweep import Sweep
from ...solvers.reduced.lifting import Liftable, LiftedBlock
from ..callbacks.dense_layer import Chain
from ..callbacks.solve_memory import solve_memory
from .block_model import CompiledBlock
from .calling_block import TapesAndCalls, distinct_calls
from .intermediates import Lifted, cut_of, lifted
from .lifted_block import BlockLifter
from .shapes import OBJECTIVE
from .sparse_rows import Extension, Pattern

# A second derivative of dense layers takes about so many bytes, with its indices and the chain rule's copies.
_BYTES_PER_LAYER_ENTRY = 64


def chained(whole: CompiledBlock) -> BlockModel:
    """The same functions, through intermediates if any term is wide or calls a black box."""
    cuts = [cut_of(item, whole.n_variables, whole.n_columns) for item in whole.terms]
    parts = lifted(whole.terms, cuts, whole.n_columns, whole.n_rows)
    return ChainedBlock(whole, parts) if parts else whole


@dataclass
class _Point:
    """Some inputs, and the `memory` that also holds their intermediates."""

    lifted: CompiledBlock | TapesAndCalls
    inputs: Floats
    memory: Floats

    @cached_property
    def jacobian(self) -> Floats:
        return self.lifted.jacobian(self.memory)


class ChainedBlock(BlockModel, Liftable):
    """What only the feasible-path start needs is left to the `whole` block, which is compiled on demand."""

    def __init__(self, whole: CompiledBlock, parts: Lifted) -> None:
        self.n_variables, self.n_constraints = whole.n_variables, whole.n_constraints
        self.n_columns, self.n_rows = whole.n_columns, whole.n_rows
        sizes = self.n_columns + len(parts.levels), self.n_rows + len(parts.levels)
        self._whole, self._parts = whole, parts
        calls = [item for item in parts.terms if item.shape.has_calls]
        self._calls = list(distinct_calls(calls))
        others = [item for item in parts.terms if not item.shape.has_calls]
        self.has_calls = bool(calls)
        self._tapes = CompiledBlock(others, whole.shared, whole.n_data, *sizes, *sizes)
        #: Whether any call is of the user's code, and not of dense layers.
        self.has_black_boxes = not all(isinstance(box, Chain) for box, _ in self._calls)
        self._levels, self._in_objective = parts.levels, parts.served == OBJECTIVE
        self._notes: dict[object, _Point] = {}

    @cached_property
    def _lifted(self) -> CompiledBlock | TapesAndCalls:
        return TapesAndCalls(self._tapes, self._calls, self._levels) if self._calls else self._tapes

    @cached_property
    def _lifter(self) -> BlockLifter:
        return BlockLifter(self._whole, self._parts, self._calls)

    def lifted(self, data: Floats) -> LiftedBlock | None:
        return None if self.has_black_boxes else self._lifter.lifted(data)

    @cached_property
    def hessian_bytes(self) -> float:
        """Each wide term and each chain of layers is taken to be dense in the variables that it reads."""
        entries = min(np.square(self._parts.widths, dtype=float).sum(), self.n_columns**2) / 2
        counts = [
            (uses.operands < self.n_columns).sum(axis=0)
            for box, uses in self._calls
            if isinstance(box, Chain)
        ]
        in_layers = sum(np.square(count, dtype=float).sum() for count in counts) / 2
        return float(8 * entries + _BYTES_PER_LAYER_ENTRY * in_layers)

    @cached_property
    def _add_intermediates(self) -> Callable[[Floats], None]:
        if isinstance(self._lifted, TapesAndCalls):
            return self._lifted.add_intermediates
        rows = [self.n_rows + members for _, members in groups(self._levels)]
        program = self._tapes.in_turn(rows, self.n_columns - self.n_rows)
        return lambda memory: program.add(memory, memory)

    @cached_property
    def _own_values(self) -> Callable[[Floats, int], Floats]:
        return self._tapes.in_turn([np.append(np.arange(self.n_rows), self._lifted.n_rows)], 0)

    def _at(self, inputs: Floats) -> _Point:
        """A solver asks for several things at one point, so the last one is kept."""
        # What a black box computes may change between solves.
        notes = solve_memory().notes if self.has_calls else self._notes
        point: _Point | None = notes.get(self._lifted)
        if point is None or not np.array_equal(point.inputs, inputs):
            blank = np.zeros((len(self._levels), inputs.shape[1]))
            memory = np.concatenate([inputs[: self.n_columns], blank, inputs[self.n_columns :]])
            self._add_intermediates(memory)
            point = notes[self._lifted] = _Point(self._lifted, inputs.copy(), memory)
        return point

    def intermediates(self, inputs: Floats) -> Floats:
        return self._at(inputs).memory[self.n_columns : self._lifted.n_columns]

    def rows_given_intermediates(self, memory: Floats) -> Floats:
        """The `memory` has the columns, then any values for the intermediates, then the data."""
        return self._own_values(memory, self._lifted.n_rows + 1)[: self.n_rows]

    @cached_property
    def _local(self) -> Pattern:
        """Of the lifted Jacobian. The entries of the intermediates' rows come after `_n_own_entries`."""
        return Pattern.of(*self._lifted.jacobian_sparsity, self._lifted.n_rows)

    @property
    def _n_own_entries(self) -> int:
        return int(self._local.starts[self.n_rows])

    @cached_property
    def _slopes(self) -> Extension:
        """Z, which begins with the identity."""
        identity = Pattern(np.arange(self.n_columns + 1), np.arange(self.n_columns))
        return Extension(identity, self._local.below(self.n_rows), self.n_columns)

    def _slope_values(self, local: Floats) -> Floats:
        return self._slopes(np.ones((local.shape[1], self.n_columns)), local[self._n_own_entries :].T)

    @cached_property
    def _pullback(self) -> Sweep:
        """Passes derivatives by intermediates on to what those read, in place."""
        rows, columns = self._lifted.jacobian_sparsity
        entries = np.arange(self._n_own_entries, len(rows))[::-1]
        return Sweep(columns[entries], entries, rows[entries] + self.n_columns - self.n_rows)

    @cached_property
    def _objective_pullback(self) -> Sweep:
        """An infinite slope in a constraint must not reach the objective's gradient."""
        wanted = np.append(np.zeros(self.n_rows, bool), self._in_objective)
        return self._pullback.only(wanted[self._lifted.jacobian_sparsity.rows])

    @cached_property
    def _jacobian(self) -> Extension:
        own = Pattern(self._local.starts[: self.n_rows + 1], self._local.columns[: self._n_own_entries])
        return Extension(self._slopes.pattern, own, self.n_columns)

    def _jacobian_values(self, local: Floats) -> Floats:
        slopes = self._slope_values(local)
        values = self._jacobian(slopes, local[: self._n_own_entries].T)
        return np.ascontiguousarray(values[:, slopes.shape[1] :].T)

    @cached_property
    def jacobian_sparsity(self) -> Sparsity:
        pattern = self._jacobian.pattern.below(self._lifted.n_columns)
        return Sparsity(pattern.rows, pattern.columns)

    @cached_property
    def constant_entries(self) -> Bools:
        marks = np.where(self._lifted.constant_entries, 0.0, np.nan)[:, None]
        constant: Bools = ~np.isnan(self._jacobian_values(marks)[:, 0])
        return constant

    @cached_property
    def fragile_columns(self) -> Bools:
        marks = self._lifted.fragile_columns[:, None].astype(float)
        self._pullback.add(np.ones((len(self._local.columns), 1)), marks, marks)
        return marks[: self.n_columns, 0] > 0

    @cached_property
    def _hessian(self) -> tuple[Sparsity, Callable[[Floats, Floats], Floats]]:
        """The pattern of Zᵀ H Z, and its values as a function of those of Z and of H's lower triangle."""
        rows, columns = self._lifted.hessian_sparsity()
        slopes, size, apart = self._slopes.pattern, self._lifted.n_columns, np.flatnonzero(rows != columns)
        rows, columns = np.append(rows, columns[apart]), np.append(columns, rows[apart])
        by_row = rows.argsort(kind="stable")
        mirrored = np.append(np.arange(len(rows) - len(apart)), apart)[by_row]
        right = Extension(slopes, Pattern.of(rows[by_row], columns[by_row], size), self.n_columns)
        # The rows of H Z follow those of Z.
        by_column = slopes.columns.argsort(kind="stable")
        transposed = Pattern.of(slopes.columns[by_column], size + slopes.rows[by_column], self.n_columns)
        left = Extension(right.pattern, transposed, self.n_columns, lower=True)
        pattern = left.pattern.below(2 * size)
        return Sparsity(pattern.rows, pattern.columns), partial(_congruence, right, mirrored, left, by_column)

    def hessian_sparsity(self, gauss_newton: bool = False) -> Sparsity:
        return self._whole.hessian_sparsity(gauss_newton) if gauss_newton else self._hessian[0]

    def values(self, inputs: Floats) -> Floats:
        values = self._own_values(self._at(inputs).memory, self._lifted.n_rows + 1)
        return np.concatenate([values[: self.n_rows], values[-1:]])

    def gradient(self, inputs: Floats) -> Floats:
        point = self._at(inputs)
        gradient = self._tapes.gradient(point.memory)
        if self._in_objective.any():
            self._objective_pullback.add(point.jacobian, gradient, gradient)
        return gradient[: self.n_columns]

    def jacobian(self, inputs: Floats) -> Floats:
        if not self._n_own_entries:
            return np.empty((0, inputs.shape[1]))
        return self._jacobian_values(self._at(inputs).jacobian)

    def hessian(self, inputs: Floats, multipliers: Floats | None, objective_factor: float = 1.0) -> Floats:
        if multipliers is None:
            return self._whole.hessian(inputs, None, objective_factor)
        point = self._at(inputs)
        memory, local, adjoints = point.memory, point.jacobian, self._tapes.gradient(point.memory)
        adjoints *= objective_factor
        weights = np.concatenate([multipliers, np.zeros((len(self._levels), inputs.shape[1]))])
        self._own_rows_transposed.add(local, weights, adjoints)
        self._pullback.add(local, adjoints, adjoints)
        weights[self.n_rows :] = adjoints[self.n_columns :]
        return self._hessian[1](
            self._slope_values(local), self._lifted.hessian(memory, weights, objective_factor)
        )

    @cached_property
    def _own_rows_transposed(self) -> Sweep:
        rows, columns = (side[: self._n_own_entries] for side in self._lifted.jacobian_sparsity)
        return Sweep(columns, np.arange(len(rows)), rows)

    def substitution(self, stages: Sequence[SimulationStage]) -> Callable[[Floats, Floats, Floats], None]:
        return self._whole.substitution(stages)

    def subsystems(self, rows: Sequence[Ints], entries: Sequence[Ints]) -> list[tuple[Function, Function]]:
        # Both blocks have an entry wherever a row reads a variable, so they number their entries alike.
        return self._whole.subsystems(rows, entries)


def _congruence(
    right: Extension, mirrored: Ints, left: Extension, by_column: Ints, slopes: Floats, hessian: Floats
) -> Floats:
    inner = right(slopes, hessian[mirrored].T)
    return np.ascontiguousarray(left(inner, slopes[:, by_column])[:, inner.shape[1] :].T)
