"""The local model that gives a step: a damped quadratic plus the penalty on linearised limits."""

import numpy as np
import scipy

from ..arrays import Floats, Ints
from ..nlp import excess
from .linearisation import Linearisation
from .penalty import BoundPenalty

# Each pass costs a factorisation, and a step need not find its active limits exactly.
_ACTIVE_SET_PASSES = 6
# A pass's line search ends at this length.
_SHORTEST_PASS = 1e-3


class DenseModel:
    """gᵀd + ½ dᵀ(H + damping)d + penalty(q + A d).

    Limits that a step would activate are part of the model, which spares most rejected steps.
    """

    #: The damping to begin with, as a share of the mean of the diagonal.
    first_damping = 1e-3

    def __init__(
        self, linearisation: Linearisation, multipliers: Floats | None, limits: BoundPenalty, watched: Ints
    ) -> None:
        """Without `multipliers`, H is Gauss-Newton's. Only the `watched` limits are in the penalty."""
        hessian, gradients = linearisation.matrices(multipliers, limits.indices[watched])
        self._comm, self._hessian, self._watched = linearisation.space.nlp.comm, hessian, watched
        self.is_finite = bool(np.isfinite(self._comm.sum(float(hessian.sum() + gradients.sum()))))
        #: That of H.
        self.diagonal = hessian.diagonal()
        self._roots = np.sqrt(limits.weights[watched])
        self._rows = np.multiply(gradients, self._roots[:, None], out=gradients)
        self._lower, self._upper = self._roots * limits.lower[watched], self._roots * limits.upper[watched]

    def minimise(
        self, gradient: Floats, values: Floats, damping: Floats, step: Floats
    ) -> tuple[Floats, float] | None:
        """Improve on `step`. Returns the new step and the undamped model's fall from zero.

        None if the model is not convex with this damping.
        """
        comm, rows = self._comm, self._rows
        matrix = self._hessian + np.diag(damping)
        base = self._roots * values[self._watched]

        def evaluate(step: Floats, moved: Floats) -> tuple[float, Floats]:
            over = excess(moved, self._lower, self._upper)
            return float(step @ (gradient + matrix @ step / 2)) + comm.sum(float(over @ over)) / 2, over

        at_zero = evaluate(0 * step, base)[0]
        moved = base + rows @ step
        value, over = evaluate(step, moved)
        for _ in range(_ACTIVE_SET_PASSES):
            active = over != 0
            held = rows[active]
            slope = gradient + matrix @ step + comm.add_up(over[active] @ held)
            _, direction, indefinite = scipy.linalg.lapack.dposv(matrix + comm.add_up(held.T @ held), -slope)
            if indefinite:
                return None
            change, length = rows @ direction, 1.0
            while (tried := evaluate(step + length * direction, moved + length * change))[0] > value:
                if length < _SHORTEST_PASS:
                    break
                length /= 2
            step, moved, (value, over) = step + length * direction, moved + length * change, tried
            if length == 1 and not comm.any(bool(((over != 0) != active).any())):
                break
        return step, at_zero - value + float(step @ (damping * step)) / 2
