"""Starts the barrier loop and decides when it is done."""

import numpy as np

from ..arrays import Floats
from ..interface import Result, Status
from ..kkt.interface import KKTSystem
from ..monitor import Monitor
from ..nlp import BlockNLP, Point
from ..start import BOUND_PUSH, WarmStart, push_inside
from .loop import BarrierLoop, Iterate
from .problem import Problem
from .restoration import restore

_FIRST_BARRIER, _LARGEST_FIRST_MULTIPLIER, _DIVERGED = 0.1, 1e3, 1e20
_ACCEPTABLE_FACTOR, _ACCEPTABLE_ITERATIONS = 100.0, 15
_UNSCALED_FACTOR = 100.0
_ASTRAY_ITERATIONS, _CRAWLING_STEP = 10, 1e-2


def interior_point(
    nlp: BlockNLP, kkt: KKTSystem, start: Floats | WarmStart, tol: float, monitor: Monitor
) -> Result:
    loop = _first_iterate(nlp, kkt, start, tol)
    if isinstance(loop, Result):
        return loop

    def report_restoration(point: Point) -> Status | None:
        monitor.iterations += 1
        return monitor.report("restoration", point)

    status: Status | None = None
    nearly_done = astray = 0
    ceiling = start.ceiling if isinstance(start, WarmStart) else np.inf
    while status is None:
        status = monitor.report("interior", loop.iterate.trial.point)
        nearly_done = (nearly_done + 1) * _converged(loop, _ACCEPTABLE_FACTOR * tol)
        crawling = ceiling < np.inf and loop.step_length < _CRAWLING_STEP
        astray = (astray + 1) * (crawling or loop.iterate.trial.point.objective > ceiling)
        if status not in (Status.STOPPED, Status.INTERRUPTED) and _converged(loop, tol):
            status = Status.OPTIMAL
        elif status is not None:
            break
        elif nearly_done > _ACCEPTABLE_ITERATIONS:
            status = Status.ACCEPTABLE
        elif astray > _ASTRAY_ITERATIONS:
            status = Status.FAILED
        elif nlp.comm.norm(loop.iterate.trial.point.x) > _DIVERGED:
            status = Status.UNBOUNDED
        elif loop.advance():
            monitor.iterations += 1
        elif nearly_done:
            status = Status.ACCEPTABLE
        elif loop.errors.primal <= 0.01 * tol or ceiling < np.inf:
            status = Status.FAILED
        else:
            status = restore(loop, tol, report_restoration)

    problem, iterate = loop.problem, loop.iterate
    return Result(
        status,
        np.clip(iterate.trial.point.x, nlp.lower, nlp.upper),
        iterate.y * problem.row_scales / problem.objective_scale,
        monitor.iterations,
        "the line search found no acceptable step" if status is Status.FAILED else "",
    )


def _converged(loop: BarrierLoop, tol: float) -> bool:
    """Scales come from the start, where gradients may have been huge, so unscaled errors count too."""
    errors, scale, point = loop.errors, loop.problem.objective_scale, loop.iterate.trial.point
    return (
        errors.overall() <= tol
        and errors.dual <= scale * 10 * _UNSCALED_FACTOR * tol * max(1.0, point.nlp.comm.norm(point.gradient))
        and errors.largest_product <= scale * tol * max(_UNSCALED_FACTOR, abs(point.objective))
        and point.violation() <= max(1e-4, tol)
    )


def _first_iterate(
    nlp: BlockNLP, kkt: KKTSystem, start: Floats | WarmStart, tol: float
) -> BarrierLoop | Result:
    x, push = (start.x, start.push) if isinstance(start, WarmStart) else (start, BOUND_PUSH)
    point = Point(nlp, push_inside(x, nlp.lower, nlp.upper, push))
    if not (point.has_values() and point.has_derivatives()):
        return Result(Status.EVALUATION_ERROR, point.x, np.zeros(len(nlp.row_lower)))
    problem = Problem.scaled_at(point, min(1e-8, tol) / 100)
    rows, bounds, scale = problem.extra_rows, problem.bounds, problem.objective_scale
    slacks: Floats = (problem.row_scales * point.constraints)[rows]
    slacks = push_inside(slacks, problem.lower[problem.n :], problem.upper[problem.n :], push)
    trial = problem.evaluate(np.append(point.x, slacks), point)
    smallest_mu = tol * min(1.0, _UNSCALED_FACTOR * scale) / 11

    if isinstance(start, WarmStart):
        mu = max(smallest_mu, scale * start.barrier)
        y = scale * start.multipliers / problem.row_scales
        forces = bounds.change(np.append(scale * start.bound_multipliers, -y[rows]))
        return BarrierLoop(
            problem, kkt, Iterate(trial, y, np.maximum(forces, mu / bounds.gaps(trial.w))), mu, smallest_mu
        )

    z = np.ones(len(bounds.indices))
    loop = BarrierLoop(
        problem, kkt, Iterate(trial, np.zeros(len(trial.residual)), z), _FIRST_BARRIER, smallest_mu
    )
    estimate = loop.newton.least_squares_multipliers(
        point, problem.gradient(point) - bounds.spread(bounds.signs * z)
    )
    if estimate is not None and nlp.comm.norm(estimate) <= _LARGEST_FIRST_MULTIPLIER:
        loop.move_to(Iterate(trial, estimate, z))
    return loop
