"""Balanced parts with few links between them, from Mt-KaHyPar."""

from collections import Counter
from functools import cache
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import scipy

from ...errors import ModelError
from ...solvers.arrays import Floats, Ints, positions

#: By default a part may exceed the mean size by this share. Some slack lets the partitioner cut fewer links.
IMBALANCE = 0.05


@cache
def _library() -> tuple[Any, Any]:
    """Import Mt-KaHyPar, and start it once, with one thread and no warnings."""
    import mtkahypar

    return mtkahypar, mtkahypar.initialize(1, False)


def balanced_labels(
    incidence: scipy.sparse.csr_array, sizes: Floats, count: int, imbalance: float = IMBALANCE
) -> Ints:
    """Divide the vertices of a hypergraph into parts, and return each one's part.

    The parts are numbered in the order of their first vertices, and are the same on every run and rank.

    Args:
        incidence: A row for each edge and a column for each vertex. An edge costs 1 for every part that it
            reaches beyond the first.
        sizes: The size of each vertex.
        count: The number of parts.
        imbalance: By what share a part may exceed the mean size.
    """
    if not isinstance(count, Integral) or not 1 <= count <= len(sizes):
        raise ModelError(f"The number of parts must be a whole number from 1 to {len(sizes)}, not {count!r}")
    if not imbalance >= 0:
        raise ModelError(f"The imbalance must be zero or more, not {imbalance!r}")
    if count in (1, len(sizes)):
        return np.arange(len(sizes)) % count
    columns = incidence.indices.tolist()
    edges = Counter(
        tuple(columns[start:end]) for start, end in pairwise(incidence.indptr.tolist()) if end - start > 1
    )
    weights = np.maximum(1, sizes).astype(int)
    # No part could hold an item that is larger than an even share.
    while weights.max() > (share := max(1, weights.sum() // count)):
        weights = np.minimum(weights, share)
    module, library = _library()
    context = library.context_from_preset(module.PresetType.DETERMINISTIC)
    context.set_partitioning_parameters(count, imbalance, module.Objective.KM1)
    context.logging = False
    module.set_seed(0)
    hypergraph = library.create_hypergraph(
        context, len(sizes), len(edges), list(edges), weights.tolist(), list(edges.values())
    )
    labels = np.array(hypergraph.partition(context).get_partition())
    # A part that was left empty takes one vertex from the most numerous.
    for empty in np.setdiff1d(np.arange(count), labels):
        labels[np.flatnonzero(labels == np.bincount(labels).argmax())[-1]] = empty
    _, first_vertices = np.unique(labels, return_index=True)
    numbered: Ints = positions(first_vertices.argsort(), count)[labels]
    return numbered
