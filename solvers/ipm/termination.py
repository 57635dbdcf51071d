"""Decides when the barrier loop has converged, diverged or lost its way."""

import math
from functools import partial

import numpy as np

from ..interface import Status
from .loop import BarrierLoop

# Unscaled errors may be this many times the tolerance, but however loose that is, no more than IPOPT allows.
_UNSCALED_FACTOR, _LARGEST_UNSCALED = 100.0, 1e-4
_ACCEPTABLE_FACTOR, _ACCEPTABLE_ITERATIONS = 100.0, 15
_ASTRAY_ITERATIONS, _BLOCKED_STEP, _STALLED_ITERATIONS = 10, 1e-2, 30
# Rounding stops a runaway short of the first figure, so a long stay past the second counts too.
_DIVERGED, _RUNAWAY_GROWTH, _RUNAWAY_FALL, _RUNAWAY_ITERATIONS = 1e20, 1e11, 1e9, 50
# The duality gap may be this many times the tolerance, relative to the objective. That is a little
# less than the independent check accepts.
_GAP_FACTOR = 280.0
_ACTIVE_SLACK = 0.1  # up to which a bound counts in that gap
_unchanged = partial(math.isclose, rel_tol=1e-11, abs_tol=1e-11)


def smallest_barrier(tol: float, objective_scale: float) -> float:
    return min(tol, objective_scale * min(_UNSCALED_FACTOR * tol, _LARGEST_UNSCALED)) / 11


class Termination:
    def __init__(self, loop: BarrierLoop, ceiling: float, tol: float) -> None:
        """`ceiling` is as in `WarmStart`."""
        self._loop, self._ceiling, self._tol = loop, ceiling, tol
        point = loop.iterate.trial.point
        self._far = _RUNAWAY_GROWTH * max(1.0, point.nlp.comm.norm(point.x))
        self._low = -_RUNAWAY_FALL * max(1.0, abs(point.objective))
        # Not only in a row: at the floor that rounding sets, the error jumps about.
        self._nearly_done, self._times_nearly_done = False, 0
        # For how many iterates in a row each has held.
        self._astray = self._running_away = self._stalled = 0
        self._largest_mean_product = np.inf
        self._last = math.nan, math.nan, math.nan

    def ending(self) -> Status | None:
        """To be called once for each iterate."""
        loop, point = self._loop, self._loop.iterate.trial.point
        size = point.nlp.comm.norm(point.x)
        blocked = self._ceiling < np.inf and loop.step_length < _BLOCKED_STEP
        self._nearly_done = self._converged(_ACCEPTABLE_FACTOR)
        self._times_nearly_done += self._nearly_done
        self._astray = (self._astray + 1) * (blocked or point.objective > self._ceiling)
        self._running_away = (self._running_away + 1) * (size > self._far and point.objective < self._low)
        figures = point.objective, point.violation, loop.mu
        self._stalled = (self._stalled + 1) * all(map(_unchanged, figures, self._last, strict=True))
        self._last = figures
        if self._nearly_done:
            self._limit_the_gap()
        if (self._nearly_done and self._converged(1.0)) or loop.is_at_rounding_level:
            return Status.OPTIMAL
        if self._times_nearly_done > _ACCEPTABLE_ITERATIONS:
            return Status.ACCEPTABLE
        if size > _DIVERGED or self._running_away > _RUNAWAY_ITERATIONS:
            return Status.UNBOUNDED
        return (
            Status.FAILED
            if self._astray > _ASTRAY_ITERATIONS or self._stalled > _STALLED_ITERATIONS
            else None
        )

    @property
    def is_feasible(self) -> bool:
        loop = self._loop
        violation = loop.iterate.trial.point.violation
        return loop.errors.primal <= self._tol and violation <= max(_UNSCALED_FACTOR * self._tol, 1e-6)

    @property
    def is_hovering(self) -> bool:
        """Whether a step from near a solution has left the dual error alone too large."""
        errors = self._loop.errors
        return (
            self._times_nearly_done > 0
            and errors._replace(dual=0.0).overall() <= self._tol < errors.overall()
        )

    def ending_without_step(self) -> Status | None:
        """None if restoration is worth trying."""
        if self._nearly_done:
            return Status.ACCEPTABLE
        if self._running_away:
            return Status.UNBOUNDED
        return (
            Status.FAILED if self._loop.errors.primal <= 0.01 * self._tol or self._ceiling < np.inf else None
        )

    def _limit_the_gap(self) -> None:
        """Each active bound adds μ to the objective, so a model with very many needs a smaller final μ."""
        loop, trial = self._loop, self._loop.iterate.trial
        if self._largest_mean_product == np.inf:
            n_active = loop.problem.bounds.total((trial.slacks < _ACTIVE_SLACK).astype(float))
            allowed = _GAP_FACTOR * self._tol * abs(trial.objective) / n_active if n_active else 1.0
            # An objective that is about zero is no measure. The independent check then knows better.
            self._largest_mean_product = max(allowed, loop.barrier.smallest / 10)
            if loop.barrier.last > self._largest_mean_product:
                loop.barrier.end_at(self._largest_mean_product / 2)

    def _converged(self, slack: float) -> bool:
        """Scales come from the start, where gradients may have been huge, so unscaled errors count too."""
        loop, tol, largest = self._loop, slack * self._tol, slack * _LARGEST_UNSCALED
        errors, scale, point = loop.errors, loop.problem.objective_scale, loop.iterate.trial.point
        size = abs(point.objective)
        last_barrier = loop.barrier.last if loop.barrier.adaptive else np.inf
        return (
            errors.overall() <= tol
            and errors.dual
            <= scale * 10 * _UNSCALED_FACTOR * tol * max(1.0, point.nlp.comm.norm(point.gradient))
            and errors.largest_product
            <= scale * min(tol * max(_UNSCALED_FACTOR, size), largest * max(1.0, 1e-4 * size))
            and errors.mean_product <= 1.2 * slack * last_barrier * errors.product_scale
            and errors.mean_product <= slack * self._largest_mean_product
            and point.violation <= largest
        )
