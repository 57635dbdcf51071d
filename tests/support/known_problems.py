"""Graphs with published or hand-derived optima."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyomo.environ as pyo

from graphopt import ModelGraph
from graphopt.solvers import IpoptSolver, SchurSolver


def _with_method(method):
    solver = partial(SchurSolver, method)
    solver.__name__ = method
    return solver


SOLVERS = [SchurSolver, _with_method("lbfgs"), _with_method("clustering"), IpoptSolver]


class Known(NamedTuple):
    graph: ModelGraph
    objective: float
    values: tuple = ()
    duals: tuple = ()
    tolerance: float = 1e-6


def no_interior():
    graph = ModelGraph()
    nodes = [graph.add_node(f"n{i}") for i in range(3)]
    for node, least_x, least_y in zip(nodes, (1, 2, 0), (2, 0, 0), strict=True):
        node.x = pyo.Var(bounds=(least_x, None))
        node.y = pyo.Var(bounds=(least_y, None))
        node.cover = pyo.Constraint(expr=node.x + node.y >= 3)
        node.cost = pyo.Objective(expr=node.y)
    graph.link(sum(node.x for node in nodes) == 3)
    return Known(graph, 6)


def maximise():
    graph = ModelGraph()
    a, b = graph.add_node("a"), graph.add_node("b")
    for node, k in (a, 1), (b, 2):
        node.x = pyo.Var(bounds=(k, None))
        node.gain = pyo.Objective(expr=k * node.x, sense=pyo.maximize)
    link = graph.link(a.x + b.x == 4)
    return Known(graph, 7, [(b.x, 3)], [(link, 2)])


def inequality_links():
    graph = ModelGraph()
    nodes = [graph.add_node(f"n{i}") for i in range(3)]
    for node in nodes:
        node.x = pyo.Var(bounds=(0, 1))
        node.y = pyo.Var(bounds=(0, None))
        node.cover = pyo.Constraint(expr=node.x + node.y >= 1.3)
        node.cost = pyo.Objective(expr=node.x + 2 * node.y)
    graph.link([nodes[0].x + nodes[1].y >= 1, nodes[1].x + nodes[2].y >= 2])
    return Known(graph, 5.5)


def two_stage_qp():
    graph = ModelGraph()
    master = graph.add_node("master")
    master.d = pyo.Var()
    master.cost = pyo.Objective(expr=(master.d - 1) ** 2)
    for theta in (4, 6, 8):
        node = graph.add_node(f"theta{theta}")
        node.v = pyo.Var()
        node.cost = pyo.Objective(expr=(node.v - theta) ** 2)
        link = graph.link(node.v + master.d == 0)
    return Known(graph, 44.75, [(master.d, -4.25)], [(link, 2 * (4.25 - 8))])


YIELDS = np.array([[2, 2.4, 16], [2.5, 3, 20], [3, 3.6, 24]])


def farmer_year(yields=YIELDS[1], weight=1.0):
    m = pyo.ConcreteModel()
    m.yields = pyo.Param(range(3), initialize=dict(enumerate(yields)), mutable=True)
    m.acres = pyo.Var(range(3))
    m.buy = pyo.Var(range(2), domain=pyo.NonNegativeReals)
    m.sell = pyo.Var(range(4), domain=pyo.NonNegativeReals)
    m.sell[2].setub(6000)
    m.feed = pyo.Constraint(
        range(2), rule=lambda m, i: m.yields[i] * m.acres[i] + m.buy[i] - m.sell[i] >= (200, 240)[i]
    )
    m.beets = pyo.Constraint(expr=m.sell[2] + m.sell[3] <= m.yields[2] * m.acres[2])
    income = 170 * m.sell[0] + 150 * m.sell[1] + 36 * m.sell[2] + 10 * m.sell[3]
    m.cost = pyo.Objective(expr=weight * (238 * m.buy[0] + 210 * m.buy[1] - income))
    return m


def farmer(style="nodes"):
    graph = ModelGraph()
    master = graph.add_node("master")
    master.acres = pyo.Var(range(3), bounds=(0, None))
    master.land = pyo.Constraint(expr=sum(master.acres.values()) <= 500)
    master.cost = pyo.Objective(expr=150 * master.acres[0] + 230 * master.acres[1] + 260 * master.acres[2])
    links, weights = {"acres": master.acres}, [1 / 3] * 3
    if style == "template":
        graph.add_scenarios("year", farmer_year(), {"yields": YIELDS}, links, weights)
    elif style == "function":
        graph.add_scenarios("year", lambda s: farmer_year(YIELDS[s]), links=links, weights=weights)
    else:
        for s, yields in enumerate(YIELDS):
            node = graph.add_node(f"year{s}", farmer_year(yields, 1 / 3))
            graph.link(node.acres[i] == master.acres[i] for i in master.acres)
    return Known(graph, -108390, [(master.acres, [170, 80, 250])], [(master.land, -275)])


def farmer_template():
    return farmer("template")


def farmer_function():
    return farmer("function")


def hs71():
    graph = ModelGraph()
    x = []
    for i, start in enumerate((1, 5, 5, 1)):
        node = graph.add_node(f"n{i}")
        node.x = pyo.Var(bounds=(1, 5), initialize=start)
        x.append(node.x)
    graph.link([x[0] * x[1] * x[2] * x[3] >= 25, sum(v**2 for v in x) == 40])
    graph.set_objective(x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2])
    return Known(graph, 17.0140173, [(x, [1, 4.7429996, 3.8211500, 1.3794083])])


def hanging_chain(pieces=8, intervals=199):
    graph, h, previous = ModelGraph(), 1 / intervals, None
    cuts = np.linspace(0, intervals, pieces + 1).astype(int)
    for piece in range(pieces):
        node, points = graph.add_node(f"piece{piece}"), range(cuts[piece], cuts[piece + 1] + 1)
        node.u = pyo.Var(points, initialize=lambda _, k: 8 * (k * h - 0.25))
        node.x = pyo.Var(points, initialize=lambda _, k: 8 * k * h * (k * h / 2 - 0.25) + 1)
        node.E = pyo.Var(points, initialize=lambda n, k: n.x[k].value * n.u[k].value)
        node.L = pyo.Var(points, initialize=lambda n, k: n.u[k].value)
        node.steps = pyo.ConstraintList()
        arc = {k: pyo.sqrt(1 + node.u[k] ** 2) for k in points}
        for k in points[:-1]:
            node.steps.add(node.x[k + 1] == node.x[k] + h / 2 * (node.u[k] + node.u[k + 1]))
            node.steps.add(
                node.E[k + 1] == node.E[k] + h / 2 * (node.x[k] * arc[k] + node.x[k + 1] * arc[k + 1])
            )
            node.steps.add(node.L[k + 1] == node.L[k] + h / 2 * (arc[k] + arc[k + 1]))
        if previous is None:
            node.x[0].fix(1), node.E[0].fix(0), node.L[0].fix(0)
        else:
            graph.link(
                node.component(name)[points[0]] == previous.component(name)[points[0]] for name in "uxEL"
            )
        previous = node
    node.ends = pyo.Constraint(range(2), rule=lambda n, i: (n.x[intervals] == 3, n.L[intervals] == 4)[i])
    node.energy = pyo.Objective(expr=node.E[intervals])
    return Known(graph, 5.06891, tolerance=1e-4)


PROBLEMS = [
    no_interior,
    maximise,
    inequality_links,
    two_stage_qp,
    farmer,
    farmer_template,
    farmer_function,
    hs71,
    hanging_chain,
]
