"""The IPOPT and MUMPS libraries that CasADi's wheel ships."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import threadpoolctl

from .process import SharedSetting, process_lock

#: MUMPS keeps global state, and IPOPT calls the same copy of it as our own factorisations do.
mumps_lock = process_lock()


@cache
def bundled_library(name: str) -> ctypes.CDLL:
    """Load a library under the versioned name by which its siblings link to it."""
    folder = Path(str(files("casadi")))
    for file in (f"lib{name}.so.3", f"lib{name}.3.dylib", f"lib{name}-3.dll"):
        if (folder / file).exists():
            return ctypes.CDLL(str(folder / file))
    raise ImportError(f"lib{name} is not in {folder}; graphopt needs CasADi's own wheel, which ships it")


class _BundledBlas(threadpoolctl.OpenBLASController):  # type: ignore[misc]
    """MUMPS runs on an OpenBLAS of its own, under a name that threadpoolctl does not know."""

    filename_prefixes = ("libcasadi-tp-openblas",)


@cache
def _blas_libraries() -> Any:
    """A controller for the threads of NumPy's, SciPy's and MUMPS's BLAS."""
    bundled_library("coinmumps")
    threadpoolctl.register(_BundledBlas)
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextmanager
def _with_one_blas_thread() -> Iterator[None]:
    with _blas_libraries().limit(limits=1):
        yield
        # threadpoolctl lets only the thread that set a limit lift it, but the last to leave may be another.
        threadpoolctl.OpenBLASController.clear_controlling_thread(force=True)


#: Ranks supply the parallelism, and a sum then comes out the same on any number of cores.
one_blas_thread = SharedSetting(_with_one_blas_thread)
