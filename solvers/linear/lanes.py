"""The innermost loop of the batched kernels."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WIDTHS = 8, 1


def _add_product(_: Any, target: Any, t: Any, a: Any, i: Any, b: Any, j: Any, lanes: Any) -> Any:
    """`target[t] += a[i] * b[j]` inside a kernel, for C-contiguous arrays seen as rows of `lanes` numbers.

    Numba's own loop first checks whether the rows overlap, which costs as much as 30 lanes' arithmetic.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        count = arguments[6]
        rows = [
            builder.gep(
                context.make_array(signature.args[place])(context, builder, arguments[place]).data,
                [builder.mul(arguments[place + 1], count)],
            )
            for place in (0, 2, 4)
        ]
        start = count.type(0)
        for width in _WIDTHS:
            vector, stop = ir.VectorType(ir.DoubleType(), width), builder.and_(count, count.type(-width))
            with cgutils.for_range_slice(builder, start, stop, count.type(width)) as (lane, _):
                places = [builder.bitcast(builder.gep(row, [lane]), vector.as_pointer()) for row in rows]
                total, left, right = (builder.load(place, align=8, typ=vector) for place in places)
                product = builder.fmul(left, right, flags=["contract"])
                builder.store(builder.fadd(total, product, flags=["contract"]), places[0], align=8)
            start = stop

    return types.void(target, types.intp, a, types.intp, b, types.intp, types.intp), generate


add_product: Callable[..., None] = intrinsic(_add_product)
