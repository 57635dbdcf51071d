"""Calls from a kernel to other compiled code by its address, so that it is not compiled twice."""

import ctypes
from typing import Any

from .deferred import before_compiling
from .kernels import KERNELS


def call_kernel(address: int, arguments: tuple[Any, ...]) -> Any:
    """Run the `Kernel` that has this address, and that returns an int or nothing.

    A `StructKernel` may do so only for one of the `CALLEES` or for another that is ready, and with exactly
    the types of its signature.
    """
    return KERNELS[address].run(*arguments)


def call_c(address: int, arrays: tuple[Any, ...]) -> None:
    """Run a C function that takes the addresses of some arrays, and returns nothing."""
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(address)(*(each.ctypes.data for each in arrays))


@before_compiling
def _declare() -> None:
    from .call_code import implement_calls

    implement_calls(call_kernel, call_c)
