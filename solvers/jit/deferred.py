"""What Numba must be told before it compiles, kept until then so that importing needs no Numba."""

from collections.abc import Callable

_pending: list[Callable[[], object]] = []


def before_compiling[F: Callable[[], object]](declaration: F) -> F:
    """Have a function called once, before the next kernel is compiled. It serves as a decorator too."""
    _pending.append(declaration)
    return declaration


def declare_to_numba() -> None:
    """Call those functions, in the order in which they were given."""
    while _pending:
        _pending.pop(0)()
