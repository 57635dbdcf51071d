"""Pyomo's `ExternalFunction`, in Python or compiled for AMPL, as a black box with one output.

Its public `evaluate_fgh` cannot say which derivatives exist, and drops a compiled function's error message.
So this reads the private fields that `pyomo.core.base.external` keeps the callbacks in.
"""

import ctypes
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
from pyomo.common.numeric_types import native_numeric_types
from pyomo.core.base.external import _ARGLIST, AMPLExternalFunction, PythonCallbackFunction

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats
from ...solvers.blocks import Sparsity
from .black_box import BlackBox, full_pattern


class _ExternalBox(BlackBox):
    """A box whose inputs are the numeric arguments. Any others, such as strings, are part of the function."""

    n_outputs = 1

    def __init__(self, name: str, identity: Hashable, arguments: list[Any]) -> None:
        self.name = f"external function {name}"
        self._n_arguments = len(arguments)
        #: Where the inputs go among the arguments, and the other arguments by their places.
        self.places = [place for place, item in enumerate(arguments) if _is_numeric(item)]
        self._others = {
            place: getattr(item, "value", item)
            for place, item in enumerate(arguments)
            if place not in self.places
        }
        self.n_inputs = len(self.places)
        others = (
            (place, item if isinstance(item, str) else id(item)) for place, item in self._others.items()
        )
        self._key = identity, self.n_inputs, *others

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ExternalBox) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def jacobian_pattern(self) -> Sparsity:  # type: ignore[override]
        return full_pattern(1, self.n_inputs)

    @cached_property
    def hessian_pattern(self) -> Sparsity:  # type: ignore[override]
        return Sparsity(*np.tril_indices(self.n_inputs))

    def _arguments(self, x: Floats) -> list[Any]:
        """Return all the arguments of a call, for these inputs."""
        arguments: list[Any] = x.tolist()
        for place, item in self._others.items():
            arguments.insert(place, item)
        return arguments

    def _flags(self, fixed: Bools) -> list[bool]:
        """Mark the arguments by which no derivative is needed."""
        flags: list[bool] = fixed.tolist()
        for place in self._others:
            flags.insert(place, True)
        return flags


class _PythonBox(_ExternalBox):
    """A function in Python, with either one callback `fgh` or one for each order of derivative."""

    def __init__(self, function: PythonCallbackFunction, arguments: list[Any]) -> None:
        self._fgh, self._callbacks = function._fgh, (function._fcn, function._grad, function._hess)
        super().__init__(function.local_name, tuple(map(id, (self._fgh, *self._callbacks))), arguments)

    def values(self, x: Floats) -> Any:
        arguments = self._arguments(x)
        value = self._fgh(arguments, 0, None)[0] if self._fgh else self._callbacks[0](*arguments)
        return self.numbers(value, 1)

    def jacobian(self, x: Floats, fixed: Bools) -> Any:
        return self._derivative(1, x, fixed, self.places, self._n_arguments)

    def hessian(self, x: Floats, fixed: Bools, weights: Floats) -> Any:
        # Pyomo's upper triangle by columns is the lower one by rows.
        rows, columns = (np.array(self.places)[side] for side in self.hessian_pattern)
        size = self._n_arguments * (self._n_arguments + 1) // 2
        found = self._derivative(2, x, fixed, (rows * (rows + 1) // 2 + columns).tolist(), size)
        return None if found is None else weights * found

    def _derivative(self, order: int, x: Floats, fixed: Bools, wanted: list[int], size: int) -> Floats | None:
        """Return the wanted entries of the first or second derivative, or None if no callback gives it."""
        arguments, flags, callback = self._arguments(x), self._flags(fixed), self._callbacks[order]
        if self._fgh:
            given = self._fgh(arguments, order, flags)[order]
        else:
            given = callback(arguments, flags) if callback else None
        if given is None:
            return None
        # The derivatives by a string may be anything.
        if self._others and len(given) == size:
            return self.numbers([given[place] for place in wanted], len(wanted))
        return self.numbers(given, size)


class _CompiledBox(_ExternalBox):
    """A function in a shared library, which is called as AMPL's `funcadd.h` lays down."""

    def __init__(self, function: AMPLExternalFunction, arguments: list[Any]) -> None:
        super().__init__(function.local_name, (function._library, function._function), arguments)
        try:
            if function._so is None:
                function.load_library()
        except (OSError, AttributeError) as error:
            raise ModelError(f"The library of the {self.name} cannot be loaded: {error}") from None
        if function._function not in (known := function._known_functions):
            raise ModelError(
                f"The library of the {self.name} has no function {function._function}. "
                f"It has: {', '.join(known)}"
            )
        self._compiled, _, count, self._private_data, _ = known[function._function]
        # A negative count −n stands for at least n − 1.
        if len(arguments) != count and not 0 <= -count - 1 <= len(arguments):
            wanted = count if count >= 0 else f"at least {-count - 1}"
            raise ModelError(f"The {self.name} takes {wanted} argument(s), not {len(arguments)}")

    def values(self, x: Floats) -> Any:
        return self._call(0, x, None)

    def jacobian(self, x: Floats, fixed: Bools) -> Any:
        return self._call(1, x, self._flags(fixed))

    def hessian(self, x: Floats, fixed: Bools, weights: Floats) -> Any:
        found = self._call(2, x, self._flags(fixed))
        return None if found is None else weights * found

    def _call(self, order: int, x: Floats, flags: list[bool] | None) -> Any:
        call = _ARGLIST(self._arguments(x), order, flags)
        call.funcinfo = ctypes.cast(self._private_data, ctypes.c_char_p)
        value = self._compiled(ctypes.byref(call))
        if call.Errmsg is not None:
            # A leading quote says that a derivative is not computed: a single one for the first.
            if call.Errmsg.startswith((b"'", b'"')[:order]):
                return None
            raise ArithmeticError(call.Errmsg.decode(errors="replace"))
        if order == 2:
            return call.hes[: len(self.hessian_pattern.rows)]
        return call.derivs[: self.n_inputs] if order else value


def external_call(node: Any) -> tuple[BlackBox, list[Any]]:
    """Return the box of an `ExternalFunctionExpression`, and the expressions for its inputs."""
    function, arguments = node._fcn, list(node.args)
    # Pyomo appends its own number for a Python function.
    is_python = isinstance(function, PythonCallbackFunction)
    box = _PythonBox(function, arguments[:-1]) if is_python else _CompiledBox(function, arguments)
    return box, [arguments[place] for place in box.places]


def _is_numeric(argument: Any) -> bool:
    return argument.__class__ in native_numeric_types or bool(
        hasattr(argument, "is_numeric_type") and argument.is_numeric_type()
    )
