"""Runs the barrier loop, with restoration, until it is done.

The loop is written so that it runs both as Python and as one compiled kernel. The kernel is far faster on a
small NLP, but it takes seconds to compile. So a process's first solve uses it only if it is in the cache.
"""

import numpy as np

from ..arrays import Floats
from ..interface import Result, Status
from ..jit.struct_kernel import StructKernel
from ..jit.structs import Struct, opened
from ..kkt.interface import KKTSystem
from ..monitor import Monitor
from ..nlp import BlockNLP
from ..start import WarmStart
from .first_point import Start
from .functions import Functions
from .linear_system import LinearSystem
from .loop import BarrierLoop
from .minimum import MinimumTest
from .problem import BarrierProblem
from .progress import Progress
from .restoration import RESTORED, Restoration
from .termination import (
    ACCEPTABLE,
    EVALUATION_ERROR,
    FAILED,
    GOES_ON,
    INTERRUPTED,
    OPTIMAL,
    STATUSES,
    STOPPED,
    Termination,
)

# A square system that Newton's method has not solved by then is left to the barrier and to restoration.
_MOST_ROOT_STEPS = 40
# A jammed run would jam again after a small gain. So its restoration may leave only this share of the
# infeasibility, which on an infeasible problem makes it go on to the least violation.
_RESTORED_AFTER_A_JAM = 1e-6


class Run(Struct):
    """All that a run needs. It can be repeated with other numbers, if bounds stay finite or equal."""

    loop: BarrierLoop
    start: Start
    progress: Progress
    tol: float
    #: As in `Barrier`. A cold run with it also fails if its first step meets negative curvature.
    adaptive: bool
    #: If so, it only looks for a feasible point.
    ignores_objective: bool
    #: What it found besides its last iterate.
    least_violation: float
    is_minimum: bool
    _minimum_test: MinimumTest
    _is_square: bool
    _termination: Termination
    _restoration: Restoration

    def __init__(self, nlp: BlockNLP, kkt: KKTSystem, start: Start, tol: float, progress: Progress) -> None:
        functions = Functions(nlp)
        self.loop = BarrierLoop(BarrierProblem(functions), LinearSystem(functions, kkt))
        self.start, self.tol, self.progress, self._is_square = (
            start,
            tol,
            progress,
            nlp.degrees_of_freedom <= 0,
        )
        self._termination, self._restoration = Termination(self.loop), Restoration(self.loop)
        self._minimum_test = MinimumTest(self.loop)

    def solve(self) -> int:
        """Returns a place in `STATUSES`."""
        status = self._iterate()
        self.is_minimum = status in (OPTIMAL, ACCEPTABLE) and self._minimum_test.passes()
        return status

    def _iterate(self) -> int:
        loop, progress, termination = self.loop, self.progress, self._termination
        progress.iterations, self.least_violation = 0, np.inf
        if not self.start.begins(loop, self.tol, self.adaptive):
            return EVALUATION_ERROR
        if self.ignores_objective:
            return self._restoration.run(progress, self.tol, 0.0)
        termination.begin(self.start.ceiling, self.tol)
        is_square, root_steps_left, status = self._is_square, _MOST_ROOT_STEPS, GOES_ON
        while status == GOES_ON:
            violation = loop.problem.functions.violation(loop.steps.now.point)
            self.least_violation = min(self.least_violation, violation)
            stop, ending = progress.report(loop, violation), termination.ending(violation)
            if is_square and ending == GOES_ON and termination.is_feasible:
                is_square, ending = False, OPTIMAL if loop.settles_multipliers() else GOES_ON
            # A limit that is reached at a solution does not matter, but the user's word is final.
            if ending != GOES_ON and stop not in (STOPPED, INTERRUPTED):
                return ending
            if stop != GOES_ON:
                return stop
            if progress.iterations >= progress.patience:
                return FAILED
            if is_square and root_steps_left and loop.steps_to_root():
                progress.iterations += 1
                root_steps_left -= 1
            elif not termination.is_stuck and loop.advances(0.0):
                root_steps_left, status = 0, self._review_step()
            else:
                status = termination.ending_without_step()
                if status == GOES_ON:
                    share = _RESTORED_AFTER_A_JAM if termination.is_jammed else RESTORED
                    status = self._restoration.run(progress, self.tol, share)
        return status

    def _review_step(self) -> int:
        self.progress.iterations += 1
        if self._termination.is_hovering:
            self.loop.refit_multipliers()
        is_first = self.progress.iterations == 1 and self.adaptive and not self.start.is_warm
        # Where the start is not convex, a strong barrier tends to lead to a better local optimum.
        return FAILED if is_first and self.loop.steps.newton.met_negative_curvature else GOES_ON


_open = opened(Run)


def _solve(address: int) -> int:
    return _open(address).solve()


#: Runs `Run.solve`.
KERNEL = StructKernel(_solve)


def interior_point(
    nlp: BlockNLP,
    kkt: KKTSystem,
    start: Floats | WarmStart,
    tol: float,
    monitor: Monitor,
    patience: float,
    adaptive: bool,
) -> Result:
    """The solve fails if it takes more than `patience` iterations. `adaptive` is as in `Run`."""
    run = Run(nlp, kkt, Start(start), tol, Progress(monitor, patience))
    run.adaptive = adaptive
    result = _result_of(run, monitor)
    if result.status is Status.UNBOUNDED and run.least_violation > 100 * tol:
        # A ray shows nothing unless some point is feasible.
        run.start, run.progress = Start(run.start.x), Progress(monitor, np.inf)
        run.adaptive, run.ignores_objective = False, True
        if (nearest := _result_of(run, monitor)).status is Status.INFEASIBLE:
            return nearest
    return result


def _result_of(run: Run, monitor: Monitor) -> Result:
    problem, first_iteration = run.loop.problem, monitor.iterations
    nlp, kkt = problem.functions.nlp, run.loop.steps.newton.system.kkt
    # The two ways round differently, and ranks must agree to the last bit.
    is_compiled = not nlp.comm.any(not KERNEL.ready(monitor.may_compile))
    status = STATUSES[KERNEL.run(run.address) if is_compiled else run.solve()] or Status.STOPPED
    now, monitor.iterations = run.loop.steps.now, first_iteration + run.progress.iterations
    x = np.minimum(np.maximum(now.x, nlp.lower), nlp.upper)
    if status is Status.EVALUATION_ERROR:
        return Result(status, x, np.zeros(len(now.y)))
    return Result(
        status,
        x,
        now.y * problem.row_scales / problem.objective_scale,
        monitor.iterations,
        "no step led on towards a KKT point" if status is Status.FAILED else "",
        is_minimum=run.is_minimum and kkt.counts_exactly,
    )
