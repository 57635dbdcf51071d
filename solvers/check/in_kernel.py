"""The check of one answer inside a kernel. It runs the same functions as `Judgement`, on structs."""

from typing import Any

import numpy as np

from ..arrays import Floats
from ..ipm.functions import Functions, ModelPoint
from ..jit.structs import Struct, Vector, in_python
from ..jit.vectors import assign
from ..nlp import BlockNLP
from .inflections import step_downhill
from .optimality import ROUNDING, measure_sizes, measure_slopes, optimality_errors
from .passes import has_any

_MOST_VECTORS = 160  # that one check makes


class _Arena(Struct):
    """Memory for vectors that are all given up together."""

    used: int
    _memory: Vector

    def __init__(self, size: int) -> None:
        self._memory = np.empty(size)

    def take(self, size: int) -> Floats:
        start = self.used
        self.used += size
        if self.used > len(self._memory):
            self._overflow()
        return self._memory[start : self.used]

    @in_python
    def _overflow(self) -> None:
        raise MemoryError("The check has made more vectors than it has room for")


class _MovedPoint(Struct):
    """An `Evaluation`, except that it cannot be moved further. Its results last until the next check."""

    nlp: Functions
    _at: ModelPoint
    _arena: _Arena

    def __init__(self, functions: Functions, arena: _Arena) -> None:
        self.nlp, self._at, self._arena = functions, ModelPoint(functions), arena

    def move_to(self, x: Floats) -> None:
        assign(self._at.x, x)
        self.nlp.evaluate(self._at)

    def blank(self, size: int) -> Floats:
        return self._arena.take(size)

    @property
    def x(self) -> Floats:
        return self._at.x

    @property
    def objective(self) -> float:
        return self._at.objective

    @property
    def constraints(self) -> Floats:
        return self._at.constraints

    @property
    def violation(self) -> float:
        return self.nlp.violation(self._at)

    @property
    def gradient(self) -> Floats:
        # At most points, the check never goes on to ask for the Jacobian.
        if self.nlp.has_tapes and not self._at.is_differentiated:
            self.nlp.tapes.gradient(self._at.x, self._at.gradient)
        else:
            self.nlp.differentiate(self._at)
        return self._at.gradient

    def jacobian_transpose(self, y: Floats, absolute: bool) -> Floats:
        self.nlp.differentiate(self._at)
        product = self.blank(len(self.x))
        self.nlp.jacobian_transpose(self._at, y, absolute, product)
        return product

    def term_sizes(self, sizes: Floats) -> Floats:
        self.nlp.differentiate(self._at)
        product = self.blank(len(self.constraints))
        self.nlp.term_sizes(self._at, sizes, product)
        return product


class KernelCheck(_MovedPoint):
    """The `Evaluation` of an answer, for kernels alone. Each move overwrites the last one's point."""

    #: As for `Judgement`.
    units: Vector
    tolerance: float
    first_cost: float
    _moved: _MovedPoint

    def __init__(self, nlp: BlockNLP, units: Floats, tolerance: float, first_cost: float) -> None:
        arena = _Arena(_MOST_VECTORS * max(len(nlp.lower), len(nlp.row_lower)))
        super().__init__(Functions(nlp), arena)
        self._moved = _MovedPoint(self.nlp, arena)
        self.units, self.tolerance, self.first_cost = units, tolerance, first_cost

    def moved_to(self, x: Floats) -> _MovedPoint:
        self._moved.move_to(x)
        return self._moved

    def copy_point(self, known: ModelPoint) -> None:
        """In place of `move_to`, for a point that tapes of the same functions have differentiated."""
        at = self._at
        assign(at.x, known.x)
        assign(at.values, known.values)
        assign(at.derivatives, known.derivatives)
        at.is_differentiated, at.has_derivatives = known.is_differentiated, known.has_derivatives

    def shortfall(self, y: Floats, reduced_gradient: Floats) -> float:
        """`Errors.worst` at its point, or infinity at an inflection. It fills in the reduced gradient."""
        point: Any = self
        self._arena.used, tolerance = 0, self.tolerance
        sizes, moved = measure_sizes(point, y, self.units, tolerance, ROUNDING, True)
        slopes = measure_slopes(point, moved, y)
        optimality, gap = optimality_errors(point, y, sizes, slopes, tolerance, self.first_cost, 1.0)
        assign(reduced_gradient, slopes.z)
        worst: float = np.maximum(sizes.infeasibility, np.maximum(optimality, gap))
        if worst <= 1 and has_any(
            point, step_downhill(point, sizes.variables, slopes.magnitudes, slopes.curvatures)
        ):
            return np.inf
        return worst if worst < np.inf else np.inf
