"""Copies that cannot be edited. A cache or a verdict stays true only while its subject stays the same."""

from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import fields
from numbers import Number
from typing import Any, NoReturn

import numpy as np


class FrozenDict(dict[Any, Any]):
    """A dictionary that refuses edits. Unlike a `MappingProxyType`, it can be pickled for a process pool."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A ControlProblem cannot be edited. Make a changed copy with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return frozen, (dict(self),)


def frozen(value: Any) -> Any:
    """Return a deep copy in which dictionaries and arrays are read-only, and other collections are tuples."""
    if isinstance(value, str | Number):
        return value
    if isinstance(value, Mapping):
        return FrozenDict({key: frozen(item) for key, item in value.items()})
    if hasattr(value, "shape"):
        array = np.array(value)
        array.flags.writeable = False
        return array
    return tuple(map(frozen, value)) if isinstance(value, Sequence | Set | Iterator | ValuesView) else value


class FrozenFields:
    """The base of a frozen dataclass whose dictionaries and arrays are read-only too."""

    def __post_init__(self: Any) -> None:
        for item in fields(self):
            if isinstance(value := getattr(self, item.name), Mapping | np.ndarray):
                object.__setattr__(self, item.name, frozen(value))

    def __getstate__(self: Any) -> dict[str, Any]:
        """A copy or a pickle takes the fields alone, and none of the cached properties."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """NumPy's copies are writable, so they are frozen again."""
        vars(self).update(state)
        self.__post_init__()
