"""`train`: build the training graph, solve it, and keep the best controller."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..errors import EvaluationError, LimitError, ModelError, SolveError
from ..graph import ModelGraph, Progress, Solution
from ..solvers import SchurSolver, Solver, Status
from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from .controller import Controller
from .network import Network
from .problem import ControlProblem
from .simulation import Plant
from .training_graph import training_graph

#: The excess over a state's bound, relative to the state's scale, up to which a controller counts as feasible.
FEASIBILITY = 1e-6
_RELATIVE_PENALTY = float(__import__("os").environ.get("PEN", 1e-7))
_DRAWS = 200


@dataclass(frozen=True, eq=False)
class TrainingProgress:
    """One iterate's controller, with the results of simulating it from the training starts."""

    controller: Controller
    cost: float
    violation: float
    feasible: bool
    iteration: int
    phase: str
    seconds: float

    def beats(self, other: "TrainingProgress") -> bool:
        if self.feasible and other.feasible:
            return self.cost < other.cost
        return (not self.feasible, self.violation) < (not other.feasible, other.violation)


@dataclass(frozen=True)
class Verdict:
    """What is known of the controller's safety over the whole initial box."""

    status: Literal["proved", "violated", "unknown"]
    statement: str


@dataclass(frozen=True, eq=False)
class TrainingResult:
    controller: Controller
    #: The mean cost and the largest violation in a fresh simulation from the training starts.
    cost: float
    violation: float
    feasible: bool
    #: How the solve ended: "optimal", "stopped", "time_limit", "interrupted", ...
    status: Status
    verdict: Verdict
    starts: Floats
    graph: ModelGraph
    #: The solver's last iterate. None after Ctrl-C.
    solution: Solution | None
    iterations: int
    seconds: float


def train(
    problem: ControlProblem,
    hidden: Sequence[int] | int = (10,),
    *,
    seed: int | None = 0,
    starts: ArrayLike | None = None,
    solver: Solver | None = None,
    weight_penalty: float | None = None,
    time_limit: float | None = None,
    verify: bool = True,
    callback: Callable[[TrainingProgress], bool | None] | None = None,
) -> TrainingResult:
    """Train a controller that meets the state bounds from every training start, at least mean cost.

    A limit or Ctrl-C keeps the best controller so far. Raises a `SolveError` if the solve fails without
    having found a feasible one.

    Args:
        hidden: The width of each hidden layer.
        seed: Of the random starting weights.
        starts: A row for each training start; by default `problem.training_starts()`.
        solver: `SchurSolver()` by default. Any solver starts with the feasible-path phase.
        weight_penalty: The factor on the sum of squared weights; by default tiny beside the cost.
        time_limit: The most seconds.
        verify: Proofs are not implemented, so the verdict is never "proved" with either value.
        callback: Called with each iterate. If it returns True, training stops with that controller.
    """
    began = time.perf_counter()
    network = Network.for_problem(problem, hidden)
    chosen = problem.training_starts() if starts is None else problem.check_starts(starts)
    if weight_penalty is not None and not 0 <= weight_penalty < np.inf:
        raise ModelError(f"weight_penalty must be zero or more, not {weight_penalty!r}")
    if time_limit is not None and not time_limit >= 0:
        raise ModelError(f"time_limit must be a number of seconds, zero or more, not {time_limit!r}")
    solver = copy.copy(solver or SchurSolver())
    judge = _Judge(problem, network, chosen, solver.communicator(), began)
    weights, best = judge.first_weights(seed)
    latest = best
    penalty = _RELATIVE_PENALTY * judge.cost_scale() if weight_penalty is None else weight_penalty
    graph = training_graph(problem, network, chosen, weights, penalty)
    pi = graph.nodes["master"].pi

    def observe(progress: Progress) -> bool | None:
        nonlocal best, latest
        latest = judge(progress.value(pi), progress.iteration, progress.phase)
        best = latest if latest.beats(best) else best
        return callback(latest) if callback else None

    solver.reduced_start = True
    if time_limit is not None:
        solver.time_limit = min(solver.time_limit, max(0.0, time_limit - (time.perf_counter() - began)))
    solution: Solution | None = None
    try:
        solution = graph.solve(solver, callback=observe)
    except KeyboardInterrupt:
        pass
    except SolveError as error:
        if not (best.feasible or isinstance(error, LimitError)):
            raise
        solution = error.solution
    status = Status.INTERRUPTED if solution is None else solution.status
    converged = status in (Status.OPTIMAL, Status.ACCEPTABLE) and latest.feasible
    kept = latest if converged or status is Status.STOPPED else best
    if kept.feasible:
        verdict = Verdict("unknown", "The controller is unverified: it keeps the bounds from the training starts, and nothing is proved of other starts.")
    else:
        verdict = Verdict("violated", f"The controller breaks a state bound by {kept.violation:.3g} from a training start.")
    return TrainingResult(
        kept.controller, kept.cost, kept.violation, kept.feasible, status, verdict, chosen, graph, solution, latest.iteration,
        time.perf_counter() - began,
    )


class _Judge:
    """Scores weights by simulation, with the starts shared among the ranks."""

    def __init__(self, problem: ControlProblem, network: Network, starts: Floats, comm: Communicator, began: float) -> None:
        self._problem, self._network, self._comm, self._began = problem, network, comm, began
        self._plant, self._starts = Plant(problem), starts
        self._share = starts[comm.share(len(starts))]

    def __call__(self, weights: Floats, iteration: int, phase: str) -> TrainingProgress:
        controller, states = self._network.controller(weights), self._network.states
        total = violation = relative = 0.0
        if len(self._share):
            run = self._plant.run(controller, self._share, self._problem.horizon)
            total, violation, relative = float(run.costs.sum()), run.violation, float((run.violations / states.scale).max())
        cost = self._comm.sum(total) / len(self._starts)
        feasible = self._comm.max(relative) <= FEASIBILITY and np.isfinite(cost)
        seconds = time.perf_counter() - self._began
        return TrainingProgress(controller, cost, self._comm.max(violation), bool(feasible), iteration, phase, seconds)

    def first_weights(self, seed: int | None) -> tuple[Floats, TrainingProgress]:
        """The first random draw under which the plant's model stays defined."""
        # All the ranks must draw alike, also without a seed.
        generator = self._comm.gather(np.random.default_rng(seed))[0]
        for draw in range(_DRAWS):
            weights = self._network.initial_weights(generator) * (1 + draw % 4)
            progress = self(weights, 0, "start")
            if np.isfinite(progress.cost + progress.violation):
                return weights, progress
        raise EvaluationError(
            f"The dynamics or the cost became NaN or infinite under each of {_DRAWS} random controllers. "
            "Check their domains, and try a smaller dt, a shorter horizon or the radau integrator."
        )

    def cost_scale(self) -> float:
        """How much the cost of a whole horizon varies over the starts and the inputs."""
        problem, inputs = self._problem, self._network.inputs
        starts = self._starts[:: max(1, len(self._starts) // 1000)]
        moves = np.clip(inputs.physical(np.random.default_rng(0).uniform(-1, 1, (len(starts), len(inputs)))), inputs.lower, inputs.upper)
        costs = self._plant.run(lambda _: moves, starts, 1).costs
        costs = costs[np.isfinite(costs)]
        return problem.horizon * float(np.median(costs) - costs.min() if len(costs) > 1 else np.abs(costs).sum()) or 1.0
