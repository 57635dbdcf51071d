"""Optimize, then train: the baseline that fits a network to an NMPC's moves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..solvers import SchurSolver
from ..solvers.arrays import Floats
from ..solvers.comm import Communicator
from .alone import on_first_rank
from .controller import Controller
from .lqr import derived
from .network import Network
from .nmpc import NMPC
from .plant import Trajectories, plant_of
from .problem import ControlProblem
from .simulation import law_of
from .training_graph import add_examples, weights_graph

_PENALTY, _STEPS = 1e-7, 100


class Demonstrations(NamedTuple):
    """An NMPC's closed loop, and a row for each of its steps."""

    run: Trajectories
    observed: Floats
    inputs: Floats


def demonstrate(problem: ControlProblem, starts: Floats, seed: int = 0) -> Demonstrations:
    law, seen = law_of(problem, NMPC(problem, seed)), []

    def recorded(observed: Floats) -> Floats:
        seen.append(observed.copy())
        return law(observed)

    run = plant_of(derived(problem)).run(recorded, starts, problem.horizon)
    return Demonstrations(run, np.vstack(seen), np.vstack(list(run.inputs)))


def fit(network: Network, examples: Demonstrations, seed: int) -> Controller:
    """Least squares, by the Levenberg-Marquardt steps of the solver's first phase."""
    graph = weights_graph(network.initial_weights(seed), _PENALTY)
    add_examples(graph, network, examples.observed, examples.inputs, 1 / len(examples.inputs))
    solution = graph.solve(
        SchurSolver(max_iter=_STEPS), check=False, callback=lambda now: now.phase != "reduced"
    )
    return network.controller(solution.value(graph.nodes["master"].pi))


def imitate(
    problem: ControlProblem,
    hidden: Sequence[int] | int = (10,),
    *,
    starts: ArrayLike | None = None,
    seed: int = 0,
) -> Controller:
    """Fit a network to the moves that an NMPC makes over a horizon from each training start.

    Nothing makes this controller keep the limits of the states.
    """
    network = Network.for_problem(problem, hidden)
    chosen = problem.training_starts() if starts is None else problem.start_box.check(starts, spread=True)
    return fit(network, on_first_rank(Communicator.world(), lambda: demonstrate(problem, chosen, seed)), seed)
