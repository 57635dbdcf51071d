"""The pattern of a graph's KKT matrix, with no variable merged and the fixed ones left out."""

from os import PathLike
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ...compile.blocks.merged_variables import sum_rows_of, targets_of
from ...compile.reading.read import Source
from ...solvers.arrays import Floats, Ints, positions
from ...solvers.comm import Communicator
from ..solving.session import GraphArrays, Session
from ..store.active_model import ActiveModel
from ..store.graph_data import GraphData
from .canvas import INK, Colours, canvas, shortened

#: A larger matrix is binned to this many pixels a side.
_PIXELS = 400
#: More labels than this would overlap.
_MOST_LABELS = 25
#: A block gets a label only if it takes up this share of the matrix, which leaves room for the text.
_LEAST_LABELLED_SHARE = 0.02
#: How dark the diagonal blocks are shaded: a subgraph's lightly, so that those of its nodes show within it.
_SUBGRAPH_SHADE = 0.08
_NODE_SHADE = 0.2


def draw_kkt(graph_data: GraphData, path: str | PathLike[str] | None, ax: Axes | None) -> Figure:
    """Draw the matrix, with each entry in the colour of the later of its two blocks."""
    graph_arrays, colours = Session().read(ActiveModel(graph_data), Communicator()), Colours(graph_data)
    matrix = _KKTPattern(graph_arrays, colours)
    pixels = max(1, min(matrix.size, _PIXELS))
    image = np.ones((pixels, pixels, 3))

    def pixel(indices: Ints) -> Ints:
        return indices * pixels // max(1, matrix.size)

    starts, ends = matrix.spans
    for first, last, strength in matrix.shades:
        colour = matrix.colours[np.searchsorted(ends, first, side="right")]
        for start, end, ink in zip(pixel(first), pixel(last - 1) + 1, colour, strict=True):
            image[start:end, start:end] = 1 - strength * (1 - ink)
    for rows, columns in matrix.entries:
        inks = matrix.colours[np.searchsorted(ends, np.maximum(rows, columns), side="right")]
        image[pixel(rows), pixel(columns)] = image[pixel(columns), pixel(rows)] = inks
    with canvas(path, ax) as (figure, ax):
        edge = max(1, matrix.size)
        ax.imshow(image, extent=(0, edge, edge, 0), interpolation="nearest")
        if len(starts) <= _MOST_LABELS:
            apart = ends - starts >= _LEAST_LABELLED_SHARE * matrix.size
            names = [shortened(name, 20) for name, shown in zip(matrix.names, apart, strict=True) if shown]
            ax.set_yticks(((starts + ends) / 2)[apart], names)
        ax.locator_params("x", nbins=5)
        ax.set_title(f"KKT matrix of {matrix.size:,} rows")
        ax.set(xlabel="column: variables and then constraints, node by node", ylabel="row")
        # The links make the last rows, which the frame would hide.
        ax.spines[:].set_position(("outward", 3))
        has_links = (matrix.colours == INK).all(axis=1).any()
        colours.add_legend(ax, {"links": Patch(color=tuple(INK))} if has_links else {})
    return figure


class _KKTPattern:
    """The entries of a graph's KKT matrix, in blocks.

    Each graph has in turn its subgraphs, its nodes' variables and constraints, its scenarios and its links.

    Attributes:
        size: The number of rows.
        entries: Pairs of arrays, with the rows and the columns of some entries. Their mirror images are left
            out.
        spans: The first row of each block that is not empty, and the row after its last.
        names: The name of each such block.
        colours: The colour of each.
    """

    def __init__(self, graph_arrays: GraphArrays, colours: Colours) -> None:
        nodes, active_model, source = graph_arrays.nodes, graph_arrays.active_model, graph_arrays.nodes.source
        blocks, home, of_subgraphs = _blocks(active_model, colours)
        number = {key: place for place, key in enumerate(blocks)}
        # What a set has among the nodes' arrays is drawn with the links.
        of_nodes = np.array([number.get(id(node), len(blocks) - 1) for node in active_model.nodes], int)
        of_links = [
            number[home.get(id(link), id(active_model.graph_data))]
            for link in source.rows[nodes.first_link :]
        ]
        owners = np.concatenate(
            [of_nodes[nodes.node_of], of_nodes[nodes.node_of_row], np.array(of_links, int)]
        )
        kept, rows, columns = _pattern(source)
        sizes = np.bincount(owners[kept], minlength=len(blocks))
        patterns = [_pattern(group.source) for group in graph_arrays.groups]
        for group, (own, _, _) in zip(graph_arrays.groups, patterns, strict=True):
            sizes[number[id(group.owner)]] += (len(own) + len(group.linked)) * len(group.scenarios)
        ends = np.cumsum(sizes)
        # The first row of each block that has not been given out yet.
        free = ends - sizes

        order = kept[np.argsort(owners[kept], kind="stable")]
        places = np.full(len(owners), -1)
        places[order] = (
            free[owners[order]] + np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
        )
        self.entries, of_scenarios = [(places[rows], places[columns])], []
        for group, (own, rows, columns) in zip(graph_arrays.groups, patterns, strict=True):
            block, size, lanes = number[id(group.owner)], len(own) + len(group.linked), len(group.scenarios)
            # Further scenarios would fall on the same pixels.
            shown = np.unique(np.linspace(0, lanes - 1, 4 * _PIXELS).astype(int))
            firsts = free[block] + size * shown[:, None]
            local = positions(own, group.source.arrays.structure.n_variables + len(group.source.rows))
            ties = len(own) + np.arange(len(group.linked))
            targets = places[np.broadcast_to(targets_of(group, nodes), (len(ties), lanes))[:, shown].T]
            summed = local[rows] >= len(own) - len(group.sums)
            sums = places[len(source.variables) + sum_rows_of(group, nodes)]
            copies = local[group.linked]
            # A scenario's own entries, both ends of its links, and its shares of the totals.
            pairs = [
                (firsts + local[rows], firsts + local[columns]),
                (firsts + ties[copies >= 0], firsts + copies[copies >= 0]),
                ((firsts + ties)[targets >= 0], targets[targets >= 0]),
                (0 * firsts + sums[local[rows[summed]] - len(own)], firsts + local[columns[summed]]),
            ]
            self.entries += [(a.ravel(), b.ravel()) for a, b in pairs]
            of_scenarios.append((firsts[:, 0], firsts[:, 0] + size, _NODE_SHADE))
            free[block] += size * lanes
        self.size, used = int(sizes.sum()), sizes > 0
        self.spans = (ends - sizes)[used], ends[used]
        self.names = [name for (name, _), shown in zip(blocks.values(), used, strict=True) if shown]
        self.colours: Floats = np.array([ink for _, ink in blocks.values()])[used]
        of_nodes = of_nodes[sizes[of_nodes] > 0]
        spans = [(ends[first] - sizes[first], ends[last]) for first, last in of_subgraphs]
        first_rows, last_rows = np.array([span for span in spans if span[0] < span[1]], int).reshape(-1, 2).T
        #: The diagonal blocks of subgraphs, nodes and scenarios: starts, ends and how dark to make them.
        self.shades = [
            (first_rows, last_rows, _SUBGRAPH_SHADE),
            (ends[of_nodes] - sizes[of_nodes], ends[of_nodes], _NODE_SHADE),
            *of_scenarios,
        ]


class _Blocks(NamedTuple):
    """The diagonal blocks in order: one for each node, for each scenario set, and for each graph's links."""

    #: Each block's name and colour, by the `id` of its node, its set or its graph.
    labels: dict[int, tuple[str, Floats]]
    #: The `id` of each link's graph, by that of the link.
    home: dict[int, int]
    #: The numbers of the first and the last block of each subgraph of the top graph.
    of_subgraphs: list[tuple[int, int]]


def _blocks(active_model: ActiveModel, colours: Colours) -> _Blocks:
    names = dict(zip(map(id, active_model.nodes), active_model.names, strict=True))
    names |= {id(scenarios): name for name, scenarios in active_model.sets.items()}
    labels, home, of_subgraphs = blocks = _Blocks({}, {}, [])
    for prefix, graph_data in _children_first(active_model.graph_data):
        items = [*graph_data.nodes.values(), *graph_data.scenarios.values()]
        items = [item for item in items if id(item) in names]
        for item, colour in zip(items, colours.of(items), strict=True):
            labels[id(item)] = names[id(item)], colour
        first_link = next(iter(graph_data.links), None)
        labels[id(graph_data)] = f"{prefix}links", colours.of([first_link], INK)[0]
        if graph_data.parent is active_model.graph_data:
            of_subgraphs.append((of_subgraphs[-1][1] + 1 if of_subgraphs else 0, len(labels) - 1))
        home |= dict.fromkeys(map(id, graph_data.links), id(graph_data))
    return blocks


def _children_first(graph_data: GraphData) -> list[tuple[str, GraphData]]:
    """Return every graph at any depth after its subgraphs, with the prefix that qualifies its names."""
    found, pending = [], [("", graph_data)]
    while pending:
        prefix, graph = pending.pop()
        found.append((prefix, graph))
        pending += [(f"{prefix}{name}.", child) for name, child in graph.subgraphs.items()]
    return found[::-1]


def _pattern(source: Source) -> tuple[Ints, Ints, Ints]:
    """Return the free variables and the constraints, and the rows and columns of the entries among them.

    The source's variables are numbered first, and then its rows.
    """
    arrays, model = source.arrays, source.arrays.structure.model
    kept = np.append((arrays.lower < arrays.upper).any(axis=1), ~source.is_objective)
    hessian = model.hessian_sparsity()
    jacobian = model.jacobian_sparsity
    diagonal = np.arange(model.n_columns)
    rows = np.concatenate([diagonal, hessian.rows, model.n_columns + jacobian.rows])
    columns = np.concatenate([diagonal, hessian.columns, jacobian.columns])
    chosen = kept[rows] & kept[columns]
    return np.flatnonzero(kept), rows[chosen], columns[chosen]
