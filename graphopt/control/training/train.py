"""`train`: from a control problem to a controller."""

import copy
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError, NoControllerError
from ...solvers import SchurSolver, Solver
from ...solvers.jit.kernels import kernels_ready
from ..model.declarations import check_seed, check_time_limit
from ..model.lqr import derived
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from ..policy.forward import Layer
from .adoption import check_initial, own_widths
from .checkpoint import Checkpoint
from .lookahead import Lookahead
from .network import Network
from .observer_preparation import ObserverPreparation
from .preparation import Preparation
from .progress import EarlyProgress, TrainingProgress
from .result import TrainingResult
from .run import TrainingRun
from .sensed_network import has_memory, network_for
from .training_graph import Training

# Of the cost's scale: enough to give the weights a well-defined optimum, and too little to show in the cost.
_RELATIVE_PENALTY = 3e-7
# A proof needs a smoother network, so the penalty is then this many times as large.
_PENALTY_FACTOR_FOR_PROOFS = 2.0
# The share of a time limit that the solves get, when a proof must follow.
_TRAINING_SHARE = 0.8
# Compiling a graph and taking a step cannot be cut short, so the time of so many iterations is kept for them.
_RESERVED_ITERATIONS = 3
# The demonstrations must be made by this share of a time limit.
_PLANNING_SHARE = 0.3
_SETUP_SHARE = 0.45  # the network must be chosen by this one, which leaves over half for the rest
#: The width of the paper's network, for a problem whose horizon is the whole episode.
USUAL_WIDTH = 10
# A network that is trained with an observer is written in scalars, for each step of the window.
_MOST_WEIGHTS_WITH_MEMORY = 6000
# The solver's scale of a limit is up to four times the problem's, so its own margin is this share as large.
_SOLVER_MARGIN_SHARE = 0.25
# The solver's usual limit is meant for one solve, and retraining takes many.
_ITERATIONS_WITH_ROUNDS = 10_000


def train(
    problem: ControlProblem,
    hidden: Sequence[int] | int | None = None,
    *,
    seed: int | None = 0,
    starts: ArrayLike | None = None,
    terminal: Literal["auto", "lqr", "none"] | None = None,
    initial_controller: Controller | None = None,
    solver: Solver | None = None,
    weight_penalty: float | None = None,
    time_limit: float | None = None,
    verify: bool = True,
    callback: Callable[[TrainingProgress], bool | None] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> TrainingResult:
    """Train a controller of least mean cost that keeps the limits, and prove that it does from every start.

    A limit or Ctrl-C keeps the best controller so far.

    Args:
        problem: The plant, its cost, its limits and its box of starts.
        hidden: The width of each hidden layer. By default it is chosen for the problem under "auto", and
            is otherwise 10.
        seed: Of the random initial weights.
        starts: A row for each training start; by default `problem.training_starts()`, or fewer if they
            are costly.
        terminal: In place of the problem's own setting.
        initial_controller: A controller to begin from, such as one that is to be repaired.
        solver: `SchurSolver()` by default. Any solver begins with the feasible-path phase.
        weight_penalty: The factor on the sum of squared weights; by default tiny beside the cost. With
            uncertain parameters under "auto", it also holds the states near their usual values.
        time_limit: The most seconds. Without one, no result depends on the clock.
        verify: Whether to verify the controller, and to retrain it with counterexamples.
        callback: Called with each iterate. If it returns True, training stops with that controller.
        checkpoint: A file that keeps the run's progress. If it exists, training goes on from it.

    Returns:
        The controller, with its verdict and an account of the run.

    Raises:
        NoControllerError: If no controller was found that keeps the limits from the training starts.
        CheckpointError: If the checkpoint is damaged, or of another problem or other settings.
        ModelError: If the problem or an option is invalid.
    """
    kernels_ready()
    began = time.perf_counter()
    check_seed(seed)
    if weight_penalty is not None and not 0 <= weight_penalty < np.inf:
        raise ModelError(f"weight_penalty must be zero or more, not {weight_penalty!r}")
    if time_limit is not None:
        check_time_limit(time_limit)
    # A copy has no cached properties, which the problem's functions may have outdated.
    problem = replace(problem, terminal=terminal or problem.terminal)
    initial_states = (
        problem.training_starts() if starts is None else problem.start_box.check(starts, spread=True)
    )
    problem = derived(problem.covering(initial_states))
    default_penalty = _RELATIVE_PENALTY * problem.scales.cost * (_PENALTY_FACTOR_FOR_PROOFS if verify else 1)
    penalty = default_penalty if weight_penalty is None else weight_penalty
    if initial_controller is not None:
        check_initial(problem, initial_controller)
        hidden = own_widths(initial_controller) if hidden is None else hidden
    is_auto = problem.terminal == "auto"
    network = network_for(problem, USUAL_WIDTH if hidden is None else hidden)
    if has_memory(problem) and network.size > _MOST_WEIGHTS_WITH_MEMORY:
        raise ModelError(
            f"hidden={network.hidden} makes {network.size:,} weights, "
            f"and for a controller with memory the limit is {_MOST_WEIGHTS_WITH_MEMORY:,}"
        )
    widths = None if is_auto and hidden is None else tuple(map(int, network.hidden))
    if solver is None and verify:
        solver = SchurSolver(max_iter=_ITERATIONS_WITH_ROUNDS)
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(f"solver must be a SchurSolver() or an IpoptSolver(), not {solver!r}")
    solver = copy.copy(solver or SchurSolver())
    seconds = min(solver.time_limit, np.inf if time_limit is None else time_limit)
    solver.reduced_start, solver.leaves_plateaus = True, not penalty
    solver.time_limit = seconds * (_TRAINING_SHARE if verify else 1)
    comm, file = solver.communicator(), None
    if checkpoint is not None:
        settings = {"hidden": widths, "seed": seed, "verify": bool(verify), "weight_penalty": weight_penalty}
        file = Checkpoint(Path(checkpoint), problem, initial_states, comm, **settings)
    preparation: Preparation | ObserverPreparation | None = None
    if is_auto or has_memory(problem):
        callback = EarlyProgress(callback or (lambda _: False), _idle_controller(problem, network), began)
        planning = problem, initial_states, comm, seed, began + _PLANNING_SHARE * seconds, callback.announce
        if has_memory(problem):
            # The weights are then changes to a first controller, which is made from any initial one.
            preparation, initial_controller = ObserverPreparation(*planning, initial_controller), None
        else:
            preparation = Preparation(*planning)
        setup = (file and file.setup) or preparation.setup(
            widths, starts is not None, began + _SETUP_SHARE * seconds
        )
        training = setup.training(problem, penalty)
        solver.firm_margin = _SOLVER_MARGIN_SHARE * training.margin
        if file:
            file.setup = setup
    else:
        lookahead = Lookahead.of_episode(problem, initial_states)
        training = Training(problem, network, initial_states, penalty, lookahead)
    solver.time_limit = max(0.0, solver.time_limit - _RESERVED_ITERATIONS * training.iteration_work({}))
    solver.reduced_only = training.network.is_large
    if file:
        file.check_fits(training)
    try:
        run = TrainingRun(
            training,
            solver,
            preparation=preparation,
            initial_controller=initial_controller,
            seed=seed,
            verify=verify,
            may_smooth=weight_penalty is None,
            callback=callback,
            checkpoint=file,
            began=began,
            deadline=began + seconds,
        )
        return run.result()
    except NoControllerError:
        if file:
            file.discard()
        raise
    finally:
        if file:
            file.flush()


def _idle_controller(problem: ControlProblem, network: Network) -> Controller:
    """Return a controller that holds its inputs still, for reports from before there is another."""
    if problem.measurements is None:
        return network.controller(np.zeros(network.size))
    ports = problem.sensed_ports
    zeros = np.zeros((len(ports.inputs), len(ports.observed)))
    return Controller(ports, [Layer(zeros, zeros[:, 0])], dt=problem.sampling_time)
