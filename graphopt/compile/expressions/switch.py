"""Lets a Numba kernel call the member of a table that a number chooses."""

from collections.abc import Callable, Sequence
from typing import Any

from ...solvers.jit.kernels import kernel_part

#: From a member's place in its table and two arguments to its value. A unary member ignores the second.
Switch = Callable[[int, float, float], float]


def switch_over(members: Sequence[tuple[Callable[..., Any], int]]) -> Switch:
    """A compiled function over some functions that Numba can call, each given with its number of arguments.

    A kernel cannot index a list of functions, so this builds a chain of tests, which the compiler turns into
    one jump. A place that no member has raises a `ValueError`.
    """
    chain: Switch = _refuse
    for place, (function, arity) in reversed(list(enumerate(members))):
        chain = _link(place, function, arity, chain)
    return chain


def _link(own_place: int, function: Callable[..., Any], arity: int, rest: Switch) -> Switch:
    def unary(place: int, a: float, b: float) -> Any:
        return function(a) if place == own_place else rest(place, a, b)

    def binary(place: int, a: float, b: float) -> Any:
        return function(a, b) if place == own_place else rest(place, a, b)

    return kernel_part(error_model="numpy", forceinline=True)({1: unary, 2: binary}[arity])


@kernel_part(forceinline=True)
def _refuse(place: int, a: float, b: float) -> float:
    raise ValueError("A compiled kernel was asked for a function that is not in its table")
