"""One period of stochastic dispatch: a case with thousands of first-stage variables.

Each unit is scheduled a day ahead. Once the wind is known, units depart from their schedules at a price, wind
is spilled and load is shed, so that each bus balances within the lines' limits. The network is lossless, with
all voltages at 1. Powers are per unit and angles in radians.

    python -m graphopt.models.dispatch [BUSES [SCENARIOS]]
"""

from dataclasses import dataclass
from typing import Annotated, Any

import networkx as nx
import numpy as np
import pyomo.environ as pyo
import typer
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist

from graphopt import ModelError, ModelGraph
from graphopt.io import in_order
from graphopt.solvers import rank

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
SHEDDING_PRICE = 20.0


@dataclass(frozen=True)
class Grid:
    """A connected network. Bus 0 is the reference for angles."""

    load: Floats  # by bus
    ends: Ints  # by line, its two buses
    susceptance: Floats
    angle_limit: Floats
    unit_bus: Ints  # by unit
    capacity: Floats
    fuel_price: Floats  # a schedule s costs fuel_price s + curvature s²
    curvature: Floats
    deviation_price: Floats  # on (output − schedule)²
    farm_bus: Ints  # by wind farm

    def __post_init__(self) -> None:
        # Buses, lines, units and farms go by their numbers from 0, so a Series is put in that order.
        for name, given in vars(self).items():
            axes = [range(len(given)), *[None] * (name == "ends")]
            object.__setattr__(self, name, in_order(given, f"The grid's {name}", *axes))
        for names in (
            ("ends", "susceptance", "angle_limit"),
            ("unit_bus", "capacity", "fuel_price", "curvature", "deviation_price"),
        ):
            if len(set(lengths := [len(getattr(self, name)) for name in names])) > 1:
                raise ModelError(f"The grid's {', '.join(names)} must be equally long, not {lengths}")

    @property
    def short_buses(self) -> list[int]:
        """The buses whose own units cannot meet their load. Shedding there makes any wind feasible."""
        own_capacity = np.bincount(self.unit_bus, self.capacity, len(self.load))
        return [int(bus) for bus in np.flatnonzero(self.load > own_capacity)]


def synthetic_case(buses: int, scenarios: int, seed: int = 0) -> tuple[Grid, Floats]:
    """A planar grid with three units a bus, and correlated wind by scenario and farm."""
    rng = np.random.default_rng(seed)
    places = rng.random((buses, 2))
    ends = _mesh(places, round(1.57 * buses), rng)
    susceptance = rng.uniform(10, 30, len(ends))
    load = rng.uniform(0.2, 1.0, buses)
    unit_bus = np.repeat(np.arange(buses), 3)
    capacity = rng.uniform(0.1, 0.5, len(unit_bus))
    fuel_price, curvature, deviation_price = rng.uniform([1, 1, 2], [2, 3, 10], (len(unit_bus), 3)).T
    farm_bus = rng.choice(buses, max(1, buses // 10), replace=False)
    correlation = np.linalg.cholesky(np.exp(-cdist(places[farm_bus], places[farm_bus]) / 0.3))

    def winds(count: int) -> Floats:
        return np.asarray(3 / (1 + np.exp(0.5 - rng.normal(size=(count, len(farm_bus))) @ correlation.T)))

    # The limits follow the linearised flows of trial winds, so that a few percent bind at any size.
    injection = np.tile(-load, (30, 1))
    injection[:, farm_bus] += winds(len(injection))
    share = np.bincount(unit_bus, capacity) / capacity.sum()
    injection -= np.outer(injection.sum(axis=1), share)
    at: Floats = np.eye(buses, buses - 1, k=-1)  # without the reference bus
    incidence = at[ends[:, 0]] - at[ends[:, 1]]
    usual = abs(incidence @ np.linalg.solve(incidence.T * susceptance @ incidence, injection.T[1:]))
    weak = rng.random(len(ends)) < 0.06
    limit = np.where(weak, 0.6 * usual.mean(axis=1), 1.2 * usual.max(axis=1) + 0.02)
    grid = Grid(
        load, ends, susceptance, limit, unit_bus, capacity, fuel_price, curvature, deviation_price, farm_bus
    )
    return grid, winds(scenarios)


def _mesh(places: Floats, lines: int, rng: np.random.Generator) -> Ints:
    """The shortest tree over the places, and other sides of their triangulation, mostly short ones."""
    sides: nx.Graph[int] = nx.Graph()
    for corners in Delaunay(places).simplices.tolist():
        nx.add_cycle(sides, corners)
    for a, b, side in sides.edges(data=True):
        side["weight"] = np.linalg.norm(places[a] - places[b])
    tree = nx.minimum_spanning_tree(sides)
    others = [pair for pair in sides.edges if not tree.has_edge(*pair)]
    others.sort(key=lambda pair: sides.edges[pair]["weight"] * rng.uniform(1, 3))
    return np.array([*tree.edges, *others][:lines])


def real_time(grid: Grid) -> Any:
    """One scenario: the operation that follows the wind."""
    units, buses, lines, farms = (range(len(a)) for a in (grid.unit_bus, grid.load, grid.ends, grid.farm_bus))
    m = pyo.ConcreteModel()
    m.wind = pyo.Param(farms, mutable=True, initialize=1)
    m.schedule = pyo.Var(units, initialize=lambda _, u: grid.capacity[u] / 2)
    m.output = pyo.Var(
        units, initialize=lambda _, u: grid.capacity[u] / 2, bounds=lambda _, u: (0, grid.capacity[u])
    )
    m.angle = pyo.Var(buses, initialize=0)
    m.angle[0].fix()
    m.spill = pyo.Var(farms, initialize=0, bounds=lambda _, f: (0, m.wind[f]))
    m.shed = pyo.Var(grid.short_buses, initialize=0, bounds=lambda _, bus: (0, grid.load[bus]))

    across = [m.angle[a] - m.angle[b] for a, b in grid.ends]
    inflows = [[m.shed[bus]] if bus in m.shed else [] for bus in buses]
    for u, bus in enumerate(grid.unit_bus):
        inflows[bus].append(m.output[u])
    for f, bus in enumerate(grid.farm_bus):
        inflows[bus].append(m.wind[f] - m.spill[f])
    for line, (a, b) in enumerate(grid.ends):
        flow = grid.susceptance[line] * pyo.sin(across[line])
        inflows[a].append(-flow)
        inflows[b].append(flow)
    m.balance = pyo.Constraint(buses, rule=lambda _, bus: sum(inflows[bus]) == grid.load[bus])
    m.limit = pyo.Constraint(lines, rule=lambda _, n: (-grid.angle_limit[n], across[n], grid.angle_limit[n]))

    change = [m.output[u] - m.schedule[u] for u in units]
    m.cost = pyo.Objective(
        expr=sum(grid.deviation_price[u] * change[u] ** 2 + grid.fuel_price[u] * change[u] for u in units)
        + SHEDDING_PRICE * sum(m.shed.values())
    )
    return m


def graph(
    buses: int = 700, scenarios: int = 200, seed: int = 0, *, case: tuple[Grid, ArrayLike] | None = None
) -> ModelGraph:
    """The node "day_ahead" and the equally likely scenarios "real_time".

    The data is synthetic unless `case` gives a grid and its wind, by scenario and farm.
    """
    grid, wind = synthetic_case(buses, scenarios, seed) if case is None else case
    wind = np.asarray(in_order(wind, "The wind", range(len(grid.farm_bus))), float)
    units = range(len(grid.unit_bus))
    model = ModelGraph()
    ahead = model.add_node("day_ahead")
    ahead.schedule = schedule = pyo.Var(
        units, initialize=lambda _, u: grid.capacity[u] / 2, bounds=lambda _, u: (0, grid.capacity[u])
    )
    ahead.cover = pyo.Constraint(expr=sum(schedule.values()) >= np.sum(grid.load) - wind.mean(axis=0).sum())
    ahead.cost = pyo.Objective(
        expr=sum(grid.fuel_price[u] * schedule[u] + grid.curvature[u] * schedule[u] ** 2 for u in units)
    )
    weights = np.ones(len(wind)) / len(wind)
    model.add_scenarios(
        "real_time", real_time(grid), {"wind": wind}, {"schedule": schedule}, weights, copy=False
    )
    return model


def main(
    buses: Annotated[int, typer.Argument(min=6)] = 700, scenarios: Annotated[int, typer.Argument(min=1)] = 200
) -> None:
    model = graph(buses, scenarios)
    solution = model.solve()
    # Every rank takes part in reading a scenario set.
    spill, shed = (np.sum(solution.value(model.scenarios["real_time"][name])) for name in ("spill", "shed"))
    if rank() == 0:
        print(f"expected cost {solution.objective:.4f} on {buses} synthetic buses and {scenarios} scenarios")
        print(f"scheduled {np.sum(solution.value(model.nodes['day_ahead'].schedule)):.3f} p.u.")
        print(f"on average, spilled {spill / scenarios:.3f} and shed {shed / scenarios:.3f} p.u.")


if __name__ == "__main__":
    typer.run(main)
