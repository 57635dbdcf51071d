"""The innermost loop of the batched kernels."""

# mypy: disable-error-code="no-untyped-call, untyped-decorator"

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from ..arrays import Floats

_WIDTHS = 8, 4, 1


def add_product(target: Floats, t: Any, a: Floats, i: Any, b: Floats, j: Any, lanes: int) -> None:
    """`target[t] += a[i] * b[j]`, for C-contiguous arrays seen as rows of `lanes` numbers."""
    target.reshape(-1, lanes)[t] += a.reshape(-1, lanes)[i] * b.reshape(-1, lanes)[j]


@type_callable(add_product)
def _types(_: Any) -> Any:
    index = types.intp
    return lambda target, t, a, i, b, j, lanes: types.void(target, index, a, index, b, index, index)


@lower_builtin(add_product, types.VarArg(types.Any))
def _generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Numba's own loop first checks whether the rows overlap, which costs as much as 30 lanes' arithmetic."""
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
    return context.get_dummy_value()
