"""The interpreter's arithmetic on whole registers, which are stretches of one vector.

Numba's own loop first checks whether its stretches overlap, and takes few values one at a time. On the twenty
steps of a short horizon, that costs several times as much as the arithmetic.
"""

from collections.abc import Callable

import numpy as np

from ...solvers.arrays import Floats, Ints
from ...solvers.jit.deferred import before_compiling

#: Registers are worked on in multiples of so many values.
GRAIN = 8


def _on_registers(name: str, in_numpy: Callable[[Floats, Floats], Floats]) -> Callable[..., None]:
    """Return an operation that Python and kernels can both run. Kernels know it by its name."""

    def operation(r: Floats, c: int, a: int, b: int, size: int) -> None:
        r[c:][:size] = in_numpy(r[a:][:size], r[b:][:size])

    @before_compiling
    def declare() -> None:
        from ...solvers.jit.row_code import implement_on_registers

        implement_on_registers(operation, name, GRAIN)

    return operation


add = _on_registers("add", np.add)
subtract = _on_registers("subtract", np.subtract)
multiply = _on_registers("multiply", np.multiply)
divide = _on_registers("divide", np.divide)
#: A product in which a zero on the left wins over NaN and infinity.
scale = _on_registers("scale", lambda a, b: np.where(a == 0, 0.0, a * b))
square_root = _on_registers("square_root", lambda a, _: np.sqrt(a))


def gather(r: Floats, c: np.uint64, memory: Floats, rows: Ints, a: int, size: int) -> None:
    """Fill a register from a memory of one lane, at the rows that are listed from place a on."""
    r[c:][:size] = memory[rows[a:][:size], 0]


@before_compiling
def _declare() -> None:
    from ...solvers.jit.row_code import implement_gather

    implement_gather(gather, GRAIN)
