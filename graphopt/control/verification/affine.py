"""Affine arithmetic, intersected with intervals and rounded outward, on many boxes at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...solvers.arrays import Floats

EPSILON = 2.0**-52
#: Covers the rounding of a short formula, with library functions that are good to a few last places.
PAD = 64 * EPSILON
#: Anything larger counts as an overflow, so that no product of two values can overflow unseen.
LARGEST = 1e150


@dataclass(frozen=True, eq=False)
class Affine:
    """A vector that equals `center + Σ generators[j]·ε[j] ± error`, for symbols ε in [−1, 1].

    Vectors share their symbols, which keeps the dependency between them. The last axis of every array runs
    over the boxes. An entry that may be undefined, or overflow, is NaN.
    """

    #: (entries, 1 + symbols, boxes): the center, then the generators.
    terms: Floats
    #: (entries, boxes)
    error: Floats
    lower: Floats
    upper: Floats
    #: At least the sum of the generators' sizes and the error.
    radius: Floats

    # NumPy then leaves `matrix @ affine` to us.
    __array_ufunc__ = None

    @classmethod
    def within(cls, terms: Floats, error: Floats, lower: Any = -np.inf, upper: Any = np.inf) -> Affine:
        """Narrow a known range by what the terms allow."""
        center = terms[:, 0]
        radius = (np.abs(terms[:, 1:]).sum(axis=1) + error) * (1 + (terms.shape[1] + 4) * EPSILON)
        size = np.abs(center) + radius
        reach = np.where(size < LARGEST, radius + 2 * EPSILON * size * (radius > 0), np.nan)
        lower, upper = np.maximum(lower, center - reach), np.minimum(upper, center + reach)
        # NaN spreads to all the arrays.
        poison = 0 * (upper - lower)
        return cls(terms, error + poison, lower + poison, upper + poison, radius + poison)

    @classmethod
    def box(cls, lower: Floats, upper: Floats, symbols: Sequence[int] | Any = ()) -> Affine:
        """The entries in `symbols` get a symbol each, and the width of any other is an error."""
        center = (lower + upper) / 2
        error = np.maximum(upper - center, center - lower) * (1 + 2 * EPSILON)
        return cls.within(center[:, None], error, lower, upper).with_symbols(symbols)

    @property
    def center(self) -> Floats:
        return self.terms[:, 0]

    @property
    def n_symbols(self) -> int:
        return int(self.terms.shape[1]) - 1

    @cached_property
    def size(self) -> Floats:
        return np.asarray(np.abs(self.center) + self.radius)

    @property
    def _ranges(self) -> tuple[Floats, Floats, Floats, Floats]:
        return self.error, self.lower, self.upper, self.radius

    def __len__(self) -> int:
        return len(self.terms)

    def __getitem__(self, entries: Any) -> Affine:
        return Affine(self.terms[entries], *(array[entries] for array in self._ranges))

    def __setitem__(self, entries: Any, values: Affine) -> None:
        for ours, theirs in zip((self.terms, *self._ranges), (values.terms, *values._ranges), strict=True):
            ours[entries] = theirs

    def blank(self, entries: int) -> Affine:
        """Room for more entries over the same symbols and boxes."""
        return Affine(
            np.empty((entries, *self.terms.shape[1:])), *np.empty((4, entries, self.terms.shape[2]))
        )

    def of_boxes(self, boxes: Any) -> Affine:
        return Affine(*(np.ascontiguousarray(array[..., boxes]) for array in (self.terms, *self._ranges)))

    @staticmethod
    def concatenate(parts: Sequence[Affine]) -> Affine:
        """Parts with fewer symbols have the first ones."""
        width = max(part.terms.shape[1] for part in parts)
        terms, offset = np.zeros((sum(map(len, parts)), width, parts[0].terms.shape[2])), 0
        for part in parts:
            terms[offset : offset + len(part), : part.terms.shape[1]] = part.terms
            offset += len(part)
        return Affine(terms, *map(np.concatenate, zip(*(part._ranges for part in parts), strict=True)))

    def with_symbols(self, entries: Any) -> Affine:
        """Give the errors of some entries a new symbol each, so that later uses of them can cancel."""
        entries = np.asarray(entries, int)
        added, error = np.zeros((len(self), len(entries), self.terms.shape[2])), self.error.copy()
        added[entries, np.arange(len(entries))] = error[entries]
        error[entries] *= 0
        return Affine(np.concatenate([self.terms, added], axis=1), error, self.lower, self.upper, self.radius)

    def condensed(self, kept: int, scales: Floats) -> Affine:
        """Replace the symbols after the first `kept` by one for each entry.

        They span a box along the generators' principal axes, or along the entries if that is smaller.
        """
        count, extra = len(self), (self.terms[:, 1 + kept :] / scales[:, None, None]).transpose(2, 0, 1)
        finite = np.where(np.abs(extra) < LARGEST, extra, 0.0)
        axes = np.linalg.eigh(finite @ finite.swapaxes(1, 2))[1]
        turned, plain = np.abs(axes.swapaxes(1, 2) @ extra).sum(axis=2), np.abs(extra).sum(axis=2)
        floor = 1e-3 * plain.max(axis=1, keepdims=True)
        better = np.log((turned + floor) / (plain + floor)).sum(axis=1) < 0
        radii = np.where(better[:, None], turned, plain)
        generators = np.where(better[:, None, None], axes, np.eye(count)) * radii[:, None] * scales[:, None]
        rounding = PAD * (count + self.n_symbols) * radii.sum(axis=1) * scales[:, None]
        terms = np.concatenate([self.terms[:, : 1 + kept], generators.transpose(1, 2, 0)], axis=1)
        return Affine.within(terms, self.error + rounding, self.lower, self.upper)

    def mapped_each(self, matrices: Floats) -> Affine:
        """The product with a matrix for each box, given as (boxes, rows, entries)."""
        terms = (matrices @ self.terms.transpose(2, 0, 1)).transpose(1, 2, 0)
        spread = self.error + (len(self) + 4) * EPSILON * self.size
        return Affine.within(np.ascontiguousarray(terms), np.einsum("bij,jb->ib", np.abs(matrices), spread))

    def times(self, other: Affine) -> Affine:
        a, b = self.center, other.center
        terms = self.terms * b[:, None]
        terms[:, 1:] += other.terms[:, 1:] * a[:, None]
        error = np.abs(a) * other.error + np.abs(b) * self.error + self.radius * other.radius
        ends = np.array([x * y for x in (self.lower, self.upper) for y in (other.lower, other.upper)])
        return Affine.within(terms, error + PAD * self.size * other.size, *outward(ends.min(0), ends.max(0)))

    def __rmatmul__(self, matrix: Floats) -> Affine:
        return Linear(matrix)(self)

    def __add__(self, other: Affine | Floats | float) -> Affine:
        if isinstance(other, Affine):
            both = Affine.concatenate([self, other])
            a, b = both[: len(self)], both[len(self) :]
            error = a.error + b.error + PAD * (a.size + b.size)
            return Affine.within(a.terms + b.terms, error, *outward(a.lower + b.lower, a.upper + b.upper))
        terms, shift = self.terms.copy(), np.reshape(other, (-1, 1))
        terms[:, 0] += shift
        error = (self.error + EPSILON * np.abs(terms[:, 0])) * (1 + PAD)
        return Affine.within(terms, error, *outward(self.lower + shift, self.upper + shift))

    def __sub__(self, other: Affine | Floats | float) -> Affine:
        return self + other * -1.0

    def __mul__(self, factors: Floats | float) -> Affine:
        column = np.reshape(factors, (-1, 1))
        ends, error = (self.lower * column, self.upper * column), self.error + PAD * self.size
        return Affine.within(
            self.terms * column[:, None],
            error * np.abs(column),
            *outward(np.minimum(*ends), np.maximum(*ends)),
        )

    def __truediv__(self, divisors: Floats | float) -> Affine:
        return self * (1 / divisors)


def outward(lower: Floats, upper: Floats, share: float = PAD) -> tuple[Floats, Floats]:
    """Zero stays zero, so that a level which may be empty can still go under a root."""
    return lower - share * np.abs(lower), upper + share * np.abs(upper)


class Linear:
    """A dense or sparse matrix as a map of enclosures."""

    def __init__(self, matrix: Any, cancelled: Any = None, operations: int = 0) -> None:
        """The entries may be the results of some `operations`, in which terms of these sizes cancelled."""
        self._matrix, self._sizes, self._cancelled = matrix, abs(matrix), cancelled
        self._positive, self._negative = (self._sizes + matrix) / 2, (matrix - self._sizes) / 2
        self._share = PAD + (matrix.shape[1] + 2 * operations) * EPSILON

    def __call__(self, x: Affine) -> Affine:
        terms = (self._matrix @ x.terms.reshape(len(x), -1)).reshape(-1, *x.terms.shape[1:])
        lost = 0.0 if self._cancelled is None else self._share * (self._cancelled @ x.size)
        lower, upper = outward(x.lower, x.upper, self._share)
        return Affine.within(
            terms,
            self._sizes @ (x.error + self._share * x.size) + lost,
            self._positive @ lower + self._negative @ upper - lost,
            self._positive @ upper + self._negative @ lower + lost,
        )
