"""Capacity planning of a looped gas network under uncertain demand. The data is synthetic and dimensionless.

The first stage books the capacity of 31 pipes and 3 sources. A scenario has a day and a night, each with its
flows, pressures, supplies and unserved demands, and a limit on each source's total.
"""

import casadi as ca
import networkx as nx
import numpy as np
import pyomo.environ as pyo
from two_stage import TwoStage, ranges

_GRID = nx.convert_node_labels_to_integers(nx.grid_2d_graph(4, 5))
PIPES, JUNCTIONS = list(_GRID.edges), list(_GRID)
SOURCES, GAS_PRICES = (0, 9, 17), (1.0, 1.3, 1.6)
CUSTOMERS = [junction for junction in JUNCTIONS if junction not in SOURCES]
PERIODS = range(2)
CONTRACT, SHORTAGE_PRICE = 9.0, 6.0
#: By name, the size in a period, the start and the bounds.
OPERATION = {
    "flow": (len(PIPES), 0.0, -np.inf, np.inf),
    "pressure": (len(JUNCTIONS), 1.5, 1.0, 2.0),
    "supply": (len(SOURCES), 1.0, 0.0, np.inf),
    "unserved": (len(CUSTOMERS), 0.1, 0.0, np.inf),
}


def friction(flow, sqrt):
    """Weymouth's q |q|, made smooth at zero."""
    return flow * sqrt(flow**2 + 0.01)


def supply_cost(price, supply, pressure):
    """The gas and its compression. The fixed part pins the pressures' level when a source is idle."""
    return price * supply + 0.3 * (supply + 0.5) * pressure**2


def shortage_cost(unserved):
    return SHORTAGE_PRICE * (unserved + unserved**2)


class Network(TwoStage):
    def __init__(self, scenarios=1000, seed=0):
        rng = np.random.default_rng(seed)
        self.resistance = rng.uniform(0.2, 0.6, len(PIPES)).tolist()
        self.prices = rng.uniform(0.1, 0.3, len(PIPES) + len(SOURCES)).tolist()
        usual = np.outer([1.0, 0.6], rng.uniform(0.3, 0.9, len(CUSTOMERS)))
        weather = rng.lognormal(0, 0.15, (scenarios, 1, 1))
        self.data = {"demand": usual * weather * rng.lognormal(0, 0.2, (scenarios, *usual.shape))}
        self.first = ranges((len(self.prices), 2.0, 0.1, 10.0))
        self.own = ranges(*((size * len(PERIODS), *rest) for size, *rest in OPERATION.values()))

    def first_cost(self, x):
        return sum(price * x[i] for i, price in enumerate(self.prices))

    def add_scenario(self, block, x, demand):
        for name, (size, start, *bounds) in OPERATION.items():
            block.add_component(
                name, pyo.Var(range(size * len(PERIODS)), initialize=start, bounds=tuple(bounds))
            )
        block.rows = rows = pyo.ConstraintList()
        costs = []
        for period in PERIODS:
            flows, pressure, supplies, shortages = (
                [block.component(name)[period * size + i] for i in range(size)]
                for name, (size, *_) in OPERATION.items()
            )
            inflows = [[] for _ in JUNCTIONS]
            for pipe, ((a, b), flow) in enumerate(zip(PIPES, flows, strict=True)):
                rows.add(
                    (
                        pressure[a] ** 2
                        - pressure[b] ** 2
                        - self.resistance[pipe] * friction(flow, pyo.sqrt),
                        0,
                    )
                )
                rows.add((None, flow - x[pipe], 0))
                rows.add((None, -flow - x[pipe], 0))
                inflows[a].append(-flow)
                inflows[b].append(flow)
            for n, (junction, supply) in enumerate(zip(SOURCES, supplies, strict=True)):
                rows.add((None, supply - x[len(PIPES) + n], 0))
                rows.add((sum(inflows[junction]) + supply, 0))
                costs.append(supply_cost(GAS_PRICES[n], supply, pressure[junction]))
            for n, (junction, unserved) in enumerate(zip(CUSTOMERS, shortages, strict=True)):
                rows.add((sum(inflows[junction]) + unserved - demand[period, n], 0))
                costs.append(shortage_cost(unserved))
        for n in range(len(SOURCES)):
            rows.add((None, sum(block.supply[period * len(SOURCES) + n] for period in PERIODS), CONTRACT))
        return sum(costs)

    def casadi_scenario(self, x, y, demand):
        ends = np.cumsum([0, *(size * len(PERIODS) for size, *_ in OPERATION.values())]).tolist()
        flow, pressure, supply, unserved, demand = (
            ca.reshape(part, -1, len(PERIODS)) for part in (*ca.vertsplit(y, ends), demand)
        )
        incidence = ca.sparsify(ca.DM(nx.incidence_matrix(_GRID, oriented=True).toarray()))
        inflow, pipes, sources = incidence @ flow, x[: len(PIPES)], x[len(PIPES) :]
        rows = [
            (incidence.T @ pressure**2 + ca.DM(self.resistance) * friction(flow, ca.sqrt), 0, 0),
            (ca.vertcat(inflow[SOURCES, :] + supply, inflow[CUSTOMERS, :] + unserved - demand), 0, 0),
            (ca.vertcat(flow - pipes, -flow - pipes, supply - sources), -np.inf, 0),
            (ca.sum2(supply), -np.inf, CONTRACT),
        ]
        costs = ca.veccat(
            supply_cost(ca.DM(GAS_PRICES), supply, pressure[SOURCES, :]), shortage_cost(unserved)
        )
        return ca.sum1(costs), rows
