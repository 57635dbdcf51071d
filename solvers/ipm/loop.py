"""The barrier iteration. Both the NLP and its restoration problem are solved by this loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..arrays import Floats
from ..kkt.interface import KKTSystem
from .barrier import Barrier
from .bounds import Move
from .errors import KKTErrors, multiplier_scale
from .line_search import Accepted, FilterSearch
from .newton import NewtonSystem
from .problem import BarrierProblem, Trial
from .refinement import Step

# The shares of the KKT error that an iterative method may leave in a step.
_FREE_ERROR, _PLAIN_ERROR = 1e-2, 1e-3
# Near a solution the filter may refuse good steps. A full step is then forced, much as by IPOPT's watchdog.
_BLOCKED_STEP_SHARE = 0.05  # of the longest step that the bounds allow
_NEAR_SOLUTION = 1e-5  # in the barrier parameter and the primal error
_MAX_FORCED_STEPS = 5
# Over a move of this relative size, the Hessian hardly changes.
_SHORT_MOVE = 1e-3
# Newton steps of this relative size are rounding errors, and so are the residuals that cause them.
_TINY_MOVE = 1e-11
# So many regularised steps in a row suggest that the iterates follow a ridge, if they move this little.
_LINGERING_STEPS = 10
_LINGERING = 3e-3
_RIDGE_STEP = 0.05  # relative to the variables' sizes
_CLEARLY_NEGATIVE = 1.05  # the least δ / (δ + λ) that shows an eigenvalue λ to be negative
_SHORTEST_ROOT_STEP = 1e-3  # below which the barrier must lead the way to a square system's root
_SETTLED = 1e-8  # the dual error that a square system may keep, relative to the objective's slope


@dataclass(frozen=True, eq=False)
class Iterate:
    trial: Trial
    y: Floats
    z: Floats


class BarrierLoop:
    def __init__(self, problem: BarrierProblem, kkt: KKTSystem, iterate: Iterate, barrier: Barrier) -> None:
        self.problem = problem
        self.barrier = barrier
        self.newton = NewtonSystem(problem, kkt)
        self.search = FilterSearch(problem, iterate.trial.infeasibility)
        self.step_length = 1.0
        # The last step's largest change of a variable and of a multiplier, relative to their sizes.
        self._movement = self._dual_movement = np.inf
        self._tiny_steps = self._shifted_steps = 0
        self._filter_mu, self._forced_steps = barrier.mu, 0
        self.move_to(iterate)

    @property
    def mu(self) -> float:
        return self.barrier.mu

    @property
    def shows_a_minimum(self) -> bool:
        """Whether the last step's matrix had the inertia of a minimum, and was from near this iterate."""
        is_near = max(self._movement, self._dual_movement) <= _SHORT_MOVE
        return is_near and self.newton.shift == 0 and self.newton.kkt.counts_exactly

    @property
    def is_at_rounding_level(self) -> bool:
        """Whether the last barrier problem is solved as well as it can be, whatever its errors seem to be."""
        return self._tiny_steps >= 2 and self.mu <= self.barrier.smallest

    def move_to(self, iterate: Iterate) -> None:
        self.iterate = iterate
        self.errors, self._descent = self._measure(iterate)

    def _measure(self, iterate: Iterate) -> tuple[KKTErrors, Floats]:
        problem, bounds, comm = self.problem, self.problem.bounds, self.problem.nlp.comm
        descent = problem.descent(iterate.trial.point, iterate.y)
        products, sum_z = iterate.trial.slacks * iterate.z, bounds.total(iterate.z)
        errors = KKTErrors(
            comm.norm(bounds.selection.add_to(descent.copy(), iterate.z)),
            comm.norm(iterate.trial.residual),
            comm.max(products.max(initial=0.0)),
            -comm.max(-products.min(initial=np.inf)),
            bounds.total(products) / max(1.0, bounds.count),
            multiplier_scale(problem.row_norm(iterate.y) + sum_z, self.newton.n_rows + bounds.count),
            multiplier_scale(sum_z, bounds.count),
        )
        return errors, descent

    def advance(self, damping: Floats | float = 0.0) -> bool:
        """Take one step, with `damping` added to the Hessian's diagonal. False if none is acceptable."""
        barrier = self.barrier
        barrier.review(self.errors, convex=self.newton.shift == 0)
        self._load(damping)
        factored = False
        if barrier.free:
            targets, factored = self._predict()
            if targets is not None and self._correct(targets):
                return True
            barrier.hold(self.errors)
        return self._plain_step(factored)

    def refit_multipliers(self) -> None:
        """Keep the point, and take a step in y and z alone if that lowers the error.

        At a solution, a stiff constraint's gradient changes with the last bit of x. Multipliers that were
        found before the last step cannot allow for that.
        """
        now, bounds = self.iterate, self.problem.bounds
        self._load(0.0)
        self._set_tolerance(_PLAIN_ERROR, self.errors.dual)
        unbalanced = bounds.selection.add_to(self._descent.copy(), now.z)
        if step := self.newton.step(unbalanced, np.zeros(len(now.y))):
            z = now.z * (1 - bounds.selection.times(step[0]) / now.trial.slacks).clip(0.5, 2)
            if (
                self._measure(refitted := Iterate(now.trial, now.y + step[1], z))[0].overall()
                < self.errors.overall()
            ):
                self.move_to(refitted)

    def step_to_root(self) -> bool:
        """Take a Newton step on a square system's equations alone. False if no good one is to be had.

        Their Jacobian determines the step, so the Hessian and the barrier could only make it less accurate.
        """
        current, y = self.iterate.trial, self.iterate.y
        self.newton.load_jacobian(current.point, self.mu)
        self.newton.kkt.tolerance, no_gradient = 0.0, np.zeros(len(current.w))
        if not (step := self.newton.step(no_gradient, -current.residual)):
            return False

        def corrected(residual: Floats) -> Move | None:
            step = self.newton.again(no_gradient, -residual)
            return step and self._move((step[0], 0 * y), self.mu)

        accepted = self._search(self._move((step[0], 0 * y), self.mu), corrected)
        if accepted is None or accepted.length < _SHORTEST_ROOT_STEP:
            return False
        self._take(accepted)
        return True

    def settle_multipliers(self) -> bool:
        """At a root of a square system, take the multipliers that need no help from the bounds.

        Such a root is optimal wherever it lies, so the barrier need not be followed down. Returns False, and
        changes nothing, if the equations turn out to leave the objective some freedom.
        """
        trial, problem = self.iterate.trial, self.problem
        y: Floats = np.zeros(len(trial.residual))
        z = np.zeros(len(trial.slacks))
        if slope := problem.nlp.comm.norm(problem.gradient(trial.point)):
            self.newton.load_jacobian(trial.point, self.barrier.smallest)
            self.newton.kkt.tolerance = 0.0
            step = self.newton.step(-problem.gradient(trial.point), y)
            if step is None or self._measure(Iterate(trial, step[1], z))[0].dual > _SETTLED * slope:
                return False
            y = step[1]
        self.move_to(Iterate(trial, y, z))
        return True

    def _load(self, damping: Floats | float) -> None:
        current = self.iterate.trial
        sigma = np.full(len(current.w), damping)
        self.problem.bounds.selection.add_to(sigma, self.iterate.z, current.slacks, sign=None)
        self.newton.load(current.point, self.iterate.y, sigma, self.mu)

    def _predict(self) -> tuple[Floats | None, bool]:
        """Mehrotra's targets, unless the Hessian needs correction, and whether the system is factored."""
        self._set_tolerance(_FREE_ERROR, self.errors.overall())
        current, z = self.iterate.trial, self.iterate.z
        step = self.newton.step(self._descent, -current.residual, refine=False)
        if step is None or self.newton.shift:
            return None, step is not None
        predictor = self.problem.bounds.move(*step, current.slacks, z, 0.0, 0.0)
        return self.barrier.targets(current.slacks, z, predictor, self.errors.mean_product), True

    def _correct(self, targets: Floats) -> bool:
        """Take the step to these targets, if it is acceptable at its full length."""
        self._set_tolerance(_FREE_ERROR, self.errors.overall(self.mu))
        step = self.newton.again(self._right_side(targets), -self.iterate.trial.residual)
        if accepted := step and self._search(self._move(step, targets), None):
            self._take(accepted)
        return bool(accepted)

    def _plain_step(self, factored: bool) -> bool:
        problem, newton, current, mu = self.problem, self.newton, self.iterate.trial, self.mu
        self._set_tolerance(_PLAIN_ERROR, min(self.errors.overall(mu), 100 * mu))
        rw, rc = self._right_side(mu), -current.residual
        if not (step := (newton.again(rw, rc) if factored else None) or newton.step(rw, rc)):
            return False

        def corrected(residual: Floats) -> Move | None:
            step = newton.again(rw, -residual)
            return step and self._move(step, mu)

        self._shifted_steps = self._shifted_steps + 1 if newton.shift else 0
        if self._shifted_steps >= _LINGERING_STEPS and max(self.errors.primal, self._movement) < _LINGERING:
            step = step[0] + self._off_ridge(rw), step[1]
        move = self._move(step, mu)
        if self._is_tiny(move):
            # No line search can judge such a step. It shows that this barrier problem is solved.
            trial = problem.evaluate(current.w + move.longest * move.dw)
            if np.isfinite(trial.barrier(mu) + trial.infeasibility) and trial.point.has_derivatives():
                self._tiny_steps += 1
                self._take(Accepted(trial, move, move.longest))
                self.barrier.lower()
                return True
        self._tiny_steps = 0
        if accepted := self._search(move, corrected):
            self._take(self._unblocked(accepted, move))
            if not problem.nlp.comm.any(bool((accepted.trial.w != current.w).any())):
                self.barrier.lower()
            return True

        # Rounding can defeat the filter near a solution, where the KKT error still shows progress.
        trial = problem.evaluate(current.w + move.longest * move.dw)
        if not np.isfinite(trial.barrier(mu) + trial.infeasibility) or not trial.point.has_derivatives():
            return False
        accepted = Accepted(trial, move, move.longest)
        if progress := self._measure(self._after(accepted))[0].overall(mu) <= 0.99 * self.errors.overall(mu):
            self._take(accepted)
        return progress

    def _off_ridge(self, descent: Floats) -> Floats | float:
        """A step along negative curvature, to add to a Newton step that regularisation has long held back.

        On a ridge, such as equal outputs of identical generators, the gradient has no part that leads down.
        """
        if not self.problem.objective_scale:
            return 0.0
        direction, growth = self.newton.lowest_curvature(1 + np.abs(self.iterate.trial.w))
        if growth * self.newton.shift <= _CLEARLY_NEGATIVE:
            return 0.0
        return math.copysign(_RIDGE_STEP, self.problem.dot(direction, descent)) * direction

    def _is_tiny(self, move: Move) -> bool:
        """A short step says nothing if regularisation has damped it, or if it is leaving a bound."""
        if self.newton.shift or self._movement > _SHORT_MOVE:
            return False
        current, comm = self.iterate.trial, self.problem.nlp.comm
        return comm.norm(move.dw / (1 + np.abs(current.w))) <= _TINY_MOVE and not comm.any(
            bool((move.slack_change > current.slacks / 2).any())
        )

    def _unblocked(self, accepted: Accepted, move: Move) -> Accepted:
        """Near a solution, stiff constraints can make the filter refuse the very steps that converge."""
        blocked = accepted.length < _BLOCKED_STEP_SHARE * move.longest
        if (
            not blocked
            or self._forced_steps == _MAX_FORCED_STEPS
            or max(self.mu, self.errors.primal) > _NEAR_SOLUTION
        ):
            return accepted
        slopes = self.problem.objective_scale * self.problem.nlp.comm.norm(self.iterate.trial.point.gradient)
        if self.errors.dual <= 100 * _NEAR_SOLUTION * slopes:
            trial = self.problem.evaluate(self.iterate.trial.w + move.longest * move.dw)
            if (
                self.problem.nlp.comm.norm(trial.residual) <= _NEAR_SOLUTION**0.5
                and trial.point.has_derivatives()
            ):
                self._forced_steps += 1
                self.search.reset()
                return Accepted(trial, move, move.longest)
        return accepted

    def _set_tolerance(self, share: float, error: float) -> None:
        # Large primal errors say nothing of the gradient's scale, which is about 1 unless the start was wild.
        share *= min(1.0, 1e4 * self.problem.objective_scale) or 1.0
        self.newton.kkt.tolerance = share * min(error, max(1.0, self.errors.dual))

    def _right_side(self, targets: Floats | float) -> Floats:
        descent = self.problem.bounds.barrier_descent(self.iterate.trial.slacks, self.mu, targets)
        return np.add(descent, self._descent, out=descent)

    def _move(self, step: Step, targets: Floats | float) -> Move:
        return self.problem.bounds.move(*step, self.iterate.trial.slacks, self.iterate.z, self.mu, targets)

    def _search(self, move: Move, correct: Callable[[Floats], Move | None] | None) -> Accepted | None:
        if self._filter_mu != self.mu:
            self.search.reset()
            self._filter_mu = self.mu
        problem, current = self.problem, self.iterate.trial
        slope = problem.slope(current.point, move.dw) + self.mu * move.barrier_slope
        return self.search.search(current, move, slope, self.mu, correct)

    def _take(self, accepted: Accepted) -> None:
        self.step_length = accepted.length
        before, x = self.iterate.trial.point.x, accepted.trial.point.x
        self._movement = self.problem.nlp.comm.norm((x - before) / (1 + np.abs(x)))
        after, norm = self._after(accepted), self.problem.nlp.comm.norm
        self._dual_movement = norm(after.y - self.iterate.y) / (1 + norm(after.y))
        self.move_to(after)

    def _after(self, accepted: Accepted) -> Iterate:
        trial, move, length = accepted
        z = self.problem.bounds.multipliers_after(move, self.iterate.z, trial.slacks, self.mu)
        return Iterate(trial, self.iterate.y + length * move.dy, z)
