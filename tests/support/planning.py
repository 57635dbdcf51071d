"""Two-stage plans for a DC power grid, whose scenarios pin the first stage with hard limits."""

from typing import NamedTuple

import numpy as np
import pyomo.environ as pyo

from graphopt import ModelGraph

SHORTAGE_PRICE = 500.0


class Grid(NamedTuple):
    """Per unit, with buses by their places."""

    loads: np.ndarray
    sites: np.ndarray
    capacities: np.ndarray
    prices: np.ndarray
    #: From and to, by line.
    ends: np.ndarray
    reactances: np.ndarray
    ratings: np.ndarray


def random_grid(n_buses, seed=0):
    """A ring with short chords, and a generator at every third bus."""
    rng, ring = np.random.default_rng(seed), np.arange(n_buses)
    starts = np.append(ring, ring[::2])
    spans = np.append(np.ones(n_buses, int), rng.integers(2, 9, len(ring[::2])))
    units = rng.uniform([0.6, 10], [1.6, 50], (len(ring[::3]), 2)).T
    lines = rng.uniform([0.02, 0.25], [0.2, 0.8], (len(starts), 2)).T
    ends = np.array([starts, (starts + spans) % n_buses])
    return Grid(rng.uniform(0.1, 0.4, n_buses), ring[::3], *units, ends, *lines)


def operation(grid):
    """One scenario: outputs, flows and shortages that balance every bus, as yet with no upper limits."""
    m, buses, lines = pyo.ConcreteModel(), range(len(grid.loads)), range(len(grid.ratings))
    m.demand = pyo.Param(buses, mutable=True, initialize=0)
    m.output = pyo.Var(range(len(grid.sites)), bounds=(0, None))
    m.shortage, m.angle, m.flow = pyo.Var(buses, bounds=(0, None)), pyo.Var(buses), pyo.Var(lines)
    m.angle[0].fix(0)
    supplies, m.physics = [[m.shortage[bus]] for bus in buses], pyo.ConstraintList()
    for unit, bus in enumerate(grid.sites):
        supplies[bus].append(m.output[unit])
    for line, (start, end) in enumerate(grid.ends.T.tolist()):
        m.physics.add(float(grid.reactances[line]) * m.flow[line] == m.angle[start] - m.angle[end])
        supplies[start].append(-m.flow[line])
        supplies[end].append(m.flow[line])
    m.balance = pyo.Constraint(buses, rule=lambda _, bus: sum(supplies[bus]) == m.demand[bus])
    fuel = pyo.sum_product(grid.prices.tolist(), m.output, index=m.output.index_set())
    m.cost = pyo.Objective(expr=fuel + SHORTAGE_PRICE * sum(m.shortage.values()))
    return m


def _with_scenarios(graph, grid, model, count, level, spread):
    """The loads rise and fall together, and in five regions."""
    rng, plan = np.random.default_rng(1), graph["plan"]
    regions = np.linspace(0, 5, len(grid.loads), endpoint=False).astype(int)
    changes = rng.uniform(-spread, spread, (count, 1)) + rng.uniform(-spread, spread, (count, 5))[:, regions]
    links = {shared.local_name: shared for shared in plan.component_objects(pyo.Var)}
    data = {"demand": grid.loads * (level + changes)}
    graph.add_scenarios("hour", model, data, links, np.full(count, 1 / count))
    return graph


def expansion(grid, count):
    """Enlarge any generator or line, for loads that have grown by a quarter."""
    graph, m = ModelGraph(), operation(grid)
    plan = graph.add_node("plan")
    for block in plan, m:
        block.more_output = pyo.Var(list(m.output), bounds=(0, None))
        block.more_flow = pyo.Var(list(m.flow), bounds=(0, None))
    plan.cost = pyo.Objective(expr=30 * sum(plan.more_output.values()) + 3 * sum(plan.more_flow.values()))
    m.limits = pyo.ConstraintList()
    for unit, capacity in enumerate(grid.capacities.tolist()):
        m.limits.add(m.output[unit] - m.more_output[unit] <= capacity)
    for line, rating in enumerate(grid.ratings.tolist()):
        for sign in 1, -1:
            m.limits.add(sign * m.flow[line] - m.more_flow[line] <= rating)
    return _with_scenarios(graph, grid, m, count, 1.25, 0.2)


def reserves(grid, count):
    """Buy for each generator a band around a set point, within which it must then stay."""
    graph, m = ModelGraph(), operation(grid)
    plan, capacities, prices = graph.add_node("plan"), grid.capacities.tolist(), grid.prices.tolist()
    for block in plan, m:
        block.set_point = pyo.Var(list(m.output), bounds=lambda _, unit: (0, capacities[unit]))
        block.band = pyo.Var(list(m.output), (1, -1), bounds=lambda _, unit, __: (0, capacities[unit] / 4))
    plan.cost = pyo.Objective(
        expr=sum((2 + prices[unit] / 8) * band for (unit, _), band in plan.band.items())
    )
    m.limits = pyo.ConstraintList()
    for unit, sign in m.band:
        m.output[unit].setub(capacities[unit])
        m.limits.add(sign * (m.output[unit] - m.set_point[unit]) <= m.band[unit, sign])
    for line, rating in enumerate(grid.ratings.tolist()):
        m.flow[line].bounds = -rating, rating
    return _with_scenarios(graph, grid, m, count, 0.9, 0.06)
