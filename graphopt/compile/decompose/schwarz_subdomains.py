"""The overlapping subproblems of Schwarz's method (Shin, Zavala and Anitescu), cut from the nodes' arrays.

Variables outside a subproblem are fixed. A link that leaves it is made elastic: its body c becomes c − e, and
the new variable e costs y·e + penalty·e²/2, where y is the link's multiplier. That is the link's augmented
Lagrangian, for any bounds.
"""

from dataclasses import replace

import numpy as np
import scipy

from ...solvers import Result, Solver, Status
from ...solvers.arrays import Bools, Floats, Ints, distinct, positions
from ...solvers.comm import Communicator
from ...solvers.interface import SOLVED
from ...solvers.monitor import Monitor
from ...solvers.nlp import Units
from ...solvers.schwarz import SchwarzErrors
from ..blocks.compiled import CompiledGraph
from ..blocks.conflicts import crossed_bounds, lift_constant_rows
from ..blocks.link_duals import with_links
from ..expressions.shapes import Shape, Terms
from ..reading.model_arrays import Cutout, ModelArrays, ModelStructure
from ..reading.nodes import Nodes
from ..reading.read import ScalingFactors
from .whole_graph import WholeGraph

# A subproblem gets this many iterations. One that needs more is better widened.
_MOST_ITERATIONS = 300
#: The term −e. In a shape, ~i is input i, and i is the result of step i.
_MINUS = Shape((("neg", ~0),), (0,), 1)
#: The term y·e + h·e², whose inputs are e, y and h, which is half the penalty.
_PRICE = Shape((("*", ~1, ~0), (("**", 2.0), ~0), ("*", ~2, 1), ("+", 0, 2)), (3,), 3)


class Subdomains:
    """This cuts the nodes into overlapping subproblems, and solves this rank's share of them."""

    def __init__(self, nodes: Nodes, inner: Solver, comm: Communicator) -> None:
        self._nodes, self._inner, self._comm = nodes, inner, comm
        source, arrays, structure = nodes.source, nodes.source.arrays, nodes.source.arrays.structure
        source.check_continuous()
        source.check_numbers()
        free, rows = np.flatnonzero(arrays.lower < arrays.upper), np.arange(structure.n_rows)
        frozen = Cutout(structure, free, positions(free, structure.n_variables), rows, rows).of(arrays)
        conflicts = [*crossed_bounds(source), *lift_constant_rows(frozen, source, rows, np.zeros(1, int))[1]]
        self.conflict = next(iter(conflicts), None)
        self._whole = WholeGraph(source)

        # The edges are the links, and then the terms of the objectives that belong to no node.
        n_edges, ends, edges = nodes.end_of_links - nodes.first_link, [np.empty(0, int)], [np.empty(0, int)]
        for item in frozen.structure.terms:
            edge, costed = item.rows[0] - nodes.first_link, item.rows[0] >= nodes.end_of_links
            edge[costed], n_edges = n_edges + np.arange(costed.sum()), n_edges + int(costed.sum())
            chosen = (item.leaves < len(free)) & (edge >= 0)
            ends.append(nodes.node_of[free[item.leaves[chosen]]])
            edges.append(np.broadcast_to(edge, chosen.shape)[chosen])
        places = np.concatenate(edges), np.concatenate(ends)
        #: It has a row for each edge, and a column for each node.
        self.incidence = scipy.sparse.csr_array(
            (np.ones(len(places[0])), places), (n_edges, len(nodes.sizes))
        )
        self._links = self.incidence[: nodes.end_of_links - nodes.first_link]

    @property
    def units(self) -> Units:
        return self._whole.units

    def assign(self, labels: Ints) -> None:
        """Give each node its part. A link is in that of its first node."""
        self._labels, links = labels, self._links
        self._link_labels = np.where(
            np.diff(links.indptr) > 0, np.append(labels[links.indices], -1)[links.indptr[:-1]], -1
        )
        self._sizes: list[int] = []

    def growth(self, overlap: int) -> float:
        """Return the widened parts' total size, as a multiple of the graph's number of nodes."""
        widened = (self._widened(self._labels == part, overlap) for part in np.unique(self._labels))
        return sum(float(inside.mean()) for inside in widened)

    def cover(self, overlap: int, penalty: float) -> bool:
        """Widen the parts by so many links, and build this rank's subproblems.

        Returns:
            Whether widening has reached its end, so that the one subproblem is now the whole graph.
        """
        parts = np.unique(self._labels).tolist()
        insides = [self._widened(self._labels == part, overlap) for part in parts]
        sizes, before = [int(inside.sum()) for inside in insides], self._sizes
        self._sizes, nodes = sizes, self._nodes
        whole = sizes == before or max(sizes) == len(self._labels)
        if whole:
            self.assign(np.zeros(len(self._labels), int))
            parts, insides = [0], [np.ones(len(self._labels), bool)]
        of_rows = np.concatenate([self._labels[nodes.node_of_row], self._link_labels])
        penalties = penalty * self.units.objective / self.units.rows**2
        #: This rank's subproblems, each with the variables and the rows that it has the last word on.
        self._mine = [
            (
                _Subproblem(nodes, self._links, inside, penalties),
                self._labels[nodes.node_of] == part,
                np.flatnonzero(of_rows == part),
            )
            for part, inside in list(zip(parts, insides, strict=True))[self._comm.rank :: self._comm.size]
        ]
        self._patience = np.inf if whole else _MOST_ITERATIONS
        return whole

    def _widened(self, inside: Bools, distance: int) -> Bools:
        """Mark the nodes that are at most so many edges from those inside."""
        for _ in range(distance):
            before, inside = inside, inside | (np.asarray(self.incidence.T @ (self.incidence @ inside)) > 0)
            if np.array_equal(before, inside):
                break
        return inside

    def start(self) -> tuple[Floats, Floats]:
        """Return the first values and multipliers."""
        arrays = self._nodes.source.arrays
        x = np.clip(np.nan_to_num(arrays.initial_values), arrays.lower, arrays.upper)[:, 0]
        return x, np.zeros(arrays.structure.n_rows)

    def sweep(self, x: Floats, y: Floats) -> Result:
        """Solve every subproblem from the values x and multipliers y, and join their own parts."""
        arrays = self._nodes.source.arrays
        x = np.clip(x, arrays.lower[:, 0], arrays.upper[:, 0])
        new_x, new_y = np.zeros(len(x)), np.zeros(len(y))
        if self.conflict:
            return Result(Status.INFEASIBLE, x, y)
        results = []
        for problem, variables, rows in self._mine:
            result = problem.solve(x, y, self._inner, min(self._inner.max_iter, self._patience))
            new_x[variables], new_y[rows] = result.x[variables], result.multipliers[rows]
            results.append((result.status, result.detail))
        results = [item for part in self._comm.gather(results) for item in part]
        status, detail = next((item for item in results if item[0] not in SOLVED), results[0])
        return Result(status, self._comm.add_up(new_x), self._comm.add_up(new_y), detail=detail)

    def measure(self, x: Floats, y: Floats, tolerance: float) -> SchwarzErrors:
        return self._whole.measure(x, y, tolerance)

    def confirm(self, claim: Result) -> Result:
        return self._whole.confirm(claim, self._inner)


class _Subproblem:
    """One widened part. Its variables are its nodes', those outside that it reads, and the elastic ones."""

    def __init__(self, nodes: Nodes, links: scipy.sparse.csr_array, inside: Bools, penalties: Floats) -> None:
        source, structure = nodes.source, nodes.source.arrays.structure
        own, touched = inside[nodes.node_of], links @ inside > 0
        chosen = np.concatenate(
            [inside[nodes.node_of_row], touched, np.ones(structure.n_rows - nodes.end_of_links, bool)]
        )
        is_own = np.append(own, np.zeros(structure.n_constants, bool))
        terms = []
        for item in structure.terms:
            # Of an objective that spans nodes, only the terms that read this part's variables matter.
            matters = (item.rows[0] < nodes.end_of_links) | is_own[item.leaves].any(axis=0)
            terms.append(item.take(np.flatnonzero(chosen[item.rows[0]] & matters)))
        used = distinct(np.flatnonzero(own), *(item.leaves for item in terms))
        variables, data, literals = np.split(
            used, np.searchsorted(used, np.cumsum([structure.n_variables, structure.n_data]))
        )
        self._own, self._outside = variables[own[variables]], variables[~own[variables]]
        self._variables, self._data = np.append(self._own, self._outside), data - structure.n_variables
        self._rows = np.flatnonzero(chosen)
        self._elastic = nodes.first_link + np.flatnonzero(touched & (links @ ~inside > 0))

        # The new leaves are: n variables, k elastic ones, their k multipliers, the data, the literals, and
        # half of each penalty. The m rows are followed by one for the elastic variables' cost.
        n, m, k = len(variables), len(self._rows), len(self._elastic)
        leaves, places = np.empty(len(is_own), int), positions(self._rows, structure.n_rows)
        leaves[self._variables], leaves[data] = np.arange(n), n + 2 * k + np.arange(len(data))
        leaves[literals], half = n + 2 * k + len(data) + np.arange(len(literals)), len(used) + 2 * k
        elastic = n + np.arange(k)
        terms = [item.renumber(leaves, places) for item in terms]
        terms.append(Terms(_MINUS, elastic[None], places[None, self._elastic]))
        terms.append(Terms(_PRICE, np.array([elastic, elastic + k, half + np.arange(k)]), np.full((1, k), m)))
        numbers = np.append(
            structure.literals[literals - structure.n_variables - structure.n_data],
            penalties[self._elastic] / 2,
        )
        self._structure = ModelStructure(
            [item for item in terms if item.rows.size], n + k, k + len(data), m + 1, numbers
        )

        # What is not on one of its nodes makes a last node.
        node_at, count = positions(np.flatnonzero(inside), len(inside)), int(inside.sum())
        scales = source.scales and ScalingFactors(
            _padded(source.scales.variables[self._variables], k, 1.0),
            _padded(source.scales.rows[self._rows], 1, 1.0),
        )
        self._whole = source.arrays
        self._nodes = Nodes(
            replace(
                source,
                variables=[source.variables[index] for index in self._variables.tolist()],
                rows=[source.rows[index] for index in self._rows.tolist()],
                is_objective=np.append(source.is_objective[self._rows], True),
                scales=scales,
            ),
            {},
            np.append(node_at[nodes.node_of[self._own]], np.full(n + k - len(self._own), count)),
            node_at[nodes.node_of_row[chosen[: nodes.first_link]]],
            np.append(nodes.sizes[inside], k),
            int(chosen[: nodes.end_of_links].sum()),
            np.append(nodes.has_literal_bounds[self._rows], True),
        )
        self._compiled: CompiledGraph | None = None
        #: The values, the multipliers and the solver's analysis from the last sweep, for a warm start.
        self._last: tuple[Floats, list[Floats], object] | None = None

    def solve(self, x: Floats, y: Floats, solver: Solver, max_iter: float) -> Result:
        """Solve with the rest of the graph held at x and y. The result has the graph's variables and rows."""
        whole, k, outside = self._whole, len(self._elastic), slice(len(self._own), len(self._variables))
        # Where the graph gives no initial value and none has been found, the solver chooses one.
        is_unknown = np.isnan(whole.initial_values[:, 0]) & ~y.any()
        initial_values = np.where(is_unknown, np.nan, x)[self._variables, None]
        arrays = ModelArrays(
            self._structure,
            self._last[0] if self._last else _padded(initial_values, k, 0.0),
            _padded(whole.lower[self._variables], k, -np.inf),
            _padded(whole.upper[self._variables], k, np.inf),
            _padded(whole.row_lower[self._rows], 1, -np.inf),
            _padded(whole.row_upper[self._rows], 1, np.inf),
            np.concatenate([y[self._elastic, None], whole.data[self._data]]),
        )
        arrays.lower[outside] = arrays.upper[outside] = x[self._outside, None]
        nodes = replace(self._nodes, source=replace(self._nodes.source, arrays=arrays))
        compiled = self._compiled = CompiledGraph(nodes, [], Communicator(), self._compiled)
        if self._last:
            compiled.nlp.multipliers = compiled.solver_multipliers(self._last[1])
            compiled.nlp.analysis = self._last[2]
        result = compiled.solve(solver, Monitor(compiled.comm, max_iter, solver.time_limit))
        values, multipliers = compiled.values(result.x), compiled.multipliers(result.multipliers)
        self._last = (values[0], multipliers, result.analysis) if result.status in SOLVED else None
        new_x, new_y = np.zeros(len(x)), np.zeros(len(y))
        new_x[self._own] = values[0][: len(self._own), 0]
        new_y[self._rows] = with_links(compiled, values, multipliers).rows[0][:-1, 0]
        new_y[self._rows[self._nodes.source.is_objective[:-1]]] = 0.0
        return Result(result.status, new_x, new_y, detail=compiled.conflict or result.detail)


def _padded(column: Floats, count: int, value: float) -> Floats:
    return np.concatenate([column, np.full((count, 1), value)])
