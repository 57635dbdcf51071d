"""Plain functions that kernels can call too."""

from collections.abc import Callable
from typing import Any

from .deferred import before_compiling


def in_kernels[F: Callable[..., Any]](
    function: Callable[..., Any], reorders: bool = False
) -> Callable[[F], F]:
    """Decorates the code that kernels run in place of `function`. It `reorders` sums to vectorise them."""

    def decorate(implementation: F) -> F:
        @before_compiling
        def declare() -> None:
            from .function_code import implement

            implement(function, implementation, reorders)

        return implementation

    return decorate


def jitable[F: Callable[..., Any]](function: F) -> F:
    """A decorator. A kernel must give the function all its arguments, by position."""
    return in_kernels(function)(function)
