"""Which nodes go together in one block.

A node for each block suits a star. In a chain, a tree or a mesh of small nodes it would put much of the
problem in the border, and each block that is like no other costs Python's time at every step.
"""

from collections.abc import Callable

import numpy as np
import scipy

from ...solvers.arrays import Floats, Ints
from .blocking import BlockPartition

#: The border is too large if it has more indices than this, since its Schur matrix is dense,
_SMALL_BORDER = 200
#: and if they are also more than this share of all.
_SMALL_SHARE = 0.03
# Nodes are put together until they have this size, so that few of their variables stay in the border.
_GROUP_SIZE = 300
# Up to this size in all, Python's time for each family outweighs what blocks could save.
_TINY = 400
#: Each family costs a fixed overhead, so those below this size in all are merged,
_MINOR_FAMILY = 1500
#: if there are more of them than this.
_FEW_FAMILIES = 8
# What joins more nodes than this belongs in the border.
_MOST_ENDS = 16


def is_one_block(sizes: Floats, has_hub: bool, n_ranks: int) -> bool:
    """Whether nodes of these sizes are best left together, whatever joins them."""
    return len(sizes) == 1 or (n_ranks == 1 and not has_hub and float(sizes.sum()) <= _TINY)


def grouped(
    cut_at: Callable[[Ints], BlockPartition],
    incidence: scipy.sparse.csr_array,
    sizes: Floats,
    n_pinned: int,
    has_hub: bool,
    n_ranks: int,
) -> BlockPartition:
    """The cut for the best of a few groupings.

    Args:
        cut_at: Cuts the graph, given each node's block.
        incidence: Nodes by the links and shared variables that join them.
        sizes: Each node's variables and rows.
        n_pinned: The size of the border that no grouping removes.
    """
    labels: Ints = np.arange(len(sizes))
    cut = cut_at(labels)
    joins = incidence[:, incidence.sum(axis=0) <= _MOST_ENDS]
    neighbours = scipy.sparse.csr_array(joins @ joins.T)
    loose = cut.border_size - n_pinned
    if loose > max(_SMALL_BORDER, _SMALL_SHARE * int(sizes.sum())):
        cut = cut_at(labels := _subtrees(neighbours, sizes))
        lopsided = np.bincount(labels, sizes).max() > 1.2 * sizes.sum() / n_ranks
        if (
            lopsided
            or cut.border_size - n_pinned > max(_SMALL_BORDER, loose / 4)
            or (not has_hub and _is_irregular(cut))
        ):
            return cut_at(_even_parts(neighbours, sizes, n_ranks))

    block_sizes = np.append(np.bincount(labels, sizes, len(labels)), 0)
    minor = [
        blocks for blocks in cut.alike if block_sizes[np.minimum(blocks, len(labels))].sum() < _MINOR_FAMILY
    ]
    if len(minor) <= _FEW_FAMILIES:
        return cut
    merged = np.flatnonzero(np.isin(labels, np.concatenate(minor)))
    labels[merged] = len(labels) + _even_parts(neighbours[merged][:, merged], sizes[merged], n_ranks)
    return cut_at(labels)


def _is_irregular(cut: BlockPartition) -> bool:
    """Then small blocks gain nothing from being factored together."""
    return 2 * sum(len(blocks) == 1 for blocks in cut.alike) > sum(map(len, cut.alike))


def _subtrees(neighbours: scipy.sparse.csr_array, sizes: Floats) -> Ints:
    """Cut a spanning tree from its leaves up. A chain or a regular tree falls into alike pieces."""
    n = len(sizes)
    # One more vertex joins the first node of each component.
    roots = np.unique(
        scipy.sparse.csgraph.connected_components(neighbours, directed=False)[1], return_index=True
    )[1]
    ends = np.append(neighbours.indices, roots).astype(np.int32)
    starts = np.append(neighbours.indptr, len(ends)).astype(np.int32)
    tree = scipy.sparse.csr_array((np.ones(len(ends)), ends, starts), (n + 1, n + 1))
    order, parents = (array.tolist() for array in scipy.sparse.csgraph.breadth_first_order(tree, n))
    totals, labels = [*sizes.tolist(), 0.0], list(range(n))
    for node in order[:0:-1]:
        if totals[node] < _GROUP_SIZE:
            totals[parents[node]] += totals[node]
    for node in order[1:]:
        if totals[node] < _GROUP_SIZE and parents[node] < n:
            labels[node] = labels[parents[node]]
    return np.array(labels)


def _even_parts(neighbours: scipy.sparse.csr_array, sizes: Floats, count: int) -> Ints:
    """Parts of equal size with few edges between them, by halving across the graph's longest direction."""
    labels = np.zeros(len(sizes), int)
    if count > 1 and len(sizes) > 1:
        order, half = scipy.sparse.csgraph.reverse_cuthill_mckee(neighbours, symmetric_mode=True), count // 2
        middle = np.searchsorted(np.cumsum(sizes[order]) - sizes[order] / 2, sizes.sum() * half / count)
        for nodes, first, parts in (order[:middle], 0, half), (order[middle:], half, count - half):
            labels[nodes] = first + _even_parts(neighbours[nodes][:, nodes], sizes[nodes], parts)
    return labels
