"""A graph's outline and sizes, as text and as HTML."""

import html
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ...compile.reading.contents import Contents
from ...solvers.arrays import Ints
from .graph_data import GraphData
from .origins import follow_origins

_HEADINGS = "", "nodes", "links", "variables", "constraints"
#: A longer list of nodes, scenario sets or subgraphs is cut short.
_MOST_OF_A_KIND = 16
#: Deeper levels are shown only while the summary fits on a screen.
_MOST_LINES = 40


class Summary:
    """A graph's hierarchy, which prints as a table. Each line counts all that is below it."""

    def __init__(self, graph_data: GraphData) -> None:
        follow_origins(graph_data)
        #: The figures under `_HEADINGS` for each node, scenario set and graph, by its `id`.
        self._sizes: dict[int, Ints] = {}
        for _, each in reversed(list(graph_data.walk())):
            for node in each.nodes.values():
                held = Contents(node)
                self._sizes[id(node)] = np.array([1, 0, len(held.variables), len(held.constraints)])
            for scenarios in each.scenarios.values():
                held = Contents(scenarios.model(0))
                sizes = [1, len(scenarios.targets), len(held.variables), len(held.constraints)]
                self._sizes[id(scenarios)] = len(scenarios) * np.array(sizes)
            below = (*each.nodes.values(), *each.scenarios.values(), *each.subgraphs.values())
            self._sizes[id(each)] = sum(
                (self._sizes[id(item)] for item in below), np.array([0, len(each.links), 0, 0])
            )
        # Show as many levels as fit in full.
        lines = list(self._lines(graph_data.name or "graph", graph_data, 0, 1))
        for levels in range(2, _MOST_LINES):
            deeper = list(
                islice(self._lines(graph_data.name or "graph", graph_data, 0, levels), _MOST_LINES + 1)
            )
            if len(deeper) > _MOST_LINES or len(deeper) == len(lines):
                break
            lines = deeper
        self._rows = [_HEADINGS, *lines]
        del self._sizes

    def _line(self, name: str, sizes: Ints, depth: int) -> tuple[str, ...]:
        return "  " * depth + name, *(f"{size:,}" for size in sizes)

    def _lines(self, name: str, graph_data: GraphData, depth: int, levels: int) -> Iterator[tuple[str, ...]]:
        """Yield a graph's line, indented by `depth`, and those of so many `levels` below it."""
        yield self._line(name, self._sizes[id(graph_data)], depth)
        kinds = (
            ("nodes", graph_data.nodes),
            ("scenario sets", graph_data.scenarios),
            ("subgraphs", graph_data.subgraphs),
        )
        for kind, items in kinds if levels else ():
            shown = len(items) if depth or len(items) <= _MOST_OF_A_KIND else _MOST_OF_A_KIND // 2
            for key, item in islice(items.items(), shown):
                if isinstance(item, GraphData):
                    yield from self._lines(f"{key}/", item, depth + 1, levels - 1)
                else:
                    label = key if kind == "nodes" else f"{key} (scenarios)"
                    yield self._line(
                        label if item.active else f"{label} (inactive)", self._sizes[id(item)], depth + 1
                    )
            if rest := [self._sizes[id(item)] for item in islice(items.values(), shown, None)]:
                yield self._line(f"... {len(rest):,} more {kind}", np.sum(rest, axis=0), depth + 1)

    def __repr__(self) -> str:
        first, *widths = (max(map(len, column)) for column in zip(*self._rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)])
            for name, *cells in self._rows
        )

    def _repr_html_(self) -> str:
        rows = (
            f'<tr><{tag} style="text-align:left;white-space:pre">{html.escape(name)}</{tag}>'
            + "".join(f'<{tag} style="text-align:right">{cell}</{tag}>' for cell in cells)
            + "</tr>"
            for tag, (name, *cells) in zip(["th", *["td"] * (len(self._rows) - 1)], self._rows, strict=True)
        )
        return f"<table>{''.join(rows)}</table>"
