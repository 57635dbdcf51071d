"""Shares the later part of all runs, where following each box of starts to its tail would cost too much.

A *basin* is a ball about the equilibrium, in a norm that is shaped like the runs. Suppose that from every
point of it a run keeps the limits until it is nearer to the middle by a fixed factor, or in the tail. Then
every run that enters the basin reaches the tail. The norm is a Lyapunov function that may take several steps
to fall. So no box is followed for long, and boxes can be far larger.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints
from ..model.lifetime import free_states
from .budget import Budget
from .closed_loop import ClosedLoop
from .enclosure import Zonotopes
from .settling import Settling
from .tube import Enclosed, Tube

# A norm must fall to this share. The rest also covers the rounding of the norm, and of the basin's inverse.
_FALL = 0.99
# A basin has a side for each entry of the loop, and with more than so many it cannot be covered by boxes.
_MOST_SIDES = 7
# The radii that are tried, as shares of the largest norm in the runs that give a basin its shape.
_RADII = (0.8, 0.5, 0.25)
_RUNS = 128  # enough to give the shape of a basin with that many sides, in one batch
# Each entry's variance is raised by this share, so that no axis of a basin is very thin.
_THICKENING = 0.01
# An entry that the runs hardly move counts as moving by this share of its scale.
_LEAST_SPREAD = 1e-3
# Single points are tried from a basin's rim down to this share of its radius.
_DEEPEST = 0.05
# A box is given so many times the steps that those points need, and one of the loop's time constants.
_PATIENCE = 1.5


@dataclass(frozen=True, eq=False)
class Basin:
    """The points whose distance from the equilibrium is `axes @ w`, for a vector w no longer than 1."""

    settling: Settling
    axes: Floats

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.inv(self.axes)

    def norms(self, sets: Zonotopes) -> Floats:
        """Bound the length of w, by |c + d|² = |c|² + 2·c·d + |d|² for the center c."""
        w = self.settling.deviations(sets).mapped(self._inverse)
        along = np.abs(np.vecmat(w.center, w.generators)).sum(axis=1) + np.vecdot(np.abs(w.center), w.error)
        return np.asarray(np.sqrt((w.center**2 + w.radius**2).sum(axis=1) + 2 * along))


@dataclass(frozen=True, eq=False, kw_only=True)
class Approach(Tube):
    """A tube from the claim's box, which may also end in a basin."""

    basin: Basin

    def _has_arrived(self, now: Zonotopes, lower: Floats, upper: Floats, budget: Budget) -> Bools:
        arrived = self.basin.norms(now) < _FALL * self._levels(lower, upper)
        arrived[~arrived] = self.basin.settling.reached_by(now.sets(~arrived), budget)
        return arrived

    def _levels(self, lower: Floats, upper: Floats) -> Floats:
        """Return the norm below which each box must get."""
        return np.ones(len(lower))


@dataclass(frozen=True, eq=False, kw_only=True)
class Descent(Approach):
    """A tube from the basin itself. Its boxes are of w, and then of the constants."""

    @cached_property
    def sides(self) -> Ints:
        lower, upper = self.first_boxes()
        return np.flatnonzero(lower[0] < upper[0])

    def first_boxes(self) -> tuple[Floats, Floats]:
        settling = self.basin.settling
        ones = np.ones((len(settling.cells), len(self.basin.axes)))
        return np.hstack([-ones, settling.lower]), np.hstack([ones, settling.upper])

    def follow(self, lower: Floats, upper: Floats, budget: Budget, stops: bool = True) -> Enclosed:
        """A box is left out if it lies outside the basin, or outside the bounds that runs have kept."""
        starts = self._start(lower, upper)
        matters = (self._levels(lower, upper) <= 1) & ~(starts.lower > starts.upper).any(axis=1)
        found = Enclosed.of_none(len(lower), len(self.sides))
        if matters.any():
            followed = super().follow(lower[matters], upper[matters], budget, stops)
            for whole, part in zip(found, followed, strict=True):
                whole[matters] = part
        return found

    def failures(self, middles: Floats, steps: int, budget: Budget) -> Floats:
        """No run need pass through a point of the basin, so none is a counterexample."""
        return middles[:0]

    def _start(self, lower: Floats, upper: Floats) -> Zonotopes:
        boxes, axes = Zonotopes.box(lower, upper, self.sides), self.basin.axes
        w, constants = boxes.entries(slice(len(axes))), boxes.entries(slice(len(axes), None))
        sets, limits = self.basin.settling.displaced(w.mapped(axes), constants), self.claim.problem.limits
        n = len(limits.lower)
        sets.lower[:, :n] = np.maximum(sets.lower[:, :n], limits.lower)
        sets.upper[:, :n] = np.minimum(sets.upper[:, :n], limits.upper)
        return sets

    def _levels(self, lower: Floats, upper: Floats) -> Floats:
        """Return the least norm in each box."""
        return np.asarray(np.linalg.norm(np.clip(0.0, lower, upper)[:, : len(self.basin.axes)], axis=1))


def may_have_basin(loop: ClosedLoop) -> bool:
    """Return whether a basin for this loop would have few enough sides."""
    n_free = int(free_states(loop.problem).sum())
    return bool(
        loop.n_moving - n_free + len(np.intersect1d(loop.constants, loop.problem.start_box.free))
        <= _MOST_SIDES
    )


def ways_through_basins(tube: Tube, budget: Budget) -> Iterator[list[Tube]]:
    """Yield pairs of tubes that together prove what this one does, for basins that single points bear out."""
    settling, generator = tube.settling, np.random.default_rng(0)
    assert settling is not None
    axes = _axes_of_runs(tube, generator, budget)
    for radius in _RADII if np.isfinite(np.linalg.slogdet(axes)[1]) else ():
        parts = tube.claim, tube.loop, settling, tube.is_safe, tube.detail, tube.patience
        basin = Basin(settling, radius * axes)
        descent = Descent(*parts, basin=basin)
        points = np.mean(descent.first_boxes(), axis=0)[generator.integers(len(settling.cells), size=_RUNS)]
        directions = generator.normal(size=(_RUNS, len(axes)))
        depths = np.maximum(_FALL * np.linspace(1, 0, _RUNS) ** 0.5, _DEEPEST)
        points[:, : len(axes)] = directions * (depths / np.linalg.norm(directions, axis=1))[:, None]
        found = descent.follow(points, points, budget)
        if (found.upper <= 0).all():
            claim = tube.claim.lasting(int(_PATIENCE * found.steps.max() + settling.time_constant))
            yield [Approach(*parts, basin=basin), replace(descent, claim=claim)]


def _axes_of_runs(tube: Tube, generator: np.random.Generator, budget: Budget) -> Floats:
    """Return the principal axes of some runs' distances from the equilibrium, long enough to hold them."""
    settling, loop, box = tube.settling, tube.loop, tube.claim.box
    assert settling is not None
    starts = box.at(np.clip(generator.uniform(-0.5, 1.5, (_RUNS, len(box.names))), 0, 1))
    now, rows = loop.start(starts, starts), []
    for _ in range(int(tube.patience)):
        points = loop.enclosure(now).center[:, loop.outputs.following]
        now = Zonotopes.box(points, points)
        budget.spend(tube.batch_work + _RUNS * loop.work(0))
        rows.append(settling.deviations(now).center)
    scales = loop.scales[settling.moving]
    y = np.vstack(rows) / scales
    y = y[np.isfinite(y).all(axis=1)]
    moments = y.T @ y / max(1, len(y))
    moments += np.diag(_THICKENING * moments.diagonal() + _LEAST_SPREAD**2 * moments.diagonal().max())
    variances, directions = np.linalg.eigh(moments)
    longest = np.linalg.norm(y @ directions / np.sqrt(variances), axis=1).max(initial=0.0)
    return np.asarray(scales[:, None] * directions * np.sqrt(variances) * longest)
