"""A graph's nodes and links."""

from os import PathLike

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from scipy.sparse import csr_array

from ...errors import ModelError
from ...solvers.arrays import Ints
from ..regroup.topology import Topology
from ..store.graph_data import GraphData
from .canvas import INK, NEUTRAL, Colours, canvas, shortened
from .positions import positions

#: More labels than this would overlap.
_MOST_LABELS = 40
#: Past this many vertices the picture is rasterised, to keep a vector file small.
_MOST_VECTOR_SHAPES = 2000
#: Hubs and scenario sets are at least this many points across, so that they show in a crowd.
_SMALLEST_HUB = 9
#: The lines of a vertex with more than this many are drawn fainter, since they would hide everything.
_MOST_OPAQUE_LINES = 40


def draw_layout(
    graph_data: GraphData, topology: Topology, path: str | PathLike[str] | None, ax: Axes | None
) -> Figure:
    """Draw the graph. A link over three nodes or more is a small square, and a scenario set is a diamond."""
    if not (count := len(topology.nodes)):
        raise ModelError("The graph has no nodes")
    colours = Colours(graph_data)
    first, second, n_vertices = _lines(topology)
    joined = csr_array((np.ones(len(first)), (first, second)), (n_vertices, n_vertices))
    points, fills = positions(csr_array((joined + joined.T).sign())), colours.of(topology.nodes)

    # A line is cut if its link has nodes of two colours.
    of_vertices = np.vstack([fills, np.empty((n_vertices - count, 3))])
    of_vertices[second[second >= count]] = fills[first[second >= count]]
    cut = (of_vertices[first] != of_vertices[second]).any(axis=1)
    cut |= (second >= count) & np.isin(second, second[cut])
    diameter = float(np.clip(230 / np.sqrt(n_vertices), 0.8, 22))
    lines = np.stack([points[first], points[second]], axis=1)
    raster, width = n_vertices > _MOST_VECTOR_SHAPES, max(0.25, diameter / 16)
    degrees = np.bincount(np.append(first, second), minlength=n_vertices)
    faint = np.clip(_MOST_OPAQUE_LINES / (1 + degrees), 0.03, 1.0)
    opacity = np.minimum(faint[first], faint[second]) * np.where(cut, 0.9, 0.5)
    inks = np.column_stack([np.where(cut[:, None], INK, fills[first]), opacity])

    with canvas(path, ax) as (figure, ax):
        widths = np.where(cut, 1.6 * width, width)
        ax.add_collection(
            LineCollection(list(lines), colors=inks, linewidths=widths, zorder=1, rasterized=raster)
        )
        fills = np.column_stack([fills, [1.0 if node.active else 0.25 for node in topology.nodes]])
        sizes = np.where(faint[:count] < 1, max(diameter, _SMALLEST_HUB), diameter)
        sizes[topology.n_plain :] = max(diameter, _SMALLEST_HUB)
        for (x, y), marker, size, fill in (
            (points[: topology.n_plain].T, "o", sizes[: topology.n_plain], fills[: topology.n_plain]),
            (points[topology.n_plain : count].T, "D", sizes[topology.n_plain :], fills[topology.n_plain :]),
            (points[count:].T, "s", np.array(diameter / 3.5), INK[None]),
        ):
            ax.scatter(x, y, size**2, fill, marker=MarkerStyle(marker), linewidths=0, rasterized=raster)
        for number, point in enumerate(points[:count] if count <= _MOST_LABELS else ()):
            text = shortened(_local_name(graph_data, topology, number), 20)
            text += f" ×{len(topology.nodes[number]):,}" if number >= topology.n_plain else ""
            ax.annotate(
                text,
                tuple(point),
                (0, -diameter / 2 - 2),
                textcoords="offset points",
                ha="center",
                va="top",
                bbox={"color": "white", "alpha": 0.7, "pad": 0.5},
            )
        sets = topology.nodes[topology.n_plain :]
        n_nodes = topology.n_plain + sum(map(len, sets))
        n_links = len(topology.links) + sum(len(each) * len(each.targets) for each in sets)
        ax.set_title(f"{n_nodes:,} nodes, {n_links:,} links")
        ax.set_aspect("equal", adjustable="datalim")
        ax.margins(0.08 if count <= _MOST_LABELS else 0.02)
        ax.set_axis_off()
        symbols = {}
        if cut.any():
            symbols["link between parts"] = Line2D([], [], color=tuple(INK))
        if sets:
            symbols["set of scenarios"] = Line2D([], [], marker="D", linestyle="", color=tuple(NEUTRAL))
        if n_vertices > count:
            symbols["link of 3 or more nodes"] = Line2D([], [], marker="s", linestyle="", color=tuple(INK))
        colours.add_legend(ax, symbols)
    return figure


def _lines(topology: Topology) -> tuple[Ints, Ints, int]:
    """Return the two vertices of each line, and the number of vertices.

    The nodes are the first vertices. Each link over three nodes or more adds one, where its lines meet.
    """
    pairs, n_vertices = [], len(topology.nodes)
    for ends in dict.fromkeys(topology.ends):
        if ends and (ends[-1] >= topology.n_plain or len(ends) == 2):
            pairs += [(end, ends[-1]) for end in ends[:-1]]
        elif len(ends) > 2:
            pairs += [(end, n_vertices) for end in ends]
            n_vertices += 1
    first, second = np.array(pairs, int).reshape(-1, 2).T
    return first, second, n_vertices


def _local_name(graph_data: GraphData, topology: Topology, number: int) -> str:
    """Return a node's name without its subgraph's, which the colour already tells."""
    place = graph_data.place_of(topology.nodes[number])
    return topology.names[number] if place is None else place.name
