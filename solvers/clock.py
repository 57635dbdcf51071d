"""The clock for time limits and timings. It stands still while kernels are loaded or compiled."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Clock:
    def __init__(self) -> None:
        #: The seconds that it has lost, and the time that it shows if it is stopped. They change together.
        self._state: tuple[float, float | None] = 0.0, None

    def now(self) -> float:
        """Seconds from an arbitrary moment, as by `time.perf_counter`."""
        lost, shown = self._state
        return time.perf_counter() - lost if shown is None else shown

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """What is done inside it takes no time. One thread may be inside, once."""
        self._state = 0.0, (shown := self.now())
        try:
            yield
        finally:
            self._state = time.perf_counter() - shown, None


_clock = _Clock()
now, stopped = _clock.now, _clock.stopped
