"""Arranges a linear graph as a tree of stages, each of which reads only its parent's variables."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import scipy  # Its slow subpackage `cluster` is imported at the first use.

from ...errors import ModelError
from ...solvers.arrays import Ints, groups
from ...solvers.lp.stage import TreeStage
from .linear_program import LinearGraph

# A stage gets a cut from each child in each pass, so past this many, its leaves are solved in bundles.
_MOST_LEAVES = 100
_NONE = np.empty(0, int)


def stages_of(linear: LinearGraph, labels: Ints, root: int | None) -> list[TreeStage]:
    """Return the stages of a linear graph, with the root first and each stage after its parent.

    A *vertex* is a part that is never divided, such as a local node or a subgraph.

    Args:
        linear: The graph.
        labels: The vertex of each of the graph's nodes.
        root: The vertex that the user chose as the root, or None.
    """
    nodes, comm, program = linear.nodes, linear.comm, linear.program
    count = max(int(labels.max(initial=0)), root or 0) + 1
    # Any further nodes hold the totals and the stand-ins of sets of scenarios.
    are_sets_joined = len(nodes.sizes) > len(labels)
    of_columns = np.append(labels, np.full(len(nodes.sizes) - len(labels), count))[nodes.node_of]
    own_targets = [
        targets[: len(group.targets), 0] for group, targets in zip(linear.groups, linear.targets, strict=True)
    ]
    # For each group of scenarios on any rank, the vertices that it is linked to.
    linked = [of_columns[each].tolist() for part in comm.gather(own_targets) for each in part if len(each)]
    if are_sets_joined:
        of_columns = _with_scenarios(linear, of_columns, count)
        count, n_rows = int(of_columns.max()) + 1, len(program.row_lower)
    else:
        n_rows = program.n_shared[1]
    # Whatever one set of scenarios is linked to must be in one stage.
    merged = scipy.cluster.hierarchy.DisjointSet(range(count))
    for first, *others in linked:
        for other in set(others):
            merged.merge(first, other)
    vertex = np.array([merged[each] for each in range(count)])
    of_columns = vertex[of_columns]
    pattern = program.matrix[:n_rows].tocoo()
    incidence = scipy.sparse.csr_array(
        (np.ones(pattern.nnz), (pattern.row, of_columns[pattern.col])), (n_rows, count)
    )
    edges = incidence[np.diff(incidence.indptr) > 1]
    if root is None:
        root = _default_root(edges, of_columns[nodes.source.integers], linked)
    stage_of, parents, depths = _bundled(*_tree(edges, int(vertex[root])))
    of_columns = stage_of[of_columns]
    with comm.together():
        _check_integers(linear, np.flatnonzero(of_columns == 0))

    # A stage's number is above its parent's.
    of_rows = np.full(n_rows, -1)
    np.maximum.at(of_rows, pattern.row, of_columns[pattern.col])
    columns, rows = dict(groups(of_columns)), dict(groups(of_rows))
    stages = [
        TreeStage(parent, depth, index % comm.size, columns.get(index, _NONE), rows.get(index, _NONE))
        for index, (parent, depth) in enumerate(zip(parents, depths, strict=True))
    ]
    return stages if are_sets_joined else stages + _scenario_stages(linear, of_columns, depths)


def _default_root(edges: scipy.sparse.csr_array, of_integers: Ints, linked: list[list[int]]) -> int:
    """Choose the vertex with the integers, or else the one that scenarios are linked to, or else a hub."""
    degrees = np.bincount(edges.indices, minlength=max(2, edges.shape[1]))
    if len(of_integers):
        # Of an integer and its copies, the original is the one with most links.
        return int(of_integers[degrees[of_integers].argmax()])
    if linked:
        return linked[0][0]
    # A hub has over twice as many links as any other vertex. Without one, the first will do.
    return int(degrees.argmax()) if degrees.max() > 2 * np.sort(degrees)[-2] else 0


def _scenario_stages(linear: LinearGraph, stage_of_column: Ints, depths: list[int]) -> list[TreeStage]:
    """Return a stage for each bundle of scenarios. Those of other ranks come without columns and rows."""
    comm, mine, stages = linear.comm, [], []
    for index, (group, targets) in enumerate(zip(linear.groups, linear.targets, strict=True)):
        parent = int(stage_of_column[targets[0, 0]]) if len(targets) else 0
        n_lanes = len(group.scenarios)
        n_bundles = min(n_lanes, math.ceil(_MOST_LEAVES * n_lanes / len(group.owner)))
        parts = (
            np.array_split(places, n_bundles, axis=1)
            for places in (linear.columns(index), linear.rows(index))
        )
        mine += [
            TreeStage(parent, depths[parent] + 1, comm.rank, own.ravel(), own_rows.ravel())
            for own, own_rows in zip(*parts, strict=True)
        ]
    for rank, part in enumerate(comm.gather([(stage.parent, stage.depth) for stage in mine])):
        stages += mine if rank == comm.rank else [TreeStage(*place, rank, _NONE, _NONE) for place in part]
    return stages


def _with_scenarios(linear: LinearGraph, of_nodes: Ints, joint: int) -> Ints:
    """Return a vertex for every column, the scenarios' included. One rank must hold them all.

    The new vertices are numbered from `joint`. A total joins all the scenarios of a set, and through them
    their ancestors, so those share that one vertex.
    """
    labels = np.append(of_nodes, np.zeros(len(linear.program.cost) - len(of_nodes), int))
    summed = {each for group in linear.groups if group.sums for each in group.owner.lineage}
    vertices: dict[Any, Ints] = {}
    unused = joint + 1
    for index, group in enumerate(linear.groups):
        for owner in (each for each in reversed(group.owner.lineage) if each not in vertices):
            count = len(owner)
            if owner in summed:
                vertices[owner] = np.full(count, joint)
            elif owner.parent is not None and count > _MOST_LEAVES:
                vertices[owner] = vertices[owner.parent][owner.parents]
            else:
                vertices[owner] = unused + np.arange(count) * min(count, _MOST_LEAVES) // count
                unused += min(count, _MOST_LEAVES)
        columns = linear.columns(index)
        labels[columns] = vertices[group.owner][group.scenarios]
        group.pass_to_stand_ins(labels[columns], labels[:, None])
    return labels


def _check_integers(linear: LinearGraph, of_root: Ints) -> None:
    """Raise `ModelError` unless each integer is in the root, or is linked to equal a variable that is."""
    program = linear.program
    in_root = np.zeros(len(program.cost), bool)
    in_root[of_root] = True
    covered = replace(program, integer=in_root & program.whole).whole
    if stray := np.flatnonzero(program.integer & ~covered).tolist():
        raise ModelError(
            f"The {linear.describe(stray[0])} is not continuous, and BendersSolver takes integers only in "
            "the root, and copies of those. Put those nodes in one subgraph, or use HighsSolver."
        )


def _tree(edges: scipy.sparse.csr_array, root: int) -> tuple[Ints, list[int], list[int]]:
    """Return each vertex's stage, and each stage's parent and depth.

    Vertices at one distance from the root share a stage if a link or a path through deeper ones joins them.
    In a tree, none do.
    """
    count = edges.shape[1]
    # This graph has a point for each vertex and for each edge, so a link is two steps long.
    both: Any = (
        scipy.sparse.block_array([[None, edges.T], [edges, None]], format="csr")
        if edges.shape[0]
        else scipy.sparse.csr_array((count, count))
    )
    pieces = scipy.sparse.csgraph.connected_components(both, directed=False)[1][:count]
    # A piece that has no link to the root's hangs from the root all the same.
    seeds = np.unique(pieces, return_index=True)[1]
    seeds[pieces[root]] = root
    distances = scipy.sparse.csgraph.dijkstra(both, indices=seeds, unweighted=True, min_only=True)[:count]
    levels = (distances // 2).astype(int) + (pieces != pieces[root])
    joins = defaultdict(list)
    for ends in np.split(edges.indices, edges.indptr[1:-1]) if edges.shape[0] else ():
        top = levels[ends].min()
        joins[top].append(ends.tolist())
        joins[top + 1].append(ends[levels[ends] > top].tolist())

    # From the deepest level up, merge what is joined. A stage is known by its first vertex, its *leader*.
    joined = scipy.cluster.hierarchy.DisjointSet(range(count))
    leaders, parent_of = np.empty(count, int), {root: -1}
    deeper: list[int] = []
    for level, vertices in reversed(list(groups(levels))):
        for members in joins[level]:
            for other in members[1:]:
                joined.merge(members[0], other)
        first: dict[int, int] = {}
        leaders[vertices] = [first.setdefault(joined[vertex], vertex) for vertex in vertices.tolist()]
        parent_of |= {leader: first.get(joined[leader], root) for leader in deeper}
        deeper = list(first.values())
    order = sorted(parent_of, key=lambda leader: (levels[leader], leader))
    number = {leader: index for index, leader in enumerate(order)} | {-1: -1}
    stage_of = np.array([number[leader] for leader in leaders.tolist()])
    return stage_of, [number[parent_of[leader]] for leader in order], levels[order].tolist()


def _bundled(stage_of: Ints, parents: list[int], depths: list[int]) -> tuple[Ints, list[int], list[int]]:
    """Merge the leaves of each stage into at most `_MOST_LEAVES` bundles. The form is that of `_tree`."""
    leaders, above = np.arange(len(parents)), np.array(parents)
    leaves = np.setdiff1d(leaders, above)
    for _, members in groups(above[leaves]):
        for bundle in np.array_split(leaves[members], min(len(members), _MOST_LEAVES)):
            leaders[bundle] = bundle[0]
    kept, number = np.unique(leaders, return_inverse=True)
    return number[stage_of], [-1, *number[above[kept[1:]]].tolist()], [depths[index] for index in kept]
