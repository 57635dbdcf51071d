"""One stage of a tree, with the cuts that stand for the stages below it.

    min  costᵀx + Σ θ_child    s.t.   its own rows in x and z,   z + s⁺ − s⁻ = the parent's values,   cuts

Here x is the stage's own variables, and z copies the parent's variables that its rows read, which are called
its *state*. Each θ estimates the cost from one child down, and cuts hold it from below. The slacks s are
zero, except when they measure how far the state is from any that would be feasible.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
from highspy import HighsModelStatus

from .. import interrupts
from ..arrays import Floats, Ints, distinct, largest
from ..interface import Status
from .binding import in_highs, relay_interrupt
from .program import LinearProgram

# This is HiGHS's tolerance, for numbers of about 1.
_TOLERANCE = 1e-9
# A violation counts from this multiple of it, or HiGHS could return a point that was cut off.
_NEAR = 20
# For the same reason, a cut must gain this multiple of it.
_SMALLEST_GAIN = 10
# An LP that HiGHS cannot finish is run again this many times, with tolerances ten times wider each time.
_LOOSENINGS = 3
# A cut's value is known only to about this share of itself, so a smaller gain is rounding.
_ROUNDING = 1e-12
_SOLVED = HighsModelStatus.kOptimal, HighsModelStatus.kModelEmpty
_TROUBLES = HighsModelStatus.kUnknown, HighsModelStatus.kNotset, HighsModelStatus.kSolveError
# The box of an unbounded stage starts at this multiple of its largest bound, and grows by this factor.
_BOX_GROWTH = 10
# If the cost still falls in a box this many times the first, the graph is suspected of being unbounded.
_WIDEST_BOX = 1e8


@dataclass(frozen=True, eq=False)
class TreeStage:
    """A part of a linear program, and its place in the tree. The first stage of a list is the root.

    Only the stage's own rank knows its columns and rows.
    """

    parent: int
    depth: int
    rank: int
    columns: Ints
    rows: Ints


class Cut(NamedTuple):
    """A row for a stage's parent: constant + slopesᵀx is at most the stage's θ.

    For a feasibility cut, it is at most zero.
    """

    stage: int
    #: The number of the duals that it was made from, among those that the stage has kept.
    number: int
    columns: Ints
    slopes: Floats
    constant: float
    is_feasibility: bool


class StageProblem:
    """One stage as an LP in HiGHS, which keeps its basis and its cuts from pass to pass.

    Args:
        program: The whole program.
        stages: All the stages.
        index: This stage's number among them.
        children: The numbers of its children.
        gap: The gap at which a search for integers ends.
        size: The program's typical value, which the tolerances follow.
    """

    def __init__(
        self,
        program: LinearProgram,
        stages: list[TreeStage],
        index: int,
        children: list[int],
        gap: float,
        size: float,
    ) -> None:
        self._index, self.stage = index, (stage := stages[index])
        rows = program.matrix[stage.rows]
        #: The parent's columns that the rows read.
        self._state: Ints = np.setdiff1d(distinct(rows.indices), stage.columns, assume_unique=True)
        n, m, k = len(stage.columns), len(stage.rows), len(self._state)
        # The columns are x, z, s⁺, s⁻ and θ. After the stage's m rows come the k that tie z to the state.
        self._own, self._copies = np.arange(n, dtype=np.int32), np.arange(n, n + k)
        self._slacks = np.arange(n + k, n + 3 * k, dtype=np.int32)
        self._ties = np.arange(m, m + k, dtype=np.int32)
        self._estimates = {child: n + 3 * k + place for place, child in enumerate(children)}
        identity, extra = scipy.sparse.eye_array(k), np.zeros(2 * k + len(children))
        blocks: Any = [
            [
                rows[:, stage.columns],
                rows[:, self._state],
                None,
                None,
                scipy.sparse.csr_array((m, len(children))),
            ],
            [None, identity, identity, -identity, None],
        ]
        self._cost = np.concatenate([program.cost[stage.columns], np.zeros(k), extra])
        self._lower, self._upper = program.lower[stage.columns], program.upper[stage.columns]
        own = LinearProgram(
            self._cost,
            0.0,
            scipy.sparse.block_array(blocks, format="csr"),
            np.concatenate([self._lower, np.full(k, -np.inf), extra]),
            np.concatenate([self._upper, np.full(k, np.inf), extra]),
            np.append(program.row_lower[stage.rows], np.zeros(k)),
            np.append(program.row_upper[stage.rows], np.zeros(k)),
            np.zeros(len(self._cost), bool),
        )
        self._highs = in_highs(own, {"presolve": "off", "mip_rel_gap": gap, "mip_abs_gap": gap})
        self._integers = np.empty(0, np.int32)
        #: The children that have no cut on their cost yet. Their θ is held at zero, and bounds nothing.
        self._unknown = set(children)
        #: The duals behind each cut that this stage has given, and the stage and number of each it has taken.
        self._duals: list[Floats] = []
        self._cuts: list[tuple[int, int]] = []
        self._solution = np.zeros(len(self._cost))
        sizes = np.abs(
            np.concatenate(
                [self._lower, self._upper, program.row_lower[stage.rows], program.row_upper[stage.rows]]
            )
        )
        self._radius = self._first_radius = _BOX_GROWTH * max(1.0, largest(sizes[sizes < np.inf]))
        self._tolerance = _TOLERANCE * max(1.0, size / 100)
        self._set_tolerances(1.0)
        #: Whether it is unbounded as it stands, so that the last values were found inside a box.
        self.is_boxed = False
        #: From the last solve: a lower bound on the cost from this stage down, and a cut for its parent.
        self.bound = -np.inf
        self.cut: Cut | None = None

    def _set_tolerances(self, factor: float) -> None:
        self._highs.setOptionValue("primal_feasibility_tolerance", factor * self._tolerance)
        self._highs.setOptionValue("dual_feasibility_tolerance", factor * _TOLERANCE)
        self._highs.setOptionValue("mip_feasibility_tolerance", factor * _TOLERANCE)

    @property
    def values(self) -> Floats:
        values = np.clip(self._solution[self._own], self._lower, self._upper)
        values[self._integers] = values[self._integers].round()
        return values

    @property
    def unrounded(self) -> Floats:
        return self._solution[self._own]

    def require_integers(self, integers: Ints) -> None:
        self._integers = integers.astype(np.int32)
        self._highs.changeColsIntegrality(len(integers), self._integers, np.ones(len(integers), np.uint8))
        self._highs.setOptionValue("presolve", "on")
        self._highs.cbMipInterrupt.subscribe(relay_interrupt)

    def solve(self, x: Floats, seconds: float) -> Status:
        """Solve with the parent's values in x, and set `bound` and `cut`.

        If the stage is infeasible and leaves no cut, no values of the parent would do.
        """
        self.bound, self.cut, self.is_boxed = -np.inf, None, False
        self._highs.setOptionValue("time_limit", self._highs.getRunTime() + max(0.0, seconds))
        state = x[self._state]
        if interrupts.is_pending() or self._run_at(state) not in _SOLVED:
            if interrupts.is_pending():
                return Status.INTERRUPTED
            with self._measuring_distance():
                if (status := self._run_at(state)) not in _SOLVED:
                    return _failure(status)
                if self._highs.getObjectiveValue() > _NEAR * self._tolerance:
                    self._leave_cut(state, is_feasibility=True)
                    return Status.INFEASIBLE
                # The state misses only by rounding, so go on from the nearest one that is feasible.
                state = np.array(self._highs.getSolution().col_value)[self._copies]
            if self._run_at(state) not in _SOLVED:
                return self._solve_in_box(state)
        self._solution = np.array(self._highs.getSolution().col_value)
        if not self._unknown:
            self._leave_cut(state, is_feasibility=False)
            self.bound = (
                self._highs.getInfo().mip_dual_bound
                if len(self._integers)
                else self._highs.getObjectiveValue()
            )
        return Status.OPTIMAL

    def _run_at(self, state: Floats) -> HighsModelStatus:
        highs = self._highs
        highs.changeRowsBounds(len(state), self._ties, state, state)
        highs.run()
        for attempt in range(_LOOSENINGS):
            if highs.getModelStatus() not in _TROUBLES:
                break
            # The last basis can be too ill-conditioned to go on from, and the tolerances too tight to be met.
            highs.clearSolver()
            self._set_tolerances(10.0**attempt)
            highs.run()
            self._set_tolerances(1.0)
        return HighsModelStatus(highs.getModelStatus())

    @contextmanager
    def _measuring_distance(self) -> Iterator[None]:
        """Within the block, free the slacks and minimise their sum in place of the cost."""

        def price(cost: Floats, most: float) -> None:
            count = len(self._slacks)
            self._highs.changeColsCost(len(cost), np.arange(len(cost), dtype=np.int32), cost)
            self._highs.changeColsBounds(count, self._slacks, np.zeros(count), np.full(count, most))

        price(np.bincount(self._slacks, minlength=len(self._cost)).astype(float), np.inf)
        yield
        price(self._cost, 0.0)

    def _solve_in_box(self, state: Floats) -> Status:
        """Solve an unbounded stage within a box. Distant values bring the cuts that bound it, if any can."""
        while True:
            radius = max(self._radius, _BOX_GROWTH * largest(state))
            lower, upper = np.maximum(self._lower, -radius), np.minimum(self._upper, radius)
            self._highs.changeColsBounds(len(lower), self._own, lower, upper)
            if (status := self._run_at(state)) in _SOLVED:
                self._solution, self.is_boxed = np.array(self._highs.getSolution().col_value), True
            self._highs.changeColsBounds(len(lower), self._own, self._lower, self._upper)
            if self.is_boxed:
                return Status.OPTIMAL
            if status != HighsModelStatus.kInfeasible or not self.widen_box():
                return Status.TIME_LIMIT if status == HighsModelStatus.kTimeLimit else Status.FAILED

    def widen_box(self) -> bool:
        """Make the box larger, and return whether it is still within its limit."""
        self._radius *= _BOX_GROWTH
        return self._radius <= _WIDEST_BOX * self._first_radius

    def _leave_cut(self, state: Floats, is_feasibility: bool) -> None:
        """Make the cut from the last solve: the tangent of its optimum as a function of the state."""
        duals = np.array(self._highs.getSolution().row_dual)
        slopes = duals[self._ties]
        constant = self._highs.getObjectiveValue() - float(slopes @ state)
        self.cut = Cut(self._index, len(self._duals), self._state, slopes, constant, is_feasibility)
        self._duals.append(duals)

    def add(self, cut: Cut) -> bool:
        """Add a child's cut, unless the last solution already meets it. Return whether it was added."""
        places, slopes = np.searchsorted(self.stage.columns, cut.columns), -cut.slopes
        if not cut.is_feasibility:
            estimate = self._estimates[cut.stage]
            value = cut.constant + float(cut.slopes @ self._solution[places])
            least_gain = _SMALLEST_GAIN * max(self._tolerance, _ROUNDING * abs(value))
            if cut.stage in self._unknown:
                self._unknown.remove(cut.stage)
                self._cost[estimate] = 1.0
                self._highs.changeColCost(estimate, 1.0)
                self._highs.changeColBounds(estimate, -np.inf, np.inf)
            elif value - self._solution[estimate] <= least_gain:
                return False
            places, slopes = np.append(places, estimate), np.append(slopes, 1.0)
        self._highs.addRow(cut.constant, np.inf, len(places), places.astype(np.int32), slopes)
        self._cuts.append((cut.stage, cut.number))
        return True

    def mix(self, weights: dict[int, float]) -> tuple[Floats, list[tuple[int, int, float]]]:
        """Mix the duals of this stage's past solves with these weights, which are by the cuts' numbers.

        A degenerate stage has many duals at the solution, and only this mixture fits its parent's.

        Returns:
            The duals of its own rows, and (child, number, weight) for each child's cut that has a weight.
        """
        total = np.zeros(len(self.stage.rows) + len(self._ties) + len(self._cuts))
        for number, weight in weights.items():
            total[: len(self._duals[number])] += weight * self._duals[number]
        of_cuts = total[len(total) - len(self._cuts) :].tolist()
        return total[: len(self.stage.rows)], [
            (*cut, weight) for cut, weight in zip(self._cuts, of_cuts, strict=True) if weight
        ]


def _failure(status: HighsModelStatus) -> Status:
    known = {HighsModelStatus.kInfeasible: Status.INFEASIBLE, HighsModelStatus.kTimeLimit: Status.TIME_LIMIT}
    return known.get(status, Status.FAILED)
