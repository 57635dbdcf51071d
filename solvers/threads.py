"""Spreads independent pieces of work over the cores.

Callers cut their work by its size alone, and combine the results in order. So no answer depends on the number
of threads. The threads end with the work, which leaves nothing behind for a fork to inherit.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from itertools import pairwise

from .comm import Communicator

_LIMITING_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Between kernels each thread needs the interpreter's lock, and more than so many would only queue for it.
_MOST_THREADS = 8
# Starting a thread takes about 0.1 ms, so a piece should take several times as long.
_LEAST_SECONDS = 1e-3

is_worker = ContextVar("is_worker", default=False)


def thread_count() -> int:
    """The cores that this process may use, within any limit that the usual variables set. A rank has one."""
    if is_worker.get() or Communicator.world().size > 1:
        return 1
    # OpenMP allows a list, whose first number is for the outermost level.
    given = [os.environ.get(name, "").partition(",")[0].strip() for name in _LIMITING_VARIABLES]
    limits = [int(text) for text in given if text.isdecimal() and int(text)]
    return min(os.process_cpu_count() or 1, _MOST_THREADS, *limits)


def in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """As `map`. It gains only if the function spends its time in NumPy or in kernels that are `nogil`."""
    if len(items) < 2 or (count := min(thread_count(), len(items))) < 2:
        yield from map(function, items)
        return
    # The context carries NumPy's settings for errors.
    context = copy_context()
    context.run(is_worker.set, True)
    with ThreadPoolExecutor(count) as pool:
        # The buffer bounds the memory of results that wait for their turn.
        yield from pool.map(lambda item: context.copy().run(function, item), items, buffersize=2 * count)


def pieces(count: int, seconds: float) -> list[slice]:
    """Cut items that take about so long in all into equal pieces, each of which is worth a thread."""
    n_pieces = max(1, min(count, _MOST_THREADS, int(seconds / _LEAST_SECONDS)))
    # A power of two divides evenly among the usual numbers of cores.
    n_pieces = 2 ** (n_pieces.bit_length() - 1)
    return [slice(*span) for span in pairwise(count * place // n_pieces for place in range(n_pieces + 1))]
