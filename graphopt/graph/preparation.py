"""Pays for the solver's machine code ahead of the first solve."""

from ..solvers.jit.kernels import kernels_ready
from .binding.shortcut import kernels_are_ready


def prepare_kernels() -> None:
    """Load the compiled code that solves graphs, and first compile whatever is not in the cache on disk.

    No program has to call this, since a solve does it when that pays. Call it to fill the cache while
    building an image, or before a loop that must not pause. All later solves then round alike.
    """
    kernels_ready()
    kernels_are_ready()
