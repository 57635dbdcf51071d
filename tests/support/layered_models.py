"""Graphs with dense layers, each of which can also be written out in scalars."""

from itertools import pairwise

import numpy as np
import pyomo.environ as pyo

from graphopt import DenseLayer, ModelGraph, maximum

SCALAR_ACTIVATIONS = {
    None: lambda z: z,
    "tanh": pyo.tanh,
    "sigmoid": lambda z: 1 / (1 + pyo.exp(-z)),
    "softplus": lambda z: pyo.log(1 + pyo.exp(z)),
    "relu": lambda z: maximum(z, 0),
}


def scalar_layer(weights, biases, activation=None):
    """What `DenseLayer` must equal, in Pyomo's own arithmetic."""
    activate = SCALAR_ACTIVATIONS[activation]
    return lambda inputs: [
        activate(sum(weight * value for weight, value in zip(row, inputs, strict=True)) + bias)
        for row, bias in zip(weights, biases, strict=True)
    ]


def chain_of(layer, weights, widths, activations):
    """A function made of layers whose weights are taken in turn from a flat list."""
    rest, layers = iter(weights), []
    for fan_in, width, activation in zip(widths, widths[1:], activations, strict=False):
        matrix = [[next(rest) for _ in range(fan_in)] for _ in range(width)]
        layers.append(layer(matrix, [next(rest) for _ in range(width)], activation))

    def chain(signal):
        for each in layers:
            signal = each(signal)
        return signal

    return chain


def steering(layer=DenseLayer, hidden=(3,), count=5, steps=4, implicit=False, unit=1.0):
    """A network steers a damped pendulum to rest from some starts, with a limit on its speed.

    If `implicit`, it reads the state at the end of the step. `unit` is the weights' scaling factor.
    """
    widths = (2, *hidden, 1)
    size = sum((a + 1) * b for a, b in pairwise(widths))
    m = pyo.ConcreteModel()
    m.w, m.start = pyo.Var(range(size)), pyo.Param(mutable=True, initialize=0.0)
    m.angle, m.speed = pyo.Var(range(steps)), pyo.Var(range(steps), bounds=(-0.6, 0.6))
    m.dynamics = pyo.ConstraintList()
    law = chain_of(layer, m.w.values(), widths, [*["tanh"] * len(hidden), None])
    angle, speed, cost = m.start, 0.0, 0.0
    for k in range(steps):
        (force,) = law([m.angle[k], m.speed[k]] if implicit else [angle, speed])
        m.dynamics.add(m.speed[k] == speed + 0.3 * (force - pyo.sin(angle) - 0.5 * speed))
        m.dynamics.add(m.angle[k] == angle + 0.3 * m.speed[k])
        angle, speed = m.angle[k], m.speed[k]
        cost += angle**2 + 0.01 * m.speed[k] ** 2
    m.cost = pyo.Objective(expr=cost)

    graph = ModelGraph()
    master = graph.add_node("master")
    start = np.random.default_rng(0).normal(size=size) * 0.5 / np.sqrt(max(hidden))
    master.w = pyo.Var(range(size), initialize=dict(enumerate(start)))
    master.penalty = pyo.Objective(expr=1e-3 * sum(weight**2 for weight in master.w.values()))
    if unit != 1:
        master.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        master.scaling_factor[master.w] = unit
    data = {"start": np.linspace(-1.0, 0.9, count)}
    graph.add_scenarios("run", m, data, {"w": master.w}, np.full(count, 1 / count))
    return graph
