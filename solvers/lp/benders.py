"""Nested Benders decomposition. Each depth of the tree is solved in parallel."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import Floats
from ..comm import Communicator
from ..interface import SOLVED, Measured, ParallelSolver, Result, Status
from ..monitor import Monitor
from .program import NO_MULTIPLIERS, LinearProgram
from .stage import Cut, StageProblem, TreeStage

# The root's integers are relaxed until the gap is this small, since that gives cuts far more cheaply.
_RELAXED_GAP = 1e-4


class BendersSolver(ParallelSolver):
    """Benders decomposition of a linear graph, whose root alone may have integer variables.

    Args:
        root: The name of a node or a subgraph. By default the one with the integers, a hub, or the first.
        tol: The gap between the objective and its bound that counts as optimal, relative if they exceed 1.
        max_iter: The most passes down and up the tree.
        time_limit: The most seconds.
        comm: An mpi4py communicator. By default, all the ranks of the launch.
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

    def solve(
        self, program: LinearProgram, stages: list[TreeStage], comm: Communicator, monitor: Monitor
    ) -> Result:
        unit = _cost_unit(program.cost, comm)
        program = replace(program, cost=program.cost / unit, offset=program.offset / unit)
        tree = _Tree(program, stages, comm, self.tol / 10, time.perf_counter() + self.time_limit)
        relaxed = has_integers = bool(program.integer[: program.n_shared[0]].any())
        best, bound, lowest = Measured(tree.x, np.inf, np.inf), -np.inf, np.inf
        status: Status | None = None
        while status is None:
            cost, latest = unit * tree.descend(), unit * tree.bound
            monitor.iterations += 1
            lowest, bound = min(lowest, cost), max(bound, latest)
            if cost < best.objective and not relaxed:
                best = Measured(tree.x.copy(), cost, 0.0)
            stop = monitor.report("benders", best, bound=bound)
            gap = (lowest - latest) / max(min(1.0, unit), abs(lowest)) if lowest < np.inf else np.inf
            if tree.failure or (gap <= self.tol and not relaxed):
                status = tree.failure or Status.OPTIMAL
            elif stop:
                status = stop
            elif relaxed and (gap <= _RELAXED_GAP or not tree.ascend()):
                relaxed, lowest = False, np.inf
                tree.require_integers()
            elif not relaxed and not tree.ascend():
                status = tree.failure or (Status.ACCEPTABLE if gap <= 100 * self.tol else tree.widen_boxes())
        y = unit * tree.multipliers() if status in SOLVED and not has_integers else NO_MULTIPLIERS
        detail = "a stage's LP failed or the cuts stopped closing the gap, so check the scaling" * (
            status is Status.FAILED
        )
        return Result(status, best.x, y, monitor.iterations, detail, min(bound, best.objective))


def _cost_unit(cost: Floats, comm: Communicator) -> float:
    """HiGHS's tolerances are absolute. A few huge penalties must not make them swamp the usual costs."""
    sizes = np.abs(cost[cost != 0])
    usual = comm.max(float(np.median(sizes)) if len(sizes) else 0.0)
    return float(2.0 ** np.round(np.log2(usual * comm.norm(sizes) or 1.0) / 2))


class _Tree:
    def __init__(
        self, program: LinearProgram, stages: list[TreeStage], comm: Communicator, gap: float, deadline: float
    ) -> None:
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
                        program, stages, index, children[index], gap
                    )
        self.x: Floats = np.clip(0.0, program.lower, program.upper)
        self.bound = -np.inf
        #: Why there is no solution to be found.
        self.failure: Status | None = None
        self._reached: set[int] = set()

    def _solve(self, problem: StageProblem) -> Status:
        return problem.solve(self.x, self._deadline - time.perf_counter())

    def _note(self, failures: Sequence[Status]) -> None:
        self.failure = self.failure or next(
            (status for part in self._comm.gather(failures) for status in part), None
        )

    def descend(self) -> float:
        """Solve each stage at its parent's values. Returns the cost, or infinity unless all are feasible."""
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
        """Pass cuts up to the root. False if none of them was news."""
        cuts: list[Cut] = []
        news, failures = False, []
        for depth, level in reversed(list(enumerate(self._levels))):
            parents = ((self._stages[cut.stage].parent, cut) for cut in cuts)
            changed = {parent for parent, cut in parents if parent in level and level[parent].add(cut)}
            news |= bool(changed)
            for index in sorted(changed) if depth else ():
                if (status := self._solve(level[index])) is not Status.OPTIMAL and level[index].cut is None:
                    failures.append(status)
            mine = [problem.cut for index, problem in level.items() if index in self._reached and problem.cut]
            cuts = [cut for part in self._comm.gather(mine) for cut in part]
        self._note(failures)
        return self._comm.any(news) and self.failure is None

    def require_integers(self) -> None:
        for root in self._levels[0].values():
            root.require_integers(np.flatnonzero(self._program.integer[root.stage.columns]))

    def widen_boxes(self) -> Status | None:
        """For when every cut is exact, and the gap is still open."""
        widened = [
            problem.widen_box() for level in self._levels for problem in level.values() if problem.is_boxed
        ]
        if not self._comm.any(bool(widened)):
            return Status.FAILED
        return Status.UNBOUNDED if self._comm.any(not all(widened)) else None

    def multipliers(self) -> Floats:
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
