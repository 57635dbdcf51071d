"""Restates a graph of plain nodes and links in other units, or with idle bounds, keeping its shape."""

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import replace_expressions

from graphopt import ModelGraph

#: Each is a number, or with "mixed" a random factor from 1e-8 to 1e8 for each item.
CHANGES = [
    *({part: factor} for part in ("variables", "rows", "objective") for factor in (1e-8, 1e8)),
    {"variables": 1e-8, "rows": 1e-8},
    {"variables": 1e8, "rows": 1e8},
    {"variables": "mixed", "rows": "mixed"},
    *({"idle": bound} for bound in (1e10, 1e15, 1e30)),
]


def restated_graph(graph, seed=0, variables=1.0, rows=1.0, objective=1.0, idle=None):
    """The new graph, and a function that loads its values into the old one. Integers keep their units."""
    rng, new, changed = np.random.default_rng(seed), ModelGraph(), {}

    def draw(factor):
        return 10 ** rng.uniform(-8, 8) if factor == "mixed" else factor

    def bounds(item, factor):
        sides = (item.lb, idle and -idle), (item.ub, idle)
        return [otherwise if bound is None else factor * bound for bound, otherwise in sides]

    def restate(row):
        (lower, upper), body = bounds(row, factor := draw(rows)), replace_expressions(row.body, changed)
        return factor * body == lower if lower == upper else (lower, factor * body, upper)

    old_variables = []
    for number, old in enumerate(graph.all_nodes):
        node, own = new.add_node(f"n{number}"), list(old.component_data_objects(pyo.Var))
        node.x, node.rows = pyo.Var(range(len(own))), pyo.ConstraintList()
        for x, variable in zip(node.x.values(), own, strict=True):
            factor = 1.0 if variable.is_integer() else draw(variables)
            x.domain, x.bounds = (
                pyo.Integers if variable.is_integer() else pyo.Reals,
                bounds(variable, factor),
            )
            x.set_value(None if variable.value is None else factor * variable.value, skip_validation=True)
            x.fixed, changed[id(variable)] = variable.fixed, x / factor
        for row in old.component_data_objects(pyo.Constraint):
            node.rows.add(restate(row))
        for cost in old.component_data_objects(pyo.Objective):
            node.cost = pyo.Objective(
                expr=objective * replace_expressions(cost.expr, changed), sense=cost.sense
            )
        old_variables += own
    new.link(restate(link) for link in graph.all_links)

    def load():
        for variable in old_variables:
            variable.set_value(pyo.value(changed[id(variable)]), skip_validation=True)

    return new, load
