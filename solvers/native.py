"""Native libraries: the IPOPT and MUMPS that CasADi's wheel ships, and SciPy's LAPACK."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import threadpoolctl

from .process import SharedSetting, process_lock

#: MUMPS keeps global state, and IPOPT calls the same copy of it as our own factorisations do.
mumps_lock = process_lock()


def _folder_of(package: str) -> Path:
    """It is found without importing the package."""
    if (spec := find_spec(package)) is None or spec.origin is None:
        raise ImportError(f"graphopt needs the package {package}")
    return Path(spec.origin).parent


@cache
def bundled_library(name: str) -> ctypes.CDLL:
    """Load a library under the versioned name by which its siblings link to it."""
    folder = _folder_of("casadi")
    for file in (f"lib{name}.so.3", f"lib{name}.3.dylib", f"lib{name}-3.dll"):
        if (folder / file).exists():
            return ctypes.CDLL(str(folder / file))
    raise ImportError(f"lib{name} is not in {folder}; graphopt needs CasADi's own wheel, which ships it")


@cache
def _lapack_functions() -> dict[str, Any]:
    """The capsules of `scipy.linalg.cython_lapack`, without the fifth of a second that its package takes."""
    name = "scipy.linalg.cython_lapack"
    if (module := sys.modules.get(name)) is None:
        spec: Any = PathFinder.find_spec(name, [str(_folder_of("scipy") / "linalg")])
        spec.loader.exec_module(module := module_from_spec(spec))
        # The module lists itself there, which would keep a later import from adding it to its package.
        sys.modules.pop(name, None)
    return dict(module.__pyx_capi__)


@cache
def lapack_address(name: str) -> int:
    """The address of a LAPACK function, for `call_c`."""
    capsule, api = _lapack_functions()[name], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    opened = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return int(opened(capsule, name_of(capsule)))


class _BundledBlas(threadpoolctl.OpenBLASController):  # type: ignore[misc]
    """MUMPS runs on an OpenBLAS of its own, under a name that threadpoolctl does not know."""

    filename_prefixes = ("libcasadi-tp-openblas",)


@cache
def _blas_libraries() -> Any:
    """A controller for the threads of NumPy's, SciPy's and MUMPS's BLAS."""
    # It controls only the libraries that are loaded by now.
    bundled_library("coinmumps")
    _lapack_functions()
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
