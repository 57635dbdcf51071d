"""How the power flow's loops are compiled. Python may call a `kernel`, and only kernels the others."""

from collections.abc import Callable
from typing import Any, cast

from numba import njit

from ...solvers import cached_njit
from ...solvers.jit.kernels import kernel_part

# No kernel allocates, which spares each call from counting the references to its many arrays.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract"},
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

kernel = cached_njit(nogil=True, **_OPTIONS)
#: For a function that stays plain Python, and that kernels can call too.
shared_with_python = kernel_part(error_model="numpy", fastmath={"contract"}, _nrt=False)


def inner[F: Callable[..., Any]](function: F) -> F:
    """Compile a function with no wrapper for Python, which would take longer than the function itself.

    Numba compiles it again for each literal that it is given, so callers write `np.bool_(True)` for `True`.
    """
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
    return cast(F, njit(**options)(function))


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Write a function into its caller, since each level of calls compiles all that is below it again."""
    return cast(F, njit(inline="always", **_OPTIONS)(function))
