"""AC optimal power flow as a graph, with a node for each bus."""

from collections import defaultdict
from os import PathLike
from typing import Any

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.common.gc_manager import PauseGC
from pyomo.core.expr import SumExpression

from ..errors import ModelError
from ..graph import ModelGraph, Solution
from ..solvers.arrays import Floats
from .case import Case, Cost, read_case
from .network import End, Network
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
        self.network, self.graph = Network(case), ModelGraph()
        with PauseGC():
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
        """In MW and MVAr, in the order of the network's buses."""
        loads = [
            _numbers(name, given, len(self._nodes)) / self.case.base_mva
            for name, given in (("Pd", Pd), ("Qd", Qd))
        ]
        for node, real, reactive in zip(self._nodes, *(row.tolist() for row in loads), strict=True):
            node.real_load.value, node.reactive_load.value = real, reactive

    def start_from(self, Vm: ArrayLike, Va: ArrayLike, Pg: ArrayLike, Qg: ArrayLike) -> None:
        """In the units and the order of a result's tables."""
        base, n_buses, n_units = self.case.base_mva, len(self._nodes), len(self.real_outputs)
        magnitudes, angles = _numbers("Vm", Vm, n_buses), np.radians(_numbers("Va", Va, n_buses))
        outputs = np.append(_numbers("Pg", Pg, n_units), _numbers("Qg", Qg, n_units)) / base
        variables = self.magnitudes + self.angles + self.real_outputs + self.reactive_outputs
        values = np.concatenate([magnitudes, angles, outputs])
        for variable, value in zip(variables, values.tolist(), strict=True):
            if not variable.fixed:
                variable.set_value(value, skip_validation=True)

    def _add_buses(self) -> None:
        network, base = self.network, self.case.base_mva
        units = defaultdict(list)
        for place, unit in zip(
            network.generator_buses.tolist(), network.generators.itertuples(), strict=True
        ):
            units[place].append(unit)
        magnitudes, angles = (values.tolist() for values in calm_voltages(network))
        bus: Any
        for place, (node, bus) in enumerate(zip(self._nodes, network.buses.itertuples(), strict=True)):
            node.magnitude = pyo.Var(bounds=(bus.Vmin, bus.Vmax), initialize=magnitudes[place])
            node.angle = pyo.Var(initialize=angles[place])
            if network.is_reference[place]:
                node.angle.fix(float(np.radians(bus.Va)))
            node.real_load = pyo.Param(mutable=True, within=pyo.Reals, initialize=bus.Pd / base)
            node.reactive_load = pyo.Param(mutable=True, within=pyo.Reals, initialize=bus.Qd / base)
            if units[place]:
                self._add_generators(node, units[place])

    def _add_generators(self, node: Any, units: list[Any]) -> None:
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
            # As in MATPOWER, a dispatchable load keeps its power factor.
            if unit.Pmin < 0 == unit.Pmax and (unit.Qmin == 0) != (unit.Qmax == 0):
                rows.append(
                    node.output[unit.Index, "Q"]
                    - (unit.Qmin + unit.Qmax) / unit.Pmin * node.output[unit.Index, "P"]
                    == 0
                )
        node.cost = pyo.Objective(expr=total)
        if rows:
            node.generation = pyo.Constraint(range(len(rows)), rule=dict(enumerate(rows)))

    def _add_links(self) -> None:
        network, ratings, differences = self.network, {}, {}
        magnitudes, angles = self.magnitudes, self.angles
        squares = [magnitude**2 for magnitude in magnitudes]
        # A bus's shunt and its own share of each branch make one term.
        shunts = network.buses[["Gs", "Bs"]].to_numpy().T / self.case.base_mva
        for total, own in zip(shunts, network.admittances[:2], strict=True):
            np.add.at(total, network.ends, own)
        #: By bus and kind: the terms of what leaves it.
        drawn = [
            [[part] for part in End(g, b, 0, 0).power(square, 0, 0)]
            for g, b, square in zip(*shunts.tolist(), squares, strict=True)
        ]
        admittances = np.array(network.admittances).transpose(2, 1, 0).tolist()
        for number, (first, second), ends, rating, limits in zip(
            network.branches.index,
            network.ends.T.tolist(),
            admittances,
            network.ratings.tolist(),
            network.angle_limits.T.tolist(),
            strict=True,
        ):
            # Both ends are written alike, so that buses of one degree compile as one.
            for side, place, other, end in ("to", second, first, ends[1]), ("from", first, second, ends[0]):
                product, difference = magnitudes[place] * magnitudes[other], angles[place] - angles[other]
                P, Q = End(*end).power(0, product * pyo.cos(difference), product * pyo.sin(difference))
                drawn[place][0].append(P)
                drawn[place][1].append(Q)
                if rating < np.inf:
                    own_P, own_Q = End(*end).power(squares[place], 0, 0)
                    ratings[number, side] = ((own_P + P) ** 2 + (own_Q + Q) ** 2) / rating**2 <= 1
            if limits != [-np.inf, np.inf]:
                differences[number] = (limits[0], difference, limits[1])
        for place, P, Q in zip(
            network.generator_buses.tolist(), self.real_outputs, self.reactive_outputs, strict=True
        ):
            drawn[place][0].append(-P)
            drawn[place][1].append(-Q)
        balances = {
            (number, kind): SumExpression(terms) == -load
            for number, node, both in zip(network.buses.index, self._nodes, drawn, strict=True)
            for kind, terms, load in zip("PQ", both, (node.real_load, node.reactive_load), strict=True)
        }
        self.balances = list(self.graph.link(balances, name="balance").values())
        self.graph.link(ratings, name="rating")
        self.graph.link(differences, name="angle")

    def by_area(self) -> ModelGraph:
        """The graph with a subgraph for each area."""
        return self.graph.partition([f"area{area}" for area in self.network.buses["area"]])

    def solve(self, solver: Any = None, **options: Any) -> OPFResult:
        """It takes the arguments of `ModelGraph.solve`."""
        return self.result_of(self.graph.solve(solver, **options))

    def result_of(self, solution: Solution) -> OPFResult:
        """For a solution of the graph, which may have been partitioned or added to."""
        prices = (
            -solution.dual(self.balances).reshape(-1, 2).T
            if solution.has_duals
            else np.full((2, len(self._nodes)), np.nan)
        )
        values = map(solution.value, (self.magnitudes, self.angles, self.real_outputs, self.reactive_outputs))
        return OPFResult.of(self.network, solution, prices, *values)


def _numbers(name: str, given: ArrayLike, count: int) -> Floats:
    if (found := np.asarray(given, float)).shape != (count,) or not np.isfinite(found).all():
        raise ModelError(f"{name} must be {count} finite numbers")
    return found
