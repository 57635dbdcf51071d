"""The NLP of optimize-and-train: a master node with the weights, and a scenario for each start."""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from ..graph import ModelGraph
from ..solvers.arrays import Floats
from .integrators import Stepper
from .judge import FEASIBILITY
from .network import Network
from .problem import ControlProblem, objects

_SMALLEST_COST = 0.1


def training_graph(
    problem: ControlProblem, network: Network, starts: Floats, weights: Floats, penalty: float
) -> ModelGraph:
    """The node "master" has the weights `pi`, and the scenarios "plant" the scaled states `x`."""
    # Solvers scale a large objective down, but would take a tiny one for converged.
    factor = max(1.0, _SMALLEST_COST / problem.scales.cost)
    graph = ModelGraph()
    master = graph.add_node("master")
    master.pi = pyo.Var(range(network.size), initialize=dict(enumerate(weights.tolist())))
    master.penalty = pyo.Objective(expr=factor * penalty * sum(weight**2 for weight in master.pi.values()))
    graph.add_scenarios(
        "plant",
        _closed_loop(problem, network),
        data={"x0": network.states.scaled(starts)},
        links={"pi": master.pi},
        weights=[factor / len(starts)] * len(starts),
    )
    return graph


def _closed_loop(problem: ControlProblem, network: Network) -> Any:
    states = network.states
    # Equal bounds would fix a state, and leave its equation with no variable to determine.
    room = np.where(states.lower == states.upper, FEASIBILITY / 2, 0.0)
    lower, upper = (
        (states.scaled(states.lower) - room).tolist(),
        (states.scaled(states.upper) + room).tolist(),
    )
    steps, indices = range(1, problem.horizon + 1), range(len(states))
    m = pyo.ConcreteModel()
    m.pi = pyo.Var(range(network.size))
    m.x0 = pyo.Param(indices, mutable=True, initialize=0.0)
    m.x = pyo.Var(steps, indices, bounds=lambda _, k, i: (lower[i], upper[i]))
    stepper, pi, x = Stepper(problem, m), objects(m.pi.values()), objects(m.x0.values())
    costs = []
    for k in steps:
        u = network.scaled_state_expressions(pi, x, m)
        following = objects(m.x[k, i] for i in indices)
        stepper.add(x, u, following)
        x = following
        costs.append(problem.cost(states.physical(x), u))
    m.cost = pyo.Objective(expr=sum(costs) + problem.final_cost(states.physical(x)))
    return m
