"""Kernels that run as plain Python until it pays to compile them.

Compiling all of them takes half a minute, once for each installation, and importing Numba takes half a second
in each process. A small script should wait for neither, so this module does not import Numba by itself.
"""

import sys
import time
from collections.abc import Callable
from functools import cache, update_wrapper
from typing import Any

import numpy as np

from ..comm import Communicator

# Python takes a few microseconds for each entry, so a call with larger arrays than this is compiled at once.
_MOST_ENTRIES = 20_000
# Python gives way once a kernel has taken this long in all,
_PYTHON_SECONDS = 0.3
# and this share of the time since its first call. A loop that runs in real time is then never held up.
_PYTHON_SHARE = 0.1

#: All kernels, by their `address`.
KERNELS: dict[int, Kernel[Any]] = {}
_unregistered_parts: list[tuple[Callable[..., Any], dict[str, Any]]] = []


class Kernel[R]:
    """A function that Python and Numba can both run. The two may round differently.

    `signature` and `options` are Numba's. Whatever the function calls must be a `kernel_part`.
    """

    def __init__(self, function: Callable[..., R], signature: str | None, options: dict[str, Any]) -> None:
        update_wrapper(self, function)
        self._function, self._signature, self._options = function, signature, options
        self._dispatcher: Any = None
        self._first_call, self._python_seconds = np.inf, 0.0
        self._entry = np.zeros(1, np.int64)
        self.is_compiled = False
        #: Calls the function in whichever way suits.
        self.run: Callable[..., R] = self._run_uncompiled
        #: For `call_kernel`: where the address of its machine code is kept, once there is any.
        self.address: int = self._entry.ctypes.data

    def __call__(self, *arguments: Any) -> R:
        return self.run(*arguments)

    def ready(self, may_compile: bool = True) -> bool:
        """Load the machine code from the cache on disk, or else compile it if so allowed."""
        if self.is_compiled:
            return True
        from .. import kernel_cache

        with kernel_cache.global_compiler_lock:
            self._dispatcher = self._dispatcher or kernel_cache.cached_njit(**self._options)(self._function)
            if self._dispatcher is self._function:  # Numba is turned off.
                return False
            if self._signature is not None:
                if not kernel_cache.load(self._dispatcher, self._signature):
                    if not may_compile:
                        return False
                    self._dispatcher.compile(self._signature)
                self._dispatcher.disable_compile()
                (code,) = self._dispatcher.overloads.values()
                self._entry[0] = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
            self.run, self.is_compiled = self._dispatcher, True
        return True

    def load_if_cheap(self) -> bool:
        """Loading takes milliseconds, if Numba is imported already and the code is in the cache."""
        return "numba" in sys.modules and self.ready(may_compile=False)

    def _run_uncompiled(self, *arguments: Any) -> R:
        began = time.perf_counter()
        if self._dispatcher is None and self.load_if_cheap():
            return self.run(*arguments)
        self._first_call = min(self._first_call, began)
        has_paid = self._python_seconds > max(_PYTHON_SECONDS, _PYTHON_SHARE * (began - self._first_call))
        is_large = sum(map(np.size, arguments)) > _MOST_ENTRIES
        # Ranks must agree to the last bit, whatever each of them finds in the cache.
        if (has_paid or is_large or Communicator.world().size > 1) and self.ready():
            return self.run(*arguments)
        with np.errstate(all="ignore"):
            result = self._function(*arguments)
        self._python_seconds += time.perf_counter() - began
        return result


def kernel[R](signature: str | None = None, **options: Any) -> Callable[[Callable[..., R]], Kernel[R]]:
    """A decorator that makes a `Kernel`. Only one with a signature can be given to `call_kernel`."""

    def decorate(function: Callable[..., R]) -> Kernel[R]:
        made = Kernel(function, signature, options)
        KERNELS[made.address] = made
        made.load_if_cheap()
        return made

    return decorate


def kernels_ready(may_compile: bool = True) -> bool:
    """Make ready all that `kernel` has made. Work that is timed does this before its clock starts."""
    return all(each.ready(may_compile) for each in list(KERNELS.values()))


def kernel_part[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Decorates a plain function that compiled code can call too, with these options of Numba's."""

    def decorate(function: F) -> F:
        _unregistered_parts.append((function, options))
        if "numba" in sys.modules:
            register_parts()
        return function

    return decorate


def register_parts() -> None:
    """Tell Numba of the parts that were declared before it was imported."""
    from numba.extending import register_jitable

    while _unregistered_parts:
        function, options = _unregistered_parts.pop()
        register_jitable(**options)(function)


@cache
def say_that_it_compiles() -> None:
    """Only to someone at a terminal, who would otherwise take the pause for a hang."""
    if sys.stderr and sys.stderr.isatty():
        print("graphopt is compiling its kernels, which it does once for each installation.", file=sys.stderr)
