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
_BATCH_SIZE, _FEWEST_LANES, _MOST_LANES = 2**22, 8, 4096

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
    first_rank = 0
    for family in presolve.node_families():
        yield NODES, family, comm.share(family.table.lanes, first_rank)
        first_rank += family.table.lanes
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
        size = (n + m + 1) * (len(family.border_variables) + len(family.border_rows) + 16)
        most = min(_MOST_LANES, max(_FEWEST_LANES, _BATCH_SIZE // size))
        ends = np.linspace(share.start, share.stop, -(-len(share) // most) + 1).astype(int).tolist()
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
