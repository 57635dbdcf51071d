"""The defence: the base case and a scenario for each outage, coupled through the dispatch.

A scenario holds its outage's worst limits, linearised in the dispatch, and pays for the largest excess.
"""

from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from ...errors import SolveError
from ...graph import Scenarios
from ...solvers import IpoptSolver, SchurSolver
from ...solvers.arrays import Floats, Ints
from ...solvers.interface import SOLVED
from ..flow.state import GridArrays
from ..opf import OPF
from ..results import OPFResult
from .aftermath import Aftermath
from .collapse import Collapse
from .flow import PowerFlow
from .verdicts import OutageRules

#: The limits of a scenario.
ROWS = 4
#: A step's time grows with its slopes, and a larger sample of outages than this allows gains next to nothing.
_MOST_SLOPES = 60_000
#: On a large network the base case takes most of the time, so a step still has room for this many outages.
_LEAST_CAPACITY = 200
#: How far a set point moves, per unit, when a real power moves by its whole range.
_VOLTAGE_RANGE = 0.2
#: A step takes 20 to 60 iterations. One that crawls is given up, and a shorter one is tried.
_MOST_ITERATIONS = 120


class DefenceStep(NamedTuple):
    """A dispatch that is feasible in the base case."""

    result: OPFResult
    cost: float
    flow: PowerFlow


class Defence:
    """It adds the node "dispatch" and the scenarios "outage" to an OPF's graph."""

    def __init__(self, opf: OPF, grid: GridArrays, rules: OutageRules) -> None:
        self._opf, self._grid, self._rules = opf, grid, rules
        least, most = grid.real_limits.T
        self._units = np.flatnonzero(most > least)
        self._buses = grid.sites
        self._ranges = np.concatenate(
            [
                np.minimum(most - least, opf.network.demand)[self._units],
                np.full(len(self._buses), _VOLTAGE_RANGE),
            ]
        )
        self.size = len(self._ranges)
        #: The most outages in one step.
        self.capacity = max(_MOST_SLOPES // (ROWS * self.size), _LEAST_CAPACITY)
        self._scenarios: Scenarios | None = None
        self._node: Any = None

    def rows(self, aftermath: Aftermath, reach: float) -> Floats:
        """For each of its worst limits, the excess and then its slopes by the dispatch."""
        limits = aftermath.worst(ROWS)
        rows = np.zeros((ROWS, 1 + self.size))
        rows[:, 0] = -1
        rows[: len(limits)] = np.column_stack(
            [aftermath.excesses[limits], self._slopes(aftermath, limits, reach)]
        )
        return rows

    def rows_short_of(self, collapse: Collapse, reach: float) -> Floats:
        """The last asks that the whole outage move the weakest voltage no more than its part does now."""
        rows = self.rows(collapse.aftermath, reach)
        rows[rows[:, 0] > 0, 0] += collapse.shortfall
        rows[-1] = 0
        rows[-1, 0] = collapse.shortfall
        if abs(collapse.slope) > 1e-6:
            rows[-1, 1:] = (
                self._slopes(collapse.aftermath, np.array([collapse.limit]), reach)[0] / collapse.slope
            )
        return rows

    def _slopes(self, aftermath: Aftermath, limits: Ints, reach: float) -> Floats:
        real, set_points = aftermath.by_dispatch(limits, reach)
        return np.hstack([real[:, self._units], set_points[:, self._buses]])

    def step_of(self, result: OPFResult, penalty: float = 0.0) -> DefenceStep:
        magnitudes, angles, outputs = result.point
        flow = PowerFlow(self._grid, self._rules, magnitudes, angles, np.split(outputs, 2)[0])
        return DefenceStep(result, result.objective - penalty, flow)

    def step(self, now: DefenceStep, rows: Floats, prices: Floats, reach: float, solver: Any) -> DefenceStep:
        """Minimise the cost and the priced excesses. Each set point may move by `reach` of its range."""
        dispatch = np.concatenate([now.flow.grid.real[self._units], now.flow.grid.set_points[self._buses]])
        scenarios = self._holding(len(rows))
        spare = len(scenarios) - len(rows)
        slopes, offsets = rows[:, :, 1:], rows[:, :, 0] - rows[:, :, 1:] @ dispatch
        scenarios.set_data(
            {
                "slopes": np.pad(slopes, ((0, spare), (0, 0), (0, 0))),
                "offsets": np.pad(offsets, ((0, spare), (0, 0)), constant_values=-1),
                "excess": np.pad(np.maximum(rows[:, :, 0].max(axis=1), 0), (0, spare)) + 0.01,
            }
        )
        prices = np.pad(prices, (0, spare), constant_values=prices.mean())
        scenarios.set_weights(prices)
        for variable, value, move in zip(
            self._node.point.values(), dispatch, reach * self._ranges, strict=True
        ):
            variable.bounds = float(value - move), float(value + move)
            variable.set_value(float(value))
        self._opf.start_at(now.result.point)
        # A step may well fail, and the search has no use for a diagnosis.
        has_callback = isinstance(solver, SchurSolver | IpoptSolver)
        callback = (lambda progress: progress.iteration >= _MOST_ITERATIONS) if has_callback else None
        solution = self._opf.graph.solve(solver, check=False, callback=callback)
        if solution.status not in SOLVED:
            raise SolveError(solution.message, solution)
        return self.step_of(
            self._opf.result_of(solution), float(prices @ solution.value(scenarios["excess"]))
        )

    def _holding(self, count: int) -> Scenarios:
        """The set is kept while its size fits, since another has to be compiled."""
        graph, places = self._opf.graph, range(self.size)
        if self._node is None:
            self._node = graph.add_node("dispatch")
            self._node.point = pyo.Var(places)
            shared = [self._opf.outputs[unit] for unit in self._units]
            shared += [self._opf.magnitudes[bus] for bus in self._buses]
            graph.link(self._node.point[place] == shared[place] for place in places)
        if self._scenarios is not None:
            if count <= len(self._scenarios) <= 3 * count + 32:
                return self._scenarios
            graph.remove(self._scenarios)
        outage = pyo.ConcreteModel()
        outage.point, outage.excess = pyo.Var(places), pyo.Var(bounds=(0, None))
        outage.slopes = pyo.Param(range(ROWS), places, mutable=True, initialize=0.0)
        outage.offsets = pyo.Param(range(ROWS), mutable=True, initialize=0.0)
        outage.limits = pyo.Constraint(
            range(ROWS),
            rule=lambda m, row: (
                m.offsets[row] + sum(m.slopes[row, at] * m.point[at] for at in places) <= m.excess
            ),
        )
        outage.penalty = pyo.Objective(expr=outage.excess)
        self._scenarios = graph.add_scenarios(
            "outage",
            outage,
            links={"point": self._node.point},
            count=min(count + count // 4 + 4, self.capacity),
        )
        return self._scenarios
