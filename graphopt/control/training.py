"""`train`: from a control problem to a controller."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..errors import ModelError
from ..graph import ModelGraph, Solution
from ..graph.solve import solver_or_default
from ..solvers import Solver, Status
from ..solvers.arrays import Floats
from .attempts import Attempts, TrainingProgress
from .controller import Controller
from .first_weights import first_weights
from .judge import Judge, Score
from .network import Network
from .problem import ControlProblem
from .simulation import Plant
from .training_graph import training_graph

# Enough to give the weights a well-defined optimum, and too little to show in the cost.
_RELATIVE_PENALTY = 3e-7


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
    chosen = problem.training_starts() if starts is None else problem.check_starts(starts)
    problem = problem.covering(chosen)
    network = Network.for_problem(problem, hidden)
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise ModelError(f"seed must be a whole number, zero or more, not {seed!r}")
    if weight_penalty is not None and not 0 <= weight_penalty < np.inf:
        raise ModelError(f"weight_penalty must be zero or more, not {weight_penalty!r}")
    if time_limit is not None and not time_limit >= 0:
        raise ModelError(f"time_limit must be a number of seconds, zero or more, not {time_limit!r}")
    solver = copy.copy(solver_or_default(solver))
    solver.reduced_start = True
    solver.time_limit = min(solver.time_limit, np.inf if time_limit is None else time_limit)
    comm = solver.communicator()
    # All the ranks must draw alike, also without a seed.
    generator = comm.gather(np.random.default_rng(seed))[0]
    plant = Plant(problem)
    judge = Judge(plant, network, chosen, comm)
    penalty = _RELATIVE_PENALTY * problem.scales.cost if weight_penalty is None else weight_penalty
    draw = partial(first_weights, plant, network, chosen, penalty, solver, generator)
    first = judge.score(draw())
    graph = training_graph(problem, network, chosen, first.weights, penalty)

    attempts = Attempts(graph, judge, first, problem.scales.cost, solver, callback, began)
    solution = None
    with suppress(KeyboardInterrupt):
        solution = attempts.run(draw)
    status = Status.INTERRUPTED if solution is None else solution.status
    converged = status in (Status.OPTIMAL, Status.ACCEPTABLE) and attempts.latest.feasible
    kept = attempts.latest if converged or status is Status.STOPPED else attempts.best
    return TrainingResult(
        controller=kept.controller,
        cost=kept.cost,
        violation=kept.violation,
        feasible=kept.feasible,
        status=status,
        verdict=_verdict(judge, kept),
        starts=chosen,
        graph=graph,
        solution=solution,
        iterations=max(0, attempts.iteration),
        seconds=time.perf_counter() - began,
    )


def _verdict(judge: Judge, score: Score) -> Verdict:
    if not score.feasible:
        return Verdict("violated", f"The controller {judge.worst_violation(score)}.")
    return Verdict(
        "unknown",
        "The controller is unverified: it keeps the state bounds from the training starts, "
        "and nothing is proved of other starts.",
    )
