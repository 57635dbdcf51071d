"""Sets of outages: arrays with a sorted row of devices for each, filled up with -1."""

from collections.abc import Callable, Iterable
from itertools import combinations
from math import comb
from typing import Any

import numpy as np

from ...solvers.arrays import Ints
from ...solvers.comm import Communicator


def outages_of(n_devices: int, size: int, most: int, random: np.random.Generator) -> Ints:
    """All of this size, or else `most` distinct ones, drawn uniformly."""
    if (total := comb(n_devices, size)) <= 4 * most:
        every = np.array(list(combinations(range(n_devices), size)), np.int64).reshape(-1, size)
        return every if total <= most else every[np.sort(random.choice(total, most, replace=False))]
    found: set[tuple[int, ...]] = set()
    while len(found) < most:
        found.add(tuple(sorted(random.choice(n_devices, size, replace=False).tolist())))
    return np.array(sorted(found), np.int64).reshape(-1, size)


def minimal(outages: Ints) -> Ints:
    """Those that do not hold one of the others."""
    sets = [set(outage[outage >= 0].tolist()) for outage in outages]
    return outages.compress([not any(other < one for other in sets) for one in sets], axis=0)


def shared(work: Callable[[Ints], Iterable[Any]], outages: Ints) -> list[Any]:
    """Each rank works on its share. All get a result for every outage, in order."""
    comm, results = Communicator.world(), [None] * len(outages)
    for rank, part in enumerate(comm.gather(list(work(outages[comm.rank :: comm.size])))):
        results[rank :: comm.size] = part
    return results


def padded(outages: Ints, width: int) -> Ints:
    return np.pad(outages, ((0, 0), (0, width - outages.shape[1])), constant_values=-1)
