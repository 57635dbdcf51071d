"""The innermost loop of the batched kernels."""

from typing import Any

from ..arrays import Floats
from ..jit.deferred import before_compiling


def add_product(target: Floats, t: Any, a: Floats, i: Any, b: Floats, j: Any, lanes: int) -> None:
    """`target[t] += a[i] * b[j]`, for C-contiguous arrays seen as rows of `lanes` numbers."""
    target.reshape(-1, lanes)[t] += a.reshape(-1, lanes)[i] * b.reshape(-1, lanes)[j]


@before_compiling
def _declare() -> None:
    from ..jit.row_code import implement_add_product

    implement_add_product(add_product)
