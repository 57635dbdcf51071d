"""Array types and the index arithmetic that several modules share."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]

_CACHE_LINE = 64  # bytes
_WORTH_ALIGNING = 10_000  # entries, since finding an array's address takes a microsecond

#: `unequal_steps` repeats itself after so many.
N_DIRECTIONS = 1009
# Fixed, unequal factors, so that the terms of a secant do not cancel by symmetry.
_DIRECTIONS = np.random.default_rng(0).uniform(0.5, 1, N_DIRECTIONS) * np.random.default_rng(1).choice(
    [-1, 1], N_DIRECTIONS
)


def unequal_steps(sizes: Floats) -> Floats:
    """Steps of about these sizes, with signs that look random, and that all ranks agree on."""
    steps: Floats = (sizes.T * _DIRECTIONS.take(np.arange(len(sizes)) % N_DIRECTIONS)).T
    return steps


def aligned(shape: tuple[int, ...], make: Callable[[int], Floats]) -> Floats:
    """An array from `np.empty` or `np.zeros` that starts on a cache line. Sweeps then run a fifth faster."""
    size = math.prod(shape)
    if size < _WORTH_ALIGNING:
        return make(size).reshape(shape)
    room = make(size + _CACHE_LINE)
    start = -room.ctypes.data % _CACHE_LINE // room.itemsize
    return room[start : start + size].reshape(shape)


def ranges(starts: Ints, counts: Ints) -> Ints:
    """The concatenation of `arange(start, start + count)` over all pairs."""
    offsets: Ints = np.repeat(starts - np.cumsum(counts) + counts, counts)
    return offsets + np.arange(len(offsets))


def positions(chosen: Ints, size: int) -> Ints:
    """For each of `size` indices, its place in `chosen`, or -1."""
    places = np.full(size, -1)
    places[chosen] = np.arange(len(chosen))
    return places


def as_slice(indices: Ints) -> Ints | slice:
    """The indices as a slice if they are consecutive, since indexing with one copies nothing."""
    is_run = len(indices) > 0 and bool((np.diff(indices) == 1).all())
    return slice(indices[0], indices[-1] + 1) if is_run else indices


def groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Each label in increasing order, with the indices that carry it."""
    order = np.argsort(labels, kind="stable")
    found, starts = np.unique(labels[order], return_index=True)
    return zip(found.tolist(), np.split(order, starts[1:]), strict=False)


def equal_columns(matrix: Ints | Bools) -> list[Ints]:
    """The column indices of `matrix`, grouped so that each group's columns are equal."""
    if (matrix == matrix[:, :1]).all():
        return [np.arange(matrix.shape[1])]
    return [members for _, members in groups(np.unique(matrix, axis=1, return_inverse=True)[1].ravel())]


def scatter(indices: Ints, values: Floats, size: int) -> Floats:
    """A vector of `size` zeros with each value added at its index."""
    return np.bincount(indices.ravel(), values.ravel(), size).astype(float, copy=False)


def largest(values: Floats) -> float:
    """The infinity norm; NaN if any value is."""
    return abs(float(np.maximum(values.max(initial=0.0), -values.min(initial=0.0))))


def distinct(*arrays: ArrayLike) -> Ints:
    """The sorted, distinct integers in some arrays. On millions, NumPy's `unique` hashes far more slowly."""
    ordered: Ints = np.sort(np.concatenate(arrays, axis=None))
    return ordered.compress(np.diff(ordered, prepend=ordered[:1] - 1) != 0)


def others(chosen: Ints, size: int) -> Ints:
    """The indices below `size` that are not chosen."""
    return np.flatnonzero(positions(chosen, size) < 0)


def components(size: int, firsts: Ints, seconds: Ints) -> Ints:
    """The connected component of each vertex, for edges with these ends. They are numbered by first member.

    SciPy's function does the same, but importing it takes longer than a small solve.
    """
    vertices = np.arange(size)
    roots = vertices.copy()
    while (apart := roots[firsts] != roots[seconds]).any():
        firsts, seconds = roots[firsts[apart]], roots[seconds[apart]]
        # Each tree is hung under its lowest neighbour, and all trees are then flattened.
        np.minimum.at(roots, np.maximum(firsts, seconds), np.minimum(firsts, seconds))
        while ((higher := roots[roots]) != roots).any():
            roots = higher
    numbers: Ints = np.cumsum(roots == vertices) - 1
    return numbers[roots]
