"""How the power flow's loops are compiled."""

from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from ...solvers import cached_njit

# No kernel allocates, which spares each call from counting the references to its many arrays.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}

#: For a function that Python calls.
kernel = cached_njit(**_OPTIONS)


def inner[F: Callable[..., Any]](function: F) -> F:
    """Mark a function that only kernels call. It needs no wrapper for Python, so it compiles much sooner."""
    register_jitable(**_OPTIONS)(function)  # type: ignore[no-untyped-call]
    return function
