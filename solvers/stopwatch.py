"""Where a solve's time goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from . import clock
from .comm import Communicator
from .threads import is_worker


class Stopwatch:
    """Charges each moment to the innermost running task, or to "communication"."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._seconds: dict[str, float] = defaultdict(float)
        self._running = "other"
        self._last, self._last_waited = clock.now(), comm.seconds

    @contextmanager
    def __call__(self, task: str) -> Iterator[None]:
        if is_worker.get():  # The thread that waits for it is being charged.
            yield
            return
        outer = self._switch(task)
        try:
            yield
        finally:
            self._switch(outer)

    def seconds(self) -> dict[str, float]:
        self._switch(self._running)
        return {task: seconds for task, seconds in self._seconds.items() if seconds}

    def _switch(self, task: str) -> str:
        now, waited = clock.now(), self._comm.seconds - self._last_waited
        self._seconds[self._running] += now - self._last - waited
        self._seconds["communication"] += waited
        before, self._running, self._last, self._last_waited = self._running, task, now, self._comm.seconds
        return before
