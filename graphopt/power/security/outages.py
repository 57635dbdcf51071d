"""Sets of outages: arrays with a sorted row of devices for each, filled up with -1."""

from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from math import comb
from typing import Any

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Ints
from ...solvers.comm import Communicator
from ..network import PowerNetwork
from .outage_lists import TABLES, Device

#: A set that has at most this many times the outages that are wanted is listed, and then drawn from.
LISTED_FACTOR = 4


def devices_of(network: PowerNetwork) -> list[Device]:
    """Return what is in service and can fail, in the order in which outages number it."""
    return [
        (element, number)
        for element, table in TABLES.items()
        for number in getattr(network, table).index.tolist()
    ]


def in_service(network: PowerNetwork, listed: Mapping[str, Iterable[Device]]) -> tuple[list[str], Ints]:
    """Return the labels and the rows of a user's outages. What is out of service already cannot fail again.

    Outages with the same devices are one, under all their labels.
    """
    places = {device: place for place, device in enumerate(devices_of(network))}
    labels: dict[tuple[int, ...], list[str]] = {}
    for label, devices in listed.items():
        try:
            devices = [(element, number) for element, number in devices]
        except TypeError, ValueError:
            raise ModelError(f"The outage {label} must be a list of pairs such as ('branch', 3)") from None
        for element, number in devices:
            if element not in TABLES or number not in getattr(network.case, TABLES[element]).index:
                raise ModelError(
                    f"The outage {label} has {element} {number}, which {network.case.name} does not"
                )
        if row := tuple(sorted({places[device] for device in devices if device in places})):
            labels.setdefault(row, []).append(str(label))
    if not labels:
        raise ModelError("The list has no outage of anything that is in service")
    width = max(map(len, labels))
    rows = np.array([row + (-1,) * (width - len(row)) for row in labels], np.int64)
    return [", ".join(names) for names in labels.values()], rows


def all_outages(devices: Ints, size: int) -> Ints:
    return np.array(list(combinations(devices.tolist(), size)), np.int64).reshape(
        comb(len(devices), size), size
    )


def random_outages(devices: Ints, size: int, count: int, random: np.random.Generator) -> Ints:
    """Return rows that are each drawn uniformly, by Floyd's algorithm. They may repeat, and are unsorted."""
    places = np.empty((count, size), np.int64)
    for column, last in enumerate(range(len(devices) - size, len(devices))):
        drawn = random.integers(last + 1, size=count)
        places[:, column] = np.where((places[:, :column] == drawn[:, None]).any(axis=1), last, drawn)
    return devices[places]


def distinct(draw: Callable[[int], Ints], count: int) -> Ints:
    """Return so many different outages, from a function that draws a given number."""
    found = np.unique(np.sort(draw(count)), axis=0)
    while len(found) < count:
        found = np.unique(np.vstack([found, np.sort(draw(count - len(found)))]), axis=0)
    return found


def minimal(outages: Ints) -> Ints:
    """Return those that do not hold one of the others."""
    rows = [tuple(device for device in row if device >= 0) for row in outages.tolist()]
    known = set(rows)
    parts = ((part for size in range(1, len(row)) for part in combinations(row, size)) for row in rows)
    return outages.compress(list(map(known.isdisjoint, parts)), axis=0)


def shared(work: Callable[[Ints], Iterable[Any]], outages: Ints) -> list[Any]:
    """Each rank works on its share. All get a result for every outage, in order."""
    comm, results = Communicator.world(), [None] * len(outages)
    for rank, part in enumerate(comm.gather(list(work(outages[comm.rank :: comm.size])))):
        results[rank :: comm.size] = part
    return results


def padded(outages: Ints, width: int) -> Ints:
    return np.pad(outages, ((0, 0), (0, width - outages.shape[1])), constant_values=-1)


def sizes_of(outages: Ints) -> Ints:
    return np.asarray((outages >= 0).sum(axis=1))
