"""Feasibility restoration: minimise the constraints' 1-norm until the filter admits a point."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..interface import Status
from .barrier import Barrier
from .loop import BarrierLoop, Iterate
from .problem import BarrierProblem
from .selection import Selection

_PENALTY = 1000.0


def restore(
    main: BarrierLoop, tol: float, report: Callable[[BarrierLoop], Status | None], required_gain: float = 0.9
) -> Status | None:
    """Move `main` to a more feasible point, or to the last point tried and say why that failed."""
    problem, start = main.problem, main.iterate.trial
    size = len(start.w)
    main.barrier.hold(main.errors)
    main.search.exclude(start.infeasibility, start.barrier(main.mu))
    loop = _elastic_loop(main)
    status: Status | None = None
    while status is None:
        # Keeps steps short beside the variables, without changing the problem's solutions.
        nearness = 1 / np.maximum(1.0, np.abs(loop.iterate.trial.w[: problem.n])) ** 2
        moved = loop.advance(np.pad(np.sqrt(loop.mu) * nearness, (0, len(loop.problem.extras))))
        latest = loop.iterate.trial
        trial = problem.evaluate(latest.w[:size], latest.point)
        status = report(loop)
        gained = trial.infeasibility <= required_gain * start.infeasibility
        if moved and gained and main.search.admits(trial.infeasibility, trial.barrier(main.mu)):
            break
        if status is None and (not moved or loop.errors.overall() <= tol):
            if min(problem.nlp.comm.norm(trial.residual), trial.point.violation) > 100 * tol:
                status = Status.INFEASIBLE if loop.errors.overall() <= 1e-4 else Status.FAILED
            elif gained and moved:
                main.search.reset()
                break
            else:
                status = Status.FAILED
    z = np.minimum(main.mu / trial.slacks, _PENALTY)
    main.move_to(Iterate(trial, np.zeros(len(trial.residual)), z))
    return status


def _elastic_loop(main: BarrierLoop) -> BarrierLoop:
    start = main.iterate.trial
    mu = max(main.mu, main.errors.primal)
    # The elastic variables that are best for the barrier problem while w stands still.
    half, width = start.residual / 2, mu / (2 * _PENALTY)
    larger = np.abs(half) + np.hypot(half, width)
    smaller = width**2 / larger
    over, under = (width + np.where(side, larger, smaller) for side in (half > 0, half <= 0))
    elastic = _with_elastic_variables(main.problem)
    trial = elastic.evaluate(np.concatenate([start.w, over, under]), start.point)
    z = np.minimum(mu / trial.slacks, 2 * _PENALTY)
    return BarrierLoop(
        elastic,
        main.newton.kkt,
        Iterate(trial, np.zeros(len(half)), z),
        Barrier(elastic.bounds, mu, main.barrier.smallest, adaptive=False),
    )


def _with_elastic_variables(problem: BarrierProblem) -> BarrierProblem:
    m = len(problem.target)
    return replace(
        problem,
        objective_scale=0.0,
        extras=Selection(
            np.append(problem.extras.indices, np.tile(np.arange(m), 2)), len(problem.extras) + m
        ),
        extra_costs=np.append(problem.extra_costs, np.full(2 * m, _PENALTY)),
        lower=np.append(problem.lower, np.zeros(2 * m)),
        upper=np.append(problem.upper, np.full(2 * m, np.inf)),
    )
