"""The first iterate of a cold or a warm start."""

import numpy as np

from ..arrays import Floats
from ..kkt.interface import KKTSystem
from ..nlp import Point
from ..start import BOUND_PUSH, WarmStart, push_inside
from .barrier import FIRST_BARRIER, Barrier
from .loop import BarrierLoop, Iterate
from .newton import NewtonSystem
from .problem import BarrierProblem, Trial
from .termination import smallest_barrier

_FIRST_MULTIPLIER, _LARGEST_FIRST_MULTIPLIER = 0.15, 1e3
# A start is far when the constraints are this many times its own size away.
_FAR = 30.0


def first_loop(
    point: Point, kkt: KKTSystem, warm: WarmStart | None, tol: float, adaptive: bool
) -> BarrierLoop:
    problem = BarrierProblem.scaled_at(point, min(1e-8, tol))
    rows, bounds, scale = problem.extras.indices, problem.bounds, problem.objective_scale
    row_slacks: Floats = (problem.row_scales * point.constraints)[rows]
    lower, upper = problem.lower[problem.n :], problem.upper[problem.n :]
    row_slacks = push_inside(row_slacks, lower, upper, warm.push if warm else BOUND_PUSH)
    trial = problem.evaluate(np.append(point.x, row_slacks), point)

    def loop(trial: Trial, y: Floats, z: Floats, mu: float) -> BarrierLoop:
        smallest = smallest_barrier(tol, scale)
        return BarrierLoop(
            problem, kkt, Iterate(trial, y, z), Barrier(bounds, max(mu, smallest), smallest, adaptive)
        )

    if warm:
        mu, y = (
            max(scale * warm.barrier, smallest_barrier(tol, scale)),
            scale * warm.multipliers / problem.row_scales,
        )
        given = bounds.selection.times(np.append(scale * warm.bound_multipliers, -y[rows]))
        return loop(trial, y, np.maximum(given, mu / trial.slacks), mu)

    # The multipliers follow the objective's slopes. Too weak a barrier blocks steps, and S barriers of the
    # usual size would swamp an objective with weights of 1/S.
    size = _FIRST_MULTIPLIER * scale * point.typical_slope() if adaptive else 1.0
    z, y, mu = np.full(len(bounds.selection), size), np.zeros(len(trial.residual)), size * FIRST_BARRIER
    newton = NewtonSystem(problem, kkt)
    if newton.factor_for_least_squares(point):
        if point.nlp.has_linear_constraints and (moved := _mehrotra_start(problem, newton, trial)):
            trial, mu = moved, max(mu, FIRST_BARRIER * bounds.dot(moved.slacks, z) / max(1.0, bounds.count))
        descent = bounds.selection.add_to(-problem.gradient(trial.point), z)
        kkt.tolerance = 1e-3 * point.nlp.comm.norm(descent)
        if (step := newton.again(descent, y)) and point.nlp.comm.norm(step[1]) <= _LARGEST_FIRST_MULTIPLIER:
            y = step[1]
    return loop(trial, y, z, mu)


def _mehrotra_start(problem: BarrierProblem, newton: NewtonSystem, trial: Trial) -> Trial | None:
    """Mehrotra's start, where linear constraints are far away: meet them, then keep well off the bounds.

    From beside a bound, each step could only multiply the distance from it by a little.
    """
    comm, size = problem.nlp.comm, problem.nlp.comm.norm(trial.w)
    far = _FAR * max(1.0, size)
    if comm.norm(trial.residual) < far:
        return None
    newton.kkt.tolerance = 1e-3 * far
    step = newton.again(np.zeros(len(trial.w)), -trial.residual)
    if step is None or (distance := comm.norm(step[0])) < far:
        return None
    # The objective's nonlinear terms may not bear so large a push.
    curved = np.append(problem.nlp.curved, np.zeros(len(problem.extras), bool))
    room = np.minimum(np.where(curved, 0.0, distance), (problem.upper - problem.lower) / 4)
    w = np.clip(trial.w + step[0], problem.lower + room, problem.upper - room)
    moved = problem.evaluate(push_inside(w, problem.lower, problem.upper))
    return moved if np.isfinite(moved.infeasibility) and moved.point.has_derivatives() else None
