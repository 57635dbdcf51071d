"""Restates a Pyomo model in other units, or with idle bounds, by Pyomo's own substitution."""

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import replace_expressions

from graphopt import ModelGraph


def restated(model, variables=1.0, rows=1.0, objective=1.0, idle=None):
    """A graph of one node with these factors on each part, and a function that reads x in the old units."""
    old = [variable for variable in model.component_data_objects(pyo.Var) if not variable.fixed]
    constraints = list(model.component_data_objects(pyo.Constraint, active=True))
    (cost,) = model.component_data_objects(pyo.Objective, active=True)
    factors = np.broadcast_to(variables, len(old)).tolist()

    def times(value, factor, otherwise=None):
        return otherwise if value is None else factor * value

    graph = ModelGraph()
    node = graph.add_node("model")
    node.x, node.rows = pyo.Var(range(len(old))), pyo.ConstraintList()
    for new, variable, factor in zip(node.x.values(), old, factors, strict=True):
        new.bounds = times(variable.lb, factor, idle and -idle), times(variable.ub, factor, idle)
        new.set_value(times(variable.value, factor), skip_validation=True)
    changed = {id(a): b / factor for a, b, factor in zip(old, node.x.values(), factors, strict=True)}
    for row, factor in zip(constraints, np.broadcast_to(rows, len(constraints)).tolist(), strict=True):
        body = factor * replace_expressions(row.body, changed)
        node.rows.add((times(row.lb, factor, idle and -idle), body, times(row.ub, factor, idle)))
    node.cost = pyo.Objective(expr=objective * replace_expressions(cost.expr, changed), sense=cost.sense)
    return graph, lambda solution: solution.value(node.x) / factors


def sizes(model):
    """The numbers of free variables and of rows."""
    free = [variable for variable in model.component_data_objects(pyo.Var) if not variable.fixed]
    return len(free), len(list(model.component_data_objects(pyo.Constraint, active=True)))
