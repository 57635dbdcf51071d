"""Fits a network to examples of inputs, by least squares."""

import math
import time
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from ...graph import ModelGraph
from ...solvers import Status
from ...solvers.arrays import Floats
from ...solvers.schur import SerialSchurSolver
from ..model.user_functions import objects
from .network import Network

# The defaults suit first weights: the penalty keeps the units from saturating, where training cannot move
# them.
_PENALTY = 1e-5
_STEPS = 40  # training in the closed loop follows, so a fit need not converge
# A step's time grows with weights × examples. Past this many, first weights are fitted to a part of the
# examples.
_MOST_PRODUCTS = 5e7
_STEPS_WHEN_WIDE = 15  # so wide a network fits its examples in fewer steps
# Each scenario has a copy of the weights. So a large network gets several examples in each, down to so many
# scenarios.
_FEWEST_SCENARIOS = 64
_MOST_COPIES = 250_000  # of weights, in all the scenarios, which bounds the graph's memory


class Examples(NamedTuple):
    """A row of each for each example, in physical units."""

    observed: Floats
    inputs: Floats


def weights_graph(network: Network, weights: Floats, penalty: float) -> ModelGraph:
    """Return a graph whose node "master" has the network's variables `pi`, and the penalty on them."""
    graph = ModelGraph()
    master = graph.add_node("master")
    master.pi = pyo.Var(range(len(weights)), initialize=dict(enumerate(weights.tolist())))
    if network.memory_size:
        # These weights are changes, and begin at zero, from which a solver would guess absurd units for them.
        master.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        master.scaling_factor[master.pi] = 1.0
    master.penalty = pyo.Objective(expr=penalty * network.roughness(objects(master.pi.values())))
    return graph


def add_examples(graph: ModelGraph, network: Network, examples: Examples, weight: float) -> None:
    """Charge the network for the squares of its scaled misses of these inputs."""
    ports = network.ports
    m: Any = pyo.ConcreteModel()
    m.pi = pyo.Var(range(network.size))
    count = len(examples.inputs)
    each = math.ceil(count / max(_FEWEST_SCENARIOS, _MOST_COPIES // network.size)) if network.is_large else 1
    n_scenarios = math.ceil(count / each)
    # The last scenario is filled up with repeated examples that do not count.
    rows = np.arange(n_scenarios * each).reshape(n_scenarios, each)
    data = {
        "observed": network.framed(ports.observed.scaled(examples.observed))[rows % count],
        "wanted": examples.inputs[rows % count],
        "counted": rows[:, :, None] < count,
    }
    for name, array in data.items():
        m.add_component(name, pyo.Param(*map(range, array.shape[1:]), mutable=True, initialize=0.0))
    law, cost = network.law(objects(m.pi.values()), m), 0
    for observed, wanted, (counted,) in zip(
        *(objects(m.component(name).values()).reshape(each, -1) for name in data), strict=True
    ):
        cost += counted * sum(((law(observed) - wanted) / ports.inputs.unit) ** 2)
    m.cost = pyo.Objective(expr=cost)
    graph.add_scenarios(
        "examples", m, data, {"pi": graph.nodes["master"].pi}, np.full(n_scenarios, weight), copy=False
    )


def fit(
    network: Network,
    examples: Examples,
    weights: Floats,
    penalty: float = _PENALTY,
    steps: int | None = None,
    deadline: float = math.inf,
) -> Floats:
    """Improve these weights by so many Levenberg-Marquardt steps of the solver's first phase, on one rank."""
    if not len(examples.inputs) or time.perf_counter() >= deadline:
        return weights
    if steps is None:
        stride = math.ceil(network.size * len(examples.inputs) / _MOST_PRODUCTS)
        examples = Examples(*(rows[::stride] for rows in examples))
        steps = _STEPS if stride == 1 else _STEPS_WHEN_WIDE
    graph = weights_graph(network, weights, penalty)
    add_examples(graph, network, examples, 1 / len(examples.inputs))
    solver = SerialSchurSolver(max_iter=steps)
    solver.time_limit, solver.reduced_only = deadline - time.perf_counter(), network.is_large
    solution = graph.solve(solver, check=False, callback=lambda now: now.phase != "reduced")
    if solution.status is Status.INTERRUPTED:
        raise KeyboardInterrupt
    return np.asarray(solution.value(graph.nodes["master"].pi))
