"""Central differences of a function of rows, all in one call."""

from collections.abc import Callable

import numpy as np

from ...solvers.arrays import Floats


def jacobians(function: Callable[[Floats], Floats], points: Floats, step: float = 1e-5) -> Floats:
    """Return the function's Jacobian at each row of `points`, as (points, outputs, inputs).

    The default step suits inputs whose sizes are about 1. It is near the cube root of the machine's
    precision, where the errors of truncation and of rounding balance.
    """
    count, n = points.shape
    nudged = points[:, None, None] + np.array([step, -step])[:, None, None] * np.eye(n)
    values = function(nudged.reshape(-1, n)).reshape(count, 2, n, -1)
    return np.asarray((values[:, 0] - values[:, 1]).swapaxes(1, 2) / (2 * step))
