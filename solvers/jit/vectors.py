"""Passes over vectors, for code that runs both in Python and in kernels.

A pass is written as `for i in each(x): y[i] = 2 * x[i]`. A kernel loops over the entries. Python makes one
turn, in which i is a slice of them all, so the body must choose with `where` and not with `if`.
"""

# mypy: disable-error-code="no-untyped-call, untyped-decorator, assignment"

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..arrays import Floats, Ints, largest
from .functions import in_kernels

# A product of positive numbers is in no danger of underflow above this,
_SMALLEST_FACTOR = 1e-100
# nor of overflow below this.
_LARGEST_FACTOR = 1e100
# This mask keeps all the bits of a float but its sign.
_WITHOUT_SIGN = 2**63 - 1


def each(vector: Any) -> Iterable[Any]:
    """The indices of a vector."""
    return (slice(len(vector)),)


@in_kernels(each)
def _each(vector: Any) -> Any:
    return range(len(vector))


def where(condition: Any, chosen: Any, other: Any) -> Any:
    """As NumPy's, which makes an array in a kernel even of single numbers."""
    return np.where(condition, chosen, other)


@in_kernels(where)
def _where(condition: Any, chosen: Any, other: Any) -> Any:
    return chosen if condition else other


def assign(target: Floats, source: Floats) -> None:
    """Copy a vector to the start of another."""
    target[: len(source)] = source


@in_kernels(assign)
def _assign(target: Floats, source: Floats) -> None:
    for i in range(len(source)):
        target[i] = source[i]


def fill(target: Floats, value: float) -> None:
    """Set every entry."""
    target.fill(value)


@in_kernels(fill)
def _fill(target: Floats, value: float) -> None:
    for i in range(len(target)):
        target[i] = value


def add_at(target: Floats, indices: Ints, values: Floats) -> None:
    """Add each value at its index. Indices may repeat."""
    np.add.at(target, indices, values)


@in_kernels(add_at)
def _add_at(target: Floats, indices: Ints, values: Floats) -> None:
    for k in range(len(indices)):
        target[np.uint64(indices[k])] += values[k]


def add_multiple_at(target: Floats, indices: Ints, factor: float, values: Floats) -> None:
    """As `add_at`, for the values times a factor."""
    np.add.at(target, indices, factor * values)


@in_kernels(add_multiple_at)
def _add_multiple_at(target: Floats, indices: Ints, factor: float, values: Floats) -> None:
    for k in range(len(indices)):
        target[np.uint64(indices[k])] += factor * values[k]


def take_multiple(target: Floats, factor: float, source: Floats, indices: Ints) -> None:
    """`target[:] = factor * source[indices]`."""
    np.multiply(source[indices], factor, out=target)


@in_kernels(take_multiple)
def _take_multiple(target: Floats, factor: float, source: Floats, indices: Ints) -> None:
    for k in range(len(indices)):
        target[k] = factor * source[np.uint64(indices[k])]


def total(values: Floats) -> float:
    """The sum of the values."""
    return float(values.sum())


@in_kernels(total, reorders=True)
def _total(values: Floats) -> float:
    result = 0.0
    for i in range(len(values)):
        result += values[i]
    return result


def dot(first: Floats, second: Floats) -> float:
    """The second vector may be the longer."""
    return float(first @ second[: len(first)])


@in_kernels(dot, reorders=True)
def _dot(first: Floats, second: Floats) -> float:
    result = 0.0
    for i in range(len(first)):
        result += first[i] * second[i]
    return result


@in_kernels(largest)
def _largest(values: Floats) -> float:
    # Without their signs, floats have the order of their bits, with NaN last. Integers can be vectorised.
    result = 0
    for i in range(len(values)):
        bits = np.float64(values[i]).view(np.int64) & _WITHOUT_SIGN
        result = bits if bits > result else result
    return np.int64(result).view(np.float64)


def smallest(values: Floats) -> float:
    """Of values that are not negative; infinite if there are none."""
    return float(values.min(initial=np.inf))


@in_kernels(smallest)
def _smallest(values: Floats) -> float:
    result = np.float64(np.inf).view(np.int64)
    for i in range(len(values)):
        bits = np.float64(values[i]).view(np.int64)
        result = bits if bits < result else result
    return np.int64(result).view(np.float64)


def count_below(values: Floats, limit: float) -> int:
    """How many of the values are below the limit."""
    return int(np.count_nonzero(values < limit))


@in_kernels(count_below)
def _count_below(values: Floats, limit: float) -> int:
    count = 0
    for i in range(len(values)):
        count += values[i] < limit
    return count


def total_of_logarithms(values: Floats) -> float:
    """The sum of the logarithms of positive values."""
    return float(np.log(values).sum())


@in_kernels(total_of_logarithms)
def _total_of_logarithms(values: Floats) -> float:
    # A product is far cheaper than a logarithm, and no less accurate.
    result, product = 0.0, 1.0
    for i in range(len(values)):
        longer = product * values[i]
        if _SMALLEST_FACTOR < longer < _LARGEST_FACTOR:
            product = longer
        else:
            result, product = result + math.log(product) + math.log(values[i]), 1.0
    return result + math.log(product)


def add_products(target: Floats, to: Ints, values: Floats, source: Floats, at: Ints, absolute: bool) -> None:
    """`target[to] += values * source[at]`: a product with a sparse matrix, or its `absolute` values."""
    np.add.at(target, to, (np.abs(values) if absolute else values) * source[at])


@in_kernels(add_products)
def _add_products(target: Floats, to: Ints, values: Floats, source: Floats, at: Ints, absolute: bool) -> None:
    for k in range(len(to)):
        target[np.uint64(to[k])] += (abs(values[k]) if absolute else values[k]) * source[np.uint64(at[k])]


def raise_at(target: Floats, indices: Ints, values: Floats) -> None:
    """Raise the entry at each index to the size of its value."""
    np.maximum.at(target, indices, np.abs(values))


@in_kernels(raise_at)
def _raise_at(target: Floats, indices: Ints, values: Floats) -> None:
    for k in range(len(indices)):
        place = np.uint64(indices[k])
        target[place] = np.maximum(target[place], abs(values[k]))


def is_zero_at(values: Floats, indices: Ints) -> bool:
    """Whether the values at all these indices are zero."""
    return not values[indices].any()


@in_kernels(is_zero_at)
def _is_zero_at(values: Floats, indices: Ints) -> bool:
    n_others = 0
    for k in range(len(indices)):
        n_others += values[np.uint64(indices[k])] != 0
    return n_others == 0
