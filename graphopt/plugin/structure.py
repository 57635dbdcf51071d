"""Finds the repeated blocks of a plain model, for which the Schur method pays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy

from ..compile.reading.model_arrays import ModelStructure
from ..solvers.arrays import Bools, Ints

#: The label of the variables that are in no block, such as a first stage.
SHARED = 0

# With fewer free variables than this, looking for blocks costs more than they could save.
_SMALL_MODEL = 200
# Alike blocks are factored side by side, which pays from about this many.
_FEWEST_ALIKE = 4
# Blocks with fewer variables than this leave nearly all the work to the border.
_SMALLEST_BLOCK = 3
# Alike blocks must hold this share of the variables,
_ALIKE_SHARE = 0.5
# and the border, whose matrix is dense, may be this share of them.
_BORDER_SHARE = 0.05
# The search for shared variables lowers its limit on a variable's rows by this factor at each try.
_DEGREE_STEP = 3
# A shorter chain than this, in variables, is solved as fast in one piece.
_SHORT_CHAIN = 10_000
# A variable in more rows than this, or a row with more variables, is taken to run along the whole chain.
_CHAIN_DEGREE = 64
# Enough pieces to fill the vector loops, and few enough for a small border.
_CHAIN_PIECES = 64
# A piece's levels are a multiple of this, so that a pattern of 1, 2, 3, 4 or 6 levels gives alike pieces.
_CHAIN_PERIOD = 12


class Incidence:
    """Which free variables each edge joins.

    An edge is a term of the objective, or else a constraint together with those that share a subexpression
    with it, since they are evaluated as one.
    """

    def __init__(self, structure: ModelStructure, is_objective: Bools, free: Bools) -> None:
        n_rows, self.free = structure.n_rows, free
        # Each instance of a shape is tied to its last constraint, or else gets a number of its own.
        anchors, ties, n_numbers = [], [np.empty((2, 0), int)], n_rows
        for item in structure.terms:
            rows = np.where(is_objective[item.rows], -1, item.rows)
            anchor = rows.max(axis=0)
            n_loose = int((anchor < 0).sum())
            anchor[anchor < 0] = n_numbers + np.arange(n_loose)
            anchors.append(anchor)
            n_numbers += n_loose
            if len(rows) > 1:
                ties.append(np.stack([rows, np.broadcast_to(anchor, rows.shape)])[:, rows >= 0])
        first, second = np.hstack(ties)
        edge_of = _components(_graph(first, second, n_numbers))
        n_edges = int(edge_of.max(initial=-1)) + 1
        self.edge_of_row: Ints = edge_of[:n_rows]
        #: The constraints that share a subexpression with another row.
        self.entangled_rows: Ints = first

        is_free = np.append(free, np.zeros(structure.n_constants, bool))
        entries = [np.empty((2, 0), int)]
        for item, anchor in zip(structure.terms, anchors, strict=True):
            leaves, instances = np.nonzero(is_free[item.leaves])
            entries.append(np.stack([edge_of[anchor[instances]], item.leaves[leaves, instances]]))
        edges, variables = np.hstack(entries)
        matrix = scipy.sparse.csr_array(
            (np.ones(len(edges), bool), (edges, variables)), (n_edges, len(free))
        ).tocoo()
        #: Each pair of an edge and one of its variables, once.
        self.edges, self.variables = matrix.row.astype(int), matrix.col.astype(int)
        self.n_edges = n_edges
        self.lengths: Ints = np.bincount(self.edges, minlength=n_edges)
        self.degrees: Ints = np.bincount(self.variables, minlength=len(free))

    def graph(self, limit: int) -> scipy.sparse.coo_array:
        """The variables and then the edges as vertices. Any with more neighbours than `limit` has no arcs."""
        kept, n = (
            (self.degrees[self.variables] <= limit) & (self.lengths[self.edges] <= limit),
            len(self.free),
        )
        return _graph(self.variables[kept], n + self.edges[kept], n + self.n_edges)

    def span(self, labels: Ints, entries: Bools | slice = slice(None)) -> tuple[Ints, Ints]:
        """The lowest and the highest label among each edge's variables, over some of the entries."""
        lowest, highest = np.full(self.n_edges, np.iinfo(int).max), np.full(self.n_edges, SHARED)
        edges, found = self.edges[entries], labels[self.variables[entries]]
        np.minimum.at(lowest, edges, found)
        np.maximum.at(highest, edges, found)
        return lowest, highest


def is_worth_a_search(free: Bools) -> bool:
    """Whether a model with these free variables is large enough to gain from blocks."""
    return int(free.sum()) >= _SMALL_MODEL


def find_blocks(model: Any, variables: Sequence[Any], incidence: Incidence) -> Ints | None:
    """Each variable's block, from 1, or `SHARED`. None if the model is best solved in one piece."""
    for candidates in _by_pyomo_blocks(model, variables), _by_incidence(incidence), _along_chain(incidence):
        for labels in candidates:
            labels = np.where(incidence.free, labels, SHARED)
            if _pays(labels, incidence):
                return np.unique(np.append(labels, SHARED), return_inverse=True)[1][:-1]
    return None


def _pays(labels: Ints, incidence: Incidence) -> bool:
    """Whether most variables are in alike blocks, judged by their sizes, and little joins those."""
    n_free = int(incidence.free.sum())
    sizes, counts = np.unique(np.bincount(labels)[SHARED + 1 :], return_counts=True)
    alike = (counts >= _FEWEST_ALIKE) & (sizes >= _SMALLEST_BLOCK)
    if sizes[alike] @ counts[alike] < _ALIKE_SHARE * n_free:
        return False
    edges, variables = incidence.edges, incidence.variables
    in_block = labels[variables] != SHARED
    lowest, highest = incidence.span(labels, in_block)
    n_shared = np.count_nonzero(np.bincount(variables[~in_block & (highest[edges] != SHARED)]))
    # Rows of two variables are taken for copies, all of which become one variable of the border.
    joining, is_pair = lowest < highest, incidence.lengths == 2
    first, second = variables[(joining & is_pair)[edges]].reshape(-1, 2).T
    n_copied = len(np.unique(_components(_graph(first, second, len(labels)))[first]))
    n_sums = (joining & ~is_pair) @ np.maximum(np.bincount(incidence.edge_of_row, minlength=len(joining)), 1)
    return bool(n_shared + n_copied + n_sums <= _BORDER_SHARE * n_free)


def _by_pyomo_blocks(model: Any, variables: Sequence[Any]) -> Iterator[Ints]:
    """The blocks of the model itself, then those within them, and so on."""
    numbers: dict[Any, int] = {}
    homes = np.array([numbers.setdefault(item.parent_block(), len(numbers)) for item in variables])
    if len(numbers) < _FEWEST_ALIKE:
        return
    paths = [_path(model, block) for block in numbers]
    for depth in range(max(map(len, paths))):
        labels: dict[Any, int] = {None: SHARED}
        above = (path[depth] if depth < len(path) else None for path in paths)
        yield np.array([labels.setdefault(block, len(labels)) for block in above])[homes]


def _path(model: Any, block: Any) -> list[Any]:
    """The blocks on the way down to this one from the model, or from the top if it is outside the model."""
    path = []
    while block is not None and block is not model:
        path.append(block)
        block = block.parent_block()
    return path[::-1]


def _by_incidence(incidence: Incidence) -> Iterator[Ints]:
    """What falls apart without the variables in most rows and the longest rows, such as scenarios."""
    limit, n_removed = int(max(incidence.degrees.max(), incidence.lengths.max())), -1
    while limit:
        count = int((incidence.degrees > limit).sum() + (incidence.lengths > limit).sum())
        if count > _BORDER_SHARE * incidence.free.sum():
            return
        if count > n_removed:
            labels = _components(incidence.graph(limit))[: len(incidence.free)]
            yield np.where(incidence.degrees > limit, SHARED, labels + 1)
        limit, n_removed = limit // _DEGREE_STEP, count


def _along_chain(incidence: Incidence) -> Iterator[Ints]:
    """Cut at equal distances from one end, as a horizon is cut in time. The variables there are shared."""
    if incidence.free.sum() < _SHORT_CHAIN:
        return
    graph = incidence.graph(_CHAIN_DEGREE).tocsr()
    components = _components(graph)
    start = int(np.argmax(components == np.bincount(components).argmax()))
    distances = np.empty(0)
    # The variable that is farthest from any other is at an end.
    for _ in range(2):
        distances = scipy.sparse.csgraph.dijkstra(graph, directed=False, indices=start, unweighted=True)
        # Edges are at odd distances. They, and all that cannot be reached, get the level -1.
        distances = np.nan_to_num(distances, posinf=1)
        distances[distances % 2 == 1] = -2
        start = int(distances.argmax())
    levels = distances[: len(incidence.free)].astype(int) // 2
    # One level of each piece goes to the border, which should stay well within its share.
    wanted = max(int(levels.max()) / _CHAIN_PIECES, 2 / _BORDER_SHARE)
    length = _CHAIN_PERIOD * round(wanted / _CHAIN_PERIOD)
    pieces, places = np.divmod(levels + 1, length)
    yield np.where(places == 0, SHARED, pieces + 1)


def _graph(first: Ints, second: Ints, size: int) -> scipy.sparse.coo_array:
    return scipy.sparse.coo_array(
        (np.ones(len(first)), (first.astype(np.int32), second.astype(np.int32))), (size, size)
    )


def _components(graph: scipy.sparse.coo_array | scipy.sparse.csr_array) -> Ints:
    """The number of each vertex's connected component."""
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1].astype(int)
