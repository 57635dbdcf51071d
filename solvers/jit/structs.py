"""Classes whose fields and methods work alike in Python and in kernels.

A kernel sees a `Struct` as one pointer to a block of words, which hold its numbers and the addresses of its
arrays. So passing one costs nothing, and no reference is counted. Numba's own `jitclass` cannot be cached on
disk, and its `structref` counts a reference at each use of an array, which costs more than a small solve.
"""

from collections.abc import Callable
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, NamedTuple, Never, get_args

import numpy as np
from numpy.typing import DTypeLike

from ..arrays import Floats, Ints
from .deferred import before_compiling


class Layout:
    """The form of a field that is an array, which is always contiguous."""

    def __init__(self, dtype: DTypeLike, n_axes: int = 1) -> None:
        self.dtype, self.n_axes = np.dtype(dtype), n_axes


#: The usual types of fields that are arrays.
Vector = Annotated[Floats, Layout(np.float64)]
Matrix = Annotated[Floats, Layout(np.float64, 2)]
Indices = Annotated[Ints, Layout(np.int64)]

#: Each subclass of `Struct`, by its `full_name`.
STRUCTS: dict[str, type[Struct]] = {}


class _Field(NamedTuple):
    """A number or a struct takes one word. An array takes one for its address and one for each axis."""

    kind: type | Layout
    place: int

    @property
    def end(self) -> int:
        return self.place + 1 + (self.kind.n_axes if isinstance(self.kind, Layout) else 0)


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

    def __init__(self, name: str, place: int, layout: Layout) -> None:
        self._name, self._place, self._form = name, place, (layout.dtype, layout.n_axes, True)

    def __set__(self, struct: Struct, array: Any) -> None:
        if (array.dtype, array.ndim, array.flags.c_contiguous) != self._form:
            raise TypeError(f"{self._name} must be contiguous, with {self._form[1]} axes of {self._form[0]}")
        vars(struct)[self._name] = array
        for place, word in enumerate((array.ctypes.data, *array.shape), self._place):
            struct._words[place] = word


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

    full_name: ClassVar[str]
    _fields: ClassVar[dict[str, _Field]] = {}
    _n_words: ClassVar[int] = 1
    address: int
    _words: memoryview
    _members: dict[int, Struct]

    def __init_subclass__(cls) -> None:
        cls._fields = dict(cls._fields)
        for name, hint in get_annotations(cls).items():
            kind, place = hint if isinstance(hint, type) else get_args(hint)[1], cls._n_words
            if isinstance(kind, Layout):
                setattr(cls, name, _Array(name, place, kind))
            else:
                setattr(cls, name, _Member(place) if issubclass(kind, Struct) else _Number(place, kind))
            cls._fields[name] = _Field(kind, place)
            cls._n_words = cls._fields[name].end
        cls.full_name = f"{cls.__module__}.{cls.__qualname__}"
        STRUCTS[cls.full_name] = cls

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
    quiet.stays_in_python = True  # type: ignore[attr-defined]
    return quiet


def opened[S: Struct](cls: type[S]) -> Callable[[int], S]:
    """A function by which a kernel gets a struct of this class from its address."""

    def open_struct(address: int) -> S:
        raise TypeError("Only a kernel can open a struct")

    @before_compiling
    def declare() -> None:
        from .struct_code import implement_opening

        implement_opening(open_struct, cls)

    return open_struct
