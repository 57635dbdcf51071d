"""The NLP of optimize-and-train: a master node with the weights, and a scenario for each initial state."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyomo.environ as pyo

from ...graph import ModelGraph
from ...solvers.arrays import Floats
from ...solvers.process import paused_collection
from ..model.domain import domain_edges, extended
from ..model.horizon import Horizon
from ..model.integrators import integrator_named
from ..model.kinks import rounded
from ..model.limits import FEASIBILITY
from ..model.local_law import LocalLaw
from ..model.open_loop import guess_at
from ..model.plant import plant_of
from ..model.problem import ControlProblem, has_uncertain_parameters
from ..model.user_functions import objects
from .buffers import Buffers
from .fitting import Examples, add_examples, weights_graph
from .lookahead import Lookahead, loop_states
from .network import Network
from .wandering import is_charged_for_wandering, usual_states, wandering

#: Of each limit's scale. It leaves room for a proof, and lets a guard protect its neighbours.
USUAL_MARGIN = 2e-3
# A cost of a smaller scale is multiplied up to this one.
_SMALLEST_COST = 0.1
# Past so many derivatives in a scenario, exact Newton steps cost minutes and gain little.
_COSTLY = 3e5
# From weights that imitate optimal runs they gain less still, so they are then taken only where they are
# quick.
_COSTLY_WHEN_GUIDED = 2e4
_QUICK_ITERATION = 0.02  # the work of the first phase's, in the units of `Budget`
# On an anchor's squared, scaled miss, beside the cost's spread.
_ANCHORING = 10.0
# The work of an iteration, in the units of `Budget`. These were fitted to plants of 2 to 32 states.
_WORK_PER_ITERATION = 4e-3
_WORK_PER_DERIVATIVE = 1.5e-8  # of a variable by a weight
_WORK_PER_POINT = 3e-6  # at which a step evaluates the plant
_WORK_PER_IMPLICIT_STEP = 3e-3  # of the horizon, for Newton's method on all its scenarios
# A large network takes matrix-free steps, whose work is linear in the weights of each step of a scenario.
_WORK_PER_WEIGHT = 1e-8
_WORK_PER_UNKNOWN = 2.5e-6  # and in the plant's variables


@dataclass(frozen=True, eq=False)
class Training:
    """What is to be trained, from which the graph of each solve is built."""

    problem: ControlProblem
    network: Network
    initial_states: Floats
    #: The factor on the sum of squared weights.
    penalty: float
    lookahead: Lookahead
    #: By how much of its scale retraining first draws in each limit.
    margin: float = USUAL_MARGIN
    #: For each limit, by how much more than the margin it is drawn in.
    allowances: Floats | None = None
    buffers: Buffers | None = None

    @property
    def model(self) -> ControlProblem:
        """The problem as the solver sees it. Under "auto" it is smooth, and defined beyond the bounds."""
        return extended(rounded(self.problem)) if self.problem.terminal == "auto" else self.problem

    def is_costly(self, guards: dict[int, Floats]) -> bool:
        """Whether one scenario's variables have too many derivatives by the weights for Newton steps."""
        # With memory they take many times as long as the first phase, and gain next to nothing.
        if self.network.memory_size or self.network.is_large:
            return True
        per_step = _derivatives_per_step(self.problem, self.network)
        if self.problem.terminal == "auto":
            # Converging on a cost whose kinks are rounded would confirm the optimum of another problem.
            if rounded(self.problem) is not self.problem:
                return True
            is_long = max([self.lookahead.steps, *guards]) * per_step > _COSTLY_WHEN_GUIDED
            return is_long or self.iteration_work(guards) > _QUICK_ITERATION
        return self.lookahead.steps * per_step > _COSTLY

    def iteration_work(self, guards: dict[int, Floats]) -> float:
        """Estimate the work of one iteration of the solver on the graph with these guards."""
        guarded_steps = sum(steps * len(initial_states) for steps, initial_states in guards.items())
        all_steps = self.lookahead.steps * len(self.lookahead.starts) + guarded_steps
        overhead = fixed_work(self.problem, self.lookahead.steps + sum(guards))
        return overhead + all_steps * work_per_step(self.problem, self.network)

    def charged_work(self, guards: dict[int, Floats]) -> float:
        """Return what an iteration takes from a budget. With few weights, simulating is most of that."""
        steps = self.lookahead.steps * len(self.lookahead.starts)
        steps += sum(length * len(initial_states) for length, initial_states in guards.items())
        points = (
            steps * integrator_named(self.problem.integrator).n_points * (self.problem.terminal == "auto")
        )
        return max(self.iteration_work(guards), _WORK_PER_POINT * points)

    def graph(
        self, weights: Floats, margin: float = 0.0, guards: dict[int, Floats] | None = None
    ) -> ModelGraph:
        """The node "master" has the weights `pi`, and the scenarios "plant" the scaled states `x`.

        Args:
            margin: By how much of its scale each limit is drawn in.
            guards: By their number of steps, initial states that have the limits but no cost.
        """
        # Each batch of new expressions would otherwise set off a scan of all the earlier ones.
        with paused_collection:
            return self._graph(weights, margin, guards or {})

    def _graph(self, weights: Floats, margin: float, guards: dict[int, Floats]) -> ModelGraph:
        problem, lookahead = self.problem, self.lookahead
        # Solvers scale a large objective down, but would take a tiny one for converged.
        factor = max(1.0, _SMALLEST_COST / problem.scales.cost)
        graph = weights_graph(self.network, weights, factor * self.penalty)
        links = {"pi": graph.nodes["master"].pi}
        horizon = self._closed_loop(lookahead.steps, margin)
        m, data = horizon.model, self._data(horizon, lookahead.steps, lookahead.starts, weights)
        if lookahead.tail is None:
            ending_cost = problem.end(*horizon.last).cost
        else:
            m.rest = pyo.Param(range(lookahead.rests.shape[1]), mutable=True, initialize=0.0)
            data["rest"] = lookahead.rests
            x, u, _ = horizon.last
            end = loop_states(problem, x[: len(problem.states)], u)
            ending_cost = lookahead.tail.costs_beside(end - objects(m.rest.values()))
        m.cost = pyo.Objective(expr=horizon.stage_cost + ending_cost + lookahead.extra_cost(horizon))
        if is_charged_for_wandering(lookahead, self.penalty):
            data["usual"] = usual_states(lookahead, self.network.controller(weights))
            m.wandering = pyo.Objective(expr=self.penalty * wandering(problem, m))
        graph.add_scenarios("plant", m, data, links, factor * lookahead.weights, copy=False)
        for steps, initial_states in guards.items():
            horizon = self._closed_loop(steps, margin)
            data = self._data(horizon, steps, initial_states, weights)
            shares = np.full(len(initial_states), factor * lookahead.weights[0])
            graph.add_scenarios(f"guards{steps}", horizon.model, data, links, shares, copy=False)
        if (law := self._anchoring_law) is not None:
            weight = _ANCHORING * factor * problem.scales.cost
            add_examples(graph, self.network, Examples(law.anchors, law.anchor_inputs), weight)
        return graph

    @property
    def _anchoring_law(self) -> LocalLaw | None:
        """The law that the network must equal at the steady state, if any.

        Under "auto" the cost alone decides where to settle, unless the user has given a set point.
        """
        problem = self.problem
        if self.network.memory_size:
            return None
        if isinstance(problem.terminal, LocalLaw):
            return problem.terminal
        return self.lookahead.tail if problem.setpoint and not has_uncertain_parameters(problem) else None

    def _data(self, horizon: Horizon, steps: int, starts: Floats, weights: Floats) -> dict[str, Floats]:
        """Return the scenarios' data. It holds the guesses from which implicit steps are found."""
        problem, data = self.problem, horizon.data(starts)
        if problem.terminal != "auto" or not integrator_named(problem.integrator).implicit:
            return data
        run = plant_of(self.model).run(self.network.controller(weights), starts, steps)
        return data | guess_at(
            problem, np.nan_to_num(problem.scales.states.scaled(run.states[1:]).swapaxes(0, 1))
        )

    def _closed_loop(self, steps: int, margin: float) -> Horizon:
        problem, network = self.problem, self.network
        horizon = Horizon(self.model, steps, problem.varies)
        m = horizon.model
        m.pi = pyo.Var(range(network.size))
        pi = objects(m.pi.values())
        horizon.unroll(network.chooser(pi, horizon))
        lower, upper = problem.ports.states.scaled(np.array([problem.limits.lower, problem.limits.upper]))
        limits = problem.limits
        margins = np.full(len(limits.names), margin) + (0.0 if self.allowances is None else self.allowances)
        insets = np.zeros((2, len(lower)))
        insets[np.isfinite([lower, upper])] = margins[: limits.n_bounds]
        # Equal bounds would fix a state, and leave its equation with no variable to determine.
        insets = np.where(lower == upper, -FEASIBILITY / 2, np.minimum(insets, (upper - lower) / 4))
        bounds = np.column_stack([lower + insets[0], upper - insets[1]]).tolist()
        for (_, index), state in m.x.items():
            state.bounds = bounds[index]
        m.limits = pyo.ConstraintList()
        path, terminal = margins[limits.n_bounds : limits.n_path].tolist(), margins[limits.n_path :].tolist()
        by_step = (path + terminal * (step == problem.horizon) for step in range(1, steps + 1))
        for excess, room in zip(horizon.excesses, chain.from_iterable(by_step), strict=True):
            m.limits.add(excess <= -room)
        if self.buffers is not None:
            rows = [(limit, excess + float(margins[limit])) for limit, excess in horizon.limit_rows()]
            m.buffers = pyo.Objective(expr=self.buffers.charge(rows))
        # The real model is undefined if a step leaves its domain anywhere, not only at its end.
        below, above = domain_edges(problem) if problem.terminal == "auto" else ((), ())
        for point in horizon.inner_points:
            for index in below:
                m.limits.add(bounds[index][0] - point[index] <= 0)
            for index in above:
                m.limits.add(point[index] - bounds[index][1] <= 0)
        return horizon


def fixed_work(problem: ControlProblem, steps: int) -> float:
    """Estimate the work of an iteration that does not grow with the number of scenarios."""
    return (
        _WORK_PER_ITERATION + _WORK_PER_IMPLICIT_STEP * steps * integrator_named(problem.integrator).implicit
    )


def work_per_step(problem: ControlProblem, network: Network) -> float:
    """Estimate what one step of one scenario adds to the work of an iteration."""
    if network.is_large:
        return _WORK_PER_WEIGHT * network.size + _WORK_PER_UNKNOWN * problem.n_unknowns
    return _WORK_PER_DERIVATIVE * _derivatives_per_step(problem, network)


def _derivatives_per_step(problem: ControlProblem, network: Network) -> int:
    return (
        problem.n_unknowns + network.memory_size + sum(network.hidden[1:]) + 2 * len(problem.inputs)
    ) * network.size
