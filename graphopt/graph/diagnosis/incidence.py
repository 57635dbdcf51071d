"""The over- and under-determined parts of a graph's equations, by Dulmage and Mendelsohn's partition.

It goes by which free variables each equation reads, not by the numbers. Scenarios with one pattern are alike
in this, so a few of them stand for all.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from ...compile.blocks.merged_variables import onto_targets, targets_of
from ...compile.reading.read import Source
from ...solvers.arrays import Bools, Ints, equal_columns
from .limits import GraphLimits, limits_of

#: The marks of over- and under-determined quantities. The rest are well determined, or in no equation.
OVER = 1
UNDER = 2


class _Pattern(NamedTuple):
    """The equations of some lanes of one source, and the free variables in them."""

    #: Both are quantities of the source. A variable of the nodes is given as ~place.
    rows: Ints
    columns: Ints
    n_quantities: int
    #: How many of the lanes stand for all.
    copies: int


class Incidence:
    """Which free variables each equation of a graph reads.

    Every rank has the whole pattern. Making it is collective, and so is `marks`.
    """

    def __init__(self, graph: GraphLimits) -> None:
        self._graph, nodes, comm = graph, graph.nodes, graph.comm
        self._targets = [targets_of(group, nodes) for group in graph.groups]
        # A scenario that fixes its copy of a variable fixes it for all.
        fixings = np.zeros(len(nodes.source.variables))
        for group, targets in zip(graph.groups, self._targets, strict=True):
            onto_targets(np.add, fixings, targets, _are_fixed(group.source)[group.linked].astype(float))
        self._is_fixed = [_are_fixed(source) for source in graph.sources]
        self._is_fixed[-1] |= comm.add_up(fixings)[:, None] > 0
        for fixed, group, targets in zip(self._is_fixed, graph.groups, self._targets, strict=False):
            fixed[group.linked] = self._is_fixed[-1][targets, 0]

        #: Each of this rank's patterns of scenarios has its group's number, and its lanes there.
        self._own = [(index, *found) for index in range(len(graph.groups)) for found in self._patterns(index)]
        by_rank = comm.gather([pattern for _, _, pattern in self._own])
        ((_, of_nodes),) = self._patterns(-1)
        patterns = [of_nodes, *(pattern for part in by_rank for pattern in part)]
        offsets = np.cumsum([0, *(pattern.n_quantities * pattern.copies for pattern in patterns)])
        self._own_offsets = offsets[1 + sum(map(len, by_rank[: comm.rank])) :]
        self._placed, self._count = list(zip(offsets.tolist(), patterns, strict=False)), int(offsets[-1])
        #: The number of entries, which the work is in proportion to.
        self.size = sum(len(pattern.rows) * pattern.copies for pattern in patterns)

    def _patterns(self, index: int) -> Iterator[tuple[Ints, _Pattern]]:
        """Yield each pattern of one source, after the lanes that have it. The index -1 is the nodes."""
        source, fixed = self._graph.sources[index], self._is_fixed[index]
        is_equation = np.equal(*limits_of(source.arrays))
        rows, columns = source.arrays.structure.model.jacobian_sparsity
        rows, places = len(fixed) + rows, np.arange(len(fixed))
        linked = self._graph.groups[index].linked if index >= 0 else places[:0]
        # In a tree, only scenarios with the same parent are alike.
        targets = self._targets[index] if index >= 0 else np.empty((0, 1), int)
        traits: list[Any] = [fixed, is_equation[len(fixed) :], *([targets] if targets.shape[1] > 1 else [])]
        for lanes in equal_columns(np.vstack(traits)):
            places[linked] = ~targets[:, lanes[0] % targets.shape[1]]
            kept = is_equation[rows, lanes[0]] & ~fixed[columns, lanes[0]]
            pattern = _Pattern(rows[kept], places[columns[kept]], len(is_equation), 1)
            own = pattern.columns >= 0
            matches = _matches(pattern.rows[own], pattern.columns[own], len(is_equation))
            if (matches[pattern.rows] < 0).any():
                # Each such scenario takes a shared variable, so one more than those shows what all would.
                n_shared = len(np.unique(pattern.columns[~own]))
                pattern = pattern._replace(copies=min(len(lanes), n_shared + 1))
            yield lanes, pattern

    def marks(self) -> list[Ints]:
        """Return, for each source, `OVER`, `UNDER` or 0 by quantity and lane.

        The fixed variables that over-determined equations read are marked too, as those that might be freed.
        """
        rows, columns = [], []
        for offset, pattern in self._placed:
            firsts = offset + pattern.n_quantities * np.arange(pattern.copies)[:, None]
            rows.append(firsts + pattern.rows)
            columns.append(np.where(pattern.columns < 0, ~pattern.columns, firsts + pattern.columns))
        flat = _partition(np.concatenate(rows, axis=None), np.concatenate(columns, axis=None), self._count)

        graph = self._graph
        marks = [np.zeros(limits_of(source.arrays)[0].shape, int) for source in graph.sources]
        marks[-1][:, 0] = flat[: len(marks[-1])]
        for (index, lanes, pattern), offset in zip(self._own, self._own_offsets.tolist(), strict=False):
            marks[index][:, lanes] = flat[offset : offset + pattern.n_quantities, None]
        for source, fixed, matrix in zip(graph.sources, self._is_fixed, marks, strict=True):
            _mark_fixed(source, fixed, matrix)
        of_copies = np.zeros(len(marks[-1]))
        for group, targets, matrix in zip(graph.groups, self._targets, marks, strict=False):
            onto_targets(np.add, of_copies, targets, matrix[group.linked].astype(float))
            matrix[group.linked] = 0
        marks[-1][graph.comm.add_up(of_copies) > 0] = OVER
        return marks


def _are_fixed(source: Source) -> Bools:
    return source.arrays.lower >= source.arrays.upper


def _mark_fixed(source: Source, fixed: Bools, marks: Ints) -> None:
    """Mark the equations that have no free variable, and the fixed variables of all that are too many."""
    model, n = source.arrays.structure.model, len(fixed)
    rows, columns = model.jacobian_sparsity
    reads = scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), (model.n_rows, n))
    is_equation = source.arrays.row_lower == source.arrays.row_upper
    marks[n:][is_equation & (reads @ ~fixed == 0)] = OVER
    marks[:n][fixed & (reads.T @ (marks[n:] == OVER) > 0)] = OVER


def _matches(rows: Ints, columns: Ints, size: int) -> Ints:
    """Return each row's column in a maximum matching, or -1 if it has none."""
    matrix = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    return np.asarray(scipy.sparse.csgraph.maximum_bipartite_matching(matrix, perm_type="column"), int)


def _partition(rows: Ints, columns: Ints, size: int) -> Ints:
    """Return the marks of `size` quantities, from the entries of the incidence matrix."""
    from pyomo.contrib.incidence_analysis.dulmage_mendelsohn import dulmage_mendelsohn

    marks, matches = np.zeros(size, int), _matches(rows, columns, size)
    matched_rows = np.flatnonzero(matches >= 0)
    matched_columns, count = matches[matched_rows], len(matched_rows)
    # Pyomo searches from each unmatched row and column in turn. Merged into one last row and one last
    # column, they reach the same parts in a single search.
    pairs = np.full(size, count)
    pairs[matched_rows] = pairs[matched_columns] = np.arange(count)
    marks[rows[pairs[rows] == count]], marks[columns[pairs[columns] == count]] = OVER, UNDER
    if not marks.any():
        return marks
    matrix = scipy.sparse.coo_matrix(
        (np.ones(len(rows)), (pairs[rows], pairs[columns])), (count + 1, count + 1)
    )
    parts, _ = dulmage_mendelsohn(matrix, matching={pair: pair for pair in range(count)})
    for mark, part in (OVER, parts.overconstrained), (UNDER, parts.underconstrained):
        marks[matched_rows[part]] = marks[matched_columns[part]] = mark
    return marks
