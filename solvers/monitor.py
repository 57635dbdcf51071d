"""Logs iterations and decides, for all ranks at once, when a solve must stop early."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from itertools import count
from typing import Any

import numpy as np

from . import clock, interrupts
from .check.barrier_bias import BarrierBias
from .comm import Communicator
from .interface import Callback, Iteration, Measured, Status
from .native import one_blas_thread
from .nlp import Point
from .threads import keeping_threads

# glibc keeps freed blocks for reuse only if they are under 32 MiB.
_LARGEST_REUSED_BLOCK = 31 * 2**20
# A start that is on trial is given up after so many steps,
_TRIAL_STEPS = 60
# or if its steps are shorter than this
_SHORT_STEP = 0.05
# more than so many times.
_MOST_SHORT_STEPS = 4
_AMPLE_TIME = 600.0  # seconds, beside which compiling takes little
_solves = count()

#: A program sets this if it is to end after a few solves, which would not repay compiling the barrier loop.
has_few_solves = ContextVar("has_few_solves", default=False)


@contextmanager
def numerical_setting() -> Iterator[None]:
    """BLAS leaves the cores to our threads. NumPy is silent, as the solvers check for non-finite values."""
    with one_blas_thread, keeping_threads(), np.errstate(all="ignore"):
        yield


class Monitor:
    """Keeps the log of a solve, runs its callback, and says when a limit or Ctrl-C ends it."""

    def __init__(
        self,
        comm: Communicator,
        max_iter: float,
        time_limit: float,
        callback: Callback | None = None,
        may_fail: bool = False,
    ) -> None:
        """A callback that `may_fail` on one rank alone has its error raised on all."""
        self._may_fail = may_fail
        self.iterations = 0
        #: Whether the solve may stop to compile a kernel. A script that solves once would gain nothing.
        self.may_compile = next(_solves) > 0 and time_limit > _AMPLE_TIME and not has_few_solves.get()
        #: Converts the iterates of a rescaled NLP for the log and the callback.
        self.unscaled: Callable[[Point | Measured], Measured] | None = None
        self.log: list[Iteration] = []
        self._comm = comm
        self._max_iter = max_iter
        self._time_limit = time_limit
        self._callback = callback
        self._began = clock.now()
        self._interrupt = interrupts.Interrupt()
        self._trial_start: int | None = None
        self._give_up_at = np.inf
        self.bias = BarrierBias()

    def report(self, phase: str, point: Point | Measured, **figures: Any) -> Status | None:
        """Log an iterate, and show it. Returns the reason to take no further step, if there is one."""
        seconds = clock.now() - self._began
        point = self.unscaled(point) if self.unscaled else point
        self.bias.see(point.x, figures.get("barrier"))
        self.log.append(
            Iteration(self.iterations, phase, point.objective, point.violation, seconds, **figures)
        )
        stop = False
        if self._callback is not None:
            with self._comm.together() if self._may_fail else nullcontext():
                stop = bool(self._callback(self.log[-1], point.x))
        reasons = {
            Status.INTERRUPTED: self.interrupted,
            Status.STOPPED: stop,
            Status.TIME_LIMIT: seconds >= self._time_limit,
            Status.ITERATION_LIMIT: self.iterations >= self._max_iter,
            Status.FAILED: self._is_slow() or self.iterations >= self._give_up_at,
        }
        own: Any = reasons.values()
        votes = self._comm.add_up(np.array(list(own), float)) if self._comm.size > 1 else own
        return next((status for status, vote in zip(reasons, votes, strict=True) if vote), None)

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C has been pressed on this rank."""
        return self._interrupt.pending or interrupts.is_pending()

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Run from a start that is given up, as "failed", unless it makes quick progress."""
        self._trial_start = len(self.log)
        try:
            yield
        finally:
            self._trial_start = None

    @contextmanager
    def at_most(self, iterations: float) -> Iterator[None]:
        """Run work that is given up, as "failed", after so many more iterations."""
        self._give_up_at = self.iterations + iterations
        try:
            yield
        finally:
            self._give_up_at = np.inf

    def _is_slow(self) -> bool:
        steps = [] if self._trial_start is None else self.log[self._trial_start + 1 :]
        return (
            len(steps) > _TRIAL_STEPS
            or sum((step.step_length or 0.0) < _SHORT_STEP for step in steps) > _MOST_SHORT_STEPS
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        """The setting in which a solver runs.

        A first Ctrl-C ends the solve after this iteration, a second at once.
        """
        # Freeing a large block raises the sizes up to which glibc keeps freed memory (see mallopt(3)).
        # Otherwise every iteration's arrays are faulted in anew, which costs more than filling them.
        np.empty(_LARGEST_REUSED_BLOCK, np.uint8)
        with interrupts.deferred() as self._interrupt, numerical_setting():
            yield
