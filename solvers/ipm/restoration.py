"""Feasibility restoration: minimise the constraints' 1-norm until the filter admits a point."""

import numpy as np

from ..jit.structs import Struct, in_python
from ..jit.vectors import each, fill
from .loop import BarrierLoop
from .problem import PENALTY, BarrierProblem
from .progress import Progress
from .termination import FAILED, GOES_ON, INFEASIBLE

#: The share of the infeasibility that an ordinary restoration may leave.
RESTORED = 0.9
# A KKT error up to this shows that the violation is at a local minimum.
_STATIONARY = 1e-4
# That minimum is rarely one point, and the iterates can drift over it for hundreds of steps. So it counts as
# reached after so many iterates in a row
_SETTLED_ITERATIONS = 10
# that change the elastic objective by less than this share,
_SETTLED_CHANGE = 1e-4
# whose dual error is this small beside the price of a violation,
_SETTLED_DUAL_ERROR = 1e-6 * PENALTY
# and whose KKT error is below this share of the largest residual, which therefore owes little to the barrier.
_SETTLED_ERROR = 0.1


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
        settled, before = 0, np.inf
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
            error, residual = loop.errors.overall(0.0), functions.ranks.norm(trial.residual)
            objective = loop.steps.now.objective
            is_level = (
                abs(objective - before) <= _SETTLED_CHANGE * objective
                and loop.errors.dual <= _SETTLED_DUAL_ERROR * loop.errors.dual_scale
                and error <= _SETTLED_ERROR * residual
            )
            settled, before = settled + 1 if is_level else 0, objective
            is_settled = settled >= _SETTLED_ITERATIONS
            if status == GOES_ON and (not has_moved or error <= tol or is_settled):
                if min(residual, violation) > 100 * tol:
                    status = INFEASIBLE if error <= _STATIONARY or is_settled else FAILED
                elif has_moved and trial.infeasibility <= RESTORED * start.infeasibility:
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
