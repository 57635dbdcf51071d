"""Settings and locks that belong to the whole process, and that must be safe under threads and forks."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


def process_lock() -> threading.RLock:
    """A lock that a fork waits for, so that the child never inherits it from a thread that it lacks."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class SharedSetting:
    """A setting that holds while any thread is inside it, in whatever order the threads leave."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._setting, self._stack = setting, ExitStack()
        self._lock, self._n_inside = process_lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._stack.enter_context(self._setting())
            self._n_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside:
                self._stack.close()


@contextmanager
def _without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


#: For work that makes many small objects. Pyomo's `PauseGC` raises if threads leave it out of order.
paused_collection = SharedSetting(_without_collection)
#: Held while kernels are loaded or compiled. A fork takes locks in the reverse order of their making, so
#: whoever holds this one may still take the lock above, and whoever holds a later one may take this.
loading_lock = process_lock()
