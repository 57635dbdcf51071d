"""A large kernel that runs a method of a `Struct`."""

from collections.abc import Callable

from .kernels import CALLEES, Kernel

# It allocates nothing, a division by zero raises nothing, and other threads may run meanwhile.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "nogil": True}


class StructKernel(Kernel[int]):
    """Its function takes the address of a struct, and returns an int.

    Python cannot open an address, so a caller runs the struct's own method unless the kernel is `ready`.
    """

    def __init__(self, function: Callable[[int], int]) -> None:
        super().__init__(function, "(int64,)", _OPTIONS)

    def ready(self, may_compile: bool = True) -> bool:
        """The kernels that it may call are made ready too."""
        return all(each.ready(may_compile) for each in CALLEES) and super().ready(may_compile)
