"""Checks that every rank built the same graph, since each relies on the others' numbering."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ..errors import ModelError
from ..solvers.comm import Communicator
from .nodes import Nodes


def agreed(nodes: Nodes, scenario_sets: Sequence[Hashable], comm: Communicator) -> Nodes:
    """The nodes with rank 0's starting values. `scenario_sets` describes each set, printably."""
    source, table = nodes.source, nodes.source.table
    names = [item.name for item in (*source.variables, *source.rows)]
    digest = hashlib.sha256(repr((names, [item.shape for item in table.terms], scenario_sets)).encode())
    numbers = [table.lower, table.upper, table.row_lower, table.row_upper, table.shared]
    for array in (*numbers, *(indices for item in table.terms for indices in (item.leaves, item.rows))):
        digest.update(np.ascontiguousarray(array).tobytes())
    digests, starts = zip(
        *comm.gather((digest.digest(), table.start if comm.rank == 0 else None)), strict=True
    )
    if len(set(digests)) > 1:
        raise ModelError(
            "The ranks built different graphs. Seed any random numbers, and sort Python sets before "
            "indexing or looping over them: the order of a set of strings differs between processes."
        )
    return replace(nodes, source=replace(source, table=replace(table, start=starts[0])))
