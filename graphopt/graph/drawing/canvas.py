"""What the pictures share: colours by subgraph, the legend, and saving."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ...errors import ModelError
from ...io.atomic import write_atomically
from ...solvers.arrays import Floats
from ..store.graph_data import GraphData

#: The colour of links between subgraphs.
INK = np.array([0.15, 0.15, 0.15])
#: The colour of nodes that are in no subgraph.
NEUTRAL = np.array([0.55, 0.57, 0.6])
# With more parts than this, a legend would hide the picture.
_MOST_IN_LEGEND = 12
# Users' names are text, never formulas.
_STYLE: Any = {"text.parse_math": False, "font.size": 9}


class Picture(Figure):
    """A figure that shows in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        return _encoded(self, "png")


def _encoded(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()


class Colours:
    """A colour for each subgraph at the first depth that has several, and for each scenario set above."""

    def __init__(self, graph_data: GraphData) -> None:
        prefix, sets = "", dict(graph_data.scenarios)
        while len(graph_data.subgraphs) == 1 and next(iter(graph_data.subgraphs.values())).subgraphs:
            ((name, graph_data),) = graph_data.subgraphs.items()
            prefix += f"{name}."
            sets |= {prefix + key: item for key, item in graph_data.scenarios.items()}
        groups: dict[str, list[Any]] = {
            prefix + name: [*child.all_nodes().values(), *child.all_scenarios().values(), *child.all_links()]
            for name, child in graph_data.subgraphs.items()
        }
        groups |= {name: [item] for name, item in sets.items()}
        palette = _palette(len(groups) + 1)
        #: The colour of what is in no group.
        self.default: Floats = NEUTRAL if graph_data.subgraphs else palette[len(groups)]
        self._named = dict(zip(groups, palette, strict=False))
        self._of = {id(item): self._named[name] for name, items in groups.items() for item in items}

    def of(self, items: list[Any], default: Floats | None = None) -> Floats:
        """Return a row of red, green and blue for each node, scenario set or link."""
        default = self.default if default is None else default
        return np.array([self._of.get(id(item), default) for item in items]).reshape(-1, 3)

    def add_legend(self, ax: Axes, symbols: Mapping[str, Artist]) -> None:
        """Name the colours, unless they are too many, and then the other symbols that the picture uses."""
        named = self._named if len(self._named) <= _MOST_IN_LEGEND else {}
        handles = [*(Patch(color=tuple(colour)) for colour in named.values()), *symbols.values()]
        if handles:
            names = [*(shortened(name, 24) for name in named), *symbols]
            ax.legend(handles, names, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)


def _palette(count: int) -> Floats:
    """Return at least so many distinct colours."""
    if count <= 9:
        # Matplotlib's usual colours, without the grey that would look neutral.
        return np.delete(mpl.colormaps["tab10"](np.arange(10)), 7, axis=0)[:, :3]
    # Steps of the golden angle keep neighbours in the list apart.
    steps = np.arange(count)
    hsv = np.column_stack([steps * 0.381966 % 1, 0.55 + 0.2 * (steps % 3), 0.9 - 0.15 * (steps % 2)])
    return np.asarray(mpl.colors.hsv_to_rgb(hsv))


def shortened(name: str, most: int) -> str:
    """Return the end of a name, in at most so many characters."""
    return name if len(name) <= most else "…" + name[1 - most :]


@contextmanager
def canvas(path: str | PathLike[str] | None, ax: Axes | None) -> Iterator[tuple[Figure, Axes]]:
    """Give a figure and axes to draw on, and afterwards save the figure if there is a path."""
    with mpl.rc_context(_STYLE):
        ax = ax or Picture((7.5, 6.2), layout="constrained").add_subplot()
        figure = ax.get_figure(root=True)
        assert figure is not None
        kind = "png" if path is None else Path(path).suffix.lower().removeprefix(".")
        if kind not in figure.canvas.get_supported_filetypes():
            raise ModelError(
                f"A picture's name must end in .png, .svg, .pdf or the like, and {path} does not"
            )
        yield figure, ax
        if path is not None:
            write_atomically(Path(path), _encoded(figure, kind))
