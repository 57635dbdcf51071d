"""Runs the barrier loop, with restoration, until it is done."""

import numpy as np

from ..arrays import Floats
from ..interface import Result, Status
from ..kkt.interface import KKTSystem
from ..monitor import Monitor
from ..nlp import BlockNLP, Point
from ..start import BOUND_PUSH, WarmStart, push_inside
from .first_point import first_loop
from .loop import BarrierLoop
from .restoration import restore
from .termination import Termination

# A square system that Newton's method has not solved by then is left to the barrier and to restoration.
_MOST_ROOT_STEPS = 40


def interior_point(
    nlp: BlockNLP,
    kkt: KKTSystem,
    start: Floats | WarmStart,
    tol: float,
    monitor: Monitor,
    patience: float,
    adaptive: bool,
) -> Result:
    """The solve fails if it takes more than `patience` iterations.

    `adaptive` is as in `Barrier`. A cold solve with it also fails if its first step meets negative curvature.
    """
    warm = start if isinstance(start, WarmStart) else None
    x, push = (start.x, start.push) if isinstance(start, WarmStart) else (start, BOUND_PUSH)
    point = Point(nlp, push_inside(x, nlp.lower, nlp.upper, push))
    if not (point.has_values() and point.has_derivatives()):
        return Result(Status.EVALUATION_ERROR, point.x, np.zeros(len(nlp.row_lower)))
    loop = first_loop(point, kkt, warm, tol, adaptive)
    # Its derivatives are large.
    del point

    def report(phase: str, running: BarrierLoop) -> Status | None:
        return monitor.report(
            phase,
            running.iterate.trial.point,
            dual_error=running.errors.dual,
            barrier=running.mu,
            regularisation=running.newton.shift,
            step_length=running.step_length,
            **kkt.report()._asdict(),
        )

    def report_restoration(elastic: BarrierLoop) -> Status | None:
        monitor.iterations += 1
        return report("restoration", elastic)

    termination = Termination(loop, warm.ceiling if warm else np.inf, tol)
    first_iteration, least_violation = monitor.iterations, np.inf
    is_square = nlp.is_square
    root_steps_left = _MOST_ROOT_STEPS
    status: Status | None = None
    while status is None:
        stop = report("interior", loop)
        least_violation = min(least_violation, loop.iterate.trial.point.violation)
        ending = termination.ending()
        if is_square and not ending and termination.is_feasible:
            is_square, ending = False, Status.OPTIMAL if loop.settle_multipliers() else None
        if stop or ending:
            # A limit that is reached at a solution does not matter, but the user's word is final.
            status = stop if stop in (Status.STOPPED, Status.INTERRUPTED) else ending or stop
        elif monitor.iterations >= first_iteration + patience:
            status = Status.FAILED
        elif is_square and root_steps_left and loop.step_to_root():
            monitor.iterations += 1
            root_steps_left -= 1
        elif loop.advance():
            monitor.iterations += 1
            root_steps_left = 0
            if termination.is_hovering:
                loop.refit_multipliers()
            if (
                monitor.iterations == first_iteration + 1
                and adaptive
                and not warm
                and loop.newton.met_negative_curvature
            ):
                # Where the start is not convex, a strong barrier tends to lead to a better local optimum.
                status = Status.FAILED
        else:
            status = termination.ending_without_step() or restore(loop, tol, report_restoration)

    problem, iterate = loop.problem, loop.iterate
    if status is Status.UNBOUNDED and least_violation > 100 * tol:
        # A ray shows nothing unless some point is feasible.
        loop = first_loop(Point(nlp, push_inside(x, nlp.lower, nlp.upper)), kkt, None, tol, adaptive=False)
        if restore(loop, tol, report_restoration, required_gain=0.0) is Status.INFEASIBLE:
            status, problem, iterate = Status.INFEASIBLE, loop.problem, loop.iterate
    return Result(
        status,
        np.clip(iterate.trial.point.x, nlp.lower, nlp.upper),
        iterate.y * problem.row_scales / problem.objective_scale,
        monitor.iterations,
        "no step led on towards a KKT point" if status is Status.FAILED else "",
        is_minimum=loop.shows_a_minimum,
    )
