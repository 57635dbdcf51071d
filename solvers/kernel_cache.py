"""Numba's cache on disk, made safe against damage, full disks, read-only folders and simultaneous runs.

The worst that any of these does is to compile a kernel again.

Numba's public `cache=True` crashes on a damaged file, raises on a full disk, and keeps stale code when a
module that a kernel calls has changed. Its one documented hook, NUMBA_CACHE_LOCATOR_CLASSES, cannot check a
file, and would act on all of a user's other kernels too. So this module extends Numba's own cache classes,
and pyproject.toml caps Numba at the minor version that the tests have run on.
"""

# mypy: disable-error-code="no-untyped-call"

import hashlib
import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

from numba import config, njit
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock as global_compiler_lock
from numba.core.runtime.nrt import rtsys
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature

from . import jit
from .comm import rank
from .jit.deferred import declare_to_numba


def cached_njit[F: Callable[..., Any]](signature: Any = None, **options: Any) -> Callable[[F], F]:
    """Use it in place of `njit(signature, cache=True, **options)`."""

    def decorate(function: F) -> F:
        if config.DISABLE_JIT:  # type: ignore[attr-defined]
            return function
        kernel: Any = njit(**options)(function)
        kernel._cache = _Cache(function)
        if signature is not None:
            kernel.compile(signature)
            kernel.disable_compile()
        return cast(F, kernel)

    return decorate


def load(dispatcher: Any, signature: str) -> bool:
    """Give a function of `cached_njit`'s its code for this signature. False if that is not in the cache."""
    if not dispatcher.overloads:
        kinds, _ = normalize_signature(signature)
        if cached := dispatcher._cache.load_overload(kinds, dispatcher.targetctx, is_needed=False):
            dispatcher.add_overload(cached)
    return bool(dispatcher.overloads)


class _CheckedFiles(IndexDataCacheFile):
    """Each kernel is stored with a checksum, and with the source and the signature that it was made for.

    Numba names its files by number and writes the index first. So after a failed write, or after two runs
    have taken the same number, the index points to the code for another source or for other types.
    """

    _source_stamp: object

    def save(self, key: object, data: object) -> None:
        content = dumps((key, self._source_stamp, data))
        super().save(key, (hashlib.sha256(content).digest(), content))

    def load(self, key: object) -> object:
        try:
            checksum, content = super().load(key)
            if hashlib.sha256(content).digest() != checksum:
                return None
            *made_for, data = pickle.loads(content)
        except Exception:  # It is absent, or damaged, and then unpickling can raise anything.
            return None
        return data if made_for == [key, self._source_stamp] else None

    def _load_index(self) -> dict[object, str]:
        try:
            return {key: os.fspath(name) for key, name in super()._load_index().items()}
        except Exception:
            return {}


class _ReadOnly:
    """Lets a locator accept a folder that cannot be written, such as one filled while building an image."""

    def ensure_cache_path(self) -> None:
        pass


class _Folders(CompileResultCacheImpl):
    # The first two are for NUMBA_CACHE_DIR and for __pycache__.
    _usual: Any = CompileResultCacheImpl._locator_classes
    _locator_classes = _usual + [type("ReadOnly", (_ReadOnly, kind), {}) for kind in _usual[:2]]


class _Cache(FunctionCache):
    _impl_class = _Folders
    _impl: Any

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), _sources(function.__module__), _generators()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba's own key differs with the way in which a signature is spelled."""
        return super()._index_key(normalize_signature(signature)[0], codegen)

    def load_overload(self, signature: Any, context: Any, is_needed: bool = True) -> Any:
        """Numba's own first imports its whole compiler, which takes a third of a second."""
        rtsys.initialize(context)
        cached = self._load_overload(signature, context)
        if cached is None and is_needed:
            _say_that_it_compiles()
            declare_to_numba()
        return cached

    def save_overload(self, signature: object, compiled: object) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_once(error.strerror)


def _sources(module: str) -> list[bytes]:
    """The digests of the other modules of its package that a module draws on.

    Their code and constants are compiled into its kernels, but Numba watches the kernel's own file alone.
    """
    package, found = module.partition(".")[0], [module]
    for name in found:
        for value in vars(sys.modules[name]).values():
            origin = getattr(value, "__module__", None)
            if isinstance(origin, str) and origin.partition(".")[0] == package and origin not in found:
                found.append(origin)
    return [
        hashlib.sha256(Path(str(sys.modules[name].__file__)).read_bytes()).digest()
        for name in sorted(found[1:])
    ]


@cache
def _generators() -> list[bytes]:
    """The digests of the modules that generate code. They are imported only when something is compiled."""
    files = sorted(Path(jit.__file__).parent.glob("*_code.py"))
    return [hashlib.sha256(file.read_bytes()).digest() for file in files]


@cache
def _say_that_it_compiles() -> None:
    """The pause would otherwise be taken for a hang."""
    if rank() == 0:
        message = "graphopt is compiling its kernels, which it does once for each installation."
        logging.getLogger("graphopt").warning(message)


@cache
def _warn_once(cause: str | None) -> None:
    warnings.warn(
        f"graphopt cannot save its compiled kernels ({cause}), so each run compiles them again. "
        "Set NUMBA_CACHE_DIR to a folder that can be written.",
        stacklevel=1,
    )
