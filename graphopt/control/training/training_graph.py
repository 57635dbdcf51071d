"""The NLP of optimize-and-train: a master node with the weights, and a scenario for each initial state."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...graph import ModelGraph
from ...solvers.arrays import Floats
from ..model.horizon import Horizon
from ..model.limits import FEASIBILITY
from ..model.local_law import LocalLaw
from ..model.problem import ControlProblem
from ..model.user_functions import objects
from .network import Network

# A cost of a smaller scale is multiplied up to this one.
_SMALLEST_COST = 0.1
# Past so many derivatives in a scenario, exact Newton steps cost minutes and gain little.
_COSTLY = 3e5
# On an anchor's squared, scaled miss, beside the cost's spread.
_ANCHORING = 10.0
# The work of an iteration, in the units of `Budget`. These were fitted to plants of 2 to 32 states.
_WORK_PER_ITERATION = 4e-3
_WORK_PER_DERIVATIVE = 1.5e-8  # of a variable by a weight


@dataclass(frozen=True, eq=False)
class Training:
    """What is to be trained, from which the graph of each solve is built."""

    problem: ControlProblem
    network: Network
    initial_states: Floats
    #: The factor on the sum of squared weights.
    penalty: float

    @property
    def costly(self) -> bool:
        """Whether one scenario's variables have too many derivatives by the weights for Newton steps."""
        return self.problem.horizon * self._derivatives_per_step > _COSTLY

    def iteration_work(self, guards: dict[int, Floats]) -> float:
        """Estimate the work of one iteration of the solver on the graph with these guards."""
        guarded_steps = sum(steps * len(initial_states) for steps, initial_states in guards.items())
        all_steps = self.problem.horizon * len(self.initial_states) + guarded_steps
        return _WORK_PER_ITERATION + _WORK_PER_DERIVATIVE * all_steps * self._derivatives_per_step

    @property
    def _derivatives_per_step(self) -> int:
        variables = self.problem.n_unknowns + sum(self.network.hidden[1:]) + 2 * len(self.problem.inputs)
        return variables * self.network.size

    def graph(
        self, weights: Floats, margin: float = 0.0, guards: dict[int, Floats] | None = None
    ) -> ModelGraph:
        """The node "master" has the weights `pi`, and the scenarios "plant" the scaled states `x`.

        Args:
            margin: By how much of its scale each limit is drawn in.
            guards: By their number of steps, initial states that have the limits but no cost.
        """
        problem, count = self.problem, len(self.initial_states)
        # Solvers scale a large objective down, but would take a tiny one for converged.
        factor = max(1.0, _SMALLEST_COST / problem.scales.cost)
        graph = weights_graph(weights, factor * self.penalty)
        links = {"pi": graph.nodes["master"].pi}
        horizon = self._closed_loop(problem.horizon, margin)
        horizon.model.cost = pyo.Objective(expr=horizon.cost)
        graph.add_scenarios(
            "plant", horizon.model, horizon.data(self.initial_states), links, [factor / count] * count
        )
        for steps, initial_states in (guards or {}).items():
            horizon = self._closed_loop(steps, margin)
            graph.add_scenarios(f"guards{steps}", horizon.model, horizon.data(initial_states), links)
        if isinstance(law := problem.terminal, LocalLaw):
            weight = _ANCHORING * factor * problem.scales.cost
            add_examples(graph, self.network, law.anchors, law.anchor_inputs, weight)
        return graph

    def _closed_loop(self, steps: int, margin: float) -> Horizon:
        problem, network = self.problem, self.network
        horizon = Horizon(problem, steps, bool(problem.profiles))
        m = horizon.model
        m.pi = pyo.Var(range(network.size))
        pi = objects(m.pi.values())
        horizon.unroll(lambda _, observed, __: network.scaled_expressions(pi, observed, m))
        lower, upper = problem.ports.states.scaled(np.array([problem.limits.lower, problem.limits.upper]))
        # Equal bounds would fix a state, and leave its equation with no variable to determine.
        inset = np.where(lower == upper, -FEASIBILITY / 2, np.minimum(margin, (upper - lower) / 4))
        bounds = np.column_stack([lower + inset, upper - inset]).tolist()
        for (_, index), state in m.x.items():
            state.bounds = bounds[index]
        m.limits = pyo.ConstraintList()
        for excess in horizon.excesses:
            m.limits.add(excess <= -margin)
        return horizon


def weights_graph(weights: Floats, penalty: float) -> ModelGraph:
    graph = ModelGraph()
    master = graph.add_node("master")
    master.pi = pyo.Var(range(len(weights)), initialize=dict(enumerate(weights.tolist())))
    master.penalty = pyo.Objective(expr=penalty * sum(weight**2 for weight in master.pi.values()))
    return graph


def add_examples(
    graph: ModelGraph, network: Network, observed: Floats, inputs: Floats, weight: float
) -> None:
    """Charge the network for the squares of its scaled misses of these inputs."""
    ports = network.ports
    m: Any = pyo.ConcreteModel()
    m.pi = pyo.Var(range(network.size))
    m.observed, m.wanted = (
        pyo.Param(range(rows.shape[1]), mutable=True, initialize=0.0) for rows in (observed, inputs)
    )
    u = network.scaled_expressions(objects(m.pi.values()), objects(m.observed.values()), m)
    misses = (u - objects(m.wanted.values())) / ports.inputs.unit
    m.cost = pyo.Objective(expr=sum(misses**2))
    data = {"observed": ports.observed.scaled(observed), "wanted": inputs}
    graph.add_scenarios("examples", m, data, {"pi": graph.nodes["master"].pi}, [weight] * len(inputs))
