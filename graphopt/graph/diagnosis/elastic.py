"""The elastic program of a graph, in which limits may give way at a price:

    min Σ price × e   s.t.   lower − size × e ≤ quantity ≤ upper + size × e,   e ≥ 0

Each limit has its own e in each scenario, so the program has the graph's blocks, and is solved as it is.
A variable's bounds become a row. The model's objective is left out.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...compile.expressions.shapes import Shape, Terms
from ...compile.reading.model_arrays import ModelArrays, ModelStructure
from ...compile.reading.nodes import Nodes
from ...compile.reading.read import ScalingFactors, Source
from ...solvers.arrays import Bools, Floats, Ints, positions
from ...solvers.nlp import excess
from .limits import GraphLimits, limits_of

# The terms a and a × b. In a shape, ~i is input i.
_COPY = Shape((), (~0,), 1)
_PRODUCT = Shape((("*", ~0, ~1),), (0,), 2)


class ElasticSource:
    """One source with elastic variables after its own, and with new rows before its own.

    The new rows are the objective and then the variables' bounds. They come first since links come last.

    Args:
        source: The nodes, or a group of scenarios.
        start: The starting values of the source's variables.
        sizes: By side (lower, upper), quantity and lane. A limit whose size is zero does not give way.
        keeps_signs: Whether a variable that its bounds keep on one side of zero must stay there.
    """

    def __init__(self, source: Source, start: Floats, sizes: Floats, keeps_signs: bool) -> None:
        arrays, n = source.arrays, len(start)
        self._source = source
        #: The side and the quantity that each elastic variable serves.
        self.sides, self.quantities = np.nonzero(sizes.any(axis=2))
        self._slopes = sizes[self.sides, self.quantities] * np.where(self.sides, -1.0, 1.0)[:, None]
        #: The variables whose bounds become rows.
        self.bounded = np.unique(self.quantities[self.quantities < n])
        self._gives_way = below, above = sizes[:, :n] > 0
        floor = np.where(keeps_signs & (arrays.lower > 0), 0.0, -np.inf)
        ceiling = np.where(keeps_signs & (arrays.upper < 0), 0.0, np.inf)
        self._bounds = np.where(below, floor, arrays.lower), np.where(above, ceiling, arrays.upper)
        # The elastic variables start by taking up the violations.
        missed = excess(np.vstack([start, arrays.rows_at(start)]), *limits_of(arrays))[self.quantities]
        self._start = np.vstack([start, np.nan_to_num(-missed / self._slopes, posinf=0.0).clip(min=0.0)])
        self._new_rows = 1 + len(self.bounded)
        self._structure, self._is_objective = self._extended(arrays.structure)

    def _extended(self, old: ModelStructure) -> tuple[ModelStructure, Bools]:
        """Return the elastic structure, and which of its rows are objectives.

        Its data begin with the elastic variables' slopes, and then their prices.
        """
        n, count, was_objective = old.n_variables, len(self.quantities), self._source.is_objective
        leaves = np.append(np.arange(n), n + 3 * count + np.arange(old.n_constants))
        rows = self._new_rows + np.arange(old.n_rows)
        kept = [item.take(np.flatnonzero(~was_objective[item.rows].all(axis=0))) for item in old.terms]
        # An objective that shares a subexpression with a constraint stays, as a row with no limits.
        is_objective = was_objective.copy()
        for item in kept:
            is_objective[item.rows] = False
        row_of = np.append(1 + positions(self.bounded, n), rows)
        elastic = n + np.arange(count)
        terms = [
            *(item.renumber(leaves, rows) for item in kept),
            # Each bounded variable in its new row, slope × e in the row that e serves, and the objective.
            Terms(_COPY, self.bounded[None], row_of[self.bounded][None]),
            Terms(_PRODUCT, np.array([elastic, elastic + count]), row_of[self.quantities][None]),
            Terms(_PRODUCT, np.array([elastic, elastic + 2 * count]), np.zeros((1, count), int)),
        ]
        structure = replace(
            old,
            terms=[item for item in terms if item.rows.size],
            n_variables=n + count,
            n_data=old.n_data + 2 * count,
            n_rows=old.n_rows + self._new_rows,
        )
        return structure, np.append(np.arange(self._new_rows) == 0, is_objective)

    def priced(self, prices: Floats) -> Source:
        """Return the elastic program's source for these prices, which are by quantity and lane."""
        source, arrays, bounded = self._source, self._source.arrays, self.bounded
        (below, above), ones = self._gives_way, np.ones(self._slopes.shape)
        no_limit = np.full((1, arrays.lanes), np.inf)
        elastic = ModelArrays(
            self._structure,
            self._start,
            np.vstack([self._bounds[0], 0 * ones]),
            np.vstack([self._bounds[1], np.inf * ones]),
            np.vstack([-no_limit, np.where(below, arrays.lower, -np.inf)[bounded], arrays.row_lower]),
            np.vstack([no_limit, np.where(above, arrays.upper, np.inf)[bounded], arrays.row_upper]),
            np.vstack([self._slopes, prices[self.quantities], arrays.data]),
        )
        components = [*source.variables, *source.rows]
        return replace(
            source,
            arrays=elastic,
            variables=[*source.variables, *(components[place] for place in self.quantities.tolist())],
            rows=[None, *(components[place] for place in bounded.tolist()), *source.rows],
            is_objective=self._is_objective,
            scales=source.scales and self._scales(source.scales),
        )

    def split(self, values: Floats) -> tuple[Floats, Floats]:
        """Divide a solution into the source's own variables, and the sum of each quantity's elastic ones."""
        n = len(self._source.variables)
        openings = np.zeros((n + len(self._source.rows), values.shape[1]))
        np.add.at(openings, self.quantities, values[n:])
        return values[:n], openings

    def _scales(self, given: ScalingFactors) -> ScalingFactors:
        """Extend the user's scaling factors to the new variables and rows. The objective's is dropped."""
        rows = np.where(self._source.is_objective[:, None], 1.0, given.rows)
        return ScalingFactors(
            np.vstack([given.variables, np.ones((len(self.quantities), 1))]),
            np.vstack([[[1.0]], given.variables[self.bounded], rows]),
        )


def elastic_graph(graph: GraphLimits, parts: Sequence[ElasticSource], prices: list[Floats]) -> GraphLimits:
    """Return the whole elastic program. A new variable or row goes on the node of the limit it serves."""
    elastic = graph.with_sources(list(map(ElasticSource.priced, parts, prices, strict=True)))
    nodes, part = graph.nodes, parts[-1]
    owners = np.append(nodes.node_of, _nodes_of_rows(nodes))
    of_variables, of_rows = owners[part.quantities], owners[part.bounded]
    extended = replace(
        elastic.nodes,
        node_of=np.append(nodes.node_of, of_variables),
        node_of_row=np.concatenate([[0], of_rows, nodes.node_of_row]),
        sizes=nodes.sizes + np.bincount(np.append(of_variables, of_rows), minlength=len(nodes.sizes)),
        end_of_links=nodes.end_of_links + 1 + len(of_rows),
        has_literal_bounds=np.append(np.zeros(1 + len(of_rows), bool), nodes.has_literal_bounds),
    )
    return replace(elastic, nodes=extended)


def _nodes_of_rows(nodes: Nodes) -> Ints:
    """Return each row's node. A link counts as on the last node that it reads."""
    structure = nodes.source.arrays.structure
    of_leaves = np.append(nodes.node_of, np.zeros(structure.n_constants, int))
    owners = np.zeros(structure.n_rows, int)
    for item in structure.terms:
        last = of_leaves[item.leaves].max(axis=0)
        np.maximum.at(owners, item.rows, np.broadcast_to(last, item.rows.shape))
    owners[: nodes.first_link] = nodes.node_of_row
    return owners
