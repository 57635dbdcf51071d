"""A large kernel, which is loaded or compiled only once it is needed."""

import sys
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.compiler_lock import global_compiler_lock

from ..kernel_cache import cached_njit
from .calls import address_of
from .functions import KERNEL_OPTIONS

_ARGUMENTS = (types.int64,)


class LazyKernel:
    """Its function takes the address of a struct, and returns an int."""

    def __init__(self, function: Callable[[int], int]) -> None:
        self._function = function
        self._kernel: Any = None
        #: Once it is `ready`, this runs it.
        self.run: Callable[[int], int] = function
        #: And this is for `call_kernel`.
        self.address = 0

    def ready(self, may_compile: bool = True) -> bool:
        """Load the kernel from the cache on disk, or else compile it if so allowed."""
        if self.address:
            return True
        with global_compiler_lock:
            self._kernel = self._kernel or cached_njit(**KERNEL_OPTIONS)(self._function)
            kernel: Any = self._kernel
            if kernel is self._function:
                return False
            if not kernel.overloads:
                if cached := kernel._cache.load_overload(_ARGUMENTS, kernel.targetctx):
                    kernel.add_overload(cached)
                elif may_compile:
                    _say_so()
                    kernel.compile(_ARGUMENTS)
                else:
                    return False
            self.run, self.address = kernel.overloads[_ARGUMENTS].entry_point, address_of(kernel)
        return True


def _say_so() -> None:
    """Only to someone at a terminal, who would otherwise take the pause for a hang."""
    if sys.stderr and sys.stderr.isatty():
        print("graphopt is compiling its solver, which it does once for each installation.", file=sys.stderr)
