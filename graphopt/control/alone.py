"""Solves that involve no other rank, so that one rank may simulate or report by itself."""

from collections.abc import Callable
from typing import TypeVar

from ..solvers import SchurSolver
from ..solvers.comm import Communicator

T = TypeVar("T")


class AloneSolver(SchurSolver):
    def communicator(self) -> Communicator:
        return Communicator()


def on_first_rank(comm: Communicator, work: Callable[[], T]) -> T:
    """For work that goes by the clock, and so could end differently on each rank."""
    with comm.together():
        result = [work()] if comm.rank == 0 else []
    return comm.gather(result)[0][0]
