"""AC optimal power flow as a graph, with a node for each bus."""

from collections import defaultdict
from os import PathLike
from typing import Any

import numpy as np
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.common.gc_manager import PauseGC

from ..errors import ModelError
from ..graph import ModelGraph
from ..solvers.arrays import Floats
from .case import Case, Cost, read_case
from .network import End, Network
from .results import OPFResult


class OPF:
    """Each node `graph["bus"][id]` has its voltage, its generators, and the power into its branches.

    Those powers are tied to the voltages by links. All are per unit, and the objective is in $/h.
    """

    def __init__(self, case: Case | str | PathLike[str]) -> None:
        self.case = case = case if isinstance(case, Case) else read_case(case)
        if len(case.costs) != len(case.generators) or not case.costs:
            raise ModelError(f"{case.name} has no generator costs, so it has no optimal power flow")
        self.network, self.graph = Network(case), ModelGraph()
        with PauseGC():
            self._nodes = list(self.graph.add_nodes("bus", self.network.buses.index.tolist()).values())
            self._add_buses()
            self._add_branches()
        #: The variables, in the order of the network's buses and of its generators.
        self.magnitudes, self.angles = (
            [getattr(node, name) for node in self._nodes] for name in ("magnitude", "angle")
        )
        units = list(zip(self.network.generator_buses.tolist(), self.network.generators.index, strict=True))
        self.real_outputs, self.reactive_outputs = (
            [self._nodes[place].output[number, kind] for place, number in units] for kind in "PQ"
        )

    def set_loads(self, Pd: ArrayLike, Qd: ArrayLike) -> None:
        """In MW and MVAr, in the order of the network's buses."""
        loads = [
            _numbers(name, given, len(self._nodes)) / self.case.base_mva
            for name, given in (("Pd", Pd), ("Qd", Qd))
        ]
        for node, real, reactive in zip(self._nodes, *(row.tolist() for row in loads), strict=True):
            node.load["P"], node.load["Q"] = real, reactive

    def start_from(self, Vm: ArrayLike, Va: ArrayLike, Pg: ArrayLike, Qg: ArrayLike) -> None:
        """In the units and the order of a result's tables."""
        network, base, n_buses, n_units = (
            self.network,
            self.case.base_mva,
            len(self._nodes),
            len(self.real_outputs),
        )
        magnitudes, angles = _numbers("Vm", Vm, n_buses), np.radians(_numbers("Va", Va, n_buses))
        outputs = np.append(_numbers("Pg", Pg, n_units), _numbers("Qg", Qg, n_units)) / base
        flows = [
            self._nodes[place].flow[number, kind]
            for kind in "PQ"
            for places in network.ends.tolist()
            for place, number in zip(places, network.branches.index, strict=True)
        ]
        variables = self.magnitudes + self.angles + self.real_outputs + self.reactive_outputs + flows
        values = np.concatenate(
            [
                magnitudes,
                angles,
                outputs,
                np.ravel(network.admittances.powers(magnitudes, angles, network.ends)),
            ]
        )
        for variable, value in zip(variables, values.tolist(), strict=True):
            if not variable.fixed:
                variable.set_value(value, skip_validation=True)

    def _add_buses(self) -> None:
        network, base = self.network, self.case.base_mva
        units, ends = defaultdict(list), defaultdict(list)
        for place, unit in zip(
            network.generator_buses.tolist(), network.generators.itertuples(), strict=True
        ):
            units[place].append(unit)
        for number, rating, *places in zip(
            network.branches.index, network.ratings.tolist(), *network.ends.tolist(), strict=True
        ):
            for place in places:
                ends[place].append((number, rating))
        references = np.radians(network.buses["Va"].to_numpy())[network.is_reference]
        starts = np.zeros(network.islands.max() + 1)
        starts[network.islands[network.is_reference]] = references
        bus: Any
        for place, (node, bus) in enumerate(zip(self._nodes, network.buses.itertuples(), strict=True)):
            node.magnitude = pyo.Var(
                bounds=(bus.Vmin, bus.Vmax), initialize=min(max(1.0, bus.Vmin), bus.Vmax)
            )
            node.angle = pyo.Var(initialize=float(starts[network.islands[place]]))
            if network.is_reference[place]:
                node.angle.fix(float(np.radians(bus.Va)))
            node.load = pyo.Param("PQ", mutable=True, initialize={"P": bus.Pd / base, "Q": bus.Qd / base})
            node.flow = pyo.Var(
                [(number, kind) for number, _ in ends[place] for kind in "PQ"], initialize=0.0
            )
            surplus = {kind: -sum(node.flow[number, kind] for number, _ in ends[place]) for kind in "PQ"}
            for kind, shunt in ("P", -bus.Gs), ("Q", bus.Bs):
                surplus[kind] += shunt / base * node.magnitude**2 if shunt or not ends[place] else 0
            if units[place]:
                self._add_generators(node, units[place])
                surplus = {
                    kind: sum(node.output[unit.Index, kind] for unit in units[place]) + surplus[kind]
                    for kind in "PQ"
                }
            node.balance = pyo.Constraint(
                "PQ", rule={kind: surplus[kind] == node.load[kind] for kind in "PQ"}
            )
            limits = {
                number: node.flow[number, "P"] ** 2 + node.flow[number, "Q"] ** 2 <= rating**2
                for number, rating in ends[place]
                if rating < np.inf
            }
            node.rating = pyo.Constraint(list(limits), rule=limits)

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

    def _add_branches(self) -> None:
        network, flows, angles = self.network, {}, {}
        admittances = np.array(network.admittances).transpose(2, 1, 0).tolist()
        for number, places, ends, limits in zip(
            network.branches.index,
            network.ends.T.tolist(),
            admittances,
            network.angle_limits.T.tolist(),
            strict=True,
        ):
            first, second = (self._nodes[place] for place in places)
            product, difference = first.magnitude * second.magnitude, first.angle - second.angle
            real, imaginary = product * pyo.cos(difference), product * pyo.sin(difference)
            for side, node, end, sine in (
                ("from", first, ends[0], imaginary),
                ("to", second, ends[1], -imaginary),
            ):
                for kind, power in zip("PQ", End(*end).power(node.magnitude**2, real, sine), strict=True):
                    flows[number, side, kind] = power - node.flow[number, kind] == 0
            if limits != [-np.inf, np.inf]:
                angles[number] = (limits[0], difference, limits[1])
        self.graph.link(flows, name="flow")
        self.graph.link(angles, name="angle")

    def by_area(self) -> ModelGraph:
        """The graph with a subgraph for each area."""
        return self.graph.partition([f"area{area}" for area in self.network.buses["area"]])

    def solve(self, solver: Any = None, **options: Any) -> OPFResult:
        """It takes the arguments of `ModelGraph.solve`."""
        return OPFResult.of(self.network, self.graph, self.graph.solve(solver, **options))


def _numbers(name: str, given: ArrayLike, count: int) -> Floats:
    if (found := np.asarray(given, float)).shape != (count,) or not np.isfinite(found).all():
        raise ModelError(f"{name} must be {count} finite numbers")
    return found
