"""Checks that every rank built the same graph, since each relies on the others' numbering."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from .nodes import Nodes
from .table import Table
from .template import Group


class Outline(NamedTuple):
    """What must be the same about a set of scenarios on every rank."""

    structure: str
    #: For each array of data: a sum that depends on the order, and its scale.
    sums: Floats
    has_template: bool


def agreed(
    nodes: Nodes, outlines: Mapping[str, Outline], groups: Sequence[Group], comm: Communicator
) -> Nodes:
    """The nodes with rank 0's starting values."""
    source, table = nodes.source, nodes.source.table
    names = [item.name for item in (*source.variables, *source.rows)] + [
        o.structure for o in outlines.values()
    ]
    digest = _digest(names, table, table.lower, table.upper, table.row_lower, table.row_upper)
    first_digest, first_outlines, start = comm.best(0.0, (digest, outlines, table.start))
    differing = None if digest == first_digest else "graphs"
    for name, outline in outlines.items():
        if differing is None:
            errors = np.abs(outline.sums - first_outlines[name].sums)
            differing = (
                f"data or weights for {name}" if (errors > 1e-12 * outline.sums[:, 1:]).any() else None
            )
    # Only the ranks that hold some of a set's scenarios have read its template.
    templates = {
        (group.owner.name, _digest([], group.source.table))
        for group in groups
        if outlines[group.owner.name].has_template
    }
    reports = comm.gather((differing, templates))
    read = sorted(name for name, _ in set().union(*(templates for _, templates in reports)))
    faults = [what for what, _ in reports if what] + [
        f"templates for {a}" for a, b in pairwise(read) if a == b
    ]
    if faults:
        raise ModelError(
            f"The ranks built different {faults[0]}. Seed any random numbers, and sort Python sets before "
            "indexing or looping over them: the order of a set of strings differs between processes."
        )
    return replace(nodes, source=replace(source, table=replace(table, start=start)))


def _digest(names: list[str], table: Table, *numbers: Floats) -> bytes:
    digest = hashlib.sha256(repr((names, [item.shape for item in table.terms])).encode())
    for array in (
        *numbers,
        table.shared,
        *(part for item in table.terms for part in (item.leaves, item.rows)),
    ):
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.digest()
