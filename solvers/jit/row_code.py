"""The machine code of arithmetic on whole rows of arrays.

Numba's own loop first checks whether the rows overlap, which costs as much as the arithmetic on 30 values.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator"

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

# A row is covered by vectors of each of these widths in turn.
_WIDTHS = 8, 4, 1


def implement_add_product(function: Callable[..., None]) -> None:
    """In kernels, `function(target, t, a, i, b, j, lanes)` is `target[t] += a[i] * b[j]`."""
    index = types.intp

    @type_callable(function)
    def signature_of(_: Any) -> Any:
        return lambda target, t, a, i, b, j, lanes: types.void(target, index, a, index, b, index, index)

    @lower_builtin(function, types.VarArg(types.Any))
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def add(total: Any, left: Any, right: Any) -> Any:
            product = builder.fmul(left, right, flags=["contract"])
            return builder.fadd(total, product, flags=["contract"])

        count, rows = arguments[6], []
        for place in 0, 2, 4:
            array = context.make_array(signature.args[place])(context, builder, arguments[place])
            rows.append(builder.gep(array.data, [builder.mul(arguments[place + 1], count)]))
        start = count.type(0)
        for width in _WIDTHS:
            stop = builder.and_(count, count.type(-width))
            _emit_loop(builder, start, stop, width, rows[0], add, rows)
            start = stop
        return context.get_dummy_value()


def implement_on_registers(function: Callable[..., None], name: str, width: int) -> None:
    """In kernels, `function(r, c, a, b, size)` is `r[c:][:size] = r[a:][:size] ∘ r[b:][:size]`.

    The operation ∘ has this name in `_OPERATIONS`. The size must be a multiple of the `width`.
    """

    @type_callable(function)
    def signature_of(_: Any) -> Any:
        return lambda r, c, a, b, size: types.void(r, types.uint64, types.uint64, types.uint64, types.intp)

    @lower_builtin(function, types.VarArg(types.Any))
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        registers, size = context.make_array(signature.args[0])(context, builder, arguments[0]), arguments[4]
        target, *operands = (builder.gep(registers.data, [start]) for start in arguments[1:4])
        _emit_loop(builder, size.type(0), size, width, target, partial(_OPERATIONS[name], builder), operands)
        return context.get_dummy_value()


def _scale(builder: Any, a: Any, b: Any) -> Any:
    zero = a.type(None)
    return builder.select(builder.fcmp_ordered("==", a, zero), zero, builder.fmul(a, b))


def _square_root(builder: Any, a: Any, _: Any) -> Any:
    kind, name = ir.FunctionType(a.type, [a.type]), f"llvm.sqrt.v{a.type.count}f64"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [a])


_OPERATIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "add": ir.IRBuilder.fadd,
    "subtract": ir.IRBuilder.fsub,
    "multiply": ir.IRBuilder.fmul,
    "divide": ir.IRBuilder.fdiv,
    "scale": _scale,
    "square_root": _square_root,
}


def implement_gather(function: Callable[..., None], width: int) -> None:
    """In kernels, `function(r, c, memory, rows, a, size)` is `r[c:][:size] = memory.flat[rows[a:][:size]]`.

    It stores whole vectors, since a load of one must wait for any smaller stores to reach the cache.
    """

    @type_callable(function)
    def signature_of(_: Any) -> Any:
        index = types.intp
        return lambda r, c, memory, rows, a, size: types.void(r, types.uint64, memory, rows, index, index)

    @lower_builtin(function, types.VarArg(types.Any))
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        r, memory, rows = (
            context.make_array(signature.args[place])(context, builder, arguments[place]).data
            for place in (0, 2, 3)
        )
        target, rows, size = builder.gep(r, [arguments[1]]), builder.gep(rows, [arguments[4]]), arguments[5]
        with cgutils.for_range_slice(builder, size.type(0), size, size.type(width)) as (first, _):
            vector = ir.VectorType(ir.DoubleType(), width)(None)
            for place in map(size.type, range(width)):
                row = builder.load(builder.gep(rows, [builder.add(first, place)]))
                vector = builder.insert_element(vector, builder.load(builder.gep(memory, [row])), place)
            result = builder.bitcast(builder.gep(target, [first]), vector.type.as_pointer())
            builder.store(vector, result, align=8)
        return context.get_dummy_value()


def _emit_loop(
    builder: Any,
    start: Any,
    stop: Any,
    width: int,
    target: Any,
    operation: Callable[..., Any],
    operands: Sequence[Any],
) -> None:
    """`target[start:stop] = operation(*operands[start:stop])`, on vectors of this width."""
    vector = ir.VectorType(ir.DoubleType(), width)
    with cgutils.for_range_slice(builder, start, stop, start.type(width)) as (first, _):
        result, *places = (
            builder.bitcast(builder.gep(row, [first]), vector.as_pointer()) for row in (target, *operands)
        )
        values = [builder.load(place, align=8, typ=vector) for place in places]
        builder.store(operation(*values), result, align=8)
