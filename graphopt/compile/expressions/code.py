"""Expressions as flat code, which is equal for models of equal structure."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...solvers.arrays import Bools, Ints
from .functions import FUNCTIONS

#: An operator and its operands. An operand is an earlier step's index, or ~i for leaf i.
Step = tuple[Any, ...]
Objects = NDArray[np.object_]

#: The operators that have the same numbers in every code.
ARITHMETIC = "+", "*", "/", "neg"
PLUS, TIMES, OVER, NEGATIVE = range(4)
#: The functions that only parameters and fixed variables may enter.
FIXED_ONLY = frozenset(name for name, function in FUNCTIONS.items() if function.fixed_only)


@dataclass(frozen=True, eq=False)
class Code:
    """Steps in arrays, each after those that it reads."""

    #: The operators that occur, after those of `ARITHMETIC`, and each step's place among them.
    names: tuple[Any, ...]
    operators: Ints
    #: Step i reads `operands[starts[i] : starts[i + 1]]`.
    starts: Ints
    operands: Ints
    #: The operand that each expression comes to.
    roots: tuple[int, ...]
    #: Which leaves are variables. The others are numbers and parameters.
    variable: Bools

    @classmethod
    def of(cls, steps: Sequence[Step], roots: Sequence[int], variable: Bools) -> Code:
        numbers: dict[Any, int] = {name: number for number, name in enumerate(ARITHMETIC)}
        operators = np.array([numbers.setdefault(step[0], len(numbers)) for step in steps], np.int64)
        starts = np.cumsum([0, *(len(step) - 1 for step in steps)])
        operands = np.array([operand for step in steps for operand in step[1:]], np.int64)
        return cls(tuple(numbers), operators, starts, operands, tuple(roots), variable)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        operands, spans = self.operands.tolist(), pairwise(self.starts.tolist())
        return tuple(
            (self.names[operator], *operands[start:end])
            for operator, (start, end) in zip(self.operators.tolist(), spans, strict=True)
        )

    @property
    def is_smooth(self) -> bool:
        """False if it has a function that only fixed variables may enter."""
        return FIXED_ONLY.isdisjoint(self.names)

    @cached_property
    def _key(self) -> Hashable:
        arrays = self.operators, self.starts, self.operands, self.variable
        return self.names, self.roots, *(array.tobytes() for array in arrays)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)
