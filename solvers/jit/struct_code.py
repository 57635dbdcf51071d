"""Teaches Numba to read and write the fields of a `Struct`, and to call its methods."""

# mypy: disable-error-code="no-untyped-call, untyped-decorator, attr-defined, misc, override"

from collections.abc import Callable
from functools import cache
from inspect import get_annotations
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, signature
from numba.extending import (
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)
from numba.np.arrayobj import populate_array

from .function_code import compiled, emit_call
from .structs import STRUCTS, Layout, Struct

_WORD = ir.IntType(64)
_NUMBERS = {float: types.float64, int: types.int64, bool: types.boolean}


class StructType(types.Type):
    """Numba's type for the subclass of `Struct` that has this name."""

    @property
    def cls(self) -> type[Struct]:
        return STRUCTS[self.name]


register_model(StructType)(models.OpaqueModel)


def _type_of(kind: type | Layout) -> Any:
    """Numba's type for a field of this kind."""
    if isinstance(kind, Layout):
        return types.Array(from_dtype(kind.dtype), kind.n_axes, "C")
    return StructType(kind.full_name) if issubclass(kind, Struct) else _NUMBERS[kind]


def implement_opening(function: Callable[[int], Struct], cls: type[Struct]) -> None:
    """In kernels, have the function take an address for that of a struct of this class."""
    type_callable(function)(lambda context: lambda address: _type_of(cls))
    lower_builtin(function, types.int64)(
        lambda context, builder, _, values: builder.inttoptr(values[0], cgutils.voidptr_t)
    )


def _word(builder: Any, struct: Any, place: int, kind: Any = _WORD) -> Any:
    word = builder.gep(builder.bitcast(struct, _WORD.as_pointer()), [_WORD(place)])
    return builder.bitcast(word, kind.as_pointer())


@infer_getattr
class _Attributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        if name in struct.cls._fields:
            return _type_of(struct.cls._fields[name].kind)
        member = getattr(struct.cls, name)
        if isinstance(member, property):
            return compiled(member.fget, (struct,)).signature.return_type
        return types.BoundFunction(_method_template(member), struct)


@cache
def _method_template(method: Callable[..., Any]) -> type:
    is_python = hasattr(method, "stays_in_python")

    class Template(AbstractTemplate):
        key = StructType, method

        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            kinds = self.this, *map(types.unliteral, arguments)
            if is_python:
                result = _NUMBERS.get(get_annotations(method)["return"], types.none)
            else:
                result = compiled(method, kinds).signature.return_type
            return signature(result, *kinds[1:], recvr=self.this)

    @lower_builtin(Template.key, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
        if is_python:
            return _emit_python_call(context, builder, method.__name__, called, values)
        return emit_call(context, builder, compiled(method, called.args), values)

    return Template


def _emit_python_call(context: Any, builder: Any, name: str, called: Any, values: Any) -> Any:
    python = context.get_python_api(builder)
    lock, objects = python.gil_ensure(), []
    for kind, value in zip(called.args, values, strict=True):
        if isinstance(kind, StructType):
            objects.append(builder.load(_word(builder, value, 0, python.pyobj)))
            python.incref(objects[-1])
        else:
            objects.append(python.from_native_value(kind, value))
    result = python.call_method(objects[0], name, objects[1:])
    for each in objects:
        python.decref(each)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        python.gil_release(lock)
        context.call_conv.return_exc(builder)
    is_none = called.return_type == types.none
    value = context.get_dummy_value() if is_none else python.to_native_value(called.return_type, result).value
    python.decref(result)
    python.gil_release(lock)
    return value


@lower_getattr_generic(StructType)
def _read(context: Any, builder: Any, struct_type: StructType, struct: Any, name: str) -> Any:
    if name not in struct_type.cls._fields:
        getter = compiled(getattr(struct_type.cls, name).fget, (struct_type,))
        return emit_call(context, builder, getter, [struct])
    field = struct_type.cls._fields[name]
    kind, place = _type_of(field.kind), field.place
    if kind == types.float64:
        return builder.load(_word(builder, struct, place, ir.DoubleType()))
    if isinstance(kind, StructType):
        return builder.load(_word(builder, struct, place, cgutils.voidptr_t))
    if not isinstance(kind, types.Array):
        return context.cast(builder, builder.load(_word(builder, struct, place)), types.int64, kind)
    item = context.get_data_type(kind.dtype)
    data = builder.load(_word(builder, struct, place, item.as_pointer()))
    shape = [builder.load(_word(builder, struct, at)) for at in range(place + 1, field.end)]
    for word in data, *shape:
        # No kernel moves an array, so loops need not load its address again after each store.
        word.set_metadata("invariant.load", builder.module.add_metadata([]))
    strides = [item_size := _WORD(context.get_abi_sizeof(item))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    populate_array(array, data, shape, strides, item_size, None)
    return array._getvalue()


@lower_setattr_generic(StructType)
def _write(context: Any, builder: Any, called: Any, values: Any, name: str) -> None:
    kind, place = called.args[0].cls._fields[name]
    stored = _type_of(int if kind is bool else kind)
    value = context.cast(builder, values[1], called.args[1], stored)
    builder.store(value, _word(builder, values[0], place, value.type))
