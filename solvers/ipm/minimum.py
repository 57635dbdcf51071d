"""Tells from the loop's own factors that it has reached a minimum, which spares the check a factorisation."""

import numpy as np

from ..arrays import unequal_steps
from ..jit.structs import Struct, Vector
from ..jit.vectors import each, fill
from .loop import SHORT_MOVE, BarrierLoop

# The barrier gives a variable a curvature of about slack × multiplier for a move of its own size, even on a
# plateau.
_BARRIER_CURVATURE = 1e3


class MinimumTest(Struct):
    """It may miss a minimum, which the check will then find. It is collective."""

    _loop: BarrierLoop
    _doubts_flat_minima: bool
    #: Unequal factors for the variables that have second derivatives, and zero for the others.
    _probe: Vector

    def __init__(self, loop: BarrierLoop) -> None:
        nlp = loop.problem.functions.nlp
        self._loop, self._doubts_flat_minima = loop, nlp.may_have_plateaus
        if self._doubts_flat_minima:
            self._probe = unequal_steps(nlp.curved.astype(float))

    def passes(self) -> bool:
        """Whether the Newton step is short, and its matrix has the inertia of a minimum."""
        if self._loop.has_factors_from_nearby and not self._is_flat():
            return True
        return self._factors_anew() and not self._is_flat()

    def _factors_anew(self) -> bool:
        """This is tried only for a direct system, where it costs far less than the check's way."""
        steps, newton, mu = self._loop.steps, self._loop.steps.newton, self._loop.barrier.mu
        if not newton.system.is_direct:
            return False
        steps.load(mu, 0.0)
        steps.aim_at_centre(mu)
        if not (newton.factor(0.0, 0.0) == newton.n_rows and newton.solves_again()):
            return False
        steps.complete(steps.move)
        return steps.relative_step() <= SHORT_MOVE

    def _is_flat(self) -> bool:
        """Whether the variables give way to a force so freely that only the barrier may be holding them."""
        loop, newton, x = self._loop, self._loop.steps.newton, self._loop.steps.now.x
        if not self._doubts_flat_minima:
            return False
        moves = loop.problem.scratch.x
        fill(newton.rw.w, 0.0)
        fill(newton.rc, 0.0)
        for i in each(x):
            newton.rw.x[i] = self._probe[i] / (1 + np.abs(x[i]))
        if newton.solve(False) < 0:
            return True
        for i in each(x):
            moves[i] = newton.dw.x[i] * newton.rw.x[i]
        return (
            not loop.problem.functions.ranks.norm(moves)
            * _BARRIER_CURVATURE
            * max(loop.barrier.mu, loop.steps.loaded_product)
            < 1
        )
