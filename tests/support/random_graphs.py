"""Seeded, strictly convex graphs of varied shape, so that every solver must find the same optimum."""

import numpy as np
import pyomo.environ as pyo

from graphopt import ModelGraph


def random_graph(seed):
    rng = np.random.default_rng(seed)
    graph, variables, feasible = ModelGraph(), [], pyo.ComponentMap()

    def add_row(add, chosen):
        slopes = rng.normal(size=len(chosen))
        body = sum(float(slope) * x for slope, x in zip(slopes, chosen, strict=True))
        level = float(slopes @ [feasible[x] for x in chosen])
        kind = rng.integers(4)
        if kind == 0:
            add(body == level)
        elif kind == 1:
            add(body >= level - 0.1)
        elif kind == 2:
            add(pyo.inequality(level - 0.2, body, level + 0.1))
        else:
            add(pyo.exp(body - level) <= 1.3)

    for index in range(rng.integers(2, 8)):
        node = graph.add_node(f"n{index}")
        node.x = pyo.Var(range(rng.integers(2, 6)))
        own = list(node.x.values())
        for x in own:
            feasible[x] = float(rng.integers(-1, 2))
            x.bounds = [(None, None), (feasible[x] - rng.random(), None), (-1.2, 1 + rng.random())][
                rng.integers(3)
            ]
        if rng.random() < 0.2:
            own[0].fix(feasible[own[0]])
        node.rows = pyo.ConstraintList()
        add_row(node.rows.add, own)
        node.cost = pyo.Objective(expr=sum((x - 2 * rng.normal()) ** 2 + 0.1 * pyo.exp(x) for x in own))
        variables += own
    for _ in range(rng.integers(1, 8)):
        chosen = [variables[i] for i in rng.choice(len(variables), rng.integers(2, 4), replace=False)]
        if feasible[chosen[0]] == feasible[chosen[1]]:
            graph.link(chosen[0] == chosen[1])
        else:
            add_row(graph.link, chosen)
    return graph
