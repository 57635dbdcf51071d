"""A hyperbolic tangent for kernels and for arrays, several times as fast as the C library's and NumPy's."""

import math

import numpy as np

from .arrays import Floats
from .jit.kernels import kernel, kernel_part


@kernel_part(error_model="numpy", fastmath={"contract"}, forceinline=True)
def tanh(x: float) -> float:
    """Accurate to a few units in the last place. Unlike the C library's, it can be vectorised."""
    z = -0.625 if abs(x) > 20 else abs(x) / -32
    e = 1 / 720 + z * (1 / 5040 + z * (1 / 40320 + z * (1 / 362880 + z * (1 / 3628800))))
    e = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * e)))))
    # From exp(z) − 1 to exp(64 z) − 1.
    for _ in range(6):
        e *= e + 2
    return math.copysign(e / (e + 2), x)


def tanh_of_each(values: Floats) -> Floats:
    return _tanh_of_vector(values.ravel()).reshape(values.shape)


@kernel("(f8[::1],)", error_model="numpy", fastmath={"contract"})
def _tanh_of_vector(values: Floats) -> Floats:
    found = np.empty(len(values))
    for place in range(len(values)):
        found[place] = tanh(values[place])
    return found
