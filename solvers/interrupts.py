"""Holds back Ctrl-C until the work reaches a place where it can stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Interrupt:
    #: Whether Ctrl-C was pressed. Whoever deferred it must act on that.
    pending: bool = False


_in_force = threading.local()


def is_pending() -> bool:
    interrupt: Interrupt | None = getattr(_in_force, "interrupt", None)
    return interrupt is not None and interrupt.pending


@contextmanager
def deferred(before_second: Callable[[], None] = lambda: None) -> Iterator[Interrupt]:
    """A first Ctrl-C is only noted, and a second raises. Nested uses share the note.

    A program's own handler is left in place.
    """
    if (outer := getattr(_in_force, "interrupt", None)) is not None:
        yield outer
        return
    interrupt = Interrupt()
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield interrupt
        return

    def note(*_: object) -> None:
        if interrupt.pending:
            before_second()
            raise KeyboardInterrupt
        interrupt.pending = True

    signal.signal(signal.SIGINT, note)
    try:
        _in_force.interrupt = interrupt
        yield interrupt
    finally:
        _in_force.interrupt = None
        signal.signal(signal.SIGINT, signal.default_int_handler)
