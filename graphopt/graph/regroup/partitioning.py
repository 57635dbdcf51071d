"""Balanced parts with few links between them, from Mt-KaHyPar."""

from collections import Counter
from functools import cache
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import scipy

from ...errors import ModelError
from ...solvers.arrays import Floats, Ints

IMBALANCE = 0.05


@cache
def _library() -> tuple[Any, Any]:
    import mtkahypar

    return mtkahypar, mtkahypar.initialize(1, False)


def balanced_labels(
    incidence: scipy.sparse.csr_array, sizes: Floats, count: int, imbalance: float = IMBALANCE
) -> Ints:
    """A part for each column. Each row costs 1 for every further part that it reaches.

    The parts are numbered in the order of their first columns, and are the same on every run and rank.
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
    for empty in np.setdiff1d(np.arange(count), labels):
        labels[np.flatnonzero(labels == np.bincount(labels).argmax())[-1]] = empty
    numbered: Ints = np.argsort(np.argsort(np.unique(labels, return_index=True)[1]))[labels]
    return numbered
