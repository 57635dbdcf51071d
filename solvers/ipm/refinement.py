"""Iterative refinement, which makes a step accurate though the factors are of a slightly different matrix."""

import numpy as np

from ..arrays import Floats, largest
from ..kkt.interface import KKTSystem
from .problem import BarrierProblem

Step = tuple[Floats, Floats]

_REFINED = 1e-10  # the relative residual at which refinement ends
_MOST_REFINEMENTS = 10
# Large multipliers must not hide that a step misses the constraints. So what it leaves of their violation
# counts too, with this weight.
_CONSTRAINT_WEIGHT = 1e-5
# A violation is not worth removing below this share of the step, or below this size.
_STEP_SHARE = 1e-5
_SMALLEST_VIOLATION = 1e-7


def refined(problem: BarrierProblem, kkt: KKTSystem, rx: Floats, ry: Floats) -> tuple[Step, float]:
    """The most accurate solution that the factors give, and its relative residual. It is collective."""
    comm, scales = problem.nlp.comm, problem.row_scales
    violation = comm.norm(ry * scales)
    given = float(np.maximum(comm.norm(rx), violation))
    step = best = kkt.solve(rx, ry)
    best_error = np.inf
    for _ in range(_MOST_REFINEMENTS):
        x, y = kkt.residual(rx, ry, *step)
        length = comm.norm(step[0])
        size = min(max(length, comm.norm(step[1] / scales)), 1e3 * given) + given + 1e-300
        row_size = min(size, (violation + _STEP_SHARE * length + _SMALLEST_VIOLATION) / _CONSTRAINT_WEIGHT)
        error = comm.max(float(np.maximum(largest(x) / size, largest(y * scales) / row_size)))
        if not error < best_error:
            break
        best, slow, best_error = step, error > 0.5 * best_error, error
        if error <= _REFINED or slow:
            break
        x, y = kkt.solve(x, y)
        step = np.add(x, step[0], out=x), np.add(y, step[1], out=y)
    return best, best_error
