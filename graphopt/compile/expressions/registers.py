"""The interpreter's arithmetic on whole registers.

Numba's own loop first checks whether its rows overlap, and takes few values one at a time. On the twenty
steps of a short horizon, that costs several times as much as the arithmetic.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

#: Registers are worked on in multiples of so many values.
GRAIN = 8


def _on_registers(instruction: str) -> Callable[..., None]:
    """`r[c, :size] = r[a, :size] ∘ r[b, :size]` inside a kernel, for one of LLVM's instructions."""

    def operation(_: Any, r: Any, c: Any, a: Any, b: Any, size: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            registers, count = context.make_array(r)(context, builder, arguments[0]), arguments[4]
            length, vector = builder.extract_value(registers.shape, 1), ir.VectorType(ir.DoubleType(), GRAIN)
            rows = [builder.gep(registers.data, [builder.mul(row, length)]) for row in arguments[1:4]]
            with cgutils.for_range_slice(builder, count.type(0), count, count.type(GRAIN)) as (first, _):
                target, *operands = (
                    builder.bitcast(builder.gep(row, [first]), vector.as_pointer()) for row in rows
                )
                values = [builder.load(place, align=8, typ=vector) for place in operands]
                builder.store(getattr(builder, instruction)(*values), target, align=8)

        return types.void(r, types.uint64, types.uint64, types.uint64, types.intp), generate

    return intrinsic(operation)


add, subtract, multiply, divide = map(_on_registers, ("fadd", "fsub", "fmul", "fdiv"))
