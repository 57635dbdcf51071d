"""Decides when the barrier loop has converged, diverged or lost its way."""

import numpy as np

from ..interface import Status
from .loop import BarrierLoop

#: Unscaled errors may be this many times the tolerance.
UNSCALED_FACTOR = 100.0
_ACCEPTABLE_FACTOR, _ACCEPTABLE_ITERATIONS = 100.0, 15
_ASTRAY_ITERATIONS, _CRAWLING_STEP = 10, 1e-2
# Rounding stops a runaway short of the first figure, so a long stay past the second counts too.
_DIVERGED, _RUNAWAY_GROWTH, _RUNAWAY_FALL, _RUNAWAY_ITERATIONS = 1e20, 1e11, 1e9, 50


class Watch:
    def __init__(self, loop: BarrierLoop, ceiling: float, tol: float) -> None:
        """`ceiling` is as in `WarmStart`."""
        self._loop, self._ceiling, self._tol = loop, ceiling, tol
        point = loop.iterate.trial.point
        self._far = _RUNAWAY_GROWTH * max(1.0, point.nlp.comm.norm(point.x))
        self._low = -_RUNAWAY_FALL * max(1.0, abs(point.objective))
        # For how many iterates in a row each has held.
        self._nearly_done = self._astray = self._running_away = 0

    def ending(self) -> Status | None:
        """To be called once for each iterate."""
        loop, point = self._loop, self._loop.iterate.trial.point
        size = point.nlp.comm.norm(point.x)
        crawling = self._ceiling < np.inf and loop.step_length < _CRAWLING_STEP
        self._nearly_done = (self._nearly_done + 1) * self._converged(_ACCEPTABLE_FACTOR * self._tol)
        self._astray = (self._astray + 1) * (crawling or point.objective > self._ceiling)
        self._running_away = (self._running_away + 1) * (size > self._far and point.objective < self._low)
        if self._nearly_done and self._converged(self._tol):
            return Status.OPTIMAL
        if self._nearly_done > _ACCEPTABLE_ITERATIONS:
            return Status.ACCEPTABLE
        if size > _DIVERGED or self._running_away > _RUNAWAY_ITERATIONS:
            return Status.UNBOUNDED
        return Status.FAILED if self._astray > _ASTRAY_ITERATIONS else None

    def ending_without_step(self) -> Status | None:
        """None if restoration is worth trying."""
        if self._nearly_done:
            return Status.ACCEPTABLE
        if self._running_away:
            return Status.UNBOUNDED
        return (
            Status.FAILED if self._loop.errors.primal <= 0.01 * self._tol or self._ceiling < np.inf else None
        )

    def _converged(self, tol: float) -> bool:
        """Scales come from the start, where gradients may have been huge, so unscaled errors count too."""
        loop = self._loop
        errors, scale, point = loop.errors, loop.problem.objective_scale, loop.iterate.trial.point
        return (
            errors.overall() <= tol
            and errors.dual
            <= scale * 10 * UNSCALED_FACTOR * tol * max(1.0, point.nlp.comm.norm(point.gradient))
            and errors.largest_product <= scale * tol * max(UNSCALED_FACTOR, abs(point.objective))
            and not (
                loop.barrier.adaptive
                and errors.mean_product > tol / self._tol * 1.2 * loop.barrier.last * errors.product_scale
            )
            and point.violation <= max(1e-4, tol)
        )
