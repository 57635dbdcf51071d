"""AC optimal power flow as a graph, with a node for each bus."""

from collections import defaultdict
from contextlib import suppress
from itertools import compress
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from numpy.typing import ArrayLike
from pyomo.core.base.param import ScalarParam

from ..errors import ModelError, SolveError
from ..graph import ModelGraph, Solution
from ..graph.store.components import load
from ..solvers.arrays import Floats
from ..solvers.process import paused_collection
from .case import Case, as_case
from .equations import NetworkEquations, priced
from .network import PowerNetwork
from .relaxations import in_case_terms, sentence
from .results import OPFResult
from .sources import costs_of
from .start import calm_voltages, middle_outputs
from .tables import OperatingPoint, binding_limits, tables_of

#: Equal limits on a voltage that no source holds are moved this far apart. A diagnosis takes equal limits as
#: given, and would blame the loads.
_HAIR = 1e-8


class OPF:
    """The AC optimal power flow of a case, as a `ModelGraph` with a node for each bus.

    Each node `graph["bus"][id]` has its voltage, its load, its generators and its ends of DC lines. Links
    balance the buses' powers and limit the branches. Powers are per unit, and the objective is in $/h.
    The model is PGLib-OPF's, in polar voltages.

    Args:
        case: A `Case`, or the path of a MATPOWER file.

    Raises:
        ModelError: If the case cannot be read, or has no generator costs.
    """

    def __init__(self, case: Case | str | PathLike[str]) -> None:
        self.case = with_costs(case)
        self.network, self.graph = PowerNetwork(self.case), ModelGraph()
        with paused_collection:
            self._nodes = list(self.graph.add_nodes("bus", self.network.buses.index.tolist()).values())
            self._add_buses()
            #: The variables, in the order of the network's buses.
            self.magnitudes = [node.magnitude for node in self._nodes]
            self.angles = [node.angle for node in self._nodes]
            self._set_bus_data()
            #: The P of each of the network's sources, followed by the Q of each.
            self.outputs = self._added_sources()
            #: Those of the generators, in the order of their table.
            self.real_outputs, self.reactive_outputs = (
                self.outputs[start:][: len(self.network.generators)]
                for start in (0, len(self.network.sources))
            )
            self._add_links()

    def set_loads(self, Pd: ArrayLike, Qd: ArrayLike) -> None:
        """Change the loads. The next solve compiles nothing, and starts from the last one.

        Args:
            Pd, Qd: In MW and MVAr, in the order of `network.buses`, or as a Series or a dictionary by bus.

        Raises:
            ModelError: If a bus's load is missing or not finite.
        """
        loads = [self._by_bus(name, given) / self.case.base_mva for name, given in (("Pd", Pd), ("Qd", Qd))]
        for node, real, reactive in zip(self._nodes, *(row.tolist() for row in loads), strict=True):
            node.real_load.value, node.reactive_load.value = real, reactive

    def start_from(self, Vm: ArrayLike, Va: ArrayLike, Pg: ArrayLike, Qg: ArrayLike) -> None:
        """Set the point from which the next solve starts.

        Args:
            Vm, Va: The voltages by bus, per unit and in degrees, as in a result's table.
            Pg, Qg: The outputs by generator, in MW and MVAr.

        Raises:
            ModelError: If a value is missing or not finite.
        """
        magnitudes, angles = self._by_bus("Vm", Vm), np.radians(self._by_bus("Va", Va))
        outputs = np.append(self._by_generator("Pg", Pg), self._by_generator("Qg", Qg)) / self.case.base_mva
        variables = self.magnitudes + self.angles + self.real_outputs + self.reactive_outputs
        load(variables, np.concatenate([magnitudes, angles, outputs]))

    def start_at(self, point: OperatingPoint) -> None:
        """Start from an earlier result's `point`."""
        load(self.magnitudes + self.angles + self.outputs, np.concatenate(point))

    def _by_bus(self, name: str, given: ArrayLike) -> Floats:
        return _numbers(name, self.network.by_bus(name, given), len(self.network.buses))

    def _by_generator(self, name: str, given: ArrayLike) -> Floats:
        return _numbers(name, self.network.by_generator(name, given), len(self.network.generators))

    def _add_buses(self) -> None:
        """Give each node its voltage and its load. Numbers are set afterwards, which Pyomo does faster."""
        for node in self._nodes:
            for name in "magnitude", "angle":
                node.add_component(name, pyo.ScalarVar())
            for name in "real_load", "reactive_load":
                node.add_component(name, ScalarParam(mutable=True, within=pyo.Reals))

    def _set_bus_data(self) -> None:
        network, buses = self.network, self.network.buses
        load(self.magnitudes + self.angles, np.concatenate(calm_voltages(network)))
        self.set_loads(buses["Pd"].to_numpy(), buses["Qd"].to_numpy())
        least, most = buses["Vmin"].to_numpy(), buses["Vmax"].to_numpy()
        has_source = np.isin(np.arange(len(buses)), network.source_buses)
        most = most + _HAIR * ((least == most) & ~has_source)
        for magnitude, *bounds in zip(self.magnitudes, least.tolist(), most.tolist(), strict=True):
            magnitude.bounds = bounds
        for place in np.flatnonzero(network.is_reference).tolist():
            self.angles[place].fix(float(np.radians(buses["Va"].iloc[place])))

    def _added_sources(self) -> list[Any]:
        """A node's `output` is indexed by a generator and "P" or "Q", or by a DC line and such as "Pf"."""
        network, costs = self.network, costs_of(self.case, self.network.sources)
        labels = network.sources[["number", "end"]].to_numpy().tolist()
        keys = [(number, kind + end.strip("g")) for kind in "PQ" for number, end in labels]
        limits, starts = network.output_limits.T.tolist(), middle_outputs(network).tolist()
        at_bus, outputs = defaultdict(list), [None] * len(keys)
        for place, bus in enumerate(network.source_buses.tolist() * 2):
            at_bus[bus].append(place)
        for bus, places in at_bus.items():
            node, total = self._nodes[bus], 0
            bounds = {keys[place]: tuple(limits[place]) for place in places}
            node.output = pyo.Var(list(bounds), bounds=bounds)
            for place in places:
                outputs[place] = output = node.output[keys[place]]
                output.set_value(starts[place], skip_validation=True)
                total += priced(node, costs[place], self.case.base_mva * output)
            node.cost = pyo.Objective(expr=total)
        return outputs

    def _add_links(self) -> None:
        equations = NetworkEquations(self.network, self.magnitudes, self.angles, self.outputs)
        loads = {
            (bus, kind): getattr(node, name)
            for kind, name in (("P", "real_load"), ("Q", "reactive_load"))
            for bus, node in zip(self.network.buses.index.tolist(), self._nodes, strict=True)
        }
        self.balances = list(self.graph.link_sums("balance", equations.balances(), equals=loads).values())
        self._limits = {
            name: list(self.graph.link_sums(name, terms, lower=lower, upper=upper).values())
            for name, (terms, lower, upper) in equations.limits().items()
        }

    def by_area(self) -> ModelGraph:
        """Return a graph of the same nodes, with a subgraph for each of the case's areas."""
        return self.graph.partition([f"area{area}" for area in self.network.buses["area"]])

    def solve(self, solver: Any = None, **options: Any) -> OPFResult:
        """Find a local optimum.

        Args:
            solver, options: As for `ModelGraph.solve`.

        Returns:
            The voltages, the dispatch, the flows and the prices.

        Raises:
            SolveError: If the solve fails. For an infeasible case, it names the limits to change.
        """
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
        """Find limits of the case which, once changed, let the loads be served.

        Args:
            solution: A failed solve of the graph, such as a `SolveError`'s.
            options: As for `Solution.relaxations_table`.

        Returns:
            A table with the columns `element`, `number`, `column`, `limit`, `needed` and `unit`.
        """
        buses = dict(zip((node.name for node in self._nodes), self.network.buses.index, strict=True))
        return in_case_terms(self.network, buses, solution.relaxations_table(**options))

    def point_of(self, solution: Solution) -> OperatingPoint:
        """Return a solution's voltages and outputs as arrays."""
        return OperatingPoint(*map(solution.value, (self.magnitudes, self.angles, self.outputs)))

    def result_of(self, solution: Solution) -> OPFResult:
        """Return the tables for a solution of the graph, which may have been partitioned or added to."""
        point = self.point_of(solution)
        tables = tables_of(self.network, point)
        real, reactive = _duals(solution, self.balances).reshape(2, -1) / self.case.base_mva
        tables["buses"] = tables["buses"].assign(price=real, reactive_price=reactive)
        limits = binding_limits(self.network, point, self._shadow_prices(solution))
        return OPFResult(solution, limits=limits, point=point, **tables)

    def _shadow_prices(self, solution: Solution) -> Floats:
        """Return those that `binding_limits` takes, in $/h for each unit of the case's."""
        network, base = self.network, self.case.base_mva
        try:
            of_voltages, of_outputs = map(solution.reduced_cost, (self.magnitudes, self.outputs))
        except ModelError:
            # Only an optimum from one of graphopt's own solvers has them.
            of_voltages, of_outputs = (
                np.full(len(items), np.nan) for items in (self.magnitudes, self.outputs)
            )
        of_ratings, of_angles = np.zeros((2, len(network.branches)))
        rated, limited = network.ratings < np.inf, np.isfinite(network.angle_limits).any(axis=0)
        # A rating's rows are the squares of the flows at its two ends, in units of the rating.
        of_ends = _duals(solution, self._limits["rating"]).reshape(2, -1)
        of_ratings[rated] = 2 * of_ends.sum(axis=0) / network.ratings[rated]
        of_angles[limited] = np.radians(_duals(solution, self._limits["angle"]))
        of_curves = _duals(solution, self._limits["coupling"])[network.couplings.is_curve]
        of_powers = np.concatenate([of_outputs, of_curves, of_ratings]) / base
        return np.abs(np.concatenate([of_voltages, of_powers, of_angles]))


def with_costs(case: Case | str | PathLike[str]) -> Case:
    """Return a case that has an optimal power flow."""
    case = as_case(case)
    if len(case.costs) != len(case.generators) or not case.costs:
        raise ModelError(
            f"{case.name} has no generator costs, so it has no optimal power flow. "
            "`graphopt pf` runs its power flow"
        )
    return case


def _duals(solution: Solution, links: list[Any]) -> Floats:
    """Return NaN where the solver gave none. A link that the user has switched off has no price."""
    if not solution.has_duals:
        return np.full(len(links), np.nan)
    duals, active = np.zeros(len(links)), [link.active and link.parent_block() is not None for link in links]
    duals[active] = solution.dual(list(compress(links, active)))
    return duals


def _numbers(name: str, given: ArrayLike, count: int) -> Floats:
    found = np.asarray(given, float)
    if found.shape != (count,) or not np.isfinite(found).all():
        raise ModelError(f"{name} must be {count} finite numbers")
    return found
