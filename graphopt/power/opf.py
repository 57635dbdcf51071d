"""AC optimal power flow as a graph, with a node for each bus."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from operator import sub
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from numpy.typing import ArrayLike

from ..errors import ModelError, SolveError
from ..graph import ModelGraph, Solution
from ..graph.store.components import load
from ..solvers.arrays import Floats
from ..solvers.process import paused_collection
from .case import Case, Cost, read_case
from .network import End, PowerNetwork
from .relaxations import in_case_terms, sentence
from .results import OPFResult
from .start import calm_voltages


class OPF:
    """Each node `graph["bus"][id]` has its voltage, its load and its generators.

    Links balance the buses' powers and limit the branches. Powers are per unit, and the objective in $/h.
    """

    def __init__(self, case: Case | str | PathLike[str]) -> None:
        self.case = case = case if isinstance(case, Case) else read_case(case)
        if len(case.costs) != len(case.generators) or not case.costs:
            raise ModelError(f"{case.name} has no generator costs, so it has no optimal power flow")
        self.network, self.graph = PowerNetwork(case), ModelGraph()
        with paused_collection:
            self._nodes = list(self.graph.add_nodes("bus", self.network.buses.index.tolist()).values())
            self._add_buses()
            #: The variables, in the order of the network's buses and of its generators.
            self.magnitudes, self.angles = (
                [getattr(node, name) for node in self._nodes] for name in ("magnitude", "angle")
            )
            units = list(
                zip(self.network.generator_buses.tolist(), self.network.generators.index, strict=True)
            )
            self.real_outputs, self.reactive_outputs = (
                [self._nodes[place].output[number, kind] for place, number in units] for kind in "PQ"
            )
            self._add_links()

    def set_loads(self, Pd: ArrayLike, Qd: ArrayLike) -> None:
        """In MW and MVAr, in the order of the network's buses or as a Series or a dictionary by bus."""
        loads = [self._by_bus(name, given) / self.case.base_mva for name, given in (("Pd", Pd), ("Qd", Qd))]
        for node, real, reactive in zip(self._nodes, *(row.tolist() for row in loads), strict=True):
            node.real_load.value, node.reactive_load.value = real, reactive

    def start_from(self, Vm: ArrayLike, Va: ArrayLike, Pg: ArrayLike, Qg: ArrayLike) -> None:
        """In the units and the order of a result's tables."""
        magnitudes, angles = self._by_bus("Vm", Vm), np.radians(self._by_bus("Va", Va))
        outputs = np.append(self._by_generator("Pg", Pg), self._by_generator("Qg", Qg)) / self.case.base_mva
        variables = self.magnitudes + self.angles + self.real_outputs + self.reactive_outputs
        load(variables, np.concatenate([magnitudes, angles, outputs]))

    def _by_bus(self, name: str, given: ArrayLike) -> Floats:
        return _numbers(name, self.network.by_bus(name, given), len(self.network.buses))

    def _by_generator(self, name: str, given: ArrayLike) -> Floats:
        return _numbers(name, self.network.by_generator(name, given), len(self.network.generators))

    def _add_buses(self) -> None:
        network, base = self.network, self.case.base_mva
        units = defaultdict(list)
        for place, unit in zip(
            network.generator_buses.tolist(), network.generators.itertuples(), strict=True
        ):
            units[place].append(unit)
        magnitudes, angles = (values.tolist() for values in calm_voltages(network))
        ratios = dict(zip(network.generators.index[network.tied], network.tied_ratios.tolist(), strict=True))
        bus: Any
        for place, (node, bus) in enumerate(zip(self._nodes, network.buses.itertuples(), strict=True)):
            node.magnitude = pyo.Var(bounds=(bus.Vmin, bus.Vmax), initialize=magnitudes[place])
            node.angle = pyo.Var(initialize=angles[place])
            if network.is_reference[place]:
                node.angle.fix(float(np.radians(bus.Va)))
            node.real_load = pyo.Param(mutable=True, within=pyo.Reals, initialize=bus.Pd / base)
            node.reactive_load = pyo.Param(mutable=True, within=pyo.Reals, initialize=bus.Qd / base)
            if units[place]:
                self._add_generators(node, units[place], ratios)

    def _add_generators(self, node: Any, units: list[Any], ratios: dict[int, float]) -> None:
        case, base = self.case, self.case.base_mva
        bounds = {(unit.Index, "P"): (unit.Pmin / base, unit.Pmax / base) for unit in units}
        bounds |= {(unit.Index, "Q"): (unit.Qmin / base, unit.Qmax / base) for unit in units}
        starts = {
            key: sum(pair) / 2 if np.isfinite(pair).all() else min(max(0.0, pair[0]), pair[1])
            for key, pair in bounds.items()
        }
        node.output = pyo.Var(list(bounds), bounds=bounds)
        node.output.set_values(starts, skip_validation=True)
        rows: list[Any] = []

        def priced(cost: Cost, power: Any) -> Any:
            if not cost.lines:
                return sum(
                    factor * power**degree if degree else factor
                    for degree, factor in enumerate(reversed(cost.coefficients))
                    if factor
                )
            if not hasattr(node, "piecewise_cost"):
                node.piecewise_cost = pyo.VarList()
            above = node.piecewise_cost.add()
            rows.extend(above - slope * power >= intercept for slope, intercept in cost.lines)
            return above

        total = 0
        for unit in units:
            for kind, costs in ("P", case.costs), ("Q", case.reactive_costs):
                total += priced(costs[unit.Index - 1], base * node.output[unit.Index, kind]) if costs else 0
            if unit.Index in ratios:
                rows.append(
                    node.output[unit.Index, "Q"] - ratios[unit.Index] * node.output[unit.Index, "P"] == 0
                )
        node.cost = pyo.Objective(expr=total)
        if rows:
            node.generation = pyo.Constraint(range(len(rows)), rule=dict(enumerate(rows)))

    def _add_links(self) -> None:
        network = self.network
        buses, numbers = network.buses.index.tolist(), network.branches.index.tolist()
        own, other = network.ends.ravel(), network.ends[::-1].ravel()
        magnitudes, angles = (np.fromiter(items, object) for items in (self.magnitudes, self.angles))
        #: The arguments of `_into_branch`, for the from ends and then the to ends.
        ends = [magnitudes[own], magnitudes[other], angles[own], angles[other]]
        ends += [part.ravel() for part in network.admittances]

        # A bus's shunt and its own share of each branch make one term.
        shunts = network.shunts + np.array(
            [np.bincount(own, part, len(buses)) for part in (ends[4], -ends[5])]
        )
        terms: list[Any] = []
        loads: dict[Any, Any] = {}
        for place, (kind, outputs, name) in enumerate(
            [("P", self.real_outputs, "real_load"), ("Q", self.reactive_outputs, "reactive_load")]
        ):
            keys = np.fromiter(((bus, kind) for bus in buses), object)
            terms += [
                (keys, lambda magnitude, drawn: drawn * magnitude**2, magnitudes, -shunts[place]),
                (keys[own], partial(_from_other_end, place), *ends[:4], *ends[6:]),
                (keys[network.generator_buses], lambda output: output, outputs),
            ]
            loads |= {key: getattr(node, name) for key, node in zip(keys, self._nodes, strict=True)}
        self.balances = list(self.graph.link_sums("balance", terms, equals=loads).values())

        ratings = np.tile(network.ratings, 2)
        keys, rated = (
            np.fromiter(((n, side) for side in ("from", "to") for n in numbers), object),
            ratings < np.inf,
        )
        # In units of the rating.
        columns = [part[rated] for part in ends[:4]] + [part[rated] / ratings[rated] for part in ends[4:]]
        self.graph.link_sums("rating", [(keys[rated], _apparent_square, *columns)], upper=1.0)

        limited = np.flatnonzero(np.isfinite(network.angle_limits).any(axis=0))
        chosen = network.branches.index[limited].tolist()
        least, most = (
            dict(zip(chosen, side.tolist(), strict=True)) for side in network.angle_limits[:, limited]
        )
        self.graph.link_sums(
            "angle", [(chosen, sub, *angles[network.ends[:, limited]])], lower=least, upper=most
        )

    def by_area(self) -> ModelGraph:
        """The graph with a subgraph for each area."""
        return self.graph.partition([f"area{area}" for area in self.network.buses["area"]])

    def solve(self, solver: Any = None, **options: Any) -> OPFResult:
        """It takes the arguments of `ModelGraph.solve`. An error names the case's limits to change."""
        try:
            solution = self.graph.solve(solver, **options)
        except SolveError as error:
            with suppress(SolveError, ModelError):
                # With no iterations, this is just what the error's own diagnosis found.
                if error.solution and len(table := self.relaxations_table(error.solution, max_iter=0)):
                    error.args = (sentence(table),)
            raise
        return self.result_of(solution)

    def relaxations_table(self, solution: Solution, **options: Any) -> pd.DataFrame:
        """`Solution.relaxations_table` for a failed solve of the graph, by the case's numbers and units."""
        buses = dict(zip((node.name for node in self._nodes), self.network.buses.index, strict=True))
        return in_case_terms(self.network, buses, solution.relaxations_table(**options))

    def result_of(self, solution: Solution) -> OPFResult:
        """For a solution of the graph, which may have been partitioned or added to."""
        prices = (
            solution.dual(self.balances).reshape(2, -1)
            if solution.has_duals
            else np.full((2, len(self._nodes)), np.nan)
        )
        values = map(solution.value, (self.magnitudes, self.angles, self.real_outputs, self.reactive_outputs))
        return OPFResult.of(self.network, solution, prices, *values)


def _into_branch(own: Any, other: Any, here: Any, there: Any, *admittances: Any) -> tuple[Any, Any]:
    """P and Q, from the magnitudes and the angles at this end and at the other."""
    product, difference = own * other, here - there
    return End(*admittances).power(own**2, product * pyo.cos(difference), product * pyo.sin(difference))


def _from_other_end(kind: int, own: Any, other: Any, here: Any, there: Any, g: Any, b: Any) -> Any:
    return -_into_branch(own, other, here, there, 0, 0, g, b)[kind]


def _apparent_square(*arguments: Any) -> Any:
    P, Q = _into_branch(*arguments)
    return P**2 + Q**2


def _numbers(name: str, given: ArrayLike, count: int) -> Floats:
    found = np.asarray(given, float)
    if found.shape != (count,) or not np.isfinite(found).all():
        raise ModelError(f"{name} must be {count} finite numbers")
    return found
