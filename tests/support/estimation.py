"""Estimating the rates of A → B → C from noise-free experiments."""

import numpy as np
import pyomo.environ as pyo
from scipy.optimize import root

from graphopt import ModelGraph

TRUE_RATES, STEPS, DT = (1.3, 0.4), 12, 0.2


def _residuals(k, before, after, implicit):
    a, b = after if implicit else before
    return after[0] - before[0] + DT * k[0] * a**2 - 0.02 * b, after[1] - before[1] - DT * (
        k[0] * a**2 - k[1] * b
    )


def _measure(a0, implicit):
    states = [(a0, 0.0)]
    for _ in range(STEPS):
        states.append(
            root(lambda after: _residuals(TRUE_RATES, states[-1], after, implicit), states[-1], tol=1e-12).x
        )
    return np.array(states[1:])


def _experiment(implicit, a0=1.0, measured=None):
    m = pyo.ConcreteModel()
    m.k, m.c = pyo.Var(range(2)), pyo.Var(range(STEPS), range(2), initialize=0.5)
    m.a0 = pyo.Param(mutable=True, initialize=a0)
    m.measured = pyo.Param(range(STEPS), range(2), mutable=True, default=0.0)
    if measured is not None:
        m.measured.store_values(dict(np.ndenumerate(measured)))
    m.rows, before = pyo.ConstraintList(), (m.a0, 0.0)
    for t in range(STEPS):
        after = m.c[t, 0], m.c[t, 1]
        for residual in _residuals(m.k, before, after, implicit):
            m.rows.add(residual == 0)
        before = after
    m.error = pyo.Objective(expr=sum((m.c[index] - m.measured[index]) ** 2 for index in m.c))
    return m


def estimation_graph(count, implicit=False, as_nodes=False):
    graph = ModelGraph()
    master = graph.add_node("master")
    master.k = pyo.Var(range(2), bounds=(0, 10), initialize=0.1)
    starts = np.linspace(0.5, 2, count)
    measured = [_measure(a0, implicit) for a0 in starts]
    if as_nodes:
        for index, (a0, values) in enumerate(zip(starts, measured, strict=True)):
            graph.link_equal(graph.add_node(f"run{index}", _experiment(implicit, a0, values)).k, master.k)
    else:
        graph.add_scenarios(
            "run", _experiment(implicit), {"a0": starts, "measured": measured}, {"k": master.k}
        )
    return graph
