"""Decides when the barrier loop has converged, diverged or lost its way."""

import numpy as np

from ..interface import Status
from ..jit.functions import jitable
from ..jit.structs import Struct
from ..jit.vectors import each, where
from .loop import BarrierLoop

#: A kernel knows a status by its place here.
STATUSES = (None, *Status)
GOES_ON, OPTIMAL, ACCEPTABLE = 0, STATUSES.index(Status.OPTIMAL), STATUSES.index(Status.ACCEPTABLE)
STOPPED, INTERRUPTED = STATUSES.index(Status.STOPPED), STATUSES.index(Status.INTERRUPTED)
INFEASIBLE, UNBOUNDED = STATUSES.index(Status.INFEASIBLE), STATUSES.index(Status.UNBOUNDED)
EVALUATION_ERROR, FAILED = STATUSES.index(Status.EVALUATION_ERROR), STATUSES.index(Status.FAILED)

# Unscaled errors may be this many times the tolerance,
_UNSCALED_FACTOR = 100.0
# but however loose that is, no larger than IPOPT allows by default.
_LARGEST_UNSCALED = 1e-4
# As with IPOPT's defaults, errors within this multiple of the tolerance are acceptable
_ACCEPTABLE_FACTOR = 100.0
# once so many iterates have had them.
_ACCEPTABLE_ITERATIONS = 15
# A start with a ceiling has gone astray after so many iterates in a row that are above it
_ASTRAY_ITERATIONS = 10
# or whose steps are shorter than this.
_BLOCKED_STEP = 1e-2
# A run is jammed against its bounds after so many steps in a row that are as short.
_JAMMED_ITERATIONS = 20
# The filter may go on accepting such steps for ever. So after every so many, restoration gets a turn.
_STUCK_ITERATIONS = 2 * _JAMMED_ITERATIONS
# A run has stalled after so many iterates that change nothing.
_STALLED_ITERATIONS = 30
# This is IPOPT's `diverging_iterates_tol`.
_DIVERGED = 1e20
# Rounding can stop a runaway short of it. So it also counts if the variables grow by this factor,
_RUNAWAY_GROWTH = 1e11
# the objective falls by this multiple of its first value,
_RUNAWAY_FALL = 1e9
# and both stay there for so many iterations.
_RUNAWAY_ITERATIONS = 50
# The duality gap may be this many times the tolerance, relative to the objective. That is a little
# less than the independent check accepts.
_GAP_FACTOR = 280.0
_ACTIVE_SLACK = 0.1  # up to which a bound counts in that gap
# A smaller relative change is taken for rounding.
_UNCHANGED = 1e-11


@jitable
def smallest_barrier(tol: float, objective_scale: float) -> float:
    """Return the μ at which complementarity is well within the tolerance, both scaled and unscaled."""
    return min(tol, objective_scale * min(_UNSCALED_FACTOR * tol, _LARGEST_UNSCALED)) / 11


@jitable
def _is_unchanged(value: float, before: float) -> bool:
    return abs(value - before) <= _UNCHANGED * max(1.0, abs(value))


class Termination(Struct):
    """It is shown each iterate of a loop."""

    _loop: BarrierLoop
    _tol: float
    _ceiling: float
    #: Variables beyond the one and an objective below the other are running away.
    _far: float
    _low: float
    _nearly_done: bool
    #: Not only in a row: at the floor that rounding sets, the error jumps about.
    _times_nearly_done: int
    #: For how many iterates in a row each has held.
    _blocked: int
    _astray: int
    _running_away: int
    _stalled: int
    _largest_mean_product: float
    #: Of the last iterate.
    _objective: float
    _violation: float
    _mu: float

    def __init__(self, loop: BarrierLoop) -> None:
        self._loop = loop

    def begin(self, ceiling: float, tol: float) -> None:
        """`ceiling` is as in `WarmStart`."""
        point = self._loop.steps.now.point
        self._ceiling, self._tol = ceiling, tol
        self._far = _RUNAWAY_GROWTH * max(1.0, self._loop.problem.functions.ranks.norm(point.x))
        self._low = -_RUNAWAY_FALL * max(1.0, abs(point.objective))
        self._times_nearly_done, self._astray, self._running_away, self._stalled = 0, 0, 0, 0
        self._largest_mean_product, self._objective, self._blocked = np.inf, np.nan, 0

    def ending(self, violation: float) -> int:
        """To be called once for each iterate, with its largest violation."""
        loop, objective, mu = self._loop, self._loop.steps.now.point.objective, self._loop.barrier.mu
        size = loop.problem.functions.ranks.norm(loop.steps.now.x)
        self._blocked = self._blocked + 1 if loop.step_length < _BLOCKED_STEP else 0
        is_blocked = self._ceiling < np.inf and self._blocked > 0
        self._astray = self._astray + 1 if is_blocked or objective > self._ceiling else 0
        self._running_away = self._running_away + 1 if size > self._far and objective < self._low else 0
        is_stalled = (
            _is_unchanged(objective, self._objective)
            and _is_unchanged(violation, self._violation)
            and _is_unchanged(mu, self._mu)
        )
        self._stalled = self._stalled + 1 if is_stalled else 0
        self._objective, self._violation, self._mu = objective, violation, mu
        self._nearly_done = self._has_converged(_ACCEPTABLE_FACTOR)
        if self._nearly_done:
            self._times_nearly_done += 1
            self._limit_the_gap()
        if (self._nearly_done and self._has_converged(1.0)) or loop.is_at_rounding_level:
            return OPTIMAL
        is_at_the_floor = self._nearly_done and mu <= loop.barrier.smallest and loop.is_held_by_shifts
        if self._times_nearly_done > _ACCEPTABLE_ITERATIONS or is_at_the_floor:
            return ACCEPTABLE
        if size > _DIVERGED or self._running_away > _RUNAWAY_ITERATIONS:
            return UNBOUNDED
        return FAILED if self._astray > _ASTRAY_ITERATIONS or self._stalled > _STALLED_ITERATIONS else GOES_ON

    @property
    def is_feasible(self) -> bool:
        tol = self._tol
        return self._loop.errors.primal <= tol and self._violation <= max(_UNSCALED_FACTOR * tol, 1e-6)

    @property
    def is_jammed(self) -> bool:
        return self._blocked >= _JAMMED_ITERATIONS

    @property
    def is_stuck(self) -> bool:
        """Whether an infeasible run has been jammed for so long that it should try no further step.

        With nonlinear constraints, short steps may lead on where restoration would lead astray.
        """
        is_due = self.is_jammed and self._blocked % _STUCK_ITERATIONS == 0
        is_infeasible = self._loop.errors.primal > _ACCEPTABLE_FACTOR * self._tol
        return is_due and is_infeasible and self._loop.problem.has_linear_constraints

    @property
    def is_hovering(self) -> bool:
        """Whether a step from near a solution has left the dual error alone too large."""
        errors = self._loop.errors
        return self._times_nearly_done > 0 and errors.apart_from_dual(0.0) <= self._tol < errors.overall(0.0)

    def ending_without_step(self) -> int:
        """`GOES_ON` if restoration is worth trying."""
        if self._nearly_done:
            return ACCEPTABLE
        if self._running_away:
            return UNBOUNDED
        return FAILED if self._loop.errors.primal <= 0.01 * self._tol or self._ceiling < np.inf else GOES_ON

    def _limit_the_gap(self) -> None:
        """Each active bound adds μ to the objective, so a model with very many needs a smaller final μ."""
        barrier, now, bounds = self._loop.barrier, self._loop.steps.now, self._loop.problem.bounds
        if self._largest_mean_product == np.inf:
            for k in each(now.slacks):
                bounds.scratch[k] = where(now.slacks[k] < _ACTIVE_SLACK, 1.0, 0.0)
            n_active = bounds.owned.total(bounds.scratch)
            allowed = _GAP_FACTOR * self._tol * abs(now.objective) / n_active if n_active else 1.0
            # An objective that is about zero is no measure. The independent check then knows better.
            self._largest_mean_product = max(allowed, barrier.smallest / 10)
            if barrier.last > self._largest_mean_product:
                barrier.end_at(self._largest_mean_product / 2)

    def _has_converged(self, slack: float) -> bool:
        """Scales come from the start, where slopes may have been huge. So the errors count unscaled too."""
        loop, tol, largest = self._loop, slack * self._tol, slack * _LARGEST_UNSCALED
        errors, scale, size = loop.errors, loop.problem.objective_scale, abs(self._objective)
        if not errors.overall(0.0) <= tol:
            return False
        last_barrier = loop.barrier.last if loop.barrier.adaptive else np.inf
        slope = loop.problem.functions.ranks.norm(loop.steps.now.point.gradient)
        return (
            errors.dual <= scale * 10 * _UNSCALED_FACTOR * tol * max(1.0, slope)
            and errors.largest_product
            <= scale * min(tol * max(_UNSCALED_FACTOR, size), largest * max(1.0, 1e-4 * size))
            and errors.mean_product <= 1.2 * slack * last_barrier * errors.product_scale
            and errors.mean_product <= slack * self._largest_mean_product
            and self._violation <= largest
        )
