"""One scenario's optimal power flow around a schedule, as a template."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from ...solvers.arrays import Floats
from ..equations import NetworkEquations, priced
from ..network import PowerNetwork
from ..sources import costs_of
from ..start import calm_voltages, middle_outputs
from .scenarios import ScenarioArrays


class Recourse:
    """Each scheduled generator stays within its ramp of the schedule, and renewables may be curtailed.

    So that every schedule has a recourse, load may be shed, and a generator may drop further than its ramp.
    Both cost `shed_price`, in $/MWh.
    """

    def __init__(
        self, network: PowerNetwork, scenarios: ScenarioArrays, ramps: pd.Series, shed_price: float
    ) -> None:
        self._network, self._scenarios = network, scenarios
        #: The places of the scheduled generators, of the renewable ones, and of the buses with load.
        self.scheduled = network.generators.index.get_indexer(ramps.index)
        self._renewables = network.generators.index.get_indexer(scenarios.available.columns)
        self.loaded = np.flatnonzero((scenarios.Pd > 0).any(axis=0))
        self.template = model = pyo.ConcreteModel()
        self._add_variables(model)
        self._add_network(model)
        base, units = network.case.base_mva, range(len(ramps))
        moves = (ramps.to_numpy() / base).tolist()
        model.schedule, model.dropped = pyo.Var(units), pyo.Var(units, bounds=(0, None), initialize=0.0)
        model.ramp = pyo.Constraint(
            units,
            rule=lambda m, at: (
                -moves[at],
                m.output[self.scheduled[at]] + m.dropped[at] - m.schedule[at],
                moves[at],
            ),
        )
        costs = zip(costs_of(network.case, network.sources), model.output.values(), strict=True)
        generation = sum(priced(model, cost, base * output) for cost, output in costs)
        model.cost = pyo.Objective(
            expr=generation + shed_price * base * (sum(model.shed.values()) + sum(model.dropped.values()))
        )

    def data(self) -> dict[str, Floats]:
        """Return the values of the template's parameters, with a row for each scenario."""
        scenarios, base = self._scenarios, self._network.case.base_mva
        real, reactive = scenarios.Pd[:, self.loaded], scenarios.Qd[:, self.loaded]
        available = scenarios.available.to_numpy() / base
        data = {
            "demand": np.hstack([scenarios.Pd, scenarios.Qd]) / base,
            "sheddable": real.clip(min=0) / base,
            "reactive_ratio": np.divide(reactive, real, out=np.zeros_like(real), where=real > 0),
            "available": available,
            "least": np.minimum(available, self._network.output_limits[0, self._renewables]),
        }
        return {name: rows for name, rows in data.items() if rows.size}

    def _add_variables(self, model: Any) -> None:
        network, (magnitudes, angles) = self._network, calm_voltages(self._network)
        model.magnitude = bounded(network.buses[["Vmin", "Vmax"]].to_numpy().T, magnitudes)
        model.angle = pyo.Var(range(len(angles)), initialize=dict(enumerate(angles.tolist())))
        for place in np.flatnonzero(network.is_reference).tolist():
            model.angle[place].fix(float(np.radians(network.buses["Va"].iloc[place])))
        model.output = bounded(network.output_limits, middle_outputs(network))
        model.least, model.available = (_parameters(len(self._renewables)) for _ in range(2))
        for at, place in enumerate(self._renewables.tolist()):
            model.output[place].bounds = model.least[at], model.available[at]
        model.demand = _parameters(2 * len(angles))
        model.sheddable, model.reactive_ratio = (_parameters(len(self.loaded)) for _ in range(2))
        model.shed = pyo.Var(
            range(len(self.loaded)), bounds=lambda m, at: (0, m.sheddable[at]), initialize=0.0
        )

    def _add_network(self, model: Any) -> None:
        variables = (list(component.values()) for component in (model.magnitude, model.angle, model.output))
        equations, n_buses = NetworkEquations(self._network, *variables), len(model.angle)
        left = list(_written_out(equations.balances()).values())
        for at, place in enumerate(self.loaded.tolist()):
            # A load that is shed keeps its power factor.
            left[place].append(model.shed[at])
            left[n_buses + place].append(model.reactive_ratio[at] * model.shed[at])
        model.balance = pyo.Constraint(range(len(left)), rule=lambda m, at: sum(left[at]) == m.demand[at])
        for name, (terms, lower, upper) in equations.limits().items():
            rows = {key: (lower[key], sum(parts), upper[key]) for key, parts in _written_out(terms).items()}
            model.add_component(f"{name}_limit", pyo.Constraint(list(rows), rule=rows))


def bounded(limits: Floats, starts: Floats) -> Any:
    """Return variables between these lower and upper limits."""
    bounds = dict(enumerate(map(tuple, limits.T.tolist())))
    return pyo.Var(
        range(len(starts)), bounds=bounds, initialize=dict(enumerate(starts.clip(*limits).tolist()))
    )


def _parameters(count: int) -> Any:
    return pyo.Param(range(count), mutable=True, within=pyo.Reals, initialize=0.0)


def _written_out(terms: list[Any]) -> dict[Any, list[Any]]:
    """Return the parts of each sum that `link_sums` would make. A template has no links."""
    parts = defaultdict(list)
    for keys, formula, *columns in terms:
        for key, *arguments in zip(keys, *(column.tolist() for column in columns), strict=True):
            parts[key].append(formula(*arguments))
    return parts
