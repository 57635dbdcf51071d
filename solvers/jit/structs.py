"""Classes whose fields and methods work alike in Python and in kernels.

A kernel sees a `Struct` as one pointer to a block of words, which hold its numbers and the addresses of its
arrays. So passing one costs nothing, and no reference is counted. Numba's own `jitclass` cannot be cached on
disk, and its `structref` counts a reference at each use of an array, which costs more than a small solve.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator, attr-defined, misc, override"

from collections.abc import Callable
from functools import cache
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, NamedTuple, Never, get_args

import numpy as np
from llvmlite import ir
from numba import types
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
from numba.np.numpy_support import as_dtype

from ..arrays import Floats, Ints
from .functions import compiled, emit_call

#: The types of fields that are arrays. They are contiguous.
Vector = Annotated[Floats, types.float64[::1]]
Matrix = Annotated[Floats, types.float64[:, ::1]]
Indices = Annotated[Ints, types.int64[::1]]

_WORD = ir.IntType(64)
_NUMBERS = {float: types.float64, int: types.int64, bool: types.boolean}
_CLASSES: dict[str, type[Struct]] = {}


class StructType(types.Type):
    """Numba's type for a subclass of `Struct`."""

    @property
    def cls(self) -> type[Struct]:
        return _CLASSES[self.name]


register_model(StructType)(models.OpaqueModel)


class _Field(NamedTuple):
    """A number or a struct takes one word. An array takes one for its address and one for each axis."""

    kind: Any
    place: int

    @property
    def end(self) -> int:
        return self.place + 1 + int(getattr(self.kind, "ndim", 0))


class _Number:
    """Python's view of a field that is a number."""

    def __init__(self, place: int, kind: type) -> None:
        self._place, self._view = place, "_floats" if kind is float else "_words"
        # NumPy's floats divide by zero as a kernel's do.
        self._convert = np.float64 if kind is float else kind

    def __get__(self, struct: Struct | None, _: type) -> Any:
        return self if struct is None else self._convert(vars(struct)[self._view][self._place])

    def __set__(self, struct: Struct, value: float) -> None:
        vars(struct)[self._view][self._place] = self._convert(value)


class _Array:
    """Python's view of a field that is an array. Having no `__get__`, it leaves reading to `__dict__`."""

    def __init__(self, name: str, place: int, kind: Any) -> None:
        self._name, self._place, self._form = name, place, (_dtype_of(kind.dtype), kind.ndim, True)

    def __set__(self, struct: Struct, array: Any) -> None:
        if (array.dtype, array.ndim, array.flags.c_contiguous) != self._form:
            raise TypeError(f"{self._name} must be contiguous, with {self._form[1]} axes of {self._form[0]}")
        vars(struct)[self._name] = array
        for place, word in enumerate((array.ctypes.data, *array.shape), self._place):
            struct._words[place] = word


_dtype_of = cache(as_dtype)


class _Member:
    """Python's view of a field that is another struct. It goes by the address, which a kernel may change."""

    def __init__(self, place: int) -> None:
        self._place = place

    def __get__(self, struct: Struct | None, _: type) -> Any:
        return self if struct is None else struct._members[struct._words[self._place]]

    def __set__(self, struct: Struct, member: Struct) -> None:
        former, struct._words[self._place] = struct._words[self._place], member.address
        is_new, struct._members[member.address] = member.address not in struct._members, member
        # A struct that is replaced is let go, but not one that is being swapped or that another field holds.
        if is_new and former and former not in struct._words:
            del struct._members[former]


class Struct:
    """Each annotation of a subclass is a field, and a kernel can call each method and property.

    A field is a number, which starts as zero, an array or another struct. Only Python can assign an array,
    and it must do so before any kernel reads it. A kernel may swap two structs that belong to the same one.
    Other attributes are Python's alone. A kernel is given a struct's `address`, and opens that with `opened`.
    """

    numba_type: ClassVar[StructType]
    _fields: ClassVar[dict[str, _Field]] = {}
    _n_words: ClassVar[int] = 1
    address: int
    _words: memoryview
    _members: dict[int, Struct]

    def __init_subclass__(cls) -> None:
        cls._fields = dict(cls._fields)
        for name, hint in get_annotations(cls).items():
            if hint in _NUMBERS:
                kind, view = _NUMBERS[hint], _Number(cls._n_words, hint)
            elif isinstance(hint, type):
                kind, view = hint.numba_type, _Member(cls._n_words)  # type: ignore[assignment]
            else:
                kind, view = get_args(hint)[1], _Array(name, cls._n_words, get_args(hint)[1])  # type: ignore[assignment]
            setattr(cls, name, view)
            cls._fields[name] = _Field(kind, cls._n_words)
            cls._n_words = cls._fields[name].end
        cls.numba_type = StructType(f"{cls.__module__}.{cls.__qualname__}")
        _CLASSES[cls.numba_type.name] = cls

    def __new__(cls, *_: Any, **__: Any) -> Any:
        struct, words = super().__new__(cls), np.zeros(cls._n_words, np.int64)
        # The first word leads back to the Python object.
        words[0] = id(struct)
        vars(struct).update(
            address=words.ctypes.data, _words=words.data, _floats=words.view(float).data, _members={}
        )
        return struct

    def __reduce__(self) -> Never:
        raise TypeError(f"A {type(self).__name__} holds addresses, so it cannot be copied")


def in_python[F: Callable[..., Any]](method: F) -> F:
    """A decorator for a method that a kernel runs by calling Python, which passes on any exception.

    Its arguments are numbers and structs. Its annotation says whether it returns a float, an int, a bool or
    None.
    """
    # Like a kernel's arithmetic, it gives NaN and infinity without a warning.
    quiet = np.errstate(all="ignore")(method)
    quiet.stays_in_python = True
    return quiet


def opened[S: Struct](cls: type[S]) -> Callable[[int], S]:
    """A function by which a kernel gets a struct of this class from its address."""

    def open_struct(address: int) -> S:
        raise TypeError("Only a kernel can open a struct")

    type_callable(open_struct)(lambda context: lambda address: cls.numba_type)
    lower_builtin(open_struct, types.int64)(
        lambda context, builder, _, values: builder.inttoptr(values[0], cgutils.voidptr_t)
    )
    return open_struct


def _word(builder: Any, struct: Any, place: int, kind: Any = _WORD) -> Any:
    word = builder.gep(builder.bitcast(struct, _WORD.as_pointer()), [_WORD(place)])
    return builder.bitcast(word, kind.as_pointer())


@infer_getattr
class _Attributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        if name in struct.cls._fields:
            return struct.cls._fields[name].kind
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
    kind, place = field = struct_type.cls._fields[name]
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
    stored = types.int64 if kind == types.boolean else kind
    value = context.cast(builder, values[1], called.args[1], stored)
    builder.store(value, _word(builder, values[0], place, value.type))
