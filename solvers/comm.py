"""The few collective operations that the solvers need. A serial run is a one-rank communicator."""

import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import interrupts
from .arrays import Floats, Ints, distinct, largest

# Set by the launchers of MPICH and Intel MPI, Open MPI, PMIx (Slurm), MVAPICH and Cray PALS.
_LAUNCHER_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID")
_LAUNCHED = any(name in os.environ for name in _LAUNCHER_VARIABLES)
# A rank leaves its process number in this variable, so that its children know that they are no ranks.
_RANK_PROCESS = "GRAPHOPT_RANK_PROCESS"
_FIRST_PROCESS = os.getpid()
_STARTED_BY_A_RANK = os.environ.get(_RANK_PROCESS) == str(os.getppid())


def _is_rank() -> bool:
    """Whether this process takes part in MPI. A rank's children inherit its variables, but not its place."""
    is_child = _STARTED_BY_A_RANK or os.getpid() != _FIRST_PROCESS or multiprocessing.parent_process()
    return not is_child and (_LAUNCHED or "mpi4py.MPI" in sys.modules)


def end_job(status: int = 130) -> None:
    """End all the ranks, if there are several. The default status is that of Ctrl-C."""
    if _is_rank():
        sys.stdout.flush()
        from mpi4py import MPI

        if not MPI.Is_finalized() and MPI.COMM_WORLD.Get_size() > 1:
            MPI.COMM_WORLD.Abort(status)


def _abort(*error: Any, show: Callable[..., Any] = sys.excepthook) -> None:
    """End all the ranks after an exception, or the others would wait for this one for ever."""
    show(*error)
    end_job(1)


# From the import on, since a script can fail on one rank while it builds its graph.
if _LAUNCHED:
    sys.excepthook = _abort
    os.environ[_RANK_PROCESS] = str(_FIRST_PROCESS)


def _portable(error: BaseException) -> BaseException:
    """The error, or a plain one in its place if it cannot be sent to another rank."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


class Communicator:
    """An mpi4py communicator, or none at all for one rank."""

    def __init__(self, mpi: Any = None) -> None:
        self._mpi = mpi
        self.rank: int = 0 if mpi is None else mpi.Get_rank()
        self.size: int = 1 if mpi is None else mpi.Get_size()
        #: Totals over the collective calls so far, waiting included.
        self.seconds, self.n_calls, self.n_bytes = 0.0, 0, 0
        self._shared_error: BaseException | None = None

    @property
    def is_mpi(self) -> bool:
        """False also once its communicator has been freed."""
        return bool(self._mpi)

    def has_the_ranks_of(self, other: Communicator) -> bool:
        """Return whether work that was divided for one of the two suits the other."""
        return self.size == other.size == 1 or self._mpi is other._mpi

    @classmethod
    def world(cls) -> Communicator:
        """All ranks of the launch. MPI is loaded only when a launcher or the script asked for it."""
        if not _is_rank():
            return cls()
        from mpi4py import MPI

        return cls(MPI.COMM_WORLD)

    @contextmanager
    def _counted(self, n_bytes: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began
        self.n_calls += 1
        self.n_bytes += n_bytes

    def _reduce(self, values: Floats, operation: str) -> Floats:
        if self.size > 1 and values.size:
            from mpi4py import MPI

            with self._counted(values.nbytes):
                self._mpi.Allreduce(MPI.IN_PLACE, values, getattr(MPI, operation))
        return values

    def add_up(self, values: Floats) -> Floats:
        """Replace a contiguous array by its sum over the ranks, and return it."""
        return self._reduce(values, "SUM")

    def least(self, values: Floats) -> Floats:
        """As `add_up`, for the minimum of numbers that are not NaN."""
        return self._reduce(values, "MIN")

    def sum(self, value: float) -> float:
        """Return the sum of every rank's value."""
        return float(value if self.size == 1 else self.add_up(np.array([value], float))[0])

    def max(self, value: float) -> float:
        """The largest value on any rank; NaN if any is, which MPI's own maximum does not promise."""
        if self.size == 1:
            return float(value)
        most, undefined = self._reduce(np.array([value, 0.0] if value == value else [0.0, 1.0]), "MAX")
        return np.nan if undefined else float(most)

    def norm(self, values: Floats) -> float:
        """The infinity norm of a distributed vector."""
        return self.max(largest(values))

    def any(self, flag: bool) -> bool:
        """Return whether the flag is true on any rank."""
        return self.sum(flag) > 0

    def gather[T](self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        if self.size == 1:
            return [item]
        message = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        with self._counted(len(message)):
            return [pickle.loads(part) for part in self._mpi.allgather(message)]

    def on_first_rank[T](self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result or its exception to every rank."""
        with self.together():
            result = [work()] if self.rank == 0 else []
        return self.gather(result)[0][0]

    def best[T](self, score: float, item: T) -> T:
        """The item of the first rank that has the highest score."""
        if self.size == 1:
            return item
        root = -self.max(-self.rank if score == self.max(score) else -self.size)
        with self._counted(0):
            found: T = self._mpi.bcast(item, int(root))
        return found

    def union(self, members: Ints) -> Ints:
        """Of sorted, distinct integers."""
        if self.size == 1 or not self.any(not np.array_equal(members, self.best(0.0, members))):
            return members
        return distinct(*self.gather(members))

    def share(self, count: int, first_rank: int = 0) -> range:
        """This rank's part of `count` items. The larger parts start at `first_rank`."""
        place = (self.rank - first_rank) % self.size
        each, extra = divmod(count, self.size)
        start = place * each + min(place, extra)
        return range(start, start + each + (place < extra))

    def deal(self, count: int, seed: int) -> Ints:
        """As `share`, for items of unknown cost: each round is dealt from a random rank.

        Costs that grow along the items, or that repeat, then even out.
        """
        starts = np.arange(0, count, self.size)
        items = (
            starts
            + (self.rank + np.random.default_rng(seed).integers(self.size, size=len(starts))) % self.size
        )
        return items[items < count]

    @contextmanager
    def ending_all(self) -> Iterator[None]:
        """Run collective work. An exception that other ranks do not know of ends the whole job."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and error is not self._shared_error:
                _abort(type(error), error, error.__traceback__)
            raise

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Run collective work so that Ctrl-C is raised at the same place on all ranks.

        That is where a solver next looks, or else at the end. A second Ctrl-C ends the job.
        """
        if self.size == 1:
            yield
            return
        with interrupts.deferred(end_job) as interrupt:
            yield
            if self.any(interrupt.pending):
                raise KeyboardInterrupt

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run rank-local work so that an exception on one rank is raised on all of them."""
        failure: BaseException | None = None
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            failure = error
        if not self.any(failure is not None):
            return
        reports = self.gather(failure and _portable(failure))
        if failure is None:
            rank, failure = next((rank, report) for rank, report in enumerate(reports) if report is not None)
            failure.add_note(f"This was raised on rank {rank}.")
        self._shared_error = failure
        raise failure


def rank() -> int:
    """This process's rank in the launch. In a serial run it is 0, and MPI need not be installed."""
    return Communicator.world().rank
