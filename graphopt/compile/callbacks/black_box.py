"""A function that graphopt can call but not read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Bools, Floats
from ...solvers.blocks import Sparsity
from .solve_memory import solve_memory


class BlackBox(ABC):
    """A vector of outputs as a function of a vector x of inputs. Boxes that are equal are one function.

    A derivative is given as the values at its pattern, or as None if the user's code has none. It need not be
    right by the inputs that are `fixed`.
    """

    #: Words such as "grey-box block reactor". They are the same on all ranks.
    name: str
    n_inputs: int
    n_outputs: int
    #: Its entries are sorted by row, and none comes twice.
    jacobian_pattern: Sparsity
    #: It covers the lower triangle. It is None if the box is known to have no second derivatives.
    hessian_pattern: Sparsity | None
    #: A point near which the function is defined, if one is known.
    start: Floats | None = None

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def values(self, x: Floats) -> Any:
        """Return the outputs."""

    @abstractmethod
    def jacobian(self, x: Floats, fixed: Bools) -> Any:
        """Return the first derivatives."""

    @abstractmethod
    def hessian(self, x: Floats, fixed: Bools, weights: Floats) -> Any:
        """Return the second derivatives of the weighted sum of the outputs."""

    def attempt(self, method: Callable[..., Any], size: int, x: Floats, *more: Any) -> Floats | None:
        """Call one of those methods, and return its `size` numbers, or NaN where the function is undefined.

        Python code shows that by an `ArithmeticError`, a `ValueError` or a complex number.
        """
        if not np.isfinite(x).all():
            return np.full(size, np.nan)
        try:
            given = method(x, *more)
        except ModelError:
            raise
        except (ArithmeticError, ValueError) as error:
            solve_memory().failure = f"the {self.name} raised {type(error).__name__}: {error}"
            return np.full(size, np.nan)
        return None if given is None else self.numbers(given, size)

    def numbers(self, given: Any, size: int) -> Floats:
        """Check what the user's code has returned, and return it as a new vector of floats."""
        found = np.ravel(given)
        if found.dtype.kind not in "biufc" or len(found) != size:
            raise ModelError(f"The {self.name} returned {given!r:.80} where {size} number(s) were due")
        return (
            np.where(found.imag == 0, found.real, np.nan) if found.dtype.kind == "c" else found.astype(float)
        )


def full_pattern(n_rows: int, n_columns: int) -> Sparsity:
    return Sparsity(*np.divmod(np.arange(n_rows * n_columns), max(n_columns, 1)))
