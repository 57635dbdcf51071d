"""The interpreter's arithmetic on whole registers.

Numba's own loop first checks whether its rows overlap, and takes few values one at a time. On the twenty
steps of a short horizon, that costs several times as much as the arithmetic.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator"

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from ...solvers.arrays import Floats

#: Registers are worked on in multiples of so many values.
GRAIN = 8


def _on_registers(in_numpy: np.ufunc, in_llvm: str) -> Callable[..., None]:
    """`r[c, :size] = r[a, :size] ∘ r[b, :size]`, for Python and for kernels."""

    def operation(r: Floats, c: int, a: int, b: int, size: int) -> None:
        in_numpy(r[a, :size], r[b, :size], out=r[c, :size])

    @type_callable(operation)
    def signature_of(_: Any) -> Any:
        return lambda r, c, a, b, size: types.void(r, types.uint64, types.uint64, types.uint64, types.intp)

    @lower_builtin(operation, types.VarArg(types.Any))
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        registers, count = context.make_array(signature.args[0])(context, builder, arguments[0]), arguments[4]
        length, vector = builder.extract_value(registers.shape, 1), ir.VectorType(ir.DoubleType(), GRAIN)
        rows = [builder.gep(registers.data, [builder.mul(row, length)]) for row in arguments[1:4]]
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(GRAIN)) as (first, _):
            target, *operands = (
                builder.bitcast(builder.gep(row, [first]), vector.as_pointer()) for row in rows
            )
            values = [builder.load(place, align=8, typ=vector) for place in operands]
            builder.store(getattr(builder, in_llvm)(*values), target, align=8)
        return context.get_dummy_value()

    return operation


add = _on_registers(np.add, "fadd")
subtract = _on_registers(np.subtract, "fsub")
multiply = _on_registers(np.multiply, "fmul")
divide = _on_registers(np.divide, "fdiv")
