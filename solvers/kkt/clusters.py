"""k-means over items that are spread over the ranks."""

from typing import NamedTuple

import numpy as np
import scipy

from ..arrays import Floats, Ints
from ..comm import Communicator

# A preconditioner needs only rough clusters, so k-means stops after so many rounds.
_ROUNDS = 3


class Clusters(NamedTuple):
    """The result of `cluster`."""

    #: For each of this rank's items.
    labels: Ints
    #: The items of this rank that stand for their clusters.
    representatives: Ints
    #: For each cluster.
    sizes: Floats


def cluster(comm: Communicator, features: Floats, kinds: Ints, n_kinds: int, extra: int) -> Clusters:
    """One cluster for each kind, and up to `extra` more. No cluster mixes kinds.

    New centres start at the items farthest from any so far, so that outliers come to stand for themselves.
    """
    labels, count = kinds.copy(), n_kinds
    first = _most_central(comm, features, labels, count)
    centres = _means(comm, features[first], labels[first], count)[0]
    distances = _squares(features - centres[labels])
    added = np.empty(0, int)
    for _ in range(extra):
        item = distances.argmax() if len(distances) else None
        offer = (0.0, 0, centres[0]) if item is None else (distances[item], kinds[item], features[item])
        distance, kind, centre = comm.best(offer[0], offer)
        if not distance > 0:
            break
        to_new = np.where(kinds == kind, _squares(features - centre), np.inf)
        labels[to_new < distances], distances = count, np.minimum(distances, to_new)
        added, count = np.append(added, kind), count + 1

    centres, sizes = _means(comm, features, labels, count)
    for _ in range(_ROUNDS if len(added) else 0):
        reach = np.where(sizes > 0, _squares(centres), np.inf)
        to_first = reach[kinds] - 2 * (features * centres[kinds]).sum(axis=1)
        to_added = np.where(
            kinds[:, None] == added, reach[n_kinds:] - 2 * features @ centres[n_kinds:].T, np.inf
        )
        labels = np.where(to_first <= to_added.min(axis=1), kinds, n_kinds + to_added.argmin(axis=1))
        centres, sizes = _means(comm, features, labels, count)

    return Clusters(labels, _most_central(comm, features, labels, count), sizes)


def _most_central(comm: Communicator, features: Floats, labels: Ints, count: int) -> Ints:
    """This rank's items that are the nearest of all to the mean of their cluster."""
    distances = _squares(features - _means(comm, features, labels, count)[0][labels])
    order = np.lexsort((distances, labels))
    found, first = np.unique(labels[order], return_index=True)
    nearest = np.full(count, np.inf)
    nearest[found] = distances[order[first]]
    owners = comm.least(np.where(nearest == comm.least(nearest.copy()), comm.rank, np.inf))
    return order[first].compress(owners[found] == comm.rank)


def _squares(vectors: Floats) -> Floats:
    squares: Floats = np.einsum("ij,ij->i", vectors, vectors)
    return squares


def _means(comm: Communicator, features: Floats, labels: Ints, count: int) -> tuple[Floats, Floats]:
    members = scipy.sparse.csr_array(
        (np.ones(len(labels)), (labels, np.arange(len(labels)))), (count, len(labels))
    )
    sums = comm.add_up(members @ np.column_stack([features, np.ones(len(labels))]))
    return sums[:, :-1] / np.maximum(1.0, sums[:, -1:]), sums[:, -1]
