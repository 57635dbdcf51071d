"""Optimize, then train: the baseline that fits a network to an NMPC's moves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...errors import ModelError
from ...solvers.arrays import Floats
from ...solvers.comm import Communicator
from ..model.lqr import derived
from ..model.plant import Trajectories, plant_of
from ..model.problem import ControlProblem
from ..model.simulation import law_of
from ..policy.controller import Controller
from ..training import fitting
from ..training.network import Network
from .nmpc import NMPC

# The factor on the squared weights, which only gives the fit a well-defined optimum.
_PENALTY = 1e-7
# The most Levenberg-Marquardt steps.
_STEPS = 100


class Demonstrations(NamedTuple):
    """An NMPC's closed loop, and a row for each of its steps."""

    run: Trajectories
    observed: Floats
    inputs: Floats


def demonstrate(problem: ControlProblem, initial_states: Floats, seed: int = 0) -> Demonstrations:
    """Run an NMPC over the horizon from each initial state, and record what it sees and does."""
    law, seen = law_of(problem, NMPC(problem, seed)), []

    def recorded(observed: Floats) -> Floats:
        seen.append(observed.copy())
        return law(observed)

    run = plant_of(derived(problem)).run(recorded, initial_states, problem.horizon)
    return Demonstrations(run, np.vstack(seen), np.vstack(list(run.inputs)))


def fit(network: Network, examples: Demonstrations, seed: int) -> Controller:
    """Fit the network by least squares, with the Levenberg-Marquardt steps of the solver's first phase."""
    rows, first = fitting.Examples(examples.observed, examples.inputs), network.initial_weights(seed)
    weights = Communicator.world().on_first_rank(lambda: fitting.fit(network, rows, first, _PENALTY, _STEPS))
    return network.controller(weights)


def imitate(
    problem: ControlProblem,
    hidden: Sequence[int] | int = (10,),
    *,
    starts: ArrayLike | None = None,
    seed: int = 0,
) -> Controller:
    """Fit a network to the moves that an NMPC makes over a horizon from each training start.

    Nothing makes this controller keep the limits of the states.

    Args:
        problem: The plant, its limits and its cost.
        hidden: The width of each hidden layer.
        starts: A row for each start; by default `problem.training_starts()`.
        seed: Of the network's first weights, and of the NMPC's guesses.

    Raises:
        ModelError: If the problem has measurements, since an imitation reads the states.
        SolveError: If the NMPC finds no plan from some state.
    """
    if problem.measurements is not None:
        raise ModelError(
            "An imitation of an NMPC reads the states. For a problem with measurements, use train"
        )
    network = Network.for_problem(problem, hidden)
    problem = derived(problem)
    chosen = problem.training_starts() if starts is None else problem.start_box.check(starts, spread=True)
    return fit(network, Communicator.world().on_first_rank(lambda: demonstrate(problem, chosen, seed)), seed)
