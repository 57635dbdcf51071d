"""Places the vertices of a graph in the plane, about one unit apart, in time close to linear."""

import math
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, breadth_first_tree, connected_components, dijkstra

from ...solvers.arrays import Floats, Ints, groups

#: A large graph is placed by its distances to this many vertices, which keeps the time near linear.
_PIVOTS = 40
#: Up to this many vertices, the distances between all pairs are affordable.
_ALL_PAIRS = 300
#: The steps of stress minimisation on a large graph. A small one gets five times as many.
_STRESS_STEPS = 40
#: A longer path is folded into rows, so that it fills the picture.
_STRAIGHT_PATH = 6
#: More leaves than this do not fit on one ring, and are spread in depth.
_CROWDED_RING = 60
#: A large graph with this share of leaves is drawn as a tree, even if it has cycles.
_MANY_LEAVES = 0.25
#: Multiples of this angle spread evenly around a circle.
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def positions(neighbours: csr_array) -> Floats:
    """Return a row (x, y) for each vertex, given the symmetric matrix of neighbours.

    Connected pieces are laid out apart, and then set in rows, the largest first.
    """
    pieces = sorted(
        (members for _, members in groups(connected_components(neighbours)[1])), key=len, reverse=True
    )
    drawn = [
        _piece(neighbours[members][:, members]) if len(members) > 2 else _snake(np.arange(len(members)))
        for members in pieces
    ]
    sizes = [np.ptp(points, axis=0) + 1 + 0.03 * math.sqrt(len(points)) for points in drawn]
    width = max([math.sqrt(sum(size.prod() for size in sizes)), *(size[0] for size in sizes)])
    placed, x, y, height = np.empty((neighbours.shape[0], 2)), 0.0, 0.0, 0.0
    for members, points, size in zip(pieces, drawn, sizes, strict=True):
        if x + size[0] > 1.15 * width:
            x, y, height = 0.0, y - height, 0.0
        placed[members] = points - [points[:, 0].min() - x, points[:, 1].max() - y]
        x, height = x + size[0], max(height, size[1])
    return placed


def _distances(neighbours: Any, vertex: Any) -> Floats:
    return np.asarray(dijkstra(neighbours, indices=vertex))


def _piece(neighbours: csr_array) -> Floats:
    """Lay out a connected graph in the way that suits it: as a mesh, as a chain or as a tree."""
    degrees = np.diff(neighbours.indptr)
    has_cycles = degrees.sum() > 2 * (len(degrees) - 1)
    if has_cycles:
        if len(degrees) <= _ALL_PAIRS or (degrees == 1).mean() < _MANY_LEAVES:
            return _by_stress(neighbours)
        # Stress would pile the branches on one another.
        tree = breadth_first_tree(neighbours, int(degrees.argmax()))
        return _radial(csr_array(tree + tree.T))
    if degrees.max() <= 2:
        return _snake(breadth_first_order(neighbours, int(degrees.argmin()))[0])
    return _radial(neighbours)


def _snake(order: Ints) -> Floats:
    """Lay out a chain of vertices in this order, folded into rows."""
    width = (
        max(_STRAIGHT_PATH, math.ceil(math.sqrt(1.5 * len(order))))
        if len(order) > _STRAIGHT_PATH
        else len(order)
    )
    row, column = np.divmod(np.argsort(order), width)
    return np.column_stack([np.where(row % 2, width - 1 - column, column), -1.5 * row])


def _radial(tree: csr_array) -> Floats:
    """Lay out a tree in rings about its centre. Each branch gets an angle to suit its number of leaves."""
    far = _distances(tree, _distances(tree, 0).argmax())
    centre = int(np.maximum(far, _distances(tree, far.argmax())).argmin())
    order, parents = (array.tolist() for array in breadth_first_order(tree, centre))
    is_leaf = np.diff(tree.indptr) == 1
    leaves, starts = is_leaf.astype(int).tolist(), [0] * len(order)
    # Count the leaves below each vertex, and then give each branch its run of places around the circle.
    for vertex in order[:0:-1]:
        leaves[parents[vertex]] += leaves[vertex]
    taken = [0] * len(order)
    for vertex in order[1:]:
        starts[vertex] = starts[parents[vertex]] + taken[parents[vertex]]
        taken[parents[vertex]] += leaves[vertex]
    turns = (np.array(starts) + np.array(leaves) / 2) / leaves[centre]
    depths = _distances(tree, centre)
    if leaves[centre] > _CROWDED_RING:
        # Too many for a ring, they fill a band.
        depths += is_leaf * (np.array(starts) * _GOLDEN_ANGLE / (2 * math.pi) % 1) * 0.5 * depths.max()
    radii = depths * max(1.0, math.sqrt(len(order)) / 2 / float(depths.max()))
    return np.column_stack([radii * np.cos(2 * math.pi * turns), radii * np.sin(2 * math.pi * turns)])


def _by_stress(neighbours: csr_array) -> Floats:
    """Lay out a graph so that distances in the plane match those along its edges.

    The first layout is by pivot MDS (Brandes and Pich, 2007). Stress majorisation then improves it, on the
    edges and on the distances to the pivots.
    """
    count = neighbours.shape[0]
    pivots, columns, nearest = [], [], np.full(count, np.inf)
    for _ in range(count if count <= _ALL_PAIRS else _PIVOTS):
        pivots.append(int(nearest.argmax()))
        columns.append(_distances(neighbours, pivots[-1]))
        nearest = np.minimum(nearest, columns[-1])
    distances = np.array(columns).T
    squares = distances**2 - (distances**2).mean(axis=0)
    left, strengths, _ = np.linalg.svd(squares - squares.mean(axis=1, keepdims=True), full_matrices=False)
    # The points z are complex numbers. The noise parts vertices that have the same neighbours.
    z = left[:, :2] * np.sqrt(strengths[:2]) @ [1, 1j]
    z = z * distances.mean() / np.abs(z[:, None] - z[pivots]).mean()
    z = z + np.random.default_rng(0).normal(size=(count, 2)) @ [0.2, 0.2j]
    weights = (distances > 0) / np.maximum(distances, 1) ** 2 * (count / len(pivots)) ** 0.5
    first, second = neighbours.nonzero()
    total = weights.sum(axis=1) + np.diff(neighbours.indptr)
    for _ in range(_STRESS_STEPS if count > _ALL_PAIRS else 5 * _STRESS_STEPS):
        # Each vertex moves halfway to the mean of the places where its pivots and neighbours would have it.
        targets = (weights * (z[pivots] + distances * np.sign(z[:, None] - z[pivots]))).sum(axis=1)
        np.add.at(targets, first, z[second] + np.sign(z[first] - z[second]))
        z = (z + targets / total) / 2
    return np.column_stack([z.real, z.imag])
