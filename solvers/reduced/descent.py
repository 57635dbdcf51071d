"""Levenberg-Marquardt steps on the border, with an augmented Lagrangian for the limits.

Every iterate is a simulation, and the limits' multipliers are updated after every step.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from ..arrays import Floats
from ..nlp import Point
from ..start import WarmStart
from .linearisation import Linearisation
from .matrix_free import MatrixFreeModel
from .model import DenseModel
from .penalty import BoundPenalty
from .space import ReducedSpace

# The penalty starts with this stiffness, so that the objective shapes the first steps.
_SOFT = 2.5
# It has no multipliers until it has this one,
_FIRM = 12.0
# and until then it grows by this factor in each step.
_FIRMING = 1.2
# Limits that even this stiffness does not enforce are taken to be impossible.
_HOPELESS = 1e7
# The limits are drawn in by this share of their scales, so that iterates are feasible before they converge.
_FIRST_MARGIN = 8e-4
# A matrix-free step is less exact, and so needs more room.
_MATRIX_FREE_MARGIN = 2e-3
# Near a solution, a soft penalty would only give away the limits that the start keeps. So it begins this
# stiff,
_FIRM_START = 200.0
# and grows by this factor,
_DEFENCE_FACTOR = 2.5
# up to this stiffness,
_MOST_DEFENCE = 1e5
# after each step that leaves this share of a violation.
_EXPECTED_FALL = 0.7
# A stiff penalty makes steps short, so it is divided by this after each step that keeps the limits.
_EASING = 1.3
# If the penalty outweighed the objective, steps would spoil the start. So stiffness × violation² stays below
# this.
_HEAVIEST_PENALTY = 0.02
# Limits within this fraction of their scale enter the step's model.
_WATCHED_DISTANCE = 0.05
# The damping grows by this factor after a rejected step, and falls by at most as much after a good one.
_DAMPING_FACTOR = 3.0
# So many rejections raise it by 19 orders of magnitude, which leaves no step to try.
_MOST_TRIALS = 40
# A step is accepted if it achieves this share of the predicted fall,
_ACCEPTED_RATIO = 1e-3
# and with this share the model counts as good.
_GOOD_RATIO = 0.75
# The stiffness doubles if a violation has hardly fallen in so many steps.
_PATIENCE = 10
# Each degree of trust doubles the work that a matrix-free step may take.
_MOST_TRUST = 4


class _Trial(NamedTuple):
    gain: float
    step: Floats
    point: Point


def _firmest(violation: float) -> float:
    return float(np.clip(_HEAVIEST_PENALTY / max(violation, 1e-9) ** 2, _FIRM, _MOST_DEFENCE))


def is_finite(point: Point) -> bool:
    """Return whether a simulation has succeeded."""
    return point.has_values() and bool(np.isfinite(point.nlp.comm.norm(point.x)))


class Descent:
    """The state of the method."""

    def __init__(self, space: ReducedSpace, point: Point, firm_margin: float | None = None) -> None:
        """`firm_margin` is as for `Solver`."""
        nlp = self._nlp = space.nlp
        self.space, self.point = space, point
        self._limits = BoundPenalty(space, point)
        #: Whether steps use the exact Hessian, rather than Gauss-Newton's.
        self.exact = False
        first_margin = _MATRIX_FREE_MARGIN if space.is_matrix_free else _FIRST_MARGIN
        self.margin = first_margin if firm_margin is None else firm_margin
        #: How much the objective changes as the variables move across their scales.
        self.scale = 1.0
        #: The last step's predicted fall relative to `scale`, and its relative violation.
        self.promise = self.violation = np.inf
        widths = (nlp.upper - nlp.lower)[: space.size]
        self._metric = np.maximum(np.abs(point.x[: space.size]), np.minimum(1.0, widths)) ** -2.0
        # A limit's penalty is sized by one block's share of the objective, so blocks with none do not count.
        gradient = point.gradient
        costed = sum(batch.lanes for batch in nlp.batches if batch.own_variables(gradient).any())
        self._n_blocks = nlp.comm.sum(costed) or nlp.comm.sum(sum(batch.lanes for batch in nlp.batches))
        self._no_rows = np.zeros(len(nlp.row_lower))
        self._damping = 0.0
        #: It rises by one with each step that its model predicted well, and falls by one with any other.
        self._trust = 0
        self._is_firm = firm_margin is not None
        self._stiffness = _SOFT
        if self._is_firm:
            self._limits.tune(1.0, self.margin)
            self._stiffness = min(_FIRM_START, _firmest(self._limits.violation(self._limits.values(point))))
        self._violations: deque[float] = deque(maxlen=_PATIENCE)

    def advance(self) -> bool:
        """Take a step. False if there is none, or the limits seem impossible to meet."""
        limits, point = self._limits, self.point
        if self._stiffness < _FIRM or not self._damping:
            self.scale = self._objective_scale()
        limits.tune(self._stiffness * self.scale / self._n_blocks, self.margin)
        linearisation = Linearisation(self.space, point)
        watched = limits.near(limits.values(point), _WATCHED_DISTANCE)
        multipliers = self._multipliers(linearisation) if self.exact else None
        parts = linearisation, multipliers, limits, watched
        model = MatrixFreeModel(*parts, self._trust) if self.space.is_matrix_free else DenseModel(*parts)
        if not model.is_finite:
            return False
        if not self._damping:
            typical = float(np.mean(np.abs(model.diagonal) / self._metric))
            self._damping = model.first_damping * (typical or self.scale)
        found = self._search(linearisation, model)
        if found is None:
            return False
        self.point = found
        self._update_limits()
        return self._stiffness < _HOPELESS

    def _objective_scale(self) -> float:
        nlp = self._nlp
        scales = self._limits.spread(self._limits.scales)[0]
        scales = np.where(scales > 0, scales, np.abs(self.point.x)) * nlp.owned_variables
        return nlp.comm.sum(float(np.abs(self.point.gradient) @ scales)) or 1.0

    def _merit(self, point: Point) -> float:
        return (
            point.objective + self._limits.penalty(self._limits.values(point)) if is_finite(point) else np.inf
        )

    def _search(self, linearisation: Linearisation, model: DenseModel | MatrixFreeModel) -> Point | None:
        """Raise the damping until a step achieves some of the fall that the model predicts."""
        limits, point, size = self._limits, self.point, self.space.size
        merit, values = self._merit(point), limits.values(point)
        gradient = linearisation.pull(point.gradient, self._no_rows)

        def attempt(step: Floats, guess: Point) -> _Trial:
            reached = self.space.simulate(guess.x, point.x[:size] + step)
            return _Trial(merit - self._merit(reached), step, reached)

        def bend(trial: _Trial) -> _Trial:
            """Follow a curved valley: move the model's origin by what the linearisation missed."""
            linear = linearisation.push(trial.step)
            origin = Point(self._nlp, trial.point.x - linear[: len(point.x)])
            found = model.minimise(
                linearisation.pull(origin.gradient, self._no_rows),
                limits.values(trial.point) - linear[limits.indices],
                self._damping * self._metric,
                trial.step,
            )
            return (
                trial if found is None else max(trial, attempt(found[0], trial.point), key=lambda t: t.gain)
            )

        for _ in range(_MOST_TRIALS):
            if found := model.minimise(gradient, values, self._damping * self._metric, np.zeros(size)):
                step, predicted = found
                self.promise = predicted / self.scale
                if abs(predicted) <= 1e-14 * max(self.scale, abs(merit)):
                    return point
                if predicted > 0:
                    trial = attempt(step, point)
                    change = 1 if trial.gain >= _GOOD_RATIO * predicted else -1
                    self._trust = min(max(self._trust + change, 0), _MOST_TRUST)
                    if -np.inf < trial.gain < _GOOD_RATIO * predicted:
                        trial = bend(trial)
                    if (ratio := min(1.0, trial.gain / predicted)) > _ACCEPTED_RATIO:
                        self._damping *= max(1 / _DAMPING_FACTOR, 1 - (2 * ratio - 1) ** 3)
                        return trial.point
            self._damping *= _DAMPING_FACTOR
        return None

    def _update_limits(self) -> None:
        limits, recent = self._limits, self._violations
        values = limits.values(self.point)
        before, self.violation = self.violation, limits.violation(values)
        if self._is_firm:
            self._defend(before)
        if self._stiffness < _FIRM:
            self._stiffness *= _FIRMING
            return
        limits.multipliers = limits.updated_multipliers(values)
        recent.append(self.violation)
        if len(recent) == _PATIENCE and min(recent) > self.margin and recent[-1] > 0.3 * recent[0]:
            self._stiffness *= 2
            recent.clear()

    def _defend(self, earlier_violation: float) -> None:
        """Stiffen the penalty while a violation lingers, and ease it once there is none."""
        if self.violation > max(_EXPECTED_FALL * earlier_violation, self.margin):
            self._stiffness = max(
                self._stiffness, min(_DEFENCE_FACTOR * self._stiffness, _firmest(self.violation))
            )
        elif self.violation < self.margin / 2 and self._stiffness > _FIRM_START:
            self._stiffness /= _EASING

    def _multipliers(self, linearisation: Linearisation) -> Floats:
        of_x, of_c = self._limits.spread(self._limits.multipliers)
        return linearisation.multipliers(self.point.gradient + of_x, of_c)

    def warm_start(self) -> WarmStart:
        """The present point, with a barrier that is about as strong as the margin."""
        limits = self._limits
        barrier = 0.05 * self.margin * self._nlp.comm.norm(limits.multipliers * limits.scales)
        multipliers = self._multipliers(Linearisation(self.space, self.point))
        at_bounds, lifting = -limits.spread(limits.multipliers)[0], self.space.lifting
        x, at_bounds = self.point.x[lifting.variables], at_bounds[lifting.variables]
        return WarmStart(x, multipliers[lifting.rows], at_bounds, max(1e-9, barrier), self.margin)

    def keeps_limits(self) -> bool:
        """Whether the point is within the model's own limits, with no margin."""
        return self._limits.is_met(self._limits.values(self.point))
