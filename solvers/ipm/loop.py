"""The barrier iteration. Both the NLP and its restoration problem are solved by this loop."""

import numpy as np

from ..jit.structs import Struct, in_python
from ..jit.vectors import assign, each, fill
from .barrier import Barrier
from .errors import KKTErrors
from .line_search import FilterSearch
from .linear_system import LinearSystem
from .problem import BarrierProblem
from .steps import Steps

# An iterative method may leave this share of the KKT error in a step while μ is free,
_FREE_ERROR = 1e-2
# and this share while μ is held, since that barrier problem must then be solved.
_PLAIN_ERROR = 1e-3
# Near a solution the filter may refuse good steps. A full step is then forced, much as by IPOPT's watchdog.
_BLOCKED_STEP_SHARE = 0.05  # of the longest step that the bounds allow
_NEAR_SOLUTION = 1e-5  # in the barrier parameter and the primal error
# Forced steps give up the filter's guarantee, so a run gets only a few.
_MAX_FORCED_STEPS = 5
#: Over a move of this relative size, the Hessian hardly changes.
SHORT_MOVE = 1e-3
# Newton steps of this relative size are rounding errors, and so are the residuals that cause them.
_TINY_MOVE = 1e-11
# So many regularised steps in a row suggest that the iterates follow a ridge,
_LINGERING_STEPS = 10
# if their moves and their violation are below this.
_LINGERING = 3e-3
_RIDGE_STEP = 0.05  # relative to the variables' sizes
_CLEARLY_NEGATIVE = 1.05  # the least δ / (δ + λ) that shows an eigenvalue λ to be negative
_SHORTEST_ROOT_STEP = 1e-3  # below which the barrier must lead the way to a square system's root
_SLOW_FALL = 0.7  # the share of the dual error that a step leaves, if it has made no real progress
_MANY_BLOCKS = 4  # from which a few of them may lag behind the step of the others
_SETTLED = 1e-8  # the dual error that a square system may keep, relative to the objective's slope


class BarrierLoop(Struct):
    """It decides which steps to take."""

    problem: BarrierProblem
    steps: Steps
    barrier: Barrier
    search: FilterSearch
    step_length: float
    #: The last step's largest change of a variable and of a multiplier, relative to their sizes.
    _movement: float
    _dual_movement: float
    _tiny_steps: int
    _shifted_steps: int
    _forced_steps: int
    #: Whether it uses `Bounds.lengthen`. With nonlinear constraints, what that holds back does lasting harm.
    _lengthens_steps: bool
    _has_held_back: bool
    _last_dual_error: float

    def __init__(self, problem: BarrierProblem, system: LinearSystem) -> None:
        self.problem, self.steps = problem, Steps(problem, system)
        self.barrier, self.search = Barrier(), FilterSearch()
        n_blocks = problem.functions.nlp.n_blocks
        self._lengthens_steps = n_blocks >= _MANY_BLOCKS and problem.has_linear_constraints

    def begin(self, mu: float, smallest_mu: float, adaptive: bool) -> None:
        """The first iterate must have been evaluated, and have its multipliers."""
        self.barrier.begin(mu, smallest_mu, adaptive and self.problem.bounds.owned.count > 0)
        self.search.begin(self.steps.now.infeasibility, mu)
        self.steps.newton.forget_shifts()
        self.step_length, self._movement, self._dual_movement = 1.0, np.inf, np.inf
        self._tiny_steps, self._shifted_steps, self._forced_steps, self._has_held_back = 0, 0, 0, False
        self._last_dual_error = np.inf
        self.problem.measure(self.steps.now)

    @property
    def errors(self) -> KKTErrors:
        return self.steps.now.errors

    @property
    def has_factors_from_nearby(self) -> bool:
        """Whether the last step was short, and its matrix needed no correction."""
        return bool(max(self._movement, self._dual_movement) <= SHORT_MOVE and self.steps.newton.shift == 0)

    @property
    def is_at_rounding_level(self) -> bool:
        """Whether the last barrier problem is solved as well as it can be, whatever its errors seem to be."""
        return self._tiny_steps >= 2 and self.barrier.mu <= self.barrier.smallest

    @property
    def is_held_by_shifts(self) -> bool:
        """Whether this barrier problem is solved but for a small dual error, which regularisation keeps up.

        Rounding spoils the inertia where a degenerate optimum has both very stiff and very flat directions.
        The shift that mends it then stops all progress along the flat ones.
        """
        errors, mu = self.errors, self.barrier.mu
        return bool(
            self.problem.has_linear_constraints
            and self.steps.newton.shift > 0
            and errors.apart_from_dual(mu) <= mu
            and _SLOW_FALL * self._last_dual_error < errors.dual <= _NEAR_SOLUTION
        )

    def advances(self, damping: float) -> bool:
        """Take one step, with `damping` as in `Steps.load`. False if none is acceptable."""
        barrier, steps, newton = self.barrier, self.steps, self.steps.newton
        if not barrier.free and self.is_held_by_shifts:
            # That error falls with μ, which is far cheaper to lower than the pivots are to change.
            if barrier.mu > barrier.smallest:
                barrier.lower()
            else:
                newton.system.pivot_more_carefully()
        barrier.review(self.errors, newton.shift == 0)
        steps.load(barrier.mu, damping)
        is_factored = False
        if barrier.free:
            self._set_tolerance(_FREE_ERROR, self.errors.overall(0.0))
            steps.aim_at_centre(0.0)
            is_factored = newton.finds_step(False)
            if is_factored and newton.shift == 0 and self._takes_corrector():
                return True
            barrier.hold(self.errors)
        return self._takes_plain_step(is_factored)

    def _takes_corrector(self) -> bool:
        """Take Mehrotra's step for the predictor just found, if it is acceptable at its full length."""
        barrier, steps = self.barrier, self.steps
        steps.complete(steps.move)
        # Entries that were held back must catch up while the barrier still leaves them room.
        least = self.problem.residual_per_bound(steps.now) if self._has_held_back else 0.0
        barrier.choose(steps.now, steps.move, self.problem.bounds, least, steps.targets)
        self._set_tolerance(_FREE_ERROR, self.errors.overall(barrier.mu))
        steps.aim(barrier.mu)
        if not steps.newton.solves_again():
            return False
        steps.complete(steps.move)
        if self._lengthens_steps:
            self.problem.bounds.lengthen(steps.move, steps.now.slacks, steps.now.z)
        is_accepted = self.search.finds_point(steps, False)
        if not is_accepted and steps.move.overshoots:
            steps.complete(steps.move)
            is_accepted = self.search.finds_point(steps, False)
        if is_accepted:
            self._take()
        return is_accepted

    def _takes_plain_step(self, is_factored: bool) -> bool:
        steps, newton, mu = self.steps, self.steps.newton, self.barrier.mu
        self._set_tolerance(_PLAIN_ERROR, min(self.errors.overall(mu), 100 * mu))
        steps.aim_at_centre(mu)
        if not ((is_factored and newton.solves_again()) or newton.finds_step(True)):
            return False
        steps.complete(steps.move)
        self._shifted_steps = self._shifted_steps + 1 if newton.shift else 0
        if self._shifted_steps >= _LINGERING_STEPS and max(self.errors.primal, self._movement) < _LINGERING:
            self._lead_off_ridge()
        if self._is_tiny():
            # No line search can judge such a step. It shows that this barrier problem is solved.
            steps.try_step(steps.move.longest)
            if steps.trial_is_defined():
                self._tiny_steps += 1
                self._take()
                self.barrier.lower()
                return True
        self._tiny_steps = 0
        if self.search.finds_point(steps, True):
            self._unblock()
            self._take()
            if self._movement == 0 and self._stands_still():
                self.barrier.lower()
            return True

        # Rounding can defeat the filter near a solution, where the KKT error still shows progress.
        steps.try_step(steps.move.longest)
        if not steps.trial_is_defined():
            return False
        steps.finish_trial()
        is_progress = steps.trial.errors.overall(mu) <= 0.99 * self.errors.overall(mu)
        if is_progress:
            self._take()
        return is_progress

    def _lead_off_ridge(self) -> None:
        """Add a step along negative curvature to a Newton step that regularisation has long held back.

        On a ridge, such as equal outputs of identical generators, the gradient has no part that leads down.
        """
        problem, steps, newton, move = self.problem, self.steps, self.steps.newton, self.steps.move
        if problem.is_elastic:
            return
        # No trial has been made yet, so its vector is free.
        vector = steps.trial.w
        for i in each(vector):
            vector[i] = 1 + np.abs(steps.now.w[i])
        growth = newton.find_lowest_curvature(vector)
        assign(vector, newton.rw.w)
        steps.aim(steps.mu)
        if growth * newton.shift > _CLEARLY_NEGATIVE:
            length = np.copysign(_RIDGE_STEP, problem.owned.dot(vector, newton.rw.w))
            for i in each(vector):
                move.dw[i] += length * vector[i]
            problem.bounds.complete(move, steps.now.slacks, steps.now.z, steps.mu, steps.targets)

    def _is_tiny(self) -> bool:
        """A short step says nothing if regularisation has damped it, or if it is leaving a bound."""
        steps, growth = self.steps, self.problem.bounds.scratch
        if steps.newton.shift or self._movement > SHORT_MOVE or not steps.relative_step() <= _TINY_MOVE:
            return False
        for k in each(growth):
            growth[k] = np.maximum(steps.move.slack_change[k] / steps.now.slacks[k], 0.0)
        return self.problem.functions.ranks.norm(growth) <= 0.5

    @in_python
    def _stands_still(self) -> bool:
        """Whether the step that was just taken has changed nothing."""
        return not self.problem.functions.nlp.comm.any(bool((self.steps.now.w != self.steps.trial.w).any()))

    def _unblock(self) -> None:
        """Near a solution, stiff constraints can make the filter refuse the very steps that converge."""
        steps, errors, ranks = self.steps, self.errors, self.problem.functions.ranks
        length = steps.trial_length
        if (
            steps.is_corrected
            or length >= _BLOCKED_STEP_SHARE * steps.move.longest
            or self._forced_steps == _MAX_FORCED_STEPS
            or max(steps.mu, errors.primal) > _NEAR_SOLUTION
        ):
            return
        if errors.dual <= 100 * _NEAR_SOLUTION * self.problem.objective_scale * ranks.norm(
            steps.now.point.gradient
        ):
            steps.try_step(steps.move.longest)
            if ranks.norm(steps.trial.residual) <= _NEAR_SOLUTION**0.5 and steps.trial_is_defined():
                self._forced_steps += 1
                self.search.reset()
            else:
                steps.try_step(length)

    def steps_to_root(self) -> bool:
        """Take a Newton step on a square system's equations alone. False if no good one is to be had.

        Their Jacobian determines the step, so the Hessian and the barrier could only make it less accurate.
        """
        steps, newton = self.steps, self.steps.newton
        newton.load_jacobian(steps.now.point, self.barrier.mu)
        steps.aim_at_centre(self.barrier.mu)
        fill(newton.rw.w, 0.0)
        newton.system.tolerance, steps.keeps_multipliers = 0.0, True
        if not newton.finds_step(True):
            return False
        steps.complete(steps.move)
        is_good = self.search.finds_point(steps, True) and steps.trial_length >= _SHORTEST_ROOT_STEP
        if is_good:
            self._take()
        return is_good

    def settles_multipliers(self) -> bool:
        """At a root of a square system, take the multipliers that need no help from the bounds.

        Such a root is optimal wherever it lies, so the barrier need not be followed down. Returns False, and
        changes nothing, if the equations turn out to leave the objective some freedom.
        """
        now, newton = self.steps.now, self.steps.newton
        self._set_multipliers_aside()
        fill(now.y, 0.0)
        fill(now.z, 0.0)
        self.problem.measure(now)
        slope = now.errors.dual
        if slope == 0:
            return True
        newton.load_jacobian(now.point, self.barrier.smallest)
        assign(newton.rw.w, now.descent.w)
        fill(newton.rc, 0.0)
        newton.system.tolerance = 0.0
        if newton.finds_step(True):
            assign(now.y, newton.dy)
            self.problem.measure(now)
            if now.errors.dual <= _SETTLED * slope:
                return True
        self._put_multipliers_back()
        return False

    def refit_multipliers(self) -> None:
        """Keep the point, and take a step in y and z alone if that lowers the error.

        At a solution, a stiff constraint's gradient changes with the last bit of x. Multipliers that were
        found before the last step cannot allow for that.
        """
        now, newton, bounds = self.steps.now, self.steps.newton, self.problem.bounds
        self.steps.load(self.barrier.mu, 0.0)
        self._set_tolerance(_PLAIN_ERROR, now.errors.dual)
        assign(newton.rw.w, now.descent.w)
        bounds.selection.add_to(newton.rw.w, 1.0, now.z)
        fill(newton.rc, 0.0)
        if not newton.finds_step(True):
            return
        before, change = now.errors.overall(0.0), bounds.scratch
        self._set_multipliers_aside()
        bounds.selection.times(newton.dw.w, change)
        for k in each(change):
            now.z[k] *= np.minimum(np.maximum(1 - change[k] / now.slacks[k], 0.5), 2.0)
        for j in each(now.y):
            now.y[j] += newton.dy[j]
        self.problem.measure(now)
        if not now.errors.overall(0.0) < before:
            self._put_multipliers_back()

    def _set_multipliers_aside(self) -> None:
        assign(self.steps.trial.y, self.steps.now.y)
        assign(self.steps.trial.z, self.steps.now.z)

    def _put_multipliers_back(self) -> None:
        assign(self.steps.now.y, self.steps.trial.y)
        assign(self.steps.now.z, self.steps.trial.z)
        self.problem.measure(self.steps.now)

    def _set_tolerance(self, share: float, error: float) -> None:
        # Large primal errors say nothing of the gradient's scale, which is about 1 unless the start was wild.
        if not self.problem.is_elastic:
            share *= min(1.0, 1e4 * self.problem.objective_scale)
        self.steps.newton.system.tolerance = share * min(error, max(1.0, self.errors.dual))

    def _take(self) -> None:
        steps, problem, ranks = self.steps, self.problem, self.problem.functions.ranks
        steps.finish_trial()
        before, after, self._has_held_back = steps.now, steps.trial, steps.move.overshoots
        moves = problem.scratch.x
        for i in each(after.x):
            moves[i] = (after.x[i] - before.x[i]) / (1 + np.abs(after.x[i]))
        self._last_dual_error = before.errors.dual
        for j in each(after.y):
            problem.row_scratch[j] = after.y[j] - before.y[j]
        self.step_length, self._movement = steps.trial_length, ranks.norm(moves)
        self._dual_movement = ranks.norm(problem.row_scratch) / (1 + ranks.norm(after.y))
        steps.take()
