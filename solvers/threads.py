"""Spreads independent pieces of work over the cores.

Callers cut their work by its size alone, and combine the results in order. So no answer depends on the number
of threads. The threads end with the work or the solve, which leaves nothing behind for a fork to inherit.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import islice, pairwise

from .comm import Communicator

_LIMITING_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Between kernels each thread needs the interpreter's lock, and more than so many would only queue for it.
_MOST_THREADS = 8
# Starting a thread takes about 0.1 ms, so a piece should take several times as long.
_LEAST_SECONDS = 1e-3

is_worker = ContextVar("is_worker", default=False)
# The pool of `keeping_threads`, with the process that made it.
_kept: ContextVar[tuple[int, ThreadPoolExecutor | None]] = ContextVar("kept", default=(0, None))


def thread_count() -> int:
    """The cores that this process may use, within any limit that the usual variables set. A rank has one."""
    if is_worker.get() or Communicator.world().size > 1:
        return 1
    # OpenMP allows a list, whose first number is for the outermost level.
    given = [os.environ.get(name, "").partition(",")[0].strip() for name in _LIMITING_VARIABLES]
    limits = [int(text) for text in given if text.isdecimal() and int(text)]
    return min(os.process_cpu_count() or 1, _MOST_THREADS, *limits)


@contextmanager
def keeping_threads() -> Iterator[None]:
    """Let the calls of `in_threads` inside share their threads, which start only once they have work.

    A new thread has cold caches and no memory to reuse, which can cost more than a short piece gains.
    """
    with _pool() as pool, _kept.set((os.getpid(), pool)):
        yield


def _pool() -> AbstractContextManager[ThreadPoolExecutor]:
    """Return the pool that is being kept, or else a new one. The caller's own thread makes up the number."""
    process, pool = _kept.get()
    # A forked child inherits the pool, but not its threads.
    if pool is not None and process == os.getpid():
        return nullcontext(pool)
    return ThreadPoolExecutor(max(1, thread_count() - 1))


def in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """As `map`. It gains only if the function spends its time in NumPy or in kernels that are `nogil`."""
    if len(items) < 2 or (count := min(thread_count(), len(items))) < 2:
        yield from map(function, items)
        return
    # The context carries NumPy's settings for errors.
    context = copy_context()
    context.run(is_worker.set, True)

    def work(item: T) -> R:
        return context.copy().run(function, item)

    with _pool() as pool:
        tasks = (_Task(pool, partial(work, item)) for item in items)
        # Only a few results wait for their turn, which bounds their memory.
        waiting = deque(islice(tasks, 2 * count))
        try:
            while waiting:
                # This thread is one of the workers, for as long as its next result is not there.
                for task in waiting:
                    if waiting[0].future.done():
                        break
                    task.run_here_unless_begun()
                waiting.extend(islice(tasks, 1))
                yield waiting.popleft().future.result()
        finally:
            wait([task.future for task in waiting if not task.future.cancel()])


class _Task[R]:
    """A piece of work that goes to whichever is free first, a pool or the thread that waits for it."""

    def __init__(self, pool: ThreadPoolExecutor, work: Callable[[], R]) -> None:
        self._work, self.future = work, pool.submit(work)

    def run_here_unless_begun(self) -> None:
        if self.future.cancel():
            self.future = Future()
            try:
                self.future.set_result(self._work())
            except Exception as error:  # It is raised in its turn, as `map` would.
                self.future.set_exception(error)


def pieces(count: int, seconds: float) -> list[slice]:
    """Cut items that take about so long in all into equal pieces, each of which is worth a thread."""
    n_pieces = max(1, min(count, _MOST_THREADS, int(seconds / _LEAST_SECONDS)))
    # A power of two divides evenly among the usual numbers of cores.
    n_pieces = 2 ** (n_pieces.bit_length() - 1)
    return [slice(*span) for span in pairwise(count * place // n_pieces for place in range(n_pieces + 1))]
