"""The interpreter's arithmetic on whole registers.

Numba's own loop first checks whether its rows overlap, and takes few values one at a time. On the twenty
steps of a short horizon, that costs several times as much as the arithmetic.
"""

from collections.abc import Callable

import numpy as np

from ...solvers.arrays import Floats
from ...solvers.jit.deferred import before_compiling

#: Registers are worked on in multiples of so many values.
GRAIN = 8


def _on_registers(in_numpy: np.ufunc, in_llvm: str) -> Callable[..., None]:
    """`r[c, :size] = r[a, :size] ∘ r[b, :size]`, for Python and for kernels."""

    def operation(r: Floats, c: int, a: int, b: int, size: int) -> None:
        in_numpy(r[a, :size], r[b, :size], out=r[c, :size])

    @before_compiling
    def declare() -> None:
        from ...solvers.jit.row_code import implement_on_registers

        implement_on_registers(operation, in_llvm, GRAIN)

    return operation


add = _on_registers(np.add, "fadd")
subtract = _on_registers(np.subtract, "fsub")
multiply = _on_registers(np.multiply, "fmul")
divide = _on_registers(np.divide, "fdiv")
