"""Graphs with mutable parameters. Each builder also returns a function that scales the data."""

from types import SimpleNamespace

import numpy as np
import pyomo.environ as pyo
from chain_problem import reference
from pyomo.dae import ContinuousSet, DerivativeVar

from graphopt import ModelGraph
from graphopt.models import dispatch, farmer, quadtank


def scaling(parameters):
    pairs = [(parameter, parameter.value) for parameter in parameters]
    return lambda factor: [parameter.set_value(factor * value) for parameter, value in pairs]


def hs71():
    graph = ModelGraph()
    nodes = graph.add_nodes("n", range(4))
    for node, start in zip(nodes.values(), (1, 5, 5, 1), strict=True):
        node.x = pyo.Var(bounds=(1, 5), initialize=start)
    a, b, c, d = nodes[:].x
    nodes[0].radius = pyo.Param(mutable=True, initialize=40)
    graph.link([a * b * c * d >= 25, a**2 + b**2 + c**2 + d**2 == nodes[0].radius])
    graph.set_objective(a * d * (a + b + c) + c)
    return graph, scaling([nodes[0].radius])


def horizon(steps):
    """The quadruple tank follows a reference, with a node for each step."""
    tank, graph = quadtank.problem(), ModelGraph()
    states, inputs = dict(tank.states), dict(tank.inputs)

    def step(node, k):
        node.z = pyo.Var(list(states), initialize=0, bounds=lambda _, name: states[name])
        node.v = pyo.Var(list(inputs), initialize=0, bounds=lambda _, name: inputs[name])
        node.wanted = pyo.Param(
            ["z1", "z2"], mutable=True, initialize=dict(zip(states, reference(k), strict=False))
        )
        error = sum((node.z[name] - node.wanted[name]) ** 2 for name in node.wanted)
        node.cost = pyo.Objective(expr=error + 0.01 * sum(v**2 for v in node.v.values()))

    t = graph.add_nodes("t", range(steps), rule=step)
    t[0].z.fix(0)
    for k in range(steps - 1):
        slopes = quadtank.dynamics(list(t[k].z.values()), SimpleNamespace(**t[k].v))
        graph.link(t[k + 1].z[name] == t[k].z[name] + tank.dt * slopes[name] for name in states)
    return graph, scaling(t[:].wanted[:])


def collocation(elements):
    """A Van der Pol oscillator with a bounded input, as one node."""
    m = pyo.ConcreteModel()
    m.t, m.damping = ContinuousSet(bounds=(0, 10)), pyo.Param(mutable=True, initialize=1.0)
    m.x, m.v, m.u = pyo.Var(m.t, bounds=(-0.25, None)), pyo.Var(m.t), pyo.Var(m.t, bounds=(-1, 1))
    m.dx, m.dv = DerivativeVar(m.x), DerivativeVar(m.v)
    m.first = pyo.Constraint(
        m.t, rule=lambda m, t: m.dx[t] == m.damping * (1 - m.v[t] ** 2) * m.x[t] - m.v[t] + m.u[t]
    )
    m.second = pyo.Constraint(m.t, rule=lambda m, t: m.dv[t] == m.x[t])
    pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=elements, ncp=3)
    m.x[0].fix(0), m.v[0].fix(1)
    m.cost = pyo.Objective(expr=sum(m.x[t] ** 2 + m.v[t] ** 2 + m.u[t] ** 2 for t in m.t) / elements)
    graph = ModelGraph()
    graph.add_node("oscillator", m)
    return graph, scaling([m.damping])


def harvests(count):
    graph = farmer.graph(count)
    yields = np.random.default_rng(0).uniform(0.8, 1.2, (count, 1)) * [2.5, 3, 20]
    graph["harvest"].set_data(yields=yields)
    return graph, lambda factor: graph["harvest"].set_data(yields=factor * yields)


def grid(buses, scenarios):
    case = dispatch.synthetic_case(buses, scenarios)
    graph = dispatch.graph(case=case)
    return graph, lambda factor: graph["real_time"].set_data(wind=factor * case[1])
