"""The machine code of a call by address."""

# mypy: disable-error-code="no-untyped-call"

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable


def implement_calls(call_kernel: Callable[..., Any], call_c: Callable[..., None]) -> None:
    """Let kernels use these two functions of the module `calls`."""
    type_callable(call_kernel)(lambda context: lambda address, arguments: types.int64)
    lower_builtin(call_kernel, types.int64, types.BaseTuple)(_call_kernel)
    type_callable(call_c)(lambda context: lambda address, arrays: types.none)
    lower_builtin(call_c, types.int64, types.BaseTuple)(_call_c)


def _call_kernel(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kinds, convention = tuple(signature.args[1]), context.call_conv
    pointer = convention.get_function_type(types.int64, kinds).as_pointer()
    function = builder.load(builder.inttoptr(values[0], pointer.as_pointer()), typ=pointer)
    arguments = cgutils.unpack_tuple(builder, values[1])
    status, result = convention.call_function(builder, function, types.int64, kinds, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


def _call_c(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pairs = zip(signature.args[1], cgutils.unpack_tuple(builder, values[1]), strict=True)
    pointers = [context.make_array(kind)(context, builder, array).data for kind, array in pairs]
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
    builder.call(builder.inttoptr(values[0], function_type.as_pointer()), pointers)
    return context.get_dummy_value()
