"""Solves a bound graph for each entry of a batch, and differentiates them all together."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph.binding.bound_graph import BoundGraph
from ..graph.binding.pullback import SolveUnits
from ..graph.binding.twins import Twins, is_worth_twins
from ..graph.model_graph import ModelGraph
from ..solvers import Status
from ..solvers.arrays import Floats, Ints
from ..solvers.interface import SOLVED


class BatchSolver:
    """Inputs and outputs come as matrices, with a row for each entry and a column for each scalar."""

    def __init__(
        self, graph: ModelGraph, inputs: Sequence[Any], outputs: Sequence[Any], tol: float, max_iter: int
    ) -> None:
        """It takes the graph as it stands now."""
        self._bound = graph.bind(inputs, outputs, tol=tol, max_iter=max_iter)
        self.input_shapes, self.output_shapes = self._bound._input_shapes, self._bound._output_shapes
        self._states: Floats | None = None
        self._twins: Twins | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_twins": None}

    def solve(self, inputs: Floats, warm_start: bool) -> BatchSolution:
        """A warm start is from the last batch, if that had the same size."""
        bound, states, count = self._bound, self._states, len(inputs)
        if not warm_start or states is None or len(states) != count:
            states = None
        solution, has_nan = BatchSolution(bound, count), np.isnan(inputs).any(axis=1)
        for entry in np.flatnonzero(has_nan).tolist():
            solution.failures[entry] = Status.EVALUATION_ERROR, "its data has NaN"

        def solve_alone(entry: int) -> None:
            bound.inputs[:] = inputs[entry]
            if states is not None:
                bound.state[:] = states[entry]
            solution.take(entry, bound.solve(states is not None))

        entries = deque(np.flatnonzero(~has_nan).tolist())
        # The first solve makes the shortcut, unless it fails.
        while entries and bound._shortcut is None:
            solve_alone(entries.popleft())
        for entry in self._left_by_twins(np.array(entries, int), inputs, states, solution).tolist():
            solve_alone(entry)
        for entry in np.flatnonzero(~np.isfinite(solution.outputs).all(axis=1)).tolist():
            solution.failures[entry] = Status.EVALUATION_ERROR, "an output has no value at the optimum"
        solution.failures, self._states = dict(sorted(solution.failures.items())), solution.states
        return solution

    def _left_by_twins(
        self, entries: Ints, inputs: Floats, states: Floats | None, solution: BatchSolution
    ) -> Ints:
        """Solve as many of these entries as need only the shortcut, on all cores. Returns the others."""
        bound, shortcut = self._bound, self._bound._shortcut
        if shortcut is None or not is_worth_twins(shortcut, len(entries)):
            return entries
        if self._twins is None or not self._twins.are_copies_of(shortcut):
            self._twins = Twins(shortcut)
        starts = np.tile(bound.state, (len(entries), 1)) if states is None else states[entries]
        numbers, outputs = np.hstack([inputs[entries], starts]), solution.outputs[entries]
        is_solved = self._twins.solve(numbers, outputs, states is not None)
        solution.take_many(
            entries[is_solved], numbers[is_solved], outputs[is_solved], bound._units_of_shortcut
        )
        return entries[~is_solved]


class BatchSolution:
    """The outputs of a batch, and what their gradient needs. An entry that is not solved has zeros."""

    def __init__(self, bound: BoundGraph, count: int) -> None:
        self._bound, self.outputs = bound, np.zeros((count, len(bound.outputs)))
        # An entry that is never solved still needs the fixed variables' values, for its next warm start.
        self._numbers = np.tile(bound._table.numbers, (count, 1))
        #: From which a warm start can go on.
        self.states = self._numbers[:, len(bound.inputs) :]
        #: By entry: its status, and why.
        self.failures: dict[int, tuple[Status, str]] = {}
        self._solved: dict[SolveUnits | None, list[int]] = defaultdict(list)

    def take(self, entry: int, status: Status) -> None:
        """Note the bound graph's last solve as this entry's."""
        bound = self._bound
        self._numbers[entry] = bound._table.numbers
        if status is not Status.OPTIMAL:
            self.failures[entry] = status, bound.message
        if status in SOLVED:
            self.outputs[entry] = bound.outputs
            self._solved[bound._units].append(entry)

    def take_many(self, entries: Ints, numbers: Floats, outputs: Floats, units: SolveUnits | None) -> None:
        """Note some optima, each with a row of a table's numbers and of the outputs."""
        self._numbers[entries], self.outputs[entries] = numbers, outputs
        if len(entries):
            self._solved[units] += entries.tolist()

    def gradient(self, of_outputs: Floats) -> Floats:
        """By the inputs, for these weights on the outputs."""
        found, pullback = np.zeros((len(of_outputs), len(self._bound.inputs))), self._bound._pullback
        for units, entries in self._solved.items():
            found[entries] = pullback.gradient(self._numbers[entries], units, of_outputs[entries])
        return found
