"""Feasibility restoration: minimise the constraints' 1-norm until the filter admits a point."""

import numpy as np

from ..jit.structs import Struct, in_python
from ..jit.vectors import each, fill
from .loop import BarrierLoop
from .problem import PENALTY, BarrierProblem
from .progress import Progress
from .termination import FAILED, GOES_ON, INFEASIBLE


class Restoration(Struct):
    """It runs a second loop, on the main loop's problem with elastic variables."""

    _main: BarrierLoop
    _elastic: BarrierLoop

    def __init__(self, main: BarrierLoop) -> None:
        self._main, self._has_loop = main, False

    def run(self, progress: Progress, tol: float, required_gain: float) -> int:
        """Move the main loop to a more feasible point, or to the last point tried and say why that failed.

        `required_gain` is the share of the infeasibility that may be left.
        """
        main, problem, functions = self._main, self._main.problem, self._main.problem.functions
        start, trial = main.steps.now, main.steps.trial
        main.barrier.hold(start.errors)
        mu = main.barrier.mu
        main.search.exclude(start.infeasibility, start.barrier(mu))
        self._begin()
        loop, status = self._elastic, GOES_ON
        while status == GOES_ON:
            has_moved = loop.advances(np.sqrt(loop.barrier.mu))
            for i in each(trial.w):
                trial.w[i] = loop.steps.now.w[i]
            problem.evaluate(trial)
            violation = functions.violation(trial.point)
            progress.iterations += 1
            status = progress.report(loop, violation)
            has_gained = has_moved and trial.infeasibility <= required_gain * start.infeasibility
            if has_gained and main.search.admits(trial.infeasibility, trial.barrier(mu)):
                break
            if status == GOES_ON and (not has_moved or loop.errors.overall(0.0) <= tol):
                if min(functions.ranks.norm(trial.residual), violation) > 100 * tol:
                    status = INFEASIBLE if loop.errors.overall(0.0) <= 1e-4 else FAILED
                elif has_gained:
                    main.search.reset()
                    break
                else:
                    status = FAILED
        functions.forget(loop.steps.now.point)
        fill(trial.y, 0.0)
        for k in each(trial.z):
            trial.z[k] = np.minimum(mu / trial.slacks[k], PENALTY)
        problem.measure(trial)
        main.steps.take()
        return status

    @in_python
    def _begin(self) -> None:
        main, start = self._main.problem, self._main.steps.now
        if not self._has_loop:
            self._elastic = BarrierLoop(BarrierProblem(main.functions, True), self._main.steps.newton.system)
            self._has_loop = True
        problem, now, size = self._elastic.problem, self._elastic.steps.now, len(start.w)
        problem.row_scales[:], problem.target[:] = main.row_scales, main.target
        problem.lower.w[:size], problem.upper.w[:size] = main.lower.w, main.upper.w
        problem.bounds.place(problem.lower.w, problem.upper.w)
        mu = max(self._main.barrier.mu, start.errors.primal)
        # The elastic variables that are best for the barrier problem while w stands still.
        half, width = start.residual / 2, mu / (2 * PENALTY)
        larger = np.abs(half) + np.hypot(half, width)
        over, under = (width + np.where(side, larger, width**2 / larger) for side in (half > 0, half <= 0))
        now.w[:] = np.concatenate([start.w, over, under])
        problem.evaluate(now)
        now.y[:], now.z[:] = 0.0, np.minimum(mu / now.slacks, 2 * PENALTY)
        self._elastic.begin(mu, self._main.barrier.smallest, False)
