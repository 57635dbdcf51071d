"""The lifted block of a `ChainedBlock` some of whose intermediates are outputs of black boxes.

Cutting has left each call in a shape of its own, whose arguments are all leaves and whose rows are those of
intermediates. The box gives the derivatives of those rows, tapes give all others, and the chain rule joins
them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from ...solvers.arrays import Bools, Floats, Ints, distinct, groups, ranges
from ...solvers.blocks import Sparsity
from ..callbacks.black_box import BlackBox
from ..callbacks.calls import Calls
from ..callbacks.dense_calls import ChainCalls, ChainPoints
from ..callbacks.dense_layer import Chain
from .block_model import CompiledBlock
from .shapes import Terms


class Uses(NamedTuple):
    """Calls of one box. Each *use* is a row that takes one output of one of the calls."""

    #: The leaf that each input reads, with a column for each call.
    operands: Ints
    rows: Ints
    outputs: Ints
    calls: Ints

    def among(self, chosen: Ints) -> Uses:
        """Those of some calls, which are in increasing order."""
        kept = np.isin(self.calls, chosen)
        calls = chosen.searchsorted(self.calls[kept])
        return Uses(self.operands[:, chosen], self.rows[kept], self.outputs[kept], calls)


class _Sum:
    """A sparse matrix that is the sum of some parts, each of which scatters its own values."""

    def __init__(self, parts: Sequence[tuple[Sparsity, Ints, Floats, int]], n_columns: int) -> None:
        """A part has entries, the value that each takes, a factor on each, and its number of values."""
        patterns, sources, factors, sizes = zip(*parts, strict=True)
        keys = np.concatenate([rows * n_columns + columns for rows, columns in patterns])
        starts, used = np.cumsum([0, *sizes]), distinct(keys)
        self.sparsity = Sparsity(*np.divmod(used, n_columns))
        places = used.searchsorted(keys), np.concatenate(list(map(np.add, sources, starts, strict=False)))
        self._matrix = scipy.sparse.csr_array((np.concatenate(factors), places), (len(used), starts[-1]))

    def __call__(self, values: Sequence[Floats]) -> Floats:
        return np.ascontiguousarray(self._matrix @ np.vstack(values))


class TapesAndCalls:
    """It has those members of a `CompiledBlock` that the calls add to."""

    def __init__(
        self, tapes: CompiledBlock, calls: list[tuple[BlackBox | Chain, Uses]], levels: Ints
    ) -> None:
        """`calls` are as `distinct_calls` gives them, and `levels` are those of the last rows and columns."""
        self._tapes, self._first_row = tapes, tapes.n_rows - len(levels)
        self.n_columns, self.n_rows = tapes.n_columns, tapes.n_rows
        #: What takes an intermediate's row to its column.
        self._offset = tapes.n_columns - tapes.n_rows
        self._stages = [self._first_row + members for _, members in groups(levels)]
        by_stage = _by_stage(calls, np.unique(levels, return_inverse=True)[1], self._first_row)
        #: For each leaf, whether it depends on no variable.
        self._is_constant = np.arange(tapes.n_columns + tapes.n_data + len(tapes.shared)) >= (
            tapes.n_columns - len(levels)
        )
        self._sites_by_stage = [
            self._sites_of(rows, by_stage[stage]) for stage, rows in enumerate(self._stages)
        ]
        self._sites = [site for sites in self._sites_by_stage for site in sites]

    def _sites_of(self, stage: Ints, boxes: list[tuple[BlackBox | Chain, Uses]]) -> list[tuple[Any, Uses]]:
        """One stage's calls, by box and by which inputs are constant. Its own constants are then marked."""
        rows, columns = self._tapes.jacobian_sparsity
        entries = slice(*rows.searchsorted([stage[0], stage[-1] + 1]))
        self._is_constant[self._offset + rows[entries][~self._is_constant[columns[entries]]]] = False
        sites: list[tuple[Calls | ChainCalls, Uses]] = []
        for box, uses in boxes:
            fixed = self._is_constant[uses.operands]
            sites += _sites(box, uses, fixed)
            self._is_constant[self._offset + uses.rows] = fixed.all(axis=0)[uses.calls]
        return sites

    def add_intermediates(self, memory: Floats) -> None:
        for add, sites in zip(self._programs, self._sites_by_stage, strict=True):
            add(memory, memory)
            for calls, uses in sites:
                values = _by_call(calls.values(self._points(calls, uses, memory)), memory)
                memory[self._offset + uses.rows] = values[uses.calls * calls.box.n_outputs + uses.outputs]

    @cached_property
    def _programs(self) -> list[Callable[[Floats, Floats], None]]:
        return [self._tapes.in_turn([rows], self._offset).add for rows in self._stages]

    def _points(self, calls: Calls | ChainCalls, uses: Uses, memory: Floats) -> Floats | ChainPoints:
        if isinstance(calls, Calls):
            return self._gathered(uses.operands.T, memory)
        inputs, weights = np.split(uses.operands.T, [calls.box.fan_in], axis=1)
        lanes = memory if weights[0].min() < len(memory) else memory[:, :1]
        return ChainPoints(self._gathered(inputs, memory), self._gathered(weights[:1], lanes))

    def _gathered(self, operands: Ints, memory: Floats) -> Floats:
        """The values of each call's operands, with a row for each call and lane."""
        points, is_shared = np.empty((*operands.shape, memory.shape[1])), operands >= len(memory)
        points[~is_shared] = memory[operands[~is_shared]]
        points[is_shared] = self._tapes.shared[operands[is_shared] - len(memory), None]
        return np.ascontiguousarray(points.swapaxes(1, 2)).reshape(len(operands) * memory.shape[1], -1)

    def _are_defined(self, uses: Uses, memory: Floats) -> Bools:
        """For each call and lane, whether any output has a value."""
        defined = np.zeros((uses.operands.shape[1], memory.shape[1]), bool)
        np.logical_or.at(defined, uses.calls, ~np.isnan(memory[self._offset + uses.rows]))
        return defined.ravel()

    @cached_property
    def _jacobian(self) -> _Sum:
        parts = [_as_it_is(self._tapes.jacobian_sparsity)]
        for calls, uses in self._sites:
            outputs, inputs = calls.jacobian_pattern
            starts = outputs.searchsorted(uses.outputs)
            counts = outputs.searchsorted(uses.outputs, "right") - starts
            entries, call = ranges(starts, counts), uses.calls.repeat(counts)
            pattern = Sparsity(uses.rows.repeat(counts), uses.operands[inputs[entries], call])
            size = len(outputs) * uses.operands.shape[1]
            parts.append((pattern, call * len(outputs) + entries, np.ones(len(entries)), size))
        return _Sum(parts, self.n_columns)

    @cached_property
    def _hessian(self) -> _Sum:
        parts = [_as_it_is(self._tapes.hessian_sparsity())]
        for calls, uses in self._sites:
            rows, columns = calls.hessian_pattern
            first, second = uses.operands[rows].T, uses.operands[columns].T
            pattern = Sparsity(np.maximum(first, second).ravel(), np.minimum(first, second).ravel())
            # Where two inputs are one variable, both triangles fall on the diagonal.
            factors = 1.0 + ((first == second) & (rows != columns)).ravel()
            parts.append((pattern, np.arange(len(factors)), factors, len(factors)))
        return _Sum(parts, self.n_columns)

    @property
    def jacobian_sparsity(self) -> Sparsity:
        return self._jacobian.sparsity

    def hessian_sparsity(self) -> Sparsity:
        return self._hessian.sparsity

    def jacobian(self, memory: Floats) -> Floats:
        parts = [
            _by_call(
                calls.jacobians(self._points(calls, uses, memory), self._are_defined(uses, memory)), memory
            )
            for calls, uses in self._sites
        ]
        return self._jacobian([self._tapes.jacobian(memory), *parts])

    def hessian(self, memory: Floats, multipliers: Floats, objective_factor: float) -> Floats:
        parts = [self._tapes.hessian(memory, multipliers, objective_factor)]
        for calls, uses in self._sites:
            weights = np.zeros((uses.operands.shape[1], calls.box.n_outputs, memory.shape[1]))
            np.add.at(weights, (uses.calls, uses.outputs), multipliers[uses.rows])
            points, is_defined = self._points(calls, uses, memory), self._are_defined(uses, memory)
            hessians = calls.hessians(points, is_defined, weights.swapaxes(1, 2).reshape(len(is_defined), -1))
            parts.append(_by_call(hessians, memory))
        return self._hessian(parts)

    @cached_property
    def constant_entries(self) -> Bools:
        """A call on parameters alone is a coefficient like any other, and so leaves a row linear."""
        tapes = self._tapes
        leaves = np.where(
            self._is_constant, tapes.n_columns + tapes.n_data, np.arange(len(self._is_constant))
        )
        terms = [Terms(item.shape, leaves[item.leaves], item.rows) for item in tapes.terms]
        plain = CompiledBlock(terms, np.zeros(1), tapes.n_data, *(self.n_columns, self.n_rows) * 2)
        known, wanted = (
            rows * self.n_columns + columns
            for rows, columns in (plain.jacobian_sparsity, self.jacobian_sparsity)
        )
        return np.isin(wanted, known[plain.constant_entries])

    @cached_property
    def fragile_columns(self) -> Bools:
        """Nothing is known of a box's domain, so its inputs keep to their bounds."""
        fragile = self._tapes.fragile_columns.copy()
        for calls, uses in self._sites:
            fragile[uses.operands[uses.operands < self.n_columns]] |= isinstance(calls, Calls)
        return fragile


def _sites(box: BlackBox | Chain, uses: Uses, fixed: Bools) -> Iterator[tuple[Calls | ChainCalls, Uses]]:
    """Group the calls by their constant inputs, and those of dense layers by their weights too."""
    if isinstance(box, Chain):
        for alike in alike_columns(np.vstack([fixed[: box.fan_in], uses.operands[box.fan_in :]])):
            yield ChainCalls(box, fixed[:, alike[0]], len(alike)), uses.among(alike)
    else:
        for alike in alike_columns(fixed):
            yield Calls(box, fixed[:, alike[0]]), uses.among(alike)


def alike_columns(matrix: Ints | Bools) -> list[Ints]:
    """As `equal_columns`, for a matrix that may have far more rows than columns."""
    members = defaultdict(list)
    for number, column in enumerate(matrix.T):
        members[column.tobytes()].append(number)
    return list(map(np.array, members.values()))


def _as_it_is(pattern: Sparsity) -> tuple[Sparsity, Ints, Floats, int]:
    size = len(pattern.rows)
    return pattern, np.arange(size), np.ones(size), size


def _by_call(by_point: Floats, memory: Floats) -> Floats:
    """From a row for each call and lane, to a row for each call and entry and a column for each lane."""
    lanes = memory.shape[1]
    return (
        by_point.reshape(len(by_point) // lanes, lanes, by_point.shape[1]).swapaxes(1, 2).reshape(-1, lanes)
    )


def _by_stage(
    calls: list[tuple[BlackBox | Chain, Uses]], stages: Ints, first_row: int
) -> dict[int, list[tuple[BlackBox | Chain, Uses]]]:
    """`stages` has that of each row from the first intermediate's."""
    found = defaultdict(list)
    for box, uses in calls:
        of_calls = np.empty(uses.operands.shape[1], int)
        of_calls[uses.calls] = stages[uses.rows - first_row]
        for stage, chosen in groups(of_calls):
            found[stage].append((box, uses.among(chosen)))
    return found


def distinct_calls(terms: list[Terms]) -> Iterator[tuple[BlackBox | Chain, Uses]]:
    """Calls of one box on the same leaves become one."""
    numbers: dict[BlackBox | Chain, dict[bytes, int]] = defaultdict(dict)
    uses = defaultdict(list)
    for item in terms:
        steps = item.shape.steps
        ((_, box), *arguments) = next(step for step in steps if step[0][0] == "call")
        # The only steps that a call still reads are lists of weights.
        leaves = [leaf for each in arguments for leaf in (steps[each][1:] if each >= 0 else [each])]
        known, operands = numbers[box], item.leaves[~np.array(leaves, int)].astype(np.int64)
        calls = [known.setdefault(column.tobytes(), len(known)) for column in operands.T]
        outputs = [steps[step][0][1] if steps[step][0][0] == "output" else 0 for step in item.shape.outputs]
        uses[box].append([item.rows.ravel(), np.repeat(outputs, len(calls)), np.tile(calls, len(outputs))])
    for box, known in numbers.items():
        operands = np.frombuffer(b"".join(known), np.int64).reshape(len(known), box.n_inputs).T
        yield box, Uses(operands, *np.hstack(uses[box]))
