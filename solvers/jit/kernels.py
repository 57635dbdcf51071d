"""Kernels that run as plain Python until it pays to load or compile them.

Importing Numba and loading kernels from the cache takes half a second in each process, and compiling them
takes half a minute in each installation. A small script should wait for neither.

When to load is decided by counting work, and not by the clock. So once the kernels are cached, a script
gives the same result at every run.
"""

import sys
import time
from collections.abc import Callable
from functools import cache, update_wrapper
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from .. import clock
from ..comm import Communicator
from ..process import loading_lock, paused_collection
from .deferred import before_compiling

# Python takes a few microseconds for each entry, so a call with larger arrays than this is compiled at once,
_MOST_ENTRIES = 20_000
# and Numba is imported once the calls of all kernels have had so many in all.
_ENTRIES_BEFORE_NUMBA = 100_000
# A kernel that is not in the cache is compiled once it has taken this long in all,
_PYTHON_SECONDS = 0.3
# and this share of the time since its first call. A loop that runs in real time is then never held up.
_PYTHON_SHARE = 0.1
# What a solve may import on its way, since a small one needs none of it.
_LATE_IMPORTS = (
    "scipy.linalg",
    "scipy.sparse.csgraph",
    "scipy.sparse.linalg",
    "..linear.banded",
    "..linear.markowitz",
)

#: All kernels, by their `address`,
KERNELS: dict[int, Kernel[Any]] = {}
#: and those of them that compiled code may give to `call_kernel`.
CALLEES: list[Kernel[Any]] = []


class Kernel[R]:
    """A function that Python and Numba can both run. The two may round differently.

    `signature` and `options` are Numba's. Whatever the function calls must be a `kernel_part`. A kernel with
    no signature cannot be loaded ahead of its call, so it goes by the clock alone.
    """

    _entries_in_python: ClassVar[int] = 0

    def __init__(self, function: Callable[..., R], signature: str | None, options: dict[str, Any]) -> None:
        update_wrapper(self, function)
        self._function, self._signature = function, signature
        # No kernel is passed to another as a value, which is all that such a wrapper is for.
        self._options = {"no_cfunc_wrapper": True} | options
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
        """Load the machine code from the cache on disk, or else compile it. False if it has none.

        Unless it `may_compile`, it also does not import Numba.
        """
        if not self.is_compiled and (may_compile or "numba" in sys.modules):
            self._load(may_compile)
        return self.is_compiled

    def _load(self, may_compile: bool) -> None:
        if self._signature is not None:
            load_the_rest()
        if not self.is_compiled:
            self._load_alone(may_compile)

    def _load_alone(self, may_compile: bool) -> None:
        from .. import kernel_cache

        with loading_lock, clock.stopped(), kernel_cache.global_compiler_lock:
            self._dispatcher = self._dispatcher or kernel_cache.cached_njit(**self._options)(self._function)
            if self._dispatcher is self._function:  # Numba is turned off.
                return
            if self._signature is not None:
                if not kernel_cache.load(self._dispatcher, self._signature):
                    if not may_compile:
                        return
                    self._dispatcher.compile(self._signature)
                self._dispatcher.disable_compile()
                (code,) = self._dispatcher.overloads.values()
                self._entry[0] = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
            self.run, self.is_compiled = self._dispatcher, True

    def _run_uncompiled(self, *arguments: Any) -> R:
        began, entries = time.perf_counter(), sum(map(np.size, arguments))
        self._first_call = min(self._first_call, began)
        # Ranks must agree to the last bit, whatever each of them finds in the cache.
        if entries > _MOST_ENTRIES or self._has_paid(began) or Communicator.world().size > 1:
            self.ready()
        elif self._dispatcher is None and ("numba" in sys.modules or self._is_worth_numba(entries)):
            self._load(may_compile=False)
        if self.is_compiled:
            return self.run(*arguments)
        began = time.perf_counter()
        with np.errstate(all="ignore"):
            result = self._function(*arguments)
        self._python_seconds += time.perf_counter() - began
        return result

    def _is_worth_numba(self, entries: int) -> bool:
        """Count the entries of one more call."""
        if self._signature is None:
            return False
        Kernel._entries_in_python += entries
        return Kernel._entries_in_python > _ENTRIES_BEFORE_NUMBA

    def _has_paid(self, now: float) -> bool:
        """Whether its time in Python warrants compiling. What may be in the cache does not go by time."""
        may_be_cached = self._signature is not None and self._dispatcher is None
        enough = max(_PYTHON_SECONDS, _PYTHON_SHARE * (now - self._first_call))
        return not may_be_cached and self._python_seconds > enough


def kernel[R](
    signature: str | None = None, is_callee: bool = False, **options: Any
) -> Callable[[Callable[..., R]], Kernel[R]]:
    """A decorator that makes a `Kernel`. One that `is_callee`, for `call_kernel`, needs a signature."""

    def decorate(function: Callable[..., R]) -> Kernel[R]:
        made = Kernel(function, signature, options)
        KERNELS[made.address] = made
        if is_callee:
            CALLEES.append(made)
        return made

    return decorate


@cache
def load_the_rest() -> None:
    """Import Numba and SciPy, and load every kernel that is in the cache, so that no later solve pauses."""
    with loading_lock:
        with clock.stopped(), paused_collection:
            for name in _LATE_IMPORTS:
                import_module(name, __package__)
        for each in list(KERNELS.values()):
            if each._signature is not None and not each.is_compiled:
                each._load_alone(may_compile=False)


def kernels_ready() -> bool:
    """Make ready all that `kernel` has made, so that no result depends on what was in the cache."""
    return all(each.ready() for each in list(KERNELS.values()))


def kernel_part[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Decorates a plain function that compiled code can call too, with these options of Numba's."""

    def decorate(function: F) -> F:
        @before_compiling
        def declare() -> None:
            from numba.extending import register_jitable

            register_jitable(no_cfunc_wrapper=True, **options)(function)

        return function

    return decorate
