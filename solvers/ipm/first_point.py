"""The first iterate of a cold or a warm start."""

import numpy as np

from ..arrays import Floats
from ..jit.structs import Struct, Vector, in_python
from ..jit.vectors import assign, each, fill
from ..start import BOUND_PUSH, WarmStart, push_inside
from .barrier import FIRST_BARRIER
from .loop import BarrierLoop
from .termination import smallest_barrier

# With an adaptive barrier, the bounds' multipliers start at this share of the objective's typical slope.
_FIRST_MULTIPLIER = 0.15
# Larger estimates of the rows' multipliers are dropped, as by IPOPT's `constr_mult_init_max`.
_LARGEST_FIRST_MULTIPLIER = 1e3
# A start is far when the constraints are this many times its own size away.
_FAR = 30.0
# In a scenario tree, each stage must wait for the one before to leave its bounds. So far less is far.
_FAR_IN_A_TREE = 0.3
# For the same reason, the variables of nonlinear terms start this far inside their bounds there.
_PUSH_IN_A_TREE = 1.0


class Start(Struct):
    """Its fields are those of a `WarmStart`. One that is not warm has only `x`, `push` and `ceiling`."""

    is_warm: bool
    x: Vector
    multipliers: Vector
    bound_multipliers: Vector
    barrier: float
    push: float
    ceiling: float

    def __init__(self, start: Floats | WarmStart) -> None:
        if isinstance(start, WarmStart):
            self.x, self.multipliers, self.bound_multipliers = (
                np.ascontiguousarray(vector, float)
                for vector in (start.x, start.multipliers, start.bound_multipliers)
            )
            self.is_warm, self.barrier, self.push, self.ceiling = (
                True,
                start.barrier,
                start.push,
                start.ceiling,
            )
        else:
            self.x, self.push, self.ceiling = np.ascontiguousarray(start, float), BOUND_PUSH, np.inf

    def begins(self, loop: BarrierLoop, tol: float, adaptive: bool) -> bool:
        """Scale the loop's problem, and give it its first iterate. False if a function is undefined."""
        problem, functions, now = loop.problem, loop.problem.functions, loop.steps.now
        point, push, rows = now.point, self.push, problem.extras.indices
        for i in each(self.x):
            point.x[i] = now.x[i] = push_inside(self.x[i], functions.lower[i], functions.upper[i], push)
        functions.evaluate(point)
        if not (functions.ranks.norm(point.values) < np.inf and functions.differentiate(point)):
            return False
        problem.scale_at(point, tol)
        for k in each(rows):
            value = problem.row_scales[rows[k]] * point.constraints[rows[k]]
            now.extras[k] = push_inside(value, problem.lower.extras[k], problem.upper.extras[k], push)
        problem.take_values(now)
        smallest = smallest_barrier(tol, problem.objective_scale)
        loop.steps.newton.is_warm = self.is_warm
        mu = self._warm(loop, smallest) if self.is_warm else self._cold(loop, adaptive)
        loop.begin(max(mu, smallest), smallest, adaptive)
        return True

    def _warm(self, loop: BarrierLoop, smallest: float) -> float:
        """Fill in the multipliers, and return μ."""
        problem, now, scale = loop.problem, loop.steps.now, loop.problem.objective_scale
        given, mu = problem.scratch, max(scale * self.barrier, smallest)
        for j in each(now.y):
            now.y[j] = scale * self.multipliers[j] / problem.row_scales[j]
        for i in each(given.x):
            given.x[i] = scale * self.bound_multipliers[i]
        for k in each(given.extras):
            given.extras[k] = -now.y[problem.extras.indices[k]]
        problem.bounds.selection.times(given.w, now.z)
        for k in each(now.z):
            now.z[k] = np.maximum(now.z[k], mu * problem.bounds.weights[k] / now.slacks[k])
        return mu

    def _cold(self, loop: BarrierLoop, adaptive: bool) -> float:
        """Likewise, with the y that balance the gradient best."""
        problem, steps, newton, bounds = loop.problem, loop.steps, loop.steps.newton, loop.problem.bounds
        ranks, scale = problem.functions.ranks, problem.objective_scale
        # The multipliers follow the objective's slopes. Too weak a barrier blocks steps, and S barriers of
        # the usual size would swamp an objective with weights of 1/S.
        size = (
            _FIRST_MULTIPLIER * scale * problem.functions.typical_slope(steps.now.point) if adaptive else 1.0
        )
        mu = size * FIRST_BARRIER
        is_factored = newton.n_rows > 0 and newton.factors_for_least_squares(steps.now.point)
        far = (_FAR_IN_A_TREE if bounds.is_weighted else _FAR) * max(1.0, ranks.norm(steps.now.w))
        if is_factored and ranks.norm(steps.now.residual) >= far and self._moves_as_mehrotra(loop, far):
            mu *= max(1.0, bounds.owned.total(steps.now.slacks) / max(1.0, bounds.owned.count))
        now = steps.now
        for k in each(now.z):
            now.z[k] = size * bounds.weights[k]
        fill(now.y, 0.0)
        if is_factored:
            fill(newton.rw.w, 0.0)
            for i in each(now.x):
                newton.rw.x[i] = -scale * now.point.gradient[i]
            bounds.selection.add_to(newton.rw.w, 1.0, now.z)
            fill(newton.rc, 0.0)
            newton.system.tolerance = 1e-3 * ranks.norm(newton.rw.w)
            if newton.solves_again() and ranks.norm(newton.dy) <= _LARGEST_FIRST_MULTIPLIER:
                assign(now.y, newton.dy)
        return mu

    @in_python
    def _moves_as_mehrotra(self, loop: BarrierLoop, far: float) -> bool:
        """Mehrotra's start, where linear constraints are far away: meet them, then keep well off the bounds.

        From beside a bound, each step could only multiply the distance from it by a little.
        """
        problem, steps, newton, nlp = loop.problem, loop.steps, loop.steps.newton, loop.problem.functions.nlp
        if not nlp.has_linear_constraints:
            return False
        newton.system.tolerance, newton.rw.w[:], newton.rc[:] = 1e-3 * far, 0.0, -steps.now.residual
        if not newton.solves_again() or (distance := nlp.comm.norm(newton.dw.w)) < far:
            return False
        # The objective's nonlinear terms may not bear so large a push.
        curved, lower, upper = (
            np.append(nlp.curved, np.zeros(problem.sizes[1], bool)),
            problem.lower.w,
            problem.upper.w,
        )
        gentle = min(distance, _PUSH_IN_A_TREE) if problem.bounds.is_weighted else 0.0
        room = np.minimum(np.where(curved, gentle, distance), (upper - lower) / 4)
        steps.trial.w[:] = push_inside(
            np.clip(steps.now.w + newton.dw.w, lower + room, upper - room), lower, upper
        )
        problem.evaluate(steps.trial)
        if is_defined := steps.trial_is_defined():
            steps.take()
        return is_defined
