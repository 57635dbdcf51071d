"""Finds few limits to relax, and by how much, so that a graph becomes feasible.

The elastic program minimises the sum of the limits' relative changes. It is then solved again with each price
divided by the last change, which favours a few large changes over many small ones (Candès, Wakin and Boyd,
2008). Last, a deletion filter drops the members that a small set can do without. The point that it ends at
meets the relaxed limits, so they are enough. Fewer may be too: the search is a heuristic, and in a nonconvex
model each solve is local.
"""

from dataclasses import dataclass

import numpy as np

from ...compile.blocks.aliases import Aliases
from ...compile.blocks.compiled import CompiledGraph
from ...compile.decompose.linear_program import LinearGraph
from ...compile.reading.read import Source
from ...errors import ModelError, SolveError
from ...solvers import HighsSolver, Result, Solver, Status, clock
from ...solvers.arrays import Bools, Floats
from ...solvers.check.optimality import TOLERANCE, allowed_violations
from ...solvers.interface import SOLVED
from ...solvers.ipm.driver import interior_point
from ...solvers.kkt.schur import SchurSystem
from ...solvers.monitor import Monitor
from ...solvers.nlp import BlockNLP
from ...solvers.start import starting_point
from .elastic import ElasticSource, elastic_graph
from .limits import Breaches, GraphLimits, breaches, fixed_quantities, limits_of

# A limit below this share of its quantity's natural size stands for zero, and is measured by that size.
_ZERO = 1e-6
# A limit beyond this multiple of that size stands for none.
_IDLE = 1e9
# A barrier μ opens each limit by about μ / price of its size. At a low price the first iterates would stray
# far outside the bounds, where models often have roots that mean nothing.
_PRICE = 10.0
# Equations and signs are mostly laws rather than choices, so they cost this much more than other limits.
_PRICE_OF_LAWS = 10.0
# Prices differ by up to this share. Otherwise an interior point would relax each of two equal limits by half.
_TIE_BREAK = 0.02
# Each reweighting costs a whole solve, and the deletion filter goes on from where these stop.
_MOST_REWEIGHTINGS = 2
# In those, this share of the mean change is added to each, so that a limit that held has a finite price.
_SMOOTHING = 0.1
# Each member of a set of up to this size is worth a solve that tries to do without it.
_MOST_DELETIONS = 8
# That solve raises its price by this factor. A ban could make the solve infeasible, and so slow.
_PROHIBITIVE = 300.0


@dataclass
class Budget:
    """The work that is left for some elastic solves together."""

    #: With integer variables, these are nodes of the search tree.
    iterations: int
    #: When to stop, by `clock.now`.
    deadline: float = np.inf


class _MonotoneSolver(Solver):
    """An interior-point run whose barrier only falls. An adaptive one may rise, and open all limits wide."""

    def solve(self, nlp: BlockNLP, monitor: Monitor) -> Result:
        kkt = SchurSystem(nlp, "auto")
        return interior_point(nlp, kkt, starting_point(nlp), self.tol, monitor, np.inf, adaptive=False)


class _Limits:
    """This says which of a source's limits may give way. Its matrices are by side, quantity and lane.

    Attributes:
        sizes: What a change of each limit is measured against.
        is_open: Whether the limit may move at all.
        is_law: Whether it is an equation or a variable's bound of zero. Those are mostly laws of nature.
    """

    def __init__(self, source: Source, natural: Floats, chosen: Bools) -> None:
        limits, n = np.array(limits_of(source.arrays)), len(source.variables)
        (lower, upper), magnitudes = limits, np.abs(limits)
        is_variable = (np.arange(len(lower)) < n)[:, None]
        is_zero = magnitudes <= _ZERO * natural
        self.sizes: Floats = np.where(is_zero | np.isinf(limits), natural, magnitudes)
        is_binary = np.zeros(lower.shape, bool)
        is_binary[source.integers] = ((lower >= 0) & (upper <= 1))[source.integers]
        is_settled = fixed_quantities(source.arrays) | is_binary
        self.is_open: Bools = chosen[:, None] & ~is_settled & (magnitudes < _IDLE * natural)
        self.is_law: Bools = (lower == upper) | (is_variable & is_zero)


def least_relaxation(
    graph: GraphLimits, starts: list[Floats], chosen: list[Bools], budget: Budget, spare_laws: bool
) -> list[Breaches]:
    """Return the limits to relax, for each source. It is collective.

    Args:
        graph: The graph's numbers.
        starts: The variables' starting values, for each source.
        chosen: The quantities whose limits may move, for each source.
        budget: The work that is allowed. What is used is taken off it.
        spare_laws: Whether equations and variables' bounds of zero give way only if the others cannot help.

    Raises:
        SolveError: If no relaxation was found.
    """
    chosen = [flags.copy() for flags in chosen]
    # With an elastic variable, such a link would no longer merge its two variables.
    chosen[-1][len(starts[-1]) + Aliases(graph.nodes).rows] = False
    limits = list(map(_Limits, graph.sources, graph.start.sizes, chosen, strict=True))
    failure = ""
    for with_laws in (False, True) if spare_laws else (True,):
        sizes = [np.where(each.is_open & (with_laws | ~each.is_law), each.sizes, 0.0) for each in limits]
        parts = [
            ElasticSource(*each, not with_laws) for each in zip(graph.sources, starts, sizes, strict=True)
        ]
        prices = [_first_prices(each, _PRICE_OF_LAWS if spare_laws else 1.0) for each in limits]
        search = _Search(graph, parts, limits, prices, budget)
        if found := search.fewest():
            return found
        failure = search.failure
    raise SolveError(f"No relaxation was found. {failure}.")


class _Search:
    """This solves one elastic program again and again, at prices that lead to fewer relaxed limits."""

    def __init__(
        self,
        graph: GraphLimits,
        parts: list[ElasticSource],
        limits: list[_Limits],
        prices: list[Floats],
        budget: Budget,
    ) -> None:
        self._graph, self._parts, self._limits, self._budget = graph, parts, limits, budget
        self._prices = prices
        self._compiled: CompiledGraph | None = None
        #: Why the last solve gave no point.
        self.failure = ""

    def fewest(self) -> list[Breaches] | None:
        """Return the smallest set of limits that is found, or None if even the first solve fails."""
        if (best := self._relaxation(self._prices)) is None:
            return None
        for _ in range(_MOST_REWEIGHTINGS):
            if count_of(self._graph, best) <= 1 or not (fewer := self._fewer(best, self._reweighted(best))):
                break
            best = fewer
        # Try to do without each limit in turn, from the one that moves least.
        needed = 0
        while needed < (count := count_of(self._graph, best)) and 1 < count <= _MOST_DELETIONS:
            if fewer := self._fewer(best, self._without(best, needed)):
                best = fewer
            else:
                needed += 1
        return best

    def _fewer(self, best: list[Breaches], prices: list[Floats]) -> list[Breaches] | None:
        """Return the relaxation at these prices if it moves fewer limits than the best, or else None."""
        found = self._relaxation(prices)
        return found if found and count_of(self._graph, found) < count_of(self._graph, best) else None

    def _reweighted(self, found: list[Breaches]) -> list[Floats]:
        """Return the first prices, each divided by its limit's last change as a share of the mean change."""
        mean = total(self._graph, [float(each.shares.sum()) for each in found]) / count_of(self._graph, found)
        prices = [matrix / _SMOOTHING for matrix in self._prices]
        for matrix, each in zip(prices, found, strict=True):
            matrix[each.quantities, each.lanes] *= _SMOOTHING / (each.shares / mean + _SMOOTHING)
        return prices

    def _without(self, found: list[Breaches], place: int) -> list[Floats]:
        """Return prices that favour the limits that were found, except the one at this place by change."""
        of_groups = self._graph.comm.gather([share for each in found[:-1] for share in each.shares])
        left_out = np.sort(np.concatenate([*of_groups, found[-1].shares]))[place]
        prices = [_PROHIBITIVE * matrix for matrix in self._prices]
        for matrix, each in zip(prices, found, strict=True):
            matrix[each.quantities, each.lanes] /= np.where(each.shares == left_out, 1.0, _PROHIBITIVE)
        return prices

    def _relaxation(self, prices: list[Floats]) -> list[Breaches] | None:
        values = self._solved(prices)
        return None if values is None else self._breaches(values)

    def _breaches(self, values: list[Floats]) -> list[Breaches]:
        """Return the limits that gave way. Elastic variables are relative to their limits, in any units."""
        graph, found, own = self._graph, [], []
        least = allowed_violations(np.ones(1), TOLERANCE)
        for source, part, limits, matrix in zip(
            graph.sources, self._parts, self._limits, values, strict=True
        ):
            (x, openings), (lower, upper) = part.split(matrix), limits.sizes
            allowed = np.where(openings > least, least * np.minimum(lower, upper), np.inf)
            found.append(breaches(source, x, (lower, upper), allowed))
            own.append(x)
        # A model may miss by less than that, and still by more than its answers may.
        return found if count_of(graph, found) else graph.violations(own)

    def _solved(self, prices: list[Floats]) -> list[Floats] | None:
        """Solve at these prices, and return the values. If that fails, `failure` says why."""
        budget, comm = self._budget, self._graph.comm
        # A solve that goes astray must leave some work for the next.
        iterations, seconds = budget.iterations // 2, max(0.0, budget.deadline - clock.now())
        if comm.any(iterations <= 0 or seconds == 0):
            self.failure = "The iterations or the time ran out"
            return None
        graph = elastic_graph(self._graph, self._parts, prices)
        program: CompiledGraph | LinearGraph
        if comm.any(any(len(source.integers) for source in graph.sources)):
            if comm.size > 1:
                raise ModelError("With integer variables, a relaxation needs a solve by HighsSolver")
            program = LinearGraph(graph.nodes, graph.groups, comm)
        else:
            program = self._compiled = CompiledGraph(graph.nodes, graph.groups, comm, self._compiled)
        if program.conflict:
            self.failure = program.conflict
            return None
        monitor = Monitor(comm, iterations, seconds)
        with comm.ending_all(), monitor.running():
            if isinstance(program, LinearGraph):
                solver = HighsSolver(time_limit=seconds, mip_max_nodes=iterations)
                result = solver.solve(program.program, None, verbose=False)
            else:
                result = program.solve(_MonotoneSolver(), monitor)
        if comm.any(monitor.interrupted) or result.status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        budget.iterations -= min(result.iterations, iterations)
        self.failure = f"The elastic program ended as {result.status}"
        return program.values(result.x) if result.status in SOLVED else None


def _first_prices(limits: _Limits, price_of_laws: float) -> Floats:
    """Return the price of each quantity's limits, before any reweighting."""
    is_law = (limits.is_law | ~limits.is_open).all(axis=0)
    # Multiples of the golden ratio spread evenly, and are the same on any number of ranks.
    spread = np.arange(len(is_law))[:, None] * (5**0.5 - 1) / 2 % 1
    prices: Floats = _PRICE * np.where(is_law, price_of_laws, 1.0) * (1 + _TIE_BREAK * spread)
    return prices


def total(graph: GraphLimits, by_source: list[float]) -> float:
    """Add up a figure over the groups of all ranks, and the nodes, which every rank has."""
    return graph.comm.sum(sum(by_source[:-1])) + by_source[-1]


def count_of(graph: GraphLimits, found: list[Breaches]) -> int:
    """Count the limits on all ranks together."""
    return int(total(graph, [len(each.shares) for each in found]))
