"""Lays out this rank's share of the families as the solvers' `BlockNLP`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...solvers.arrays import Floats, Ints
from ...solvers.blocks import Batch
from ...solvers.comm import Communicator
from ...solvers.nlp import BlockNLP
from ..reading.model_arrays import ModelArrays
from ..reading.template import Group
from .blocking import Family
from .presolve import Presolve

# A batch's dense coupling to the border should hold about this many numbers, within limits on its lanes.
#: A batch has about this many numbers, which bounds the memory of its derivatives.
_BATCH_SIZE = 2**21
#: Vector loops are fastest on a multiple of this many lanes.
_FEWEST_LANES = 32
#: Even the smallest blocks are cut into batches of at most this many lanes.
_MOST_LANES = 4096
_WIDE_BORDER = 80

#: The origin of a batch that came from plain nodes, not from a group of scenarios.
NODES = -1


@dataclass(frozen=True, eq=False)
class Placed:
    """A batch, and where its variables and rows came from."""

    batch: Batch
    origin: int
    variables: Ints
    rows: Ints


@dataclass(frozen=True, eq=False)
class Share:
    """This rank's batches of a family, each with its lanes there."""

    origin: int
    family: Family
    #: The family's lanes in its group.
    lanes: Ints
    batches: list[tuple[Batch, slice]]


class Layout:
    """It outlasts changes of data, which `fill` writes into the same NLP."""

    def __init__(self, presolve: Presolve, groups: Sequence[Group], comm: Communicator) -> None:
        self.presolve = presolve
        #: Another object after each `fill`, and whether a solver is at work on that one.
        self.filling, self.in_use = object(), False
        self.shares: list[Share] = []
        self.placed: list[Placed] = []
        n_border = n_variables, n_rows = len(presolve.border_variables), len(presolve.border_rows)
        for origin, in_group, family, mine in _shares(presolve, groups, comm):
            if not mine:
                continue
            n, m = len(family.variables), len(family.rows)
            structure = family.structure
            model, share = structure.bordered(n, m), Share(origin, family, in_group, [])
            size = (n + m + 1) * (
                min(len(family.border_variables) + len(family.border_rows), _WIDE_BORDER) + 16
            )
            most = min(_MOST_LANES, max(_FEWEST_LANES, _BATCH_SIZE // size // _FEWEST_LANES * _FEWEST_LANES))
            ends = [*range(mine.start, max(mine.start + 1, mine.stop - most // 2), most), mine.stop]
            for lanes in map(slice, ends, ends[1:], strict=False):
                width = lanes.stop - lanes.start
                variables = slice(n_variables, n_variables + n * width)
                rows = slice(n_rows, n_rows + m * width)
                n_variables, n_rows = variables.stop, rows.stop
                borders = (
                    places if places.shape[1] == 1 else places[:, lanes]
                    for places in (family.border_variables, family.border_rows)
                )
                batch = Batch(model, np.empty((structure.n_data, width)), variables, rows, *borders)
                share.batches.append((batch, lanes))
                self.placed.append(Placed(batch, origin, family.variables[:, lanes], family.rows[:, lanes]))
            self.shares.append(share)
        batches = [item.batch for item in self.placed]
        self.nlp = BlockNLP(comm, batches, *n_border, *np.empty((3, n_variables)), *np.empty((2, n_rows)))

    def vectors(self, merged: ModelArrays, all_arrays: Sequence[ModelArrays]) -> list[Floats]:
        """Initial values and bounds in the NLP's order, from the merged arrays and each share's."""
        variables, rows = self.presolve.border_variables, self.presolve.border_rows
        parts = [_numbers(merged, variables, rows, slice(None))]
        for share, arrays in zip(self.shares, all_arrays, strict=True):
            n, m = len(share.family.variables), len(share.family.rows)
            parts += [_numbers(arrays, slice(n), slice(m), lanes) for _, lanes in share.batches]
        return [np.concatenate(side, axis=None) for side in zip(*parts, strict=True)]

    def fill(self, merged: ModelArrays, all_arrays: Sequence[ModelArrays], comm: Communicator) -> BlockNLP:
        for share, arrays in zip(self.shares, all_arrays, strict=True):
            for batch, lanes in share.batches:
                batch.data[:] = arrays.data[:, lanes]
        initial_values, lower, upper, row_lower, row_upper = self.vectors(merged, all_arrays)
        self.nlp.renew(comm, initial_values, lower, upper, row_lower, np.maximum(row_lower, row_upper))
        self.filling = object()
        return self.nlp


def _numbers(arrays: ModelArrays, variables: Ints | slice, rows: Ints | slice, lanes: slice) -> list[Floats]:
    of_variables = [
        matrix[variables, lanes] for matrix in (arrays.initial_values, arrays.lower, arrays.upper)
    ]
    return [*of_variables, arrays.row_lower[rows, lanes], arrays.row_upper[rows, lanes]]


def _shares(
    presolve: Presolve, groups: Sequence[Group], comm: Communicator
) -> Iterator[tuple[int, Ints, Family, range]]:
    """Each family is spread evenly. Odd blocks go to the ranks that have least, the dearest first."""
    loads = np.zeros(comm.size)
    for family in sorted(presolve.node_families, key=lambda family: -family.structure.work):
        each, extra = divmod(family.lanes, comm.size)
        counts = np.full(comm.size, each)
        counts[np.argsort(loads, kind="stable")[:extra]] += 1
        loads += counts * family.structure.work
        yield NODES, np.empty(0, int), family, range(counts[: comm.rank].sum(), counts[: comm.rank + 1].sum())
    for index, lanes, family in presolve.scenario_families(groups):
        yield index, lanes, family, range(family.lanes)
