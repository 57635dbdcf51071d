"""Nested Benders decomposition. Each depth of the tree is solved in parallel.

A pass down the tree solves each stage at its parent's values, which gives a feasible point and so an upper
bound. A pass up gives each parent a *cut*: a linear lower bound on a child's cost, or a row that excludes
values at which the child is infeasible. The root's optimum with its cuts is a lower bound on the whole.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Floats
from ..check.optimality import tolerance_for
from ..check.passes import median
from ..check.rescaled import in_model_units
from ..comm import Communicator
from ..interface import Measured, ParallelSolver, Result, Status
from ..monitor import Monitor
from ..nlp import excess
from .attempt import Attempt
from .checked import solve_linear
from .program import NO_MULTIPLIERS, LinearProgram
from .stage import Cut, StageProblem, TreeStage

# The root's integers are relaxed until the gap is this small, since that gives cuts far more cheaply.
_RELAXED_GAP = 1e-4


class BendersSolver(ParallelSolver):
    """Benders decomposition of a linear graph, whose integer variables are the root's, or copies of those.

    Args:
        root: The name of a node or a subgraph. By default the one with the integers, a hub, or the first.
        tol: The relative gap between the objective and its bound that counts as optimal.
        max_iter: The most passes down and up the tree.
        time_limit: The most seconds.
        comm: An mpi4py communicator. By default, all the ranks of the launch.

    Raises:
        ValueError: If an argument is out of its range.

    Example:
        >>> from graphopt.models import farmer
        >>> round(farmer.graph().solve(BendersSolver()).objective)
        -108390
    """

    def __init__(
        self,
        root: str | None = None,
        *,
        tol: float = 1e-8,
        max_iter: int = 3000,
        time_limit: float | None = None,
        comm: Any = None,
    ) -> None:
        super().__init__(max_iter, time_limit, tol, comm)
        if root is not None and not isinstance(root, str):
            raise ValueError(f"root must be the name of a node or a subgraph, not a {type(root).__name__}")
        self.root = root

    def solve(self, program: LinearProgram, stages: list[TreeStage], monitor: Monitor) -> Result:
        """Solve a program in these stages, and check the answer. `ModelGraph.solve` calls this."""
        run = partial(self._run, stages, monitor, time.perf_counter() + self.time_limit)
        return solve_linear(program, run, tolerance_for(self.tol))

    def _run(self, stages: list[TreeStage], monitor: Monitor, deadline: float, attempt: Attempt) -> Result:
        """Pass down and up the tree until the gap is closed, or until no cut adds anything."""
        program, earlier = attempt.program, monitor.iterations
        unit = _cost_unit(program.cost, program.comm)
        unit, size = (min(unit, 1.0), 1.0) if attempt.is_strict else (unit, _typical_value(program))
        scaled = replace(program, cost=program.cost / unit, offset=program.offset / unit)
        tree = _Tree(scaled, stages, self.tol / 10, size, deadline)
        monitor.unscaled = partial(in_model_units, attempt.units)
        relaxed = program.has_integers
        # `lowest` is the least cost so far. Unlike the best point's, it also counts relaxed integers.
        best, bound, lowest = Measured(tree.x, np.inf, np.inf), -np.inf, np.inf
        status: Status | None = None
        while status is None:
            cost, latest = unit * tree.descend(), unit * tree.bound
            monitor.iterations += 1
            lowest, bound = min(lowest, cost), max(bound, latest)
            # A constant in the objective must not widen the gap that is allowed.
            scale = max(1.0, min(abs(lowest), program.total(np.abs(program.cost * tree.x))))
            gap = (lowest - latest) / scale
            # The duals belong to the latest point, so that is preferred to one that is as good.
            if cost < np.inf and not relaxed and (cost < best.objective or cost - latest <= self.tol * scale):
                best = Measured(tree.x.copy(), cost, 0.0)
            known = -np.inf if attempt.is_restricted else bound * attempt.units.objective
            stop = monitor.report("benders", best, bound=known)
            if tree.failure:
                status = tree.failure
            elif gap <= self.tol and not relaxed and self._is_settled(attempt, best.x, tree, unit):
                status = Status.OPTIMAL
            elif stop:
                status = stop
            elif relaxed and (gap <= _RELAXED_GAP or not tree.ascend()):
                relaxed, lowest = False, np.inf
                tree.require_integers()
            elif not relaxed and not tree.ascend():
                # Where no cut adds anything, the check says what the best point is worth.
                status = tree.failure or tree.widen_boxes(Status.OPTIMAL if gap < np.inf else Status.FAILED)
        if status is Status.INFEASIBLE and lowest < np.inf:
            # Only rounding in the cuts can have cut off a point that was feasible.
            status = Status.FAILED
        x, y, bound = best.x, NO_MULTIPLIERS, min(bound, best.objective)
        if status is Status.OPTIMAL and not program.has_integers:
            y = unit * tree.multipliers()
        elif status is Status.OPTIMAL and (gap > self.tol or attempt.errors(x).worst[0] > 1):
            x = tree.unrounded()
        detail = "a stage's LP could not be solved accurately enough" if status is Status.FAILED else ""
        return Result(status, x, y, monitor.iterations - earlier, detail, bound)

    def _is_settled(self, attempt: Attempt, x: Floats, tree: _Tree, unit: float) -> bool:
        """Return whether the point passes the check, as a small gap alone does not show.

        Among many scenarios, a gap that is small in all can leave a few far from their optimum.
        """
        if attempt.program.has_integers or attempt.is_restricted:
            return True
        return bool(attempt.errors(x, unit * tree.multipliers()).optimality[0] <= 1)


def _typical_value(program: LinearProgram) -> float:
    """Return the median violation of the rows that zero violates. Bounds are no guide: they may be idle."""
    violations = np.abs(excess(program.matrix @ program.origin, program.row_lower, program.row_upper))
    usual = float(median(program.comm, np.where(violations > 0, violations, np.inf))[0])
    return usual if usual < np.inf else 1.0


def _cost_unit(cost: Floats, comm: Communicator) -> float:
    """Return a power of two between the usual cost and the largest one, to divide the costs by.

    HiGHS's tolerances are absolute. A few huge penalties must not make them swamp the usual costs.
    """
    sizes = np.abs(cost[cost != 0])
    usual = comm.max(float(np.median(sizes)) if len(sizes) else 0.0)
    return float(2.0 ** np.round(np.log2(usual * comm.norm(sizes) or 1.0) / 2))


class _Tree:
    """This rank's stages, with the passes down and up. Every public method is collective."""

    def __init__(
        self, program: LinearProgram, stages: list[TreeStage], gap: float, size: float, deadline: float
    ) -> None:
        comm = program.comm
        self._program, self._stages, self._comm, self._deadline = program, stages, comm, deadline
        children = defaultdict(list)
        for index, stage in enumerate(stages):
            children[stage.parent].append(index)
        #: This rank's stages, by depth and index.
        self._levels: list[dict[int, StageProblem]] = [
            {} for _ in range(1 + max(stage.depth for stage in stages))
        ]
        with comm.together():
            for index, stage in enumerate(stages):
                if stage.rank == comm.rank:
                    self._levels[stage.depth][index] = StageProblem(
                        program, stages, index, children[index], gap, size
                    )
        #: The point of the last pass down, and the root's lower bound on the optimum.
        self.x: Floats = program.origin
        self.bound = -np.inf
        #: Why there is no solution to be found.
        self.failure: Status | None = None
        #: The stages that the last pass down has solved. It stops below one that is infeasible.
        self._reached: set[int] = set()

    def _solve(self, problem: StageProblem) -> Status:
        return problem.solve(self.x, self._deadline - time.perf_counter())

    def _note(self, failures: Sequence[Status]) -> None:
        """Keep the first failure on any rank."""
        self.failure = self.failure or next(
            (status for part in self._comm.gather(failures) for status in part), None
        )

    def descend(self) -> float:
        """Solve each stage at its parent's values. Return the cost, or infinity unless all are feasible."""
        feasible, cost, failures = {-1}, 0.0, []
        self._reached.clear()
        for level in self._levels:
            shared = []
            for index, problem in level.items():
                if problem.stage.parent not in feasible:
                    continue
                self._reached.add(index)
                if (status := self._solve(problem)) is Status.OPTIMAL:
                    columns, values = problem.stage.columns, problem.values
                    self.x[columns], known = values, columns < self._program.n_shared[0]
                    cost += float(self._program.cost[columns] @ values)
                    shared.append((index, columns[known], values[known]))
                elif problem.cut is None:
                    failures.append(status)
            for index, columns, values in (item for part in self._comm.gather(shared) for item in part):
                feasible.add(index)
                self.x[columns] = values
        self._note(failures)
        self.bound = self._program.offset + self._comm.max(
            self._levels[0][0].bound if self._levels[0] else -np.inf
        )
        return self._program.offset + self._comm.sum(cost) if len(feasible) > len(self._stages) else np.inf

    def ascend(self) -> bool:
        """Pass cuts up to the root. Return whether any of them was added, and no stage has failed."""
        cuts: list[Cut] = []
        has_added, failures = False, []
        for depth, level in reversed(list(enumerate(self._levels))):
            parents = ((self._stages[cut.stage].parent, cut) for cut in cuts)
            changed = {parent for parent, cut in parents if parent in level and level[parent].add(cut)}
            has_added |= bool(changed)
            for index in sorted(changed) if depth else ():
                if (status := self._solve(level[index])) is not Status.OPTIMAL and level[index].cut is None:
                    failures.append(status)
            mine = [problem.cut for index, problem in level.items() if index in self._reached and problem.cut]
            cuts = [cut for part in self._comm.gather(mine) for cut in part]
        self._note(failures)
        return self._comm.any(has_added) and self.failure is None

    def require_integers(self) -> None:
        for root in self._levels[0].values():
            root.require_integers(np.flatnonzero(self._program.whole[root.stage.columns]))

    def unrounded(self) -> Floats:
        """Return the latest point, with the root's integers as its solver left them."""
        x = self.x.copy()
        roots = [(root.stage.columns, root.unrounded) for root in self._levels[0].values()]
        ((columns, values),) = (root for part in self._comm.gather(roots) for root in part)
        x[columns] = values
        return x

    def widen_boxes(self, otherwise: Status) -> Status | None:
        """Widen the boxes of unbounded stages, for a gap that no cut narrows.

        Returns:
            None if the passes can go on, "unbounded" if a box is at its widest, and `otherwise` if no stage
            has a box.
        """
        widened = [
            problem.widen_box() for level in self._levels for problem in level.values() if problem.is_boxed
        ]
        if not self._comm.any(bool(widened)):
            return otherwise
        return Status.UNBOUNDED if self._comm.any(not all(widened)) else None

    def multipliers(self) -> Floats:
        """Return the whole program's multipliers.

        Each stage's duals are mixed with the weights that its parent's duals put on its cuts.
        """
        y = np.zeros(len(self._program.row_lower))
        weights: dict[int, dict[int, float]] = defaultdict(dict)
        for root in self._levels[0].values():
            assert root.cut is not None
            weights[0][root.cut.number] = 1.0
        for level in self._levels:
            below = []
            for index, problem in level.items():
                duals, found = problem.mix(weights[index])
                y[problem.stage.rows] = -duals
                below += found
            for child, number, weight in (item for part in self._comm.gather(below) for item in part):
                weights[child][number] = weights[child].get(number, 0.0) + weight
        self._comm.add_up(y[: self._program.n_shared[1]])
        return y
