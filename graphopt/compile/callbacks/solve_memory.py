"""What is remembered of the user's code while a solver runs, and no longer.

Between solves the user may change what that code computes, and nothing would report it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class SolveMemory:
    """What one solve remembers."""

    #: Each owner's notes, such as the last point that it has evaluated.
    notes: dict[Any, Any] = field(default_factory=dict)
    #: Why a function was last found to be undefined, as a clause for a message.
    failure: str = ""


_current: ContextVar[SolveMemory | None] = ContextVar("solve_memory", default=None)


def solve_memory() -> SolveMemory:
    """Return the running solve's memory. Outside a solve it is new at each call, so nothing is remembered."""
    return _current.get() or SolveMemory()


def is_solving() -> bool:
    return _current.get() is not None


@contextmanager
def remembering(memory: SolveMemory) -> Iterator[None]:
    """Make this the memory of the solve that runs within the block."""
    token = _current.set(memory)
    try:
        yield
    finally:
        _current.reset(token)
