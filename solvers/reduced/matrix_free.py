"""The step's model without its matrix, for a large border.

Conjugate gradients minimise it, each with one sweep forward and one back. The model is quadratic only between
the places where limits come into play, so each direction gets an exact line search.
"""

import numpy as np

from ..arrays import Floats, Ints
from ..nlp import excess
from .linearisation import Linearisation
from .networks import PRODUCT_TYPE
from .penalty import BoundPenalty
from .sketch import BatchCurvature, Sketch

# Directions end once the last one's gain, times their number, is this share of all the gain (Nash and Sofer).
_TRUNCATION = 0.1
# While the model is poor, a new one gains more than further directions would.
_MOST_DIRECTIONS = 12
# A correction of a step starts near its answer, and gets fewer still.
_MOST_CORRECTIONS = 5
# A line search ends after so many steps,
_LINE_SEARCH_STEPS = 12
# or when it has left this share of the slope.
_FLAT = 1e-3


class MatrixFreeModel:
    """It has the members of a `DenseModel`."""

    # A rejected step costs as much as a good one, and a large border has many small entries on its diagonal.
    first_damping = 1.0

    def __init__(
        self,
        linearisation: Linearisation,
        multipliers: Floats | None,
        limits: BoundPenalty,
        watched: Ints,
        trust: int = 0,
    ) -> None:
        """With more `trust` in the model, it is minimised more exactly."""
        self._most_directions = _MOST_DIRECTIONS * 2**trust
        space = linearisation.space
        self._linearisation, self._nlp, self._watched = linearisation, space.nlp, watched
        self._places, self._weights = limits.indices[watched], limits.weights[watched]
        self._lower, self._upper = limits.lower[watched], limits.upper[watched]
        n, size = len(self._nlp.lower), space.size

        roots = np.zeros(n + len(self._nlp.row_lower))
        is_active = self._over(limits.values(linearisation.point)[watched]) != 0
        roots[self._places] = np.sqrt(self._weights) * is_active
        # Rows that add up over blocks are no block's own, and are left to conjugate gradients.
        roots[n : n + self._nlp.n_border_constraints] = 0.0
        self._curvatures, simulated, diagonal = [], [], roots[:size] ** 2
        for part in linearisation.parts:
            model, weights = part.batch.model, None if multipliers is None else part.batch.rows(multipliers)
            product = space.hessian_product(model, multipliers is None)
            hessian = model.hessian(part.inputs, weights)
            curvature = BatchCurvature(part, product, hessian, part.states_of(roots[:n], roots[n:]))
            self._curvatures += [curvature] if len(hessian) else []
            if model.n_constraints:
                simulated.append(curvature)
            else:
                diagonal[part.border] += np.abs(product.diagonal(hessian)).sum(axis=1)
        dtype = PRODUCT_TYPE if space.has_networks else float
        self._sketch = Sketch(self._nlp.comm, simulated, self._nlp.comm.add_up(diagonal), dtype)
        self.diagonal = self._sketch.diagonal
        self.is_finite = self._sketch.is_finite and bool(np.isfinite(diagonal).all())
        self._damping: Floats | None = None

    def _over(self, values: Floats) -> Floats:
        return excess(values, self._lower, self._upper)

    def _respond(self, step: Floats) -> tuple[Floats, Floats, float]:
        """Return the watched limits' change, this rank's part of H times the change, and the curvature."""
        change = self._linearisation.push(step)
        product = np.zeros(len(change))
        for part, times, hessian, _ in self._curvatures:
            part.batch.add_columns(product, times(hessian, part.batch.columns(change)))
        return change[self._places], product, self._nlp.comm.sum(float(change @ product))

    def _pulled(self, product: Floats, over: Floats) -> Floats:
        """Return the gradient by the border, from such a product and from the limits' excesses."""
        nlp, n = self._nlp, len(self._nlp.lower)
        product[self._places] += self._weights * over
        return self._linearisation.pull(nlp.sum_variables(product[:n]), nlp.sum_constraints(product[n:]))

    def minimise(
        self, gradient: Floats, values: Floats, damping: Floats, step: Floats
    ) -> tuple[Floats, float] | None:
        """As `DenseModel.minimise`, but it stops once further directions gain little."""
        if self._damping is None or not np.array_equal(damping, self._damping):
            self._sketch.set_damping(damping)
            self._damping = damping
        comm, moved = self._nlp.comm, values[self._watched]

        def penalty(over: Floats) -> float:
            return comm.sum(float(over @ (self._weights * over))) / 2

        fall = penalty(self._over(moved))
        product: Floats = np.zeros(len(self._nlp.lower) + len(self._nlp.row_lower))
        if step.any():
            change, product, curvature = self._respond(step)
            moved = moved + change
            fall -= float(step @ (gradient + damping * step / 2)) + curvature / 2
        over = self._over(moved)
        fall -= penalty(over)
        slope = gradient + damping * step + self._pulled(product, over)
        direction, earlier, earlier_size = np.zeros(len(step)), slope, np.inf
        for count in range(1, (_MOST_CORRECTIONS if step.any() else self._most_directions) + 1):
            scaled = self._sketch.solve(slope)
            if not (size := float(scaled @ slope)) > 0:
                break
            # Polak and Ribière's rule, which starts afresh where the limits have changed the model much.
            direction = max(0.0, (size - float(scaled @ earlier)) / earlier_size) * direction - scaled
            earlier, earlier_size = slope, size
            change, product, curvature = self._respond(direction)
            curvature += float(direction @ (damping * direction))
            if not curvature > 0:
                return None
            start = float(slope @ direction) - comm.sum(float(change @ (self._weights * over)))
            length = self._line_search(start, curvature, moved, change)
            step, moved = step + length * direction, moved + length * change
            before, over = over, self._over(moved)
            gain = penalty(before) - penalty(over) - length * (start + length * curvature / 2)
            fall += gain
            if count * gain <= _TRUNCATION * fall:
                break
            slope = slope + length * damping * direction + self._pulled(length * product, over - before)
        return step, fall + float(step @ (damping * step)) / 2

    def _line_search(self, slope: float, curvature: float, values: Floats, change: Floats) -> float:
        """Minimise a parabola plus the penalty along a line, by Newton's method within a bracket."""
        weighted = self._weights * change
        length, low, high, first = 0.0, 0.0, np.inf, 0.0
        for _ in range(_LINE_SEARCH_STEPS):
            over = self._over(values + length * change)
            sums = self._nlp.comm.add_up(np.array([weighted @ over, weighted @ (change * (over != 0))]))
            rate = slope + length * curvature + sums[0]
            first = first or rate
            if abs(rate) <= _FLAT * abs(first) or first > 0:
                return length
            low, high = (length, high) if rate < 0 else (low, length)
            length -= rate / (curvature + sums[1])
            length = length if low < length < high else (low + high) / 2
        return low
