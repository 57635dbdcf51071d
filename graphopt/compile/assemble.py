"""Lays out this rank's share of the families as the solvers' `BlockNLP`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..solvers.arrays import Floats, Ints
from ..solvers.blocks import Batch
from ..solvers.comm import Communicator
from ..solvers.nlp import BlockNLP
from .blocking import BORDER, Family
from .presolve import Presolve

# A batch's dense coupling to the border should hold about this many numbers, within limits on its lanes.
# Vector loops are fastest on a multiple of the fewest.
_BATCH_SIZE, _FEWEST_LANES, _MOST_LANES = 2**21, 32, 4096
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


def _shares(presolve: Presolve, comm: Communicator) -> Iterator[tuple[int, Family, range]]:
    """Each family is spread evenly. Odd blocks go to the ranks that have least, the dearest first."""
    loads = np.zeros(comm.size)
    for family in sorted(presolve.node_families(), key=lambda family: -family.table.work):
        each, extra = divmod(family.table.lanes, comm.size)
        counts = np.full(comm.size, each)
        counts[np.argsort(loads, kind="stable")[:extra]] += 1
        loads += counts * family.table.work
        yield NODES, family, range(counts[: comm.rank].sum(), counts[: comm.rank + 1].sum())
    for index, family in presolve.scenario_families():
        yield index, family, range(family.table.lanes)


def assemble(presolve: Presolve, comm: Communicator) -> tuple[BlockNLP, list[Placed]]:
    nodes = presolve.table
    border, border_rows = presolve.variable_blocks == BORDER, presolve.row_blocks == BORDER
    vectors: list[list[Floats]] = [
        [
            nodes.start[border],
            nodes.lower[border],
            nodes.upper[border],
            nodes.row_lower[border_rows],
            nodes.row_upper[border_rows],
        ]
    ]
    n_border = n_variables, n_rows = int(border.sum()), int(border_rows.sum())
    placed = []
    for origin, family, share in _shares(presolve, comm):
        if not share:
            continue
        n, m = len(family.variables), len(family.rows)
        model = family.table.model(n, m)
        size = (n + m + 1) * (min(len(family.border_variables) + len(family.border_rows), _WIDE_BORDER) + 16)
        most = min(_MOST_LANES, max(_FEWEST_LANES, _BATCH_SIZE // size // _FEWEST_LANES * _FEWEST_LANES))
        ends = [*range(share.start, max(share.start + 1, share.stop - most // 2), most), share.stop]
        for lanes in map(slice, ends, ends[1:]):
            table = family.table.take(lanes)
            variables, rows = (
                slice(n_variables, n_variables + n * table.lanes),
                slice(n_rows, n_rows + m * table.lanes),
            )
            n_variables, n_rows = variables.stop, rows.stop
            borders = (
                places if places.shape[1] == 1 else places[:, lanes]
                for places in (family.border_variables, family.border_rows)
            )
            batch = Batch(model, table.data, variables, rows, *borders)
            placed.append(Placed(batch, origin, family.variables[:, lanes], family.rows[:, lanes]))
            vectors.append(
                [table.start[:n], table.lower[:n], table.upper[:n], table.row_lower[:m], table.row_upper[:m]]
            )
    start, lower, upper, row_lower, row_upper = (
        np.concatenate(parts, axis=None) for parts in zip(*vectors, strict=True)
    )
    batches = [item.batch for item in placed]
    return BlockNLP(
        comm, batches, *n_border, start, lower, upper, row_lower, np.maximum(row_lower, row_upper)
    ), placed
