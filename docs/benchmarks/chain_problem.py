"""A long chain in time: the quadruple tank follows a moving reference, with 4 states and 2 bounded inputs."""

import math
from types import SimpleNamespace

import pyomo.environ as pyo

from graphopt import ModelGraph
from graphopt.models import quadtank


def reference(step):
    """The two lower levels. They move fast enough for the pumps to saturate at times."""
    return 8 * math.sin(step / 15), 7 * math.sin(step / 22 + 1)


def chain(steps, steps_per_node=1):
    """A node for each `steps_per_node` Euler steps, whose first state is linked to the last one before it."""
    tank, graph, last = quadtank.problem(), ModelGraph(), None
    states, inputs = dict(tank.states), dict(tank.inputs)
    for begin in range(0, steps, steps_per_node):
        end = min(begin + steps_per_node, steps)
        node = graph.add_node(f"from{begin}")
        # The first state has its bounds in the node before.
        node.z = pyo.Var(
            range(begin, end + 1),
            list(states),
            initialize=0,
            bounds=lambda _, t, name, begin=begin: (None, None) if t == begin else states[name],
        )
        node.v = pyo.Var(
            range(begin, end), list(inputs), initialize=0, bounds=lambda _, t, name: inputs[name]
        )
        node.dynamics = pyo.ConstraintList()
        costs = []
        for t in range(begin, end):
            v = SimpleNamespace(**{name: node.v[t, name] for name in inputs})
            for name, slope in quadtank.dynamics([node.z[t, name] for name in states], v).items():
                node.dynamics.add(node.z[t + 1, name] == node.z[t, name] + tank.dt * slope)
            first, second = reference(t + 1)
            error = (node.z[t + 1, "z1"] - first) ** 2 + (node.z[t + 1, "z2"] - second) ** 2
            costs.append(error + 0.01 * (v.v1**2 + v.v2**2))
        node.cost = pyo.Objective(expr=sum(costs))
        if last is None:
            for name in states:
                node.z[0, name].fix()
        else:
            graph.link(node.z[begin, name] - last.z[begin, name] == 0 for name in states)
        last = node
    return graph
