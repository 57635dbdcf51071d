"""A graph's limits, their sizes, and which of them a point breaks.

A *quantity* is a variable or a row. Each matrix here has a source's variables above its rows, and a column
for each lane. Lists have one item for each source: this rank's groups of scenarios, and then the nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...compile.blocks.compiled import CompiledGraph
from ...compile.reading.model_arrays import ModelArrays
from ...compile.reading.nodes import Nodes
from ...compile.reading.read import Source
from ...compile.reading.template import Group
from ...solvers.arrays import Bools, Floats, Ints
from ...solvers.check.conditioning import conditioning_at, first_point, jacobian_entries
from ...solvers.check.optimality import TOLERANCE, Judgement, allowed_violations
from ...solvers.check.units import find_units
from ...solvers.comm import Communicator
from ...solvers.nlp import Point
from ...solvers.start import starting_point


class Breaches(NamedTuple):
    """The limits of one source that a point breaks. Each array has an entry for each."""

    quantities: Ints
    lanes: Ints
    #: "lower", "upper" or "equal".
    sides: NDArray[np.str_]
    limits: Floats
    values: Floats
    #: The distance between those two, as a share of the size that it was judged by.
    shares: Floats


class Start(NamedTuple):
    """Where a solve starts, and what that shows of the model's units."""

    values: list[Floats]
    #: The size that each quantity has by nature.
    sizes: list[Floats]


@dataclass(frozen=True, eq=False)
class GraphLimits:
    """A graph's numbers as one solve read them. Every member is collective."""

    nodes: Nodes
    groups: Sequence[Group]
    comm: Communicator

    @property
    def sources(self) -> list[Source]:
        return [*(group.source for group in self.groups), self.nodes.source]

    def with_sources(self, sources: Sequence[Source]) -> GraphLimits:
        groups = [replace(group, source=source) for group, source in zip(self.groups, sources, strict=False)]
        return GraphLimits(replace(self.nodes, source=sources[-1]), groups, self.comm)

    def violations(self, values: list[Floats]) -> list[Breaches]:
        """Return the limits that the check of a solver's answer counts as violated at this point."""
        compiled = self._continuous()
        point = Point(compiled.nlp, compiled.solver_values(values))
        judgement = Judgement(point, None, conditioning_at(first_point(compiled.nlp)).sizes)
        of_variables = compiled.values(judgement.sizes, change=True)
        of_rows = compiled.multipliers(judgement.row_sizes, of_objectives=0.0)
        found = []
        for source, x, variables, rows in zip(self.sources, values, of_variables, of_rows, strict=True):
            # The check does not see fixed variables, or the links that merge two variables.
            sizes = np.fmax(np.vstack([variables, rows]), _term_sizes(source.arrays, x, np.abs(x)))
            found.append(breaches(source, x, (sizes, sizes), allowed_violations(sizes, TOLERANCE)))
        return found

    @cached_property
    def start(self) -> Start:
        """The solver's first point, with the size that each quantity has there."""
        compiled = self._continuous()
        point = Point(nlp := compiled.nlp, starting_point(nlp))
        n_shared = nlp.n_border_variables, nlp.n_border_constraints
        units = find_units(point, jacobian_entries(point), n_shared)
        values, sizes = compiled.values(point.x), []
        fitted = compiled.values(units.variables, change=True), compiled.multipliers(units.rows)
        for source, x, variables, rows in zip(self.sources, values, *fitted, strict=True):
            terms = _term_sizes(source.arrays, x, np.where(x == 0, variables, np.abs(x)))
            # A row that is flat at the start shows no terms.
            guesses = np.vstack([variables, rows])
            sizes.append(np.where(terms > 0, terms, np.where(guesses > 0, guesses, 1.0)))
        return Start(values, sizes)

    def _continuous(self) -> CompiledGraph:
        """Compile the graph with its integers as real numbers, which is enough to measure it."""
        graph = self.with_sources([replace(source, integers=np.empty(0, int)) for source in self.sources])
        return CompiledGraph(graph.nodes, graph.groups, self.comm)


def limits_of(arrays: ModelArrays) -> tuple[Floats, Floats]:
    """Return the lower and the upper limit of each quantity."""
    return np.vstack([arrays.lower, arrays.row_lower]), np.vstack([arrays.upper, arrays.row_upper])


def fixed_quantities(arrays: ModelArrays) -> Bools:
    """Mark the quantities that are fixed variables, or variables whose bounds leave them no room."""
    return np.vstack([arrays.lower >= arrays.upper, np.zeros(arrays.row_lower.shape, bool)])


def breaches(source: Source, x: Floats, sizes: tuple[Floats, Floats], allowed: Floats) -> Breaches:
    """Return the quantities that miss their limits at x by more than is `allowed`, or that are undefined.

    `sizes` has the sizes by which the lower limits are judged, and those for the upper ones.
    """
    (lower, upper), values = limits_of(source.arrays), np.vstack([x, source.arrays.rows_at(x)])
    is_met = (lower - allowed <= values) & (values <= upper + allowed)
    at = np.nonzero(~is_met & (np.isfinite(lower) | np.isfinite(upper)))
    lower, upper, values = lower[at], upper[at], values[at]
    is_below = (values < lower) | (upper == np.inf)
    limits = np.where(is_below, lower, upper)
    sides = np.where(lower == upper, "equal", np.where(is_below, "lower", "upper"))
    shares = np.abs(values - limits) / np.where(is_below, sizes[0][at], sizes[1][at])
    return Breaches(at[0], at[1], sides, limits, values, shares)


def _term_sizes(arrays: ModelArrays, x: Floats, sizes: Floats) -> Floats:
    """Return the variables' `sizes`, above those of the rows' terms at x. What is not finite counts as 0."""
    model, parts = arrays.structure.model, []
    for lanes, inputs in arrays.in_chunks(x):
        slopes, rows = (
            np.nan_to_num(np.abs(matrix), posinf=0.0)
            for matrix in (model.jacobian(inputs), model.values(inputs)[:-1])
        )
        columns = np.ascontiguousarray(sizes[:, lanes])
        parts.append(rows + model.jacobian_product.times(slopes, columns, model.n_rows))
    return np.vstack([sizes, np.hstack(parts)])
