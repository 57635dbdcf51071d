"""Work that one rank does for all."""

from collections.abc import Callable
from typing import TypeVar

from ..solvers.comm import Communicator

T = TypeVar("T")


def on_first_rank(comm: Communicator, work: Callable[[], T]) -> T:
    """For work that goes by the clock, and so could end differently on each rank."""
    with comm.together():
        result = [work()] if comm.rank == 0 else []
    return comm.gather(result)[0][0]
