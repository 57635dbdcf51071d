"""Starts the barrier loop and decides when it is done."""

import numpy as np

from ..arrays import Floats
from ..interface import Result, Status
from ..kkt.interface import KKTSystem
from ..monitor import Monitor
from ..nlp import BlockNLP, Point
from ..start import BOUND_PUSH, WarmStart, push_inside
from .barrier import FIRST_BARRIER, Barrier
from .loop import BarrierLoop, Iterate
from .problem import Problem
from .restoration import restore
from .watch import UNSCALED_FACTOR, Watch

_FIRST_MULTIPLIER, _LARGEST_FIRST_MULTIPLIER = 0.15, 1e3


def interior_point(
    nlp: BlockNLP,
    kkt: KKTSystem,
    start: Floats | WarmStart,
    tol: float,
    monitor: Monitor,
    patience: float,
    adaptive: bool,
) -> Result:
    """The solve fails if it takes more than `patience` iterations. `adaptive` is as in `Barrier`."""
    loop = _first_iterate(nlp, kkt, start, tol, adaptive)
    if isinstance(loop, Result):
        return loop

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

    watch = Watch(loop, start.ceiling if isinstance(start, WarmStart) else np.inf, tol)
    last_iteration = monitor.iterations + patience
    status: Status | None = None
    while status is None:
        stop = report("interior", loop)
        ending = watch.ending()
        if stop or ending:
            # A limit that is reached at a solution does not matter, but the user's word is final.
            status = stop if stop in (Status.STOPPED, Status.INTERRUPTED) else ending or stop
        elif monitor.iterations >= last_iteration:
            status = Status.FAILED
        elif loop.advance():
            monitor.iterations += 1
        else:
            status = watch.ending_without_step() or restore(loop, tol, report_restoration)

    problem, iterate = loop.problem, loop.iterate
    return Result(
        status,
        np.clip(iterate.trial.point.x, nlp.lower, nlp.upper),
        iterate.y * problem.row_scales / problem.objective_scale,
        monitor.iterations,
        "no step led on towards a KKT point" if status is Status.FAILED else "",
    )


def _first_iterate(
    nlp: BlockNLP, kkt: KKTSystem, start: Floats | WarmStart, tol: float, adaptive: bool
) -> BarrierLoop | Result:
    x, push = (start.x, start.push) if isinstance(start, WarmStart) else (start, BOUND_PUSH)
    point = Point(nlp, push_inside(x, nlp.lower, nlp.upper, push))
    if not (point.has_values() and point.has_derivatives()):
        return Result(Status.EVALUATION_ERROR, point.x, np.zeros(len(nlp.row_lower)))
    problem = Problem.scaled_at(point, min(1e-8, tol))
    rows, bounds, scale = problem.extras.indices, problem.bounds, problem.objective_scale
    slacks: Floats = (problem.row_scales * point.constraints)[rows]
    slacks = push_inside(slacks, problem.lower[problem.n :], problem.upper[problem.n :], push)
    trial = problem.evaluate(np.append(point.x, slacks), point)
    smallest_mu = tol * min(1.0, UNSCALED_FACTOR * scale) / 11

    if isinstance(start, WarmStart):
        mu = max(smallest_mu, scale * start.barrier)
        y = scale * start.multipliers / problem.row_scales
        forces = bounds.selection.times(np.append(scale * start.bound_multipliers, -y[rows]))
        return BarrierLoop(
            problem,
            kkt,
            Iterate(trial, y, np.maximum(forces, mu / trial.gaps)),
            Barrier(bounds, mu, smallest_mu, adaptive),
        )

    # Weights of 1/S make the multipliers small, and S barriers of the usual size would swamp the objective.
    size = min(1.0, _FIRST_MULTIPLIER * scale * point.typical_slope()) if adaptive else 1.0
    z = np.full(len(bounds.selection), size)
    loop = BarrierLoop(
        problem,
        kkt,
        Iterate(trial, np.zeros(len(trial.residual)), z),
        Barrier(bounds, size * FIRST_BARRIER, smallest_mu, adaptive),
    )
    estimate = loop.newton.least_squares_multipliers(
        point, bounds.selection.add_to(problem.gradient(point), z, sign=-1)
    )
    if estimate is not None and nlp.comm.norm(estimate) <= _LARGEST_FIRST_MULTIPLIER:
        loop.move_to(Iterate(trial, estimate, z))
    return loop
