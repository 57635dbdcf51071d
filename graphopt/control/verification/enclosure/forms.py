"""Linear forms with exact coefficients, and the atoms that read them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ....solvers.arrays import Floats, Ints
from .rounding import EXACT, Precision

#: The kinds of row that no operation computes. They lie far below the kernel's own kinds.
INPUT = -100
UNKNOWN = -101  # one that an equation determines
_ZERO, _ONE = Fraction(0), Fraction(1)


class Terms(NamedTuple):
    """A form in floats. Row 0 is the number 1, so its weight is the form's constant."""

    rows: Ints
    weights: Floats
    #: How large each weight would be if nothing had cancelled in it.
    sizes: Floats
    #: The longest chain of roundings if the form is computed as it was written, or 0 if that is exact.
    operations: int


@dataclass(frozen=True, eq=False)
class Form:
    """Σ coefficient × row, where row 0 is the number 1.

    Coefficients are fractions, so that tidying changes nothing. One that has cancelled to zero stays, since
    the form is still undefined wherever that row is.
    """

    #: For each row: its coefficient, and how large that would be if nothing had cancelled.
    coefficients: dict[int, tuple[Fraction, float]]
    operations: int = 0

    @classmethod
    def of_row(cls, row: int) -> Form:
        return cls({row: (_ONE, 1.0)})

    @classmethod
    def of_number(cls, value: Fraction) -> Form:
        return cls({0: (value, abs(float(value)))})

    @classmethod
    def sum(cls, forms: Iterable[Form]) -> Form:
        total: dict[int, tuple[Fraction, float]] = {}
        longest = additions = -1
        for form in forms:
            longest, additions = max(longest, form.operations), additions + 1
            for row, pair in form.coefficients.items():
                known = total.get(row)
                total[row] = pair if known is None else (known[0] + pair[0], known[1] + pair[1])
        return cls(total, max(0, longest + additions))

    def scaled(self, factor: Fraction) -> Form:
        if factor == 1:
            return self
        size = abs(float(factor))
        scaled = {row: (factor * value, size * whole) for row, (value, whole) in self.coefficients.items()}
        # One rounding is of the factor, and one of the product.
        return Form(scaled, self.operations + 2)

    @property
    def offset(self) -> Fraction:
        return self.coefficients[0][0] if 0 in self.coefficients else _ZERO

    @property
    def is_constant(self) -> bool:
        return self.coefficients.keys() <= {0}

    @property
    def rows(self) -> list[int]:
        return [row for row in self.coefficients if row]

    @property
    def is_row(self) -> bool:
        """Whether it is just one row, which no arithmetic has touched."""
        return len(self.coefficients) == len(self.rows) == 1 and self.lead == 1 and not self.terms.operations

    @cached_property
    def lead(self) -> Fraction:
        """The first coefficient that is not zero, leaving out the constant. It is 1 if there is none."""
        values = (value for row, (value, _) in sorted(self.coefficients.items()) if row and value)
        return next(values, _ONE)

    @cached_property
    def monic(self) -> Form:
        """The multiple of this form whose lead is 1."""
        return self if self.lead == 1 else self.scaled(1 / self.lead)

    @cached_property
    def direction(self) -> tuple[tuple[int, int, int], ...]:
        """It is equal for two forms just if each is an affine function of the other."""
        if len(rows := self.rows) == 1:
            return ((rows[0], int(bool(self.coefficients[rows[0]][0])), 1),)
        lead, pairs = self.lead, sorted(self.coefficients.items())
        return tuple((row, *(value / lead).as_integer_ratio()) for row, (value, _) in pairs if row)

    def in_terms_of(self, other: Form) -> tuple[Fraction, Fraction]:
        """Return the factor and the constant that make this form of another with the same direction."""
        factor = self.lead / other.lead
        return factor, self.offset - factor * other.offset

    @cached_property
    def terms(self) -> Terms:
        pairs = list(self.coefficients.values())
        weights, sizes = np.array([(float(value), size) for value, size in pairs]).reshape(-1, 2).T
        sizes = np.maximum(sizes, np.abs(weights))
        is_plain = len(pairs) == 1 and abs(pairs[0][0]) == (sizes[0] if self.is_constant else 1) == sizes[0]
        # A change of sign counts as two operations, and rounds nothing.
        is_exact = is_plain and self.operations <= 2
        return Terms(
            np.array(list(self.coefficients), int), weights, sizes, 0 if is_exact else self.operations + 1
        )


@dataclass
class Atom:
    """One operation. The kernel lists the kinds."""

    kind: int
    #: The sums of a network's layer come as `Terms`, since they are many and need no tidying.
    operands: tuple[Form | Terms, ...] = ()
    parameter: float = 0.0
    #: What its value is known never to pass.
    floor: float = -math.inf
    ceiling: float = math.inf
    precision: Precision = EXACT

    @property
    def rows_read(self) -> list[int]:
        return [int(row) for operand in self.operands for row in operand.rows if row]


def needed_rows(atoms: list[Atom], outputs: Iterable[int], given: Iterable[int] = ()) -> list[int]:
    """Return in order the rows that some outputs depend on, without looking behind those that are given."""
    needed, known = set(outputs), set(given)
    for row in reversed(range(len(atoms))):
        if row in needed and row not in known:
            needed.update(atoms[row].rows_read)
    return sorted(needed)
