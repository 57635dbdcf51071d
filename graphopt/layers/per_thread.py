"""What a layer remembers of its last call, kept apart for each thread that calls it."""

import threading
from typing import Any


class PerThread[T]:
    """An attribute that gives each thread the value that it set. One that has set none gets the latest."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = f"{name}_by_thread"

    def __get__(self, instance: object, owner: type | None = None) -> T:
        values: _Values[T] = getattr(instance, self._key)
        return getattr(values.own, "value", values.latest)

    def __set__(self, instance: object, value: T) -> None:
        if (values := vars(instance).get(self._key)) is None:
            values = vars(instance)[self._key] = _Values(value)
        values.own.value = values.latest = value


class _Values[T]:
    def __init__(self, latest: T) -> None:
        self.latest, self.own = latest, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Values, (self.latest,)
