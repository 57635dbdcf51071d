"""Units scheduled over some hours and adjusted in each scenario: a first stage of any size."""

import numpy as np
import pyomo.environ as pyo

from graphopt import ModelGraph


def commitment(units, hours, scenarios, convex=True, linear=False, ramps=True, seed=0):
    """`linear` prices the adjustments by their size, which makes single scenarios pin the first stage."""
    rng, graph = np.random.default_rng(seed), ModelGraph()
    capacity, price, curvature = rng.uniform([50, 10, 0.01], [150, 40, 0.1], (units, 3)).T
    noise = 0.08 * rng.normal(size=(scenarios, 1)) + 0.03 * rng.normal(size=(scenarios, hours))
    demand = capacity.sum() * (0.55 + 0.2 * np.sin(np.arange(hours) / 4)) * (1 + noise)
    index = range(units), range(hours)

    def limit_ramps(block, output, share):
        block.ramps = pyo.ConstraintList()
        for u, t in output if ramps else ():
            if t:
                block.ramps.add((-share * capacity[u], output[u, t] - output[u, t - 1], share * capacity[u]))

    plan = graph.add_node("plan")
    plan.x = pyo.Var(*index, bounds=lambda _, u, t: (0, capacity[u]), initialize=30)
    limit_ramps(plan, plan.x, 0.1)
    ripple = 0 if convex else 100
    plan.cost = pyo.Objective(
        expr=sum(
            price[u] * x + curvature[u] * x**2 + ripple * pyo.cos(x / 10) for (u, _), x in plan.x.items()
        )
    )

    m = pyo.ConcreteModel()
    m.demand = pyo.Param(index[1], mutable=True, initialize=1)
    m.x, m.shed = pyo.Var(*index), pyo.Var(index[1], bounds=(0, None))
    m.y = pyo.Var(*index, bounds=lambda _, u, t: (0, capacity[u]), initialize=30)
    m.balance = pyo.Constraint(index[1], rule=lambda _, t: sum(m.y[:, t]) + m.shed[t] == m.demand[t])
    limit_ramps(m, m.y, 0.15)
    change = {key: m.y[key] - m.x[key] for key in m.x}
    if linear:
        m.rise = pyo.Var(*index, bounds=(0, None))
        m.rises = pyo.Constraint(*index, rule=lambda _, u, t: m.rise[u, t] >= change[u, t])
    adjusting = sum(
        price[u] * moved + (10 * m.rise[u, t] if linear else 5 * curvature[u] * moved**2)
        for (u, t), moved in change.items()
    )
    m.cost = pyo.Objective(expr=adjusting + 500 * sum(m.shed.values()))
    graph.add_scenarios("day", m, {"demand": demand}, {"x": plan.x}, np.full(scenarios, 1 / scenarios))
    return graph
