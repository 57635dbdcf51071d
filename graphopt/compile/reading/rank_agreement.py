"""Checks that every rank built the same graph, since each relies on the others' numbering."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from ...solvers.arrays import Floats, Ints
from ...solvers.comm import Communicator
from .model_arrays import ModelArrays
from .nodes import Nodes

# Checksums of equal data may differ by this share of their scale, if the ranks' machines round differently.
_ROUNDING = 1e-12


class Outline(NamedTuple):
    """What must be the same about a set of scenarios on every rank."""

    name: str
    structure: str
    #: For each array of data: a sum that depends on the order, and its scale.
    sums: Floats
    #: The numbers of its template, if this rank holds any of its scenarios and so has read that.
    template: ModelArrays | None


def agreed(nodes: Nodes, names: str, outlines: Sequence[Outline], comm: Communicator) -> Nodes:
    """Return the nodes with rank 0's starting values, or raise `ModelError` if the ranks' graphs differ.

    `names` is a digest of the names of the nodes' variables and rows. It is collective.
    """
    source, arrays = nodes.source, nodes.source.arrays
    numbers = (
        arrays.lower,
        arrays.upper,
        arrays.row_lower,
        arrays.row_upper,
        arrays.data,
        *(source.scales or ()),
    )
    digest = _digest([names, *(outline.structure for outline in outlines)], arrays, *numbers, source.integers)
    first_digest, first_sums, initial_values = comm.best(
        0.0, (digest, [item.sums for item in outlines], arrays.initial_values)
    )
    if digest != first_digest:
        faults = ["graphs"]
    else:
        faults = [
            f"data or weights for {outline.name}"
            for outline, sums in zip(outlines, first_sums, strict=True)
            if (np.abs(outline.sums - sums) > _ROUNDING * outline.sums[:, 1:]).any()
        ]
    # Rank 0 may hold no scenario of a set, so templates are compared among all the ranks that have read them.
    reports = comm.gather((faults, [item.template and _digest([], item.template) for item in outlines]))
    faults = [fault for found, _ in reports for fault in found] or [
        f"templates for {outline.name}"
        for outline, *digests in zip(outlines, *(found for _, found in reports), strict=True)
        if len(set(filter(None, digests))) > 1
    ]
    if faults:
        raise ModelError(
            f"The ranks built different {faults[0]}. Seed any random numbers, and sort Python sets before "
            "indexing or looping over them: the order of a set of strings differs between processes."
        )
    return replace(nodes, source=replace(source, arrays=replace(arrays, initial_values=initial_values)))


def _digest(names: list[str], arrays: ModelArrays, *numbers: Floats | Ints) -> bytes:
    digest = hashlib.sha256(repr((names, [item.shape for item in arrays.structure.terms])).encode())
    for array in (
        *numbers,
        arrays.structure.literals,
        *(part for item in arrays.structure.terms for part in (item.leaves, item.rows)),
    ):
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.digest()
